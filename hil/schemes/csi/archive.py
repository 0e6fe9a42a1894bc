"""The stored gain estimates of idle devices, for the rounds in which they send again."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from hil.arrays import Complexes, Floats, Ints, Numbers
from hil.channel.estimators import MeanPower
from hil.link import Sounding
from hil.serialization import stored_keys

UNKNOWN_VARIANCE_RATIO = 1e12
"""An unknown gain gets this many times a measured one's variance, so that averaging ignores it."""


@stored_keys(
    states="states",
    gains="gains",
    gain_variance="gain_variance",
    sounded_at="sounded_at",
    power_total="power_total",
    power_weight="power_weight",
)
@dataclass
class GainArchive:
    """Every array except `states` has one row for each device of the bench. Times are burst counts."""

    states: Ints
    gains: Complexes
    gain_variance: Floats
    sounded_at: Ints
    """-1 for a device whose gains in `states` are unknown."""
    power_total: Floats
    power_weight: Floats
    """The two fields of `MeanPower`, which are independent of the state."""

    @classmethod
    def create_empty(cls, device_count: int) -> Self:
        variance, total, weight = np.zeros((3, device_count))
        gains = np.zeros((device_count, 0), dtype=complex)
        return cls(np.empty(0, dtype=int), gains, variance, np.full(device_count, -1), total, weight)

    def store_estimate(self, devices: Ints, estimate: Sounding, sounded_at: int, power: MeanPower) -> None:
        """`estimate` and `power` have one row for each of `devices`. Gains in other states are discarded."""
        if not np.array_equal(self.states, estimate.states):
            self.states = estimate.states
            self.gains = np.zeros((len(self.gains), estimate.gains.shape[1]), dtype=complex)
            self.sounded_at[:] = -1
        self.gains[devices], self.gain_variance[devices] = estimate.gains, estimate.gain_variance
        self.sounded_at[devices] = sounded_at
        self.power_total[devices], self.power_weight[devices] = power.weighted_sum, power.total_weight

    def get_mean_power(self, devices: Ints) -> MeanPower:
        return MeanPower(self.power_total[devices], self.power_weight[devices])

    def get_estimate(self, devices: Ints, new_sounding: Sounding) -> tuple[Sounding, Numbers]:
        """Return the stored counterpart of `new_sounding` of `devices`, and the mask of the rows that are known."""
        known_mask = self.sounded_at[devices] >= 0
        gains = np.where(known_mask[:, None], self.gains[devices], new_sounding.gains)
        variance = np.where(
            known_mask, self.gain_variance[devices], UNKNOWN_VARIANCE_RATIO * new_sounding.gain_variance
        )
        return replace(new_sounding, gains=gains, gain_variance=variance), known_mask
