"""The `MirrorBank` interface, and the mask validation and wiring that its implementations share."""

import operator
import re
from collections.abc import Collection
from dataclasses import dataclass
from numbers import Integral
from typing import Protocol, runtime_checkable

from mirror_controller.errors import MirrorInputError

MAX_MIRRORS = 16
MAX_SETTLE_S = 10.0
DEFAULT_SETTLE_S = 0.001


@runtime_checkable
class MirrorBank(Protocol):
    """A set of RF mirrors, each of which is switched by one bit of a mask."""

    @property
    def mirror_count(self) -> int: ...

    def apply(self, mask: int) -> None:
        """Return once every mirror holds its new state, or raise `MirrorError`. Bit 0 of `mask` is mirror 0.

        A bank that can detect it raises `StateLostError` if the previous mask did not hold until this call, so applying
        a mask again after a measurement confirms the measurement.
        """


def validate_mask(mask: int, mirror_count: int) -> int:
    """Return `mask` as an `int`. Raise `MirrorInputError` unless it is an integer of at most `mirror_count` bits."""
    try:
        mask = operator.index(mask)
    except TypeError:
        raise MirrorInputError(f"mask must be an integer, not {mask!r:.60}") from None
    if not 0 <= mask < 1 << mirror_count:
        raise MirrorInputError(
            f"mask {mask:#x} does not fit {mirror_count} mirrors, which take 0x0 to {(1 << mirror_count) - 1:#x}"
        )
    return mask


def parse_mask(text: str) -> int:
    """Parse `text` as a mask: `A5C3` as in the protocol, `0x5` or `0b101`. `10` is ambiguous, and is rejected."""
    text = text.strip()
    if re.fullmatch("0b[01]+", text):
        return validate_mask(int(text, 2), MAX_MIRRORS)
    if not re.fullmatch("(0[xX])?[0-9a-fA-F]{1,16}", text):
        raise MirrorInputError(
            f"{text!r:.60} is not a valid mask; write it in hexadecimal (A5C3, 0x5) or binary (0b101)"
        )
    if text.isdigit() and len(text) != 4 and int(text) > 9:
        raise MirrorInputError(
            f"mask {text} is ambiguous; write 0x{text} if it is hexadecimal, {int(text):#x} if decimal"
        )
    return validate_mask(int(text, 16), MAX_MIRRORS)


@dataclass(frozen=True)
class Wiring:
    """How the mirrors are connected to a board's outputs."""

    mirror_count: int
    inverted: Collection[int] = ()
    """Indices of the mirrors that are on while their output is low."""
    settle_s: float = DEFAULT_SETTLE_S

    def __post_init__(self) -> None:
        if not isinstance(self.mirror_count, Integral) or not 1 <= self.mirror_count <= MAX_MIRRORS:
            raise MirrorInputError(f"count is {self.mirror_count!r}; a bank has 1 to {MAX_MIRRORS} mirrors")
        if not 0 <= self.settle_s <= MAX_SETTLE_S:
            raise MirrorInputError(f"settle_s is {self.settle_s}; give 0 to {MAX_SETTLE_S:g} seconds")
        for mirror_index in self.inverted:
            if mirror_index not in range(self.mirror_count):
                raise MirrorInputError(
                    f"inverted names mirror {mirror_index!r}, but the mirrors are 0 to {self.mirror_count - 1}"
                )
        if len(set(self.inverted)) < len(self.inverted):
            raise MirrorInputError("inverted has a duplicate; list the indices of the inverted mirrors, as [0, 3]")

    def to_pins(self, mask: int) -> int:
        """Return the output levels that put the mirrors in state `mask`."""
        return validate_mask(mask, self.mirror_count) ^ sum(1 << int(mirror_index) for mirror_index in self.inverted)

    def to_mask(self, pins: int) -> int:
        """Return the mirror state at the output levels `pins`."""
        return self.to_pins(pins % (1 << self.mirror_count))  # The inversion is its own inverse.
