"""Occupancy of the channels of a band, estimated from a receiver's samples.

A *channel* is as wide as the sample rate, and has 16 *sub-bands*. It is captured twice, with the LO an eighth of its
width below and above its centre. So every sub-band is captured inside the receiver's passband and away from DC.
A *cell* is one sub-band for 128 samples.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import fft, ndimage, signal

from hil.arrays import POWER_EPSILON, Complexes, Floats, Numbers, to_decibels
from hil.serialization import stored_keys

FFT_SIZE, SUB_BAND_COUNT, CAPTURED_SUB_BAND_COUNT = 128, 16, 12
LO_OFFSETS = (-1 / 8, 1 / 8)
"""The LO's offsets from a channel's centre, as fractions of the channel's width."""
BUSY_THRESHOLD = 8.0
"""A cell is busy above this multiple of the noise floor, 9 dB. Noise alone exceeds it in about one cell in a million.
"""
NOISE_SEED_QUANTILE = 0.005
MIN_QUIET_SLICES = 8
"""The search for quiet slices starts with this fraction of the slices, and with at least this many."""
QUIET_THRESHOLD = 1.6
"""A slice is quiet below this multiple of the quiet slices' mean level: three standard deviations of noise."""
NOISE_SPREAD = 2.5
"""Over n slices, the mean noise of two sub-bands differs by less than this over sqrt(n): five standard errors."""
MAX_IMAGE_RATIO = 10 ** (-20 / 10)
MAX_DISTORTION_RATIO = 10 ** (-27 / 10)
"""Assumed upper limits on the receiver's I/Q image and on its wideband distortion, relative to the signal's power."""
BUSY_DUTY_CYCLE = 0.002
"""A channel is busy above this duty cycle. The beacons of one Wi-Fi access point have five times this duty cycle."""
SPECTRAL_LEAKAGE_RATIO = 10 ** (-23 / 10)
"""Power below this fraction of a nearby sub-band's is spectral leakage from a burst's edges, and not a signal."""
FULL_SCALE = 0.995
MAX_SUGGESTIONS = 3

_WINDOW = signal.windows.blackmanharris(FFT_SIZE, sym=False).astype(np.float32)
_WINDOW /= np.linalg.norm(_WINDOW)
_CAPTURED_BINS = np.arange(
    -CAPTURED_SUB_BAND_COUNT // 2 * FFT_SIZE // SUB_BAND_COUNT,
    CAPTURED_SUB_BAND_COUNT // 2 * FFT_SIZE // SUB_BAND_COUNT,
)
_NON_DC_MASK = (np.abs(_CAPTURED_BINS) > 1).reshape(CAPTURED_SUB_BAND_COUNT, -1)


@dataclass(frozen=True)
class Capture:
    """The spectrogram of one capture.

    Powers are relative to full scale, and are those of a signal of the same spectral density over the whole channel.
    """

    cell_powers: Floats
    """(time slices, captured sub-bands)."""
    noise_floor: float
    """The mean noise power: that of the weakest sub-bands between bursts."""
    clipped: bool

    @classmethod
    def from_samples(cls, samples: Complexes) -> Capture:
        """Compute the spectrogram of `samples`, whose length is a multiple of `FFT_SIZE`, minus receiver distortion."""
        slices = samples.reshape(-1, FFT_SIZE)
        powers = np.abs(fft.fft((slices - _estimate_dc_offset(slices)) * _WINDOW)) ** 2
        noise_floor = estimate_noise_floor(_average_sub_bands(powers[:, _CAPTURED_BINS]))
        distortion = MAX_IMAGE_RATIO * powers[:, -_CAPTURED_BINS] + MAX_DISTORTION_RATIO * powers.mean(
            -1, keepdims=True
        )
        cells = _average_sub_bands((powers[:, _CAPTURED_BINS] - distortion).clip(0))
        return cls(cells, noise_floor, bool(np.abs(samples.view(samples.real.dtype)).max() >= FULL_SCALE))


def _estimate_dc_offset(slices: Complexes) -> complex:
    """Return the inverse-variance weighted mean of (slice_count, FFT_SIZE) samples, which bursts do not bias."""
    variances = slices.var(axis=1).astype(float)
    weights = np.divide(1, variances, out=np.full_like(variances, POWER_EPSILON), where=variances > 0)
    return complex(np.average(slices.mean(axis=1), weights=weights))


