"""Combines a model with its input binding and its task, and validates them before the first round."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hil.arrays import Array
from hil.errors import InputError
from hil.learning.data.samples import Samples, compute_padded_shape
from hil.learning.model.batch_inputs import InputBinding
from hil.learning.model.parameters import FlatParameters
from hil.learning.model.probe import Probe
from hil.learning.model_batch import ModelBatch
from hil.learning.outputs import find_scores
from hil.learning.randomness import seed_generators
from hil.learning.tasks import Task
from hil.learning.user_code import format_error
from hil.resource_errors import reraise_resource_error

MAX_TESTED_NONFINITE_ROWS = 20
"""The maximum number of rows with NaN or infinity that are tested on the model. A design choice."""
MAX_EVALUATION_BATCH_SIZE = 500
MAX_EVALUATION_SCORES = 1 << 26
"""The limit on the scores of one test batch. A language model returns millions for each sample."""


@dataclass(frozen=True)
class Learner:
    """A model, with everything that is needed to call it on a batch and to compute its loss."""

    model: nn.Module
    parameters: FlatParameters
    binding: InputBinding
    task: Task
    evaluation_batch_size: int
    mutated_parameter_names: tuple[str, ...] = ()
    """The frozen parameters that `forward` writes to, such as a codebook of moving averages. They count as buffers."""

    def get_buffers(self) -> dict[str, Tensor]:
        """Return the model's buffers and `mutated_parameter_names`, detached and keyed by name."""
        return {
            name: self.get_buffer(name) for name in (*dict(self.model.named_buffers()), *self.mutated_parameter_names)
        }

    def get_buffer(self, name: str) -> Tensor:
        tensor: Tensor = attrgetter(name)(self.model)
        return tensor.detach()

    def compute_outputs(self, batch: ModelBatch) -> Any:
        return self.binding.call_model(self.model, batch.inputs)

    def load_batch(self, samples: Samples, indices: Array) -> ModelBatch:
        return self.binding.prepare_batch(samples.take(indices))

    def sum_training_score(self, outputs: Any, labels: Tensor, loss: Tensor) -> Tensor:
        """Return the batch's accuracy, or its loss if the task has no classes, times its `task.count_labels`."""
        label_count = self.task.count_labels(labels)
        if self.task.classifies:
            return self.task.hits(self.task.get_scores(outputs).detach(), labels).sum() * (label_count / len(labels))
        return loss.detach() * label_count if label_count else torch.zeros_like(loss)

    def reset_model(self) -> None:
        """Restore the state between uses: training mode and the shared weights. A mode change may merge layers."""
        self.model.train()
        self.parameters.load_shared()

    @contextmanager
    def isolate_trial(self) -> Iterator[None]:
        """Seed the global generators for a trial, and restore them and the model's state on exit."""
        modules = list(self.model.modules())
        attributes = [{key: _snapshot_value(value) for key, value in vars(module).items()} for module in modules]
        buffers = [(buffer, buffer.clone()) for buffer in self.get_buffers().values()]
        try:
            with seed_generators(0, self.binding.device), torch.enable_grad():
                yield
        finally:
            self.reset_model()
            for module, saved_attributes in zip(modules, attributes, strict=True):
                _restore_attributes(vars(module), saved_attributes)
            for buffer, saved_buffer in buffers:
                buffer.copy_(saved_buffer)


def _snapshot_value(value: Any) -> tuple[Any, Any]:
    return value, value.copy() if isinstance(value, list | dict) else None


def _restore_attributes(attributes: dict[str, Any], saved_attributes: dict[str, tuple[Any, Any]]) -> None:
    attributes.clear()
    for key, (value, saved_items) in saved_attributes.items():
        attributes[key] = value
        if isinstance(value, list):
            value[:] = saved_items
        elif isinstance(value, dict):
            value.clear()
            value.update(saved_items)


def get_input_shape(samples: Samples) -> tuple[int, ...]:
    """Return the shape of a sample's largest input. Sequences count with their maximum length."""
    shapes = [
        compute_padded_shape(column) if isinstance(column, list) else tuple(column.shape[1:])
        for column in samples.inputs.values()
    ]
    return max(shapes, key=np.prod, default=())


