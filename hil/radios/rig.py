"""A bench's open radios, mirrors and clock. The physical layer turns a `Rig` into a `Link`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from hil.link import Level, State
from hil.radios.streams import Receiver, Transmitter

DRIVE_RMS = 10 ** (-12 / 20)
"""The RMS magnitude of a transmitter's samples at `max_power`. By design it is 12 dB below full scale."""

MIN_LEAD_BLOCKS = 3
"""The minimum latency in blocks: one is being captured, one is being processed, and one is queued for transmission."""


class BenchChangedError(Exception):
    """A checkpoint's simulated radios had other settings than this bench's."""


class Mirrors(Protocol):
    """The part of `mirror_controller`'s `MirrorBank` that a link uses."""

    @property
    def mirror_count(self) -> int: ...

    def apply(self, mask: int) -> None:
        """Return once every mirror holds its new state. Bit 0 is mirror 0."""


class VirtualClock(Protocol):
    """Simulated time, which advances only in `Receiver.read` and in `sleep`.

    The simulation runs ahead of the reader as far as the latency allows: after a read, the receiver's backlog is
    `lead_blocks - MIN_LEAD_BLOCKS`. `tune` and `Mirrors.apply` return immediately. `tune` takes effect at the simulated
    time, which is the end of the backlog, and `Mirrors.apply` a few milliseconds later.
    """

    def begin_round(self, index: int) -> float:
        """Advance the fading to round `index`, and return the training time in seconds that the caller must wait."""

    def sleep(self, duration_s: float) -> None:
        """Advance by `duration_s` without servicing the streams, which underflow and overflow. Always fast."""

    def state(self) -> State:
        """Return the full simulation state, queued samples included, so that a resumed run continues exactly."""

    def restore(self, state: State) -> None:
        """Restore a result of `state` on a newly opened rig.

        If the bench's settings have changed since, only the time is restored, and `BenchChangedError` is raised.
        """


@dataclass(frozen=True)
class Rig:
    """The open sample streams, mirrors and clock of a bench.

    Attributes:
        level: The label of the results. `bench` means physical radios, and any other string names a simulator.
        transmitters: The sample stream of each transmitting radio.
        receiver: The sample stream of the receiving radio.
        mirrors: The mirror driver, if there is one. In real time, `apply` is called from a separate thread while the
            streams run.
        clock: None means real time. A background thread then services the streams between the link's calls.
        details: JSON metadata to store with the results, such as serial numbers.
        known_states: The masks that the bench supports, or None if it supports all.
        retune: `retune(carrier_hz)` retunes every radio. Each transmitter keeps its offset in hertz; angles become
            random.
        read_temperatures_c: Returns the latest chip temperature of each entry of `details["radios"]`, or None for one
            without a sensor.
    """

    level: Level
    transmitters: Sequence[Transmitter]
    receiver: Receiver
    mirrors: Mirrors | None = None
    clock: VirtualClock | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    known_states: Sequence[int] | None = None
    retune: Callable[[float], None] | None = None
    read_temperatures_c: Callable[[], list[float | None]] | None = None
