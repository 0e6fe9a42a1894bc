"""The waveform bench: the physical layer against impaired simulated radios."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import ClassVar

import numpy as np

from hil.arrays import Complexes
from hil.bench.settings import RigBench
from hil.radios.listener import Listener
from hil.radios.streams import BLOCK_SAMPLES, QUEUE_BLOCKS
from sim_backend.waveform.air import SimulatedAir
from sim_backend.waveform.rig import RETUNE_S, SimulatedRig
from sim_backend.waveform.settings import CARRIER_RANGE_HZ, AirSettings


class WaveformBench(AirSettings, RigBench):
    self_contained: ClassVar[bool] = True
    # These keys are the simulated equivalents of changing a gain or a clock, of a repair, and of moving the antennas.
    remedies: ClassVar[tuple[str, ...]] = (
        *RigBench.remedies,
        "snr_db",
        "clock",
        "faults",
        "impairments",
        "distances_m",
    )

    def open(self, seed: int) -> AbstractContextManager[SimulatedRig]:
        return nullcontext(SimulatedRig.from_air(SimulatedAir(self, seed)))

    def open_scan_receiver(self) -> AbstractContextManager[Listener]:
        rig = SimulatedRig.from_air(SimulatedAir(self, seed=0))
        for radio in rig.air.transmitters:
            radio.tx.powered = False
        return nullcontext(Listener(rig.level, rig.receiver.name, CARRIER_RANGE_HZ, partial(_capture_blocks, rig)))


def _capture_blocks(rig: SimulatedRig, carrier_hz: float, block_count: int) -> Complexes:
    air, chain = rig.air, rig.air.receiver.rx
    air.render_pending()
    chain.tune(carrier_hz)
    air.run_until(air.time_s + RETUNE_S)
    chain.start_capture(QUEUE_BLOCKS * BLOCK_SAMPLES)
    return np.concatenate([rig.receiver.read() for _ in range(block_count)])
