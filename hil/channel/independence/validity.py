"""Checks for drift and noise, both of which make correlated states appear independent.

The thresholds are design choices. `benchmarks/independence_calibration.py` measures the resulting error rates.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import hyp2f1

from hil.arrays import Complexes, Floats, Numbers, compute_power
from hil.channel.independence.fading import compute_fading_depths
from hil.channel.independence.samples import Samples, compute_correlation, compute_covariance, get_pair_values
from hil.channel.survey import Survey

MIN_CONTROL_CORRELATION = 0.98
MIN_REPEATABILITY = 0.9
MIN_SIGNAL_FRACTION = 0.5
MIN_FADING_DEPTH = 0.25
"""The depth at a Rician factor of 6.5. Rayleigh fading has a depth of 1."""
MAX_MEAN_POWER_FRACTION = 0.25

LOW_SNR_REMEDY = "raise the transmit gain or --average"


@dataclass(frozen=True)
class Validity:
    control: float | None
    """The correlation between two visits to one state, for the worst device."""
    repeatability: float | None
    """The correlation between repeats, over all states, for the worst device."""
    invalid_reason: str | None
    """The reason why the survey is invalid, or None if it is valid."""


def assess_validity(survey: Survey, samples: Samples) -> Validity:
    """Compare the repeatability and the control of `survey` with their minimums. `samples` is its normalized form."""
    control = repeatability = problem = None
    if samples.errors is not None:
        noise = compute_power(samples.errors).mean(axis=(0, 1, 3, 4))
        signal = np.maximum(compute_power(samples.gains).mean(axis=(0, 1, 3)) - noise, 0)
        noise_per_repeat = survey.repeat_count * noise
        device_repeatability = signal / (signal + noise_per_repeat)
        repeatability = float(device_repeatability.min())
        if repeatability < MIN_REPEATABILITY:
            problem = _describe_invalid_survey(
                survey, "repeats", int(device_repeatability.argmin()), repeatability, MIN_REPEATABILITY
            )
    if survey.control is not None:
        device_controls = compute_control_correlations(survey.gains, survey.control)
        control = float(device_controls.min())
        if control < MIN_CONTROL_CORRELATION:
            problem = _describe_invalid_survey(
                survey, "visits to the control state", int(device_controls.argmin()), control, MIN_CONTROL_CORRELATION
            )
    return Validity(control, repeatability, problem)


def compute_control_correlations(gains: Complexes, control: Complexes) -> Floats:
    """Return each device's correlation between visits to the control state, (devices,).

    `gains` and `control` have the shapes of the `Survey` fields. A phase error counts in full, even a constant one.
    """
    visits = control.astype(complex)
    error = visits.var(axis=-1, ddof=1).mean(axis=(0, 1))
    # A control state in a fade is mostly noise, so compare its error with at least the mean power of all states.
    level = np.maximum(
        compute_power(visits).mean(axis=(0, 1, 3)), compute_power(gains).mean(axis=(0, 1, 3, 4), dtype=float)
    )
    return np.asarray(np.clip(1 - error / np.maximum(level, np.finfo(float).tiny), 0, 1))


def _describe_invalid_survey(survey: Survey, measurement_name: str, device: int, actual: float, minimum: float) -> str:
    first, last = survey.gains[:, :, device, 0].astype(complex), survey.gains[:, :, device, -1].astype(complex)
    # Noise perturbs magnitudes as much as angles, whereas drift changes only angles.
    has_drift = compute_power(first - last).sum() > 6 * np.square(np.abs(first) - np.abs(last)).sum()
    cause = (
        "the phases drift: raise --average, let the radios warm up or share a clock between them"
        if has_drift
        else f"noise or movement is to blame: {LOW_SNR_REMEDY}, and keep the room still"
    )
    owner = f"device {device}'s" if survey.device_count > 1 else "the"
    return (
        f"The survey is invalid: {owner} {measurement_name} correlate at {actual:.3f}, "
        f"and {minimum} is needed; {cause}."
    )


def find_inconclusive_reason(samples: Samples, effective_samples: float) -> str | None:
    """Return the reason why low correlations in `samples` would not show independence, or None if there is none.

    `effective_samples` is their effective sample count.
    """
    signal_fractions = samples.compute_signal_fractions()
    if signal_fractions.min() < MIN_SIGNAL_FRACTION:
        return f"State {samples.states[signal_fractions.argmin()]} is mostly noise; leave it out, or {LOW_SNR_REMEDY}."
    if samples.has_control:
        return None
    static_mask = (compute_fading_depths(samples.gains) < MIN_FADING_DEPTH) | _find_constant_phase_states(samples.gains)
    if static_mask.any():
        return (
            f"State {samples.states[static_mask.argmax()]} hardly changes from placement to placement, "
            "as if only noise had changed; move the antennas half a wavelength or more each time."
        )
    # Drift does not change magnitudes, and for Gaussian gains their correlation follows from the complex one.
    magnitude_correlation = get_pair_values(compute_correlation(compute_covariance(np.abs(samples.rows)))).mean()
    expected_correlation = (
        np.pi / 4 * hyp2f1(-0.5, -0.5, 1, get_pair_values(compute_correlation(samples.measured_covariance)) ** 2).mean()
    )
    if magnitude_correlation - expected_correlation > max(0.04, 0.8 / np.sqrt(effective_samples * len(samples.states))):
        return (
            "The states' magnitudes agree far better than their phases, which is what oscillator drift does; "
            "only a survey with a same-state control can rule that out."
        )
    return None


def _find_constant_phase_states(gains: Complexes) -> Numbers:
    """Return a mask of the states with a significant mean over placements, (states,).

    A state whose gains are all real is the phase reference, and is excluded.
    """
    mean_power_fraction = compute_power(gains.mean(axis=0)).sum(axis=(0, 1)) / compute_power(gains).mean(axis=0).sum(
        axis=(0, 1)
    )
    reference_mask = (np.abs(gains.imag) <= 1e-4 * np.abs(gains.real)).all(axis=(0, 1, 2))
    return np.asarray((mean_power_fraction > MAX_MEAN_POWER_FRACTION + 4 / len(gains)) & ~reference_mask)
