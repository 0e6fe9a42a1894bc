"""The effective sample count of a survey: the number of independent samples that it is equivalent to.

Along an axis whose entries have the correlation matrix R, the count is `trace(R)^2 / trace(R^2)`. There are too few
states to estimate R itself, but `|R|^2` is the correlation between the samples' outer products, and only its sum is
needed. An axis counts in full unless its correlation is significant, so that estimation error does not lower the test's
power.

The thresholds are design choices. `benchmarks/independence_calibration.py` measures the resulting error rates.
"""

from dataclasses import dataclass, replace

import numpy as np

from hil.arrays import Complexes, Floats, compute_power
from hil.channel.independence.samples import Samples, clip_samples, compute_covariance
from hil.seeds import create_rng

PROBED_STATE_COUNT = 8
MAX_PROBED_PLACEMENTS = 2**15
"""The correlation between samples is estimated from at most this many leading placements."""
CORRELATION_Z_THRESHOLD = 2.5
KURTOSIS_Z_THRESHOLD = 1.5
"""These two thresholds are in standard errors."""
DUPLICATE_TOLERANCE = 0.02
"""Two samples are duplicates if, up to a common phase, they differ by less than this fraction of their power."""
MAX_COMPARED_SAMPLES = 256
ROUNDING_TOLERANCE = 1e-9


@dataclass(frozen=True)
class EffectiveCount:
    """The effective counts of a survey: in total, and along each axis."""

    samples: float
    placements: float
    carriers: float
    devices: float
    distinct_samples: float
    """The estimated number of distinct samples, which is below the total if samples recur."""


def compute_effective_count(samples: Samples) -> EffectiveCount:
    """Return the effective counts of `samples`, reduced for correlation, duplicates and unequal sample powers."""
    probed_columns = np.unique(np.linspace(0, len(samples.states) - 1, PROBED_STATE_COUNT).round().astype(int))
    gains = samples.gains[..., probed_columns]
    count = _count_from_features(
        _compute_outer_products(gains[:MAX_PROBED_PLACEMENTS]), len(gains), _estimate_distinct_count(gains)
    )
    # Random path loss would mask that two samples have the same fading.
    kurtosis_ratio = _compute_kurtosis_ratio(gains)
    if kurtosis_ratio > 1:
        count = min(
            count, compute_scale_invariant_count(clip_samples(gains, 1)), key=lambda candidate: candidate.samples
        )
    weight_kurtosis = float(np.mean(samples.weights**4) / np.mean(samples.weights**2) ** 2)
    return replace(count, samples=max(count.samples / (kurtosis_ratio * weight_kurtosis), 1.0))


def compute_scale_invariant_count(gains: Complexes) -> EffectiveCount:
    """Return the effective counts of the ratios between states, from (placements, carriers, devices, states)."""
    probed_gains = gains[:MAX_PROBED_PLACEMENTS]
    features, energy = _compute_outer_products(probed_gains), compute_power(probed_gains).sum(axis=-1, keepdims=True)
    features -= energy * (features.sum(axis=(0, 1, 2)) / max(energy.sum(), np.finfo(float).tiny))
    features[np.abs(features) < ROUNDING_TOLERANCE * energy] = 0
    return _count_from_features(features, len(gains), _estimate_distinct_count(gains, ignore_scale=True))


def _compute_outer_products(gains: Complexes) -> Floats:
    """Return each sample's outer product with itself, as a real vector of the same norm."""
    row_indices, column_indices = np.triu_indices(gains.shape[-1])
    products = (
        gains[..., row_indices] * gains[..., column_indices].conj() * np.where(row_indices == column_indices, 1, 2**0.5)
    )
    return np.concatenate([products.real, products.imag], axis=-1)


def _count_from_features(features: Floats, placement_count: float, distinct_count: float) -> EffectiveCount:
    carrier_count, device_count = map(float, features.shape[1:3])
    carrier_count = carrier_count / _compute_inflation(features, axis=1) if placement_count > 1 else 1.0
    device_count = device_count / _compute_inflation(features, axis=2)
    placement_count = min(
        placement_count / _compute_serial_inflation(features - features.mean(axis=0)),
        distinct_count / (carrier_count * device_count),
    )
    return EffectiveCount(
        placement_count * carrier_count * device_count,
        max(placement_count, 1.0),
        carrier_count,
        device_count,
        distinct_count,
    )


def _compute_null_correlation_std(features: Floats) -> float:
    """Return the standard deviation of the correlation between two independent feature vectors."""
    flat = features.reshape(-1, features.shape[-1])
    return float(np.linalg.norm(flat.T @ flat) / np.vdot(flat, flat))


