"""Computes one step's gradients for a multilayer perceptron with cross-entropy, in NumPy.

Its matrix products are so small that autograd's overhead would equal their time, so backpropagation is explicit.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hil.arrays import Floats, Ints, Numbers
from hil.learning.arrays import sum_rows
from hil.learning.local.stacked.gradients import StackedModels
from hil.learning.local.stacked.masks import is_active_dropout
from hil.learning.local.stacked.operations import DROPOUTS, RESHAPES
from hil.learning.local.stacked.program import Program
from hil.learning.local.stacked.tracer import Call, Slot, Trace

ACTIVATIONS: dict[str, tuple[Callable[[Floats], Floats], Callable[[Floats], Numbers]]] = {
    "relu": (lambda x: x * (x > 0), lambda y: y > 0),
    "sigmoid": (lambda x: (1 + np.tanh(x / 2)) / 2, lambda y: y * (1 - y)),
    "tanh": (np.tanh, lambda y: 1 - y * y),
}
"""Each activation function, and its derivative as a function of its output."""


class Stage(NamedTuple):
    name: str
    weight_index: int = 0
    bias_index: int | None = None
    """`weight_index` and `bias_index` are the parameter indices of a linear layer."""


@dataclass(frozen=True)
class Perceptron:
    stages: tuple[Stage, ...]
    """The first is a linear layer."""

    @classmethod
    def from_program(cls, program: Program, parameter_count: int) -> Perceptron | None:
        """Return the perceptron if `program` chains linear layers, `ACTIVATIONS` and dropout on flat samples."""
        trace, stages, last_slot = program.trace, [], Slot(parameter_count)
        for call in trace.calls:
            if (
                call.args[0] != last_slot
                or len(call.output_slots) > 1
                or call.meta_output.shape[:-1] != (trace.batch_size,)
            ):
                return None
            last_slot = call.output_slots[0]
            if call.name == "linear":
                _, weight, bias = (*call.args, None)[:3]
                if call.kwargs or not isinstance(weight, Slot) or not isinstance(bias, Slot | None):
                    return None
                stages.append(Stage("linear", weight.index, None if bias is None else bias.index))
            elif call.name in ACTIVATIONS or is_active_dropout(call):
                stages.append(Stage(call.name))
            elif call.name not in RESHAPES | DROPOUTS and not _ends_in_log_softmax(call, trace):
                return None
        weight_indices = [stage.weight_index for stage in stages if stage.name == "linear"]
        used_indices = sorted(weight_indices + [stage.bias_index for stage in stages if stage.bias_index is not None])
        is_complete = (
            last_slot == trace.output
            and used_indices == list(range(parameter_count))
            and set(weight_indices) == program.linear_row_counts.keys()
        )
        return cls(tuple(stages)) if is_complete and stages[0].name == "linear" else None

    def compute_gradients(
        self, models: StackedModels, inputs: Floats, labels: Ints, masks: list[Tensor]
    ) -> tuple[list[Tensor], Ints]:
        """Like `compute_stacked_gradients`. `inputs` is (device_count, batch_size, feature_count)."""
        activations, derivatives, remaining_masks = inputs, [], iter(masks)
        for stage in self.stages:
            if stage.name == "linear":
                activations = models.layers[stage.weight_index].forward(activations)
                activations = (
                    activations
                    if stage.bias_index is None
                    else activations + models.dense_weights[stage.bias_index].numpy()[:, None]
                )
            elif stage.name in ACTIVATIONS:
                function, derivative = ACTIVATIONS[stage.name]
                derivatives.append(derivative(activations := function(activations)))
            else:
                derivatives.append(next(remaining_masks).numpy())
                activations = activations * derivatives[-1]
        predictions = activations.argmax(2)
        row_offsets = np.arange(labels.size) * activations.shape[2]
        gradient = np.exp(
            activations - activations.take(row_offsets + predictions.ravel()).reshape(*labels.shape, 1), order="C"
        )
        gradient /= (sum_rows(gradient) * labels.shape[1])[..., None]
        gradient.ravel()[row_offsets + labels.ravel()] -= 1 / labels.shape[1]
        bias_gradients = {}
        for stage in reversed(self.stages):
            if stage.name != "linear":
                gradient *= derivatives.pop()
                continue
            if stage.bias_index is not None:
                bias_gradients[stage.bias_index] = torch.from_numpy(sum_rows(gradient.mT))
            layer = models.layers[stage.weight_index]
            input_gradient = None if stage is self.stages[0] else layer.backward(gradient)
            layer.step(gradient)
            gradient = input_gradient
        return [bias_gradients[index] for index in models.dense_weights], (predictions == labels).sum(1)


def _ends_in_log_softmax(call: Call, trace: Trace) -> bool:
    """Return whether `call` is a final log-softmax. It is idempotent and cross-entropy applies it, so it is skipped."""
    return call.name == "log_softmax" and call is trace.calls[-1] and call.kwargs.get("dim", call.args[-1]) in (1, -1)
