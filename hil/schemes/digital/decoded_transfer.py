"""`coding: ldpc`: every symbol crosses the link, and every bit is decoded."""

from functools import partial

import numpy as np

from hil.arrays import Complexes, Floats, Ints, Numbers
from hil.schemes.digital import blocks, ldpc, sic
from hil.schemes.digital.encoder import CodedModulation
from hil.schemes.digital.modes import Mode
from hil.schemes.digital.scrambling import generate_scrambling_bits, modulate_scrambled
from hil.schemes.digital.slot_planner import TimeSlot
from hil.schemes.digital.transfer import CodedTransfer
from hil.schemes.uplink.interface import BitDecisions

MAX_BLOCK_SYMBOLS, MAX_UPDATE_SYMBOLS = 2**22, 2**24
"""The slowest mode is repeated only within these limits, because memory and CPU time grow with the symbols."""


class DecodedTransfer(CodedTransfer):
    max_burst_count = 1

    def _get_max_block_symbols(self) -> float:
        return min(MAX_BLOCK_SYMBOLS, MAX_UPDATE_SYMBOLS / self._block_count)

    def _receive_bursts(self, slot: TimeSlot, modes: list[Mode], block_indices: list[Ints]) -> list[Numbers]:
        modulation = CodedModulation(self._quantization, tuple(modes), tuple(indices[0] for indices in block_indices))
        received_burst = self._receiver.request_burst(slot, modulation, modulation.count_symbols())
        batches = list(zip(slot.devices.tolist(), modes, modulation.block_indices, strict=True))
        hard_decisions = [np.zeros((len(indices), mode.coded_bit_count), np.uint8) for _, mode, indices in batches]
        detectors = [
            partial(self._decode_blocks, *batch, hard_bits)
            for batch, hard_bits in zip(batches, hard_decisions, strict=True)
        ]
        sic.cancel_interference(received_burst, detectors, self._distortion)
        self._uplink.report_decisions(BitDecisions(slot.devices, hard_decisions))
        return [self._buffers[device].missing_mask[indices][None] for device, _, indices in batches]

    def _decode_blocks(
        self,
        device: int,
        mode: Mode,
        block_indices: Ints,
        hard_bits: Ints,
        received: Complexes,
        gains: Complexes,
        noise_power: Floats,
    ) -> tuple[Complexes, Numbers]:
        """Decode the blocks at `block_indices`, store the valid ones, and re-encode all for cancellation.

        `hard_bits`, (blocks, coded bits), is filled with the hard decisions before decoding. The remaining arguments
        and the result are those of a `sic.Detector`.
        """
        buffer = self._buffers[device]
        shape = (len(block_indices), mode.symbols_per_block)
        llrs = mode.demodulate(received.reshape(shape), gains.reshape(shape), noise_power.reshape(shape))
        llrs *= 1 - 2 * generate_scrambling_bits(device, llrs.shape).view(np.int8)
        hard_bits[:] = llrs < 0
        bits, passed_mask = ldpc.decode(
            llrs, lambda decoded_bits, rows: blocks.check_crc(decoded_bits, device, block_indices[rows])
        )
        buffer.update[block_indices[passed_mask]] = blocks.unpack_blocks(bits[passed_mask], buffer.update.bit_depth)
        buffer.missing_mask[block_indices[passed_mask]] = False
        symbols = modulate_scrambled(ldpc.encode(bits, mode.coded_bit_count), mode, device)
        return symbols, passed_mask.repeat(mode.symbols_per_block)
