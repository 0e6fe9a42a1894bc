"""The part of an `Uplink` that does not depend on where the devices' updates are held."""

from hil.arrays import Ints
from hil.link import Link, Sounding, select_pilots
from hil.updates import UpdateShape


class LinkUplink:
    """The base class of an `Uplink` whose senders, those of `shape`, transmit on `link`."""

    def __init__(self, link: Link, shape: UpdateShape) -> None:
        self.info, self.senders, self.length = link.info, shape.senders, shape.length
        self._link = link

    def get_sender_name(self, device: int) -> str:
        return self._link.sender_name(device)

    def estimate_channel(self, states: Ints, repeat_count: int, device_indices: Ints) -> Sounding:
        with select_pilots(self._link, device_indices):
            return self._link.sound(states, repeat_count)
