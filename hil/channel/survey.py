"""Gains over mirror states at many antenna placements, from a bench or from another instrument."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from hil.arrays import Complexes, Ints, Numbers
from hil.errors import InputError

MAX_STATES = 2048
MAX_GAINS = 32_000_000


def validate_survey_size(state_count: int, gain_count: int) -> None:
    """Raise `InputError` if `state_count` exceeds `MAX_STATES` or `gain_count` exceeds `MAX_GAINS`."""
    if state_count > MAX_STATES:
        raise InputError(f"{state_count:,} states are more than the limit of {MAX_STATES:,}; take a sample of them")
    if gain_count > MAX_GAINS:
        raise InputError(
            f"{gain_count:,} gains are more than the limit of {MAX_GAINS:,}; take fewer states or placements"
        )


def validate_gain_matrix(array: Numbers) -> None:
    """Raise `InputError` unless `array` is a complex (placements, states) matrix within the size limits."""
    if array.ndim != 2 or not array.size:
        raise InputError(f"expected an array of shape (placements, states), not {array.shape}")
    if array.dtype.kind != "c":
        raise InputError(f"expected complex gains, not {array.dtype}; magnitudes alone cannot show independence")
    validate_survey_size(array.shape[1], array.size)


@dataclass(frozen=True)
class Survey:
    """Measured complex gains, with their metadata."""

    gains: Complexes
    """(placements, carriers, devices, repeats, states), in any unit."""
    states: Ints
    """Each state's number: (states,)."""
    control: Complexes | None = None
    """Repeated measurements of one state in the stream of `gains`: (placements, carriers, devices, visits).

    With a control, the repeats of a placement share one carrier phase. Without, each may have its own.
    """
    mirror_count: int | None = None
    """None if the state numbers are not mirror masks."""
    level: str | None = None
    """The bench's level of realism, or None for another instrument."""
    notes: tuple[str, ...] = ()
    """Notes for the user on how the file was interpreted."""
    carriers_hz: tuple[float, ...] = ()
    """The frequency of each carrier, or empty if the file does not give them."""

    def __post_init__(self) -> None:
        if self.gains.ndim != 5 or self.gains.shape[-1] != len(self.states) or not self.gains.size:
            raise InputError(f"expected gains for {len(self.states)} states, but they have shape {self.gains.shape}")
        validate_survey_size(len(self.states), self.gains.size)
        if len(np.unique(self.states)) < len(self.states):
            raise InputError("a state is listed twice")
        if not np.isfinite(self.gains).all():
            placement, *_, column = np.argwhere(~np.isfinite(self.gains))[0]
            raise InputError(f"the gain of state {self.states[column]} at placement {placement} is not a finite number")
        if self.control is not None and not (self.control.shape[-1] > 1 and np.isfinite(self.control).all()):
            raise InputError("control must have at least 2 visits, and all of its gains must be finite")

    @classmethod
    def of_array(cls, gains: ArrayLike) -> Survey:
        """Create a survey from complex `gains`, (placements, states), measured once. States are numbered by column."""
        array = np.asarray(gains)
        validate_gain_matrix(array)
        state_count = array.shape[1]
        mirror_count = state_count.bit_length() - 1 if state_count.bit_count() == 1 else None
        return cls(array.astype(complex)[:, None, None, None], np.arange(state_count), mirror_count=mirror_count)

    @property
    def placement_count(self) -> int:
        return len(self.gains)

    @property
    def device_count(self) -> int:
        return int(self.gains.shape[2])

    @property
    def repeat_count(self) -> int:
        return int(self.gains.shape[3])

    def get_columns(self, states: Sequence[int]) -> Ints:
        """Return the indices of `states` on the last axis of `gains`."""
        column_by_state = {state: column for column, state in enumerate(self.states.tolist())}
        for state in states:
            if state not in column_by_state:
                raise InputError(
                    f"state {state} is not in the survey, which has {describe_states(list(column_by_state))}"
                )
        return np.array([column_by_state[state] for state in states], dtype=int)


def describe_states(states: Sequence[int]) -> str:
    """Format `states` as a comma-separated list, abbreviated if there are more than 8."""
    if len(states) <= 8:
        return ",".join(map(str, states))
    return f"{states[0]},{states[1]},{states[2]},...,{states[-1]} ({len(states)} in all)"
