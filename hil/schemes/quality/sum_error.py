"""Estimation of the error of an analog sum from its reception, without the true updates.

The error has two parts. The first is misalignment: each sender's effective weight, which its pilots measure, deviates
from its intended weight. The second is noise-like, and a link that spreads the burst measures it directly on values
that were sent as zero. The total misalignment error and the power of the true sum depend on the correlation of the
rows. The model has one correlation for all pairs of rows, which is estimated from the power of the received sum.
"""

import math
from dataclasses import dataclass

import numpy as np

from hil.arrays import Floats, compute_mean_square
from hil.link import Reception
from hil.schemes.planning.transceiver_plan import TransceiverPlan
from hil.schemes.quality.nmse_bound import CONFIDENCE_SIGMAS, Mismatch, compute_nmse_bound
from hil.updates import Standardization

NOISE_RELATIVE_STD = 0.1
"""The relative standard error of the noise-like part. The minimum number of check values measures it to 12%."""
PRIOR_LOG_POWER_STD = 1.0
"""The prior standard deviation of the natural logarithm of the sum's power, about that of uncorrelated rows."""
MIN_POWER_FRACTION = 1e-3
"""The lower bound on the sum's power, as a fraction of that of uncorrelated rows. A design choice."""
ROUNDING_ERROR = 1e-7
"""The relative error of a sum in single precision."""
_UNIT_GRID = np.linspace(0, 1, 200)


@dataclass(frozen=True)
class SumError:
    """Mean squares per value, in the units of the standardized payload."""

    total_error: float
    """The error against the sum with the intended weights."""
    unplanned_error: float
    """The error against the sum with the planned weights."""
    noise_error: float
    """The part of `unplanned_error` that does not depend on the gains."""
    true_power: float
    planned_power: float
    """The powers of the sums with the intended and with the planned weights."""
    nmse_bound: float
    """An upper bound on the true NMSE, which does not assume a common correlation. It may be infinite."""

    @classmethod
    def from_reception(
        cls,
        plan: TransceiverPlan,
        reception: Reception,
        effective_weights: Floats,
        standardization: Standardization,
        variances: Floats,
        weights: Floats,
    ) -> SumError:
        """Estimate the errors of `reception`.

        `effective_weights`, the standardized rows' mean squares `variances` and the intended `weights` are (senders,).
        """
        deviations = np.sqrt(variances)
        noise, max_noise, variation_error = _estimate_noise_powers(plan, reception, variances)
        received_power = compute_mean_square(reception.values)
        correlation = _estimate_correlation(received_power, noise + variation_error, effective_weights * deviations)

        def compute_sum_power(row_weights: Floats) -> float:
            amplitudes = row_weights * deviations
            uncorrelated_power = float(amplitudes @ amplitudes)
            return max(
                uncorrelated_power + correlation * (float(amplitudes.sum()) ** 2 - uncorrelated_power),
                MIN_POWER_FRACTION * uncorrelated_power,
            )

        # The error of the effective weights that remains after combining the sounding and the burst's pilots.
        sounding_errors = plan.compute_csi_errors()
        pilot_errors = plan.compute_csi_errors(reception.gain_variance / len(reception.gains)) - sounding_errors
        unobserved_error = float(
            variances @ (sounding_errors * pilot_errors / (sounding_errors + pilot_errors + 1e-300))
        )
        offset = standardization.offset / (standardization.scale or 1)
        restored_offset = offset * float(plan.target_weights.sum())
        # The bound is for the estimate, which is the received values plus the offset that the server adds back.
        estimate_power, true_power = received_power, compute_sum_power(weights)
        if offset:
            received_mean = float(reception.values.mean(dtype=np.float64))
            estimate_power += restored_offset * (restored_offset + 2 * received_mean)
            true_power += offset * (offset + 2 * received_mean)
        max_unobserved_error = float(variances @ np.maximum(sounding_errors, pilot_errors)) + variation_error
        subcarrier_error = float(variances @ plan.weight_variance)
        max_unobserved_error += subcarrier_error
        rounding_rms = ROUNDING_ERROR * (float(weights @ deviations) + abs(offset))
        mismatches = []
        for factor in (1.0, _fit_factor(effective_weights * deviations, weights * deviations)):
            residual_rms = _bound_residual(
                (factor * effective_weights - weights) * deviations, factor**2 * max_unobserved_error
            )
            mismatches.append(Mismatch(factor, residual_rms + abs(factor * restored_offset - offset) + rounding_rms))
        planned_weights = plan.planned_weights.real
        return cls(
            total_error=noise
            + variation_error
            + unobserved_error
            + subcarrier_error
            + compute_sum_power(effective_weights - weights)
            + (restored_offset - offset) ** 2,
            unplanned_error=noise
            + variation_error
            + unobserved_error
            + compute_sum_power(effective_weights - planned_weights),
            noise_error=noise,
            true_power=max(true_power, MIN_POWER_FRACTION * compute_sum_power(weights)),
            planned_power=compute_sum_power(planned_weights),
            nmse_bound=compute_nmse_bound(estimate_power, max_noise, len(reception.values), mismatches),
        )


