"""Faults injected during a burst. Either the sum is correct, or the round reports the fault."""

import copy
import re
from contextlib import contextmanager
from functools import cache

import numpy as np
import pytest

from hil.bench.opening import open_link
from hil.errors import BenchError
from tests.hil.phy.support import SumRunner, generate_rows, load_waveform_bench

pytestmark = pytest.mark.slow

ROWS = generate_rows(4, 22_300)
IN_FIRST_PHASE_S = 0.03
IN_LAST_FRAME_S = 0.1045
MAX_NMSE_DB = {"tcxo": -30, "measured": -30, "stock": -22}
"""NMSE limits. Without a fault, stock clocks give about -32 dB, but a short burst is often several dB worse."""


def load_fault_bench(clock):
    return load_waveform_bench(clock=clock, mirrors={"count": 2, "model": "independent"})


@cache
def create_settled_state(clock):
    """Return the link state, scheme state and round index after enough rounds that no more soundings are needed."""
    with open_link(load_fault_bench(clock)) as link:
        runner = SumRunner(link)
        for _ in range(3):
            runner.run_round(ROWS)
        assert runner.aggregate.cost.channel_uses == (2 * 10 + 3) * 2250
        return link.state(), runner.scheme.state(), runner.round_index


@contextmanager
def open_with_fault(fault, clock="tcxo"):
    with open_link(load_fault_bench(clock)) as link:
        runner = SumRunner(link)
        link_state, scheme_state, runner.round_index = copy.deepcopy(create_settled_state(clock))
        link.restore(link_state)
        runner.scheme.restore(scheme_state)
        runner.begin_round()
        link.rig.air.plant({"at_s": IN_FIRST_PHASE_S} | fault)
        yield runner


def format_test_id(fault):
    return "-".join(map(str, fault.values())) if isinstance(fault, dict) else ""


@pytest.mark.parametrize("clock", MAX_NMSE_DB)
@pytest.mark.parametrize(
    "fault",
    [
        {"kind": "slip", "radio": 1, "samples": 4096},
        {"kind": "slip", "radio": 1, "samples": -4096},
        {"kind": "slip", "radio": 2, "samples": 1},
        {"kind": "slip", "radio": 0, "samples": 144},
        {"kind": "slip", "radio": 3, "samples": 4096, "at_s": IN_LAST_FRAME_S - 0.004},
        {"kind": "underflow", "radio": 0, "samples": 9000},
        {"kind": "overflow", "samples": 4096, "flagged": False},
        {"kind": "clipping", "duration_s": 0.01},
        {"kind": "interferer", "power_db": 20, "duration_s": 1e-3},
        {"kind": "interferer", "power_db": 16, "duration_s": 3e-3, "offset_hz": 125e3},
        {"kind": "missing_device", "radio": 3, "duration_s": 0.2},
        {"kind": "wrong_state", "flipped": 3, "duration_s": 0.05},
        {"kind": "board_reset"},
        {"kind": "board_reset", "announced": False, "at_s": 0.07},
        {"kind": "carrier_jump", "radio": 2, "angle_deg": 170},
        {"kind": "carrier_jump", "radio": 1, "offset_hz": 490},
        {"kind": "carrier_jump", "radio": "receiver", "offset_hz": 3000},
        {"kind": "gain_step", "radio": 0, "gain_db": -8},
        {"kind": "passer_by", "share": 0.5},
    ],
    ids=format_test_id,
)
def test_transient_fault_is_corrected_by_retransmission(fault, clock):
    with open_with_fault(fault, clock) as runner:
        assert runner.aggregate_rows(ROWS) < MAX_NMSE_DB[clock]
        assert (runner.aggregate.cost.resends > 0, runner.aggregate.fault) == (True, None)
        assert runner.nmse_estimate_error_db == pytest.approx(0, abs=2)
        assert runner.run_round(ROWS) < MAX_NMSE_DB[clock]
        assert runner.aggregate.cost.resends == 0


def test_only_corrupted_frames_are_retransmitted():
    with open_with_fault({"kind": "slip", "radio": 1, "at_s": 0.08}) as runner:
        assert runner.aggregate_rows(ROWS) < -30
    assert 2 < runner.aggregate.cost.payload_uses / ROWS.shape[1] < 3
    assert runner.aggregate.metrics["relocks"] == 1


def test_small_gain_step_is_corrected_in_the_next_round_without_retransmission():
    with open_with_fault({"kind": "gain_step", "radio": 2, "gain_db": -2}) as runner:
        assert -30 < runner.aggregate_rows(ROWS) < -15
        assert runner.aggregate.cost.resends == 0
        assert runner.nmse_estimate_error_db == pytest.approx(0, abs=1)
        assert runner.run_round(ROWS) < -33


def test_recovered_gain_triggers_a_new_plan():
    with open_with_fault({"kind": "gain_step", "radio": 2, "gain_db": -25, "at_s": 0}) as runner:
        runner.aggregate_rows(ROWS)
        faded_db = min(runner.run_round(ROWS) for _ in range(2))
        runner.link.rig.air.repair()
        assert [runner.run_round(ROWS) for _ in range(2)][-1] < min(faded_db - 10, -33)


def test_plan_adapts_to_stuck_mirrors():
    with open_with_fault({"kind": "stuck_mirrors", "at_s": 0}) as runner:
        assert runner.aggregate_rows(ROWS) < -22


