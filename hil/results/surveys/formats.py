"""Detecting a file's format and dispatching to its reader. Each reader's library is imported on first use."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hil.errors import InputError
from hil.results.npy import read_array
from hil.results.surveys import matrices
from hil.results.surveys.measurements import Measurements, check_axes
from hil.results.surveys.selection import Selection
from hil.results.surveys.unsupported import TOUCHSTONE_ADVICE

MAX_TEXT_BYTES = 256 * 2**20
HEADER_BYTES = 4096

_CITI_START = re.compile(rb"^(\xef\xbb\xbf)?[ \t]*CITIFILE\b", re.MULTILINE | re.IGNORECASE)


@contextmanager
def annotate_path_errors(path: Path) -> Iterator[None]:
    """Prefix `path` to the message of any `InputError` or `OSError` in the block, and raise it as an `InputError`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except InputError as error:
        raise error if str(error).startswith((f"{path}:", f"{path} ")) else InputError(f"{path}: {error}") from None


def _read_prefix(path: Path, byte_count: int = 6) -> bytes:
    with annotate_path_errors(path), path.open("rb") as file:
        return file.read(byte_count)


def is_netcdf(path: Path) -> bool:
    return _read_prefix(path).startswith((b"CDF\x01", b"CDF\x02", b"\x89HDF"))


def read_measurements(path: Path, selection: Selection, path_axes: Sequence[str] = ()) -> Measurements:
    """Read the selected gains from another instrument's file. `path_axes` are the axes that its path labels."""
    measurements = _read_by_format(path, selection, path_axes)
    check_axes(measurements.labels, path_axes)
    return measurements.select_carriers(selection)


def _read_by_format(path: Path, selection: Selection, path_axes: Sequence[str]) -> Measurements:
    signature, suffix = _read_prefix(path), path.suffix.lower()
    if signature.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(
            f"this is a workbook or an archive; save the gains as CSV or with numpy.save, or, {TOUCHSTONE_ADVICE}"
        )
    if signature == b"\x93NUMPY" or suffix == ".npy":
        selection.select_trace([""])
        return matrices.label_matrix(read_array(path), path_axes)
    if suffix == ".mat" or (signature == b"MATLAB" and suffix not in (".csv", ".txt")):
        from hil.results.surveys.matlab import read_matlab

        return matrices.label_matrix(read_matlab(path, selection), path_axes)
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"larger than the limit of {MAX_TEXT_BYTES // 2**20} MiB for text; use a .npy file")
    if re.fullmatch(r"\.s\d+p|\.ts", suffix):
        from hil.results.surveys.touchstone import read_touchstone

        check_axes([], path_axes)
        return read_touchstone(path, selection)
    if _CITI_START.search(_read_prefix(path, HEADER_BYTES)):
        from hil.results.surveys.citi import read_citi

        check_axes([], path_axes)
        return read_citi(path, selection)
    from hil.results.surveys.table import read_table

    return read_table(path, selection, path_axes)
