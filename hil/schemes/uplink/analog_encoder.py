"""The device side of the analog schemes."""

import math
from functools import cached_property

import numpy as np

from hil.arrays import Floats
from hil.schemes.uplink.interface import Encoder, UplinkGrant
from hil.updates import ScaledUpdates, Standardization, Standardized, Updates, UpdateStatistics


class AnalogEncoder(Encoder[Standardization]):
    """Reports each row's mean and variance, and applies the common offset and scale. Every sender is in every grant."""

    def __init__(self, updates: Updates) -> None:
        super().__init__(updates)
        self._payload: Standardized | None = None

    @cached_property
    def _statistics(self) -> UpdateStatistics:
        return UpdateStatistics.from_updates(self.updates)

    def compute_statistics(self) -> UpdateStatistics:
        return self._statistics

    def encode_updates(self, grant: UplinkGrant[Standardization]) -> Standardized:
        """An unchanged modulation gives the same object, by which a recorder recognizes a retransmission."""
        if self._payload is None or Standardization(self._payload.offset, self._payload.scale) != grant.modulation:
            self._payload = Standardized.from_updates(self.updates, self._statistics, grant.modulation)
        return self._payload


class _UnitPowerPayload(ScaledUpdates):
    """Reports the bound on each row's mean square, so that no energy total or power budget depends on an update."""

    def mean_squares(self) -> Floats:
        return np.ones(len(self.senders))


class ClippedEncoder(Encoder[Standardization]):
    """Encodes rows whose L2 norm is at most `clip_norm`, and reports only that public bound."""

    def __init__(self, updates: Updates, clip_norm: float) -> None:
        super().__init__(updates)
        self._scale = clip_norm / math.sqrt(updates.length)
        self._payload = _UnitPowerPayload(updates, np.full(len(updates.senders), 1 / self._scale))

    def compute_statistics(self) -> UpdateStatistics:
        """Return the moments from which the server fits an offset of 0 and a scale of `clip_norm / sqrt(length)`."""
        sender_count = len(self.updates.senders)
        return UpdateStatistics(np.zeros(sender_count), np.full(sender_count, self._scale**2))

    def encode_updates(self, grant: UplinkGrant[Standardization]) -> ScaledUpdates:
        return self._payload
