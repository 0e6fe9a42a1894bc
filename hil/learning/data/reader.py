"""Reads the training or the test split: as whole columns, sample by sample, or through loaders."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, default_collate

from hil.arrays import Ints
from hil.errors import InputError
from hil.learning.data.conversion import (
    Table,
    as_column,
    as_table,
    as_tensor,
    create_table_from_samples,
    flatten_inputs,
    is_data_frame,
    split_label,
)
from hil.learning.data.labels import LabelEncoding, Labels, as_labels
from hil.learning.data.layout import get_columns
from hil.learning.data.loaders import DataSource
from hil.learning.data.samples import Batch, BatchSource, Column, InputKey, LazySamples, Samples
from hil.learning.randomness import serialize_generator_states

MAX_CACHED_BYTES = 1 << 30
"""A larger `Dataset` is not cached, and is read for each batch."""
EXAMPLE_COUNT = 256
"""If a data set is read for each batch, this many of its samples are cached for validation and the fingerprint."""
COMPARED_SAMPLE_COUNT = 8
"""The number of samples that are read twice, to detect transforms with a private random generator."""
IMAGE_CHANNEL_COUNTS = {1, 3, 4}


@dataclass(frozen=True)
class DataSplit:
    """The training or the test data, before its labels are encoded."""

    inputs: dict[InputKey, Column]
    labels: Labels
    sizes: tuple[int, ...]
    read_rows: Callable[[Ints], Table] | None = None
    """Set if the rows must be read for each batch."""
    row_count: int = 0
    is_collated: bool = False
    loader_batches: list[Ints] | None = None
    batch_sources: tuple[BatchSource, ...] = ()

    def create_samples(self, encoding: LabelEncoding) -> Samples:
        labels = encoding.encode(self.labels)
        if (read_rows := self.read_rows) is None:
            return Samples(self.inputs, labels)

        def read_batch(indices: Ints) -> Samples | Batch:
            table = read_rows(indices)
            batch_labels = encoding.encode(as_labels(table.labels, "batch"))
            if not self.is_collated:
                return Samples(table.inputs, batch_labels)
            return Batch(table.inputs, Samples({}, batch_labels).take(np.arange(len(batch_labels))).labels)

        return LazySamples(self.inputs, labels, read_batch, self.row_count, self.loader_batches)


def _validate_channels(shapes: Iterable[tuple[int, ...]]) -> None:
    """Reject images with different numbers of channels, which would be padded like sequences."""
    sizes = {shape[0] for shape in shapes if len(shape) == 3}
    if len(sizes) > 1 and sizes <= IMAGE_CHANNEL_COUNTS:
        raise InputError(
            f"the samples' first axis has the sizes {sorted(sizes)}; if these are the channels of images, "
            'call convert("RGB") on each image; if they are the lengths of sequences, pad them in a collate_fn'
        )


def read_split(sources: list[DataSource], split_name: str, redraw: bool) -> DataSplit:
    """Read the data sets of the training or the test data. A test set may be empty, unless all are."""
    data_sets = [source.data_set for source in sources]
    uses_loaders = any(source.collate or source.batch_sampler is not None for source in sources)
    if len(sources) > 1:
        data_sets = [list(entry) if isinstance(entry, IterableDataset) else entry for entry in data_sets]
    columns = [None if uses_loaders and isinstance(entry, Dataset) else get_columns(entry) for entry in data_sets]
    tables = [None if entry is None else _read_table(entry, split_name) for entry in columns]
    row_counts = [
        len(table.labels) if table else None if isinstance(entry, IterableDataset) else len(entry)
        for entry, table in zip(data_sets, tables, strict=True)
    ]
    indices = [index for index, row_count in enumerate(row_counts) if row_count != 0]
    if not indices or (split_name == "training" and 0 in row_counts):
        raise InputError(f"{split_name} data set {row_counts.index(0)} (zero-based) is empty; remove it")
    if all(tables[index] for index in indices) and not uses_loaders:
        return _join_tables([table for table in tables if table and len(table.labels)], split_name)
    data_sets = [_list_rows(table) if (table := tables[index]) else data_sets[index] for index in indices]
    if uses_loaders:
        if not redraw:
            data_sets = [[entry[index] for index in range(len(entry))] for entry in data_sets]
        sources = [replace(sources[index], data_set=entry) for index, entry in zip(indices, data_sets, strict=True)]
        return _read_loaders(sources, split_name)
    has_streams = any(isinstance(source.data_set, IterableDataset) for source in sources)
    return _read_samples(data_sets, split_name, redraw and not has_streams)


def _read_table(columns: Any, split_name: str) -> Table:
    if not isinstance(columns, tuple | list | Mapping) and not is_data_frame(columns):
        raise InputError(
            f"expected (train, test), each a Dataset or a pair (inputs, labels), not {type(columns).__name__}"
        )
    inputs, labels = split_label(columns)
    table = as_table(flatten_inputs(inputs), labels)
    label_count = len(labels) if hasattr(labels, "__len__") and getattr(labels, "ndim", 1) > 0 else 0
    for column in table.inputs.values():
        if len(column) != label_count:
            raise InputError(f"the {split_name} data has {len(column)} inputs and {label_count} labels")
    return Table(table.inputs, as_labels(labels, split_name) if label_count else ())


def _list_rows(table: Table) -> list[Any]:
    columns = table.inputs.items()
    return [({key: column[index] for key, column in columns}, label) for index, label in enumerate(table.labels)]


def _join_tables(tables: Sequence[Table], split_name: str) -> DataSplit:
    sizes = tuple(len(table.labels) for table in tables)

    def join_columns(columns: list[Any]) -> Column:
        is_regular = all(isinstance(column, Tensor) and column.shape[1:] == columns[0].shape[1:] for column in columns)
        return torch.cat(columns) if is_regular else as_column(list(chain(*columns)))

    inputs, labels = tables[0]
    if len(tables) > 1:
        inputs = {key: join_columns([table.inputs[key] for table in tables]) for key in inputs}
        labels = as_labels(list(chain(*(table.labels for table in tables))), split_name)
    for column in inputs.values():
        _validate_channels(sample.shape for sample in (column if isinstance(column, list) else ()))
    return DataSplit(inputs, labels, sizes)


class _SampleReader:
    """Converts samples to tensors. Once an input has occurred in several PIL modes, it is converted to RGB."""

    def __init__(self, data_set: Any) -> None:
        self._data_set = data_set
        self._image_modes: dict[InputKey, set[str]] = defaultdict(set)
        self._shapes: dict[InputKey, set[tuple[int, ...]]] = defaultdict(set)

    @property
    def has_mixed_modes(self) -> bool:
        return any(len(modes) > 1 for modes in self._image_modes.values())

    def convert_sample(self, sample: Any) -> tuple[dict[InputKey, Tensor], Any]:
        inputs, label = split_label(sample)
        leaves = flatten_inputs(inputs)
        for key, value in leaves.items():
            if isinstance(value, Image):
                self._image_modes[key].add(value.mode)
                leaves[key] = value.convert("RGB") if len(self._image_modes[key]) > 1 else value
            else:
                leaves[key] = as_tensor(value)
                self._shapes[key].add(leaves[key].shape)
        return {key: as_tensor(value) if isinstance(value, Image) else value for key, value in leaves.items()}, label

    def validate_channels(self) -> None:
        for shapes in self._shapes.values():
            _validate_channels(shapes)

    def read_rows(self, indices: Ints) -> Table:
        samples = [self.convert_sample(self._data_set[index]) for index in indices.tolist()]
        return create_table_from_samples(*zip(*samples, strict=True))

    def read_all(self, max_bytes: float) -> tuple[list[dict[InputKey, Tensor]], list[Any], bool]:
        """Return the inputs that fit in `max_bytes`, all labels, and whether reading drew random numbers."""
        samples = iter(DataLoader(self._data_set, batch_size=None, collate_fn=self.convert_sample))
        states, inputs, byte_count, labels = serialize_generator_states(), [], 0, []
        for tensors, label in samples:
            labels.append(label)
            if byte_count < max_bytes:
                inputs.append(tensors)
                byte_count += sum(tensor.nbytes for tensor in tensors.values())
        return inputs, labels, states != serialize_generator_states()

    def differs_from(self, first_inputs: list[dict[InputKey, Tensor]]) -> bool:
        return any(
            not torch.equal(tensor.nan_to_num(), inputs[key].nan_to_num())
            for index, inputs in enumerate(first_inputs)
            for key, tensor in self.convert_sample(self._data_set[index])[0].items()
        )


def _read_samples(data_sets: list[Any], split_name: str, may_reread: bool) -> DataSplit:
    reader = _SampleReader(data_sets[0] if len(data_sets) == 1 else ConcatDataset(data_sets))
    max_bytes = MAX_CACHED_BYTES if may_reread else np.inf
    inputs, labels, is_random = reader.read_all(max_bytes)
    if reader.has_mixed_modes:
        inputs, labels, is_random = reader.read_all(max_bytes)
    reader.validate_channels()
    if not labels:
        raise InputError(f"{split_name} data set 0 (zero-based) is empty; remove it")
    sizes = (len(labels),) if len(data_sets) == 1 else tuple(map(len, data_sets))
    is_random = (
        may_reread and split_name == "training" and (is_random or reader.differs_from(inputs[:COMPARED_SAMPLE_COUNT]))
    )
    rereads = is_random or len(inputs) < len(labels)
    table = create_table_from_samples(inputs[:EXAMPLE_COUNT] if rereads else inputs, labels)
    return DataSplit(
        table.inputs, as_labels(labels, split_name), sizes, reader.read_rows if rereads else None, len(labels)
    )


def _read_loaders(sources: list[DataSource], split_name: str) -> DataSplit:
    """Read one epoch of each source for its labels. Training reads each batch again, with the source's `collate`."""
    data_set: ConcatDataset[Any] = ConcatDataset([source.data_set for source in sources])
    offsets = list(accumulate((len(source.data_set) for source in sources[:-1]), initial=0))
    is_collated = any(source.collate for source in sources)

    def collate_rows(indices: Ints) -> Table:
        collate = sources[int(np.searchsorted(offsets, indices[0], "right")) - 1].collate or default_collate
        inputs, labels = split_label(collate([data_set[index] for index in indices.tolist()]))
        return Table(
            {key: as_tensor(value) if isinstance(value, np.ndarray) else value for key, value in inputs.items()}, labels
        )

    reader = _SampleReader(data_set)
    read_rows = collate_rows if is_collated else reader.read_rows
    epochs = [source.draw_epoch(offset, shuffle=False) for source, offset in zip(sources, offsets, strict=True)]
    batches = list(chain(*epochs))
    if is_collated:
        labels = [label for batch in batches for label in collate_rows(batch).labels]
    else:
        labels = [reader.convert_sample(data_set[index])[1] for index in np.concatenate(batches).tolist()]
        reader.validate_channels()
    examples = read_rows(batches[0]).inputs
    if is_collated:
        examples = {key: value for key, value in examples.items() if isinstance(value, Tensor) and value.ndim}
    batch_sources = tuple(
        BatchSource(partial(source.draw_epoch, offset, shuffle=True), source.keeps_batches)
        for source, offset in zip(sources, offsets, strict=True)
    )
    return DataSplit(
        examples,
        as_labels(labels, split_name),
        tuple(sum(map(len, epoch)) for epoch in epochs),
        read_rows,
        len(data_set),
        is_collated,
        batches,
        batch_sources if any(source.batch_sampler is not None for source in sources) else (),
    )
