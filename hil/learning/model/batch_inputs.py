"""Binds a batch's inputs to the arguments of a model's `forward`, and converts their dtypes."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from inspect import Parameter
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from hil.learning.data.samples import Batch, InputKey, Samples, TokenPadding
from hil.learning.model_batch import ModelBatch
from hil.settings.imports import get_signature

ArgumentPath = tuple[int | str, ...]
"""The position or the name of an argument of `forward`, followed by indices into the tuples and dicts inside it."""

LABEL_PARAMETERS = ("labels", "label", "targets", "target")
MASK_PARAMETER = "attention_mask"


@dataclass(frozen=True)
class InputBinding:
    """Maps the inputs named by `keys` to arguments of `forward`."""

    keys: tuple[InputKey, ...]
    paths: tuple[ArgumentPath, ...]
    """The argument of each key's input. An additional last path is that of the labels."""
    dtypes: tuple[torch.dtype | None, ...]
    float_dtype: torch.dtype
    device: torch.device
    as_columns: bool
    """Whether inputs of shape (batch_size,) are reshaped to (batch_size, 1)."""

    @property
    def passes_labels(self) -> bool:
        return len(self.paths) > len(self.keys)

    def prepare_batch(self, batch: Batch) -> ModelBatch:
        """Return `batch` in the dtypes that the model accepts, on its device."""
        inputs = [
            self._convert_input(batch.inputs[key], dtype) for key, dtype in zip(self.keys, self.dtypes, strict=True)
        ]
        label_dtype = self.float_dtype if batch.labels.is_floating_point() else batch.labels.dtype
        labels = batch.labels.to(self.device, label_dtype)
        return ModelBatch((*inputs, labels) if self.passes_labels else tuple(inputs), labels)

    def call_model(self, model: nn.Module, inputs: tuple[Tensor, ...]) -> Any:
        """Return the outputs of `model` for the `inputs` of a `ModelBatch`."""
        arguments = _nest_values(list(zip(self.paths, inputs, strict=True)))
        positional = [arguments.pop(key) for key in list(arguments) if isinstance(key, int)]
        return model(*positional, **arguments)

    def _convert_input(self, value: Any, dtype: torch.dtype | None) -> Any:
        """`dtype` is None for the objects other than tensors that a `collate_fn` may return."""
        if dtype is not None:
            return (value[:, None] if self.as_columns and value.ndim == 1 else value).to(self.device, dtype)
        if type(value) is dict:
            return {key: self._convert_input(entry, None) for key, entry in value.items()}
        if type(value) in (list, tuple):
            return type(value)(self._convert_input(entry, None) for entry in value)
        return value.to(self.device) if hasattr(value, "to") else value


def _nest_values(entries: list[tuple[ArgumentPath, Any]]) -> dict[Any, Any]:
    """Rebuild the tuples and dicts that the paths describe."""
    nested_arguments: dict[Any, Any] = {}
    for (key, *remainder), value in entries:
        if not remainder:
            nested_arguments[key] = value
        elif key not in nested_arguments:
            children = _nest_values([(path[1:], entry) for path, entry in entries if path[0] == key])
            nested_arguments[key] = tuple(children.values()) if isinstance(remainder[0], int) else children
    return nested_arguments


def get_forward_parameters(model: nn.Module) -> Mapping[str, Parameter]:
    """Return the parameters of `forward`, or of the wrapped module if it has only `*args` and `**kwargs`."""
    parameters = get_signature(model.forward).parameters
    is_wrapper = all(entry.kind in (entry.VAR_POSITIONAL, entry.VAR_KEYWORD) for entry in parameters.values())
    child = next(model.children(), None)
    return get_forward_parameters(child) if is_wrapper and child is not None else parameters


