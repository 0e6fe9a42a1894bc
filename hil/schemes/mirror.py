"""Summation over several mirror states, beams and carriers, so that a device in a fade has other channels."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from hil.arrays import Complexes, Floats, Ints
from hil.errors import InputError
from hil.link import LinkInfo, Metrics
from hil.metrics import Metric
from hil.power import alternating_plan, beam_plan, optimal_plan, select_states, subcarrier_plan
from hil.schemes.analog import AnalogSettings
from hil.schemes.beamforming import Beamforming, BeamformingScheme
from hil.schemes.planning.objectives import OBJECTIVES, Objective
from hil.schemes.planning.subcarrier_plan import SubcarrierPlanner
from hil.schemes.planning.transceiver_planner import TransceiverPlanner
from hil.schemes.uplink.context import RoundContext

MAX_PHASES = 64
MAX_AUTO_PHASES = 2
"""The maximum number of phases for `auto`. A second phase removes most of the error that further ones could."""

PLAN_MSE, LOWER_BOUND = Metric("plan_mse"), Metric("lower_bound")


class MirrorSettings(AnalogSettings):
    phases: Annotated[int, Field(ge=1, le=MAX_PHASES)] | Literal["auto", "best"] | None = "auto"
    """None is the same as `auto`. With a list of `states`, `auto` uses all of them, and `best` selects among them."""
    solver: Literal["optimal", "alternating"] = "optimal"

    @model_validator(mode="before")
    @classmethod
    def _set_default_objective(cls, raw_settings: Any) -> Any:
        """Default to `objective: mse` with `solver: alternating`, since the paper uses both."""
        is_alternating = isinstance(raw_settings, dict) and raw_settings.get("solver") == "alternating"
        return {"objective": "mse"} | raw_settings if is_alternating else raw_settings


class Mirror(BeamformingScheme):
    settings_model = MirrorSettings
    settings: MirrorSettings
    supports_subcarriers = True

    def check(self, info: LinkInfo) -> None:
        super().check(info)
        if info.subcarriers > 1 and self.phases(info) > 1:
            raise InputError(f"scheme.phases: a bench with subcarriers supports 1 phase, not {self.phases(info)}")
        if info.subcarriers > 1 and self.settings.solver != "optimal":
            raise InputError("scheme.solver: a bench with subcarriers supports only optimal")

    def phases(self, info: LinkInfo) -> int:
        settings = self.settings
        if isinstance(settings.phases, int):
            return settings.phases
        if isinstance(settings.states, tuple) and settings.phases != "best":
            return len(settings.states)
        if info.subcarriers > 1:
            return 1
        carrier_count = 1 if info.retune_s else self.diversity(info)[1]
        state_count = len(settings.states if isinstance(settings.states, tuple) else info.states)
        return 1 if OBJECTIVES[settings.objective].saves_air_time else min(MAX_AUTO_PHASES, state_count * carrier_count)

    def diversity(self, info: LinkInfo) -> tuple[int, int]:
        """The paper's alternating solver supports only one antenna and one carrier."""
        return super().diversity(info) if self.settings.solver == "optimal" else (1, 1)

    def most_phases(self, info: LinkInfo) -> int:
        phases, states = self.settings.phases, self.settings.states
        is_adaptive = phases == "best" or (not isinstance(phases, int) and states == "best")
        return MAX_AUTO_PHASES if is_adaptive and info.subcarriers == 1 else self.phases(info)

    def choose(self, gains: Complexes, max_power: Floats, noise_power: float, weights: Floats, phases: int) -> Ints:
        return select_states(gains, phases, max_power, noise_power, weights)

    def precode(
        self, gains: Complexes, max_power: Floats, noise_power: float, weights: Floats
    ) -> tuple[Complexes, Complexes, Floats]:
        solver = optimal_plan if self.settings.solver == "optimal" else alternating_plan
        plan = solver(gains, max_power, noise_power, weights)
        return plan.precoders, plan.combiner, weights

    def create_subcarrier_planner(self, objective: Objective, info: LinkInfo) -> TransceiverPlanner:
        settings = self.settings
        return SubcarrierPlanner(self, _precode_subcarriers, objective, settings.packing, settings.tolerance_db)

    def form_beams(
        self, gains: Complexes, max_power: Floats, noise_power: float, weights: Floats, beams: int
    ) -> Beamforming:
        plan = beam_plan(gains, max_power, noise_power, weights, beams)
        return Beamforming(plan.beams, plan.precoders, weights, {PLAN_MSE: plan.mse, LOWER_BOUND: plan.lower_bound})


def _precode_subcarriers(
    context: RoundContext, gains: Complexes, noise_power: float
) -> tuple[Complexes, Complexes, Metrics]:
    plan = subcarrier_plan(gains, context.max_power, noise_power, context.weights)
    return plan.precoders, plan.combiner, {PLAN_MSE: plan.mse, LOWER_BOUND: plan.lower_bound}
