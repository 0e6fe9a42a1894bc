"""The components that a procedure at one carrier frequency works with."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from hil.link import State
from hil.phy.estimation.estimates import LinkEstimates
from hil.phy.io.mirror_switcher import MirrorSwitcher
from hil.phy.io.streams import Streams
from hil.phy.synchronization.link_log import LinkLog
from hil.phy.synchronization.synchronizer import Synchronizer
from hil.phy.transport.sounding import Sounder


@dataclass(frozen=True)
class Carrier:
    """A link has one for each carrier frequency. All share `streams`, `switcher` and `log`.

    A procedure may use it only while the radios are tuned to `carrier_hz` and the caller has acquired the streams.
    """

    carrier_hz: float
    streams: Streams
    switcher: MirrorSwitcher
    log: LinkLog
    estimates: LinkEstimates
    synchronizer: Synchronizer
    sounder: Sounder

    @classmethod
    def create(
        cls,
        carrier_hz: float,
        streams: Streams,
        switcher: MirrorSwitcher,
        log: LinkLog,
        states: Sequence[int],
        target_snr_db: float | None,
    ) -> Self:
        """Return a carrier without a lock or estimates, which may lock in any of `states`."""
        estimates = LinkEstimates(streams.transmitter_count, states)
        synchronizer = Synchronizer(streams, switcher, estimates, log)
        sounder = Sounder(streams, switcher, estimates, log, synchronizer, target_snr_db)
        return cls(carrier_hz, streams, switcher, log, estimates, synchronizer, sounder)

    def get_state(self) -> State:
        """Return the state of the components that are not shared."""
        return {"estimates": self.estimates.get_state(), "synchronizer": self.synchronizer.get_state()}

    def restore(self, state: State) -> None:
        self.estimates.restore(state["estimates"])
        self.synchronizer.restore(state["synchronizer"])
