"""The contract test suite for `hil.radios.streams`, for any radios. It observes only the receiver's samples.

    pytest --pyargs sim_backend.testing.radio_contract --airsum-bench=bench.yaml

runs it on simulated radios, on emulated Plutos and on that bench, where they transmit. For a backend of your own,
subclass `RadioContract` as `TestSomething` and give it a fixture `radio_bench` that returns your `RigBench`.
"""

import time
from collections.abc import Iterator, Mapping

import numpy as np
import pytest
from scipy.signal import correlate

from hil.arrays import Complexes, Floats
from hil.bench.settings import Bench, RigBench, load_bench, parse_bench
from hil.radios.rig import DRIVE_RMS, Rig
from hil.radios.streams import BLOCK_SAMPLES, QUEUE_BLOCKS
from hil.settings import Source

QUEUED_BLOCKS = 32
"""Transmit queue depth, large enough that a busy host causes no underflow."""
MARGIN_BLOCKS = 24
TIMEOUT_BLOCKS = 300
"""A signal must be received, and a gap reported, within this many blocks."""
TONE_CYCLES = 0.2
"""The test tone's frequency, in cycles per sample."""
MAX_OFFSET_PPM = 50


def generate_tone(
    frequency_cycles: float = TONE_CYCLES, amplitude: float = DRIVE_RMS, block_count: int = 8
) -> Complexes:
    """Return `block_count` blocks of a complex tone at `frequency_cycles` cycles per sample."""
    return np.asarray(amplitude * np.exp(2j * np.pi * frequency_cycles * np.arange(block_count * BLOCK_SAMPLES)))


def generate_marker(seed: int) -> Complexes:
    """Return one block of noise, determined by `seed`, in the middle half of the band with an RMS of `DRIVE_RMS`."""
    angles_rad = np.random.default_rng(seed).uniform(0, 2 * np.pi, BLOCK_SAMPLES)
    samples = np.fft.ifft(np.exp(1j * angles_rad) * (np.abs(np.fft.fftfreq(BLOCK_SAMPLES)) < 0.25))
    return samples * (DRIVE_RMS / float(np.std(samples)))


def compute_spectrum(received_samples: Complexes) -> tuple[Floats, Floats]:
    """Return the FFT frequencies in cycles per sample, and the powers of `received_samples`.

    The bins around the centre, which contain the carrier leakage, are zeroed.
    """
    frequencies = np.fft.fftfreq(len(received_samples))
    return frequencies, np.abs(np.fft.fft(received_samples)) ** 2 * (np.abs(frequencies) > TONE_CYCLES / 3)


def has_tone(received_samples: Complexes) -> bool:
    """Return whether `received_samples` has a peak near `TONE_CYCLES` that is 30 dB above the median power."""
    frequencies, powers = compute_spectrum(received_samples)
    return bool(powers[np.abs(frequencies - TONE_CYCLES) < 0.6 * TONE_CYCLES].max() > 1000 * np.median(powers))


def measure_tone(received_samples: Complexes) -> tuple[float, float]:
    """Return the strongest tone's frequency in cycles per sample, and its energy in dB."""
    frequencies, powers = compute_spectrum(received_samples)
    peak_frequency = float(frequencies[powers.argmax()])
    assert powers.max() > 1000 * np.median(powers), "the tone was not detected"
    return peak_frequency, float(10 * np.log10(powers[np.abs(frequencies - peak_frequency) < 0.001].sum()))


def find_arrival_index(marker_samples: Complexes, received_samples: Complexes, offset_cycles: float) -> int:
    """Return the index at which `marker_samples` start in `received_samples`, by cross-correlation.

    `offset_cycles` is the carrier frequency offset to remove first, in cycles per sample.
    """
    correlation = np.abs(
        correlate(
            received_samples * np.exp(-2j * np.pi * offset_cycles * np.arange(len(received_samples))),
            marker_samples,
            "valid",
        )
    )
    assert correlation.max() > 10 * np.median(correlation), "the marker was not detected"
    return int(correlation.argmax())


