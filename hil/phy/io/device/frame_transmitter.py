"""Executing the receiver's commands on the radios of one computer."""

from collections.abc import Sequence

import numpy as np

from hil.arrays import Floats, Ints, Numbers
from hil.link import State
from hil.phy.io.device.commands import RENDERED_SAMPLES, Command, FrameCommand, PayloadFormat
from hil.phy.io.device.rendering import render_frame, render_signal
from hil.phy.io.device.transmit_queue import TransmitQueue
from hil.phy.waveform.frame import ACTIVE_TONE_COUNT
from hil.phy.waveform.spreading import get_packer
from hil.radios.streams import Transmitter
from hil.updates import Payload


class FrameTransmitter:
    """The `TransmitterGroup` of local radios, which it renders as one batch.

    Args:
        radios: All of the bench's transmitters, or any subset.
        transmitter_indices: Each radio's index on the bench, which selects its pilots, tones and preamble: (radios,).
        transmitter_count: The number of transmitters on the bench.
    """

    def __init__(self, radios: Sequence[Transmitter], transmitter_indices: Ints, transmitter_count: int) -> None:
        index_set = set(transmitter_indices.tolist())
        if not len(radios) == len(transmitter_indices) == len(index_set & set(range(transmitter_count))):
            raise ValueError(
                f"transmitter_indices must have {len(radios)} distinct values from 0 to {transmitter_count - 1}, "
                f"not {transmitter_indices.tolist()}"
            )
        self._radios, self._queues = radios, [TransmitQueue(radio) for radio in radios]
        self._transmitter_indices, self._transmitter_count = transmitter_indices, transmitter_count
        self._symbols_by_sender: dict[int, Numbers] = {}
        """Each device's packed row, (OFDM symbols, ACTIVE_TONE_COUNT)."""

    def wait_until_ready(self) -> None:
        """Local radios are ready once they are open."""

    def get_connection_ids(self) -> Ints:
        return np.ones(len(self._radios), dtype=int)

    def count_completed_blocks(self, command: FrameCommand) -> int:
        """Return the largest number of blocks that `command` would write to a radio."""
        end_indices = (command.start_indices + RENDERED_SAMPLES).tolist()
        return max(map(TransmitQueue.count_blocks_until, self._queues, end_indices, strict=True))

    def set_end_indices(self, end_indices: Ints) -> None:
        """Renumber the streams so that their next samples have `end_indices`, (radios,). No sample is changed."""
        for queue, end_index in zip(self._queues, end_indices.tolist(), strict=True):
            queue.end_index = end_index

    def load_payload(self, payload: Payload, payload_format: PayloadFormat) -> None:
        packer = get_packer(
            payload_format.kind, payload_format.length, payload_format.spreading_seed, payload_format.frame_count
        )
        self._symbols_by_sender = {
            sender: packer.pack(row).reshape(-1, ACTIVE_TONE_COUNT)
            for sender, row in zip(payload.senders.tolist(), payload.dense(), strict=True)
        }

    def unload_payload(self) -> None:
        self._symbols_by_sender = {}

    def transmit(self, command: Command, transmitter_mask: Numbers) -> None:
        if isinstance(command, FrameCommand):
            samples = render_frame(command, self._symbols_by_sender, self._transmitter_indices, self._transmitter_count)
            start_indices = command.start_indices.tolist()
        else:
            samples = render_signal(command, self._transmitter_indices, self._transmitter_count)
            start_indices = [queue.end_index for queue in self._queues]
        for index in transmitter_mask.nonzero()[0].tolist():
            self._queues[index].write_at(start_indices[index], samples[index])

    def is_frame_late(self, frame_number: int) -> bool:
        """Local radios execute every command, however late."""
        return False

    def find_unconfirmed_frame(self) -> int | None:
        return None

    def tune_oscillators(self, offsets_hz: Floats, transmitter_mask: Numbers) -> Floats:
        indices = np.flatnonzero(transmitter_mask).tolist()
        return np.array([self._radios[index].tune(float(offsets_hz[index])) for index in indices])

    def pop_underflow_flags(self) -> Numbers:
        return np.array([radio.underflowed() for radio in self._radios])

    def get_state(self) -> State:
        return {"queues": [queue.get_state() for queue in self._queues]}

    def restore(self, state: State) -> None:
        for queue, queue_state in zip(self._queues, state["queues"], strict=True):
            queue.restore(queue_state)
