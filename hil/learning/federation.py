"""The devices of a federated learning run, their data, and the shared model."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hil.arrays import Floats, Ints
from hil.errors import DivergenceError, InputError
from hil.learning.algorithms import Server
from hil.learning.batches import Cohort
from hil.learning.buffers import BufferChanges
from hil.learning.device_state import DeviceStateStore
from hil.learning.exchange import SERVER_KEY, RoundExchange, create_algorithm, read_memory
from hil.learning.local.loop import validate_optimizer_step
from hil.learning.local.optimizers import load_optimizer_class
from hil.learning.local.selection import TrainerSelector
from hil.learning.local.sgd import SgdHyperparameters
from hil.learning.local.stacked.tracer import map_leaves
from hil.learning.local.trainer import GroupResult, TrainingJob
from hil.learning.model.evaluation import EvaluationResult, evaluate_model
from hil.learning.randomness import derive_torch_seed, seed_generators, use_deterministic_kernels
from hil.learning.round_updates import RoundUpdates, UpdateBlock
from hil.learning.settings import DataSettings, TrainingSettings
from hil.learning.user_code import annotate_errors
from hil.learning.workload import ALL_DEVICES, DataAssignment, prepare_workload
from hil.updates import Updates

ASSUMED_RELATIVE_ERROR = 0.01
"""The noise that is assumed for a scheme that predicts no error. It is chosen, not derived: -20 dB."""


@dataclass(frozen=True)
class Contribution:
    """The senders' results of local training in one round."""

    updates: Updates
    """The senders' messages, which for most algorithms are their model updates."""
    weights: Floats
    """Each sender's fraction of all senders' samples: (sender_count,)."""
    training_scores: Floats
    """Each sender's training accuracy, or its training loss if the task has no classes: (sender_count,)."""
    buffer_changes: BufferChanges
    exchange: RoundExchange
    reported_mean_squares: Floats | None = None
    """Replaces `updates.mean_squares()` if the messages stay on remote devices: (sender_count,)."""

    @property
    def buffer_byte_count(self) -> int:
        """The size of the side information that carries all senders' changed buffers."""
        return self.buffer_changes.byte_count

    @property
    def downlink_value_count(self) -> int:
        """The number of values that the server broadcast."""
        return self.exchange.downlink_value_count

    def compute_relative_error(self, arriving_weights: Floats, predicted_error: float | None) -> float:
        """Return `Server.relative_error`: the error power over `sum_k weights[k]^2 mean_squares[k]`.

        Args:
            arriving_weights: The effective weight of each sender in the estimate, (sender_count,).
            predicted_error: The scheme's predicted mean squared error, or None if it has no prediction.
        """
        mean_squares = self.updates.mean_squares() if self.reported_mean_squares is None else self.reported_mean_squares
        if not (reference_power := float(self.weights**2 @ mean_squares)):
            return 0.0
        weight_error = float((arriving_weights - self.weights) ** 2 @ mean_squares)
        if predicted_error is None:
            return ASSUMED_RELATIVE_ERROR + weight_error / reference_power
        return max(predicted_error, weight_error) / reference_power


