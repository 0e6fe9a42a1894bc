"""The queue of scheduled events, and the set of active faults."""

import bisect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Literal

from hil.link import State
from sim_backend.waveform.faults import Fault, PersistentFault, parse_fault
from sim_backend.waveform.snapshots import Stateful

Event = Literal["begin", "end", "latch"]


class Schedule(Stateful):
    ATTRIBUTE_BY_KEY: ClassVar[Mapping[str, str]] = {
        "_events": "_events",
        "_in_force": "_active_indices",
        "_waiting": "_deferred_indices",
    }

    def __init__(self) -> None:
        self.faults: list[Fault] = []
        self._events: list[list[Any]] = []
        """[time_s, event, fault index or mirror mask] entries, sorted by time."""
        self._active_indices: list[int] = []
        self._deferred_indices: list[int] = []
        """The indices of the faults whose round has not begun."""

    @property
    def next_event_s(self) -> float:
        return float(self._events[0][0]) if self._events else math.inf

    def add_event(self, time_s: float, event: Event, index_or_mask: int) -> None:
        """Schedule `event` at `time_s`. `index_or_mask` is the mirror mask for "latch", and otherwise a fault index."""
        bisect.insort(self._events, [time_s, event, index_or_mask], key=lambda entry: entry[0])

    def add_latch(self, time_s: float, mask: int) -> None:
        """Schedule the mirrors to latch `mask` at `time_s`, but not before an earlier command."""
        self.add_event(max([time_s, *(due_s for due_s, event, _ in self._events if event == "latch")]), "latch", mask)

    def add_fault(self, fault: Fault, now_s: float) -> None:
        """Schedule `fault` relative to `now_s`, or defer it until its round begins."""
        if fault.round is None:
            self.add_event(now_s + fault.at_s, "begin", len(self.faults))
        else:
            self._deferred_indices.append(len(self.faults))
        self.faults.append(fault)

    def begin_round(self, round_number: int, now_s: float) -> None:
        """Schedule the faults of round `round_number`, relative to `now_s`.

        A run that resumes with changed bench settings skips the earlier rounds. Of their faults, those that repeat
        (`every_s`) or persist without a `duration_s` are scheduled at `now_s`.
        """
        for fault_index in list(self._deferred_indices):
            fault = self.faults[fault_index]
            is_permanent = fault.every_s is not None or (
                isinstance(fault, PersistentFault) and fault.duration_s is None
            )
            if fault.round == round_number or (is_permanent and fault.round is not None and fault.round < round_number):
                self._deferred_indices.remove(fault_index)
                self.add_event(now_s + fault.at_s * (fault.round == round_number), "begin", fault_index)

    def cancel_faults(self, predicate: Callable[[Fault], bool], now_s: float) -> None:
        """Cancel the scheduled faults that match `predicate`, and end the active ones at `now_s`."""
        fault_indices = {fault_index for fault_index, fault in enumerate(self.faults) if predicate(fault)}
        self._deferred_indices = [
            fault_index for fault_index in self._deferred_indices if fault_index not in fault_indices
        ]
        self._events = [entry for entry in self._events if entry[1] == "latch" or entry[2] not in fault_indices]
        for fault_index in self._active_indices:
            if fault_index in fault_indices:
                self.add_event(now_s, "end", fault_index)

    def pop_event(self) -> tuple[Event, int]:
        """Remove the next event, update the active faults, and return the event with its fault index or mirror mask."""
        time_s, event, index_or_mask = self._events.pop(0)
        if event == "end":
            self._active_indices.remove(index_or_mask)
        elif event == "begin":
            fault = self.faults[index_or_mask]
            if isinstance(fault, PersistentFault):
                self._active_indices.append(index_or_mask)
                if fault.duration_s is not None:
                    self.add_event(time_s + fault.duration_s, "end", index_or_mask)
            if fault.every_s is not None:
                self.add_event(time_s + fault.every_s, "begin", index_or_mask)
        return event, index_or_mask

    def get_active_faults[F: Fault](self, fault_type: type[F]) -> list[F]:
        return [fault for _, fault in self.enumerate_active_faults(fault_type)] if self._active_indices else []

    def enumerate_active_faults[F: Fault](self, fault_type: type[F]) -> Iterator[tuple[int, F]]:
        """Yield (index, fault) for each active fault of `fault_type`. The index seeds the fault's random draws."""
        for fault_index in self._active_indices:
            if isinstance(fault := self.faults[fault_index], fault_type):
                yield fault_index, fault

    def get_state(self) -> State:
        return super().get_state() | {"faults": [fault.model_dump(mode="json") for fault in self.faults]}

    def restore(self, state: State) -> None:
        super().restore(state)
        self.faults = [parse_fault(raw_fault) for raw_fault in state["faults"]]
