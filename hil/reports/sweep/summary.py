"""A sweep's main result for the terminal: one line for each combination of the grid."""

from collections.abc import Iterator
from pathlib import Path

from hil.reports.descriptions import describe_change
from hil.reports.labels import describe_setting, format_axis_label
from hil.reports.sweep.divergence import count_ended_runs, format_diverged_count
from hil.reports.sweep.fades import summarize_paired_nmse
from hil.reports.sweep.panels import group_into_panels
from hil.reports.sweep.plots import get_display_metric
from hil.reports.sweep.table_formats import Interval
from hil.reports.sweep.tables import compute_final_cell
from hil.results.sweep.reader import open_sweep

MAX_POINTS = 24
SCORES = ("accuracy", "loss", "mse")
"""The first of these that the sweep has is shown."""


def summarize_sweep(sweep_directory: Path) -> Iterator[str]:
    """Yield the lines. If there are more than `MAX_POINTS` combinations, those with diverged runs come first."""
    with open_sweep(sweep_directory) as sweep:
        yield from map(describe_change, sweep.manifest.changes)
        points = list(filter(count_ended_runs, sweep.points))
        score = next((name for name in SCORES if points and name in points[0].variables), None)
        if score is None:
            return
        if len(points) > MAX_POINTS:
            points.sort(key=lambda point: not len(point.diverged_indices))
        yield (
            f"{format_axis_label(get_display_metric(score, points[0]))} of the "
            "finished runs, with 95% confidence intervals:"
        )
        for point in points[:MAX_POINTS]:
            label = ", ".join(describe_setting(key, value) for key, value in point.labels.items()) or point.scheme_kind
            cell = compute_final_cell(point, score)
            mean = " +- ".join(cell.format_parts()) if isinstance(cell, Interval) else cell
            divergence = f" ({format_diverged_count([point])} diverged)" * bool(len(point.diverged_indices))
            yield "".join(filter(str.isprintable, f"  {label}: {mean}{divergence}"))
        if len(points) > MAX_POINTS:
            yield f"  {len(points) - MAX_POINTS:,} more combinations are not shown."
            return
        for panel in group_into_panels(points):
            yield from ("".join(filter(str.isprintable, line)) for line in summarize_paired_nmse(panel))
