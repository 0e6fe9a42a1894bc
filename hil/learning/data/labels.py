"""Validates and encodes users' labels: numbers, strings, one-hot rows or sequences."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from hil.arrays import Numbers
from hil.errors import InputError
from hil.learning.data.conversion import as_column
from hil.learning.data.samples import NO_LABEL, Column

LabelKind = Literal["classes", "binary", "values", "as given"]
Labels = Numbers | list[Tensor]
"""An array of numbers or strings, or sequences that differ in length."""

MAX_CLASS_INDEX = 1_000_000
"""Larger labels are treated as identifiers, and indexed like strings. A design choice."""
VOID_LABEL = 255
"""Segmentation masks conventionally mark unlabelled pixels with it."""
MAX_CLASSES_WITH_VOID = 200
"""If all other labels are below this, `VOID_LABEL` may be a marker instead of a class. A design choice."""


class LabelSpec(NamedTuple):
    """The labels that a loss requires."""

    kind: LabelKind = "classes"
    ignore_index: int | None = None


def as_labels(raw_labels: Any, split_name: str) -> Labels:
    """Return `raw_labels` as `Labels`, and reject missing ones. `split_name` is used in error messages."""
    if isinstance(raw_labels, list | tuple):
        if any(isinstance(label, Mapping) for label in raw_labels):
            raise InputError(
                f"a {split_name} label is a dict; join its entries into one tensor, and split it in your loss"
            )
        # The pixels of a palette image are class indices.
        raw_labels = [
            np.asarray(label) if isinstance(label, Image) and label.mode == "P" else label for label in raw_labels
        ]
        if all(np.ndim(label) or isinstance(label, Tensor) for label in raw_labels):
            raw_labels = as_column(raw_labels)
            if isinstance(raw_labels, list):
                return (
                    raw_labels
                    if any(row.is_complex() or (row % 1).any() for row in raw_labels)
                    else [*map(Tensor.long, raw_labels)]
                )
    if isinstance(raw_labels, Tensor):
        raw_labels = (
            raw_labels.detach()
            .to("cpu", torch.float32 if raw_labels.dtype == torch.bfloat16 else raw_labels.dtype)
            .numpy()
        )
    labels = np.asarray(raw_labels, dtype=object if isinstance(raw_labels, list | tuple) else None)
    if labels.dtype == object:
        _validate_present(np.vectorize(_is_missing, otypes=[bool])(labels), split_name)
        labels = np.vectorize(_decode_bytes, otypes=[object])(labels)
        has_strings = any(isinstance(label, str) for label in labels.flat)
        labels = labels.astype(str) if has_strings else np.array(labels.tolist())
    if labels.dtype.kind in "fc":
        _validate_present(~np.isfinite(labels), split_name)
    return labels


def _is_missing(label: Any) -> bool:
    is_number = isinstance(label, int | float | complex | np.number | np.bool_ | np.ndarray | Tensor)
    return math.isnan(abs(complex(label))) if is_number else not isinstance(label, str | bytes)


def _decode_bytes(label: Any) -> Any:
    return label.decode(errors="backslashreplace") if isinstance(label, bytes) else label


def _validate_present(missing_mask: Numbers, split_name: str) -> None:
    if missing_mask.any():
        row = np.argwhere(missing_mask)[0, 0]
        raise InputError(
            f"the label of {split_name} row {row} (zero-based) is missing or NaN; impute it or drop the row"
        )


@dataclass(frozen=True)
class LabelEncoding:
    """The mapping from users' labels to the tensors that the loss receives."""

    output_count: int
    """The number of classes, or of values in one label."""
    form: Literal["number", "numbers", "one-hot", "values"]
    """A sample has one class index, an array of them, a one-hot row, or values that are not converted."""
    names: Numbers | None = None
    """Sorted. A label's class index is its position in this array."""
    ignored_label: int | None = None

    @property
    def label_names(self) -> tuple[str, ...] | None:
        return None if self.names is None else tuple(str(_decode_bytes(name)) for name in self.names.tolist())

    def encode(self, labels: Labels) -> Column:
        if isinstance(labels, list):
            return [self._encode_array(row.numpy()) for row in labels]
        return self._encode_array(labels)

    def _encode_array(self, labels: Numbers) -> Tensor:
        if self.form == "values":
            return torch.from_numpy(labels.copy())
        if self.form == "one-hot":
            labels = labels.argmax(1)
        elif self.names is not None:
            if len(unknown := np.setdiff1d(labels, self.names)):
                raise InputError(
                    f"the label {unknown[0]} did not occur when the data was first read; use class indices"
                )
            labels = np.searchsorted(self.names, labels)
        return torch.from_numpy(labels.astype(np.int64).reshape(-1 if self.form == "number" else labels.shape))


