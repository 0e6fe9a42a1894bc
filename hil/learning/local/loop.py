"""The loop trainer, which trains the devices sequentially on the model itself. It supports any model and algorithm."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from hil.arrays import Array
from hil.learning.arrays import as_array
from hil.learning.batches import Cohort
from hil.learning.data.samples import Samples
from hil.learning.local.optimizers import LocalOptimizer, SgdOptimizer, TorchOptimizer
from hil.learning.local.trainer import GroupResult, TrainingJob, compute_buffer_change
from hil.learning.model.learner import Learner
from hil.learning.model_batch import ModelBatch
from hil.learning.round_updates import DenseSegment
from hil.learning.user_code import annotate_errors

MAX_BLOCK_ELEMENTS = 1 << 25
"""The limit on a group's update matrix, whose rows are summed by a single product. A design choice."""


class DeviceModel:
    """Implements `LocalModel` on the learner's module, and accumulates the training score."""

    def __init__(self, learner: Learner, job: TrainingJob, initial_weights: list[Tensor]) -> None:
        self.module = learner.model
        self._learner, self._parameters, self._initial_weights = learner, learner.parameters, initial_weights
        self._optimizer: LocalOptimizer = (
            TorchOptimizer(learner.parameters, job.optimizer, job.sgd, initial_weights)
            if job.optimizer
            else SgdOptimizer(learner.parameters, job.sgd, initial_weights)
        )
        self._last_scored_batch: ModelBatch | None = None
        self.score_sum: Tensor | float = 0.0
        self.label_count = 0

    @property
    def start(self) -> Tensor:
        return self._parameters.join(self._initial_weights)

    @property
    def weights(self) -> Tensor:
        return self._parameters.join(self._parameters.tensors)

    @weights.setter
    def weights(self, vector: Tensor) -> None:
        self._parameters.load(self._parameters.split(vector.detach()))

    def loss(self, batch: ModelBatch) -> Tensor:
        outputs = self._learner.compute_outputs(batch)
        loss = self._learner.task.loss(outputs, batch.labels)
        if batch is not self._last_scored_batch:
            self._last_scored_batch, self.score_sum = (
                batch,
                self.score_sum + self._learner.sum_training_score(outputs, batch.labels, loss),
            )
            self.label_count += self._learner.task.count_labels(batch.labels)
        return loss

    def gradient(self, loss: Tensor) -> Tensor:
        pairs = zip(self._parameters.tensors, self._parameters.compute_gradients(loss), strict=True)
        return self._parameters.join(torch.zeros_like(tensor) if part is None else part for tensor, part in pairs)

    def descend(self, gradient: Tensor) -> None:
        self._optimizer.descend(self._parameters.split(gradient.detach()))

    def step(self, batch: ModelBatch) -> None:
        self._optimizer.minimize(lambda: self.loss(batch))


def validate_optimizer_step(learner: Learner, samples: Samples, job: TrainingJob) -> None:
    """Take a trial step, so that an optimizer that rejects its keys or the model fails before the first round."""
    parameters = learner.parameters
    with annotate_errors("training.optimizer", include_libraries=True), learner.isolate_trial():
        batch = learner.load_batch(samples, np.arange(2) % len(samples))
        try:
            DeviceModel(learner, job, parameters.as_tensors(parameters.shared)).step(batch)
        finally:
            learner.model.zero_grad()


def _allocate_rows(like: Tensor, row_count: int, length: int) -> Tensor:
    """Return an uninitialized matrix with the type and device of `like`.

    On the CPU it uses NumPy's allocator, whose huge pages save a quarter of a large model's training time.
    """
    if not like.is_cpu:
        return like.new_empty((row_count, length))
    return torch.from_numpy(np.empty((row_count, length * like.element_size()), np.uint8)).view(like.dtype)


class LoopTrainer:
    name = "loop"
    uses_rng = True

    def __init__(self, learner: Learner, samples: Samples, reason: str) -> None:
        self._learner, self._samples, self.reason = learner, samples, reason

    def train(self, job: TrainingJob) -> Iterator[GroupResult]:
        parameters = self._learner.parameters
        shared_weights = parameters.as_tensors(parameters.shared)
        buffers = {name: buffer.clone() for name, buffer in self._learner.get_buffers().items()}
        # Buffers count twice, because their changes are float64.
        element_count = parameters.count + 2 * sum(buffer.numel() for buffer in buffers.values())
        for cohort in job.cohorts:
            for group in cohort.split_groups(max(1, MAX_BLOCK_ELEMENTS // element_count)):
                yield self._train_group(job, group, shared_weights, buffers)

    def _train_group(
        self, job: TrainingJob, group: Cohort, shared_weights: list[Tensor], buffers: dict[str, Tensor]
    ) -> GroupResult:
        parameters = self._learner.parameters
        rows = _allocate_rows(parameters.shared, len(group.senders), parameters.count)
        training_scores = rows.new_empty(len(rows), dtype=torch.float64)
        batches = replace(group, sample_indices=self._samples.upload_indices(group.sample_indices)).split_batches()
        trained_buffers: dict[str, list[Tensor]] = {name: [] for name in buffers}
        for row_index, sender in enumerate(group.senders.tolist()):
            initial_weights = parameters.as_tensors(job.downlink(sender)) if job.downlink else shared_weights
            try:
                if job.downlink:
                    parameters.load(initial_weights)
                training_scores[row_index] = self._train_device(
                    job, sender, initial_weights, [step[row_index] for step in batches]
                )
                for update, trained, initial in zip(
                    parameters.split(rows[row_index]), parameters.tensors, initial_weights, strict=True
                ):
                    torch.sub(trained, initial, out=update)
            finally:
                parameters.load(shared_weights)
                for name, initial_buffer in buffers.items():
                    buffer = self._learner.get_buffer(name)
                    trained_buffers[name].append(buffer.clone())
                    buffer.copy_(initial_buffer)
        changes = _compute_buffer_changes(trained_buffers, buffers)
        return GroupResult(group.senders, [DenseSegment(as_array(rows))], training_scores.cpu().numpy(), changes)

    def _train_device(
        self, job: TrainingJob, sender: int, initial_weights: list[Tensor], batches: list[Array]
    ) -> Tensor:
        model = DeviceModel(self._learner, job, initial_weights)
        with torch.enable_grad():
            for indices in batches:
                batch = self._learner.load_batch(self._samples, indices)
                if job.local_step:
                    job.local_step(model, batch, sender)
                else:
                    model.step(batch)
        return torch.as_tensor(model.score_sum).double() / max(1, model.label_count)


def _compute_buffer_changes(trained_buffers: dict[str, list[Tensor]], buffers: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the changes from `buffers`, (sender_count, ...), of those that any sender changed. Masks rarely change.

    The comparisons are read together, because each read waits for a GPU.
    """
    if not buffers:
        return {}
    stacked_buffers = {name: torch.stack(trained_buffers.pop(name)) for name in buffers}
    changed_mask = torch.stack([(values != buffers[name]).any() for name, values in stacked_buffers.items()]).tolist()
    return {
        name: compute_buffer_change(stacked_buffers[name], buffers[name]) for name in compress(buffers, changed_mask)
    }
