"""`pilot_repeats: auto`: adaptive lengths of pilots and state searches, and averaging of soundings over time.

The constants are heuristics.
"""

import math
from copy import deepcopy
from dataclasses import dataclass, field, replace

import numpy as np

from hil.arrays import Floats, Ints
from hil.channel.estimators import MeanPower, average_soundings, estimate_decorrelation, has_gain_changed, shrink_gains
from hil.channel.interference import INTERFERENCE_RATIO
from hil.link import Cost, LinkDownError, Metrics, Reception, Sounding, State
from hil.schemes.csi.archive import GainArchive
from hil.schemes.csi.budget import PilotBudget
from hil.schemes.csi.source import CsiRequest
from hil.schemes.planning.transceiver_plan import TransceiverPlan
from hil.schemes.uplink.context import RoundContext, expand_rows, select_rows
from hil.schemes.uplink.state_selection import (
    RESELECTION_RATIO,
    SELECTED_REPEAT_FACTOR,
    SURVEY_REPEAT_COUNT,
    StateSettings,
    compute_gain_ranges,
)
from hil.serialization import from_stored, stored_keys, to_stored

MIN_REPEAT_COUNT = SURVEY_REPEAT_COUNT * SELECTED_REPEAT_FACTOR
STATIC_HORIZON_ROUNDS = 50
"""A static channel is expected to last this many more rounds, or as many as it has lasted if that is more."""
STALE_DECORRELATION = 0.3
"""Above this decorrelation of the gains, earlier soundings and the selection of states are invalid."""
SEARCH_GROWTH_FACTOR = 4
"""A search is repeated on a static channel once the budget allows this many times as many candidates."""
CHECK_FRACTION = 1 / 8
"""A periodic check for channel changes sends at least this fraction of the target pilot repeats."""
MIN_RECURRING_FRACTION = 0.1
"""If this fraction of the devices sends in a round, each sends about 5 times within `STATIC_HORIZON_ROUNDS`."""


@stored_keys(
    estimate="estimate",
    repeat_count="repeats",
    reference="reference",
    reference_at="reference_at",
    sounded_at="sounded_at",
    candidate_count="searched",
    searched_at="searched_at",
    error_at_selection="error_when_chosen",
    target_repeat_count="wanted_repeats",
    lifetime="memory",
)
@dataclass
class ChannelTrack:
    """The selected states and their estimates. Times are burst counts, and soundings have only the tracked devices."""

    estimate: Sounding
    """The weighted average of the soundings of the selected states."""
    repeat_count: float
    """The number of pilot repeats to which `estimate` is equivalent."""
    reference: Sounding
    """An earlier estimate, against which the channel's drift is measured."""
    reference_at: int
    sounded_at: int
    candidate_count: int
    """The number of candidates from which the states were selected."""
    searched_at: int
    error_at_selection: float = math.inf
    target_repeat_count: float = MIN_REPEAT_COUNT
    lifetime: float = 1.0
    """The number of bursts for which a sounding remains useful."""


@stored_keys(
    burst_count="bursts",
    drift="drift",
    is_sounding_due="due",
    switched_at="switched_at",
    candidate_gains="candidate_gains",
)
@dataclass
class ChannelHistory:
    """Channel statistics that are independent of the selected states."""

    burst_count: int = 0
    drift: float | None = None
    """The gains decorrelate by `(drift bursts)^2`. It is None until two rounds have been compared."""
    is_sounding_due: bool = True
    switched_at: int | None = None
    """The burst count at the last change of the senders, or None if they have not changed."""
    candidate_gains: Metrics = field(default_factory=dict)


