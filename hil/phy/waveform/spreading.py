"""Packing rows of values into symbols, and unpacking them.

Gradients are heavy-tailed and would clip. A permutation, random signs and a DCT, shared by all devices, make them
nearly Gaussian. All three are real and orthonormal, so they preserve sums and do not mix I and Q.

Every sender pads its row with zeros, the *check values*. Spreading distributes noise, interference and distortion
evenly, so the received check values are a sample of the error in the other values.
"""

from functools import lru_cache

import numpy as np
from scipy import fft

from hil.arrays import Complexes, Numbers
from hil.link import Kind
from hil.phy.waveform.frame import FRAME_CAPACITY

SPREAD_KINDS = ("real", "iq")

MIN_CHECK_VALUES = 128
"""The minimum number of check values in a row. The mean square of this many Gaussian values is accurate to 0.5 dB."""

_INDEX_MASK = 2**32 - 1


def count_symbols(kind: Kind, length: int) -> int:
    return (length + 1) // 2 if kind == "iq" else length


def count_frames(kind: Kind, length: int) -> int:
    return -(-count_symbols(kind, length + MIN_CHECK_VALUES * (kind in SPREAD_KINDS)) // FRAME_CAPACITY)


class Packer:
    """Packs rows of one kind and length into frames, and unpacks them."""

    def __init__(self, kind: Kind, length: int, seed: int, frame_count: int) -> None:
        self._kind, self._frame_count = kind, frame_count
        self._padded_length = self._frame_count * FRAME_CAPACITY * (2 if kind == "iq" else 1)
        if kind in SPREAD_KINDS:
            # Recordings depend on this permutation, and only a bit generator's raw output is stable across NumPy
            # versions.
            random_bits = np.random.PCG64(seed).random_raw(self._padded_length).view(np.int64)
            self._signs = 1 - 2 * (random_bits[:length] & 1).astype(np.float32)
            permutation = np.bitwise_and(random_bits, ~_INDEX_MASK, out=random_bits)
            permutation |= np.arange(self._padded_length)
            permutation.sort()
            permutation &= _INDEX_MASK
            self._value_indices, self._check_indices = permutation[:length], permutation[length:]
        else:
            # Each frame takes an equal part of the row, so that its pilots describe one segment of a reception.
            frame_indices = np.arange(length) * frame_count // length
            self._value_indices = (
                frame_indices * FRAME_CAPACITY + np.arange(length) - np.searchsorted(frame_indices, frame_indices)
            )

    def pack(self, row: Numbers) -> Numbers:
        """Return the symbols for `row`: (length,) -> (frames, FRAME_CAPACITY)."""
        if self._kind not in SPREAD_KINDS:
            cells = np.zeros(self._padded_length, dtype=np.complex64)
            cells[self._value_indices] = row
            return cells.reshape(self._frame_count, -1)
        shuffled = np.zeros(self._padded_length, dtype=np.float32)
        shuffled[self._value_indices] = row * self._signs
        spread = fft.dct(shuffled, norm="ortho", overwrite_x=True)
        symbols = spread if self._kind == "real" else (spread * np.float32(0.5**0.5)).view(np.complex64)
        return np.asarray(symbols.reshape(self._frame_count, -1))

    def unpack(self, symbols: Complexes) -> tuple[Numbers, Numbers]:
        """Return the values, (..., length), and any check values in `symbols`, (..., frames, FRAME_CAPACITY)."""
        flat = np.ascontiguousarray(symbols.reshape(*symbols.shape[:-2], -1), dtype=np.complex64)
        if self._kind not in SPREAD_KINDS:
            return flat[..., self._value_indices], flat[..., :0]
        spread = flat.real if self._kind == "real" else flat.view(np.float32) * np.float32(2**0.5)
        shuffled = fft.idct(spread, norm="ortho")
        return shuffled.take(self._value_indices, -1) * self._signs, shuffled.take(self._check_indices, -1)


@lru_cache(maxsize=1)
def get_packer(kind: Kind, length: int, seed: int, frame_count: int) -> Packer:
    """Return the `Packer` of a burst. The latest one is cached, since one host both packs and unpacks with it."""
    return Packer(kind, length, seed, frame_count)
