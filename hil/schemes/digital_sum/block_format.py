"""The mapping between a block's data symbols and its channel symbols.

Each symbol of a codeword is split into digits, and each digit is one PAM amplitude on I or Q. The amplitudes are
equally spaced and the same on every device, so the channel adds the digits. Pilots are spread over the block. All
devices send the same ones, so they measure the gain error that the devices have in common.

Each device adds its own pseudorandom *signature* to its parity, and the receiver subtracts all signatures. A sum that
lacks a device, or counts one twice, therefore fails its check, although it is a sum of codewords.
"""

import itertools
import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from hil.arrays import CACHE_CHUNK_LENGTH, Complexes, Floats, Ints, Numbers
from hil.schemes.digital_sum.quantization import combine_digits, split_digits
from hil.schemes.digital_sum.reed_solomon import ReedSolomonCode, count_parity_symbols
from hil.seeds import create_rng

PILOT_COUNT = 16
"""Pilot symbols in each block. Their noise adds at most 1 / 16 to that of the digits."""
MIN_COMMON_GAIN = 0.1
"""A lower gain indicates an outage, and is not corrected."""
MIN_COHERENCE = 0.1
"""The noise estimate saturates where the mean of `cos(2 pi residual)` is this low, at a variance of 0.12."""

_get_code = lru_cache(maxsize=8)(ReedSolomonCode)


@lru_cache(maxsize=2**12)
def _get_signature(device: int, prime: int, parity_count: int) -> Ints:
    return create_rng(0, "signature", device).integers(prime, size=parity_count)


def compute_peak_power(radices: tuple[int, ...]) -> float:
    """Return the largest mean square of centred digits with unit spacing, which the extreme numbers have."""
    return sum((radix - 1) ** 2 for radix in radices) / (4 * len(radices))


def compute_uniform_power(radices: tuple[int, ...]) -> float:
    """Return the mean square of uniformly distributed centred digits with unit spacing."""
    return sum(radix**2 - 1 for radix in radices) / (12 * len(radices))


@dataclass(frozen=True)
class DecodedBlocks:
    """The receiver's result for a batch of blocks."""

    sums: Ints
    """The sums of the devices' data symbols: (block_count, data_count). Only rows in `valid_mask` are meaningful."""
    valid_mask: Numbers
    """Whether each block passed its check: (block_count,)."""
    digit_variances: Floats
    """The estimated noise variance of a digit sum, with unit spacing: (block_count,)."""


