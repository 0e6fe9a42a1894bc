"""The receiver interface for scanning a band while all transmitters are off."""

from collections.abc import Callable
from dataclasses import dataclass

from hil.arrays import Complexes
from hil.link import Level


@dataclass(frozen=True)
class Listener:
    """A receiver that captures at any carrier within `range_hz`."""

    level: Level
    name: str
    range_hz: tuple[float, float]
    """The tuning range of its LO."""
    capture: Callable[[float, int], Complexes]
    """`capture(carrier_hz, block_count)` tunes the LO, then returns that many new blocks in one array."""
