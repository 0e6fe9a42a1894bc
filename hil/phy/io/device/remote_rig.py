"""A rig whose transmitters are on other computers."""

from dataclasses import dataclass, fields
from typing import Self

from hil.phy.io.device.commands import TransmitterGroup
from hil.radios.rig import Rig


@dataclass(frozen=True, kw_only=True)
class RemoteRig(Rig):
    """A link sends commands to `transmitter_group`, and uses `transmitters` only for their names and count."""

    transmitter_group: TransmitterGroup
    fleet: object = None
    """See `LinkInfo.fleet`."""

    @classmethod
    def from_rig(cls, rig: Rig, transmitter_group: TransmitterGroup, fleet: object = None) -> Self:
        values = {field.name: getattr(rig, field.name) for field in fields(Rig)}
        return cls(**values, transmitter_group=transmitter_group, fleet=fleet)
