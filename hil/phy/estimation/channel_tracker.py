"""Tracking, at one carrier, each transmitter's frequency response in each mirror state, and its rate of change.

A transmitter's responses are all relative to its one tracked carrier. A sounding sets a reference gain for each
response. The equalizer then maintains that gain while the response is tracked from each frame's pilots, so channel
variation affects a scheme only when a fade is too deep to compensate.
"""

from dataclasses import dataclass

import numpy as np

from hil.arrays import POWER_EPSILON, Complexes, Floats, Numbers, compute_power
from hil.link import State
from hil.phy.estimation.clock_tracker import OUTLIER_THRESHOLD, rescale_noise
from hil.phy.estimation.pilot_fit import PilotFit, Response, get_basis_size, smooth_responses
from hil.phy.waveform.equalization import compute_equalizer, compute_reference_gains
from hil.serialization import from_stored, stored_keys, to_stored

MAX_STATES = 1024
"""Cache size. The least recently sounded states are evicted, and are measured again if they are used."""
MAX_RESPONSE_AGE_S = 3.0
"""A state that has not been tracked for this long is measured again before it carries payload."""
MIN_DRIFT_RATE, MAX_DRIFT_RATE = 1.5e-4, 30.0
"""Limits of the relative drift rate, in 1/s.

Path angles with a random walk of a rad/sqrt(s) give a rate of a^2 / 2, so the limits are 1 and 440 degrees/sqrt(s).
"""
HEADROOM_S = 0.3
"""A reference gain has headroom for two standard deviations of drift over this time, which is about one burst."""
MIN_GAIN_JUMP = 0.1
"""A jump below this fraction of a transmitter's mean gain needs no confirmation: a false one costs under -20 dB."""
RESPONSE_TOLERANCE = 0.05
"""A response counts as unchanged while the difference is below this fraction of its power."""
MIN_SHAPE_STEP, MAX_SHAPE_STEP = 1 / 12, 0.5
"""Limits of the LMS step size with which a frame's pilots update a response's shape over the tones."""
MIN_SHAPE_SNR = 2.0
"""Minimum linear SNR per pilot cell. Below 3 dB, even `MIN_SHAPE_STEP` adds more noise than a sounding leaves."""
MAX_FADE_DEPTH = 100.0
"""Limit of the fade depth used for angle noise (20 dB), because the angle of a gain this faded is already random."""
SHAPE_DRIFT_FRACTION = 0.1
"""The fraction of the drift that changes a response's shape, as for a delay spread of 230 ns at 1 MS/s."""


@stored_keys(
    tones="tones",
    reference_gains="reference_gains",
    angle_variance_rad2="angle_variance_rad2",
    magnitude_variance="size_variance",
    echo_power="echo_power",
    updated_s="seen_s",
    is_valid="trusted",
)
@dataclass
class StateResponse:
    """The estimated responses in one mirror state. Arrays are (transmitters,) unless stated."""

    tones: Complexes
    """(transmitters, tones)."""
    reference_gains: Complexes
    angle_variance_rad2: Floats
    magnitude_variance: Floats
    """The variances at `updated_s` of the angle of `tones` relative to the tracked carrier, and of its RMS magnitude.
    """
    echo_power: Floats
    """The power of an echo whose delay is beyond the span that `tones` models."""
    updated_s: float
    is_valid: bool = True

    @property
    def powers(self) -> Floats:
        return np.asarray(np.vecdot(self.tones, self.tones).real.astype(float) / self.tones.shape[1] + POWER_EPSILON)

    def compute_equalizer(self) -> Complexes:
        return compute_equalizer(self.tones, self.reference_gains)


