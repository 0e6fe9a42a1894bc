"""The base class of analog over-the-air schemes: the order of channel estimation, planning and retransmission."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from hil.arrays import Complexes, Floats, Ints
from hil.errors import InputError
from hil.link import Cost, LinkInfo, Metrics, Scaling, Sounding, State
from hil.metrics import Metric
from hil.schemes.base import Aggregate, NoiseBudget, NoiseReport, count_participants
from hil.schemes.csi.adaptive import AdaptivePilots
from hil.schemes.csi.fixed import FixedPilots
from hil.schemes.csi.source import CsiRequest, CsiSource
from hil.schemes.planning.burst_limiter import BurstLimiter
from hil.schemes.planning.noise_control import measure_imbalance
from hil.schemes.planning.objectives import OBJECTIVES, Objective
from hil.schemes.planning.transceiver_plan import TransceiverPlan
from hil.schemes.planning.transceiver_planner import Packing, TransceiverPlanner
from hil.schemes.quality.burst_quality import AnalogTransmission, assess_analog_burst
from hil.schemes.resending import Attempt, despite_outages, send_with_retries
from hil.schemes.split import SplitScheme
from hil.schemes.uplink.analog_encoder import AnalogEncoder, ClippedEncoder
from hil.schemes.uplink.context import RoundContext, select_rows
from hil.schemes.uplink.interface import Uplink, UplinkGrant
from hil.schemes.uplink.state_selection import (
    STATES,
    SURVEY_REPEAT_COUNT,
    ChannelEstimator,
    RepeatCount,
    StateSettings,
    compute_gains_db,
    extract_masks,
)
from hil.updates import Standardization, Updates, UpdateStatistics

PACKING = Metric("packing")

MAX_RADIO_STATE_COUNT = 16
"""The maximum number of candidate states for training on radios, where each costs a switch and a frame at any SNR."""
SEARCH_FACTOR_THRESHOLDS = (2.0, 8.0)
"""States are selected anew when a budget's `noise_weight_factor` first falls below each of these. Not fitted.