class Federation:
    """The learning side of a run. `train` returns the updates, and `apply` takes any estimate of their mean."""

    def __init__(
        self,
        model: Any,
        data: DataSettings,
        training: TrainingSettings,
        device_count: int,
        seed: int,
        module_directory: Path,
        assignment: DataAssignment = ALL_DEVICES,
    ) -> None:
        """`module_directory` is searched for the modules of a user's model, data, loss and algorithm."""
        _validate_settings(training, device_count)
        self._seed, self._device = seed, torch.device(training.device)
        self.algorithm = create_algorithm(training.algorithm, module_directory)
        self.algorithm.validate_optimizer(training.optimizer)
        self._optimizer_class = load_optimizer_class(training, module_directory)
        if self.algorithm.full_batch:
            training = training.model_copy(update={"local_steps": 1, "local_epochs": None, "batch_size": None})
        self._training = training
        workload = prepare_workload(model, data, training, device_count, seed, module_directory, assignment)
        self._data, self._learner, self.schedule = workload.data, workload.learner, workload.schedule
        self.model, self._weights = self._learner.model, self._learner.parameters.shared
        self._memories = DeviceStateStore()
        self.hides_sample_counts = False
        """Whether all devices count as equal in size, so that no weight or step count reveals a sample count."""
        self._test_samples = workload.test_samples
        with use_deterministic_kernels(self._device):
            if self._optimizer_class:
                job = TrainingJob(
                    [],
                    SgdHyperparameters(training.learning_rate, proximal_mu=self.algorithm.pull),
                    optimizer=self._optimizer_class,
                )
                validate_optimizer_step(self._learner, workload.train_samples, job)
            self._trainer_selector = TrainerSelector(
                self._learner, workload.train_samples, self.schedule, self._find_loop_reason()
            )

    @property
    def parameter_count(self) -> int:
        return self._learner.parameters.count

    @property
    def data_fingerprint(self) -> str:
        """A short digest of the data, which a resumed run compares with the stored one."""
        return self._data.fingerprint

    @property
    def label_names(self) -> tuple[str, ...] | None:
        return self._data.label_names

    @property
    def classifies(self) -> bool:
        return self._learner.task.classifies

    @property
    def trainer(self) -> dict[str, str]:
        """The `name` of the selected trainer and the `reason` for selecting it."""
        trainer = self._trainer_selector.trainer
        return {"name": trainer.name, "reason": trainer.reason}

    def train(self, round_index: int, learning_rate: float, devices: Ints | None = None) -> Contribution:
        """Train each of `devices` that does not drop out, from the shared model. The default is a uniform sample."""
        cohorts = self.schedule.draw_cohorts(round_index, devices)
        senders = np.concatenate([cohort.senders for cohort in cohorts])
        sizes = np.ones_like(self.schedule.sizes) if self.hides_sample_counts else self.schedule.sizes
        mean_steps = sum(len(cohort.senders) * len(cohort.batch_sizes) for cohort in cohorts) / len(senders)
        if self.hides_sample_counts:
            mean_steps = self._training.local_steps
        server = self._create_server(round_index, learning_rate, mean_steps, float(sizes[senders].sum() / sizes.sum()))
        return self._train_cohorts(cohorts, sizes[senders] / sizes[senders].sum(), server)

    def _create_server(
        self, round_index: int, learning_rate: float, mean_steps: float, sample_fraction: float
    ) -> Server:
        memory, momentum = read_memory(self._memories, SERVER_KEY, self._weights), self._training.momentum
        return Server(self._weights, memory, round_index, learning_rate, mean_steps, sample_fraction, momentum)

    def _train_cohorts(
        self,
        cohorts: Sequence[Cohort],
        weights: Floats,
        server: Server,
        broadcast: dict[str, Any] | None = None,
        rng_purpose: str = "dropout",
    ) -> Contribution:
        """Train the senders of `cohorts`, which have `weights` in the mean. `broadcast` is as in `RoundExchange`."""
        settings, algorithm, trainer = self._training, self.algorithm, self._trainer_selector.trainer
        round_index, learning_rate = server.round, server.learning_rate
        senders = np.concatenate([cohort.senders for cohort in cohorts])
        step_counts = {sender: len(cohort.batch_sizes) for cohort in cohorts for sender in cohort.senders.tolist()}
        training_scores: list[Floats] = []
        buffer_changes = BufferChanges(self._learner)

        def generate_messages(groups: Iterator[GroupResult]) -> Iterator[UpdateBlock]:
            for group in groups:
                training_scores.append(group.training_scores)
                buffer_changes.append(len(group.senders), group.buffer_changes)
                yield exchange.compute_messages(group.senders, UpdateBlock(group.segments, settings.clip_norm))

        uses_rng = trainer.uses_rng or algorithm.overrides("message") or algorithm.overrides("broadcast")
        with (
            annotate_errors(f"round {round_index}"),
            self._seed_generators(rng_purpose, round_index) if uses_rng else nullcontext(),
        ):
            exchange = RoundExchange(
                algorithm, server, self._memories, step_counts, settings.downlink_snr_db, self._seed, broadcast
            )
            job = TrainingJob(
                cohorts,
                SgdHyperparameters(learning_rate, settings.momentum, settings.weight_decay or 0.0, algorithm.pull),
                exchange.run_local_step if algorithm.overrides("local_step") else None,
                None if settings.downlink_snr_db is None else exchange.receive_weights,
                self._optimizer_class,
            )
            with use_deterministic_kernels(self._device), np.errstate(all="ignore"):
                updates = RoundUpdates(senders, generate_messages(trainer.train(job)))
        if not (finite_mask := np.isfinite(updates.mean_squares())).all():
            raise DivergenceError(
                f"training diverged in round {round_index}: the update of device {senders[finite_mask.argmin()]} "
                "is not finite; lower training.learning_rate, or look for NaN in the data"
            )
        return Contribution(updates, weights, np.concatenate(training_scores), buffer_changes, exchange)

    def apply(
        self,
        estimate: Floats,
        contribution: Contribution,
        arriving_weight: Floats | None = None,
        predicted_error: float | None = 0.0,
    ) -> None:
        """Apply the server step for `estimate`, and average the buffers with the senders' effective weights.

        `arriving_weight` and `predicted_error` are those of the scheme's `Aggregate`. The defaults mean an exact sum.
        """
        weights = contribution.weights * (1.0 if arriving_weight is None else arriving_weight)
        exchange, parameters = contribution.exchange, self._learner.parameters
        uses_rng = self.algorithm.overrides("server_step")
        with (
            annotate_errors(f"round {exchange.round_index}"),
            self._seed_generators("server", exchange.round_index) if uses_rng else nullcontext(),
        ):
            step = exchange.commit_round(
                torch.asarray(estimate, dtype=self._weights.dtype, device=self._device, copy=uses_rng or None),
                contribution.compute_relative_error(weights, predicted_error),
                contribution.updates.senders[weights != 0],
            )
        self._weights.add_(step, alpha=self._training.server_step)
        parameters.load_shared()
        contribution.buffer_changes.apply_mean(weights)

    def evaluate(self) -> EvaluationResult:
        with annotate_errors("scoring"), self._seed_generators("scoring", 0), use_deterministic_kernels(self._device):
            try:
                return evaluate_model(
                    self._learner, self._test_samples, is_traced=self._trainer_selector.trainer.name == "stacked"
                )
            finally:
                self._learner.reset_model()

    def copy_model_state(self) -> dict[str, Any]:
        """Return a copy of the model's state dict, on the CPU."""
        return dict(move_to_device(torch.device("cpu"), self.model.state_dict(), copy=True))

    def get_state(self) -> dict[str, Any]:
        """Return all state that later rounds depend on. The model's state dict is under `model`."""
        model_state = self.copy_model_state()
        learning_state = {
            "buffers": {name: buffer.clone() for name, buffer in self.model.named_buffers() if name not in model_state},
            "weights": self._weights.clone() if self._learner.parameters.has_lower_precision else None,
        }
        host_state = move_to_device(torch.device("cpu"), learning_state)
        return {"model": model_state, "learning": {"memories": self._memories.get_state(), **host_state}}

    def restore(self, state: dict[str, Any]) -> None:
        parameters, learning_state = self._learner.parameters, move_to_device(self._device, state["learning"])
        try:
            self.model.load_state_dict(state["model"])
        except RuntimeError as error:
            raise InputError(
                f"model: it does not match the model in the checkpoint: {' '.join(str(error).split())}"
            ) from error
        for name, values in learning_state["buffers"].items():
            self.model.get_buffer(name).detach().copy_(values)
        self._memories.restore(learning_state["memories"])
        self._weights.copy_(
            parameters.join(parameters.tensors) if learning_state["weights"] is None else learning_state["weights"]
        )

    def _find_loop_reason(self) -> str | None:
        """Return the reason why a setting requires the loop trainer, or None if none does."""
        if self._optimizer_class:
            return "the optimizer is not plain SGD"
        if self.algorithm.overrides("local_step"):
            return "the algorithm has a local step of its own"
        return None if self._training.downlink_snr_db is None else "each device receives other weights"

    def _seed_generators(self, purpose: str, index: int) -> AbstractContextManager[None]:
        return seed_generators(derive_torch_seed(self._seed, purpose, index), self._device)


def move_to_device(device: torch.device, state: Any, copy: bool = False) -> Any:
    return map_leaves(lambda value: value.detach().to(device, copy=copy) if isinstance(value, Tensor) else value, state)


def _validate_settings(training: TrainingSettings, device_count: int) -> None:
    if training.devices_per_round and training.devices_per_round > device_count:
        raise InputError(
            f"training.devices_per_round: {training.devices_per_round} exceeds bench.devices, {device_count}"
        )
    device = torch.device(training.device)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"training.device: PyTorch finds no {device} on this machine; use cpu")
