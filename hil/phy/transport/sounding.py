"""Sounding mirror states relative to one tracked carrier per transmitter.

A mirror switch is indistinguishable from a jump of the oscillators. The states are therefore measured between dwells in
the reference state, where the carriers are tracked, and each carrier's angle is interpolated across the gap.
"""

from dataclasses import dataclass, replace

import numpy as np

from hil.arrays import POWER_EPSILON, Floats, Ints, Numbers, compute_power
from hil.link import Sounding
from hil.phy.estimation.clock_tracker import OUTLIER_THRESHOLD
from hil.phy.estimation.estimates import LinkEstimates
from hil.phy.estimation.pilot_fit import Response
from hil.phy.io.mirror_switcher import MirrorSwitcher
from hil.phy.io.streams import Streams
from hil.phy.synchronization.control_loop import exchange_frame
from hil.phy.synchronization.faults import Cause
from hil.phy.synchronization.link_log import LinkLog
from hil.phy.synchronization.received_frame import ReceivedFrame
from hil.phy.synchronization.synchronizer import Synchronizer
from hil.phy.waveform.equalization import compute_notch_power, compute_reference_gains
from hil.phy.waveform.frame import FRAME_CENTRE, PILOT_SYMBOLS, SILENT_SYMBOL, SOUNDING_SYMBOLS

MAX_FAILURES = 8
"""Number of consecutive passes without a measurement after which the sounding fails."""
MAX_STATES_PER_GAP = 8
MAX_DWELL_FRAMES = 6
"""Each pass dwells one frame longer, up to this limit, to outlast interference and avoid synchronizing with it."""
MAX_INTERPOLATION_VARIANCE_RAD2 = 1e-4
"""Low-noise clocks get fewer dwells in the reference state, while the interpolation error is below this (-40 dB)."""
MIN_FLUCTUATION = 2e-3
"""The minimum `fluctuation` that counts as a jump, relative to the path power. A 10% step in mid-frame produces it."""
PROBE_STATE_COUNT = 8
CALIBRATION_FRAMES = 16, 40
"""Idle frames before and after the first sounding, from which the channel drift and the clock noise are estimated."""


@dataclass(frozen=True)
class _Measurement:
    response: Response
    time_s: float
    angle_rad: Floats
    """The carrier angles to which `response` is relative."""
    interpolation_variance_rad2: float = 0.0


