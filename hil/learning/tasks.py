"""Tasks, each of which defines a loss and its metrics."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from hil.errors import InputError
from hil.learning.data.labels import LabelKind, LabelSpec
from hil.learning.data.samples import NO_LABEL
from hil.learning.outputs import (
    ClassLayout,
    extract_scores,
    find_scores,
    infer_layout_from_loss,
    list_layouts,
    split_loss,
)
from hil.learning.user_code import resolve_object
from hil.settings.objects import get_display_name

DISTRIBUTION_TOLERANCE = 0.02
"""Soft labels that are rounded or have half precision sum to 1 only within this."""


class ModelExample(NamedTuple):
    """A model's outputs for one batch, and what is known about the data's labels."""

    outputs: Any
    labels: Tensor
    class_count: int
    ignored_label: int | None
    find_class_axis: Callable[[], int | None]
    """For scores whose second and last axes both match the labels: return 1, -1, or None if undetermined."""


class Task:
    """Base class for a loss with custom metrics. A subclass defines `loss`, and may define `metrics`.

    Attributes:
        labels: How the data's labels are converted: `classes`, `binary`, `values` or `as given`.
        ignore_index: A label that the loss ignores, and that is therefore not a class.
        averages: Whether the loss is an unweighted mean over the samples that depends only on the model's scores.
        classifies: Whether the task has an accuracy.
    """

    labels: LabelKind = "as given"
    ignore_index: int | None = None
    averages = False
    classifies = False
    _layout: ClassLayout | None = None
    _ignored_label: int | None = None

    @property
    def label_spec(self) -> LabelSpec:
        """The `labels` and `ignore_index` with which the data is read."""
        return LabelSpec(self.labels, self.ignore_index)

    def loss(self, outputs: Any, labels: Tensor) -> Tensor:
        """Return the batch's mean loss, as a scalar tensor. It compares the model's `outputs` with `labels`."""
        raise InputError(f"{type(self).__name__} has no loss(self, outputs, labels); add one")

    def metrics(self, scores: Tensor, labels: Tensor) -> Mapping[str, Any]:
        """Return scalars to store with the loss, by name. `scores` and `labels` cover all test samples."""
        return {}

    def fit_example(self, example: ModelExample) -> Task:
        """Return the task adapted to the model that produced `example`."""
        scores, self._ignored_label = find_scores(example.outputs), example.ignored_label
        return self if scores is None else self.fitted(scores, example.labels, example.class_count)

    def fitted(self, scores: Tensor, labels: Tensor, classes: int) -> Task:
        """Return the task for a model that gives `scores` for a batch with `labels`, out of `classes` classes."""
        if (scores.ndim, labels.ndim) == (2, 1) and not labels.is_floating_point():
            self._set_layout(ClassLayout(-1, self._ignored_label) if 1 < classes <= scores.shape[1] else None)
        return self

    def get_scores(self, outputs: Any) -> Tensor:
        """Return the tensor of scores in `outputs`, the model's result for a batch."""
        return extract_scores(outputs)

    def hits(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Return how well each sample's `scores` match its `labels`, (samples,). The mean is the batch's accuracy."""
        return self._layout.compute_hits(scores, labels) if self._layout else scores.argmax(-1) == labels

    def count_labels(self, labels: Tensor) -> int:
        """Return the weight of a batch of `labels` in the mean loss and the accuracy. Ignored labels have none."""
        return self._layout.count_labels(labels) if self._layout else len(labels)

    def _set_layout(self, layout: ClassLayout | None) -> None:
        self._layout, self.classifies = layout, layout is not None


class Classification(Task):
    """One class for each sample."""

    labels = "classes"
    averages = classifies = True

    def loss(self, outputs: Any, labels: Tensor) -> Tensor:
        return functional.cross_entropy(_promote_to_float32(extract_scores(outputs)), labels)

    def fit_example(self, example: ModelExample) -> Task:
        scores, labels = extract_scores(example.outputs), example.labels
        if scores.numel() == labels.numel() and example.class_count <= 2 and example.ignored_label is None:
            return BinaryClassification().fit_example(example)
        if _are_distributions(scores, labels):
            return TorchLoss(functional.cross_entropy).fit_example(example)
        layout = _select_layout(example, default_axis=None)
        return self if labels.ndim == 1 and example.ignored_label is None else DenseClassification(layout)


class DenseClassification(Task):
    """A class for each token or pixel, or class labels of which some are ignored."""

    def __init__(self, layout: ClassLayout) -> None:
        self._set_layout(layout)

    def loss(self, outputs: Any, labels: Tensor) -> Tensor:
        assert self._layout
        scores = _promote_to_float32(extract_scores(outputs)).movedim(self._layout.class_axis, -1)
        return functional.cross_entropy(scores.flatten(0, -2), self._layout.align_labels(labels).flatten())


class BinaryClassification(Task):
    """One output for each binary label. It is a logit, unless the model ends in a sigmoid."""

    labels = "binary"
    averages = classifies = True
    _has_probabilities = False

    def loss(self, outputs: Any, labels: Tensor) -> Tensor:
        scores = _promote_to_float32(extract_scores(outputs))
        loss_function = (
            functional.binary_cross_entropy if self._has_probabilities else functional.binary_cross_entropy_with_logits
        )
        return loss_function(scores, _convert_labels(scores, labels))

    def fit_example(self, example: ModelExample) -> Task:
        scores = extract_scores(example.outputs)
        if example.labels.ndim == 1 and example.class_count > 2:
            raise InputError(f"the data has {example.class_count} classes; set training.loss to cross_entropy")
        _validate_output_count(scores, example.labels)
        node = scores.grad_fn
        while node is not None and node.name().startswith(("View", "Squeeze", "Select", "Reshape", "ToCopy")):
            node = node.next_functions[0][0]
        self._has_probabilities = node is not None and node.name().startswith("Sigmoid")
        return self

    def hits(self, scores: Tensor, labels: Tensor) -> Tensor:
        correct_mask = (scores > (0.5 if self._has_probabilities else 0)) == (_convert_labels(scores, labels) > 0.5)
        return correct_mask.reshape(len(labels), -1).float().mean(1)


class Regression(Task):
    """The mean of `|output - label| ** exponent`. A real model returns a complex value as two adjacent outputs."""

    labels = "values"
    averages = True

    def __init__(self, exponent: int) -> None:
        self._exponent = exponent

    def loss(self, outputs: Any, labels: Tensor) -> Tensor:
        scores = _promote_to_float32(extract_scores(outputs))
        if labels.is_complex() and not scores.is_complex():
            scores = torch.complex(*scores.reshape(-1, 2).unbind(1))
        if scores.is_complex():
            return (scores - _convert_labels(scores, labels)).abs().pow(self._exponent).mean()
        return (functional.mse_loss if self._exponent == 2 else functional.l1_loss)(
            scores, _convert_labels(scores, labels)
        )

    def fit_example(self, example: ModelExample) -> Task:
        _validate_output_count(extract_scores(example.outputs), example.labels)
        return self


class ModelLoss(Task):
    """The loss that the model returns when it is given the labels."""

    def loss(self, outputs: Any, labels: Tensor) -> Tensor:
        loss, _ = split_loss(outputs)
        if loss is None:
            raise InputError("the model returned no loss for these labels; return it in training and in eval mode")
        return loss

    def get_scores(self, outputs: Any) -> Tensor:
        return extract_scores(split_loss(outputs)[1])

    def count_labels(self, labels: Tensor) -> int:
        if self._layout is None and labels.dtype == torch.int64:
            return int((labels != NO_LABEL).sum())
        return super().count_labels(labels)

    def fit_example(self, example: ModelExample) -> Task:
        loss, other_outputs = split_loss(example.outputs)
        if loss is not None and (scores := find_scores(other_outputs)) is not None:
            self._set_layout(infer_layout_from_loss(loss, scores, example.labels))
        return self


class CustomLoss(Task):
    """A function or module of (outputs, labels)."""

    def __init__(self, function: Callable[[Any, Tensor], Tensor]) -> None:
        self._function = function
        ignore_index = getattr(function, "keywords", {}).get("ignore_index", getattr(function, "ignore_index", None))
        self.ignore_index = ignore_index if isinstance(ignore_index, int) else None

    def loss(self, outputs: Any, labels: Tensor) -> Tensor:
        return self._function(outputs, self._mark_padding(labels))

    def _mark_padding(self, labels: Tensor) -> Tensor:
        """Return `labels` with the loss's own `ignore_index` where they are padded."""
        if self.ignore_index in (None, NO_LABEL) or labels.dtype != torch.int64:
            return labels
        return labels.masked_fill(labels == NO_LABEL, self.ignore_index)


class TorchLoss(CustomLoss):
    """A loss from `torch.nn`, whose name determines the kind of labels that it requires."""

    def __init__(self, function: Callable[[Any, Tensor], Tensor]) -> None:
        super().__init__(function)
        name = get_display_name(function).lower().replace("_", "")
        self.labels = next(
            (kind for prefix, kind in _LABEL_KIND_BY_LOSS_PREFIX.items() if name.startswith(prefix)), "as given"
        )
        self._binary = BinaryClassification()

    def loss(self, outputs: Any, labels: Tensor) -> Tensor:
        scores = extract_scores(outputs)
        if self.labels in ("binary", "values"):
            if labels.is_complex() and not scores.is_complex():
                labels = torch.view_as_real(labels)
            # These losses would broadcast outputs (n, 1) against labels (n,) to (n, n).
            return self._function(scores, _convert_labels(scores, labels))
        if self._layout and self.labels == "classes":
            scores, labels = scores.movedim(self._layout.class_axis, 1), self._layout.align_labels(labels)
        return self._function(scores, self._mark_padding(labels))

    def fit_example(self, example: ModelExample) -> Task:
        scores = extract_scores(example.outputs)
        if self.labels == "values":
            _validate_output_count(scores, example.labels)
        elif self.labels == "binary":
            self.classifies = self._binary.fit_example(example).classifies
        elif self.labels == "as given":
            super().fit_example(example)
        elif _are_distributions(scores, example.labels):
            self.classifies = True
        else:
            self._set_layout(_select_layout(example, default_axis=1))
        return self

    def hits(self, scores: Tensor, labels: Tensor) -> Tensor:
        if self.labels == "binary":
            return self._binary.hits(scores, labels)
        return super().hits(scores, labels.argmax(1) if labels.is_floating_point() else labels)


_LABEL_KIND_BY_LOSS_PREFIX: dict[str | tuple[str, ...], LabelKind] = {
    ("crossentropy", "nll"): "classes",
    ("bce", "binarycrossentropy"): "binary",
    ("mse", "l1", "smoothl1", "huber"): "values",
}


def _are_distributions(scores: Tensor, labels: Tensor) -> bool:
    """Return whether each label is a probability distribution over the classes, as mixup produces."""
    is_matrix = labels.is_floating_point() and labels.ndim == 2 and labels.shape == scores.shape
    return is_matrix and bool(((labels.sum(1) - 1).abs() < DISTRIBUTION_TOLERANCE).all())


def _select_layout(example: ModelExample, default_axis: int | None) -> ClassLayout:
    """Return the matching layout. If two match, use `example.find_class_axis`, or else `default_axis`."""
    scores, labels, class_count = extract_scores(example.outputs), example.labels, example.class_count
    layouts = {
        layout.class_axis: layout
        for layout in list_layouts(scores, labels, example.ignored_label)
        if scores.shape[layout.class_axis] >= class_count and not labels.is_floating_point()
    }
    if not layouts:
        raise InputError(
            f"it returns scores of shape {tuple(scores.shape)} for labels of shape {tuple(labels.shape)}; "
            f"return {(*labels.shape, class_count)}, one for each class, or choose another training.loss"
        )
    class_axis = next(iter(layouts)) if len(layouts) == 1 else example.find_class_axis() or default_axis
    if class_axis is None:
        raise InputError(
            f"its scores of shape {tuple(scores.shape)} may have the classes on axis 1 or on the last axis; "
            "set training.loss to nn.CrossEntropyLoss() for axis 1, or to a function of your own for the last"
        )
    return layouts[class_axis]


def _promote_to_float32(scores: Tensor) -> Tensor:
    """Return `scores` in at least single precision."""
    return scores if scores.itemsize >= 4 else scores.float()


def _convert_labels(scores: Tensor, labels: Tensor) -> Tensor:
    """Return `labels` in the shape and dtype of `scores`."""
    return labels.reshape(scores.shape).to(scores.dtype)


def _validate_output_count(scores: Tensor, labels: Tensor) -> None:
    needs_pairs = labels.is_complex() and not scores.is_complex()
    if scores.numel() != labels.numel() * (1 + needs_pairs):
        advice = "a complex output, or its real and imaginary part side by side," if needs_pairs else "one output"
        raise InputError(
            f"it returns the shape {tuple(scores.shape)} for labels of shape {tuple(labels.shape)}; "
            f"with this training.loss, return {advice} for each value of the label"
        )


_BUILT_IN_TASKS: dict[str, Callable[[], Task]] = {
    "cross_entropy": Classification,
    "binary": BinaryClassification,
    "mse": partial(Regression, 2),
    "mae": partial(Regression, 1),
}


def create_task(setting: Any, module_directory: Path, device: torch.device) -> Task:
    """Return the task that `training.loss` specifies. `module_directory` is searched for a user's module."""
    if isinstance(setting, str) and setting in _BUILT_IN_TASKS:
        return _BUILT_IN_TASKS[setting]()
    loss = resolve_object(setting, module_directory)
    loss = loss() if isinstance(loss, type) else loss
    if isinstance(loss, Task):
        return copy.copy(loss)
    if not callable(loss):
        raise InputError(f"expected a function of (outputs, labels) or a Task, not a {type(loss).__name__}")
    function = loss.func if isinstance(loss, partial) else loss
    task_class = TorchLoss if getattr(function, "__module__", "").startswith("torch.nn") else CustomLoss
    return task_class(copy.deepcopy(loss).to(device) if isinstance(loss, nn.Module) else loss)
