"""Paces simulated time by the wall clock, and holds the lock that serializes all access to the simulator."""

import math
import threading
import time
from collections.abc import Callable, Iterable

from sim_backend.emulator.hardware.streams import Adc, Dac, Stream
from sim_backend.emulator.server import Task
from sim_backend.waveform.air import SimulatedAir
from sim_backend.waveform.faults import SlowLink
from sim_backend.waveform.hardware.radio import Chain

IDLE_TIMEOUT_S = 1.0
"""In lock-step, simulated time no longer pauses for a stream that has transferred no buffer for this long."""

LEAD_BUFFER_COUNT = 2
"""In lock-step, the number of buffers that the simulation runs ahead of a reader while any transmitter streams."""


class Pacer:
    """`with pacer:` acquires the lock and advances simulated time to the wall clock.

    In lock-step, simulated time runs no faster than the wall clock, and pauses for a client that is late with a buffer.
    """

    def __init__(self, air: SimulatedAir, list_streams: Callable[[], Iterable[Stream]], *, lock_step: bool) -> None:
        self._air = air
        self._list_streams = list_streams
        self.lock_step = lock_step
        self._lock = threading.RLock()
        self._origin_s = time.monotonic()

    def __enter__(self) -> None:
        self._lock.acquire()
        try:
            self._advance_to_wall_clock()
        except BaseException:
            self._lock.release()
            raise

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def wait(self, chain: Chain, count_missing_ticks: Callable[[], int]) -> Task[None]:
        """Wait until `count_missing_ticks()` is zero. It counts ticks of the sample clock of `chain`."""

        def compute_remaining_s() -> float:
            if not (tick_count := count_missing_ticks()):
                return 0.0
            return (
                math.inf
                if self.lock_step and not self._compute_slack_s(time.monotonic())
                else chain.ticks_to_seconds(tick_count)
            )

        if count_missing_ticks():
            yield compute_remaining_s

    def skip(self, duration_s: float) -> None:
        """Advance simulated time by `duration_s` instantly, without waiting for clients' samples."""
        self._origin_s -= duration_s
        self._air.run_until(self._air.time_s + duration_s)

    def run_ahead(self, duration_s: float) -> None:
        """Advance simulated time by `duration_s` beyond the wall clock. In lock-step, stop before causing a gap."""
        slack_s = self._compute_slack_s(time.monotonic()) if self.lock_step else math.inf
        self._air.run_until(self._air.time_s + min(duration_s, slack_s))

    def _advance_to_wall_clock(self) -> None:
        wall_s = time.monotonic()
        if self.lock_step:
            self._origin_s = max(self._origin_s, wall_s - self._air.time_s - self._compute_slack_s(wall_s))
        self._air.run_until(wall_s - self._origin_s)

    def _compute_slack_s(self, wall_s: float) -> float:
        """Return the simulated time until an active stream has a gap. It is infinite during a `slow_link` fault."""
        if self._air.has_active_fault(SlowLink):
            return math.inf
        active_streams = [stream for stream in self._list_streams() if wall_s - stream.last_transfer_s < IDLE_TIMEOUT_S]
        transmit_streams = [stream for stream in active_streams if isinstance(stream, Dac)]
        slack_ticks: list[tuple[Chain, int]] = [
            (stream.chain, stream.queued_sample_count) for stream in transmit_streams
        ]
        for stream in active_streams:
            if isinstance(stream, Adc):
                buffer_count = LEAD_BUFFER_COUNT if transmit_streams else max(stream.buffer_count, LEAD_BUFFER_COUNT)
                slack_ticks.append(
                    (stream.chain, buffer_count * stream.samples_per_buffer - stream.buffered_sample_count)
                )
        # The 0.1% margin allows for the oscillators, which run up to 250 ppm fast when they are trimmed.
        return min(
            (max(0.999 * tick_count - 1, 0) / chain.rate_hz for chain, tick_count in slack_ticks), default=math.inf
        )
