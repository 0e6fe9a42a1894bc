"""The device side of `digital_sum`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from hil.arrays import Complexes, Floats, Ints, Numbers
from hil.schemes.digital_sum.block_format import BlockFormat
from hil.schemes.digital_sum.quantization import SumQuantization, measure_range
from hil.schemes.uplink.interface import Encoder, UplinkGrant
from hil.seeds import create_rng
from hil.updates import Dense, Updates

RANGE_REQUEST: Literal["range"] = "range"
"""The request for each row's `measure_range`."""

_QPSK_CHIPS = np.array([1, 1j, -1, -1j], dtype=np.complex64)


@dataclass(frozen=True)
class SumModulation:
    """The data symbols that a burst carries, and their format."""

    quantization: SumQuantization
    index_ranges: Ints
    """The start and the stop of each run of data symbols: (run_count, 2)."""
    block_format: BlockFormat
    repeat_count: int
    chip_seed: int

    def create_chips(self, symbol_count: int) -> Complexes:
        """Return the factor of each copy of each symbol, (repeat_count, symbol_count).

        All devices use the same factors. Without them, constant rows would clip an OFDM transmitter.
        """
        shape = (self.repeat_count, symbol_count)
        chip_indices: NDArray[np.uint8] = create_rng(self.chip_seed, "chips").integers(4, size=shape, dtype=np.uint8)
        return _QPSK_CHIPS.take(chip_indices)


def find_index_ranges(indices: Ints) -> Ints:
    """Return the start and the stop of each run of consecutive values in ascending `indices`: (run_count, 2)."""
    last_positions = np.flatnonzero(np.diff(indices) > 1)
    return np.column_stack([indices[np.append(0, last_positions + 1)], indices[np.append(last_positions, -1)] + 1])


class SumEncoder(Encoder[SumModulation]):
    """Quantizes the updates once, and encodes the data symbols that each grant selects."""

    def __init__(self, updates: Updates) -> None:
        super().__init__(updates)
        self._quantization: SumQuantization | None = None
        self._data_by_device: dict[int, Ints] = {}

    def encode_side_information(self, request: object) -> Sequence[Numbers]:
        if request != RANGE_REQUEST:
            return super().encode_side_information(request)
        return [measure_range(row) for row in self.updates.each_row()]

    def encode_updates(self, grant: UplinkGrant[SumModulation]) -> SpreadSymbols:
        modulation, block_format = grant.modulation, grant.modulation.block_format
        self._quantize_updates(modulation.quantization)
        devices = grant.senders[np.isin(grant.senders, self.updates.senders)]
        indices = np.concatenate([np.arange(start, stop) for start, stop in modulation.index_ranges])
        block_count = -(-len(indices) // block_format.data_count)
        data = np.zeros((len(devices), block_count * block_format.data_count), dtype=np.int16)
        for row, device in zip(data, devices.tolist(), strict=True):
            row[: len(indices)] = self._data_by_device[device].take(indices)
        symbols = block_format.encode_blocks(data.reshape(len(devices), block_count, -1), devices)
        return SpreadSymbols(Dense(symbols, devices), modulation.create_chips(symbols.shape[1]))

    def _quantize_updates(self, quantization: SumQuantization) -> None:
        if quantization == self._quantization:
            return
        factor_by_device = dict(zip(quantization.senders, quantization.factors, strict=True))
        self._data_by_device = {
            device: quantization.quantize_row(row, device, factor_by_device[device])
            for device, row in zip(self.updates.senders.tolist(), self.updates.each_row(), strict=True)
            if device in factor_by_device
        }
        self._quantization = quantization


class SpreadSymbols:
    """A `Payload` that repeats each row of `symbols` once for each row of `chips`, multiplied by that row."""

    def __init__(self, symbols: Dense, chips: Complexes) -> None:
        self.senders, self.length = symbols.senders, chips.size
        self._symbols, self._chips, self._mean_squares = symbols, chips, symbols.mean_squares()

    def mix(self, weights: Numbers) -> Complexes:
        return self._spread_row(self._symbols.mix(weights))

    mix_on_device = mix

    def mean_squares(self) -> Floats:
        return self._mean_squares

    def each_row(self) -> Iterator[Complexes]:
        return map(self._spread_row, self._symbols.each_row())

    def dense(self) -> Complexes:
        return np.stack(list(self.each_row()))

    def _spread_row(self, row: Complexes) -> Complexes:
        return np.ravel(self._chips * row)
