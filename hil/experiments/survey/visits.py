"""The order in which one placement visits the mirror states, and the averaging of the measured gains by state."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from hil.arrays import Complexes, Ints

REPEAT_COUNT = 2
CONTROL_VISIT_COUNT = 4
PILOT_COUNT = 64
"""The pilot symbols per device and visit. Radio links use a whole frame, which has more."""


@dataclass(frozen=True)
class VisitSchedule:
    """The sequence of states in one contiguous sounding.

    The link measures each visit against its reference state. Each pass has an independent random order, so residual
    drift makes the passes disagree. The visits to the control state are evenly spaced over the sounding.
    """

    states: Ints
    """(visits,), as indices into the survey's states."""
    control_mask: NDArray[np.bool_]
    average: int

    @classmethod
    def draw(cls, state_count: int, average: int, rng: np.random.Generator) -> Self:
        """Draw `average * REPEAT_COUNT` permutations of `state_count` states, and interleave the control visits."""
        control_mask = np.zeros(average * (REPEAT_COUNT * state_count + CONTROL_VISIT_COUNT), dtype=bool)
        control_mask[np.linspace(0, len(control_mask) - 1, average * CONTROL_VISIT_COUNT).round().astype(int)] = True
        visited = np.full(len(control_mask), rng.integers(state_count))
        visited[~control_mask] = np.concatenate([rng.permutation(state_count) for _ in range(average * REPEAT_COUNT)])
        return cls(visited, control_mask, average)

    @property
    def control_state(self) -> int:
        """The control state, as an index into the survey's states."""
        return int(self.states[self.control_mask][0])

    def average_by_state(self, gains: Complexes) -> Complexes:
        """Average `gains`, (carriers, devices, visits), into (carriers, devices, `REPEAT_COUNT`, states)."""
        order = self.states[~self.control_mask].reshape(1, 1, REPEAT_COUNT, self.average, -1).argsort()
        passes = gains[..., ~self.control_mask].reshape(*gains.shape[:2], *order.shape[2:])
        means: Complexes = np.take_along_axis(passes, order, axis=-1).mean(axis=3)
        return means

    def average_controls(self, gains: Complexes) -> Complexes:
        """Average `gains`, (carriers, devices, visits), into (carriers, devices, `CONTROL_VISIT_COUNT`)."""
        means: Complexes = gains[..., self.control_mask].reshape(*gains.shape[:2], CONTROL_VISIT_COUNT, -1).mean(axis=3)
        return means
