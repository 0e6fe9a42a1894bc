"""Exact confidence bounds on the magnitude of the correlation between two circular Gaussian gains."""

import math

import numpy as np
from scipy.special import betainc, gammaln, ndtri, xlog1py, xlogy

STATISTICAL_POWER = 0.85
"""The probability of a conclusive verdict that `estimate_required_samples` targets."""
SIGNIFICANCE_LEVEL = 0.05
"""The probability that a one-sided confidence bound is wrong."""


def compute_cdf(observed: float, true_correlation: float, sample_count: int) -> float:
    """Return the probability that `sample_count` independent samples have a correlation r of at most `observed`.

    For p = `true_correlation`, `r^2 (1 - p^2) / (1 - p^2 r^2)` is Beta(1 + k, sample_count - 1), where k is
    Binomial(sample_count - 1, p^2).
    """
    trial_count, true_squared = sample_count - 1, true_correlation**2
    half_width = 8 * math.sqrt(trial_count * true_squared * (1 - true_squared)) + 16
    k = np.arange(
        max(0, int(trial_count * true_squared - half_width)),
        min(trial_count, int(trial_count * true_squared + half_width)) + 1,
    )
    log_weights = (
        gammaln(sample_count)
        - gammaln(k + 1)
        - gammaln(sample_count - k)
        + xlogy(k, true_squared)
        + xlog1py(trial_count - k, -true_squared)
    )
    statistic = observed**2 * (1 - true_squared) / (1 - true_squared * observed**2)
    return float(np.exp(log_weights) @ betainc(1 + k, trial_count, statistic))


def _invert_cdf(observed: float, sample_count: int, probability: float) -> float:
    """Return the true correlation at which `compute_cdf` equals `probability`, by bisection."""
    low, high = 0.0, 1.0
    for _ in range(20):
        middle = (low + high) / 2
        low, high = (
            (middle, high) if compute_cdf(min(observed, 1.0), middle, sample_count) > probability else (low, middle)
        )
    return round(low, 5)


def compute_upper_bound(observed: float, sample_count: int) -> float:
    """Return the upper confidence bound on the true correlation, at the level `1 - SIGNIFICANCE_LEVEL`."""
    return 1.0 if sample_count < 2 else _invert_cdf(observed, sample_count, SIGNIFICANCE_LEVEL)


def compute_lower_bound(
    max_observed: float, sample_count: int, pair_count: int, risk: float = SIGNIFICANCE_LEVEL
) -> float:
    """Return a lower confidence bound on the largest true correlation of `pair_count` pairs, at the level `1 - risk`.

    `max_observed` is the largest sample correlation. The bound has a Bonferroni correction for `pair_count`.
    """
    return 0.0 if sample_count < 2 else _invert_cdf(max_observed, sample_count, 1 - risk / pair_count)


def estimate_required_samples(assumed_correlation: float, margin: float, pair_count: int) -> float:
    """Return the approximate sample count for a conclusive verdict against `margin` on `pair_count` pairs.

    The largest true correlation is taken to be `assumed_correlation`. `atanh` of a sample correlation has the variance
    1 / (2 sample_count), and near zero its square is exponentially distributed.
    """
    gap = math.atanh(min(assumed_correlation, 0.999)) - math.atanh(margin)
    if gap == 0:
        return math.inf
    if gap > 0:
        return float((ndtri(1 - SIGNIFICANCE_LEVEL / pair_count) + ndtri(STATISTICAL_POWER)) ** 2 / (2 * gap**2))
    worst_pair_samples = (ndtri(1 - SIGNIFICANCE_LEVEL) + ndtri(STATISTICAL_POWER)) ** 2 / (2 * gap**2)
    all_pairs_samples = (
        ndtri(1 - SIGNIFICANCE_LEVEL) / 2**0.5 + math.log(pair_count / (1 - STATISTICAL_POWER)) ** 0.5
    ) ** 2 / math.atanh(margin) ** 2
    return float(max(worst_pair_samples, all_pairs_samples))
