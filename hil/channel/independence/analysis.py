"""The complete analysis of a survey: independence, rank, state selection, fading and mirror faults."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hil.arrays import Floats
from hil.channel.independence import mirrors
from hil.channel.independence.duplicates import find_duplicate_states
from hil.channel.independence.effective_samples import EffectiveCount, compute_effective_count
from hil.channel.independence.fading import FadingFit, fit_fading
from hil.channel.independence.rank import Rank, measure_rank
from hil.channel.independence.samples import Samples, compute_correlation
from hil.channel.independence.state_selection import SummationScore, recommend_states, select_state_sets
from hil.channel.independence.validity import Validity, assess_validity
from hil.channel.independence.verdict import Verdict, assess_independence
from hil.channel.survey import Survey
from hil.errors import InputError
from hil.serialization import to_stored

FORMAT_VERSION = 1
MAX_SELECTED_STATES = 16


@dataclass(frozen=True)
class Analysis:
    """The fields from `overall_verdict` to `recommended` cover the requested states, and the others all states."""

    survey: Survey
    samples: Samples
    margin: float
    overall_verdict: Verdict
    correlations: Floats
    """The correlations between `overall_verdict.states`, corrected for noise if the survey has repeats."""
    duplicate_states: list[tuple[int, ...]]
    rank: Rank
    least_correlated: list[Verdict]
    best_for_summation: list[SummationScore]
    recommended: SummationScore | None
    """The candidate states for training. None if the survey is invalid or has one placement."""
    effective_count: EffectiveCount
    validity: Validity
    fading: FadingFit | None
    correlation_by_distance: list[mirrors.DistanceCorrelation]
    mirror_effects: list[mirrors.MirrorEffect]
    shorted_mirrors: list[tuple[int, int]] | None
    skipped_checks: list[str]

    @property
    def verdict(self) -> str:
        return self.overall_verdict.verdict

    @property
    def dead_mirrors(self) -> list[int] | None:
        """The indices of the mirrors without effect, or None if no mirror could be checked."""
        if all(effect.dead is None for effect in self.mirror_effects):
            return None
        return [effect.mirror for effect in self.mirror_effects if effect.dead]

    def to_summary(self) -> dict[str, Any]:
        """Return the object that `airsum independence --json` prints."""
        return {
            "format_version": FORMAT_VERSION,
            **to_stored(self.overall_verdict),
            "margin": self.margin,
            "level": self.survey.level,
            "placements": self.survey.placement_count,
            "samples": len(self.samples.rows),
            "effective_samples": self.effective_count.samples,
            "effective_counts": {
                axis: getattr(self.effective_count, axis) for axis in ("placements", "carriers", "devices")
            },
            "valid": self.validity.invalid_reason is None,
            "control": self.validity.control,
            "repeatability": self.validity.repeatability,
            "effective_rank": self.rank.effective,
            "effective_rank_if_independent": self.rank.if_independent,
            "rank": self.rank.above_noise,
            "duplicate_states": self.duplicate_states,
            "least_correlated": [to_stored(verdict) for verdict in self.least_correlated],
            "best_for_summation": [to_stored(score) for score in self.best_for_summation],
            "fading": self.fading and to_stored(self.fading),
            "correlation_by_hamming_distance": [to_stored(entry) for entry in self.correlation_by_distance],
            "dead_mirrors": self.dead_mirrors,
            "shorted_mirrors": self.shorted_mirrors,
            "mirror_effects": [to_stored(effect) for effect in self.mirror_effects],
            "not_checked": self.skipped_checks,
            "notes": self.survey.notes,
            "recommended_states": self.recommended and self.recommended.states,
        }


def analyse(survey: Survey, states: Sequence[int] | None = None, *, margin: float = 0.5, up_to: int = 5) -> Analysis:
    """Test whether the states of `survey` are independent, and select subsets of them.

    Args:
        survey: The measured gains.
        states: The states to test and to select from. By default, all states.
        margin: States are independent if every pair's correlation is significantly below this value.
        up_to: The size of the largest subset to select.
    """
    if not 0 < margin < 1:
        raise InputError(f"the margin must be a correlation between 0 and 1, not {margin:g}")
    if not 1 <= up_to <= MAX_SELECTED_STATES:
        raise InputError(f"sets of 1 to {MAX_SELECTED_STATES} states can be chosen, not of {up_to}")
    if states is not None and len(set(states)) < len(states):
        raise InputError("a state is listed twice")
    if len(survey.states if states is None else states) < 2:
        raise InputError("the independence test requires two states or more")

    samples = Samples.from_survey(survey)
    requested_samples = samples if states is None else samples.select_subset(columns=survey.get_columns(states))
    sample_count, validity = compute_effective_count(samples), assess_validity(survey, samples)
    rank = measure_rank(requested_samples, sample_count.samples)
    has_multiple_placements = survey.placement_count > 1
    least_correlated, summation_scores = (
        select_state_sets(requested_samples, up_to, margin, validity.invalid_reason)
        if has_multiple_placements
        else ([], [])
    )
    effects = mirrors.measure_mirror_effects(samples, survey.mirror_count or 0)
    has_checked_mirrors = any(effect.dead is not None for effect in effects)
    overall_verdict = assess_independence(requested_samples, sample_count, margin, validity.invalid_reason)
    duplicates = find_duplicate_states(requested_samples) if overall_verdict.verdict == "correlated" else []
    return Analysis(
        survey=survey,
        samples=samples,
        margin=margin,
        overall_verdict=overall_verdict,
        correlations=compute_correlation(requested_samples.signal_covariance),
        duplicate_states=duplicates,
        rank=rank,
        least_correlated=least_correlated,
        best_for_summation=summation_scores,
        recommended=recommend_states(requested_samples, summation_scores, duplicates)
        if summation_scores and not validity.invalid_reason
        else None,
        effective_count=sample_count,
        validity=validity,
        fading=fit_fading(samples, sample_count.samples) if has_multiple_placements else None,
        correlation_by_distance=mirrors.compute_correlation_by_distance(samples) if survey.mirror_count else [],
        mirror_effects=effects,
        shorted_mirrors=mirrors.find_shorted_mirrors(samples, effects) if has_checked_mirrors else None,
        skipped_checks=_list_skipped_checks(survey, effects),
    )


def _list_skipped_checks(survey: Survey, effects: list[mirrors.MirrorEffect]) -> list[str]:
    """Return one sentence for each check that `survey` lacks the data for."""
    unchecked_text = ", ".join(str(effect.mirror) for effect in effects if effect.dead is None)
    condition_by_message = {
        "Repeatability and the correction for noise need repeats, which this file lacks. "
        "Noise lowers every correlation: at an SNR of 0 dB, identical states show 0.5.": survey.repeat_count == 1,
        "The checks for dead and shorted mirrors need repeats too.": survey.repeat_count == 1 and bool(effects),
        "Drift needs a same-state control, which this file lacks. It was looked for in the magnitudes only.": (
            survey.control is None
        ),
        f"Mirrors {unchecked_text} may or may not work: they were never toggled alone, or noise hides their effect.": (
            survey.repeat_count > 1 and bool(unchecked_text)
        ),
        "Choosing states and fitting the fading need two placements or more.": survey.placement_count == 1,
    }
    return [message for message, applies in condition_by_message.items() if applies]
