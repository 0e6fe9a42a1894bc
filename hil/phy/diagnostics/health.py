"""Diagnostic measurements of a bench's radios, channel and mirror timing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hil.arrays import compute_power, to_decibels
from hil.phy.diagnostics.noise_sources import compute_echo_fractions
from hil.phy.synchronization.control_loop import exchange_frame
from hil.phy.synchronization.faults import Fault
from hil.phy.transport.carrier import Carrier
from hil.phy.transport.sounding import PROBE_STATE_COUNT
from hil.phy.waveform import frame
from hil.phy.waveform.frame import FRAME_SAMPLES, NOISE_SYMBOLS, SOUNDING_SYMBOLS

CREST_DB = 9.0
"""The ratio of the peaks of I or Q to the RMS magnitude."""
SWITCH_OBSERVATION_S = 0.1
"""The time for which the gains are observed after the board has acknowledged a switch."""


@dataclass(frozen=True)
class TransmitterHealth:
    """Levels are at the receiver, for `max_power` at full drive. Measurements are NaN unless `is_detected`."""

    name: str
    is_detected: bool
    level_dbfs: float
    """The mean level over the probed mirror states."""
    snr_db: float
    peak_dbfs: float
    """The expected peak level in the strongest of those states."""
    carrier_offset_hz: float
    clock_offset_ppm: float
    angle_error_deg: float
    """The RMS error of its carrier's prediction over the loop latency, excluding the error common to all transmitters.
    """
    image_dbc: float
    """Its I/Q image before cancellation. With a shared clock and no mirrors, it is inseparable from the receiver's."""
    echo_db: float
    """The fraction of its power that long echoes and deep notches turn into noise."""
    underflow_count: int
    """The number of lost locks attributed to an underflow of its queue."""


@dataclass(frozen=True)
class Health:
    transmitters: list[TransmitterHealth]
    noise_dbfs: float
    latency_s: float
    """The time from reading a frame to receiving the first frame corrected from it, as verified by the lock."""
    backlog_s: float
    """The maximum part of `latency_s` that elapsed before a frame was read."""
    drive_db: float
    """The common back-off of all transmitters, for the receiver's headroom or the target SNR."""
    relock_count: int
    fault: Fault | None
    """The latest fault."""
    receiver_image_dbc: float
    interference_fraction: float
    """The fraction of OFDM symbols with interference."""
    interference_dbfs: float
    """The mean level of that interference, or NaN."""
    tone_dbfs: float
    """The level of continuous narrowband interference, or NaN."""
    path_drift_deg: float
    """The random walk of the path angles, in degrees/sqrt(s), that would cause the measured drift of the gains."""


