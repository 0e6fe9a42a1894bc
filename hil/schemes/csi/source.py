"""The interface between an analog scheme and its channel estimation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from hil.arrays import Floats, Ints
from hil.link import Cost, Metrics, Reception, Sounding, State
from hil.schemes.planning.objectives import Objective
from hil.schemes.planning.transceiver_plan import TransceiverPlan
from hil.schemes.uplink.context import RoundContext


@dataclass(frozen=True)
class CsiRequest:
    """A scheme's request for channel estimates, with the callbacks that evaluate them."""

    context: RoundContext
    """The round's context with all sounded devices as senders, in ascending order."""
    objective: Objective
    length: int
    """The number of values in an update."""
    phase_count: int
    """The minimum number of states that a plan needs."""
    select_states: Callable[[Sounding], Ints]
    """Returns the best column indices of a sounding of candidate states."""
    create_plan: Callable[[Sounding], TransceiverPlan]

    def compute_error(self, plan: TransceiverPlan) -> float:
        """Return the objective's error of `plan` for the weights of `context`."""
        return self.objective.compute_error(plan, self.context.weights)


class CsiSource(Protocol):
    @property
    def candidate_gains(self) -> Metrics:
        """For the report: the range of the devices' gains in each state of the last search."""

    def needs_idle_devices(self, context: RoundContext) -> bool:
        """Return whether the gains of the devices that have no update in this round are needed too."""

    def estimate_channel(self, request: CsiRequest) -> tuple[Sounding, Cost]:
        """Return the gains from which to plan the next burst, and the cost of any soundings for them."""

    def observe_burst(self, context: RoundContext, plan: TransceiverPlan, reception: Reception) -> None:
        """Inspect the pilots in `reception` for a change of the channel since `plan` was created."""

    def request_sounding(self) -> None:
        """Force the next call of `estimate_channel` to sound the channel."""

    def compute_reliability(self, plan: TransceiverPlan) -> Floats | float:
        """Return the fraction of each sender's planned weight that is due to its gain and not to estimation noise."""

    def get_state(self) -> State: ...

    def restore(self, state: State) -> None: ...
