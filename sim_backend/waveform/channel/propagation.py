"""The transmitters' signals, converted to one receiver's sample clock and LO."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial

import numpy as np

from hil.arrays import Complexes, Floats
from sim_backend.waveform.channel.resampler import (
    HALF_TAPS,
    MAX_SKEW,
    compute_hop_and_window,
    resample_at_positions,
    resample_hops,
)
from sim_backend.waveform.hardware.noise import compute_phasors
from sim_backend.waveform.hardware.oscillators import Oscillators
from sim_backend.waveform.hardware.radio import ReceiveChain, TransmitChain

BATCH_SAMPLES = 1 << 15
"""The number of samples filtered at once, summed over transmitters. A larger batch would not fit in the CPU cache."""

TRANSITION_WIDTH = 0.1
"""The width of the transition band of a receiver's filter, as a fraction of its sample rate."""


@lru_cache(maxsize=16)
def _compute_path_spectra(delays: tuple[float, ...], window: int) -> Complexes:
    """Return the frequency responses of `delays`, which are in samples: (paths, window)."""
    return compute_phasors(-2 * np.pi * np.outer(delays, np.fft.fftfreq(window)))


class Propagation:
    """Renders transmitters together, because the number of NumPy calls dominates the cost of short spans."""

    def __init__(self, clocks: Oscillators, delays_s: Sequence[float]) -> None:
        self._clocks = clocks
        self._delays_s = delays_s

    def group_sources(self, sources: Sequence[TransmitChain], sink: ReceiveChain) -> list[list[TransmitChain]]:
        """Return the `sources` whose bands overlap that of `sink`, grouped by sample rate and by whether they are idle.

        An idle source emits only carrier leakage.
        """
        groups: dict[tuple[float, bool], list[TransmitChain]] = {}
        for source in sources:
            separation_hz = abs(source.carrier_hz - sink.carrier_hz)
            if source.powered and sink.powered and separation_hz < source.rate_hz / 2 + sink.rate_hz:
                groups.setdefault((source.rate_hz, source.playback.is_idle), []).append(source)
        return list(groups.values())

    def generate_arrivals(
        self, sources: Sequence[TransmitChain], sink: ReceiveChain, start_position: int, count: int, gains: Complexes
    ) -> Iterator[Complexes]:
        """Yield the samples that `sink` receives from consecutive batches of `sources`: (batch, at least `count`).

        Args:
            sources: One group from `group_sources`.
            sink: The receiving chain.
            start_position: The position of the first sample, on the sample clock of `sink`.
            count: The number of samples required.
            gains: The path gains, (sources, paths).
        """
        clocks, rate_hz = self._clocks, sources[0].rate_hz
        ratio = rate_hz / sink.rate_hz
        skews = [
            ratio
            * (1 + clocks.get_frequency_offset(source.radio_index))
            / (1 + clocks.get_frequency_offset(sink.radio_index))
            - 1
            for source in sources
        ]
        has_similar_rate = (skew := max(map(abs, skews))) < MAX_SKEW
        margin = self._compute_margin(rate_hz)
        hop, window = compute_hop_and_window(skew * has_similar_rate, margin)

        # Only each source's time relative to the sink's matters. It is evaluated at the edges of the hops.
        sink_s = (
            np.arange(start_position, start_position + count + hop, hop) - (sink.tick_offset + 0.5)
        ) / sink.rate_hz
        true_s = clocks.time_s + (sink_s - clocks.get_local_time_s(sink.radio_index)) / (
            1 + clocks.get_frequency_offset(sink.radio_index)
        )
        errors_s = clocks.compute_errors_s(true_s)
        time_offsets_s = errors_s[[source.radio_index for source in sources]] - errors_s[sink.radio_index]
        carriers_hz, angles_rad, tick_offsets = np.array(
            [(source.carrier_hz, source.angle_rad - sink.angle_rad, source.tick_offset) for source in sources]
        ).T[:, :, None]
        positions = (sink_s + time_offsets_s) * rate_hz + tick_offsets
        phase_cycles = (carriers_hz - sink.carrier_hz) * sink_s + carriers_hz * time_offsets_s
        shifts = (phase_cycles[:, -1:] - phase_cycles[:, :1]) / (hop * (len(sink_s) - 1))
        hop_centres = (positions[:, 1:] + positions[:, :-1]) / 2
        hop_offsets = np.arange((1 - hop) / 2, hop / 2)
        rotations = compute_phasors(2 * np.pi * shifts * hop_offsets)[:, None]
        hop_phasors = compute_phasors(np.pi * ((phase_cycles[:, 1:] + phase_cycles[:, :-1]) % 2) + angles_rad)

        batch_size = max(BATCH_SAMPLES // count, 1)
        for first_index in range(0, len(sources), batch_size):
            batch = slice(first_index, first_index + batch_size)
            compute_responses = partial(self._compute_responses, gains[batch], rate_hz, ratio, shifts[batch])
            if sources[0].playback.is_idle:
                leakage = np.array([[source.leakage] for source in sources[batch]], np.complex64) * compute_responses(1)
                hops: Complexes = np.full((len(leakage), hop_centres.shape[1], hop), leakage[:, None])
            elif has_similar_rate:
                hop_starts = hop_centres[batch] + (hop_offsets[0] - margin)
                hops = resample_hops(sources[batch], hop_starts, hop, compute_responses(window))
            else:
                filter_margin = margin + math.ceil(2 * ratio / TRANSITION_WIDTH)
                sample_offsets = (1 + np.array(skews[batch]))[:, None, None] * hop_offsets - (margin + filter_margin)
                sample_positions = hop_centres[batch, :, None] + sample_offsets
                hops = resample_at_positions(
                    sources[batch],
                    sample_positions.reshape(len(sample_positions), -1),
                    filter_margin,
                    compute_responses,
                ).reshape(sample_positions.shape)
            hops *= rotations[batch]
            hops *= hop_phasors[batch, :, None]
            yield hops.reshape(len(hops), -1)

    def _compute_margin(self, rate_hz: float) -> int:
        """Return the delay from the queue to the antenna in samples, which keeps every filter causal."""
        return HALF_TAPS + 4 + math.ceil(max(self._delays_s) * rate_hz)

    def _compute_responses(
        self, gains: Complexes, rate_hz: float, ratio: float, shifts: Floats, window: int
    ) -> Complexes:
        """Return the frequency responses of the paths and the receiver's filter, at the sources' rate: (sources,
        window).
        """
        delays = tuple(delay_s * rate_hz for delay_s in self._delays_s)
        spectra = gains.astype(np.complex64) @ _compute_path_spectra(delays, window)
        if ratio != 1 or max(map(abs, shifts.ravel().tolist())) > TRANSITION_WIDTH:
            transition_fraction = np.clip(
                (np.abs(np.fft.fftfreq(window) * ratio + shifts) - 0.5) / TRANSITION_WIDTH, 0, 1
            )
            spectra *= np.cos(np.pi / 2 * transition_fraction) ** 2
        return np.asarray(spectra)
