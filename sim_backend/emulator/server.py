"""A single-threaded TCP server on loopback ports.

A bench sends two thousand commands per second, each with a delay of a millisecond. Threads would spend most of that
time contending for the GIL, and asyncio's timer resolution is no finer than the delay, so sessions are plain
generators.
"""

import selectors
import socket
import threading
import time
import traceback
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Literal

from hil.errors import InputError

HOST = "127.0.0.1"
POLL_INTERVAL_S = 0.05
SELECTOR_RESOLUTION_S = 1e-3
"""Selectors round their timeouts up to this. `select.select` does not, but it fails above 1,024 open files."""
SHORT_SLEEP_S = 2e-4
MAX_CONNECTIONS = 512
MAX_LINE_BYTES = 1024
RECEIVE_BYTES = 1 << 16

WaitCondition = Literal["readable", "writable"] | Callable[[], float]
"""What a task waits for: an event on its socket, or a function that returns the remaining seconds."""

type Task[T] = Generator[WaitCondition, None, T]


def _get_zero_delay_s() -> float:
    return 0.0


def sleep_until(deadline_s: float) -> Task[None]:
    if deadline_s > time.monotonic():
        yield lambda: deadline_s - time.monotonic()


class Connection:
    """A client's non-blocking socket. Its methods raise `ConnectionError` once the client has disconnected."""

    def __init__(self, client: socket.socket) -> None:
        client.setblocking(False)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = client
        self._received = bytearray()

    def read_line(self) -> Task[bytearray]:
        while (end := self._received.find(b"\n", 0, MAX_LINE_BYTES)) < 0:
            if len(self._received) >= MAX_LINE_BYTES:
                raise ConnectionAbortedError
            yield "readable"
            self._receive_bytes()
        return self._pop_bytes(end + 1)

    def read(self, byte_count: int) -> Task[bytearray]:
        while len(self._received) < byte_count:
            if not self._receive_bytes():
                yield "readable"
        return self._pop_bytes(byte_count)

    def send(self, data: bytes) -> Task[None]:
        remainder = memoryview(data)
        while remainder:
            try:
                remainder = remainder[self.socket.send(remainder) :]
            except BlockingIOError:
                yield "writable"

    def _receive_bytes(self) -> bool:
        try:
            data = self.socket.recv(RECEIVE_BYTES)
        except BlockingIOError:
            return False
        if not data:
            raise ConnectionResetError
        self._received += data
        return True

    def _pop_bytes(self, byte_count: int) -> bytearray:
        data = self._received[:byte_count]
        del self._received[:byte_count]
        return data


Handler = Callable[[Connection], Task[None]]
_EVENTS: dict[WaitCondition, int] = {"readable": selectors.EVENT_READ, "writable": selectors.EVENT_WRITE}


@dataclass(eq=False)
class _Client:
    port: int
    socket: socket.socket
    task: Task[None]
    wait: WaitCondition


class Server:
    """Runs sessions while holding `lock`, which it acquires at least every `POLL_INTERVAL_S`."""

    def __init__(self, lock: AbstractContextManager[None]) -> None:
        self._lock = lock
        self._listeners: dict[socket.socket, Handler] = {}
        self._clients: list[_Client] = []
        self._selector = selectors.PollSelector()  # Registering with it takes no system call.
        self._is_closing = False
        self._thread = threading.Thread(target=self._run_event_loop, name="iiod", daemon=True)

    def listen(self, handler: Handler, port: int = 0) -> int:
        """Serve `port`, or a free port if it is 0, with `handler`, and return the bound port. Call before `start`."""
        try:
            listener = socket.create_server((HOST, port))
        except OSError as error:
            raise InputError(
                f"cannot listen on port {port} ({error.strerror}); choose another port, or omit it to use a free one"
            ) from None
        listener.setblocking(False)
        self._listeners[listener] = handler
        self._selector.register(listener, selectors.EVENT_READ)
        return int(listener.getsockname()[1])

    def start(self) -> None:
        self._thread.start()

    def disconnect_clients(self, port: int) -> None:
        """Close every connection to `port`, which stays bound. The caller must hold the server's lock."""
        for client in self._clients:
            if client.port == port:
                with suppress(OSError):
                    client.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._is_closing = True
        if self._thread.is_alive():
            self._thread.join()
        with self._lock:
            for client in self._clients.copy():
                self._remove_client(client)
        for listener in self._listeners:
            listener.close()
        self._selector.close()

    def _run_event_loop(self) -> None:
        ready_sockets: set[object] = set()
        while not self._is_closing:
            with self._lock:
                for listener in self._listeners.keys() & ready_sockets:
                    self._accept_client(listener)
                for client in self._clients.copy():
                    if client.socket in ready_sockets if isinstance(client.wait, str) else client.wait() <= 0:
                        self._resume_client(client)
                waits_s = [client.wait() for client in self._clients if callable(client.wait)]
            ready_sockets = self._select_ready_sockets(time.monotonic() + min([POLL_INTERVAL_S, *waits_s]))

    def _select_ready_sockets(self, deadline_s: float) -> set[object]:
        """Return the sockets that are ready by `deadline_s`. The last fraction of a millisecond is polled."""
        while not (events := self._selector.select(deadline_s - time.monotonic() - SELECTOR_RESOLUTION_S)):
            if (remaining_s := deadline_s - time.monotonic()) <= 0:
                break
            time.sleep(min(remaining_s, SHORT_SLEEP_S))
        return {key.fileobj for key, _ in events}

    def _set_wait(self, client: _Client, wait: WaitCondition) -> None:
        if wait != client.wait:
            if client.wait in _EVENTS:
                self._selector.unregister(client.socket)
            if wait in _EVENTS:
                self._selector.register(client.socket, _EVENTS[wait])
        client.wait = wait

    def _accept_client(self, listener: socket.socket) -> None:
        with suppress(OSError):  # The client may have disconnected already.
            client_socket, _ = listener.accept()
            if len(self._clients) >= MAX_CONNECTIONS:
                client_socket.close()
                return
            task = self._listeners[listener](Connection(client_socket))
            self._clients.append(_Client(listener.getsockname()[1], client_socket, task, _get_zero_delay_s))

    def _resume_client(self, client: _Client) -> None:
        try:
            self._set_wait(client, next(client.task))
        except StopIteration, ConnectionError:
            self._remove_client(client)
        except Exception:
            traceback.print_exc()  # The other sessions continue.
            self._remove_client(client)

    def _remove_client(self, client: _Client) -> None:
        self._set_wait(client, _get_zero_delay_s)
        client.task.close()
        client.socket.close()
        self._clients.remove(client)
