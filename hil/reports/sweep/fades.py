"""Figures and tables of a paired experiment: each line's results against the fade depth of the weakest device."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from hil.arrays import Floats, Ints
from hil.reports.file_names import join_stem, slugify
from hil.reports.labels import describe_level
from hil.reports.line_styles import assign_line_styles
from hil.reports.page import Section
from hil.reports.paper_figures import Curve, create_paper_figure
from hil.reports.sweep.budgets import describe_unequal_budgets
from hil.reports.sweep.panels import Panel
from hil.reports.sweep.table_formats import Cell, Interval, Table
from hil.reports.sweep.tables import build_cell
from hil.results.sweep.reader import StoredPoint
from hil.results.sweep.statistics import average_measured_values, summarize_runs

DEEP_FADE_DB = 10.0
"""A Rayleigh gain is this far below its mean power in one placement of ten."""
NMSE, WEIGHT, AIR_TIME = "NMSE (dB)", "Weakest device's weight", "Air time (s)"
DIFFERENCE_HEADINGS = {NMSE: "Paired NMSE difference (dB)", WEIGHT: "Paired weight difference"}
DEPTH_LABEL = "Fade depth of the weakest device (dB)"
FIGURES_TEXT = (
    "Each marker is one seed. Its weakest device has the lowest received power in the reference state, and the fade "
    "depth is how far that lies below the device's mean over other mirror states. A weight of 1 is the intended one."
)


@dataclass(frozen=True)
class FadeResults:
    """A panel's results for the seeds that have a fade depth. A run that did not finish has NaN."""

    depths_db: Floats
    """The fade depth of each seed's weakest device: (seeds,)."""
    values: dict[str, Floats]
    """By heading: (lines, seeds)."""


def _select_points(panel: Panel) -> dict[str, StoredPoint]:
    """Return the lines that have finished runs. The ideal scheme uses no channel, so it is excluded."""
    return {
        label: point
        for label, (point,) in panel.lines.items()
        if len(point.seeds) and point.scheme_kind != "ideal" and {"fade_depth_db", "nmse_db"} <= point.variables.keys()
    }


def summarize_paired_nmse(panel: Panel) -> Iterator[str]:
    """Yield lines for the terminal with each line's paired NMSE difference, if the runs measured fade depths."""
    points = _select_points(panel)
    if len(points) < 2 or not len((results := _compute_fade_results(list(points.values()))).depths_db):
        return
    (baseline, *labels), nmse_db = points, results.values[NMSE]
    yield f"NMSE (dB) minus that of {baseline}, seed by seed{', at ' * bool(panel.title)}{panel.title}:"
    for label, differences_db in zip(labels, nmse_db[1:] - nmse_db[0], strict=True):
        cell = _build_difference_cell(differences_db)
        yield f"  {label}: {' +- '.join(cell.format_parts()) if isinstance(cell, Interval) else cell}"


def build_fade_parts(panel: Panel, file_prefix: str = "") -> Iterator[Section | Table]:
    """Yield the figures and the tables of `panel`, or nothing if none of its runs has a fade depth."""
    points = _select_points(panel)
    if not points or not len((results := _compute_fade_results(list(points.values()))).depths_db):
        return
    origin = "; ".join(dict.fromkeys(describe_level(point.metadata["level"]) for point in points.values()))
    figures = list(_generate_figures(results, points, panel, origin, file_prefix))
    yield Section(": ".join(filter(None, ("Against the fade depth", panel.title))), FIGURES_TEXT, figures=figures)
    seed_masks = {"Paired differences": np.full(len(results.depths_db), True)}
    if 0 < (deep_mask := results.depths_db >= DEEP_FADE_DB).sum() < len(deep_mask):
        seed_masks["Paired differences in deep fades"] = deep_mask
    for heading, seed_mask in seed_masks.items():
        depths_db = results.depths_db[seed_mask]
        text = (
            f"The weakest device's fade depth is {depths_db.min():.1f} to {depths_db.max():.1f} dB in these seeds. "
            "A paired difference is the row's value minus the first row's, seed by seed."
        )
        yield Table(
            heading,
            text,
            list(points),
            _build_columns(results, seed_mask),
            panel.title,
            origin,
            join_stem([file_prefix, slugify(heading), panel.file_suffix]),
            list(filter(None, [describe_unequal_budgets(points)])),
        )


