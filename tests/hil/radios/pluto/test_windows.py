"""Runs with the Unix-only modules and functions removed. Third-party libraries still run their Unix code."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
import os, signal, sys
import concurrent.futures.thread, filelock, mirror_controller, numpy.random, pydantic, scipy.signal, subprocess
filelock.lock_descriptor
sys.modules.update(dict.fromkeys(["fcntl", "termios", "pty", "tty", "resource"]))
del os.register_at_fork, os.O_NOFOLLOW, os.fchmod, os.getuid, signal.SIGHUP

from hil.bench.doctor import runner, throughput
from hil.bench.settings import parse_bench
from hil.radios.pluto.group import _handle_signals, _raise_system_exit
from hil.radios.pluto.locks import lock_radio
from hil.settings import Source

runner.MONITOR_DURATION_S, throughput.DURATION_S = 0.5, 0.25
with (
    _handle_signals(("SIGTERM", "SIGHUP"), _raise_system_exit, lambda _: True),
    lock_radio(f"test-{os.getpid()}", "radio"),
):
    keys = {"backend": "waveform", "devices": 1, "carrier_hz": 915e6, "clock": "shared"}
    bench = parse_bench(keys, Source.from_python())
    print(runner.diagnose_bench(bench).capability)
"""


def test_doctor_examines_a_simulated_bench_and_radios_can_be_locked():
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], text=True) == "iq\n"
