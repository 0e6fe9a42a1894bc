"""The stored survey: a classic netCDF file with one record for each placement.

That format stores its records last, and their count in its header. A placement is saved by appending its record and
then incrementing the count. This takes constant time, and is atomic under a crash.
"""

import json
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from hil.arrays import Complexes, Ints, Numbers
from hil.bench.settings import MAX_MIRRORS
from hil.channel.survey import Survey, validate_survey_size
from hil.errors import AirsumError, InputError
from hil.results.files import check_version, get_library_versions, hold_file_lock, replace_atomically, to_json_value
from hil.results.surveys.selection import Selection

if TYPE_CHECKING:
    import xarray as xr

FORMAT_VERSION = 2
"""Version 1 has the same layout, but its bench's settings had other defaults."""
RECORD_COUNT_OFFSET = 4
"""The byte offset of the record count in the header, a big-endian 32-bit integer."""

_GAIN_DIMENSIONS = ("placement", "carrier", "device", "repeat", "state")
_CONTROL_DIMENSIONS = ("placement", "carrier", "device", "visit")
RECORD_LAYOUT = {
    "gain_real": (_GAIN_DIMENSIONS, "f4"),
    "gain_imag": (_GAIN_DIMENSIONS, "f4"),
    "control_real": (_CONTROL_DIMENSIONS, "f4"),
    "control_imag": (_CONTROL_DIMENSIONS, "f4"),
    "control_state": (("placement",), "i4"),
    "air_time_s": (("placement",), "f8"),
    "time": (("placement",), "f8"),
    "placement": (("placement",), "i4"),
}
"""The dimensions and the dtype of each variable that has a value for each placement."""


@dataclass(frozen=True)
class SurveyHeader:
    """The values that all placements share."""

    states: tuple[int, ...]
    carriers_hz: tuple[float, ...]
    """Empty on a bench that has no carrier."""
    device_count: int
    mirror_count: int
    average: int
    """The number of visits that are averaged into each stored gain."""
    seed: int
    level: str
    bench: dict[str, Any]
    details: dict[str, Any]
    format_version: int = FORMAT_VERSION


@dataclass(frozen=True)
class Placement:
    """The measurements at one placement."""

    gains: Complexes
    """(carriers, devices, repeats, states)."""
    control: Complexes
    """(carriers, devices, visits)."""
    control_state: int
    air_time_s: float

    def to_record(self, index: int) -> dict[str, Numbers]:
        """Return the variables of `RECORD_LAYOUT` for placement `index`, each with a leading axis of length 1."""
        values = {
            "gain_real": self.gains.real,
            "gain_imag": self.gains.imag,
            "control_real": self.control.real,
            "control_imag": self.control.imag,
            "control_state": self.control_state,
            "air_time_s": self.air_time_s,
            "time": round(time.time()),
            "placement": index,
        }
        return {name: np.asarray(values[name], dtype)[None] for name, (_, dtype) in RECORD_LAYOUT.items()}


@contextmanager
def _open_dataset(path: Path) -> Iterator[xr.Dataset]:
    """Yield the validated, lazily loaded data set. Any error inside the block is reported as damage to the file."""
    import xarray as xr  # The import takes half a second, and other instruments' files do not need it.

    try:
        with xr.open_dataset(path, decode_times=False, decode_timedelta=False) as dataset:
            check_version(path, dataset.attrs, FORMAT_VERSION)
            if not set(RECORD_LAYOUT) <= set(dataset.variables):
                raise InputError(
                    f"{path} is not a survey: it has no {min(set(RECORD_LAYOUT) - set(dataset.variables))}"
                )
            validate_survey_size(dataset["state"].size, max(dataset["gain_real"].size, dataset["control_real"].size))
            yield dataset
    except InputError as error:
        raise error if str(path) in str(error) else InputError(f"{path}: {error}") from None
    except (OSError, ValueError, KeyError, IndexError, TypeError) as error:
        raise InputError(f"{path} is damaged or truncated: {str(error).partition(chr(10))[0]}") from None


def _read_complex(dataset: xr.Dataset, name: str) -> Complexes:
    dimensions = RECORD_LAYOUT[f"{name}_real"][0]
    # Selecting one placement, carrier or device in xarray drops its dimension.
    parts = (dataset[f"{name}_{part}"] for part in ("real", "imag"))
    real, imag = (
        part.expand_dims([dimension for dimension in dimensions if dimension not in part.dims]).transpose(*dimensions)
        for part in parts
    )
    values: Complexes = real.values + 1j * imag.values
    return values


