"""Admission, rejection and the lease, between a real server and devices whose radios are stand-ins."""

import queue
import struct
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest
import zmq

from hil.errors import BenchError
from hil.experiments.joining import open_device
from hil.remote import messages
from hil.remote.keys import generate_keys, load_device_keys, load_server_keys
from hil.remote.messages import Disconnect, Hello, decode_message, encode_message
from hil.remote.server import DeviceServer
from tests.hil.remote.support import TIMEOUT_S, find_free_address

pytestmark = pytest.mark.slow

WELCOME = messages.Welcome(2, (915e6,), 1e6, 0.0)


class Bench(ExitStack):
    """A server with two of three keys, and the state of the devices' radios."""

    def __init__(self, key_directory):
        super().__init__()
        self.key_directory, self.address = key_directory, find_free_address()
        self.keys = load_server_keys(generate_keys(key_directory, 3).server_path)
        self.radio_closed = threading.Event()
        self.start_server()
        self.callback(lambda: self.server.close(is_finished=True))

    def start_server(self):
        self.server = DeviceServer(self.address, self.keys, WELCOME)

    @contextmanager
    def open_radio(self, settings, welcome):
        try:
            yield SimpleNamespace(
                identity={},
                transmitter=SimpleNamespace(underflowed=bool, count_missing_blocks=lambda: 1),
                pipeline_frames=4,
            )
        finally:
            self.radio_closed.set()

    def open_device(self, index, key_directory=None):
        key = str((key_directory or self.key_directory) / f"device-{index}.key")
        radio = {"uri": "ip:127.0.0.1:1"}
        return open_device(
            {"server": self.address, "key": key, "radio": radio, "carriers_hz": [915e6], "join_timeout_s": TIMEOUT_S}
        )

    def wait_for_session(self, index):
        with self.server.changed:
            return self.server.changed.wait_for(lambda: self.server.get_ready_session(index), TIMEOUT_S)

    def connect_socket(self, index):
        keys = load_device_keys(self.key_directory / f"device-{index}.key")
        socket = self.enter_context(self.enter_context(zmq.Context()).socket(zmq.DEALER))
        socket.linger, socket.rcvtimeo = 0, 1000 * TIMEOUT_S
        socket.curve_serverkey, socket.curve_publickey = keys.server_public_key, keys.public_key
        socket.curve_secretkey = keys.secret_key
        socket.connect(f"tcp://{self.address}")
        return socket


@pytest.fixture
def bench(tmp_path, monkeypatch):
    with Bench(tmp_path / "keys") as bench:
        monkeypatch.setattr("hil.remote.device_session.open_device_radio", bench.open_radio)
        yield bench


@pytest.fixture
def undisturbed_device(bench, long_timeouts):
    """Device 0, whose first session must outlast the test."""
    with bench.open_device(0) as device:
        session = bench.wait_for_session(0)
        yield device
        bench.server.send(session, "bulk", encode_message(messages.Task(1, bytes(200_000))))
        assert device.receive_task(TIMEOUT_S) == messages.Task(1, bytes(200_000))
        assert bench.server.get_ready_session(0) is session


@pytest.mark.usefixtures("undisturbed_device")
def test_key_that_the_server_does_not_list_is_rejected(bench):
    with pytest.raises(BenchError, match=r"rejected .*device-2\.key: it has no device with that key"):
        bench.open_device(2).__enter__()


@pytest.mark.usefixtures("undisturbed_device")
def test_key_of_another_server_is_rejected(bench, tmp_path):
    generate_keys(tmp_path / "other", 1)
    with pytest.raises(BenchError, match="it has another server key"):
        bench.open_device(0, tmp_path / "other").__enter__()


@pytest.mark.usefixtures("undisturbed_device")
def test_second_device_with_the_same_key_is_rejected(bench, monkeypatch):
    monkeypatch.setattr("hil.remote.device.DUPLICATE_TIMEOUT_S", 0)
    with pytest.raises(BenchError, match=r"device 0 is already connected from 127\.0\.0\.1"):
        bench.open_device(0).__enter__()


@pytest.mark.usefixtures("undisturbed_device")
def test_invalid_messages_are_rejected_with_their_reason(bench):
    hello, socket = encode_message(Hello("control", "token", 0)), bench.connect_socket(1)
    offer = encode_message(messages.Offer(0, None, 1, 1.0, b"", b""))
    for data, reason in [
        (hello[:2] + struct.pack("<H", 2) + hello[4:], "protocol version 2, but its recipient has version 1"),
        (hello + bytes(5000), "oversized message: Hello"),
        (offer + bytes(messages.MAX_ATTACHMENT_BYTES + 5000), "oversized message: Offer"),
        (hello[:-1], "malformed message"),
        (b"", "no airsum header"),
        (encode_message(WELCOME), "not valid in this direction"),
    ]:
        socket.send(data)
        reply = decode_message(socket.recv(), (Disconnect,))
        assert reply.cause == "rejected"
        assert reason in reply.reason


def test_key_is_free_once_its_device_has_left(bench, monkeypatch):
    monkeypatch.setattr("hil.remote.server.SESSION_TIMEOUT_S", 1e9)
    for _ in range(2):
        with bench.open_device(1) as device:
            assert (device.index, device.device_count) == (1, 2)


def test_device_mutes_its_radio_when_the_server_is_silent_and_joins_its_successor(bench, monkeypatch):
    with bench.open_device(0) as device:
        bench.wait_for_session(0)
        monkeypatch.setattr(bench.server._socket, "send", lambda *_: None)
        assert bench.radio_closed.wait(TIMEOUT_S)
        bench.server.close(is_finished=True)
        bench.start_server()
        assert bench.wait_for_session(0)
        assert not device.has_server_finished


@pytest.mark.usefixtures("long_timeouts")
def test_device_mutes_its_radio_without_a_timeout_when_the_connection_closes(bench, monkeypatch):
    with bench.open_device(0):
        bench.wait_for_session(0)
        monkeypatch.setattr(bench.server, "end_session", lambda *_: None)  # A killed server sends no `Disconnect`.
        bench.server.close(is_finished=False)
        bench.start_server()
        assert bench.radio_closed.wait(TIMEOUT_S)


def test_devices_that_have_not_joined_are_logged(bench, monkeypatch):
    log_messages = queue.SimpleQueue()
    monkeypatch.setattr("hil.remote.server.JOIN_WARNING_DELAY_S", 0)
    monkeypatch.setattr("hil.remote.server.logger.warning", lambda text, *values: log_messages.put(text % values))
    bench.server.close(is_finished=True)
    bench.start_server()
    assert log_messages.get(timeout=TIMEOUT_S) == f"waiting for device 0, device 1 to join {bench.address}"


def test_largest_privacy_loss_of_any_device_is_kept(bench):
    for loss in [(2.0, 1e-6), (8.0, 1e-7), (1.0, 1e-5)]:
        bench.server.record_privacy_loss(messages.PrivacyLoss(*loss))
    assert bench.server.max_privacy_loss == messages.PrivacyLoss(8.0, 1e-5)


def test_server_ends_the_session_of_a_silent_device(bench, monkeypatch):
    monkeypatch.setattr("hil.remote.server.SESSION_TIMEOUT_S", 0.3)
    socket = bench.connect_socket(1)
    socket.send(encode_message(Hello("control", "token", 0)))
    assert decode_message(socket.recv(), (Disconnect,)) == Disconnect("timeout", "it sent nothing for 0.3 s")