def _compute_fade_results(points: list[StoredPoint]) -> FadeResults:
    """Select each seed's weakest device from the soundings of all `points`, so that all lines share its depth."""
    seeds = np.unique(np.concatenate([point.seeds for point in points]))
    device_count = max(len(point.metadata["max_power"]) for point in points)
    read_devices = partial(_read_device_values, points, seeds, device_count)
    budgets_db = np.zeros((len(points), 1, device_count))
    for row, point in zip(budgets_db, points, strict=True):
        row[0, : len(point.metadata["max_power"])] = 10 * np.log10(point.metadata["max_power"])
    powers_db = _average_over_lines(read_devices("reference_gain_db") + budgets_db)
    weakest = np.s_[..., np.arange(len(seeds)), np.where(np.isfinite(powers_db), powers_db, np.inf).argmin(axis=1)]
    depths_db = _average_over_lines(read_devices("fade_depth_db"))[weakest]
    true_weights = read_devices("true_arriving_weight")
    values = {
        NMSE: _read_run_values(points, seeds, "nmse_db"),
        WEIGHT: np.where(np.isfinite(true_weights), true_weights, read_devices("arriving_weight"))[weakest],
        AIR_TIME: _read_run_values(points, seeds, "air_time_s"),
    }
    measured_mask = np.isfinite(depths_db)
    return FadeResults(depths_db[measured_mask], {name: rows[:, measured_mask] for name, rows in values.items()})


def _average_over_lines(values: Floats) -> Floats:
    return average_measured_values(np.moveaxis(values, 0, -1))


def _read_run_values(points: list[StoredPoint], seeds: Ints, name: str) -> Floats:
    """Return the summary of the metric `name` for each run: (lines, seeds)."""
    values = np.full((len(points), len(seeds)), np.nan)
    for row, point in zip(values, points, strict=True):
        row[np.searchsorted(seeds, point.seeds)] = summarize_runs(point, name)
    return values


def _read_device_values(points: list[StoredPoint], seeds: Ints, device_count: int, name: str) -> Floats:
    """Return the mean over rounds of the per-device metric `name`: (lines, seeds, devices)."""
    values = np.full((len(points), len(seeds), device_count), np.nan)
    for rows, point in zip(values, points, strict=True):
        if name in point.variables:
            blocks = [average_measured_values(block.swapaxes(1, 2)) for (block,) in point.read_blocks(name)]
            means = np.concatenate(blocks)[:, :device_count]
            rows[np.searchsorted(seeds, point.seeds), : means.shape[1]] = means
    return values


def _build_columns(results: FadeResults, seed_mask: np.ndarray) -> dict[str, list[Cell]]:
    columns: dict[str, list[Cell]] = {
        "Seeds": [f"{count:,}" for count in np.isfinite(results.values[AIR_TIME][:, seed_mask]).sum(axis=1)]
    }
    for heading, all_rows in results.values.items():
        rows = all_rows[:, seed_mask]
        columns[heading] = [build_cell(row[np.isfinite(row)], heading) for row in rows]
        if len(rows) > 1 and heading in DIFFERENCE_HEADINGS:
            columns[DIFFERENCE_HEADINGS[heading]] = ["", *map(_build_difference_cell, rows[1:] - rows[0])]
    return columns


def _build_difference_cell(differences: Floats) -> Cell:
    return build_cell(differences[np.isfinite(differences)], "difference", "no pairs", signed=True)


def _generate_figures(
    results: FadeResults, points: Mapping[str, StoredPoint], panel: Panel, origin: str, file_prefix: str
) -> Iterator[Figure]:
    line_styles = assign_line_styles({label: point.scheme_kind for label, point in points.items()})
    labels, nmse_db = list(points), results.values[NMSE]
    caption = f"{origin[0].upper()}{origin[1:]}. One marker for each of {len(results.depths_db):,} seeds."
    for y_label, line_labels, rows, note in (
        (NMSE, labels, nmse_db, ""),
        (WEIGHT, labels, results.values[WEIGHT], ""),
        (DIFFERENCE_HEADINGS[NMSE], labels[1:], nmse_db[1:] - nmse_db[0], f" The baseline is {labels[0]}."),
        (AIR_TIME, labels, results.values[AIR_TIME], " Soundings for the scheme are included."),
    ):
        if not np.isfinite(rows).any():
            continue
        curves = [
            Curve(label, line_styles[label], results.depths_db, row, is_scatter=True)
            for label, row in zip(line_labels, rows, strict=True)
        ]
        heading = f"{y_label.partition(' (')[0]} against fade depth"
        figure = create_paper_figure(heading, panel.title, (DEPTH_LABEL, y_label), curves, caption + note)
        figure.file_stem = join_stem([file_prefix, slugify(heading.replace("'s", "")), panel.file_suffix])
        if y_label != NMSE:
            figure.axes[0].update_datalim([(results.depths_db[0], 0)])
            figure.axes[0].autoscale_view()
        yield figure
