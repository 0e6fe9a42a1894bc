"""Quantization of updates into blocks of bits. A block contains its scale, as many values as fit, and a CRC."""

import zlib
from dataclasses import dataclass

import numpy as np

from hil.arrays import Floats, Ints, Numbers
from hil.errors import DivergenceError
from hil.schemes.digital.ldpc import INFO_BITS

SCALE_BITS = 32
CRC_BITS = 32
VALUE_BITS = INFO_BITS - SCALE_BITS - CRC_BITS


@dataclass(frozen=True)
class QuantizedUpdate:
    """One update. Levels 0 to `2^bit_depth - 2` span minus to plus the block's scale uniformly, so zero is exact."""

    levels: Ints
    """(blocks, values per block). The last block is padded with zeros."""
    scales: Floats
    """(blocks,), in float32."""
    bit_depth: int

    @classmethod
    def create_empty(cls, count: int, bit_depth: int) -> QuantizedUpdate:
        return cls(
            np.zeros((count, VALUE_BITS // bit_depth), _get_level_dtype(bit_depth)),
            np.zeros(count, np.float32),
            bit_depth,
        )

    def __getitem__(self, block_indices: Ints) -> QuantizedUpdate:
        return QuantizedUpdate(self.levels[block_indices], self.scales[block_indices], self.bit_depth)

    def __setitem__(self, block_indices: Ints, blocks: QuantizedUpdate) -> None:
        self.levels[block_indices], self.scales[block_indices] = blocks.levels, blocks.scales

    def dequantize(self, length: int) -> Floats:
        """Return the first `length` values as floats."""
        zero_level = 2 ** (self.bit_depth - 1) - 1
        values = (self.levels.astype(np.float32) - zero_level) * (self.scales[:, None] / zero_level)
        return np.asarray(values.ravel()[:length])

    def to_level_bits(self) -> Ints:
        """Return the levels' bits, most significant first: (blocks, values per block * bit_depth)."""
        words = self.levels.astype(_get_level_dtype(self.bit_depth).newbyteorder(">"))
        all_bits = np.unpackbits(words.view(np.uint8)).reshape(*words.shape, 8 * words.itemsize)
        return all_bits[..., -self.bit_depth :].reshape(len(all_bits), -1)

    @classmethod
    def from_level_bits(cls, level_bits: Ints, scales: Floats, bit_depth: int) -> QuantizedUpdate:
        dtype, shape = _get_level_dtype(bit_depth), (len(scales), VALUE_BITS // bit_depth)
        all_bits = np.zeros((*shape, 8 * dtype.itemsize), dtype=np.uint8)
        all_bits[..., -bit_depth:] = level_bits.reshape(*shape, bit_depth)
        return cls(np.packbits(all_bits).view(dtype.newbyteorder(">")).astype(dtype).reshape(shape), scales, bit_depth)


def _get_level_dtype(bit_depth: int) -> np.dtype[np.unsignedinteger]:
    return np.dtype(np.uint8 if bit_depth <= 8 else np.uint16)


def count_blocks(length: int, bit_depth: int) -> int:
    """Return the number of blocks for `length` values of `bit_depth` bits each."""
    return -(-length // (VALUE_BITS // bit_depth))


def quantize(update: Floats, bit_depth: int, rng: np.random.Generator) -> QuantizedUpdate:
    """Quantize `update`, (length,), to `bit_depth` bits by stochastic rounding, which is unbiased."""
    values = np.zeros((count_blocks(len(update), bit_depth), VALUE_BITS // bit_depth), dtype=np.float32)
    with np.errstate(over="ignore"):
        values.ravel()[: len(update)] = update
    scales = np.abs(values).max(axis=1)
    if not np.isfinite(scales).all():
        raise DivergenceError("training diverged: an update is not finite in float32; lower the learning rate")
    zero_level = 2 ** (bit_depth - 1) - 1
    values /= np.where(scales > 0, scales, 1)[:, None]
    values *= zero_level
    rounded = np.floor(values)
    rounded += rng.random(values.shape, dtype=np.float32) < values - rounded
    return QuantizedUpdate((rounded + zero_level).astype(_get_level_dtype(bit_depth)), scales, bit_depth)


def pack_blocks(update: QuantizedUpdate, device: int, block_indices: Ints) -> Ints:
    """Return the blocks of `update` at `block_indices`, with one byte for each bit: (blocks, INFO_BITS)."""
    update = update[block_indices]
    blocks = np.zeros((len(update.scales), INFO_BITS), dtype=np.uint8)
    level_bits = update.to_level_bits()
    blocks[:, :SCALE_BITS] = _unpack_words(update.scales.astype(">f4"))
    blocks[:, SCALE_BITS : SCALE_BITS + level_bits.shape[1]] = level_bits
    blocks[:, -CRC_BITS:] = _compute_crc_bits(blocks, device, block_indices)
    return blocks


def unpack_blocks(blocks: Ints, bit_depth: int) -> QuantizedUpdate:
    """Invert `pack_blocks` for `blocks`, (blocks, INFO_BITS), without checking their CRCs."""
    scales = np.packbits(blocks[:, :SCALE_BITS]).view(">f4").astype(np.float32)
    return QuantizedUpdate.from_level_bits(
        blocks[:, SCALE_BITS : SCALE_BITS + VALUE_BITS // bit_depth * bit_depth], scales, bit_depth
    )


def check_crc(blocks: Ints, device: int, block_indices: Ints) -> Numbers:
    """Return the mask of the `blocks` whose CRC is valid for `device` and `block_indices`: (blocks,)."""
    return np.asarray((blocks[:, -CRC_BITS:] == _compute_crc_bits(blocks, device, block_indices)).all(axis=1))


def _compute_crc_bits(blocks: Ints, device: int, block_indices: Ints) -> Ints:
    """Return each block's CRC. It also covers `device` and the block index, so a misplaced block fails too."""
    packed_blocks = np.packbits(blocks[:, :-CRC_BITS], axis=1)
    checksums = [
        zlib.crc32(b"%d:%d:%b" % (device, block_index, packed_block.tobytes()))
        for block_index, packed_block in zip(block_indices.tolist(), packed_blocks, strict=True)
    ]
    return _unpack_words(np.array(checksums, dtype=">u4"))


def _unpack_words(words: Numbers) -> Ints:
    return np.unpackbits(words.view(np.uint8)).reshape(len(words), -1)
