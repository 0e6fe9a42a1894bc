"""One crystal oscillator for each radio. Its time error determines both the carrier phase and the sample clock."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from hil.arrays import Floats
from hil.seeds import create_rng
from sim_backend.waveform.clocks import AnyClock, get_clock_coefficients
from sim_backend.waveform.snapshots import Stateful

WARM_UP_S = 500.0
"""The time constant of the drift's decay, chosen so that the worst clock settles within 10 ppm of its initial offset.
"""

HISTORY_S = 0.25
"""How far before the current time `compute_errors_s` is valid."""

LOOK_AHEAD_S = 0.02

STEP_S = 1e-3
STEPS_PER_BATCH = 128
WHITE_STEPS_PER_STEP = 8
FINE_STEP_S = STEP_S / WHITE_STEPS_PER_STEP

FLICKER_RATIO = 4.0
FLICKER_TAUS_S = 2e-3 * FLICKER_RATIO ** np.arange(10)
"""First-order processes of equal variance `h1 ln(ratio)`, spaced evenly in log time, add up to `h1 / f`."""

_FLICKER_DECAY = np.exp(-STEP_S * np.arange(1, STEPS_PER_BATCH + 1) / FLICKER_TAUS_S[:, None])


def _integrate_drift(time_s: Floats) -> Floats:
    """Return the time error that an initial drift of 1 per second has accumulated at `time_s`."""
    return np.asarray(WARM_UP_S * (time_s + WARM_UP_S * np.expm1(-time_s / WARM_UP_S)))


class Oscillators(Stateful):
    """The oscillators of `radio_count` radios. Time only advances, at a cost that is bounded for any step size."""

    ATTRIBUTE_BY_KEY: ClassVar[Mapping[str, str]] = {
        "time_s": "time_s",
        "_levels": "_noise_coefficients",
        "_offset": "_offset",
        "_lead_s": "_time_offset_s",
        "_walk": "_random_walk",
        "_flicker": "_flicker",
        "_rng": "_rng",
        "_first_s": "_first_s",
        "_last_s": "_last_s",
        "_wander_s": "_time_errors_s",
        "_slopes": "_slopes",
        "_intercepts_s": "_intercepts_s",
    }

    def __init__(self, clock: AnyClock, radio_count: int, seed: int) -> None:
        model, rng = get_clock_coefficients(clock), create_rng(seed, "oscillators")
        self._rng = rng
        self._noise_coefficients = np.tile([[model.h0], [model.h1], [model.h2]], radio_count).astype(float)
        self._offset = model.offset_ppm / 1e6 * rng.uniform(-1, 1, radio_count)
        self._drift_per_s = model.drift_per_s * rng.uniform(-1, 1, radio_count)
        self._time_offset_s = np.zeros(radio_count)
        self._random_walk = np.zeros(radio_count)
        self._flicker = rng.standard_normal((radio_count, len(FLICKER_TAUS_S)))
        self._first_s = self._last_s = 0.0
        self._time_errors_s = np.zeros((radio_count, 1))
        """The time errors from noise and drift, every `FINE_STEP_S` from `_first_s` to `_last_s`."""
        self._slopes, self._intercepts_s = [0.0] * radio_count, [0.0] * radio_count
        self.advance(0.0)

    def advance(self, time_s: float) -> None:
        """Set the current time to `time_s`."""
        self.time_s = time_s
        if time_s + LOOK_AHEAD_S <= self._last_s:
            return
        if time_s - HISTORY_S > self._last_s:
            self._skip_to(time_s - HISTORY_S)
        while time_s + LOOK_AHEAD_S > self._last_s:
            self._extend_history()
        self._fit_lines()

    def get_local_time_s(self, radio: int) -> float:
        """Return the local time of `radio`, accurate to a few nanoseconds, which suffices for counting its samples."""
        return self.time_s + self._slopes[radio] * self.time_s + self._intercepts_s[radio]

    def get_frequency_offset(self, radio: int) -> float:
        """Return the fractional frequency error of `radio`, averaged over about 0.1 s."""
        return self._slopes[radio]

    def compute_errors_s(self, times_s: Floats) -> Floats:
        """Return each radio's local time minus the true `times_s`, which are current or recent: (radios, times)."""
        fraction, integer_part = np.modf((times_s - self._first_s) / FINE_STEP_S)
        steps = integer_part.astype(int)
        before, after = (
            self._time_errors_s.take(steps, 1, mode="clip"),
            self._time_errors_s.take(steps + 1, 1, mode="clip"),
        )
        total_errors_s = (
            before + (after - before) * fraction + self._offset[:, None] * times_s + self._time_offset_s[:, None]
        )
        return np.asarray(total_errors_s)

    def step_frequency(self, radio: int, fraction: float) -> None:
        """Add `fraction` to the fractional frequency of `radio`. This invalidates earlier time errors."""
        step = fraction * (np.arange(len(self._offset)) == radio)
        self._offset, self._time_offset_s = self._offset + step, self._time_offset_s - step * self.time_s
        self._fit_lines()

    def set_noise(self, radio: int, clock: AnyClock) -> None:
        """Give `radio` the noise coefficients of `clock`. They take effect within 0.15 s."""
        model = get_clock_coefficients(clock)
        self._noise_coefficients = self._noise_coefficients.copy()
        self._noise_coefficients[:, radio] = model.h0, model.h1, model.h2

    def _fit_lines(self) -> None:
        start_errors_s, end_errors_s = self.compute_errors_s(np.array([self.time_s, self._last_s])).T
        slopes = (end_errors_s - start_errors_s) / (self._last_s - self.time_s)
        self._slopes, self._intercepts_s = slopes.tolist(), (start_errors_s - slopes * self.time_s).tolist()

    def _extend_history(self) -> None:
        rng, radio_count = self._rng, len(self._offset)
        h0, h1, h2 = self._noise_coefficients[:, :, None]
        innovations = rng.standard_normal((*self._flicker.shape, STEPS_PER_BATCH)) * np.sqrt(
            1 - _FLICKER_DECAY[:, :1] ** 2
        )
        flicker = _FLICKER_DECAY * (self._flicker[:, :, None] + np.cumsum(innovations / _FLICKER_DECAY, axis=2))
        walk = self._random_walk[:, None] + np.sqrt(2 * np.pi**2 * h2 * STEP_S) * rng.standard_normal(
            (radio_count, STEPS_PER_BATCH)
        ).cumsum(1)
        self._flicker, self._random_walk = flicker[:, :, -1], walk[:, -1]

        slow_offsets = np.repeat(
            walk + np.sqrt(h1 * np.log(FLICKER_RATIO)) * flicker.sum(1), WHITE_STEPS_PER_STEP, axis=1
        )
        times_s = self._last_s + FINE_STEP_S * np.arange(slow_offsets.shape[1] + 1)
        increments_s = slow_offsets * FINE_STEP_S + np.sqrt(h0 / 2 * FINE_STEP_S) * rng.standard_normal(
            slow_offsets.shape
        )
        increments_s += self._drift_per_s[:, None] * np.diff(_integrate_drift(times_s))

        history_length = round((HISTORY_S + LOOK_AHEAD_S) / FINE_STEP_S) + 2
        self._time_errors_s = np.hstack(
            [self._time_errors_s[:, -history_length:], self._time_errors_s[:, -1:] + increments_s.cumsum(1)]
        )
        self._last_s = float(times_s[-1])
        self._first_s = self._last_s - FINE_STEP_S * (self._time_errors_s.shape[1] - 1)

    def _skip_to(self, time_s: float) -> None:
        """Skip to `time_s`: draw each process's end value, then its integral given both ends, both exactly."""
        rng, span_s = self._rng, time_s - self._last_s
        h0, h1, h2 = self._noise_coefficients
        relative_spans = span_s / FLICKER_TAUS_S
        innovation: Floats
        bridge: Floats
        innovation, bridge = rng.standard_normal((2, *self._flicker.shape))
        flicker = np.exp(-relative_spans) * self._flicker + np.sqrt(-np.expm1(-2 * relative_spans)) * innovation
        endpoint_weight = np.tanh(relative_spans / 2)
        integrals = (
            endpoint_weight * (self._flicker + flicker)
            + np.sqrt(2 * np.maximum(relative_spans - 2 * endpoint_weight, 0)) * bridge
        )

        innovation, bridge, white = rng.standard_normal((3, len(self._offset)))
        walk_std = np.sqrt(2 * np.pi**2 * h2 * span_s)
        increment_s = (
            np.sqrt(h0 / 2 * span_s) * white
            + np.sqrt(h1 * np.log(FLICKER_RATIO)) * (integrals @ FLICKER_TAUS_S)
            + span_s * (self._random_walk + walk_std * (innovation / 2 + bridge / 12**0.5))
            + self._drift_per_s * np.diff(_integrate_drift(np.array([self._last_s, time_s])))
        )
        self._flicker, self._random_walk = flicker, self._random_walk + walk_std * innovation
        self._first_s = self._last_s = time_s
        self._time_errors_s = self._time_errors_s[:, -1:] + increment_s[:, None]
