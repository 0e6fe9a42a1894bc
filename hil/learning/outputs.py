"""Extracts the scores and the loss from a model's outputs, and aligns the scores with class labels."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hil.errors import InputError
from hil.learning.data.samples import NO_LABEL

SCORE_FIELDS = ("logits", "out")
"""The names that Hugging Face's models and torchvision's segmentation models give to their main output."""
MIN_GRADIENT_AGREEMENT = 0.5
"""The fraction of labels at which the loss gradient must be lowest. A design choice, below 1 because label smoothing
moves the minimum away from the label for confident scores.
"""


def _get_field(outputs: Any, name: str) -> Any:
    return outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)


def find_scores(outputs: Any) -> Tensor | None:
    """Return the main result of a model: its output, the `logits` of it, or the first of several."""
    if isinstance(outputs, Tensor):
        return outputs
    for name in SCORE_FIELDS:
        if (scores := _get_field(outputs, name)) is not None:
            return find_scores(scores)
    if isinstance(outputs, Mapping) and len(outputs) == 1:
        return find_scores(*outputs.values())
    return find_scores(outputs[0]) if isinstance(outputs, tuple | list) and outputs else None


def extract_scores(outputs: Any) -> Tensor:
    """Return `find_scores(outputs)`, which must exist."""
    if (scores := find_scores(outputs)) is None:
        raise InputError(
            f"the model returns a {type(outputs).__name__} without logits; "
            "return a tensor of scores, or set training.loss to a function of these outputs"
        )
    return scores


def split_loss(outputs: Any) -> tuple[Tensor | None, Any]:
    """Return the loss that a model computed, and its other outputs.

    The loss is the field `loss`, or else the only floating-point scalar that the model returns.
    """
    if isinstance(loss := _get_field(outputs, "loss"), Tensor):
        return loss, outputs
    entries = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
    scalars = [entry for entry in entries if isinstance(entry, Tensor) and not entry.ndim and entry.is_floating_point()]
    if len(scalars) != 1:
        return None, outputs
    return scalars[0], [entry for entry in entries if entry is not scalars[0]]


@dataclass(frozen=True)
class ClassLayout:
    """Which scores predict which class labels."""

    class_axis: int = -1
    ignore_index: int | None = None
    """Negative labels are never classes."""
    has_channel: bool = False
    """Whether the labels have an axis of size 1 after the batch axis, which the scores lack."""
    predicts_next: bool = False
    """Whether the scores at position t predict the label at t + 1, as in a causal language model."""

    def align_labels(self, labels: Tensor) -> Tensor:
        """Return the class that each vector of scores must predict, or `NO_LABEL`."""
        labels = labels.squeeze(1) if self.has_channel else labels
        if self.predicts_next:
            labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=NO_LABEL)
        is_ignored = labels < 0 if self.ignore_index is None else (labels < 0) | (labels == self.ignore_index)
        return labels.long().masked_fill(is_ignored, NO_LABEL)

    def count_labels(self, labels: Tensor) -> int:
        return int((self.align_labels(labels) != NO_LABEL).sum())

    def compute_hits(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Return a weight for each sample, (samples,), whose mean is the accuracy over the labels not ignored."""
        targets = self.align_labels(labels)
        predictions = scores.argmax(self.class_axis).reshape(targets.shape)
        correct_counts = (predictions == targets).reshape(len(labels), -1).sum(1)
        return correct_counts.double() * len(labels) / (targets != NO_LABEL).sum().clamp(min=1)


def list_layouts(scores: Tensor, labels: Tensor, ignore_index: int | None) -> list[ClassLayout]:
    """Return the layouts that fit the shapes. There are two if the class axis may be the last or the second."""
    axes = (-1, 1)[: max(0, scores.ndim - 1)]
    has_channel = labels.ndim == scores.ndim > 2 and labels.shape[1] == 1
    label_shape = labels.squeeze(1).shape if has_channel else labels.shape
    fitting_axes = [axis for axis in axes if scores.movedim(axis, -1).shape[:-1] == label_shape]
    return [ClassLayout(axis, ignore_index, has_channel) for axis in fitting_axes]


def infer_layout_from_loss(loss: Tensor, scores: Tensor, labels: Tensor) -> ClassLayout | None:
    """Return the layout that a model's own loss uses, or None if it is no class loss of `scores`.

    The gradient of a cross-entropy with respect to a vector of scores is lowest at the class that it must predict.
    """
    if labels.is_floating_point() or labels.is_complex() or not (loss.requires_grad and scores.requires_grad):
        return None
    (gradient,) = torch.autograd.grad(loss, scores, retain_graph=True, materialize_grads=True)
    layouts = [layout for layout in list_layouts(scores, labels, None) if scores.shape[layout.class_axis] > 1]
    layouts += [replace(layout, predicts_next=True) for layout in layouts if labels.ndim == 2]

    def compute_agreement(layout: ClassLayout) -> float:
        min_gradients, classes = gradient.min(layout.class_axis)
        return float((classes == layout.align_labels(labels))[min_gradients < 0].double().mean().nan_to_num())

    def count_unused_labels(layout: ClassLayout) -> int:
        return layout.count_labels(labels) - int((gradient.amin(layout.class_axis) < 0).sum())

    best_layout = max(layouts, key=lambda entry: (compute_agreement(entry), -count_unused_labels(entry)), default=None)
    if best_layout is None or compute_agreement(best_layout) <= MIN_GRADIENT_AGREEMENT:
        return None
    # A loss with its own `ignore_index`, often the padding token, has no gradient at exactly those labels.
    targets = best_layout.align_labels(labels)
    is_used = (gradient != 0).any(best_layout.class_axis)
    unused_classes = set(targets[~is_used].tolist()) - set(targets[is_used].tolist()) - {NO_LABEL}
    return replace(best_layout, ignore_index=unused_classes.pop()) if len(unused_classes) == 1 else best_layout
