"""The comparison tables of a sweep's report."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from hil.arrays import Floats
from hil.reports.file_names import join_stem, slugify
from hil.reports.labels import describe_level, flatten_settings, format_axis_label
from hil.reports.page import Section
from hil.reports.sweep.budgets import describe_unequal_budgets
from hil.reports.sweep.divergence import count_ended_runs, format_diverged_count, has_diverged_runs
from hil.reports.sweep.panels import Panel
from hil.reports.sweep.plots import PERCENTAGE_LABELS, get_display_metric
from hil.reports.sweep.table_formats import Cell, Interval, Table
from hil.results.sweep.reader import StoredPoint
from hil.results.sweep.statistics import (
    compute_cost_to_target,
    compute_paired_differences,
    estimate_mean,
    interpolate_at_cost,
    summarize_runs,
)

SUMMARY_METRICS = ("accuracy", "mse", "raw_ber", "time_units", "air_time_s", "energy", "participants")
COST_LABELS = {"air_time_s": "air time", "elapsed_s": "elapsed time", "energy": "energy"}
DIVERGED_HEADING = "Diverged, not in the means"
ALL_DIVERGED = "all diverged"
DEFAULT_TARGET_FRACTION = 0.9
"""Without `target_accuracy`, the target is this fraction of the best line's accuracy, rounded down to a percent."""

PointsByLabel = dict[str, StoredPoint]


def build_panel_tables(panel: Panel, target_accuracy: float | None, file_prefix: str = "") -> Iterator[Table]:
    """Yield the tables for `panel`: scores at equal costs, the cost of `target_accuracy`, and final results."""
    points = {label: point for label, (point,) in panel.lines.items()}
    score = next((name for name in ("accuracy", "loss") if _all_have_metrics(points, name, "air_time_s")), None)
    tables = []
    has_finished_runs = any(len(point.finished_indices) for point in points.values())
    if score and has_finished_runs and len(points) > 1:
        tables += [_build_equal_cost_table(points, score, cost) for cost in _list_compared_costs(points)]
    if score == "accuracy" and has_finished_runs:
        tables.append(_build_target_table(points, target_accuracy))
    tables.append(_build_final_table(points, score))
    level_description = "; ".join(dict.fromkeys(describe_level(point.metadata["level"]) for point in points.values()))
    for table in tables:
        file_stem = join_stem([file_prefix, slugify(table.heading), panel.file_suffix])
        columns = _insert_diverged_counts(table.columns, points)
        yield replace(table, columns=columns, settings=panel.title, origin=level_description, file_stem=file_stem)


def _insert_diverged_counts(columns: dict[str, list[Cell]], points: PointsByLabel) -> dict[str, list[Cell]]:
    if not has_diverged_runs(list(points.values())):
        return columns
    counts: list[Cell] = [format_diverged_count([point]) for point in points.values()]
    return {DIVERGED_HEADING: counts} | columns


def _all_have_metrics(points: PointsByLabel, *names: str) -> bool:
    return all(name in point.variables for point in points.values() for name in names)


def uses_elapsed_time(points: Iterable[StoredPoint]) -> bool:
    """Return whether any of `points` has computing times or a limit on `elapsed_s`."""
    return any(
        point.settings.get("elapsed_s") or np.any(point.settings.get("training", {}).get("compute_time_s", 0))
        for point in points
    )


def _list_compared_costs(points: PointsByLabel) -> list[str]:
    """Return the costs at whose equal values the lines are compared."""
    energy_units = {point.get_metric("energy").unit for point in points.values()}
    has_energy_limit = any(point.settings.get("energy") for point in points.values())
    is_compared = {
        "air_time_s": True,
        "elapsed_s": uses_elapsed_time(points.values()),
        "energy": has_energy_limit and len(energy_units) == 1,
    }
    return [cost for cost in is_compared if is_compared[cost] and _all_have_metrics(points, cost)]


