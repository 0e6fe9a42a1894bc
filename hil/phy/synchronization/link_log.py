"""Accounting of a link's air time, pilot energy and faults."""

from collections.abc import Callable, Sequence

import numpy as np

from hil.arrays import Numbers
from hil.link import Cost, LinkDownError, State
from hil.phy.synchronization.faults import Cause, Fault
from hil.phy.synchronization.received_frame import ReceivedFrame
from hil.phy.waveform.frame import ACTIVE_TONE_COUNT, FRAME_CAPACITY


class LinkLog:
    """Accumulates the cost of frames, records faults, and passes frames and faults to observers."""

    def __init__(self, receiver_name: str, transmitter_names: Sequence[str], frame_s: float) -> None:
        self._receiver_name, self._transmitter_names, self._frame_s = receiver_name, transmitter_names, frame_s
        self._frame_count = 0
        self._pilot_power = 0.0
        """One transmitter's pilot power, summed over the cells of the charged frames."""
        self.relock_count = 0
        self.underflow_counts = np.zeros(len(transmitter_names), dtype=int)
        """The number of lost locks attributed to an underflow of each transmitter's queue."""
        self.fault: Fault | None = None
        """The latest fault."""
        self.probe_end_frame = 0
        """Earlier frames may contain the acquisition tones of absent transmitters, which are not interference."""
        self.on_fault: Callable[[Fault], None] = lambda fault: None
        self.on_frame: Callable[[ReceivedFrame], None] = lambda received_frame: None
        """Observers set `on_fault` and `on_frame`. Both run on the streams' thread, so they must not block."""

    def create_fault(self, cause: Cause, suspect_mask: Numbers | None = None) -> Fault:
        """Return a fault that names the transmitters in `suspect_mask`, (transmitters,), without recording it."""
        indices = () if suspect_mask is None else tuple(np.flatnonzero(suspect_mask).tolist())
        names = " or ".join(self._transmitter_names[index] for index in indices)
        if len(indices) == len(self._transmitter_names) > 1:
            names = "any transmitter"
        return Fault(cause, indices, cause.template.format(receiver=self._receiver_name, transmitters=names))

    def record_fault(self, cause: Cause, suspect_mask: Numbers | None = None) -> None:
        self.fault = self.create_fault(cause, suspect_mask)
        self.on_fault(self.fault)

    def create_error(self, context: str = "") -> LinkDownError:
        """Return the error for the latest fault, prefixed with `context`, which describes the failed attempts."""
        return LinkDownError(f"{context}: {self.fault}" if context else str(self.fault))

    def charge_frames(self, frame_count: int, pilot_symbol_count: int, drive: float) -> None:
        """Add `frame_count` frames of air time, each with `pilot_symbol_count` pilot symbols at amplitude `drive`.

        Idle frames are never charged.
        """
        self._frame_count += frame_count
        self._pilot_power += frame_count * pilot_symbol_count * ACTIVE_TONE_COUNT * drive**2

    def pop_cost(self) -> Cost:
        """Return the air time and pilot energy since the last call, and reset them."""
        cost = Cost(
            channel_uses=self._frame_count * FRAME_CAPACITY,
            air_time_s=self._frame_count * self._frame_s,
            energy=len(self._transmitter_names) * self._pilot_power * self._frame_s / FRAME_CAPACITY,
        )
        self._frame_count, self._pilot_power = 0, 0.0
        return cost

    def get_state(self) -> State:
        """Return the counters. Checkpoints are taken between a link's calls, when no cost is pending."""
        return {"relocks": self.relock_count, "underflows": self.underflow_counts.copy()}

    def restore(self, state: State) -> None:
        self.relock_count, self.underflow_counts = state["relocks"], state["underflows"]
