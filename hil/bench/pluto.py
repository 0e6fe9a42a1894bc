"""`backend: pluto`: ADALM-Pluto radios and a mirror board, physical or emulated."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from typing import Literal, Self

from pydantic import model_validator

from hil.arrays import Complexes
from hil.bench.mirrors import MirrorSettings
from hil.bench.settings import RigBench
from hil.link import Level
from hil.radios.listener import Listener
from hil.radios.pluto.group import RadioGroup, gather_results, open_group
from hil.radios.pluto.library import load_libiio
from hil.radios.pluto.settings import PlutoSettings
from hil.radios.rig import Mirrors, Rig


def get_library_versions() -> dict[str, str]:
    """Return the versions of libiio, pylibiio and pyadi-iio, by library name."""
    major, minor, _ = load_libiio().version
    return {"libiio": f"{major}.{minor}", "pylibiio": version("pylibiio"), "pyadi-iio": version("pyadi-iio")}


def _get_level(group: RadioGroup) -> Level:
    return "emulated" if any(radio.identity["emulated"] for radio in group.radios) else "bench"


def start_rig(group: RadioGroup, mirrors: Mirrors | None) -> Rig:
    """Open the sample streams of `group`, whose radios must already be configured."""
    transmitters, receiver = group.start()
    radios = [radio.identity for radio in group.radios]
    details = {"radios": radios, "libraries": get_library_versions()}
    return Rig(
        _get_level(group),
        transmitters,
        receiver,
        mirrors,
        details=details,
        retune=group.retune,
        read_temperatures_c=group.get_temperatures_c,
    )


class PlutoBench(RigBench, PlutoSettings):
    backend: Literal["pluto"] = "pluto"
    mirrors: MirrorSettings | None = None
    """If omitted, the bench has one mirror state."""

    @model_validator(mode="after")
    def _validate_all_transmitters_used(self) -> Self:
        """Reject unused transmitters: they are never tuned, so their carrier leakage could land on a subcarrier."""
        if self.devices is not None and self.devices < len(self.transmitters):
            raise ValueError(f"devices: {self.devices} is fewer than the {len(self.transmitters)} transmitters listed")
        return self

    @contextmanager
    def open(self, seed: int) -> Iterator[Rig]:
        # The radios are silenced first, since a failed board is slow to close.
        with ExitStack() as board_stack, open_group(self) as group:
            gather_results(group.claim())
            gather_results(group.configure())
            # The radios are claimed first, since opening the port resets the board, which another run could be using.
            yield start_rig(group, board_stack.enter_context(self.mirrors.open_for_run()) if self.mirrors else None)

    @contextmanager
    def open_scan_receiver(self) -> Iterator[Listener]:
        with open_group(self) as group:
            gather_results(group.claim())
            gather_results([radio.submit(radio.configure_for_scan) for radio in group.radios])
            receiver = next(radio for radio in group.radios if radio.roles.receives)

            def capture_samples(carrier_hz: float, block_count: int) -> Complexes:
                return receiver.submit(lambda: receiver.capture(carrier_hz, block_count)).result()

            yield Listener(
                _get_level(group),
                receiver.name,
                receiver.submit(receiver.read_tuning_range_hz).result(),
                capture_samples,
            )
