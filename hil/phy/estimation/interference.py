"""Detecting interference in OFDM symbols, and distinguishing it from clipping by the bench's own signal.

The bench transmits nothing on a symbol's six null tones or on the 29 out-of-band bins. A mirror switch or a gain change
leaves them empty, whereas Wi-Fi, which is wider than the bench's band, occupies all of them.
"""

from dataclasses import dataclass, field

import numpy as np

from hil.arrays import POWER_EPSILON, Complexes, Floats, Numbers, compute_power
from hil.phy.waveform import frame
from hil.phy.waveform.frame import FFT_SAMPLES, PILOT_SYMBOLS, SYMBOL_COUNT, TONES
from hil.serialization import stored_keys

INTERFERENCE_THRESHOLD = 4.0
"""A symbol has interference if the level of its unused bins is this multiple of the baseline. The median of 35 noise
bins has a relative standard deviation of 24%, so the threshold is nine standard deviations away."""
SELF_DISTORTION_FRACTION = 1e-3
"""The fraction of a symbol's own power that may leak into its unused bins, as with 1.8 degrees of phase jitter."""
BASELINE_QUANTILE = 0.2
"""The quantile that defines the baseline level. Interference is detectable if its duty cycle is below 80%."""
HISTORY_FRAMES = 64
"""Interference that lasts longer than this (0.25 s at 1 MS/s) becomes the baseline level."""
NARROWBAND_THRESHOLD = 10.0
"""Peak-power ratio that indicates a narrowband interferer. The strongest of 90 Gaussian cells has about five times
their mean power. With real-valued cells it reaches ten times that in under one symbol in 100 million."""

FULL_SCALE = 0.995
MIN_CLIPPED_COUNT = 3
"""Fewer I and Q values than this at full scale do not corrupt a frame."""
MIN_CLIPPING_POWER = 0.1
"""A Gaussian signal at -10 dBFS reaches full scale in one value of 130,000, so a weaker symbol does not clip by itself.
"""
WIDEBAND_THRESHOLD = 0.35
"""Threshold on the ratio of the unused bins' level to the tones'. The ratio is 1 for a wideband interferer, and about
0.13 for the bench's signal clipped to a square wave, because a hard limiter keeps pi/4 of the power in the signal."""

_MEDIAN_TO_MEAN_RATIO = np.float32(np.log(2))
"""Of the power of complex Gaussian noise, which is exponentially distributed."""
_MEAN_WEIGHTS = np.full(FFT_SAMPLES, 1 / FFT_SAMPLES, dtype=np.float32)
_OUT_OF_BAND_BINS = np.arange(TONES[-1] + 1, FFT_SAMPLES + TONES[0])
_UNUSED_BINS = np.array(
    [
        row * FFT_SAMPLES + np.r_[TONES[null_mask] % FFT_SAMPLES, _OUT_OF_BAND_BINS]
        for row, null_mask in enumerate(frame.NULL_MASK)
    ]
)


@dataclass(frozen=True)
class FrameQuality:
    """The interference and clipping in one frame. Arrays are (symbols,)."""

    noise_powers: Floats
    """The noise power in each symbol's unused bins. It is insensitive to a narrowband interferer."""
    interference_mask: Numbers
    peak: float
    """The highest I or Q value in the symbols without interference."""
    is_overdriven: bool
    """Whether the bench's own signal clipped the receiver."""
    is_clipped: bool
    """Whether clipping corrupted the whole frame: by the bench's signal, or by an interferer in most symbols."""


