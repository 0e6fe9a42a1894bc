"""Uniform sampling of a round's devices."""

import numpy as np

from hil.arrays import Ints

RNG_PURPOSE = "batches"
"""The random stream of a round, from which first its devices and then their batches are drawn."""


def sample_devices(device_count: int, selected_count: int | None, rng: np.random.Generator) -> Ints:
    """Return `selected_count` distinct device indices in ascending order, or all of them if it is None."""
    devices = np.arange(device_count)
    return np.sort(rng.choice(devices, selected_count, replace=False)) if selected_count else devices
