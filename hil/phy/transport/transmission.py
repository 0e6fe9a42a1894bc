"""Transmitting a burst, with retransmission until every OFDM symbol has been delivered.

A frame that was corrupted by a slip, clipping or a late mirror switch is retransmitted entirely. Of a frame with
interference, only the affected symbols are retransmitted.
"""

from dataclasses import dataclass
from itertools import groupby

import numpy as np

from hil.arrays import Complexes, Floats, Ints, compute_power
from hil.errors import InputError
from hil.link import Burst, Cost
from hil.phy.estimation.interference import measure_narrowband_power
from hil.phy.io.device.commands import NO_SENDER, PayloadFormat, PayloadSelection
from hil.phy.synchronization.control_loop import exchange_frame
from hil.phy.synchronization.faults import Cause
from hil.phy.synchronization.received_frame import ReceivedFrame
from hil.phy.synchronization.tracker import Tracker
from hil.phy.transport.carrier import Carrier
from hil.phy.transport.manifest import Manifest, Slot, assign_slots
from hil.phy.waveform.frame import PAYLOAD_SYMBOLS, PILOT_SYMBOLS, TONES
from hil.phy.waveform.spreading import SPREAD_KINDS, count_frames, count_symbols

MAX_FRAMES = 100_000
"""The maximum burst length. The received samples of this many frames take 3.3 GB."""
MAX_FAILURES = 8
"""Number of consecutive passes without sufficient progress after which the transmission fails."""
MAX_INTERFERENCE_FAILURES = 3
"""The limit once every symbol has been received, some with interference. The least disturbed copies are then used."""
MIN_PROGRESS_FRAMES, MIN_PROGRESS_FRACTION = 16, 0.15
"""A pass makes sufficient progress if it delivers this many frames, or this fraction of the pending symbols."""
MAX_LATE_FRACTION = 0.5
"""The latency is increased after a pass in which more than this fraction of the frames were late. A design choice."""
MAX_UNTRACKED_DRIFT = 0.01
"""A state whose gains may have drifted by this fraction of their power (-20 dB) is tracked before it carries payload.
"""

_PAYLOAD_SYMBOL_COUNT = len(PAYLOAD_SYMBOLS)


@dataclass(frozen=True)
class _FrameAssignment:
    """The payload symbols assigned to one frame."""

    slot_index: int
    symbol_indices: Ints
    """For each payload symbol of the frame, the index of the slot's OFDM symbol that it carries."""


@dataclass(frozen=True)
class _DeliveredFrame:
    """A received frame whose payload is usable."""

    assignment: _FrameAssignment
    frame_number: int
    samples: Complexes
    drive: float
    clean_pilot_mask: Floats
    interference_powers: Floats
    """The interference power in each payload symbol, or zero where there was none."""


