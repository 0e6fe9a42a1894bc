"""The equivalence test: states are independent only if the data rule out a correlation at the margin."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from hil.arrays import Floats
from hil.channel.independence import coherence, spread
from hil.channel.independence.effective_samples import EffectiveCount
from hil.channel.independence.samples import MIN_PLACEMENTS, Samples, compute_correlation, get_pair_values
from hil.channel.independence.validity import find_inconclusive_reason
from hil.serialization import stored_keys

VerdictLabel = Literal["independent", "correlated", "inconclusive"]

MAX_MORE_PLACEMENTS = 10_000
RESOLUTION = 0.1
"""An estimated correlation is near the margin if it is within this distance of it."""
MIN_PLACEMENTS_FOR_DIAGNOSIS = 32
"""With fewer placements, `find_inconclusive_reason` has many false alarms, so the advice is to take more placements."""


@stored_keys(
    states="states",
    verdict="verdict",
    reason="reason",
    max_correlation="max_correlation",
    worst_pair="worst_pair",
    lower_bound="lower_bound",
    upper_bound="upper_bound",
    more_placements="more_placements",
)
@dataclass(frozen=True)
class Verdict:
    """The result of the equivalence test on `states`."""

    states: tuple[int, ...]
    verdict: VerdictLabel
    reason: str
    max_correlation: float
    worst_pair: tuple[int, int]
    lower_bound: float
    """The 95% lower bound on the largest true correlation, corrected for the number of pairs."""
    upper_bound: float
    """The 95% upper bound on the largest true correlation."""
    more_placements: int | None
    """The approximate number of additional placements that would resolve `inconclusive`, or None if none would."""


def assess_independence(
    samples: Samples,
    count: EffectiveCount,
    margin: float,
    invalid_reason: str | None = None,
    placement_fraction: float = 1,
) -> Verdict:
    """Test whether all states of `samples` are independent.

    Args:
        samples: The normalized gains.
        count: The effective counts of `samples`.
        margin: The correlation that every pair must be significantly below.
        invalid_reason: If given, the verdict is `inconclusive` with this reason.
        placement_fraction: The fraction of the survey's placements that `samples` holds. It scales `more_placements`.
    """
    correlations = get_pair_values(compute_correlation(samples.signal_covariance))
    first_state, second_state = (
        int(samples.states[indices[correlations.argmax()]]) for indices in np.triu_indices(len(samples.states), 1)
    )
    max_correlation, pair_count, sample_count = float(correlations.max()), len(correlations), round(count.samples)

    # Noise is Gaussian too, so the bounds are exact for the noisy gains. It can only have lowered the correlation.
    noisy_correlation = float(get_pair_values(compute_correlation(samples.measured_covariance)).max())
    attenuation = float(np.sqrt(np.sort(samples.compute_signal_fractions())[:2].prod()))
    lower = min(coherence.compute_lower_bound(noisy_correlation, sample_count, pair_count), max_correlation)
    if uses_clipped_bound := lower <= margin < max_correlation:
        lower = min(max(lower, spread.compute_lower_bound(samples.gains, correlations)), max_correlation)
    upper = max(
        min(coherence.compute_upper_bound(noisy_correlation, sample_count) / max(attenuation, 1e-9), 1.0),
        max_correlation,
    )

    def create_verdict(verdict: VerdictLabel, reason: str, additional_placements: int | None = None) -> Verdict:
        states = tuple(samples.states.tolist())
        return Verdict(
            states, verdict, reason, max_correlation, (first_state, second_state), lower, upper, additional_placements
        )

    if invalid_reason:
        return create_verdict("inconclusive", invalid_reason)
    if lower > margin:
        suffix = " A few strong samples hold most of the power, but the weaker ones show the same." * uses_clipped_bound
        return create_verdict(
            "correlated", _describe_correlation(first_state, second_state, correlations, margin) + suffix
        )
    if samples.placement_count > 1 and count.distinct_samples < 2 and count.distinct_samples < samples.weights.size / 2:
        return create_verdict(
            "inconclusive", "The placements are all alike; move the antennas half a wavelength or more."
        )
    distinct_placements = min(count.placements, count.samples)
    passed = upper < margin and round(distinct_placements) >= MIN_PLACEMENTS
    if (passed or samples.placement_count >= MIN_PLACEMENTS_FOR_DIAGNOSIS) and (
        reason := find_inconclusive_reason(samples, count.samples)
    ):
        return create_verdict("inconclusive", reason)
    if passed:
        return create_verdict(
            "independent", f"Every pair correlates below {upper:.2f}, under the margin of {margin:g}."
        )

    assumed_correlation = coherence.compute_lower_bound(noisy_correlation, sample_count, pair_count, risk=0.25) / max(
        attenuation, 1e-9
    )
    required_samples = coherence.estimate_required_samples(assumed_correlation, margin, pair_count)
    is_near_margin = abs(max_correlation - margin) <= RESOLUTION
    if not is_near_margin:
        # With few samples, `assumed_correlation` can equal the margin by chance, which makes the count unbounded.
        resolvable = margin + math.copysign(RESOLUTION, max_correlation - margin)
        required_samples = min(required_samples, coherence.estimate_required_samples(resolvable, margin, pair_count))
    required_placements = required_samples / count.samples * samples.placement_count
    required_placements = max(
        required_placements,
        MIN_PLACEMENTS / distinct_placements * samples.placement_count,
        1.25 * samples.placement_count,
    )
    estimate_text = f"States {first_state} and {second_state} correlate at an estimated {max_correlation:.2f}"
    uncertainty_text = (
        f"{estimate_text}, but with {count.samples:.0f} effective sample{'s' * (sample_count != 1)} "
        f"the largest correlation may lie anywhere between {lower:.2f} and {upper:.2f}, and the margin is {margin:g}"
    )
    if required_placements > samples.placement_count + MAX_MORE_PLACEMENTS:
        if is_near_margin:
            return create_verdict(
                "inconclusive", f"{estimate_text}, which is too near the margin of {margin:g} to tell."
            )
        return create_verdict("inconclusive", f"{uncertainty_text}; take placements that differ more from each other.")
    additional_placements = math.ceil((required_placements - samples.placement_count) / placement_fraction)
    explanation = (
        f"It takes {MIN_PLACEMENTS} different placements to call states independent"
        if upper < margin
        else uncertainty_text
    )
    return create_verdict(
        "inconclusive",
        f"{explanation}; take about {additional_placements} more placement{'s' * (additional_placements > 1)}.",
        additional_placements,
    )


def _describe_correlation(first_state: int, second_state: int, correlations: Floats, margin: float) -> str:
    reason = (
        f"States {first_state} and {second_state} correlate at {correlations.max():.2f}, "
        f"which is surely above {margin:g}."
    )
    if len(correlations) > 1 and correlations.min() > margin:
        reason += f" No pair correlates below {math.floor(correlations.min() * 100) / 100:.2f}."
    return reason
