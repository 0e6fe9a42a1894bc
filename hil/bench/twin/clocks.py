"""Fits the oscillators' noise coefficients to the measured carrier angles, by the Allan variance.

For fractional-frequency noise `S_y(f) = h0 + h1 / f + h2 / f^2`, the second difference of a carrier's angle over the
time t has the variance `(2 pi f)^2 (h0 t + 4 ln 2 h1 t^2 + 4 pi^2 / 3 h2 t^3)`. Only differences between two radios
can be measured, and their variances add.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from hil.arrays import Floats, Ints
from hil.errors import BenchError

MAX_LAG_FRACTION = 1 / 16
"""Longest lag, as a fraction of the record. Longer lags have too few independent differences. A design choice."""
MIN_DIFFERENCE_COUNT = 32
"""A lag with fewer valid second differences is omitted. A design choice."""
OUTLIER_RATIO = 4.0
"""A radio is fitted separately if its angle variance exceeds this multiple of both the median pair's variance and the
variance due to measurement noise and path wander. A design choice."""
MIN_OUTLIER_VARIANCE_RAD2 = math.radians(2) ** 2
"""A radio with a smaller angle variance is never an outlier. A design choice."""
MAX_MEASUREMENT_VARIANCE_RAD2 = math.radians(3) ** 2
"""A transmitter with a larger measurement variance is excluded, since it reveals too little about its oscillator. A
design choice."""
COMPARISON_LAG_S = 0.03
"""The lag at which radios are compared to find outliers."""
DRIFT_MARGIN = 8.0
"""Drift is fitted only above this multiple of the variance that a frequency random walk explains. The margin is a
design choice: a few radios and seconds estimate that variance only roughly, and a spurious drift raises the twin's NMSE
by several dB."""


@dataclass(frozen=True)
class ClockFit:
    """The fitted oscillator model of a bench."""

    coefficients: Floats
    """h0, h1 and h2 of one typical radio."""
    drift_per_s: float
    """Half-width of the uniform distribution of fractional frequency drift, in 1/s."""
    outlier_coefficients: dict[int, Floats]
    """h0, h1 and h2 of each much noisier radio, by index. The receiver's index follows the transmitters'."""


def fit_clocks(
    angles_rad: Floats,
    variance_rad2: Floats,
    wander_rad2_per_s: Floats,
    lock_indices: Ints,
    step_s: float,
    carrier_hz: float,
) -> ClockFit:
    """Fit h0, h1, h2 and the drift to the measured carrier angles.

    Args:
        angles_rad: Angles relative to the receiver, (steps, transmitters), with NaN in gaps.
        variance_rad2: Measurement variance of each angle, with the same shape and gaps.
        wander_rad2_per_s: Each transmitter's angle diffusion due to path wander, which would otherwise bias h0.
        lock_indices: (steps,). The angles are continuous only while this value is constant.
        step_s: Time between steps.
        carrier_hz: Carrier frequency.

    Raises:
        BenchError: No lock lasted long enough for three lags.
    """
    angles_rad = np.column_stack([angles_rad, 0 * angles_rad[:, 0]])
    lags, pair_variances = _compute_pair_variances(angles_rad, lock_indices)
    times_s, radio_count = lags * step_s, angles_rad.shape[1]
    lag_index, wander_rad2_per_s = np.abs(np.log(times_s / COMPARISON_LAG_S)).argmin(), np.append(wander_rad2_per_s, 0)
    noise_rad2 = np.append(np.nanmean(variance_rad2, axis=0), 0)
    measurable_mask = noise_rad2 <= max(MAX_MEASUREMENT_VARIANCE_RAD2, noise_rad2[:-1].min())
    explained_rad2 = 6 * noise_rad2 + 2 * wander_rad2_per_s * times_s[lag_index]
    min_pair_rad2 = np.where(np.eye(radio_count, dtype=bool) | ~measurable_mask, np.inf, pair_variances[lag_index]).min(
        axis=1
    )
    outlier_mask = measurable_mask & (
        min_pair_rad2
        > np.maximum(
            OUTLIER_RATIO * np.maximum(np.median(min_pair_rad2[measurable_mask]), explained_rad2),
            MIN_OUTLIER_VARIANCE_RAD2,
        )
    )
    inliers = np.flatnonzero(measurable_mask & ~outlier_mask)

    def fit_coefficients(variances: Floats, wander: float) -> Floats:
        """Fit h0, h1 and h2. A constant term absorbs measurement noise; long lags are weighted down."""
        terms = np.column_stack([times_s**0, times_s, 4 * math.log(2) * times_s**2, 4 * math.pi**2 / 3 * times_s**3])
        weights = 1 / (np.sqrt(lags) * (variances + 1e-12))
        solution = nnls(terms * weights[:, None], variances * weights)[0][1:]
        return np.asarray((solution - [2 * wander, 0, 0]).clip(0) / (2 * math.pi * carrier_hz) ** 2)

    typical_rad2 = pair_variances[:, inliers][:, :, inliers].sum(axis=(1, 2)) / (2 * len(inliers) * (len(inliers) - 1))
    outlier_coefficients = {
        radio: fit_coefficients(
            (pair_variances[:, radio, inliers].mean(-1) - typical_rad2).clip(0), float(wander_rad2_per_s[radio])
        )
        for radio in np.flatnonzero(outlier_mask).tolist()
    }
    coefficients = fit_coefficients(typical_rad2, float(wander_rad2_per_s[inliers].mean()))
    return ClockFit(
        coefficients,
        _estimate_drift_per_s(angles_rad[:, inliers], lock_indices, step_s, carrier_hz, coefficients[2]),
        outlier_coefficients,
    )


def _estimate_drift_per_s(angles_rad: Floats, lock_indices: Ints, step_s: float, carrier_hz: float, h2: float) -> float:
    """Estimate the drift's half-width, less the variance `2 pi^2 h2 / duration` that a frequency random walk adds."""
    longest_lock_mask = (lock_indices == np.bincount(lock_indices).argmax()) & ~np.isnan(angles_rad).any(axis=1)
    times_s = np.flatnonzero(longest_lock_mask) * step_s
    drifts = np.polyfit(times_s, angles_rad[longest_lock_mask], 2)[0] / (math.pi * carrier_hz)
    random_walk_variance = DRIFT_MARGIN * 2 * math.pi**2 * h2 / np.ptp(times_s)
    return math.sqrt(3 * max(drifts.var(ddof=1) - random_walk_variance, 0))


def _compute_pair_variances(angles_rad: Floats, lock_indices: Ints) -> tuple[Ints, Floats]:
    """Return the lags, and the variance of the second difference for each pair of radios: (lags, radios, radios)."""
    lags, pair_variances = [], []
    for lag in 2 ** np.arange(int(math.log2(MAX_LAG_FRACTION * len(lock_indices))) + 1):
        second_differences = angles_rad[2 * lag :] - 2 * angles_rad[lag:-lag] + angles_rad[: -2 * lag]
        second_differences = second_differences[
            (lock_indices[2 * lag :] == lock_indices[: -2 * lag]) & ~np.isnan(second_differences).any(axis=1)
        ]
        if len(second_differences) >= MIN_DIFFERENCE_COUNT:
            lags.append(lag)
            pair_variances.append((second_differences[:, :, None] - second_differences[:, None]).var(axis=0))
    if len(lags) < 3:
        raise BenchError("no lock lasted long enough to measure the clocks; resolve the warnings above")
    return np.array(lags), np.array(pair_variances)
