"""A run's rounds as one column for each metric. Runs and sweeps are both read through it, so their shapes agree."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from hil.arrays import Ints, Numbers
from hil.metrics import ENERGY_UNIT, POWER_UNIT, SENDER, Metric
from hil.results.columns import Column

DEVICE_DIMENSION = "device"
BLOCKS_PER_CONCATENATION = 256
"""Small arrays are concatenated after this many blocks, because the allocator retains the memory of many freed ones."""
_SI_UNITS = {POWER_UNIT: "W", ENERGY_UNIT: "J"}

Declarations = dict[str, dict[str, Any]]
"""Each metric's dimensions, unit and label, by its name."""


def collect_declarations(names: Iterable[str]) -> Declarations:
    """Return the declarations of those `names` that are `Metric` instances."""
    return {str(name): name.declaration() for name in names if isinstance(name, Metric)}


def resolve_units(metrics: Declarations, power_in_watts: bool) -> Declarations:
    """Return `metrics` with W and J in place of the budget's units, if `power_in_watts`."""
    units = _SI_UNITS if power_in_watts else {}
    return {name: metric | {"unit": units.get(metric["unit"], metric["unit"])} for name, metric in metrics.items()}


def transpose_records(records: Sequence[dict[str, Any]]) -> dict[str, Sequence[Any]]:
    """Convert one mapping for each round to one sequence for each metric name, with None for a missing value."""
    if len(key_orders := dict.fromkeys(map(tuple, records))) == 1:  # The common case, and several times faster.
        return dict(zip(records[0], zip(*map(dict.values, records), strict=True), strict=True))
    return {name: [record.get(name) for record in records] for name in dict.fromkeys(chain.from_iterable(key_orders))}


@dataclass(frozen=True)
class Variable:
    """The array layout of a metric."""

    metric: Metric
    is_text: bool = False
    dimension: str | None = None
    """The dimension of a list, which is `device` or one of the metric's own."""
    width: int = 1

    def merge(self, other: Variable) -> Variable:
        """Return a layout that fits both this run's values and those of the run with the layout `other`."""
        if self.is_text or other.is_text or (self.dimension is None) != (other.dimension is None):
            return Variable(self.metric, is_text=True)
        dimension = self.dimension if self.dimension == other.dimension else f"{self.metric}.entry"
        metric = self.metric if self.metric.unit == other.metric.unit else Metric(self.metric, unit="differs by run")
        return Variable(metric, False, dimension, max(self.width, other.width))

    @property
    def attributes(self) -> dict[str, str]:
        """The label and the unit, under the attribute names that netCDF and xarray use."""
        return {"long_name": self.metric.label, "units": self.metric.unit}


