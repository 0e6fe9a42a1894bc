"""One session of a device: its two connections, and its radio, which is open only while the lease holds."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import zmq

from hil.errors import BenchError, InputError
from hil.remote import messages
from hil.remote.codec import ProtocolError
from hil.remote.device_radio import DeviceRadio, open_device_radio
from hil.remote.device_settings import DeviceSettings
from hil.remote.device_stream import DeviceStream
from hil.remote.frame_message import Frame
from hil.remote.keys import DeviceKeys
from hil.remote.messages import Disconnect, Message, Welcome, encode_message, shorten_text
from hil.remote.sockets import PART_BYTES, EventMonitor, SharedSocket, create_socket, join_parts

LEASE_S = 0.75
"""The radio is muted after this long without a message from the server. The rest of one second is for muting."""
STATUS_INTERVAL_S = 0.1
POLL_INTERVAL_S = 0.02
BULK_POLL_INTERVAL_S = 0.1
"""A message wakes the bulk thread at once, so this only bounds the time to notice the end of the session."""
WELCOME_TIMEOUT_S = 3.0
"""After this long without an answer, the device starts another session, since a `Hello` may have been lost."""
MAX_HANDSHAKE_FAILURES = 3
"""One failed handshake may be due to a server that stopped at that moment."""
_HANDSHAKE_EVENTS = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
)


class DeviceSession:
    """`run` executes the session on the calling thread. Messages on the bulk connection are handled on another.

    Args:
        settings: The device file.
        keys: The device's keys.
        hello: The control connection's `Hello`.
        on_ready: Called once the radio is open.
        on_bulk_message: Called with each message of the bulk connection. An exception from it ends the session.
    """

    def __init__(
        self,
        settings: DeviceSettings,
        keys: DeviceKeys,
        hello: messages.Hello,
        on_ready: Callable[[DeviceSession], None],
        on_bulk_message: Callable[[DeviceSession, Message], None],
    ) -> None:
        self._settings, self._keys, self._hello = settings, keys, hello
        self._on_ready, self._on_bulk_message = on_ready, on_bulk_message
        self._ended = threading.Event()
        self._disconnect = Disconnect("timeout", "the server did not answer")
        self._bulk_error: Exception | None = None
        self._received_s = self._status_s = self._unanswered_s = -math.inf
        self._round_trip_s = math.inf
        self._radio: DeviceRadio | None = None
        self.stream: DeviceStream | None = None
        self.welcome: Welcome | None = None
        self._control: SharedSocket
        self._bulk: SharedSocket

    def run(self) -> Disconnect:
        """Return the reason when the session has ended and the radio is muted. Raise an error that is permanent."""
        with ExitStack() as stack:
            context = stack.enter_context(zmq.Context())
            control_socket, bulk_socket = self._create_socket(context, stack), self._create_socket(context, stack)
            monitor = stack.enter_context(closing(EventMonitor(control_socket, _HANDSHAKE_EVENTS)))
            bulk_monitor = EventMonitor(bulk_socket, zmq.EVENT_DISCONNECTED)
            self._control, self._bulk = self._connect(control_socket, "control"), self._connect(bulk_socket, "bulk")
            stack.callback(self._bulk.close)
            stack.callback(bulk_monitor.close)
            bulk_thread = threading.Thread(
                target=self._receive_bulk, args=[bulk_monitor], name="airsum-bulk", daemon=True
            )
            bulk_thread.start()
            stack.callback(bulk_thread.join)
            stack.callback(self._ended.set)
            error_text = None
            try:
                if self._wait_for_welcome(monitor):
                    self._serve_radio()
                if self._bulk_error:
                    raise self._bulk_error
            except Exception as error:
                error_text = describe_public_error(error)
                raise
            finally:
                if self.welcome:
                    self._bulk.send(encode_message(messages.Leave(error_text)))
        return self._disconnect

    def end(self) -> None:
        """Make `run` return. Any thread may call it."""
        self._ended.set()

    def send_bulk(self, message: Message) -> None:
        self._bulk.send(encode_message(message))

    def _create_socket(self, context: zmq.Context[zmq.Socket[bytes]], stack: ExitStack) -> zmq.Socket[bytes]:
        socket = stack.enter_context(create_socket(context, zmq.DEALER, self._settings.server, 2 * PART_BYTES))
        socket.curve_serverkey = self._keys.server_public_key
        socket.curve_publickey, socket.curve_secretkey = self._keys.public_key, self._keys.secret_key
        return socket

    def _connect(self, socket: zmq.Socket[bytes], channel: messages.Channel) -> SharedSocket:
        socket.connect(f"tcp://{self._settings.server}")
        shared_socket = SharedSocket(socket)
        shared_socket.send(
            encode_message(messages.Hello(channel, self._hello.process_token, self._hello.session_number))
        )
        return shared_socket

    def _wait_for_welcome(self, monitor: EventMonitor) -> bool:
        end_s, failure_count = time.monotonic() + WELCOME_TIMEOUT_S, 0
        while not (self._ended.is_set() or self.welcome) and time.monotonic() < end_s:
            self._receive_control(POLL_INTERVAL_S)
            for event, _ in monitor.pop_events():
                is_unknown_key = event == zmq.EVENT_HANDSHAKE_FAILED_AUTH
                if is_unknown_key or (failure_count := failure_count + 1) == MAX_HANDSHAKE_FAILURES:
                    cause = "has no device with that key" if is_unknown_key else "has another server key"
                    raise BenchError(
                        f"the server at {self._settings.server} rejected {self._settings.key}: it {cause}; "
                        "use key files from one `airsum keygen`, and check the server's `devices`"
                    )
        return self.welcome is not None

    def _serve_radio(self) -> None:
        assert self.welcome is not None
        # Opening takes seconds, so it runs on another thread while this one renews the lease.
        with ExitStack() as stack, ThreadPoolExecutor(1) as executor:
            opening = executor.submit(stack.enter_context, open_device_radio(self._settings, self.welcome))
            while not opening.done() and self._run_step():
                pass
            self._radio = radio = opening.result()
            if self._ended.is_set():
                return
            self.stream = DeviceStream(
                radio.transmitter,
                self._keys.index,
                self.welcome,
                radio.pipeline_frames,
                radio.transmitter.count_missing_blocks,
            )
            identity = {name: value for name, value in radio.identity.items() if isinstance(value, str | bool)}
            self.send_bulk(messages.Ready(identity))
            self._on_ready(self)
            while self._run_step():
                pass

    def _run_step(self) -> bool:
        """Handle one message, or extrapolate one frame. Return whether the session continues."""
        stream, now_s = self.stream, time.monotonic()
        if now_s >= self._status_s + STATUS_INTERVAL_S or (stream and stream.has_urgent_report):
            self._send_status(now_s)
        network_delay_s = self._round_trip_s / 2 if self._round_trip_s < math.inf else 0.0
        deadline_s = stream.get_deadline_s(network_delay_s) if stream else math.inf
        if not self._receive_control(min(deadline_s - now_s, POLL_INTERVAL_S)):
            now_s = time.monotonic()
            # After a stall of this process, the server must first have had a `Status` to answer.
            if now_s - self._received_s > LEASE_S and now_s - self._unanswered_s > LEASE_S - 2 * STATUS_INTERVAL_S:
                self._disconnect = Disconnect("timeout", f"the server sent nothing for {LEASE_S:g} s")
                self._ended.set()
            elif stream and now_s >= deadline_s:
                stream.extrapolate_frame()
        return not self._ended.is_set()

    def _send_status(self, now_s: float) -> None:
        status = messages.Status(now_s, -1, (), has_underflowed=False)
        if self.stream and self._radio:
            has_underflowed = self._radio.transmitter.underflowed()
            status = messages.Status(now_s, self.stream.confirmed_frame, self.stream.pop_late_frames(), has_underflowed)
        self._control.send(encode_message(status))
        self._status_s, self._unanswered_s = now_s, min(self._unanswered_s, now_s)

    def _receive_control(self, timeout_s: float) -> bool:
        if (parts := self._control.receive(timeout_s)) is None:
            return False
        self._received_s, self._unanswered_s = time.monotonic(), math.inf
        match messages.decode_message(join_parts(parts), messages.SERVER_MESSAGE_TYPES):
            case Frame(command) if self.stream:
                self.stream.execute_frame(command, self._received_s)
            case messages.Signal() as signal if self.stream:
                self.stream.execute_signal(signal)
            case messages.Heartbeat(echoed_s):
                self._round_trip_s = min(self._round_trip_s, max(self._received_s - echoed_s, 0.0))
            case messages.Tune() as tune if self._radio and self.stream:
                self.stream.stop_extrapolating()
                offset_hz = self._radio.tune(tune.carrier_hz, tune.offset_hz)
                if tune.is_request:
                    self._control.send(encode_message(messages.Reply(offset_hz=offset_hz)))
            case Welcome() as welcome if self.welcome is None and self._keys.index < welcome.device_count:
                self.welcome = welcome
            case Disconnect() as disconnect:
                self._handle_disconnect(disconnect)
            case message:
                raise ProtocolError(f"{type(message).__name__} is not valid on the control connection at this point")
        return True

    def _receive_bulk(self, monitor: EventMonitor) -> None:
        is_closed = False
        try:
            while not self._ended.is_set():
                is_closed |= bool(monitor.pop_events() and self.welcome)
                if parts := self._bulk.receive(BULK_POLL_INTERVAL_S):
                    message = messages.decode_message(join_parts(parts), messages.SERVER_MESSAGE_TYPES)
                    if isinstance(message, Disconnect):
                        self._handle_disconnect(message)
                    else:
                        self._on_bulk_message(self, message)
                elif is_closed:  # Only now has the connection's last message been read, which may be a `Disconnect`.
                    self._handle_disconnect(Disconnect("timeout", "the server's connection has closed"))
        except Exception as error:
            self._bulk_error = error
            self._ended.set()

    def _handle_disconnect(self, disconnect: Disconnect) -> None:
        if not self._ended.is_set():
            self._disconnect = Disconnect(disconnect.cause, shorten_text(disconnect.reason))
            self._ended.set()


def describe_public_error(error: Exception) -> str:
    """Return the text that the server receives. That of an unexpected exception could quote the device's data."""
    if isinstance(error, InputError | BenchError):
        return shorten_text(error)
    return f"it failed with {type(error).__name__}; see the device's output"
