"""Selects the devices that train in a round."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np

from hil.aggregation.round_result import RoundResult
from hil.arrays import Floats, Ints
from hil.learning.device_sampling import RNG_PURPOSE, sample_devices
from hil.link import Cost, Link, State
from hil.seeds import create_rng


@dataclass(frozen=True)
class Selection:
    """The devices of one round."""

    devices: Ints
    """Distinct device indices in ascending order."""
    cost: Cost = field(default_factory=Cost)
    """The cost of the soundings on which the selection is based."""


class DeviceSelector(ABC):
    """A scheduling policy. It runs on the server, before any device trains."""

    @abstractmethod
    def select_devices(self, round_index: int, link: Link) -> Selection:
        """Return the devices of round `round_index`. The round has begun on `link`, which may be sounded."""

    def observe_round(self, result: RoundResult) -> None:  # noqa: B027 - Only a policy with a history needs it.
        """Update the policy's history from `result.aggregate` and `result.used_devices`."""

    def observe_energy(self, device_energy: Floats) -> None:  # noqa: B027 - Only some policies need it.
        """Receive each device's total transmit energy, (devices,), before `select_devices`."""

    def get_state(self) -> State:
        """Return the policy's history, for a checkpoint."""
        return {}

    def restore(self, state: State) -> None:  # noqa: B027 - A stateless policy has nothing to restore.
        """Restore a result of `get_state`."""


class RandomSelector(DeviceSelector):
    """Draws `selected_count` devices uniformly without replacement, or selects all if it is None."""

    def __init__(self, seed: int, selected_count: int | None) -> None:
        self._seed, self._selected_count = seed, selected_count

    def select_devices(self, round_index: int, link: Link) -> Selection:
        if self._selected_count is None:
            return Selection(np.arange(link.info.devices))
        rng = create_rng(self._seed, RNG_PURPOSE, round_index)
        return Selection(sample_devices(link.info.devices, self._selected_count, rng))
