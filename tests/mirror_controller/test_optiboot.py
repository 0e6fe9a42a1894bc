"""Optiboot, the bootloader of the Uno and of newer Nanos, samples the driver's 500000 baud at 115200 baud.

It interprets the byte `d` as the command to program a page, and erases the page before validating anything.
"""

import random
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mirror_controller import BoardMismatchError, MirrorError, SerialBank, flash
from mirror_controller.line_code import encode
from mirror_controller.protocol import BAUD, encode_frame
from sim_backend.mirror_board import ARDUINO_BOOTLOADER, Chip, SimulatedBoard
from sim_backend.mirror_board.ports import ChipPort

needs_simavr = pytest.mark.needs("gcc", "libsimavr-dev", "gcc-avr", "avr-libc", "arduino-core-avr")

OLD_IMAGE = Path(__file__).parents[1] / "firmware" / "mirrors-1.0.hex"
"""The firmware of airsum 0.1.0."""
MASK = 0x9A16
ERASING_RESET_DELAY_S = 115e-6
"""If Optiboot starts this long into the plain text of `@25 SET 9A16`, the first byte that it decodes is `d`."""


@pytest.fixture(scope="module")
def optiboot(tmp_path_factory):
    """Optiboot, built from Debian's source with its Makefile's flags. Debian's prebuilt image overflows the flash."""
    source = ARDUINO_BOOTLOADER.parents[1] / "optiboot" / "optiboot.c"
    elf_path = tmp_path_factory.mktemp("optiboot") / "optiboot.elf"
    flags = "-mmcu=atmega328p -Os -fno-inline-small-functions -fno-split-wide-types -nostartfiles -nostdlib"
    flags += " -DF_CPU=16000000L -DBAUD_RATE=115200 -DLED_START_FLASHES=3 -Wl,--section-start=.text=0x7c00"
    subprocess.run(["avr-gcc", *flags.split(), source, "-o", elf_path], check=True, capture_output=True)
    subprocess.run(["avr-objcopy", "-j", ".text", "-O", "ihex", elf_path, elf_path.with_suffix(".hex")], check=True)
    return elf_path.with_suffix(".hex")


def reset_in_mid_frame(optiboot, reset_delay_s):
    """Reset the chip `reset_delay_s` into `@25 SET 9A16`. Return whether the flash is unchanged, and the pins."""
    with Chip(bootloader=optiboot) as chip:
        initial_checksum = chip.read_flash_checksum()
        bank = SerialBank(port := ChipPort(chip), settle_s=0, rng=random.Random(194))
        port.reset_after_s = reset_delay_s
        with suppress(MirrorError):
            bank.apply(MASK)
        return chip.read_flash_checksum() == initial_checksum, chip.pins


@needs_simavr
def test_plain_text_makes_optiboot_erase_the_firmware(optiboot, monkeypatch):
    monkeypatch.setattr("mirror_controller.exchange.encode", bytes)
    assert reset_in_mid_frame(optiboot, ERASING_RESET_DELAY_S) == (False, 0)


@needs_simavr
@pytest.mark.parametrize("reset_delay_us", [ERASING_RESET_DELAY_S * 1e6, *range(0, 360, 47)])
def test_line_code_protects_the_firmware_from_a_reset_in_mid_frame(optiboot, reset_delay_us):
    assert reset_in_mid_frame(optiboot, reset_delay_us * 1e-6) == (True, MASK)


@needs_simavr
def test_connects_while_optiboot_runs(optiboot):
    with Chip(bootloader=optiboot) as chip:
        chip.reset()
        SerialBank(ChipPort(chip)).apply(MASK)
        assert chip.pins == MASK


STEPS_PER_BIT = 32
"""Time steps per bit of the host."""


