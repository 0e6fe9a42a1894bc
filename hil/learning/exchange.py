"""Runs an algorithm's hooks for one round: the broadcast, the local steps, the messages and the server step."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hil.arrays import Ints
from hil.errors import InputError
from hil.learning.algorithms import ALGORITHMS, Algorithm, Device, Server
from hil.learning.algorithms.base import LocalModel, Memory
from hil.learning.arrays import as_array
from hil.learning.device_state import DeviceStateStore, Owner
from hil.learning.model_batch import ModelBatch
from hil.learning.randomness import derive_torch_seed
from hil.learning.round_updates import DenseSegment, UpdateBlock
from hil.learning.user_code import annotate_errors, resolve_object
from hil.settings import Source, parse_settings

SERVER_KEY = "server"
"""The owner of `server.memory` in the store, beside the device indices."""


def create_algorithm(setting: dict[str, Any], module_directory: Path) -> Algorithm:
    """Return the algorithm that `training.algorithm` specifies. `module_directory` is searched for a user's module."""
    raw_settings = dict(setting)
    kind = raw_settings.pop("kind")
    with annotate_errors("training.algorithm"):
        algorithm_class = (
            ALGORITHMS[kind] if isinstance(kind, str) and kind in ALGORITHMS else resolve_object(kind, module_directory)
        )
        if isinstance(algorithm_class, Algorithm):
            raw_settings, algorithm_class = dict(algorithm_class) | raw_settings, type(algorithm_class)
        if not (isinstance(algorithm_class, type) and issubclass(algorithm_class, Algorithm)):
            raise InputError("expected a subclass of hil.learning.algorithms.Algorithm")
    return parse_settings(algorithm_class, raw_settings, Source("training.algorithm", module_directory))


class RoundExchange:
    """One round of an algorithm. Memories change only in `commit_round`, so a skipped round changes no state."""

    def __init__(
        self,
        algorithm: Algorithm,
        server: Server,
        memories: DeviceStateStore,
        step_counts: dict[int, int],
        downlink_snr_db: float | None,
        seed: int,
        broadcast: dict[str, Any] | None = None,
    ) -> None:
        """`step_counts` maps each sender to its number of local steps.

        A remote device passes the `broadcast` that it received.
        """
        self._algorithm, self._server, self._memories, self._step_counts = algorithm, server, memories, step_counts
        self._snr_db, self._seed, self.round_index = downlink_snr_db, seed, server.round
        memories.discard_round()
        self.broadcast = algorithm.broadcast(server) if broadcast is None else broadcast
        self._devices: dict[int, Device] = {}
        self._message_length: int | None = None

    @property
    def downlink_value_count(self) -> int:
        """The number of values in the shared weights and the broadcast tensors."""
        tensors = [value for value in self.broadcast.values() if isinstance(value, Tensor)]
        return len(self._server.weights) + sum(tensor.numel() for tensor in tensors)

    def set_sample_fraction(self, sample_fraction: float) -> None:
        """Correct `Server.share` for the server step, since remote senders are known only after the broadcast."""
        self._server = replace(self._server, share=sample_fraction)

    def receive_weights(self, sender: int) -> Tensor:
        """Return the shared weights as `sender` receives them, with the downlink's noise."""
        return self._apply_downlink(self._server.weights, sender, 0)

    def run_local_step(self, model: LocalModel, batch: ModelBatch, sender: int) -> None:
        self._algorithm.local_step(model, batch, self._get_device(sender))

    def compute_messages(self, senders: Ints, updates: UpdateBlock) -> UpdateBlock:
        """Return the vectors that `senders` transmit, given their `updates`, and stage their memories."""
        if self._algorithm.overrides("message"):
            rows = zip(updates.each_row(), senders.tolist(), strict=True)
            updates = UpdateBlock(
                [
                    DenseSegment(
                        as_array(
                            torch.stack([self._compute_message(torch.as_tensor(row), index) for row, index in rows])
                        )
                    )
                ]
            )
        for sender, device in self._devices.items():
            self._stage_memory(sender, device.memory)
        self._devices.clear()
        return updates

    def commit_round(self, mean: Tensor, relative_error: float, used_devices: Ints) -> Tensor:
        """Return the server step for the estimated `mean` of the messages.

        The memories of the server and of `used_devices` are committed.
        """
        weights = self._server.weights
        step = self._algorithm.server_step(mean, replace(self._server, relative_error=relative_error))
        if not isinstance(step, Tensor) or step.shape != weights.shape:
            raise InputError(f"training.algorithm: server_step must return a vector of {len(weights)} values")
        self._stage_memory(SERVER_KEY, self._server.memory)
        self._memories.commit_round([SERVER_KEY, *used_devices.tolist()])
        return step.detach().to(weights)

    def _stage_memory(self, owner: Owner, memory: Memory) -> None:
        """Stage `memory`, and copy only the entries that may refer to the shared weights, which change in place."""
        weights = self._server.weights
        for name, value in memory.get_stored_entries().items():
            if isinstance(value, list | tuple | dict) or _shares_storage(value, weights):
                memory[name] = copy.deepcopy(value)
        self._memories.stage_state(owner, memory)

    def _compute_message(self, update: Tensor, sender: int) -> Tensor:
        message = self._algorithm.message(update, self._get_device(sender))
        if (
            not isinstance(message, Tensor)
            or message.ndim != 1
            or len(message) != (self._message_length or len(message))
        ):
            raise InputError("training.algorithm: message must return a flat tensor, of one length for all devices")
        self._message_length = len(message)
        return message.detach().to(update.dtype)

    def _get_device(self, sender: int) -> Device:
        if sender not in self._devices:
            server, broadcast = self._server, enumerate(self.broadcast.items(), start=1)
            received = {
                name: self._apply_downlink(value, sender, index) if isinstance(value, Tensor) else value
                for index, (name, value) in broadcast
            }
            memory = read_memory(self._memories, sender, server.weights)
            self._devices[sender] = Device(
                sender,
                memory,
                received,
                server.round,
                server.learning_rate,
                self._step_counts[sender],
                server.steps,
                server.momentum,
            )
        return self._devices[sender]

    def _apply_downlink(self, vector: Tensor, sender: int, vector_index: int) -> Tensor:
        """Return `vector` with noise of power `mean(vector^2) / SNR`, independent for each sender and vector."""
        if self._snr_db is None:
            return vector.clone()
        seed = derive_torch_seed(self._seed, "downlink", self.round_index, sender, vector_index)
        noise = torch.empty_like(vector).normal_(generator=torch.Generator(vector.device).manual_seed(seed))
        return vector + noise * (vector.square().mean() * 10 ** (-self._snr_db / 10)).sqrt()


def read_memory(memories: DeviceStateStore, owner: Owner, weights: Tensor) -> Memory:
    """Return the committed memory of `owner`. New entries have the shape of `weights`."""
    return Memory(weights, memories.read_state(owner).get_stored_entries())


def _shares_storage(value: Any, weights: Tensor) -> bool:
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return False
    return value.untyped_storage().data_ptr() == weights.untyped_storage().data_ptr()
