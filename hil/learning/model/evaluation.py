"""Evaluates the shared model on the test samples."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hil.errors import InputError
from hil.learning.arrays import as_array, multiply_by_shared_matrix
from hil.learning.data.samples import NO_LABEL, Samples
from hil.learning.model.learner import Learner
from hil.learning.tasks import Task


class EvaluationResult(NamedTuple):
    accuracy: float | None
    """None if the task has no classes."""
    loss: float
    task_metrics: dict[str, float]
    """The metrics of a user's task."""


@torch.no_grad()
@np.errstate(all="ignore")
def evaluate_model(learner: Learner, samples: Samples, is_traced: bool) -> EvaluationResult:
    """Return the accuracy, mean loss and task metrics of `learner.model` on `samples`.

    `is_traced` means that tracing has shown that the model writes to no input, so batches need not be copied.
    """
    task, correct_total, loss_sum, label_count, scored_batches = learner.task, 0.0, 0.0, 0, []
    has_metrics = type(task).metrics is not Task.metrics
    # Any function mode disables the encoder's fast path, which gives other outputs at padded positions.
    has_encoder = any(isinstance(module, nn.TransformerEncoder) for module in learner.model.modules())
    learner.model.eval()
    for indices in samples.split_batches(learner.evaluation_batch_size):
        batch = learner.binding.prepare_batch(samples.view(indices) if is_traced else samples.take(indices))
        with _FastLinearMode() if is_traced and not has_encoder else nullcontext():
            outputs = learner.compute_outputs(batch)
        scored_batches += [(task.get_scores(outputs), batch.labels)] if has_metrics else []
        if not (weight := task.count_labels(batch.labels)):
            continue
        label_count += weight
        loss_sum += float(task.loss(outputs, batch.labels)) * weight
        if task.classifies:
            batch_correct = float(task.hits(task.get_scores(outputs), batch.labels).sum())
            correct_total += (
                batch_correct if weight == len(batch.labels) else round(batch_correct * weight / len(batch.labels))
            )
    if not label_count:
        raise InputError("every test label is ignored by training.loss; use test data with labels")
    task_metrics = task.metrics(*map(_concatenate_batches, zip(*scored_batches, strict=True))) if has_metrics else {}
    for name, value in task_metrics.items():
        if name in ("accuracy", "loss") or torch.as_tensor(value).numel() != 1:
            raise InputError(f"the task's metric {name} must be a scalar, and must not be named accuracy or loss")
    accuracy = correct_total / label_count if task.classifies else None
    return EvaluationResult(
        accuracy, loss_sum / label_count, {name: float(value) for name, value in task_metrics.items()}
    )


def _concatenate_batches(batches: tuple[Tensor, ...]) -> Tensor:
    """Concatenate `batches`. Sequences are padded with `NO_LABEL` to the maximum length."""
    if len({batch.shape[1:] for batch in batches}) == 1:
        return torch.cat(batches)
    return torch.nn.utils.rnn.pad_sequence([sample for batch in batches for sample in batch], True, NO_LABEL)


class _FastLinearMode(TorchFunctionMode):
    """Replaces `functional.linear` by `multiply_by_shared_matrix`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_apply_linear if func is torch.nn.functional.linear else func)(*args, **kwargs or {})


def _apply_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    output = torch.as_tensor(multiply_by_shared_matrix(as_array(input), as_array(weight).T)).contiguous()
    return output if bias is None else output.add_(bias)