States that were selected for a high noise weight may leave weak devices in deep fades.
"""
MAX_COMPRESSED_RADIO_STATE_COUNT = 4
"""The same for compressed rows, whose round takes one frame: a survey of 16 states would cost 60 rounds."""


class AnalogSettings(StateSettings):
    objective: Literal["learning", "mse"] = "learning"
    packing: Packing = "auto"
    pilot_repeats: RepeatCount | Literal["auto"] = "auto"
    tolerance_db: float = Field(-15.0, le=0)


class AnalogScheme(SplitScheme):
    """An analog `SplitScheme`. A subclass defines `phases`, `choose` and `precode`.

    Attributes:
        settings_model: Validates the keys. A subclass may extend `AnalogSettings`.
        settings: The validated keys, as an instance of `settings_model`.
        sum_defaults: Single sums default to the objective `mse` and the packing `real`.
        burst_limiter: Lowers the power of each burst, if a privacy mechanism has set it before the first round.
    """

    settings_model: ClassVar[type[AnalogSettings]] = AnalogSettings
    settings: AnalogSettings
    sum_defaults: ClassVar[Mapping[str, Any]] = {"objective": "mse", "packing": "real"}

    def __init__(self, settings: AnalogSettings) -> None:
        super().__init__(settings)
        self._objective = OBJECTIVES[settings.objective]()
        self.burst_limiter: BurstLimiter | None = None
        self._csi: CsiSource | None = None
        """It depends on the link, so it is created in the first round."""
        self._stored_csi_state: State = {}
        self._max_radio_state_count = MAX_RADIO_STATE_COUNT
        self._search_level: int | None = None
        """The lowest number of `SEARCH_FACTOR_THRESHOLDS` that a budget has exceeded, or None before any budget."""
        self._default_settings: dict[str, Any] = {}
        """The defaults with which the run began, where they differ from those of `settings_model`."""
        self._planner: TransceiverPlanner | None = None
        """Created in the first round, since `restore` may change the settings and the objective."""

    @abstractmethod
    def phases(self, info: LinkInfo) -> int:
        """Return the minimum number of phases in a burst on the link that `info` describes."""

    def most_phases(self, info: LinkInfo) -> int:
        """Return the maximum number of phases for `info`. Those beyond `phases` must lower the total cost."""
        return self.phases(info)

    @abstractmethod
    def choose(self, gains: Complexes, max_power: Floats, noise_power: float, weights: Floats, phases: int) -> Ints:
        """Return the indices of the best columns of `gains` for a burst of `phases` phases.

        Args:
            gains: The gains in the candidate states, (devices, states).
            max_power: The linear power budgets, (devices,).
            noise_power: The noise variance of one value, times the objective's noise weight.
            weights: The intended weights, (devices,).
            phases: The number of phases.
        """

    @abstractmethod
    def precode(
        self, gains: Complexes, max_power: Floats, noise_power: float, weights: Floats
    ) -> tuple[Complexes, Complexes, Floats]:
        """Return the precoders, (senders, phases), the combiner, (phases,), and their target weights, (senders,).

        Args:
            gains: The gains in the selected states, (senders, phases).
            max_power: As in `choose`.
            noise_power: As in `choose`.
            weights: As in `choose`.
        """

    def diversity(self, info: LinkInfo) -> tuple[int, int]:
        """Return the numbers of antennas and of carriers of `info` that the scheme uses."""
        return 1, 1

    def check(self, info: LinkInfo) -> None:
        self.settings.check_states(self.phases(info), info, self.diversity(info)[1])

    def set_noise_budget(self, budget: NoiseBudget | None) -> None:
        self._objective.set_noise_budget(budget)
        self._max_radio_state_count = MAX_COMPRESSED_RADIO_STATE_COUNT if budget else MAX_RADIO_STATE_COUNT
        if budget:
            level = sum(budget.noise_weight_factor > threshold for threshold in SEARCH_FACTOR_THRESHOLDS)
            if self._search_level is None:
                self._search_level = level
            elif level < self._search_level and self._objective.saves_air_time:
                self._csi, self._stored_csi_state, self._search_level = None, {}, level

    def create_planner(self, objective: Objective) -> TransceiverPlanner:
        """Return the planner that calls `choose` and `precode` under `objective`."""
        return TransceiverPlanner(self, objective, self.settings.packing, self.settings.tolerance_db)

    def create_subcarrier_planner(self, objective: Objective, info: LinkInfo) -> TransceiverPlanner:
        """Return the planner for `objective` on the subcarriers of `info`. `supports_subcarriers` requires it."""
        raise InputError(f"{type(self).__name__} has no create_subcarrier_planner; set bench.subcarriers to 1")

    def _create_link_planner(self, info: LinkInfo) -> TransceiverPlanner:
        if info.subcarriers == 1:
            return self.create_planner(self._objective)
        return self.create_subcarrier_planner(self._objective, info)

    def create_encoder(self, updates: Updates) -> AnalogEncoder | ClippedEncoder:
        return ClippedEncoder(updates, self.burst_limiter.clip_norm) if self.burst_limiter else AnalogEncoder(updates)

    def estimate_mean(self, uplink: Uplink, weights: Floats, rng: np.random.Generator) -> Aggregate:
        context = RoundContext(uplink, uplink.senders, weights, rng, *self.diversity(uplink.info))
        self._csi = csi = self._csi or self._create_csi_source(uplink.info)
        self._planner = planner = self._planner or self._create_link_planner(uplink.info)
        context = replace(context, sounds_idle_devices=csi.needs_idle_devices(context))
        self._objective.begin_round(uplink.length)
        run_round = partial(self._run_round, uplink, context, uplink.collect_statistics(), csi, planner)
        return despite_outages(run_round, uplink, csi.request_sounding)

    def _run_round(
        self,
        uplink: Uplink,
        context: RoundContext,
        statistics: UpdateStatistics,
        csi: CsiSource,
        planner: TransceiverPlanner,
    ) -> Aggregate:
        weights, previous_plan = context.weights, planner.latest_plan
        outcome = send_with_retries(self._generate_attempts(uplink, context, statistics, csi, planner))
        sounding, plan, standardization, variances, reception, effective_weights = outcome.result
        estimate = _create_scaling(plan, standardization).apply(reception.values)
        if not outcome.skipped and self._controls_noise:
            self._objective.record_round(plan, standardization.scale**2, estimate)
        arriving_weight = effective_weights * csi.compute_reliability(plan) / weights
        predicted_mse = plan.compute_mse(weights, variances) + plan.compute_ageing_error(reception, variances)
        return Aggregate(
            estimate=estimate,
            cost=outcome.cost,
            participants=count_participants(arriving_weight),
            predicted_error=predicted_mse * standardization.scale**2,
            metrics={
                PACKING: plan.packing,
                STATES: extract_masks(plan.states[plan.phase_starts]),
                **plan.metrics,
                **reception.metrics,
                **outcome.metrics,
            },
            snapshot={} if planner.latest_plan is previous_plan else _create_snapshot(context, sounding, plan, csi),
            arriving_weight=arriving_weight,
            fault=outcome.fault,
            skipped=outcome.skipped,
            noise_report=NoiseReport(
                standardization.scale**2,
                float(plan.target_weights.sum()),
                measure_imbalance(variances, weights, plan.target_weights),
            ),
        )

    def state(self) -> State:
        csi = self._csi.get_state() if self._csi else self._stored_csi_state
        state = {"csi": csi, "objective": self._objective.get_state(), "default_settings": self._default_settings}
        return state | ({} if self._search_level is None else {"search_level": self._search_level})

    def restore(self, state: State) -> None:
        self._csi, self._stored_csi_state, self._default_settings = (
            None,
            state.get("csi", {}),
            state.get("default_settings", {}),
        )
        self._search_level = state.get("search_level")
        model = type(self.settings)
        if defaults := {key: value for key, value in self._default_settings.items() if key in model.model_fields}:
            self.settings = model.model_validate(defaults | self.settings.model_dump(exclude_unset=True))
        self._objective, self._planner = OBJECTIVES[self.settings.objective](), None
        if objective_state := state.get("objective"):
            self._objective.restore(objective_state)

    @property
    def _controls_noise(self) -> bool:
        return not (self.burst_limiter and self.burst_limiter.has_lowered_power)

    def _create_csi_source(self, info: LinkInfo) -> CsiSource:
        settings = self.settings
        csi: CsiSource
        if settings.pilot_repeats != "auto":
            detects_gain_changes = self._objective.saves_air_time and not info.holds_gains
            csi = FixedPilots(
                ChannelEstimator(settings, settings.pilot_repeats), detects_gain_changes=detects_gain_changes
            )
        elif info.holds_gains:  # The link stabilizes the last sounded gains, and its shortest sounding is long.
            if self._objective.saves_air_time:
                max_state_count = min(settings.max_sounded_states, max(self._max_radio_state_count, self.phases(info)))
                settings = settings.model_copy(update={"max_sounded_states": max_state_count})
            csi = FixedPilots(ChannelEstimator(settings, SURVEY_REPEAT_COUNT))
        else:
            csi = AdaptivePilots(settings)
        if self._stored_csi_state:
            csi.restore(self._stored_csi_state)
        return csi

    def _generate_attempts(
        self,
        uplink: Uplink,
        context: RoundContext,
        statistics: UpdateStatistics,
        csi: CsiSource,
        planner: TransceiverPlanner,
    ) -> Iterator[Attempt[AnalogTransmission]]:
        sounded_context, resend_cost = context.extend_to_sounded_devices(), Cost()
        select_states = partial(planner.select_states, sounded_context, uplink.length)
        create_plan = partial(planner.get_plan, sounded_context)
        request = CsiRequest(
            sounded_context, self._objective, uplink.length, self.phases(uplink.info), select_states, create_plan
        )
        while True:
            sounding, cost = csi.estimate_channel(request)
            plan = planner.get_plan(context, sounding)
            if self.burst_limiter:
                plan, limiter_cost = self.burst_limiter.limit_plan(plan, uplink)
                cost += limiter_cost
            if self._controls_noise:
                plan = self._objective.limit_noise(plan)
            standardization = statistics.fit_standardization(plan.precoders.any(axis=1))
            grant = UplinkGrant(plan.packing, uplink.senders, plan.states, plan.precoders, standardization)
            reception = uplink.request_burst(grant, plan.combiner, plan.beams, _create_scaling(plan, standardization))
            variances = statistics.compute_standardized_powers(standardization)
            transmission = AnalogTransmission(
                sounding, plan, standardization, variances, reception, plan.estimate_effective_weights(reception)
            )
            quality = assess_analog_burst(context, transmission, self.settings.tolerance_db)
            csi.observe_burst(context, plan, reception)
            if quality.fault:
                csi.request_sounding()
            yield Attempt(transmission, cost + reception.cost + resend_cost, quality)
            if self.burst_limiter and not self.burst_limiter.can_send_burst():
                return
            resend_cost = Cost(resends=1)


def _create_snapshot(context: RoundContext, sounding: Sounding, plan: TransceiverPlan, csi: CsiSource) -> Metrics:
    devices = context.sounded_devices
    device_gains_db = np.full((context.info.devices, len(sounding.states)), None)
    device_gains_db[devices] = compute_gains_db(select_rows(sounding, devices))
    return {
        "candidates": csi.candidate_gains,
        "states": extract_masks(sounding.states),
        "gains_db": device_gains_db.tolist(),
        "senders": context.senders.tolist(),
        "sent_states": extract_masks(plan.states[plan.phase_starts]),
        "powers": np.add.reduceat(np.abs(plan.precoders) ** 2, plan.phase_starts, axis=1).tolist(),
        "budgets": context.max_power.tolist(),
    }


def _create_scaling(plan: TransceiverPlan, standardization: Standardization) -> Scaling:
    return Scaling(standardization.scale, float(plan.target_weights.sum()) * standardization.offset)
