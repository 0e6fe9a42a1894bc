"""Weights that combine independent draws of the scattered field into the field at another antenna or carrier.

The first antenna at the reference carrier uses only the first draw, so adding antennas or carriers does not change its
gains.
"""

from functools import cache

import numpy as np

from hil.arrays import Complexes, Floats

TAP_COUNT = 24
_QUANTILES = -np.log(1 - (np.arange(TAP_COUNT) + 0.5) / TAP_COUNT)
TAP_DELAYS = _QUANTILES / _QUANTILES.std()
"""The delays of equal-power taps that approximate an exponential power delay profile, in RMS delay spreads."""


def compute_carrier_weights(offset_hz: float, delay_spread_s: float) -> Complexes:
    """Return the weight of each draw in the field at `offset_hz` from the reference carrier: (TAP_COUNT,).

    The draws are the Fourier transform of the taps' gains, so the first is their sum. `delay_spread_s` is the RMS
    value.
    """
    return np.fft.ifft(np.exp(-2j * np.pi * offset_hz * delay_spread_s * TAP_DELAYS))


@cache
def compute_antenna_weights(antenna_count: int, spacing_wavelengths: float) -> Floats:
    """Return the weight of each draw at each antenna of a uniform linear array: (antennas, draws).

    It is the Cholesky factor of the correlation matrix `J0(2 pi d)` of isotropic scattering, with d in wavelengths.
    """
    from scipy.special import j0  # The import takes 0.3 s, and independent antennas do not need it.

    positions = spacing_wavelengths * np.arange(antenna_count)
    # A dense array's matrix is numerically singular. Unlike eigenvectors, the Cholesky factor is unique.
    correlations: Floats = j0(2 * np.pi * (positions[:, None] - positions))
    factor: Floats = np.linalg.cholesky(correlations + np.diag(1e-9 * (positions > 0)))
    return factor
