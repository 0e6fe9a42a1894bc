"""No test here can reach an address even if the guard is broken: audit events are raised directly, and the guarded
calls are stubbed first. The addresses are those reserved for documentation (RFC 5737, RFC 2606)."""

import subprocess
import sys
from contextlib import contextmanager

import loopback_guard
import pytest
import zmq

from tests.loopback import read_allowed_uris

BENCH = "backend: pluto\nreceiver: {uri: 'ip:192.0.2.1'}  # not ip:192.0.2.9\ntransmitters: [{uri: 'usb:9.9.5'}]\n"


@pytest.fixture
def expect_violation(loopback_violations, monkeypatch):
    monkeypatch.setenv(loopback_guard.ALLOWED_URIS_VARIABLE, "")

    @contextmanager
    def assert_violation():
        with pytest.raises(loopback_guard.NonLoopbackAccessError):
            yield
        assert loopback_violations.pop()

    return assert_violation


@pytest.fixture
def iio(monkeypatch):
    """The real binding, with its calls to the C library stubbed."""
    import iio

    def abort_connection(*arguments):
        raise ConnectionAbortedError

    for name in ("_new_uri", "_new_network", "_new_default", "_new_local", "_create_scan_context"):
        monkeypatch.setattr(getattr(iio, name), "__wrapped__", abort_connection)
    return iio


def emit_popen_event(*argv, working_directory=None):
    sys.audit("subprocess.Popen", argv[0], list(argv), working_directory, None)


@pytest.mark.parametrize("event", ["socket.connect", "socket.bind", "socket.sendto"])
def test_sockets_are_restricted_to_loopback(expect_violation, event):
    for address in (("127.0.0.1", 80), ("::1", 80, 0, 0), ("localhost", 80), "/run/a.socket"):
        sys.audit(event, None, address)
    for host in ("192.0.2.1", "", "0.0.0.0", "::", "127.0.0.1.example"):
        with expect_violation():
            sys.audit(event, None, (host, 80))


def test_dns_lookups_are_blocked(expect_violation):
    sys.audit("socket.getaddrinfo", "localhost", 80, 0, 0, 0)
    with expect_violation():
        sys.audit("socket.getaddrinfo", "pluto.example", 80, 0, 0, 0)


@pytest.mark.needs("libiio0")
@pytest.mark.parametrize("uri", ["ip:192.0.2.1", "ip:192.0.2.1:30431", "ip:pluto.example", "ip:", "usb:", "", None])
def test_libiio_is_blocked_from_non_loopback_uris(expect_violation, iio, uri):
    with expect_violation():
        iio.Context(uri)


@pytest.mark.needs("libiio0")
@pytest.mark.filterwarnings(
    "ignore:.*Context.__del__"
)  # The binding's destructor fails on a partly initialized context.
def test_libiio_opens_loopback_and_never_scans(expect_violation, iio):
    for uri in ("ip:127.0.0.1", "ip:127.0.0.1:1234", "ip:[::1]:1234"):
        with pytest.raises(ConnectionAbortedError):
            iio.Context(uri)
    for discover_radios in (iio.scan_contexts, iio.NetworkContext, iio.LocalContext):
        with expect_violation():
            discover_radios()


@pytest.mark.needs("libiio0")
def test_violation_is_recorded_when_pyadi_iio_suppresses_it(expect_violation, iio, loopback_violations):
    import adi

    with pytest.raises(Exception, match="No device found"):
        adi.Pluto("ip:192.0.2.1")
    assert "192.0.2.1" in loopback_violations.pop()


def test_zeromq_is_restricted_to_loopback(expect_violation, monkeypatch):
    for name in ("bind", "connect"):
        method = getattr(zmq.Socket, name)
        monkeypatch.setattr(method, "__wrapped__", lambda *_: "reached")
        assert method(None, "tcp://127.0.0.1:*") == "reached"
        with expect_violation():
            method(None, "tcp://*:5555")
        with expect_violation():
            method(None, b"tcp://*:5555")


def test_subprocesses_with_non_loopback_addresses_are_blocked(expect_violation, tmp_path):
    (tmp_path / "lab.yaml").write_text(BENCH)
    (tmp_path / "here.yaml").write_text("receiver: {uri: 'ip:127.0.0.1:1'}  # or ip:192.0.2.1\n")
    emit_popen_event("airsum", "doctor", "--bench", "here.yaml", working_directory=tmp_path)
    emit_popen_event("iio_info", "-u", "ip:127.0.0.1:1")
    for argv in (
        ["airsum", "doctor", "--bench", "lab.yaml"],
        ["airsum", "doctor", f"--bench={tmp_path}/lab.yaml"],
        ["airsum", "run", "--bench", "here.yaml", "--set", "bench.receiver.uri=ip:192.0.2.1"],
        ["/usr/bin/iio_info"],
        ["iio_info", "-u", "ip:192.0.2.1"],
        ["iio_info", "-u", "ip:127.0.0.1:1", "-s"],
    ):
        with expect_violation():
            emit_popen_event(*argv, working_directory=tmp_path)


def test_python_subprocesses_inherit_the_guard():
    script = "import sys; sys.audit('socket.connect', None, ('192.0.2.1', 80))"
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert "NonLoopbackAccessError" in child.stderr


def test_bench_file_allows_only_its_radio_uris(expect_violation, monkeypatch, tmp_path):
    (tmp_path / "lab.yaml").write_text(BENCH)
    assert read_allowed_uris(None) == []
    monkeypatch.setenv(loopback_guard.ALLOWED_URIS_VARIABLE, "\n".join(read_allowed_uris(tmp_path / "lab.yaml")))
    loopback_guard.check_uri("ip:192.0.2.1")
    loopback_guard.check_uri("usb:9.9.5")
    for uri in ("ip:192.0.2.9", "ip:192.0.2.1:22", "usb:"):
        with expect_violation():
            loopback_guard.check_uri(uri)
    with expect_violation():
        sys.audit("socket.connect", None, ("192.0.2.1", 22))
