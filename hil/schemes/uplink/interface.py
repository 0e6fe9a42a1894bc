"""The two sides of a scheme: the server has an `Uplink`, and the devices have an `Encoder`.

All that passes between them is plain data: numbers, text, arrays, and tuples and frozen dataclasses of those.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from hil.arrays import Complexes, Floats, Ints, Numbers
from hil.errors import AirsumError
from hil.link import Beams, Kind, LinkInfo, Reception, Scaling, Sounding
from hil.updates import Dense, Payload, Updates, UpdateShape, UpdateStatistics


@dataclass(frozen=True)
class UplinkGrant[Modulation]:
    """The server's instruction for one burst. With it and its own update, a device can compute what it transmits.

    Attributes:
        kind: How the rows become symbols, as in `hil.link.Burst`.
        senders: The devices that take part in the burst: (senders,).
        states: The state of each phase: (phases,).
        precoders: The factor on each sender's row in each phase: (senders, phases).
        modulation: The parameters with which the scheme's `Encoder` maps an update to a row of the burst.
    """

    kind: Kind
    senders: Ints
    states: Ints
    precoders: Complexes
    modulation: Modulation


@dataclass(frozen=True)
class VoteDecisions:
    """The server's decision on the sign of each value."""

    votes: Floats
    """-1, 1, or 0 for a tie: (length,)."""


@dataclass(frozen=True)
class BitDecisions:
    """The server's hard decisions on the bits of the latest burst, before any decoding."""

    senders: Ints
    bits: Sequence[Ints]
    """One array for each sender, in the shape of its entry in `BitPayload.bits`."""


Decisions = VoteDecisions | BitDecisions


@dataclass(frozen=True)
class BitPayload(Dense):
    """Digital symbols, with the bits that they carry. Only the scoring of `BitDecisions` reads the bits."""

    bits: Sequence[Ints]
    """One array for each sender."""


def draw_seed(rng: np.random.Generator) -> int:
    """Draw a seed for a grant, from which each device derives its own random stream. It is exact as a JSON number."""
    return int(rng.integers(2**53))


class Uplink(UpdateShape, Protocol):
    """The server's view of the devices and the channel in one round. It exposes no update values."""

    @property
    def info(self) -> LinkInfo:
        """The link's constant properties."""

    def get_sender_name(self, device: int) -> str:
        """Return the name of `device` for error messages."""

    def collect_statistics(self, row_mask: Numbers | None = None) -> UpdateStatistics:
        """Return the statistics of the senders in `row_mask`, (senders,), or of all. They are side information."""

    def estimate_channel(self, states: Ints, repeat_count: int, device_indices: Ints) -> Sounding:
        """Return the gains of at least `device_indices` in `states`, from at least `repeat_count` pilots each."""

    def request_burst(
        self,
        grant: UplinkGrant[Any],
        combiner: Complexes | None = None,
        beams: Beams | None = None,
        scaling: Scaling | None = None,
    ) -> Reception:
        """Send `grant` to its senders, and return their received burst.

        `combiner`, `beams` and `scaling` are as in `hil.link.Burst`.
        """

    def request_side_information(self, request: object) -> Sequence[Numbers]:
        """Return each sender's `Encoder.encode_side_information` for `request`, which bypasses the channel."""

    def request_exact_sum(self, weights: Floats) -> Floats:
        """Return the total of `Encoder.compute_exact_sum` with `weights`, which bypasses the channel: (length,)."""

    def report_decisions(self, decisions: Decisions) -> None:
        """Submit `decisions` for scoring. An uplink that has no access to the true updates ignores them."""


class Encoder[Modulation](ABC):
    """The device side of a scheme in one round.

    It holds a batch of updates: every sender's in one process, or a single row on a device's own computer. A device's
    symbols must not depend on which other rows are in the batch.

    Attributes:
        updates: The batch, with one row for each of its senders.
    """

    def __init__(self, updates: Updates) -> None:
        self.updates = updates

    def compute_statistics(self) -> UpdateStatistics:
        """Return the statistics that the devices report. By default they are moments about zero: one value a row."""
        mean_squares = self.updates.mean_squares()
        return UpdateStatistics(np.zeros_like(mean_squares), mean_squares)

    @abstractmethod
    def encode_updates(self, grant: UplinkGrant[Modulation]) -> Payload:
        """Return the unprecoded row of each device that is in both `grant.senders` and the batch, in that order."""

    def encode_side_information(self, request: Any) -> Sequence[Numbers]:
        """Return each row's reply to the server's `request`. By default the devices reject every request."""
        raise AirsumError(f"{type(self).__name__} provides no side information for the request {request!r:.60}")

    def compute_exact_sum(self, weights: Floats) -> Floats:
        """Return `weights @ rows` for an error-free baseline. By default the devices reject the request."""
        raise AirsumError(f"{type(self).__name__} provides no exact sum; its updates must cross the channel")
