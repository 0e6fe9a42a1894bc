"""The keys of a bench file that describe the simulated mirrors."""

from itertools import chain
from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from hil.arrays import Ints
from hil.bench.settings import MAX_MIRRORS
from hil.settings import Settings
from sim_backend.channel.normalized_ring import create_normalized_ring
from sim_backend.channel.ring import Ring, create_dipole_ring


class MirrorSettings(Settings):
    count: int = Field(ge=0, le=MAX_MIRRORS)
    model: Literal["independent", "coupled", "inert"] = "independent"
    """`inert` mirrors have no effect: every state has the same gain."""
    radius_wavelengths: float = Field(0.5, ge=0.15, le=5)
    """The radius of the `coupled` ring. The default is the one that docs/mirror.md recommends."""
    coupling: Literal["physical", "normalized"] = "physical"
    """`normalized` scales the mean power gain over the states to 1, which removes the mirrors' power loss."""
    dead: tuple[int, ...] = ()
    """Mirrors that stay off regardless of their bit."""
    shorted: tuple[tuple[int, int], ...] = ()
    """Pairs of mirrors whose control lines are shorted, so that either bit turns both on."""

    @model_validator(mode="after")
    def _validate_fault_indices(self) -> Self:
        for mirror in chain(self.dead, *self.shorted):
            if not 0 <= mirror < self.count:
                raise ValueError(f"there is no mirror {mirror} among {self.count}; they are numbered from 0")
        if any(first == second for first, second in self.shorted):
            raise ValueError("a short needs two different mirrors")
        return self

    def create_ring(self) -> Ring:
        """Return the antenna and the mirrors of the `coupled` model."""
        ring_factory = create_dipole_ring if self.coupling == "physical" else create_normalized_ring
        return ring_factory(self.count, self.radius_wavelengths)

    def apply_faults(self, states: Ints) -> Ints:
        """Return the masks that the mirrors actually take when `states` are commanded, given their faults."""
        if self.model == "inert":
            return np.zeros_like(states)
        # Shorts that share a mirror propagate a bit by one pair per pass.
        for first, second in self.shorted * len(self.shorted):
            pair_mask = 1 << first | 1 << second
            states = np.where(states & pair_mask, states | pair_mask, states)
        return states & ~sum(1 << mirror for mirror in set(self.dead)) if self.dead else states
