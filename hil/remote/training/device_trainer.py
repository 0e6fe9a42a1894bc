"""Answers a server's training tasks on one device, and keeps the device's state consistent with the server's round."""

from dataclasses import dataclass
from pathlib import Path

from hil.errors import InputError
from hil.learning.settings import DataSettings
from hil.link import State
from hil.remote.device import Device
from hil.remote.messages import Task
from hil.remote.training.device import DeviceFederation
from hil.remote.training.messages import RunDescription, TrainingTask, decode_message
from hil.remote.training.round_states import RoundStates
from hil.remote.training.settings import merge_training_settings


@dataclass
class _ActiveRun:
    federation: DeviceFederation
    round_states: RoundStates
    state_round: int | None = None
    """The round after which the state in memory was committed, or None if it must be loaded again."""


class DeviceTrainer:
    """Trains `model` on `data`, which come from the device's own file, and keeps its states in `state_directory`."""

    def __init__(self, device: Device, model: str, data: DataSettings, state_directory: Path) -> None:
        self._device, self._model, self._data, self._state_directory = device, model, data, state_directory
        self._active_run: _ActiveRun | None = None

    def execute_task(self, task: Task) -> bool:
        """Train, send the update over the air, and return whether the server used it.

        Raises:
            InputError: If the task is malformed or does not fit the device's file, or if training diverges.
        """
        device, message = self._device, decode_message(TrainingTask, task.payload)
        if device.index >= len(message.content.last_used_rounds):
            raise InputError(f"the server's task does not include device {device.index}")
        if not self._active_run or self._active_run.federation.run != message.content.run:
            self._active_run = None  # Releases the previous run's data first.
            self._active_run = self._start_run(message.content.run)
        run, last_used_round = self._active_run, message.content.last_used_rounds[device.index]
        if run.state_round != last_used_round:
            state = run.round_states.roll_back(last_used_round) or {"memory": {}, "transforms": {}}
            run.federation.restore_memory(state["memory"])
            device.restore(state["transforms"])
            run.state_round = last_used_round
        update = run.federation.train_task(message, is_private=device.settings.privacy is not None)
        # The state is stored before the outcome is known. If the round does not use it, the next task rolls it back.
        memory, run.state_round = run.federation.commit_memory(), None
        round_index = message.content.round_index

        def save_state(transform_state: State) -> None:
            run.round_states.save_state(round_index, {"memory": memory, "transforms": transform_state})

        if is_used := device.send_update(
            update.values, update.sample_count, update.report, task, save_state=save_state
        ):
            run.state_round = round_index
        return is_used

    def _start_run(self, run: RunDescription) -> _ActiveRun:
        device = self._device
        training = merge_training_settings(run.training, device.settings.training, device.source)
        federation = DeviceFederation(
            self._model, self._data, training, run, device.index, device.source.base_directory
        )
        return _ActiveRun(federation, RoundStates(self._state_directory / run.run_id))