@dataclass(frozen=True)
class BlockFormat:
    """The code and the constellation of a block."""

    prime: int
    data_count: int
    correctable_count: int
    data_radices: tuple[int, ...]
    parity_radices: tuple[int, ...]
    """Their peak power is at most that of `data_radices`."""

    @property
    def symbol_count(self) -> int:
        """The number of channel symbols in a block, including the pilots."""
        return (self._parity_digit_count + self.data_count * len(self.data_radices) + 1) // 2 + PILOT_COUNT

    @property
    def parity_fraction(self) -> float:
        """The fraction of a block's channel symbols that carry parity."""
        return self._parity_digit_count / (2 * self.symbol_count)

    def encode_blocks(self, data: Ints, devices: Ints) -> Complexes:
        """Return the symbols of `data`, (devices, blocks, data_count), as (devices, blocks * symbol_count).

        The mean power of a block is at most 1 for any data.
        """
        parity = (self._code.compute_parity(data) + self._create_signatures(devices)[:, None]) % self.prime
        parity_amplitudes = self._compute_amplitudes(parity.astype(np.int32), self.parity_radices)
        parity_amplitudes = parity_amplitudes.reshape(-1, self._parity_digit_count)
        amplitude_table = self._compute_amplitudes(np.arange(math.prod(self.data_radices)), self.data_radices)
        blocks = data.reshape(-1, self.data_count)
        symbols = np.empty((len(blocks), self.symbol_count), dtype=np.complex64)
        chunk_size, segments = CACHE_CHUNK_LENGTH // self.symbol_count or 1, self._list_payload_segments()
        padding = np.zeros((chunk_size, (self._parity_digit_count + self.data_count * len(self.data_radices)) % 2), "f")
        for start in range(0, len(blocks), chunk_size):
            rows, row_count = slice(start, start + chunk_size), min(chunk_size, len(blocks) - start)
            data_amplitudes = amplitude_table.take(blocks[rows], axis=0).reshape(row_count, -1)
            payload = np.hstack([parity_amplitudes[rows], data_amplitudes, padding[:row_count]]).view(np.complex64)
            for pilot_count, (first, stop) in enumerate(segments):
                symbols[rows, first:stop] = payload[:, first - pilot_count : stop - pilot_count]
            symbols[rows, self._pilot_indices] = 1
        return symbols.reshape(len(devices), -1)

    def decode_blocks(self, received: Complexes, devices: Ints) -> DecodedBlocks:
        """Decode the noisy sum of the results of `encode_blocks` for `devices`, (blocks, symbol_count)."""
        sender_count = len(devices)
        centres = self._compute_centres()
        common_gains = received[:, self._pilot_indices].mean(axis=1, keepdims=True) / sender_count
        common_gains[np.abs(common_gains) < MIN_COMMON_GAIN] = 1
        payload = np.hstack([received[:, first:stop] for first, stop in self._list_payload_segments()])
        scaled_payload = payload / (common_gains * self._spacing)
        equalized = np.ascontiguousarray(scaled_payload, np.complex128)
        noisy_sums = equalized.view(np.float64)[:, : len(centres)] + sender_count * centres
        rounded_sums = np.rint(noisy_sums)
        angles_rad = (2 * np.pi) * (noisy_sums - rounded_sums).astype(np.float32)
        max_sums = sender_count * 2.0 * centres.astype(np.float64)
        np.minimum(rounded_sums, max_sums, out=rounded_sums)
        digit_sums = np.maximum(rounded_sums, 0, out=rounded_sums).astype(np.int64)
        parity_digits, data_digits = np.hsplit(digit_sums, [self._parity_digit_count])
        codewords = [
            combine_digits(digits.reshape(len(received), -1, len(radices)), radices)
            for digits, radices in ((parity_digits, self.parity_radices), (data_digits, self.data_radices))
        ]
        codewords[0] = codewords[0] - self._create_signatures(devices).sum(axis=0)
        sums, valid_mask = self._code.decode_blocks(np.hstack(codewords))
        # For Gaussian noise, `E[cos(2 pi x)] = exp(-2 pi^2 variance)`, which wrong decisions do not bias.
        coherences = np.cos(angles_rad).mean(axis=1, dtype=np.float64)
        floored_coherences = np.maximum(coherences, MIN_COHERENCE)
        digit_variances = -np.log(floored_coherences) / (2 * np.pi**2)
        return DecodedBlocks(sums, valid_mask, digit_variances)

    @property
    def _code(self) -> ReedSolomonCode:
        return _get_code(self.prime, self.data_count, self.correctable_count)

    @property
    def _parity_digit_count(self) -> int:
        return count_parity_symbols(self.correctable_count) * len(self.parity_radices)

    @property
    def _spacing(self) -> float:
        return 1 / math.sqrt(2 * compute_peak_power(self.data_radices))

    def _create_signatures(self, devices: Ints) -> Ints:
        """Return each device's offset to its parity symbols: (devices, parity_count)."""
        return np.array([_get_signature(device, self.prime, self._code.parity_count) for device in devices.tolist()])

    def _compute_amplitudes(self, numbers: Ints, radices: tuple[int, ...]) -> Floats:
        """Return the PAM amplitude of each digit of `numbers`: (...) -> (..., len(radices))."""
        centres = (np.array(radices, dtype=np.float32) - 1) / 2
        return np.asarray((split_digits(numbers, radices).astype(np.float32) - centres) * np.float32(self._spacing))

    def _compute_centres(self) -> Floats:
        """Return the midpoint of each digit's range, in the order of transmission."""
        parity_radices = np.tile(self.parity_radices, count_parity_symbols(self.correctable_count))
        radices = np.concatenate([parity_radices, np.tile(self.data_radices, self.data_count)])
        return np.asarray((radices - 1) / 2, dtype=np.float32)

    @property
    def _pilot_indices(self) -> Ints:
        return (2 * np.arange(PILOT_COUNT) + 1) * self.symbol_count // (2 * PILOT_COUNT)

    def _list_payload_segments(self) -> list[tuple[int, int]]:
        """Return the start and the stop of the symbols before, between and after the pilots. Slices copy fastest."""
        boundaries = [-1, *self._pilot_indices.tolist(), self.symbol_count]
        return [(previous + 1, stop) for previous, stop in itertools.pairwise(boundaries)]
