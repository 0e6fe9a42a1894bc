"""Calls a model on an example batch, to determine its input binding and its loss."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hil.errors import InputError
from hil.learning.data.labels import LabelSpec
from hil.learning.data.samples import Batch, DataSet
from hil.learning.model.batch_inputs import (
    LABEL_PARAMETERS,
    InputBinding,
    find_free_parameter,
    find_token_padding,
    get_forward_parameters,
    list_bindings,
)
from hil.learning.outputs import extract_scores, split_loss
from hil.learning.tasks import Classification, ModelExample, ModelLoss, Task
from hil.learning.user_code import format_error
from hil.resource_errors import reraise_resource_error


class Probe(NamedTuple):
    """A successful call of the model on the example batch of `data.test`."""

    data: DataSet
    binding: InputBinding
    outputs: Any
    labels: Tensor


def probe_model(
    model: nn.Module, task: Task, encode_labels: Callable[[LabelSpec], DataSet], device: torch.device
) -> tuple[Probe, Task]:
    """Return the successful call, and the task adapted to its outputs. This also initializes lazy layers.

    If `forward` has a parameter for the labels and then returns a loss, that loss replaces the default one.
    """

    def call_model(spec: LabelSpec, label_parameter: str | None) -> Probe:
        return _call_first_valid_binding(model, _add_padding(model, encode_labels(spec)), device, label_parameter)

    label_parameter, probe = find_free_parameter(model, LABEL_PARAMETERS, ()), None
    if label_parameter:
        input_keys = encode_labels(ModelLoss().label_spec).test.take_example().inputs
        label_parameter = find_free_parameter(model, LABEL_PARAMETERS, input_keys)
    if label_parameter and type(task) is Classification:
        try:
            probe = call_model(ModelLoss().label_spec, label_parameter)
        except InputError:
            if label_parameter == "labels":  # The other names are also those of ordinary inputs.
                raise
    if probe and split_loss(probe.outputs)[0] is not None:
        task = ModelLoss()
    else:
        probe = _call_for_task(model, task, partial(call_model, task.label_spec), label_parameter)
    example_batch = probe.data.test.take_example()
    if task.labels == "classes":
        _validate_labels_differ(model, example_batch)
    find_class_axis = partial(_find_class_axis, model, probe, example_batch)
    ignored_label = probe.data.ignored_label if task.ignore_index is None else task.ignore_index
    example = ModelExample(probe.outputs, probe.labels, probe.data.output_count, ignored_label, find_class_axis)
    return probe, task.fit_example(example)


def _call_for_task(
    model: nn.Module, task: Task, call_model: Callable[[str | None], Probe], label_parameter: str | None
) -> Probe:
    """Pass the labels only if they are needed: to build a decoder's inputs, or for the model or the loss to work."""
    if label_parameter is None:
        return call_model(None)
    if "decoder_input_ids" not in get_forward_parameters(model):
        try:
            probe = call_model(None)
            if task.labels != "as given" or isinstance(task.loss(probe.outputs, probe.labels), Tensor):
                return probe
        except Exception as error:  # User code may raise any exception.
            reraise_resource_error(error)
    return call_model(label_parameter)


def _add_padding(model: nn.Module, data: DataSet) -> DataSet:
    padding = find_token_padding(model, data.train if data.train.unstackable_reason else data.test)
    if data.train.padding == data.test.padding == padding:
        return data  # A copy would lose the cached fingerprint.
    return replace(data, train=replace(data.train, padding=padding), test=replace(data.test, padding=padding))


def _call_first_valid_binding(
    model: nn.Module, data: DataSet, device: torch.device, label_parameter: str | None
) -> Probe:
    example, errors = data.test.take_example(), []
    for binding in list_bindings(model, example, device, label_parameter):
        batch = binding.prepare_batch(data.test.take_example())
        try:
            with torch.enable_grad():
                return Probe(data, binding, binding.call_model(model, batch.inputs), batch.labels)
        except Exception as error:  # User code may raise any exception.
            reraise_resource_error(error)
            errors.append(error)
    tensors = {key: value for key, value in example.inputs.items() if isinstance(value, Tensor)}
    shapes = [f"{f'{key}=' if isinstance(key, str) else ''}{tuple(value.shape)}" for key, value in tensors.items()]
    shapes += [f"{label_parameter}={tuple(example.labels.shape)}"] if label_parameter else []
    # A type error only indicates a wrong binding, so prefer any other error.
    cause = min(errors, key=lambda error: (isinstance(error, TypeError), "type" in str(error).lower()))
    is_complex = any(tensor.is_complex() for tensor in tensors.values())
    advice = "; the inputs are complex, so use complex parameters or torch.view_as_real" if is_complex else ""
    raise InputError(f"it cannot take inputs of shape {', '.join(shapes)}: {format_error(cause)}{advice}") from cause


def _validate_labels_differ(model: nn.Module, example: Batch) -> None:
    """Reject Hugging Face's convention for causal models if no model shifts the labels: it would learn to copy."""
    positions = {name: index for index, name in enumerate(get_forward_parameters(model))}
    tokens, labels = example.inputs.get("input_ids", example.inputs.get(positions.get("input_ids", -1))), example.labels
    if not isinstance(tokens, Tensor) or tokens.shape != labels.shape or not (labels >= 0).any():
        return
    if labels.ndim == 2 and tokens[labels >= 0].long().equal(labels[labels >= 0]):
        raise InputError(
            "the labels are the same as input_ids; to predict the next token, shift them by one, or let forward take "
            "labels and return its loss, with the default training.loss; to reconstruct the inputs, use your own loss"
        )


@torch.no_grad()
def _find_class_axis(model: nn.Module, probe: Probe, example: Batch) -> int | None:
    """Crop the inputs along one axis: of the scores' second and last axis, the class axis keeps its size."""
    shape = extract_scores(probe.outputs).shape
    inputs = probe.binding.prepare_batch(example).inputs
    for input_axis in (-1, 1, 2):
        try:
            cropped_inputs = tuple(
                tensor.narrow(input_axis, 0, tensor.shape[input_axis] // 2) if tensor.ndim > 1 else tensor
                for tensor in inputs
            )
            cropped_shape = extract_scores(probe.binding.call_model(model, cropped_inputs)).shape
        except Exception as error:  # The model requires the full length of this axis.
            reraise_resource_error(error)
            continue
        if len(unchanged_axes := [axis for axis in (1, -1) if cropped_shape[axis] == shape[axis]]) == 1:
            return unchanged_axes[0]
    return None
