"""The server's end of the connections: it admits devices, receives their messages, and ends silent sessions."""

import logging
import math
import threading
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import zmq

from hil.errors import BenchError
from hil.remote import messages
from hil.remote.authentication import KeyAuthenticator
from hil.remote.codec import ProtocolError
from hil.remote.keys import ServerKeys
from hil.remote.messages import Channel, Disconnect, Message, Reply, encode_message, shorten_text
from hil.remote.sockets import EventMonitor, SharedSocket, create_socket, join_parts

POLL_INTERVAL_S = 0.005
SESSION_TIMEOUT_S = 2.0
"""A device that has sent nothing for this long is disconnected. It exceeds the lease, so the radio is muted by then."""
JOIN_WARNING_DELAY_S = 15.0
"""The devices that have not joined after this long are logged. It exceeds the start-up time of `airsum device`."""
MAX_PART_BYTES = 2 * messages.MAX_ATTACHMENT_BYTES
"""An oversized message up to this size is rejected with a reason. Beyond it, ZeroMQ drops the connection unread.

ZeroMQ cannot limit the number of parts: it buffers them until the last, and its high-water mark counts whole messages.
"""
MAX_QUEUED_MESSAGES = 16
"""Beyond this many unread messages of one connection, TCP stalls the sender. No message is dropped."""

logger = logging.getLogger("airsum")


@dataclass(eq=False)
class Session:
    """One device's connections, from its `Hello` until it leaves or is disconnected."""

    index: int
    address: str
    process_token: str
    session_number: int
    received_s: float
    connection_id: int = field(default_factory=count(1).__next__)
    """A positive number that no other session has."""
    routing_ids: dict[Channel, bytes] = field(default_factory=dict)
    bulk_descriptor: int | None = None
    """The file descriptor of the bulk connection, by which ZeroMQ reports that it has closed."""
    is_closed: bool = False
    identity: Mapping[str, Any] | None = None
    """That of the radio, once it is open."""
    offer: messages.Offer | None = None
    decline: messages.Decline | None = None
    reply: Reply | None = None
    confirmed_frame: int = -1
    has_underflowed: bool = False
    end_reason: str | None = None
    has_failed: bool = False
    """Whether the device ended the session with an error of its own."""

    @property
    def is_ready(self) -> bool:
        return self.identity is not None and self.end_reason is None