def estimate_noise_floor(cell_powers: Floats) -> float:
    """Return the mean noise power of (slice_count, sub_band_count) cells, excluding signals in time and in frequency.

    The set of quiet slices grows from the weakest ones until no further slice is below `QUIET_THRESHOLD` times its mean
    level, which excludes bursts. Only the weakest sub-bands count, which excludes continuous signals. A slice's level
    is the geometric mean of its cells, which a strong narrowband signal does not dominate.
    """
    cell_powers = cell_powers[cell_powers.any(axis=1)]  # A slice of zeros is a dropout, not a noise measurement.
    if not len(cell_powers):
        return POWER_EPSILON
    levels = np.exp(np.log(cell_powers + POWER_EPSILON).mean(axis=1, dtype=float))
    sorted_levels = np.sort(levels)
    thresholds = QUIET_THRESHOLD * sorted_levels.cumsum() / np.arange(1, len(levels) + 1)
    is_boundary = np.append(sorted_levels[1:] > thresholds[:-1], True)
    seed_index = min(max(int(NOISE_SEED_QUANTILE * len(levels)), MIN_QUIET_SLICES), len(levels)) - 1
    threshold = thresholds[seed_index + is_boundary[seed_index:].argmax()]
    quiet_cells = cell_powers[levels <= threshold]
    sub_band_means = quiet_cells.mean(axis=0)
    max_noise_mean = sub_band_means.min() * (1 + NOISE_SPREAD / len(quiet_cells) ** 0.5)
    return float(sub_band_means[sub_band_means <= max_noise_mean].mean()) + POWER_EPSILON


def _average_sub_bands(powers: Floats) -> Floats:
    """Average bin powers within each sub-band, excluding the bins around DC: (slices, bins) -> (slices, sub-bands)."""
    weights = (_NON_DC_MASK / _NON_DC_MASK.sum(-1, keepdims=True)).astype(np.float32)
    sub_band_powers = powers.reshape(len(powers), *weights.shape)
    mean_powers = np.vecdot(sub_band_powers, weights)
    return np.asarray(mean_powers)


@stored_keys(carrier_hz="carrier_hz", duty_cycle="duty_cycle", mean_dbfs="mean_dbfs", clipped="clipped")
@dataclass(frozen=True)
class Channel:
    carrier_hz: float
    duty_cycle: float
    """The fraction of the time in which any of its sub-bands is busy."""
    mean_dbfs: float
    clipped: bool


@stored_keys(from_hz="from_hz", to_hz="to_hz", duty_cycle="duty_cycle", level_dbfs="level_dbfs")
@dataclass(frozen=True)
class Signal:
    """A contiguous range of busy sub-bands. Overlapping or adjacent signals count as one."""

    from_hz: float
    to_hz: float
    duty_cycle: float
    """The fraction of the time in which any of its sub-bands is busy: the median over the captures that cover it."""
    level_dbfs: float
    """Its power while it is active, in the channel where it is strongest."""


@dataclass(frozen=True)
class Occupancy:
    noise_dbfs: float
    """The noise power in the width of one channel."""
    channels: list[Channel]
    signals: list[Signal]
    suggested_hz: list[float]
    """The suggested carriers, with the best one first."""
    frequencies_hz: Floats
    """The centres of all sub-bands. The next three arrays have one value for each."""
    duty_cycles: Floats
    mean_dbfs: Floats
    peak_dbfs: Floats


