"""Conversion between users' updates and flat rows. An update is any nesting of dicts and lists of arrays."""

import math
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from airsum.exact_tensors import TensorNames, select_exact_names
from hil.arrays import Floats, Ints, Numbers
from hil.errors import InputError

type Structure = tuple[tuple[str, tuple[int, ...]], ...]
"""The path and the shape of each tensor of an update, sorted by path."""


@dataclass(frozen=True)
class FlattenedUpdates:
    """The senders' updates, split into the transmitted values and the tensors that are averaged exactly.

    A tensor that is zero on every sender is in neither part.
    """

    rows: Floats
    """The transmitted values: (sender_count, value_count)."""
    column_ranges: dict[str, slice]
    """The columns of `rows` that hold each tensor, by path."""
    exact_tensors: dict[str, list[Numbers]]
    """Each sender's tensor, by path."""
    structure: Structure
    template: Any
    """The first update, whose nesting, dtypes and devices the mean takes."""

    @classmethod
    def from_updates(
        cls, updates: Sequence[Any], sender_indices: Ints, exact: TensorNames, *, is_private: bool = False
    ) -> FlattenedUpdates:
        """Validate all `updates`, and flatten those at `sender_indices` in that order.

        With `is_private`, the layout depends on no value: zero tensors are sent, and exact tensors are rejected.
        """
        first_tensors = {name: to_array(leaf, name) for name, leaf in iterate_leaves(updates[0])}
        tensors = [_extract_matching_tensors(first_tensors, update, index) for index, update in enumerate(updates)]
        tensors = [tensors[index] for index in sender_indices]
        exact_names = select_exact_names(first_tensors, exact)
        if is_private and exact_names:
            raise InputError(
                f"privacy: {min(exact_names).removeprefix('/') or 'the update'} would be averaged exactly, without "
                "noise; omit integers, batch-norm statistics and `exact` tensors from the updates"
            )
        if not any(tensor.size for name, tensor in first_tensors.items() if name not in exact_names):
            raise InputError("the updates have no floating-point values to send, apart from those averaged exactly")
        nonzero_names = [
            name
            for name in first_tensors
            if is_private or any(sender_tensors[name].any() for sender_tensors in tensors)
        ]
        sent_names = [name for name in nonzero_names if name not in exact_names]
        offsets = list(accumulate((first_tensors[name].size for name in sent_names), initial=0))
        column_ranges = dict(zip(sent_names, map(slice, offsets[:-1], offsets[1:], strict=True), strict=True))
        rows = np.empty(
            (len(tensors), offsets[-1]), np.result_type(np.float32, *(first_tensors[name] for name in sent_names))
        )
        if sent_names:
            for row, sender_tensors in zip(rows, tensors, strict=True):
                np.concatenate([sender_tensors[name].ravel() for name in sent_names], out=row)
        exact_tensors = {
            name: [sender_tensors[name] for sender_tensors in tensors] for name in nonzero_names if name in exact_names
        }
        structure = tuple(sorted((name, tensor.shape) for name, tensor in first_tensors.items()))
        return cls(rows, column_ranges, exact_tensors, structure, updates[0])

    @property
    def layout(self) -> Structure:
        """The path and the shape of each transmitted tensor, in the order of the columns."""
        shapes = dict(self.structure)
        return tuple((name, shapes[name]) for name in self.column_ranges)

    @property
    def side_information_bytes(self) -> int:
        """One sender's exact tensors, and one bit for each tensor if some are omitted because they are zero."""
        has_omitted_tensors = len(self.column_ranges) + len(self.exact_tensors) < len(self.structure)
        bitmap_bytes = math.ceil(len(self.structure) / 8) if has_omitted_tensors else 0
        return bitmap_bytes + sum(tensors[0].nbytes for tensors in self.exact_tensors.values())

    def restore_mean(self, estimate: Floats, exact_weights: Floats) -> Any:
        """Return the mean with the structure of `template`.

        Args:
            estimate: The mean of `rows`: (value_count,).
            exact_weights: The senders' weights in the exact tensors, which need not sum to 1: (sender_count,).
        """

        def restore_tensor(name: str, leaf: Any) -> Any:
            template = to_array(leaf, name)
            values: Numbers
            if name in self.column_ranges:
                values = estimate[self.column_ranges[name]].reshape(template.shape)
            elif name in self.exact_tensors and exact_weights.any():
                values = _compute_exact_mean(self.exact_tensors[name], exact_weights)
            else:
                values = np.zeros_like(template)
            if is_tensor(leaf):
                torch = sys.modules["torch"]
                max_value = torch.finfo(leaf.dtype).max if leaf.is_floating_point() else None
                return torch.from_numpy(cast_values(values, template.dtype, max_value)).to(leaf.device, leaf.dtype)
            values = cast_values(values, template.dtype)
            return values if isinstance(leaf, np.ndarray) else values.tolist()

        return _map_leaves(self.template, restore_tensor)


