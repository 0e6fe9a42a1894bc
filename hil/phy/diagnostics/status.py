"""A link's status, as observers on other threads read it."""

from dataclasses import dataclass
from typing import Self

from hil.arrays import Floats
from hil.phy.estimation.estimates import LinkEstimates
from hil.phy.synchronization.faults import Fault
from hil.phy.synchronization.tracker import Tracker
from hil.phy.transport.carrier import Carrier


@dataclass(frozen=True)
class LinkStatus:
    """The status at the current carrier. The streams' thread continues to update `tracker` and `estimates`."""

    tracker: Tracker | None
    """None unless the link is locked. Each lock has its own tracker."""
    estimates: LinkEstimates
    carrier_hz: float
    carrier_offsets_hz: Floats
    """(transmitters,)."""
    sample_rate_hz: float
    frames_read: int
    probe_end_frame: int
    """Earlier frames may contain the acquisition tones of absent transmitters, which are not interference."""
    latest_fault: Fault | None
    absence_fault: Fault | None
    """The fault that explains why the last lock omitted transmitters, or None if it omitted none."""

    @classmethod
    def from_carrier(cls, carrier: Carrier) -> Self:
        """Read the status without blocking. Any thread may call it."""
        synchronizer = carrier.synchronizer
        return cls(
            tracker=synchronizer.active_tracker,
            estimates=carrier.estimates,
            carrier_hz=carrier.carrier_hz,
            carrier_offsets_hz=synchronizer.carrier_offsets_hz,
            sample_rate_hz=carrier.streams.sample_rate_hz,
            frames_read=carrier.streams.frames_read,
            probe_end_frame=carrier.log.probe_end_frame,
            latest_fault=carrier.log.fault,
            absence_fault=synchronizer.get_absence_fault() if synchronizer.absent_mask.any() else None,
        )
