"""The result of delivering quantized updates, and the server side of the `shannon` and `none` codings."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from hil.arrays import Complexes, Floats, Ints, Numbers
from hil.link import Cost, Metrics
from hil.schemes.base import FLOAT_BYTES
from hil.schemes.digital import qam, sic
from hil.schemes.digital.blocks import VALUE_BITS, QuantizedUpdate, count_blocks
from hil.schemes.digital.encoder import Quantization, QuantizedPartRequest, UncodedModulation
from hil.schemes.digital.scrambling import scramble_bytes
from hil.schemes.digital.slot_receiver import SlotReceiver, get_max_burst_symbols
from hil.schemes.uplink.interface import BitDecisions, Uplink


@dataclass(frozen=True)
class Delivery:
    updates: dict[int, QuantizedUpdate]
    """The received updates by device. A device whose update was not decoded is absent."""
    cost: Cost
    metrics: Metrics = field(default_factory=dict)
    fault: str | None = None
    side_information_bytes: int = 0


def request_quantized_updates(uplink: Uplink, quantization: Quantization) -> dict[int, QuantizedUpdate]:
    """Return every sender's update without transmitting it, for the codings that only model the transmission."""
    all_levels = uplink.request_side_information(QuantizedPartRequest(quantization, "levels"))
    all_scales = uplink.request_side_information(QuantizedPartRequest(quantization, "scales"))
    return {
        device: QuantizedUpdate(levels, scales, quantization.bit_depth)
        for device, levels, scales in zip(uplink.senders.tolist(), all_levels, all_scales, strict=True)
    }


def deliver_at_capacity(uplink: Uplink, receiver: SlotReceiver, quantization: Quantization) -> Delivery:
    """Deliver every update without transmitting, and charge its time and energy at the Shannon rate."""
    for slot in receiver.plan_slots():
        upload = receiver.record_plan(slot)
        time_s = float(upload.time_s.max())
        channel_uses = time_s * uplink.info.symbol_rate_hz
        receiver.record_cost(slot, upload.time_s, Cost(channel_uses, channel_uses, time_s, float(upload.energy.sum())))
    updates = request_quantized_updates(uplink, quantization)
    # No burst carries the precoders, so they are counted here.
    return Delivery(updates, receiver.pop_cost(), side_information_bytes=2 * FLOAT_BYTES * len(updates))


def deliver_uncoded(uplink: Uplink, receiver: SlotReceiver, quantization: Quantization) -> Delivery:
    """Transmit as in the paper: QPSK, hard decisions and no error correction. Block scales are side information."""
    bit_depth, received_updates = quantization.bit_depth, {}
    all_scales = uplink.request_side_information(QuantizedPartRequest(quantization, "scales"))
    scales_by_device = dict(zip(uplink.senders.tolist(), all_scales, strict=True))
    bit_count = count_blocks(uplink.length, bit_depth) * (VALUE_BITS // bit_depth) * bit_depth
    padded_bit_count = bit_count + bit_count % 2
    for slot in receiver.plan_slots():
        receiver.record_plan(slot)
        device_count, bits_per_burst = len(slot.devices), 8 * max(get_max_burst_symbols(slot) // 4, 1)
        received_bytes = np.empty((device_count, -(-bit_count // 8)), dtype=np.uint8)
        for start_bit in range(0, padded_bit_count, bits_per_burst):
            stop_bit = min(start_bit + bits_per_burst, padded_bit_count)
            modulation = UncodedModulation(quantization, start_bit, stop_bit)
            received_burst = receiver.request_burst(
                slot, modulation, np.full(device_count, (stop_bit - start_bit) // 2)
            )
            received_bits = np.empty((device_count, stop_bit - start_bit), dtype=np.uint8)
            sic.cancel_interference(received_burst, [partial(_detect_qpsk, row) for row in received_bits])
            uplink.report_decisions(BitDecisions(slot.devices, list(received_bits)))
            received_bytes[:, modulation.byte_range] = np.packbits(received_bits, axis=1)
        for device, row in zip(slot.devices.tolist(), received_bytes, strict=True):
            level_bits = np.unpackbits(scramble_bytes(row, device), count=bit_count)
            received_updates[device] = QuantizedUpdate.from_level_bits(level_bits, scales_by_device[device], bit_depth)
    scale_bytes = sum(scales.nbytes for scales in all_scales)
    return Delivery(received_updates, receiver.pop_cost(), side_information_bytes=scale_bytes)


def _detect_qpsk(bits: Ints, received: Complexes, gains: Complexes, noise_power: Floats) -> tuple[Complexes, Numbers]:
    """A `sic.Detector` that writes QPSK hard decisions into `bits`, and cancels all symbols, including wrong ones."""
    decisions = (qam.demodulate(received, gains, noise_power, 2) < 0).view(np.uint8)
    bits[:] = decisions.ravel()
    return qam.modulate(decisions), np.ones(len(received), dtype=bool)
