"""The selection of an analog burst's states, packing, precoders and combiner."""

from dataclasses import replace
from functools import partial
from typing import Literal, Protocol

import numpy as np

from hil.arrays import Complexes, Floats, Ints
from hil.link import LinkInfo, Sounding
from hil.schemes.planning.objectives import Objective, can_justify_double_air_time, compute_cost
from hil.schemes.planning.transceiver_plan import NOISE_FRACTION_BY_PACKING, ResolvedPacking, TransceiverPlan
from hil.schemes.uplink.context import RoundContext, get_antenna_gains, select_rows, select_state_columns
from hil.schemes.uplink.state_selection import get_undetected_mask

Packing = Literal["real", "iq", "auto"]


class Precoding(Protocol):
    """The methods that distinguish one analog scheme from another. `AnalogScheme` documents them."""

    def phases(self, info: LinkInfo) -> int: ...

    def most_phases(self, info: LinkInfo) -> int: ...

    def choose(self, gains: Complexes, max_power: Floats, noise_power: float, weights: Floats, phases: int) -> Ints: ...

    def precode(
        self, gains: Complexes, max_power: Floats, noise_power: float, weights: Floats
    ) -> tuple[Complexes, Complexes, Floats]: ...


class TransceiverPlanner:
    """Plans bursts that minimize the cost of `objective`, and caches the latest plan.

    A subclass may override `create_packed_plan`, `select_states` and `select_columns`.
    """

    def __init__(self, precoding: Precoding, objective: Objective, packing: Packing, tolerance_db: float) -> None:
        self.objective = objective
        self.latest_plan: TransceiverPlan | None = None
        self._precoding, self._tolerance_db = precoding, tolerance_db
        self._packing: Packing = packing
        self._plan_cache_key: tuple[bytes, ...] = ()

    def get_plan(self, context: RoundContext, sounding: Sounding) -> TransceiverPlan:
        """Return the plan for `sounding`, which is `latest_plan` again if no input has changed."""
        noise_parameters = np.array([sounding.noise_power, sounding.distortion, self.objective.noise_weight])
        inputs = (
            sounding.states,
            sounding.gains,
            sounding.angle_variance_rad2,
            noise_parameters,
            context.senders,
            context.weights,
            context.info.max_power,
        )
        cache_key = tuple(array.tobytes() for array in inputs)
        if self.latest_plan is None or cache_key != self._plan_cache_key:
            self.latest_plan, self._plan_cache_key = self._create_plan(context, sounding), cache_key
        return self.latest_plan

    def invalidate_plan(self) -> None:
        """Make the next `get_plan` create a plan, after a change of the scheme's own state."""
        self._plan_cache_key = ()

    def _create_plan(self, context: RoundContext, sounding: Sounding) -> TransceiverPlan:
        def create_plan(packing: ResolvedPacking) -> TransceiverPlan:
            return self.objective.normalize_plan(self.create_packed_plan(packing, context, sounding), context.weights)

        if self._packing != "auto":
            return create_plan(self._packing)
        return self.objective.select_packing(create_plan, context.weights, self._tolerance_db)

    def create_packed_plan(
        self, packing: ResolvedPacking, context: RoundContext, sounding: Sounding
    ) -> TransceiverPlan:
        """Return the plan with `packing`, before the objective scales it, and without its unused phases."""
        gains = sounding.gains[context.senders]
        solution = self._precoding.precode(
            gains, context.max_power, self.compute_weighted_noise(packing, context, sounding), context.weights
        )
        plan = TransceiverPlan.from_sounding(packing, context, sounding, gains, solution)
        used_mask = plan.combiner != 0
        if used_mask.all() or not used_mask.any():
            return plan
        return replace(
            plan,
            states=plan.states[used_mask],
            gains=gains[:, used_mask],
            precoders=plan.precoders[:, used_mask],
            combiner=plan.combiner[used_mask],
        )

    def select_states(self, sounded_context: RoundContext, length: int, survey: Sounding) -> Ints:
        """Return the best columns of `survey` for updates of `length` values, adding phases while the cost falls."""
        info, objective, weights = sounded_context.info, self.objective, sounded_context.weights
        noise_power = self.compute_weighted_noise("real" if self._packing == "real" else "iq", sounded_context, survey)
        sender_survey = select_rows(survey, sounded_context.senders)
        detected_mask = ~get_undetected_mask(sender_survey) | get_undetected_mask(sender_survey).all()
        select_states = partial(
            self.select_columns,
            get_antenna_gains(sender_survey)[detected_mask],
            sounded_context.max_power[detected_mask],
            noise_power,
            weights[detected_mask],
        )
        predict_plan = partial(self.predict_plan, sounded_context, survey)
        best_columns = select_states(self._precoding.phases(info))
        for phase_count in range(
            self._precoding.phases(info) + 1, min(self._precoding.most_phases(info), len(survey.states)) + 1
        ):
            if not can_justify_double_air_time(objective, current_plan := predict_plan(best_columns), weights):
                break
            if compute_cost(
                objective, predict_plan(extended_columns := select_states(phase_count)), weights
            ) >= compute_cost(objective, current_plan, weights):
                break
            best_columns = extended_columns
        return best_columns

    def select_columns(
        self, gains: Complexes, max_power: Floats, noise_power: float, weights: Floats, phase_count: int
    ) -> Ints:
        """Call `choose` for `gains` of shape (devices, states, antennas)."""
        return self._precoding.choose(gains[:, :, 0], max_power, noise_power, weights, phase_count)

    def predict_plan(self, sounded_context: RoundContext, survey: Sounding, columns: Ints) -> TransceiverPlan:
        """Return the plan for `columns` of `survey`, assuming that their longer sounding has no estimation error."""
        return self._create_plan(
            sounded_context, replace(select_state_columns(survey, columns), gain_variance=0 * survey.gain_variance)
        )

    def compute_weighted_noise(self, packing: ResolvedPacking, context: RoundContext, sounding: Sounding) -> float:
        """Return the noise variance of one value, times the objective's noise weight."""
        return (
            sounding.noise_power * context.turn_count * NOISE_FRACTION_BY_PACKING[packing] * self.objective.noise_weight
        )
