"""Exporting the journal to `results.nc` and `results.csv`, one block of runs at a time."""

import csv
import io
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import h5netcdf
import h5py
import numpy as np

from hil.arrays import Ints, Numbers
from hil.results.columns import to_json_numbers
from hil.results.files import replace_atomically
from hil.results.spreadsheets import escape_formula
from hil.results.sweep.hdf5 import open_for_update
from hil.results.sweep.journal import Journal, JournalEntry
from hil.results.sweep.layout import DATASET_FILE, FORMAT_VERSION, RUN_STATUSES, TABLE_FILE, Label, SweepManifest
from hil.results.table import DEVICE_DIMENSION, RoundTable, Variable, assign_variable_names

BLOCK_VALUE_COUNT = 2**17
"""The number of values in a block of runs, which bounds the memory of exporting and reading."""
GROUP_VALUE_COUNT = 2**13
"""Runs are added to a `_RunGroup` until rounds * devices reaches this, which bounds the memory of its JSON values."""
LAYOUT_KEYS = ("metrics", "power_in_watts", "max_power")
"""The metadata that determines the layout and the units of a run's table."""
RESERVED_NAMES = ("seed", "status", "error", "started_at")
TEXT_DTYPE = h5py.string_dtype()


@dataclass
class ExportSchema:
    """The variables, sizes and metadata of the export, from a first pass over the journal."""

    variables: dict[str, Variable] = field(default_factory=dict)
    """By their names in the files."""
    point_metadata: dict[int, dict[str, Any]] = field(default_factory=dict)
    """For each point, the level and the power budgets of its first run, and the `units` that differ by point."""
    round_count: int = 1
    device_count: int = 1
    has_start_times: bool = False
    """Whether any run used radios. Simulated runs export no time of day, so that their files are reproducible."""

    @property
    def runs_per_block(self) -> int:
        total_width = sum(variable.width for variable in self.variables.values())
        return max(BLOCK_VALUE_COUNT // (self.round_count * max(total_width, 1)), 1)


def export_journal(journal: Journal, manifest: SweepManifest, output_directory: Path) -> list[str]:
    """Write both files to `output_directory`, and return the distinct levels of realism of the runs."""
    schema, completed_mask = _infer_schema(journal, manifest), journal.completed_mask
    error_mask = journal.get_mask("failed") | journal.get_mask("diverged")
    with replace_atomically(output_directory / DATASET_FILE) as dataset_path:
        dataset_path.write_bytes(_create_empty_dataset(manifest, schema))
        # h5py writes a slice many times faster than h5netcdf, and the file is the same.
        with (
            open_for_update(dataset_path) as dataset,
            replace_atomically(output_directory / TABLE_FILE) as table_path,
            table_path.open("w", encoding="utf-8", newline="") as csv_file,
        ):
            csv_writer = csv.writer(csv_file)
            csv_writer.writerow(map(escape_formula, _build_csv_header(manifest, schema)))
            dataset["status"][...] = journal.status.reshape(*manifest.shape, -1)
            for point_index, position in enumerate(manifest.iterate_positions()):
                for seed_index in np.flatnonzero(error_mask[point_index]).tolist():
                    dataset["error"][*position, seed_index] = _to_hdf5_text(
                        journal.read_entry(point_index, seed_index).error
                    )
                for start_index in range(0, manifest.points[point_index].runs, schema.runs_per_block):
                    block_mask = completed_mask[point_index, start_index : start_index + schema.runs_per_block]
                    groups = [
                        (group, {name: group.table.to_array(variable) for name, variable in schema.variables.items()})
                        for group in _read_run_groups(journal, point_index, start_index + np.flatnonzero(block_mask))
                    ]
                    _write_block(dataset, position, start_index, groups, schema)
                    for group, arrays in groups:
                        csv_writer.writerows(
                            _build_csv_rows(manifest.points[point_index].labels, group, arrays, schema)
                        )
    return list(dict.fromkeys(metadata["level"] for metadata in schema.point_metadata.values()))


def build_run_coordinates(manifest: SweepManifest) -> dict[str, np.ndarray]:
    """Return the labels of each grid dimension and of `seed`. If any label of a dimension is text, all become text."""
    return {
        get_dimension_name(key): np.array(list(map(_to_hdf5_text, labels)), TEXT_DTYPE)
        if str in map(type, labels)
        else np.array(labels)
        for key, labels in (manifest.grid | {"seed": manifest.seeds}).items()
    }


def get_dimension_name(key: str) -> str:
    """Return the dimension name of the grid key `key`. The limits get a suffix, since metrics have their names."""
    return f"{key}.limit" if key in ("time_units", "air_time_s", "elapsed_s", "energy") else key.replace("/", "_")


@dataclass(frozen=True)
class _RunGroup:
    """Runs of one point that have the same layout. A table for each run would take most of a short run's time."""

    table: RoundTable
    """The rounds of all runs, concatenated."""
    seed_indices: list[int]
    seeds: list[int]
    round_counts: list[int]
    metadata: list[dict[str, Any]]

    @classmethod
    def from_entries(cls, entries: dict[int, JournalEntry]) -> _RunGroup:
        """`entries` is keyed by seed index."""
        runs = list(entries.values())
        rounds: dict[str, Sequence[Any]] = {
            name: [cell for run in runs for cell in run.rounds[name]] for name in runs[0].rounds
        }
        return cls(
            replace(runs[0], rounds=rounds).to_table(),
            list(entries),
            [run.seed for run in runs],
            [run.round_count for run in runs],
            [run.metadata for run in runs],
        )

    @property
    def round_indices(self) -> Ints:
        """The index of each of the table's rounds in its own run."""
        return np.concatenate([np.arange(round_count) for round_count in self.round_counts])

    def repeat_for_rounds[T](self, run_values: Sequence[T]) -> list[T]:
        """Repeat each run's entry of `run_values` for each of its rounds."""
        return [value for value, count in zip(run_values, self.round_counts, strict=True) for _ in range(count)]

    def list_start_times(self) -> list[str]:
        return [_to_hdf5_text(metadata.get("started_at", "")) for metadata in self.metadata]


def _read_run_groups(journal: Journal, point_index: int, seed_indices: Ints) -> Iterator[_RunGroup]:
    """Yield the completed runs at `seed_indices`, in order."""
    entries: dict[int, JournalEntry] = {}
    group_layout: object = None
    value_count = 0
    for seed_index in seed_indices.tolist():
        entry = journal.read_entry(point_index, seed_index)
        layout = list(entry.rounds), [entry.metadata.get(key) for key in LAYOUT_KEYS]
        if entries and (layout != group_layout or value_count >= GROUP_VALUE_COUNT):
            yield _RunGroup.from_entries(entries)
            entries, value_count = {}, 0
        entries[seed_index], group_layout = entry, layout
        value_count += entry.round_count * len(entry.metadata["max_power"])
    if entries:
        yield _RunGroup.from_entries(entries)


def _infer_schema(journal: Journal, manifest: SweepManifest) -> ExportSchema:
    schema, variables = ExportSchema(), dict[str, Variable]()
    point_units: dict[int, dict[str, str]] = {}
    for point_index, completed_mask in enumerate(journal.completed_mask):
        for group in _read_run_groups(journal, point_index, np.flatnonzero(completed_mask)):
            table = group.table
            schema.point_metadata.setdefault(
                point_index, {key: group.metadata[0][key] for key in ("level", "max_power")}
            )
            schema.has_start_times |= any("link" in metadata for metadata in group.metadata)
            schema.round_count = max(schema.round_count, *group.round_counts)
            schema.device_count = max(schema.device_count, table.device_count)
            for name in table.columns:
                variable = table.get_variable(name)
                point_units.setdefault(point_index, {})[name] = variable.metric.unit
                variables[name] = variables[name].merge(variable) if name in variables else variable
    for point_key, units in point_units.items():
        schema.point_metadata[point_key]["units"] = {
            name: unit for name, unit in units.items() if unit != variables[name].metric.unit
        }
    widened_variables = (
        replace(variable, width=schema.device_count) if variable.dimension == DEVICE_DIMENSION else variable
        for variable in variables.values()
    )
    schema.variables = assign_variable_names(
        widened_variables, (*RESERVED_NAMES, *map(get_dimension_name, manifest.grid))
    )
    return schema


def _create_empty_dataset(manifest: SweepManifest, schema: ExportSchema) -> bytes:
    buffer, coordinates = io.BytesIO(), build_run_coordinates(manifest)
    run_dimensions = tuple(coordinates)
    with h5netcdf.File(buffer, "w") as file:
        inner_coordinates = {"round": np.arange(1, schema.round_count + 1), "device": np.arange(schema.device_count)}
        for name, values in (coordinates | inner_coordinates).items():
            file.dimensions[name] = len(values)
            file.create_variable(name, (name,), values.dtype, data=values)
        status = file.create_variable("status", run_dimensions, "i1")
        status.attrs.update(flag_values=np.arange(len(RUN_STATUSES), dtype="i1"), flag_meanings=" ".join(RUN_STATUSES))
        file.create_variable("error", run_dimensions, TEXT_DTYPE)
        if schema.has_start_times:
            file.create_variable("started_at", run_dimensions, TEXT_DTYPE)
        block_shape = (*(1 for _ in manifest.grid), min(schema.runs_per_block, len(manifest.seeds)), schema.round_count)
        for name, variable in schema.variables.items():
            dimensions, chunks = (*run_dimensions, "round"), block_shape
            if variable.dimension:
                dimensions, chunks = (*dimensions, variable.dimension), (*chunks, variable.width)
                if variable.dimension not in file.dimensions:
                    file.dimensions[variable.dimension] = variable.width
            if variable.is_text:
                stored_variable = file.create_variable(name, dimensions, TEXT_DTYPE, chunks=chunks)
            else:
                stored_variable = file.create_variable(
                    name, dimensions, float, fillvalue=np.nan, chunks=chunks, compression=1
                )
            stored_variable.attrs.update({key: _to_hdf5_text(text) for key, text in variable.attributes.items()})
        file.attrs.update(
            format_version=FORMAT_VERSION,
            title=_to_hdf5_text(manifest.title),
            sweep=manifest.model_dump_json(exclude=None if schema.has_start_times else {"started_at"}),
            facts=json.dumps(schema.point_metadata),
            changes=json.dumps(manifest.changes),
        )
    return buffer.getvalue()


def _write_block(
    dataset: Any,
    position: tuple[int, ...],
    start_index: int,
    groups: list[tuple[_RunGroup, dict[str, Numbers]]],
    schema: ExportSchema,
) -> None:
    """Write the block of runs that starts at the seed index `start_index`, at the grid position `position`.

    Each of `groups` comes with its arrays, by the name of each variable of the sweep.
    """
    if not groups:
        return
    for group, _ in groups if schema.has_start_times else ():
        for seed_index, started_at in zip(group.seed_indices, group.list_start_times(), strict=True):
            dataset["started_at"][*position, seed_index] = started_at
    run_offsets = np.concatenate([np.repeat(group.seed_indices, group.round_counts) for group, _ in groups])
    run_offsets -= start_index
    round_indices = np.concatenate([group.round_indices for group, _ in groups])
    run_count = groups[-1][0].seed_indices[-1] + 1 - start_index
    for name, variable in schema.variables.items():
        shape = (run_count, schema.round_count, *([variable.width] if variable.dimension else []))
        block = np.full(shape, "", TEXT_DTYPE) if variable.is_text else np.full(shape, np.nan)
        values = np.concatenate([arrays[name] for _, arrays in groups])
        block[run_offsets, round_indices] = list(map(_to_hdf5_text, values)) if variable.is_text else values
        dataset[name][*position, start_index : start_index + run_count] = block


def _build_csv_header(manifest: SweepManifest, schema: ExportSchema) -> list[str]:
    header = [*map(get_dimension_name, manifest.grid), "seed", "round"]
    header += ["started_at"] * schema.has_start_times
    for name, variable in schema.variables.items():
        header += [f"{name}[{entry_index}]" for entry_index in range(variable.width)] if variable.dimension else [name]
    return header


def _build_csv_rows(
    labels: dict[str, Label], group: _RunGroup, arrays: dict[str, Numbers], schema: ExportSchema
) -> Any:
    fields: list[Any] = [itertools.repeat(escape_formula(value)) for value in labels.values()]
    fields += [group.repeat_for_rounds(group.seeds), (group.round_indices + 1).tolist()]
    if schema.has_start_times:
        fields.append(map(escape_formula, group.repeat_for_rounds(group.list_start_times())))
    for name, variable in schema.variables.items():
        values, column = arrays[name], group.table.columns.get(variable.metric)
        if variable.is_text:
            fields.append(map(escape_formula, values))
        else:
            numbers = to_json_numbers(values.ravel(), is_integer=bool(column and column.is_integer))
            fields += [numbers[entry_index :: variable.width] for entry_index in range(variable.width)]
    return zip(*fields, strict=False)


def _to_hdf5_text(text: object) -> str:
    """Return `text` without NUL characters, which an HDF5 string cannot hold."""
    return str(text).replace("\0", "\N{REPLACEMENT CHARACTER}")