def _compute_serial_inflation(features: Floats) -> float:
    """Return the variance inflation factor along placements: the sum of the centred features' autocorrelation."""
    placement_count = len(features)
    if placement_count < 3 or not features.any():
        return 1.0
    series = features.reshape(placement_count, -1)
    autocovariance = np.fft.irfft(compute_power(np.fft.rfft(series, 2 * placement_count, axis=0)).sum(axis=1))[
        :placement_count
    ]
    autocorrelation = autocovariance[1:] / autocovariance[0] + 1 / placement_count
    standard_error = _compute_null_correlation_std(features) / np.sqrt(features[..., 0].size)
    if autocorrelation[0] < CORRELATION_Z_THRESHOLD * standard_error:
        return 1.0
    max_lag = int(np.argmax(np.append(autocorrelation, 0) <= 0))
    # Centring lowers every lag by the fraction of the series that the window spans.
    bias_factor = max(1 - 2 * max_lag / placement_count, 1 / placement_count)
    return float(min((1 + 2 * (autocorrelation[:max_lag].sum() + standard_error)) / bias_factor, placement_count))


def _compute_inflation(features: Floats, axis: int) -> float:
    """Return the variance inflation factor along `axis`: the number of entries per independent sample."""
    length = features.shape[axis]
    group_count = features[..., 0].size // length
    centred = features - features.mean(axis=(0, 1, 2))
    if length == 1 or group_count == 1 or not centred.any():
        return 1.0
    inflation = np.square(centred.sum(axis=axis)).sum() / np.vdot(centred, centred)
    inflation *= (group_count - 1 / length) / (group_count - 1)
    standard_error = _compute_null_correlation_std(centred) * np.sqrt(2 * (1 - 1 / length) / (group_count - 1))
    return float(min(inflation, length)) if inflation > 1 + CORRELATION_Z_THRESHOLD * standard_error else 1.0


def _compute_duplicate_fraction(rows: Complexes, ignore_scale: bool) -> float:
    """Return the fraction of pairs of `rows` that are duplicates, up to any scale if `ignore_scale` is set."""
    energy = compute_power(rows).sum(axis=1)
    mean_energy = np.sqrt(np.outer(energy, energy)) if ignore_scale else (energy[:, None] + energy) / 2
    duplicate_mask = np.abs(rows @ rows.conj().T) >= (1 - DUPLICATE_TOLERANCE) * mean_energy
    return float((duplicate_mask.sum() - len(rows)) / (len(rows) * (len(rows) - 1)))


def _estimate_distinct_count(gains: Complexes, ignore_scale: bool = False) -> float:
    """Estimate the number of distinct samples, from duplicates in excess of those of Gaussian gains.

    The Gaussian reference has the covariance of `gains`. The order of the samples does not matter.
    """
    rows = gains.reshape(-1, gains.shape[-1])
    sample_count, rng = len(rows), create_rng(0, "distinct samples")
    if sample_count < 2:
        return 1.0
    compared_rows = rows[rng.permutation(sample_count)[:MAX_COMPARED_SAMPLES]]
    pair_count = len(compared_rows) * (len(compared_rows) - 1) / 2
    observed_fraction = _compute_duplicate_fraction(compared_rows, ignore_scale)
    if observed_fraction * pair_count <= CORRELATION_Z_THRESHOLD:
        return float(sample_count)
    mixing = rng.standard_normal((MAX_COMPARED_SAMPLES, 2 * len(compared_rows))).view(complex)
    expected_fraction = _compute_duplicate_fraction(mixing @ compared_rows, ignore_scale)
    if (observed_fraction - 1.5 * expected_fraction) * pair_count <= CORRELATION_Z_THRESHOLD * np.sqrt(
        1 + expected_fraction * pair_count
    ):
        return float(sample_count)
    return sample_count / (1 + (sample_count - 1) * (observed_fraction - expected_fraction) / (1 - expected_fraction))


def _compute_kurtosis_ratio(gains: Complexes) -> float:
    """Return the kurtosis relative to a Gaussian's, or 1 if the excess is not significant.

    Shadowing and varying distances multiply the variance of a sample correlation by this factor.
    """
    rows, matrix = gains.reshape(-1, gains.shape[-1]), compute_covariance(gains)
    trace, squared_norm = float(np.trace(matrix).real), float(compute_power(matrix).sum())
    if not squared_norm:
        return 1.0
    fourth_powers = compute_power(rows).sum(axis=1) ** 2 / (trace**2 + squared_norm) * (1 + 1 / len(rows))
    kurtosis, rank = float(fourth_powers.mean()), trace**2 / squared_norm
    if kurtosis < 1 + KURTOSIS_Z_THRESHOLD * np.sqrt(2 / (rank * (rank + 1) * len(rows))):
        return 1.0
    # A heavy tail is usually undersampled, so allow for one standard error more.
    return kurtosis + float(fourth_powers.std() / len(rows) ** 0.5)
