"""The link without a virtual clock. The simulated radios advance only when read, so no test depends on timing."""

import sys
import threading
from contextlib import contextmanager
from dataclasses import replace

import pytest

from hil.errors import BenchError
from hil.phy.io import mirror_switcher
from hil.phy.link import RadioLink
from tests.hil.phy.support import SumRunner, generate_rows, load_waveform_bench

pytestmark = pytest.mark.slow

ROWS = generate_rows(3, 22_500)
TIMEOUT_S = 60


class FrameSteppedRig:
    """A receiver and a mirror board that counts frames, and applies each command after `response_frames` reads."""

    def __init__(self, rig, response_frames):
        self._rig, self._response_frames = rig, response_frames
        self._changed = threading.Condition()
        self._frame_count = 0
        self._pending_command = None
        self.name, self.mirror_count = rig.receiver.name, rig.mirrors.mirror_count
        self.backlog, self.overflowed, self.flush = rig.receiver.backlog, rig.receiver.overflowed, rig.receiver.flush

    def read(self):
        with self._changed:
            if self._pending_command and self._frame_count >= self._pending_command[1]:
                self._rig.mirrors.apply(self._pending_command[0])
                self._pending_command = None
            self._frame_count += 1
            self._changed.notify_all()
            return self._rig.receiver.read()

    def apply(self, mask):
        with self._changed:
            self._pending_command = mask, self._frame_count + self._response_frames
            self._changed.wait_for(lambda: self._pending_command is None, 0.5)

    def wait_for_frames(self, frame_count):
        with self._changed:
            end_frame = self._frame_count + frame_count
            assert self._changed.wait_for(lambda: self._frame_count >= end_frame, TIMEOUT_S)

    def inject_fault(self, fault):
        with self._changed:
            self._rig.air.plant(fault)


@contextmanager
def open_real_time_link(response_frames=0, clock="tcxo"):
    settings = load_waveform_bench(devices=3, clock=clock, mirrors={"count": 1})
    with settings.open(0) as rig:
        stepped_rig = FrameSteppedRig(rig, response_frames)
        with RadioLink(replace(rig, receiver=stepped_rig, mirrors=stepped_rig, clock=None), settings) as link:
            yield SumRunner(link), stepped_rig


def test_keep_alive_thread_maintains_the_lock_and_exits_with_the_link():
    thread_count, interval_s = threading.active_count(), sys.getswitchinterval()
    with open_real_time_link() as (runner, stepped_rig):
        runner.run_round(ROWS)
        runner.begin_round()
        stepped_rig.wait_for_frames(100)
        assert runner.aggregate_rows(ROWS) < -25
        assert runner.aggregate.metrics["relocks"] == 0
    assert (threading.active_count(), sys.getswitchinterval()) == (thread_count, interval_s)


def test_lock_lost_between_calls_is_reacquired_at_the_same_latency():
    with open_real_time_link() as (runner, stepped_rig):
        runner.run_round(ROWS)
        latency_s = runner.aggregate.metrics["latency_s"]
        runner.begin_round()
        stepped_rig.inject_fault({"kind": "underflow", "radio": 1})
        stepped_rig.wait_for_frames(60)
        assert runner.aggregate_rows(ROWS) < -25
    assert (runner.aggregate.metrics["relocks"], runner.aggregate.metrics["latency_s"]) == (1, latency_s)


def test_guard_widens_for_a_board_that_responds_late():
    with open_real_time_link(response_frames=9) as (runner, _):
        assert runner.run_round(ROWS) < -25


def test_radio_failure_between_calls_raises_in_the_next_call():
    with open_real_time_link() as (runner, stepped_rig):
        runner.run_round(ROWS)
        stepped_rig.inject_fault({"kind": "unplug", "radio": 2})
        with pytest.raises(BenchError, match=r"transmitter 2 .* has stopped answering"):
            runner.run_round(ROWS)


def test_hung_mirror_driver_times_out_and_does_not_block_close(monkeypatch):
    released = threading.Event()
    with open_real_time_link() as (runner, stepped_rig):
        runner.run_round(ROWS)
        stepped_rig.apply = lambda mask: released.wait(TIMEOUT_S)
        monkeypatch.setattr(mirror_switcher, "RESPONSE_TIMEOUT_S", 0.05)
        with pytest.raises(BenchError, match="the mirrors did not respond"):
            runner.run_round(ROWS)
    (blocked_thread,) = (thread for thread in threading.enumerate() if thread.name == "airsum-mirrors")
    assert blocked_thread.daemon  # A non-daemon thread would prevent the process from exiting.
    released.set()
    blocked_thread.join()
