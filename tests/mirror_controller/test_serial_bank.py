import random
import subprocess
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mirror_controller import BoardInfo, BoardMismatchError, MirrorError, MirrorInputError, SerialBank, parse_mask
from mirror_controller.protocol import decode_frame, encode_frame
from sim_backend.mirror_board import Chip, SimulatedBoard
from sim_backend.mirror_board.ports import ChipPort

needs_simavr = pytest.mark.needs("gcc", "libsimavr-dev")
command_texts = st.text(st.characters(min_codepoint=32, max_codepoint=125), max_size=30)


@given(st.integers(0, 255), command_texts)
def test_frames_round_trip(sequence, text):
    assert decode_frame(encode_frame(sequence, text)[:-1]) == (sequence, text)


@given(st.integers(0, 255), command_texts, st.integers(0, 1000), st.integers(1, 255))
def test_frame_with_a_corrupted_byte_is_rejected(sequence, text, index, xor_mask):
    line = bytearray(encode_frame(sequence, text)[:-1])
    line[index % len(line)] ^= xor_mask
    assert decode_frame(bytes(line)) is None


@given(st.integers(0, 0xFFFF), st.sampled_from(["{:04X}", "{:#x}", "{:#06X}", "{:#b}", " {:04X}\n"]))
def test_parse_mask_accepts_each_notation(mask, format_string):
    assert parse_mask(format_string.format(mask)) == mask


@pytest.mark.parametrize("text", ["10", "255", "101", "", "-1", "0x10000", "1.5", "on", "1_0", "\u0663"])
def test_parse_mask_rejects_invalid_or_ambiguous_text(text):
    with pytest.raises(MirrorInputError):
        parse_mask(text)


@pytest.mark.parametrize("identity", ["AIRSUM-MIRRORS,A,2.0,2,16", "ACME,SWITCH,1.0,1,16", "AIRSUM-MIRRORS,3"])
def test_incompatible_firmware_is_rejected(identity):
    with pytest.raises(BoardMismatchError, match="--port COM3 flash"):
        BoardInfo.parse(identity, "COM3")


@pytest.mark.parametrize(
    "settings",
    [
        {"count": 0},
        {"count": 17},
        {"count": 4.0},
        {"count": 4, "inverted": [4]},
        {"settle_s": -1},
        {"settle_s": float("nan")},
        {"board_id": "no spaces"},
        {"timeout_s": 0},
    ],
)
def test_invalid_settings_are_rejected_before_the_port_is_opened(settings, tmp_path):
    with pytest.raises(MirrorInputError):
        SerialBank(str(tmp_path / "absent"), **settings)


def test_regular_file_is_rejected_as_a_port_and_not_modified(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(MirrorInputError, match="not a serial port"):
        SerialBank(tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "mine"


def test_package_needs_only_pyserial():
    script = (
        "import sys; before = set(sys.modules); import mirror_controller;"
        "print(*sorted({name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["mirror_controller", "serial"]


@needs_simavr
def test_inverted_mirrors_have_inverted_pins():
    with SimulatedBoard(8) as board, SerialBank(board.port, count=4, inverted=[0, 3]) as bank:
        bank.apply(0b0011)
        assert (board.pins, bank.read_mask()) == (0b1010, 0b0011)


@needs_simavr
def test_settling_starts_after_the_latch(monkeypatch):
    with Chip() as chip, SerialBank(ChipPort(chip), settle_s=3.0) as bank:
        sleep_calls = []
        monkeypatch.setattr(time, "sleep", lambda duration_s: sleep_calls.append((duration_s, chip.pins)))
        bank.apply(7)
    assert sleep_calls == [(3.0, 7)]


@needs_simavr
def test_board_with_too_few_mirrors_is_rejected_and_its_port_released():
    with SimulatedBoard(4) as board:
        with pytest.raises(BoardMismatchError, match="drives 4 mirrors but 8 are expected") as error:
            SerialBank(board.port, count=8)
        with SerialBank(board.port) as bank:
            assert (bank.mirror_count, error.value.exit_status) == (4, 1)


@needs_simavr
def test_reconnecting_switches_no_mirror(airsum_simulated_board):
    with SerialBank(airsum_simulated_board.port) as bank:
        bank.apply(0xBEEF)
    with SerialBank(airsum_simulated_board.port) as bank:
        assert bank.read_mask() == airsum_simulated_board.pins == 0xBEEF


@needs_simavr
def test_error_free_line_needs_one_round_trip_per_mask():
    with Chip() as chip, SerialBank(port := ChipPort(chip), settle_s=0, rng=random.Random(0)) as bank:
        start_s = port.get_time_s()
        for mask in range(300):
            bank.apply(mask)
        assert port.get_time_s() - start_s < 300 * 1e-3  # Simulated; one exchange takes 0.9 ms.


@needs_simavr
def test_error_reply_from_the_board_is_raised():
    with Chip() as chip, SerialBank(ChipPort(chip)) as bank:
        chip.send(b"CONF 2 A\n")
        with pytest.raises(MirrorError, match="answered SET 00FF with ERR RANGE"):
            bank.apply(0xFF)
