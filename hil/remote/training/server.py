"""The learning side of a server whose devices train on their own computers."""

import logging
import secrets
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor

from hil.arrays import Floats, Ints
from hil.errors import InputError
from hil.learning.buffers import BufferChanges
from hil.learning.data.samples import DataSet
from hil.learning.exchange import RoundExchange
from hil.learning.federation import Contribution, Federation
from hil.learning.settings import PARTITION_KEYS, DataSettings, TrainingSettings
from hil.learning.user_code import annotate_errors
from hil.learning.workload import DataAssignment
from hil.remote.fleet import Fleet
from hil.remote.messages import Task
from hil.remote.remote_updates import RemoteUpdates
from hil.remote.training.messages import (
    BROADCAST_PREFIX,
    BUFFER_PREFIX,
    WEIGHTS_NAME,
    Message,
    RunDescription,
    TrainingReport,
    TrainingTask,
    decode_message,
    encode_message,
)
from hil.remote.training.model_description import describe_model

_logger = logging.getLogger(__name__)


class _NoDevices(DataAssignment):
    """The server's training samples only validate the model, so they form one shard."""

    def partition_data(self, data: DataSet, device_count: int, settings: DataSettings, seed: int) -> list[Ints]:
        return [np.arange(len(data.train))]


class ServerFederation(Federation):
    """Sends each round's task to remote devices. Its own data serves only to build and to evaluate the model."""

    def __init__(
        self,
        fleet: Fleet,
        model: Any,
        data: DataSettings,
        training: TrainingSettings,
        seed: int,
        module_directory: Path,
    ) -> None:
        device_count = fleet.device_count
        super().__init__(model, data, training, device_count, seed, module_directory, _NoDevices())
        self._fleet = fleet
        self._run = RunDescription.model_validate(
            {
                "run_id": secrets.token_hex(8),
                "seed": seed,
                "device_count": device_count,
                "training": training.model_dump(mode="json", exclude={"device"}),
                "partition": data.model_dump(include={*PARTITION_KEYS}, exclude_none=True),
                "output_count": self._data.output_count,
                "label_names": self.label_names,
                "model": describe_model(self._learner),
            }
        )
        self._last_used_rounds = np.zeros(device_count, int)
        # Both hold each device's latest report, or NaN before its first.
        self._sample_counts, self._step_counts = np.full(device_count, np.nan), np.full(device_count, np.nan)

    @property
    def trainer(self) -> dict[str, str]:
        return {"name": "remote", "reason": "each device trains on its own computer"}

    def train(self, round_index: int, learning_rate: float, devices: Ints | None = None) -> Contribution:
        """Send the shared model to each of `devices` that does not drop out, and collect the replies."""
        devices = np.arange(self._run.device_count) if devices is None else devices
        active_indices = self.schedule.draw_active_indices(len(devices), round_index)
        devices = devices[active_indices]
        default_sample_count = max(int(self.schedule.sizes[0]) // self._run.device_count, 1)
        step_counts = _fill_missing(self._step_counts, len(self.schedule.compute_batch_sizes(default_sample_count)))
        mean_steps = float(step_counts[devices].mean())
        server = self._create_server(round_index, learning_rate, mean_steps, self._compute_sample_fraction(devices))
        with annotate_errors(f"round {round_index}"), self._seed_generators("dropout", round_index):
            exchange = RoundExchange(self.algorithm, server, self._memories, {}, None, self._seed)
        payload = self._encode_task(round_index, learning_rate, mean_steps, exchange.broadcast)
        return self._read_replies(self._fleet.collect_updates(devices, Task(round_index, payload)), exchange)

    def apply(
        self,
        estimate: Floats,
        contribution: Contribution,
        arriving_weight: Floats | None = None,
        predicted_error: float | None = 0.0,
    ) -> None:
        """`estimate` is the mean of the senders that were not lost, so the others count as if they had not sent."""
        senders = contribution.updates.senders
        remaining_mask = ~self._fleet.get_lost_mask(senders)
        if arriving_weight is not None and not remaining_mask.all():
            remaining_weights = contribution.weights * remaining_mask
            arriving_weight = arriving_weight * remaining_weights.sum()
            contribution = replace(contribution, weights=remaining_weights / remaining_weights.sum())
        contribution.exchange.set_sample_fraction(self._compute_sample_fraction(senders[remaining_mask]))
        super().apply(estimate, contribution, arriving_weight, predicted_error)
        used_devices = senders if arriving_weight is None else senders[arriving_weight != 0]
        self._last_used_rounds[used_devices] = contribution.exchange.round_index

    def get_state(self) -> dict[str, Any]:
        device_records = {
            "run_id": self._run.run_id,
            "last_used_rounds": self._last_used_rounds.copy(),
            "sample_counts": self._sample_counts.copy(),
            "step_counts": self._step_counts.copy(),
        }
        return super().get_state() | {"remote_devices": device_records}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        device_records = state["remote_devices"]
        self._run = self._run.model_copy(update={"run_id": device_records["run_id"]})
        self._last_used_rounds[:] = device_records["last_used_rounds"]
        self._sample_counts[:], self._step_counts[:] = device_records["sample_counts"], device_records["step_counts"]

    def _compute_sample_fraction(self, devices: Ints) -> float:
        sample_counts = _fill_missing(self._sample_counts, 1)
        return float(sample_counts[devices].sum() / sample_counts.sum())

    def _encode_task(
        self, round_index: int, learning_rate: float, mean_steps: float, broadcast: dict[str, Any]
    ) -> bytes:
        tensors = {WEIGHTS_NAME: self._weights}
        tensors |= {BUFFER_PREFIX + name: buffer for name, buffer in self._learner.get_buffers().items()}
        tensors |= {BROADCAST_PREFIX + name: value for name, value in broadcast.items() if isinstance(value, Tensor)}
        json_entries = {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in broadcast.items()
            if not isinstance(value, Tensor)
        }
        try:
            task = TrainingTask(
                run=self._run,
                round_index=round_index,
                learning_rate=learning_rate,
                mean_steps=mean_steps,
                broadcast=json_entries,
                last_used_rounds=tuple(self._last_used_rounds.tolist()),
            )
        except ValidationError as error:
            raise InputError(
                "training.algorithm: for remote devices, each entry of broadcast must be a tensor or a JSON value, "
                f"not {error.errors()[0]['input']!r:.60}"
            ) from None
        return encode_message(task, tensors)

    def _read_replies(self, updates: RemoteUpdates, exchange: RoundExchange) -> Contribution:
        senders, buffer_changes = updates.senders, BufferChanges(self._learner)
        training_scores, mean_squares = np.full(len(senders), np.nan), np.full(len(senders), np.nan)
        self._sample_counts[senders] = updates.weights
        for row, (sender, payload) in enumerate(zip(senders.tolist(), updates.attachments, strict=True)):
            changes: dict[str, Tensor] = {}
            try:
                message = decode_message(TrainingReport, payload)
                changes = self._read_buffer_changes(message)
            except InputError as error:
                if payload:  # A device with its own `privacy` sends no report.
                    _logger.warning("the report of device %d is ignored: %s", sender, error)
            else:
                report = message.content
                self._step_counts[sender] = report.step_count
                training_scores[row], mean_squares[row] = np.array([report.training_score, report.mean_square], float)
            buffer_changes.append(1, changes)
        weights = updates.weights / updates.weights.sum()
        return Contribution(updates, weights, training_scores, buffer_changes, exchange, _fill_missing(mean_squares, 1))

    def _read_buffer_changes(self, message: Message[TrainingReport]) -> dict[str, Tensor]:
        """Return the changes by buffer name, each with a leading axis of size 1."""
        buffers = self._learner.get_buffers()
        for name, change in message.tensors.items():
            is_valid = name in buffers and change.shape == buffers[name].shape and change.dtype == torch.float64
            if not (is_valid and change.isfinite().all()):
                raise InputError(f"{name!r:.80} is not a finite change of one of the model's buffers")
        return {name: change[None].to(self._device) for name, change in message.tensors.items()}


def _fill_missing(values: Floats, default: float) -> Floats:
    """Return `values` with each NaN replaced by the mean of the others, or by `default` if all are NaN."""
    missing_mask = np.isnan(values)
    return np.where(missing_mask, default if missing_mask.all() else values[~missing_mask].mean(), values)
