"""PyTorch operations for several devices at once. Every tensor has the devices as an extra first dimension.

Images pass through convolutions as (batch_size, device_count * channel_count, height, width), in channels-last memory
format. Each device's weights are then one group of a grouped convolution.
"""

from collections.abc import Callable, Mapping, Sequence
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hil.learning.local.stacked.matmul import multiply_tensors

ELEMENTWISE = {
    "abs", "add", "celu", "clamp", "clamp_max", "clamp_min", "clip", "clone", "cos", "detach", "div", "elu", "erf",
    "exp", "float", "gelu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "log", "log1p", "log_sigmoid",
    "maximum", "minimum", "mish", "mul", "neg", "pow", "relu", "relu6", "rsqrt", "selu", "sigmoid", "sign", "silu",
    "sin", "softplus", "softsign", "sqrt", "square", "sub", "tanh", "true_divide", "__pow__", "__radd__", "__rdiv__",
    "__rmul__", "__rpow__", "__rsub__", "__rtruediv__", "__truediv__",
    "bitwise_and", "bitwise_not", "bitwise_or", "bool", "double", "eq", "ge", "gt", "int", "isneginf", "le",
    "logical_and", "logical_not", "logical_or", "long", "lt", "masked_fill", "ne", "ones_like", "where", "zeros_like",
    "__and__", "__eq__", "__invert__", "__or__",
}  # fmt: skip
RESHAPES = {"contiguous", "flatten", "reshape", "squeeze", "unflatten", "unsqueeze", "view"}
DROPOUTS = {"dropout", "dropout1d", "dropout2d"}
POOLS = {f"{kind}_pool{rank}d" for kind in ("max", "avg", "adaptive_avg", "adaptive_max") for rank in (1, 2)}
MATRIX_PRODUCTS = {"bmm", "matmul", "mm", "__matmul__"}
VMAPPED_OPERATIONS = {
    "T", "all", "amax", "amin", "any", "argmax", "chunk", "concat", "conv_transpose2d", "cumsum", "einsum", "expand",
    "expand_as", "flip", "gather", "glu", "interpolate", "mT", "max", "min", "movedim", "new_full", "new_ones",
    "new_zeros", "norm", "normalize", "pad", "permute", "prelu", "repeat", "repeat_interleave", "rms_norm", "roll",
    "split", "stack", "std", "t", "to", "tril", "triu", "type_as", "unbind", "var", "view_as",
}  # fmt: skip
"""Operations without side effects that `torch.vmap` stacks. It rejects a call whose shapes depend on the data."""
SHAPE_QUERIES = {
    "__len__", "device", "dim", "dtype", "is_complex", "is_cuda", "is_floating_point", "is_nested", "ndim",
    "ndimension", "numel",
    "shape", "size",
}  # fmt: skip


def merge_device_axis(images: Tensor) -> Tensor:
    """Reshape (device_count, batch_size, channel_count, ...) to (batch_size, device_count * channel_count, ...)."""
    if images.ndim != 5:
        return images.transpose(0, 1).flatten(1, 2)
    return images.permute(1, 3, 4, 0, 2).flatten(3).contiguous().permute(0, 3, 1, 2)


def split_device_axis(images: Tensor, device_count: int) -> Tensor:
    """Invert `merge_device_axis`."""
    return torch.unflatten(images, 1, (device_count, -1)).transpose(0, 1)


