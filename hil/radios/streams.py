"""Gap-free sample streams: the interface that the physical layer requires of a radio.

Samples are complex64, in blocks of exactly `BLOCK_SAMPLES`. Full scale is 1.0 on I and on Q. Each radio has its own
sample clock, with an unknown start time and an unknown carrier phase.

Only the receiver paces the caller. The caller primes every transmitter with a few blocks, then writes about one block
to each for every block that it reads. Calls come from one thread at a time, though not always the same one. A radio
that has failed raises `BenchError`, with its name, from its next call.
"""

from typing import Protocol, runtime_checkable

from hil.arrays import Complexes

BLOCK_SAMPLES = 4096

QUEUE_BLOCKS = 256
"""Queue capacity: a transmitter accepts this many unsent blocks, and a receiver keeps at most this many unread."""


def validate_block(block: Complexes) -> None:
    """Raise `ValueError` unless `block` has the shape (BLOCK_SAMPLES,)."""
    if block.shape != (BLOCK_SAMPLES,):
        raise ValueError(f"block must have the shape ({BLOCK_SAMPLES},), not {block.shape}")


class Transmitter(Protocol):
    @property
    def name(self) -> str:
        """The name used in error messages, such as `transmitter 2 (ip:192.168.3.1)`."""

    def write(self, block: Complexes) -> None:
        """Queue `block` without blocking. The caller must not modify the array afterwards.

        The stream starts some time after the first write. Values beyond full scale are clipped, never wrapped. On an
        underflow the radio sends zeros and drops no samples, so the gap delays all later samples.
        """

    def underflowed(self) -> bool:
        """Return whether the queue has underflowed since the last call. Non-blocking; may report some blocks late."""

    def tune(self, offset_hz: float) -> float:
        """Tune to the bench's carrier plus `offset_hz`, and return the actual offset in hertz.

        This puts the carrier leakage into the receiver's empty centre subcarriers. The call may block, lets the queue
        underflow meanwhile, and randomizes the carrier phase. A radio that cannot be tuned returns 0.
        """


class Receiver(Protocol):
    @property
    def name(self) -> str: ...

    def read(self) -> Complexes:
        """Return the next block, which the caller owns. Blocks until it arrives; raises `BenchError` on a timeout.

        The stream starts no later than the first read, whether or not anything is being transmitted.
        """

    def backlog(self) -> int:
        """Return the number of complete blocks that were captured but not read. Non-blocking.

        The count of blocks read plus the backlog gives the current air time, to within one block.
        """

    def overflowed(self) -> bool:
        """Return whether samples were lost since the last call. Non-blocking; may report some blocks early or late."""

    def flush(self) -> None:
        """Discard the backlog, so that the next read returns current samples."""


@runtime_checkable
class ArrayReceiver(Receiver, Protocol):
    """A receiver whose channels share one LO and one sample clock. `read` returns only the first channel."""

    def read_antennas(self) -> Complexes:
        """Like `read`, but return the next block of every channel, (BLOCK_SAMPLES, antenna_count)."""
