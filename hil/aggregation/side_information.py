"""Counts the side information that a round's bursts require, for any scheme."""

import numpy as np

from hil.aggregation.wrapped_link import WrappedLink
from hil.link import Burst, Link, Reception
from hil.schemes.base import FLOAT_BYTES
from hil.updates import Standardized


class SideInformationCounter(WrappedLink):
    """Counts each burst's nonzero precoders and, for standardized rows, the statistics, the offset and the scale."""

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self.byte_count = 0
        self._has_statistics = False

    def send(self, burst: Burst) -> Reception:
        float_count = 2 * int(np.count_nonzero(burst.precoders))
        if isinstance(burst.payload, Standardized):
            # Each sender reports its mean and variance once a round. Each burst announces the offset and the scale.
            float_count += 2 if self._has_statistics else 2 + 2 * len(burst.payload.senders)
            self._has_statistics = True
        self.byte_count += FLOAT_BYTES * float_count
        return self._link.send(burst)