class Transmission:
    """The receiver's side of one burst: it schedules the frames and collects their samples, and reads no row."""

    def __init__(self, carrier: Carrier, burst: Burst, spreading_seed: int) -> None:
        self._streams, self._switcher, self._log = carrier.streams, carrier.switcher, carrier.log
        self._estimates, self._synchronizer, self._sounder = carrier.estimates, carrier.synchronizer, carrier.sounder
        self._burst, self._transmitter_count, self._seed = burst, carrier.streams.transmitter_count, spreading_seed
        self._transmitter_indices = burst.payload.senders % self._transmitter_count
        self._slots = assign_slots(self._transmitter_indices, burst.precoders)
        self._states = [int(burst.states[slot.phase]) for slot in self._slots]
        self._frame_count = count_frames(burst.kind, burst.payload.length)
        if (total_frame_count := len(self._slots) * self._frame_count) > MAX_FRAMES:
            raise InputError(
                f"a burst on radios holds at most {MAX_FRAMES:,} frames, and this one needs {total_frame_count:,}; "
                "use a smaller model, fewer phases, or fewer devices for each transmitter"
            )
        self._slot_senders = [self._select_senders(slot) for slot in self._slots]
        self.payload_format = PayloadFormat(burst.kind, burst.payload.length, spreading_seed, self._frame_count)
        self._delivered_frames: list[_DeliveredFrame] = []
        self._source_indices = np.zeros((len(self._slots), self._frame_count * _PAYLOAD_SYMBOL_COUNT), dtype=int)
        """The index of each symbol's best copy among the payload symbols of all delivered frames."""
        self._interference_powers = np.full(self._source_indices.shape, np.inf)
        """The interference power in that copy, or infinity while there is no copy."""
        self._frames_sent = np.zeros(len(self._slots))
        self._drive_powers = np.zeros((len(self._slots), self._transmitter_count))
        """The sum over each slot's frames of the drive's power times the equalizer's, (slots, transmitters)."""
        self._pass_count, self._peak = 0, 0.0

    @property
    def interference_fraction(self) -> float:
        """The fraction of the received symbols that had interference."""
        return float(np.mean([delivered_frame.interference_powers > 0 for delivered_frame in self._delivered_frames]))

    def deliver_burst(self) -> bool:
        """Deliver the burst, whose payload must be loaded. Return False if a required transmitter is absent."""
        failure_count, required_indices = 0, self._transmitter_indices[self._burst.precoders.any(axis=1)]
        while pending_count := np.count_nonzero(self._interference_powers):
            if failure_count >= MAX_INTERFERENCE_FAILURES and np.isfinite(self._interference_powers).all():
                break
            if failure_count == MAX_FAILURES:
                raise self._log.create_error(f"burst transmission failed {MAX_FAILURES} consecutive times")
            self._refresh_states()
            if self._synchronizer.absent_mask[required_indices].any():
                return False
            for delivered_frame in self._run_pass():
                self._store_frame(delivered_frame)
            delivered_count = pending_count - np.count_nonzero(self._interference_powers)
            failure_count = (
                0
                if delivered_count
                >= min(MIN_PROGRESS_FRAMES * _PAYLOAD_SYMBOL_COUNT, MIN_PROGRESS_FRACTION * pending_count)
                else failure_count + 1
            )
            self._pass_count += 1
        self._estimates.levels.recover_drive(self._peak)
        return True

    def build_decoder_inputs(self, reference_gains: Complexes) -> tuple[Manifest, list[Complexes]]:
        """Return the manifest, and the samples of the frames that contain a symbol's best copy.

        Args:
            reference_gains: The gains that the equalizer targeted, (transmitters, phases).
        """
        burst, (frame_indices, symbol_indices) = self._burst, np.divmod(self._source_indices, _PAYLOAD_SYMBOL_COUNT)
        used_frames = [np.unique(row, return_inverse=True) for row in frame_indices]
        best_frames = [self._delivered_frames[index] for indices, _ in used_frames for index in indices.tolist()]
        manifest = Manifest(
            kind=burst.kind,
            length=burst.payload.length,
            spreading_seed=self._seed,
            transmitter_count=self._transmitter_count,
            transmitter_indices=self._transmitter_indices,
            states=burst.states,
            precoders=burst.precoders.astype(complex),
            promised=reference_gains[self._transmitter_indices],
            combiner=None if burst.combiner is None else burst.combiner.astype(complex),
            slot_frame_counts=np.array([len(indices) for indices, _ in used_frames]),
            frame_numbers=np.array([frame.frame_number for frame in best_frames]),
            drives=np.array([frame.drive for frame in best_frames]),
            clean_pilot_mask=np.array([frame.clean_pilot_mask for frame in best_frames]),
            source_indices=np.array([renumbered for _, renumbered in used_frames]) * _PAYLOAD_SYMBOL_COUNT
            + symbol_indices,
        )
        return manifest, [frame.samples for frame in best_frames]

    def compute_payload_cost(self, symbol_rate_hz: float) -> Cost:
        """Return the payload's channel uses, energy and resends, which add to the cost of the frames."""
        burst = self._burst
        uses_per_frame = count_symbols(burst.kind, burst.payload.length) / self._frame_count
        powers = compute_power(burst.precoders) * burst.payload.mean_squares()[:, None]
        energy = uses_per_frame * sum(
            float(drive_powers[self._transmitter_indices[slot.row_indices]] @ powers[slot.row_indices, slot.phase])
            for slot, drive_powers in zip(self._slots, self._drive_powers, strict=True)
        )
        resend_count = max(self._pass_count - 1, 0)
        return Cost(
            payload_uses=uses_per_frame * float(self._frames_sent.sum()),
            energy=energy / symbol_rate_hz,
            resends=resend_count,
        )

    def _refresh_states(self) -> None:
        self._sounder.ensure_calibrated()
        states = np.unique(self._states)
        stale_mask = np.array(
            [not self._estimates.channel.is_fresh(state, self._streams.time_s) for state in states.tolist()]
        )
        if stale_mask.any():
            self._sounder.measure_states(states[stale_mask])

    def _assign_frames(self) -> list[_FrameAssignment]:
        """Group the pending symbols into frames. A partly filled frame repeats symbols."""
        assignments = []
        for slot_index, interference_powers in enumerate(self._interference_powers):
            pending_indices = np.flatnonzero(interference_powers)
            assignments += [
                _FrameAssignment(slot_index, row)
                for row in np.resize(
                    pending_indices, (-(-len(pending_indices) // _PAYLOAD_SYMBOL_COUNT), _PAYLOAD_SYMBOL_COUNT)
                )
            ]
        return assignments

    def _schedule_frames(self) -> dict[int, _FrameAssignment]:
        """Return the assignments by frame number, with one dwell per state, and schedule the mirror switches."""
        streams, switcher, channel = self._streams, self._switcher, self._estimates.channel
        schedule: dict[int, _FrameAssignment] = {}
        first_state = current_state = switcher.commanded_state
        frame_number, due_frame = streams.next_frame, 0
        sorted_assignments = sorted(
            self._assign_frames(),
            key=lambda assignment: (
                self._states[assignment.slot_index] != first_state,
                self._states[assignment.slot_index],
            ),
        )
        for state, assignments in groupby(
            sorted_assignments, key=lambda assignment: self._states[assignment.slot_index]
        ):
            if state != current_state:
                gap_frames = switcher.guard_frames + switcher.spare_frames
                if (
                    channel.relative_drift_rate * (streams.get_frame_time_s(frame_number) - channel[state].updated_s)
                    > MAX_UNTRACKED_DRIFT
                ):
                    gap_frames += streams.lead_frames + 1
                frame_number = max(frame_number, (due_frame or streams.frames_read + streams.backlog + 1) + gap_frames)
                self._log.charge_frames(gap_frames, len(PILOT_SYMBOLS), self._estimates.levels.drive)
            switcher.schedule_dwell(state, due_frame)
            schedule.update(enumerate(assignments, frame_number))
            current_state = state
            due_frame = frame_number = max(schedule) + 1
        switcher.schedule_dwell(state, due_frame)  # The board's response confirms that it held the preceding states.
        return schedule

    def _run_pass(self) -> list[_DeliveredFrame]:
        tracker, streams, switcher = self._synchronizer.acquire_lock(), self._streams, self._switcher
        reset_count, schedule = switcher.reset_count, self._schedule_frames()
        last_frame = max(schedule)
        delivered_frames: list[_DeliveredFrame] = []
        confirmed_count = 0
        """The number of `delivered_frames` that are followed by a frame without a slip."""
        while tracker.is_locked and (
            streams.frames_read <= last_frame or switcher.is_busy or streams.find_unconfirmed_frame() is not None
        ):
            received_frame = self._exchange_frame(tracker, schedule.get(streams.next_frame))
            if received_frame.fit is not None and received_frame.fit.lost_mask.any():
                del delivered_frames[confirmed_count:]  # A slip late in a frame is detectable only in the next frame.
                self._log.record_fault(Cause.DROPOUT, received_frame.fit.lost_mask)
            elif received_frame.fit is not None:
                confirmed_count = len(delivered_frames)
            if received_frame.frame_number in schedule and (
                delivered_frame := self._accept_frame(received_frame, schedule[received_frame.frame_number])
            ):
                delivered_frames.append(delivered_frame)
        switcher.cancel_pending()
        if switcher.reset_count != reset_count:
            self._log.record_fault(Cause.BOARD_RESET)
            self._estimates.channel.invalidate_responses()
            return []
        return self._remove_late_frames(delivered_frames, list(schedule))

    def _remove_late_frames(
        self, delivered_frames: list[_DeliveredFrame], frame_numbers: list[int]
    ) -> list[_DeliveredFrame]:
        """Return the `delivered_frames` that every sender has confirmed. The pass had scheduled `frame_numbers`."""
        streams = self._streams
        end_frame = streams.find_unconfirmed_frame()  # First, since a confirmation follows its reports.
        late_frames = set(filter(streams.is_frame_late, frame_numbers))
        if late_frames:
            self._log.record_fault(Cause.LATE_CORRECTION)
        if len(late_frames) > MAX_LATE_FRACTION * len(frame_numbers):
            streams.increase_latency(self._estimates.oscillators)
        return [
            frame
            for frame in delivered_frames
            if frame.frame_number not in late_frames and (end_frame is None or frame.frame_number < end_frame)
        ]

    def _exchange_frame(self, tracker: Tracker, assignment: _FrameAssignment | None) -> ReceivedFrame:
        if assignment is None:
            return exchange_frame(self._streams, tracker)
        slot_index = assignment.slot_index
        selection = PayloadSelection(*self._slot_senders[slot_index], assignment.symbol_indices)
        received_frame = exchange_frame(self._streams, tracker, selection, self._states[slot_index])
        equalizer_energies = np.vecdot(tracker.equalizer, tracker.equalizer).real
        drive_powers = self._estimates.levels.drive**2 / len(TONES) * equalizer_energies
        self._frames_sent[slot_index] += 1
        self._drive_powers[slot_index] += drive_powers
        self._log.charge_frames(1, len(PILOT_SYMBOLS), (float(drive_powers.sum()) / len(drive_powers)) ** 0.5)
        return received_frame

    def _select_senders(self, slot: Slot) -> tuple[Ints, Complexes]:
        """Return `PayloadSelection.senders` and `precoders` for the frames of `slot`."""
        transmitter_indices = self._transmitter_indices[slot.row_indices]
        senders = np.full(self._transmitter_count, NO_SENDER)
        precoders = np.zeros(self._transmitter_count, dtype=np.complex64)
        senders[transmitter_indices] = self._burst.payload.senders[slot.row_indices]
        precoders[transmitter_indices] = self._burst.precoders[slot.row_indices, slot.phase]
        return senders, precoders

    def _accept_frame(self, received_frame: ReceivedFrame, assignment: _FrameAssignment) -> _DeliveredFrame | None:
        if received_frame.dwell is None or received_frame.dwell.state != self._states[assignment.slot_index]:
            self._log.record_fault(Cause.LATE_BOARD)
            return None
        quality = received_frame.quality
        if (
            quality.is_clipped
            or received_frame.correction is None
            or received_frame.fit is None
            or received_frame.fit.lost_mask.any()
        ):
            return None
        clean_pilot_mask = ~quality.interference_mask[PILOT_SYMBOLS]
        # Without a clean pilot, the receiver cannot remove the common angle from any symbol.
        interference_powers = (quality.noise_powers * (quality.interference_mask | ~clean_pilot_mask.any()))[
            PAYLOAD_SYMBOLS
        ]
        if self._burst.kind in SPREAD_KINDS:
            interference_powers = interference_powers + measure_narrowband_power(
                received_frame.grid.take(PAYLOAD_SYMBOLS, axis=0)
            )
        self._peak = max(self._peak, quality.peak)
        clean_pilot_mask |= ~clean_pilot_mask.any()
        return _DeliveredFrame(
            assignment,
            received_frame.frame_number,
            received_frame.samples,
            received_frame.correction.drive,
            clean_pilot_mask,
            interference_powers,
        )

    def _store_frame(self, delivered_frame: _DeliveredFrame) -> None:
        min_powers, source_indices = (
            self._interference_powers[delivered_frame.assignment.slot_index],
            self._source_indices[delivered_frame.assignment.slot_index],
        )
        np.minimum.at(min_powers, delivered_frame.assignment.symbol_indices, delivered_frame.interference_powers)
        symbol_indices = np.flatnonzero(
            delivered_frame.interference_powers == min_powers[delivered_frame.assignment.symbol_indices]
        )
        source_indices[delivered_frame.assignment.symbol_indices[symbol_indices]] = (
            len(self._delivered_frames) * _PAYLOAD_SYMBOL_COUNT + symbol_indices
        )
        self._delivered_frames.append(delivered_frame)
