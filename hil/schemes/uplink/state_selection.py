"""Selection of mirror states, and estimation of their gains with a fixed number of pilots."""

from collections.abc import Callable
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, field_validator

from hil.arrays import Ints, Numbers
from hil.errors import InputError
from hil.link import Cost, LinkDownError, LinkInfo, Metrics, Sounding, State, parts_of, state_of
from hil.metrics import Metric
from hil.schemes.uplink.context import RoundContext, get_antenna_gains, select_rows
from hil.serialization import from_stored, to_stored
from hil.settings import Mask, Settings

StateChoice = Literal["best", "random"] | tuple[Mask, ...]
RepeatCount = Annotated[int, Field(ge=1, le=1024)]

STATES = Metric("states", ("phase",), label="Mirror state")

SURVEY_REPEAT_COUNT = 4
"""The pilot repeats for each candidate state. They suffice unless devices are below the noise power."""
SELECTED_REPEAT_FACTOR = 4
"""The selected states get this many times the pilot repeats of the candidates. A design choice."""
RESELECTION_RATIO = 1.25
"""States are reselected once their score exceeds this multiple of their score at selection. A design choice."""


class StateSettings(Settings):
    """The settings of every scheme that sounds the channel."""

    states: StateChoice = "best"
    max_sounded_states: int = Field(256, ge=1, le=4096)

    @field_validator("states", mode="before")
    @classmethod
    def _validate_state_choice(cls, states: object) -> object:
        if not (states in ("best", "random") or (isinstance(states, list | tuple) and states)):
            raise ValueError(f"expected best, random or a list of masks such as [0, 5]; found {states!r:.60}")
        return states

    def check_states(self, phase_count: int, info: LinkInfo, carrier_count: int = 1) -> None:
        """Raise `InputError` if the bench lacks a mask in `states`, or has too few states for `phase_count`."""
        available_states = info.states
        if isinstance(self.states, tuple):
            for mask in self.states:
                if mask not in available_states:
                    raise InputError(f"scheme.states: the bench has no state {mask} (mirrors: {info.mirror_count})")
            state_count, origin = len(self.states), "scheme.states lists"
        elif self.states == "best" and self.max_sounded_states < len(available_states):
            state_count, origin = self.max_sounded_states, "scheme.max_sounded_states is"
        else:
            state_count, origin = len(available_states), "the bench has"
        if phase_count > state_count * carrier_count:
            limit_description = f"{origin} {state_count}" + (
                f" on each of {carrier_count} carriers" if carrier_count > 1 else ""
            )
            raise InputError(f"scheme.phases: {phase_count} phases need as many mirror states, but {limit_description}")

    def draw_candidates(self, context: RoundContext, phase_count: int) -> Ints:
        """Return the candidate states: each mask on every carrier, with the carrier varying fastest."""
        self.check_states(phase_count, context.info, context.carrier_count)
        return state_of(self._draw_masks(context, phase_count)[:, None], np.arange(context.carrier_count)).ravel()

    def _draw_masks(self, context: RoundContext, phase_count: int) -> Ints:
        if isinstance(self.states, tuple):
            return np.array(self.states)
        available_states = np.array(context.info.states)
        state_count = phase_count if self.states == "random" else self.max_sounded_states
        # A prefix of one permutation: under one seed, a run with more phases includes the states of one with fewer.
        return (
            available_states
            if state_count >= len(available_states)
            else np.sort(context.rng.permutation(available_states)[:state_count])
        )


