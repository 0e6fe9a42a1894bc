"""The planning objectives of analog schemes: minimum MSE of one sum, or training progress per air time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from hil.arrays import Floats
from hil.link import State
from hil.schemes.base import NoiseBudget
from hil.schemes.planning.noise_control import MAX_LIMIT, MIN_LIMIT, NoiseController
from hil.schemes.planning.transceiver_plan import ResolvedPacking, TransceiverPlan
from hil.serialization import from_stored, to_stored

MAX_IQ_ERROR_RATIO = 2.5
"""For minimum MSE, I/Q may have this multiple of real packing's error: twice the noise, and 1 dB for phase errors."""
MIN_NOISE_WEIGHT = 0.003
"""Fitted to the accuracy on MNIST in cells, with two labels on each device."""
MIN_KNEE = 2.0
KNEE_TIMES_MAX_LIMIT = 8.0
"""The noise weight rises once the noise limit is below a knee, and reaches 1 at the lowest limit.

`MIN_KNEE` is fitted to MNIST in cells. Short updates have a low `max_limit`, and train faster if weak devices lose
weight than if the whole sum is scaled down. Their higher knee is fitted to a small classifier with batch norm.
"""
DOUBLING_ERROR = 0.018
"""The error that costs as much accuracy as halving the number of rounds. Fitted to training on MNIST."""
ANGLE_ERROR_MARGIN = 0.1
"""I/Q is selected only if its phase errors are below this fraction of the tolerance, to avoid retransmissions."""


@dataclass
class Objective(ABC):
    """Errors are for uncorrelated rows of unit variance, against the sum with the given weights, (senders,)."""

    saves_air_time: ClassVar[bool]
    """Whether a larger error is accepted where that saves air time."""

    @property
    def noise_weight(self) -> float:
        """The factor on the noise power in the MSE that plans minimize."""
        return 1.0

    def set_noise_budget(self, budget: NoiseBudget | None) -> None:  # noqa: B027
        """Follow `budget` instead of the objective's own noise control, unless it is None."""

    def begin_round(self, length: int) -> None:  # noqa: B027
        """Prepare to plan for updates of `length` values."""

    def record_round(self, plan: TransceiverPlan, variance: float, estimate: Floats) -> None:  # noqa: B027
        """Record a round whose `estimate` was used. `variance` is that of its largest update."""

    def get_state(self) -> State:
        """Return everything that later rounds depend on, for checkpoints."""
        return {}

    def restore(self, state: State) -> None:  # noqa: B027
        """Restore what `get_state` returned."""

    def normalize_plan(self, plan: TransceiverPlan, weights: Floats) -> TransceiverPlan:
        """Return `plan` with its combiner scaled for the intended `weights`, (senders,)."""
        return plan

    def limit_noise(self, plan: TransceiverPlan) -> TransceiverPlan:
        """Return `plan` as it is sent. States, packing and pilots are selected for the plan before this step."""
        return plan

    @abstractmethod
    def compute_error(self, plan: TransceiverPlan, weights: Floats) -> float:
        """Return the error of `plan` that the objective minimizes."""

    @abstractmethod
    def compute_error_cost(self, error: float, total_error: float) -> float:
        """Return the fraction of the air time that is equivalent to removing `error` from `total_error`."""

    @abstractmethod
    def select_packing(
        self, create_plan: Callable[[ResolvedPacking], TransceiverPlan], weights: Floats, tolerance_db: float
    ) -> TransceiverPlan:
        """Return the plan for `packing: auto`. `create_plan` maps a packing to its plan."""


@dataclass
class MseObjective(Objective):
    """The mirror paper's objective. At a low SNR it attenuates the sum, and gives weak devices almost no weight."""

    saves_air_time = False

    def compute_error(self, plan: TransceiverPlan, weights: Floats) -> float:
        return plan.compute_mse(weights)

    def compute_error_cost(self, error: float, total_error: float) -> float:
        return error / total_error if error else 0.0

    def select_packing(
        self, create_plan: Callable[[ResolvedPacking], TransceiverPlan], weights: Floats, tolerance_db: float
    ) -> TransceiverPlan:
        real_plan, iq_plan = create_plan("real"), create_plan("iq")
        return (
            iq_plan
            if iq_plan.compute_mse(iq_plan.target_weights)
            <= MAX_IQ_ERROR_RATIO * real_plan.compute_mse(real_plan.target_weights)
            else real_plan
        )