def _apply_pooling(function: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return split_device_axis(function(merge_device_axis(input), *args, **kwargs), len(input))


def _flatten_optional(values: Tensor | None) -> Tensor | None:
    return None if values is None else values.flatten()


def _apply_convolution(
    function: Callable[..., Tensor],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    device_count = len(input)
    return split_device_axis(
        function(
            merge_device_axis(input),
            weight.flatten(0, 1),
            _flatten_optional(bias),
            stride,
            padding,
            dilation,
            device_count * groups,
        ),
        device_count,
    )


def _apply_linear(_: Any, input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
    """`weight` is a tensor, or a callable layer that stores the weights."""
    rows = input if input.ndim == 3 else input.reshape(len(input), -1, input.shape[-1])
    if isinstance(weight, Tensor):
        output = multiply_tensors(rows, weight.mT)
        output = output if bias is None else output + bias[:, None]
    else:
        output = weight(rows, bias)
    return output if input.ndim == 3 else output.reshape(*input.shape[:-1], -1)


def _apply_matrix_product(_: Any, left: Tensor, right: Tensor) -> Tensor:
    if right.ndim == 3:
        return _apply_linear(None, left, right.mT)
    rank = max(left.ndim, right.ndim)
    return multiply_tensors(expand_to_rank(left, rank), expand_to_rank(right, rank))


def _apply_embedding(
    _: Any,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    scale_grad_by_freq: bool = False,
    **_unused: Any,
) -> Tensor:
    """The devices' tables are concatenated. `torch.vmap` would apply `padding_idx` to the first device only."""
    device_count, token_count = weight.shape[:2]
    if weight.stride(0) == 0 and not weight.requires_grad:  # A frozen table is shared, and is not copied.
        return functional.embedding(input, weight[0])
    offsets = expand_to_rank(torch.arange(device_count, device=input.device) * token_count, input.ndim)
    # A token that is out of range must raise an error, instead of reading another device's table.
    indices = torch.where((input >= 0) & (input < token_count), input + offsets, -1)
    output = functional.embedding(indices, weight.flatten(0, 1), scale_grad_by_freq=scale_grad_by_freq)
    if padding_idx is None:
        return output
    return torch.where((input == padding_idx % token_count).unsqueeze(-1), output.detach(), output)


def _apply_unchanged(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function that accepts extra leading dimensions."""
    return function(*args, **kwargs)


def _apply_batch_norm(
    _: Any,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    per_channel = map(_flatten_optional, (running_mean, running_var, weight, bias))
    outputs = functional.batch_norm(merge_device_axis(input), *per_channel, training, momentum, eps)  # type: ignore[call-arg, arg-type]
    return split_device_axis(outputs, len(input))


def _apply_group_norm(
    _: Any, input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    device_count = len(input)
    return split_device_axis(
        functional.group_norm(
            merge_device_axis(input), device_count * num_groups, _flatten_optional(weight), _flatten_optional(bias), eps
        ),
        device_count,
    )


def _apply_layer_norm(
    _: Any,
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    # PyTorch's kernel takes twice as long without a weight and a bias.
    identity = input.new_ones(normalized_shape), input.new_zeros(normalized_shape)
    output = functional.layer_norm(input, normalized_shape, *identity, eps)
    output = output if weight is None else output * expand_to_rank(weight, input.ndim)
    return output if bias is None else output + expand_to_rank(bias, input.ndim)


def expand_to_rank(value: Tensor, rank: int) -> Tensor:
    """Return `value` with `rank` dimensions, by inserting broadcast dimensions after the device dimension."""
    return value if value.ndim == rank else value.view(len(value), *(1,) * (rank - value.ndim), *value.shape[1:])


def _shift_dim(dim: int) -> int:
    return dim if dim < 0 else dim + 1


def _apply_softmax(function: Callable[..., Tensor], input: Tensor, dim: int | None = None, **kwargs: Any) -> Tensor:
    default_dim = 0 if input.ndim in (2, 4) else 1
    return function(input, _shift_dim(default_dim if dim is None else dim), **kwargs)


def _apply_reduction(
    function: Callable[..., Tensor], input: Tensor, dim: Any = None, *args: Any, **kwargs: Any
) -> Tensor:
    """No `dim`, or an empty one, means all of one device's dimensions."""
    dims = [dim] if isinstance(dim, int) else dim or range(input.ndim - 1)
    return function(input, [_shift_dim(axis) for axis in dims], *args, **kwargs)


def _apply_concatenation(_: Any, tensors: Any, dim: int = 0) -> Tensor:
    return torch.cat(tensors, _shift_dim(dim))


def _apply_transposition(_: Any, input: Tensor, dim0: int, dim1: int) -> Tensor:
    return input.transpose(_shift_dim(dim0), _shift_dim(dim1))


def _apply_basic_index(_: Any, input: Tensor, index: Any) -> Tensor:
    return input[:, *index] if isinstance(index, tuple) else input[:, index]


STACKED_OPERATIONS: dict[str, Callable[..., Any]] = {
    "__getitem__": _apply_basic_index,
    "batch_norm": _apply_batch_norm,
    "cat": _apply_concatenation,
    "conv1d": _apply_convolution,
    "conv2d": _apply_convolution,
    "embedding": _apply_embedding,
    "group_norm": _apply_group_norm,
    "layer_norm": _apply_layer_norm,
    "linear": _apply_linear,
    "log_softmax": _apply_softmax,
    "mean": _apply_reduction,
    "one_hot": _apply_unchanged,
    "run_recurrence": _apply_unchanged,
    "softmax": _apply_softmax,
    "sum": _apply_reduction,
    "transpose": _apply_transposition,
    **dict.fromkeys(MATRIX_PRODUCTS, _apply_matrix_product),
    **dict.fromkeys(POOLS, _apply_pooling),
}
"""The stacked implementations. Each takes the original function, followed by its arguments."""


def is_stackable(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Return whether `STACKED_OPERATIONS` supports this call, which has one device's shapes. If not, it is vmapped.

    PyTorch gives some shapes another meaning: a pool or a convolution takes its input as unbatched if it has one
    dimension less, and a scalar accepts `dim=0` and `dim=-1`. The stacked forms would then work across the devices.
    """
    if name not in STACKED_OPERATIONS or not args or "axis" in kwargs:
        return False
    if name == "cat":
        return len({tensor.ndim for tensor in args[0]}) == 1
    input, *remainder = args
    if name in POOLS or name.startswith("conv"):
        return bool(input.ndim == int(name[-2]) + 2)
    if name in MATRIX_PRODUCTS:
        return not kwargs and input.is_floating_point() and min(input.ndim, remainder[0].ndim) >= 2
    if name == "__getitem__":
        entries = remainder[0] if isinstance(remainder[0], tuple) else remainder
        return all(type(entry) in (int, slice, NoneType, EllipsisType) for entry in entries)
    if name == "one_hot":  # By default the number of classes depends on the data.
        return bool(kwargs.get("num_classes", remainder[0] if remainder else -1) > 0)
    if name == "embedding":
        return True
    if name == "linear":
        weight, bias = (*remainder, None, None)[:2]
        weight, bias = kwargs.get("weight", weight), kwargs.get("bias", bias)
        return bool(weight.is_floating_point() and weight.ndim == 2 and (bias is None or bias.ndim == 1))
    return bool(input.ndim > 0)