class DeviceServer:
    """Listens on `address` until it is closed. Other threads wait on `changed`, which guards the sessions."""

    def __init__(self, address: str, keys: ServerKeys, welcome: messages.Welcome) -> None:
        self.address, self._welcome = address, welcome
        self.changed = threading.Condition(threading.RLock())
        self.sessions: list[Session | None] = [None] * welcome.device_count
        """The latest session of each device, which may have ended."""
        self.late_frames: set[int] = set()
        """The frames that any device has reported as late."""
        self.max_privacy_loss: messages.PrivacyLoss | None = None
        """The largest epsilon and the largest delta that any device has reported."""
        self._sessions_by_routing_id: dict[bytes, Session] = {}
        self._context = zmq.Context()
        self._authenticator = KeyAuthenticator(self._context, keys.device_public_keys[: welcome.device_count])
        socket = create_socket(self._context, zmq.ROUTER, address, MAX_PART_BYTES)
        socket.rcvhwm = MAX_QUEUED_MESSAGES
        socket.curve_server, socket.curve_secretkey = True, keys.secret_key
        try:
            socket.bind(f"tcp://{address}")
        except zmq.ZMQError as error:
            self._context.destroy(linger=0)
            raise BenchError(f"listen: cannot listen on {address}: {zmq.strerror(error.errno or 0)}") from None
        self._socket, self._monitor = SharedSocket(socket), EventMonitor(socket, zmq.EVENT_DISCONNECTED)
        self._is_closing = False
        self._thread = threading.Thread(target=self._run, name="airsum-server", daemon=True)
        self._thread.start()

    def close(self, *, is_finished: bool) -> None:
        """Disconnect every device. Without `is_finished`, they wait for a server that resumes the run."""
        self._is_closing = True
        self._thread.join()
        for session in filter(None, self.sessions):
            self.end_session(session, Disconnect("finished" if is_finished else "timeout", "the server has stopped"))
        self._monitor.close()
        self._socket.close()
        self._authenticator.close()
        self._context.term()

    def get_ready_session(self, index: int) -> Session | None:
        session = self.sessions[index]
        return session if session and session.is_ready else None

    def send(self, session: Session, channel: Channel, data: bytes) -> None:
        if session.end_reason is None:
            self._socket.send(data, session.routing_ids[channel])

    def request(self, requests: Mapping[Session, bytes], channel: Channel, timeout_s: float) -> dict[Session, Reply]:
        """Send each session its request, and return the successful replies. Every other session is ended."""
        for session, data in requests.items():
            session.reply = None
            self.send(session, channel, data)
        with self.changed:
            self.changed.wait_for(lambda: all(session.reply or session.end_reason for session in requests), timeout_s)
            for session in requests:
                if session.reply is None:
                    self.end_session(session, Disconnect("timeout", f"it did not reply within {timeout_s:g} s"))
                elif session.reply.is_withdrawn:
                    self.end_session(session, Disconnect("timeout", "it withdrew its update"))
            return {session: session.reply for session in requests if session.reply and not session.end_reason}

    def wait_for_status(self, sessions: Collection[Session]) -> None:
        """Wait until each session has received another message or has ended, as a killed device's does."""
        start_s = time.monotonic()
        with self.changed:
            while any(session.end_reason is None and session.received_s < start_s for session in sessions):
                self.changed.wait(POLL_INTERVAL_S)  # A `Status` does not notify.

    def record_privacy_loss(self, loss: messages.PrivacyLoss) -> None:
        with self.changed:
            previous = self.max_privacy_loss or loss
            self.max_privacy_loss = messages.PrivacyLoss(
                max(previous.epsilon, loss.epsilon), max(previous.delta, loss.delta)
            )

    def end_session(self, session: Session, disconnect: Disconnect) -> None:
        """Tell the device the reason, and forget its connections."""
        with self.changed:
            if session.end_reason is None:
                # On the bulk connection, it cannot overtake the outcome of the last round.
                routing_ids = session.routing_ids
                self._socket.send(encode_message(disconnect), routing_ids.get("bulk") or routing_ids["control"])
                self._remove_session(session, disconnect.reason, is_fault=not self._is_closing)

    def _remove_session(self, session: Session, reason: str, *, is_fault: bool) -> None:
        session.end_reason, session.offer = reason, None
        for routing_id in session.routing_ids.values():
            del self._sessions_by_routing_id[routing_id]
        if is_fault:
            logger.warning("device %d (%s) is disconnected: %s", session.index, session.address, reason)
        self.changed.notify_all()

    def _run(self) -> None:
        checked_s, warning_s = 0.0, time.monotonic() + JOIN_WARNING_DELAY_S
        while not self._is_closing:
            if parts := self._socket.receive(POLL_INTERVAL_S):
                self._handle_parts(parts)
            else:  # Only now has a closed connection's last message been read, which may be a `Leave` with a reason.
                for session in filter(None, self.sessions):
                    if session.is_closed:
                        self.end_session(session, Disconnect("timeout", "its connection has closed"))
            if (now_s := time.monotonic()) - checked_s < POLL_INTERVAL_S:
                continue
            self._authenticator.answer_requests()
            self._mark_closed_sessions()
            for session in filter(None, self.sessions):
                if now_s - checked_s > SESSION_TIMEOUT_S / 4:  # This process stalled, so messages may be unread.
                    session.received_s = now_s
                elif session.end_reason is None and now_s - session.received_s > SESSION_TIMEOUT_S:
                    self.end_session(session, Disconnect("timeout", f"it sent nothing for {SESSION_TIMEOUT_S:g} s"))
            checked_s = now_s
            if now_s > warning_s:
                warning_s = math.inf
                if names := [f"device {index}" for index, session in enumerate(self.sessions) if session is None]:
                    logger.warning("waiting for %s to join %s", ", ".join(names), self.address)

    def _mark_closed_sessions(self) -> None:
        """The operating system closes a killed process's connections, so the round need not wait for the timeout."""
        if descriptors := [descriptor for _, descriptor in self._monitor.pop_events()]:
            for session in filter(None, self.sessions):
                session.is_closed |= session.bulk_descriptor in descriptors

    def _handle_parts(self, parts: list[zmq.Frame]) -> None:
        routing_id, index = parts[0].bytes, int(parts[1].get("User-Id"))
        with self.changed:
            session = self._sessions_by_routing_id.get(routing_id)
            if session and session.index != index:  # A peer can choose its routing ID, but not its key.
                return
            try:
                message = messages.decode_message(join_parts(parts[1:]), messages.DEVICE_MESSAGE_TYPES)
                if session:
                    self._handle_message(session, message)
                elif isinstance(message, messages.Hello):
                    self._admit_connection(routing_id, index, parts[1], message)
                elif not isinstance(message, messages.Leave):
                    self._socket.send(encode_message(Disconnect("timeout", "the session has ended")), routing_id)
            except ProtocolError as error:
                disconnect = Disconnect("rejected", shorten_text(error))
                if session:
                    self.end_session(session, disconnect)
                else:
                    logger.warning("rejected a connection of device %d: %s", index, disconnect.reason)
                    self._socket.send(encode_message(disconnect), routing_id)

    def _admit_connection(self, routing_id: bytes, index: int, part: zmq.Frame, hello: messages.Hello) -> None:
        self._mark_closed_sessions()  # The new connection may reuse the descriptor of a closed one.
        session = self.sessions[index]
        if session and session.end_reason is None and session.process_token != hello.process_token:
            reason = f"device {index} is already connected from {session.address}; give each device its own key"
            self._socket.send(encode_message(Disconnect("duplicate", reason)), routing_id)
            return
        if session and session.end_reason is None and session.session_number != hello.session_number:
            if hello.session_number < session.session_number:
                return
            self._remove_session(session, "it lost the connection", is_fault=True)
        if session is None or session.end_reason is not None:
            address = str(part.get("Peer-Address"))
            session = Session(index, address, hello.process_token, hello.session_number, time.monotonic())
            self.sessions[index] = session
        if hello.channel in session.routing_ids:
            raise ProtocolError(f"the session already has a {hello.channel} connection")
        session.routing_ids[hello.channel], self._sessions_by_routing_id[routing_id] = routing_id, session
        if hello.channel == "bulk":
            session.bulk_descriptor = int(part.get(zmq.SRCFD))
        if len(session.routing_ids) == 2:
            self.send(session, "control", encode_message(self._welcome))

    def _handle_message(self, session: Session, message: Message) -> None:
        session.received_s = time.monotonic()
        match message:
            case messages.Leave(error=error):
                session.has_failed = error is not None
                self._remove_session(session, shorten_text(error or "it has left"), is_fault=error is not None)
            case _ if len(session.routing_ids) < 2:
                raise ProtocolError(f"{type(message).__name__} precedes the server's Welcome")
            case messages.Status():
                self.late_frames.update(message.late_frames)  # Before the confirmation, which is read without a lock.
                session.confirmed_frame = message.confirmed_frame
                session.has_underflowed |= message.has_underflowed
                self.send(session, "control", encode_message(messages.Heartbeat(message.sent_s)))
                return
            case messages.Ready():
                session.identity = message.identity
                logger.info("device %d (%s) has joined with %r", session.index, session.address, message.identity)
            case messages.Offer():
                session.offer = message
            case messages.Decline():
                session.decline = message
            case messages.Withdrawal():
                session.offer = None
            case messages.PrivacyLoss():
                self.record_privacy_loss(message)
            case Reply():
                session.reply = message
            case _:
                raise ProtocolError(f"{type(message).__name__} is not valid within a session")
        self.changed.notify_all()