@stored_keys(noise_powers="levels")
@dataclass
class InterferenceDetector:
    """Compares frames with the recent noise levels of pilot symbols, in which the bench's own distortion is highest."""

    noise_powers: Floats = field(default_factory=lambda: np.empty(0, dtype=np.float32))

    @property
    def baseline_power(self) -> float:
        return float(_compute_quantile(self.noise_powers, BASELINE_QUANTILE))

    def assess_frame(self, samples: Complexes, spectra: Complexes) -> FrameQuality:
        """Update the baseline from one frame, and return its interference and clipping.

        Args:
            samples: The frame's raw ADC samples, (FRAME_SAMPLES,).
            spectra: Its `frame.compute_spectra`, (symbols, bins).
        """
        powers = compute_power(spectra)
        noise_powers = _compute_quantile(powers.take(_UNUSED_BINS), 0.5) / _MEDIAN_TO_MEAN_RATIO + POWER_EPSILON
        total_powers = powers.dot(_MEAN_WEIGHTS)
        self.noise_powers = np.concatenate([self.noise_powers, noise_powers[PILOT_SYMBOLS]])[
            -HISTORY_FRAMES * len(PILOT_SYMBOLS) :
        ]
        interference_mask = (
            noise_powers > INTERFERENCE_THRESHOLD * self.baseline_power + SELF_DISTORTION_FRACTION * total_powers
        )
        values = np.abs(samples[: SYMBOL_COUNT * frame.SYMBOL_SAMPLES].view(np.float32)).reshape(SYMBOL_COUNT, -1)
        peaks = values.max(-1)
        is_overdriven = is_clipped = False
        if peaks.max() >= FULL_SCALE:
            clipped_counts = (values >= FULL_SCALE).sum(-1)
            # An interferer that overlaps only the edge of a symbol is detectable in the adjacent one.
            wideband_mask = np.convolve(noise_powers > WIDEBAND_THRESHOLD * total_powers, np.ones(3), "same") > 0
            is_overdriven = bool(
                clipped_counts[~wideband_mask & (total_powers > MIN_CLIPPING_POWER)].sum() >= MIN_CLIPPED_COUNT
            )
            is_clipped = is_overdriven or bool(np.mean(clipped_counts > 0) > 1 - BASELINE_QUANTILE)
        return FrameQuality(
            noise_powers, interference_mask, float((peaks * ~interference_mask).max()), is_overdriven, is_clipped
        )


def measure_narrowband_power(cells: Complexes) -> Floats:
    """Return the power per cell that a narrowband interferer adds to each symbol, or zero if none is detected.

    (symbols, tones) -> (symbols,). The symbols in `cells` must have equal signal power.
    """
    peaks = compute_power(cells).max(-1)
    return np.asarray((peaks > NARROWBAND_THRESHOLD * _compute_quantile(peaks, 0.25)) * peaks / cells.shape[-1])


def blank_bursts(samples: Complexes, baseline_power: float | None = None) -> Complexes:
    """Attenuate the segments of `samples` whose power is far above `baseline_power`, by default a low quantile.

    This is for constant-envelope signals before there is a lock. Weighting by the inverse power is the
    maximum-likelihood treatment of noise with a varying level.
    """
    segments = samples.reshape(-1, FFT_SAMPLES)
    powers = compute_power(segments).mean(-1) + POWER_EPSILON
    baseline = _compute_quantile(powers, BASELINE_QUANTILE) if baseline_power is None else baseline_power
    weights = np.where(powers > INTERFERENCE_THRESHOLD * baseline, baseline / powers, 1).astype(np.float32)
    blanked: Complexes = segments * weights[:, None]
    return blanked.ravel()


def is_clipping(samples: Complexes) -> bool:
    """Return whether a continuous signal in `samples` clips the receiver. Intermittent interference is ignored."""
    return bool((np.abs(blank_bursts(samples).view(np.float32)) >= FULL_SCALE).sum() >= MIN_CLIPPED_COUNT)


def _compute_quantile(values: Floats, quantile: float) -> Floats:
    """Return the quantile along the last axis, without interpolation. `np.quantile` is 20 times slower at this size."""
    sorted_values = values.copy()
    sorted_values.sort()
    return np.asarray(sorted_values[..., int(quantile * values.shape[-1])])
