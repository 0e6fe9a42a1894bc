import os
from pathlib import Path

import pytest
import serial

from hil.errors import BenchError
from mirror_controller import MirrorError, SerialBank
from sim_backend.mirror_board import SimulatedBoard, chip

pytestmark = pytest.mark.needs("gcc", "libsimavr-dev")


def test_on_latch_is_called_before_apply_returns():
    latched_pins = []
    with SimulatedBoard(on_latch=latched_pins.append) as board, SerialBank(board.port, settle_s=0) as bank:
        for mask in range(1, 200):
            bank.apply(mask)
            assert latched_pins[-1] == mask
        board.reset()
        assert latched_pins[-1] == board.pins == 0


def test_board_replies_to_plain_pyserial(airsum_simulated_board):
    with serial.Serial(airsum_simulated_board.port, 500_000, timeout=30) as terminal:
        terminal.write(b"@07 SET A5C3~8593\n")
        assert terminal.readline() == b"@07 OK A5C3~495E\n"


def test_error_in_the_callback_unplugs_the_board_and_is_raised_at_closing():
    board = SimulatedBoard(on_latch=lambda pins: 1 / 0)
    with SerialBank(board.port) as bank, pytest.raises(MirrorError, match="lost the mirror board"):
        bank.apply(1)
    with pytest.raises(ZeroDivisionError):
        board.close()


def test_close_leaks_no_file_descriptor():
    initial_descriptors = set(os.listdir("/proc/self/fd"))  # noqa: PTH208
    with SimulatedBoard() as board:
        pass
    board.close()
    board.unplug()
    assert set(os.listdir("/proc/self/fd")) <= initial_descriptors  # noqa: PTH208


def test_unreadable_image_raises_bench_error():
    with pytest.raises(BenchError, match="image did not load"):
        SimulatedBoard(image=Path("absent.hex"))


def test_missing_compiler_error_names_the_packages(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BenchError, match="gcc and libsimavr-dev"):
        chip._build_harness.__wrapped__()
