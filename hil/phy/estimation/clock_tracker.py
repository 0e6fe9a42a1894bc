"""Tracking each transmitter's carrier and sample clock relative to the receiver's.

The correction that was applied to a frame is added back to the measurements from its pilots. The filters therefore run
open loop, and are stable at any latency.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from hil.arrays import Floats
from hil.serialization import stored_keys

FREQUENCY_NOISE_RATIO = 3e3
"""The ratio of frequency noise in rad^2/s^3 to phase noise in rad^2/s. It is approximately right for any crystal. A
single ratio gives all filters the same gains, which keeps the receiver's phase noise common to all transmitters."""
MIN_CRYSTAL_NOISE = 0.02
"""Phase noise well below this, in rad^2/s, is due to the channel rather than a crystal, and has no frequency noise."""
INITIAL_PHASE_NOISE = 1.0
"""The phase noise in rad^2/s that is assumed until it has been measured."""
MIN_PHASE_NOISE, MAX_PHASE_NOISE = 3e-4, 300.0
"""The limits in rad^2/s: from a static channel's 1 degree/sqrt(s) to a carrier that rotates by a radian in one frame.
"""
DELAY_NOISE = 1e-5
DELAY_RATE_NOISE = 1e-3
"""`DELAY_NOISE` is in samples^2/s and this in samples^2/s^3. They allow 0.003 samples/sqrt(s) and 0.03 ppm/sqrt(s)."""
OUTLIER_THRESHOLD = 25.0
"""A squared innovation of this many variances is a jump: Gaussian noise exceeds five sigma once in 1.7 million."""
FREQUENCY_RMS_HZ = 30.0
"""The CFO error after acquisition: half a bin of its spectrum at 1 MS/s."""
CLOCK_RMS = 50e-6
"""The initial error of the sample clock offset. It is inferred from the CFO, but some radios have a crystal for each.
"""
CONVERGENCE_FRAMES = 16
"""Three time constants of a filter with `FREQUENCY_NOISE_RATIO`, at 1 MS/s."""
MAX_PILOT_VARIANCE_RAD2 = 0.03
"""Pilots with a larger angle variance (10 degrees RMS) cannot resolve the typical prediction error."""
ANGLE_AVERAGING_FRAMES = 200
PILOT_INTERVAL_S = 2e-3
"""The approximate interval between pilot symbols."""
SLOPE_INTERVAL_S = 0.06
"""The interval over which one slope of a carrier's frequency is measured: three time constants of the filter."""
MIN_SLOPE_COUNT, MAX_SLOPE_COUNT = 4, 32
"""The numbers of recent slopes from which the frequency drift is estimated. They span 0.25 to 2 seconds."""
DRIFT_SIGNIFICANCE = 3.0
"""A frequency drift is compensated only if it exceeds this many standard errors."""


def wrap_angle(angle_rad: Floats) -> Floats:
    return np.asarray((angle_rad + np.pi) % (2 * np.pi) - np.pi)


