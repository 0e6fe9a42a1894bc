"""Orthogonal pilots and the least-squares estimator that every link shares."""

from dataclasses import dataclass

import numpy as np

from hil.arrays import Complexes, Floats

MIN_SPARE_SYMBOLS = 16
"""The minimum number of dimensions that no pilot occupies. They contain only noise, and give the noise estimate."""


@dataclass(frozen=True)
class PilotEstimate:
    """Least-squares estimates of the gains and of the noise power."""

    gains: Complexes
    """(devices, ...)."""
    noise_power: Floats
    """(...)."""
    variance_per_noise: Floats
    """A gain's expected `|error|^2` divided by the noise power: (devices,)."""


def compute_pilot_length(device_count: int, repeat_count: int) -> int:
    """Return the pilot length in symbols: `repeat_count` per device, with at least `MIN_SPARE_SYMBOLS` unoccupied."""
    return max(device_count * repeat_count, device_count + MIN_SPARE_SYMBOLS)


def estimate_gains(received: Complexes, pilot_power: Floats) -> PilotEstimate:
    """Estimate the gains and the noise power by least squares.

    Args:
        received: The received sum of the pilots, (..., length). Device k's is `exp(2j pi k t / length)`.
        pilot_power: Each device's linear transmit power, (devices,).
    """
    device_count, length = len(pilot_power), received.shape[-1]
    spectrum = np.fft.fft(received, norm="forward")
    gains, noise_bins = spectrum[..., :device_count] / np.sqrt(pilot_power), spectrum[..., device_count:]
    return PilotEstimate(
        gains=gains.transpose(-1, *range(gains.ndim - 1)),
        noise_power=np.vecdot(noise_bins, noise_bins).real * length / (length - device_count),
        variance_per_noise=1 / (length * pilot_power),
    )
