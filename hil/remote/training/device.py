"""The learning side of one remote device."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hil.arrays import Ints, Numbers
from hil.errors import InputError
from hil.learning.batches import Cohort
from hil.learning.data.samples import DataSet, Samples
from hil.learning.federation import Federation, move_to_device
from hil.learning.local.trainer import compute_buffer_change
from hil.learning.private_buffers import reject_buffer_changes, reject_running_statistics
from hil.learning.settings import DATA_SETS, DataSettings, TrainingSettings
from hil.learning.workload import DataAssignment
from hil.remote.training.messages import (
    BROADCAST_PREFIX,
    BUFFER_PREFIX,
    WEIGHTS_NAME,
    Message,
    RunDescription,
    TrainingReport,
    TrainingTask,
    encode_message,
)
from hil.remote.training.model_description import describe_model, validate_same_model
from hil.settings import Source, parse_settings


@dataclass(frozen=True)
class LocalUpdate:
    """A device's result of one task. `values` crosses only the air."""

    values: Numbers
    sample_count: int
    report: bytes
    """An encoded `TrainingReport`."""


class _OneDevice(DataAssignment):
    """All training samples belong to the device, unless the data is a built-in set or specifies a partition."""

    def __init__(self, run: RunDescription) -> None:
        self._run = run

    def adapt_labels(self, data: DataSet) -> DataSet:
        """A device may lack some of the server's classes, which must not change its class indices."""
        if data.label_names != self._run.label_names:
            data = _reindex_labels(data, self._run.label_names)
        return replace(data, output_count=max(data.output_count, self._run.output_count))

    def partition_data(self, data: DataSet, device_count: int, settings: DataSettings, seed: int) -> list[Ints]:
        is_built_in = settings.name in DATA_SETS
        if is_built_in and not settings.partition_key and self._run.partition:
            raw_settings = dict(settings) | {str(key): value for key, value in self._run.partition.items()}
            settings = parse_settings(DataSettings, raw_settings, Source("the server's data", Path()))
        if is_built_in or settings.partition_key or len(data.device_sizes or ()) > 1:
            return super().partition_data(data, device_count, settings, seed)
        return super().partition_data(data, 1, settings, seed)


class DeviceFederation(Federation):
    """Trains device `index` of a server's run, with the model and the data of the device's own file."""

    def __init__(
        self,
        model: Any,
        data: DataSettings,
        training: TrainingSettings,
        run: RunDescription,
        index: int,
        module_directory: Path,
    ) -> None:
        if index >= run.device_count:
            raise InputError(f"this is device {index}, but the server's run has {run.device_count} devices")
        super().__init__(model, data, training, run.device_count, run.seed, module_directory, _OneDevice(run))
        validate_same_model(describe_model(self._learner), run.model)
        self.run, self._index = run, index
        self._shard_index = index if len(self.schedule.sizes) > 1 else 0

    def train_task(self, message: Message[TrainingTask], *, is_private: bool) -> LocalUpdate:
        """Train from the task's model. The algorithm's memory changes only in `commit_memory`.

        With `is_private`, the result has weight 1 and no report, since those would bypass the privacy noise.
        """
        if is_private:
            self._validate_private_training()
        task = message.content
        self._load_model(message)
        tensors = {name: tensor.to(self._device) for name, tensor in message.select_tensors(BROADCAST_PREFIX).items()}
        server = self._create_server(task.round_index, task.learning_rate, task.mean_steps, 1.0)
        cohort = self._draw_batches(task.round_index)
        contribution = self._train_cohorts(
            [cohort], np.ones(1), server, {**task.broadcast, **tensors}, f"dropout of device {self._index}"
        )
        values = next(contribution.updates.each_row())
        if is_private:
            reject_buffer_changes(contribution.buffer_byte_count)
            return LocalUpdate(values, 1, b"")
        score = float(contribution.training_scores[0])
        report = TrainingReport(
            step_count=len(cohort.batch_sizes),
            training_score=score if math.isfinite(score) else None,
            mean_square=float(contribution.updates.mean_squares()[0]),
        )
        contribution.buffer_changes.apply_mean(contribution.weights)
        received_buffers = message.select_tensors(BUFFER_PREFIX)
        buffer_changes = {
            name: change
            for name, buffer in self._learner.get_buffers().items()
            if (change := compute_buffer_change(buffer.cpu(), received_buffers[name])).any()
        }
        return LocalUpdate(
            values,
            int(self.schedule.sizes[self._shard_index]),
            encode_message(report, buffer_changes),
        )

    def commit_memory(self) -> dict[Any, Any]:
        """Commit the algorithm's memory of the last task, and return it."""
        self._memories.commit_round([self._index])
        return self._memories.get_state()

    def restore_memory(self, memory: dict[Any, Any]) -> None:
        """Restore a result of `commit_memory`, or the initial memory if `memory` is empty."""
        self._memories.restore(move_to_device(self._device, memory))

    def _validate_private_training(self) -> None:
        """Raise `InputError` if the model has running statistics, or the training time depends on the sample count."""
        reject_running_statistics(self.model)
        for key, is_rejected, advice in (
            ("algorithm", self.algorithm.full_batch, "use an algorithm that trains on mini-batches"),
            ("local_epochs", self._training.local_epochs, "use training.local_steps"),
            ("batch_size", not self._training.batch_size, "give a number instead of all"),
        ):
            if is_rejected:
                raise InputError(
                    f"training.{key}: with privacy, the response time would disclose the sample count; {advice}"
                )

    def _load_model(self, message: Message[TrainingTask]) -> None:
        targets = {BUFFER_PREFIX + name: buffer for name, buffer in self._learner.get_buffers().items()}
        for name, target in (targets | {WEIGHTS_NAME: self._weights}).items():
            if name not in message.tensors or message.tensors[name].shape != target.shape:
                raise InputError(f"model: the server sent no {name} of shape {tuple(target.shape)}")
            target.copy_(message.tensors[name])
        self._learner.parameters.load_shared()

    def _draw_batches(self, round_index: int) -> Cohort:
        """Draw for all shards, so that a shard gets the same batches as on one host."""
        cohort = next(
            cohort for cohort in self.schedule.draw_cohorts(round_index) if self._shard_index in cohort.senders
        )
        sample_indices = cohort.sample_indices[cohort.senders == self._shard_index]
        return Cohort(np.array([self._index]), cohort.batch_sizes, sample_indices)


def _reindex_labels(data: DataSet, server_names: tuple[str, ...] | None) -> DataSet:
    """Return `data` with each label as its index in `server_names`."""
    device_names = data.label_names
    is_subset = device_names and server_names and set(device_names) <= set(server_names)
    if not (is_subset and all(type(samples) is Samples for samples in (data.train, data.test))):
        raise InputError("data.name: the labels differ from the server's; use class indices on both")
    assert device_names
    assert server_names
    index_by_name = {name: index for index, name in enumerate(server_names)}
    server_indices = torch.tensor([index_by_name[name] for name in device_names])

    def reindex_samples(samples: Samples) -> Samples:
        labels = samples.labels
        return replace(
            samples,
            labels=server_indices[labels] if isinstance(labels, Tensor) else [server_indices[row] for row in labels],
        )

    return replace(data, train=reindex_samples(data.train), test=reindex_samples(data.test), label_names=server_names)
