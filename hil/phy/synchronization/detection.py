"""Detecting the acquisition tones and the preambles in received samples."""

from dataclasses import dataclass

import numpy as np
from scipy import fft

from hil.arrays import POWER_EPSILON, Complexes, Floats, Numbers, compute_power
from hil.phy.estimation.pilot_fit import interpolate_peak
from hil.phy.waveform.acquisition_signals import PREAMBLE_BANDWIDTH, TONE_COUNT, get_tone_bins
from hil.phy.waveform.frame import FRAME_SAMPLES

MAX_OFFSET = 0.2
"""The CFO search range as a fraction of the sample rate. At 1 MS/s it covers +-50 ppm up to 4 GHz."""
DETECTION_FRAMES = 4
TONE_THRESHOLD = 6.0
"""Minimum ratio of each tone's power to the noise in its bin. Noise exceeds it in all six with probability e^-36."""
MIN_SNR = 0.03
"""Minimum linear SNR (-15 dB). A weaker transmitter is detectable, but a pilot symbol's angle error exceeds 25 degrees.
"""
PREAMBLE_THRESHOLD = 28 / PREAMBLE_BANDWIDTH / FRAME_SAMPLES
"""Detection threshold for the squared normalized correlation. Noise exceeds it with a probability of about e^-28."""

_BIN_COUNT = DETECTION_FRAMES * FRAME_SAMPLES
_LOBE_BINS = 4
_NEIGHBOUR_OFFSETS = np.arange(-8 * _LOBE_BINS, 8 * _LOBE_BINS + 1)
_WINDOW = np.kaiser(_BIN_COUNT, 11).astype(np.float32)


@dataclass(frozen=True)
class CarrierDetection:
    """The result of searching for each transmitter's acquisition tones. Arrays are (transmitters,)."""

    detected_mask: Numbers
    offsets: Floats
    """The CFOs, in cycles per sample."""
    powers: Floats
    noise_power: float

    def __add__(self, other: CarrierDetection) -> CarrierDetection:
        """Merge the results for two disjoint groups. The entries of undetected transmitters are zero."""
        noise_power = max(self.noise_power, other.noise_power)
        return CarrierDetection(
            self.detected_mask | other.detected_mask,
            self.offsets + other.offsets,
            self.powers + other.powers,
            noise_power,
        )


def detect_tones(samples: Complexes, sender_mask: Numbers) -> CarrierDetection:
    """Detect the acquisition tones of the transmitters in `sender_mask`, and estimate their CFOs and powers.

    The detection statistic is a pattern's weakest tone, so neither a spur nor another pattern can trigger it.

    Args:
        samples: `DETECTION_FRAMES` consecutive frames, flattened.
        sender_mask: The transmitters to search for, (transmitters,).
    """
    transmitter_count = len(sender_mask)
    spectrum = compute_power(fft.fft(samples * _WINDOW)) / (_BIN_COUNT * (_WINDOW**2).sum()) + POWER_EPSILON
    noise_floor = float(np.median(fft.fftshift(spectrum)[_BIN_COUNT // 8 : -_BIN_COUNT // 8]) / np.log(2))
    shifts = np.arange(-int(MAX_OFFSET * _BIN_COUNT), int(MAX_OFFSET * _BIN_COUNT))
    lobe_offsets = np.arange(-_LOBE_BINS, _LOBE_BINS + 1)
    detected_mask, offsets, powers = (
        np.zeros(transmitter_count, dtype=bool),
        np.zeros(transmitter_count),
        np.zeros(transmitter_count),
    )
    for index in np.flatnonzero(sender_mask).tolist():
        bins = get_tone_bins(transmitter_count)[index] * DETECTION_FRAMES
        min_tone_powers = spectrum[bins[:, None] + shifts].min(axis=0)
        shift = shifts[min_tone_powers.argmax()]
        lobes = spectrum[bins[:, None] + shift + lobe_offsets]
        # A strong transmitter's phase noise raises the floor around its tones enough to resemble a weak one's tones.
        local_floors = np.median(spectrum[bins[:, None] + shift + _NEIGHBOUR_OFFSETS], axis=1) / np.log(2)
        detected_mask[index] = (spectrum[bins + shift] > TONE_THRESHOLD * np.maximum(local_floors, noise_floor)).all()
        # The median rejects a tone that collides with another pattern's.
        offsets[index] = (shift + np.median([interpolate_peak(np.log(row)) for row in lobes]) - _LOBE_BINS) / _BIN_COUNT
        powers[index] = TONE_COUNT * max(np.median(lobes.sum(axis=1)) - len(lobe_offsets) * noise_floor, noise_floor)
    detected_mask &= powers > MIN_SNR * noise_floor * _BIN_COUNT
    return CarrierDetection(detected_mask, offsets * detected_mask, powers * detected_mask, noise_floor * _BIN_COUNT)


class PreambleDetector:
    """Matched filters for the preambles, applied to consecutive frames."""

    def __init__(self, reference_samples: Complexes) -> None:
        self._filters = fft.fft(reference_samples, 3 * FRAME_SAMPLES).conj() / np.float32(FRAME_SAMPLES**0.5)
        self._recent_samples = np.zeros(3 * FRAME_SAMPLES, dtype=np.complex64)
        self._peak_correlations = np.full(len(reference_samples), PREAMBLE_THRESHOLD)
        self.arrival_samples = np.full(len(reference_samples), np.nan)
        """The receiver's sample index at the start of each preamble, or NaN until it is detected."""

    def process_frame(self, samples: Complexes, frame_number: int) -> None:
        """Correlate the frame `frame_number`, and update `arrival_samples` for each new highest peak."""
        self._recent_samples = np.concatenate([self._recent_samples[FRAME_SAMPLES:], samples])
        # Consecutive windows of start indices overlap, so that a peak on a boundary lies entirely within one of them.
        start_indices = np.arange(FRAME_SAMPLES - 16, 2 * FRAME_SAMPLES + 1)
        filter_powers = compute_power(fft.ifft(fft.fft(self._recent_samples) * self._filters)[:, start_indices])
        cumulative_energy = np.concatenate([[0], np.cumsum(compute_power(self._recent_samples), dtype=float)])
        correlations = filter_powers / (
            cumulative_energy[start_indices + FRAME_SAMPLES]
            - cumulative_energy[start_indices]
            + 1e-6 * cumulative_energy[-1]
            + POWER_EPSILON
        )
        for index in np.flatnonzero(correlations.max(axis=1) > self._peak_correlations * 0.999):
            self._peak_correlations[index] = correlations[index].max()
            self.arrival_samples[index] = (
                (frame_number - 2) * FRAME_SAMPLES + start_indices[0] + interpolate_peak(np.sqrt(correlations[index]))
            )
