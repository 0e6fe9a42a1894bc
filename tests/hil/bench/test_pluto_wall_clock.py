"""The driver against emulated Plutos that run on the wall clock, not in lock-step."""

import time

import numpy as np
import pytest

from hil.experiments.summation import sum_vectors
from hil.phy.link import RadioLink
from hil.radios.pluto import settings
from hil.radios.pluto.streams import PlutoTransmitter
from sim_backend.emulator.pacer import IDLE_TIMEOUT_S
from tests.hil.bench.emulated_benches import get_on_air_flags

pytestmark = pytest.mark.needs("libiio0")

VECTORS = np.random.default_rng(0).standard_normal((2, 100_000))
STALL_S = 0.9 * IDLE_TIMEOUT_S
"""Longer than the queues' duration, but shorter than the lock-step timeout."""


def test_wall_clock_sum_recovers_from_a_stalled_stream(airsum_emulate, monkeypatch):
    """The buffers last ten times longer than usual, so that a busy machine's scheduler cannot starve the streams.

    Further stalls only add relocks. The usual buffers are checked against the link in emulator/hardware/test_usb.py.
    """
    monkeypatch.setattr(settings, "BUFFER_S", 10 * settings.BUFFER_S)
    stalls_s, send, transfer = [], RadioLink.send, PlutoTransmitter.transfer_buffer

    def send_with_a_stall(*arguments, **options):
        monkeypatch.setattr(RadioLink, "send", send)
        stalls_s.append(STALL_S)
        return send(*arguments, **options)

    def transfer_after_any_stall(stream):
        if stalls_s and stream.name.startswith("transmitter 1"):
            time.sleep(stalls_s.pop())
        transfer(stream)

    monkeypatch.setattr(RadioLink, "send", send_with_a_stall)
    monkeypatch.setattr(PlutoTransmitter, "transfer_buffer", transfer_after_any_stall)
    emulator = airsum_emulate(lock_step=False, clock="shared", sample_rate_hz=521e3, latency_s=0.35)
    result, expected_sum = sum_vectors(VECTORS, emulator.pluto_bench()), VECTORS.sum(axis=0)
    assert result.metrics["relocks"] >= 1
    assert 10 * np.log10(np.mean((result.values - expected_sum) ** 2) / np.mean(expected_sum**2)) < -25
    assert not any(get_on_air_flags(emulator))
