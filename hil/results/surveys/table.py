"""Gains in a text file: finding the header among titles and comments, and splitting the rows into blocks."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

from hil.errors import InputError
from hil.results.surveys import matrices
from hil.results.surveys.measurements import REQUIRED_AXES, Measurements, check_axes
from hil.results.surveys.rows import RowReader
from hil.results.surveys.selection import Selection
from hil.results.surveys.table_header import COMPLEX_PART, TableHeader, parse_header
from hil.results.surveys.unsupported import TOUCHSTONE_ADVICE, reject_unsupported_format

MAX_LINES_BEFORE_HEADER = 200
BLOCK_CHARACTERS = 2**22
"""Each block is parsed separately, so that a comment forces only its own block onto the slow path for text."""
MAX_LINES_PER_CELL = 100

_BEGIN = re.compile(r'\n"?BEGIN CH.*\n(.*)')
_COMMENT_OR_END_LINE = re.compile(r"\n(?:[#%!](?!\d)|END$).*", re.MULTILINE)


@dataclass(frozen=True)
class _Block:
    header: TableHeader
    first_line: int
    text: str


def read_table(path: Path, selection: Selection, path_axes: Sequence[str]) -> Measurements:
    """Read the selected trace from a delimited text file. `path_axes` are the axes that its path labels."""
    with path.open(encoding="utf-8-sig", errors="backslashreplace") as file:
        texts = list(_read_line_blocks(file))
    if "\0" in texts[0][:1000]:
        raise InputError(f"this is not UTF-8 text; save it as CSV in UTF-8, or, {TOUCHSTONE_ADVICE}")
    skipped_line_count, header, texts[0] = _split_off_header(texts[0], path_axes)
    if header is None:
        selection.select_trace([""])
        return matrices.label_matrix(matrices.read_text_matrix(texts, skipped_line_count + 1), path_axes)

    blocks = list(_split_sections(texts, header, skipped_line_count + 1))
    del texts
    names = list(dict.fromkeys(name for block in blocks for name in block.header.traces))
    trace = names[selection.select_trace(names)]
    reader, parts = RowReader(trace), []
    while blocks:
        block = blocks.pop(0)  # Its text is freed as the rows grow.
        if trace in block.header.traces and (rows := reader.read(block.header, block.text, block.first_line)):
            parts.append(rows)
    if not parts:
        raise InputError("there are no gains under the header")
    if any(part.labels.keys() != parts[0].labels.keys() for part in parts):
        raise InputError("its sections have different columns")
    return Measurements.concatenate(parts)


def _read_line_blocks(file: TextIO) -> Iterator[str]:
    """Yield at least one block of complete lines. A block does not end inside a quoted cell."""
    while True:
        text = file.read(BLOCK_CHARACTERS) + file.readline()
        for _ in range(MAX_LINES_PER_CELL):
            if text.count('"') % 2 == 0:
                break
            text += file.readline()
        yield text
        if len(text) < BLOCK_CHARACTERS:
            return


def _split_off_header(text: str, path_axes: Sequence[str]) -> tuple[int, TableHeader | None, str]:
    """Return the line count before the rows, the header or None for an unlabelled matrix, and the remaining text."""
    required_axes = [axis for axis in REQUIRED_AXES if axis not in path_axes]
    best_header, best_line_number = parse_header(""), 0
    for index, line in enumerate(islice(re.finditer(".*\n?", text), MAX_LINES_BEFORE_HEADER)):
        if not best_header.traces and matrices.is_matrix_row(line[0]):
            return index, None, text[line.start() :]
        header = parse_header(line[0].rstrip("\n"))
        if line[0].startswith("!") and not header.axes and any(COMPLEX_PART in form for form in header.traces.values()):
            continue  # An analyzer's comment that lists its traces, such as `!PARAMETER:,S11,S21`.
        # A title may mention real and imaginary parts too, but a header also names an axis.
        if header.traces and header.axes.keys() >= set(required_axes) and (header.axes or len(header.titles) <= 3):
            if header.problem:
                raise InputError(f"line {index + 1}: {header.problem}")
            return index + 1, header, text[line.end() :]
        if _score_header(header) > _score_header(best_header):
            best_header, best_line_number = header, index + 1
    reject_unsupported_format(text)
    if best_header.traces and best_header.axes:
        check_axes(best_header.axes, path_axes)
    if best_header.axes and len(best_header.titles) > 1 and best_header.problem:
        advice = "" if best_header.axes.keys() >= set(REQUIRED_AXES) else f"; {TOUCHSTONE_ADVICE}"
        raise InputError(f"line {best_line_number}: {best_header.problem}{advice}")
    columns = ",".join([*(required_axes or ["frequency"]), "real", "imag"])
    raise InputError(f"found no header; expected a line such as {columns} above the gains; {TOUCHSTONE_ADVICE}")


def _score_header(header: TableHeader) -> tuple[int, bool]:
    return len(header.axes) + bool(header.traces), header.delimiter != " "


def _split_sections(texts: list[str], header: TableHeader, first_line: int) -> Iterator[_Block]:
    """Yield blocks of rows. In a Keysight file, each channel is a section from BEGIN to END with its own header."""
    while texts:
        # Every line follows a newline here, which is much faster to search for than the start of a line.
        rows, *sections = _BEGIN.split("\n" + texts.pop(0).removesuffix("\n"))
        for titles, text in zip([None, *sections[::2]], [rows, *sections[1::2]], strict=True):
            if titles is not None:
                header, first_line = parse_header(titles), first_line + 2
                if header.traces and header.problem:
                    raise InputError(f"line {first_line - 1}: {header.problem}")
            yield _Block(header, first_line, _COMMENT_OR_END_LINE.sub("\n", text)[1:])
            first_line += text.count("\n")