class ChannelTracker:
    """The response estimates of all sounded mirror states, indexed by state."""

    def __init__(self, transmitter_count: int, reference_state: int) -> None:
        self._responses: dict[int, StateResponse] = {}
        self._mean_powers = np.zeros(transmitter_count)
        """Each transmitter's mean power gain over the states."""
        self._jump_mask = np.zeros(transmitter_count, dtype=bool)
        self._drift_rates: Floats = np.zeros(transmitter_count)
        """The rate at which the variance of each gain's magnitude grows, per second."""
        self._drift_update_count = 0
        self._epoch = 0
        self.reference_state = reference_state
        """The state in which the link locks, and relative to which it measures the other states."""

    def __contains__(self, state: int) -> bool:
        return state in self._responses

    def __getitem__(self, state: int) -> StateResponse:
        return self._responses[state]

    @property
    def epoch(self) -> int:
        return self._epoch

    @property
    def relative_drift_rate(self) -> float:
        """The variance growth of the gain magnitudes, divided by their mean power, in 1/s."""
        return float(max(self._drift_rates.sum() / (self._mean_powers.sum() + POWER_EPSILON), MIN_DRIFT_RATE))

    def compute_drift_rates(self, powers: Floats) -> Floats:
        """Return the variance growth per second to expect of gains with `powers`, (..., transmitters).

        The mean rate over all transmitters is a lower limit, because a gain that is constant now may drift in another
        state or at a later time.
        """
        common_drift_rates = self.relative_drift_rate * self.compute_path_powers(powers)
        drift_rates = np.maximum(self._drift_rates, common_drift_rates)
        return np.asarray(drift_rates)

    def compute_path_powers(self, powers: Floats) -> Floats:
        """Return the path powers, which a fade does not reduce, for the power gains `powers`, (..., transmitters)."""
        return np.asarray(np.maximum(self._mean_powers, powers))

    def is_fresh(self, state: int, time_s: float) -> bool:
        return state in self and self[state].is_valid and time_s - self[state].updated_s < MAX_RESPONSE_AGE_S

    def compute_angle_noise(self, state: int) -> Floats:
        """Return the angle noise that channel drift adds to each gain in `state`, in rad^2/s: (transmitters,)."""
        powers = self[state].powers
        angle_noise = np.minimum(self.compute_drift_rates(powers) / powers, MAX_FADE_DEPTH * self.relative_drift_rate)
        return np.asarray(angle_noise)

    def compute_gains_with_headroom(self, tones: Complexes) -> Complexes:
        """Return reference gains with headroom for drift: (..., transmitters, tones) -> (..., transmitters)."""
        return compute_reference_gains(
            tones, 2 * np.sqrt(HEADROOM_S * self.compute_drift_rates(compute_power(tones).mean(-1)))
        )

    def has_gain_doubled(self, state: int) -> bool:
        """Return whether a reference gain in `state` could now be doubled, which justifies a new sounding and plan."""
        response = self[state]
        return bool(
            (np.abs(self.compute_gains_with_headroom(response.tones)) > 2 * np.abs(response.reference_gains)).any()
        )

    def is_unchanged(self, state: int, tones: Complexes, gain_variance: Floats, time_s: float) -> bool:
        """Return whether the measured `tones` differ from the stored response only by drift and estimation noise."""
        stored = self[state]
        drift_variance = OUTLIER_THRESHOLD * self.compute_drift_rates(stored.powers) * (time_s - stored.updated_s)
        # Each measurement's variance is `get_basis_size()` times `gain_variance`. The tolerance is three times their
        # sum.
        tolerance = RESPONSE_TOLERANCE * stored.powers + drift_variance + 6 * get_basis_size() * gain_variance
        return bool((compute_power(tones - stored.tones).mean(-1) < tolerance).all())

    def store_response(self, state: int, response: Response, angle_variance_rad2: Floats, time_s: float) -> None:
        """Store a new measurement of `state`. Existing nonzero reference gains are preserved."""
        gains = self.compute_gains_with_headroom(response.tones)
        if previous := self._responses.pop(state, None):
            gains = np.where(previous.reference_gains == 0, gains, previous.reference_gains)
        self._responses[state] = StateResponse(
            response.tones, gains, angle_variance_rad2, response.gain_variance, response.echo_power, time_s
        )
        self._jump_mask[:] = False
        self._mean_powers = np.where(self._mean_powers > POWER_EPSILON, self._mean_powers, response.powers)

    def set_reference_gains(self, state: int, gains: Complexes) -> None:
        self[state].reference_gains = gains.copy()

    def prune_responses(self, sounded_count: int) -> None:
        """Evict all but the newest `max(MAX_STATES, sounded_count)` states, and update the mean powers.

        The reference state is never evicted.
        """
        for state in [state for state in self._responses if state != self.reference_state][
            : -max(MAX_STATES, sounded_count)
        ]:
            del self._responses[state]
        valid_powers = [response.powers for response in self._responses.values() if response.is_valid]
        self._mean_powers = np.mean(valid_powers, axis=0)

    def invalidate_responses(self) -> None:
        """Require every state to be measured again before it is used."""
        for response in self._responses.values():
            response.is_valid = False

    def advance_epoch(self, after: int = 0) -> None:
        """Advance the epoch beyond `after`, which tells the link's callers that their gain estimates are invalid."""
        self._epoch = max(self._epoch, after) + 1

    def update_magnitudes(
        self, state: int, fit: PilotFit, present_mask: Numbers, time_s: float
    ) -> tuple[Numbers, bool]:
        """Run one Kalman step on each gain magnitude. Return the mask of jumps, and whether the frame was accepted.

        A jump is accepted only when the next frame confirms it, because a late mirror switch has the same effect.
        """
        response = self[state]
        powers = response.powers
        path_powers, age_s = self.compute_path_powers(powers), time_s - response.updated_s
        relative_innovation = (fit.magnitudes - 1.0) * present_mask
        squared_innovation, variance = relative_innovation**2 * powers, fit.magnitude_variance * powers
        min_drift_rates, max_drift_rates = MIN_DRIFT_RATE * path_powers, MAX_DRIFT_RATE * path_powers
        floored_drift_rates = np.maximum(self._drift_rates, min_drift_rates)
        drift_rates = np.minimum(floored_drift_rates, max_drift_rates)
        prior_variance = response.magnitude_variance + drift_rates * age_s
        outlier_mask = squared_innovation > OUTLIER_THRESHOLD * (
            response.magnitude_variance + self.compute_drift_rates(powers) * age_s + variance
        )
        innovation_ratio = squared_innovation / (prior_variance + variance)
        self._drift_rates = rescale_noise(drift_rates, innovation_ratio, self._drift_update_count) * present_mask
        self._drift_update_count += 1

        previous_jump_mask, self._jump_mask = (
            self._jump_mask,
            outlier_mask & (squared_innovation > MIN_GAIN_JUMP**2 * path_powers),
        )
        is_accepted = previous_jump_mask.any() or not self._jump_mask.any()
        if is_accepted:
            prior_variance = prior_variance + outlier_mask * squared_innovation
            kalman_gain = prior_variance / (prior_variance + variance)
            response.tones = response.tones * (1.0 + kalman_gain * relative_innovation).astype(np.complex64)[:, None]
            response.magnitude_variance = kalman_gain * variance * present_mask
        return self._jump_mask.copy(), bool(is_accepted)

    def update_angles_after_switch(
        self, state: int, time_s: float, innovation_rad: Floats, variance_rad2: Floats
    ) -> Floats:
        """Apply the part of the first angle innovation after a switch that is due to `state`, and return that part.

        Args:
            state: The state that was switched to.
            time_s: The time of the measurement.
            innovation_rad: The measured minus the predicted carrier angles, (transmitters,).
            variance_rad2: The innovation variance due to oscillators and noise, (transmitters,). With a low-noise
                clock, nearly all of the innovation is attributed to the state.
        """
        response = self[state]
        # The factor 4: both this state and the previous one have drifted, and the magnitude shows only half of a gain's
        # drift.
        state_variance = response.angle_variance_rad2 + 4 * self.compute_angle_noise(state) * (
            time_s - response.updated_s
        )
        state_fraction = state_variance / (state_variance + variance_rad2)
        response.angle_variance_rad2 = state_variance * (1 - state_fraction)
        response.tones = response.tones * np.exp(1j * state_fraction * innovation_rad).astype(np.complex64)[:, None]
        return np.asarray(state_fraction * innovation_rad)

    def update_shapes(
        self, state: int, fit: PilotFit, prefilter: Complexes, angle_noise: Floats, time_s: float
    ) -> None:
        """Run one normalized LMS step on each response.

        Args:
            state: The state in which the pilots were received.
            fit: The fit of those pilots.
            prefilter: The factors that they were sent with, (transmitters, tones).
            angle_noise: The result of `compute_angle_noise(state)`.
            time_s: The time of the measurement.
        """
        response = self[state]
        drift_factor = SHAPE_DRIFT_FRACTION * (time_s - response.updated_s) / (2 * get_basis_size())
        # The steady-state gain of a Kalman filter. A sparse comb observes only part of the shape, so its steps are
        # smaller.
        max_step = min(MAX_SHAPE_STEP, 4 / len(prefilter))
        step_sizes = np.maximum(np.sqrt(drift_factor * angle_noise / fit.magnitude_variance), MIN_SHAPE_STEP)
        step_sizes = np.minimum(step_sizes, max_step) * (fit.snr > MIN_SHAPE_SNR)
        prefilter_powers = compute_power(prefilter)
        mean_powers = prefilter_powers.sum(-1, keepdims=True) / prefilter.shape[1] + POWER_EPSILON
        weights = step_sizes.astype(np.float32)[:, None] / np.maximum(prefilter_powers, mean_powers)
        response.tones = response.tones + smooth_responses(fit.shape_error * prefilter.conj() * weights)
        response.updated_s = time_s

    def get_state(self) -> State:
        return {
            "responses": [[state, to_stored(response)] for state, response in self._responses.items()],
            "mean_powers": self._mean_powers.copy(),
            "stepped": self._jump_mask.copy(),
            "drifts": self._drift_rates.copy(),
            "drift_samples": self._drift_update_count,
            "epoch": self._epoch,
            "reference_state": self.reference_state,
        }

    def restore(self, state: State) -> None:
        self._responses = {mask: from_stored(StateResponse, response) for mask, response in state["responses"]}
        self._mean_powers, self._jump_mask = state["mean_powers"], state["stepped"]
        self._drift_rates, self._drift_update_count = state["drifts"], state["drift_samples"]
        self._epoch, self.reference_state = state["epoch"], state["reference_state"]
