"""Reading `results.nc` one grid point at a time. This module imports no torch and executes no user code."""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hil.arrays import Floats, Ints
from hil.errors import InputError
from hil.metrics import Metric
from hil.results.files import check_version
from hil.results.migrations.metadata import migrate_sweep_manifest
from hil.results.sweep.export import BLOCK_VALUE_COUNT, build_run_coordinates, export_journal
from hil.results.sweep.journal import open_journal
from hil.results.sweep.layout import (
    DATASET_FILE,
    FORMAT_VERSION,
    RUN_STATUSES,
    Label,
    RunStatus,
    SweepManifest,
    is_export_pending,
    read_manifest,
)


@dataclass(frozen=True)
class StoredPoint:
    """The runs of one combination of the grid."""

    labels: dict[str, Label]
    settings: dict[str, Any]
    metadata: dict[str, Any]
    """`level` and `max_power`; empty if no run has finished or diverged."""
    all_seeds: Ints
    finished_indices: Ints
    """The indices in `all_seeds` of the runs that finished."""
    diverged_indices: Ints
    """The indices in `all_seeds` of the runs that diverged. No statistic includes them."""
    position: tuple[int, ...]
    variables: dict[str, Any]
    """The numeric metrics by name, as HDF5 datasets that are read on demand."""

    @property
    def seeds(self) -> Ints:
        return self.all_seeds[self.finished_indices]

    @property
    def scheme_kind(self) -> str:
        """The scheme's `kind`."""
        return str(self.settings["scheme"]["kind"])

    def get_metric(self, name: str) -> Metric:
        """Return the metric `name`. Without a stored declaration, its unit and label are derived from `name`."""
        attributes = self.variables[name].attrs if name in self.variables else {}
        unit, label = (text if isinstance(text := attributes.get(key), str) else None for key in ("units", "long_name"))
        return Metric(name, unit=self.metadata.get("units", {}).get(name, unit), label=label)

    def read_blocks(self, *names: str) -> Iterator[list[Floats]]:
        """For each block of finished runs, yield one array for each of `names`: (runs, rounds, entries)."""
        arrays = [self.variables[name] for name in names]
        run_ndim = len(self.position) + 1
        runs_per_block = max(BLOCK_VALUE_COUNT // max(int(np.prod(array.shape[run_ndim:])) for array in arrays), 1)
        for seed_indices in np.split(
            self.finished_indices, np.flatnonzero(np.diff(self.finished_indices // runs_per_block)) + 1
        ):
            if len(seed_indices):
                slabs = (array[*self.position, seed_indices[0] : seed_indices[-1] + 1] for array in arrays)
                yield [np.atleast_3d(slab[seed_indices - seed_indices[0]]) for slab in slabs]

    def reduce_runs(self, reduce: Callable[..., Floats], *names: str) -> Floats:
        """Return one number for each finished run, which `reduce` computes from each block of the metrics `names`."""
        return np.concatenate([np.empty(0), *(reduce(*block) for block in self.read_blocks(*names))])


class StoredSweep:
    """The manifest and the grid points of an open `results.nc`."""

    def __init__(self, file: Any, path: Path) -> None:
        # netCDF's own library saves a single number as an array.
        check_version(path, {"format_version": np.ravel(file.attrs.get("format_version"))[0]}, FORMAT_VERSION)
        try:
            self.manifest = manifest = SweepManifest.model_validate(
                migrate_sweep_manifest(json.loads(file.attrs["sweep"]))
            )
            point_metadata, self._status, self._errors = (
                json.loads(file.attrs["facts"]),
                file["status"][...],
                file["error"],
            )
            _check_coordinates(file, manifest)
        except KeyError, ValueError, TypeError:
            raise InputError(f"{path} is damaged, was sliced or reordered, or is not the result of a sweep") from None
        run_ndim, seeds = len(manifest.grid) + 1, np.array(manifest.seeds)
        variables = {name: array for name, array in file.items() if array.ndim > run_ndim and array.dtype.kind == "f"}
        self.points = [
            StoredPoint(
                point.labels,
                point.settings,
                point_metadata.get(str(point_index), {}),
                seeds,
                np.flatnonzero(self._status[position] == RUN_STATUSES.index("finished")),
                np.flatnonzero(self._status[position] == RUN_STATUSES.index("diverged")),
                position,
                variables,
            )
            for point_index, (point, position) in enumerate(
                zip(manifest.points, manifest.iterate_positions(), strict=True)
            )
        ]

    @property
    def failed_count(self) -> int:
        return int(np.count_nonzero(self._status == RUN_STATUSES.index("failed")))

    @property
    def diverged_count(self) -> int:
        return sum(len(point.diverged_indices) for point in self.points)

    def iterate_failures(self) -> Iterator[tuple[StoredPoint, int, str]]:
        """Yield the point, the seed and the error message of each run that failed."""
        return self._iterate_errors("failed")

    def iterate_divergences(self) -> Iterator[tuple[StoredPoint, int, str]]:
        """Yield the point, the seed and the reason of each run that diverged."""
        return self._iterate_errors("diverged")

    def _iterate_errors(self, status: RunStatus) -> Iterator[tuple[StoredPoint, int, str]]:
        for point in self.points:
            for seed_index in np.flatnonzero(self._status[point.position] == RUN_STATUSES.index(status)):
                yield point, self.manifest.seeds[seed_index], self._errors.asstr()[*point.position, seed_index]


def _check_coordinates(file: Any, manifest: SweepManifest) -> None:
    """Reject a reordered file or a subset. Runs are looked up by index, so they would get the wrong labels."""
    for name, labels in build_run_coordinates(manifest).items():
        stored_labels = file[name].asstr() if labels.dtype == object else file[name]
        if not np.array_equal(stored_labels[...], labels):
            raise ValueError


@contextmanager
def provide_dataset_path(sweep_directory: Path) -> Iterator[Path]:
    """Yield the path of `results.nc`. For an unfinished sweep, it is a temporary export of the journal."""
    if (sweep_directory / DATASET_FILE).exists() and not is_export_pending(sweep_directory):
        yield sweep_directory / DATASET_FILE
        return
    manifest = read_manifest(sweep_directory)
    with tempfile.TemporaryDirectory() as temporary_directory:
        with open_journal(sweep_directory, manifest) as journal:
            export_journal(journal, manifest, Path(temporary_directory))
        yield Path(temporary_directory, DATASET_FILE)


@contextmanager
def open_sweep(sweep_directory: Path) -> Iterator[StoredSweep]:
    """Yield the finished or unfinished sweep in `sweep_directory`."""
    with provide_dataset_path(sweep_directory) as path, ExitStack() as stack:
        try:
            file = stack.enter_context(h5py.File(path, "r"))
        except OSError:
            raise InputError(f"{path} is damaged; `airsum sweep --resume` writes it again") from None
        yield StoredSweep(file, path)
