"""The frame format: 28 OFDM symbols of 128 + 16 samples, then an idle gap that absorbs clock drift.

A *grid* holds a frame's symbols on its 96 tones, +-2..49. Each symbol has six null tones, which measure noise and
interference. The other 90 carry payload, or the transmitters' pilots in interleaved combs.

Every cell is rotated by a known angle that depends on the frame number. This scrambling makes a slip of any length
detectable, and prevents regular payloads from producing peaks.
"""

from functools import cache

import numpy as np

from hil.arrays import Complexes, Floats, Ints
from hil.radios.streams import BLOCK_SAMPLES

FRAME_SAMPLES = BLOCK_SAMPLES
FFT_SAMPLES = 128
MARGIN_SAMPLES = 8
"""The cyclic extension on each side of a symbol."""
SYMBOL_SAMPLES = FFT_SAMPLES + 2 * MARGIN_SAMPLES
SYMBOL_COUNT = 28

TONES = np.r_[-49:-1, 2:50]
TONE_RAD = (2 * np.pi * TONES / FFT_SAMPLES).astype(np.float32)
"""The rotation of each tone for one sample of delay."""
SYMBOL_CENTRES = SYMBOL_SAMPLES * (np.arange(SYMBOL_COUNT) + 0.5)
FRAME_CENTRE = SYMBOL_SAMPLES * SYMBOL_COUNT / 2

ALL_SYMBOLS = np.arange(SYMBOL_COUNT)
PILOT_SYMBOLS = np.array([0, 14, 27])
PAYLOAD_SYMBOLS = np.setdiff1d(ALL_SYMBOLS, PILOT_SYMBOLS)
SILENT_SYMBOL = 7
SOUNDING_SYMBOLS = np.delete(ALL_SYMBOLS, SILENT_SYMBOL)
"""A sounding frame consists of pilots, except for `SILENT_SYMBOL`, which measures the receiver's noise."""
NOISE_SYMBOLS = np.setdiff1d(ALL_SYMBOLS, PILOT_SYMBOLS[:, None] + [-1, 0, 1])
"""The symbols of an idle frame that contain no echo of the bench's own pilots."""

NULL_MASK = (np.arange(len(TONES)) + 5 * ALL_SYMBOLS[:, None]) % 16 == 0
"""(symbols, tones). The image of a null tone is never a null tone, so I/Q imbalance is measured as noise."""
ACTIVE_TONE_COUNT = int((~NULL_MASK[0]).sum())
PAYLOAD_CELLS = np.flatnonzero(~NULL_MASK & np.isin(ALL_SYMBOLS, PAYLOAD_SYMBOLS)[:, None])
"""The indices of the payload cells in the flattened grid."""
FRAME_CAPACITY = len(PAYLOAD_CELLS)

EQUALIZER_POWER_BUDGET = FFT_SAMPLES / ACTIVE_TONE_COUNT
"""The equalizer's maximum power gain. A symbol at `max_power` has the spectral density of a full-band signal, so the
unused bins leave this factor available."""

_SIDE_TONE_COUNT = len(TONES) // 2
_NEGATIVE_BINS, _POSITIVE_BINS = (slice(side[0], side[-1] + 1) for side in np.split(TONES % FFT_SAMPLES, 2))
_SCRAMBLING_PERIOD = 65_521
_SCRAMBLING_STEP = 2_693


def compute_frame_time_s(frame_number: int, sample_offset: float, sample_rate_hz: float) -> float:
    """Return the receiver's time at `sample_offset` samples after the start of frame `frame_number`."""
    return (frame_number * FRAME_SAMPLES + sample_offset) / sample_rate_hz


def compute_angles_rad(values: Complexes) -> Floats:
    """Return `np.angle(values)`, without the argument checks that dominate its cost for one frame's values."""
    return np.asarray(np.arctan2(values.imag, values.real))


def compute_phasors(angle_rad: Floats) -> Complexes:
    """Return `exp(1j * angle_rad)` in single precision, ten times as fast as `np.exp`."""
    angle_rad = angle_rad.astype(np.float32, copy=False)
    result = np.empty(angle_rad.shape, dtype=np.complex64)
    np.cos(angle_rad, out=result.real)
    np.sin(angle_rad, out=result.imag)
    return result


@cache
def _get_scrambling_windows() -> Complexes:
    # Recordings depend on these values, and only a bit generator's raw output is stable across NumPy versions.
    quadrants = np.random.PCG64(0).random_raw(_SCRAMBLING_PERIOD + NULL_MASK.size) % 4
    windows = np.lib.stride_tricks.sliding_window_view(compute_phasors(np.pi / 2 * (quadrants + 0.5)), NULL_MASK.size)
    return np.asarray(windows.reshape(-1, *NULL_MASK.shape, copy=False))


