"""Analog updates, one device at a time: the baseline for over-the-air summation."""

from dataclasses import replace

import numpy as np

from hil.arrays import Complexes, Floats, Ints
from hil.errors import InputError
from hil.link import LinkInfo, Sounding
from hil.schemes.analog import AnalogScheme
from hil.schemes.planning.objectives import Objective
from hil.schemes.planning.transceiver_plan import ResolvedPacking, TransceiverPlan
from hil.schemes.planning.transceiver_planner import TransceiverPlanner
from hil.schemes.uplink.context import RoundContext

MAX_DEVICES = 512
"""Every slot carries every device's pilots, so the work grows with the square of the number of devices."""


class Tdma(AnalogScheme):
    """A burst with one phase for each sender, which transmits alone, at full power and in its best state."""

    def phases(self, info: LinkInfo) -> int:
        """Slots may share a state, so one is enough."""
        return 1

    def check(self, info: LinkInfo) -> None:
        super().check(info)
        if info.devices > MAX_DEVICES:
            raise InputError(f"scheme.kind: tdma takes at most {MAX_DEVICES} devices; the bench has {info.devices}")

    def choose(self, gains: Complexes, max_power: Floats, noise_power: float, weights: Floats, phases: int) -> Ints:
        return np.unique(np.abs(gains).argmax(axis=1))

    def precode(
        self, gains: Complexes, max_power: Floats, noise_power: float, weights: Floats
    ) -> tuple[Complexes, Complexes, Floats]:
        slot_gains = gains.diagonal()
        amplitudes = np.sqrt(max_power) * np.abs(slot_gains)
        combiner = weights * amplitudes / (amplitudes**2 + noise_power)  # The MMSE combiner.
        return np.diag(np.sqrt(max_power) * np.exp(-1j * np.angle(slot_gains))), combiner + 0j, weights

    def create_planner(self, objective: Objective) -> TransceiverPlanner:
        return TdmaPlanner(self, objective, self.settings.packing, self.settings.tolerance_db)


class TdmaPlanner(TransceiverPlanner):
    """Gives each sender one phase, in its best state."""

    def create_packed_plan(
        self, packing: ResolvedPacking, context: RoundContext, sounding: Sounding
    ) -> TransceiverPlan:
        best_columns = np.abs(sounding.gains[context.senders]).argmax(axis=1)
        slot_sounding = replace(
            sounding,
            states=sounding.states[best_columns],
            gains=sounding.gains[:, best_columns],
            # A slot has one sender, so it has the noise of one turn even if devices share a transmitter.
            noise_power=sounding.noise_power / context.turn_count,
            interference_power=sounding.interference_power / context.turn_count,
        )
        return super().create_packed_plan(packing, context, slot_sounding)
