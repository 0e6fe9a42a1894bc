"""Touchstone files, such as `.s2p`. scikit-rf parses them, after the forms that it misreads have been rewritten."""

import io
import re
from pathlib import Path

import numpy as np

# Not `skrf.Network`, which first tries to unpickle a file, and so would run any code that the file contains.
from skrf.io.touchstone import Touchstone

from hil.errors import InputError
from hil.results.surveys.measurements import Measurements
from hil.results.surveys.selection import Selection

OPTION_VALUES = (("ghz", "mhz", "khz", "hz"), ("s", "y", "z", "g", "h"), ("ma", "db", "ri"))
"""The frequency units, parameters and formats of the option line. The first of each is its default."""
NOISE_COLUMN_COUNT = 5

_COMMENT = re.compile(r"!.*")
_OPTION_LINE = re.compile(r"#(.*)")
_INFORMATION_BLOCK = re.compile(r"\[begin information\].*?(\[end information\]|\Z)", re.DOTALL)
_DECIMAL_COMMA = re.compile(r"(?<!\S)([-+]?\d*),(?=\d+(?:e[-+]?\d+)?(?!\S))")


def read_touchstone(path: Path, selection: Selection) -> Measurements:
    """Return the frequency sweep of the S-parameter that `selection` names."""
    text = path.read_text(encoding="utf-8-sig", errors="backslashreplace").rstrip("\x1a")
    text = _INFORMATION_BLOCK.sub("", _COMMENT.sub("", text).lower())
    if not text.strip():
        raise InputError("the file contains no frequency points")
    text, end_keyword, _ = text.partition("[end]")
    is_version_2 = "[version]" in text
    if is_version_2 and not end_keyword and not (text.endswith("\n") and "[number of frequencies]" in text):
        raise InputError("the file is truncated: it has [Version] but no [End]")
    file = io.StringIO(_normalize_text(text, is_version_2=is_version_2, is_two_port=path.suffix.lower() == ".s2p"))
    file.name = path.name  # The suffix gives the number of ports.
    try:
        network = Touchstone(file)
    except (ValueError, IndexError, TypeError) as error:
        raise InputError(f"this is not a complete Touchstone file in ASCII: {str(error).strip()!r:.100}") from None
    if network.frequency_nb not in (None, len(network.f)):
        raise InputError(
            f"the file is truncated or was edited: [Number of Frequencies] is {network.frequency_nb}, "
            f"but the file has {len(network.f)} frequency points"
        )
    if not len(network.f):
        raise InputError("the file contains no frequency points")
    if network.s_flat.shape[1] == 1 < network.rank:  # scikit-rf would copy the value to every parameter.
        raise InputError(f"the file is truncated: it contains one parameter for {network.rank} ports")
    port_pairs = list(np.ndindex(network.rank, network.rank))
    names = [f"S{output_port + 1}{'_' * (network.rank > 9)}{input_port + 1}" for output_port, input_port in port_pairs]
    return Measurements.from_sweep(network.f, network.s[:, *port_pairs[selection.select_trace(names)]])


def _normalize_text(text: str, *, is_version_2: bool, is_two_port: bool) -> str:
    """Return `text`, which is in lower case and without comments, as version 2 with a complete option line.

    In version 1, scikit-rf reads all rows after a decrease in frequency as noise parameters. Version 2 has no such
    rule. Version 1 normalizes Y, Z, G and H parameters, which is version 2 with a reference resistance of 1.
    """
    if "," in text and "." not in re.sub(r"[#\[].*", "", text):
        text = _DECIMAL_COMMA.sub(r"\1.", text)
    option_line = _OPTION_LINE.search(text)
    options, resistances = _parse_options(option_line[1] if option_line else "")
    text = _OPTION_LINE.sub("", text)
    if is_version_2:
        return f"# {options} r {resistances or 50}\n" + text.replace("]", "] ")
    rows = _remove_noise_rows(text) if is_two_port else text
    return f"[version] 2.0\n# {options} r 1\n[two-port data order] 21_12\n{rows}"


def _parse_options(line: str) -> tuple[str, str]:
    """Parse the option line `line` into "UNIT PARAMETER FORMAT" and the space-separated reference resistances.

    The tokens may be in any order. An omitted option takes its default from `OPTION_VALUES`.
    """
    tokens = re.sub(r"\br(?![a-z])", " ", line).split()
    options = []
    for values in OPTION_VALUES:
        matches = [token for token in tokens if token in values]
        if len(matches) > 1:
            raise InputError(f"the option line has both {matches[0].upper()} and {matches[1].upper()}")
        options.append(matches[0] if matches else values[0])
    resistances = [token for token in tokens if token not in options]
    if unknown_tokens := [token for token in resistances if not re.match(r"[-+(.]*\d", token)]:
        raise InputError(
            f"the option line has the unknown option {unknown_tokens[0]!r:.40}; expected a line such as # GHz S RI R 50"
        )
    return " ".join(options), " ".join(resistances)


def _remove_noise_rows(text: str) -> str:
    """Remove the noise parameters of a version 1 two-port: final rows of five numbers that start within the sweep."""
    lines = [line for line in text.split("\n") if line.strip()]
    row_count = len(lines)
    while row_count and len(lines[row_count - 1].split()) == NOISE_COLUMN_COUNT:
        row_count -= 1
    if row_count in (0, len(lines)):
        return text
    network_text = "\n".join(lines[:row_count])
    try:  # A network row has nine numbers, and may be split over lines.
        is_noise = float(lines[row_count].split()[0]) <= max(map(float, network_text.split()[::9]))
    except ValueError:
        return text
    return network_text if is_noise else text
