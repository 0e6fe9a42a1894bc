"""The queues between a host and a radio's converters. Positions are counts of the radio's own sample clock."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from hil.arrays import Complexes
from sim_backend.waveform.snapshots import Stateful


class Playback(Stateful):
    """The DAC's output at each position. It is zero wherever no samples were queued in time."""

    ATTRIBUTE_BY_KEY: ClassVar[Mapping[str, str]] = {
        "_pieces": "_segments",
        "_cycle": "_cycle",
        "_cycle_start": "_cycle_start",
        "tail": "end_position",
        "underflow": "underflow",
    }

    def __init__(self) -> None:
        self._segments: list[list[Any]] = []
        """[position, samples] entries in ascending order. All-zero blocks are omitted."""
        self._cycle: Complexes | None = None
        self._cycle_start = 0
        self.end_position: int | None = None
        """The position after the last queued sample, or None before the stream's first samples."""
        self.underflow = False
        self.tones: Complexes | None = None
        """One period of a tone generator that feeds the DAC instead of the queue."""

    def append(self, samples: Complexes, earliest_position: int) -> None:
        """Queue `samples`, to be sent no earlier than `earliest_position`."""
        if self.end_position is None or self.end_position < earliest_position:
            self.underflow |= self.end_position is not None
            self.end_position = earliest_position
        if samples[0] or samples[-1] or samples.view(np.uint64).max():
            self._segments.append([self.end_position, samples])
        self.end_position += len(samples)

    def repeat(self, samples: Complexes, position: int) -> None:
        """Send `samples` cyclically, starting at `position`."""
        self.stop()
        self._cycle, self._cycle_start = samples, position

    def stop(self) -> None:
        """Discard the queued samples and end the stream."""
        self._segments, self._cycle, self.end_position = [], None, None

    def slip(self, position: int, count: int) -> None:
        """Delay all samples from `position` by `count` samples. A negative `count` drops that many."""
        self._cycle_start += count
        if self.end_position is None or self.end_position < position:
            return
        resume_position = position + max(-count, 0)
        before = [[start, samples[: position - start]] for start, samples in self._segments if start < position]
        after = [
            [max(start, resume_position) + count, samples[max(resume_position - start, 0) :]]
            for start, samples in self._segments
            if start + len(samples) > resume_position
        ]
        self._segments, self.end_position = before + after, max(self.end_position + count, position)

    def rebase_positions(self, old_position: int, new_position: int) -> None:
        """Shift all positions after a change of the sample rate, so that `old_position` becomes `new_position`."""
        self._segments = [[start + new_position - old_position, samples] for start, samples in self._segments]
        self._cycle_start += new_position - old_position
        self.end_position = None if self.end_position is None else self.end_position + new_position - old_position

    @property
    def is_idle(self) -> bool:
        """Whether all samples are zero, from the oldest retained position to the end of the queue."""
        return not self._segments and self._cycle is None if self.tones is None else not self.tones.any()

    def copy_into(self, output: Complexes, start_position: int) -> None:
        """Copy the samples from `start_position` onward into `output`, which must be zero-filled."""
        stop = start_position + len(output)
        if self.tones is not None:
            output[:] = self.tones[np.arange(start_position, stop) % len(self.tones)]
        elif self._cycle is not None:
            cycle_position = min(max(self._cycle_start, start_position), stop)
            output[cycle_position - start_position :] = self._cycle[
                (np.arange(cycle_position, stop) - self._cycle_start) % len(self._cycle)
            ]
        else:
            for start, samples in self._segments:
                if start >= stop:
                    break
                if (offset := start - start_position) + len(samples) > 0:
                    output[max(offset, 0) : offset + len(samples)] = samples[max(-offset, 0) : stop - start]

    def discard_before(self, position: int) -> None:
        while self._segments and self._segments[0][0] + len(self._segments[0][1]) < position:
            del self._segments[0]


class Capture(Stateful):
    """The ADC samples that the host has not read yet. When the buffer is full, new samples are dropped.

    Samples are counted as time advances, but rendered later in batches. `pending_spans` holds the unrendered positions.
    """

    ATTRIBUTE_BY_KEY: ClassVar[Mapping[str, str]] = {
        "_capacity": "_capacity",
        "_position": "_position",
        "_to_lose": "_drop_count",
        "held": "buffered_count",
        "spans": "pending_spans",
        "ready": "rendered_blocks",
        "overflow": "overflow",
    }

    def __init__(self) -> None:
        self._capacity = 0
        self._position = 0
        self._drop_count = 0
        self.channel_count = 1
        """The number of channels, which are interleaved at each position as in a radio's buffer."""
        self.buffered_count = 0
        self.pending_spans: list[list[int]] = []
        self.rendered_blocks: list[Complexes] = []
        self.overflow = False
        """The sticky status bit."""

    @property
    def is_running(self) -> bool:
        return self._capacity > 0

    @property
    def has_capacity(self) -> bool:
        return self.buffered_count < self._capacity

    def start(self, position: int, capacity: int) -> None:
        self._capacity, self._position, self._drop_count, self.buffered_count = capacity, position, 0, 0
        self.pending_spans, self.rendered_blocks = [], []

    def rebase_positions(self, position: int) -> None:
        """Set the current `position` after a change of the sample rate. `pending_spans` must be empty."""
        self._position = position

    def drop_samples(self, count: int) -> None:
        """Drop the next `count` samples."""
        self._drop_count += count

    def count_ticks_until(self, count: int) -> int:
        """Return the number of sample clock ticks until `count` samples are buffered."""
        return count - self.buffered_count + self._drop_count if self.buffered_count < count else 0

    def advance_to(self, position: int) -> None:
        """Add the samples up to `position` to `pending_spans`, and set `overflow` if they exceed the capacity."""
        if position <= self._position:
            return
        dropped_count = min(self._drop_count, position - self._position)
        start_position = self._position + dropped_count
        stop = min(position, start_position + self._capacity - self.buffered_count)
        if self.pending_spans and self.pending_spans[-1][1] == start_position:
            self.pending_spans[-1][1] = stop
        elif stop > start_position:
            self.pending_spans.append([start_position, stop])
        self.buffered_count += stop - start_position
        self.overflow |= stop < position
        self._position, self._drop_count = position, self._drop_count - dropped_count

    def has_rendered(self, count: int) -> bool:
        return self.buffered_count - sum(stop - start_position for start_position, stop in self.pending_spans) >= count

    def take_samples(self, count: int) -> Complexes:
        """Remove and return the oldest `count` samples, which must be rendered: (count * channel_count,)."""
        chunks: list[Complexes] = [np.empty(0, np.complex64)]
        self.buffered_count -= count
        count *= self.channel_count
        while count:
            chunk, remainder = self.rendered_blocks[0][:count], self.rendered_blocks[0][count:]
            self.rendered_blocks[:1] = [remainder] if len(remainder) else []
            chunks.append(chunk)
            count -= len(chunk)
        return np.concatenate(chunks)
