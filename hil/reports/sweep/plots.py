"""Plots of means with their confidence intervals, against a cost or against a grid key."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hil.arrays import Floats
from hil.metrics import Metric
from hil.reports.file_names import encode_label, join_stem, slugify
from hil.reports.labels import COST_AXES, describe_level, format_axis_label, format_inline_label, get_setting_metric
from hil.reports.line_styles import LineStyle, assign_line_styles
from hil.reports.page import StyledFigure
from hil.reports.paper_figures import (
    LINE_CHARACTERS,
    Curve,
    create_paper_figure,
    set_log_x_scale,
    spans_wide_range,
    subsample_indices,
    wrap_text,
)
from hil.reports.sweep.divergence import format_diverged_count, has_diverged_runs
from hil.reports.sweep.panels import MAX_LINES, Panel, group_into_panels
from hil.results.sweep import statistics
from hil.results.sweep.export import get_dimension_name
from hil.results.sweep.layout import Plot
from hil.results.sweep.reader import StoredPoint
from hil.results.sweep.statistics import FINAL_VALUE_METRICS, DeviceReduction, MeanEstimate, estimate_mean

PERCENTAGE_LABELS = {"accuracy": "Test accuracy", "train_accuracy": "Training accuracy"}
ERROR_METRICS = {"mse", "predicted_mse", "raw_ber"}
"""These always get a logarithmic axis."""
COUNT_ROW_PT = 7


def find_missing_name(plot: Plot, points: Sequence[StoredPoint]) -> str | None:
    """Return the name of the metric or grid key that `plot` needs and `points` lack, or None."""
    metric_names = {name for point in points for name in point.variables}
    grid_keys = {key for point in points for key in point.labels}
    return (
        plot.y
        if plot.y not in metric_names
        else None
        if plot.x in grid_keys | (metric_names | {"round"}) & set(COST_AXES)
        else plot.x
    )


def generate_figures(plot: Plot, points: Sequence[StoredPoint], file_prefix: str = "") -> Iterator[Figure]:
    """Yield the figures of `plot`; call it inside `use_plot_style()`. `file_prefix` starts the PDF files' names."""
    x_key = plot.x if any(plot.x in point.labels for point in points) and get_dimension_name(plot.x) == plot.x else None
    usable_points = [point for point in points if plot.y in point.variables and (not x_key or x_key in point.labels)]
    all_panels = group_into_panels(usable_points, x_key)
    line_styles = assign_line_styles(
        {label: line_points[0].scheme_kind for panel in all_panels for label, line_points in panel.lines.items()}
    )
    for panel in all_panels:
        for title, file_suffix, all_lines in _group_lines(plot, panel):
            for unit_suffix, lines in _split_by_unit(plot, all_lines, bool(x_key)):
                if plot.show == "each_device":
                    line_styles = {label: LineStyle(index) for index, label in enumerate(lines)}
                curves = {
                    label: _build_curve(plot, label, line, line_styles[label], bool(x_key))
                    for label, line in lines.items()
                }
                if any(np.isfinite(curve.y).any() for curve in curves.values()):
                    figure = _create_figure(plot, title, curves, bool(x_key), lines)
                    figure.file_stem = join_stem([file_prefix, figure.file_stem, unit_suffix, file_suffix])
                    yield figure


def get_display_metric(name: str, point: StoredPoint) -> Metric:
    """Return the metric `name` of `point` as plots and tables display it, with accuracies in percent."""
    return (
        Metric(name, unit="%", label=PERCENTAGE_LABELS[name]) if name in PERCENTAGE_LABELS else point.get_metric(name)
    )


Line = tuple[list[StoredPoint], DeviceReduction]


def _group_lines(plot: Plot, panel: Panel) -> Iterator[tuple[str, str, dict[str, Line]]]:
    """Yield the title, the file suffix and the lines of each of the panel's figures."""
    if plot.show != "each_device":
        reduction: DeviceReduction = "total" if plot.show == "total" else "mean"
        yield panel.title, panel.file_suffix, {label: (points, reduction) for label, points in panel.lines.items()}
        return
    for label, points in panel.lines.items():
        array = points[0].variables[plot.y]
        device_count = array.shape[-1] if array.ndim > len(points[0].position) + 2 else 1
        lines: dict[str, Line] = {
            f"device {device}": (points, device) for device in range(min(device_count, MAX_LINES))
        }
        file_suffix = join_stem(["each-device", panel.file_suffix, panel.line_file_suffixes[label]])
        yield ", ".join(filter(None, (panel.title, label))), file_suffix, lines


