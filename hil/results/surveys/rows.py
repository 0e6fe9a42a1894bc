"""The rows under a header, parsed by pandas and checked cell by cell."""

import io
import re
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np
import pandas as pd

from hil.arrays import Complexes, Floats, Ints, Numbers
from hil.channel.survey import validate_survey_size
from hil.errors import InputError
from hil.results.surveys.labels import Labels, normalize_signs, parse_number
from hil.results.surveys.matrices import to_python_complex_syntax
from hil.results.surveys.measurements import Measurements
from hil.results.surveys.table_header import COMPLEX_PART, TableHeader

_UNAMBIGUOUS_DECIMAL_COMMA = re.compile(r"^(?![-+]?[1-9]\d{0,2}(?:,\d{3})+ *$).*,", re.MULTILINE)
"""Matches a number whose comma cannot be a thousands separator."""


@dataclass(frozen=True)
class _Column:
    title: str
    cells: Numbers
    """Numbers, or text. An empty cell is NaN."""
    line_numbers: Ints

    def reject_cell(self, row: int, problem: str) -> NoReturn:
        cell = "" if pd.isna(self.cells[row]) else str(self.cells[row]).strip()
        raise InputError(
            f"line {self.line_numbers[row]}: {self.title} " + (f"{cell[:40]!r} {problem}" if cell else "is empty")
        )

    def join_cells(self) -> str:
        """Return the cells joined by newlines, so that one string operation converts them all."""
        text = "\n".join(map(str, self.cells))
        if text.count("\n") >= len(self.cells):
            self.reject_cell(next(row for row, cell in enumerate(self.cells) if "\n" in str(cell)), "has a line break")
        return text

    def require_finite(self, values: Numbers) -> Numbers:
        """Return `values`, the parsed cells, or raise `InputError` at the first one that is not finite."""
        if not np.isfinite(values).all():
            self.reject_cell(int(np.isfinite(values).argmin()), "is not a finite number")
        return values


@dataclass
class RowReader:
    """Reads one trace from the blocks of one file, in order."""

    trace: str
    _decimal_comma_titles: set[str] = field(default_factory=set)

    def read(self, header: TableHeader, text: str, first_line: int) -> Measurements | None:
        """Parse `text`, which starts at line number `first_line`, under `header`. Return None if it has no rows."""
        parts = header.traces[self.trace]
        column_indices = [*header.axes.values(), *parts.values()]
        # Once an earlier block has shown decimal commas, pandas reads them itself, which is three times as fast.
        has_decimal_commas = all(header.titles[index].strip() in self._decimal_comma_titles for index in parts.values())
        decimal = "," if has_decimal_commas and header.delimiter != "," else "."
        columns = _read_sweep_columns(header, column_indices, text, first_line) or _read_columns(
            header, column_indices, text, first_line, decimal
        )
        if not columns:
            return None
        labels = {axis: _parse_labels(columns[index]) for axis, index in header.axes.items()}
        if "state" in labels:
            validate_survey_size(len(labels["state"].values), 0)
        if "carrier" in labels and header.hertz_per_unit != 1:
            labels["carrier"] = Labels.from_values(
                self._parse_numbers(columns[header.axes["carrier"]]) * header.hertz_per_unit
            )
        if parts.get("dB") in header.unitless_db_columns:
            magnitude_column = columns[parts["dB"]]
            magnitudes = self._parse_numbers(magnitude_column)
            if magnitudes.min() >= 0 and magnitudes.max() <= 1:
                problem = "may be linear, or in dB as LibreVNA writes it; add (linear) or (dB) to the column's title"
                magnitude_column.reject_cell(0, problem)
        gains = self._parse_gains({part: columns[index] for part, index in parts.items()})
        return Measurements(gains, labels, next(iter(columns.values())).line_numbers, header.declared_as_masks)

    def _parse_gains(self, parts: dict[str, _Column]) -> Complexes:
        if COMPLEX_PART in parts:
            return _parse_complex_numbers(parts[COMPLEX_PART])
        (first_column, _), (first_values, second_values) = parts.values(), map(self._parse_numbers, parts.values())
        if "real" in parts:
            return np.asarray(first_values + 1j * second_values)
        if "magnitude" in parts and first_values.min() < 0:
            first_column.reject_cell(
                int(first_values.argmin()), "is negative; if the column is in dB, add (dB) to its title"
            )
        with np.errstate(over="ignore"):
            magnitudes = first_column.require_finite(10 ** (first_values / 20)) if "dB" in parts else first_values
        angles_rad: Floats = np.radians(second_values) if "degrees" in parts else second_values
        gains: Complexes = magnitudes * np.exp(1j * angles_rad)
        return gains

    def _parse_numbers(self, column: _Column) -> Floats:
        if column.cells.dtype.kind in "iuf":
            return column.require_finite(column.cells.astype(float))
        # As a spreadsheet writes them, with typographic signs or decimal commas.
        text = normalize_signs(column.join_cells())
        if "," in text:
            if "." in text or not (
                column.title in self._decimal_comma_titles or _UNAMBIGUOUS_DECIMAL_COMMA.search(text)
            ):
                problem = "has a comma that may mark decimals or thousands; save numbers with a point alone"
                column.reject_cell(text.count("\n", 0, text.index(",")), problem)
            self._decimal_comma_titles.add(column.title)
        cells = text.replace(",", ".").split("\n")
        try:
            return column.require_finite(np.fromiter(map(float, cells), float, len(cells)))
        except ValueError:
            return column.require_finite(np.array([parse_number(cell) for cell in cells]))


