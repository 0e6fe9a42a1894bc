"""Extracts the data set, the sampler and the collate function from a `DataLoader`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    default_collate,
)

from hil.arrays import Ints
from hil.errors import InputError
from hil.learning.data.conversion import split_label

DEFAULT_BATCH_SIZE = 32
"""For the first pass over a data set that came without a `DataLoader`."""


@dataclass(frozen=True)
class DataSource:
    """One data set, with the batching of the `DataLoader` that wrapped it, if any."""

    data_set: Any
    collate: Callable[[list[Any]], Any] | None = None
    batch_sampler: Iterable[Any] | None = None
    """It is iterated again in each round. Without it, every row of `data_set` is used."""
    batch_sizes: tuple[int, ...] = (DEFAULT_BATCH_SIZE,)
    """The sizes of consecutive batches, if there is no `batch_sampler`. They are repeated to cover all rows."""

    @property
    def keeps_batches(self) -> bool:
        return self.batch_sampler is not None and type(self.batch_sampler) is not BatchSampler

    def draw_epoch(self, offset: int, shuffle: bool) -> list[Ints]:
        """Return the row indices of each batch of one epoch, plus `offset`."""
        row_count = len(self.data_set)
        if self.batch_sampler is None:
            rows = torch.randperm(row_count).numpy() if shuffle else np.arange(row_count)
            batch_ends = np.cumsum(np.resize(self.batch_sizes, row_count))
            split_indices = batch_ends[batch_ends < row_count]
            return np.split(rows + offset, split_indices)
        batches = [np.array([int(index) for index in batch]) for batch in self.batch_sampler if len(batch)]
        if not batches or max(batch.max() for batch in batches) >= row_count:
            raise InputError(
                f"a DataLoader must yield at least one batch, with indices below {row_count}, its data set's length"
            )
        return [batch % row_count + offset for batch in batches]


def unwrap_data_source(data_set: Any, redraws_rows: bool) -> DataSource:
    """Unwrap a `DataLoader`. Unless `redraws_rows`, one epoch of its sampler fixes the rows."""
    if not isinstance(data_set, DataLoader):
        return DataSource(data_set)
    loader, data_set = data_set, data_set.dataset
    if loader.batch_sampler is None:
        return DataSource(_select_rows(_unbatch_items(loader)))
    collate = None if loader.collate_fn is default_collate else loader.collate_fn
    batch_sampler: Any = loader.batch_sampler
    if isinstance(data_set, IterableDataset):
        if not (collate or batch_sampler.drop_last):
            return DataSource(data_set)
        data_set = list(data_set)
        batch_sampler = BatchSampler(range(len(data_set)), batch_sampler.batch_size, batch_sampler.drop_last)
    if type(batch_sampler) is BatchSampler and (indices := _get_fixed_indices(batch_sampler.sampler)) is not None:
        if type(batch_sampler.sampler) not in (RandomSampler, SubsetRandomSampler):
            indices = indices[
                : len(batch_sampler) * batch_sampler.batch_size
            ]  # `drop_last` always omits the same rows.
        return DataSource(_select_rows(data_set, indices), collate, batch_sizes=(batch_sampler.batch_size,))
    if redraws_rows:
        return DataSource(data_set, collate, batch_sampler)
    batches = [list(batch) for batch in batch_sampler if len(batch)]
    indices = [index for batch in batches for index in batch]
    return DataSource(_select_rows(data_set, indices), collate, batch_sizes=tuple(map(len, batches)))


def _get_fixed_indices(sampler: Any) -> list[Any] | None:
    """Return the indices of a sampler whose epochs differ at most in their order."""
    if type(sampler) is RandomSampler:
        is_permutation = not sampler.replacement and len(sampler) == len(sampler.data_source)
        return list(range(len(sampler))) if is_permutation else None
    indices = sampler.indices if type(sampler) is SubsetRandomSampler else sampler
    if isinstance(indices, np.ndarray | torch.Tensor):
        return list(indices.tolist())
    return list(indices) if type(indices) in (SequentialSampler, DistributedSampler, list, tuple, range) else None


def _select_rows(data_set: Any, indices: list[Any] | None = None) -> Any:
    """A plain list becomes a `Subset` too, so that its entries are known to be samples."""
    all_indices = list(range(len(data_set)))
    if indices is not None and indices != all_indices:
        return Subset(data_set, indices)
    return Subset(data_set, all_indices) if isinstance(data_set, list | tuple) else data_set  # type: ignore[arg-type]


def _unbatch_items(loader: DataLoader[Any]) -> list[Any]:
    """With `batch_size=None`, each item of the loader is already a batch, unless its label is a scalar."""
    samples = []
    for item in loader:
        inputs, labels = split_label(item)
        if not np.ndim(labels):
            samples.append(item)
            continue
        for label, *values in zip(labels, *inputs.values(), strict=True):
            samples.append((*values, label) if 0 in inputs else (dict(zip(inputs, values, strict=True)), label))
    return samples