class Sounder:
    """Measures the responses of mirror states at one carrier."""

    def __init__(
        self,
        streams: Streams,
        switcher: MirrorSwitcher,
        estimates: LinkEstimates,
        log: LinkLog,
        synchronizer: Synchronizer,
        target_snr_db: float | None,
    ) -> None:
        self._streams, self._switcher, self._estimates, self._log = streams, switcher, estimates, log
        self._synchronizer, self._target_snr_db = synchronizer, target_snr_db

    def ensure_calibrated(self) -> None:
        """Acquire the lock if necessary. On the first call, also probe states to select the reference and the drive."""
        tracker, levels = self._synchronizer.acquire_lock(), self._estimates.levels
        if levels.is_calibrated:
            return
        for _ in range(CALIBRATION_FRAMES[0]):
            exchange_frame(self._streams, tracker)
        states = self._estimates.sample_states(PROBE_STATE_COUNT)
        powers = np.column_stack([response.powers for response in self.measure_states(states)])
        levels.calibrate_drive(self._target_snr_db, powers[~self._synchronizer.absent_mask])
        self._select_reference_state(states, powers)
        tracker = self._synchronizer.acquire_lock()
        for _ in range(CALIBRATION_FRAMES[1]):
            exchange_frame(self._streams, tracker)
        self._log.pop_cost()  # Calibration is not charged to any round.

    def measure_states(self, states: Ints) -> list[Response]:
        """Return a response for each entry of `states`, and store it in the channel tracker.

        Each entry takes one dwell and one usable frame, in the order of `states`.
        """
        channel, levels, switcher = self._estimates.channel, self._estimates.levels, self._switcher
        measurements: dict[int, _Measurement] = {}
        failure_count, conditions, silent_powers, dwell_frames = 0, None, [], 1
        while pending_indices := [index for index in range(len(states)) if index not in measurements]:
            if failure_count == MAX_FAILURES:
                raise self._log.create_error(f"sounding failed {MAX_FAILURES} consecutive times")
            sounding_pass, guard_frames = (
                _SoundingPass(
                    self._streams,
                    switcher,
                    self._estimates,
                    self._log,
                    self._synchronizer,
                    states[pending_indices].tolist(),
                    dwell_frames,
                ),
                switcher.min_guard_frames,
            )
            pass_measurements = sounding_pass.measure_entries()
            silent_powers += sounding_pass.silent_powers
            dwell_frames = min(dwell_frames + 1, MAX_DWELL_FRAMES)
            # Earlier measurements are invalid if the epoch has changed, or if the guard time was too short for them.
            is_invalidated = bool(measurements) and conditions != (channel.epoch, switcher.min_guard_frames)
            if is_invalidated:
                measurements = {}
            if switcher.min_guard_frames == guard_frames:
                measurements |= {pending_indices[index]: result for index, result in pass_measurements.items()}
            conditions, failure_count = (
                (channel.epoch, switcher.min_guard_frames),
                0 if pass_measurements and not is_invalidated else failure_count + 1,
            )
        for index, state in enumerate(states.tolist()):
            response = measurements[index].response
            variance_rad2 = (
                response.gain_variance / (response.powers + POWER_EPSILON)
                + measurements[index].interpolation_variance_rad2
            )
            channel.store_response(state, response, variance_rad2.clip(max=1), measurements[index].time_s)
        channel.prune_responses(sounded_count=len(states))
        # The fallback if every silent symbol had interference.
        baseline_power = self._estimates.interference.baseline_power
        levels.update_noise(*np.transpose(silent_powers or [(baseline_power, baseline_power)]))
        responses = [measurements[index].response for index in range(len(states))]
        residual_power, signal_power = np.mean(
            [(result.residual_power.mean(), result.powers.sum()) for result in responses], axis=0
        ).tolist()
        levels.update_distortion(residual_power, signal_power)
        return responses

    def measure_sounding(
        self, states: Ints, visit_count: int, transmitter_indices: Ints, *, with_headroom: bool
    ) -> Sounding:
        """Measure `states`, and set their reference gains.

        Args:
            states: (states,).
            visit_count: The number of measurements to average for each state.
            transmitter_indices: Each device's transmitter, (devices,).
            with_headroom: Whether to lower the gains, so that the equalizer can compensate for channel drift.
        """
        channel, levels, synchronizer = self._estimates.channel, self._estimates.levels, self._synchronizer
        responses = self.measure_states(np.repeat(states, visit_count))
        tones = np.array([response.tones for response in responses])
        tones = tones.reshape(len(states), visit_count, *tones.shape[1:]).mean(1)
        gains = channel.compute_gains_with_headroom(tones) if with_headroom else compute_reference_gains(tones)
        powers = compute_power(tones).mean(-1).T
        for state, row in zip(states.tolist(), gains, strict=True):
            channel.set_reference_gains(state, row)
        levels.limit_drive(powers)
        self._select_reference_state(states, powers)
        gain_variance = np.mean([response.gain_variance for response in responses], axis=0)
        notch_fraction = compute_notch_power(tones, gains).sum() / (compute_power(gains).sum() + POWER_EPSILON)
        return Sounding(
            states=states,
            gains=gains.T[transmitter_indices],
            gain_variance=gain_variance[transmitter_indices] / visit_count,
            noise_power=levels.noise_power / levels.drive**2,
            angle_variance_rad2=self._estimates.oscillators.angle_variance_rad2.clip(0)[transmitter_indices],
            epoch=channel.epoch,
            cost=self._log.pop_cost(),
            interference_power=levels.interference_power / levels.drive**2,
            distortion=levels.distortion + float(notch_fraction),
            lost=tuple(np.flatnonzero(synchronizer.absent_mask[transmitter_indices]).tolist()),
            lost_because=str(synchronizer.get_absence_fault()) if synchronizer.absent_mask.any() else "",
        )

    def _select_reference_state(self, states: Ints, powers: Floats) -> None:
        """Make the best of `states` the reference state if that more than doubles the weakest relative power gain.

        `powers` are the power gains, (transmitters, states). Each transmitter's are normalized by their mean.
        """
        channel, present_mask = self._estimates.channel, ~self._synchronizer.absent_mask
        mean_powers = powers[present_mask].mean(axis=1)
        min_relative_powers = (powers[present_mask] / mean_powers[:, None]).min(axis=0)
        if min_relative_powers.max() > 2 * (channel[channel.reference_state].powers[present_mask] / mean_powers).min():
            channel.reference_state = int(states[min_relative_powers.argmax()])


