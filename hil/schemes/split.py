"""The base class of schemes with separate device and server sides, which all built-in schemes have."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np

from hil.arrays import Floats
from hil.link import Link, restrict_states
from hil.schemes.base import Aggregate, Scheme
from hil.schemes.local_uplink import LocalUplink
from hil.schemes.scoring import DecisionScorer
from hil.schemes.uplink.interface import Encoder, Uplink
from hil.updates import Updates


class SplitScheme(Scheme):
    """A `Scheme` whose instance is the server side, and which creates its device side."""

    @abstractmethod
    def create_encoder(self, updates: Updates) -> Encoder[Any]:
        """Return the device side for one round's `updates`. It must not share state with the server side."""

    @abstractmethod
    def estimate_mean(self, uplink: Uplink, weights: Floats, rng: np.random.Generator) -> Aggregate:
        """Return the estimate of the mean of the updates of `uplink.senders`.

        Args:
            uplink: The server's access to the devices and the channel.
            weights: As in `Scheme.aggregate`.
            rng: As in `Scheme.aggregate`.
        """

    @property
    def fixed_masks(self) -> tuple[int, ...]:
        """The masks that the `states` setting lists. It is empty if the scheme may use any mirror state."""
        states = getattr(self.settings, "states", None)
        return states if isinstance(states, tuple) else ()

    def aggregate(self, updates: Updates, weights: Floats, link: Link, rng: np.random.Generator) -> Aggregate:
        """Run both sides in this process, and return the result with the scores of the server's decisions.

        `updates`, `weights`, `link` and `rng` are as in `Scheme.aggregate`.
        """
        restrict_states(link, self.fixed_masks)
        scorer = DecisionScorer(updates, weights)
        result = self.estimate_mean(LocalUplink(link, updates, self.create_encoder(updates), scorer), weights, rng)
        scores = scorer.get_metrics()
        return replace(result, metrics=result.metrics | scores) if scores else result
