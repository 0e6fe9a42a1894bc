"""ZeroMQ sockets that monitor their connection to the flowgraph.

ZeroMQ reconnects silently, so a restarted flowgraph would otherwise be mistaken for the same stream. GNU Radio's sinks
bind and its sources connect, so airsum connects the receive socket and binds the transmit sockets.
"""

import time

import numpy as np
import zmq
from zmq.utils.monitor import recv_monitor_message

from hil.arrays import Complexes
from hil.errors import BenchError
from hil.radios.streams import QUEUE_BLOCKS

LINGER_MS = 500
"""A closing socket waits this long, so that the trailing zeros of a transmit stream are delivered."""
MAX_UNREAD_MESSAGES = 16 * QUEUE_BLOCKS
"""The receive high-water mark. GNU Radio splits its stream into messages of any size, typically a few per block."""


def _has_message(socket: zmq.Socket[bytes]) -> bool:
    return bool(int(socket.get(zmq.EVENTS)) & zmq.POLLIN)


class MonitoredSocket:
    """A socket for one ZeroMQ block of the flowgraph, with a monitor of its connection events."""

    def __init__(
        self, context: zmq.Context[zmq.Socket[bytes]], socket_type: int, role: str, address: str, block_type: str
    ) -> None:
        self.name = f"{role} ({address})"
        self._block_type = block_type
        self._socket = context.socket(socket_type)
        self._socket.linger = 0
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
        self._is_connected = False
        self._error_message: str | None = None

    def wait_for_connection(self, deadline_s: float) -> None:
        """Wait for the block's handshake until `deadline_s` on the monotonic clock, or raise `BenchError`."""
        while not self._is_connected:
            remaining_s = deadline_s - time.monotonic()
            if not self._monitor.poll(int(1000 * max(remaining_s, 0))) or remaining_s < -1:
                raise BenchError(
                    f"{self.name}: no flowgraph answers; start it first, with a {self._block_type} at this address"
                )
            self._is_connected = recv_monitor_message(self._monitor)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED

    def raise_if_failed(self) -> None:
        """Raise `BenchError` if the block has disconnected, a second one has connected, or the stream has failed."""
        if self._error_message is None and _has_message(self._monitor):
            if recv_monitor_message(self._monitor)["event"] == zmq.EVENT_DISCONNECTED:
                self._error_message = "the flowgraph has stopped; see its output, and start it again"
            else:
                self._error_message = f"two blocks share this address; each {self._block_type} needs its own"
        if self._error_message is not None:
            raise BenchError(f"{self.name}: {self._error_message}")


class TransmitSocket(MonitoredSocket):
    """The PUSH socket that feeds one transmitter's ZMQ PULL Source."""

    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], role: str, address: str) -> None:
        super().__init__(context, zmq.PUSH, role, address, "ZMQ PULL Source")
        self._socket.linger = LINGER_MS
        try:
            self._socket.bind(address)
        except zmq.ZMQError as error:
            remedy = (
                "is another run using the flowgraph?" if error.errno == zmq.EADDRINUSE else "use this host's IP address"
            )
            raise BenchError(f"{self.name}: cannot listen there: {error.strerror}; {remedy}") from None

    def send(self, samples: Complexes) -> None:
        self.raise_if_failed()
        try:
            self._socket.send(samples.data, zmq.NOBLOCK)
        except zmq.Again:
            raise BenchError(f"{self.name}: the flowgraph does not consume samples; see its output") from None


class ReceiveSocket(MonitoredSocket):
    """The SUB socket that reads the receiver's ZMQ PUB Sink."""

    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], address: str) -> None:
        super().__init__(context, zmq.SUB, "receiver", address, "ZMQ PUB Sink")
        self._socket.rcvhwm = MAX_UNREAD_MESSAGES
        self._socket.subscribe(b"")
        try:
            self._socket.connect(address)
        except zmq.ZMQError as error:
            raise BenchError(f"{self.name}: cannot connect: {error.strerror}") from None
        self._poller = zmq.Poller()
        for socket in (self._socket, self._monitor):
            self._poller.register(socket, zmq.POLLIN)

    def wait_for_samples(self, timeout_s: float) -> bool:
        """Return whether samples arrived within `timeout_s`."""
        ready_sockets = self._poller.poll(int(1000 * timeout_s))
        self.raise_if_failed()
        return bool(ready_sockets)

    def receive_samples(self) -> Complexes | None:
        """Return the samples of the next message, or None if no message is queued."""
        if not _has_message(self._socket):
            return None
        message = self._socket.recv()
        if self._socket.rcvmore or len(message) % np.dtype(np.complex64).itemsize:
            self._error_message = (
                f"these are not complex samples; in the {self._block_type}, set Pass Tags to No and leave Key empty"
            )
            self.raise_if_failed()
        return np.frombuffer(message, np.complex64)
