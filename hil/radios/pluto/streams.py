"""A Pluto's sample streams. Each has one persistent buffer and its own thread, so no radio blocks another."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np

from hil.arrays import Complexes, Floats, Ints, Numbers
from hil.errors import BenchError
from hil.radios.pluto.connection import ADC, DAC, Connection, create_bench_error
from hil.radios.pluto.settings import TX_ROUND_TRIP_COUNT, PlutoSettings
from hil.radios.streams import BLOCK_SAMPLES, QUEUE_BLOCKS, validate_block

FULL_SCALE = 2048
"""Both converters have 12 bits."""
STATUS_REGISTER = 0x80000088
KERNEL_BUFFER_COUNT = 64
"""These buffer a quarter of a second, to tolerate host stalls. Only the filled ones add latency."""
CAPTURE_BLOCKS = 4
READ_TIMEOUT_S = 10.0
"""libiio times out on an unresponsive radio after 5 s; this timeout is for one that sends samples far too slowly."""


def to_dac(samples: Complexes) -> Ints:
    """Quantize and clip `samples`, (n,), to interleaved int16 I and Q, (2 * n,). The DAC uses the top 12 bits."""
    levels = np.ascontiguousarray(samples, np.complex64).view(np.float32) * FULL_SCALE
    np.rint(levels, out=levels)
    words: Ints = levels.clip(-FULL_SCALE, FULL_SCALE - 1, out=levels).astype("<i2")
    return words << 4


def from_adc(data: bytearray) -> Complexes:
    """Convert `data`, interleaved int16 I and Q in the low 12 bits, to complex64 samples with a full scale of 1."""
    levels: Floats = np.frombuffer(data, "<i2") * np.float32(1 / FULL_SCALE)
    return levels.view(np.complex64)


def capture_blocks(connection: Connection, block_count: int) -> Complexes:
    """Capture `block_count` blocks through a new buffer, which cannot contain samples from before the call."""
    buffer, data = connection.open_buffer(ADC, CAPTURE_BLOCKS * BLOCK_SAMPLES), bytearray()
    try:
        with connection.translate_errors("capture"):
            for _ in range(0, block_count, CAPTURE_BLOCKS):
                buffer.refill()
                data += buffer.read()
    finally:
        del buffer  # Closes the buffer, which a traceback would otherwise keep open.
    return from_adc(data)[: block_count * BLOCK_SAMPLES]


class Stream(ABC):
    """Base of both streams. The constructor, `poll` and `close` use the control connection: call them on its thread."""

    DEVICE: ClassVar[str]
    ROUND_TRIP_COUNT: ClassVar[int]
    GAP_BIT: ClassVar[int]
    """The underflow or overflow bit of the status register. It is sticky, and writing a 1 clears it."""

    def __init__(self, name: str, connection: Connection, settings: PlutoSettings, channel_count: int = 1) -> None:
        self.name = name
        self._connection, self._channel_count = connection, channel_count
        self._buffer_blocks = self.ROUND_TRIP_COUNT * settings.buffer_blocks
        self._blocks: deque[Any] = deque()
        # Acquired directly: KeyboardInterrupt can be raised within a condition's `__enter__`.
        self._lock = threading.Lock()
        self._queue_changed = threading.Condition(self._lock)
        self._error_message: str | None = None
        self._gap_flag = self._has_transferred = self._is_gap_bit_valid = False
        self._buffer = connection.open_buffer(self.DEVICE, self._buffer_blocks * BLOCK_SAMPLES, channel_count)
        self._thread = threading.Thread(target=self._run_transfers, name=name, daemon=True)
        self._thread.start()

    @abstractmethod
    def transfer_buffer(self) -> None:
        """Transfer one complete buffer. A partial transfer can leave libiio's buffer unusable."""

    def _run_transfers(self) -> None:
        try:
            while self._error_message is None:
                self.transfer_buffer()
        except OSError as error:
            # Never reopened: a new buffer would shift the stream's timing without detection.
            self._record_failure(str(create_bench_error(self.name, "stream", error)))

    def _record_failure(self, message: str) -> None:
        with self._lock:
            self._error_message = self._error_message or message
            self._queue_changed.notify_all()

    def _raise_if_failed(self) -> None:
        if self._error_message is not None:
            raise BenchError(self._error_message)

    def _pop_gap_flag(self) -> bool:
        with self._lock:
            self._raise_if_failed()
            has_gap, self._gap_flag = self._gap_flag, False
        return has_gap

    def _enqueue_block(self, block: Numbers) -> None:
        with self._lock:
            if len(self._blocks) >= QUEUE_BLOCKS:
                self._blocks.popleft()
                self._gap_flag = True
            self._blocks.append(block)
            if len(self._blocks) >= self._buffer_blocks:
                self._queue_changed.notify()

    def poll_status(self) -> None:
        """Read and clear the radio's `GAP_BIT`. Its value from before the first transfer is ignored."""
        if not self._has_transferred:
            return
        try:
            with self._connection.translate_errors("read its status"):
                if (
                    not self._is_gap_bit_valid
                    or self._connection.devices[self.DEVICE].reg_read(STATUS_REGISTER) & self.GAP_BIT
                ):
                    self._connection.devices[self.DEVICE].reg_write(STATUS_REGISTER, self.GAP_BIT)
                    with self._lock:
                        self._gap_flag |= self._is_gap_bit_valid
                    self._is_gap_bit_valid = True
        except BenchError as error:
            self._record_failure(str(error))

    def close(self) -> None:
        has_failed = self._error_message is not None
        self._record_failure(f"{self.name} is closed")
        self._thread.join(timeout=0.5)
        if has_failed or self._thread.is_alive():
            with suppress(OSError):
                self._buffer.cancel()  # libiio then also closes the buffer without waiting for a reply.
            self._thread.join()
        self._buffer = None


