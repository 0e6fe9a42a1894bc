"""Federated training as a task of the round loop."""

import math
from typing import Any

import numpy as np
import torch

from hil.aggregation.observer import NULL_OBSERVER, RoundObserver
from hil.aggregation.round_result import RoundResult
from hil.aggregation.scores import NMSE_DB, PREDICTED_NMSE_DB
from hil.aggregation.task import TaskReport
from hil.arrays import Floats, Ints
from hil.errors import InputError
from hil.experiments.configuration.experiment import Setup
from hil.experiments.training.divergence import ModelScore, check_final_score
from hil.experiments.training.privacy import hide_statistics, prepare_federation
from hil.learning.federation import Contribution, Federation
from hil.learning.local.stacked.tracer import map_leaves
from hil.learning.model.parameters import as_real
from hil.link import Link, Metrics, State
from hil.metrics import SENDER, Metric
from hil.results.rounds_log import RoundRecord
from hil.serialization import from_stored, to_stored
from hil.updates import Updates

TIME_UNITS = Metric("time_units")
ACCURACY = Metric("accuracy", label="Test accuracy")
LOSS = Metric("loss", label="Test loss")
TURNS = Metric("turns")
LEARNING_RATE = Metric("learning_rate")
TRAIN_ACCURACY = Metric("train_accuracy", (SENDER,), label="Training accuracy")
TRAIN_LOSS = Metric("train_loss", (SENDER,), label="Training loss")
EMPTY_SCORES: RoundRecord = dict.fromkeys((ACCURACY, LOSS, NMSE_DB, PREDICTED_NMSE_DB))


def _create_federation(setup: Setup, link: Link) -> Federation:
    """Return the federation that trains in this process or, on a remote bench, on the devices' computers."""
    experiment = setup.experiment
    workload = (experiment.model, experiment.data, experiment.training)
    if link.info.fleet is None:
        return Federation(*workload, link.info.devices, experiment.seed, setup.source.base_directory)
    from hil.remote.training.server import ServerFederation  # It imports ZeroMQ and SciPy's transforms.

    return ServerFederation(link.info.fleet, *workload, experiment.seed, setup.source.base_directory)


