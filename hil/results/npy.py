"""`.npy` files: users' input arrays, and the sums that airsum writes."""

from pathlib import Path

import numpy as np

from hil.arrays import Numbers
from hil.errors import InputError
from hil.results.files import replace_atomically
from hil.results.outputs import OutputKind

_SUM_HEADER_BYTES = 7 * 64 - 10
_SUM_SIGNATURE = np.lib.format.magic(1, 0) + _SUM_HEADER_BYTES.to_bytes(2, "little")
"""Marks airsum's sums by their header length, since `.npy` has no metadata field but allows any padding.

NumPy pads a vector's header to far fewer bytes. The marker lets a command replace its earlier sum but never a user's
own vector, which has the same shape and type. Unlike a file beside the sum, it survives a copy or a rename.
"""


def read_array(path: Path) -> Numbers:
    """Memory-map the array at `path`, so that a wrong shape can be rejected without reading a large file."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except ValueError:
        raise InputError(f"{path} is not a complete .npy file of numbers; write one with numpy.save") from None


def _is_sum(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_SUM_SIGNATURE)) == _SUM_SIGNATURE


SUM_OUTPUT = OutputKind("a sum that airsum wrote", _is_sum)


def write_sum(path: Path, values: Numbers) -> None:
    """Atomically write `values` as an `.npy` file that `SUM_OUTPUT` recognizes."""
    header = repr(np.lib.format.header_data_from_array_1_0(values))
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(_SUM_SIGNATURE + header.ljust(_SUM_HEADER_BYTES - 1).encode() + b"\n")
        values.tofile(file)
