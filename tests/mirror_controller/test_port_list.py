"""The port listing in error messages. `comports` is mocked, and the mock Pluto's port is an empty file."""

import subprocess
import sys

import pytest
from serial.tools.list_ports_common import ListPortInfo

from mirror_controller import MirrorError, MirrorInputError, SerialBank, flash
from mirror_controller.port_list import is_pluto


def create_port_info(device, **attributes):
    port = ListPortInfo(str(device), skip_link_detection=True)
    vars(port).update(attributes)
    return port


@pytest.fixture
def ports(monkeypatch):
    ports = []
    monkeypatch.setattr("mirror_controller.port_list.comports", lambda: ports)
    return ports


def test_missing_port_lists_those_present_with_descriptions_and_mentions_brltty(ports, tmp_path):
    ports += [
        create_port_info("/dev/ttyUSB1", description="USB Serial"),
        create_port_info("/dev/ttyS0"),
        create_port_info("/dev/ttyACM1", description="ttyACM1", manufacturer="Arduino (www.arduino.cc)"),
        create_port_info("/dev/ttyACM0", description="PlutoSDR (ADALM-PLUTO)", vid=0x0456, pid=0xB673),
    ]
    with pytest.raises(MirrorError, match=r"ttyUSB0 does not exist.*brltty") as error:
        SerialBank(tmp_path / "ttyUSB0")
    assert (
        "/dev/ttyACM0 (a Pluto's console), /dev/ttyACM1 (Arduino (www.arduino.cc)), "
        "/dev/ttyS0, /dev/ttyUSB1 (USB Serial)"
    ) in str(error.value)


@pytest.mark.parametrize("open_port", [SerialBank, pytest.param(flash, marks=pytest.mark.needs("avrdude"))])
@pytest.mark.parametrize("name", ["ttyACM0", "by-id"])
def test_pluto_console_is_rejected_without_opening_it_or_suggesting_a_flash(
    ports, tmp_path, monkeypatch, open_port, name
):
    monkeypatch.setattr("serial.Serial", lambda *_, **__: pytest.fail("opened"))
    (tmp_path / "ttyACM0").touch()
    (tmp_path / "by-id").symlink_to("ttyACM0")
    ports.append(create_port_info(tmp_path / "ttyACM0", vid=0x0456, pid=0xB673))
    with pytest.raises(MirrorInputError, match="is the console of a Pluto") as error:
        open_port(str(tmp_path / name))
    assert "flash" not in str(error.value).replace(str(tmp_path), "")


def test_pluto_console_is_recognized_by_windows_and_macos_port_names(ports):
    ports += [create_port_info(name, vid=0x0456, pid=0xB673) for name in ("COM4", "/dev/cu.usbmodem14")]
    ports.append(create_port_info("COM3", vid=0x2341, pid=0x0043))
    assert [is_pluto(name) for name in ("com4", "/dev/tty.usbmodem14", "COM3")] == [True, True, False]


def test_the_packages_import_without_the_modules_that_windows_lacks():
    script = """
import random, shutil, subprocess, sys, serial.tools.list_ports, hil.errors
sys.platform = "win32"
sys.modules.update(dict.fromkeys(["termios", "fcntl", "tty", "pty", "pwd", "grp", "resource"]))
import mirror_controller, sim_backend.mirror_board
"""
    subprocess.run([sys.executable, "-c", script], check=True)
