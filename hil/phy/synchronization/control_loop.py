"""The control loop that keeps free-running radios coherent: read a frame, track its pilots, correct a later frame."""

from contextlib import suppress

from hil.phy.io.device.commands import FrameCommand, FrameTiming, PayloadSelection
from hil.phy.io.streams import Streams
from hil.phy.synchronization.received_frame import ReceivedFrame
from hil.phy.synchronization.tracker import Tracker

MAX_WRITES_PER_READ = 3
"""Maximum number of frames written per frame read, because filling the reserve at once would delay the reads."""


def exchange_frame(
    streams: Streams,
    tracker: Tracker,
    selection: PayloadSelection | None = None,
    state: int | None = None,
    *,
    sounding: bool = False,
) -> ReceivedFrame:
    """Read and return one frame, and write the frame that is due one latency later.

    Args:
        streams: The streams to read and write.
        tracker: The tracker of the current lock.
        selection: The payload to send, or None for pilots only.
        state: The mirror state to equalize for, or None for no equalization.
        sounding: Whether to write a sounding frame.
    """
    received_frame = _read_frame(streams, tracker)
    _write_frame(streams, tracker, received_frame.frame_number + streams.lead_frames, selection, state, sounding)
    return received_frame


def exchange_idle_frame(streams: Streams, tracker: Tracker) -> None:
    """Read one frame and write pilot frames, up to `reserve_frames` beyond the latency."""
    _read_frame(streams, tracker)
    end_frame = streams.next_frame + streams.reserve_frames
    for frame_number in range(tracker.next_uncorrected_frame, end_frame)[:MAX_WRITES_PER_READ]:
        _write_frame(streams, tracker, frame_number, None, None, sounding=False)


def drain_reserve(streams: Streams, tracker: Tracker) -> None:
    """Read frames without writing until the queues are back at the latency."""
    while tracker.is_locked and tracker.next_uncorrected_frame > streams.next_frame:
        _read_frame(streams, tracker)


def _read_frame(streams: Streams, tracker: Tracker) -> ReceivedFrame:
    raw_frame = streams.read_frame()
    if streams.is_frame_late(raw_frame.frame_number):
        with suppress(KeyError):  # A device also extrapolates frames for which no correction was created.
            tracker.discard_correction(raw_frame.frame_number)
    return tracker.process_frame(raw_frame)


def _write_frame(
    streams: Streams,
    tracker: Tracker,
    frame_number: int,
    selection: PayloadSelection | None,
    state: int | None,
    sounding: bool,
) -> None:
    correction = tracker.create_correction(frame_number, streams.lead_frames, state, sounding=sounding)
    timing = FrameTiming(streams.frames_read + streams.backlog, streams.lead_frames)
    # After acquisition the queues are longer than the latency, and frames are dropped until they have drained.
    if not streams.write_frame(FrameCommand(frame_number, correction, selection, timing), tracker.present_mask):
        tracker.discard_correction(frame_number)
