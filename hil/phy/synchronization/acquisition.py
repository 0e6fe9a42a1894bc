"""Lock acquisition: estimating each transmitter's CFO, then its stream delay, then its frequency response."""

import numpy as np

from hil.arrays import Complexes, Floats, Numbers
from hil.phy.estimation.clock_tracker import ClockTracker
from hil.phy.estimation.estimates import LinkEstimates
from hil.phy.estimation.interference import blank_bursts, is_clipping
from hil.phy.estimation.levels import HEADROOM_RMS, MIN_DRIVE
from hil.phy.io.device.commands import PreambleCommand, SilenceCommand, ToneCommand
from hil.phy.io.mirror_switcher import MirrorSwitcher
from hil.phy.io.streams import Streams
from hil.phy.synchronization.control_loop import exchange_frame
from hil.phy.synchronization.detection import (
    DETECTION_FRAMES,
    MAX_OFFSET,
    MIN_SNR,
    CarrierDetection,
    PreambleDetector,
    detect_tones,
)
from hil.phy.synchronization.faults import Cause
from hil.phy.synchronization.link_log import LinkLog
from hil.phy.synchronization.tracker import Tracker
from hil.phy.waveform.acquisition_signals import generate_preambles
from hil.phy.waveform.frame import FRAME_SAMPLES, PILOT_SYMBOLS
from hil.radios.rig import DRIVE_RMS

SIGNAL_TIMEOUT_S = 0.25
"""Timeout for receiving a transmitted signal, in addition to the queue latency. A design choice."""
SEARCH_STATE_COUNT = 3
"""Number of mirror states to search, because an undetected transmitter may only be in a fade."""
GROUP_SIZE = 8
"""Number of transmitters that send their acquisition tones simultaneously. The tones of 32 would occupy a quarter of
the bins, and those of strong transmitters would often be mistaken for the six of a weak one."""
RETUNE_THRESHOLD = 3e-4
"""CFO, as a fraction of the sample rate, above which the LO is retuned, because its leakage would reach the tones."""
MAX_CLOCK_OFFSET = 50e-6
"""The largest relative offset between two crystals that are each within a Pluto's rating of 25 ppm."""
SETTLING_FRAMES = 6
"""Frames for which a new lock must hold: twice the time to detect a lost lock, so that a false lock is never used."""
READMISSION_SNR_FACTOR = 4.0
"""Hysteresis: an absent transmitter is readmitted at this multiple of `MIN_SNR`, so a marginal one does not flap."""


