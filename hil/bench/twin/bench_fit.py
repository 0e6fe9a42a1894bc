"""Converts a bench's measurements to the settings of a waveform bench."""

import math
from typing import Any

import numpy as np

from hil.arrays import POWER_EPSILON, Floats, compute_power, to_decibels
from hil.bench.settings import RigBench
from hil.bench.twin import channel
from hil.bench.twin.clocks import fit_clocks
from hil.link import LinkInfo
from hil.phy.diagnostics.characterization import Characterization
from hil.phy.diagnostics.health import Health
from hil.phy.waveform.frame import TONES

QUANTIZATION_POWER = 2 / 12 / 2048**2
"""Quantization noise of a 12-bit converter, relative to full scale. It is subtracted, since the simulator adds it."""
PATH_LOSS_EXPONENT = 3.0
"""Arbitrary: it only converts the measured levels to `distances_m`, which the simulator converts back."""
SHARED_CLOCK_TOLERANCE_PPM = 1e-3
"""Radios whose carrier offsets agree within this share a clock. Free-running crystals differ 1,000 times more."""
SIMULATOR_LIMITS = {
    "h0": 1e-15,
    "h1": 1e-14,
    "h2": 1e-14,
    "drift_per_s": 1e-7,
    "offset_ppm": 100,
    "delay_spread_s": 10e-6,
}
"""The maximum values that the simulator accepts."""


def fit_twin(
    bench: RigBench, info: LinkInfo, health: Health, characterization: Characterization, mirror_delay_s: float | None
) -> dict[str, Any]:
    """Return the raw settings of the waveform bench that reproduces the measurements of `bench`.

    `mirror_delay_s` is the measured settling time of the mirrors, or None if it was not measured.
    """
    powers = compute_power(characterization.responses).mean(axis=(0, 1, 3), dtype=float) + POWER_EPSILON
    signal_power, noise_variance = float(powers.mean()), channel.estimate_noise_power(characterization.idle_frames)
    clock, poor_clocks = _fit_clock_settings(bench, health, characterization)
    return {
        "backend": "waveform",
        "devices": bench.devices or info.transmitters,
        "transmitters": info.transmitters,
        "mirrors": {"count": info.mirror_count},
        **bench.model_dump(include={"carrier_hz", "sample_rate_hz", "target_snr_db", "mirror_guard_s"}),
        "latency_s": math.floor(health.latency_s * 1e4) / 1e4,
        **_round_floats(
            {
                "level_dbfs": float(to_decibels(signal_power)),
                "snr_db": max(
                    float(to_decibels(signal_power / max(noise_variance - QUANTIZATION_POWER, noise_variance / 10))),
                    -10,
                ),
                "distances_m": (powers / powers.max()) ** (-1 / PATH_LOSS_EXPONENT),
                "path_loss_exponent": PATH_LOSS_EXPONENT,
                "clock": clock,
                "impairments": _fit_impairments(bench, health, characterization, mirror_delay_s),
                "faults": [
                    *poor_clocks,
                    *channel.fit_interferers(characterization.idle_frames, bench.sample_rate_hz, signal_power),
                ],
            }
        ),
        "gains": _compute_carrier_gains(characterization, powers),
    }


def _fit_clock_settings(
    bench: RigBench, health: Health, characterization: Characterization
) -> tuple[Any, list[dict[str, Any]]]:
    """Return the value of the key `clock`, and a `poor_clock` fault for each outlier."""
    offsets_ppm = [0, *(1e6 * transmitter.carrier_offset_hz / bench.carrier_hz for transmitter in health.transmitters)]
    if np.ptp(offsets_ppm) < SHARED_CLOCK_TOLERANCE_PPM:
        return "shared", []
    idle_frames = characterization.idle_frames
    fit = fit_clocks(
        idle_frames.angles_rad,
        idle_frames.angle_variance_rad2,
        idle_frames.channel_noise,
        idle_frames.lock_indices,
        bench.block_s,
        bench.carrier_hz,
    )

    def to_clock_settings(coefficients: Floats, **extra_settings: float) -> dict[str, float]:
        clock_settings = dict(zip(("h0", "h1", "h2"), coefficients.tolist(), strict=True)) | extra_settings
        return {key: min(value, SIMULATOR_LIMITS[key]) for key, value in clock_settings.items()}

    radio_count = len(offsets_ppm)
    spread_ppm = float(np.ptp(offsets_ppm)) / 2 * (radio_count + 1) / (radio_count - 1)
    return to_clock_settings(fit.coefficients, drift_per_s=fit.drift_per_s, offset_ppm=spread_ppm), [
        {
            "kind": "poor_clock",
            "radio": "receiver" if radio == radio_count - 1 else radio,
            "clock": to_clock_settings(coefficients),
        }
        for radio, coefficients in fit.outlier_coefficients.items()
    ]


def _fit_impairments(
    bench: RigBench, health: Health, characterization: Characterization, mirror_delay_s: float | None
) -> dict[str, Any]:
    images_dbc = np.array([health.receiver_image_dbc, *(transmitter.image_dbc for transmitter in health.transmitters)])
    spread_s = channel.estimate_delay_spread_samples(characterization.responses) / bench.sample_rate_hz
    return {
        "image_dbc": min(float(to_decibels(np.mean(10 ** (images_dbc / 10)))), 0),
        "phase_jitter_deg": math.degrees(
            math.sqrt(channel.estimate_distortion(characterization.idle_frames) / 2)
        ),  # Half at each end.
        "delay_spread_s": min(spread_s, SIMULATOR_LIMITS["delay_spread_s"]),
        "path_wander_deg": health.path_drift_deg,
        "mirror_jitter_s": min(mirror_delay_s or characterization.guard_s / 2, characterization.guard_s),
    }


def _compute_carrier_gains(characterization: Characterization, powers: Floats) -> dict[int, list[list[float]]]:
    """Return each state's [dB, degrees] for each transmitter at the carrier: the mean of the two innermost tones."""
    gains = characterization.responses[..., np.abs(TONES) == np.abs(TONES).min()].mean(axis=(0, 3)) / np.sqrt(powers)
    pairs = np.stack([to_decibels(compute_power(gains)).round(1), np.degrees(np.angle(gains)).round()], axis=-1) + 0.0
    return dict(zip(characterization.states.tolist(), pairs.tolist(), strict=True))


def _round_floats(value: Any) -> Any:
    """Round the floats in `value` to four significant digits, and convert arrays and floats to built-in types."""
    if isinstance(value, dict):
        return {key: _round_floats(item) for key, item in value.items()}
    if isinstance(value, list | np.ndarray):
        return [_round_floats(item) for item in value]
    return float(f"{value:.4g}") if isinstance(value, float | np.floating) else value
