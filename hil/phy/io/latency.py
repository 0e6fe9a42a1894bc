"""Adapting the transmit queue depth. A deeper queue tolerates longer stalls, but increases the prediction error."""

import math

from hil.phy.estimation.clock_tracker import OscillatorEstimates
from hil.radios.settings import MAX_LEAD_BLOCKS, RadioSettings

MAX_LATENCY_S = 0.15
RESERVE_S = 0.12
"""Extra queue depth between the link's calls, when training occupies the CPU and prediction error is irrelevant."""
DECREASE_INTERVAL_S = 30.0
"""After this long without a lost lock, the queues are shortened by one frame."""
MAX_PREDICTION_VARIANCE_RAD2 = 0.1
"""The limit of the angle prediction variance. An RMS error of 18 degrees gives about -23 dB on the real axis."""
INCOHERENT_VARIANCE_RAD2 = 0.6
"""At 45 degrees RMS the error is about -8 dB, so coherent summation is unusable at any latency."""


class LatencyController:
    """Adapts `lead_frames` to the host's stalls. In virtual time the host cannot stall, so the setting is kept."""

    def __init__(self, settings: RadioSettings, *, can_stall: bool) -> None:
        self._settings, self._can_stall = settings, can_stall
        self._changed_s = 0.0
        self.lead_frames = settings.lead_blocks
        self.reserve_frames = min(math.ceil(RESERVE_S / settings.block_s), MAX_LEAD_BLOCKS) if can_stall else 0

    def increase_latency(self, time_s: float, oscillators: OscillatorEstimates) -> None:
        """Deepen the queues by a third after a lost lock, or as far as the noise of `oscillators` allows."""
        if not self._can_stall:
            return
        min_frames, block_s = self._settings.lead_blocks, self._settings.block_s
        target_frames = self.lead_frames + max(self.lead_frames // 3, 2)
        candidates = range(min_frames, min(target_frames, MAX_LEAD_BLOCKS, int(MAX_LATENCY_S / block_s)) + 1)
        # If the clocks are too noisy for coherent sums at any latency, the prediction error sets no limit.
        max_variance_rad2 = (
            MAX_PREDICTION_VARIANCE_RAD2
            if oscillators.compute_prediction_variance_rad2(min_frames * block_s) < INCOHERENT_VARIANCE_RAD2
            else math.inf
        )
        usable_candidates = [
            frames
            for frames in candidates
            if oscillators.compute_prediction_variance_rad2(frames * block_s) < max_variance_rad2
        ]
        self.lead_frames, self._changed_s = max(usable_candidates, default=min_frames), time_s

    def decrease_latency(self, time_s: float) -> None:
        """Shorten the queues by one frame if they have not changed for `DECREASE_INTERVAL_S`."""
        if time_s - self._changed_s > DECREASE_INTERVAL_S:
            self.lead_frames, self._changed_s = max(self.lead_frames - 1, self._settings.lead_blocks), time_s
