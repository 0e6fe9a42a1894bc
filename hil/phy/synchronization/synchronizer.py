"""Acquiring a lock, maintaining it between the link's calls, and dropping it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hil.arrays import Floats, Numbers
from hil.link import State
from hil.phy.estimation.estimates import LinkEstimates
from hil.phy.estimation.pilot_fit import fit_sounding
from hil.phy.io.device.commands import SilenceCommand
from hil.phy.io.mirror_switcher import MirrorSwitcher
from hil.phy.io.streams import Streams
from hil.phy.synchronization.acquisition import Acquisition
from hil.phy.synchronization.control_loop import drain_reserve, exchange_idle_frame
from hil.phy.synchronization.detection import CarrierDetection
from hil.phy.synchronization.faults import Cause, Fault
from hil.phy.synchronization.link_log import LinkLog
from hil.phy.synchronization.tracker import Tracker
from hil.phy.waveform import frame

MAX_LOCK_ATTEMPTS = 6
EXCLUSION_FAILURE_COUNT = 4
"""Number of consecutive failed acquisitions after which a suspected transmitter is excluded."""
MAX_RESIDUAL_OFFSET = 1.5e-3
"""CFO, as a fraction of the sample rate, at which a lock is dropped to retune the LO. At a fifth of the subcarrier
spacing, 4% of the carrier leakage falls on the tones."""


class Synchronizer:
    """Holds the current lock at one carrier, and excludes the transmitters that it cannot track."""

    def __init__(self, streams: Streams, switcher: MirrorSwitcher, estimates: LinkEstimates, log: LinkLog) -> None:
        self._streams, self._switcher, self._estimates, self._log = streams, switcher, estimates, log
        self._acquisition = Acquisition(streams, switcher, estimates, log)
        transmitter_count = streams.transmitter_count
        self._tracker: Tracker | None = None
        self._absent_mask = np.zeros(transmitter_count, dtype=bool)
        self._exclusion_fault: Fault | None = None
        self._has_new_states = False
        """Whether `restrict_states` has allowed further states since the last search for absent transmitters."""
        self._connection_ids = streams.get_connection_ids()
        """Those at the last acquisition."""
        # Fill the cached tables now, because computing them at first use would stall the streams during acquisition.
        silence, zeros = frame.demodulate(np.zeros(frame.FRAME_SAMPLES, np.complex64), 0), np.zeros(transmitter_count)
        fit_sounding(silence, 0, frame.ALL_SYMBOLS, zeros[:, None], zeros, 0.0)

    @property
    def is_locked(self) -> bool:
        return self.active_tracker is not None

    @property
    def active_tracker(self) -> Tracker | None:
        """The tracker while its lock holds. None during acquisition, which this property never starts."""
        tracker = self._tracker
        return tracker if tracker and tracker.is_locked else None

    @property
    def absent_mask(self) -> Numbers:
        """The transmitters that the last lock omitted."""
        return self._absent_mask.copy()

    @property
    def carrier_offsets_hz(self) -> Floats:
        """The tracked CFOs. Without a lock, only the part that LO tuning has cancelled."""
        tracker = self._tracker  # The streams' thread may drop it.
        return self._streams.tuned_hz + (tracker.residual_offsets_hz if tracker else 0)

    def get_absence_fault(self) -> Fault:
        fault = self._exclusion_fault
        if fault and fault.suspect_indices == tuple(np.flatnonzero(self._absent_mask)):
            return fault
        return self._log.create_fault(Cause.NOT_DETECTED, self._absent_mask)

    def acquire_lock(self) -> Tracker:
        """Return the tracker, after acquiring a lock if necessary. Raises `LinkDownError` if acquisition fails."""
        if self._tracker and self._tracker.is_locked:
            return self._tracker
        streams, levels = self._streams, self._estimates.levels
        has_failed, failure_counts = self._tracker is not None, np.zeros(streams.transmitter_count, dtype=int)
        self._drop_lost_lock()
        levels.drive, self._exclusion_fault = levels.max_drive, None
        for _ in range(MAX_LOCK_ATTEMPTS):
            if has_failed:
                streams.increase_latency(self._estimates.oscillators)
            excluded_mask = (failure_counts >= EXCLUSION_FAILURE_COUNT) & (failure_counts < EXCLUSION_FAILURE_COUNT)[
                ~self._absent_mask
            ].any()
            if excluded_mask.any() and not self._exclusion_fault:
                self._exclusion_fault = self._log.fault
            self._tracker = self._try_acquire_lock(excluded_mask)
            if self._tracker:
                streams.pop_gap_flags()  # Priming and tuning cause gaps, which are not faults.
                self._absent_mask = ~self._tracker.present_mask
                self._log.relock_count += levels.is_calibrated
                return self._tracker
            self._switcher.cancel_pending()
            suspect_mask = np.isin(
                np.arange(streams.transmitter_count), self._log.fault.suspect_indices if self._log.fault else ()
            )
            has_failed, failure_counts = True, (failure_counts + 1) * (suspect_mask | excluded_mask)
        raise self._log.create_error(f"no lock in {MAX_LOCK_ATTEMPTS} attempts")

    def readmit_transmitters(self) -> None:
        """Probe for the absent transmitters. If one is detected, drop the lock so that the next lock includes it."""
        has_new_states, self._has_new_states = self._has_new_states, False
        connection_ids = self._streams.get_connection_ids()
        candidate_mask = self._absent_mask & (connection_ids > 0)
        # A reconnected radio starts too late for a probe, and any other may be in a fade only in the previous states.
        if (retry_mask := candidate_mask & ((connection_ids != self._connection_ids) | has_new_states)).any():
            self._absent_mask = self._absent_mask & ~retry_mask
            self.drop_lock()
        elif (
            candidate_mask.any()
            and (detected_mask := self._acquisition.probe_absent_transmitters(self.acquire_lock())).any()
        ):
            self._absent_mask &= ~detected_mask
            self.drop_lock()

    def restrict_states(self, masks: Sequence[int]) -> None:
        """Lock and track only in the mirror states `masks`, or in any state if it is empty. It performs no I/O."""
        self._has_new_states |= self._estimates.restrict_states(masks)

    def detect_carriers(self) -> CarrierDetection:
        """Drop the lock and search for every transmitter's tones. The powers are scaled to full drive."""
        self.drop_lock()
        detection = self._acquisition.find_carriers(np.ones_like(self._absent_mask))
        return replace(detection, powers=detection.powers / self._estimates.levels.drive**2)

    def drop_lock(self) -> None:
        """Drop the lock deliberately, without recording a fault or reading the radios' status bits."""
        self._tracker = None
        self._switcher.cancel_pending()

    def keep_alive(self) -> None:
        """Advance the streams by one frame, sending pilots while the lock is valid and silence otherwise."""
        if self._tracker and self._tracker.is_locked:
            exchange_idle_frame(self._streams, self._tracker)
            return
        self._drop_lost_lock()
        streams = self._streams
        if streams.backlog > 4 * streams.lead_frames:
            streams.restart(SilenceCommand())  # Reading the backlog block by block would fill the transmit queues.
        streams.exchange_signal(SilenceCommand())

    def begin_call(self) -> None:
        """Start a call of the link, by draining the keep-alive's reserve until the queues are at the latency."""
        self._streams.decrease_latency()
        if self._tracker:
            drain_reserve(self._streams, self._tracker)
        self._drop_lost_lock()  # A lock that was lost between calls does not increase the queue depth.
        if self._tracker:
            self._retune_drifted_oscillators(self._tracker)

    def end_call(self) -> None:
        """End a call of the link, by queueing the reserve before the radios' threads compete with the caller."""
        for _ in range(2 * self._streams.reserve_frames // 3):
            self.keep_alive()

    def get_state(self) -> State:
        return {"absent": self.absent_mask, "lock": self._tracker and self._tracker.get_state()}

    def restore(self, state: State) -> None:
        self._absent_mask = state["absent"]
        self._tracker = state["lock"] and Tracker.from_state(
            self._estimates, self._log, self._streams.sample_rate_hz, state["lock"]
        )

    def _try_acquire_lock(self, excluded_mask: Numbers) -> Tracker | None:
        first_frame, levels = self._streams.frames_read, self._estimates.levels
        self._connection_ids, expected_mask = self._streams.get_connection_ids(), ~self._absent_mask & ~excluded_mask
        if (connected_mask := expected_mask & (self._connection_ids > 0)).any():
            expected_mask = connected_mask
        try:
            return self._acquisition.try_acquire_lock(expected_mask, excluded_mask)
        finally:
            if levels.is_calibrated:  # The initial acquisition is not charged to any round.
                self._log.charge_frames(self._streams.frames_read - first_frame, frame.SYMBOL_COUNT, levels.drive)

    def _retune_drifted_oscillators(self, tracker: Tracker) -> None:
        """Retune each LO whose CFO exceeds `MAX_RESIDUAL_OFFSET`. That randomizes its phase, and so drops the lock."""
        streams, residual_hz = self._streams, tracker.residual_offsets_hz
        drifted_mask = tracker.present_mask & (np.abs(residual_hz) > MAX_RESIDUAL_OFFSET * streams.sample_rate_hz)
        # A radio that cannot be tuned keeps its offset, and therefore the lock.
        if drifted_mask.any() and streams.retune(streams.tuned_hz + residual_hz * drifted_mask, SilenceCommand()):
            self.drop_lock()

    def _drop_lost_lock(self) -> None:
        if self._tracker and not self._tracker.is_locked:
            self._acquisition.record_lock_fault(self._tracker.lost_mask, Cause.SLIP)
            self.drop_lock()
