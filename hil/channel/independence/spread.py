"""A lower bound on the correlation for surveys whose power varies widely between placements.

A few strong placements dominate an ordinary sample correlation, so its bounds are wide even if all placements agree.
Here the strong placements are clipped, which gives weight to the weak ones. Clipping and the noise of the weak
placements both lower a correlation, so the bound can show that states are correlated but never that they are
independent.

The constants are design choices. `benchmarks/independence_calibration.py` measures the resulting error rates.
"""

import numpy as np

from hil.arrays import Complexes, Floats
from hil.channel.independence import coherence
from hil.channel.independence.duplicates import DUPLICATE_CORRELATION
from hil.channel.independence.effective_samples import compute_scale_invariant_count
from hil.channel.independence.samples import (
    clip_samples,
    compute_correlation,
    compute_covariance,
    compute_sample_powers,
)

MIN_POWER_SPREAD = 10.0
"""The bound applies above this ratio of the largest sample power to the tenth percentile. Fixed antennas give about 1.
"""
CLIP_FRACTIONS = (1 / 16, 1 / 8, 1 / 3, 1)
"""The fractions of the samples to clip, each tried in turn. Small ones suit a survey whose weak samples are noise."""
SIGNIFICANCE_LEVEL = 0.01
"""The probability that this bound is wrong. It adds to the significance level of the ordinary bound."""
SAMPLE_COUNT_FACTOR = 0.5
"""The factor on the effective sample count, unless most pairs are duplicates.

Without it, independent states that are measured in very small steps within one antenna lobe are reported as correlated
up to 20% of the time.
"""
MIN_DISTINCT_SAMPLES = 3
"""The minimum effective sample count if most pairs are duplicates.

Only the power can then show that neighbouring placements differ, and a wide spread implies at least three distinct
placements: a strong, an intermediate and a weak one.
"""


def compute_lower_bound(gains: Complexes, correlations: Floats) -> float:
    """Return a lower confidence bound on the largest correlation, or 0 if the power spread is not wide.

    Args:
        gains: (placements, carriers, devices, states).
        correlations: One correlation for each pair of states, in the order of `get_pair_values`.
    """
    # As in Simes's test, k pairs that all pass need a correction for only 1/k of the pairs.
    duplicate_count = int(np.sum(correlations >= DUPLICATE_CORRELATION))
    passing_count = max(duplicate_count, 1)
    pair_index, pair_count = np.argsort(correlations)[-passing_count], round(len(correlations) / passing_count)
    pair_gains = gains[..., [indices[pair_index] for indices in np.triu_indices(gains.shape[-1], 1)]]
    if compute_sample_powers(pair_gains).max() <= MIN_POWER_SPREAD * np.quantile(
        compute_sample_powers(pair_gains), 0.1
    ):
        return 0.0
    bounds = []
    for fraction in CLIP_FRACTIONS:
        clipped_gains = clip_samples(pair_gains, fraction)
        weights = compute_sample_powers(clipped_gains)
        efficiency = weights.mean() ** 2 / np.mean(weights**2)
        sample_count = float(efficiency) * compute_scale_invariant_count(clipped_gains).samples
        if 2 * duplicate_count > len(correlations):
            sample_count = max(sample_count, min(float(efficiency) * weights.size, MIN_DISTINCT_SAMPLES))
        else:
            sample_count *= SAMPLE_COUNT_FACTOR
        bounds.append(
            coherence.compute_lower_bound(
                compute_correlation(compute_covariance(clipped_gains))[0, 1],
                round(sample_count),
                pair_count,
                SIGNIFICANCE_LEVEL,
            )
        )
    return max(bounds)
