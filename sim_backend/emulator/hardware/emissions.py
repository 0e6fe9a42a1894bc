"""The log of the frequencies at which an emulated Pluto radiates."""

import math
from collections import deque
from typing import NamedTuple

MUTED_DB = -89.75
MIN_VCO_HZ = 6e9
MAX_LOGGED_EMISSIONS = 1000


class Emission(NamedTuple):
    carrier_hz: float
    gain_db: float


def compute_lo_divider(carrier_hz: float) -> int:
    """Return the power of two that divides a VCO frequency of 6 to 12 GHz to `carrier_hz`."""
    return int(2 ** math.ceil(math.log2(MIN_VCO_HZ / carrier_hz + 1e-9)))


def compute_transient_hz(previous_hz: float, carrier_hz: float) -> float:
    """Return the LO frequency during a retune. The driver writes the new VCO frequency before the new divider."""
    return carrier_hz * compute_lo_divider(carrier_hz) / compute_lo_divider(previous_hz)


class EmissionLog:
    """Records each change to a transmitter that is on and not muted. `initial` is the power-up state, not logged."""

    def __init__(self, initial: Emission) -> None:
        self.emissions: deque[Emission] = deque(maxlen=MAX_LOGGED_EMISSIONS)
        self._current: Emission | None = initial

    def record_setting(self, carrier_hz: float, gain_db: float, *, is_powered: bool) -> None:
        previous = self._current
        self._current = Emission(carrier_hz, gain_db) if is_powered and gain_db > MUTED_DB else None
        if self._current and self._current != previous:
            self.emissions.append(self._current)
