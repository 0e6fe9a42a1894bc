"""Opens a bench of any backend as a `Link`."""

from collections.abc import Iterator
from contextlib import contextmanager

from hil.bench.settings import Bench, RigBench
from hil.link import Link
from hil.radios.diversity import DiverseRadioSettings
from hil.radios.rig import Rig


@contextmanager
def open_link(bench: Bench, seed: int = 0) -> Iterator[Link]:
    """Open `bench` with `seed` and yield its link, adding the physical layer if the backend opens a `Rig`."""
    with bench.open(seed) as link_or_rig:
        if not isinstance(link_or_rig, Rig):
            yield link_or_rig
            return
        # Imported here so that the symbol bench does not load SciPy's transforms.
        from hil.phy.diversity import DiverseRadioLink
        from hil.phy.link import RadioLink

        assert isinstance(bench, RigBench), "a backend that opens a Rig must subclass RigBench"
        link: RadioLink
        if isinstance(bench, DiverseRadioSettings) and bench.antennas * len(bench.all_carriers_hz) > 1:
            link = DiverseRadioLink(link_or_rig, bench, bench.devices, seed)
        else:
            link = RadioLink(link_or_rig, bench, bench.devices, seed)
        with link:
            yield link
