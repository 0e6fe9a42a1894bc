"""The simulated time of a channel that moves, and the expected ageing of its soundings."""

import math
from dataclasses import dataclass

from hil.serialization import stored_keys


@stored_keys(time_s="time_s", sounded_at_s="sounded_at_s")
@dataclass
class ChannelClock:
    """Its fields are its complete state."""

    time_s: float = 0.0
    sounded_at_s: float | None = None
    """The time of the gains that the latest sounding measured, or None if there is no such sounding."""

    def advance_by_sounding(self, duration_s: float, csi_delay_s: float) -> float:
        """Add `duration_s`, and return the time of the measured gains: `csi_delay_s` before the sounding's middle."""
        self.sounded_at_s = self.time_s + duration_s / 2 - csi_delay_s
        self.time_s += duration_s
        return self.sounded_at_s

    def compute_ageing(self, doppler_hz: float) -> float:
        """Return `2 (1 - J0(2 pi doppler_hz age))`, the expected squared change of a CN(0, 1) gain since sounding."""
        if not doppler_hz or self.sounded_at_s is None:
            return 0.0
        from scipy.special import j0  # The import takes 0.3 s, and a channel without Doppler does not need it.

        return 2 * (1 - float(j0(2 * math.pi * doppler_hz * (self.time_s - self.sounded_at_s))))
