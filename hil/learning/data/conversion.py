"""Converts users' data to tensors: arrays, lists, tables, PIL images, and samples as tuples or dicts."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from hil.errors import InputError
from hil.learning.data.samples import Column, InputKey

LABEL_KEYS = ("label", "labels", "target", "targets", "y", "class")


class Table(NamedTuple):
    inputs: dict[InputKey, Column]
    labels: Any
    """Unconverted: (sample_count, ...)."""


def is_data_frame(value: Any) -> bool:
    return hasattr(value, "columns") and hasattr(value, "to_numpy")


def find_label_key(keys: Any) -> Any:
    """Return the entry of `keys` that matches one of `LABEL_KEYS`, ignoring case, or None."""
    keys_by_name = {str(key).lower(): key for key in keys}
    return next((keys_by_name[name] for name in LABEL_KEYS if name in keys_by_name), None)


def split_label(sample: Any) -> tuple[dict[InputKey, Any], Any]:
    """Return the inputs and the label of one sample, or likewise the columns of many."""
    if isinstance(sample, Mapping) or is_data_frame(sample):
        if (key := find_label_key(sample)) is None:
            key_names = ", ".join(map(str, list(sample)[:8]))
            raise InputError(
                f"none of the keys {key_names} names the label; rename its key to label, or pass (inputs, labels)"
            )
        if is_data_frame(sample):
            return {0: sample[[name for name in sample.columns if name != key]]}, sample[key]
        return _drop_text_fields({name: value for name, value in sample.items() if name != key}), sample[key]
    if not isinstance(sample, tuple | list) or len(sample) < 2:
        raise InputError(f"a sample is a {type(sample).__name__} without a label; make each a pair (input, label)")
    *inputs, label = sample
    return _drop_text_fields(inputs[0]) if len(inputs) == 1 and isinstance(inputs[0], Mapping) else dict(
        enumerate(inputs)
    ), label


def flatten_inputs(inputs: Mapping[Any, Any], path: tuple[Any, ...] = ()) -> dict[InputKey, Any]:
    """Replace nested dicts and tuples by their entries, keyed by path. A tuple of numbers is one vector."""
    leaves: dict[InputKey, Any] = {}
    for key, value in inputs.items():
        if isinstance(value, Mapping):
            leaves |= flatten_inputs(_drop_text_fields(value), (*path, key))
        elif isinstance(value, tuple) and any(
            isinstance(entry, Mapping | Image) or getattr(entry, "ndim", 0) for entry in value
        ):
            leaves |= flatten_inputs(dict(enumerate(value)), (*path, key))
        else:
            leaves[(*path, key) if path else key] = value
    return leaves


def _drop_text_fields(fields: Mapping[Any, Any]) -> dict[InputKey, Any]:
    """Return `fields` without strings, such as file names, and None. If nothing would remain, return them all."""

    def is_text(value: Any) -> bool:
        return isinstance(value[0] if isinstance(value, list | tuple) and value else value, str | bytes)

    return {key: value for key, value in fields.items() if not is_text(value) and value is not None} or dict(fields)


def as_tensor(value: Any) -> Tensor:
    """Return `value` as a dense CPU tensor. An 8-bit PIL image becomes (channels, height, width), from 0 to 1."""
    if isinstance(value, Tensor):
        return value.detach().to_dense().cpu()
    if isinstance(value, Image):
        pixels = np.atleast_3d(np.asarray(value.convert("RGB") if value.mode == "P" else value)).transpose(2, 0, 1)
        # As torchvision's ToTensor, which takes seconds to import.
        return torch.from_numpy(pixels.astype(np.float32) / (255 if pixels.dtype == np.uint8 else 1))
    if is_data_frame(value):
        return torch.from_numpy(np.column_stack([_convert_frame_column(value, name) for name in value.columns]))
    array = np.asarray(value.toarray() if hasattr(value, "toarray") else value)
    if array.dtype.kind not in "biufc":
        try:
            array = array.astype(np.float64)
        except TypeError, ValueError:
            raise InputError(
                f"the inputs are not all numeric (the first is {array.flat[0]!r:.40}); convert them to numbers"
            ) from None
    dtype = np.int64 if array.dtype.kind == "u" and array.itemsize > 1 else array.dtype.newbyteorder("=")
    return torch.from_numpy(np.require(array, dtype, ["C", "W"]))


def _convert_frame_column(frame: Any, name: Any) -> Any:
    values = np.asarray(frame[name])
    if values.dtype.kind in "iuf":
        return values
    if frame[name].dtype.kind not in "mM":  # Dates would become nanoseconds.
        with suppress(TypeError, ValueError):
            return frame[name].to_numpy(np.float64, na_value=np.nan)
    raise InputError(f"the column {name} is not numeric; drop it, or use pandas.get_dummies")


def as_column(values: Any) -> Column:
    """Return `values`, which has one entry for each sample, as a tensor, or as a list if their lengths differ."""
    if not is_data_frame(values) and hasattr(values, "to_numpy"):
        values = values.to_numpy()
    if not isinstance(values, list | tuple) and not (np.ndim(values) == 1 and values.dtype == object):
        return as_tensor(values)
    if all(isinstance(value, int | float) for value in values):
        return as_tensor(values)
    if len({value.mode for value in values if isinstance(value, Image)}) > 1:
        values = [image.convert("RGB") for image in values]
    samples = [as_tensor(value) for value in values]
    shapes = {tuple(sample.shape) for sample in samples}
    if len(shapes) == 1:
        return torch.stack(samples)
    if len(set(map(len, shapes))) > 1 or sum(len(set(sizes)) > 1 for sizes in zip(*shapes, strict=True)) > 1:
        raise InputError(f"the samples have shapes from {min(shapes)} to {max(shapes)}; resize them to one shape")
    return samples


def as_table(inputs: Mapping[InputKey, Any], labels: Any) -> Table:
    """Return a table from `inputs`, which maps each key to the values of all samples."""
    columns = {key: as_column(values) for key, values in inputs.items()}
    scalars = [column for column in columns.values() if isinstance(column, Tensor) and column.ndim == 1]
    if len(scalars) == len(columns) > 1 and len(set(map(len, scalars))) == 1 and 0 not in columns:
        columns = {0: torch.stack(scalars, dim=1)}  # The rows of a table, with a name for each feature.
    return Table(columns, labels)


def create_table_from_samples(inputs: Sequence[Mapping[InputKey, Any]], labels: Sequence[Any]) -> Table:
    """Return a table from `inputs`, which has one mapping for each sample."""
    for index, sample in enumerate(inputs):
        if sample.keys() != inputs[0].keys():
            raise InputError(f"sample {index} has the inputs {list(sample)}, but the first has {list(inputs[0])}")
    return as_table({key: [sample[key] for sample in inputs] for key in inputs[0]}, labels)
