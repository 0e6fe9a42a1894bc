"""Long measurements of a bench, which provide the raw data for fitting a simulated twin."""

import math
from dataclasses import dataclass

import numpy as np

from hil.arrays import Complexes, Floats, Ints, Numbers, compute_power
from hil.phy.synchronization.control_loop import exchange_frame
from hil.phy.transport.carrier import Carrier
from hil.phy.waveform.frame import FFT_SAMPLES, NOISE_SYMBOLS, PILOT_SYMBOLS, SYMBOL_COUNT, TONES

MAX_STATES = 256


@dataclass(frozen=True)
class IdleFrames:
    """Measurements from consecutive pilot-only frames in the reference state."""

    lock_indices: Ints
    """The index of each frame's lock, (frames,). Angles are comparable only within one lock."""
    angles_rad: Floats
    """Each carrier's unwrapped angle relative to the receiver's, or NaN where not measured: (frames, transmitters)."""
    angle_variance_rad2: Floats
    channel_noise: Floats
    """The angle noise due to channel drift, in rad^2/s: (transmitters,)."""
    interference_mask: Numbers
    """True for the symbols with interference: (frames, symbols)."""
    noise_powers: Floats
    """The noise power in each symbol: (frames, symbols)."""
    pilot_powers: Floats
    """The power per sample in each pilot symbol: (frames, pilot symbols)."""
    tone_noise_powers: Floats
    """The mean power of each tone in the symbols with neither pilots nor interference bursts."""


@dataclass(frozen=True)
class Characterization:
    idle_frames: IdleFrames
    states: Ints
    responses: Complexes
    """The frequency responses at full drive, from two visits: (2, states, transmitters, tones)."""
    guard_s: float
    """The guard time that the link required for a mirror switch."""


def characterize_bench(carrier: Carrier, duration_s: float) -> Characterization:
    """Sound up to `MAX_STATES` states twice, and then record pilot-only frames for `duration_s`."""
    carrier.sounder.ensure_calibrated()
    states = np.sort(carrier.estimates.sample_states(MAX_STATES))
    responses = carrier.sounder.measure_states(np.tile(states, 2))
    idle_frames = _record_idle_frames(carrier, math.ceil(duration_s / carrier.streams.frame_s))
    guard_s = carrier.switcher.min_guard_frames * carrier.streams.frame_s
    return Characterization(
        idle_frames=idle_frames,
        states=states,
        responses=np.reshape([response.tones for response in responses], (2, len(states), -1, len(TONES))),
        guard_s=guard_s,
    )


def _record_idle_frames(carrier: Carrier, frame_count: int) -> IdleFrames:
    lock_indices, noise_powers, interference_mask = (
        np.zeros(frame_count, int),
        np.zeros((frame_count, SYMBOL_COUNT)),
        np.zeros((frame_count, SYMBOL_COUNT), bool),
    )
    angles_rad, variances_rad2 = np.full((2, frame_count, carrier.streams.transmitter_count), np.nan)
    pilot_powers, tone_noise_powers, noise_symbol_count = (
        np.zeros((frame_count, len(PILOT_SYMBOLS))),
        np.zeros(len(TONES)),
        0,
    )
    for index in range(frame_count):
        received_frame = exchange_frame(carrier.streams, carrier.synchronizer.acquire_lock())
        lock_indices[index], noise_powers[index], interference_mask[index] = (
            carrier.log.relock_count,
            received_frame.quality.noise_powers,
            received_frame.quality.interference_mask,
        )
        pilot_powers[index] = compute_power(received_frame.grid[PILOT_SYMBOLS]).sum(-1) / FFT_SAMPLES
        if received_frame.gain_jump_mask is not None and not interference_mask[index, PILOT_SYMBOLS[1]]:
            angles_rad[index], variances_rad2[index] = (
                values[:, 1] for values in received_frame.compute_carrier_angles()
            )
        if (
            received_frame.correction
            and not received_frame.correction.is_sounding
            and not interference_mask[index].any()
        ):
            tone_noise_powers += compute_power(received_frame.grid[NOISE_SYMBOLS]).sum(0)
            noise_symbol_count += len(NOISE_SYMBOLS)
    tone_noise_powers = (
        tone_noise_powers / noise_symbol_count
        if noise_symbol_count
        else tone_noise_powers + carrier.estimates.levels.noise_power
    )
    channel_noise = carrier.estimates.channel.compute_angle_noise(carrier.estimates.channel.reference_state)
    return IdleFrames(
        lock_indices,
        angles_rad,
        variances_rad2,
        channel_noise,
        interference_mask,
        noise_powers,
        pilot_powers,
        tone_noise_powers,
    )
