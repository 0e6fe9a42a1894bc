"""The message that a device receives for every frame. It has a fixed binary layout, because of its rate."""

import math
import struct
from dataclasses import dataclass

import numpy as np

from hil.arrays import Complexes
from hil.phy.io.device.commands import NO_SENDER, Correction, FrameCommand, FrameTiming, PayloadSelection
from hil.phy.waveform.frame import PAYLOAD_SYMBOLS, TONES
from hil.remote.codec import ProtocolError

_FIELDS = struct.Struct("<qqHB4d5f")
"""Frame number, capture frame, lead and flags; angle, delay and their steps; drive, image and precoder."""
_IS_SOUNDING, _HAS_PAYLOAD, _HAS_EQUALIZER = 1, 2, 4
_INDEX_DTYPE = np.dtype("<u4")
_EQUALIZER_DTYPE = np.dtype("<f2")
"""Half precision rounds at -66 dB or below, and keeps a device's control traffic under 2 Mbit/s."""
_INDEX_BYTES = len(PAYLOAD_SYMBOLS) * _INDEX_DTYPE.itemsize
_EQUALIZER_BYTES = 2 * len(TONES) * _EQUALIZER_DTYPE.itemsize
_FLAT_EQUALIZER = np.ones((1, len(TONES)), np.complex64)
_MAX_MAGNITUDE = 2.0**49
"""Sample indices below this value are exact in double precision, and correspond to 17 years at 1 MS/s."""


@dataclass(frozen=True)
class Frame:
    """A `FrameCommand` with one row. A sender index of 0 in its selection stands for the receiving device."""

    command: FrameCommand


def pack_frames(command: FrameCommand, row_indices: list[int]) -> list[bytes]:
    """Return the body of the `Frame` message for each of `row_indices`, which are rows of `command`."""
    correction, selection, timing = command.correction, command.selection, command.timing
    precoders = selection.precoders if selection else np.zeros(len(correction.images))
    steps = [correction.angle_rad, correction.angle_step_rad, correction.delay_samples, correction.delay_step]
    factors = [correction.images.real, correction.images.imag, precoders.real, precoders.imag]
    rows = np.array([*steps, np.full(len(precoders), correction.drive), *factors]).T.tolist()
    is_flat = (correction.equalizer == 1).all(axis=1).tolist()
    equalizers = correction.equalizer
    if not all(is_flat[index] for index in row_indices):
        equalizers = np.ascontiguousarray(equalizers, np.complex64).view(np.float32).astype(_EQUALIZER_DTYPE)
    has_payload = (selection.senders != NO_SENDER).tolist() if selection else [False] * len(rows)
    symbol_indices = selection.symbol_indices.astype(_INDEX_DTYPE).tobytes() if selection else b""
    bodies = []
    for index in row_indices:
        flags = (
            _IS_SOUNDING * correction.is_sounding
            + _HAS_PAYLOAD * has_payload[index]
            + _HAS_EQUALIZER * (not is_flat[index])
        )
        bodies.append(
            _FIELDS.pack(command.frame_number, timing.capture_frame, timing.lead_frames, flags, *rows[index])
            + (symbol_indices if has_payload[index] else b"")
            + (b"" if is_flat[index] else equalizers[index].tobytes())
        )
    return bodies


def unpack_frame(body: bytes | memoryview) -> Frame:
    """Invert `pack_frames` for one row, or raise `ProtocolError`."""
    if len(body) < _FIELDS.size:
        raise ProtocolError(f"malformed message: a frame has at least {_FIELDS.size} bytes, not {len(body)}")
    frame_number, capture_frame, lead_frames, flags, *values = _FIELDS.unpack_from(body)
    equalizer_offset = _FIELDS.size + _INDEX_BYTES * bool(flags & _HAS_PAYLOAD)
    if len(body) != (expected_size := equalizer_offset + _EQUALIZER_BYTES * bool(flags & _HAS_EQUALIZER)):
        raise ProtocolError(f"malformed message: a frame with flags {flags} has {expected_size} bytes, not {len(body)}")
    equalizer: Complexes = _FLAT_EQUALIZER
    if flags & _HAS_EQUALIZER:
        components = np.frombuffer(body, _EQUALIZER_DTYPE, offset=equalizer_offset).astype(np.float32)
        equalizer = components.view(np.complex64)[None]
    if not (math.hypot(frame_number, capture_frame, *values) < _MAX_MAGNITUDE and np.isfinite(equalizer).all()):
        raise ProtocolError("malformed message: a frame has a value that is not finite, or is too large")
    angle_rad, angle_step_rad, delay_samples, delay_step = np.array(values[:4])[:, None]
    correction = Correction(
        angle_rad=angle_rad,
        angle_step_rad=angle_step_rad,
        delay_samples=delay_samples,
        delay_step=delay_step,
        equalizer=equalizer,
        images=np.array([complex(*values[5:7])], np.complex64),
        drive=values[4],
        is_sounding=bool(flags & _IS_SOUNDING),
        is_fresh=False,
    )
    selection = None
    if flags & _HAS_PAYLOAD:
        symbol_indices = np.frombuffer(body, _INDEX_DTYPE, len(PAYLOAD_SYMBOLS), _FIELDS.size).astype(np.intp)
        selection = PayloadSelection(np.zeros(1, int), np.array([complex(*values[7:9])], np.complex64), symbol_indices)
    return Frame(FrameCommand(frame_number, correction, selection, FrameTiming(capture_frame, lead_frames)))
