"""The device side of the digital schemes: quantization, channel coding, scrambling and modulation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from hil.arrays import Complexes, Ints, Numbers
from hil.schemes.digital import blocks, ldpc, qam
from hil.schemes.digital.blocks import QuantizedUpdate
from hil.schemes.digital.modes import Mode
from hil.schemes.digital.scrambling import modulate_scrambled, scramble_bytes
from hil.schemes.uplink.interface import BitPayload, Encoder, UplinkGrant
from hil.seeds import create_rng
from hil.updates import Updates


@dataclass(frozen=True)
class Quantization:
    bit_depth: int
    rounding_seed: int
    """With a device's index, it keys that device's stochastic rounding."""


@dataclass(frozen=True)
class CodedModulation:
    """LDPC blocks. Both tuples have one entry for each sender of the grant."""

    quantization: Quantization
    modes: tuple[Mode, ...]
    block_indices: tuple[Ints, ...]

    def count_symbols(self) -> Ints:
        """Return the number of symbols of each sender: (senders,)."""
        return np.array([mode.symbols_per_block for mode in self.modes]) * list(map(len, self.block_indices))


@dataclass(frozen=True)
class UncodedModulation:
    """QPSK of the same range of every sender's level bits. `start_bit` is a multiple of 8, and `stop_bit` is even."""

    quantization: Quantization
    start_bit: int
    stop_bit: int

    @property
    def byte_range(self) -> slice:
        return slice(self.start_bit // 8, -(-self.stop_bit // 8))


@dataclass(frozen=True)
class ProbeModulation:
    """One symbol of unit power that carries no data. It shows what a burst costs beyond its payload."""


DigitalModulation = CodedModulation | UncodedModulation | ProbeModulation


@dataclass(frozen=True)
class QuantizedPartRequest:
    """A request for side information: one part of each `QuantizedUpdate`, for the codings that do not transmit it."""

    quantization: Quantization
    part: Literal["scales", "levels"]


class DigitalEncoder(Encoder[DigitalModulation]):
    """Quantizes the updates once, and encodes the part of them that each grant selects."""

    def __init__(self, updates: Updates) -> None:
        super().__init__(updates)
        self._quantization: Quantization | None = None
        self._quantized_updates: dict[int, QuantizedUpdate] = {}
        self._scrambled_levels: dict[int, Numbers] = {}
        """The bytes of the devices in the latest uncoded grant, which later grants continue."""

    def encode_updates(self, grant: UplinkGrant[DigitalModulation]) -> BitPayload:
        modulation = grant.modulation
        rows = np.flatnonzero(np.isin(grant.senders, self.updates.senders))
        devices = grant.senders[rows]
        if isinstance(modulation, ProbeModulation):
            return BitPayload(np.ones((len(rows), 1), dtype=np.complex64), devices, ())
        self._quantize_updates(modulation.quantization)
        if isinstance(modulation, UncodedModulation):
            return self._encode_uncoded(devices, modulation)
        # Senders with fewer symbols are padded with zeros.
        symbols: Complexes = np.zeros((len(rows), modulation.count_symbols().max()), dtype=np.complex64)
        coded_bits = []
        for row, device, padded_symbols in zip(rows.tolist(), devices.tolist(), symbols, strict=True):
            mode = modulation.modes[row]
            packed_blocks = blocks.pack_blocks(self._quantized_updates[device], device, modulation.block_indices[row])
            coded_bits.append(ldpc.encode(packed_blocks, mode.coded_bit_count))
            device_symbols = modulate_scrambled(coded_bits[-1], mode, device)
            padded_symbols[: len(device_symbols)] = device_symbols
        return BitPayload(symbols, devices, coded_bits)

    def encode_side_information(self, request: QuantizedPartRequest) -> Sequence[Numbers]:
        self._quantize_updates(request.quantization)
        return [
            update.scales if request.part == "scales" else update.levels for update in self._quantized_updates.values()
        ]

    def _quantize_updates(self, quantization: Quantization) -> None:
        if quantization == self._quantization:
            return
        self._quantized_updates = {
            device: blocks.quantize(
                row, quantization.bit_depth, create_rng(quantization.rounding_seed, "rounding", device)
            )
            for device, row in zip(self.updates.senders.tolist(), self.updates.each_row(), strict=True)
        }
        self._quantization, self._scrambled_levels = quantization, {}

    def _encode_uncoded(self, devices: Ints, modulation: UncodedModulation) -> BitPayload:
        if list(self._scrambled_levels) != devices.tolist():
            self._scrambled_levels = {
                device: scramble_bytes(np.packbits(self._quantized_updates[device].to_level_bits()), device)
                for device in devices.tolist()
            }
        chunks = np.stack([level_bytes[modulation.byte_range] for level_bytes in self._scrambled_levels.values()])
        bits = np.unpackbits(chunks, axis=1, count=modulation.stop_bit - modulation.start_bit)
        return BitPayload(qam.modulate(bits.reshape(len(devices), 2, -1)), devices, list(bits))
