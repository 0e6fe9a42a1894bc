"""The devices' computing times, and the deadline after which the server stops waiting for them."""

from dataclasses import dataclass

import numpy as np

from hil.arrays import Floats, Ints
from hil.errors import InputError
from hil.learning.settings import TrainingSettings
from hil.seeds import create_rng


@dataclass(frozen=True)
class ComputeTiming:
    """A device takes `min_times_s * (1 + jitter * Exp(1))` to train, independently in each round."""

    min_times_s: Floats
    """(devices,)."""
    jitter: float
    deadline_s: float | None
    seed: int

    @classmethod
    def from_settings(cls, training: TrainingSettings, device_count: int, seed: int) -> ComputeTiming:
        """Validate `training` against `device_count`, or raise `InputError`."""
        times_s, deadline_s = training.compute_time_s, training.deadline_s
        if isinstance(times_s, tuple) and len(times_s) != device_count:
            raise InputError(f"training.compute_time_s: {len(times_s)} times for {device_count} devices")
        min_times_s = np.full(device_count, times_s, dtype=float)
        if deadline_s is not None and deadline_s < min_times_s.min():
            raise InputError(
                f"training.deadline_s is {deadline_s:g}, but the lowest compute_time_s is {min_times_s.min():g}, "
                "so no device can meet it"
            )
        return cls(min_times_s, training.compute_jitter, deadline_s, seed)

    def wait_for_devices(self, round_index: int, devices: Ints) -> tuple[Ints, float]:
        """Return those of `devices` that meet the deadline, and the time in seconds for which the server waits.

        If none meets it, the server waits for the first that finishes.
        """
        times_s = self.min_times_s[devices]
        if self.jitter:
            delays = create_rng(self.seed, "compute time", round_index).exponential(self.jitter, len(self.min_times_s))
            times_s = times_s * (1 + delays[devices])
        wait_s = float(times_s.max())
        if self.deadline_s is None or wait_s <= self.deadline_s:
            return devices, wait_s
        wait_s = max(self.deadline_s, float(times_s.min()))
        return devices[times_s <= wait_s], wait_s
