"""Majority vote on the signs of the updates by energy detection, without phase lock (Sahin, arXiv 2209.09954).

Each value has two tones. A device sends the first if its update is positive and the second if it is negative, at a
random angle, and the receiver selects the tone with more energy.
"""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
from pydantic import Field, PositiveFloat

from hil.arrays import Floats, Ints
from hil.link import Cost, LinkInfo, Reception, Sounding, State
from hil.schemes.base import FLOAT_BYTES, Aggregate, count_participants
from hil.schemes.quality.burst_quality import assess_vote_burst
from hil.schemes.resending import Attempt, despite_outages, send_with_retries
from hil.schemes.split import SplitScheme
from hil.schemes.uplink.context import RoundContext
from hil.schemes.uplink.interface import Uplink, UplinkGrant, VoteDecisions, draw_seed
from hil.schemes.uplink.state_selection import (
    STATES,
    SURVEY_REPEAT_COUNT,
    ChannelEstimator,
    RepeatCount,
    StateSettings,
    get_undetected_mask,
)
from hil.schemes.uplink.vote_symbols import VoteEncoder, VoteModulation
from hil.updates import Updates

MIN_VOTE_SNR = 10.0
"""Devices lower their power to match a weak one only down to this linear SNR. A weaker device has a lower weight."""


class MajorityVoteSettings(StateSettings):
    pilot_repeats: RepeatCount = SURVEY_REPEAT_COUNT
    step: PositiveFloat | None = None
    """The magnitude of each estimated value. By default the updates' root mean square, which is side information."""
    repeats: int = Field(1, ge=1, le=64)
    """Pairs of tones for each value. Their energies are added, which averages over the random angles."""


class MajorityVote(SplitScheme):
    settings_model = MajorityVoteSettings
    settings: MajorityVoteSettings
    instead_of_mean = "the majority vote on the sign of each value, times the vote's step"

    def __init__(self, settings: MajorityVoteSettings) -> None:
        super().__init__(settings)
        self._estimator = ChannelEstimator(settings, settings.pilot_repeats)

    def check(self, info: LinkInfo) -> None:
        self.settings.check_states(1, info)

    def create_encoder(self, updates: Updates) -> VoteEncoder:
        return VoteEncoder(updates)

    def estimate_mean(self, uplink: Uplink, weights: Floats, rng: np.random.Generator) -> Aggregate:
        return despite_outages(partial(self._run_round, uplink, weights, rng), uplink)

    def _run_round(self, uplink: Uplink, weights: Floats, rng: np.random.Generator) -> Aggregate:
        context = RoundContext(uplink, uplink.senders, weights, rng)
        energy_differences, cost = np.zeros(uplink.length, dtype=np.float32), Cost()
        sounding, fault, skipped = None, None, True
        for _ in range(self.settings.repeats):
            outcome = send_with_retries(
                self._generate_attempts(uplink, context, VoteModulation(draw_seed(rng)), sounding)
            )
            sounding, reception = outcome.result
            cost, fault = cost + outcome.cost, fault or outcome.fault
            if not outcome.skipped:
                energies, skipped = np.abs(reception.values[0]) ** 2, False
                energy_differences += energies[0::2] - energies[1::2]
        assert sounding is not None
        powers = _compute_powers(context, sounding)
        received_powers = powers * np.abs(sounding.gains[uplink.senders, 0]) ** 2
        # A difference far below the energy of one vote is a tie, or noise on a value without votes.
        single_vote_energy = (
            2 * self.settings.repeats * received_powers.min(where=received_powers > 0, initial=received_powers.max())
        )
        votes = np.sign(energy_differences) * (np.abs(energy_differences) > single_vote_energy / 4)
        uplink.report_decisions(VoteDecisions(votes))
        # Votes have no scale, so a sender's weight is its fraction of the received energy.
        debiased_powers = np.maximum(received_powers - powers * sounding.gain_variance[uplink.senders], 0)
        arriving_weight = debiased_powers / (debiased_powers.sum() or 1) / weights
        # A weighted mean of each sender's own RMS would be the exact answer for scalars of one sign.
        step = self.settings.step or math.sqrt(
            (arriving_weight * weights) @ uplink.collect_statistics().compute_powers()
        )
        return Aggregate(
            step * votes,
            cost,
            participants=count_participants(arriving_weight),
            metrics={STATES: sounding.states.tolist(), **reception.metrics, **outcome.metrics},
            arriving_weight=arriving_weight,
            fault=fault,
            skipped=skipped,
            side_information_bytes=0 if self.settings.step else FLOAT_BYTES * len(weights),
        )

    def state(self) -> State:
        return {"channel": self._estimator.get_state()}

    def restore(self, state: State) -> None:
        self._estimator.restore(state["channel"])

    def _generate_attempts(
        self, uplink: Uplink, context: RoundContext, modulation: VoteModulation, sounding: Sounding | None
    ) -> Iterator[Attempt[tuple[Sounding, Reception]]]:
        """Yield attempts. The first uses `sounding` unless it is None, and every other sounds the channel again."""
        cost = Cost()
        while True:
            if sounding is None:
                sounding, sounding_cost = self._estimator.sound(
                    context, 1, partial(_select_state, context), partial(_score_sounding, context)
                )
                cost += sounding_cost
            powers = _compute_powers(context, sounding)
            precoders = np.sqrt(powers)[:, None] + 0j
            reception = uplink.request_burst(
                UplinkGrant("energy", uplink.senders, sounding.states, precoders, modulation)
            )
            quality = assess_vote_burst(context, sounding, powers, reception)
            yield Attempt((sounding, reception), cost + reception.cost, quality)
            sounding, cost = None, Cost(resends=1)


def _compute_powers(context: RoundContext, sounding: Sounding) -> Floats:
    """Return transmit powers, (senders,), that make received powers proportional to the weights, within the budgets."""
    max_received_powers, weights = context.max_power * np.abs(sounding.gains[context.senders, 0]) ** 2, context.weights
    noise_power = sounding.noise_power * context.turn_count
    power_per_weight = max(
        (max_received_powers / weights).min(
            where=max_received_powers > 0, initial=max_received_powers.max() / weights.min()
        ),
        MIN_VOTE_SNR * noise_power / weights.mean(),
    )
    return np.asarray(
        (max_received_powers > 0)
        * context.max_power
        / np.maximum(max_received_powers / (power_per_weight * weights), 1)
    )


def _compute_min_received_power(context: RoundContext, sounding: Sounding) -> Floats:
    """Return the lowest received power among the detected devices at full power: (states,)."""
    return np.asarray(
        (np.abs(sounding.gains) ** 2 * context.info.max_power[:, None])[~get_undetected_mask(sounding)].min(
            axis=0, initial=np.inf
        )
    )


def _select_state(context: RoundContext, survey: Sounding) -> Ints:
    return np.array([_compute_min_received_power(context, survey).argmax()])


def _score_sounding(context: RoundContext, sounding: Sounding) -> float:
    return float(sounding.noise_power / _compute_min_received_power(context, sounding)[0])
