"""Framing and parsing for the mirror board's serial protocol, which docs/mirror-board.md specifies."""

import re
from binascii import crc_hqx
from dataclasses import dataclass

from mirror_controller.errors import BoardMismatchError, MirrorInputError

BAUD = 500_000
MODEL = "AIRSUM-MIRRORS"
PROTOCOL_VERSION = 1
UNNAMED_BOARD_ID = "NONE"
"""The id of a board that was never configured."""

_FRAME_PATTERN = re.compile(rb"(@([0-9A-F]{2}) ([ -}]*))~([0-9A-F]{4})")


def encode_frame(sequence_number: int, text: str) -> bytes:
    """Add the sequence number, CRC and newline to `text`: `(7, "SET A5C3")` -> `b"@07 SET A5C3~8593\\n"`."""
    body = f"@{sequence_number:02X} {text}".encode("ascii")
    return b"%s~%04X\n" % (body, crc_hqx(body, 0))


def decode_frame(line: bytes) -> tuple[int, str] | None:
    """Return the sequence number and text of `line`, which has no newline, or None unless it is one valid frame."""
    match = _FRAME_PATTERN.fullmatch(line)
    if match is None or crc_hqx(match[1], 0) != int(match[4], 16):
        return None
    return int(match[2], 16), match[3].decode("ascii")


def validate_board_id(board_id: str) -> str:
    """Validate `board_id`, and return it in upper case as the board stores it.

    The leading letter prevents YAML from parsing the id as a number.
    """
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]{0,7}", board_id):
        raise MirrorInputError(f"a board id is a letter and up to 7 more letters or digits, not {board_id!r:.60}")
    return board_id.upper()


@dataclass(frozen=True)
class BoardInfo:
    """The fields of the board's reply to `*IDN?`."""

    model: str
    board_id: str
    firmware_version: str
    protocol_version: int
    mirror_count: int

    @classmethod
    def parse(cls, identity: str, port: str) -> BoardInfo:
        """Parse `identity`, the reply to `*IDN?` on `port`. Raise `BoardMismatchError` for an incompatible board."""
        match = re.fullmatch(rf"({MODEL}),(\w+),([^,]+),({PROTOCOL_VERSION}),(\d+)", identity)
        if match is None:
            raise BoardMismatchError(
                f"{port} identifies itself as {identity!r}, but this driver needs {MODEL} with protocol "
                f"{PROTOCOL_VERSION}; update the board with `airsum mirror --port {port} flash`"
            )
        return cls(match[1], match[2], match[3], int(match[4]), int(match[5]))
