"""Validation and normalization of libiio URIs, so that each identifies exactly one radio."""

import re

IIOD_PORT = 30431
USB_INTERFACE = 5
"""A Pluto's IIO interface. By default libiio claims interface 0, the network adapter, and detaches its driver."""

_IP_PATTERN = re.compile(r"ip:(?P<host>\w[\w.-]*|\[[\da-fA-F:]+(%\w+)?\])(:(?P<port>\d{1,5}))?", re.ASCII)
_USB_PATTERN = re.compile(r"usb:\d+\.\d+\.\d+", re.ASCII)


def normalize_uri(uri: str) -> str:
    """Return the canonical form of `uri`. Raise `ValueError` if libiio would scan for a radio and open any it finds."""
    if _USB_PATTERN.fullmatch(uri):
        return uri
    if _USB_PATTERN.fullmatch(full_uri := f"{uri}.{USB_INTERFACE}"):
        raise ValueError(f"{uri!r} needs its interface: write {full_uri}")
    match = _IP_PATTERN.fullmatch(uri)
    if match and 0 < (port := int(match["port"] or IIOD_PORT)) < 2**16:
        host = match["host"].lower()
        return f"ip:{'127.0.0.1' if host == 'localhost' else host}:{port}"
    if not uri.lower().startswith(("ip", "usb", "local")) and _IP_PATTERN.fullmatch(f"ip:{uri}"):
        raise ValueError(f"{uri!r} needs its prefix: write ip:{uri}")
    raise ValueError(f"{uri!r:.60} does not name one radio; write ip:HOST, ip:HOST:PORT or usb:BUS.DEVICE.INTERFACE")


def is_loopback(uri: str) -> bool:
    return normalize_uri(uri).startswith(("ip:127.", "ip:[::1]"))
