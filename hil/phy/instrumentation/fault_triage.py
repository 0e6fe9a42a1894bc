"""Separating the root causes of faults from their symptoms.

A dead antenna appears first as a gain step and then as a lost lock, and only the next acquisition finds that the
transmitter is undetectable. A symptom is therefore reported only after the link has tracked frames again without
finding a root cause.
"""

import threading
from collections import deque
from collections.abc import Callable

import numpy as np

from hil.arrays import Numbers
from hil.phy.synchronization.faults import Cause, Fault
from hil.phy.synchronization.tracker import LOCK_LOSS_FRAMES

FRAME_LEVEL, LOCK_LEVEL, RADIO_LEVEL = range(3)
SYMPTOM_LEVELS = {
    Cause.DROPOUT: FRAME_LEVEL,
    Cause.GAIN_STEPS: FRAME_LEVEL,
    Cause.GAIN_JUMP: FRAME_LEVEL,
    Cause.CARRIER_JUMP: FRAME_LEVEL,
    Cause.SLIP: LOCK_LEVEL,
    Cause.NO_STREAM: LOCK_LEVEL,
    Cause.NO_PILOTS: LOCK_LEVEL,
}
"""Causes that a later fault of a higher level, on the same transmitter, supersedes."""
LEVELS = SYMPTOM_LEVELS | {Cause.UNDERFLOW: LOCK_LEVEL, Cause.OVERFLOW: LOCK_LEVEL, Cause.NOT_DETECTED: RADIO_LEVEL}


class FaultTriage:
    """Buffers faults until their cause is known. All methods are thread-safe."""

    def __init__(self, create_fault: Callable[[Cause, Numbers], Fault], transmitter_count: int) -> None:
        self._create_fault = create_fault
        self._mutex = threading.Lock()
        self._pending: dict[Fault, int] = {}
        """The frame number of each unreported fault's first occurrence."""
        self._superseded_frames = np.full((RADIO_LEVEL, transmitter_count), -1)
        """The last frame whose symptoms are superseded: (symptom levels, transmitters)."""
        self._tracked_frames = deque([-1] * LOCK_LOSS_FRAMES, maxlen=LOCK_LOSS_FRAMES)

    def add_fault(self, fault: Fault, frame_number: int) -> None:
        with self._mutex:
            self._pending.setdefault(fault, frame_number)
            # An overflow names no transmitter, and affects all of them.
            indices = list(fault.suspect_indices) or slice(None)
            self._superseded_frames[: LEVELS.get(fault.cause, FRAME_LEVEL), indices] = frame_number

    def add_tracked_frame(self, frame_number: int) -> None:
        """Record a frame that contained the pilots of every transmitter in the lock."""
        with self._mutex:
            self._tracked_frames.append(frame_number)

    def pop_diagnosed_faults(self, *, is_final: bool = False) -> list[Fault]:
        """Return the faults whose cause is now known, without the transmitters that a higher-level fault explains.

        With `is_final`, no more frames will follow, so symptoms that did not end the lock count as diagnosed.
        """
        diagnosed_faults = []
        with self._mutex:
            for fault, frame_number in list(self._pending.items()):
                if fault.cause not in SYMPTOM_LEVELS:
                    diagnosed_faults.append(fault)
                elif (suspect_mask := self._get_suspect_mask(fault, frame_number)).any():
                    is_confirmed = self._tracked_frames[0] > frame_number
                    if not (is_confirmed or (is_final and SYMPTOM_LEVELS[fault.cause] == FRAME_LEVEL)):
                        continue
                    diagnosed_faults.append(self._create_fault(fault.cause, suspect_mask))
                del self._pending[fault]
        return diagnosed_faults

    def get_undiagnosed_loss(self) -> Fault | None:
        """Return a fault that names the transmitters on which the lock was lost for a cause that is not yet known."""
        with self._mutex:
            masks = [
                self._get_suspect_mask(fault, frame_number)
                for fault, frame_number in self._pending.items()
                if SYMPTOM_LEVELS.get(fault.cause) == LOCK_LEVEL
            ]
        return self._create_fault(Cause.UNDIAGNOSED_LOSS, np.asarray(masks).any(axis=0)) if np.any(masks) else None

    def _get_suspect_mask(self, symptom: Fault, frame_number: int) -> Numbers:
        superseded_frames = self._superseded_frames[SYMPTOM_LEVELS[symptom.cause]]
        is_suspect = np.isin(np.arange(len(superseded_frames)), symptom.suspect_indices)
        return np.asarray(is_suspect & (superseded_frames < frame_number))