def _build_equal_cost_table(points: PointsByLabel, score: str, cost: str) -> Table:
    """Compare `score` at the lowest total `cost` of any run. A scheme that counts none is ignored for that limit."""
    first_point, cost_label = next(iter(points.values())), COST_LABELS[cost]
    unit = first_point.get_metric(cost).unit
    totals = {label: summarize_runs(point, cost) for label, point in points.items()}
    min_totals = {label: min(run_totals[run_totals > 0], default=math.inf) for label, run_totals in totals.items()}
    shortest_label = min(min_totals, key=min_totals.__getitem__)
    common_total = min_totals[shortest_label]
    values = [interpolate_at_cost(point, score, cost, common_total) for point in points.values()]
    first_scored = {
        label: float(np.fmax.reduce(compute_cost_to_target(point, score, -math.inf, cost), initial=0))
        for label, point in points.items()
    }
    late_costs = {label: scored_at for label, scored_at in first_scored.items() if scored_at > common_total}
    cells = [
        build_cell(samples, score, _explain_missing_value(point, cost, late_costs.get(label), min_totals[label]))
        for (label, point), samples in zip(points.items(), values, strict=True)
    ]
    heading = format_axis_label(get_display_metric(score, first_point))
    columns = {heading + f" at {common_total:.4g}\N{NO-BREAK SPACE}{unit}" * math.isfinite(common_total): cells}
    columns["Minus the first row, paired"] = _build_paired_cells(points, values, score)
    warnings = [
        _explain_late_scores(late_costs, shortest_label, common_total, cost, unit),
        describe_unequal_budgets(points),
    ]
    text = f"Every run is read at the {cost_label} that all of them reached, soundings included."
    return Table(f"At equal {cost_label}", text, list(points), columns, warnings=list(filter(None, warnings)))


def _explain_missing_value(point: StoredPoint, cost: str, first_scored_at: float | None, total: float) -> str:
    if not len(point.finished_indices):
        return ALL_DIVERGED
    if first_scored_at is not None:
        return f"first scored at {first_scored_at:.4g} {point.get_metric(cost).unit}"
    return "not measured" if math.isfinite(total) else f"counts no {COST_LABELS[cost]}"


def _explain_late_scores(
    first_scored: dict[str, float], shortest_label: str, common_total: float, cost: str, unit: str
) -> str:
    """Give the reason and the remedy for lines whose first score came after `common_total`, or "" if there are none."""
    if not first_scored:
        return ""
    latest, cost_label = max(first_scored.values()), COST_LABELS[cost]
    step = 10.0 ** (math.floor(math.log10(latest)) - 1)
    limit = (math.floor(latest / step) + 1) * step
    late_lines = "; ".join(
        f"{label} was first scored at {scored_at:.4g} {unit}" for label, scored_at in first_scored.items()
    )
    return (
        f"Not every line has a value: the shortest run, of {shortest_label}, ended after {common_total:.4g} {unit} of "
        f"{cost_label}, but {late_lines}. To compare them, give all runs the same {cost_label} in a new sweep, with "
        f"--set rounds=none --set {cost}={limit:.3g} or more. A smaller evaluate_every also scores them sooner."
    )


def _build_target_table(points: PointsByLabel, target: float | None) -> Table:
    if target is None:
        best_accuracy = np.fmax.reduce(
            [summarize_runs(point, "accuracy").mean() for point in points.values() if len(point.finished_indices)]
        )
        target = float(np.floor(100 * DEFAULT_TARGET_FRACTION * best_accuracy) / 100)
    rounds = [compute_cost_to_target(point, "accuracy", target, "round") for point in points.values()]
    reached_counts: list[Cell] = [
        f"{np.isfinite(samples).sum():,} of {count_ended_runs(point):,}"
        for samples, point in zip(rounds, points.values(), strict=True)
    ]
    columns = {f"Runs that reach {100 * target:.4g}%": reached_counts}
    columns["Rounds"] = [build_cell(samples, "round", "not all reach it") for samples in rounds]
    for cost in ("air_time_s", *["elapsed_s"] * uses_elapsed_time(points.values()), "energy"):
        if _all_have_metrics(points, cost):
            cells = [
                build_cell(compute_cost_to_target(point, "accuracy", target, cost), cost, "")
                for point in points.values()
            ]
            columns |= _split_by_unit(cost, points, cells)
    text = (
        f"What each line had spent when its test accuracy first reached {100 * target:.4g}%. "
        "A mean is given only where every finished run got there, since leaving out the slow runs would flatter it."
    )
    return Table("Cost of an accuracy", text, list(points), columns)


