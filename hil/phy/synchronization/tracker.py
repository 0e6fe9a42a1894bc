"""The receiver's side of a lock: tracking the pilots of received frames, and predicting corrections from them."""

from dataclasses import replace

import numpy as np

from hil.arrays import POWER_EPSILON, Complexes, Floats, Numbers
from hil.link import State
from hil.phy.estimation.clock_tracker import ClockTracker, wrap_angle
from hil.phy.estimation.estimates import LinkEstimates
from hil.phy.estimation.interference import FrameQuality, measure_narrowband_power
from hil.phy.estimation.iq_imbalance import cancel_images
from hil.phy.estimation.pilot_fit import (
    PilotFit,
    Response,
    align_responses,
    compute_min_sounding_symbols,
    fit_pilots,
    fit_sounding,
)
from hil.phy.io.device.commands import Correction
from hil.phy.io.streams import RawFrame
from hil.phy.synchronization.faults import Cause
from hil.phy.synchronization.link_log import LinkLog
from hil.phy.synchronization.received_frame import ReceivedFrame
from hil.phy.waveform import frame
from hil.phy.waveform.frame import FRAME_CENTRE, PILOT_SYMBOLS, SOUNDING_SYMBOLS, TONE_RAD, compute_phasors
from hil.serialization import from_stored, to_stored

LOCK_LOSS_FRAMES = 3
"""Number of consecutive frames without a transmitter's pilots after which the lock is lost."""
MIN_NOISE_FRACTION = 0.7
"""Lower limit of a symbol's noise, as a fraction of its unused bins' level, whose standard deviation is 24%."""
_PILOT_CENTRES: list[float] = frame.SYMBOL_CENTRES[PILOT_SYMBOLS].tolist()


