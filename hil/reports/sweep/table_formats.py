"""A table of means with their intervals: for the page, for a spreadsheet and for LaTeX."""

import csv
import io
import math
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from hil.reports.exports import ExportedFile
from hil.reports.latex import escape_latex, normalize_line
from hil.reports.page import Section
from hil.results.spreadsheets import escape_formula

PLUS_MINUS = "\N{NO-BREAK SPACE}±\N{NO-BREAK SPACE}"
MAX_FIXED_POINT = 1e9
"""From this magnitude on, a mean and its margin are written with an exponent."""


@dataclass(frozen=True)
class Interval:
    mean: float
    margin: float = math.nan
    """Half the width of the confidence interval."""
    signed: bool = False

    def format_parts(self) -> list[str]:
        """Format the mean and any margin, with the number of digits that the margin makes significant."""
        sign = "+z" if self.signed else "z"  # `z` drops the minus sign of a mean that rounds to zero.
        if not self.margin > 1e-9 * abs(self.mean):
            return [f"{self.mean:{sign}.4g}"]
        decimals = max(1 - math.floor(math.log10(min(self.margin, MAX_FIXED_POINT))), 0)
        if decimals > 6 or max(abs(self.mean), self.margin) >= MAX_FIXED_POINT:
            return [f"{self.mean:{sign}.3g}", f"{self.margin:.2g}"]
        return [f"{self.mean:{sign},.{decimals}f}", f"{self.margin:,.{decimals}f}"]


Cell = Interval | str


@dataclass(frozen=True)
class Table:
    heading: str
    text: str
    rows: Sequence[str]
    """The label of each row."""
    columns: dict[str, list[Cell]]
    settings: str = ""
    """The panel's settings, such as "power budget = -10 dBm"."""
    origin: str = ""
    """Whether the values are simulated or measured."""
    file_stem: str = ""
    warnings: Sequence[str] = ()

    @property
    def title(self) -> str:
        return f"{self.heading}: {self.settings}" if self.settings else self.heading

    def export_files(self) -> list[ExportedFile]:
        contents = {"csv": self.csv(), "tex": self.latex()}
        return [ExportedFile(f"{self.file_stem}.{suffix}", text.encode()) for suffix, text in contents.items()]

    def to_section(self) -> Section:
        body = (
            [PLUS_MINUS.join(cell.format_parts()) if isinstance(cell, Interval) else cell for cell in row]
            for row in self._get_cell_rows()
        )
        table = [["", *self.columns], *body]
        return Section(self.title, self.text, table, warnings=self.warnings, table_file_stem=self.file_stem)

    def csv(self) -> str:
        """Return CSV with full-precision means and margins in separate columns. The last columns identify the table."""
        columns: dict[str, list[object]] = {"Line": list(map(escape_formula, self.rows))}
        for heading, cells in self.columns.items():
            columns[heading] = [cell.mean if isinstance(cell, Interval) else escape_formula(cell) for cell in cells]
            if any(isinstance(cell, Interval) for cell in cells):
                margins = (cell.margin if isinstance(cell, Interval) else math.nan for cell in cells)
                columns[f"{heading}, margin"] = [margin if math.isfinite(margin) else "" for margin in margins]
        columns |= {"Table": [escape_formula(self.title)] * len(self.rows), "Origin": [self.origin] * len(self.rows)}
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(
            [map(escape_formula, columns), *zip(*columns.values(), strict=True)]
        )
        return text.getvalue()

    def latex(self) -> str:
        """Return a LaTeX `tabular` that needs no package, with wrapped headings to keep it narrow.

        Its first row has the panel's settings, and its comments have the information for a caption.
        """
        headings = (
            r"\shortstack[r]{\strut " + r"\\".join(map(_format_latex_cell, _wrap_heading(heading))) + "}"
            for heading in self.columns
        )
        header, *body = (
            " & ".join(row) + r" \\"
            for row in (["", *headings], *(map(_format_latex_cell, cells) for cells in self._get_cell_rows()))
        )
        begin = rf"\begin{{tabular}}{{l{'r' * len(self.columns)}}}"
        descriptions = filter(None, (self.title, self.origin, self.text, *self.warnings))
        preamble = [begin, *(f"% {normalize_line(text)}" for text in descriptions)]
        if self.settings:
            preamble.append(rf"\multicolumn{{{1 + len(self.columns)}}}{{l}}{{{escape_latex(self.settings)}}} \\")
        return "\n".join([*preamble, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}", ""])

    def _get_cell_rows(self) -> list[tuple[Cell, ...]]:
        return list(zip(self.rows, *self.columns.values(), strict=True))


def _wrap_heading(heading: str) -> list[str]:
    return textwrap.wrap(heading, 14, break_long_words=False)


def _format_latex_cell(cell: Cell) -> str:
    if isinstance(cell, str):
        return escape_latex(cell)
    numbers = (
        re.sub(r"e\+?(-?)0*(\d+)", r" \\times 10^{\1\2}", part.replace(",", "{,}")) for part in cell.format_parts()
    )
    return "$" + r" \pm ".join(numbers) + "$"