def get_scrambling(frame_numbers: Ints | int) -> Complexes:
    """Return the unit-magnitude scrambling factors of `frame_numbers`: (...) -> (..., symbols, tones)."""
    return np.asarray(_get_scrambling_windows()[frame_numbers * _SCRAMBLING_STEP % _SCRAMBLING_PERIOD])


def get_pilots(transmitter_count: int, frame_numbers: Ints | int, symbol_indices: Ints = PILOT_SYMBOLS) -> Floats:
    """Return the unscrambled pilots of `frame_numbers`: (...) -> (..., transmitter_count, symbol_indices, tones)."""
    return get_combs(transmitter_count)[get_comb_indices(transmitter_count, frame_numbers)[..., None], symbol_indices]


def get_complex_pilots(transmitter_count: int, frame_number: int, *, is_sounding: bool = False) -> Complexes:
    """Return `get_pilots` for one frame's `SOUNDING_SYMBOLS` or `PILOT_SYMBOLS`, as a read-only complex view."""
    first_index = frame_number % transmitter_count
    return _get_repeated_combs(transmitter_count, is_sounding)[first_index : first_index + transmitter_count]


@cache
def _get_repeated_combs(transmitter_count: int, is_sounding: bool) -> Complexes:
    """Return the pilots of frame 0 twice in a row. Each later frame rotates the combs by one more transmitter."""
    pilots = get_pilots(transmitter_count, 0, SOUNDING_SYMBOLS if is_sounding else PILOT_SYMBOLS)
    repeated_pilots = np.concatenate([pilots, pilots], dtype=np.complex64)
    repeated_pilots.flags.writeable = False
    return repeated_pilots


@cache
def get_combs(transmitter_count: int) -> Floats:
    """Return the pilot combs' amplitudes, each with the power of a full symbol: (transmitter_count, symbols, tones)."""
    comb_indices = (np.cumsum(~NULL_MASK, axis=1) + ALL_SYMBOLS[:, None]) % transmitter_count
    comb_amplitudes = np.sqrt(transmitter_count) * (
        (comb_indices == np.arange(transmitter_count)[:, None, None]) & ~NULL_MASK
    )
    return np.asarray(
        comb_amplitudes,
        dtype=np.float32,
    )


def get_comb_indices(transmitter_count: int, frame_numbers: Ints | int) -> Ints:
    """Return each transmitter's comb index in `frame_numbers`: (...) -> (..., transmitter_count)."""
    rotated_indices = (np.arange(transmitter_count) + np.asarray(frame_numbers)[..., None]) % transmitter_count
    return np.asarray(rotated_indices)


def modulate(grids: Complexes) -> Complexes:
    """Apply the IFFT and add the cyclic extension: (..., tones) -> (..., SYMBOL_SAMPLES)."""
    bins = np.zeros((*grids.shape[:-1], FFT_SAMPLES), dtype=np.complex64)
    bins[..., _NEGATIVE_BINS], bins[..., _POSITIVE_BINS] = grids[..., :_SIDE_TONE_COUNT], grids[..., _SIDE_TONE_COUNT:]
    samples = np.empty((*grids.shape[:-1], SYMBOL_SAMPLES), dtype=np.complex64)
    symbol_samples = np.fft.ifft(bins, norm="ortho", out=samples[..., MARGIN_SAMPLES:-MARGIN_SAMPLES])
    samples[..., :MARGIN_SAMPLES] = symbol_samples[..., -MARGIN_SAMPLES:]
    samples[..., -MARGIN_SAMPLES:] = symbol_samples[..., :MARGIN_SAMPLES]
    return samples


def compute_spectra(samples: Complexes) -> Complexes:
    """Return all FFT bins of received frames: (..., samples) -> (..., symbols, bins)."""
    extended_symbols = samples[..., : SYMBOL_COUNT * SYMBOL_SAMPLES].reshape(
        *samples.shape[:-1], SYMBOL_COUNT, SYMBOL_SAMPLES
    )
    return np.fft.fft(extended_symbols[..., MARGIN_SAMPLES:-MARGIN_SAMPLES], norm="ortho")


def unscramble(bins: Complexes, frame_numbers: Ints | int) -> Complexes:
    """Select the tones and remove the scrambling of `frame_numbers`: (..., symbols, bins) -> (..., symbols, tones)."""
    grids = np.asarray(bins.take(TONES, axis=-1))
    grids *= get_scrambling(frame_numbers).conj()
    return grids


def demodulate(samples: Complexes, frame_numbers: Ints | int) -> Complexes:
    """Return the unscrambled grids of received frames: (..., samples) -> (..., symbols, tones)."""
    return unscramble(compute_spectra(samples), frame_numbers)
