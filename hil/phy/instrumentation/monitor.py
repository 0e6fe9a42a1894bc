"""Monitoring a link from another thread, without blocking its streams."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import fft

from hil.arrays import POWER_EPSILON, Floats, Numbers, compute_power
from hil.phy.diagnostics.status import LinkStatus
from hil.phy.estimation.clock_tracker import OUTLIER_THRESHOLD, wrap_angle
from hil.phy.instrumentation.fault_triage import FaultTriage
from hil.phy.link import RadioLink
from hil.phy.synchronization.faults import Cause, Fault
from hil.phy.synchronization.received_frame import ReceivedFrame
from hil.phy.synchronization.tracker import Tracker
from hil.phy.waveform import frame
from hil.phy.waveform.frame import NOISE_SYMBOLS, PILOT_SYMBOLS

BUFFER_FRAMES = 64
"""The size of the frame buffer, 0.25 s at 1 MS/s. Older unread frames are discarded."""
SPECTRUM_FRAMES, SPECTRUM_BINS = 32, 256
SNAPSHOT_INTERVAL_S = 0.1
MIN_INTERFERENCE_SYMBOLS = 4
"""The number of OFDM symbols with interference in one reading that is reported. A Wi-Fi beacon covers seven at 1 MS/s.
"""
MIN_JUMP_RAD = math.radians(30)
"""A smaller carrier jump is not reported, however stable the clocks are."""
MAX_ANGLE_ERROR_RAD = math.radians(30)
"""The RMS angle error that is reported. It gives a sum on the real axis an NMSE of -12 dB."""

_WINDOW = np.hanning(SPECTRUM_BINS).astype(np.float32) / np.float32(np.hanning(SPECTRUM_BINS).sum())


@dataclass(frozen=True)
class Spectrum:
    """The received spectrum, in which a full-scale tone is 0 dBFS. Arrays are (bins,)."""

    carrier_hz: float
    frequencies_hz: Floats
    mean_dbfs: Floats
    peak_dbfs: Floats


@dataclass(frozen=True)
class TrackingSnapshot:
    """The link's estimates in the state that it last tracked. The entries of an absent transmitter are NaN."""

    state: int
    """The mirror mask and the antenna or beam in which the values were measured."""
    carrier_hz: float
    snr_db: Floats
    carrier_offsets_hz: Floats
    tones_hz: Floats
    """The tones' offsets from the carrier: (tones,)."""
    tones_dbfs: Floats
    """(transmitters, tones)."""


@dataclass(frozen=True)
class Reading:
    """The link's status over the interval since the previous reading."""

    is_locked: bool
    failure: Exception | None
    """The error of a radio or board that has stopped responding, not yet raised to the link's caller."""
    undiagnosed_loss: Fault | None
    """The lock was lost, and `on_fault` gets the cause after the next acquisition."""
    spectrum: Spectrum | None
    """None if no frame has been read."""
    snapshot: TrackingSnapshot | None
    """None unless the lock under which it was measured still holds."""
    angle_error_deg: Floats
    """RMS, excluding the error common to all transmitters. NaN if no frame was corrected at the loop latency."""
    latest_angle_error_deg: Floats
    """The latest `angle_error_deg` that was measured under the current lock, or NaN. Soundings measure none."""


@dataclass(frozen=True)
class _LockedFrame:
    received_frame: ReceivedFrame
    origin: tuple[Tracker, int]
    """The lock's tracker and the channel's epoch. Carrier angles are comparable only between frames of one origin."""


