"""The error of a digital round's mean, estimated from the received updates."""

from collections.abc import Sequence

import numpy as np

from hil.arrays import Floats, Numbers, compute_mean_square
from hil.link import Metrics
from hil.schemes.digital.blocks import QuantizedUpdate
from hil.schemes.quality.nmse_bound import Mismatch, compute_nmse_bound, create_nmse_metrics


def estimate_nmse(
    received_updates: Sequence[QuantizedUpdate],
    delivered_mask: Numbers,
    weights: Floats,
    mean: Floats,
    missing_rms: Floats,
) -> Metrics:
    """Return the NMSE metrics for quantization and missing updates, assuming that the received bits are correct.

    The likely NMSE assumes that a missing update differs from the others as much as those differ among themselves.

    Args:
        received_updates: The updates of the senders in `delivered_mask`.
        delivered_mask: (senders,).
        weights: The intended weights, (senders,).
        mean: The estimate, (length,).
        missing_rms: The root mean square of each missing update, which is side information. Only the bound uses it.
    """
    if not received_updates:
        return create_nmse_metrics(1.0, 1.0)
    normalized_weights = delivered_mask * weights / weights[delivered_mask].sum()
    quantization_errors, powers = np.transpose(
        [_estimate_error_and_energy(update) for update in received_updates]
    ) / len(mean)
    error, mean_power = float(normalized_weights[delivered_mask] ** 2 @ quantization_errors), compute_mean_square(mean)
    mismatch = Mismatch(float(weights[delivered_mask].sum()), float(weights[~delivered_mask] @ missing_rms))
    nmse_bound = (
        compute_nmse_bound(mean_power, error, len(mean), [mismatch]) if powers.any() or missing_rms.any() else 0.0
    )
    mean_power -= error
    if not delivered_mask.all():
        mean_row_power = float(normalized_weights[delivered_mask] @ (powers - quantization_errors))
        row_variance = (
            max(mean_row_power - mean_power, 0) / (1 - normalized_weights @ normalized_weights)
            if len(received_updates) > 1
            else mean_row_power
        )
        error += row_variance * float((normalized_weights - weights) @ (normalized_weights - weights))
        mean_power -= row_variance * float(normalized_weights @ normalized_weights - weights @ weights)
    return create_nmse_metrics(error / mean_power if error > 0 and mean_power > 0 else None, nmse_bound)


def _estimate_error_and_energy(update: QuantizedUpdate) -> tuple[float, float]:
    """Return the quantization error and the energy of `update`, both as sums of squares over its values.

    Stochastic rounding has a variance of a sixth of the squared step, or of the value times the step for values far
    below one step. The formula interpolates between the two.
    """
    zero_level = 2 ** (update.bit_depth - 1) - 1
    magnitudes, squared_steps = (
        np.abs(update.levels.astype(np.float32) - zero_level),
        (update.scales.astype(float) / zero_level) ** 2,
    )
    magnitude_sums = magnitudes.sum(axis=1)
    quantization_errors = magnitude_sums / (1 + 6 * magnitude_sums / magnitudes.shape[1])
    return float(quantization_errors @ squared_steps), float(np.vecdot(magnitudes, magnitudes) @ squared_steps)
