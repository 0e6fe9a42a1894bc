"""Switch RF mirrors. This package needs only pyserial."""

from mirror_controller.avrdude import flash
from mirror_controller.bank import MirrorBank, parse_mask
from mirror_controller.errors import BoardMismatchError, MirrorError, MirrorInputError, StateLostError
from mirror_controller.protocol import BoardInfo
from mirror_controller.serial_bank import SerialBank

__all__ = [
    "BoardInfo",
    "BoardMismatchError",
    "MirrorBank",
    "MirrorError",
    "MirrorInputError",
    "SerialBank",
    "StateLostError",
    "flash",
    "parse_mask",
]
