import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from sim_backend.mirror_board import ARDUINO_BOOTLOADER, Chip, SimulatedBoard

MANUAL_PAGE = (Path(__file__).parents[2] / "docs" / "mirror-board.md").read_text(encoding="utf-8")
pytestmark = pytest.mark.needs("gcc", "libsimavr-dev")


def extract_example(language, port):
    return re.search(rf"```{language}\n(.*?)```", MANUAL_PAGE, re.DOTALL)[1].replace("/dev/ttyUSB0", port)


@pytest.mark.needs("avrdude", "arduino-core-avr")
def test_console_example_flashes_a_blank_board_and_sets_a_mask():
    with SimulatedBoard(image=None, bootloader=ARDUINO_BOOTLOADER) as board:
        for line in extract_example("console", board.port).splitlines():
            program, *arguments = shlex.split(line)
            subprocess.run([Path(sys.executable).with_name(program), *arguments], check=True)
        assert board.pins == 0b0101


def test_python_example_sets_the_expected_pins(airsum_simulated_board):
    exec(extract_example("python", airsum_simulated_board.port))
    assert airsum_simulated_board.pins == 0b1101


def test_protocol_table_matches_the_firmware_replies():
    rows = re.findall(r"^\| `(.+?)` \| `(.*?OK .+?)` \|", MANUAL_PAGE, re.MULTILINE)
    assert len(rows) == 8
    with Chip() as chip:
        chip.read()
        for command, reply in rows:
            chip.send(f"{command}\n".encode())
            assert chip.read() == f"{reply}\n".encode()
