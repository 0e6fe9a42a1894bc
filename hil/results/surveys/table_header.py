"""Interpreting a table's columns from titles such as `placement`, `real`, `S21(DEG)` or `re:Trc1_S21`."""

import csv
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

DELIMITERS = ",;\t| "
TITLE_SPELLINGS = {
    "placement": ("placement", "placements", "position", "location"),
    "state": ("state", "states", "mask", "mirrorstate"),
    "real": ("real", "re", "i", "realpart"),
    "imag": ("imag", "im", "q", "imaginary", "imagpart", "imaginarypart"),
    "repeat": ("repeat", "repetition"),
    "device": ("device", "transmitter", "tx"),
    "carrier": ("carrier", "carrierhz", "frequency", "frequencyhz", "freq", "freqhz", "tone"),
}

PART_WORDS = {
    "real": ("re", "real"),
    "imag": ("im", "imag", "imaginary"),
    "dB": ("db", "dbm", "logmag"),
    "degrees": ("deg", "degree", "degrees"),
    "radians": ("rad", "radian", "radians"),
    "magnitude": ("mag", "magnitude", "abs", "amplitude", "linmag"),
    "angle": ("ang", "angle", "phase", "arg"),
}
"""The first part that has a word in a title takes precedence, so `Log Mag(dB)` is in dB."""
NON_TRACE_WORDS = {word for words in PART_WORDS.values() for word in words} | {
    "log",
    "lin",
    "linear",
    "u",
    "part",
    "gain",
}
COMPLEX_FORMS = (
    ("real", "imag"),
    ("dB", "degrees"),
    ("dB", "radians"),
    ("magnitude", "degrees"),
    ("magnitude", "radians"),
)
COMPLEX_PART = "complex"
LIBREVNA_PARTS = {"Magnitude": "dB", "Phase": "degrees", "Unwrapped Phase": "degrees"}
"""LibreVNA titles its columns `TRACE_QUANTITY`, after a first column `Frequency`."""
HERTZ_BY_UNIT = {"khz": 1e3, "mhz": 1e6, "ghz": 1e9}


@dataclass(frozen=True)
class TableHeader:
    delimiter: str
    titles: tuple[str, ...]
    axes: dict[str, int]
    """The column index of each axis."""
    traces: dict[str, dict[str, int]]
    """For each trace, the column indices of its parts: one of `COMPLEX_FORMS`, or `COMPLEX_PART` alone."""
    problem: str | None
    """The reason why the gains cannot be read, if any."""
    unitless_db_columns: frozenset[int] = frozenset()
    """The columns that are in dB only by LibreVNA's convention."""

    @property
    def hertz_per_unit(self) -> float:
        title = self.titles[self.axes["carrier"]].lower()
        return next((factor for unit, factor in HERTZ_BY_UNIT.items() if unit in title), 1.0)

    @property
    def declared_as_masks(self) -> bool:
        return "state" in self.axes and _normalize_title(self.titles[self.axes["state"]]) == "mask"


@lru_cache(maxsize=256)  # The files of a pattern share their header and most of their comments.
def parse_header(line: str) -> TableHeader:
    """Parse `line` as a header, with the delimiter under which most of its titles are recognized."""
    line = line.lstrip("#%! ")[:10_000]
    title_lists = [
        line.split() if delimiter == " " else next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        for delimiter in DELIMITERS
    ]
    headers = map(_interpret_titles, DELIMITERS, title_lists, strict=True)
    return max(headers, key=lambda header: (bool(header.traces), len(header.axes)))


def _normalize_title(title: str) -> str:
    return re.sub(r"\(.*\)|\[.*\]|[^a-z0-9]", "", title.lower())