def create_learner(model: nn.Module, task: Task, probe: Probe) -> Learner:
    """Return the learner, after checking that the model trains on `probe.data`."""
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("model: it has no parameters to train")
    data, scores = probe.data, find_scores(probe.outputs)
    scores_per_sample = 1 if scores is None else max(1, scores.numel() // len(probe.labels))
    batch_size = max(1, min(MAX_EVALUATION_BATCH_SIZE, MAX_EVALUATION_SCORES // scores_per_sample))
    learner = Learner(model, FlatParameters(model.train()), probe.binding, task, batch_size)
    frozen_parameters = {
        name: parameter.clone() for name, parameter in model.named_parameters() if not parameter.requires_grad
    }
    with learner.isolate_trial():
        _validate_lengths(learner, data.train)
        _validate_training(learner, learner.binding.prepare_batch(data.train.take_example()))
    learner = replace(
        learner,
        mutated_parameter_names=tuple(
            name for name in frozen_parameters if not learner.get_buffer(name).equal(frozen_parameters[name])
        ),
    )
    for name in learner.mutated_parameter_names:
        learner.get_buffer(name).copy_(frozen_parameters[name])
    with learner.isolate_trial():
        model.eval()
        for name, samples in (("training", data.train), ("test", data.test)):
            _validate_finite(learner, samples, name)
    return learner


def _validate_lengths(learner: Learner, samples: Samples) -> None:
    for column in samples.inputs.values():
        if isinstance(column, list):
            shortest_index = int(np.argmin([sample.numel() for sample in column]))
            try:
                learner.compute_outputs(learner.load_batch(samples, np.full(2, shortest_index)))
            except Exception as error:
                reraise_resource_error(error)
                raise InputError(
                    f"model: the samples differ in length, and it cannot take one of shape "
                    f"{tuple(column[shortest_index].shape)}; pad them to one length, or use another model: "
                    f"{format_error(error)}"
                ) from error


def _validate_training(learner: Learner, batch: ModelBatch) -> None:
    setting_key = "model"
    try:
        outputs = learner.compute_outputs(batch)
        setting_key = "training.loss"
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Using a target size")  # PyTorch would broadcast and compute a wrong loss.
            loss = learner.task.loss(outputs, batch.labels)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise InputError("the loss must return a scalar tensor, the mean over the batch")
        setting_key = "model"
        torch.autograd.grad(loss, learner.parameters.trainable, allow_unused=True)
    except InputError as error:
        raise InputError(f"{setting_key}: {error}") from error
    except Exception as error:
        reraise_resource_error(error)
        raise InputError(f"{setting_key}: it fails in training: {format_error(error)}") from error


def find_single_sample_error(learner: Learner, samples: Samples) -> str | None:
    """Return the error message for a batch of one sample, as batch norm raises, or None if that batch works."""
    with learner.isolate_trial():
        try:
            batch = learner.load_batch(samples, np.arange(1))
            learner.task.loss(learner.compute_outputs(batch), batch.labels)
        except Exception as error:
            reraise_resource_error(error)
            return format_error(error)
    return None


@torch.no_grad()
def _validate_finite(learner: Learner, samples: Samples, split_name: str) -> None:
    """Reject rows with NaN only if the model's output is not finite, since a model may handle missing values."""
    for column in samples.inputs.values():
        if not (column[0].is_floating_point() or column[0].is_complex()):
            continue
        sums = (
            torch.stack([sample.sum() for sample in column])
            if isinstance(column, list)
            else column.reshape(len(column), -1).sum(1)
        )
        for row in (~sums.isfinite()).nonzero().flatten()[:MAX_TESTED_NONFINITE_ROWS].tolist():
            batch = learner.load_batch(samples, np.array([row, row]) % len(samples))
            outputs = learner.compute_outputs(batch)
            scores = find_scores(outputs)
            if not (learner.task.loss(outputs, batch.labels) if scores is None else scores).isfinite().all():
                raise InputError(
                    f"data.name: {split_name} row {row} (zero-based) has NaN or infinity; impute it or drop the row"
                )
