"""The receiver: successive interference cancellation, using only the link's measurements.

The constants are heuristics.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from hil.arrays import Complexes, Floats, Ints, Numbers
from hil.link import Reception, Sounding
from hil.serialization import stored_keys

INTERFERENCE_RATIO = 2.0
"""A burst's few pilots override the sounding's noise power only if they measure this multiple of it."""
NOISE_MARGIN = 1.05
"""Up to this multiple of the sounded noise power is within the sounding's estimation error."""
FORGETTING_FACTOR = 0.7
"""The forgetting factor of the distortion fit, per burst."""
SOUNDING_WEIGHT = 1e6
"""The weight of a sounding in the distortion fit, equal to that of 10,000 symbols at an SNR of 10 dB."""

Detector = Callable[[Complexes, Complexes, Floats], tuple[Complexes, Numbers]]
"""Maps received symbols, one device's gains and the interference-plus-noise power, each (symbols,), to a decision.

The decision is the device's symbols, and the mask of those to cancel.
"""


@dataclass(frozen=True)
class ReceivedBurst:
    """A received burst with its channel estimates, normalized to a noise power of 1."""

    values: Complexes
    """(symbols,)."""
    amplitudes: Complexes
    """The gain times the square root of the transmit power: (devices, segments)."""
    sounded_distortion: float
    interference: Floats
    """The interference-plus-noise power at the burst's pilots, or zero where noise explains it: (segments,)."""
    lengths: Ints
    """The number of symbols that each device sent: (devices,)."""

    @classmethod
    def from_reception(
        cls, reception: Reception, sounding: Sounding, column: int, devices: Ints, powers: Floats, lengths: Ints
    ) -> ReceivedBurst:
        """Combine the gains in `column` of `sounding` with those of `reception`. The arrays are (devices,).

        The sounding is more precise but older than the burst's pilots, so its weight falls as they deviate from it.
        """
        sounded_gains, variance = sounding.gains[devices, column, None], reception.gain_variance
        change = reception.gains[:, :, 0].T - sounded_gains
        noise_threshold = variance * (1 + 6 / np.sqrt(change.shape[1]))
        prior_variance = sounding.gain_variance[devices] + np.maximum(
            (np.abs(change) ** 2).mean(axis=1) - noise_threshold, 0
        )
        pilot_weight = np.divide(
            prior_variance, prior_variance + variance, out=np.ones(len(devices)), where=variance > 0
        )
        relative_noise, noise_rms = reception.noise_power[:, 0] / sounding.noise_power, sounding.noise_power**0.5
        amplitudes = (sounded_gains + pilot_weight[:, None] * change) * np.sqrt(powers)[:, None] / noise_rms
        values = reception.values[0] / noise_rms
        return cls(
            values, amplitudes, sounding.distortion, relative_noise * (relative_noise > INTERFERENCE_RATIO), lengths
        )


@stored_keys(moment="moment", weight="weight")
@dataclass
class DistortionEstimator:
    """The fraction of the received power that remains after cancellation: phase noise, I/Q images and gain errors.

    A sounding measures only part of it. This is a least-squares fit to recent bursts, so strong bursts dominate.
    """

    moment: float = 0.0
    weight: float = 0.0

    def estimate_fraction(self, sounded_distortion: float) -> float:
        """Return the estimated fraction. It stays near `sounded_distortion` until bursts are strong enough."""
        return max((self.moment + SOUNDING_WEIGHT * sounded_distortion) / (self.weight + SOUNDING_WEIGHT), 0.0)

    def update_fit(
        self, residual_powers: Floats, received_powers: Floats, segment_indices: Ints, symbol_counts: Ints | int = 1
    ) -> None:
        """Update the fit from each symbol's residual power, received power and segment index: (symbols,).

        It follows the 90th percentile of the segments, since a plan must also work in the poor ones. Each entry
        stands for `symbol_counts` equal symbols.
        """
        if not len(segment_indices):
            return
        total_powers = symbol_counts * received_powers
        moments = np.bincount(segment_indices, (residual_powers - NOISE_MARGIN) * total_powers)
        weights = np.bincount(segment_indices, received_powers * total_powers)
        moments, weights = moments[weights > 0], weights[weights > 0]
        fraction = np.quantile(moments / weights, 0.9, weights=weights, method="inverted_cdf")
        self.moment = FORGETTING_FACTOR * self.moment + float(fraction * weights.sum())
        self.weight = FORGETTING_FACTOR * self.weight + float(weights.sum())


def cancel_interference(
    burst: ReceivedBurst, detectors: Sequence[Detector], distortion: DistortionEstimator | None = None
) -> None:
    """Run each device's detector in order of falling power, and subtract its symbols before the next.

    If `distortion` is given, it raises the assumed noise power and is updated from the residual.
    """
    residual, segment_count = burst.values.astype(np.complex64), len(burst.interference)
    segment_starts = -(-np.arange(segment_count + 1) * len(residual) // segment_count)

    def expand_segments(segment_values: Numbers, length: int) -> Numbers:
        return np.repeat(segment_values, np.diff(np.minimum(segment_starts, length)))

    powers = np.abs(burst.amplitudes).astype(float) ** 2
    received_powers = np.zeros(len(residual))
    for power, length in zip(powers, burst.lengths, strict=True):
        received_powers[:length] += expand_segments(power, length)
    distortion_fraction = distortion.estimate_fraction(burst.sounded_distortion) if distortion else 0.0
    noise_floor = np.maximum(
        1 + distortion_fraction * received_powers, expand_segments(burst.interference, len(residual))
    ).astype(np.float32)
    uncancelled_powers = received_powers.copy()
    failure_counts, success_counts = np.zeros((2, len(residual)), dtype=np.int16)
    for row in np.argsort(-powers.mean(axis=1), kind="stable"):
        length = burst.lengths[row]
        gains = expand_segments(burst.amplitudes[row].astype(np.complex64), length)
        device_powers = expand_segments(powers[row], length)
        uncancelled_powers[:length] -= device_powers
        interference_powers = noise_floor[:length] + np.abs(uncancelled_powers[:length].astype(np.float32))
        symbols, decoded_mask = detectors[row](residual[:length], gains, interference_powers)
        success_counts[:length] += decoded_mask
        if not decoded_mask.all():
            symbols = symbols * decoded_mask
            uncancelled_powers[:length] += device_powers * ~decoded_mask
            failure_counts[:length] += ~decoded_mask
        residual[:length] -= gains * symbols
    if distortion:
        informative_mask = select_informative_symbols(failure_counts, success_counts)
        residual_powers = np.abs(residual[informative_mask]) ** 2 - uncancelled_powers[informative_mask]
        segment_indices = expand_segments(np.arange(segment_count), len(residual))[informative_mask]
        distortion.update_fit(residual_powers, received_powers[informative_mask], segment_indices)


def select_informative_symbols(failure_counts: Ints, success_counts: Ints) -> Numbers:
    """Return the mask of the symbols for the distortion fit, from the numbers of devices that were decoded in each.

    Where several devices failed, the cause may be an interferer, which does not predict later bursts.
    """
    return np.asarray((failure_counts <= 1) & (success_counts > 0))
