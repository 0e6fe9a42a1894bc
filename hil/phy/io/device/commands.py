"""The interface between the receiver's side and the transmitters' side of the physical layer.

Commands are plain data, and contain neither samples nor payload values. An array of shape (transmitters, ...) has one
row for each transmitter of the group that executes the command.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from hil.arrays import Complexes, Floats, Ints, Numbers
from hil.link import Kind, State
from hil.phy.waveform import frame
from hil.phy.waveform.frame import FRAME_SAMPLES
from hil.serialization import stored_keys
from hil.updates import Payload

RENDERED_SAMPLES = FRAME_SAMPLES - 8
"""The length of a rendered frame. It is shorter than the frame period, so that the next frame can start early."""
NO_SENDER = -1


@stored_keys(
    angle_rad="angle_rad",
    angle_step_rad="angle_step_rad",
    delay_samples="delay_samples",
    delay_step="delay_step",
    equalizer="equalizer",
    images="images",
    drive="drive",
    is_sounding="sounding",
    is_fresh="fresh",
)
@dataclass(frozen=True)
class Correction:
    """The precompensation of one frame. Arrays are (transmitters,), and apply to the frame's first sample."""

    angle_rad: Floats
    angle_step_rad: Floats
    delay_samples: Floats
    delay_step: Floats
    """`angle_step_rad` and `delay_step` are the changes per sample."""
    equalizer: Complexes
    """(transmitters, tones)."""
    images: Complexes
    """The I/Q image coefficients used for predistortion."""
    drive: float
    is_sounding: bool
    is_fresh: bool
    """Whether the tracker had just been updated from pilots, so that the prediction spans only the loop latency."""

    def compute_angles_rad(self, symbol_indices: Ints) -> Floats:
        """Return the correction angles at the centres of `symbol_indices`, (transmitters, symbols)."""
        return np.asarray(self.angle_rad[:, None] + self.angle_step_rad[:, None] * frame.SYMBOL_CENTRES[symbol_indices])


@dataclass(frozen=True)
class PayloadFormat:
    """The arguments of the `Packer` that all senders of a burst share."""

    kind: Kind
    length: int
    spreading_seed: int
    frame_count: int


@dataclass(frozen=True)
class PayloadSelection:
    """The part of the loaded payload that one frame carries."""

    senders: Ints
    """The device whose row each transmitter sends, or `NO_SENDER`: (transmitters,)."""
    precoders: Complexes
    """(transmitters,)."""
    symbol_indices: Ints
    """For each payload symbol of the frame, the index of the packed row's OFDM symbol that it carries."""


@dataclass(frozen=True)
class SilenceCommand:
    """Append one frame period of zeros."""

    def select_rows(self, row_indices: Ints) -> SilenceCommand:
        return self


@dataclass(frozen=True)
class ToneCommand:
    """Append one frame period of the acquisition tones."""

    amplitudes: Floats
    """RMS, as a fraction of full scale: (transmitters,)."""

    def select_rows(self, row_indices: Ints) -> ToneCommand:
        return ToneCommand(self.amplitudes[row_indices])


@dataclass(frozen=True)
class PreambleCommand:
    """Append the preambles, which last one frame period."""

    seed: int
    amplitudes: Floats
    """RMS, as a fraction of full scale: (transmitters,)."""
    offsets: Floats
    """The CFOs to cancel, in cycles per sample: (transmitters,)."""

    def select_rows(self, row_indices: Ints) -> PreambleCommand:
        return PreambleCommand(self.seed, self.amplitudes[row_indices], self.offsets[row_indices])


@dataclass(frozen=True)
class FrameTiming:
    """When a command was issued. From it, a device on another computer infers when later commands are overdue."""

    capture_frame: int = 0
    """The frame that the receiver was capturing."""
    lead_frames: int = 0
    """The loop latency in frames."""


@dataclass(frozen=True)
class FrameCommand:
    """Write a frame so that it arrives at the receiver's sample `frame_number * FRAME_SAMPLES`."""

    frame_number: int
    correction: Correction
    selection: PayloadSelection | None = None
    """None for pilots only."""
    timing: FrameTiming = FrameTiming()

    @cached_property
    def ideal_starts(self) -> Floats:
        """The fractional sample index at which the frame must start in each stream, (transmitters,)."""
        return self.frame_number * FRAME_SAMPLES - self.correction.delay_samples

    @cached_property
    def start_indices(self) -> Ints:
        return np.rint(self.ideal_starts).astype(np.int64)

    def select_rows(self, row_indices: Ints) -> FrameCommand:
        correction, selection = self.correction, self.selection
        correction = replace(
            correction,
            angle_rad=correction.angle_rad[row_indices],
            angle_step_rad=correction.angle_step_rad[row_indices],
            delay_samples=correction.delay_samples[row_indices],
            delay_step=correction.delay_step[row_indices],
            equalizer=correction.equalizer[row_indices],
            images=correction.images[row_indices],
        )
        if selection:
            selection = replace(
                selection, senders=selection.senders[row_indices], precoders=selection.precoders[row_indices]
            )
        return FrameCommand(self.frame_number, correction, selection, self.timing)


type SignalCommand = SilenceCommand | ToneCommand | PreambleCommand
type Command = SignalCommand | FrameCommand
"""`select_rows(row_indices)` returns the command for a subset of the group's transmitters."""


class TransmitterGroup(Protocol):
    """Transmitters, as the receiver's side controls them. `transmit` returns nothing, so the loop awaits no reply."""

    def wait_until_ready(self) -> None:
        """Block until transmitters are available. It precedes each use of the streams by the link."""

    def get_connection_ids(self) -> Ints:
        """Return each transmitter's ID, which changes when it reconnects and is 0 while it is disconnected."""

    def set_end_indices(self, end_indices: Ints) -> None:
        """Renumber the streams so that their next samples have `end_indices`, (transmitters,)."""

    def load_payload(self, payload: Payload, payload_format: PayloadFormat) -> None:
        """Pack the rows of `payload`, and retain them for retransmissions. It may run concurrently with `transmit`."""

    def unload_payload(self) -> None:
        """Release the packed rows."""

    def transmit(self, command: Command, transmitter_mask: Numbers) -> None:
        """Render `command`, and queue its samples on the transmitters in `transmitter_mask`, (transmitters,)."""

    def is_frame_late(self, frame_number: int) -> bool:
        """Return whether a transmitter has reported that it sent this frame without its command, as pilots only."""

    def find_unconfirmed_frame(self) -> int | None:
        """Return the first frame with payload that may still be reported as late, or None if there is none."""

    def tune_oscillators(self, offsets_hz: Floats, transmitter_mask: Numbers) -> Floats:
        """Tune the LOs in `transmitter_mask` to `offsets_hz`, (transmitters,). Return the actual offsets of those."""

    def pop_underflow_flags(self) -> Numbers:
        """Return the mask of the transmitters whose queues have underflowed since the last call."""

    def get_state(self) -> State: ...

    def restore(self, state: State) -> None: ...
