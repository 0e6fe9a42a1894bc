"""Channel estimation over several soundings: averaging, change detection and linear MMSE shrinkage."""

from dataclasses import dataclass, replace

import numpy as np

from hil.arrays import Complexes, Floats
from hil.link import Sounding
from hil.serialization import stored_keys

OUTLIER_THRESHOLD = 5.0
"""Under noise alone, a gain's squared error exceeds this multiple of its variance with probability exp(-5) < 0.01."""
CHANGE_THRESHOLD = 9.0
"""Under noise alone, a gain's squared error exceeds this multiple of its variance with probability exp(-9) = 1/8,000.
"""
_EPSILON = 1e-300


def average_soundings(old: Sounding, new: Sounding, forgetting_factor: float) -> Sounding:
    """Return the inverse-variance weighted mean of two soundings of the same states.

    The precision of `old` is multiplied by `forgetting_factor`. If a device's two gains differ by more than noise
    explains, the excess is added to the variance of its old gain.
    """
    difference = new.gains - old.gains
    excess_variance = (np.abs(difference) ** 2).mean(axis=1) - OUTLIER_THRESHOLD * (
        old.gain_variance + new.gain_variance
    )
    old_variance = old.gain_variance + forgetting_factor * np.maximum(excess_variance, 0)
    update_weights = old_variance / (old_variance + forgetting_factor * new.gain_variance)
    min_update_weight = float(update_weights.min())
    return replace(
        new,
        gains=old.gains + update_weights[:, None] * difference,
        gain_variance=update_weights * new.gain_variance,
        noise_power=min_update_weight * new.noise_power + (1 - min_update_weight) * old.noise_power,
    )


def has_gain_changed(old: Complexes, new: Complexes, variance: Floats) -> bool:
    """Return whether any gain differs between `old` and `new`, (devices, states), by more than noise explains.

    `variance` is the variance of each device's difference under noise alone, (devices,).
    """
    return bool((np.abs(new - old) ** 2 > (CHANGE_THRESHOLD + np.log(new.size)) * variance[:, None]).any())


def estimate_decorrelation(old: Sounding, new: Sounding, mean_power: Floats) -> tuple[float, float]:
    """Estimate one minus the correlation between the gains of two soundings of the same states.

    Each device is weighted by the inverse variance of its estimate. `mean_power` is its mean power gain, (devices,).

    Returns:
        The estimate, which is 0 on a static channel and 1 after independent fading, and the threshold that noise alone
        rarely exceeds.
    """
    scale = 2 * mean_power + _EPSILON
    noise = (old.gain_variance + new.gain_variance) / scale
    excess = (np.abs(new.gains - old.gains) ** 2).mean(axis=1) / scale - noise
    estimate = 1.0
    for _ in range(3):  # A device's standard deviation is its noise plus the unknown estimate, so iterate.
        weights = 1 / (noise + max(estimate, 1e-12)) ** 2
        weights /= weights.sum()
        estimate = float(weights @ excess)
    # Squared errors are exponentially distributed, so a mean over few devices has a long tail.
    sigma_count = 3 + 4 * float(np.linalg.norm(weights))
    return estimate, sigma_count * float(np.linalg.norm(weights * noise))


@stored_keys(weighted_sum="total", total_weight="weight")
@dataclass(frozen=True)
class MeanPower:
    """A running mean of each device's power gain. A sounding's weight is its state count times `repeat_count^2`.

    That is proportional to its inverse variance where noise dominates.
    """

    weighted_sum: Floats | float = 0.0
    total_weight: Floats | float = 0.0

    def with_sounding(self, sounding: Sounding, repeat_count: int) -> MeanPower:
        """Return a new running mean that includes `sounding`, which was measured with `repeat_count` pilot repeats."""
        weight = float(repeat_count) ** 2 * len(sounding.states)
        return MeanPower(self.weighted_sum + weight * _compute_excess_power(sounding, 1.0), self.total_weight + weight)

    def estimate_power(self, sounding: Sounding, repeat_count: float) -> Floats:
        """Return each device's mean power gain, (devices,).

        The result is at least half its own standard error, and at least a lower confidence bound from `sounding`.
        """
        standard_error: Floats = sounding.gain_variance * repeat_count / self.total_weight**0.5
        lower_bound = _compute_excess_power(sounding, OUTLIER_THRESHOLD).clip(min=standard_error / 2)
        return lower_bound.clip(min=self.weighted_sum / self.total_weight)


def shrink_gains(sounding: Sounding, mean_power: Floats) -> Sounding:
    """Return `sounding` with linear MMSE gains: `gains * mean_power / (mean_power + gain_variance)`.

    Least-squares gains overestimate a device that is below the noise floor. `mean_power` has the shape (devices,).
    """
    shrinkage = (mean_power + _EPSILON) / (mean_power + sounding.gain_variance + _EPSILON)
    return replace(sounding, gains=sounding.gains * shrinkage[:, None])


def _compute_excess_power(sounding: Sounding, variance_multiple: float) -> Floats:
    """Return each device's mean `|gain|^2` minus `variance_multiple` times its gain variance, (devices,)."""
    return np.asarray((np.abs(sounding.gains) ** 2).mean(axis=1) - variance_multiple * sounding.gain_variance)