class StreamedRig:
    """Drives an open rig as the stream protocols require: primed, then one write per transmitter for each read."""

    def __init__(self, rig: Rig, bench: RigBench) -> None:
        self.rig, self.bench = rig, bench
        self._delays: dict[int, int] = {}
        rig.receiver.flush()
        for _ in range(QUEUED_BLOCKS):
            self.write({})
        self.send_zeros(1)  # The receiver's stream may not start until its first read.

    def write(self, blocks: Mapping[int, Complexes]) -> None:
        """Write `blocks`, by transmitter index. The other transmitters get zeros."""
        for index, transmitter in enumerate(self.rig.transmitters):
            transmitter.write(blocks.get(index, np.zeros(BLOCK_SAMPLES)).astype(np.complex64))

    def step(self, blocks: Mapping[int, Complexes]) -> Complexes:
        """Read one block, write `blocks`, and return the block that was read."""
        received_samples = self.rig.receiver.read()
        self.write(blocks)
        return received_samples

    def send_zeros(self, block_count: int) -> list[Complexes]:
        """Transmit zeros for `block_count` blocks, and return the received blocks."""
        return [self.step({}) for _ in range(block_count)]

    def send(self, signals: Mapping[int, Complexes]) -> Complexes:
        """Transmit `signals`, of equal length and by transmitter index. Return all samples received until they end."""
        tail_block_count = max(self.measure_delay_blocks(index) for index in signals) + MARGIN_BLOCKS
        rows = zip(*(signal.reshape(-1, BLOCK_SAMPLES) for signal in signals.values()), strict=True)
        received_samples = [self.step(dict(zip(signals, row, strict=True))) for row in rows]
        return np.concatenate(received_samples + self.send_zeros(tail_block_count))

    def measure_delay_blocks(self, transmitter_index: int) -> int:
        """Return the write-to-receive delay in blocks. Streams start at unknown times, so a tone measures it once."""
        if transmitter_index not in self._delays:
            received_samples = (
                has_tone(self.step({transmitter_index: generate_tone(block_count=1)})) for _ in range(TIMEOUT_BLOCKS)
            )
            delay_block_count = next(
                (block_index for block_index, is_detected in enumerate(received_samples) if is_detected), None
            )
            name = self.rig.transmitters[transmitter_index].name
            assert delay_block_count is not None, (
                f"{name} is not detected; check its cable and gain with `airsum doctor`"
            )
            self._delays[transmitter_index] = delay_block_count
            self.send_zeros(delay_block_count + 8)
        return self._delays[transmitter_index]

    def measure_offset_cycles(self, transmitter_index: int) -> float:
        """Return the carrier frequency offset of a transmitter, in cycles per sample."""
        return measure_tone(self.send({transmitter_index: generate_tone()}))[0] - TONE_CYCLES

    def poll_gaps(self) -> set[str]:
        """Return the names of the streams that have reported an underflow or an overflow since the last call."""
        names = {transmitter.name for transmitter in self.rig.transmitters if transmitter.underflowed()}
        return names | ({self.rig.receiver.name} if self.rig.receiver.overflowed() else set())

    def pause(self, block_count: int) -> None:
        """Wait for the duration of `block_count` blocks without servicing the streams."""
        wait = self.rig.clock.sleep if self.rig.clock else time.sleep
        wait(block_count * self.bench.block_s)


