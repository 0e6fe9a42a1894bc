"""The start of a run's report and terminal output: its result, its cost and any problems.

The thresholds are design choices.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hil.reports.descriptions import compute_device_means, describe_change
from hil.reports.labels import MAX_WEAK_WEIGHT, describe_level, describe_lost_senders, describe_score, is_serious_loss
from hil.results.runs import Run
from hil.results.table import DEVICE_DIMENSION

MIN_PARTICIPANT_FRACTION = 0.75
"""Weak devices are a problem if, over the run, a smaller fraction of the senders arrives above `MAX_WEAK_WEIGHT`."""
MAX_LOSS_REBOUND = 1.5
"""A final test loss above this multiple of the run's minimum is reported as a problem."""
MIN_WEIGHT_MISMATCH, MISMATCH_STANDARD_ERRORS = 0.5, 4
"""A true arriving weight is reported if it differs from the estimated one by more than both of these."""
WEIGHT_COLUMNS = ("arriving_weight", "true_arriving_weight", "true_arriving_weight_error")
NO_PROBLEMS = "No problem was detected: no fault, no skipped round and no missing device."


@dataclass(frozen=True)
class Overview:
    result: str
    cost: str
    problems: list[str]
    """Reasons to distrust the result."""
    notes: list[str]
    """Observations that explain the result, and need no action."""


def build_overview(run: Run) -> Overview:
    problems, notes = [*_find_problems(run), *_find_weight_mismatch(run)], list[str]()
    if text := _describe_participation(run):
        (problems if _has_serious_loss(run) else notes).append(text)
    notes += filter(
        None, [_describe_privacy(run), _explain_nmse(run), *map(describe_change, run.summary.get("changes", []))]
    )
    return Overview(_describe_result(run), _describe_cost(run), problems, notes)


def get_final_score(run: Run, name: str) -> float | None:
    """Return the `accuracy` or the `loss` of the saved model, or the last measured one of a run that is in progress."""
    if run.summary["status"] != "running" and isinstance(score := run.summary.get(f"final_{name}"), int | float):
        return score
    scores = run.series(name)
    scores = scores[np.isfinite(scores)]
    return float(scores[-1]) if len(scores) else None


def _describe_result(run: Run) -> str:
    round_count = run.table.round_count
    score = describe_score(get_final_score(run, "accuracy"), get_final_score(run, "loss"))
    outcome = "No result: training diverged" if run.summary["status"] == "diverged" else score.capitalize()
    return f"{outcome} after {round_count:,} round{'s' * (round_count != 1)} ({describe_level(run.summary['level'])})."


def _describe_cost(run: Run) -> str:
    air_time_s, energy = (np.fmax.reduce(run.series(name), initial=0) for name in ("air_time_s", "energy"))
    device_count = run.summary["devices"]
    energy_text = f"{energy:.3g} {run.table.get_metric('energy').unit} of" if energy else "no counted"
    return (
        f"Cost: {air_time_s:.3g} s of air time, and {energy_text} transmit energy "
        f"for {device_count:,} device{'s' * (device_count != 1)}."
    )


def _find_problems(run: Run) -> Iterator[str]:
    summary, table = run.summary, run.table
    if summary["status"] == "running":
        yield "The run has not ended: it is in progress, or its process was killed."
    elif summary["status"] == "diverged":
        yield f"The run has no usable model: {summary.get('reason')}."
    elif summary.get("reason") or summary["status"] != "finished":
        yield f"The run stopped before its end: {summary.get('reason') or summary['status']}."
    if faults := [fault for fault in table.columns["fault"].to_cells() if fault] if "fault" in table.columns else []:
        skipped_count = int(np.nansum(run.series("skipped")))
        yield (
            f"Faults spoiled {len(faults):,} of {table.round_count:,} rounds, "
            f"and {skipped_count:,} of them were skipped. "
            f"The latest: {faults[-1]}."
        )
    elif skipped_count := int(np.nansum(run.series("skipped"))):
        yield f"The scheme skipped {skipped_count:,} of {table.round_count:,} rounds."
    initial_loss, final_loss = summary.get("initial_loss"), get_final_score(run, "loss")
    min_loss = np.fmin.reduce(run.series("loss"), initial=np.inf)
    if summary["status"] == "diverged" or final_loss is None:
        return
    if initial_loss is not None and final_loss >= initial_loss:
        yield f"Training did not lower the test loss: it went from {initial_loss:.4g} to {final_loss:.4g}."
    elif final_loss > MAX_LOSS_REBOUND * min_loss > 0:
        yield f"The test loss fell to {min_loss:.4g}, and then rose to {final_loss:.4g}."


