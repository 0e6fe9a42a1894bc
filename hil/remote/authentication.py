"""The server's answer to ZeroMQ's authentication requests (ZAP), which labels each connection with its device."""

import logging
from collections.abc import Sequence

import zmq
from zmq.utils import z85

logger = logging.getLogger("airsum")


class KeyAuthenticator:
    """Accepts `public_keys`, and sets the `User-Id` of a connection's messages to the index of its key."""

    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], public_keys: Sequence[bytes]) -> None:
        self._indices = {z85.decode(key): index for index, key in enumerate(public_keys)}
        self._socket = context.socket(zmq.REP)
        self._socket.linger = 0
        self._socket.bind("inproc://zeromq.zap.01")

    def answer_requests(self) -> None:
        """Answer every pending request, without blocking."""
        while self._socket.poll(0):
            version, request_id, _, address, _, _, public_key = self._socket.recv_multipart()
            if (index := self._indices.get(public_key)) is None:
                logger.warning("rejected %s: its key is not that of any of this bench's devices", address.decode())
                self._socket.send_multipart([version, request_id, b"400", b"unknown key", b"", b""])
            else:
                self._socket.send_multipart([version, request_id, b"200", b"OK", str(index).encode(), b""])

    def close(self) -> None:
        self._socket.close()
