"""One self-contained HTML page of headings, text, tables and figures."""

import base64
import html
import io
import math
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager

from hil.results.files import write_text
from hil.results.outputs import PAGE_OUTPUT, check_output

LEVEL_BANNERS = {
    "symbol": "Simulated on the symbol bench: the channel's equation, with perfect synchronisation.",
    "waveform": "Simulated on the waveform bench: the physical layer against impaired simulated radios.",
    "gnuradio": "Simulated in GNU Radio: the physical layer against a flowgraph's channel.",
    "emulated": "Simulated on emulated Plutos: the real drivers and firmware, with no physical radio.",
    "bench": "Measured on physical radios.",
}
PERFECT_CSI_BANNER = (
    "With known gains: schemes were given the true channel (perfect CSI), and paid nothing to sound it."
)

PLOT_STYLE: dict[Any, Any] = {
    "axes.formatter.limits": (-3, 5),  # Longer tick labels overlap, so a power of ten is factored out.
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "grid.alpha": 0.3,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Publishers reject the default, Type 3.
    "svg.fonttype": "none",
    "svg.hashsalt": "airsum",
    "text.parse_math": True,  # `escape_figure_text` needs these two, regardless of the user's matplotlibrc.
    "text.usetex": False,
}
CJK_FONTS = (
    "WenQuanYi Micro Hei",
    "Droid Sans Fallback",
    "Arial Unicode MS",
    "Microsoft YaHei",
    "Malgun Gothic",
    "Noto Sans CJK JP",
)
"""Matplotlib's own font has no Chinese, Japanese or Korean. The installed ones of these are its fallbacks, in order.

Noto is last because it is not TrueType, which PDF readers warn of.
"""


class InlineCodeText(str):
    """Text whose `backticks` mark code, such as an error message. Any other string appears on a page unchanged."""

    __slots__ = ()

    def __html__(self) -> str:
        return re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(self))


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    table: Sequence[Sequence[object]] = ()
    """The first row is the header."""
    figures: Sequence[Figure] = ()
    is_detail: bool = False
    """Whether a brief page omits this section."""
    items: Sequence[str] = ()
    """A bulleted list, shown after `text`."""
    warnings: Sequence[str] = ()
    """Highlighted paragraphs, shown after `items`."""
    command: str = ""
    """A command line for the reader to copy."""
    footnote: str = ""
    table_file_stem: str = ""
    """The name under which the table is exported as CSV and LaTeX, if it is."""


def use_plot_style() -> AbstractContextManager[None]:
    """Return a context manager with airsum's matplotlib settings. Figures must be created and saved inside it."""
    installed_fonts = set(fontManager.get_font_names())
    families = ["sans-serif", *(name for name in CJK_FONTS if name in installed_fonts)]
    return matplotlib.rc_context(PLOT_STYLE | {"font.family": families})


class StyledFigure(Figure):
    """Keeps airsum's fonts wherever it is saved or shown, without changing the user's own matplotlib settings."""

    file_stem = ""
    """The name under which a report exports this figure as a PDF file, if it does."""

    def savefig(self, *args: Any, **options: Any) -> None:
        with use_plot_style():
            super().savefig(*args, **options)

    def _repr_html_(self) -> str:
        return f'<img src="{_to_data_uri(self)}">'


def create_plot(title: str, x_label: str, y_label: str) -> tuple[Figure, Axes]:
    """Create a figure of half the page's width. Its margins are fixed, since a layout pass doubles the drawing time."""
    figure = StyledFigure(figsize=(5.2, 3.3))
    axes = figure.add_axes((0.135, 0.145, 0.835, 0.76))
    axes.set(title=title, xlabel=x_label, ylabel=y_label)
    return figure, axes


def add_legend_below(axes: Axes, labels: Sequence[str], column_count: int = 4) -> None:
    """Add a legend of `labels` below `axes`, where it covers no line."""
    height = 0.055 * math.ceil(len(labels) / column_count)
    box = axes.get_position()
    axes.set_position((box.x0, box.y0 + height, box.width, box.height - height))
    axes.figure.legend(labels, loc="lower center", ncols=column_count, borderaxespad=0, labelspacing=0.2)


def escape_figure_text(text: object) -> str:
    """Escape a user's `text` for matplotlib, where `$` starts math mode and a leading `_` hides a legend entry."""
    printable = re.sub(r"[\x00-\x09\x0b-\x1f]", " ", str(text))  # SVG cannot hold control characters.
    escaped_text = printable.replace("$", r"\$")
    return f" {escaped_text}" if escaped_text.startswith("_") else escaped_text


def _to_data_uri(figure: Figure) -> str:
    svg_buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the text, with its own fonts.
        figure.savefig(svg_buffer, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg_buffer.getvalue()).decode()


@dataclass(frozen=True)
class Page:
    """An HTML page of sections, whose figures must be created inside `use_plot_style()`."""

    title: str
    levels: Sequence[str]
    """The levels of realism of the results, which are shown as banners at the top."""
    sections: Sequence[Section]
    has_perfect_csi: bool = False

    @property
    def figures(self) -> list[Figure]:
        return [figure for section in self.sections for figure in section.figures]

    def render_html(self, brief: bool = False, export_directories: Mapping[str, str] | None = None) -> str:
        """Render the page, with all text escaped.

        Args:
            brief: Whether to render a fragment without the detail sections, for embedding in a notebook.
            export_directories: The relative paths of `figures` and `tables`, if the page is to link their files.
        """
        environment = jinja2.Environment(loader=jinja2.PackageLoader("hil.reports", "."), autoescape=True)
        banners = [LEVEL_BANNERS.get(level, level) for level in dict.fromkeys(self.levels)] + [
            PERFECT_CSI_BANNER
        ] * self.has_perfect_csi
        sections = [section for section in self.sections if not (brief and section.is_detail)]
        template = environment.get_template("sections.html" if brief else "page.html")
        with use_plot_style():
            return template.render(
                title=self.title,
                banners=banners,
                sections=sections,
                to_data_uri=_to_data_uri,
                exports=export_directories,
            )

    def write(self, path: Path, export_directories: Mapping[str, str] | None = None) -> None:
        check_output(path, PAGE_OUTPUT)
        write_text(path, self.render_html(export_directories=export_directories))


def uses_perfect_csi(benches: Iterable[Mapping[str, Any]]) -> bool:
    return any(bench.get("channel_knowledge") == "perfect" for bench in benches)


def write_page(path: Path, title: str, levels: Iterable[str], sections: Sequence[Section]) -> None:
    Page(title, list(levels), sections).write(path)
