"""Computes one step's gradients for several devices, by autograd on the model's trace."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hil.arrays import Array
from hil.learning.arrays import as_array, sum_rows
from hil.learning.local.stacked.linear import StackedLinear
from hil.learning.local.stacked.program import Program
from hil.learning.model.learner import Learner


@dataclass(frozen=True)
class StackedModels:
    """The models of several devices. `layers` and `dense_weights` are keyed by parameter index."""

    layers: dict[int, StackedLinear]
    """Linear layers, which apply their SGD step as soon as they receive their gradient."""
    dense_weights: dict[int, Tensor]
    """All other parameters: (device_count, ...)."""
    statistics: dict[str, Tensor]
    """The running statistics of batch norm, by buffer name: (device_count, ...)."""


def compute_stacked_gradients(
    learner: Learner, program: Program, models: StackedModels, inputs: list[Tensor], labels: Tensor, masks: list[Tensor]
) -> tuple[Sequence[Tensor | None], Array]:
    """Step `models.layers`, and return the gradients of `models.dense_weights` and each device's score sum.

    `inputs`, `labels` and the dropout `masks` are (device_count, batch_size, ...). The score sum is that of
    `Learner.sum_training_score`. A gradient is None if the loss does not depend on its parameter.
    """
    anchor = torch.empty(0, device=labels.device, requires_grad=True)
    adapters = {index: _LinearAdapter(layer, anchor) for index, layer in models.layers.items()}
    leaves = {index: weights.detach().requires_grad_() for index, weights in models.dense_weights.items()}
    parameters = [value for _, value in sorted((adapters | leaves).items())]
    with torch.enable_grad():
        loss, score_sums = _compute_loss(learner, program.run([*parameters, *inputs], models.statistics, masks), labels)
    gradients: Sequence[Tensor | None] = torch.autograd.grad(loss, [*leaves.values(), anchor], allow_unused=True)
    for adapter in adapters.values():
        adapter.complete_step()
    return [None if gradient is None else gradient.detach() for gradient in gradients[:-1]], as_array(score_sums)


def _compute_loss(learner: Learner, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sum of the devices' losses, and each device's score sum."""
    task, (device_count, batch_size) = learner.task, labels.shape[:2]
    if task.averages and task.classifies and scores.shape[:2] == (device_count, batch_size):
        scores, labels = scores.flatten(0, 1), labels.flatten(0, 1)
        return task.loss(scores, labels) * device_count, task.hits(scores.detach(), labels).view(device_count, -1).sum(
            1
        )
    device_pairs = list(zip(scores.unbind(), labels, strict=True))
    losses = [task.loss(*pair) for pair in device_pairs]
    score_sums = [learner.sum_training_score(*pair, loss) for pair, loss in zip(device_pairs, losses, strict=True)]
    return torch.stack(losses).sum(), torch.stack(score_sums).flatten()


class _LinearAdapter:
    """Inserts a `StackedLinear` into the autograd graph. The layer takes its step during backpropagation."""

    def __init__(self, layer: StackedLinear, anchor: Tensor) -> None:
        """The gradient of `anchor` is requested, so that autograd visits the layer even if its input needs none."""
        self.layer, self._anchor, self.has_stepped = layer, anchor, False

    def __call__(self, inputs: Tensor, bias: Tensor | None) -> Tensor:
        output: Tensor = _LinearFunction.apply(inputs, bias, self._anchor, self)
        self._zero_gradient = output.new_zeros(()).expand(output.shape)
        return output

    def complete_step(self) -> None:
        """Step with a zero gradient if the loss does not depend on the layer."""
        if not self.has_stepped:
            self.layer.step(as_array(self._zero_gradient.contiguous()))


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, bias: Tensor | None, _: Tensor, adapter: _LinearAdapter) -> Tensor:
        context.adapter = adapter
        output = torch.as_tensor(adapter.layer.forward(as_array(inputs.contiguous())))
        return output if bias is None else output.add_(bias[:, None])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        rows, layer = as_array(gradient.contiguous()), context.adapter.layer
        needs_inputs, needs_bias, *_ = context.needs_input_grad
        input_gradient = torch.as_tensor(layer.backward(rows)) if needs_inputs else None
        layer.step(rows)
        context.adapter.has_stepped = True
        return input_gradient, torch.as_tensor(sum_rows(rows.mT)) if needs_bias else None, None, None