class RadioContract:
    @pytest.fixture
    def streamed_rig(self, radio_bench: RigBench) -> Iterator[StreamedRig]:
        with radio_bench.open(seed=0) as rig:
            yield StreamedRig(rig, radio_bench)

    def test_read_returns_complete_blocks_that_the_caller_owns(self, streamed_rig: StreamedRig) -> None:
        (block,) = streamed_rig.send_zeros(1)
        snapshot = block.copy()
        later_blocks = streamed_rig.send_zeros(8)
        assert block.shape == (BLOCK_SAMPLES,)
        assert block.dtype == np.complex64
        assert np.abs(block.view(np.float32)).max() <= 1
        assert np.array_equal(block, snapshot)
        assert not any(np.array_equal(block, other) for other in later_blocks)

    def test_every_transmitter_has_a_unique_name_and_is_received_near_the_carrier(
        self, streamed_rig: StreamedRig
    ) -> None:
        assert len({transmitter.name for transmitter in streamed_rig.rig.transmitters}) == len(
            streamed_rig.rig.transmitters
        )
        for index in range(len(streamed_rig.rig.transmitters)):
            offset_hz = streamed_rig.measure_offset_cycles(index) * streamed_rig.bench.sample_rate_hz
            assert abs(offset_hz) < MAX_OFFSET_PPM * 1e-6 * streamed_rig.bench.carrier_hz

    def test_transmitted_signals_superpose(self, streamed_rig: StreamedRig) -> None:
        if len(streamed_rig.rig.transmitters) < 2:
            pytest.skip("the bench has one transmitter")
        signals = {0: generate_tone(TONE_CYCLES), 1: generate_tone(-TONE_CYCLES)}
        single_tones = [measure_tone(streamed_rig.send({index: signal})) for index, signal in signals.items()]
        frequencies, powers = compute_spectrum(streamed_rig.send(signals))
        for peak_frequency, energy_db in single_tones:
            assert 10 * np.log10(powers[np.abs(frequencies - peak_frequency) < 0.001].sum()) == pytest.approx(
                energy_db, abs=1
            )

    def test_levels_are_linear_and_clip_without_wrapping(self, streamed_rig: StreamedRig) -> None:
        low_db, high_db, clipped_db = (
            measure_tone(streamed_rig.send({0: generate_tone(amplitude=level)}))[1] for level in (0.25, 0.5, 1.9)
        )
        assert high_db - low_db == pytest.approx(6.02, abs=0.5)
        # A sine of amplitude 1.9 clipped at 1 has a fundamental of 1.21, 7.7 dB above 0.5. Wrapped, it has 0.3.
        assert clipped_db > high_db

    def test_streams_have_no_gap(self, streamed_rig: StreamedRig) -> None:
        first_marker, second_marker, spacing_blocks = generate_marker(1), generate_marker(2), 40
        offset = streamed_rig.measure_offset_cycles(0)
        streamed_rig.poll_gaps()
        received_samples = streamed_rig.send(
            {0: np.concatenate([first_marker, np.zeros((spacing_blocks - 1) * BLOCK_SAMPLES), second_marker])}
        )
        assert not streamed_rig.poll_gaps()
        # One crystal drives a radio's carrier and its sample clock.
        clock_ratio = 1 - offset * streamed_rig.bench.sample_rate_hz / streamed_rig.bench.carrier_hz
        marker_spacing = find_arrival_index(second_marker, received_samples, offset) - find_arrival_index(
            first_marker, received_samples, offset
        )
        assert marker_spacing == pytest.approx(spacing_blocks * BLOCK_SAMPLES * clock_ratio, abs=1.5)

    def test_underflow_is_reported_and_drops_no_samples(self, streamed_rig: StreamedRig) -> None:
        first_marker, second_marker, transmitter = (
            generate_marker(1),
            generate_marker(2),
            streamed_rig.rig.transmitters[0],
        )
        offset = streamed_rig.measure_offset_cycles(0)
        streamed_rig.poll_gaps()
        received_samples = [
            streamed_rig.step({0: first_marker}),
            *streamed_rig.send_zeros(15),
        ]  # Enough to fill a buffer of several blocks.
        while not transmitter.underflowed():
            assert len(received_samples) < streamed_rig.measure_delay_blocks(0) + TIMEOUT_BLOCKS, (
                "the underflow was never reported"
            )
            received_samples.append(streamed_rig.rig.receiver.read())
            for other in streamed_rig.rig.transmitters[1:]:
                other.write(np.zeros(BLOCK_SAMPLES, np.complex64))
        for block in [second_marker, *np.zeros((QUEUED_BLOCKS - 1, BLOCK_SAMPLES))]:
            transmitter.write(block.astype(np.complex64))
        samples = np.concatenate(
            received_samples + streamed_rig.send_zeros(streamed_rig.measure_delay_blocks(0) + QUEUED_BLOCKS)
        )
        assert streamed_rig.poll_gaps() <= {transmitter.name}
        streamed_rig.send_zeros(QUEUED_BLOCKS)
        assert not streamed_rig.poll_gaps()
        assert (
            find_arrival_index(second_marker, samples, offset) - find_arrival_index(first_marker, samples, offset)
            > 16 * BLOCK_SAMPLES + 4
        )

    def test_overflow_is_reported_and_flush_discards_the_backlog(self, streamed_rig: StreamedRig) -> None:
        receiver = streamed_rig.rig.receiver
        for _ in range(100):
            streamed_rig.pause(QUEUE_BLOCKS // 4)
            if receiver.overflowed():
                break
        else:
            pytest.fail("the overflow was never reported")
        assert 0 < (backlog_before := receiver.backlog()) <= QUEUE_BLOCKS
        receiver.flush()
        assert receiver.backlog() < backlog_before

    def test_tune_shifts_the_carrier_by_the_returned_offset(self, streamed_rig: StreamedRig) -> None:
        initial_offset = streamed_rig.measure_offset_cycles(0)
        actual_offset_hz = streamed_rig.rig.transmitters[0].tune(12_345.0)
        assert actual_offset_hz == 0 or actual_offset_hz == pytest.approx(12_345, abs=10)
        assert (
            streamed_rig.measure_offset_cycles(0) - initial_offset
        ) * streamed_rig.bench.sample_rate_hz == pytest.approx(actual_offset_hz, abs=100)


class TestRadios(RadioContract):
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        user_bench_ids = ["given"] if metafunc.config.getoption("airsum_bench") else []
        metafunc.parametrize("radio_bench", ["simulated", "emulated", *user_bench_ids], indirect=True)

    @pytest.fixture
    def radio_bench(self, request: pytest.FixtureRequest) -> Bench:
        bench_settings = {"devices": 2, "carrier_hz": 915e6, "clock": "stock"}
        if request.param == "simulated":
            return parse_bench({"backend": "waveform", **bench_settings}, Source.from_python())
        if request.param == "emulated":
            return parse_bench(
                request.getfixturevalue("airsum_emulate")(**bench_settings).pluto_bench(), Source.from_python()
            )
        bench = load_bench(request.config.getoption("airsum_bench"))
        if not isinstance(bench, RigBench):
            pytest.fail(f"a {bench.backend} bench has no radios", pytrace=False)
        # The mirror board has its own contract suite.
        return bench.model_copy(update={"mirrors": None}) if bench.backend == "pluto" else bench