@pytest.mark.parametrize(
    ("fault", "skipped", "message"),
    [
        ({"kind": "dead_antenna", "radio": "receiver"}, True, r"cannot hear any transmitter; check the antennas"),
        ({"kind": "clipping", "gain_db": 80}, True, r"the receiver .* clips.*lower its gain"),
        ({"kind": "interferer", "power_db": 12, "duration_s": None}, True, "interference.*another carrier"),
        ({"kind": "interferer", "power_db": 0, "duration_s": None}, False, "interference.*another carrier"),
        ({"kind": "interferer", "power_db": 0, "duration_s": None, "offset_hz": 2e5}, False, "interference.*carrier"),
        ({"kind": "underflow", "radio": 2, "every_s": 0.02}, False, r"transmitter 2 .* underflowed.*raise latency_s"),
        ({"kind": "overflow", "every_s": 0.02}, True, r"the receiver .* overflowed.*lower sample_rate_hz"),
    ],
    ids=format_test_id,
)
def test_persistent_fault_is_reported_and_link_recovers_after_repair(fault, skipped, message):
    with open_with_fault(fault) as runner:
        runner.aggregate_rows(ROWS)
        assert re.search(message, runner.aggregate.fault)
        assert runner.aggregate.skipped == skipped
        assert runner.nmse_estimate_error_db == pytest.approx(0, abs=3)
        assert runner.aggregate.cost.air_time_s > 0.2
        runner.link.rig.air.repair()
        assert [runner.run_round(ROWS) for _ in range(2)][-1] < -30
        assert runner.aggregate.fault is None


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"kind": "dead_board"}, "mirror board does not answer"),
        ({"kind": "unplug", "radio": 1}, r"transmitter 1 .* has stopped answering"),
    ],
    ids=format_test_id,
)
def test_unresponsive_hardware_raises_bench_error(fault, message):
    with open_with_fault(fault) as runner, pytest.raises(BenchError, match=message):
        runner.aggregate_rows(ROWS)


@pytest.mark.parametrize(
    ("scheme", "is_lost_initially"),
    [
        ({}, True),
        ({"objective": "learning"}, False),
        ({"kind": "tdma"}, False),
        ({"kind": "majority_vote"}, False),
        ({"kind": "noma"}, False),
    ],
    ids=format_test_id,
)
def test_lost_transmitter_is_excluded_reported_and_readmitted(scheme, is_lost_initially):
    rows = ROWS[:3, :2000]
    with open_link(load_waveform_bench(devices=3, clock="stock", mirrors={"count": 1})) as link:
        runner = SumRunner(link, **scheme)
        if not is_lost_initially:
            runner.run_round(rows)
        link.rig.air.plant({"kind": "dead_antenna", "radio": 1})
        for _ in range(2):
            runner.run_round(rows)
            assert re.fullmatch(r"1 of 3 devices left out: .* cannot hear transmitter 1 .*", runner.aggregate.fault)
            assert (runner.aggregate.participants, runner.aggregate.arriving_weight[1], runner.aggregate.skipped) == (
                2,
                0,
                False,
            )
            assert np.corrcoef(runner.aggregate.estimate, rows[[0, 2]].sum(axis=0))[0, 1] > 0.5
        assert runner.aggregate.metrics["relocks"] == 0
        if runner.aggregate.metrics["estimated_nmse_db"] is not None:
            assert runner.nmse_estimate_error_db == pytest.approx(0, abs=1)
        link.rig.air.repair()
        runner.run_round(rows)
    assert (runner.aggregate.participants, runner.aggregate.fault) == (3, None)


def test_dead_and_faded_transmitters_need_only_one_search():
    """With this seed, transmitter 0 is in a 36 dB fade in the first state."""
    with open_link(load_waveform_bench(clock="stock", faults=[{"kind": "dead_antenna", "radio": 2}]), seed=100) as link:
        assert [radio.is_detected for radio in link.measure_health(0).transmitters] == [True, True, False, True]
        assert (link.get_status().latest_fault, round(link.rig.air.time_s)) == (None, 2)


def test_sounding_raises_once_for_a_lost_transmitter():
    with open_link(load_waveform_bench(faults=[{"kind": "dead_antenna", "radio": 3}])) as link:
        with pytest.raises(BenchError, match="cannot hear transmitter 3"):
            link.sound(np.arange(2), 1)
        sounding = link.sound(np.arange(2), 1)
    assert (sounding.lost, sounding.gains.all(axis=1).tolist()) == ((3,), [True, True, True, False])


def test_low_snr_is_not_reported_as_a_fault():
    with open_link(load_waveform_bench(clock="stock", snr_db=3, mirrors={"count": 1})) as link:
        runner = SumRunner(link)
        assert runner.run_round(ROWS) > -15
    assert (runner.aggregate.cost.resends, runner.aggregate.fault) == (0, None)


def test_guard_widens_for_mirrors_that_settle_after_responding():
    with open_link(
        load_waveform_bench(clock="tcxo", impairments={"mirror_jitter_s": 0.03}, mirrors={"count": 2})
    ) as link:
        runner = SumRunner(link)
        assert max(runner.run_round(ROWS) for _ in range(3)) < -15
        assert runner.run_round(ROWS) < -30
