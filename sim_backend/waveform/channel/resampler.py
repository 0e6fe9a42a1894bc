"""Resampling of the transmitters' signals at a receiver's sample times.

Two crystals differ by parts per million, so over a short *hop* the delay between them is nearly constant. Each hop
is filtered by overlap-save, with its own fractional delay and the paths' response.
"""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hil.arrays import Complexes, Floats, Ints
from sim_backend.waveform.hardware.radio import TransmitChain, apply_modulators, read_playback

HALF_TAPS = 16
KAISER_BETA = 7.0
"""With 32 taps, a delay is exact to -65 dB up to 0.43 of the sample rate."""

FRACTION_COUNT = 1024

MAX_DELAY_CHANGE = 0.011
"""The maximum change of the delay within a hop, in samples. A signal across 0.78 of the band is then exact to -46 dB.
"""

MAX_SKEW = 500e-6
"""Rates that differ by more than this are converted sample by sample."""


@cache
def _get_kernels() -> Floats:
    """Return the interpolation kernels. Row i weights samples `1 - HALF_TAPS .. HALF_TAPS` for `i / FRACTION_COUNT`."""
    distance = np.arange(1 - HALF_TAPS, HALF_TAPS + 1) - np.arange(FRACTION_COUNT)[:, None] / FRACTION_COUNT
    kernels = np.sinc(distance) * np.i0(KAISER_BETA * np.sqrt(1 - (distance / HALF_TAPS) ** 2))
    return np.asarray(kernels / kernels.sum(axis=1, keepdims=True), dtype=np.float32)


@cache
def _get_kernel_spectra(window: int) -> Complexes:
    phase_cycles = np.arange(1 - HALF_TAPS, HALF_TAPS + 1)[:, None] * np.fft.fftfreq(window)
    kernel_spectra = _get_kernels() @ np.exp(2j * np.pi * phase_cycles)
    return np.asarray(kernel_spectra, dtype=np.complex64)


def _split_positions(positions: Floats) -> tuple[Ints, Ints]:
    return np.divmod(np.rint(positions * FRACTION_COUNT).astype(np.int64), FRACTION_COUNT)


def compute_hop_and_window(skew: float, margin: int) -> tuple[int, int]:
    """Return the hop length and the FFT length for rates that differ by the fraction `skew`.

    At least `margin` samples are discarded at each end of a transform.
    """
    window = 1 << (10 * margin).bit_length()
    if skew * (window - 2 * margin) > MAX_DELAY_CHANGE:
        window //= 2
    hop = window - 2 * margin
    return (hop if skew * hop <= MAX_DELAY_CHANGE else int(MAX_DELAY_CHANGE / skew)), window


def resample_hops(sources: Sequence[TransmitChain], starts: Floats, hop: int, responses: Complexes) -> Complexes:
    """Return each filtered signal at positions `starts[k, i] + 0 .. hop - 1`: (transmitters, hops, hop).

    `responses` are the filters' frequency responses: (transmitters, window).
    """
    window = responses.shape[1]
    margin = (window - hop) // 2
    integer_part, fraction = _split_positions(starts)
    offsets = integer_part - integer_part[:, :1]
    start_positions = [start_position - margin for start_position in integer_part[:, 0].tolist()]
    samples = read_playback(sources, start_positions, max(offsets[:, -1].tolist()) + window + 1)
    offsets += np.arange(0, samples.size, samples.shape[1])[:, None]
    filtered_indices, result_indices = _deduplicate_silent_hops(samples, offsets, window)
    sliding_windows: Complexes = np.ndarray((samples.size - window + 1, window), np.complex64, samples, strides=(8, 8))
    windows = sliding_windows[offsets.take(filtered_indices, axis=1)]
    apply_modulators(sources, windows.reshape(len(sources), -1, copy=False))
    # Without a scale factor NumPy would transform in double precision, at twice the cost.
    np.fft.fft(windows, norm="ortho", out=windows)
    windows *= _get_kernel_spectra(window).take(fraction.take(filtered_indices, axis=1), axis=0)
    windows *= responses[:, None]
    np.fft.ifft(windows, norm="ortho", out=windows)
    return windows[np.arange(len(sources))[:, None], result_indices, margin : margin + hop]


def _deduplicate_silent_hops(samples: Complexes, offsets: Ints, window: int) -> tuple[Ints, Ints]:
    """Return the indices of the hops to filter, and for every hop the index of its result among those.

    A hop in which all transmitters' `samples` are zero holds only their constant carrier leakage, at any delay. All
    such hops therefore share the result of the first. In a frame of pilots, they are three quarters of the hops.

    Args:
        samples: The DAC inputs, (transmitters, samples).
        offsets: The start of each hop's window in the flattened `samples`, (transmitters, hops).
        window: The length of a window.
    """
    bounds = (offsets[:, :, None] + (0, window)).ravel()
    max_words = np.maximum.reduceat(samples.view(np.uint64).ravel(), bounds)[::2]
    active_mask = max_words.reshape(offsets.shape).any(axis=0)
    first_silent_index = active_mask.argmin()
    active_mask[first_silent_index] = True
    return active_mask.nonzero()[0], np.where(active_mask, active_mask.cumsum() - 1, first_silent_index)


def resample_at_positions(
    sources: Sequence[TransmitChain], positions: Floats, margin: int, compute_responses: Callable[[int], Complexes]
) -> Complexes:
    """Return each filtered signal at arbitrary ascending `positions`: (transmitters, samples).

    `compute_responses(window)` returns the filters' frequency responses of that length. Their impulse responses must
    decay within `margin` samples.
    """
    integer_part, fraction = _split_positions(positions)
    offsets = integer_part - integer_part[:, :1]
    count = int(offsets.max()) + 2 * (margin + HALF_TAPS)
    window = 1 << count.bit_length()
    samples = read_playback(sources, (integer_part[:, 0] + 1 - margin - HALF_TAPS).tolist(), count)
    apply_modulators(sources, samples)
    filtered_samples = np.fft.ifft(np.fft.fft(samples, window, norm="ortho") * compute_responses(window), norm="ortho")[
        :, margin:
    ]
    neighbours = sliding_window_view(filtered_samples, 2 * HALF_TAPS, axis=1)[np.arange(len(samples))[:, None], offsets]
    selected_kernels = _get_kernels()[fraction]
    resampled = np.einsum("knt,knt->kn", neighbours, selected_kernels)
    return np.asarray(resampled)
