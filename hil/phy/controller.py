"""Operating an open rig: its streams, its lock at each carrier, and its diagnostics."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Self

import numpy as np

from hil.arrays import Complexes, Ints, Numbers
from hil.errors import InputError
from hil.link import (
    Cost,
    LinkDownError,
    LinkInfo,
    TransmitterLostError,
    parts_of,
    state_of,
)
from hil.phy.diagnostics.characterization import Characterization, characterize_bench
from hil.phy.diagnostics.health import Health, measure_health, measure_switch_delay_s
from hil.phy.diagnostics.status import LinkStatus
from hil.phy.io.device.commands import TransmitterGroup
from hil.phy.io.device.frame_transmitter import FrameTransmitter
from hil.phy.io.device.remote_rig import RemoteRig
from hil.phy.io.keep_alive import KeepAlive
from hil.phy.io.mirror_switcher import MirrorSwitcher
from hil.phy.io.streams import RECENT_FRAMES, Streams
from hil.phy.synchronization.detection import CarrierDetection
from hil.phy.synchronization.faults import Cause, Fault
from hil.phy.synchronization.link_log import LinkLog
from hil.phy.synchronization.received_frame import ReceivedFrame
from hil.phy.transport.carrier import Carrier
from hil.phy.waveform import frame
from hil.phy.waveform.frame import FRAME_CAPACITY
from hil.radios.rig import Rig
from hil.radios.settings import MAX_TRANSMITTERS, RadioSettings


class RigController:
    """The part of a `RadioLink` that is independent of rounds and bursts. See that class for the arguments."""

    def __init__(
        self, rig: Rig, settings: RadioSettings, devices: int, carriers_hz: Sequence[float], antenna_count: int
    ) -> None:
        rig = replace(rig, transmitters=rig.transmitters[:devices])
        transmitter_count, is_real_time = len(rig.transmitters), rig.clock is None
        if transmitter_count > MAX_TRANSMITTERS:
            raise InputError(f"a bench can have at most {MAX_TRANSMITTERS} transmitters, not {transmitter_count}")
        self.rig = rig
        self.info = LinkInfo(
            level=rig.level,
            max_power=np.ones(devices),
            mirror_count=rig.mirrors.mirror_count if rig.mirrors else 0,
            symbol_rate_hz=FRAME_CAPACITY / settings.block_s,
            transmitters=transmitter_count,
            details=rig.details,
            known_states=rig.known_states,
            holds_gains=True,
            antennas=antenna_count,
            carriers_hz=carriers_hz,
            read_temperatures_c=rig.read_temperatures_c,
        )
        guard_frames = math.ceil(settings.mirror_guard_s / settings.block_s)
        self._switcher = MirrorSwitcher(rig.mirrors, guard_frames, threaded=is_real_time)
        self._transmitters: TransmitterGroup
        if isinstance(rig, RemoteRig):
            self._transmitters, self.info = rig.transmitter_group, replace(self.info, fleet=rig.fleet)
        else:
            self._transmitters = FrameTransmitter(rig.transmitters, np.arange(transmitter_count), transmitter_count)
        self._streams = Streams(
            rig.receiver, self._transmitters, transmitter_count, self._switcher, settings, can_stall=is_real_time
        )
        self._log = LinkLog(rig.receiver.name, [radio.name for radio in rig.transmitters], settings.block_s)
        # The link may lock on any antenna, so a transmitter that only one of them receives is still tracked.
        states = state_of(np.array(self.info.states)[:, None], antennas=np.arange(antenna_count)).ravel().tolist()
        self._carriers = [
            Carrier.create(carrier_hz, self._streams, self._switcher, self._log, states, settings.target_snr_db)
            for carrier_hz in carriers_hz or [settings.carrier_hz]
        ]
        self._reported_absent_mask: Numbers
        """The mask of transmitters whose loss has been reported to the caller."""
        self._select_carrier(0)
        self._keep_alive: KeepAlive | None = None

    def __enter__(self) -> Self:
        if self.rig.clock is None:
            self._keep_alive = KeepAlive(self.exchange_idle_frame)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._keep_alive:
            self._keep_alive.close()
        self._switcher.close()

    @property
    def failure(self) -> Exception | None:
        """The exception that stopped the streams since the last call. The next call raises it."""
        return self._keep_alive.failure if self._keep_alive else None

    @property
    def carrier_index(self) -> int:
        return self._carrier_index

    @property
    def carrier_hz(self) -> float:
        return self._streams.carrier_hz

    @property
    def time_s(self) -> float:
        """The duration of the frames read so far."""
        return self._streams.time_s

    @property
    def epoch(self) -> int:
        """A number that changes when the link detects a change of the channel at any carrier."""
        return sum(carrier.estimates.channel.epoch for carrier in self._carriers)

    def retune_carrier(self, carrier_index: int) -> Cost:
        """Retune all radios to `info.carriers_hz[carrier_index]` and relock. Return the cost of that air time."""
        if carrier_index == self._carrier_index:
            return Cost()
        assert self.rig.retune is not None
        streams = self._streams
        with self.acquire_streams():
            self._carrier.synchronizer.drop_lock()
            first_frame = streams.frames_read + streams.backlog
            self.rig.retune(self.info.carriers_hz[carrier_index])
            self._select_carrier(carrier_index)
            first_frame -= streams.backlog  # Acquisition discards these frames unread.
            try:
                self._carrier.sounder.ensure_calibrated()
            except LinkDownError as error:
                error.cost = self._charge_retune(streams.frames_read - first_frame)
                raise
            self._log.pop_cost()
            return self._charge_retune(streams.frames_read + streams.backlog - first_frame)

    def acquire_lock(self) -> None:
        """Acquire the lock now instead of at first use. Raises `BenchError` unless all transmitters can be tracked."""
        with self.acquire_streams():
            self._carrier.synchronizer.readmit_transmitters()
            self._carrier.sounder.ensure_calibrated()
            if self._carrier.synchronizer.absent_mask.any():
                raise self._create_loss_error()

    def measure_health(self, duration_s: float = 1.0) -> Health:
        """Measure the bench over `duration_s` of air time. Raises `BenchError` only if no lock can be acquired."""
        with self.acquire_streams():
            health = measure_health(self._carrier, duration_s, [radio.name for radio in self.rig.transmitters])
            self._log.pop_cost()
        return health

    def detect_carriers(self) -> CarrierDetection:
        """Measure the received power of each transmitter's acquisition tones at full drive. It requires no lock."""
        with self.acquire_streams():
            return self._carrier.synchronizer.detect_carriers()

    def measure_mirror_delay_s(self, from_state: int, to_state: int) -> float | None:
        """Return the seconds from commanding a switch until the gains settle, or None if they do not change."""
        self._validate_states(np.array([from_state, to_state]))
        with self.acquire_streams():
            delay_s = measure_switch_delay_s(self._carrier, from_state, to_state)
            self._log.pop_cost()
        return delay_s

    def characterize_bench(self, duration_s: float) -> Characterization:
        """Sound the mirror states twice, and then record pilot-only frames for `duration_s`."""
        with self.acquire_streams():
            characterization = characterize_bench(self._carrier, duration_s)
            self._log.pop_cost()
        return characterization

    def exchange_idle_frame(self) -> None:
        """Advance the streams by one frame without payload. In real time, only the keep-alive thread may call it."""
        self._carrier.synchronizer.keep_alive()

    def set_observers(self, on_fault: Callable[[Fault], None], on_frame: Callable[[ReceivedFrame], None]) -> None:
        """Set the callbacks for each fault and each frame. Both run on the streams' thread, so they must not block."""
        self._log.on_fault, self._log.on_frame = on_fault, on_frame

    def get_status(self) -> LinkStatus:
        """Return the current status without blocking. Any thread may call it."""
        return LinkStatus.from_carrier(self._carrier)

    def create_fault(self, cause: Cause, suspect_mask: Numbers | None = None) -> Fault:
        """Return a fault that names the transmitters in `suspect_mask`, (transmitters,), without recording it."""
        return self._log.create_fault(cause, suspect_mask)

    def get_recent_samples(self, frame_count: int = RECENT_FRAMES) -> Complexes:
        """Return the last `frame_count` frames read, (frames, samples). Any thread may call it."""
        return self._streams.get_recent_samples(frame_count)

    @contextmanager
    def acquire_streams(self) -> Iterator[None]:
        """Pause the keep-alive thread. Any state that the thread modifies may be read only within this block."""
        loss_error = None
        self._transmitters.wait_until_ready()
        try:
            with self._keep_alive.pause() if self._keep_alive else nullcontext():
                self._carrier.synchronizer.begin_call()
                try:
                    yield
                except TransmitterLostError as error:  # The lock on the other transmitters remains valid.
                    loss_error = error
                    loss_error.cost += self._log.pop_cost()
                self._carrier.synchronizer.end_call()
        except BaseException as error:
            self._carrier.synchronizer.drop_lock()
            if isinstance(error, LinkDownError):
                error.cost += self._log.pop_cost()
            raise
        if loss_error:
            raise loss_error

    def _validate_states(self, states: Ints) -> None:
        for state in (parts_of(states)[0] if self.info.antennas > 1 else states).tolist():
            if state not in self.info.states:
                raise InputError(f"the bench has no mirror state {state} (mirrors: {self.info.mirror_count})")

    def _create_loss_error(self, cost: Cost | None = None) -> TransmitterLostError:
        self._reported_absent_mask = self._carrier.synchronizer.absent_mask
        return TransmitterLostError(str(self._carrier.synchronizer.get_absence_fault()), cost)

    def _select_carrier(self, carrier_index: int) -> None:
        self._carrier_index, self._carrier = carrier_index, self._carriers[carrier_index]
        self._streams.carrier_hz = self._carrier.carrier_hz
        self._reported_absent_mask = self._carrier.synchronizer.absent_mask

    def _charge_retune(self, frame_count: int) -> Cost:
        self._log.charge_frames(frame_count, frame.SYMBOL_COUNT, self._carrier.estimates.levels.drive)
        return self._log.pop_cost()
