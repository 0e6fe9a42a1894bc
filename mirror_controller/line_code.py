"""The line code for the driver's commands, which prevents a bootloader from decoding them as its own.

After a reset the board's bootloader receives at 115200 baud, and so takes one sample every 4.25 of the driver's bits.
Optiboot erases a page of the firmware when it receives the byte `d`, which begins with three consecutive low samples,
and plain text can produce that pattern. In the bytes used here, no two low bits are 4 or 5 bits apart, counting the
start bit. Two consecutive samples within one byte are therefore never both low, and three samples are too close
together to span three bytes.

The newline is the one exception. It is harmless because the next byte is the `@`, which is low only in its start bit.
firmware/line_code.c is the decoder.
"""

import re

_DIGITS = bytes.fromhex("1f 3e 3f 5f 7c 7d 7e 7f 9f be bf db df f8 f9 fa")
_ESCAPE = 0xFB
"""Prefix of a character that is not in `_SYMBOLS`. The character's two hexadecimal digits follow."""
_SYMBOLS = {b"%X" % value: byte for value, byte in enumerate(_DIGITS)}
_SYMBOLS |= {b" ": 0xFC, b"~": 0xFD, b"SET": 0xFE, b"@": 0xFF, b"\n": 0x0A}

OLD_FIRMWARE_REPLY = b"ERR BYTE"
"""The reply of firmware 1.0, which accepts only plain text, to every encoded command."""


def encode(frame: bytes) -> bytes:
    """Return the line-coded bytes of `frame`, from its `@` to its newline."""
    encoded = bytearray()
    for token in re.findall(rb"SET|.", frame, re.DOTALL):
        encoded += bytes(
            [_SYMBOLS[token]] if token in _SYMBOLS else [_ESCAPE, *(_DIGITS[digit] for digit in divmod(token[0], 16))]
        )
    return bytes(encoded)
