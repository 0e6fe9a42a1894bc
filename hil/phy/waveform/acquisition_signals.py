"""Signals for detecting several simultaneous transmitters before there is a lock.

A transmitter's *acquisition tones* give its CFO, and its *preamble*, one frame of noise, gives its stream delay.
"""

from functools import cache

import numpy as np
from scipy import fft

from hil.arrays import Complexes, Numbers
from hil.phy.waveform.frame import FRAME_SAMPLES, compute_phasors

TONE_COUNT = 6
TONE_SPAN = 0.19
"""The tones lie within this fraction of the sample rate on either side of the carrier."""
PREAMBLE_BANDWIDTH = 0.6
"""The preamble's bandwidth as a fraction of the sample rate."""


@cache
def get_tone_bins(transmitter_count: int) -> Numbers:
    """Return each transmitter's tone frequencies in cycles per frame, (transmitter_count, TONE_COUNT)."""
    max_bin = int(TONE_SPAN * FRAME_SAMPLES)
    return (
        np.random.default_rng(0)
        .permutation(np.arange(-max_bin, max_bin))[: transmitter_count * TONE_COUNT]
        .reshape(transmitter_count, -1)
    )


@cache
def generate_tones(transmitter_count: int) -> Complexes:
    """Return one period of each transmitter's tones at unit power, (transmitter_count, FRAME_SAMPLES)."""
    spectra = np.zeros((transmitter_count, FRAME_SAMPLES), dtype=np.complex64)
    np.put_along_axis(spectra, get_tone_bins(transmitter_count), TONE_COUNT**-0.5, axis=1)
    return np.asarray(fft.ifft(spectra, norm="forward"))


def generate_preambles(transmitter_count: int, seed: int) -> Complexes:
    """Return band-limited noise of unit power, seeded by `seed`: (transmitter_count, FRAME_SAMPLES)."""
    band_mask = np.abs(fft.fftfreq(FRAME_SAMPLES)) < PREAMBLE_BANDWIDTH / 2
    angles_rad = np.random.default_rng(seed).uniform(0, 2 * np.pi, (transmitter_count, FRAME_SAMPLES))
    return np.asarray(
        fft.ifft(compute_phasors(angles_rad) * band_mask / np.float32(PREAMBLE_BANDWIDTH**0.5), norm="ortho")
    )
