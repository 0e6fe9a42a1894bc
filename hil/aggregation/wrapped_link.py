"""The base class of links that wrap another link."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from hil.arrays import Ints
from hil.link import (
    Burst,
    Link,
    Reception,
    Sounding,
    State,
    advance_time,
    restrict_states,
    select_pilots,
    set_configuration,
)


class WrappedLink:
    """Delegates every call to the wrapped link."""

    def __init__(self, link: Link) -> None:
        self.info = link.info
        self._link = link

    def begin_round(self, index: int) -> None:
        self._link.begin_round(index)

    def sound(self, states: Ints, repeats: int) -> Sounding:
        return self._link.sound(states, repeats)

    def select_pilots(self, devices: Ints) -> AbstractContextManager[None]:
        return select_pilots(self._link, devices)

    def restrict_states(self, masks: Sequence[int]) -> None:
        restrict_states(self._link, masks)

    def advance_time(self, duration_s: float) -> None:
        advance_time(self._link, duration_s)

    def set_configuration(self, state: int, configuration: object) -> None:
        set_configuration(self._link, state, configuration)

    def send(self, burst: Burst) -> Reception:
        return self._link.send(burst)

    def sender_name(self, device: int) -> str:
        return self._link.sender_name(device)

    def state(self) -> State:
        return self._link.state()

    def restore(self, state: State) -> None:
        self._link.restore(state)