def _compute_medians(values: Floats) -> Floats:
    """Return the median of each column. `np.median` is several times slower at this size."""
    sorted_values = np.sort(values, axis=0)
    return np.asarray((sorted_values[(len(values) - 1) // 2] + sorted_values[len(values) // 2]) / 2)


def rescale_noise(process_noise: Floats, innovation_ratio: Floats, update_count: int) -> Floats:
    """Return `process_noise` adapted by innovation matching, so that a Kalman filter predicts its innovation variance.

    The first steps are large, later ones average over 50 frames, and the effect of a single jump is limited.

    Args:
        process_noise: The current estimates, (transmitters,).
        innovation_ratio: The squared innovations divided by their predicted variances, (transmitters,).
        update_count: The number of previous updates.
    """
    weight = max(0.5 * 0.93**update_count, 0.02)
    return np.asarray(process_noise * (1 - weight + weight * np.minimum(innovation_ratio, 10.0)))


@stored_keys(
    time_s="time_s",
    value="value",
    rate="rate",
    value_variance="value_variance",
    covariance="covariance",
    rate_variance="rate_variance",
    acceleration="acceleration",
)
@dataclass
class KalmanFilter:
    """Kalman filters, each with a value and its rate as the state. Arrays are (transmitters,)."""

    time_s: float
    value: Floats
    rate: Floats
    value_variance: Floats
    covariance: Floats
    rate_variance: Floats
    acceleration: Floats | float = 0.0
    """The known change of `rate` per second. It is an input, not a part of the state."""

    @classmethod
    def from_estimate(
        cls, time_s: float, value: Floats, rate: Floats, value_rms: float, rate_rms: float
    ) -> KalmanFilter:
        ones = np.ones(len(value))
        return cls(time_s, value, rate, value_rms**2 * ones, 0 * ones, rate_rms**2 * ones)

    def extrapolate_value(self, time_s: float) -> Floats:
        step_s = time_s - self.time_s
        return self.value + (self.rate + self.acceleration * (step_s / 2)) * step_s

    def extrapolate_rate(self, time_s: float) -> Floats:
        return self.rate + self.acceleration * (time_s - self.time_s)

    def predict(self, time_s: float, value_noise: Floats | float, rate_noise: Floats | float) -> None:
        """Predict to `time_s`, with the process noises `value_noise` in units^2/s and `rate_noise` in units^2/s^3."""
        step_s = time_s - self.time_s
        self.value, self.rate, self.time_s = self.extrapolate_value(time_s), self.extrapolate_rate(time_s), time_s
        covariance, rate_variance = self.covariance, self.rate_variance
        self.covariance = covariance + step_s * (rate_variance + rate_noise * (step_s / 2))
        self.rate_variance = rate_variance + rate_noise * step_s
        self.value_variance = self.value_variance + step_s * (
            covariance + self.covariance + value_noise - rate_noise * (step_s**2 / 6)
        )

    def update(self, innovation: Floats, variance: Floats) -> None:
        """Apply a measurement that exceeds `value` by `innovation` and has the noise `variance`."""
        innovation_variance = self.value_variance + variance
        value_gain, rate_gain = self.value_variance / innovation_variance, self.covariance / innovation_variance
        self.value = self.value + value_gain * innovation
        self.rate = self.rate + rate_gain * innovation
        self.rate_variance = self.rate_variance - rate_gain * self.covariance
        self.value_variance, self.covariance = value_gain * variance, rate_gain * variance


@stored_keys(
    phase_noise="noise",
    angle_variance_rad2="angle_variance_rad2",
    noise_update_count="noise_samples",
    angle_update_count="angle_samples",
    frequency_slopes="frequency_slopes",
    frequency_drift="frequency_drift",
)
@dataclass
class OscillatorEstimates:
    """Estimates of the oscillators' noise, which persist across locks. Arrays are (transmitters,)."""

    phase_noise: Floats
    """Phase noise in rad^2/s."""
    angle_variance_rad2: Floats
    """The variance of each carrier's prediction error, excluding the error common to all transmitters."""
    noise_update_count: int = 0
    angle_update_count: int = 0
    frequency_slopes: list[Floats] = field(default_factory=list)
    """The latest measured changes of the carrier frequencies, in rad/s^2."""
    frequency_drift: Floats | float = 0.0
    """The steady part of those slopes, as from a crystal that warms up. Zero where it is not significant."""

    @classmethod
    def from_prior(cls, transmitter_count: int) -> OscillatorEstimates:
        return cls(np.full(transmitter_count, INITIAL_PHASE_NOISE), np.zeros(transmitter_count))

    @property
    def frequency_noise(self) -> Floats:
        """Frequency noise in rad^2/s^3."""
        return FREQUENCY_NOISE_RATIO * self.phase_noise**2 / (self.phase_noise + MIN_CRYSTAL_NOISE)

    def update_phase_noise(self, innovation_ratio: Floats) -> None:
        phase_noise = rescale_noise(self.phase_noise, innovation_ratio, self.noise_update_count)
        floored_phase_noise = np.maximum(phase_noise, MIN_PHASE_NOISE)
        self.phase_noise = np.minimum(floored_phase_noise, MAX_PHASE_NOISE)
        self.noise_update_count += 1

    def update_frequency_drift(self, slopes: Floats) -> None:
        """Add `slopes`, in rad/s^2, and estimate `frequency_drift` by their median, which ignores frequency steps."""
        self.frequency_slopes = [*self.frequency_slopes[1 - MAX_SLOPE_COUNT :], slopes]
        if (slope_count := len(self.frequency_slopes)) < MIN_SLOPE_COUNT:
            return
        history = np.array(self.frequency_slopes)
        medians = _compute_medians(history)
        # For Gaussian data, a median's standard error is 1.86 median absolute deviations over sqrt(n). Subtracting 3
        # from n allows for the uncertainty of the deviation itself.
        standard_errors = 1.86 * _compute_medians(np.abs(history - medians)) / (slope_count - 3) ** 0.5
        self.frequency_drift = medians * (np.abs(medians) > DRIFT_SIGNIFICANCE * standard_errors)

    def update_angle_variance(self, error_rad: Floats, variance_rad2: Floats) -> None:
        """Update `angle_variance_rad2` from one frame's prediction errors and their measurement variances."""
        weights = np.reciprocal(variance_rad2 + MAX_PILOT_VARIANCE_RAD2 / 3)
        common_rad = math.atan2(np.sin(error_rad).dot(weights), np.cos(error_rad).dot(weights))
        individual_rad2 = wrap_angle(error_rad - common_rad) ** 2 - variance_rad2
        self.angle_update_count += 1
        weight = 1 / min(self.angle_update_count, ANGLE_AVERAGING_FRAMES) * (variance_rad2 < MAX_PILOT_VARIANCE_RAD2)
        self.angle_variance_rad2 = self.angle_variance_rad2 + weight * (individual_rad2 - self.angle_variance_rad2)

    def compute_prediction_variance_rad2(self, horizon_s: float) -> float:
        """Return the median variance of predicting a carrier `horizon_s` ahead.

        It is halved, because half of the noise is the receiver's and therefore common to all transmitters.
        """
        rate_variance = np.sqrt(self.phase_noise * self.frequency_noise)
        return float(
            np.median(
                self.phase_noise * horizon_s + rate_variance * horizon_s**2 + self.frequency_noise * horizon_s**3 / 3
            )
            / 2
        )

    def compute_interpolation_variance_rad2(self, gap_s: float) -> float:
        """Return the largest variance of a carrier angle interpolated between two measurements `gap_s` apart."""
        return float((self.phase_noise * gap_s / 4 + self.frequency_noise * gap_s**3 / 48).max())


@stored_keys(angle="angle", delay="delay", outlier_flags="jumped", frame_count="frames", slope_origin="slope_origin")
@dataclass
class ClockTracker:
    """One lock's carrier and delay estimates, on the receiver's time base."""

    angle: KalmanFilter
    """Each carrier's angle, in radians."""
    delay: KalmanFilter
    """The receiver's sample index minus the transmitter's, for the same sample."""
    outlier_flags: Floats
    """1 where the last angle measurement was an outlier, and otherwise 0."""
    frame_count: int = 0
    slope_origin: tuple[float, Floats] | None = None
    """The time and the carrier frequencies at which the current measurement of their slopes began."""

    @classmethod
    def from_acquisition(
        cls, time_s: float, offsets_hz: Floats, delay_samples: Floats, clock_offsets: Floats, sample_rate_hz: float
    ) -> ClockTracker:
        zeros = np.zeros(len(offsets_hz))
        return cls(
            angle=KalmanFilter.from_estimate(time_s, zeros, 2 * np.pi * offsets_hz, 0, 2 * np.pi * FREQUENCY_RMS_HZ),
            delay=KalmanFilter.from_estimate(
                time_s, delay_samples, -clock_offsets * sample_rate_hz, 0.1, CLOCK_RMS * sample_rate_hz
            ),
            outlier_flags=zeros,
        )

    @property
    def has_converged(self) -> bool:
        return self.frame_count > CONVERGENCE_FRAMES

    def reset_variances(self, time_s: float) -> None:
        """Reset the variances of the angles and delays, because the next measurement defines their origins."""
        angle, delay = self.angle, self.delay
        self.angle = KalmanFilter.from_estimate(
            time_s, angle.extrapolate_value(time_s), angle.rate, 0.01, float(angle.rate_variance.max()) ** 0.5
        )
        self.delay = KalmanFilter.from_estimate(
            time_s, delay.extrapolate_value(time_s), delay.rate, 0.02, float(delay.rate_variance.max()) ** 0.5
        )

    def shift_origins(self, angle_rad: Floats, variance_rad2: Floats, delay_error_samples: Floats) -> None:
        """Shift the angle and delay origins by measured offsets, leaving the rates unchanged.

        `variance_rad2` is the measurement variance of `angle_rad`.
        """
        self.angle.update(np.zeros(len(angle_rad)), variance_rad2)
        self.angle.value, self.delay.value = self.angle.value + angle_rad, self.delay.value + delay_error_samples

    def predict_angles(
        self, time_s: float, oscillators: OscillatorEstimates, channel_noise: Floats | float = 0.0
    ) -> None:
        """Predict the angles to `time_s`. `channel_noise`, in rad^2/s, adds to the phase noise only."""
        self.angle.acceleration = oscillators.frequency_drift
        self.angle.predict(time_s, oscillators.phase_noise + channel_noise, oscillators.frequency_noise)

    def update_angles(self, angle_rad: Floats, variance_rad2: Floats) -> Floats:
        """Apply angles measured at the predicted time. Return each squared innovation over its predicted variance."""
        angle = self.angle
        innovation = wrap_angle(angle_rad - angle.value)
        innovation_ratio = innovation**2 / (angle.value_variance + variance_rad2)
        # Neither a jump nor an angle that may have wrapped undetected carries information about the frequency.
        outlier_mask = innovation_ratio > OUTLIER_THRESHOLD
        reset_mask = outlier_mask | (angle.value_variance > 1.0)
        if reset_mask.any():
            angle.value_variance = np.where(reset_mask, np.pi**2, angle.value_variance)
            angle.covariance = np.where(reset_mask, 0, angle.covariance)
            # Two consecutive jumps indicate a frequency step.
            angle.rate_variance = (
                angle.rate_variance + outlier_mask * self.outlier_flags * (innovation / PILOT_INTERVAL_S) ** 2
            )
        self.outlier_flags = outlier_mask.astype(float)
        angle.update(innovation, variance_rad2)
        return np.asarray(innovation_ratio)

    def measure_slopes(self, oscillators: OscillatorEstimates) -> None:
        """Pass the slopes of the carrier frequencies to `oscillators`, once in each `SLOPE_INTERVAL_S`."""
        time_s, rates = self.angle.time_s, self.angle.rate
        if self.slope_origin:
            origin_s, origin_rates = self.slope_origin
            if time_s - origin_s < SLOPE_INTERVAL_S:
                return
            oscillators.update_frequency_drift((rates - origin_rates) / (time_s - origin_s))
        if self.has_converged:
            self.slope_origin = time_s, rates

    def update_delays(self, time_s: float, delay_error_samples: Floats, variance: Floats) -> None:
        """Apply `delay_error_samples`, the measured minus the predicted delays, with the noise `variance`."""
        self.delay.predict(time_s, DELAY_NOISE, DELAY_RATE_NOISE)
        self.delay.update(delay_error_samples, variance)
        self.frame_count += 1
