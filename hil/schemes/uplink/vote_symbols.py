"""The device side of the majority vote. Tones are generated row by row, since all rows could exhaust the memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hil.arrays import Complexes, Floats, Ints, Numbers
from hil.schemes.uplink.interface import Encoder, UplinkGrant
from hil.seeds import create_rng
from hil.updates import Updates

ANGLE_COUNT = 256
TONES = (np.sqrt(2) * np.exp(2j * np.pi * np.arange(ANGLE_COUNT) / ANGLE_COUNT)).astype(np.complex64)
"""The tone for each angle. A device sends only one of a value's two tones, so that tone has twice the mean power."""
TONE_PAIRS = np.concatenate([np.outer(TONES, tone_mask) for tone_mask in ((0, 1), (0, 0), (1, 0))], dtype=np.complex64)
"""Both tones of a value, for each sign and angle: (3 * ANGLE_COUNT, 2). A value of zero sends neither."""


@dataclass(frozen=True)
class VoteModulation:
    angle_seed: int
    """With a device's index, it keys the random angles of that device's tones."""


class VoteEncoder(Encoder[VoteModulation]):
    """Maps the sign of each value to one of two tones. Every sender is in every grant."""

    def __init__(self, updates: Updates) -> None:
        super().__init__(updates)
        self._payload: VoteSymbols | None = None

    @cached_property
    def _nonzero_fractions(self) -> Floats:
        return np.array([np.count_nonzero(row) / len(row) for row in self.updates.each_row()])

    def encode_updates(self, grant: UplinkGrant[VoteModulation]) -> VoteSymbols:
        """An unchanged modulation gives the same object, by which a recorder recognizes a retransmission."""
        if self._payload is None or self._payload.modulation != grant.modulation:
            self._payload = VoteSymbols(self.updates, self._nonzero_fractions, grant.modulation)
        return self._payload


class VoteSymbols:
    """A `Payload` with two tones for each value of the updates. Every iteration yields the same random angles."""

    def __init__(self, updates: Updates, nonzero_fractions: Floats, modulation: VoteModulation) -> None:
        self.modulation = modulation
        self._updates, self._nonzero_fractions = updates, nonzero_fractions

    @property
    def senders(self) -> Ints:
        return self._updates.senders

    @property
    def length(self) -> int:
        return 2 * self._updates.length

    def mix(self, weights: Numbers) -> Complexes:
        total = np.zeros((self._updates.length, 2), np.complex64)
        for weight, pair_indices in zip(weights.astype(np.complex64), self._iterate_pair_indices(), strict=True):
            total += (weight * TONE_PAIRS).take(pair_indices, axis=0)
        return total.ravel()

    mix_on_device = mix

    def mean_squares(self) -> Floats:
        return self._nonzero_fractions

    def each_row(self) -> Iterator[Complexes]:
        return (TONE_PAIRS.take(pair_indices, axis=0).ravel() for pair_indices in self._iterate_pair_indices())

    def dense(self) -> Complexes:
        return np.stack(list(self.each_row()))

    def _iterate_pair_indices(self) -> Iterator[Ints]:
        for device, row in zip(self.senders.tolist(), self._updates.each_row(), strict=True):
            rng = create_rng(self.modulation.angle_seed, "vote angles", device)
            angle_indices = rng.integers(ANGLE_COUNT, size=len(row), dtype=np.uint8)
            yield (np.sign(row).astype(np.int16) + 1) * ANGLE_COUNT + angle_indices
