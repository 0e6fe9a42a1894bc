"""One simulated transceiver: its settings, its queues and the impairments of its converters and mixers."""

import cmath
import math
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

import numpy as np

from hil.arrays import Complexes
from hil.radios.rig import DRIVE_RMS
from hil.seeds import create_rng
from sim_backend.waveform.hardware.noise import add_jitter
from sim_backend.waveform.hardware.oscillators import Oscillators
from sim_backend.waveform.hardware.queues import Capture, Playback
from sim_backend.waveform.settings import ARRIVAL_DBFS, AirSettings
from sim_backend.waveform.snapshots import Stateful

ARRIVAL_RMS = 10 ** (ARRIVAL_DBFS / 20)
"""The RMS amplitude of one device at `max_power` at the receiver's ADC, averaged over fading."""

AGC_TARGET_RMS = 10 ** (-14 / 20)
"""The target RMS amplitude of automatic gain control."""

CONVERTER_STEPS = 2048
MAX_START_DELAY_S = 1e-3


def quantize_samples(samples: Complexes) -> None:
    """Round and clip `samples` to 12 bits, in place."""
    components = samples.view(np.float32)
    components *= CONVERTER_STEPS
    np.rint(components, out=components)
    components.clip(-CONVERTER_STEPS, CONVERTER_STEPS - 1, out=components)
    components *= 1 / CONVERTER_STEPS


def add_image_and_leakage(samples: Complexes, image: complex | Complexes, leakage: complex | Complexes) -> None:
    """Add `image * conj(samples) + leakage` to `samples`, in place."""
    image_samples = samples.conj()
    image_samples *= image
    samples += image_samples
    samples += leakage


def _convert_dbc(level_dbc: float | None, angle_rad: float) -> complex:
    return 0j if level_dbc is None else cmath.rect(10 ** (level_dbc / 20), angle_rad)


class Chain(Stateful):
    """One direction of a radio: a sample clock, an LO, a gain, and their impairments.

    A change also affects unrendered samples, so call `SimulatedAir.render_pending` before it. The name of each subclass
    is a key of its random stream, so renaming one changes the results for a seed.
    """

    ATTRIBUTE_BY_KEY: ClassVar[Mapping[str, str]] = {
        "rate_hz": "rate_hz",
        "carrier_hz": "carrier_hz",
        "angle_rad": "angle_rad",
        "gain": "gain",
        "powered": "powered",
        "_rng": "_rng",
    }
    NOMINAL_RMS: ClassVar[float]

    def __init__(self, index: int, settings: AirSettings, clocks: Oscillators, seed: int) -> None:
        self.radio_index = index
        self.impairments = settings.impairments
        self._clocks = clocks
        self._rng = create_rng(seed, type(self).__name__, index)
        self.rate_hz = settings.sample_rate_hz
        self.gain = 1.0
        """The amplitude gain, relative to the setting at which the bench has its `snr_db`."""
        self.powered = True
        self.tick_offset = create_rng(seed, "sample clock", index).random() * self.impairments.random_start
        """The sample clock's reading at time zero."""
        leakage_rad, image_rad = self._rng.uniform(0, 2 * np.pi, 2).tolist()
        self.leakage = self.NOMINAL_RMS * _convert_dbc(self.impairments.leakage_dbc, leakage_rad)
        self.image = _convert_dbc(self.impairments.image_dbc, image_rad)
        self.tune(settings.carrier_hz)

    @property
    def position(self) -> int:
        """The index of the converter's next sample."""
        return math.ceil(self.rate_hz * self._clocks.get_local_time_s(self.radio_index) + self.tick_offset)

    def ticks_to_seconds(self, tick_count: int) -> float:
        """Return the approximate duration of `tick_count` sample clock ticks, rounded up."""
        return (tick_count + 0.5) / self.rate_hz / (1 + self._clocks.get_frequency_offset(self.radio_index))

    def tune(self, carrier_hz: float) -> None:
        self.carrier_hz = carrier_hz
        self.angle_rad = 2 * math.pi * self._draw_start_fraction()

    def _draw_start_fraction(self) -> float:
        """Return a uniform value in [0, 1), or 0 without `random_start`."""
        return self._rng.random() * self.impairments.random_start


