"""The committed image under simavr. Expected checksums are from binascii.crc_hqx."""

import random

import pytest

from mirror_controller.firmware import IMAGE, build
from mirror_controller.line_code import encode
from mirror_controller.protocol import BAUD, encode_frame
from sim_backend.mirror_board import ARDUINO_BOOTLOADER, Chip
from sim_backend.mirror_board.chip import CLOCK_HZ

pytestmark = pytest.mark.needs("gcc", "libsimavr-dev")


@pytest.fixture
def latches():
    return []


@pytest.fixture
def chip(latches):
    with Chip() as chip:
        chip.read()
        chip.on_latch = latches.append
        yield chip


def send_command(chip, line):
    chip.send(line)
    return chip.read()


@pytest.mark.needs("gcc-avr", "avr-libc")
def test_committed_image_matches_a_rebuild(tmp_path):
    build.build_image(tmp_path / "rebuilt.hex")
    recorded_version = build.COMPILER_RECORD.read_text().strip()
    if build.get_compiler_version() != recorded_version:
        pytest.skip(f"the source builds, but the image can be compared only with {recorded_version}")
    rebuilt = (tmp_path / "rebuilt.hex").read_text()
    assert rebuilt == IMAGE.read_text(), "run python -m mirror_controller.firmware.build"


def test_powers_up_with_every_output_low(latches):
    with Chip(on_latch=latches.append) as chip:
        assert chip.read() == b"!BOOT\n"
        assert chip.baud == BAUD
    assert latches == [0]


@pytest.mark.parametrize(
    ("line", "reply", "expected_latches"),
    [
        (b"SET A5C3\n", b"OK A5C3\n", [0xA5C3]),
        (b"@07 SET A5C3~8593\n", b"@07 OK A5C3~495E\n", [0xA5C3]),
        (b"set a5c3\r\n", b"OK A5C3\n", [0xA5C3]),
        (b"SET 0001 \r", b"OK 0001\n", [1]),
        (b"SET 8001\nSTAT?\n*RST\nSTAT?\n", b"OK 8001\nOK 8001\nOK 0000\nOK 0000\n", [0x8001, 0]),
        (b"*IDN?\n", b"OK AIRSUM-MIRRORS,NONE,1.1,1,16\n", []),
        (b"MARK 1234\nSET 0002\nMARK?\n", b"OK 1234\nOK 0002\nOK 1234 0002\n", [2]),
        (b"\xf0half a comm@07 SET A5C3~8593\n", b"@07 OK A5C3~495E\n", [0xA5C3]),
        (b"\r\n\n", b"", []),
        (b"@01 SET FFFF~0000\n", b"ERR CRC\n", []),
        (b"@07 SET A5C3\n", b"ERR CRC\n", []),
        (b"SET A5C3~8593\n", b"ERR CRC\n", []),
        (b"SET A5C\n", b"ERR VALUE\n", []),
        (b"SET A5C30\n", b"ERR VALUE\n", []),
        (b"SET A5\x00C3\n", b"ERR BYTE\n", []),
        (b"SET 0001" + b" " * 500 + b"\n", b"ERR LENGTH\n", []),
        (encode_frame(9, "FLY"), encode_frame(9, "ERR COMMAND"), []),
        (b"CONF 17 A\nCONF 0 A\nCONF 4 7UP\nCONF 4 NINECHARS\n", 2 * b"ERR RANGE\n" + 2 * b"ERR VALUE\n", []),
    ],
)
def test_command_produces_the_expected_reply_and_latches(chip, latches, line, reply, expected_latches):
    assert send_command(chip, line) == reply
    assert latches == expected_latches


def test_encoded_and_plain_text_commands_get_the_same_reply(chip):
    for character in set(map(chr, range(32, 126))) - {"@"}:
        for command in (f"CONF 16 A{character}", f"SET 000{character}"):
            assert send_command(chip, encode(encode_frame(7, command))) == send_command(
                chip, encode_frame(7, command)
            ), command


