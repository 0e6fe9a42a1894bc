"""Publication-ready figures: one column wide, and exported as PDF files."""

import math
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter

from hil.arrays import Floats
from hil.reports.file_names import slugify
from hil.reports.line_styles import LineStyle
from hil.reports.page import StyledFigure, escape_figure_text

WIDTH_IN, HEIGHT_IN = 3.5, 2.5
"""One column of a two-column paper. The legend adds to the height."""
TEXT_ROW_IN = 0.135
LINE_CHARACTERS, Y_LABEL_CHARACTERS, MAX_TEXT_ROWS = 52, 30, 3
MARKERS_PER_LINE = 8
MAX_BANDS = 2
"""More confidence bands than this would overlap, so the intervals are then drawn as error bars at the markers."""
MAX_POINTS = 500
MAX_X_INTERVALS = 7
LOG_RANGE = 30
"""An axis is logarithmic if its values span this factor."""


@dataclass(frozen=True)
class Curve:
    label: str
    line_style: LineStyle
    x: Floats
    y: Floats
    interval: tuple[Floats, Floats] | None = None
    note: str = ""
    """An additional line of the legend entry, which is never truncated."""
    is_scatter: bool = False
    """Whether every point gets a marker, and no line joins them."""


def subsample_indices(mask: np.ndarray) -> np.ndarray:
    """Return the indices at which `mask` is true, subsampled evenly to about `MAX_POINTS`, including the last."""
    indices = np.flatnonzero(mask)
    return np.union1d(indices[:: 1 + len(indices) // MAX_POINTS], indices[-1:])


def create_paper_figure(
    heading: str, settings: str, axis_labels: tuple[str, str], curves: Sequence[Curve], caption: str
) -> StyledFigure:
    """Plot `curves` in a figure of one column's width.

    Args:
        heading: The first line of the title, which the PDF file omits.
        settings: The rest of the title.
        axis_labels: The labels of the x and the y axis.
        curves: At least one curve.
        caption: Shown on the page, but not drawn in the PDF file.
    """
    figure = StyledFigure()
    figure.set_label(caption)
    axes = figure.add_subplot()
    axes.set_title("\n".join(filter(None, (wrap_text(heading, max_rows=1), wrap_text(settings)))), fontsize=8)
    axes.set_xlabel(wrap_text(axis_labels[0]), fontsize=8)
    axes.set_ylabel(wrap_text(axis_labels[1], Y_LABEL_CHARACTERS), fontsize=8)
    axes.tick_params(which="both", labelsize=8)
    for axis in (axes.xaxis, axes.yaxis):
        axis.get_offset_text().set_fontsize(8)
    for curve_index, curve in enumerate(curves):
        _draw_curve(axes, curve, curve_index, use_bands=len(curves) <= MAX_BANDS)
    if curves[0].x.dtype.kind != "U":
        axes.xaxis.set_major_locator(MaxNLocator(MAX_X_INTERVALS, steps=[1, 2, 5, 10]))
    _add_legend(figure, ["\n".join(filter(None, (wrap_text(curve.label), curve.note))) for curve in curves])
    return figure


def wrap_text(text: str, width: int = LINE_CHARACTERS, max_rows: int | None = MAX_TEXT_ROWS) -> str:
    """Wrap `text` to `width` Latin characters, truncate it to `max_rows` lines, and escape it for matplotlib."""
    characters_per_line = width * len(text) // _get_text_width(text) if text else width
    return escape_figure_text(textwrap.fill(text, characters_per_line, max_lines=max_rows, placeholder="..."))


def _get_text_width(text: str) -> int:
    """Return the width of `text` in Latin characters. A Chinese, Japanese or Korean character counts as two."""
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def _draw_curve(axes: Axes, curve: Curve, curve_index: int, *, use_bands: bool) -> None:
    step = 1 if len(curve.x) <= 1.5 * MARKERS_PER_LINE else math.ceil(len(curve.x) / MARKERS_PER_LINE)
    marker_slice, style_options = slice(curve_index % step, None, step), curve.line_style.options
    options = {"linewidth": 1, "markersize": 3.5, "markeredgewidth": 0.7, "fillstyle": "none"} | style_options
    if curve.is_scatter:
        marker_slice, options = slice(None), options | {"linestyle": "none"}
    axes.plot(curve.x, curve.y, markevery=marker_slice, **options)  # type: ignore[arg-type]
    if curve.interval and use_bands:
        axes.fill_between(curve.x, *curve.interval, color=style_options["color"], alpha=0.13, linewidth=0)
    elif curve.interval:
        x, low, high = (values[marker_slice] for values in (curve.x, *curve.interval))
        axes.vlines(x, low, high, color=style_options["color"], linewidth=0.6)
        for bound in (low, high):  # Caps show where each bar ends when the bars of several curves coincide.
            axes.scatter(x, bound, s=16, marker="_", color=style_options["color"], linewidths=0.6)


def _add_legend(figure: Figure, labels: list[str]) -> None:
    """Put the legend below the plot, and make the figure taller to hold it."""
    max_width = max(_get_text_width(row) for label in labels for row in label.split("\n"))
    column_count = min(max((LINE_CHARACTERS + 10) // (max_width + 8), 1), len(labels), 4)
    row_count = max(part.sum() for part in np.array_split([label.count("\n") + 1 for label in labels], column_count))
    legend_height_in = TEXT_ROW_IN * (row_count + 0.6)
    total_height_in = HEIGHT_IN + legend_height_in
    figure.set_size_inches(WIDTH_IN, total_height_in)
    figure.set_layout_engine(
        "constrained", rect=(0, legend_height_in / total_height_in, 1, HEIGHT_IN / total_height_in)
    )
    figure.legend(
        figure.axes[0].lines,
        labels,
        loc="lower center",
        ncols=column_count,
        fontsize=7,
        labelspacing=0.25,
        columnspacing=1,
        handlelength=2.6,
        handletextpad=0.4,
        borderaxespad=0,
    )


def scale_cost_axis(axes: Axes, curves: Sequence[Curve]) -> None:
    """Make the x axis logarithmic if the curves' totals differ widely, so that no curve collapses onto the y axis."""
    if spans_wide_range(np.array([curve.x[-1] for curve in curves])) and all(curve.x.min() > 0 for curve in curves):
        set_log_x_scale(axes)


def set_log_x_scale(axes: Axes) -> None:
    """Label only powers of ten, of which the range then includes at least two. Minor labels would overlap."""
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    if math.floor(math.log10(high)) <= math.ceil(math.log10(low)):
        axes.set_xlim(10.0 ** math.floor(math.log10(low)), high)
    axes.xaxis.set_minor_formatter(NullFormatter())


def spans_wide_range(values: Floats) -> bool:
    return len(values) > 1 and bool(values.min() > 0 and values.max() >= LOG_RANGE * values.min())


def index_figures_by_name(figures: Sequence[Figure]) -> dict[str, Figure]:
    """Return the figures by their file stems. A figure that is not exported is named after its title."""
    name_counts: Counter[str] = Counter()
    figures_by_name = {}
    for figure in figures:
        name = getattr(figure, "file_stem", "") or slugify(figure.axes[0].get_title())
        name_counts[name] += 1
        figures_by_name[f"{name}_{name_counts[name]}" if name_counts[name] > 1 else name] = figure
    return figures_by_name