def infer_label_encoding(train: Labels, test: Labels, spec: LabelSpec) -> LabelEncoding:
    """Return the encoding that gives the labels which `spec` requires. Class indices from 0 are never remapped."""
    arrays = [
        np.asarray(row)[None]
        for split_labels in (train, test)
        if isinstance(split_labels, list)
        for row in split_labels
    ]
    arrays += [split_labels for split_labels in (train, test) if not isinstance(split_labels, list)]
    if len({(array.ndim, array.dtype.kind in "US") for array in arrays}) > 1:
        raise InputError(f"a training label is {train[0]!s:.30} but a test label {test[0]!s:.30}; use one label type")
    values, kind = np.concatenate([array.ravel() for array in arrays]), spec.kind
    is_ragged = len({array.shape[1:] for array in arrays}) > 1
    width = math.prod(arrays[0].shape[2 if is_ragged else 1 :])
    is_scalar = width == 1 and not is_ragged
    form: Literal["number", "numbers"] = "number" if is_scalar else "numbers"
    if values.dtype.kind in "US":
        if kind == "values":
            raise InputError(f"the labels are strings, such as {values[0]}; set training.loss to cross_entropy")
        return LabelEncoding(len(names := np.unique(values)), form, names)
    if kind == "values" or (kind == "as given" and values.dtype.kind in "fc"):
        return LabelEncoding(width, "values")
    is_fractional = values.dtype.kind == "c" or bool((values % 1 != 0).any())
    are_probabilities = values.dtype.kind != "c" and values.min() >= 0 and values.max() <= 1
    is_soft = is_fractional and not is_scalar
    if are_probabilities and (is_soft or (kind == "binary" and (is_fractional or not is_scalar))):
        return LabelEncoding(width, "values")
    if kind == "binary" and not are_probabilities:
        return LabelEncoding(2 if is_scalar else width, form, _get_binary_names(values, is_scalar))
    if is_fractional:
        raise InputError("the labels are not integer class indices; for regression set training.loss to mse")
    ignored_label = _find_ignored_label(values, spec, is_scalar)
    classes = values if ignored_label is None else values[values != ignored_label]
    if not len(classes):
        raise InputError(f"every label is {ignored_label}, which the loss ignores")
    if kind == "as given" and (classes.min() < 0 or not (is_scalar or is_ragged or spec.ignore_index is not None)):
        return LabelEncoding(width, "values")
    if are_probabilities and width > 1 and arrays[0].ndim == 2 and (values.reshape(-1, width).sum(1) == 1).all():
        return LabelEncoding(width, "one-hot")
    if classes.min() < 0 or (is_scalar and classes.max() > MAX_CLASS_INDEX):
        if ignored_label is not None:
            raise InputError(f"beside the ignored label {ignored_label}, number the classes from 0")
        return LabelEncoding(len(names := np.unique(values)), form, names)
    return LabelEncoding(int(classes.max()) + 1, form, ignored_label=ignored_label)


def _get_binary_names(values: Numbers, is_scalar: bool) -> Numbers:
    """Return the negative and the positive label. In arrays, only the conventional pairs are unambiguous."""
    names = np.unique(values)
    is_pair = len(names) == 2 and values.dtype.kind in "iuf" and NO_LABEL not in names
    if is_pair and (names.tolist() in ([-1, 1], [0, VOID_LABEL]) or (is_scalar and not (names % 1).any())):
        return names
    raise InputError(
        f"the binary loss needs labels from 0 to 1, but there are {len(names)} values from {names[0]} to {names[-1]}; "
        "if they are classes, set training.loss to cross_entropy; if one marks missing labels, mask it in your own loss"
    )


def _find_ignored_label(values: Numbers, spec: LabelSpec, is_scalar: bool) -> int | None:
    """Return the label that the loss ignores, if it occurs. Raise if a conventional marker could also be a class."""
    negatives = np.unique(values[values < 0]).tolist()
    if spec.ignore_index not in (None, NO_LABEL) and (values == spec.ignore_index).any():
        return spec.ignore_index
    if negatives == [NO_LABEL]:
        return NO_LABEL
    if negatives == [-1] and not (np.abs(values) == 1).all():
        marker = -1
    elif values.max() == VOID_LABEL and values[values != VOID_LABEL].max(initial=0) < MAX_CLASSES_WITH_VOID:
        marker = VOID_LABEL
    else:
        return None
    if spec.kind == "as given":  # The labels reach the user's loss unchanged; -1 is only left out of the accuracy.
        return -1 if marker == -1 and is_scalar else None
    raise InputError(
        f"the label {marker} may mark unlabelled entries or be a class; to ignore it, set training.loss to "
        f"nn.CrossEntropyLoss(ignore_index={marker}) or replace it by {NO_LABEL}; "
        "to train on it, number the classes consecutively from 0"
    )