class _SoundingPass:
    """One continuous sweep over the states. It retains the measurements between two usable reference frames."""

    def __init__(
        self,
        streams: Streams,
        switcher: MirrorSwitcher,
        estimates: LinkEstimates,
        log: LinkLog,
        synchronizer: Synchronizer,
        states: list[int],
        dwell_frames: int,
    ) -> None:
        self._streams, self._switcher, self._estimates, self._log = streams, switcher, estimates, log
        self._synchronizer, self._tracker = synchronizer, synchronizer.acquire_lock()
        self._states, self._dwell_frames = states, dwell_frames
        self._entry_by_frame: dict[int, int | None] = {}
        """By frame number, the index of the entry measured in that frame, or None for the reference state."""
        self._anchor: tuple[float, Floats] | None = None
        """The time and the carrier angles of the last usable reference frame."""
        self._pending_measurements: dict[int, _Measurement] = {}
        self._measurements: dict[int, _Measurement] = {}
        self._is_aborted = False
        self.silent_powers: list[tuple[float, float]] = []
        """The mean and the median power of each silent symbol without interference."""

    def measure_entries(self) -> dict[int, _Measurement]:
        streams, channel = self._streams, self._estimates.channel
        switcher, reference = self._switcher, channel.reference_state
        first_frame, due_frame, reset_count = streams.next_frame, 0, switcher.reset_count
        for visit_index, entry_index in enumerate(self._plan_visits()):
            is_tracked = entry_index is None and (visit_index > 0 or channel.is_fresh(reference, streams.time_s))
            dwell = switcher.schedule_dwell(
                reference if entry_index is None else self._states[entry_index], due_frame, tracked=is_tracked
            )
            while dwell.settled_frame is None and not self._is_aborted:
                self._process_frame()
            if self._is_aborted:
                break
            start_frame = max(dwell.settled_frame or 0, first_frame, due_frame)
            due_frame = start_frame + self._dwell_frames
            self._entry_by_frame |= dict.fromkeys(range(start_frame, due_frame), entry_index)
        else:
            switcher.schedule_dwell(
                reference, due_frame
            )  # The board's response confirms that it held the preceding states.
        while (self._entry_by_frame or switcher.is_busy) and not self._is_aborted:
            self._process_frame()
        switcher.cancel_pending()
        self._log.charge_frames(max(due_frame - first_frame, 0), len(SOUNDING_SYMBOLS), self._estimates.levels.drive)
        if switcher.reset_count != reset_count:
            self._log.record_fault(Cause.BOARD_RESET)
            return {}
        return self._measurements

    def _plan_visits(self) -> list[int | None]:
        """Return the entry indices in visiting order, with None for each dwell in the reference state."""
        streams, oscillators = self._streams, self._estimates.oscillators
        dwell_s = self._switcher.min_guard_frames * streams.frame_s
        group_sizes = range(2, MAX_STATES_PER_GAP + 1)
        group_size = 1 + sum(
            oscillators.compute_interpolation_variance_rad2((group_size + 1) * dwell_s)
            < MAX_INTERPOLATION_VARIANCE_RAD2
            for group_size in group_sizes
        )
        visits: list[int | None] = [None]
        for start_index in range(0, len(self._states), group_size):
            visits += [*range(start_index, min(start_index + group_size, len(self._states))), None]
        return visits

    def _process_frame(self) -> None:
        received_frame = exchange_frame(self._streams, self._tracker, sounding=True)
        if (
            received_frame.correction
            and received_frame.correction.is_sounding
            and not received_frame.quality.interference_mask[SILENT_SYMBOL]
        ):
            powers = np.sort(compute_power(received_frame.grid[SILENT_SYMBOL]))
            self.silent_powers.append((float(powers.mean()), float(powers[len(powers) // 2])))
        if received_frame.frame_number in self._entry_by_frame:
            entry_index = self._entry_by_frame.pop(received_frame.frame_number)
            if received_frame.correction is None:
                self._is_aborted = True
            elif self._anchor is None:
                self._set_first_anchor(received_frame)
            elif entry_index is None:
                self._set_next_anchor(received_frame)
            elif entry_index not in self._pending_measurements and (
                response := self._measure_stable_response(received_frame)
            ):
                self._pending_measurements[entry_index] = _Measurement(
                    response, *self._get_carrier_angles(received_frame)
                )
        self._is_aborted |= not self._tracker.is_locked

    def _get_carrier_angles(self, received_frame: ReceivedFrame) -> tuple[float, Floats]:
        time_s = self._streams.get_frame_time_s(received_frame.frame_number, FRAME_CENTRE)
        return time_s, self._tracker.predict_angles_rad(time_s)

    def _measure_stable_response(self, received_frame: ReceivedFrame) -> Response | None:
        """Return the frame's response, or None if it is unusable or a gain's magnitude changes within it.

        The measurement omits symbols with interference, so such a change is attributed to the mirrors.
        """
        channel, response = self._estimates.channel, self._tracker.measure_response(received_frame)
        if response is None:
            return None
        powers, latency_s = response.powers, self._streams.latency_s
        # A random walk's variance about its mean is a sixth of its final variance. The tolerance includes the channel
        # drift over one latency, so that drift is not mistaken for a jump.
        tolerance = (
            MIN_FLUCTUATION * channel.compute_path_powers(powers)
            + OUTLIER_THRESHOLD * channel.compute_drift_rates(powers) * latency_s / 6
        )
        return None if self._handle_gain_jumps(response.fluctuation > tolerance) else response

    def _handle_gain_jumps(self, jump_mask: Numbers) -> bool:
        """Record and return whether any gain jumped.

        A mirror affects all gains, so a late switch is suspected only if at least half of them jumped.
        """
        if jump_mask.any():
            self._log.record_fault(Cause.GAIN_STEPS, jump_mask)
        if 2 * jump_mask.sum() >= self._tracker.present_mask.sum():
            self._switcher.record_gain_jump()
            self._is_aborted = True
        return bool(jump_mask.any())

    def _set_first_anchor(self, received_frame: ReceivedFrame) -> None:
        """Set the first anchor. The pass aborts unless a frame of the first dwell defines the carrier angles."""
        response = self._measure_stable_response(received_frame)
        if response is None:
            self._is_aborted |= (
                received_frame.frame_number + 1 not in self._entry_by_frame
                or self._entry_by_frame[received_frame.frame_number + 1] is not None
            )
        elif (missing_mask := self._tracker.present_mask & ~response.detected_mask).any():
            self._log.record_fault(Cause.NO_PILOTS, missing_mask)
            self._synchronizer.drop_lock()
            self._is_aborted = True
        else:
            self._tracker.set_reference(received_frame, response)
            self._anchor = self._get_carrier_angles(received_frame)

    def _set_next_anchor(self, received_frame: ReceivedFrame) -> None:
        if received_frame.gain_jump_mask is None or self._handle_gain_jumps(received_frame.gain_jump_mask):
            self._pending_measurements = {}
        elif self._anchor and not received_frame.quality.interference_mask[PILOT_SYMBOLS].all():
            anchor = self._get_carrier_angles(received_frame)
            self._interpolate_angles(self._anchor, anchor)
            self._anchor, self._pending_measurements = anchor, {}

    def _interpolate_angles(self, before: tuple[float, Floats], after: tuple[float, Floats]) -> None:
        """Store the measurements between two anchors, rotated to the interpolated carrier angles."""
        gap_s = after[0] - before[0]
        interpolation_variance_rad2 = self._estimates.oscillators.compute_interpolation_variance_rad2(gap_s)
        for entry_index, measurement in self._pending_measurements.items():
            angle_rad = before[1] + (after[1] - before[1]) * (measurement.time_s - before[0]) / gap_s
            curvature_s2 = (measurement.time_s - before[0]) * (measurement.time_s - after[0]) / 2
            angle_rad += self._estimates.oscillators.frequency_drift * curvature_s2
            rotation = np.exp(1j * (measurement.angle_rad - angle_rad)).astype(np.complex64)
            response = replace(measurement.response, tones=measurement.response.tones * rotation[:, None])
            self._measurements[entry_index] = _Measurement(
                response, measurement.time_s, angle_rad, interpolation_variance_rad2
            )