def measure_health(carrier: Carrier, duration_s: float, names: Sequence[str]) -> Health:
    """Measure the bench over `duration_s` of air time, locked to all detectable transmitters."""
    carrier.sounder.ensure_calibrated()
    streams, estimates = carrier.streams, carrier.estimates
    initial_relock_count, max_backlog, interference_powers = carrier.log.relock_count, 0, []
    frame_count = math.ceil(duration_s / streams.frame_s)
    for _ in range(frame_count):
        quality = exchange_frame(carrier.streams, carrier.synchronizer.acquire_lock()).quality
        interference_powers += quality.noise_powers[NOISE_SYMBOLS][quality.interference_mask[NOISE_SYMBOLS]].tolist()
        max_backlog = max(max_backlog, streams.backlog)
    states = estimates.sample_states(PROBE_STATE_COUNT)
    powers = np.column_stack([response.powers for response in carrier.sounder.measure_states(states)])
    tracker, images_dbc = (
        carrier.synchronizer.acquire_lock(),
        to_decibels(compute_power(estimates.images.coefficients)),
    )
    level_dbfs, noise_dbfs = to_decibels(powers.mean(axis=1)), float(to_decibels(estimates.levels.noise_power))
    measurements = {
        "level_dbfs": level_dbfs,
        "snr_db": level_dbfs - noise_dbfs,
        "peak_dbfs": to_decibels(powers.max(axis=1)) + CREST_DB,
        "carrier_offset_hz": carrier.synchronizer.carrier_offsets_hz,
        "clock_offset_ppm": 1e6 * tracker.clock_offsets,
        "angle_error_deg": np.degrees(np.sqrt(estimates.oscillators.angle_variance_rad2.clip(0))),
        "image_dbc": images_dbc,
        "echo_db": to_decibels(compute_echo_fractions(estimates.channel, states)),
    }
    return Health(
        transmitters=[
            TransmitterHealth(
                name=name,
                is_detected=is_detected,
                underflow_count=int(carrier.log.underflow_counts[index]),
                **{key: float(values[index]) if is_detected else math.nan for key, values in measurements.items()},
            )
            for index, (name, is_detected) in enumerate(zip(names, tracker.present_mask.tolist(), strict=True))
        ],
        noise_dbfs=noise_dbfs,
        latency_s=streams.latency_s,
        backlog_s=max_backlog * streams.frame_s,
        drive_db=20 * math.log10(estimates.levels.drive),
        relock_count=carrier.log.relock_count - initial_relock_count,
        fault=carrier.log.fault,
        receiver_image_dbc=float(images_dbc[-1]),
        interference_fraction=len(interference_powers) / max(frame_count * len(NOISE_SYMBOLS), 1),
        interference_dbfs=float(to_decibels(float(np.mean(interference_powers or math.nan)))),
        tone_dbfs=float(to_decibels(estimates.levels.interference_power or math.nan)),
        path_drift_deg=math.degrees(math.sqrt(2 * estimates.channel.relative_drift_rate)),
    )


def measure_switch_delay_s(carrier: Carrier, from_state: int, to_state: int) -> float | None:
    """Return the seconds from the frame of a switch command to its last effect, or None if it had no effect."""
    carrier.sounder.ensure_calibrated()
    carrier.sounder.measure_states(np.array([from_state]))
    tracker, streams, frame_s = carrier.synchronizer.acquire_lock(), carrier.streams, carrier.streams.frame_s
    # Without tracking the corrections are continuous, so the only steps in the gains are due to the mirrors.
    initial_dwell = carrier.switcher.schedule_dwell(from_state, tracked=False)
    while initial_dwell.settled_frame is None or streams.frames_read < initial_dwell.settled_frame:
        exchange_frame(streams, tracker, sounding=True)
    first_frame = streams.next_frame
    dwell = carrier.switcher.schedule_dwell(to_state, first_frame + 2, tracked=False)
    times_s, gains = [], []
    while dwell.settled_frame is None or streams.frames_read < dwell.settled_frame + SWITCH_OBSERVATION_S / frame_s:
        received_frame = exchange_frame(streams, tracker, sounding=True)
        if received_frame.frame_number >= first_frame:
            symbol_indices = SOUNDING_SYMBOLS[~received_frame.quality.interference_mask[SOUNDING_SYMBOLS]]
            combs = frame.get_pilots(streams.transmitter_count, received_frame.frame_number, symbol_indices)
            gains.append((combs * received_frame.grid[symbol_indices]).sum(-1) / (combs**2).sum(-1))
            times_s.append(
                streams.get_frame_time_s(received_frame.frame_number)
                + frame.SYMBOL_CENTRES[symbol_indices] / FRAME_SAMPLES * frame_s
            )
    carrier.synchronizer.drop_lock()  # The carriers were not tracked during the measurement.
    # Normalize by the symbol spacing, because the carriers rotate further across omitted symbols.
    symbol_times_s = np.concatenate(times_s)
    spacings = np.rint(np.diff(symbol_times_s) / np.diff(symbol_times_s).min())
    step_powers = compute_power(np.diff(np.concatenate(gains, axis=1))).sum(axis=0) / spacings
    change_indices = np.flatnonzero(step_powers > max(40 * np.median(step_powers), 0.02 * step_powers.max()))
    if not len(change_indices) or dwell.command_frame is None:
        return None
    return float(symbol_times_s[change_indices[-1] + 1] - streams.get_frame_time_s(dwell.command_frame))