def _interpret_titles(delimiter: str, titles: list[str]) -> TableHeader:
    words = [_normalize_title(title) for title in titles]
    axis_columns = {
        name: [index for index, word in enumerate(words) if word in TITLE_SPELLINGS[name]] for name in TITLE_SPELLINGS
    }
    parts: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    cartesian_columns = {part: axis_columns.pop(part) for part in ("real", "imag")}
    is_simple_table = axis_columns["placement"] and axis_columns["state"] and all(cartesian_columns.values())
    if not is_simple_table:
        for axis, spelling in (("state", "pattern|beam|config(uration)?"), ("carrier", "(f|freq|frequency)[kmg]?hz|f")):
            axis_columns[axis] = axis_columns[axis] or [
                index for index, word in enumerate(words) if re.fullmatch(spelling, word)
            ]
    librevna_parts = _find_librevna_parts(titles)
    for index, title in enumerate(titles):
        name, part = librevna_parts.get(index) or _parse_title(title)
        if part and (not is_simple_table or any(index in columns for columns in cartesian_columns.values())):
            parts[name][part].append(index)
    traces = {name: form for name, columns in parts.items() if (form := _select_form(columns))}
    if all(cartesian_columns.values()) and not any("real" in form for form in traces.values()):
        traces = {"": cartesian_columns}  # Such as I and Q, or parts whose units differ in spelling.
    elif is_simple_table and len(traces) == 1:
        traces = dict.fromkeys(traces, cartesian_columns)
    elif any(COMPLEX_PART not in form for form in traces.values()):
        traces = {name: form for name, form in traces.items() if COMPLEX_PART not in form}
    roles = [*axis_columns.items(), *(role for form in traces.values() for role in form.items())]
    duplicate_messages = [
        f"more than one column could be the {role}; rename all but one" for role, columns in roles if len(columns) > 1
    ]
    return TableHeader(
        delimiter,
        tuple(titles),
        {axis: columns[0] for axis, columns in axis_columns.items() if columns},
        {name: {part: columns[0] for part, columns in form.items()} for name, form in traces.items()},
        duplicate_messages[0]
        if duplicate_messages
        else None
        if traces
        else _describe_missing_part({part for columns in parts.values() for part in columns}),
        frozenset(column for column, (_, part) in librevna_parts.items() if part == "dB"),
    )


def _find_librevna_parts(titles: list[str]) -> dict[int, tuple[str, str]]:
    """Return the trace and the part of each column that LibreVNA writes without its unit, if it wrote `titles`."""
    first_title, *other_titles = [title.strip() for title in titles] or [""]
    if first_title != "Frequency" or not all("_" in title for title in other_titles if title):
        return {}
    parts = {}
    for column, title in enumerate(other_titles, 1):
        name, _, quantity = title.rpartition("_")
        is_redundant = quantity == "Unwrapped Phase" and f"{name}_Phase" in other_titles
        if quantity in LIBREVNA_PARTS and not is_redundant:
            parts[column] = _parse_title(f"{name}_Phase")[0], LIBREVNA_PARTS[quantity]
    return parts


def _parse_title(title: str) -> tuple[str, str | None]:
    # Rohde & Schwarz write re:Trc1_S21 or reTrc1_S21, and their `ang` is in degrees. A Latin-1 degree sign is escaped.
    title = re.sub(r"^(re|im|db|mag|ang)(?=[A-Z])|(?i:^(re|im|db|mag|ang)(?=trc))", r"\g<0>:", title.strip())
    title = re.sub(r"(?i)^ang(?![a-z])|°|º|\\xb0|\\xa1\\xe3", " deg ", title)
    words = re.findall(r"[^\W_]+", title)
    lowercase_words = {word.lower() for word in words}
    name = "_".join(word for word in words if word.lower() not in NON_TRACE_WORDS)
    if re.fullmatch(r"gain|h|value|complex|s\d\d", title.lower()):
        return name, COMPLEX_PART
    return name, next((part for part, spellings in PART_WORDS.items() if lowercase_words.intersection(spellings)), None)


def _select_form(columns: dict[str, list[int]]) -> dict[str, list[int]] | None:
    form = next((form for form in (*COMPLEX_FORMS, (COMPLEX_PART,)) if all(part in columns for part in form)), None)
    return {part: columns[part] for part in form} if form else None


def _describe_missing_part(parts: set[str]) -> str:
    if parts & {"dB", "magnitude"} and "angle" in parts:
        return "the phase may be in degrees or radians; add (deg) or (rad) to its title"
    if parts & {"real", "imag"}:
        return f"no column is named {'imag' if 'real' in parts else 'real'}"
    if parts & {"dB", "magnitude"}:
        return "no trace has both a magnitude and a phase, and magnitudes alone cannot show independence"
    return "no column holds gains; expected real and imag, or a pair such as S21(DB) and S21(DEG)"