class Tracker:
    """The estimates of one lock, from its acquisition until it is dropped. It performs no I/O."""

    def __init__(
        self,
        estimates: LinkEstimates,
        log: LinkLog,
        clocks: ClockTracker,
        present_mask: Numbers,
        sample_rate_hz: float,
    ) -> None:
        self._estimates, self._log, self._clocks = estimates, log, clocks
        self._present_mask, self._sample_rate_hz = present_mask, sample_rate_hz
        self._in_flight: dict[int, Correction] = {}
        """The corrections of the frames that have not been received yet, by frame number."""
        self._next_uncorrected_frame = 0
        self._missing_frames = np.zeros(len(present_mask), dtype=int)
        self._last_tracked = (-1, -1)
        """The frame number and the mirror state of the last tracked frame."""
        self.equalizer: Complexes
        """That of the latest correction, (transmitters, tones)."""
        self.equalizer = self._flat_response = np.outer(present_mask, np.ones(len(frame.TONES))).astype(np.complex64)

    @property
    def present_mask(self) -> Numbers:
        """The tracked transmitters. Nothing is written to the others, so their queue lengths are unknown."""
        return self._present_mask.copy()

    @property
    def next_uncorrected_frame(self) -> int:
        """One more than the frame number of the last correction."""
        return self._next_uncorrected_frame

    @property
    def lost_mask(self) -> Numbers:
        """The transmitters whose pilots have been missing for `LOCK_LOSS_FRAMES`."""
        return self._missing_frames >= LOCK_LOSS_FRAMES

    @property
    def is_locked(self) -> bool:
        return bool(self._missing_frames.max() < LOCK_LOSS_FRAMES)

    @property
    def residual_offsets_hz(self) -> Floats:
        """The CFOs that remain after tuning the LOs."""
        return np.asarray(self._clocks.angle.rate / (2 * np.pi))

    @property
    def clock_offsets(self) -> Floats:
        return np.asarray(-self._clocks.delay.rate / self._sample_rate_hz)

    def predict_angles_rad(self, time_s: float) -> Floats:
        return self._clocks.angle.extrapolate_value(time_s)

    def create_correction(
        self, frame_number: int, lead_frames: int, state: int | None, *, sounding: bool
    ) -> Correction:
        """Return the correction of frame `frame_number`, and retain it until that frame is received.

        Args:
            frame_number: The frame to correct.
            lead_frames: The loop latency in frames.
            state: The mirror state to equalize for, or None for no equalization.
            sounding: Whether the frame is a sounding frame.
        """
        clocks, time_s, rate_hz = self._clocks, self._get_frame_time_s(frame_number), self._sample_rate_hz
        correction = Correction(
            angle_rad=clocks.angle.extrapolate_value(time_s),
            angle_step_rad=clocks.angle.extrapolate_rate(self._get_frame_time_s(frame_number, FRAME_CENTRE)) / rate_hz,
            delay_samples=clocks.delay.extrapolate_value(time_s),
            delay_step=clocks.delay.rate / rate_hz,
            equalizer=self._flat_response if state is None else self._estimates.channel[state].compute_equalizer(),
            images=self._estimates.images.coefficients[:-1],
            drive=self._estimates.levels.drive,
            is_sounding=sounding,
            is_fresh=not sounding and clocks.has_converged and self._last_tracked[0] == frame_number - lead_frames,
        )
        self._next_uncorrected_frame, self.equalizer = frame_number + 1, correction.equalizer
        self._in_flight[frame_number] = correction
        return correction

    def discard_correction(self, frame_number: int) -> None:
        """Record that frame `frame_number` was not transmitted completely, so that its pilots are not tracked."""
        del self._in_flight[frame_number]

    def process_frame(self, raw_frame: RawFrame) -> ReceivedFrame:
        """Demodulate `raw_frame`, update the estimates from its pilots, and pass it to the log's observer."""
        frame_number, raw_samples, dwell = raw_frame.frame_number, raw_frame.samples, raw_frame.dwell
        correction = self._in_flight.pop(frame_number, None)
        samples = cancel_images(raw_samples, np.asarray(self._estimates.images.coefficients[-1]))
        spectra = frame.compute_spectra(samples)
        quality = self._estimates.interference.assess_frame(raw_samples, spectra)
        grid, fit, jump_mask = frame.unscramble(spectra, frame_number), None, None
        if correction and quality.is_clipped:
            self._log.record_fault(Cause.CLIPPING)
            if quality.is_overdriven:
                self._estimates.levels.reduce_drive(correction.drive)
        if correction and dwell and dwell.is_tracked and dwell.state in self._estimates.channel:
            fit, jump_mask = self._track_frame(frame_number, grid, quality, correction, dwell.state)
        received_frame = ReceivedFrame(frame_number, samples, grid, quality, correction, dwell, fit, jump_mask)
        self._log.on_frame(received_frame)
        return received_frame

    def measure_response(self, received_frame: ReceivedFrame) -> Response | None:
        """Return the responses in a sounding frame, relative to the tracker's predicted carriers and delays.

        Symbols with interference are omitted. The result is None if too few remain or the frame is unusable.
        """
        correction, quality, angle = received_frame.correction, received_frame.quality, self._clocks.angle
        if correction is None or quality.is_clipped:
            return None
        interference_mask = quality.interference_mask[SOUNDING_SYMBOLS] | (
            measure_narrowband_power(received_frame.grid[SOUNDING_SYMBOLS]) > 0
        )
        symbol_indices = SOUNDING_SYMBOLS[~interference_mask]
        if len(symbol_indices) < compute_min_sounding_symbols(len(self._present_mask)):
            self._log.record_fault(Cause.INTERFERENCE)
            return None
        offsets_s = frame.SYMBOL_CENTRES[symbol_indices] / self._sample_rate_hz
        angles_rad = (
            angle.extrapolate_value(self._get_frame_time_s(received_frame.frame_number))[:, None]
            + angle.extrapolate_rate(self._get_frame_time_s(received_frame.frame_number, FRAME_CENTRE))[:, None]
            * offsets_s
        )
        correction_rad, images = correction.compute_angles_rad(symbol_indices), self._estimates.images
        fit = fit_sounding(
            received_frame.grid[symbol_indices] / np.float32(correction.drive),
            received_frame.frame_number,
            symbol_indices,
            angles_rad - correction_rad,
            self._compute_delay_error(received_frame.frame_number, correction),
            float(quality.noise_powers[symbol_indices].mean()) / correction.drive**2,
        )
        images.update_coefficients(
            fit,
            received_frame.frame_number,
            symbol_indices,
            correction_rad,
            np.r_[correction.images, images.coefficients[-1]],
        )
        return replace(
            fit.response,
            tones=fit.response.tones * self._flat_response,
            fluctuation=fit.response.fluctuation * self._present_mask,
        )

    def reset_origin(self, received_frame: ReceivedFrame) -> None:
        """Make `received_frame` the origin of the tracked angles and delays, leaving their rates unchanged."""
        self._clocks.reset_variances(self._get_frame_time_s(received_frame.frame_number, FRAME_CENTRE))

    def set_reference(self, received_frame: ReceivedFrame, response: Response) -> None:
        """Define the tracked angles and delays relative to `response`, a sounding of the reference state."""
        channel, state, clocks = self._estimates.channel, self._estimates.channel.reference_state, self._clocks
        time_s, is_unchanged = self._get_frame_time_s(received_frame.frame_number, FRAME_CENTRE), False
        if state in channel:
            # Aligning with the stored response keeps all previously sounded gains valid.
            tones, angle_rad, delay_error_samples = align_responses(response.tones, channel[state].tones)
            is_unchanged = channel.is_unchanged(state, tones, response.gain_variance, time_s)
        if not is_unchanged:
            tones, angle_rad, delay_error_samples = align_responses(response.tones, self._flat_response)
            channel.invalidate_responses()
            channel.advance_epoch()
        clocks.predict_angles(max(time_s, clocks.angle.time_s), self._estimates.oscillators)
        clocks.shift_origins(
            angle_rad,
            response.gain_variance / (response.powers + POWER_EPSILON),
            delay_error_samples * self._present_mask,
        )
        channel.store_response(state, replace(response, tones=tones), np.zeros(len(tones)), time_s)
        self._last_tracked = (received_frame.frame_number, state)

    def get_state(self) -> State:
        return {
            "tracker": to_stored(self._clocks),
            "present": self.present_mask,
            "in_flight": [
                [frame_number, to_stored(correction)] for frame_number, correction in self._in_flight.items()
            ],
            "frames_written": self._next_uncorrected_frame,
            "missing_frames": self._missing_frames.copy(),
            "last_tracked": list(self._last_tracked),
        }

    @classmethod
    def from_state(cls, estimates: LinkEstimates, log: LinkLog, sample_rate_hz: float, state: State) -> Tracker:
        tracker = cls(estimates, log, from_stored(ClockTracker, state["tracker"]), state["present"], sample_rate_hz)
        tracker._in_flight = {
            frame_number: from_stored(Correction, correction) for frame_number, correction in state["in_flight"]
        }
        tracker._next_uncorrected_frame, tracker._missing_frames = state["frames_written"], state["missing_frames"]
        tracker._last_tracked = tuple(state["last_tracked"])
        return tracker

    def _get_frame_time_s(self, frame_number: int, sample_offset: float = 0.0) -> float:
        return frame.compute_frame_time_s(frame_number, sample_offset, self._sample_rate_hz)

    def _compute_delay_error(self, frame_number: int, correction: Correction) -> Floats:
        """Return the delay now predicted for frame `frame_number`, minus the delay that `correction` compensated."""
        corrected_delay = correction.delay_samples + correction.delay_step * FRAME_CENTRE
        return (
            self._clocks.delay.extrapolate_value(self._get_frame_time_s(frame_number, FRAME_CENTRE)) - corrected_delay
        )

    def _track_frame(
        self, frame_number: int, grid: Complexes, quality: FrameQuality, correction: Correction, state: int
    ) -> tuple[PilotFit, Numbers | None]:
        """Update the estimates from the pilots in `grid`. Return `ReceivedFrame.fit` and `gain_jump_mask`."""
        channel, time_s = self._estimates.channel, self._get_frame_time_s(frame_number, FRAME_CENTRE)
        delay_advances = -self._compute_delay_error(frame_number, correction).astype(np.float32)
        prefilter = correction.equalizer * compute_phasors(delay_advances[:, None] * TONE_RAD)
        interference_mask = quality.interference_mask[PILOT_SYMBOLS]
        fit = fit_pilots(
            grid.take(PILOT_SYMBOLS, axis=0) * (1 / float(correction.drive)),
            frame_number,
            channel[state].tones * prefilter,
            interference_mask,
            quality.noise_powers[PILOT_SYMBOLS] * (MIN_NOISE_FRACTION / correction.drive**2),
        )
        self._missing_frames = (self._missing_frames + 1) * fit.lost_mask
        if fit.lost_mask.any():
            return fit, None
        # Clipping distorts the pilots' magnitudes, but not their angles.
        jump_mask, is_accepted = (
            (None, True) if quality.is_clipped else channel.update_magnitudes(state, fit, self._present_mask, time_s)
        )
        if is_accepted:
            channel_noise = channel.compute_angle_noise(state)
            self._track_carriers(frame_number, correction, fit, interference_mask, state, channel_noise)
            self._clocks.update_delays(time_s, fit.delay_error_samples, fit.delay_variance)
            if not quality.is_clipped:
                channel.update_shapes(state, fit, prefilter, channel_noise, time_s)
            self._last_tracked = (frame_number, state)
        return fit, jump_mask

    def _track_carriers(
        self,
        frame_number: int,
        correction: Correction,
        fit: PilotFit,
        interference_mask: Numbers,
        state: int,
        channel_noise: Floats,
    ) -> None:
        clocks, oscillators, channel = self._clocks, self._estimates.oscillators, self._estimates.channel
        angles_rad = correction.compute_angles_rad(PILOT_SYMBOLS) + fit.angles_rad
        variances, innovation_ratios = fit.angle_variance_rad2, []
        is_consecutive, has_switched = self._last_tracked == (frame_number - 1, state), self._last_tracked[1] != state
        # In consecutive frames, the first pilot is adjacent to the previous frame's last and adds almost no
        # information. After a switch, the first pilot without interference measures the state's angle drift.
        first_index = int(interference_mask.argmin()) if has_switched else int(is_consecutive)
        for index in range(first_index, len(PILOT_SYMBOLS)):
            time_s = self._get_frame_time_s(frame_number, _PILOT_CENTRES[index])
            clocks.predict_angles(time_s, oscillators, channel_noise)
            if has_switched and index == first_index:
                innovation_rad = wrap_angle(angles_rad[:, index] - clocks.angle.value)
                expected_variance = clocks.angle.value_variance + variances[:, index]
                angles_rad -= channel.update_angles_after_switch(state, time_s, innovation_rad, expected_variance)[
                    :, None
                ]
            innovation_ratios.append(clocks.update_angles(angles_rad[:, index], variances[:, index]))
        mean_ratio = (innovation_ratios[-2:][0] + innovation_ratios[-1]) / 2  # Of the last two, or of the only one.
        oscillators.update_phase_noise(np.where(self._present_mask, mean_ratio, 1.0))
        clocks.measure_slopes(oscillators)
        if correction.is_fresh:
            oscillators.update_angle_variance(fit.angles_rad[:, 1], variances[:, 1])
