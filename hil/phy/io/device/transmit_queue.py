"""The sample queue of one transmitter."""

import numpy as np

from hil.arrays import Complexes
from hil.link import State
from hil.radios.streams import BLOCK_SAMPLES, Transmitter


class TransmitQueue:
    """Writes samples at given indices of a transmitter's stream, and buffers them into whole blocks."""

    def __init__(self, transmitter: Transmitter) -> None:
        self._transmitter = transmitter
        self.end_index = 0
        """The index of the next sample."""
        self.buffered_samples: Complexes = np.empty(0, dtype=np.complex64)

    def count_blocks_until(self, end_index: int) -> int:
        """Return the number of blocks that are completed by extending the stream to `end_index`."""
        return (len(self.buffered_samples) + max(end_index - self.end_index, 0)) // BLOCK_SAMPLES

    def write_at(self, start_index: int, samples: Complexes) -> None:
        """Write `samples` at `start_index`. A gap is filled with zeros, and samples before `end_index` are dropped."""
        gap_length = start_index - self.end_index
        parts = self.buffered_samples, np.zeros(max(gap_length, 0), np.complex64), samples[max(-gap_length, 0) :]
        pending_samples = np.concatenate(parts, dtype=np.complex64)
        self.end_index += len(pending_samples) - len(self.buffered_samples)
        flush_length = len(pending_samples) - len(pending_samples) % BLOCK_SAMPLES
        for offset in range(0, flush_length, BLOCK_SAMPLES):
            self._transmitter.write(pending_samples[offset : offset + BLOCK_SAMPLES])
        self.buffered_samples = pending_samples[flush_length:]

    def get_state(self) -> State:
        return {"end_index": self.end_index, "buffered_samples": self.buffered_samples.copy()}

    def restore(self, state: State) -> None:
        self.end_index, self.buffered_samples = state["end_index"], state["buffered_samples"]