def _split_by_unit(plot: Plot, lines: dict[str, Line], is_grid_axis: bool) -> Iterator[tuple[str, dict[str, Line]]]:
    """Yield a file suffix and the lines for each set of units, so that different units never share an axis."""
    names = [plot.y] if is_grid_axis else [plot.y, plot.x]
    groups: dict[tuple[str, ...], dict[str, Line]] = {}
    for label, (points, reduction) in lines.items():
        for point in points:
            units = tuple(point.get_metric(name).unit for name in names)
            groups.setdefault(units, {}).setdefault(label, ([], reduction))[0].append(point)
    for units, group in groups.items():
        differing_units = [unit for index, unit in enumerate(units) if any(other[index] != unit for other in groups)]
        yield slugify(" ".join(differing_units)), group


def _build_curve(plot: Plot, label: str, line: Line, line_style: LineStyle, is_grid_axis: bool) -> Curve:
    x, y = (_estimate_against_key if is_grid_axis else _estimate_against_cost)(plot, *line)
    factor = 100 if plot.y in PERCENTAGE_LABELS else 1
    note = f"({format_diverged_count(line[0])} diverged)" * has_diverged_runs(line[0])
    return Curve(label, line_style, x, factor * y.mean, (factor * y.low, factor * y.high), note)


def _estimate_against_cost(
    plot: Plot, points: list[StoredPoint], reduction: DeviceReduction
) -> tuple[Floats, MeanEstimate]:
    (point,), geometric = points, plot.mean == "geometric"
    if not len(point.finished_indices):
        return np.empty(0), MeanEstimate(np.empty(0), np.empty(0), np.empty(0))
    y = statistics.estimate_round_means(point, plot.y, reduction, geometric)
    x: Floats = np.arange(1.0, y.mean.size + 1)
    if plot.x != "round":
        x = statistics.estimate_round_means(point, plot.x, "mean", geometric).mean
    # A scheme that counts no energy is omitted from an energy axis.
    plotted_indices = subsample_indices(np.isfinite(y.mean) & (x > 0))
    return x[plotted_indices], MeanEstimate(y.mean[plotted_indices], y.low[plotted_indices], y.high[plotted_indices])


def _sort_along_key(key: str, points: list[StoredPoint]) -> list[StoredPoint]:
    """Sort by the value of `key`, unless any value is text."""
    is_text = any(isinstance(point.labels[key], str) for point in points)
    return points if is_text else sorted(points, key=lambda point: float(point.labels[key]))