@dataclass
class LearningObjective(Objective):
    """Noise averages out over the rounds, but misalignment of the weights accumulates.

    Over R rounds the error is `R^2 bias^2 + R noise`, so noise has a low weight. But noise stays in the model and makes
    later updates larger, so `controller` limits it. A lower limit raises the noise weight and scales the sum down.
    """

    saves_air_time = True

    controller: NoiseController = field(default_factory=NoiseController)
    external_budget: NoiseBudget | None = None
    """It replaces `controller` while the rows are compressed."""

    def set_noise_budget(self, budget: NoiseBudget | None) -> None:
        self.external_budget = budget

    def _get_budget(self) -> NoiseBudget:
        return self.external_budget or NoiseBudget(self.controller.limit, self.controller.max_limit, 1.0)

    def get_state(self) -> State:
        return {"controller": to_stored(self.controller)}

    def restore(self, state: State) -> None:
        self.controller = from_stored(NoiseController, state["controller"])

    @property
    def noise_weight(self) -> float:
        budget = self._get_budget()
        knee = max(KNEE_TIMES_MAX_LIMIT / budget.max_limit, MIN_KNEE)
        fraction = max(math.log(knee / budget.limit) / math.log(knee / MIN_LIMIT), 0)
        octaves = -fraction * math.log2(MIN_NOISE_WEIGHT) + math.log2(budget.noise_weight_factor)
        # In steps of a factor of 1.4, so that a plan serves many rounds.
        return float(min(MIN_NOISE_WEIGHT * 2 ** (round(2 * octaves) / 2), 1))

    def begin_round(self, length: int) -> None:
        self.controller.clip_limit(length)

    def record_round(self, plan: TransceiverPlan, variance: float, estimate: Floats) -> None:
        if not self.external_budget:
            self.controller.update_limit(estimate, variance, float(plan.target_weights.sum()))

    def limit_noise(self, plan: TransceiverPlan) -> TransceiverPlan:
        """Scale the sum down until its noise meets the limit, which has the effect of a smaller server step."""
        budget = self._get_budget()
        if plan.noise_variance <= (limit := budget.limit / budget.gain):
            return plan
        scale = math.sqrt(limit / plan.noise_variance)
        return replace(plan, combiner=plan.combiner * scale, target_weights=plan.target_weights * scale)

    def normalize_plan(self, plan: TransceiverPlan, weights: Floats) -> TransceiverPlan:
        """Scale the effective weights to the sum of `weights`, since a smaller sum would be a smaller step."""
        planned_weights, noise_variance = plan.planned_weights.real, plan.noise_variance
        if planned_weights.sum() <= 0:
            return replace(plan, target_weights=np.zeros(len(weights)))
        scale = min(weights.sum() / planned_weights.sum(), max(math.sqrt(MAX_LIMIT / noise_variance), 1))
        return replace(plan, combiner=plan.combiner * scale, target_weights=planned_weights * scale)

    def compute_error(self, plan: TransceiverPlan, weights: Floats) -> float:
        """In I/Q, half of an estimation error leaks between the two axes, which is weighted like noise."""
        leakage = plan.compute_csi_errors().sum() / 2 if plan.packing == "iq" else 0.0
        misalignment = float(plan.compute_misalignment(weights).sum() - leakage)
        return misalignment + self.noise_weight * (plan.compute_mse(weights) - misalignment)

    def compute_error_cost(self, error: float, total_error: float) -> float:
        return math.log(2) * error / DOUBLING_ERROR

    def select_packing(
        self, create_plan: Callable[[ResolvedPacking], TransceiverPlan], weights: Floats, tolerance_db: float
    ) -> TransceiverPlan:
        iq_plan = create_plan("iq")
        tolerated_error = max(10 ** (tolerance_db / 10) * (weights @ weights), iq_plan.noise_variance)
        if iq_plan.compute_angle_errors().sum() > ANGLE_ERROR_MARGIN * tolerated_error:
            return create_plan("real")
        if not can_justify_double_air_time(self, iq_plan, weights):
            return iq_plan
        return min(iq_plan, create_plan("real"), key=lambda design: compute_cost(self, design, weights))


def compute_cost(objective: Objective, plan: TransceiverPlan, weights: Floats) -> float:
    """Return the logarithm of the air time of `plan` per value, plus its error cost. Lower is better."""
    error = objective.compute_error(plan, weights)
    return math.log(plan.symbols_per_value) + objective.compute_error_cost(error, error)


def can_justify_double_air_time(objective: Objective, plan: TransceiverPlan, weights: Floats) -> bool:
    """Return whether the error cost of `plan` exceeds log(2), the cost of doubling its air time."""
    return compute_cost(objective, plan, weights) > math.log(2 * plan.symbols_per_value)


OBJECTIVES: dict[str, type[Objective]] = {"learning": LearningObjective, "mse": MseObjective}
