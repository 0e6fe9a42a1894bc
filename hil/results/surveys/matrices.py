"""Gains as an unlabelled matrix with a row for each placement: labelling it, and parsing MATLAB's `a+bi` text."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from hil.arrays import Complexes, Numbers
from hil.channel.survey import validate_gain_matrix
from hil.errors import InputError
from hil.results.surveys.labels import Labels, normalize_signs
from hil.results.surveys.measurements import REQUIRED_AXES, Measurements

_COMPLEX_CELL = re.compile(r"\d ?[-+\N{MINUS SIGN}] ?[\d.,]+([eE][-+\N{MINUS SIGN}]?\d+)? ?\*?[ijIJ]\b")
_ROW_START = re.compile(r'[\s"]*[-+(.]*\d')
_COMMENT = re.compile(r" *[#%!](?![a-z/0]+[!?]|n/a)")
"""Does not match a spreadsheet's error value, such as #DIV/0!."""


def label_matrix(matrix: Numbers, path_axes: Sequence[str]) -> Measurements:
    """Label the rows of `matrix` as placements and its columns as states, both from 0.

    If `path_axes`, the axes that the file's path labels, include one of the two, `matrix` must be a vector.
    """
    axes = [axis for axis in REQUIRED_AXES if axis not in path_axes]
    if len(axes) < 2:
        if np.squeeze(matrix).ndim > len(axes):
            expected_description = f"one gain for each {axes[0]}" if axes else "one gain"
            raise InputError(f"expected {expected_description}, not an array of shape {matrix.shape}")
        matrix = matrix.reshape((-1, 1) if axes == ["placement"] else (1, -1))
    validate_gain_matrix(matrix)
    indices = dict(zip(REQUIRED_AXES, np.indices(matrix.shape, np.int32), strict=True))
    labels = {axis: Labels(np.arange(indices[axis].max() + 1), indices[axis].ravel()) for axis in axes}
    return Measurements(np.asarray(matrix, complex).ravel(), labels)


def to_python_complex_syntax(text: str) -> str:
    """Convert complex numbers in MATLAB's syntax, such as `1 - 2i`, to the syntax that `complex` parses."""
    text = normalize_signs(text).lower().replace("i", "j").replace("*j", "j").replace(" j", "j")
    return text.replace(" + ", "+").replace(" - ", "-").replace("+-", "-")


def is_matrix_row(line: str) -> bool:
    """Return whether `line` is a row of complex numbers, rather than a title that contains one."""
    match_count = len(_COMPLEX_CELL.findall(line))
    return bool(match_count and _ROW_START.match(to_python_complex_syntax(line))) or (
        match_count > 1 and not _COMMENT.match(line.lower())
    )


def read_text_matrix(blocks: Iterable[str], first_line: int) -> Complexes:
    """Parse `blocks` of complete lines of complex numbers. `first_line` is the line number of the first in its file."""
    rows: list[Complexes] = []
    for block in blocks:
        text = to_python_complex_syntax(block).replace('"', " ").replace("\x1a", "")
        # If there is another delimiter, a comma is a decimal separator.
        text = re.sub("[;|]", " ", text.replace(",", "." if re.search(r"[\dj)] *[;|\t] *[-+(\d]", text) else " "))
        for line_number, line in enumerate(text.split("\n"), first_line):
            cells = line.split()
            if _ROW_START.match(line) or (_COMPLEX_CELL.search(line) and not _COMMENT.match(line)):
                rows.append(_parse_row(cells, line_number, len(rows[0]) if rows else len(cells)))
        first_line += block.count("\n")
    matrix = np.array(rows)
    if matrix.size and (matrix[:, 0] == matrix[0, 0].real.round() + np.arange(len(matrix))).all():
        return matrix[:, 1:]  # The first column holds row numbers.
    return matrix


def _parse_row(cells: list[str], line_number: int, width: int) -> Complexes:
    if len(cells) != width:
        raise InputError(f"line {line_number} has {len(cells)} gains, but the first row has {width}")
    try:
        return np.array(cells, dtype=complex)
    except ValueError:
        raise InputError(f"line {line_number} has a cell that is not a number such as 0.5-1.2i") from None