def _find_weight_mismatch(run: Run) -> Iterator[str]:
    """Compare the estimated and the true arriving weights in the rounds that have both."""
    table = run.table
    if not all(_has_device_values(run, name) for name in WEIGHT_COLUMNS):
        return
    scored_mask = np.diff(table.columns["true_arriving_weight"].offsets) > 0
    estimated_weights, true_weights, standard_errors = (
        compute_device_means(table, name, scored_mask) for name in WEIGHT_COLUMNS
    )
    differences = np.abs(true_weights - estimated_weights)
    mismatch_mask = differences > np.maximum(MIN_WEIGHT_MISMATCH, MISMATCH_STANDARD_ERRORS * standard_errors)
    if mismatch_mask.any():
        worst_index = int(np.where(mismatch_mask, differences, 0).argmax())
        yield (
            f"The receiver misjudged the weights of {mismatch_mask.sum():,} of {len(true_weights):,} devices, "
            f"so its channel estimates are poor. "
            f"Device {worst_index} arrived with {true_weights[worst_index]:.2f}, "
            f"not the estimated {estimated_weights[worst_index]:.2f}."
        )


def _has_device_values(run: Run, name: str) -> bool:
    return name in run.table.columns and run.table.get_variable(name).dimension == DEVICE_DIMENSION


def _compute_mean_weights(run: Run) -> list[float]:
    """Return each device's mean arriving weight over the rounds in which it sent, or [] if none is stored."""
    return (
        list(compute_device_means(run.table, "arriving_weight").tolist())
        if _has_device_values(run, "arriving_weight")
        else []
    )


def _has_serious_loss(run: Run) -> bool:
    participant_fraction = np.nansum(run.series("participants")) / run.table.sender_counts.sum()
    return is_serious_loss(_compute_mean_weights(run), float(participant_fraction), MIN_PARTICIPANT_FRACTION)


def _describe_participation(run: Run) -> str:
    table, weights = run.table, _compute_mean_weights(run)
    if lost_text := describe_lost_senders(weights, range(table.device_count), "device"):
        lost_count = sum(weight <= MAX_WEAK_WEIGHT for weight in weights)
        return (
            f"{lost_count:,} of {table.device_count:,} devices arrived with half their intended weight or less, "
            f"on average over the run. {lost_text}."
        )
    lost_counts = table.sender_counts - run.series("participants")
    if not (round_count := int((lost_counts > 0).sum())):
        return ""
    return (
        f"In {round_count:,} of {table.round_count:,} rounds, up to "
        f"{np.nanmax(lost_counts):,.0f} of {table.device_count:,} "
        "devices arrived with half their intended weight or less."
    )


def _describe_privacy(run: Run) -> str:
    summary = run.summary
    if "delta" in summary:
        return (
            f"Privacy: epsilon {summary['epsilon']:.4g} at delta {summary['delta']:g}, "
            "the largest that any private device reported."
        )
    if "is_budget_exhausted" not in summary:
        return ""
    delta = summary["experiment"]["privacy"]["delta"]
    marked_names = [name for name in summary["simulation_only"] if name in run.table.columns]
    return str(
        f"Privacy: epsilon {summary['epsilon']:.4g} at delta {delta:g}, from the {summary['privacy_noise']}'s noise."
        + " The budget is exhausted." * summary["is_budget_exhausted"]
        + f" The guarantee excludes these simulation-only metrics: {', '.join(marked_names)}." * bool(marked_names)
    )


def _explain_nmse(run: Run) -> str:
    """Explain an aggregation error that exceeds the update itself, which otherwise looks like a failure."""
    if "privacy_noise" in run.summary:  # That noise is intended, and a private run rejects the advice below.
        return ""
    nmse_db = run.series("nmse_db")
    nmse_db = nmse_db[np.isfinite(nmse_db)]
    if not len(nmse_db) or (median_db := float(np.median(nmse_db))) <= 0:
        return ""
    text = f"The median NMSE is {median_db:+.1f} dB: a round's aggregation error had more power than its update."
    if run.summary["experiment"].get("scheme", {}).get("objective") == "learning":
        text += (
            " The scheme accepts channel noise to save air time and to keep weak devices, because training averages"
            " most of it out over the rounds."
        )
    return f"{text} A run with --set scheme=ideal shows what this error costs."
