"""ZeroMQ sockets that several threads can use, and the addresses that they bind or connect to."""

import ipaddress
import select
import threading
from typing import Annotated

import zmq
from pydantic import AfterValidator
from zmq.utils.monitor import recv_monitor_message

PART_BYTES = 1 << 16
"""Messages are sent in parts of this size. CURVE encrypts each part in one step, which delays the other connections."""
CLOSE_LINGER_MS = 200
_MORE = int(zmq.SNDMORE | zmq.DONTWAIT)
_LAST = int(zmq.DONTWAIT)
_POLLIN = int(zmq.POLLIN)


def _validate_address(address: str) -> str:
    host, _, port = address.rpartition(":")
    if not (host and port.isascii() and port.isdigit() and 0 < int(port) < 65536) or set(host) & set("/;* "):
        raise ValueError(f"expected HOST:PORT, such as 127.0.0.1:5600, not {address!r:.60}")
    return address


def _validate_listen_address(address: str) -> str:
    try:
        ipaddress.ip_address(address.rpartition(":")[0].strip("[]"))
    except ValueError:
        raise ValueError(f"expected an IP address of this computer and a port, not {address!r:.60}") from None
    return address


Address = Annotated[str, AfterValidator(_validate_address)]
ListenAddress = Annotated[Address, AfterValidator(_validate_listen_address)]


def create_socket(
    context: zmq.Context[zmq.Socket[bytes]], kind: int, address: str, max_bytes: int
) -> zmq.Socket[bytes]:
    """Return a socket for `address` that drops a connection on which one part exceeds `max_bytes`."""
    socket = context.socket(kind)
    socket.linger, socket.maxmsgsize, socket.ipv6 = CLOSE_LINGER_MS, max_bytes, address.startswith("[")
    return socket


class SharedSocket:
    """Any thread may send without blocking, and one thread receives."""

    def __init__(self, socket: zmq.Socket[bytes]) -> None:
        self._socket, self._lock = socket, threading.Lock()
        self._file_descriptor = int(socket.fd)

    def send(self, data: bytes, routing_id: bytes | None = None) -> None:
        """Queue `data`, for the peer `routing_id` of a ROUTER. It is dropped if the socket is closed or full."""
        with self._lock:
            if self._socket.closed:
                return
            try:
                if routing_id is not None:
                    self._socket.send(routing_id, _MORE)
                last_offset = (len(data) - 1) // PART_BYTES * PART_BYTES
                for offset in range(0, last_offset, PART_BYTES):
                    self._socket.send(data[offset : offset + PART_BYTES], _MORE)
                self._socket.send(data[last_offset:], _LAST)
            except zmq.Again:
                return

    def receive(self, timeout_s: float) -> list[zmq.Frame] | None:
        """Return the parts of the next message, or None after at most `timeout_s`.

        The descriptor is edge-triggered and a send may consume its event, so `timeout_s` also bounds the added delay.
        """
        if (parts := self._try_receive()) is None and timeout_s > 0:
            select.select([self._file_descriptor], [], [], timeout_s)
            parts = self._try_receive()
        return parts

    def close(self) -> None:
        with self._lock:
            self._socket.close()

    def _try_receive(self) -> list[zmq.Frame] | None:
        with self._lock:
            if not zmq.zmq_poll([(self._socket, _POLLIN)], 0):  # It is much cheaper than a `zmq.Again` from `recv`.
                return None
            parts = [self._socket.recv(_LAST, copy=False)]
            while parts[-1].more:
                parts.append(self._socket.recv(_LAST, copy=False))
            return parts


class EventMonitor:
    """Collects the `events` of `socket`, a mask of `zmq.EVENT_*`. Close it before the socket."""

    def __init__(self, socket: zmq.Socket[bytes], events: int) -> None:
        self._socket, self._monitor = socket, socket.get_monitor_socket(events)

    def pop_events(self) -> list[tuple[int, int]]:
        """Return the type and the value of each new event. That of a closed connection is its file descriptor."""
        events = []
        while self._monitor.poll(0):
            event = recv_monitor_message(self._monitor)
            events.append((int(event["event"]), int(event["value"])))
        return events

    def close(self) -> None:
        self._socket.disable_monitor()
        self._monitor.close(linger=0)


def join_parts(parts: list[zmq.Frame]) -> bytes:
    return b"".join(part.buffer for part in parts)