def test_truncated_encoded_command_does_not_affect_the_next_command(chip):
    encoded = encode(encode_frame(1, "MARK?"))
    for length in range(len(encoded)):
        for command in (encode_frame(7, "SET A5C3"), encode(encode_frame(7, "SET A5C3"))):
            assert send_command(chip, encoded[:length] + command) == encode_frame(7, "OK A5C3")


def test_count_and_id_persist_across_a_reset_but_mask_and_mark_do_not(chip):
    chip.send(b"CONF 4 left\nSET 000F\nMARK 0001\n")
    chip.read()
    chip.reset()
    assert chip.pins == 0
    assert send_command(chip, b"*IDN?\nMARK?\n") == b"!BOOT\nOK AIRSUM-MIRRORS,LEFT,1.1,1,4\nOK 0000 0000\n"
    assert send_command(chip, b"SET 0010\nSET 0008\nCONF 3 LEFT\n") == b"ERR RANGE\nOK 0008\nERR RANGE\n"


def test_checked_command_latches_within_500_us_on_one_edge(chip, latches):
    rng = random.Random(0)
    masks = [0xFFFF, 0, 0xAAAA, 0x5555, *(rng.getrandbits(16) for _ in range(500))]
    delays_s = []
    for index, mask in enumerate(masks):
        chip.send(encode(encode_frame(index % 256, f"SET {mask:04X}")))
        delays_s.append((chip.latch_cycle - chip.first_bit_cycle) / CLOCK_HZ)

    print(f"first bit to latch: {min(delays_s) * 1e6:.0f} to {max(delays_s) * 1e6:.0f} us")
    assert min(delays_s) > 16 * 10 / BAUD  # The command's transmission time.
    assert max(delays_s) < 500e-6
    # The harness samples the outputs after every instruction, so there was no intermediate state.
    assert latches == masks


def test_reply_follows_the_latch(chip):
    chip.enqueue(b"SET 0001\n")
    for _ in range(100):
        chip.run(5e-6)
        if chip.read():
            break
    assert chip.pins == 1


def test_receive_buffer_overflow_latches_no_spurious_mask(chip, latches):
    masks = range(0x1111, 0xFFFF, 0x111)
    replies = send_command(chip, b"".join(b"*IDN?\nSET %04X\n" % mask for mask in masks))
    assert b"ERR BYTE" in replies
    assert set(latches) < set(masks)
    assert send_command(chip, encode_frame(7, "SET A5C3")).endswith(encode_frame(7, "OK A5C3"))


def test_watchdog_does_not_reset_an_idle_board(chip, latches):
    send_command(chip, b"SET 00FF\n")
    chip.run(10)
    assert (chip.read(), latches) == (b"", [0xFF])


@pytest.mark.parametrize("interrupts", [True, False])
def test_watchdog_restarts_a_hung_board(chip, interrupts):
    send_command(chip, b"SET 00FF\n")
    chip.hang(interrupts=interrupts)
    chip.run(0.6)
    assert (chip.read(), chip.pins) == (b"!BOOT\n", 0)
    assert send_command(chip, b"SET 0001\n") == b"OK 0001\n"


@pytest.mark.needs("arduino-core-avr")
def test_watchdog_restart_does_not_pass_through_the_bootloader():
    with Chip(bootloader=ARDUINO_BOOTLOADER) as chip:
        chip.read()
        chip.hang(interrupts=True)
        chip.run(0.6)
        assert chip.read() == b"!BOOT\n"


@pytest.mark.needs("arduino-core-avr")
def test_outputs_stay_low_through_the_bootloader(latches):
    with Chip(bootloader=ARDUINO_BOOTLOADER) as chip:
        send_command(chip, b"SET FFFF\n")
        chip.on_latch, start_cycle = latches.append, chip.cycle
        chip.reset()
        chip.run(1.5)
        assert chip.read() == b"!BOOT\n"
        assert (chip.latch_cycle - start_cycle) / CLOCK_HZ == pytest.approx(1.3, abs=0.1)
    assert latches == [0, 0]