class TransmitChain(Chain):
    ATTRIBUTE_BY_KEY: ClassVar[Mapping[str, str]] = {
        **Chain.ATTRIBUTE_BY_KEY,
        "playback": "playback",
        "link_free_s": "link_free_s",
    }
    NOMINAL_RMS = DRIVE_RMS

    def __init__(self, index: int, settings: AirSettings, clocks: Oscillators, seed: int) -> None:
        super().__init__(index, settings, clocks, seed)
        self.playback = Playback()
        self.link_free_s = 0.0
        """The time at which a slow link finishes transferring the samples written so far."""

    @property
    def queued_count(self) -> int:
        """The number of samples that are queued but not yet sent."""
        return 0 if self.playback.end_position is None else max(self.playback.end_position - self.position, 0)

    @property
    def underflow(self) -> bool:
        """The status bit, which stays set until it is cleared."""
        self.playback.underflow |= self.playback.end_position is not None and self.playback.end_position < self.position
        return self.playback.underflow

    def set_underflow(self, is_set: bool) -> None:
        self.playback.underflow = is_set

    def slip_samples(self, count: int) -> None:
        """Shift the queued samples by `count` from the current position."""
        self.playback.slip(self.position, count)

    def discard_sent_samples(self, history_s: float) -> None:
        """Free the samples that were sent more than `history_s` ago."""
        self.playback.discard_before(self.position - math.ceil(self.rate_hz * history_s))

    def stop_playback(self) -> None:
        self.playback.stop()

    def send(self, samples: Complexes, delay_s: float = 0.0) -> None:
        """Queue `samples`, which reach the radio after `delay_s`. A stopped stream adds a random start delay."""
        earliest_position = self.position + round(delay_s * self.rate_hz)
        if self.playback.end_position is None or self.playback.end_position < earliest_position:
            earliest_position += self._draw_start_delay()
        self.playback.append(samples, earliest_position)

    def send_cyclic(self, samples: Complexes) -> None:
        self.playback.repeat(samples, self.position + self._draw_start_delay())

    def set_rate(self, rate_hz: float) -> None:
        old_position, self.rate_hz = self.position, rate_hz
        self.playback.rebase_positions(old_position, self.position)

    def _draw_start_delay(self) -> int:
        return round(self._draw_start_fraction() * MAX_START_DELAY_S * self.rate_hz)


def read_playback(chains: Sequence[TransmitChain], start_positions: Sequence[int], count: int) -> Complexes:
    """Return each DAC's input from its start position: (chains, count)."""
    samples = np.zeros((len(chains), count), np.complex64)
    for chain, start_position, row in zip(chains, start_positions, samples, strict=True):
        chain.playback.copy_into(row, start_position)
    return samples


def apply_modulators(chains: Sequence[TransmitChain], samples: Complexes) -> None:
    """Convert the DAC inputs `samples`, (chains, count), to the modulators' outputs before the LO, in place."""
    if chains[0].impairments.converters:
        quantize_samples(samples)
    impairments = np.array([(chain.image, chain.leakage) for chain in chains], np.complex64)
    add_image_and_leakage(samples, impairments[:, :1], impairments[:, 1:])


class ReceiveChain(Chain):
    ATTRIBUTE_BY_KEY: ClassVar[Mapping[str, str]] = {**Chain.ATTRIBUTE_BY_KEY, "capture": "capture"}
    NOMINAL_RMS = ARRIVAL_RMS

    def __init__(self, index: int, settings: AirSettings, clocks: Oscillators, seed: int) -> None:
        super().__init__(index, settings, clocks, seed)
        self.capture = Capture()
        self.agc_gain_limits: tuple[float, float] | None = None
        """The minimum and maximum gain of automatic gain control, or None while it is off."""
        self.looped_back = False
        """Whether it receives its own radio's samples by digital loopback instead of from the antenna."""
        self.relative_noise: Callable[[], float] = lambda: 1.0
        """Returns the current noise factor, relative to that at the bench's `snr_db`. A Pluto's depends on its gain."""

    def drop_samples(self, count: int, *, flags_overflow: bool) -> None:
        """Drop the next `count` samples, and set the overflow bit if `flags_overflow`."""
        self.capture.drop_samples(count)
        self.capture.overflow |= flags_overflow

    def start_capture(self, capacity: int) -> None:
        """Start capturing into an empty buffer of `capacity` samples."""
        self.capture.start(self.position, capacity)

    def set_rate(self, rate_hz: float) -> None:
        self.rate_hz = rate_hz
        self.capture.rebase_positions(self.position)

    def digitize(self, samples: Complexes, rng: np.random.Generator) -> None:
        """Apply AGC, phase jitter, image, DC offset and quantization to the amplifier's output `samples`, in place."""
        if self.agc_gain_limits:
            rms = max(float(np.linalg.norm(samples)) / len(samples) ** 0.5, 1e-20)
            gain = float(np.clip(self.gain * AGC_TARGET_RMS / rms, *self.agc_gain_limits))
            samples *= gain / self.gain
            self.gain = gain
        add_jitter(samples, self.impairments.phase_jitter_deg, rng)
        add_image_and_leakage(samples, self.image, self.leakage)
        if self.impairments.converters:
            quantize_samples(samples)


class SecondChannel(ReceiveChain):
    """The second RX channel has its own gain and impairments. It uses the first one's sample clock, LO and capture."""


class Radio(Stateful):
    ATTRIBUTE_BY_KEY: ClassVar[Mapping[str, str]] = {"tx": "tx", "rx": "rx"}

    def __init__(self, index: int, settings: AirSettings, clocks: Oscillators, seed: int) -> None:
        self.radio_index = index
        self.tx = TransmitChain(index, settings, clocks, seed)
        self.rx = ReceiveChain(index, settings, clocks, seed)
        self.rx_channels = (self.rx, SecondChannel(index, settings, clocks, seed))
