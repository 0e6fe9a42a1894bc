"""The form of a device's update: its nesting, shapes and dtypes, from which the server rebuilds the mean."""

import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from airsum.exact_tensors import TensorNames, select_exact_names
from airsum.structures import FlattenedUpdates, get_children, is_tensor, iterate_leaves, to_array
from hil.arrays import Numbers
from hil.errors import InputError
from hil.remote.codec import ProtocolError, decode_value, encode_value
from hil.remote.remote_updates import RemoteUpdates

type _DtypeName = Literal[
    "bool",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
]


@dataclass(frozen=True)
class _Leaf:
    kind: Literal["array", "tensor", "python"]
    dtype: _DtypeName
    shape: tuple[Annotated[int, Field(ge=0)], ...]
    is_exact: bool


@dataclass(frozen=True)
class _Container:
    kind: Literal["dict", "ordered_dict", "list", "tuple"]
    keys: tuple[str | int, ...]
    children: tuple[_Leaf | _Container, ...]


@dataclass(frozen=True)
class _Form:
    root: _Leaf | _Container


@dataclass(frozen=True)
class SplitUpdate:
    """One device's update, in the arguments of `hil.remote.device.Device.send_update`."""

    row: Numbers
    form: bytes
    attachment: bytes
    """The tensors that are averaged exactly, or nothing if there are none."""

    @classmethod
    def from_update(cls, update: Any, exact: TensorNames) -> SplitUpdate:
        tensors = {name: to_array(leaf, name) for name, leaf in iterate_leaves(update)}
        exact_names = select_exact_names(tensors, exact)
        sent_tensors = [tensor.ravel() for name, tensor in tensors.items() if name not in exact_names]
        if not any(tensor.size for tensor in sent_tensors):
            raise InputError("the update has no floating-point values to send, apart from those averaged exactly")
        exact_tensors = {name: tensors[name] for name in tensors if name in exact_names}
        form = encode_value(_Form(_describe_node(update, "", tensors, exact_names)))
        return cls(np.concatenate(sent_tensors), form, encode_value(exact_tensors) if exact_tensors else b"")


def rebuild_updates(updates: RemoteUpdates) -> FlattenedUpdates:
    """Return the layout and the exact tensors of `updates`, with no rows. Raise `ProtocolError` if they conflict."""
    if not updates.form:
        raise InputError("receive_mean requires devices that call airsum.join; `airsum device` serves airsum run")
    root = decode_value(updates.form, _Form).root
    leaves = dict(_list_leaves(root, ""))
    sizes = {name: math.prod(leaf.shape) for name, leaf in leaves.items() if not leaf.is_exact}
    offsets = list(accumulate(sizes.values(), initial=0))
    if offsets[-1] != updates.length:
        raise ProtocolError(f"the devices' form has {offsets[-1]} values, but their updates have {updates.length}")
    column_ranges = dict(zip(sizes, map(slice, offsets[:-1], offsets[1:], strict=True), strict=True))
    exact_shapes = {name: leaf.shape for name, leaf in leaves.items() if leaf.is_exact}
    exact_tensors: dict[str, list[Numbers]] = {name: [] for name in exact_shapes}
    for sender, attachment in zip(updates.senders.tolist(), updates.attachments, strict=True):
        tensors = decode_value(attachment, dict[str, np.ndarray]) if attachment else {}
        if {name: tensor.shape for name, tensor in tensors.items()} != exact_shapes:
            raise ProtocolError(f"the exact tensors of device {sender} do not match its form")
        for name, tensor in tensors.items():
            exact_tensors[name].append(tensor)
    structure = tuple(sorted((name, leaf.shape) for name, leaf in leaves.items()))
    return FlattenedUpdates(np.empty((0, 0)), column_ranges, exact_tensors, structure, _create_template(root))


def _describe_node(node: Any, name: str, tensors: Mapping[str, Numbers], exact_names: set[str]) -> _Leaf | _Container:
    if (items := get_children(node)) is None:
        kind: Any = "tensor" if is_tensor(node) else "array" if isinstance(node, np.ndarray) else "python"
        dtype_name: Any = str(node.dtype).removeprefix("torch.") if kind == "tensor" else tensors[name].dtype.name
        return _Leaf(kind, dtype_name, tensors[name].shape, name in exact_names)
    children = dict(items)
    if invalid_keys := [key for key in children if not isinstance(key, str | int)]:
        raise InputError(f"the keys of an update must be strings or integers, not {invalid_keys[0]!r:.60}")
    if isinstance(node, Mapping):
        kind = "ordered_dict" if isinstance(node, OrderedDict) else "dict"
    else:
        kind = "list" if isinstance(node, list) else "tuple"
    forms = tuple(_describe_node(child, f"{name}/{key}", tensors, exact_names) for key, child in children.items())
    return _Container(kind, tuple(children), forms)


def _list_leaves(node: _Leaf | _Container, name: str) -> Sequence[tuple[str, _Leaf]]:
    if isinstance(node, _Leaf):
        return [(name, node)]
    is_sequence = node.kind in ("list", "tuple")
    if len(set(node.keys)) != len(node.children) or (is_sequence and node.keys != tuple(range(len(node.keys)))):
        raise ProtocolError("the keys of the devices' form do not match its tensors")
    return [
        leaf
        for key, child in zip(node.keys, node.children, strict=False)
        for leaf in _list_leaves(child, f"{name}/{key}")
    ]


def _create_template(node: _Leaf | _Container) -> Any:
    if isinstance(node, _Container):
        children = list(map(_create_template, node.children))
        if node.kind in ("list", "tuple"):
            return children if node.kind == "list" else tuple(children)
        return (OrderedDict if node.kind == "ordered_dict" else dict)(zip(node.keys, children, strict=False))
    if node.kind == "tensor":
        import torch

        return torch.zeros(node.shape, dtype=getattr(torch, node.dtype))
    zeros = np.zeros(node.shape, "float32" if node.dtype == "bfloat16" else node.dtype)
    return zeros if node.kind == "array" else zeros.tolist()
