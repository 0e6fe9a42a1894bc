"""The model of a Pluto's analog front end: noise figure, RSSI, calibration bursts and RF loopback."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from hil.arrays import Complexes
from sim_backend.waveform.air import SimulatedAir
from sim_backend.waveform.channel.propagation import BATCH_SAMPLES
from sim_backend.waveform.hardware.queues import Playback
from sim_backend.waveform.hardware.radio import Radio, ReceiveChain

NOMINAL_TX_GAIN_DB = -20
NOMINAL_RX_GAIN_DB = 30
"""At these gains the bench has its `snr_db`."""

LNA_STEPS_DB = {-math.inf: 5, 31: 17, 33: 19, 52: 24}
"""Minimum receive gain -> gain of the low-noise amplifier, from the driver's gain table below 1.3 GHz."""
LNA_NOISE_FACTOR, MIXER_NOISE_FACTOR, BASEBAND_NOISE_FACTOR = 1.58, 50.0, 3000.0
"""Linear noise factors. They are assumed, and fitted to the Pluto's specified noise figure of 2.5 dB at maximum gain.
"""

RSSI_SAMPLES = 256
MAX_RSSI_DB = 127.75
BURST_TONE = np.exp(2j * np.pi * np.arange(8) / 8).astype(np.complex64)


def compute_noise_factor(gain_db: float) -> float:
    """Return the receiver's linear noise factor at the receive gain `gain_db`, by Friis's formula for three stages.

    `F = LNA_NOISE_FACTOR + MIXER_NOISE_FACTOR / G_lna + BASEBAND_NOISE_FACTOR / G`, where `G_lna` is the low-noise
    amplifier's linear power gain from `LNA_STEPS_DB`, and `G` is `gain_db` as a linear power gain.
    """
    lna_db = max(step_db for min_gain_db, step_db in LNA_STEPS_DB.items() if round(gain_db) >= min_gain_db)
    return float(
        LNA_NOISE_FACTOR + MIXER_NOISE_FACTOR / 10 ** (lna_db / 10) + BASEBAND_NOISE_FACTOR / 10 ** (gain_db / 10)
    )


def _get_gain_db(chain: ReceiveChain) -> float:
    return 20 * math.log10(chain.gain) + NOMINAL_RX_GAIN_DB


def _compute_relative_noise(chain: ReceiveChain) -> float:
    return compute_noise_factor(_get_gain_db(chain)) / compute_noise_factor(NOMINAL_RX_GAIN_DB)


class FrontEnd:
    def __init__(self, air: SimulatedAir, radio: Radio) -> None:
        self._air, self._radio = air, radio
        self.playback = radio.tx.playback = RepeatingPlayback(air, radio)
        for chain in radio.rx_channels:
            chain.relative_noise = partial(_compute_relative_noise, chain)

    def measure_rssi_db(self, channel_index: int) -> float:
        """Return the receive gain minus the level in dBFS of `channel_index`, in steps of 0.25 dB.

        As on the chip, a stronger signal reads lower.
        """
        samples = self._air.render_samples(
            self._radio, self._radio.rx.position - RSSI_SAMPLES, RSSI_SAMPLES, channel_index
        )
        level_dbfs = 10 * math.log10(float(np.mean(np.abs(samples) ** 2)) + 1e-30)
        return min(
            max(round(4 * (_get_gain_db(self._radio.rx_channels[channel_index]) - level_dbfs)) / 4, 0), MAX_RSSI_DB
        )

    @contextmanager
    def transmit_calibration_tone(self) -> Iterator[None]:
        """Transmit a tone at full drive for the simulated time that passes within the block."""
        tx = self._radio.tx
        saved_state = tx.gain, tx.powered, self.playback.tones
        tx.gain, tx.powered, self.playback.tones = 10 ** (-NOMINAL_TX_GAIN_DB / 20), True, BURST_TONE
        yield
        self._air.render_pending()
        tx.gain, tx.powered, self.playback.tones = saved_state


class RepeatingPlayback(Playback):
    """While `repeating` (`loopback = 2`), the DAC transmits the ADC's samples, with no self-interference."""

    def __init__(self, air: SimulatedAir, radio: Radio) -> None:
        super().__init__()
        self._air, self._radio = air, radio
        self.repeating = False

    @property
    def is_idle(self) -> bool:
        return not self.repeating and super().is_idle

    def copy_into(self, zeros: Complexes, first: int) -> None:
        if not self.repeating:
            super().copy_into(zeros, first)
            return
        was_powered, self._radio.tx.powered, self.repeating = self._radio.tx.powered, False, False
        for start in range(0, len(zeros), BATCH_SAMPLES):
            chunk = zeros[start : start + BATCH_SAMPLES]
            chunk[:] = self._air.render_samples(self._radio, first + start, len(chunk))
        self._radio.tx.powered, self.repeating = was_powered, True
