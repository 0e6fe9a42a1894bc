"""Gray-mapped square QAM of unit power, labelled as in 5G.

Bits are (..., bits per symbol, symbols): even rows map to I and odd rows to Q, the most reliable first.
"""

import numpy as np

from hil.arrays import Complexes, Floats, Ints


def modulate(bits: Ints) -> Complexes:
    """Map `bits` to symbols: (..., bits per symbol, symbols) -> (..., symbols)."""
    bits_per_axis = bits.shape[-2] // 2
    signs = 1 - 2 * bits.astype(np.int8)
    levels = signs[..., -2:, :]
    for row in reversed(range(bits_per_axis - 1)):
        levels = signs[..., 2 * row : 2 * row + 2, :] * (2 ** (bits_per_axis - 1 - row) - levels)
    # Interleaving I and Q as the two bytes of a word keeps every pass contiguous.
    level_bytes = levels.view(np.uint8)
    words = level_bytes[..., 1, :].astype("<u2", order="C")
    words *= 256
    words += level_bytes[..., 0, :]
    components = words.view(np.int8).astype(np.float32)
    components *= np.float32(_compute_half_spacing(bits_per_axis))
    return components.view(np.complex64)


def demodulate(received: Complexes, gains: Complexes, noise_power: Floats, bits_per_symbol: int) -> Floats:
    """Return each bit's `log(P(0) / P(1))` for `received = gains * symbols + noise`: (..., bits per symbol, symbols).

    It is exact for QPSK. Higher orders approximate it by each bit's distance to its nearest decision boundary.
    """
    bits_per_axis = bits_per_symbol // 2
    half_spacing = _compute_half_spacing(bits_per_axis)
    weights = 4 * half_spacing / noise_power
    matched = received * gains.conj()
    llrs = np.empty((*matched.shape[:-1], bits_per_symbol, matched.shape[-1]), dtype=np.float32)
    np.multiply(matched.real, weights, out=llrs[..., 0, :])
    np.multiply(matched.imag, weights, out=llrs[..., 1, :])
    if bits_per_axis > 1:
        llr_step = (half_spacing * weights * np.abs(gains) ** 2)[..., None, :]
        for row in range(2, bits_per_symbol, 2):
            magnitudes = np.abs(llrs[..., row - 2 : row, :], out=llrs[..., row : row + 2, :])
            np.subtract(2 ** (bits_per_axis - row // 2) * llr_step, magnitudes, out=magnitudes)
    return llrs


def _compute_half_spacing(bits_per_axis: int) -> float:
    return float((2 * (4**bits_per_axis - 1) / 3) ** -0.5)
