"""A flowgraph's sample streams.

Blocks are sent as they are written, and nothing runs ahead of the caller. The latency therefore equals the caller's
lead, regardless of the buffer sizes of ZeroMQ and GNU Radio.
"""

import time
from collections import deque
from collections.abc import Sequence

import numpy as np

from hil.arrays import Complexes
from hil.errors import BenchError
from hil.link import State
from hil.radios.gnuradio.sockets import MAX_UNREAD_MESSAGES, ReceiveSocket, TransmitSocket
from hil.radios.streams import BLOCK_SAMPLES, QUEUE_BLOCKS, validate_block

ZERO_BLOCK = np.zeros(BLOCK_SAMPLES, np.complex64)
STALL_TIMEOUT_S = 1.0
"""A channel model that outputs nothing for this long is blocked on a transmitter's input."""
MIN_INPUT_BLOCKS = 2
"""To output one block, a channel model's filters also read a few samples of the next input block."""


def clip_samples(samples: Complexes) -> Complexes:
    """Return `samples` as complex64, with I and Q each clipped to [-1, 1]."""
    return np.ascontiguousarray(samples, np.complex64).view(np.float32).clip(-1, 1).view(np.complex64)


class FlowgraphTransmitter:
    def __init__(self, transmit_socket: TransmitSocket) -> None:
        self.name = transmit_socket.name
        self.socket = transmit_socket
        self.queued_block_count = 0
        """Blocks written minus blocks received. GNU Radio reports no underflow, so it is inferred from this count."""
        self.is_idle = True
        """Whether the caller is assumed to have stopped writing."""
        self._has_started = self._gap_flag = False

    def write(self, block: Complexes) -> None:
        validate_block(block)
        self.socket.send(clip_samples(block))
        self.queued_block_count += 1
        self._has_started, self.is_idle = True, False

    def underflowed(self) -> bool:
        self.socket.raise_if_failed()
        has_underflowed, self._gap_flag = self._gap_flag, False
        return has_underflowed

    def tune(self, offset_hz: float) -> float:
        """Return 0: only the flowgraph controls the radio's settings."""
        return 0.0

    def record_underflow(self) -> None:
        self._gap_flag |= self._has_started

    def pad_queue(self, block_count: int) -> None:
        """Pad the queue with zeros to `block_count` blocks, as a radio does on an underflow."""
        while self.queued_block_count < block_count:
            self.socket.send(ZERO_BLOCK)
            self.queued_block_count += 1
            self.record_underflow()


class FlowgraphReceiver:
    """The receiver of a flowgraph that is paced by its radios. ZeroMQ's I/O thread buffers samples between calls."""

    def __init__(
        self, receive_socket: ReceiveSocket, transmitters: Sequence[FlowgraphTransmitter], timeout_s: float
    ) -> None:
        self.name = receive_socket.name
        self._socket, self._transmitters, self._timeout_s = receive_socket, transmitters, timeout_s
        self._blocks: deque[Complexes] = deque(maxlen=QUEUE_BLOCKS)
        self._partial_block = ZERO_BLOCK[:0]
        self._gap_flag = False

    def start(self) -> None:
        if not self._socket.wait_for_samples(self._timeout_s):
            raise BenchError(
                f"{self.name}: no samples for {self._timeout_s:g} s; check the flowgraph's radio, "
                "or, if it is a channel model, set `simulated: true` and leave `pacing` out"
            )

    def read(self) -> Complexes:
        self._collect_blocks()
        if not self._blocks:
            self._wait_for_block()
        return self._blocks.popleft()

    def backlog(self) -> int:
        self._collect_blocks()
        return len(self._blocks)

    def overflowed(self) -> bool:
        self._collect_blocks()
        has_overflowed, self._gap_flag = self._gap_flag, False
        return has_overflowed

    def flush(self) -> None:
        self._collect_blocks()
        self._blocks.clear()

    def _wait_for_block(self) -> None:
        """Wait for at least one more block."""
        deadline_s = time.monotonic() + self._timeout_s
        while True:
            self.wait_for_progress(min(STALL_TIMEOUT_S, self._timeout_s))
            if self._collect_blocks():
                return
            if time.monotonic() > deadline_s:
                raise BenchError(f"{self.name}: no samples for {self._timeout_s:g} s; see the flowgraph's output")

    def wait_for_progress(self, timeout_s: float) -> None:
        self._socket.wait_for_samples(timeout_s)

    def _collect_blocks(self) -> int:
        """Split the received messages into blocks, and return the number of new blocks."""
        self._socket.raise_if_failed()
        block_count = 0
        for _ in range(MAX_UNREAD_MESSAGES):  # Bounded, because an unpaced flowgraph produces messages indefinitely.
            if (samples := self._socket.receive_samples()) is None:
                break
            if not np.isfinite(samples).all():
                raise BenchError(f"{self.name}: the flowgraph outputs samples that are not finite")
            self._partial_block = np.concatenate([self._partial_block, samples])
            while len(self._partial_block) >= BLOCK_SAMPLES:
                self._gap_flag |= len(self._blocks) == QUEUE_BLOCKS
                self._blocks.append(clip_samples(self._partial_block[:BLOCK_SAMPLES]))
                self._partial_block = self._partial_block[BLOCK_SAMPLES:]
                block_count += 1
                for transmitter in self._transmitters:
                    self.decrement_queue_count(transmitter)
        return block_count

    def decrement_queue_count(self, transmitter: FlowgraphTransmitter) -> None:
        if transmitter.queued_block_count:
            transmitter.queued_block_count -= 1
        else:
            transmitter.record_underflow()