class AdaptivePilots:
    """A `CsiSource` whose pilots are short in the first round, and longer once the channel has proved static."""

    def __init__(self, settings: StateSettings) -> None:
        self._settings = settings
        self._candidates = np.empty(0, dtype=int)
        self._mean_power = MeanPower()
        self._history = ChannelHistory()
        self._track: ChannelTrack | None = None
        self._devices: Ints | None = None
        """The devices that `_track` and `_mean_power` have rows for. None means all."""
        self._archive: GainArchive | None = None
        self._sounding_cost = Cost()

    @property
    def candidate_gains(self) -> Metrics:
        return self._history.candidate_gains

    def needs_idle_devices(self, context: RoundContext) -> bool:
        """Return whether all devices recur on a static channel, so that a few soundings of all serve every round.

        That takes less air time than sounding each round's senders, and the selected states then suit all devices.
        """
        have_all_sent = self._devices is None or (self._archive is not None and self._archive.power_weight.all())
        return bool(have_all_sent and self._history.drift == 0 and _are_recurring(context))

    def estimate_channel(self, request: CsiRequest) -> tuple[Sounding, Cost]:
        history, track, self._sounding_cost = self._history, self._track, Cost()
        devices, device_count = request.context.senders, request.context.info.devices
        tracked_devices = np.arange(device_count) if self._devices is None else self._devices
        if track is None:
            self._mean_power = MeanPower()
            track = self._start_track(request)
        elif not np.array_equal(devices, tracked_devices):
            tracked_power = self._mean_power
            try:
                track = self._switch_devices(request, track, tracked_devices)
            except LinkDownError:
                self._mean_power = tracked_power  # The track still has the earlier devices' rows.
                raise
        elif (
            history.is_sounding_due
            or history.burst_count - track.sounded_at >= min(history.burst_count, track.lifetime) / 2
        ):
            track = self._update_track(request, track)
        self._track, history.is_sounding_due = track, False
        self._devices = None if len(devices) == device_count else devices
        return self._compute_mmse_estimate(request, track.estimate, track.repeat_count), self._sounding_cost

    def observe_burst(self, context: RoundContext, plan: TransceiverPlan, reception: Reception) -> None:
        # The MMSE shrinkage of the planned gains at most doubles their error variance.
        variance = reception.gain_variance + 2 * plan.gain_variance
        self._history.is_sounding_due |= has_gain_changed(plan.gains, reception.mean_gains, variance)
        self._history.burst_count += 1

    def request_sounding(self) -> None:
        self._history.is_sounding_due = True

    def compute_reliability(self, plan: TransceiverPlan) -> float:
        """Return 1, because the gains are already linear MMSE estimates."""
        return 1.0

    def get_state(self) -> State:
        state: State = {
            "candidates": self._candidates,
            "power": to_stored(self._mean_power),
            "history": to_stored(self._history),
        }
        state |= {"devices": self._devices, "archive": self._archive and to_stored(self._archive)}
        return state | {"track": self._track and to_stored(self._track)}

    def restore(self, state: State) -> None:
        self._candidates, track = state["candidates"], state["track"]
        self._mean_power, self._history = (
            from_stored(MeanPower, state["power"]),
            from_stored(ChannelHistory, state["history"]),
        )
        self._devices, archive = state["devices"], deepcopy(state["archive"])
        self._archive = archive and from_stored(GainArchive, archive)
        self._track = track and from_stored(ChannelTrack, track)

    def _start_track(self, request: CsiRequest) -> ChannelTrack:
        self._candidates = self._settings.draw_candidates(request.context, request.phase_count)
        # Sound every carrier once, even if no search is justified, because the first may have interference.
        initial_states = self._candidates[
            : request.phase_count * request.context.carrier_count if request.objective.saves_air_time else None
        ]
        if len(initial_states) == request.phase_count:
            track = self._create_track(request, initial_states, MIN_REPEAT_COUNT, request.phase_count)
        else:
            track = self._search_states(request, initial_states, SURVEY_REPEAT_COUNT, MIN_REPEAT_COUNT)
        return self._refine_track(request, track, is_stale=False)

    def _update_track(self, request: CsiRequest, track: ChannelTrack) -> ChannelTrack:
        """Sound the selected states, measure their drift, and average with the estimate unless it is stale."""
        history = self._history
        retention = math.exp((track.sounded_at - history.burst_count) / track.lifetime) if track.lifetime > 1 else 0.0
        missing_repeats = max(
            track.target_repeat_count - retention * track.repeat_count, CHECK_FRACTION * track.target_repeat_count
        )
        sounding, repeat_count = self._sound_states(request, track.estimate.states, missing_repeats)
        if request.context.carrier_count > 1 and sounding.noise_power > INTERFERENCE_RATIO * track.estimate.noise_power:
            self._mean_power = MeanPower()
            return self._start_track(request)
        if np.array_equal(sounding.gains, track.estimate.gains):
            return track
        mean_power = self._mean_power.estimate_power(track.estimate, track.repeat_count)
        is_stale = self._measure_drift(track.reference, sounding, mean_power, history.burst_count - track.reference_at)
        self._merge_sounding(track, sounding, repeat_count, 0.0 if is_stale else retention if history.drift else 1.0)
        return self._refine_track(request, track, is_stale=is_stale)

    def _switch_devices(self, request: CsiRequest, track: ChannelTrack, previous_devices: Ints) -> ChannelTrack:
        """Sound a new set of devices in the selected states, and average with their archived gains unless stale."""
        history, devices, burst_count = self._history, request.context.senders, self._history.burst_count
        archive = self._archive or GainArchive.create_empty(request.context.info.devices)
        archive.store_estimate(previous_devices, track.estimate, track.sounded_at, self._mean_power)
        self._archive, self._mean_power, history.switched_at = archive, archive.get_mean_power(devices), burst_count
        sounding, repeat_count = self._sound_states(request, track.estimate.states, MIN_REPEAT_COUNT)
        if request.context.carrier_count > 1 and sounding.noise_power > INTERFERENCE_RATIO * track.estimate.noise_power:
            self._mean_power = MeanPower()
            return self._start_track(request)
        (archived_sounding, known_mask), estimate, is_stale = archive.get_estimate(devices, sounding), sounding, False
        if known_mask.any():
            ages = burst_count - archive.sounded_at[devices[known_mask]]
            old_sounding, new_sounding = select_rows(archived_sounding, known_mask), select_rows(sounding, known_mask)
            is_stale = self._measure_drift(
                old_sounding,
                new_sounding,
                self._mean_power.estimate_power(sounding, repeat_count)[known_mask],
                float(ages.mean()),
            )
            retention = math.exp(-ages.max() / track.lifetime) if history.drift else 1.0
            if retention and not is_stale and (track.lifetime > 1 or not history.drift):
                estimate = average_soundings(archived_sounding, sounding, retention)
        equivalent_repeats = repeat_count / float(np.mean(estimate.gain_variance / sounding.gain_variance))
        track = replace(track, estimate=estimate, repeat_count=equivalent_repeats, sounded_at=burst_count)
        if request.context.sounds_idle_devices:  # No search so far has served all devices.
            history.switched_at, track.candidate_count = None, 0
        track = self._refine_track(
            request, replace(track, reference=estimate, reference_at=burst_count - 1), is_stale=is_stale
        )
        return replace(track, reference=track.estimate, reference_at=burst_count)

    def _measure_drift(
        self, old_sounding: Sounding, new_sounding: Sounding, mean_power: Floats, elapsed_bursts: float
    ) -> bool:
        """Update the history's `drift` from two soundings, and return whether `old_sounding` is stale."""
        history = self._history
        change, noise_threshold = estimate_decorrelation(old_sounding, new_sounding, mean_power)
        if elapsed_bursts:
            max_drift = math.sqrt(max(change, 0) + noise_threshold) / elapsed_bursts
            has_moved = change > noise_threshold
            history.drift = math.sqrt(change) / elapsed_bursts if has_moved else min(history.drift or 0, max_drift)
        return change > STALE_DECORRELATION and bool(history.drift)

    def _refine_track(self, request: CsiRequest, track: ChannelTrack, *, is_stale: bool) -> ChannelTrack:
        """Search more states and add pilot repeats, as far as the budget justifies their air time."""
        history, initial_repeat_count = self._history, track.repeat_count
        budget, error = self._update_budget(request, track)
        # New states would invalidate the archive, so recurring senders keep the states of a static channel.
        keeps_states = request.objective.saves_air_time and _are_recurring(request.context)
        has_new_senders = history.switched_at == history.burst_count and not keeps_states
        is_degraded = is_stale or (
            (bool(history.drift) or has_new_senders) and error > RESELECTION_RATIO * track.error_at_selection
        )
        if search := self._plan_search(request, track, budget, is_degraded=is_degraded):
            track = self._search_states(request, *search, track.target_repeat_count)
            budget, error = self._update_budget(request, track)
        while _is_measured(track.estimate) and track.target_repeat_count > 1.5 * track.repeat_count:
            self._merge_sounding(
                track,
                *self._sound_states(request, track.estimate.states, track.target_repeat_count - track.repeat_count),
                1.0,
            )
            budget, error = self._update_budget(request, track)
        if (
            is_stale
            or track.reference_at == history.burst_count
            or (not history.drift and track.repeat_count > 4 * initial_repeat_count)
        ):
            track.reference, track.reference_at, track.error_at_selection = track.estimate, history.burst_count, error
        return track

    def _update_budget(self, request: CsiRequest, track: ChannelTrack) -> tuple[PilotBudget, float]:
        """Plan from `track`, update its lifetime and target repeat count, and return the budget and the error."""
        plan, drift = (
            request.create_plan(self._compute_mmse_estimate(request, track.estimate, track.repeat_count)),
            self._history.drift,
        )
        budget = PilotBudget.from_plan(request, plan, len(track.estimate.states), track.repeat_count)
        lifetime = (
            budget.compute_lifetime(drift, MIN_REPEAT_COUNT)
            if drift is not None and _is_measured(track.estimate)
            else 1
        )
        track.lifetime = min(lifetime, self._compute_static_horizon(budget)) if lifetime >= 2 else 1.0
        track.target_repeat_count = budget.compute_repeat_count(min(track.lifetime, self._count_reuses(request, track)))
        return budget, request.compute_error(plan)

    def _plan_search(
        self, request: CsiRequest, track: ChannelTrack, budget: PilotBudget, *, is_degraded: bool
    ) -> tuple[Ints, int] | None:
        """Return the candidates and the pilot repeats of a search, or None if no search is justified.

        `is_degraded` is whether the selected states have faded.
        """
        history, candidates, estimate = self._history, self._candidates, track.estimate
        repeat_count, candidate_count = SURVEY_REPEAT_COUNT, math.inf
        if _is_measured(estimate) and request.objective.saves_air_time:
            repeat_count = max(math.ceil(budget.survey_repeat_count), SURVEY_REPEAT_COUNT)
            horizon = (
                1.0
                if history.drift is None
                else max(1 / max(2 * history.drift, 1 / self._compute_static_horizon(budget)), 1)
            )
            if history.switched_at is not None:  # The states are chosen for the current senders only.
                horizon = min(horizon, max(history.burst_count - history.switched_at, 1))
            if is_degraded:
                horizon = min(horizon, max(history.burst_count - track.searched_at, 1))
            symbols_per_candidate = repeat_count * len(estimate.gains) * request.context.info.pilot_slots_per_state
            candidate_count = budget.compute_search_symbols(horizon) // symbols_per_candidate
        is_wider = candidate_count > SEARCH_GROWTH_FACTOR * track.candidate_count and track.candidate_count < len(
            candidates
        )
        if not (is_degraded or is_wider) or min(candidate_count, len(candidates)) <= request.phase_count:
            return None
        if candidate_count < len(candidates):
            candidates = np.sort(request.context.rng.choice(candidates, int(candidate_count), replace=False))
        return candidates, repeat_count

    def _search_states(
        self, request: CsiRequest, states: Ints, repeat_count: int, selected_repeat_count: float
    ) -> ChannelTrack:
        survey, _ = self._sound_states(request, states, repeat_count, SURVEY_REPEAT_COUNT)
        survey = self._compute_mmse_estimate(request, survey, repeat_count)
        self._history.candidate_gains = compute_gain_ranges(select_rows(survey, request.context.senders))
        # Re-estimate the selected states, because selection biases their gain estimates upward.
        return self._create_track(request, states[request.select_states(survey)], selected_repeat_count, len(states))

    def _create_track(
        self, request: CsiRequest, states: Ints, target_repeat_count: float, candidate_count: int
    ) -> ChannelTrack:
        (sounding, repeat_count), burst_count = (
            self._sound_states(request, states, target_repeat_count),
            self._history.burst_count,
        )
        return ChannelTrack(sounding, repeat_count, sounding, burst_count, burst_count, candidate_count, burst_count)

    def _sound_states(
        self, request: CsiRequest, states: Ints, target_repeat_count: float, min_repeat_count: int = MIN_REPEAT_COUNT
    ) -> tuple[Sounding, int]:
        repeat_count = max(math.ceil(target_repeat_count), min_repeat_count)
        sounding = select_rows(request.context.sound(states, repeat_count), request.context.senders)
        self._mean_power = self._mean_power.with_sounding(sounding, repeat_count)
        self._sounding_cost += sounding.cost
        return sounding, repeat_count

    def _merge_sounding(self, track: ChannelTrack, sounding: Sounding, repeat_count: int, retention: float) -> None:
        retention = retention if _is_measured(sounding) and sounding.epoch == track.estimate.epoch else 0.0
        track.estimate = average_soundings(track.estimate, sounding, retention) if retention else sounding
        track.repeat_count, track.sounded_at = retention * track.repeat_count + repeat_count, self._history.burst_count

    def _compute_mmse_estimate(self, request: CsiRequest, sounding: Sounding, repeat_count: float) -> Sounding:
        """Return the linear MMSE estimate from `sounding`, with a row for each device of the bench."""
        if _is_measured(sounding):
            sounding = shrink_gains(sounding, self._mean_power.estimate_power(sounding, repeat_count))
        return expand_rows(sounding, request.context.senders, request.context.info.devices)

    def _count_reuses(self, request: CsiRequest, track: ChannelTrack) -> float:
        """Return how many rounds a sender's gains are expected to serve before the senders or the states change."""
        history = self._history
        if history.switched_at is None:
            return math.inf
        context = request.context
        sending_fraction = len(context.senders) / context.info.devices
        reuse_count = sending_fraction * min(track.lifetime, history.burst_count) if _are_recurring(context) else 1
        return max(history.burst_count - history.switched_at, reuse_count, 1)

    def _compute_static_horizon(self, budget: PilotBudget) -> float:
        """Return the expected remaining rounds of a static channel. A run with long rounds has fewer of them."""
        return max(STATIC_HORIZON_ROUNDS / max(budget.symbols_per_value, 1), self._history.burst_count, 1)


def _are_recurring(context: RoundContext) -> bool:
    return len(context.senders) >= MIN_RECURRING_FRACTION * context.info.devices


def _is_measured(sounding: Sounding) -> bool:
    """Return whether pilots were sent. Otherwise the bench supplied the gains, which have no noise to reduce."""
    return sounding.cost.channel_uses > 0