def compute_occupancy(carriers_hz: Floats, width_hz: float, captures: Sequence[Sequence[Capture]]) -> Occupancy:
    """Return the occupancy of adjacent channels.

    Args:
        carriers_hz: The channels' centres in ascending order, (channels,).
        width_hz: The width of one channel, which is the sample rate.
        captures: For each channel, one capture for each of `LO_OFFSETS`.
    """
    noise_floor = float(
        np.quantile([capture.noise_floor for pair in captures for capture in pair], 0.1, method="lower")
    )
    channels: list[Channel] = []
    channel_statistics, busy_masks = [], {}
    for carrier_hz, pair in zip(carriers_hz.tolist(), captures, strict=True):
        # For each capture and sub-band: the duty cycle, the mean and the peak power, and the mean of the busy cells.
        statistics = np.full((len(pair), 4, SUB_BAND_COUNT), np.nan)
        pair_masks = [capture.cell_powers > BUSY_THRESHOLD * noise_floor for capture in pair]
        for capture_statistics, start_index, capture, busy_mask in zip(
            statistics, (0, SUB_BAND_COUNT - CAPTURED_SUB_BAND_COUNT), pair, pair_masks, strict=True
        ):
            cells, busy_masks[SUB_BAND_COUNT * len(channels) + start_index] = capture.cell_powers, busy_mask
            capture_statistics[:, start_index : start_index + CAPTURED_SUB_BAND_COUNT] = (
                busy_mask.mean(0),
                cells.mean(0),
                cells.max(0),
                (cells * busy_mask).mean(0),
            )
        channel_statistics.append(np.nanmax(statistics, axis=0))
        duty_cycle = max(float(busy_mask.any(-1).mean()) for busy_mask in pair_masks)
        clipped = any(capture.clipped for capture in pair)
        channels.append(Channel(carrier_hz, duty_cycle, float(to_decibels(channel_statistics[-1][1].mean())), clipped))
    duty_cycles, means, peaks, busy_means = np.hstack(channel_statistics)
    edges_hz = carriers_hz[0] + width_hz * (np.arange(len(means) + 1) / SUB_BAND_COUNT - 0.5)
    signals, local_maxima = [], ndimage.maximum_filter1d(busy_means, 2 * SUB_BAND_COUNT + 1)
    for start_index, stop_index in find_runs(
        (duty_cycles > BUSY_DUTY_CYCLE) & (busy_means > SPECTRAL_LEAKAGE_RATIO * local_maxima)
    ):
        level = np.convolve(
            busy_means[start_index:stop_index] / duty_cycles[start_index:stop_index],
            np.full(SUB_BAND_COUNT, 1 / SUB_BAND_COUNT),
        ).max()
        duty_cycle = _compute_duty_cycle(busy_masks, start_index, stop_index)
        signals.append(
            Signal(float(edges_hz[start_index]), float(edges_hz[stop_index]), duty_cycle, float(to_decibels(level)))
        )
    return Occupancy(
        noise_dbfs=float(to_decibels(noise_floor)),
        channels=channels,
        signals=signals,
        suggested_hz=_suggest_carriers(channels, float(to_decibels(noise_floor))),
        frequencies_hz=(edges_hz[1:] + edges_hz[:-1]) / 2,
        duty_cycles=duty_cycles,
        mean_dbfs=to_decibels(means),
        peak_dbfs=to_decibels(peaks),
    )


def _compute_duty_cycle(busy_masks: dict[int, Numbers], start_index: int, stop_index: int) -> float:
    """Return the duty cycle of a range of sub-bands. A capture's mask is keyed by the index of its first sub-band."""
    overlaps = [
        mask[:, max(start_index - offset, 0) : max(stop_index - offset, 0)] for offset, mask in busy_masks.items()
    ]
    max_width = max(overlap.shape[1] for overlap in overlaps)
    return float(np.median([overlap.any(axis=1).mean() for overlap in overlaps if overlap.shape[1] > max_width / 2]))


def find_runs(flags: Numbers) -> list[tuple[int, int]]:
    """Return the start index and the exclusive stop index of each run of true values in `flags`."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def _suggest_carriers(channels: list[Channel], noise_dbfs: float) -> list[float]:
    """Return the carriers of the free channels that are furthest from busy ones, the band's edges and each other.

    A channel whose mean power is 3 dB above `noise_dbfs` is not free. If none is free, return only the least busy one.
    """
    free_mask = np.array(
        [channel.duty_cycle <= BUSY_DUTY_CYCLE and channel.mean_dbfs < noise_dbfs + 3 for channel in channels]
    )
    if not free_mask.any():
        return [min(channels, key=lambda channel: (channel.duty_cycle, channel.mean_dbfs)).carrier_hz]
    suggested_hz: list[float] = []
    while free_mask.any() and len(suggested_hz) < MAX_SUGGESTIONS:
        start_index, stop_index = max(find_runs(free_mask), key=lambda run: run[1] - run[0])
        free_mask[middle_index := (start_index + stop_index - 1) // 2] = False
        suggested_hz.append(channels[middle_index].carrier_hz)
    return suggested_hz