class ChannelReceiver(FlowgraphReceiver):
    """The receiver of a channel model, and also the rig's `VirtualClock`.

    Simulated time advances only while every transmitter has samples, so a slow host slows a run but causes no gap.
    """

    DRAIN_TIMEOUT_S = 0.1

    def __init__(
        self,
        receive_socket: ReceiveSocket,
        transmitters: Sequence[FlowgraphTransmitter],
        timeout_s: float,
        block_s: float,
    ) -> None:
        super().__init__(receive_socket, transmitters, timeout_s)
        self._block_s = block_s

    def start(self) -> None:
        """Flush the samples that an earlier run left in the flowgraph, so that the queue counts start from zero."""
        self._wait_for_block()
        deadline_s = time.monotonic() + self._timeout_s
        while self._socket.wait_for_samples(self.DRAIN_TIMEOUT_S):
            self.flush()
            if time.monotonic() > deadline_s:
                raise BenchError(
                    f"{self.name}: the flowgraph produces samples without input, so it is not a channel model; "
                    "set `simulated: false`, or `pacing: radios` if its radios are simulated"
                )
        self.flush()

    def wait_for_progress(self, timeout_s: float) -> None:
        for transmitter in self._transmitters:
            if transmitter.is_idle:
                transmitter.pad_queue(MIN_INPUT_BLOCKS)
        # Sample clocks drift from the counts, so only a stall proves that a queue is empty. The counts identify which
        # one.
        if not self._socket.wait_for_samples(timeout_s):
            starved_transmitters = [
                transmitter for transmitter in self._transmitters if transmitter.queued_block_count < MIN_INPUT_BLOCKS
            ]
            for transmitter in starved_transmitters or self._transmitters:
                transmitter.queued_block_count, transmitter.is_idle = 0, True

    def decrement_queue_count(self, transmitter: FlowgraphTransmitter) -> None:
        # A received block had input samples even if the count is zero: a slow sample clock stretches them.
        transmitter.queued_block_count = max(transmitter.queued_block_count - 1, 0)

    def begin_round(self, index: int) -> float:
        return 0.0

    def sleep(self, duration_s: float) -> None:
        target_backlog = min(len(self._blocks) + round(duration_s / self._block_s), QUEUE_BLOCKS + 1)
        while len(self._blocks) < target_backlog and not self._gap_flag:
            for transmitter in self._transmitters:
                transmitter.is_idle = True
            self._wait_for_block()

    def state(self) -> State:
        """Return an empty state, because the simulated channel is in another process."""
        return {}

    def restore(self, state: State) -> None:
        pass
