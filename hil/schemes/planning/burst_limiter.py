"""The interface through which a privacy mechanism limits the bursts of an analog scheme."""

from typing import Protocol

from hil.link import Cost
from hil.schemes.planning.transceiver_plan import TransceiverPlan
from hil.schemes.uplink.interface import Uplink


class BurstLimiter(Protocol):
    @property
    def clip_norm(self) -> float:
        """The public bound on the L2 norm of each row, which replaces the rows' statistics."""

    @property
    def has_lowered_power(self) -> bool:
        """Whether the latest plan was scaled down. Its noise is then intended, and the sum must not be attenuated."""

    def can_send_burst(self) -> bool:
        """Return whether a retransmission is permitted."""

    def limit_plan(self, plan: TransceiverPlan, uplink: Uplink) -> tuple[TransceiverPlan, Cost]:
        """Return the plan with which exactly one burst may be sent, and the cost of any soundings for it."""
