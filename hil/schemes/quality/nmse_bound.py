"""An upper confidence bound on a round's NMSE that holds however the updates are correlated.

The receiver has `estimate = signal + noise`, where `signal` is the sum of the rows with their effective weights. For
any factor, `true_sum = factor * signal - residual`, and the rows' powers bound the residual. The triangle inequality
then bounds the true sum from below and the error from above.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from hil.link import Metrics
from hil.metrics import Metric

ESTIMATED_NMSE_DB = Metric("estimated_nmse_db")
LIKELY_NMSE_DB = Metric("likely_nmse_db")

CONFIDENCE_SIGMAS = 3.5
"""Each random term is bounded at this many standard deviations, which it exceeds in about one case in 2,000."""
NOISE_POWER_MARGIN = 1.4
"""The true noise power is at most this times its estimate: 128 check values measure it to 12%."""
MAX_UNDERESTIMATE_DB = 2.5
"""`estimated_nmse_db` is at most this far below the bound."""
UNBOUNDED_DB = 300.0
"""Stored if the true sum may be zero, which makes the bound infinite, because JSON has no infinity."""


@dataclass(frozen=True)
class Mismatch:
    """States that `true_sum - factor * signal` has a root mean square of at most `max_residual_rms`."""

    factor: float
    max_residual_rms: float


def compute_nmse_bound(estimate_power: float, noise_power: float, length: int, mismatches: Iterable[Mismatch]) -> float:
    """Return the lowest linear bound that any of `mismatches` gives. Powers are mean squares over `length` values."""
    relative_deviation = CONFIDENCE_SIGMAS / math.sqrt(length)
    expected_noise_power = NOISE_POWER_MARGIN * noise_power
    # The chi-squared tail bound of Laurent and Massart, and the noise's component along any one direction.
    max_noise_power = expected_noise_power * (1 + math.sqrt(2) * relative_deviation + relative_deviation**2)
    aligned_noise_rms = relative_deviation * math.sqrt(expected_noise_power)
    excess_power = max(estimate_power - max_noise_power, 0)
    min_signal_rms = math.sqrt(excess_power + aligned_noise_rms**2) - aligned_noise_rms
    bound = math.inf
    for mismatch in mismatches:
        min_true_rms = mismatch.factor * min_signal_rms - mismatch.max_residual_rms
        if min_true_rms > 0:
            bias_rms = abs(1 - mismatch.factor) * min_signal_rms + mismatch.max_residual_rms
            max_error_power = bias_rms * (bias_rms + 2 * aligned_noise_rms) + max_noise_power
            bound = min(bound, max_error_power / min_true_rms**2)
    return bound


def create_nmse_metrics(likely_nmse: float | None, nmse_bound: float) -> Metrics:
    """Return both estimates in decibels. The arguments are linear, and `likely_nmse` is None if there is none."""
    conservative_nmse = max(likely_nmse or 0.0, nmse_bound * 10 ** (-MAX_UNDERESTIMATE_DB / 10))
    return {
        ESTIMATED_NMSE_DB: min(10 * math.log10(conservative_nmse), UNBOUNDED_DB) if conservative_nmse else None,
        LIKELY_NMSE_DB: 10 * math.log10(likely_nmse) if likely_nmse else None,
    }
