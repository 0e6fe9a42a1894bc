"""Writes the firmware to an Arduino through its bootloader, with avrdude."""

import importlib
import random
import shutil
import subprocess
from pathlib import Path

from mirror_controller.bank import Wiring
from mirror_controller.errors import MirrorError, MirrorInputError
from mirror_controller.port import SerialPort
from mirror_controller.protocol import UNNAMED_BOARD_ID, BoardInfo, validate_board_id
from mirror_controller.serial_bank import SerialBank

# Imported by name: in a checkout, that package is outside this directory, where type checkers do not find it.
IMAGE: Path = importlib.import_module("mirror_controller.firmware").IMAGE

BOOTLOADER_BAUDS = (115_200, 57_600)
"""Baud rates of Optiboot (the Uno and newer Nanos) and of the older Nanos' bootloader, in the order tried."""

_AVRDUDE_TIMEOUT_S = 60


def flash(port: str, *, count: int | None = None, board_id: str | None = None, baud: int | None = None) -> BoardInfo:
    """Write and verify the firmware image, then configure the board and return its identity.

    Args:
        port: The serial port.
        count: The mirror count to store. By default the board keeps its count, which is 16 on a new board.
        board_id: The id to store. By default the board keeps its id, and a new board gets a random one.
        baud: The bootloader's baud rate. By default each of `BOOTLOADER_BAUDS` is tried.
    """
    if count is not None:
        Wiring(count)
    if board_id is not None:
        validate_board_id(board_id)
    if baud is not None and baud <= 0:
        raise MirrorInputError(f"baud is {baud}; bootloaders use {' or '.join(map(str, BOOTLOADER_BAUDS))}")
    if shutil.which("avrdude") is None:
        raise MirrorError("flashing needs avrdude; install it, on Debian with `sudo apt-get install avrdude`")
    # Fails if the port is locked: avrdude ignores the lock, and would reset a board during a run.
    SerialPort(port).close()
    _write_image(port, BOOTLOADER_BAUDS if baud is None else (baud,))
    with SerialBank(port) as bank:
        if board_id is None:
            board_id = (
                f"B{random.Random().getrandbits(16):04X}"
                if bank.info.board_id == UNNAMED_BOARD_ID
                else bank.info.board_id
            )
        bank.configure(count or bank.info.mirror_count, board_id)
        return bank.info


def _write_image(port: str, bauds: tuple[int, ...]) -> None:
    device = str(Path(port).absolute()) if Path(port).exists() else port
    failures = []
    for baud in bauds:
        command = ["avrdude", "-qq", "-p", "atmega328p", "-c", "arduino", "-x", "attempts=2", "-D"]
        command += ["-P", device, "-b", str(baud), "-U", f"flash:w:{IMAGE.name}:i"]
        try:
            result = subprocess.run(
                command, cwd=IMAGE.parent, capture_output=True, text=True, errors="replace", timeout=_AVRDUDE_TIMEOUT_S
            )
        except subprocess.TimeoutExpired:
            cause = f"avrdude did not finish in {_AVRDUDE_TIMEOUT_S} s"
        else:
            if result.returncode == 0:
                return
            cause = result.stderr.strip().partition("\n")[0]
        failures.append(f"at {baud} baud ({cause})")
    raise MirrorError(
        f"could not flash {port} {' or '.join(failures)}; "
        "check that it is an Uno or Nano with an ATmega328P, and that nothing is wired to D0 or D1"
    )
