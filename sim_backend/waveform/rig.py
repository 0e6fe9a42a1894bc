"""The protocols of a rig, implemented on `SimulatedAir` in virtual time."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from hil.arrays import Complexes
from hil.errors import BenchError
from hil.link import State
from hil.radios.rig import MIN_LEAD_BLOCKS, Rig
from hil.radios.streams import BLOCK_SAMPLES, QUEUE_BLOCKS, validate_block
from mirror_controller import MirrorError, StateLostError
from mirror_controller.bank import validate_mask
from sim_backend.waveform.air import SimulatedAir
from sim_backend.waveform.hardware.radio import Radio

RETUNE_S = 0.02
"""The time to retune every LO and read it back. It is an assumption of about ten round trips over USB."""


class _RadioEndpoint:
    def __init__(self, air: SimulatedAir, radio: Radio, name: str) -> None:
        self._air = air
        self._radio = radio
        self.name = name

    def _require_connected(self) -> None:
        if self._air.is_unplugged(self._radio):
            raise BenchError(f"{self.name} has stopped answering; check its USB cable and power")


class SimulatedTransmitter(_RadioEndpoint):
    def write(self, block: Complexes) -> None:
        self._require_connected()
        air, chain = self._air, self._radio.tx
        validate_block(block)
        if chain.queued_count > QUEUE_BLOCKS * BLOCK_SAMPLES:
            raise BenchError(f"{self.name} is {QUEUE_BLOCKS} blocks behind; its link is too slow for the sample rate")
        chain.link_free_s = max(chain.link_free_s, air.time_s) + air.compute_link_time_s(chain, len(block))
        chain.send(np.ascontiguousarray(block, np.complex64), chain.link_free_s - air.time_s)

    def underflowed(self) -> bool:
        self._require_connected()
        was_set = self._radio.tx.underflow
        self._radio.tx.set_underflow(False)
        return was_set

    def tune(self, offset_hz: float) -> float:
        self._require_connected()
        self._air.render_pending()
        self._radio.tx.tune(self._air.receiver.rx.carrier_hz + offset_hz)
        return offset_hz


class SimulatedReceiver(_RadioEndpoint):
    def read(self) -> Complexes:
        return np.ascontiguousarray(self.read_antennas()[:, 0])

    def read_antennas(self) -> Complexes:
        self._require_connected()
        air, radio = self._air, self._radio
        if not radio.rx.capture.is_running:
            radio.rx.start_capture(QUEUE_BLOCKS * BLOCK_SAMPLES)
        if link_s := air.compute_link_time_s(radio.rx, BLOCK_SAMPLES):
            air.run_until(air.time_s + link_s)
        air.run_until_buffered(radio, (air.settings.lead_blocks - MIN_LEAD_BLOCKS + 1) * BLOCK_SAMPLES)
        return air.take_samples(radio, BLOCK_SAMPLES).reshape(BLOCK_SAMPLES, -1)

    def backlog(self) -> int:
        return self._radio.rx.capture.buffered_count // BLOCK_SAMPLES

    def overflowed(self) -> bool:
        self._require_connected()
        capture = self._radio.rx.capture
        was_set, capture.overflow = capture.overflow, False
        return was_set

    def flush(self) -> None:
        self._require_connected()
        self._air.take_samples(self._radio, self.backlog() * BLOCK_SAMPLES)


class SimulatedMirrors:
    def __init__(self, air: SimulatedAir) -> None:
        self._air = air
        self.mirror_count = air.settings.mirrors.count

    def apply(self, mask: int) -> None:
        mask, mirrors = validate_mask(mask, self.mirror_count), self._air.mirrors
        if mirrors.is_board_dead:
            raise MirrorError("the simulated mirror board does not answer; check its USB cable and power")
        if mirrors.has_unreported_reset:
            mirrors.has_unreported_reset = False
            raise StateLostError("the simulated mirror board was reset, so the mirrors left their state; measure again")
        self._air.command_mirrors(mask)


class SimulatedClock:
    def __init__(self, air: SimulatedAir) -> None:
        self._air = air

    def begin_round(self, index: int) -> float:
        self._air.begin_round(index, self._air.settings.training_s)
        return self._air.settings.training_s

    def sleep(self, duration_s: float) -> None:
        self._air.run_until(self._air.time_s + duration_s)

    def state(self) -> State:
        return self._air.get_state()

    def restore(self, state: State) -> None:
        self._air.restore(state)


def _retune_radios(air: SimulatedAir, carrier_hz: float) -> None:
    air.render_pending()
    step_hz = carrier_hz - air.receiver.rx.carrier_hz
    air.receiver.rx.tune(carrier_hz)
    for radio in air.transmitters:
        radio.tx.tune(radio.tx.carrier_hz + step_hz)
    air.run_until(air.time_s + RETUNE_S)


@dataclass(frozen=True)
class SimulatedRig(Rig):
    air: SimulatedAir = field(kw_only=True)
    """The simulation, for tests and scripts: time, true gains, faults and placements. The physical layer never uses it.
    """

    @classmethod
    def from_air(cls, air: SimulatedAir) -> SimulatedRig:
        air.receiver.tx.powered = False
        air.receiver.rx.capture.channel_count = air.settings.antennas
        air.run_until(0.0)
        return cls(
            level="waveform",
            transmitters=[
                SimulatedTransmitter(air, radio, f"transmitter {radio.radio_index} (simulated)")
                for radio in air.transmitters
            ],
            receiver=SimulatedReceiver(air, air.receiver, "the receiver (simulated)"),
            mirrors=SimulatedMirrors(air) if air.settings.mirrors.count else None,
            clock=SimulatedClock(air),
            details=air.settings.model_dump(include={"clock"}),
            known_states=air.settings.known_states,
            retune=partial(_retune_radios, air),
            air=air,
        )