class Monitor:
    """Buffers frames and faults on the streams' thread, and analyses them in `read`.

    `on_fault` receives a message and the indices of the transmitters that it names, on the thread that calls `read`.
    """

    def __init__(self, link: RadioLink, on_fault: Callable[[str, Sequence[int]], None]) -> None:
        self._link, self._on_fault = link, on_fault
        self._transmitter_count, status = link.info.transmitters, link.get_status()
        self._triage = FaultTriage(link.create_fault, self._transmitter_count)
        self._read_mutex = threading.Lock()
        self._entries: deque[_LockedFrame] = deque(maxlen=BUFFER_FRAMES)
        self._previous_entry: _LockedFrame | None = None
        """The last tracked frame of the previous readings."""
        self._latest_angle_errors: tuple[Tracker, Floats] | None = None
        self._tracker: Tracker | None = None
        self._absence_fault: Fault | None = None
        """The fault that explains the transmitters absent from the latest lock, if any."""
        self._snapshot: tuple[Tracker, TrackingSnapshot] | None = None
        self._snapshot_time_s = 0.0
        self._carrier_start = status.carrier_hz, status.frames_read
        """The current carrier, and the first frame that is known to have been captured on it."""
        self._frames_read = status.frames_read
        link.set_observers(self._add_fault, self._add_frame)

    def read(self) -> Reading:
        with self._read_mutex:
            status = self._link.get_status()
            tracker, snapshot = status.tracker, self._snapshot
            entries = [self._entries.popleft() for _ in range(len(self._entries))]
            errors_deg = np.degrees(self._detect_faults(entries, status))
            if np.isfinite(errors_deg).any():
                self._latest_angle_errors = entries[-1].origin[0], errors_deg
            latest = self._latest_angle_errors
            for fault in filter(None, [*self._triage.pop_diagnosed_faults(), self._absence_fault]):
                self._on_fault(str(fault), fault.suspect_indices)
            return Reading(
                is_locked=tracker is not None,
                failure=self._link.failure,
                undiagnosed_loss=self._triage.get_undiagnosed_loss(),
                spectrum=self._compute_spectrum(),
                snapshot=snapshot[1] if snapshot and snapshot[0] is tracker else None,
                angle_error_deg=errors_deg,
                latest_angle_error_deg=latest[1]
                if latest and latest[0] is tracker
                else np.full_like(errors_deg, np.nan),
            )

    def flush_faults(self) -> None:
        """Report every buffered fault, because the link is closing and no later frame will confirm or explain it."""
        loss = self.read().undiagnosed_loss
        for fault in self._triage.pop_diagnosed_faults(is_final=True):
            self._on_fault(str(fault), fault.suspect_indices)
        if loss:
            self._on_fault(loss.summary, loss.suspect_indices)

    def _add_fault(self, fault: Fault) -> None:
        status = self._link.get_status()
        if fault.cause is not Cause.INTERFERENCE or status.frames_read > status.probe_end_frame:
            self._triage.add_fault(fault, status.frames_read)

    def _add_frame(self, received_frame: ReceivedFrame) -> None:
        """Buffer a frame. This runs on the streams' thread, the only one that may read the changing estimates."""
        status = self._link.get_status()
        self._update_carrier(status)
        tracker = status.tracker
        if tracker is None:
            return
        if tracker is not self._tracker:
            self._tracker, self._absence_fault = tracker, status.absence_fault
            if self._absence_fault:
                self._triage.add_fault(self._absence_fault, received_frame.frame_number)
        if received_frame.frame_number >= status.probe_end_frame:
            self._entries.append(_LockedFrame(received_frame, (tracker, status.estimates.channel.epoch)))
        if received_frame.gain_jump_mask is None or received_frame.dwell is None:
            return
        self._triage.add_tracked_frame(received_frame.frame_number)
        snapshot, state = self._snapshot, received_frame.dwell.state
        is_current = snapshot and snapshot[0] is tracker and snapshot[1].state == state
        if not is_current or time.monotonic() >= self._snapshot_time_s + SNAPSHOT_INTERVAL_S:
            self._snapshot, self._snapshot_time_s = (
                (tracker, self._measure_state(status, tracker, state)),
                time.monotonic(),
            )

    def _measure_state(self, status: LinkStatus, tracker: Tracker, state: int) -> TrackingSnapshot:
        levels, nan_if_absent = status.estimates.levels, np.where(tracker.present_mask, 0, np.nan)
        powers = (
            compute_power(status.estimates.channel[state].tones) * levels.drive**2
            + POWER_EPSILON
            + nan_if_absent[:, None]
        )
        return TrackingSnapshot(
            state=state,
            carrier_hz=status.carrier_hz,
            snr_db=10 * np.log10(powers.mean(-1) / (levels.noise_power or np.nan)),
            carrier_offsets_hz=status.carrier_offsets_hz + nan_if_absent,
            tones_hz=frame.TONES / frame.FFT_SAMPLES * status.sample_rate_hz,
            tones_dbfs=10 * np.log10(powers),
        )

    def _detect_faults(self, entries: list[_LockedFrame], status: LinkStatus) -> Floats:
        """Pass the faults in `entries` to the triage. Return the RMS angle errors in radians under the latest lock."""
        transmitter_count = self._transmitter_count
        if not entries:
            return np.full(transmitter_count, np.nan)
        frames = [entry.received_frame for entry in entries]
        interference_count = sum(
            int(received_frame.quality.interference_mask[NOISE_SYMBOLS].sum())
            for received_frame in frames
            if received_frame.fit
        )
        if interference_count >= MIN_INTERFERENCE_SYMBOLS or status.estimates.levels.interference_power:
            self._triage.add_fault(self._link.create_fault(Cause.INTERFERENCE), frames[-1].frame_number)
        for received_frame in frames:
            if received_frame.gain_jump_mask is not None:
                self._add_symptom(Cause.GAIN_JUMP, received_frame.gain_jump_mask, received_frame.frame_number)
        tracked_entries = [entry for entry in entries if entry.received_frame.gain_jump_mask is not None]
        self._detect_carrier_jumps(tracked_entries, status)
        tracker = entries[-1].origin[0]
        errors_rad = _compute_angle_errors_rad(
            [entry.received_frame for entry in tracked_entries if entry.origin[0] is tracker], transmitter_count
        )
        errors_rad = np.where(tracker.present_mask, errors_rad, np.nan)
        self._add_symptom(Cause.CARRIER_JUMP, errors_rad > MAX_ANGLE_ERROR_RAD, frames[0].frame_number)
        return errors_rad

    def _add_symptom(self, cause: Cause, suspect_mask: Numbers, frame_number: int) -> None:
        """Add one fault per suspect. Otherwise, with poor clocks, every combination of suspects would get an entry."""
        for index in np.flatnonzero(suspect_mask):
            self._triage.add_fault(self._link.create_fault(cause, np.arange(len(suspect_mask)) == index), frame_number)

    def _detect_carrier_jumps(self, tracked_entries: list[_LockedFrame], status: LinkStatus) -> None:
        """Find carriers that deviate from their prediction between two tracked frames, even across a sounding."""
        entries = [self._previous_entry, *tracked_entries] if self._previous_entry else tracked_entries
        self._previous_entry = entries[-1] if entries else None
        if len(entries) < 2:
            return
        frames = [entry.received_frame for entry in entries]
        angles_rad, variances_rad2 = np.array([received_frame.compute_carrier_angles() for received_frame in frames])[
            ..., 1
        ].transpose(1, 0, 2)
        steps_rad = np.array(
            [received_frame.correction.angle_step_rad for received_frame in frames[1:] if received_frame.correction]
        )
        gaps = np.diff([received_frame.frame_number for received_frame in frames])
        oscillators, frame_s = status.estimates.oscillators, frame.FRAME_SAMPLES / status.sample_rate_hz
        prediction_rad2 = {
            gap: 2 * oscillators.compute_prediction_variance_rad2(gap * frame_s) for gap in set(gaps.tolist())
        }
        expected_rad2 = variances_rad2[1:] + variances_rad2[:-1] + [[prediction_rad2[gap]] for gap in gaps.tolist()]
        deviations_rad = wrap_angle(np.diff(angles_rad, axis=0) - steps_rad * gaps[:, None] * frame.FRAME_SAMPLES)
        jump_masks = deviations_rad**2 > MIN_JUMP_RAD**2 + OUTLIER_THRESHOLD * expected_rad2
        for index in np.flatnonzero(jump_masks.any(axis=1)).tolist():
            before, after = entries[index : index + 2]
            if before.origin == after.origin:
                suspect_mask = jump_masks[index] & after.origin[0].present_mask
                self._add_symptom(Cause.CARRIER_JUMP, suspect_mask, after.received_frame.frame_number)

    def _update_carrier(self, status: LinkStatus) -> tuple[float, int]:
        carrier_hz = status.carrier_hz
        if carrier_hz != self._carrier_start[0]:
            self._carrier_start = carrier_hz, status.frames_read
        return self._carrier_start

    def _compute_spectrum(self) -> Spectrum | None:
        """Use the frames since the last reading, except those that were captured on another carrier."""
        status = self._link.get_status()
        carrier_hz, first_frame = self._update_carrier(status)
        first_frame, self._frames_read = max(first_frame, self._frames_read), status.frames_read
        frame_count = min(self._frames_read - first_frame, SPECTRUM_FRAMES)
        slices = self._link.get_recent_samples(frame_count).reshape(-1, SPECTRUM_BINS) if frame_count > 0 else ()
        if not len(slices):
            return None
        powers = compute_power(fft.fft(slices * _WINDOW))
        mean_dbfs, peak_dbfs = 10 * np.log10(
            fft.fftshift([powers.mean(0), powers.max(0)], -1).astype(float) + POWER_EPSILON
        )
        offsets_hz = fft.fftshift(fft.fftfreq(SPECTRUM_BINS, 1 / status.sample_rate_hz))
        return Spectrum(carrier_hz, carrier_hz + offsets_hz, mean_dbfs, peak_dbfs)


def _compute_angle_errors_rad(tracked_frames: list[ReceivedFrame], transmitter_count: int) -> Floats:
    fits = [
        received_frame.fit
        for received_frame in tracked_frames
        if received_frame.fit
        and received_frame.correction
        and received_frame.correction.is_fresh
        and not received_frame.quality.interference_mask[PILOT_SYMBOLS[1]]
    ]
    if not fits:
        return np.full(transmitter_count, np.nan)
    errors_rad = np.array([fit.angles_rad[:, 1] for fit in fits])
    fit_variances_rad2 = [fit.angle_variance_rad2[:, 1] for fit in fits]
    variances_rad2 = np.array(fit_variances_rad2)
    common_rad = np.angle((np.exp(1j * errors_rad) / (variances_rad2 + 0.01)).sum(-1, keepdims=True))
    rms_errors_rad = np.sqrt((wrap_angle(errors_rad - common_rad) ** 2 - variances_rad2).mean(0).clip(0))
    return np.asarray(rms_errors_rad)
