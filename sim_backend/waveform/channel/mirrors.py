"""The mirrors at the receiver's antenna, and the effect of faults on their commands."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from sim_backend.waveform.faults import DeadBoard, DeadMirror, ShortedMirrors, StuckMirrors, WrongState
from sim_backend.waveform.schedule import Schedule
from sim_backend.waveform.settings import AirSettings
from sim_backend.waveform.snapshots import Stateful


class MirrorArray(Stateful):
    ATTRIBUTE_BY_KEY: ClassVar[Mapping[str, str]] = {
        "latched": "latched_mask",
        "reset_to_announce": "has_unreported_reset",
    }

    def __init__(self, settings: AirSettings, schedule: Schedule) -> None:
        self._settings = settings.mirrors
        self._schedule = schedule
        self._default_mask = (settings.known_states or (0,))[0]
        self.latched_mask = self._default_mask
        self.has_unreported_reset = False

    @property
    def is_board_dead(self) -> bool:
        return any(self._schedule.get_active_faults(DeadBoard))

    @property
    def mask(self) -> int:
        """The actual state of the mirrors, including the effect of faults."""
        return self.apply_faults(self.latched_mask)

    def apply_faults(self, mask: int) -> int:
        """Return the state that the mirrors take when `mask` is commanded, given the active faults."""
        for wrong_state in self._schedule.get_active_faults(WrongState):
            mask ^= wrong_state.flipped
        dead = tuple(fault.mirror for fault in self._schedule.get_active_faults(DeadMirror))
        shorted_pairs = tuple(fault.mirrors for fault in self._schedule.get_active_faults(ShortedMirrors))
        if not dead and not shorted_pairs:
            return mask
        return int(
            self._settings.model_copy(update={"dead": dead, "shorted": shorted_pairs}).apply_faults(np.array([mask]))[0]
        )

    def latch(self, mask: int) -> None:
        if not self.is_board_dead and not any(self._schedule.get_active_faults(StuckMirrors)):
            self.latched_mask = mask

    def reset(self, *, announced: bool) -> None:
        self.latched_mask, self.has_unreported_reset = self._default_mask, announced