def _estimate_against_key(
    plot: Plot, points: list[StoredPoint], reduction: DeviceReduction
) -> tuple[Floats, MeanEstimate]:
    points = _sort_along_key(plot.x, points)
    labels = [point.labels[plot.x] for point in points]
    is_text = any(isinstance(label, str) for label in labels)
    estimates = [
        estimate_mean([statistics.summarize_runs(point, plot.y, reduction)], plot.mean == "geometric")
        for point in points
    ]
    width = max(LINE_CHARACTERS // len(labels) - 2, 6)
    x = np.array([wrap_text(str(label), width, max_rows=None) for label in labels] if is_text else labels)
    return x, MeanEstimate(*np.array([(value.mean, value.low, value.high) for value in estimates]).T)


def _build_caption(plot: Plot, points: list[StoredPoint]) -> str:
    level_description = "; ".join(map(describe_level, sorted({point.metadata["level"] for point in points})))
    min_seed_count, max_seed_count = (
        extreme(len(point.finished_indices) for point in points if len(point.finished_indices))
        for extreme in (min, max)
    )
    seed_count_text = (
        str(max_seed_count) if min_seed_count == max_seed_count else f"{min_seed_count} to {max_seed_count}"
    )
    means = "Geometric means" if plot.mean == "geometric" else "Means"
    method = f"{means} of {seed_count_text} seeds, with 95% confidence intervals" if max_seed_count > 1 else "One seed"
    divergence = " Diverged runs are counted in the figure, and are in no mean." * has_diverged_runs(points)
    return f"{level_description[0].upper()}{level_description[1:]}. {method}.{divergence}"


def _create_figure(
    plot: Plot, title: str, all_curves: dict[str, Curve], is_grid_axis: bool, lines: dict[str, Line]
) -> StyledFigure:
    """A line whose runs all diverged keeps its legend entry. Any other line without values is named in the caption."""
    curves = {label: curve for label, curve in all_curves.items() if np.isfinite(curve.y).any() or curve.note}
    points = [point for label in curves for point in lines[label][0]]
    x, y = (
        get_setting_metric(plot.x) if is_grid_axis else points[0].get_metric(plot.x),
        get_display_metric(plot.y, points[0]),
    )
    if plot.show == "total":
        y.label = f"Total {format_inline_label(y)}"
    heading = f"{y.label} against {format_inline_label(x)}"
    if is_grid_axis and plot.show != "total":
        y.label += " at the end" if plot.y in FINAL_VALUE_METRICS else ", mean over rounds"
    caption = _build_caption(plot, points)
    if omitted_labels := [label for label in all_curves if label not in curves]:
        caption += f" No values: {'; '.join(omitted_labels)}."
    figure = create_paper_figure(
        heading, title, (format_axis_label(x), format_axis_label(y)), list(curves.values()), caption
    )
    heading_stem = slugify(heading) if heading.isascii() else encode_label(heading)
    figure.file_stem = join_stem([heading_stem, "geometric-mean" * (plot.mean == "geometric")])
    _scale_axes(figure.axes[0], plot, [curve for curve in curves.values() if len(curve.x)], is_grid_axis)
    if is_grid_axis:
        rows = [(curve, _sort_along_key(plot.x, lines[label][0])) for label, curve in curves.items() if curve.note]
        _annotate_diverged_counts(figure, rows)
    return figure


def _annotate_diverged_counts(figure: Figure, rows: list[tuple[Curve, list[StoredPoint]]]) -> None:
    """Above the plot, write a row for each curve, with the count of diverged runs over each mean that has any."""
    if not rows:
        return
    axes = figure.axes[0]
    for row_index, (curve, points) in enumerate(rows):
        annotate = partial(
            axes.annotate,
            xytext=(0, 5 + COUNT_ROW_PT * row_index),
            xycoords=axes.get_xaxis_transform(),
            textcoords="offset points",
            color=curve.line_style.options["color"],
            fontsize=6,
            annotation_clip=False,
        )
        annotate("diverged  ", (0, 1), xycoords="axes fraction", horizontalalignment="right")
        for x, point in zip(curve.x, points, strict=True):
            if len(point.diverged_indices):
                position = axes.convert_xunits(x)  # type: ignore[no-untyped-call]
                axes.update_datalim([(position, 0)], updatey=False)  # It may have no mean to extend the axis.
                annotate(format_diverged_count([point]), (position, 1), horizontalalignment="center")
    axes.autoscale_view(scaley=False)
    axes.set_title(axes.get_title(), fontsize=axes.title.get_fontsize(), pad=9 + COUNT_ROW_PT * len(rows))
    figure.set_figheight(figure.get_figheight() + COUNT_ROW_PT * len(rows) / 72)


def _scale_axes(axes: Axes, plot: Plot, curves: list[Curve], is_grid_axis: bool) -> None:
    x_values = np.concatenate([curve.x for curve in curves])
    means = np.concatenate([curve.y for curve in curves])
    final_x_values = np.array([curve.x[-1] for curve in curves])
    if x_values.dtype.kind in "if" and spans_wide_range(x_values if is_grid_axis else final_x_values):
        set_log_x_scale(axes)
    elif x_values.dtype.kind == "i" or plot.x == "round":
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    elif x_values.dtype.kind == "U":
        axes.tick_params(axis="x", labelsize=7)
    if plot.y in PERCENTAGE_LABELS and plot.show != "total":  # With few seeds, a band can extend far outside 0 to 100%.
        axes.set_ylim(*np.clip(axes.get_ylim(), 0, 101))
    is_cumulative = not is_grid_axis and (plot.y in COST_AXES or plot.show == "total")
    is_linear = plot.y in PERCENTAGE_LABELS or plot.y.endswith("_db") or is_cumulative or (means < 0).any()
    positive_means = means[means > 0]
    if not is_linear and (spans_wide_range(positive_means) or (plot.y in ERROR_METRICS and len(positive_means))):
        axes.set_ylim(positive_means.min() / 2, positive_means.max() * 2)
        axes.set_yscale("log")