class ChannelEstimator:
    """Selects the mirror states to use, and keeps their latest sounding."""

    def __init__(self, settings: StateSettings, repeat_count: int) -> None:
        self._settings = settings
        self._repeat_count = repeat_count
        self._candidates = np.empty(0, dtype=int)
        self._score_at_selection = 0.0
        self.sounding: Sounding | None = None
        self.candidate_gains: Metrics = {}
        """For the report: the range of the devices' gains in each candidate state."""

    def sound(
        self,
        context: RoundContext,
        phase_count: int,
        choose: Callable[[Sounding], Ints],
        score: Callable[[Sounding], float],
    ) -> tuple[Sounding, Cost]:
        """Sound the selected states. Select them first if there are none, or again if their score has degraded.

        Args:
            context: The current round.
            phase_count: The number of states that a plan needs.
            choose: Returns the best column indices of a sounding of the candidates.
            score: Rates a sounding of the selected states. The score is positive and lower is better, as for an MSE.

        Returns:
            The sounding of the selected states, and the cost of all soundings in this call.
        """
        previous_sounding = self.sounding
        if not len(self._candidates):
            self._candidates = self._settings.draw_candidates(context, phase_count)
        cost, repeat_count = Cost(), self._repeat_count * SELECTED_REPEAT_FACTOR
        has_choice = len(self._candidates) > phase_count
        if previous_sounding is not None or not has_choice:
            try:
                self.sounding = context.sound(
                    self._candidates if previous_sounding is None else previous_sounding.states, repeat_count
                )
            except LinkDownError as error:
                if context.carrier_count == 1 or not has_choice:
                    raise
                cost += error.cost  # Another carrier may have no interference.
            else:
                cost += self.sounding.cost
                has_same_devices = previous_sounding is not None and np.array_equal(
                    _find_lost_devices(previous_sounding), _find_lost_devices(self.sounding)
                )
                if not has_choice or (
                    has_same_devices and score(self.sounding) <= self._score_at_selection * RESELECTION_RATIO
                ):
                    return self.sounding, cost
        survey = context.sound(self._candidates, self._repeat_count)
        self.candidate_gains = compute_gain_ranges(select_rows(survey, context.sounded_devices))
        # Re-estimate the selected states, because selection biases their gain estimates upward.
        self.sounding = context.sound(survey.states[choose(survey)], repeat_count)
        self._score_at_selection = score(self.sounding)
        return self.sounding, cost + survey.cost + self.sounding.cost

    def get_state(self) -> State:
        return {
            "candidates": self._candidates,
            "score_when_chosen": self._score_at_selection,
            "sounding": self.sounding and to_stored(self.sounding),
            "candidate_gains": self.candidate_gains,
        }

    def restore(self, state: State) -> None:
        self._candidates = state["candidates"]
        self._score_at_selection = state["score_when_chosen"]
        self.sounding = state["sounding"] and from_stored(Sounding, state["sounding"])
        self.candidate_gains = state["candidate_gains"]


def get_undetected_mask(sounding: Sounding) -> Numbers:
    """Return the mask of the devices whose gains are exactly zero, as for a lost transmitter: (devices,)."""
    return np.asarray(~sounding.gains.any(axis=1))


def _find_lost_devices(sounding: Sounding) -> Ints:
    """Return the devices that sent pilots and were not received. One that sent none has no variance either."""
    return np.union1d(
        np.flatnonzero(get_undetected_mask(sounding) & (sounding.gain_variance > 0)), sounding.lost
    ).astype(int)


def extract_masks(states: Ints) -> list[int]:
    """Return the mirror masks of `states` as Python integers, for the results."""
    return list(parts_of(states)[0].tolist())


def compute_gains_db(sounding: Sounding) -> np.ndarray:
    """Return the power gains in dB, averaged over the antennas and rounded for storage: (devices, states)."""
    return np.asarray(np.round(10 * np.log10((np.abs(get_antenna_gains(sounding)) ** 2).mean(axis=2) + 1e-30), 2))


def compute_gain_ranges(sounding: Sounding) -> Metrics:
    """Return the minimum, median and maximum over the devices of the power gain in each state, in dB."""
    gains_db = np.sort(compute_gains_db(sounding), axis=0)
    lower_median, upper_median = gains_db[(len(gains_db) - 1) // 2], gains_db[len(gains_db) // 2]
    median = upper_median - (upper_median - lower_median) / 2
    return {
        "states": extract_masks(sounding.states),
        "weakest_db": gains_db[0].tolist(),
        "median_db": median.round(2).tolist(),
        "strongest_db": gains_db[-1].tolist(),
    }
