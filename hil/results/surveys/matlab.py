"""The complex arrays of a MATLAB file, also inside structs and cells."""

import math
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from scipy.io.matlab import MatReadError, loadmat, matfile_version, whosmat

from hil.arrays import Numbers
from hil.channel.survey import validate_survey_size
from hil.errors import InputError
from hil.results.surveys.selection import Selection

HDF5_MAJOR_VERSION = 2


def read_matlab(path: Path, selection: Selection) -> Numbers:
    """Return the array that `selection` names as its trace, such as `H` or `measured.S21`, or else the only one.

    Without a trace, complex variables take precedence over the contents of structs and cells, and there arrays over
    scalars.
    """
    try:
        is_hdf5 = matfile_version(str(path))[0] == HDF5_MAJOR_VERSION
        arrays = dict(_read_hdf5_arrays(path) if is_hdf5 else _read_version_5_arrays(path))
    except InputError:
        raise
    except (MatReadError, OSError, ValueError, TypeError, IndexError, MemoryError, RecursionError, zlib.error) as error:
        raise InputError(f"this is not a complete MATLAB file: {str(error)!r:.100}") from None
    if not arrays:
        raise InputError(
            "none of its variables is a complex array or contains one in a struct or cell; "
            "objects such as tables and sparameters cannot be read, so save their gains as an array"
        )
    names = list(arrays)
    if selection.trace is None:
        variable_names = [name for name in names if name.isidentifier()]
        names = variable_names or [name for name in names if arrays[name].size > 1] or names
    return arrays[names[selection.select_trace(names)]]


def _read_version_5_arrays(path: Path) -> Iterator[tuple[str, Numbers]]:
    with suppress(TypeError):  # `whosmat` cannot list a file that holds an object, such as a `string`.
        validate_survey_size(0, max((math.prod(shape) for _, shape, _ in whosmat(str(path))), default=0))
    for name, value in loadmat(str(path), spmatrix=False).items():
        yield from _find_complex_arrays(name, value)


def _find_complex_arrays(name: str, value: object) -> Iterator[tuple[str, Numbers]]:
    """Yield each complex array in `value` under its MATLAB expression, such as `runs(2).H` or `sweeps{1}`."""
    if not isinstance(value, np.ndarray):
        return
    if value.dtype.kind == "c":
        yield name, value
    elif value.dtype.names:
        for number, element in enumerate(value.ravel(order="F"), 1):
            element_name = f"{name}({number})" if value.size > 1 else name
            for field in value.dtype.names:
                yield from _find_complex_arrays(f"{element_name}.{field}", element[field])
    elif value.dtype == object:
        for number, cell in enumerate(value.ravel(order="F"), 1):
            yield from _find_complex_arrays(f"{name}{{{number}}}", cell)


def _read_hdf5_arrays(path: Path) -> Iterator[tuple[str, Numbers]]:
    """Read the layout of `save -v7.3`: (real, imag) pairs with reversed axes, and a group for each struct."""
    import h5py

    with h5py.File(path) as file:
        names: list[str] = []
        file.visit(names.append)
        for name in names:
            dataset = file[name]
            is_sparse = "MATLAB_sparse" in dataset.parent.attrs
            if isinstance(dataset, h5py.Dataset) and dataset.dtype.names == ("real", "imag") and not is_sparse:
                validate_survey_size(0, dataset.size)
                yield name.replace("/", "."), (dataset["real"] + 1j * dataset["imag"]).T