class TrainingLoop:
    """The `RoundTask` of a federation, with the round loop that `run_round` advances by one round."""

    def __init__(self, setup: Setup, link: Link) -> None:
        self._experiment = experiment = setup.experiment
        self._link = link
        self._round_loop = setup.create_round_loop(link)
        self.privacy = self._round_loop.privacy
        with setup.annotate_errors():
            self.federation = _create_federation(setup, link)
            self.federation.algorithm.validate_estimate(self._round_loop.pipeline.instead_of_mean)
            if self.privacy:
                prepare_federation(self.federation, experiment.training)
        self.model = self.federation.model
        tensors = enumerate(as_real(tensor) for tensor in self.model.parameters() if tensor.requires_grad)
        self._round_loop.pipeline.layout = tuple((str(index), tuple(tensor.shape)) for index, tensor in tensors)
        self.completed_round_count = 0
        self.snapshot: Metrics = {}
        self._downlink_value_count = 0
        self._pending_round: tuple[Contribution, float] | None = None
        """The contribution and the learning rate, from `compute_updates` until `apply_result`."""
        self._current_score: ModelScore | None = None
        self._initial_score = self.score_model()

    @property
    def metadata(self) -> dict[str, Any]:
        """The entries that the training loop adds to the run's summary."""
        federation = self.federation
        return {
            "parameters": federation.parameter_count,
            "trainer": federation.trainer,
            "label_names": federation.label_names,
            "initial_loss": self._initial_score.loss,
            **(self.privacy.metadata if self.privacy else {}),
        }

    @property
    def privacy_outcome(self) -> dict[str, Any]:
        """The entries that privacy adds to the summary when the run ends. Remote devices report their own."""
        if self.privacy:
            return self.privacy.outcome
        return self._link.info.fleet.privacy_outcome if self._link.info.fleet else {}

    @property
    def data_fingerprint(self) -> str:
        return self.federation.data_fingerprint

    @property
    def time_units(self) -> float:
        """The mirror paper's time axis: (uplink payload symbols + downlink values) / parameter_count."""
        parameter_count = self.federation.parameter_count
        return self._round_loop.total_cost.payload_uses / parameter_count + self._downlink_value_count / parameter_count

    @property
    def progress(self) -> float:
        """The completed fraction of the run."""
        cost = self._round_loop.total_cost
        return self._experiment.compute_progress(
            self.completed_round_count, self.time_units, cost.air_time_s, self._round_loop.elapsed_s, cost.energy
        )

    @property
    def is_finished(self) -> bool:
        return self.progress >= 1 or bool(self.privacy and self.privacy.is_exhausted)

    def run_round(self, observer: RoundObserver = NULL_OBSERVER) -> RoundRecord:
        """Run the next round, and return its record."""
        return self._round_loop.run_round(self.completed_round_count + 1, self, observer).record

    def compute_updates(self, round_index: int, devices: Ints) -> tuple[Updates, Floats]:
        """Train `devices`, and return the updates and the weights of those that did not drop out."""
        learning_rate = self._experiment.training.compute_learning_rate(round_index, self.progress)
        contribution = self.federation.train(round_index, learning_rate, devices)
        if self.privacy:
            contribution = hide_statistics(contribution, self.privacy.settings.clip_norm)
        self._pending_round = contribution, learning_rate
        return contribution.updates, contribution.weights

    def apply_result(self, result: RoundResult) -> TaskReport:
        """Update the model and, every `evaluate_every` rounds, evaluate it."""
        assert self._pending_round is not None
        (contribution, learning_rate), self._pending_round = self._pending_round, None
        experiment, round_index, aggregate = self._experiment, result.round_index, result.aggregate
        if not aggregate.skipped:
            experiment.validate_limits(self._round_loop.total_cost.energy)
            self.federation.apply(
                aggregate.estimate, contribution, aggregate.arriving_weight, aggregate.predicted_error
            )
        self.completed_round_count, self._current_score = round_index, None
        self._downlink_value_count += contribution.downlink_value_count + result.broadcast_value_count
        self.snapshot |= aggregate.snapshot

        round_metrics: RoundRecord = {
            TIME_UNITS: self.time_units,
            **EMPTY_SCORES,
            TURNS: self._link.info.turns(result.updates.senders),
            LEARNING_RATE: learning_rate,
        }
        if self.federation.classifies and not self.privacy:
            round_metrics[TRAIN_ACCURACY] = np.round(contribution.training_scores, 4)
        elif not self.privacy:
            round_metrics[TRAIN_LOSS] = contribution.training_scores
        if round_index % experiment.evaluate_every == 0 or self.is_finished:
            round_metrics[ACCURACY], round_metrics[LOSS], task_metrics = self.federation.evaluate()
            self._current_score = ModelScore(round_metrics[ACCURACY], round_metrics[LOSS])
            # Score the mean of the messages, not the server's step, which a server optimizer may change substantially.
            round_metrics |= task_metrics | result.compute_scores()
        return TaskReport(round_metrics, contribution.buffer_byte_count, self.progress)

    def score_model(self) -> ModelScore:
        """Return the current model's score, which is evaluated at most once."""
        if self._current_score is None:
            scores = self.federation.evaluate()
            self._current_score = ModelScore(scores.accuracy, scores.loss)
        return self._current_score

    def check_divergence(self) -> None:
        """Raise `DivergenceError` if the test loss has diverged. Call it after the last round."""
        check_final_score(
            self.score_model(), self._initial_score, self._compute_zero_output_loss, self.completed_round_count
        )

    def _compute_zero_output_loss(self) -> float:
        """Return the test loss of a model that outputs zeros, or NaN if the user's model or loss rejects that."""

        def zero_tensor(value: Any) -> Any:
            return torch.zeros_like(value) if isinstance(value, torch.Tensor) else value

        try:
            with self.model.register_forward_hook(lambda _, __, outputs: map_leaves(zero_tensor, outputs)):
                return self.federation.evaluate().loss
        except InputError, RuntimeError:
            return math.nan

    def get_state(self) -> State:
        loop_state = {
            "done": self.completed_round_count,
            "snapshot": self.snapshot,
            "downlink_values": self._downlink_value_count,
        }
        loop_state["initial_score"] = to_stored(self._initial_score)
        return loop_state | self.federation.get_state() | self._round_loop.get_state()

    def restore(self, state: State) -> None:
        self.completed_round_count, self.snapshot = state["done"], state["snapshot"]
        self._downlink_value_count = state["downlink_values"]
        if state["initial_score"] is not None:
            self._initial_score = from_stored(ModelScore, state["initial_score"])
        self.restore_model(state)
        self._round_loop.restore(state)

    def restore_model(self, state: State) -> None:
        """Restore only the learning side of `state`, which needs no open bench."""
        self.federation.restore(state)
        self._current_score = None