def cast_values(values: Numbers, dtype: np.dtype[Any], max_value: float | None = None) -> Numbers:
    """Return a copy of `values` in `dtype`, with finite floats saturated at `max_value`, by default that of `dtype`.

    A true mean is within the range of its terms, so saturation only removes channel noise that would overflow.
    """
    if dtype.kind != "f":
        return np.array(values, dtype)
    max_value = max_value or float(np.finfo(dtype).max)
    if values.dtype.kind == "f" and max_value < float(np.finfo(values.dtype).max):
        values = np.where(np.isfinite(values), np.clip(values, -max_value, max_value), values)
    return np.array(values, dtype)


def _compute_exact_mean(tensors: Sequence[Numbers], weights: Floats) -> Numbers:
    """Return the weighted mean of the tensors whose weight is positive. Integers and booleans are rounded."""
    indices = np.flatnonzero(weights)
    stacked = np.stack([tensors[index] for index in indices.tolist()])
    normalized_weights = weights[indices] / weights.sum()
    if stacked.dtype.kind not in "iu":
        mean = np.tensordot(normalized_weights, stacked, 1)
        return np.asarray(mean if stacked.dtype.kind == "f" else mean.round())
    # Only the differences are converted to float64, which cannot represent every 64-bit integer.
    minimum = stacked.min(axis=0, keepdims=True).astype(np.uint64)
    differences = stacked.astype(np.uint64) - minimum
    mean_difference = np.tensordot(normalized_weights[None], differences, 1).round().astype(np.uint64)
    return np.asarray((minimum + mean_difference).astype(stacked.dtype)[0])


def _extract_matching_tensors(first_tensors: dict[str, Numbers], update: Any, update_index: int) -> dict[str, Numbers]:
    """Return the tensors of `update` by path, validated against `first_tensors`, those of `updates[0]`."""
    tensors = {name: to_array(leaf, name) for name, leaf in iterate_leaves(update)}
    if unmatched_names := tensors.keys() ^ first_tensors.keys():
        raise InputError(
            f"updates[0] and updates[{update_index}] have different keys: "
            f"only one of them has {min(unmatched_names) or 'no keys'}"
        )
    for name, leaf in tensors.items():
        if leaf.shape != first_tensors[name].shape:
            raise InputError(
                f"update {update_index} {name} has shape {leaf.shape}, but update 0 has {first_tensors[name].shape}"
            )
        if leaf.dtype.kind == "f" and first_tensors[name].dtype.kind != "f":
            raise InputError(f"update {update_index} {name} has a float dtype, but update 0 has integers; convert both")
    return tensors


def get_children(node: Any) -> Iterator[tuple[Any, Any]] | None:
    """Return the (key, child) pairs of a dict or a list, or None for a leaf. A list of Python numbers is a leaf."""
    if isinstance(node, Mapping):
        return iter(node.items())
    is_nested = isinstance(node, list | tuple) and not (node and isinstance(node[0], int | float))
    return enumerate(node) if is_nested else None


def iterate_leaves(node: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if (children := get_children(node)) is None:
        yield name, node
    for key, child in children or ():
        yield from iterate_leaves(child, f"{name}/{key}")


def _map_leaves(node: Any, transform: Callable[[str, Any], Any], name: str = "") -> Any:
    if (children := get_children(node)) is None:
        return transform(name, node)
    mapped_children = {key: _map_leaves(child, transform, f"{name}/{key}") for key, child in children}
    if isinstance(node, Mapping):
        return OrderedDict(mapped_children) if isinstance(node, OrderedDict) else mapped_children
    return list(mapped_children.values()) if isinstance(node, list) else tuple(mapped_children.values())


def is_tensor(leaf: Any) -> bool:
    """Test for a tensor without importing torch: if it is not imported yet, no tensor exists."""
    return "torch" in sys.modules and isinstance(leaf, sys.modules["torch"].Tensor)


def to_array(leaf: Any, name: str) -> Numbers:
    if is_tensor(leaf):
        leaf = leaf.to_dense()
        leaf = (leaf.float() if leaf.is_floating_point() and leaf.itemsize < 4 else leaf).numpy(force=True)
    array = np.asarray(leaf)
    if array.dtype.kind not in "fiub":
        actual_type = array.dtype if array.dtype.kind == "c" else type(leaf).__name__
        raise InputError(
            f"updates must contain real tensors or arrays, in dicts or lists; found {actual_type} {name}".rstrip()
        )
    return array
