import numpy as np
import pytest

from hil.bench.settings import parse_bench
from hil.radios.streams import BLOCK_SAMPLES
from hil.settings import Source

IDEAL_BENCH = {
    "backend": "waveform",
    "devices": 1,
    "carrier_hz": 915e6,
    "clock": "shared",
    "snr_db": 200,
    "impairments": False,
}


@pytest.fixture
def open_rig():
    """A function that opens a rig which is ideal except for the given settings."""

    def open_ideal_rig(seed=0, **settings):
        with parse_bench(IDEAL_BENCH | settings, Source.from_python()).open(seed) as rig:
            return rig

    return open_ideal_rig


@pytest.fixture
def stream_samples():
    """A function that streams one row of samples from each transmitter, and returns the same number of received
    samples.
    """

    def stream_rows(rig, *rows, between_blocks=lambda index: None):
        blocks = np.array(rows, np.complex64).reshape(len(rows), -1, BLOCK_SAMPLES).swapaxes(0, 1)
        lead_block_count = rig.air.settings.lead_blocks
        received = []
        for index, block in enumerate([*blocks, *np.zeros_like(blocks, shape=(lead_block_count, *blocks.shape[1:]))]):
            if index >= lead_block_count:
                received.append(rig.receiver.read())
                between_blocks(index - lead_block_count)
            for transmitter, samples in zip(rig.transmitters, block, strict=False):
                transmitter.write(samples)
        return np.concatenate(received)

    return stream_rows


@pytest.fixture
def draw_noise_signal():
    """A function that draws periodic Gaussian noise within +-0.39 of the sample rate, at the drive level."""

    def draw_signal(block_count, seed=0, rms=0.25):
        sample_count = block_count * BLOCK_SAMPLES
        spectrum = np.random.default_rng(seed).standard_normal(2 * sample_count).view(complex)
        samples = np.fft.ifft(spectrum * (np.abs(np.fft.fftfreq(sample_count)) < 0.39))
        return samples * rms / samples.std()

    return draw_signal
