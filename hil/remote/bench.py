"""`backend: remote`: the receiver and the mirrors on this computer, and each transmitter on a device's own."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from hil.bench.mirrors import MirrorSettings
from hil.bench.pluto import PlutoBench
from hil.bench.settings import RigBench
from hil.errors import InputError
from hil.radios.diversity import DiverseRadioSettings
from hil.radios.listener import Listener
from hil.radios.pluto.settings import ReceiverEntry, TransmitterEntry
from hil.radios.rig import Rig
from hil.radios.settings import MAX_TRANSMITTERS
from hil.remote.keys import load_server_keys
from hil.remote.sockets import ListenAddress
from hil.settings import FilePath

if TYPE_CHECKING:
    from hil.remote.server import DeviceServer


class _ReceiverBench(PlutoBench):
    """The hardware that is connected to the server."""

    transmitters: list[TransmitterEntry] = Field(default_factory=list)


class RemoteBench(RigBench, DiverseRadioSettings):
    remedies: ClassVar[tuple[str, ...]] = (
        *RigBench.remedies,
        *("listen", "key", "join_timeout_s", "deadline_s", "extrapolation_s"),
    )

    backend: Literal["remote"] = "remote"
    listen: ListenAddress  # No default: the user must choose the network to be reachable from.
    key: FilePath
    devices: int = Field(ge=1, le=MAX_TRANSMITTERS)
    receiver: ReceiverEntry
    mirrors: MirrorSettings | None = None
    """If omitted, the bench has one mirror state."""
    max_sample_rate_hz: float | None = Field(None, gt=0)
    """The sample rate that the receiver's link sustains, if it differs from that of a stock Pluto's USB."""
    join_timeout_s: float = Field(300.0, gt=0, le=1e6)
    """The timeout for the first device to join, and for the first update of each round."""
    deadline_s: float = Field(30.0, gt=0, le=1e6)
    """The time that the other devices have after the first, and the timeout for each reply within a round."""
    extrapolation_s: float = Field(0.25, ge=0, le=0.5)
    """How long a device whose corrections are late sends pilots from the last one. It measures wall-clock time."""

    @model_validator(mode="after")
    def _validate_receiver(self) -> Self:
        self._create_receiver_bench()._validate_streams()  # type: ignore[operator]
        return self

    @contextmanager
    def open(self, seed: int) -> Iterator[Rig]:
        # Imported here so that loading a bench file does not load SciPy's transforms.
        from hil.phy.io.device.remote_rig import RemoteRig
        from hil.remote.fleet import Fleet
        from hil.remote.transmitters import RemoteTransmitter, RemoteTransmitterGroup

        # The port is bound first, because opening the mirrors resets a board that another server could be using.
        with self._listen() as server, self._create_receiver_bench().open(seed) as local_rig:
            group = RemoteTransmitterGroup(server, self.carrier_hz, self.join_timeout_s, self.deadline_s)

            def retune(carrier_hz: float) -> None:
                assert local_rig.retune is not None
                local_rig.retune(carrier_hz)
                group.retune_carrier(carrier_hz)

            transmitters = [RemoteTransmitter(group, index, self.devices) for index in range(self.devices)]
            yield RemoteRig.from_rig(
                replace(local_rig, transmitters=transmitters, retune=retune),
                transmitter_group=group,
                fleet=Fleet(server, group, self.join_timeout_s, self.deadline_s),
            )

    def open_scan_receiver(self) -> AbstractContextManager[Listener]:
        return self._create_receiver_bench().open_scan_receiver()

    @contextmanager
    def _listen(self) -> Iterator[DeviceServer]:
        from hil.remote.messages import Welcome
        from hil.remote.server import DeviceServer

        keys = load_server_keys(self.key)
        if len(keys.device_public_keys) < self.devices:
            raise InputError(
                f"devices is {self.devices}, but {self.key} lists {len(keys.device_public_keys)}; "
                f"add the others with `airsum keygen {self.key.parent} --devices {self.devices}`"
            )
        welcome = Welcome(self.devices, self.all_carriers_hz, self.sample_rate_hz, self.extrapolation_s)
        server, is_finished = DeviceServer(self.listen, keys, welcome), False
        try:
            yield server
            is_finished = True
        finally:
            server.close(is_finished=is_finished)

    def _create_receiver_bench(self) -> _ReceiverBench:
        names = _ReceiverBench.model_fields.keys() & type(self).model_fields.keys() - {"backend", "devices"}
        values: dict[str, Any] = {name: getattr(self, name) for name in names}
        return _ReceiverBench.model_construct(**values)
