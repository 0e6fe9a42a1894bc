"""Estimates a twin's delay spread, noise, distortion and interferers."""

from typing import Any

import numpy as np

from hil.arrays import POWER_EPSILON, Complexes, compute_power
from hil.channel.occupancy import find_runs
from hil.phy.diagnostics.characterization import IdleFrames
from hil.phy.waveform import frame
from hil.phy.waveform.frame import FFT_SAMPLES, FRAME_SAMPLES, NOISE_SYMBOLS, PILOT_SYMBOLS, SYMBOL_COUNT, TONES

SLOPE_TONE_SPACING = 4
"""Tone spacing of the magnitude differences. It still resolves delays of several samples."""
MIN_BURST_COUNT = 3
"""Periodic interference is fitted only from this many bursts on. A design choice."""
EDGE_CORRECTION_SYMBOLS = 0.8
"""Subtracted from a burst's duration in symbols, because the two partly overlapped symbols count as corrupted too."""
MAX_DUTY_CYCLE = 0.9


def estimate_delay_spread_samples(responses: Complexes) -> float:
    """Estimate the RMS delay spread, in samples, from two `responses` with independent noise: (2, ..., tones).

    The link's time alignment changes a response's angles but not its magnitudes. Under Rayleigh fading with RMS delay
    spread s, the derivative of the magnitude by angular frequency has the mean square `power * s^2 / 2`.
    """
    halves = np.abs(responses).reshape(*responses.shape[:-1], 2, -1)  # The centre tones are empty.
    slopes = (halves[..., SLOPE_TONE_SPACING:] - halves[..., :-SLOPE_TONE_SPACING]) / (
        2 * np.pi * SLOPE_TONE_SPACING / FFT_SAMPLES
    )
    return float(np.sqrt(2 * max(np.mean(slopes[0] * slopes[1]), 0) / compute_power(responses).mean()))


def estimate_noise_power(idle_frames: IdleFrames) -> float:
    """Return the linear noise power: the median over the tones while no transmitter is active."""
    return float(np.median(idle_frames.tone_noise_powers)) + POWER_EPSILON


def estimate_distortion(idle_frames: IdleFrames) -> float:
    """Estimate the fraction of the signal power that is spread over the band, from the pilot symbols' unused bins."""
    clean_frames = (
        ~idle_frames.interference_mask.any(axis=1)
        if not idle_frames.interference_mask.any(axis=1).all()
        else slice(None)
    )
    levels, corrupted_mask = idle_frames.noise_powers[clean_frames], idle_frames.interference_mask[clean_frames]
    pilot_floor, idle_floor = (
        levels[:, symbols][~corrupted_mask[:, symbols]].mean() for symbols in (PILOT_SYMBOLS, NOISE_SYMBOLS)
    )
    return float(np.clip((pilot_floor - idle_floor) / np.median(idle_frames.pilot_powers), 0, 1))


def fit_interferers(idle_frames: IdleFrames, sample_rate_hz: float, device_power: float) -> list[dict[str, Any]]:
    """Return `interferer` faults for the bursts, modelled as periodic, and for the strongest continuous tone.

    Each fault's `power_db` is relative to `device_power`, the linear received power of one device.
    """
    faults = []
    idle_symbol_mask = np.tile(np.isin(frame.ALL_SYMBOLS, NOISE_SYMBOLS), len(idle_frames.interference_mask))
    runs = np.array(
        [run for run in find_runs(idle_frames.interference_mask.ravel()) if idle_symbol_mask[slice(*run)].any()]
    )
    if len(runs) >= MIN_BURST_COUNT:
        symbol_s = FRAME_SAMPLES / SYMBOL_COUNT / sample_rate_hz
        period_symbols = float(runs[-1, 0] - runs[0, 0]) / (len(runs) - 1)
        duration_symbols = min(float(np.diff(runs).mean()) - EDGE_CORRECTION_SYMBOLS, MAX_DUTY_CYCLE * period_symbols)
        energy = np.mean(
            [
                (idle_frames.noise_powers.ravel()[start:stop] - estimate_noise_power(idle_frames)).sum()
                for start, stop in runs
            ]
        )
        timing = {
            "at_s": period_symbols * symbol_s / 2,
            "duration_s": duration_symbols * symbol_s,
            "every_s": period_symbols * symbol_s,
        }
        faults.append(
            {"kind": "interferer", **timing, "power_db": 10 * np.log10(energy / duration_symbols / device_power)}
        )
    excess = idle_frames.tone_noise_powers - estimate_noise_power(idle_frames)
    if excess.mean() > estimate_noise_power(idle_frames) / 4:
        peak_weights = (np.abs(TONES - TONES[excess.argmax()]) <= 1) * excess.clip(0)
        offset_hz = np.average(TONES, weights=peak_weights) / FFT_SAMPLES * sample_rate_hz
        power_db = 10 * np.log10(excess.sum() / FFT_SAMPLES / device_power)
        faults.append({"kind": "interferer", "duration_s": None, "offset_hz": offset_hz, "power_db": power_db})
    return faults
