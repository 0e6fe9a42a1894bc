"""Containers for samples, from which the trainers read batches."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from hil.arrays import Array, Ints, Numbers
from hil.learning.arrays import as_array, convert_like

InputKey = int | str | tuple[int | str, ...]
"""The position or the name of one of a sample's inputs, or the path to a nested one."""
Column = Tensor | list[Tensor]
"""One input of all samples, or their labels: (sample_count, ...). It is a list if the samples differ in length."""

NO_LABEL = -100
"""Pads labels that differ in length. PyTorch's cross-entropy ignores it."""


class Batch(NamedTuple):
    inputs: dict[InputKey, Any]
    """Tensors, unless a `collate_fn` returned other objects."""
    labels: Tensor


class TokenPadding(NamedTuple):
    """How the model expects token sequences to be padded. All other inputs are padded with zeros."""

    token_keys: tuple[InputKey, ...] = ()
    token_id: int = 0
    mask_key: str | None = None
    """The key of an added input that is 1 at the tokens of `token_keys[0]` and 0 at their padding."""


class BatchSource(NamedTuple):
    """The sampler of one device's `DataLoader`."""

    draw_epoch: Callable[[], list[Ints]]
    """Iterate the sampler once, with the global generators, and return the row indices of each batch."""
    keeps_batches: bool
    """Whether a custom batch sampler formed the batches, so that `training.batch_size` does not apply."""


@dataclass(frozen=True)
class Samples:
    """Samples in memory. Read them through `take`."""

    inputs: dict[InputKey, Column]
    labels: Column
    padding: TokenPadding = field(default=TokenPadding(), kw_only=True)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def unstackable_reason(self) -> str | None:
        """The reason why batches of these samples cannot be stacked, or None if they can."""
        is_ragged = any(isinstance(column, list) for column in (*self.inputs.values(), self.labels))
        return "the samples differ in length" if is_ragged else None

    def upload_indices(self, indices: Ints) -> Array:
        """Return `indices` on the device that gathers the samples. Each upload to a GPU waits for its queued work."""
        if self.unstackable_reason or self.padding.mask_key:
            return indices
        return as_array(torch.as_tensor(indices, device=self.labels[0].device))

    def take(self, indices: Array) -> Batch:
        """Return a copy of the samples at `indices`, padded to the longest of them: (len(indices), ...).

        `indices` is a NumPy array, or part of a result of `upload_indices`.
        """
        token_keys, token_id, mask_key = self.padding
        inputs = {
            key: _gather_rows(column, indices, token_id * (key in token_keys)) for key, column in self.inputs.items()
        }
        if mask_key:
            masks = [torch.ones_like(self.inputs[token_keys[0]][index]) for index in indices]
            inputs[mask_key] = _gather_rows(masks, np.arange(len(masks)), 0)
        return Batch(inputs, _gather_rows(self.labels, indices, NO_LABEL))

    def take_example(self) -> Batch:
        """Return a small batch for the checks before the first round."""
        return self.take(np.arange(2) % len(self))

    def split_batches(self, batch_size: int) -> list[Ints]:
        """Return the row indices of the batches in which all samples are evaluated."""
        return np.split(np.arange(len(self)), range(batch_size, len(self), batch_size))

    def view(self, indices: Ints) -> Batch:
        """Like `take`, for callers that do not write to the batch. Contiguous samples are not copied."""
        is_contiguous = indices[-1] - indices[0] == len(indices) - 1 and (np.diff(indices) == 1).all()
        if self.unstackable_reason or self.padding.mask_key or not is_contiguous:
            return self.take(indices)
        span = slice(int(indices[0]), int(indices[-1]) + 1)
        inputs = {key: torch.as_tensor(column[span]) for key, column in self.inputs.items()}
        return Batch(inputs, torch.as_tensor(self.labels[span]))

    def select(self, indices: Ints) -> Samples:
        """Return the subset at `indices`, in that order."""

        def select_rows(column: Column) -> Column:
            return (
                [column[index] for index in indices] if isinstance(column, list) else _gather_rows(column, indices, 0)
            )

        inputs = {key: select_rows(column) for key, column in self.inputs.items()}
        return Samples(inputs, select_rows(self.labels), padding=self.padding)

    def to(self, device: torch.device) -> Self:
        def move_column(column: Column) -> Column:
            return column if isinstance(column, list) else column.to(device)

        return replace(
            self,
            inputs={key: move_column(column) for key, column in self.inputs.items()},
            labels=move_column(self.labels),
        )