class RoundTable:
    """The metrics of one run, as a `Column` for each name."""

    def __init__(
        self, blocks: Iterable[Mapping[str, Sequence[Any]]], metadata: Mapping[str, Any], device_count: int
    ) -> None:
        """Concatenate blocks of rounds.

        Args:
            blocks: For each block of consecutive rounds, one JSON value for each round, by metric name.
            metadata: May hold `metrics`, the declarations, and `power_in_watts`.
            device_count: The number of devices in the run.
        """
        self.device_count, self.round_count, self._metadata = device_count, 0, metadata
        chunks_by_name: dict[str, list[Column]] = {}
        for block_number, block in enumerate(blocks, 1):
            round_count = len(block["round"])
            for name in block:
                if name not in chunks_by_name:
                    chunks_by_name[name] = [Column(np.full(self.round_count, np.nan))] if self.round_count else []
            for name, chunks in chunks_by_name.items():
                chunks.append(Column.from_cells(block[name]) if name in block else Column(np.full(round_count, np.nan)))
                if block_number % BLOCKS_PER_CONCATENATION == 0:
                    chunks[-BLOCKS_PER_CONCATENATION:] = [Column.concatenate(chunks[-BLOCKS_PER_CONCATENATION:])]
            self.round_count += round_count
        # Each metric's chunks are freed as they are concatenated, so that peak memory does not double.
        popped_chunks = ((name, chunks_by_name.pop(name)) for name in list(chunks_by_name))
        columns = (
            (name, chunks[0] if len(chunks) == 1 else Column.concatenate(chunks)) for name, chunks in popped_chunks
        )
        self.columns = {name: column for name, column in columns if not column.is_empty}

    def get_metric(self, name: str) -> Metric:
        """Return the metric `name` with its stored declaration, in W or J if the run's powers are in watts."""
        metric = Metric(name, **self._metadata.get("metrics", {}).get(name, {}))
        if self._metadata.get("power_in_watts"):
            metric.unit = _SI_UNITS.get(metric.unit, metric.unit)
        return metric

    def get_variable(self, name: str) -> Variable:
        """Return the array layout of the metric `name`.

        An undeclared list has one entry for each sender. If its length differs from the sender count, it gets a
        dimension of its own.
        """
        metric, column = self.get_metric(name), self.columns[name]
        if column.list_lengths is None:
            return Variable(metric, column.is_text)
        dimension = metric.dims[0] if metric.dims else SENDER
        if dimension in (SENDER, DEVICE_DIMENSION):
            expected_length = self.sender_counts if dimension == SENDER else self.device_count
            if ((column.list_lengths == expected_length) | (column.list_lengths == 0)).all():
                return Variable(metric, False, DEVICE_DIMENSION, self.device_count)
            dimension = f"{name}.entry"
        return Variable(metric, False, dimension, int(column.list_lengths.max()))

    @cached_property
    def sender_counts(self) -> Ints:
        """The number of devices that transmitted in each round: (rounds,)."""
        senders = self.columns.get("senders")
        if senders is None or senders.list_lengths is None:
            return np.full(self.round_count, self.device_count)
        return np.where(senders.list_lengths > 0, senders.list_lengths, self.device_count)

    def get_entry_indices(self, variable: Variable) -> Ints:
        """Return the index along `variable.dimension` of each element of a list column's `values`."""
        column, senders = self.columns[variable.metric], self.columns.get("senders")
        assert column.list_lengths is not None
        indices = np.arange(len(column.values), dtype=np.int32)
        indices -= np.repeat(column.offsets[:-1].astype(np.int32), column.list_lengths)
        if variable.dimension == DEVICE_DIMENSION and senders is not None and senders.list_lengths is not None:
            per_sender_mask = (column.list_lengths == senders.list_lengths) & (column.list_lengths > 0)
            indices[np.repeat(per_sender_mask, column.list_lengths)] = senders.values[
                np.repeat(per_sender_mask, senders.list_lengths)
            ]
        return indices

    def to_array(self, variable: Variable) -> Numbers:
        """Return the values of `variable`: (rounds,) or (rounds, width). A missing value is NaN, or "" for text."""
        column = self.columns.get(variable.metric)
        if variable.is_text:
            cells = column.to_cells() if column else [None] * self.round_count
            return np.array(
                ["" if cell is None else cell if isinstance(cell, str) else json.dumps(cell) for cell in cells], object
            )
        array = np.full((self.round_count, variable.width) if variable.dimension else self.round_count, np.nan)
        if column and column.list_lengths is not None:
            array[np.repeat(np.arange(self.round_count), column.list_lengths), self.get_entry_indices(variable)] = (
                column.values
            )
        elif column:
            array[:] = column.values
        return array


def assign_variable_names(variables: Iterable[Variable], reserved_names: Iterable[str]) -> dict[str, Variable]:
    """Return `variables` by unique names for a file, none of which is in `reserved_names`.

    Variables that share a dimension get the same width.
    """
    used_names, variables_by_name = {"round", DEVICE_DIMENSION, *reserved_names}, {}
    for variable in variables:
        if variable.metric != "round":
            name = _find_unused_name(variable.metric, used_names)
            used_names.add(name)
            variables_by_name[name] = variable
    widths: dict[str, int] = {}
    for name, variable in variables_by_name.items():
        if variable.dimension:
            dimension = (
                DEVICE_DIMENSION
                if variable.dimension == DEVICE_DIMENSION
                else _find_unused_name(variable.dimension, used_names)
            )
            variables_by_name[name] = replace(variable, dimension=dimension)
            widths[dimension] = max(widths.get(dimension, 0), variable.width)
    return {
        name: replace(variable, width=widths[variable.dimension]) if variable.dimension else variable
        for name, variable in variables_by_name.items()
    }


def _find_unused_name(preferred_name: str, used_names: set[str]) -> str:
    name = preferred_name.replace("/", "_")
    while name in used_names or not name.strip("."):
        name = f"metric.{name}"
    return name