class PlutoTransmitter(Stream):
    DEVICE = DAC
    ROUND_TRIP_COUNT = TX_ROUND_TRIP_COUNT
    GAP_BIT = 0b001

    def __init__(
        self, name: str, connection: Connection, settings: PlutoSettings, tune: Callable[[float], float]
    ) -> None:
        super().__init__(name, connection, settings)
        self._tune = tune

    def transfer_buffer(self) -> None:
        with self._lock:
            self._queue_changed.wait_for(lambda: len(self._blocks) >= self._buffer_blocks or self._error_message)
            if self._error_message:
                return
            blocks = [self._blocks.popleft() for _ in range(self._buffer_blocks)]
        self._buffer.write(bytearray().join(blocks))
        self._buffer.push()
        self._has_transferred = True

    def write(self, block: Complexes) -> None:
        self._raise_if_failed()
        validate_block(block)
        self._enqueue_block(to_dac(block))  # Converted here, so that the stream's thread rarely needs the GIL.

    def count_missing_blocks(self) -> int:
        """Return how many more blocks complete the next buffer. The radio receives no block of an incomplete one."""
        return self._buffer_blocks - len(self._blocks) % self._buffer_blocks

    def underflowed(self) -> bool:
        return self._pop_gap_flag()

    def tune(self, offset_hz: float) -> float:
        self._raise_if_failed()
        return self._tune(offset_hz)


class PlutoReceiver(Stream):
    DEVICE = ADC
    ROUND_TRIP_COUNT = 1
    GAP_BIT = 0b100

    def __init__(self, name: str, connection: Connection, settings: PlutoSettings) -> None:
        super().__init__(name, connection, settings, settings.antennas)
        self._drain_timeout_s = 0.75 * settings.buffer_blocks * settings.block_s

    def transfer_buffer(self) -> None:
        self._buffer.refill()
        samples = from_adc(self._buffer.read())
        if len(samples) != self._buffer_blocks * BLOCK_SAMPLES * self._channel_count:
            self._record_failure(
                f"{self.name}: its stream returned a truncated buffer; stop any other program that uses the radio"
            )
            return
        for block in samples.reshape(-1, BLOCK_SAMPLES, self._channel_count):
            self._enqueue_block(block)
        self._has_transferred = True

    def read(self) -> Complexes:
        return np.ascontiguousarray(self.read_antennas()[:, 0])

    def read_antennas(self) -> Complexes:
        with self._lock:
            if not self._queue_changed.wait_for(lambda: self._blocks or self._error_message, READ_TIMEOUT_S):
                self._error_message = f"{self.name}: no samples for {READ_TIMEOUT_S:g} s; check its cable and its power"
            self._raise_if_failed()
            block: Complexes = self._blocks.popleft()
        return block

    def backlog(self) -> int:
        return len(self._blocks)

    def overflowed(self) -> bool:
        return self._pop_gap_flag()

    def flush(self) -> None:
        """Discard the host's backlog and the radio's, which arrives faster than real time and so ends at a pause."""
        with self._lock:
            for _ in range(2 * KERNEL_BUFFER_COUNT):
                self._blocks.clear()
                if not self._queue_changed.wait_for(lambda: self._blocks, self._drain_timeout_s):
                    return