def find_free_parameter(model: nn.Module, names: Collection[str], input_keys: Collection[InputKey]) -> str | None:
    """Return the first parameter of `forward` among `names` that no input fills, by name or by position."""
    used_arguments = {key[0] if isinstance(key, tuple) else key for key in input_keys}
    parameters = enumerate(get_forward_parameters(model))
    return next(
        (name for index, name in parameters if name in names and used_arguments.isdisjoint((name, index))), None
    )


def find_token_padding(model: nn.Module, samples: Samples) -> TokenPadding:
    """Return the padding token of the model's `config` or only embedding, and whether it needs an attention mask."""
    integer_keys = [key for key, column in samples.inputs.items() if _is_integer_array(column[0])]
    token_keys = [key for key in integer_keys if str(key).endswith("input_ids")] or integer_keys[:1]
    if not (samples.unstackable_reason and token_keys):
        return TokenPadding()
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    token_id = getattr(getattr(model, "config", None), "pad_token_id", None)
    if token_id is None and len(embeddings) == 1:
        token_id = embeddings[0].padding_idx
    token_keys.sort(key=lambda key: key != "input_ids")
    is_sequence = samples.inputs[token_keys[0]][0].ndim == 1
    mask_key = find_free_parameter(model, [MASK_PARAMETER], samples.inputs) if is_sequence else None
    return TokenPadding(tuple(token_keys), token_id or 0, mask_key)


def list_bindings(
    model: nn.Module, example: Batch, device: torch.device, label_parameter: str | None
) -> list[InputBinding]:
    """Return the candidate bindings, most likely first. uint8 inputs may be pixels or tokens, so both are listed."""
    parameter_dtype = next(
        (parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()), torch.float32
    )
    float_dtype = torch.promote_types(parameter_dtype, torch.float32)
    has_vectors = any(getattr(value, "ndim", 0) == 1 for value in example.inputs.values())
    label_paths = [(label_parameter,)] if label_parameter else []
    bindings = [
        InputBinding(
            tuple(paths),
            (*paths.values(), *label_paths),
            tuple(_select_dtype(example.inputs[key], integer_mode, real_dtype) for key in paths),
            float_dtype,
            device,
            as_columns,
        )
        for paths, as_columns, integer_mode, real_dtype in product(
            _list_argument_paths(model, example),
            (False, has_vectors),
            ("as given", "tokens", "values"),
            (parameter_dtype, torch.float32),
        )
    ]
    return list(dict.fromkeys(bindings))


def _is_integer_array(tensor: Tensor) -> bool:
    return tensor.ndim > 0 and tensor.dtype != torch.bool and not (tensor.is_floating_point() or tensor.is_complex())


def _select_dtype(value: Any, integer_mode: str, real_dtype: torch.dtype) -> torch.dtype | None:
    if not isinstance(value, Tensor):
        return None
    if value.is_complex():
        return torch.promote_types(real_dtype, torch.complex64)
    if (
        value.is_floating_point()
        or integer_mode == "values"
        or (integer_mode == "as given" and value.dtype == torch.uint8)
    ):
        return real_dtype
    return torch.int64 if integer_mode == "tokens" else value.dtype


def _list_argument_paths(model: nn.Module, example: Batch) -> Iterator[dict[InputKey, ArgumentPath]]:
    """Yield the ways to pass the inputs, beginning with `model(*inputs)` or `model(**inputs)`."""
    paths = {key: key if isinstance(key, tuple) else (key,) for key in example.inputs}
    if any(isinstance(path[0], int) for path in paths.values()):
        yield paths
        if all(path[0] == 0 and len(path) > 1 for path in paths.values()):
            yield {key: path[1:] for key, path in paths.items()}
        return
    yield paths
    if named_paths := {key: path for key, path in paths.items() if path[0] in get_forward_parameters(model)}:
        yield named_paths
    # Scalars next to a single array are usually identifiers, such as a writer ID.
    array_keys = [key for key, value in example.inputs.items() if getattr(value, "ndim", 2) > 1] or list(paths)
    if len(array_keys) == 1:
        yield {array_keys[0]: (0,)}
    yield {key: (0, *path) for key, path in paths.items()}
