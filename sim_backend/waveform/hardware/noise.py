"""Thermal noise and phase jitter."""

import math
from functools import cache

import numpy as np

from hil.arrays import Complexes, Floats
from hil.seeds import create_rng

JITTER_TABLE_SIZE = 1 << 18
MIN_FFT_SIZE = 4096


@cache
def _get_jitter_table(jitter_deg: float) -> Complexes:
    angles_rad = math.radians(jitter_deg) * create_rng(0, "phase jitter").standard_normal(JITTER_TABLE_SIZE, np.float32)
    return compute_phasors(angles_rad)


def compute_phasors(angles_rad: Floats) -> Complexes:
    """Return `exp(1j * angles_rad)` in single precision. NumPy computes it ten times faster by cosine and sine."""
    angles_rad = angles_rad.astype(np.float32, copy=False)
    result = np.empty(angles_rad.shape, np.complex64)
    result.real, result.imag = np.cos(angles_rad), np.sin(angles_rad)
    return result


def generate_white_noise(count: int, power: float, rng: np.random.Generator) -> Complexes:
    """Return `count` samples of circular Gaussian noise of `power`."""
    components = rng.standard_normal(2 * count, np.float32)
    components *= (power / 2) ** 0.5
    return components.view(np.complex64)


def generate_band_noise(count: int, density: float, low: float, high: float, rng: np.random.Generator) -> Complexes:
    """Return `count` samples of white noise of power `density`, band-limited to `low..high` cycles per sample."""
    bins = np.fft.fftfreq(size := max(1 << (count - 1).bit_length(), MIN_FFT_SIZE))
    return np.fft.ifft(generate_white_noise(size, density, rng) * ((low <= bins) & (bins < high)), norm="ortho")[:count]


def add_jitter(samples: Complexes, jitter_deg: float, rng: np.random.Generator) -> None:
    """Rotate each sample in place by an independent angle with the RMS `jitter_deg`.

    The angles are a random slice of a long table, which is as white as new draws. With new draws, a sum of 8
    transmitters takes about 10% more CPU time.
    """
    if jitter_deg:
        start_index = int(rng.random() * (JITTER_TABLE_SIZE - samples.size))
        samples *= _get_jitter_table(jitter_deg)[start_index : start_index + samples.size].reshape(samples.shape)
