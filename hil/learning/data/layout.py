"""Distinguishes one data set from a list of data sets, and columns from samples."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

from hil.learning.data.conversion import find_label_key, flatten_inputs, is_data_frame, split_label


def split_training_sets(split: Any, device_count: int | None) -> list[Any] | None:
    """Return each device's data set, or None if `split` is a single data set.

    A pair of arrays may be a device's columns or one sample with a label for each token. It is a sample if the
    number of pairs differs from `device_count`, and the lengths differ or the inputs are token sequences.
    """
    entries = _get_entries(split)
    if entries is None or isinstance(split, Mapping) or not all(map(_is_columns, entries)):
        return entries
    for entry in entries:
        inputs, labels = split_label(entry)
        columns = flatten_inputs(inputs)
        if "input_ids" in columns and _is_token_sequence(columns["input_ids"]):
            return None
        is_tagged = len(columns) == 1 and _is_token_sequence(*columns.values())
        lengths_differ = any(_count_rows(column) != _count_rows(labels) for column in columns.values())
        if len(entries) != device_count and (is_tagged or lengths_differ):
            return None
    return entries


def split_test_sets(split: Any, label_ndim: int) -> list[Any] | None:
    """Return the data sets to pool, or None if `split` is a single one. Training labels have `label_ndim` axes."""
    entries = _get_entries(split)
    if entries and label_ndim and not isinstance(split, Mapping) and _is_columns(entries[0]):
        labels = split_label(entries[0])[1]
        if _count_rows(labels) and np.ndim(next(iter(labels))) < label_ndim and not is_data_frame(labels):
            return None
    return entries


def get_columns(data_set: Any) -> Any:
    """Return what `split_label` takes, or None if the data set must be read sample by sample."""
    if type(data_set) is TensorDataset:
        return data_set.tensors
    if type(data_set) is Subset and type(data_set.dataset) is TensorDataset:
        indices = torch.tensor([int(index) for index in data_set.indices], dtype=torch.int64)
        return tuple(tensor[indices] for tensor in data_set.dataset.tensors)
    if isinstance(data_set, list):
        return data_set if _is_columns(data_set) and not isinstance(data_set[1], tuple | Mapping) else None
    return None if _is_dataset_object(data_set) else data_set


def _get_entries(split: Any) -> list[Any] | None:
    """Return the entries of a list or dict if each of them can be a data set."""
    entries = list(split.values()) if isinstance(split, Mapping) and find_label_key(split) is None else split
    return (
        list(entries) if isinstance(entries, list | tuple) and entries and all(map(_can_be_data_set, entries)) else None
    )


def _can_be_data_set(value: Any) -> bool:
    if isinstance(value, list):
        return not value or isinstance(value[0], tuple | Mapping) or _is_columns(value)
    return (
        _is_columns(value) or _is_dataset_object(value) or (is_data_frame(value) and find_label_key(value) is not None)
    )


def _is_columns(value: Any) -> bool:
    if isinstance(value, Mapping):
        return (key := find_label_key(value)) is not None and _count_rows(value[key]) is not None
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    return is_pair and None not in map(_count_rows, value)


def _is_dataset_object(value: Any) -> bool:
    if isinstance(value, Dataset | DataLoader):
        return True
    is_array = hasattr(value, "dtype") or isinstance(value, str | bytes | tuple | Mapping) or is_data_frame(value)
    return hasattr(value, "__len__") and hasattr(value, "__getitem__") and not is_array


def _count_rows(value: Any) -> int | None:
    return len(value) if isinstance(value, list | tuple | Mapping) else next(iter(getattr(value, "shape", ())), None)


def _is_token_sequence(column: Any) -> bool:
    if isinstance(column, list | tuple):
        return bool(column) and isinstance(column[0], int)
    return getattr(column, "ndim", 0) == 1 and np.asarray(column.tolist()).dtype.kind == "i"