class Acquisition:
    """The procedures that acquire a lock, and that determine why one failed."""

    def __init__(self, streams: Streams, switcher: MirrorSwitcher, estimates: LinkEstimates, log: LinkLog) -> None:
        self._streams, self._switcher, self._estimates, self._log = streams, switcher, estimates, log

    def try_acquire_lock(self, expected_mask: Numbers, excluded_mask: Numbers) -> Tracker | None:
        """Lock to all detected transmitters outside `excluded_mask`. Return None after recording a fault.

        Args:
            expected_mask: The only transmitters to wait for, (transmitters,).
            excluded_mask: The transmitters to omit even if they are detected, (transmitters,).

        Raises:
            LinkDownError: An immediate retry would also fail.
        """
        detection = self.find_carriers(expected_mask)
        present_mask = detection.detected_mask & ~excluded_mask
        if not present_mask.any():
            self._log.record_fault(Cause.NOT_DETECTED, ~detection.detected_mask)
            raise self._log.create_error()
        offsets = self._cancel_offsets(detection.offsets)
        delay_estimate = self._estimate_delays(detection, present_mask, offsets)
        return delay_estimate and self._close_loop(present_mask, offsets, *delay_estimate)

    def probe_absent_transmitters(self, tracker: Tracker) -> Numbers:
        """Send the tones of the transmitters that `tracker` omits between its pilots, and return the detected mask."""
        absent_mask = ~tracker.present_mask
        # Their queues are empty, so the tones start at an unknown time within the latency.
        frame_count = self._streams.lead_frames + 2 + DETECTION_FRAMES
        self._log.probe_end_frame = self._streams.next_frame + 2 + frame_count
        for _ in range(frame_count):
            self._streams.append_signal(self._create_tone_command(absent_mask), absent_mask)
        samples = np.concatenate(
            [exchange_frame(self._streams, tracker).samples for _ in range(frame_count)][-DETECTION_FRAMES:]
        )
        self._log.charge_frames(frame_count, len(PILOT_SYMBOLS), self._estimates.levels.drive)
        detection = detect_tones(blank_bursts(samples), absent_mask)
        return np.asarray(detection.powers > READMISSION_SNR_FACTOR * MIN_SNR * detection.noise_power)

    def record_lock_fault(self, suspect_mask: Numbers, default_cause: Cause) -> None:
        """Record why the transmitters in `suspect_mask` cannot be tracked.

        The cause is an overflow or underflow if the radios' status bits show one, and otherwise `default_cause`.
        """
        has_overflowed, underflow_mask = self._streams.pop_gap_flags()
        self._log.underflow_counts += underflow_mask
        if has_overflowed:
            self._log.record_fault(Cause.OVERFLOW)
        elif (underflow_mask & suspect_mask).any():
            self._log.record_fault(Cause.UNDERFLOW, underflow_mask & suspect_mask)
        else:
            self._log.record_fault(default_cause, suspect_mask)

    def _compute_timeout_frames(self) -> int:
        queued_frames = 4 * self._streams.lead_frames + self._streams.reserve_frames
        return queued_frames + int(SIGNAL_TIMEOUT_S / self._streams.frame_s) + 2 * DETECTION_FRAMES

    def _create_tone_command(self, sender_mask: Numbers) -> ToneCommand:
        amplitudes = sender_mask * DRIVE_RMS * self._estimates.levels.drive
        return ToneCommand(np.asarray(amplitudes, dtype=float))

    def find_carriers(self, expected_mask: Numbers) -> CarrierDetection:
        """Search over mirror states, and over increasing LO offsets for the transmitters not yet detected."""
        streams = self._streams
        first_tones, previous_hz = (
            self._create_tone_command(np.arange(streams.transmitter_count) < GROUP_SIZE),
            streams.tuned_hz,
        )
        streams.restart(first_tones)
        hop_hz = 1.9 * MAX_OFFSET * streams.sample_rate_hz
        hop_count = round(MAX_CLOCK_OFFSET * streams.carrier_hz / hop_hz)
        undetected_mask = np.ones(streams.transmitter_count, dtype=bool)
        score_by_state: dict[int, tuple[int, float]] = {}
        for state in self._estimates.sample_states(SEARCH_STATE_COUNT).tolist():
            self._switcher.schedule_dwell(state)
            for hop in [None, *sorted(range(-hop_count, hop_count + 1), key=abs)] if hop_count else [None]:
                if hop is not None:
                    streams.retune(np.where(undetected_mask, hop * hop_hz, streams.tuned_hz), first_tones)
                detection = self._detect_in_groups(expected_mask)
                if detection.detected_mask[expected_mask].all():
                    self._estimates.channel.reference_state = state
                    return detection
                if not score_by_state:
                    self._report_undetected_suspects(expected_mask, detection.detected_mask)
                undetected_mask &= ~detection.detected_mask
                score_by_state[state] = (
                    int(detection.detected_mask.sum()),
                    float(detection.powers.min(where=detection.detected_mask, initial=np.inf)),
                )
        streams.retune(np.where(undetected_mask, previous_hz, streams.tuned_hz), first_tones)
        self._estimates.channel.reference_state = max(score_by_state, key=score_by_state.__getitem__)
        self._switcher.schedule_dwell(self._estimates.channel.reference_state)
        return self._detect_in_groups(expected_mask & ~undetected_mask)

    def _report_undetected_suspects(self, expected_mask: Numbers, detected_mask: Numbers) -> None:
        """Notify observers if a suspect of the last fault is undetected in the reference state.

        It may return before the search ends, and the lost lock would then be misreported as a slip.
        """
        fault = self._log.fault
        if fault and (expected_mask & ~detected_mask)[list(fault.suspect_indices)].any():
            self._log.on_fault(self._log.create_fault(Cause.NOT_DETECTED, ~detected_mask))

    def _detect_in_groups(self, expected_mask: Numbers) -> CarrierDetection:
        streams, levels = self._streams, self._estimates.levels
        group_indices, detections = np.arange(streams.transmitter_count) // GROUP_SIZE, list[CarrierDetection]()
        while len(detections) <= group_indices[-1]:
            sender_mask = group_indices == len(detections)
            samples = self._receive_tones(sender_mask, expected_mask & sender_mask)
            if not is_clipping(samples):
                detections.append(detect_tones(blank_bursts(samples), sender_mask))
                continue
            self._log.record_fault(Cause.CLIPPING)
            if levels.drive <= MIN_DRIVE:
                raise self._log.create_error("no lock, even with the transmitters backed off by 40 dB")
            levels.reduce_drive(levels.drive / 2)
            detections.clear()
            for _ in range(3 * streams.lead_frames):
                streams.exchange_signal(self._create_tone_command(group_indices == 0))
        return sum(detections[1:], detections[0])

    def _receive_tones(self, sender_mask: Numbers, expected_mask: Numbers) -> Complexes:
        """Return the latest samples after two consecutive detections of all of `expected_mask`, or at the timeout."""
        streams, switcher, tones, was_detected = (
            self._streams,
            self._switcher,
            self._create_tone_command(sender_mask),
            False,
        )
        for _ in range(self._compute_timeout_frames() // DETECTION_FRAMES):
            samples = np.concatenate([streams.exchange_signal(tones) for _ in range(DETECTION_FRAMES)])
            is_detected = bool(detect_tones(blank_bursts(samples), sender_mask).detected_mask[expected_mask].all())
            dwell = switcher.find_dwell(streams.frames_read - DETECTION_FRAMES)
            # Reading lags behind capture, so these samples may still be from the previous state.
            is_settled = dwell and dwell.state == switcher.commanded_state and not switcher.is_busy
            if was_detected and is_detected and is_settled:
                break
            was_detected = is_detected
        return samples

    def _cancel_offsets(self, offsets: Floats) -> Floats:
        """Retune the LOs to cancel the CFOs `offsets`, and return the residual CFOs. Both are in cycles per sample."""
        streams = self._streams
        rate_hz, previous_hz = streams.sample_rate_hz, streams.tuned_hz
        if not streams.retune(previous_hz + offsets * rate_hz * (np.abs(offsets) > RETUNE_THRESHOLD), SilenceCommand()):
            # The streams are not yet aligned, so one transmitter's queued tones would mask another's preamble.
            for _ in range(streams.lead_frames):
                streams.exchange_signal(SilenceCommand())
        return np.asarray(offsets - (streams.tuned_hz - previous_hz) / rate_hz)

    def _estimate_delays(
        self, detection: CarrierDetection, present_mask: Numbers, offsets: Floats
    ) -> tuple[Floats, float] | None:
        """Return each stream's delay in samples and the time in seconds at which it applied, or None on a timeout."""
        streams, levels = self._streams, self._estimates.levels
        # Equalize the preambles' received powers, so that a near transmitter does not mask a far one.
        target_power = max(float(detection.powers[present_mask].min()), detection.noise_power / 16)
        amplitude_factors = (
            np.sqrt(target_power / np.maximum(detection.powers, target_power)).clip(min(MIN_DRIVE / levels.drive, 1))
            * present_mask
        )
        command = PreambleCommand(streams.frames_read, DRIVE_RMS * levels.drive * amplitude_factors, offsets)
        detector = PreambleDetector(generate_preambles(streams.transmitter_count, command.seed))
        start_indices = streams.end_indices
        streams.exchange_signal(command)
        received_power = float(detection.powers @ amplitude_factors**2) + detection.noise_power
        full_drive_rms = float(detection.powers.sum()) ** 0.5 / levels.drive
        levels.drive = max(min(levels.drive, HEADROOM_RMS / full_drive_rms), min(levels.drive, MIN_DRIVE))

        for _ in range(self._compute_timeout_frames()):
            missing_mask = present_mask & np.isnan(detector.arrival_samples)
            detector.process_frame(
                blank_bursts(streams.exchange_signal(SilenceCommand()), received_power), streams.frames_read - 1
            )
            if not missing_mask.any():  # One frame after the last preamble, in case its peak spans two frames.
                time_s = (
                    float(detector.arrival_samples[present_mask].mean() + FRAME_SAMPLES / 2) / streams.sample_rate_hz
                )
                return np.where(present_mask, detector.arrival_samples - start_indices, 0), time_s
        self.record_lock_fault(missing_mask, Cause.NO_STREAM)
        return None

    def _close_loop(
        self, present_mask: Numbers, offsets: Floats, delay_samples: Floats, time_s: float
    ) -> Tracker | None:
        """Start a lock from the initial estimates and verify that it holds. Return None after recording a fault."""
        streams, channel, rate_hz = self._streams, self._estimates.channel, self._streams.sample_rate_hz
        clock_offsets = (streams.tuned_hz + offsets * rate_hz) / streams.carrier_hz
        clocks = ClockTracker.from_acquisition(time_s, offsets * rate_hz, delay_samples, clock_offsets, rate_hz)
        tracker = Tracker(self._estimates, self._log, clocks, present_mask, rate_hz)
        dwell = self._switcher.schedule_dwell(channel.reference_state, tracked=False)
        for _ in range(self._compute_timeout_frames()):
            received_frame = exchange_frame(streams, tracker, sounding=True)
            if received_frame.dwell is dwell and (response := tracker.measure_response(received_frame)):
                break
        else:
            self.record_lock_fault(present_mask, Cause.NO_PILOTS)
            return None
        if (missing_mask := present_mask & ~response.detected_mask).any():
            self.record_lock_fault(missing_mask, Cause.NO_PILOTS)
            return None
        tracker.reset_origin(received_frame)
        tracker.set_reference(received_frame, response)
        dwell.is_tracked = True
        for _ in range(SETTLING_FRAMES):
            exchange_frame(self._streams, tracker)
        # The first frame was measured before the rates were known, so it is adequate for locking but not for
        # equalizing.
        channel.invalidate_responses()
        if not tracker.is_locked:
            self.record_lock_fault(tracker.lost_mask, Cause.SLIP)
            return None
        return tracker
