"""`airsum mirror` and flashing, on a simulated board."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from mirror_controller import MirrorError, SerialBank, flash
from sim_backend.mirror_board import ARDUINO_BOOTLOADER, SimulatedBoard

pytestmark = pytest.mark.needs("gcc", "libsimavr-dev")
requires_avrdude = pytest.mark.needs("avrdude", "arduino-core-avr")


def run_mirror_command(*arguments, **environment):
    command = [Path(sys.executable).with_name("airsum"), "mirror", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_info_reports_the_mask_that_set_applied(airsum_simulated_board):
    board = airsum_simulated_board
    assert run_mirror_command("--port", board.port, "set", "8003").stdout == "mask        8003 (on: 0, 1, 15)\n"
    assert board.pins == 0x8003

    info = run_mirror_command("--port", board.port, "info", PYTHONPROFILEIMPORTTIME="1")
    assert re.search(r"board id +SIM\n.*mirrors +16\nmask +8003 .*round trip +[\d.]+ ms", info.stdout, re.DOTALL)
    imported_modules = set(re.findall(r"\| +(\w+)$", info.stderr, re.MULTILINE))
    assert "serial" in imported_modules
    assert not imported_modules & {"numpy", "rich", "scipy", "torch"}  # Any of them would slow down start-up.


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["set", "0x10"], "does not fit 4 mirrors"),
        (["set", "10"], "ambiguous"),
        (["set", "-1"], "is not a valid mask"),
        (["set", "1", "--inverted", "4"], "mirrors are 0 to 3"),
        (["flash", "--count", "17"], "1 to 16"),
    ],
)
def test_invalid_input_prints_one_line_and_switches_no_mirror(arguments, message):
    latches = []
    with SimulatedBoard(4, on_latch=latches.append) as board:
        result = run_mirror_command("--port", board.port, *arguments)
    assert (result.returncode, result.stderr.count("\n"), latches) == (2, 1, [])
    assert message in result.stderr


def test_missing_board_prints_one_error_line(tmp_path):
    result = run_mirror_command("--port", tmp_path / "ttyUSB0", "info")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert run_mirror_command("info").returncode == 2


@requires_avrdude
def test_flashing_initializes_a_blank_board_and_reflashing_preserves_its_settings():
    with SimulatedBoard(image=None, bootloader=ARDUINO_BOOTLOADER) as board:
        first_flash = run_mirror_command("--port", board.port, "flash", "--count", "6")
        assert re.search(r"board id +B[0-9A-F]{4}\n.*mirrors +6\n", first_flash.stdout, re.DOTALL), first_flash.stderr
        with SerialBank(board.port) as bank:
            bank.apply(0b100001)
        assert board.pins == 0b100001

        board.reset()  # avrdude does this through DTR, which a pseudo-terminal lacks.
        assert run_mirror_command("--port", board.port, "flash").stdout == first_flash.stdout


def test_flashing_tries_both_baud_rates_and_reports_each_error(airsum_simulated_board, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(MirrorError, match="needs avrdude"):
        flash(airsum_simulated_board.port)

    error_script = 'case "$*" in *115200*) echo "verification mismatch";; *) echo "not in sync";; esac >&2'
    (tmp_path / "avrdude").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n{error_script}\nexit 1\n')
    (tmp_path / "avrdude").chmod(0o755)
    with pytest.raises(MirrorError, match=r"at 115200 baud \(verification mismatch\) or at 57600 baud \(not in sync\)"):
        flash(airsum_simulated_board.port)
    assert re.findall(r"-b (\d+)", (tmp_path / "calls").read_text()) == ["115200", "57600"]


@requires_avrdude
def test_flashing_rejects_a_board_in_use(airsum_simulated_board):
    with SerialBank(airsum_simulated_board.port) as bank:
        bank.apply(1)
        with pytest.raises(MirrorError, match="is in use"):
            flash(airsum_simulated_board.port)
        bank.apply(1)
