"""The USB link's delays, and the sample rates that it sustains."""

import heapq
import os
import resource
import time
from contextlib import ExitStack

import numpy as np
import pytest

from hil.radios.pluto.settings import (
    MAX_DUPLEX_RATE_HZ,
    MAX_SIMPLEX_RATE_HZ,
    MIN_SAMPLE_RATE_HZ,
    TWO_ANTENNA_RATE_FACTOR,
    PlutoSettings,
)
from hil.radios.streams import BLOCK_SAMPLES
from sim_backend.emulator.hardware.usb import ROUND_TRIP_S, UsbLink

DAC = "cf-ad9361-dds-core-lpc"
RX_ROUND_TRIPS, TX_ROUND_TRIPS = 1, 2
"""The round trips per buffer in each direction."""


def compute_max_lag_s(rate_hz, stream_round_trips, antenna_count):
    """Return the maximum lag of the driver's streams behind real time over 200 buffers, on an infinitely fast host."""
    radio = {"uri": "ip:127.0.0.1:1"}
    settings = PlutoSettings(
        carrier_hz=915e6, sample_rate_hz=rate_hz, max_sample_rate_hz=1e7, receiver=radio, transmitters=[radio]
    )
    link, max_lag_s = UsbLink(), 0.0
    pending_transfers = [(0.0, round_trip_count, 1) for round_trip_count in stream_round_trips]
    while pending_transfers:
        ready_s, round_trip_count, buffer_count = heapq.heappop(pending_transfers)
        sample_count = round_trip_count * settings.buffer_blocks * BLOCK_SAMPLES
        done_s = link.schedule_transfer(
            ready_s, 4 * sample_count * (antenna_count if round_trip_count == 1 else 1), to_radio=round_trip_count == 2
        )
        max_lag_s = max(max_lag_s, done_s - (due_s := buffer_count * sample_count / rate_hz))
        if buffer_count * round_trip_count < 400:
            heapq.heappush(
                pending_transfers,
                (max(done_s + round_trip_count * ROUND_TRIP_S, due_s), round_trip_count, buffer_count + 1),
            )
    return max_lag_s


@pytest.mark.parametrize(
    ("max_rate_hz", "stream_round_trips", "antenna_count"),
    [
        (MAX_SIMPLEX_RATE_HZ, [TX_ROUND_TRIPS], 1),
        (MAX_DUPLEX_RATE_HZ, [RX_ROUND_TRIPS, TX_ROUND_TRIPS], 1),
        (MAX_SIMPLEX_RATE_HZ * TWO_ANTENNA_RATE_FACTOR, [RX_ROUND_TRIPS], 2),
        (MAX_DUPLEX_RATE_HZ * TWO_ANTENNA_RATE_FACTOR, [RX_ROUND_TRIPS, TX_ROUND_TRIPS], 2),
    ],
)
def test_link_sustains_the_accepted_rates_but_not_25_percent_more(max_rate_hz, stream_round_trips, antenna_count):
    assert (
        max(
            compute_max_lag_s(rate_hz, stream_round_trips, antenna_count)
            for rate_hz in np.linspace(MIN_SAMPLE_RATE_HZ, max_rate_hz, 60)
        )
        < 0.005
    )
    assert compute_max_lag_s(1.25 * max_rate_hz, stream_round_trips, antenna_count) > 0.05


def test_wall_clock_push_takes_two_round_trips_plus_its_transfer_time(start_emulator, connect_client):
    sender = connect_client(start_emulator({"lock_step": False}).transmitters[0])
    sender.send_command(f"OPEN {DAC} 8500 00000003")
    started_s = time.monotonic()
    for _ in range(20):
        sender.push(np.zeros(8500))
    assert time.monotonic() - started_s >= 20 * 0.004  # A lower bound, so machine load cannot fail it.


def test_the_emulator_serves_a_process_with_over_1024_open_files(start_emulator, connect_client):
    with ExitStack() as stack:
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        for _ in range(1024):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        assert connect_client(start_emulator().receiver).send_command("TIMEOUT 2500") == 0
