"""The waveform simulation: the radios, the channel between them, the mirrors, and injected faults."""

import cmath
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np

from hil.arrays import Complexes, Ints
from hil.errors import InputError
from hil.link import State
from hil.radios.rig import DRIVE_RMS, BenchChangedError
from hil.seeds import create_rng
from sim_backend.waveform import faults
from sim_backend.waveform.channel.mirrors import MirrorArray
from sim_backend.waveform.channel.multipath import UNIT_DELAYS, MultipathChannel
from sim_backend.waveform.channel.propagation import BATCH_SAMPLES, Propagation
from sim_backend.waveform.hardware.noise import add_jitter, generate_band_noise, generate_white_noise
from sim_backend.waveform.hardware.oscillators import HISTORY_S, Oscillators
from sim_backend.waveform.hardware.radio import ARRIVAL_RMS, Chain, Radio, ReceiveChain
from sim_backend.waveform.schedule import Schedule
from sim_backend.waveform.settings import ARRIVAL_DBFS, AirSettings
from sim_backend.waveform.snapshots import Stateful

MAX_UNRENDERED_S = HISTORY_S / 2.5
FILTER_MEMORY_S = 2e-3


class SimulatedAir(Stateful):
    """The simulation's state. `run_until` only advances time; samples are rendered when a read or a change needs them.

    With `shared_receiver`, transmitter 0 and the receiver are the TX and RX chains of one radio.
    """

    ATTRIBUTE_BY_KEY: ClassVar[Mapping[str, str]] = {
        "time_s": "time_s",
        "_settled_s": "_rendered_until_s",
        "_rng": "_rng",
        "clocks": "clocks",
        "schedule": "schedule",
        "mirrors": "mirrors",
        "paths": "paths",
        "radios": "radios",
    }

    def __init__(self, settings: AirSettings, seed: int, *, shared_receiver: bool = False) -> None:
        radio_count = settings.transmitter_count + (not shared_receiver)
        self.settings = settings
        self._rng = create_rng(seed, "air")
        self.time_s = 0.0
        self._rendered_until_s = 0.0
        self.clocks = Oscillators(settings.clock, radio_count, seed)
        self.schedule = Schedule()
        self.mirrors = MirrorArray(settings, self.schedule)
        self.paths = MultipathChannel(settings, seed, self.schedule)
        self._propagation = Propagation(self.clocks, self.paths.delays_s)
        self._flat_gains = np.tile(UNIT_DELAYS == 0, (radio_count, 1)).astype(complex)
        self.radios = tuple(Radio(index, settings, self.clocks, seed) for index in range(radio_count))
        self.transmitters = self.radios[: settings.transmitter_count]
        self.receiver = self.radios[0 if shared_receiver else -1]
        self.on_fault: Callable[[faults.Fault], None] = lambda fault: None
        """A callback that receives each fault when it begins and when it ends."""
        for fault in settings.faults:
            self.schedule.add_fault(fault, 0.0)

    def get_state(self) -> State:
        return super().get_state() | {"settings": self.settings.model_dump_json()}

    def restore(self, state: State) -> None:
        if state["settings"] != self.settings.model_dump_json():
            self.run_until(state["time_s"])
            raise BenchChangedError
        super().restore(state)

    def get_radio(self, name: faults.RadioName) -> Radio:
        return self.receiver if name == "receiver" else self.transmitters[name]

    def run_until(self, time_s: float) -> None:
        """Advance the simulated time to `time_s`, and process the events that are due."""
        while True:
            stop_s = max(min(time_s, self.schedule.next_event_s), self.time_s)
            capturing_chains = [radio.rx for radio in self.radios if radio.rx.capture.is_running]
            if any(chain.capture.has_capacity for chain in capturing_chains):
                stop_s = min(stop_s, self.time_s + MAX_UNRENDERED_S)
            if stop_s - self._rendered_until_s > MAX_UNRENDERED_S:
                self.render_pending()
            self.time_s = stop_s
            self.clocks.advance(stop_s)
            for chain in capturing_chains:
                chain.capture.advance_to(chain.position)
            if self.schedule.next_event_s <= stop_s:
                self.render_pending()
                self._process_next_event()
            elif stop_s >= time_s:
                return

    def run_until_buffered(self, radio: Radio, count: int) -> None:
        """Advance time until the running capture of `radio` has buffered `count` samples."""
        while radio.rx.capture.is_running and (tick_count := radio.rx.capture.count_ticks_until(count)):
            self.run_until(self.time_s + radio.rx.ticks_to_seconds(tick_count))

    def take_samples(self, radio: Radio, count: int) -> Complexes:
        """Remove and return the oldest `count` samples of the capture of `radio`."""
        if not radio.rx.capture.has_rendered(count):
            self.render_pending()
        return radio.rx.capture.take_samples(count)

    def render_pending(self) -> None:
        """Render all samples received so far. Call this before any change that affects received samples."""
        if self._rendered_until_s == self.time_s:
            return
        self.paths.advance_angles(self.time_s - self._rendered_until_s, self._rng)
        self._rendered_until_s = self.time_s
        for radio in self.radios:
            capture = radio.rx.capture
            for start_position, stop_position in capture.pending_spans:
                batch_count = -(-(stop_position - start_position) // BATCH_SAMPLES)
                edges = [
                    start_position + (stop_position - start_position) * batch_index // batch_count
                    for batch_index in range(batch_count + 1)
                ]
                capture.rendered_blocks += [
                    self._render_capture(radio, start, end - start) for start, end in pairwise(edges)
                ]
            capture.pending_spans.clear()
        for radio in self.radios:
            radio.tx.discard_sent_samples(FILTER_MEMORY_S)

    def plant(self, fault: faults.Fault | Mapping[str, Any]) -> None:
        """Schedule `fault`, given as a model or as a dict. Without a `round`, its `at_s` is relative to the current
        time.
        """
        if not isinstance(fault, faults.Fault):
            fault = faults.parse_fault(fault)
        faults.validate_fault_targets(
            fault, len(self.transmitters), self.settings.mirrors.count, self.settings.antennas
        )
        self.schedule.add_fault(fault, self.time_s)
        self.run_until(self.time_s)

    def repair(self, predicate: Callable[[faults.Fault], bool] = lambda fault: True) -> None:
        """End the active faults and cancel the scheduled faults that match `predicate`, by default all."""
        self.schedule.cancel_faults(predicate, self.time_s)
        self.run_until(self.time_s)

    def begin_round(self, index: int, delay_s: float) -> None:
        """Advance the fading to round `index`. The `at_s` of that round's faults counts from `delay_s` after now."""
        self.render_pending()
        self.paths.round_index = index
        self.schedule.begin_round(index, self.time_s + delay_s)

    def move_antennas(self, placement: int | None = None) -> int:
        """Select `placement`, by default the next one, and return its index. Each is an independent channel draw."""
        if placement is not None and operator.index(placement) < 0:
            raise InputError(f"placement must be at least 0, not {placement}")
        self.render_pending()
        self.paths.placement = self.paths.placement + 1 if placement is None else placement
        return self.paths.placement

    def command_mirrors(self, mask: int) -> None:
        """Schedule the mirrors to latch `mask` within `mirror_jitter_s`."""
        self.schedule.add_latch(self.time_s + self.settings.impairments.mirror_jitter_s * self._rng.random(), mask)

    def latch_mirrors(self, mask: int) -> None:
        """Latch `mask` now, as a mirror board's pins do."""
        if mask != self.mirrors.latched_mask:
            self.render_pending()
            self.mirrors.latch(mask)

    def has_active_fault(self, fault_type: type[faults.Fault]) -> bool:
        return any(self.schedule.get_active_faults(fault_type))

    def get_status(self) -> dict[str, Any]:
        """Return the time, the placement, the mirrors' actual state and the active faults, as JSON values."""
        return {
            "time_s": self.time_s,
            "placement": self.paths.placement,
            "mirror_mask": self.mirrors.mask,
            "faults": [fault.model_dump(mode="json") for fault in self.schedule.get_active_faults(faults.Fault)],
        }

    def true_gains(self, states: Sequence[int] | Ints) -> Complexes:
        """Return the gains from sent to received samples, at the carrier and without LO angles: (transmitters, states).

        They are for scoring. They include the effect of active faults on each of `states`, at the radios' nominal
        gains.
        """
        columns = [self._compute_path_gains(self.receiver, self.mirrors.apply_faults(int(state))) for state in states]
        path_gains = np.sum(columns, axis=2).T[: len(self.transmitters)]
        received_gains = path_gains * self._compute_excess_gain(self.receiver)
        return np.asarray(received_gains)

    def is_unplugged(self, radio: Radio) -> bool:
        return radio in [self.get_radio(fault.radio) for fault in self.schedule.get_active_faults(faults.Unplug)]

    def compute_link_time_s(self, chain: Chain, count: int) -> float:
        """Return the time that the host link of `chain` takes for `count` samples. It is 0 without a `SlowLink`."""
        slow_links = self.schedule.get_active_faults(faults.SlowLink)
        rate_fractions = [
            fault.share for fault in slow_links if self.get_radio(fault.radio).radio_index == chain.radio_index
        ]
        return count / chain.rate_hz / min(rate_fractions) if rate_fractions else 0.0

    def _compute_antenna_gain(self, name: faults.RadioName) -> complex:
        if any(fault.radio == name for fault in self.schedule.get_active_faults(faults.DeadAntenna)):
            return 0
        steps = [fault for fault in self.schedule.get_active_faults(faults.GainStep) if fault.radio == name]
        return math.prod(cmath.rect(10 ** (step.gain_db / 20), math.radians(step.angle_deg)) for step in steps)

    def _compute_excess_gain(self, sink: Radio) -> float:
        excess_gain_db = self.settings.level_dbfs - ARRIVAL_DBFS
        excess_gain_db += sum(fault.gain_db for fault in self.schedule.get_active_faults(faults.Clipping))
        return float(10 ** (excess_gain_db / 20)) if sink is self.receiver else 1.0

    def _compute_path_gains(
        self, sink: Radio, state: int, antenna: int = 0, tuned_hz: float | None = None
    ) -> Complexes:
        """Return the gains from antenna to antenna, (radios, paths). Outside the bench's links, they are flat and of
        average power.
        """
        gains = self._flat_gains.copy()
        if antenna >= (self.settings.antennas if sink is self.receiver else 1):
            gains[:] = 0  # No antenna is connected to that channel.
        elif sink is self.receiver:
            gains[: len(self.transmitters)] = self.paths.compute_gains(state, antenna, tuned_hz)
        if self.schedule.get_active_faults(faults.Fault):
            gains *= [
                [0 if self.is_unplugged(radio) else self._compute_antenna_gain(radio.radio_index)]
                for radio in self.radios
            ]
            gains *= self._compute_antenna_gain("receiver") if sink is self.receiver else 1
        return np.asarray(gains * (ARRIVAL_RMS / DRIVE_RMS))

    def _render_capture(self, sink: Radio, start_position: int, count: int) -> Complexes:
        """Return the captured channels, interleaved. The channels share the LOs, and therefore the phase jitter."""
        if sink.rx.capture.channel_count == 1:
            return self.render_samples(sink, start_position, count)
        seed, channels = self._rng.integers(2**63), range(sink.rx.capture.channel_count)
        received_samples = [
            self.render_samples(sink, start_position, count, channel, np.random.default_rng(seed))
            for channel in channels
        ]
        return np.column_stack(received_samples).ravel()

    def render_samples(
        self,
        sink: Radio,
        start_position: int,
        count: int,
        channel: int = 0,
        jitter_rng: np.random.Generator | None = None,
    ) -> Complexes:
        """Return `count` ADC samples of one `channel` of `sink` from `start_position`, even if it is not capturing."""
        chain, jitter_rng = sink.rx_channels[channel], jitter_rng or self._rng
        if sink.rx.looped_back:
            sink.tx.playback.copy_into(loopback_samples := np.zeros(count, np.complex64), start_position)
            return loopback_samples
        amplification = chain.gain * self._compute_excess_gain(sink)
        samples = self._generate_noise_and_interference(
            sink.rx, start_position, count, amplification * ARRIVAL_RMS, chain.relative_noise()
        )
        gains = self._compute_path_gains(sink, self.mirrors.mask, channel, sink.rx.carrier_hz)
        gains *= [[amplification * radio.tx.gain] for radio in self.radios]
        for group in self._propagation.group_sources([radio.tx for radio in self.radios], sink.rx):
            group_gains = gains[[source.radio_index for source in group]]
            for arrivals in self._propagation.generate_arrivals(group, sink.rx, start_position, count, group_gains):
                add_jitter(arrivals, self.settings.impairments.phase_jitter_deg, jitter_rng)
                for row in arrivals:
                    samples += row[:count]
        chain.digitize(samples, jitter_rng)
        return samples

    def _generate_noise_and_interference(
        self, sink: ReceiveChain, start_position: int, count: int, device_rms: float, relative_noise: float
    ) -> Complexes:
        rate_hz, white_power, interference_signals = (
            self.settings.sample_rate_hz,
            relative_noise * 10 ** (-self.settings.snr_db / 10),
            [],
        )
        for fault in self.schedule.get_active_faults(faults.Interferer):
            power, carrier_hz = 10 ** (fault.power_db / 10), fault.carrier_hz or self.settings.carrier_hz
            shift = (carrier_hz + (fault.offset_hz or 0) - sink.carrier_hz) / sink.rate_hz
            if fault.bandwidth_hz:
                density = device_rms**2 * power * sink.rate_hz / min(fault.bandwidth_hz, rate_hz)
                if abs(shift) < 0.5 + (half_bandwidth := fault.bandwidth_hz / sink.rate_hz / 2):
                    interference_signals.append(
                        generate_band_noise(count, density, shift - half_bandwidth, shift + half_bandwidth, self._rng)
                    )
            elif fault.offset_hz is None:
                white_power += power * (fault.carrier_hz is None or abs(shift) < 1)
            elif abs(shift) < 0.5:
                interference_signals.append(
                    device_rms
                    * power**0.5
                    * np.exp(2j * np.pi * shift * np.arange(start_position, start_position + count))
                )
        samples = generate_white_noise(count, device_rms**2 * white_power * sink.rate_hz / rate_hz, self._rng)
        for interference in interference_signals:
            samples += interference
        return samples

    def _process_next_event(self) -> None:
        event, argument = self.schedule.pop_event()
        if event == "latch":
            self.mirrors.latch(argument)
            return
        match fault := self.schedule.faults[argument]:
            case faults.Slip() | faults.Underflow():
                radio = self.get_radio(fault.radio)
                radio.tx.slip_samples(fault.samples)
                if isinstance(fault, faults.Underflow):
                    radio.tx.set_underflow(True)
            case faults.Overflow():
                self.receiver.rx.drop_samples(fault.samples, flags_overflow=fault.flagged)
            case faults.CarrierJump():
                radio = self.get_radio(fault.radio)
                (radio.rx if fault.radio == "receiver" else radio.tx).angle_rad += math.radians(fault.angle_deg)
                self.clocks.step_frequency(radio.radio_index, fault.offset_hz / self.settings.carrier_hz)
            case faults.NoisyOscillator():
                clock = fault.clock if event == "begin" else self.settings.clock
                self.clocks.set_noise(self.get_radio(fault.radio).radio_index, clock)
            case faults.BoardReset():
                self.mirrors.reset(announced=fault.announced)
            case faults.Unplug():
                self.get_radio(fault.radio).tx.stop_playback()
        self.on_fault(fault)
