"""Lists and identifies the operating system's serial ports, without opening any."""

from pathlib import Path

from serial.tools.list_ports import comports
from serial.tools.list_ports_common import ListPortInfo

PLUTO_USB_ID = (0x0456, 0xB673)
"""USB vendor and product id. Each Pluto adds a serial console, whose device name resembles an Uno's."""


def describe_ports() -> str:
    """Return a listing of the serial ports present, to append to an error message."""
    return f"serial ports present: {', '.join(map(_describe_port, sorted(comports()))) or 'none'}"


def is_pluto(name: str) -> bool:
    """Return whether the port `name` is the serial console of a Pluto."""
    device = str(Path(name).resolve()) if name.startswith(("/", ".")) else name
    device = device.replace("/dev/tty.", "/dev/cu.")  # macOS gives each port both names, and lists the second.
    return any(port.device.lower() == device.lower() and _has_pluto_usb_id(port) for port in comports())


def _has_pluto_usb_id(port: ListPortInfo) -> bool:
    return (port.vid, port.pid) == PLUTO_USB_ID


def _describe_port(port: ListPortInfo) -> str:
    if _has_pluto_usb_id(port):
        return f"{port.device} (a Pluto's console)"
    # Without a product name, pyserial's description only repeats the port's name.
    descriptions = [text for text in (port.description, port.manufacturer) if text not in (None, "n/a", port.name)]
    return f"{port.device} ({descriptions[0]})" if descriptions else port.device
