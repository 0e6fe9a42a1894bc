"""The radios' sample streams, on one time base: frame n starts at the receiver's sample 4096 n."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from hil.arrays import Complexes, Floats, Ints, Numbers
from hil.link import State
from hil.phy.estimation.clock_tracker import OscillatorEstimates
from hil.phy.io.device.commands import RENDERED_SAMPLES, FrameCommand, PayloadFormat, SignalCommand, TransmitterGroup
from hil.phy.io.latency import LatencyController
from hil.phy.io.mirror_switcher import Dwell, MirrorSwitcher
from hil.phy.waveform.frame import FRAME_SAMPLES, compute_frame_time_s
from hil.radios.settings import RadioSettings
from hil.radios.streams import Receiver
from hil.updates import Payload

RECENT_FRAMES = 256


@dataclass(frozen=True)
class RawFrame:
    frame_number: int
    samples: Complexes
    dwell: Dwell | None
    """None during a mirror switch."""


class Streams:
    """The receiver's side of the sample streams: it reads frames and issues commands, with or without a lock."""

    def __init__(
        self,
        receiver: Receiver,
        transmitters: TransmitterGroup,
        transmitter_count: int,
        switcher: MirrorSwitcher,
        settings: RadioSettings,
        *,
        can_stall: bool,
    ) -> None:
        self._receiver, self._transmitters, self._switcher = receiver, transmitters, switcher
        self._latency = LatencyController(settings, can_stall=can_stall)
        self._recent_frames: deque[Complexes] = deque(maxlen=RECENT_FRAMES)
        self._frames_read = 0
        self._tuned_hz = np.zeros(transmitter_count)
        self._end_indices = np.zeros(transmitter_count, dtype=np.int64)
        transmitters.set_end_indices(self._end_indices)  # An earlier link may have used the same group.
        self._all_transmitters_mask = np.ones(transmitter_count, dtype=bool)
        self.transmitter_count = transmitter_count
        self.sample_rate_hz, self.frame_s = settings.sample_rate_hz, settings.block_s
        self.carrier_hz = settings.carrier_hz
        """The link updates it when it retunes the rig."""

    @property
    def lead_frames(self) -> int:
        """The latency in frames."""
        return self._latency.lead_frames

    @property
    def reserve_frames(self) -> int:
        """The additional queue depth between the link's calls."""
        return self._latency.reserve_frames

    @property
    def frames_read(self) -> int:
        return self._frames_read

    @property
    def next_frame(self) -> int:
        """The number of the frame that is written after the next read."""
        return self._frames_read + self.lead_frames

    @property
    def backlog(self) -> int:
        return self._receiver.backlog()

    @property
    def time_s(self) -> float:
        return self.get_frame_time_s(self._frames_read)

    @property
    def latency_s(self) -> float:
        return self.lead_frames * self.frame_s

    @property
    def tuned_hz(self) -> Floats:
        """The carrier offset that each transmitter's LO has been tuned to cancel."""
        return self._tuned_hz.copy()

    @property
    def end_indices(self) -> Ints:
        """The index of the next sample in each transmitter's stream, computed from the commands issued."""
        return self._end_indices.copy()

    def get_connection_ids(self) -> Ints:
        """See `TransmitterGroup.get_connection_ids`."""
        return self._transmitters.get_connection_ids()

    def get_frame_time_s(self, frame_number: int, sample_offset: float = 0.0) -> float:
        return compute_frame_time_s(frame_number, sample_offset, self.sample_rate_hz)

    def increase_latency(self, oscillators: OscillatorEstimates) -> None:
        self._latency.increase_latency(self.time_s, oscillators)

    def decrease_latency(self) -> None:
        self._latency.decrease_latency(self.time_s)

    def get_recent_samples(self, frame_count: int = RECENT_FRAMES) -> Complexes:
        """Return the last `frame_count` frames read, (frames, samples)."""
        return np.array(list(self._recent_frames.copy())[-frame_count:], dtype=np.complex64).reshape(-1, FRAME_SAMPLES)

    def read_frame(self) -> RawFrame:
        frame_number, samples = self._frames_read, self._read_samples()
        return RawFrame(frame_number, samples, self._switcher.find_dwell(frame_number))

    @contextmanager
    def load_payload(self, payload: Payload, payload_format: PayloadFormat) -> Iterator[None]:
        """Within the block, frame commands can select symbols of `payload`."""
        self._transmitters.load_payload(payload, payload_format)
        try:
            yield
        finally:
            self._transmitters.unload_payload()

    def write_frame(self, command: FrameCommand, transmitter_mask: Numbers) -> bool:
        """Issue `command` to `transmitter_mask`. Return False if any stream has already passed the frame's start."""
        start_indices = command.start_indices
        is_complete = not ((self._end_indices > start_indices) & transmitter_mask).any()
        self._transmitters.transmit(command, transmitter_mask)
        np.maximum(self._end_indices, start_indices + RENDERED_SAMPLES, out=self._end_indices, where=transmitter_mask)
        return is_complete

    def is_frame_late(self, frame_number: int) -> bool:
        """Return whether a transmitter has reported that it sent frame `frame_number` without its command."""
        return self._transmitters.is_frame_late(frame_number)

    def find_unconfirmed_frame(self) -> int | None:
        """Return the first frame with payload that may still be reported as late, or None if there is none."""
        return self._transmitters.find_unconfirmed_frame()

    def append_signal(self, command: SignalCommand, transmitter_mask: Numbers | None = None) -> None:
        """Issue `command` to the transmitters in `transmitter_mask`, by default to all."""
        transmitter_mask = self._all_transmitters_mask if transmitter_mask is None else transmitter_mask
        self._transmitters.transmit(command, transmitter_mask)
        self._end_indices[transmitter_mask] += FRAME_SAMPLES

    def exchange_signal(self, command: SignalCommand) -> Complexes:
        """Read and return one frame's samples, and issue `command` to all transmitters."""
        samples = self._read_samples()
        self.append_signal(command)
        return samples

    def restart(self, command: SignalCommand) -> None:
        """Discard the receiver's backlog, and prime every transmit queue with `command`."""
        self._receiver.flush()
        for _ in range(self.lead_frames):
            self.append_signal(command)

    def retune(self, offsets_hz: Floats, command: SignalCommand) -> bool:
        """Tune the LOs to cancel the CFOs `offsets_hz`. If any changed, restart with `command` and return True."""
        previous_hz = self.tuned_hz
        tuning_mask = offsets_hz != previous_hz
        self._tuned_hz[tuning_mask] = -self._transmitters.tune_oscillators(-offsets_hz, tuning_mask)
        has_changed = bool((self._tuned_hz != previous_hz).any())
        if has_changed:
            self.restart(command)
        return has_changed

    def pop_gap_flags(self) -> tuple[bool, Numbers]:
        """Return whether the receiver has overflowed since the last call, and the mask of transmitter underflows."""
        return self._receiver.overflowed(), self._transmitters.pop_underflow_flags()

    def get_state(self) -> State:
        return {
            "frames_read": self._frames_read,
            "tuned_hz": self.tuned_hz,
            "end_indices": self.end_indices,
            "transmitters": self._transmitters.get_state(),
        }

    def restore(self, state: State) -> None:
        self._frames_read, self._tuned_hz = state["frames_read"], state["tuned_hz"]
        self._end_indices = state["end_indices"]
        self._transmitters.restore(state["transmitters"])

    def _read_samples(self) -> Complexes:
        samples = self._receiver.read()
        self._recent_frames.append(samples)
        self._frames_read += 1
        self._switcher.poll(self._frames_read, self.backlog)
        return samples
