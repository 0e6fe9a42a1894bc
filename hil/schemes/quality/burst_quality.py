"""Assessment of a burst from its received values and pilots, without the true updates.

The thresholds are heuristics.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from hil.arrays import Complexes, Floats
from hil.link import Metrics, Reception, Sounding
from hil.schemes.planning.transceiver_plan import SIGNIFICANT_ERROR_RATIO, TransceiverPlan
from hil.schemes.quality.nmse_bound import ESTIMATED_NMSE_DB, create_nmse_metrics
from hil.schemes.quality.sum_error import SumError
from hil.schemes.uplink.context import RoundContext
from hil.updates import Standardization

MIN_FAULT_ERROR_RATIO = 4.0
"""A burst has a fault only if its error exceeds this multiple of the error from noise and channel estimation."""
MAX_CANCELLATION_FACTOR = 3.0
"""Updates that cancel lower the sum's power, and so the tolerated error, by at most this factor."""
PERSISTENT_ERROR_RATIO = 2.0
"""If the sounding predicts this multiple of the tolerated error, a retransmission is unlikely to meet the tolerance."""
DRIFT_TOLERANCE = 1e-4
"""On a link with `holds_gains`, an error of this fraction of the sum's power does not trigger a sounding."""
CORRUPT_POWER_RATIO = 4.0
"""A segment of a vote burst is corrupt if a device's power, or the noise power, deviates by this factor."""
MIN_MOVEMENT_FRACTION = 0.1
"""Movement is suspected if at least this fraction of the gain error is in the magnitudes."""
MAX_CLOCK_FRACTION = 0.25
"""Clock noise can put up to this fraction there, because a rotation within a segment lowers its mean gain."""
MIN_INCREASE_FRACTION = 0.005
"""Between those limits, magnitude increases above this fraction indicate movement, since clock noise causes none."""
MAX_CORRUPT_FRACTION = 0.05
"""The tolerated fraction of corrupt segments. It adds few vote errors to those that the random angles cause."""


@dataclass(frozen=True)
class BurstQuality:
    """The assessment of one transmission attempt."""

    fault: str | None = None
    """A message with the fault and its remedy, or None if the attempt has no fault."""
    is_usable: bool = False
    """Whether the result can be used despite its fault."""
    metrics: Metrics = field(default_factory=dict)
    """Stored with the round if this attempt is selected."""
    error: float = 0.0
    """Any error measure that is comparable among the attempts of one round. The later attempt wins a tie."""
    is_persistent: bool = False
    """Whether a retransmission would have the same fault."""
    discard: Callable[[str], None] = lambda reason: None
    """The `discard` of the attempt's reception."""

    @property
    def sort_key(self) -> tuple[bool, bool, float]:
        """The sort key of attempts. The best attempt has the lowest."""
        return self.fault is not None, self.fault is not None and not self.is_usable, self.error


class AnalogTransmission(NamedTuple):
    """One analog burst, with the sounding and the plan that produced it."""

    sounding: Sounding
    plan: TransceiverPlan
    standardization: Standardization
    variances: Floats
    """The mean square of each standardized row: (senders,)."""
    reception: Reception
    effective_weights: Floats
    """The estimated effective weight of each sender: (senders,)."""


