"""Network delay on simulated radios, in virtual time."""

import numpy as np
import pytest

from hil.phy.link import RadioLink
from tests.hil.phy.support import SumRunner, generate_rows, load_waveform_bench
from tests.hil.remote.simulated_network import open_networked_link

pytestmark = pytest.mark.slow

BENCH = load_waveform_bench(devices=3, clock="measured", latency_s=0.045, mirrors={"count": 0})
ROWS = generate_rows(3, 60_000)


def test_sum_with_delay_and_jitter_matches_one_host():
    rng = np.random.default_rng(0)
    with BENCH.open(0) as rig, RadioLink(rig, BENCH) as link:
        expected_db = SumRunner(link).run_round(ROWS)
    with open_networked_link(BENCH, 0, lambda *_: rng.uniform(0.005, 0.015)) as (link, _):
        assert SumRunner(link).run_round(ROWS) < min(expected_db + 1, -30)


def run_with_stall(stalls_upstream, extrapolation_s):
    """Return the NMSE and the aggregate of a sum during which the network of device 1 stalls for 60 ms."""
    start_s = np.inf

    def get_delay_s(index, is_downstream):
        is_stalled = index == 1 and (is_downstream or stalls_upstream) and 0 <= network.time_s - start_s < 0.06
        return start_s + 0.06 - network.time_s if is_stalled else 0.002

    with open_networked_link(BENCH, 0, get_delay_s, extrapolation_s) as (link, network):
        runner, send = SumRunner(link), link.send

        def send_with_stall(burst):
            nonlocal start_s
            start_s = min(start_s, network.time_s + 0.03)
            return send(burst)

        link.send = send_with_stall
        return runner.run_round(ROWS), runner.aggregate


@pytest.mark.parametrize("stalls_upstream", [False, True])
def test_late_corrections_cost_a_retransmission_and_not_the_lock(stalls_upstream):
    nmse_db, aggregate = run_with_stall(stalls_upstream, extrapolation_s=0.25)
    assert nmse_db < -30
    assert (aggregate.cost.resends, aggregate.metrics["relocks"]) == (1, 0)


def test_same_stall_without_extrapolation_costs_the_lock():
    assert run_with_stall(stalls_upstream=False, extrapolation_s=0)[1].metrics["relocks"] > 0
