"""The FPGA's DDS tone generators, which drive the DAC whenever no buffer does."""

import numpy as np

from hil.arrays import Complexes
from sim_backend.emulator.hardware.sysfs import AttributeFile, Channel, parse_number
from sim_backend.waveform.hardware.radio import TransmitChain

PERIOD_SAMPLES = 1 << 16
"""The number of steps of a generator's phase accumulator."""

GENERATOR_NAMES = ("I_F1", "I_F2", "Q_F1", "Q_F2")


class ToneGenerators:
    """Each transmit channel has two sines on I and two on Q. At power-up they are selected, at a scale of zero."""

    def __init__(self, chain: TransmitChain, channel_count: int) -> None:
        self._chain = chain
        self._source = "tones"
        self._enabled = True
        names = [f"TX{channel + 1}_{name}" for channel in range(channel_count) for name in GENERATOR_NAMES]
        self.channels = [Channel(f"altvoltage{index}", True, name) for index, name in enumerate(names)]
        self._phase_increments = [19_797] * len(names)
        self._phases_mdeg = [90_000, 90_000, 0, 0] * channel_count
        self._scales = [0.0] * len(names)
        self.select_source("tones")

    def select_source(self, source: str) -> None:
        """Select the DAC's `source`: `buffer`, `tones` or `nothing`."""
        self._source = source
        self._chain.playback.tones = None if source == "buffer" else self._synthesize_period()

    def create_files(self) -> dict[str, AttributeFile]:
        return {
            name: file
            for index in range(len(self.channels))
            for name, file in self._create_generator_files(index).items()
        }

    def _create_generator_files(self, index: int) -> dict[str, AttributeFile]:
        def set_enabled(text: str) -> None:
            self._enabled = bool(parse_number(text))
            self.select_source("tones" if self._enabled else "nothing")

        def set_frequency(text: str) -> None:
            self._phase_increments[index] = round(
                parse_number(text, 0, self._chain.rate_hz / 2) / self._chain.rate_hz * PERIOD_SAMPLES
            )
            self.select_source(self._source)

        def set_phase(text: str) -> None:
            self._phases_mdeg[index] = int(parse_number(text, 0, 360_000))
            self.select_source(self._source)

        def set_scale(text: str) -> None:
            self._scales[index] = parse_number(text, -1, 1)
            self.select_source(self._source)

        stem = f"out_altvoltage{index}_{self.channels[index].name}"
        return {
            f"{stem}_raw": AttributeFile(lambda: int(self._enabled), set_enabled),
            f"{stem}_frequency": AttributeFile(
                lambda: int(self._phase_increments[index] * self._chain.rate_hz / PERIOD_SAMPLES), set_frequency
            ),
            f"{stem}_phase": AttributeFile(lambda: self._phases_mdeg[index], set_phase),
            f"{stem}_scale": AttributeFile(lambda: f"{self._scales[index]:f}", set_scale),
        }

    def _synthesize_period(self) -> Complexes:
        """Return one period of the first transmit channel's samples."""
        if self._source == "nothing" or not any(self._scales):
            return np.zeros(1, np.complex64)
        phases_cycles = (
            np.outer(np.arange(PERIOD_SAMPLES), self._phase_increments) / PERIOD_SAMPLES
            + np.array(self._phases_mdeg) / 360_000
        )
        return np.asarray(
            (np.sin(2 * np.pi * phases_cycles) * self._scales)[:, : len(GENERATOR_NAMES)] @ [1, 1, 1j, 1j],
            dtype=np.complex64,
        )
