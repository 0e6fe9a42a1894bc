"""CITI files, such as `.cti`. scikit-rf reads only complete matrices, so it gets the selected trace as a one-port."""

import io
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from skrf.frequency import InvalidFrequencyWarning
from skrf.io.citi import Citi

from hil.errors import InputError
from hil.results.surveys.measurements import Measurements
from hil.results.surveys.selection import Selection
from hil.results.surveys.unsupported import TOUCHSTONE_ADVICE

COMPLEX_FORMATS = ("RI", "MAGANGLE", "DBANGLE")

_DECLARATION = re.compile(r"^DATA (\S+) (\S+)$", re.MULTILINE)
_BLOCK = re.compile(r"^BEGIN\n(.*?)^END$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class _Trace:
    name: str
    number_format: str
    header: str
    """The lines of its package that give the frequencies."""
    rows: str


def read_citi(path: Path, selection: Selection) -> Measurements:
    """Return the frequency sweep of the trace that `selection` names."""
    text = path.read_text(encoding="utf-8-sig", errors="backslashreplace").rstrip("\x1a").upper()
    lines = (" ".join(line.split()) for line in text.split("\n"))
    text = "".join(f"{line}\n" for line in lines if line and not line.startswith(("!", "#", "COMMENT")))
    traces = list(_split_traces(text))
    if not traces:
        raise InputError(f"this CITI file has no DATA line; {TOUCHSTONE_ADVICE}")
    trace = traces[selection.select_trace([trace.name for trace in traces])]
    if trace.number_format not in COMPLEX_FORMATS:
        raise InputError(
            f"the CITI trace {trace.name:.40} has the format {trace.number_format:.40}, "
            f"expected one of {', '.join(COMPLEX_FORMATS)}; {TOUCHSTONE_ADVICE}"
        )
    variables = re.findall(r"^VAR (\S+)", trace.header, re.MULTILINE)
    if variables != ["FREQ"] or "_LIST_BEGIN" not in trace.header:
        raise InputError(
            f"a CITI file must list its frequencies as its only VAR, and this one has {variables!r:.80}; "
            f"{TOUCHSTONE_ADVICE}"
        )
    file = io.StringIO(f"{trace.header}DATA S[1,1] {trace.number_format}\nBEGIN\n{trace.rows}END\n")
    file.name = path.name
    try:
        with warnings.catch_warnings(action="ignore", category=InvalidFrequencyWarning):  # Segments may overlap.
            [network] = Citi(file).networks
    except (ValueError, LookupError) as error:
        raise InputError(f"scikit-rf cannot read this CITI file: {str(error)!r:.100}; {TOUCHSTONE_ADVICE}") from None
    if (row_count := trace.rows.count("\n")) != len(network.f):
        raise InputError(f"the CITI trace {trace.name:.40} has {row_count} rows for {len(network.f)} frequencies")
    return Measurements.from_sweep(network.f, network.s[:, 0, 0])


def _split_traces(text: str) -> Iterator[_Trace]:
    """Yield the traces of each package. `S[2,1]` is named `S21`, or `MEMORY_S21` if there are several packages."""
    packages = re.split(r"^CITIFILE.*", text, flags=re.MULTILINE)[1:]
    for package in packages:
        declarations, blocks = _DECLARATION.findall(package), _BLOCK.findall(package)
        if len(declarations) != len(blocks):
            raise InputError(
                f"this CITI file is truncated: it has {len(declarations)} DATA lines, "
                f"but {len(blocks)} blocks from BEGIN to END"
            )
        header = _DECLARATION.sub("", _BLOCK.sub("", package))
        package_name = re.search(r"^NAME (\S+)", header, re.MULTILINE)
        prefix = f"{package_name[1]}_" if package_name and len(packages) > 1 else ""
        for (name, number_format), rows in zip(declarations, blocks, strict=True):
            if not name.startswith("PORTZ"):  # A port's reference impedance.
                trace_name = re.sub(r"\[(\d),(\d)\]", r"\1\2", name)
                trace_name = re.sub(r"\[(\d+),(\d+)\]", r"\1_\2", trace_name)
                yield _Trace(prefix + trace_name, number_format, header, rows)