def _parse_complex_numbers(column: _Column) -> Complexes:
    text = to_python_complex_syntax(column.join_cells()).replace(",", ".")
    if "j" not in text:
        column.reject_cell(0, "has no imaginary part, and magnitudes alone cannot show independence")
    values = np.full(len(column.cells), np.nan, complex)
    for row, cell in enumerate(text.split("\n")):
        try:
            values[row] = complex(cell)
        except ValueError:
            break
    return column.require_finite(values)


def _parse_labels(column: _Column) -> Labels:
    codes, values = pd.factorize(column.cells)
    blank_mask = codes < 0
    if values.dtype.kind not in "iuf":
        values = np.array([str(value) for value in values], dtype=object)
        blank_mask |= np.isin(codes, [code for code, value in enumerate(values) if not value.strip()])
    if blank_mask.any():
        column.reject_cell(int(blank_mask.argmax()), "is empty")
    return Labels(values, codes.astype(np.int32))


def _read_sweep_columns(
    header: TableHeader, column_indices: list[int], text: str, first_line: int
) -> dict[int, _Column] | None:
    """Parse a purely numeric frequency sweep with NumPy, or return None.

    A survey has thousands of such files, and each call to pandas takes 1 ms.
    """
    rows = text.rstrip().split("\n")
    if list(header.axes) != ["carrier"] or text.count(header.delimiter) != len(rows) * (len(header.titles) - 1):
        return None
    try:
        numbers = np.loadtxt(rows, delimiter=header.delimiter, usecols=column_indices, comments=None, ndmin=2)
    except ValueError:
        return None
    if len(numbers) < len(rows):
        return None
    line_numbers = first_line + np.arange(len(rows))
    return {
        index: _Column(header.titles[index].strip(), cells, line_numbers)
        for index, cells in zip(column_indices, numbers.T, strict=True)
    }


def _read_columns(
    header: TableHeader, column_indices: list[int], text: str, first_line: int, decimal: str
) -> dict[int, _Column]:
    """Return the columns at `column_indices`, without empty rows, comments, a row of units and repeated headers."""
    column_count = len(header.titles)
    numbered_header = header.delimiter.join(
        map(str, range(column_count + 1))
    )  # An extra column detects rows that are too long.
    try:
        frame = pd.read_csv(
            io.BytesIO(f"{numbered_header}\n{text}".replace("\x1a", "").replace("\0", "?").encode()),
            sep=r"\s+" if header.delimiter == " " else header.delimiter,
            usecols=[*column_indices, column_count],
            index_col=False,
            decimal=decimal,
            dtype={str(header.axes["state"]): object} if "state" in header.axes else None,  # 01 may be binary.
            keep_default_na=False,
            na_values=[""],
            skipinitialspace=True,
            skip_blank_lines=False,
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        open_quote_match = re.search(r"starting at row (\d+)", str(error))
        problem = (
            f"line {first_line + int(open_quote_match[1]) - 1}: a quote is not closed"
            if open_quote_match
            else str(error).strip()
        )
        raise InputError(problem) from None
    cells = {int(name): column.to_numpy() for name, column in frame.items()}  # type: ignore[call-overload]
    filled_masks = {index: ~pd.isna(column) for index, column in cells.items()}
    data_row_mask = sum(filled_masks.values()) > 1
    repeated_header_mask = (
        cells[column_indices[-1]] == header.titles[column_indices[-1]]
        if cells[column_indices[-1]].dtype == object
        else False
    )
    rows = np.flatnonzero(data_row_mask & np.logical_not(repeated_header_mask))
    numeric_indices = [index for index in column_indices if index != header.axes.get("placement")]
    if len(rows) and not re.search(
        r"\d", "".join(str(cells[index][rows[0]]) for index in numeric_indices)
    ):  # A row of units.
        rows = rows[1:]
    for row in rows[filled_masks[column_count][rows]]:
        if str(cells[column_count][row]).strip():
            raise InputError(
                f"line {first_line + row} has more cells than the header's {column_count}; "
                "numbers with decimal commas need quotes or semicolons"
            )
    line_numbers = (first_line + rows).astype(np.int32)
    return (
        {index: _Column(header.titles[index].strip(), cells[index][rows], line_numbers) for index in column_indices}
        if len(rows)
        else {}
    )
