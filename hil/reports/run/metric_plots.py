"""Plots of every numeric metric that a run stored, so that a new scheme needs no report code."""

from collections.abc import Collection

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hil.reports.descriptions import compute_device_means
from hil.reports.labels import format_axis_label
from hil.reports.page import Section, add_legend_below, create_plot, escape_figure_text
from hil.results.columns import Column
from hil.results.table import DEVICE_DIMENSION, RoundTable, Variable

MAX_LINES = 8
"""With more entries than this, their range is drawn instead of one line for each."""
MAX_COLUMNS = 32
MAX_POINTS = 1000
"""With more rounds than this, consecutive rounds are binned and drawn as their mean and range."""


def build_metric_sections(
    table: RoundTable, excluded_names: Collection[str], text: str, title_suffix: str
) -> list[Section]:
    """Return sections with a figure for each varying metric, a row for each constant one, and each device's means.

    Args:
        table: The run's rounds.
        excluded_names: The metrics to omit.
        text: The first section's paragraph.
        title_suffix: Appended to the title of each section.
    """
    figures, constant_rows, mean_rows = [], [], []
    for name, column in table.columns.items():
        if name in excluded_names:
            continue
        variable = table.get_variable(name)
        metric = variable.metric
        if variable.is_text:
            constant_rows.append((metric.label, f"{', '.join(filter(None, dict.fromkeys(column.values))):.200}"))
        elif not (low := np.fmin.reduce(column.values)) < np.fmax.reduce(column.values):
            constant_rows.append((metric.label, f"{low:.4g} {metric.unit}"))
        else:
            figures.append(_plot_metric(table, variable))
            if variable.dimension == DEVICE_DIMENSION and 1 < table.device_count <= MAX_COLUMNS:
                mean_rows.append(
                    [format_axis_label(metric), *(f"{mean:.3g}" for mean in compute_device_means(table, name))]
                )
    sections = [
        Section(
            f"Rounds{title_suffix}", text, [("Throughout", "Value"), *constant_rows] if constant_rows else [], figures
        )
    ]
    if mean_rows:
        sections.append(
            Section(f"Means over the run{title_suffix}", table=[["Device", *range(table.device_count)], *mean_rows])
        )
    return sections


def _plot_metric(table: RoundTable, variable: Variable) -> Figure:
    column = table.columns[variable.metric]
    figure, axes = create_plot(
        escape_figure_text(variable.metric.label), "Round", escape_figure_text(variable.metric.unit)
    )
    rounds, low, mean, high = _compute_envelope(column)
    entry_name = (variable.dimension or "").rpartition(".")[2]
    marker = "." if len(rounds) <= 30 else ""
    if variable.width > MAX_LINES or table.round_count > MAX_POINTS:
        axes.fill_between(rounds, low, high, alpha=0.25)
        axes.plot(rounds, mean, marker=marker)
        add_legend_below(axes, ["range", "mean"])
    else:
        values = table.to_array(variable)[rounds - 1]
        axes.plot(rounds, values, marker="." if np.isnan(values).any() else marker, linewidth=1)
        if variable.width > 1:
            add_legend_below(axes, [escape_figure_text(f"{entry_name} {index}") for index in range(variable.width)])
    if low.min() > 0 and high.max() > 100 * low.min():
        axes.set_yscale("log")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def _compute_envelope(column: Column) -> tuple[np.ndarray, ...]:
    """For each bin of rounds that has a value, return its first round and its minimum, mean and maximum."""
    offsets, bin_size, rows = column.offsets, -(-len(column) // MAX_POINTS), []
    for first_index in range(0, len(column), bin_size):
        values = column.values[offsets[first_index] : offsets[min(first_index + bin_size, len(column))]]
        if len(values := values[np.isfinite(values)]):
            rows.append((first_index + 1, values.min(), values.mean(), values.max()))
    return tuple(map(np.array, zip(*rows, strict=True)))