def _build_final_table(points: PointsByLabel, score: str | None) -> Table:
    columns: dict[str, list[Cell]] = {"Runs": [f"{len(point.finished_indices):,}" for point in points.values()]}
    for name in (*(["loss"] if score == "loss" else []), *SUMMARY_METRICS):
        if any(name in point.variables for point in points.values()):
            cells = [compute_final_cell(point, name) for point in points.values()]
            columns |= _split_by_unit(name, points, cells)
    text, warning = "At the end of each run, so the lines may have used different air times." if score else "", ""
    if not score and len(points) > 1 and _all_have_metrics(points, "mse"):
        columns["MSE minus the first row, paired"] = _build_paired_cells(
            points, [summarize_runs(line_point, "mse") for line_point in points.values()], "mse"
        )
        warning = describe_unequal_budgets(points)
    return Table("Result", text, list(points), columns, warnings=[warning] * bool(warning))


def compute_final_cell(point: StoredPoint, name: str) -> Cell:
    """Return the mean of `name` over the point's finished runs, or the reason why there is none."""
    return build_cell(
        _summarize_runs_if_stored(point, name), name, "not measured" if len(point.finished_indices) else ALL_DIVERGED
    )


def _split_by_unit(name: str, points: PointsByLabel, cells: list[Cell]) -> dict[str, list[Cell]]:
    """Return one column for each unit that the points have for `name`. A point's cell is empty in the others."""
    headings = [
        format_axis_label(get_display_metric(name, point)) if name in point.variables else None
        for point in points.values()
    ]
    return {
        column_heading: [
            cell if heading in (column_heading, None) else "" for heading, cell in zip(headings, cells, strict=True)
        ]
        for column_heading in filter(None, headings)
    }


def _build_paired_cells(points: PointsByLabel, values: list[Floats], name: str) -> list[Cell]:
    """Return each line's mean difference from the first line, paired by seed."""
    first, *others = zip(points.values(), values, strict=True)
    return [
        "",
        *(build_cell(compute_paired_differences(*other, *first), name, "no pairs", signed=True) for other in others),
    ]


def _summarize_runs_if_stored(point: StoredPoint, name: str) -> Floats:
    return summarize_runs(point, name) if name in point.variables else np.empty(0)


def build_cell(samples: Floats, name: str, fallback_text: str = "not measured", *, signed: bool = False) -> Cell:
    """Return the mean of `samples` with its confidence interval, or `fallback_text` if it is not finite."""
    mean_estimate = estimate_mean([samples * (100 if name in PERCENTAGE_LABELS else 1)])
    return (
        Interval(float(mean_estimate.mean), float(mean_estimate.high - mean_estimate.mean), signed)
        if np.isfinite(mean_estimate.mean)
        else fallback_text
    )


def build_settings_section(points: Sequence[StoredPoint], versions: dict[str, str]) -> Section:
    """Return a section that lists the distinct values of each setting over `points`, and the library `versions`."""
    columns = [dict(flatten_settings(point.settings)) for point in points]
    rows = [["Key", "Values"]]
    for key in dict.fromkeys(key for column in columns for key, value in column.items() if value is not None):
        values = dict.fromkeys(str(column[key]) for column in columns if key in column)
        rows.append([key, f"{', '.join(values):.300}"])
    return Section(
        "Settings", ", ".join(f"{name} {version}" for name, version in versions.items()), rows, is_detail=True
    )
