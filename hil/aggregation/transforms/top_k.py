"""Sparsification to each device's own largest values, whose indices the device transmits with them.

A row is the values divided by their largest magnitude, followed by digits that encode that magnitude and the indices.
The digits are spaced so that the digital scheme's quantizer cannot change them. The indices use the Elias-Fano code,
which needs at most `2 + ceil(log2(length / value_count))` bits for each.
"""

import numpy as np
from pydantic import Field, PositiveInt

from hil.aggregation.transforms.base import TransformContext
from hil.aggregation.transforms.compressor import Compressor
from hil.arrays import Floats, Ints
from hil.errors import InputError
from hil.schemes.base import Scheme
from hil.schemes.digital.scheme import DigitalScheme
from hil.settings import Settings

DEFAULT_RATIO = 100
SCALE_BITS = 32
GUARD_BITS = 2
"""Stochastic rounding moves a value by less than one level, so digits are four levels apart."""


class TopKSettings(Settings):
    values: PositiveInt | None = None
    """None selects one value in `DEFAULT_RATIO`."""
    decay: float = Field(1.0, gt=0, le=1)


class TopK(Compressor):
    settings_model = TopKSettings
    settings: TopKSettings
    is_linear = False
    _digit_bit_count: int

    @property
    def residual_decay(self) -> float:
        return self.settings.decay

    def prepare(self, scheme: Scheme) -> None:
        assert isinstance(scheme, DigitalScheme)
        if scheme.settings.coding == "none":
            raise InputError("top_k sends indices, which bit errors would corrupt; use scheme.coding ldpc or shannon")
        if scheme.settings.bits <= GUARD_BITS:
            raise InputError(f"top_k needs scheme.bits of {GUARD_BITS + 1} or more to send its indices")
        self._digit_bit_count = scheme.settings.bits - GUARD_BITS

    def compress(self, row: Floats, context: TransformContext) -> Floats:
        value_count = self._count_values(context.length)
        indices = np.sort(np.argpartition(np.abs(row), -value_count)[-value_count:])
        scale = np.array([np.abs(row[indices]).max()], ">f4")
        bits = np.concatenate([np.unpackbits(scale.view(np.uint8)), encode_indices(indices, context.length)])
        padded_bits = np.pad(bits, (0, -len(bits) % self._digit_bit_count))
        digits = _pack_words(padded_bits.reshape(-1, self._digit_bit_count))
        digit_values = (2 * digits + 1) / 2**self._digit_bit_count - 1
        return np.concatenate([row[indices] / (float(scale[0]) or 1.0), digit_values], dtype=np.float32)

    def decompress(self, values: Floats, context: TransformContext) -> Floats:
        value_count = self._count_values(context.length)
        digits = np.floor((values[value_count:] + 1) * 2 ** (self._digit_bit_count - 1)).astype(np.int64)
        bits = _unpack_words(digits, self._digit_bit_count).ravel()
        scale = float(np.packbits(bits[:SCALE_BITS]).view(">f4")[0])
        row = np.zeros(context.length, np.float32)
        row[decode_indices(bits[SCALE_BITS:], value_count, context.length)] = values[:value_count] * scale
        return row

    def _count_values(self, length: int) -> int:
        return min(self.settings.values or -(-length // DEFAULT_RATIO), length)


def encode_indices(indices: Ints, length: int) -> Ints:
    """Return the bits for increasing `indices` below `length`: all low parts in binary, then high parts in unary."""
    low_bit_count = _count_low_bits(len(indices), length)
    high_bits = np.zeros(len(indices) + ((length - 1) >> low_bit_count), np.uint8)
    high_bits[(indices >> low_bit_count) + np.arange(len(indices))] = 1
    return np.concatenate([_unpack_words(indices, low_bit_count).ravel(), high_bits])


def decode_indices(bits: Ints, index_count: int, length: int) -> Ints:
    """Invert `encode_indices`. `bits` may have trailing zeros."""
    low_bit_count = _count_low_bits(index_count, length)
    low_bits, high_bits = np.split(bits, [index_count * low_bit_count])
    high_parts = np.flatnonzero(high_bits) - np.arange(index_count)
    decoded_indices = (high_parts << low_bit_count) + _pack_words(low_bits.reshape(index_count, low_bit_count))
    return np.asarray(decoded_indices)


def _count_low_bits(index_count: int, length: int) -> int:
    return (length // index_count).bit_length() - 1


def _unpack_words(words: Ints, bit_count: int) -> Ints:
    """Return the lowest `bit_count` bits of each word, most significant first: (words, bit_count)."""
    shifted_words = words[:, None] >> np.arange(bit_count)[::-1]
    return (shifted_words & 1).astype(np.uint8)


def _pack_words(bits: Ints) -> Ints:
    bit_weights = 1 << np.arange(bits.shape[1])[::-1]
    return np.asarray(bits @ bit_weights)