def _fit_factor(effective_amplitudes: Floats, intended_amplitudes: Floats) -> float:
    """Return the least-squares factor that inverts a plan's attenuation of the whole sum."""
    effective_power = float(effective_amplitudes @ effective_amplitudes)
    return float(effective_amplitudes @ intended_amplitudes) / effective_power if effective_power else 1.0


def _bound_residual(amplitudes: Floats, unobserved_power: float) -> float:
    """Bound the root mean square of a sum of rows with these signed `amplitudes`, (senders,), plus a random part.

    The worst case has every row aligned with the sign of its amplitude. With many senders that is too improbable, so
    the bound is then that of identical rows plus rows whose signs are independent of the channel.
    """
    worst_case = float(np.abs(amplitudes).sum()) + CONFIDENCE_SIGMAS * math.sqrt(unobserved_power)
    random_power = float(amplitudes @ amplitudes) + unobserved_power
    return min(worst_case, abs(float(amplitudes.sum())) + CONFIDENCE_SIGMAS * math.sqrt(random_power))


def _estimate_noise_powers(
    plan: TransceiverPlan, reception: Reception, variances: Floats
) -> tuple[float, float, float]:
    """Return the noise variance's best and highest estimates, and the error from gain variation and I/Q leakage."""
    if reception.check_error is not None:
        return reception.check_error, reception.check_error, 0.0
    # The pilots' noise is subtracted, because it is indistinguishable from gain variation and I/Q leakage.
    segment_weights = plan.compute_effective_weights(reception.gains)
    segment_count = len(segment_weights)
    weight_deviations = segment_weights - segment_weights.real.sum(0) / segment_count
    variation_error = np.vdot(weight_deviations, weight_deviations * variances).real / segment_count
    pilot_noise_error = (plan.compute_csi_errors(reception.gain_variance) - plan.compute_csi_errors()) @ variances
    burst_noise, sounding_noise = (
        float(plan.compute_noise_variance(reception.noise_power).sum()) / segment_count,
        plan.noise_variance,
    )
    # A sounding is longer than a burst's pilots, so its noise estimate is used unless the noise has changed.
    noise = (
        sounding_noise if abs(burst_noise - sounding_noise) < 4 * NOISE_RELATIVE_STD * sounding_noise else burst_noise
    )
    return noise, max(burst_noise, sounding_noise), max(float(variation_error - pilot_noise_error), 0)


def _estimate_correlation(received_power: float, noise: float, amplitudes: Floats) -> float:
    """Estimate the rows' common correlation, from the posterior mean of the logarithm of the sum's power.

    The model is `received_power = noise + uncorrelated_power + correlation * cross_power`. `amplitudes`, (senders,),
    are the rows' standard deviations times their effective weights.
    """
    uncorrelated_power = float(amplitudes @ amplitudes)
    cross_power = float(amplitudes.sum()) ** 2 - uncorrelated_power
    if cross_power <= 0:
        return 0.0
    measured_ratio, ratio_std = (
        (received_power - noise) / uncorrelated_power,
        NOISE_RELATIVE_STD * noise / uncorrelated_power + 1e-9,
    )
    min_ratio, max_ratio = (
        min(max(measured_ratio + sigma_count * ratio_std, MIN_POWER_FRACTION), 1 + cross_power / uncorrelated_power)
        for sigma_count in (-5, 5)
    )
    log_ratios = math.log(min_ratio) + math.log(max_ratio / min_ratio) * _UNIT_GRID
    deviance = ((np.exp(log_ratios) - measured_ratio) / ratio_std) ** 2 + (log_ratios / PRIOR_LOG_POWER_STD) ** 2
    posterior = np.exp((deviance.min() - deviance) / 2)
    return (math.exp(posterior @ log_ratios / posterior.sum()) - 1) * uncorrelated_power / cross_power
