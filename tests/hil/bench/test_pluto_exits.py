"""Every transmitter is silenced however the process exits."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from hil.bench.settings import load_bench

pytestmark = pytest.mark.needs("libiio0")

AIRSUM = Path(sys.executable).with_name("airsum")
SCRIPT = """
import os, select, signal, sys, threading
from hil.bench.settings import load_bench
from hil.radios.pluto.connection import Connection
from hil.radios.pluto.watchdog import Watchdog

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
bench = load_bench(sys.argv[1])
if sys.argv[2] == "no-watchdog":
    Watchdog.watch = lambda *_: None

def wait_for_stdin():
    print("open", flush=True)
    # Python would sleep through a signal that arrived just before a read without a timeout.
    while not select.select([sys.stdin], [], [], 0.1)[0]:
        pass

def hold_bench_open():
    with bench.open(0):
        wait_for_stdin()

def interrupt_before(name):
    method = getattr(Connection, name)
    setattr(Connection, name, lambda *a: (os.kill(os.getpid(), signal.SIGINT), method(*a))[1])

"""


@pytest.fixture
def emulator(airsum_emulate, tmp_path):
    emulator = airsum_emulate()
    emulator.bench_path = emulator.write(tmp_path / "bench.yaml")
    return emulator


def run_script(emulator, code, signal_number=None, *, watchdog=False):
    """Run `code` until `wait_for_stdin`, then close its stdin or send `signal_number`. Return its exit code."""
    command = [sys.executable, "-c", SCRIPT + code, emulator.bench_path, "watchdog" if watchdog else "no-watchdog"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"open\n"
        assert all(pluto.on_air for pluto in emulator.transmitters)
        if signal_number:
            process.send_signal(signal_number)
            process.wait(60)
        process.communicate(timeout=60)  # Also waits for the watchdog, which inherits stderr.
    return process.returncode


def is_silenced(emulator):
    return all(
        not pluto.on_air and pluto.value("out_voltage0_hardwaregain") == "-89.750000 dB"
        for pluto in (emulator.receiver, *emulator.transmitters)
    )


def run_silence_command(emulator, *options):
    command = [AIRSUM, "silence", "--bench", emulator.bench_path, *options]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("code", "signal_number", "expected_exit_code"),
    [
        pytest.param("hold_bench_open()", None, 0, id="normal end"),
        pytest.param("with bench.open(0): wait_for_stdin(); 1 / 0", None, 1, id="exception"),
        pytest.param("hold_bench_open()", signal.SIGINT, -signal.SIGINT, id="SIGINT"),
        pytest.param("hold_bench_open()", signal.SIGTERM, 128 + signal.SIGTERM, id="SIGTERM"),
        pytest.param("hold_bench_open()", signal.SIGHUP, 128 + signal.SIGHUP, id="SIGHUP"),
        pytest.param(
            "context = bench.open(0); context.__enter__(); wait_for_stdin()", None, 0, id="context never exited"
        ),
        pytest.param(
            "interrupt_before('silence'); hold_bench_open()", signal.SIGINT, -signal.SIGINT, id="repeated Ctrl-C"
        ),
    ],
)
def test_a_script_silences_the_radios_itself(emulator, code, signal_number, expected_exit_code):
    assert run_script(emulator, code, signal_number) == expected_exit_code
    assert is_silenced(emulator)


@pytest.mark.parametrize(
    ("code", "signal_number"),
    [
        pytest.param("hold_bench_open()", signal.SIGKILL, id="kill -9"),
        pytest.param(
            "threading.Thread(target=hold_bench_open).start()", signal.SIGTERM, id="SIGTERM, off the main thread"
        ),
    ],
)
def test_watchdog_silences_radios_after_abrupt_exit(emulator, code, signal_number):
    assert run_script(emulator, code, signal_number, watchdog=True) == -signal_number
    assert is_silenced(emulator)


def test_silence_command_silences_radios_after_kill_without_watchdog(emulator):
    run_script(emulator, "hold_bench_open()", signal.SIGKILL)
    assert all(pluto.on_air for pluto in emulator.transmitters)
    result = run_silence_command(emulator)
    assert (result.returncode, result.stdout.count("carrier off")) == (0, 3)
    assert is_silenced(emulator)


def test_silence_command_continues_after_a_disconnected_radio(emulator):
    emulator.unplug("receiver")
    result = run_silence_command(emulator)
    assert result.returncode == 1
    assert "1 of 3 radios not silenced; receiver" in result.stderr
    assert not any(pluto.on_air for pluto in emulator.transmitters)


def test_silence_command_skips_locked_radios_unless_forced(emulator):
    with load_bench(emulator.bench_path).open(0):
        result = run_silence_command(emulator)
        assert result.returncode == 1
        assert "in use by process" in result.stderr
        assert all(pluto.on_air for pluto in emulator.transmitters)
        assert run_silence_command(emulator, "--force").returncode == 0
        assert is_silenced(emulator)