def read_netcdf(path: Path, selection: Selection) -> Survey:
    """Read airsum's own survey file, at the carriers of `selection` or else at all of them."""
    with _open_dataset(path) as dataset:
        selection.select_trace([""])
        carriers_hz = np.atleast_1d(dataset["carrier"].values) if "carrier" in dataset.variables else np.empty(0)
        if selection.carriers_hz:
            carriers_hz = selection.select_carriers(carriers_hz, is_sweep=False)
            dataset = dataset.sel(carrier=carriers_hz) if "carrier" in dataset.dims else dataset
        states: Ints = np.atleast_1d(dataset["state"].values).astype(int)
        mirror_count = int(dataset.attrs["mirror_count"])
        if not 0 <= mirror_count <= MAX_MIRRORS or np.any(states >> mirror_count):
            raise InputError(f"its states are not masks of {mirror_count} mirrors")
        level = str(dataset.attrs["level"])
        gains, control = _read_complex(dataset, "gain"), _read_complex(dataset, "control")
        return Survey(gains, states, control, mirror_count, level, carriers_hz=tuple(carriers_hz.tolist()))


def read_header(path: Path) -> tuple[SurveyHeader, int]:
    """Return the header and the placement count of the survey at `path`."""
    with _open_dataset(path) as dataset:
        attrs = dataset.attrs
        return SurveyHeader(
            states=tuple(dataset["state"].values.tolist()),
            carriers_hz=tuple(dataset["carrier"].values.tolist()) if "carrier" in dataset.variables else (),
            device_count=dataset.sizes["device"],
            mirror_count=int(attrs["mirror_count"]),
            average=int(attrs["average"]),
            seed=int(attrs["seed"]),
            level=str(attrs["level"]),
            bench=dict(json.loads(attrs["bench"])),
            details=dict(json.loads(attrs["details"])),
            format_version=int(attrs["format_version"]),
        ), dataset.sizes["placement"]


def lock_survey(path: Path) -> AbstractContextManager[None]:
    """Lock `path` against other surveys, also those that reach it by a symlink. The lock ends with its process."""
    return hold_file_lock(path.resolve().with_name(f".{path.resolve().name}.lock"), path)


class SurveyWriter:
    """Appends placements to a survey file."""

    def __init__(self, path: Path, dataset: xr.Dataset) -> None:
        """Rewrite `dataset` to `path`, so that its layout is known and no bytes follow its last record."""
        from scipy.io import netcdf_file

        self._path = path.resolve()
        self.placement_count = dataset.sizes["placement"]
        with replace_atomically(self._path) as temporary_path:
            encoding = {name: {"_FillValue": None} for name in dataset.variables}
            dataset.to_netcdf(
                temporary_path, format="NETCDF3_64BIT", engine="scipy", unlimited_dims=["placement"], encoding=encoding
            )
            with netcdf_file(temporary_path, mmap=False) as file:
                self._record_dtypes = {
                    name: variable.data.dtype for name, variable in file.variables.items() if variable.isrec
                }
        self._size_bytes = self._path.stat().st_size

    @classmethod
    def create(cls, path: Path, header: SurveyHeader, first_placement: Placement) -> Self:
        """Write a new survey with `header` and `first_placement`. `path` must not exist."""
        import xarray as xr

        if path.exists():
            raise AirsumError(f"{path} was created by another process after this survey started; choose another --out")
        attrs = {
            "format_version": header.format_version,
            "level": header.level,
            "mirror_count": header.mirror_count,
            "average": header.average,
            "seed": header.seed,
            "bench": json.dumps(header.bench),
            "details": json.dumps(to_json_value(header.details)),
            "versions": json.dumps(get_library_versions()),
        }
        dataset = xr.Dataset(
            {name: (RECORD_LAYOUT[name][0], values) for name, values in first_placement.to_record(0).items()},
            attrs=attrs,
        )
        dataset["time"].attrs["units"] = "seconds since 1970-01-01"
        dataset.coords.update({"state": list(header.states), "device": range(header.device_count)})
        if header.carriers_hz:
            dataset.coords["carrier"] = ("carrier", np.array(header.carriers_hz, float), {"units": "Hz"})
        return cls(path, dataset)

    @classmethod
    def reopen(cls, path: Path) -> Self:
        """Open the existing survey at `path` for appending."""
        with _open_dataset(path) as dataset:
            layouts = {name: (variable.dims, variable.dtype.str[1:]) for name, variable in dataset.variables.items()}
            if {name: layout for name, layout in layouts.items() if "placement" in layout[0]} != RECORD_LAYOUT:
                raise InputError("another program has modified its variables, so the survey cannot be resumed")
            dataset.load()
        return cls(path, dataset)

    def append(self, placement: Placement) -> None:
        record = placement.to_record(self.placement_count)
        with self._path.open("r+b") as file:
            if file.seek(0, os.SEEK_END) != self._size_bytes:
                raise AirsumError(f"another program is writing to {self._path}; wait for it to exit, then resume")
            for name, dtype in self._record_dtypes.items():
                file.write(record[name].astype(dtype).tobytes())
            self._size_bytes = file.tell()
            file.flush()
            os.fsync(file.fileno())
            file.seek(RECORD_COUNT_OFFSET)
            file.write((self.placement_count + 1).to_bytes(4, "big"))
            file.flush()
            os.fsync(file.fileno())
        self.placement_count += 1
