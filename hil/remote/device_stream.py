"""Executing the server's commands on a device, and covering late corrections so that the stream has no gap.

A frame is *late* if the device sent it without the server's command: it then has only pilots, with a correction that
is extrapolated from the previous one. The server does not track such a frame, and retransmits its payload.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hil.arrays import Numbers
from hil.phy.io.device.commands import (
    FrameCommand,
    PayloadFormat,
    PreambleCommand,
    SignalCommand,
    SilenceCommand,
    ToneCommand,
)
from hil.phy.io.device.frame_transmitter import FrameTransmitter
from hil.phy.waveform.frame import FRAME_SAMPLES
from hil.radios.streams import QUEUE_BLOCKS, Transmitter
from hil.remote.codec import ProtocolError
from hil.remote.messages import Signal, Welcome
from hil.updates import Dense

MAX_CLOCK_OFFSET = 2e-4
"""An upper bound on the relative rate error between this computer's clock and the receiver's crystal."""
MIN_GRACE_FRAMES = 1.5
"""A command is never late before this long after its earliest possible arrival, even if `latency_s` is too short."""
_ROW_MASK = np.ones(1, dtype=bool)


class DeviceStream:
    """The sample stream of device `index`. Times are seconds on the device's monotonic clock.

    Args:
        transmitter: The open radio.
        index: The device's index on the bench.
        welcome: The server's settings.
        pipeline_frames: How long before it is due a frame must be written to `transmitter`.
        count_missing_blocks: Returns how many more blocks `transmitter` needs before it transfers any to the radio.
    """

    def __init__(
        self,
        transmitter: Transmitter,
        index: int,
        welcome: Welcome,
        pipeline_frames: int,
        count_missing_blocks: Callable[[], int] = lambda: 1,
    ) -> None:
        self._renderer = FrameTransmitter([transmitter], np.array([index]), welcome.device_count)
        self._frame_s, self._pipeline_frames = FRAME_SAMPLES / welcome.sample_rate_hz, pipeline_frames
        self._max_extrapolated_count = math.floor(welcome.extrapolation_s / self._frame_s)
        self._count_missing_blocks = count_missing_blocks
        self._deferred_commands: list[FrameCommand] = []
        """Frames that complete no transfer. Rendering them with the one that does adds no latency, and takes less CPU
        time, because most of a frame's cost is in cache misses after the thread has slept."""
        self._is_aligned = False
        """Whether a signal has defined the stream's position. Until then, frames cannot be placed."""
        self._command: FrameCommand | None = None
        """The latest frame command, unless a signal has followed it."""
        self._origin_s = math.inf
        """The earliest time at which a command that was issued during the capture of frame 0 could have arrived."""
        self._written_frame = -1
        self._extrapolated_count = 0
        self._late_frames: list[int] = []
        self.confirmed_frame = -1
        """The number of the latest frame command."""
        self.has_urgent_report = False
        """Whether the server is waiting for a `Status`: a frame was late, or a run of payload frames has ended."""

    def load_row(self, row: Numbers, payload_format: PayloadFormat) -> None:
        self._renderer.load_payload(Dense(row[None], np.zeros(1, int)), payload_format)

    def unload_row(self) -> None:
        self._renderer.unload_payload()

    def execute_signal(self, signal: Signal) -> None:
        command: SignalCommand
        match signal.kind:
            case "silence":
                command = SilenceCommand()
            case "tones":
                command = ToneCommand(np.array([signal.amplitude]))
            case "preamble":
                command = PreambleCommand(signal.seed, np.array([signal.amplitude]), np.array([signal.offset]))
        self._render_deferred_frames()
        self._renderer.set_end_indices(np.array([signal.start_index]))
        self._renderer.transmit(command, _ROW_MASK)
        self._is_aligned, self._command, self._origin_s = True, None, math.inf
        self._written_frame, self._extrapolated_count = -1, 0

    def execute_frame(self, command: FrameCommand, now_s: float) -> None:
        """Write the frame of `command`, which arrived at `now_s`, unless it has already been extrapolated."""
        previous_command, self.confirmed_frame = self._command, command.frame_number
        self.has_urgent_report |= bool(previous_command and previous_command.selection and not command.selection)
        if not self._is_aligned:
            if command.selection:
                self._report_late_frame(command.frame_number)
            return
        self._command = command
        self._origin_s = min(
            self._origin_s + MAX_CLOCK_OFFSET * self._frame_s, now_s - command.timing.capture_frame * self._frame_s
        )
        if self._extrapolated_count and command.frame_number <= self._written_frame:
            return
        self._extrapolated_count = 0
        self._write_frame(command)

    def get_deadline_s(self, network_delay_s: float) -> float:
        """Return the time at which the next frame must be extrapolated, or infinity if it must not be.

        Args:
            network_delay_s: The minimum one-way delay from the server.
        """
        if self._command is None or self._extrapolated_count >= self._max_extrapolated_count:
            return math.inf
        slack_frames = min(
            self._pipeline_frames + network_delay_s / self._frame_s,
            self._command.timing.lead_frames - 1 - MIN_GRACE_FRAMES,
        )
        return self._origin_s + (self._written_frame + 1 - slack_frames) * self._frame_s

    def extrapolate_frame(self) -> None:
        """Write the next frame with pilots only."""
        assert self._command is not None
        frame_number, correction = self._written_frame + 1, self._command.correction
        sample_count = (frame_number - self._command.frame_number) * FRAME_SAMPLES
        correction = replace(
            correction,
            angle_rad=correction.angle_rad + correction.angle_step_rad * sample_count,
            delay_samples=correction.delay_samples + correction.delay_step * sample_count,
            is_sounding=False,
        )
        self._write_frame(FrameCommand(frame_number, correction))
        self._extrapolated_count += 1
        self._report_late_frame(frame_number)

    def stop_extrapolating(self) -> None:
        """Send no further frame without a command. Tuning invalidates the latest correction."""
        self._extrapolated_count = self._max_extrapolated_count

    def pop_late_frames(self) -> tuple[int, ...]:
        """Return the new late frames, which include all up to `confirmed_frame`."""
        self._render_deferred_frames()
        late_frames, self._late_frames, self.has_urgent_report = tuple(self._late_frames), [], False
        return late_frames

    def _report_late_frame(self, frame_number: int) -> None:
        self._late_frames.append(frame_number)
        self.has_urgent_report = True

    def _write_frame(self, command: FrameCommand) -> None:
        block_count = self._renderer.count_completed_blocks(command)
        if block_count > QUEUE_BLOCKS:
            raise ProtocolError(f"frame {command.frame_number} ends {block_count:,} blocks after the stream's end")
        self._deferred_commands.append(command)
        self._written_frame = command.frame_number
        if block_count >= self._count_missing_blocks():
            self._render_deferred_frames()

    def _render_deferred_frames(self) -> None:
        commands, self._deferred_commands = self._deferred_commands, []
        for command in commands:
            try:
                self._renderer.transmit(command, _ROW_MASK)
            except LookupError:  # The selected symbols are not loaded.
                self._renderer.transmit(replace(command, selection=None), _ROW_MASK)
                self._report_late_frame(command.frame_number)
