"""Channel estimation with a fixed number of pilot repeats. Only the latest sounding is used."""

from dataclasses import replace
from functools import partial

import numpy as np

from hil.arrays import Floats
from hil.channel.estimators import estimate_decorrelation, has_gain_changed
from hil.link import Cost, Metrics, Reception, Sounding, State
from hil.schemes.csi.source import CsiRequest
from hil.schemes.planning.transceiver_plan import TransceiverPlan
from hil.schemes.quality.burst_quality import has_channel_changed
from hil.schemes.uplink.context import RoundContext, select_rows
from hil.schemes.uplink.state_selection import ChannelEstimator, get_undetected_mask


class FixedPilots:
    """Sounds before every burst until two soundings agree, and then only when a burst's pilots show a change."""

    def __init__(self, estimator: ChannelEstimator, *, detects_gain_changes: bool = False) -> None:
        """A gain change counts if it raises the sum's error, or with `detects_gain_changes` even if noise masks it."""
        self._estimator = estimator
        self._detects_gain_changes = detects_gain_changes
        self._needs_sounding = True
        """Whether the channel must be sounded before the next burst."""

    @property
    def candidate_gains(self) -> Metrics:
        return self._estimator.candidate_gains

    def needs_idle_devices(self, context: RoundContext) -> bool:
        return False

    def estimate_channel(self, request: CsiRequest) -> tuple[Sounding, Cost]:
        last_sounding, context = self._estimator.sounding, request.context
        # Only a sounding can give a new sender's gains, or show that a lost transmitter has returned.
        if (
            last_sounding is not None
            and not self._needs_sounding
            and not get_undetected_mask(last_sounding)[context.senders].any()
        ):
            return last_sounding, Cost()
        sounding, cost = self._estimator.sound(
            context, request.phase_count, request.select_states, partial(_score_sounding, request)
        )
        if last_sounding is None or (
            context.info.selective_pilots and get_undetected_mask(last_sounding)[context.senders].any()
        ):
            return sounding, cost
        if cost.channel_uses and np.array_equal(last_sounding.states, sounding.states):
            previous, current = select_rows(last_sounding, context.senders), select_rows(sounding, context.senders)
            plan = request.create_plan(last_sounding)
            self._needs_sounding = has_channel_changed(
                plan, plan.extract_gains(current)[None], current.gain_variance, holds_gains=context.info.holds_gains
            )
            if self._detects_gain_changes:
                change, noise_threshold = estimate_decorrelation(
                    previous, current, (np.abs(previous.gains) ** 2).mean(axis=1)
                )
                self._needs_sounding |= change > noise_threshold
        return sounding, cost

    def observe_burst(self, context: RoundContext, plan: TransceiverPlan, reception: Reception) -> None:
        sounding = self._estimator.sounding
        self._needs_sounding |= sounding is None or reception.epoch != sounding.epoch
        self._needs_sounding |= has_channel_changed(
            plan, reception.gains, reception.gain_variance, holds_gains=context.info.holds_gains
        )
        if self._detects_gain_changes:
            variance = plan.gain_variance + reception.gain_variance
            self._needs_sounding |= has_gain_changed(plan.gains, reception.mean_gains, variance)

    def request_sounding(self) -> None:
        self._needs_sounding = True

    def compute_reliability(self, plan: TransceiverPlan) -> Floats:
        """Return 0 for a power gain below twice its error variance, and over 0.96 from 10 dB above it: (senders,)."""
        power_gains = (np.abs(plan.gains) ** 2).max(axis=1)
        relative_variance = np.divide(
            2 * plan.gain_variance, power_gains, out=np.ones(len(power_gains)), where=power_gains > 0
        )
        return np.asarray(np.maximum(1 - relative_variance**2, 0))

    def get_state(self) -> State:
        return {"channel": self._estimator.get_state(), "restless": self._needs_sounding}

    def restore(self, state: State) -> None:
        self._estimator.restore(state["channel"])
        self._needs_sounding = state["restless"]


def _score_sounding(request: CsiRequest, sounding: Sounding) -> float:
    """Return the error of the plan for `sounding`, without the radio impairments.

    They are the same in every state, and their estimates fluctuate.
    """
    unimpaired_sounding = replace(sounding, angle_variance_rad2=0 * sounding.angle_variance_rad2, distortion=0.0)
    return request.compute_error(request.create_plan(unimpaired_sounding))