@dataclass(frozen=True)
class ImageSamples(Samples):
    """uint8 images, which `take` standardizes. They need a quarter of the memory, which speeds up the gather."""

    scale: Array
    offset: Array
    """`pixel * scale + offset` is the standardized value. Both are (channel_count, 1, 1)."""

    def take(self, indices: Array) -> Batch:
        images, labels = (as_array(torch.as_tensor(column))[indices] for column in (self.inputs[0], self.labels))
        pixels = convert_like(images, self.scale)
        pixels *= self.scale
        pixels += self.offset
        return Batch({0: torch.as_tensor(pixels)}, torch.as_tensor(labels))

    def to(self, device: torch.device) -> Self:
        scale, offset = (as_array(torch.as_tensor(values, device=device)) for values in (self.scale, self.offset))
        return replace(super().to(device), scale=scale, offset=offset)

    def view(self, indices: Ints) -> Batch:
        return self.take(indices)

    def select(self, indices: Ints) -> Samples:
        batch = self.take(indices)
        return Samples(dict(batch.inputs), batch.labels)


@dataclass(frozen=True)
class LazySamples(Samples):
    """Samples that are read from the user's `Dataset` for each batch. `inputs` caches only the first samples."""

    read: Callable[[Ints], Samples | Batch]
    """It returns a `Batch` if a `collate_fn` has done the padding."""
    row_count: int
    """It differs from the number of `labels` if a sampler or a `collate_fn` omits or repeats rows."""
    loader_batches: list[Ints] | None = None
    """The row indices of each batch in one epoch of the user's `DataLoader`."""

    def __len__(self) -> int:
        return self.row_count

    @property
    def unstackable_reason(self) -> str:
        return "the data set is read anew for each batch"

    def take(self, indices: Ints) -> Batch:
        rows = self.read(indices)
        return rows if isinstance(rows, Batch) else replace(rows, padding=self.padding).take(np.arange(len(rows)))

    def take_example(self) -> Batch:
        if self.loader_batches is None:
            return super().take_example()
        indices = self.loader_batches[0]
        return self.take(np.resize(indices, max(2, len(indices))))

    def split_batches(self, batch_size: int) -> list[Ints]:
        return self.loader_batches or super().split_batches(batch_size)

    def select(self, indices: Ints) -> Samples:
        has_row_labels = len(self.labels) == self.row_count
        labels = Samples({}, self.labels).select(indices).labels if has_row_labels else self.labels
        new_indices = np.full(self.row_count, -1)
        new_indices[indices] = np.arange(len(indices))
        batches = [new_indices[batch][new_indices[batch] >= 0] for batch in self.loader_batches or ()]
        return replace(
            self,
            labels=labels,
            read=lambda rows: self.read(indices[rows]),
            row_count=len(indices),
            loader_batches=[batch for batch in batches if len(batch)] or None,
        )


@dataclass(frozen=True)
class DataSet:
    train: Samples
    test: Samples
    output_count: int
    """The number of classes, or of values to predict for one sample."""
    label_names: tuple[str, ...] | None = None
    """The name of each class index, if the labels were not given as indices."""
    device_sizes: tuple[int, ...] | None = None
    """If the user gave a data set for each device: the number of training samples in each, in order."""
    raw_labels: tuple[Numbers | Column, ...] = ()
    """The training and the test labels as the user gave them, before they were converted for the loss."""
    ignored_label: int | None = None
    """A value among the labels that is not a class."""
    batch_sources: tuple[BatchSource, ...] = ()
    """One for each device, if samplers draw the rows. `device_sizes` then holds the length of one epoch."""

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the samples, which does not depend on the paths of their files."""
        digest = hashlib.sha256(repr(self.device_sizes).encode())
        for column in (*self.train.inputs.values(), *self.test.inputs.values(), *self.raw_labels):
            for values in column if isinstance(column, list) else [column]:
                digest.update(str(tuple(values.shape)).encode())
                flat_values = values.flatten()
                digest.update(
                    flat_values.cpu().contiguous().view(torch.uint8).numpy().data
                    if isinstance(flat_values, Tensor)
                    else flat_values.tobytes()
                )
        return digest.hexdigest()[:16]


def compute_padded_shape(tensors: list[Tensor]) -> tuple[int, ...]:
    return tuple(map(max, zip(*(tensor.shape for tensor in tensors), strict=True)))


def _gather_rows(column: Column, indices: Array, padding: int) -> Tensor:
    if isinstance(column, Tensor):
        return column.index_select(0, torch.as_tensor(indices, device=column.device))
    samples = [column[index] for index in indices]
    padded_batch: Tensor = samples[0].new_full((len(samples), *compute_padded_shape(samples)), padding)
    for padded_row, sample in zip(padded_batch, samples, strict=True):
        padded_row[tuple(map(slice, sample.shape))] = sample
    return padded_batch