def assess_analog_burst(context: RoundContext, transmission: AnalogTransmission, tolerance_db: float) -> BurstQuality:
    """Assess an analog burst. `tolerance_db` is the tolerated error relative to the power of the sum.

    Only unplanned error is a fault, because a plan for a weak cell accepts noise deliberately.
    """
    sounding, plan, standardization, variances, reception, effective_weights = transmission
    error = SumError.from_reception(plan, reception, effective_weights, standardization, variances, context.weights)
    has_sum = error.total_error and error.true_power
    metrics = (
        create_nmse_metrics(error.total_error / error.true_power, error.nmse_bound)
        if has_sum
        else create_nmse_metrics(None, 0.0)
    )
    quality = BurstQuality(is_usable=True, metrics=metrics, error=error.total_error, discard=reception.discard)
    explained_error = float(plan.compute_noise_variance(plan.noise_power - plan.interference_power))
    explained_error += float(plan.compute_csi_errors(reception.gain_variance) @ variances)
    planned_weights = plan.planned_weights.real
    sum_power = max(error.planned_power, float(planned_weights**2 @ variances) / MAX_CANCELLATION_FACTOR)
    tolerated_error = max(MIN_FAULT_ERROR_RATIO * explained_error, 10 ** (tolerance_db / 10) * sum_power)
    unexpected_error = error.noise_error if _is_ageing_expected(plan, reception) else error.unplanned_error
    if unexpected_error > tolerated_error and sum_power:
        level_db = 10 * np.log10(error.unplanned_error / sum_power)
        cause = _diagnose_error(context, plan, reception, variances, error.unplanned_error)
        # If the error exceeds the sum's power, an estimate of zero is more accurate.
        is_usable = error.unplanned_error < sum_power
        quality = replace(
            quality,
            fault=f"the sum's error is {level_db:z.0f} dB, above tolerance_db ({tolerance_db:g}): {cause}",
            is_usable=bool(is_usable),
            is_persistent=bool(
                is_usable
                and plan.compute_mse(planned_weights, variances)
                > max(PERSISTENT_ERROR_RATIO * tolerated_error, error.unplanned_error / 4)
            ),
        )
    return add_lost_sender_fault(quality, context, sounding)


def _is_ageing_expected(plan: TransceiverPlan, reception: Reception) -> bool:
    """Return whether the link's Doppler shift explains every change of a gain. A retransmission would age as much."""
    if reception.ageing_variance is None:
        return False
    # The MMSE shrinkage of the planned gains at most doubles their error variance.
    variance = reception.ageing_variance + reception.gain_variance + 2 * plan.gain_variance
    mean_square_changes = np.mean(np.abs(reception.mean_gains - plan.gains) ** 2, axis=1)
    return bool((mean_square_changes <= SIGNIFICANT_ERROR_RATIO * variance).all())


def assess_vote_burst(context: RoundContext, sounding: Sounding, powers: Floats, reception: Reception) -> BurstQuality:
    """Assess a vote burst that was sent with linear `powers`, (senders,), from the magnitudes of its gains."""
    planned_powers = powers * np.abs(sounding.gains[context.senders, 0]) ** 2
    received_powers = powers * np.abs(reception.gains[:, :, 0]) ** 2
    expected_noise = (sounding.noise_power - sounding.interference_power) * context.turn_count
    noisy_fraction = float(
        np.mean(
            reception.noise_power
            > max(CORRUPT_POWER_RATIO * expected_noise, planned_powers.mean() / CORRUPT_POWER_RATIO)
        )
    )
    gain_variance = reception.gain_variance + sounding.gain_variance[context.senders]
    if reception.ageing_variance is not None:
        gain_variance += reception.ageing_variance
    amplitude_margin = 4 * np.sqrt(powers * gain_variance)
    min_amplitude, max_amplitude = (
        np.sqrt(planned_powers / CORRUPT_POWER_RATIO) - amplitude_margin,
        np.sqrt(planned_powers * CORRUPT_POWER_RATIO) + amplitude_margin,
    )
    outlier_fractions = ((np.sqrt(received_powers) < min_amplitude) | (np.sqrt(received_powers) > max_amplitude)).mean(
        axis=0
    )
    fault = None
    if noisy_fraction > MAX_CORRUPT_FRACTION:
        fault = reception.disturbance
    elif outlier_fractions.max() > MAX_CORRUPT_FRACTION:
        fault = (
            f"the level of {context.get_sender_name(outlier_fractions.argmax())} "
            "is unstable; check its cable and antenna"
        )
    # If the noise power exceeds the total power of the votes, the outcome is nearly random.
    is_usable = bool(np.mean(reception.noise_power[:, 0] > received_powers.sum(axis=1)) < 0.5)
    quality = BurstQuality(
        fault,
        is_usable,
        {ESTIMATED_NMSE_DB: None},
        error=noisy_fraction + float(outlier_fractions.mean()),
        discard=reception.discard,
    )
    return add_lost_sender_fault(quality, context, sounding)


