"""Views of a rig with one antenna and one carrier, on which the checks run."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hil.arrays import Complexes
from hil.bench.settings import RigBench
from hil.phy.link import RadioLink
from hil.radios.diversity import DiverseRadioSettings
from hil.radios.rig import Rig
from hil.radios.streams import ArrayReceiver


class SignalPath(NamedTuple):
    rig: Rig
    bench: RigBench
    """The settings with this path's `carrier_hz`."""
    label: str
    """Such as `antenna 1, 935 MHz`. It is empty if the bench has only one path."""


class _AntennaReceiver:
    """The `Receiver` of one channel of an `ArrayReceiver`."""

    def __init__(self, receiver: ArrayReceiver, antenna_index: int) -> None:
        self._receiver, self._antenna_index = receiver, antenna_index
        self.name = receiver.name
        self.backlog, self.overflowed, self.flush = receiver.backlog, receiver.overflowed, receiver.flush

    def read(self) -> Complexes:
        return np.ascontiguousarray(self._receiver.read_antennas()[:, self._antenna_index])


def visit_signal_paths(rig: Rig, bench: RigBench) -> Iterator[SignalPath]:
    """Yield each antenna on each carrier, starting with the first of both. The radios are retuned between carriers."""
    if not isinstance(bench, DiverseRadioSettings):
        yield SignalPath(rig, bench, "")
        return
    for carrier_index, carrier_hz in enumerate(bench.all_carriers_hz):
        if carrier_index:
            assert rig.retune is not None
            rig.retune(carrier_hz)
        for antenna_index in range(bench.antennas):
            labels = [f"antenna {antenna_index}"] if bench.antennas > 1 else []
            labels += [f"{carrier_hz / 1e6:g} MHz"] if len(bench.all_carriers_hz) > 1 else []
            path_rig = rig
            if antenna_index:
                assert isinstance(rig.receiver, ArrayReceiver)
                path_rig = replace(rig, receiver=_AntennaReceiver(rig.receiver, antenna_index))
            yield SignalPath(path_rig, bench.model_copy(update={"carrier_hz": carrier_hz}), ", ".join(labels))


def create_link(rig: Rig, bench: RigBench) -> RadioLink:
    """Return a new link, after removing the LO offsets that an earlier link on `rig` has set."""
    for transmitter in rig.transmitters:
        transmitter.tune(0.0)
    return RadioLink(rig, bench)