def can_decode_as_d(alphabet, may_follow, baud_ratio):
    """Return whether any bytes of `alphabet`, with any gaps, are low at all the sample times that are low in `d`.

    `may_follow(previous_byte, byte)` restricts the sequences. The receiver is `baud_ratio` times slower, and may start
    at any time. It takes the majority of three readings, an eighth of its bit apart. A low sample's middle reading lies
    within a byte, and the adjacent bytes count as low at their edge.
    """
    sample_times = [round(bit * baud_ratio * STEPS_PER_BIT) for bit in range(9) if not ord("d") << 1 >> bit & 1]
    reading_spacing = round(baud_ratio * STEPS_PER_BIT / 8)
    sampled_low = {}
    for byte in alphabet:
        low = np.repeat(
            [False, *(not (1 << 9 | byte << 1) >> bit & 1 for bit in range(10)), True], STEPS_PER_BIT
        ).astype(int)
        sampled_low[byte] = (np.roll(low, reading_spacing) + low + np.roll(low, -reading_spacing) >= 2)[
            STEPS_PER_BIT:-STEPS_PER_BIT
        ]

    # Maps (count of matched low samples, previous byte) to the earliest start time of the next byte.
    earliest_starts = {(0, byte): -20 * STEPS_PER_BIT for byte in alphabet}
    pending = list(earliest_starts)
    while pending:
        matched_count, previous_byte = pending.pop()
        for byte in filter(lambda byte: may_follow(previous_byte, byte), alphabet):
            for start in range(earliest_starts[matched_count, previous_byte], sample_times[matched_count] + 1):
                sample_offsets = [
                    sample - start for sample in sample_times[matched_count:] if sample < start + 10 * STEPS_PER_BIT
                ]
                state = (matched_count + len(sample_offsets), byte)
                if start + 10 * STEPS_PER_BIT < earliest_starts.get(state, np.inf) and all(
                    sampled_low[byte][offset] for offset in sample_offsets
                ):
                    if state[0] == len(sample_times):
                        return True
                    earliest_starts[state] = start + 10 * STEPS_PER_BIT
                    pending.append(state)
    return False


ALPHABET = set(encode(encode_frame(0, "SET 0123456789ABCDEF?")))


@given(st.integers(0, 255), st.text(st.characters(min_codepoint=32, max_codepoint=125)))
def test_encoded_commands_use_only_the_alphabet(sequence, text):
    encoded = encode(encode_frame(sequence, text))
    assert set(encoded) <= ALPHABET
    assert (encoded[0], encoded.index(b"\n")) == (0xFF, len(encoded) - 1)


@pytest.mark.slow
@pytest.mark.parametrize("clock_error", [-0.03, 0, 0.03])
def test_no_command_sequence_or_gap_decodes_as_d(clock_error):
    baud_ratio = BAUD / (16e6 / 8 / 17) * (1 + clock_error)
    assert not can_decode_as_d(ALPHABET, lambda previous_byte, byte: previous_byte != 0x0A or byte == 0xFF, baud_ratio)
    assert can_decode_as_d(ALPHABET, lambda previous_byte, byte: True, baud_ratio)
    assert can_decode_as_d(set(b"0123456789ABCDEF"), lambda previous_byte, byte: True, baud_ratio)


@needs_simavr
def test_old_firmware_is_reported_and_switches_no_mirror():
    with Chip(OLD_IMAGE) as chip:
        chip.send(b"SET 0005\n")
        with pytest.raises(BoardMismatchError, match=r"has firmware 1\.0.* flash`"):
            SerialBank(ChipPort(chip))
        assert chip.pins == 5


@needs_simavr
@pytest.mark.needs("avrdude")
def test_updating_old_firmware_through_optiboot_keeps_the_count_and_id(optiboot):
    with SimulatedBoard(6, board_id="left", image=OLD_IMAGE, bootloader=optiboot) as board:
        board.reset()  # avrdude does this through DTR, which a pseudo-terminal lacks.
        info = flash(board.port)
    assert (info.firmware_version, info.mirror_count, info.board_id) == ("1.1", 6, "LEFT")
