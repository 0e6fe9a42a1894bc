import os
import subprocess
import sys

import pytest

from hil.radios.pluto import locks
from hil.radios.pluto.locks import RadioInUseError, lock_radio

HOLDER_SCRIPT = """
import os, sys
from hil.radios.pluto.locks import lock_radio
with lock_radio(sys.argv[1], "radio"):
    if os.fork() == 0:
        print(flush=True)
    sys.stdin.read()
    os._exit(0)
"""


@pytest.fixture
def key(monkeypatch):
    monkeypatch.setattr(locks, "LOCK_TIMEOUT_S", 0)
    return f"test-{os.getpid()}"


def test_lock_names_its_holder_and_is_released_on_exit_despite_a_forked_child(key):
    with subprocess.Popen(
        [sys.executable, "-c", HOLDER_SCRIPT, key], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        with (
            pytest.raises(RadioInUseError, match=f"receiver is in use by process {holder.pid} "),
            lock_radio(key, "receiver"),
        ):
            pass
        holder.kill()
        holder.wait()
        with lock_radio(key, "receiver"):
            pass
    assert not list(locks.LOCK_DIRECTORY.glob(f"*{key}.lock"))


def test_lock_is_not_reentrant(key):
    with (
        lock_radio(key, "receiver"),
        pytest.raises(RadioInUseError, match=str(os.getpid())),
        lock_radio(key, "receiver"),
    ):
        pass
