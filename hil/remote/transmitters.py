"""The devices' radios as the physical layer controls them, over the network."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hil.arrays import Complexes, Floats, Ints, Numbers
from hil.errors import BenchError
from hil.link import State
from hil.phy.io.device.commands import (
    NO_SENDER,
    RENDERED_SAMPLES,
    Command,
    FrameCommand,
    PayloadFormat,
    PreambleCommand,
    SignalCommand,
    SilenceCommand,
    ToneCommand,
)
from hil.phy.waveform.frame import FRAME_SAMPLES
from hil.remote.frame_message import pack_frames
from hil.remote.messages import FRAME_HEADER, LoadPayload, Signal, Tune, UnloadPayload, encode_message
from hil.remote.remote_updates import RemoteRows
from hil.remote.server import SESSION_TIMEOUT_S, DeviceServer, Session
from hil.updates import Payload

TUNE_TIMEOUT_S = 2 * SESSION_TIMEOUT_S
LATE_HISTORY_FRAMES = 1024
"""Late frames before a burst are remembered for this long, which exceeds the depth of any queue."""


class RemoteTransmitterGroup:
    """A `TransmitterGroup`. A disconnected device receives no commands, so the link finds it absent."""

    def __init__(self, server: DeviceServer, carrier_hz: float, join_timeout_s: float, deadline_s: float) -> None:
        self._server, self._carrier_hz = server, carrier_hz
        self._join_timeout_s, self._deadline_s = join_timeout_s, deadline_s
        device_count = len(server.sessions)
        self._offsets_hz = np.zeros(device_count)
        self._end_indices: Ints = np.zeros(device_count, dtype=np.int64)
        self._tuned_sessions: list[Session | None] = [None] * device_count
        self._round_sessions: Mapping[int, Session] = {}
        self._loaded_sessions: list[Session] = []
        self._last_payload_frames: dict[Session, int] = {}
        self._frame_number = 0
        self._has_waited = False

    def set_round_sessions(self, sessions: Mapping[int, Session]) -> None:
        """Set the sessions that hold the round's updates. Later sessions of these devices wait for the next round."""
        self._round_sessions, self._has_waited = sessions, True

    def wait_until_ready(self) -> None:
        """Before the first use, wait for one device, and then up to the deadline for the others."""
        if self._has_waited:
            return
        server, indices = self._server, range(len(self._offsets_hz))
        with server.changed:
            if not server.changed.wait_for(lambda: any(map(server.get_ready_session, indices)), self._join_timeout_s):
                raise BenchError(
                    f"no device joined {server.address} within {self._join_timeout_s:g} s (join_timeout_s); "
                    "start `airsum device` on each device's computer"
                )
            server.changed.wait_for(lambda: all(map(server.get_ready_session, indices)), self._deadline_s)
        self._has_waited = True

    def get_connection_ids(self) -> Ints:
        sessions = map(self._get_session, range(len(self._offsets_hz)))
        return np.array([session.connection_id if session else 0 for session in sessions])

    def set_end_indices(self, end_indices: Ints) -> None:
        """The devices adopt the numbering with their next signal."""
        self._end_indices = end_indices.copy()

    def load_payload(self, payload: Payload, payload_format: PayloadFormat) -> None:
        rows = [None] * len(payload.senders) if isinstance(payload, RemoteRows) else payload.dense()
        kind, length, seed = payload_format.kind, payload_format.length, payload_format.spreading_seed
        requests = {
            session: encode_message(LoadPayload(kind, length, seed, row))
            for index, row in zip(payload.senders.tolist(), rows, strict=True)
            if (session := self._get_session(index))
        }
        with self._server.changed:
            self._server.late_frames = {
                number for number in self._server.late_frames if number > self._frame_number - LATE_HISTORY_FRAMES
            }
        self._loaded_sessions = list(self._server.request(requests, "bulk", self._deadline_s))

    def unload_payload(self) -> None:
        for session in self._loaded_sessions:
            self._server.send(session, "bulk", encode_message(UnloadPayload()))
        self._loaded_sessions, self._last_payload_frames = [], {}

    def transmit(self, command: Command, transmitter_mask: Numbers) -> None:
        sessions = list(filter(None, map(self._get_session, np.flatnonzero(transmitter_mask).tolist())))
        if isinstance(command, FrameCommand):
            self._transmit_frame(command, sessions)
            end_indices = command.start_indices + RENDERED_SAMPLES
            np.maximum(self._end_indices, end_indices, out=self._end_indices, where=transmitter_mask)
            return
        if isinstance(command, PreambleCommand):  # A new lock may reuse frame numbers that devices have extrapolated.
            with self._server.changed:
                self._server.late_frames, self._last_payload_frames = set(), {}
        for session in sessions:
            self._send_signal(session, command)
        self._end_indices[transmitter_mask] += FRAME_SAMPLES

    def append_silence(self, index: int) -> None:
        """Queue one block of zeros on device `index`, outside the link's count of samples."""
        self.wait_until_ready()
        if session := self._get_session(index):
            self._send_signal(session, SilenceCommand())

    def is_frame_late(self, frame_number: int) -> bool:
        return frame_number in self._server.late_frames

    def find_unconfirmed_frame(self) -> int | None:
        return min(
            (
                session.confirmed_frame + 1
                for session, frame_number in self._last_payload_frames.items()
                if session.confirmed_frame < frame_number
            ),
            default=None,
        )

    def tune_oscillators(self, offsets_hz: Floats, transmitter_mask: Numbers) -> Floats:
        self._offsets_hz[transmitter_mask] = offsets_hz[transmitter_mask]
        self._request_tuning(np.flatnonzero(transmitter_mask).tolist())
        return self._offsets_hz[transmitter_mask]

    def retune_carrier(self, carrier_hz: float) -> None:
        self._carrier_hz = carrier_hz
        self._request_tuning(list(range(len(self._offsets_hz))))

    def pop_underflow_flag(self, index: int) -> bool:
        if (session := self._server.sessions[index]) is None:
            return False
        has_underflowed, session.has_underflowed = session.has_underflowed, False
        return has_underflowed

    def pop_underflow_flags(self) -> Numbers:
        return np.array([self.pop_underflow_flag(index) for index in range(len(self._offsets_hz))])

    def get_state(self) -> State:
        """Radios that run in real time acquire a new lock after a restart, so there is nothing to store."""
        return {}

    def restore(self, state: State) -> None:
        """See `get_state`."""

    def _get_session(self, index: int) -> Session | None:
        session = self._server.get_ready_session(index)
        return session if self._round_sessions.get(index, session) is session else None

    def _encode_tuning(self, session: Session, *, is_request: bool) -> bytes:
        self._tuned_sessions[session.index] = session
        return encode_message(Tune(self._carrier_hz, float(self._offsets_hz[session.index]), is_request))

    def _request_tuning(self, indices: list[int]) -> None:
        sessions = filter(None, map(self._get_session, indices))
        requests = {session: self._encode_tuning(session, is_request=True) for session in sessions}
        for session, reply in self._server.request(requests, "control", TUNE_TIMEOUT_S).items():
            self._offsets_hz[session.index] = reply.offset_hz

    def _transmit_frame(self, command: FrameCommand, sessions: list[Session]) -> None:
        self._frame_number = command.frame_number
        for session, body in zip(sessions, pack_frames(command, [session.index for session in sessions]), strict=True):
            self._server.send(session, "control", FRAME_HEADER + body)
        if command.selection:
            has_payload = (command.selection.senders != NO_SENDER).tolist()
            # This includes sessions that have ended, whose devices may still be extrapolating.
            for session in self._loaded_sessions:
                if has_payload[session.index]:
                    self._last_payload_frames[session] = command.frame_number

    def _send_signal(self, session: Session, command: SignalCommand) -> None:
        index = session.index
        if self._tuned_sessions[index] is not session:
            self._server.send(session, "control", self._encode_tuning(session, is_request=False))
        start_index = int(self._end_indices[index])
        match command:
            case SilenceCommand():
                signal = Signal("silence", start_index)
            case ToneCommand():
                signal = Signal("tones", start_index, float(command.amplitudes[index]))
            case PreambleCommand():
                amplitude, offset = float(command.amplitudes[index]), float(command.offsets[index])
                signal = Signal("preamble", start_index, amplitude, command.seed, offset)
        self._server.send(session, "control", encode_message(signal))


@dataclass(frozen=True)
class RemoteTransmitter:
    """One device's radio as a `Transmitter`. Samples do not cross the network, so it accepts only zeros."""

    group: RemoteTransmitterGroup
    index: int
    device_count: int

    @property
    def name(self) -> str:
        return f"device {self.index}"

    def write(self, block: Complexes) -> None:
        if block.any():
            raise BenchError(f"{self.name} renders its own frames, so the server cannot write samples to its radio")
        self.group.append_silence(self.index)

    def underflowed(self) -> bool:
        return self.group.pop_underflow_flag(self.index)

    def tune(self, offset_hz: float) -> float:
        transmitter_mask = np.arange(self.device_count) == self.index
        return float(self.group.tune_oscillators(np.full(self.device_count, offset_hz), transmitter_mask)[0])
