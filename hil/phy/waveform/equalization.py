"""Transmit-side equalization, which gives every tone the same *reference gain*."""

import numpy as np

from hil.arrays import POWER_EPSILON, Complexes, Floats, compute_power
from hil.phy.waveform.frame import EQUALIZER_POWER_BUDGET

MAX_BOOST = 3.0
"""The maximum amplitude gain of a tone. With Rayleigh fading over the tones, 3% of them exceed it."""
PLANNED_POWER = 1.2
"""The maximum equalizer power for a new reference gain. The rest of `EQUALIZER_POWER_BUDGET` is reserved for drift."""
MIN_GAIN_FRACTION = 0.4
"""Drift headroom reduces a reference gain to no less than this fraction, so it costs at most 8 dB of SNR."""


def compute_reference_gains(tones: Complexes, fade_margin: Floats | float = 0.0) -> Complexes:
    """Return the gains that the equalizer can maintain on all tones within its power budget: (..., tones) -> (...).

    The magnitude is not that of the mean over the tones, which a timing offset reduces although correcting the offset
    takes no power.

    Args:
        tones: The frequency responses.
        fade_margin: The drop in a response's magnitude after which its gain must still be attainable.
    """
    magnitudes = np.abs(tones).mean(-1, dtype=float) + POWER_EPSILON
    for _ in range(3):  # Lowering a gain takes more of the tones below `MAX_BOOST`.
        magnitudes /= np.sqrt(
            np.maximum(compute_power(_invert_with_limit(tones, magnitudes + 0j)).mean(-1) / PLANNED_POWER, 1)
        )
    magnitudes = np.clip(
        EQUALIZER_POWER_BUDGET**0.5 * (magnitudes - fade_margin), MIN_GAIN_FRACTION * magnitudes, magnitudes
    )
    return np.asarray(magnitudes * np.exp(1j * np.angle(tones.mean(-1))) * tones.any(-1))


def compute_equalizer(tones: Complexes, gains: Complexes) -> Complexes:
    """Return the factors `gains / tones`, limited by `MAX_BOOST` and the power budget: (transmitters, tones).

    If a fade exceeds the power budget, the gain falls below `gains`, and the pilots report that.
    """
    inverse = _invert_with_limit(tones, gains)
    max_energy = EQUALIZER_POWER_BUDGET * inverse.shape[1]
    inverse *= np.sqrt(max_energy / np.maximum(np.vecdot(inverse, inverse).real, max_energy))[:, None]
    return inverse.astype(np.complex64, copy=False)


def compute_notch_power(tones: Complexes, gains: Complexes) -> Floats:
    """Return the variance over the equalized tones due to notches beyond `MAX_BOOST`: (..., tones) -> (...)."""
    return np.asarray(np.var(_invert_with_limit(tones, gains) * tones, axis=-1), dtype=float)


def _invert_with_limit(tones: Complexes, gains: Complexes) -> Complexes:
    magnitudes = np.abs(tones) + 1e-15
    gains = gains.astype(np.complex64)[..., None]
    inverse_powers = np.reciprocal(magnitudes * np.maximum(magnitudes, np.abs(gains) / MAX_BOOST))
    return np.asarray(tones.conj() * inverse_powers * gains)
