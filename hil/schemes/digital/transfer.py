"""The uploads of one round on the coded link: slots, bursts, and retransmission of the blocks that fail their CRC."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import count
from typing import ClassVar

import numpy as np

from hil.arrays import Ints, Numbers
from hil.link import Cost, Metrics
from hil.metrics import SENDER, Metric
from hil.schemes.digital import blocks, ldpc, sic
from hil.schemes.digital.blocks import QuantizedUpdate
from hil.schemes.digital.encoder import Quantization
from hil.schemes.digital.modes import Mode
from hil.schemes.digital.slot_planner import TimeSlot
from hil.schemes.digital.slot_receiver import SlotReceiver, get_max_burst_symbols
from hil.schemes.quality.burst_quality import BurstQuality
from hil.schemes.resending import Attempt
from hil.schemes.uplink.interface import Uplink

BITS_PER_SYMBOL = Metric("bits_per_symbol", (SENDER,))
RESENT_BLOCKS = Metric("resent_blocks", (SENDER,))

MAX_BLOCK_ERROR_RATE = 0.5
"""A slot ends after a burst in which a device loses more of its blocks than this, because the plan is then wrong."""


class ReceiveBuffer:
    """The received part of one device's update: only blocks that passed their CRC."""

    def __init__(self, block_count: int, bit_depth: int) -> None:
        self.update = QuantizedUpdate.create_empty(block_count, bit_depth)
        self.missing_mask = np.ones(block_count, dtype=bool)
        self.send_counts = np.zeros(block_count, dtype=int)
        self.bits_per_symbol: float | None = None
        """The rate of the first attempt, or None if the device had no slot."""


def find_failed_bursts(failure_masks: Sequence[Numbers]) -> Ints:
    """Return the indices of the bursts that exceed `MAX_BLOCK_ERROR_RATE`. Each device has a mask (bursts, blocks)."""
    return np.flatnonzero(np.max([mask.mean(axis=1) for mask in failure_masks], axis=0) > MAX_BLOCK_ERROR_RATE)


class CodedTransfer(ABC):
    """A subclass determines which blocks of a burst arrive."""

    max_burst_count: ClassVar[int]
    """The number of bursts that `_receive_bursts` accepts in one call."""

    def __init__(
        self, uplink: Uplink, receiver: SlotReceiver, quantization: Quantization, distortion: sic.DistortionEstimator
    ) -> None:
        self._uplink, self._receiver, self._quantization, self._distortion = uplink, receiver, quantization, distortion
        self._block_count = blocks.count_blocks(uplink.length, quantization.bit_depth)
        self._buffers = {
            device: ReceiveBuffer(self._block_count, quantization.bit_depth) for device in uplink.senders.tolist()
        }
        self.side_information_bytes = 0
        """The precoders of the bursts that the link did not see."""

    @abstractmethod
    def _get_max_block_symbols(self) -> float:
        """Return the limit on a block's length for the modes that repeat the slowest one."""

    @abstractmethod
    def _receive_bursts(self, slot: TimeSlot, modes: list[Mode], block_indices: list[Ints]) -> list[Numbers]:
        """Receive consecutive bursts up to the first failed one, and store the blocks that arrive in their buffers.

        Args:
            slot: The devices that transmit.
            modes: One for each device.
            block_indices: For each device, (bursts, blocks in a burst).

        Returns:
            For each device, the mask of the failed blocks: (bursts that were sent, blocks in a burst).
        """

    def get_metrics(self) -> Metrics:
        buffers = self._buffers.values()
        return {
            BITS_PER_SYMBOL: [buffer.bits_per_symbol for buffer in buffers],
            RESENT_BLOCKS: [int(np.maximum(buffer.send_counts - 1, 0).sum()) for buffer in buffers],
        }

    def generate_attempts(self, margin_db: float) -> Iterator[Attempt[dict[int, QuantizedUpdate]]]:
        """Yield attempts. Each requests the missing blocks, and its result has the complete updates by device."""
        receiver, buffers, pending_devices = self._receiver, self._buffers, list(self._buffers)
        available_modes = receiver.list_modes(self._get_max_block_symbols())
        for attempt_index in count():
            receiver.refine_sounding(np.array(pending_devices), available_modes[0])
            sounding = receiver.sounding
            distortion = self._distortion.estimate_fraction(sounding.distortion)
            rate_control = receiver.create_rate_control(available_modes, margin_db, distortion, attempt_index)
            slots, resend_count = list(rate_control.plan_slots(np.array(pending_devices))), 0
            # An interferer may have corrupted a single sounding, so attempt 0 continues.
            if attempt_index and not slots:
                return
            for slot, modes in slots:
                if attempt_index == 0:
                    receiver.record_plan(slot)
                    for device, mode in zip(slot.devices.tolist(), modes, strict=True):
                        buffers[device].bits_per_symbol = ldpc.INFO_BITS / mode.symbols_per_block
                resend_count += self._receive_slot(slot, modes)
            updates = {device: buffer.update for device, buffer in buffers.items() if not buffer.missing_mask.any()}
            pending_devices = [
                device for device in pending_devices if device not in updates and device not in sounding.lost
            ]
            names = ", ".join(map(self._uplink.get_sender_name, pending_devices))
            fault = f"cannot decode {names}; raise the transmit power or max_resends" if pending_devices else None
            yield Attempt(
                updates, receiver.pop_cost() + Cost(resends=resend_count), BurstQuality(fault, is_usable=True)
            )
            receiver.sound()

    def _receive_slot(self, slot: TimeSlot, modes: list[Mode]) -> int:
        """Request every missing block once, and return the number of bursts that contained retransmitted blocks."""
        resend_count, buffers = 0, [self._buffers[device] for device in slot.devices.tolist()]
        queues = [np.flatnonzero(buffer.missing_mask) for buffer in buffers]
        while rows := [row for row, queue in enumerate(queues) if len(queue)]:
            # An integer number of the slowest device's blocks, since the slot lasts as long as that device sends.
            max_block_symbols = max(modes[row].symbols_per_block for row in rows)
            symbol_count = max(get_max_burst_symbols(slot) // max_block_symbols, 1) * max_block_symbols
            block_counts = {row: symbol_count // modes[row].symbols_per_block for row in rows}
            full_burst_count = min(len(queues[row]) // block_counts[row] for row in rows)
            burst_count = min(max(full_burst_count, 1), self.max_burst_count)
            block_indices: list[Ints] = []
            for row in rows:
                indices, queues[row] = np.split(queues[row], [burst_count * block_counts[row]])
                block_indices.append(indices.reshape(burst_count, -1))
            failure_masks = self._receive_bursts(slot.select_rows(rows), [modes[row] for row in rows], block_indices)
            resend_mask = np.zeros(len(failure_masks[0]), dtype=bool)
            for row, row_indices, failure_mask in zip(rows, block_indices, failure_masks, strict=True):
                sent_indices = row_indices[: len(failure_mask)]
                resend_mask |= buffers[row].send_counts[sent_indices].any(axis=1)
                buffers[row].send_counts[sent_indices] += 1
                buffers[row].missing_mask[sent_indices] = failure_mask
            resend_count += int(resend_mask.sum())
            if len(find_failed_bursts(failure_masks)):
                break
        return resend_count