def add_lost_sender_fault(quality: BurstQuality, context: RoundContext, sounding: Sounding) -> BurstQuality:
    """Return `quality` with a fault for the senders in `sounding.lost`, which no retransmission can recover."""
    if not sounding.lost or not (lost_mask := np.isin(context.senders, sounding.lost)).any():
        return quality
    loss_message = f"{lost_mask.sum()} of {len(lost_mask)} devices left out: {sounding.lost_because}"
    if quality.fault is None:
        return replace(quality, fault=loss_message, is_usable=not lost_mask.all(), is_persistent=True)
    return replace(quality, fault=f"{quality.fault}. Also, {loss_message}")


def _diagnose_error(
    context: RoundContext, plan: TransceiverPlan, reception: Reception, variances: Floats, error: float
) -> str:
    """Return a message with the probable cause of `error`, and the remedy.

    Clock errors rotate the gains, movement also changes their magnitudes, and the link diagnoses any other noise.
    """
    gain_errors = plan.compute_gain_errors(reception.gains).mean(axis=0) * variances
    aligned_gains = _apply_planned_angles(plan, reception.gains)
    magnitude_errors = plan.compute_gain_errors(aligned_gains).mean(axis=0) * variances
    angle_errors = plan.compute_angle_errors() * variances
    if max(gain_errors.sum(), angle_errors.sum()) < error / 3:
        return reception.disturbance
    increased_gains = np.where(np.abs(aligned_gains) > np.abs(plan.gains), aligned_gains, plan.gains)
    increase_error = plan.compute_gain_errors(increased_gains).mean(axis=0) @ variances
    has_increases = increase_error > MIN_INCREASE_FRACTION * gain_errors.sum()
    if magnitude_errors.sum() < (MIN_MOVEMENT_FRACTION if has_increases else MAX_CLOCK_FRACTION) * gain_errors.sum():
        worst_row = int((gain_errors - magnitude_errors).argmax())
        rotation_rad = np.angle(reception.gains * plan.gains.conj())[
            :, worst_row, plan.find_strongest_column(worst_row)
        ]
        drift_deg = np.degrees(np.sqrt(np.mean(rotation_rad**2)))
        remedy = "`packing: real`" if plan.packing == "iq" else "`kind: majority_vote`, which needs no phase lock"
        return (
            f"the carrier of {context.get_sender_name(worst_row)} drifts by {drift_deg:.0f} degrees "
            f"before it can be corrected; share one clock, lower latency_s or carrier_hz, or use {remedy}"
        )
    return (
        f"the gain of {context.get_sender_name(magnitude_errors.argmax())} changes faster than it can be tracked; "
        "keep the room still, lower latency_s, check the mirrors, or try `kind: majority_vote`"
    )


def _apply_planned_angles(plan: TransceiverPlan, gains: Complexes) -> Complexes:
    return np.asarray(np.abs(gains) * np.exp(1j * np.angle(plan.gains)))


def has_channel_changed(plan: TransceiverPlan, gains: Complexes, gain_variance: Floats, *, holds_gains: bool) -> bool:
    """Return whether `gains` raise the error of `plan` by about 1 dB more than estimation errors explain.

    Args:
        plan: The plan, with the gains that it assumed.
        gains: Newer estimates, (segments, senders, phases).
        gain_variance: The error variance of `gains`, (senders,).
        holds_gains: Whether the link corrects the angles itself, so that only the magnitudes count.
    """
    allowed_error = 3 * plan.compute_csi_errors(gain_variance).sum() + plan.noise_variance / 4
    if holds_gains:
        gains = _apply_planned_angles(plan, gains)
        allowed_error += DRIFT_TOLERANCE * (plan.target_weights @ plan.target_weights)
    return bool(plan.compute_gain_errors(gains.sum(0) / len(gains)).sum() > allowed_error)
