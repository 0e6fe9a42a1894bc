"""Detection of carriers whose noise power is raised by interference, beyond estimation error."""

import numpy as np

from hil.arrays import Floats, Ints

INTERFERENCE_RATIO = 2.5
"""Two estimates of one noise power, each from `MIN_SPARE_SYMBOLS` symbols, exceed this ratio with probability 0.01."""


def estimate_carrier_noise(noise_power: Floats, carriers: Ints) -> tuple[float, Floats | float]:
    """Return a sounding's `noise_power` and `relative_noise`.

    Args:
        noise_power: The measured noise power of each state, (states,).
        carriers: The carrier index of each state, (states,).

    Returns:
        The mean noise power of the carriers without interference, and each state's noise power relative to it,
        (states,). The latter is the scalar 1 if no carrier has interference.
    """
    carrier_means = np.bincount(carriers, noise_power)[carriers] / np.bincount(carriers)[carriers]
    quiet_mask = carrier_means <= INTERFERENCE_RATIO * carrier_means.min()
    noise_floor = float(noise_power[quiet_mask].mean())
    return noise_floor, 1.0 if quiet_mask.all() else np.where(quiet_mask, 1.0, carrier_means / noise_floor)
