"""The server's knowledge of the channel: the mirror state, the gains, and the error that soundings do not predict."""

from functools import partial

import numpy as np

from hil.arrays import POWER_EPSILON, Floats, Ints, compute_power
from hil.link import Cost, Sounding, State
from hil.schemes.digital_sum.planner import ChannelQuality
from hil.schemes.uplink.context import RoundContext
from hil.schemes.uplink.state_selection import (
    SELECTED_REPEAT_FACTOR,
    ChannelEstimator,
    StateSettings,
    get_undetected_mask,
)

MAX_ESTIMATION_ERROR = 0.01
"""Pilots are lengthened while the senders' total gain error is above this, where it would limit the constellation."""
MAX_SELECTION_ERROR = 0.03
"""The states are surveyed again with longer pilots while the gain error of any one sender is above this."""
PILOT_GROWTH_FACTOR = 8
MAX_PILOT_SYMBOLS, MAX_RADIO_PILOT_SYMBOLS = 2**18, 2**13
"""The limits on that lengthening. On radios, the gains drift during a longer sounding."""
SURVEY_LIMIT_FACTOR = 16
"""A survey of all states may be this many times as long."""


class SumChannel:
    """Selects the mirror state in which the weakest sender is strongest, since it limits channel inversion."""

    def __init__(self, settings: StateSettings, repeat_count: int) -> None:
        self._settings = settings
        self._estimator, self._repeat_count = ChannelEstimator(settings, repeat_count), repeat_count
        self.excess_error: float | None = None
        """Each device's gain error beyond the sounding's prediction, in the latest burst. None before the first."""

    def estimate_gains(self, context: RoundContext) -> tuple[Sounding, Cost]:
        """Return a sounding of one state, and the cost of all soundings in this call."""
        max_symbol_count = MAX_PILOT_SYMBOLS if context.info.symbol_level else MAX_RADIO_PILOT_SYMBOLS
        max_repeat_count = max_symbol_count // len(context.sounded_devices)
        sounding, cost = self._sound_best_state(context, max_repeat_count)
        repeat_count = self._repeat_count * SELECTED_REPEAT_FACTOR * PILOT_GROWTH_FACTOR
        while (
            sounding.cost.channel_uses
            and repeat_count <= max_repeat_count
            and assess_channel(context, sounding).estimation_errors.sum() > MAX_ESTIMATION_ERROR
        ):
            sounding = context.sound(sounding.states, repeat_count)
            cost, repeat_count = cost + sounding.cost, repeat_count * PILOT_GROWTH_FACTOR
        return sounding, cost

    def get_state(self) -> State:
        return {
            "channel": self._estimator.get_state(),
            "repeat_count": self._repeat_count,
            "excess_error": self.excess_error,
        }

    def restore(self, state: State) -> None:
        self._repeat_count, self.excess_error = state["repeat_count"], state["excess_error"]
        self._estimator = ChannelEstimator(self._settings, self._repeat_count)
        self._estimator.restore(state["channel"])

    def _sound_best_state(self, context: RoundContext, max_repeat_count: int) -> tuple[Sounding, Cost]:
        """Sound the selected state. If its pilots are too noisy to rank the states, lengthen them for the whole run."""
        state_count, total_cost = min(len(context.info.states), self._settings.max_sounded_states), Cost()
        while True:
            sounding, cost = self._estimator.sound(
                context, 1, partial(_select_state, context), lambda selected: float(_score_states(context, selected)[0])
            )
            total_cost, repeat_count = total_cost + cost, self._repeat_count * PILOT_GROWTH_FACTOR
            if (
                not cost.channel_uses
                or repeat_count * max(state_count / SURVEY_LIMIT_FACTOR, SELECTED_REPEAT_FACTOR) > max_repeat_count
                or assess_channel(context, sounding).estimation_errors.max() <= MAX_SELECTION_ERROR
            ):
                return sounding, total_cost
            self._estimator, self._repeat_count = ChannelEstimator(self._settings, repeat_count), repeat_count


def assess_channel(context: RoundContext, sounding: Sounding) -> ChannelQuality:
    """Return the senders' impairments in the one state of `sounding`. An undetected sender has infinite noise."""
    senders = context.senders
    power_gains = compute_power(sounding.gains[senders, 0])
    inverse_gains = np.divide(1, power_gains, out=np.zeros(len(senders)), where=power_gains > 0)
    noise_ratios = sounding.noise_power * context.turn_count * inverse_gains / context.max_power + POWER_EPSILON
    return ChannelQuality(
        noise_ratios=np.where(power_gains > 0, noise_ratios, np.inf),
        estimation_errors=sounding.gain_variance[senders] * inverse_gains,
        tracking_errors=sounding.angle_variance_rad2[senders] + sounding.distortion,
    )


def _score_states(context: RoundContext, sounding: Sounding) -> Floats:
    """Return the reciprocal of the weakest detected sender's SNR in each state: (states,)."""
    senders = context.senders[~get_undetected_mask(sounding)[context.senders]]
    received_powers = compute_power(sounding.gains[senders]) * context.info.max_power[senders, None]
    return np.asarray(sounding.noise_power / (received_powers.min(axis=0, initial=np.inf) + POWER_EPSILON))


def _select_state(context: RoundContext, survey: Sounding) -> Ints:
    return np.array([_score_states(context, survey).argmin()])
