"""AWGN, Doppler and outdated CSI on the symbol bench, against theory."""

import numpy as np
import pytest
from scipy.special import j0

from hil.bench.settings import load_bench
from hil.errors import InputError
from hil.link import Burst
from hil.updates import Dense
from sim_backend.symbol import SymbolLink
from tests.hil.schemes.symbol_rounds import PERFECT_CSI, ROWS, run_rounds

MSE_SCHEME = {"objective": "mse", "packing": "real", "phases": 1}
STATE = np.array([0])


def create_link(seed=0, **settings):
    return SymbolLink(load_bench({"backend": "symbol", "devices": 20} | settings), seed)


def send_zeros(link, length=2):
    devices = np.arange(link.info.devices)
    payload = Dense(np.zeros((len(devices), length), dtype=np.float32), devices)
    return link.send(Burst("real", payload, STATE, np.ones((len(devices), 1), complex), np.ones(1, complex)))


def compute_error(result, rows=ROWS):
    return np.mean((result.estimate - rows.mean(axis=0)) ** 2)


@pytest.mark.parametrize("max_power", [0.01, 20])
def test_awgn_error_is_the_linear_mmse(max_power):
    link = create_link(fading="none", max_power=max_power, **PERFECT_CSI)
    (result,) = run_rounds(link, MSE_SCHEME, [1])
    # All 20 devices send at full power, and the real axis has half of the unit noise power.
    assert compute_error(result) == pytest.approx(1 / 20 / (1 + 20 * max_power / 0.5), rel=0.05)


def test_awgn_gains_are_the_path_loss_in_every_state_and_round():
    link = create_link(devices=2, fading="none", distances_m=[1, 4], mirrors={"count": 2}, **PERFECT_CSI)
    link.begin_round(7)
    assert link.sound(np.arange(4), 1).gains == pytest.approx(np.outer([1, 4**-1.5], np.ones(4)))


@pytest.mark.parametrize("age_s", [0.001, 0.004, 0.012, 0.022])
@pytest.mark.parametrize("cause", ["delay", "waiting", "air time"])
def test_gains_correlate_at_j0(age_s, cause):
    link = create_link(devices=10_000, doppler_hz=50, csi_delay_s=age_s * (cause == "delay"), **PERFECT_CSI)
    sounded = link.sound(STATE, 1).gains[:, 0]
    if cause == "waiting":
        link.advance_time(age_s)
    if cause == "air time":
        payload = Dense(np.zeros((1, round(age_s * 1e6)), dtype=np.float32), STATE)
        link.send(Burst("real", payload, STATE, np.ones((1, 1), complex), np.ones(1, complex)))
    reception = send_zeros(link)
    expected = j0(2 * np.pi * 50 * age_s)
    assert np.mean(sounded.conj() * reception.gains[0, :, 0]) == pytest.approx(expected, abs=0.035)
    assert reception.ageing_variance == pytest.approx(2 * (1 - expected))


def test_per_round_fading_moves_within_a_round_and_is_independent_between_rounds():
    link, gains = create_link(devices=5000, fading="per_round", doppler_hz=50, **PERFECT_CSI), []
    for round_index, wait_s in (1, 0), (1, 0.004), (2, 0):
        link.begin_round(round_index)
        link.advance_time(wait_s)
        gains.append(link.sound(STATE, 1).gains[:, 0])
    assert np.mean(np.conj(gains[:2]) * gains[1:], axis=1) == pytest.approx([j0(0.4 * np.pi), 0], abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mirror", "truncated_inversion", "majority_vote"])
@pytest.mark.parametrize("settings", [{}, PERFECT_CSI, {"devices": 2}, {"mirrors": {"count": 3}}], ids=str)
def test_expected_ageing_causes_no_retransmission(kind, settings):
    link = create_link(doppler_hz=100, csi_delay_s=0.002, max_power=1e4, **settings)
    correlated_rows = ROWS[:, :2000] + 3 * ROWS[0, :2000]
    results = run_rounds(link, {"kind": kind}, range(1, 16), correlated_rows)
    assert [(result.cost.resends, result.fault) for result in results] == [(0, None)] * 15


def test_predicted_error_includes_the_ageing():
    link = create_link(doppler_hz=100, csi_delay_s=0.0003, fading="per_round", **PERFECT_CSI)
    rows = ROWS[:, :1000]
    results = run_rounds(link, MSE_SCHEME, range(1, 101), rows)
    actual = np.mean([compute_error(result, rows) for result in results])
    assert np.mean([result.predicted_error for result in results]) == pytest.approx(actual, rel=0.15)


def test_pilots_for_weak_devices_stay_shorter_than_the_coherence_time():
    results = run_rounds(create_link(doppler_hz=100, max_power=0.01), {"kind": "mirror"}, range(1, 6))
    pilot_times_s = [(result.cost.channel_uses - result.cost.payload_uses) / 1e6 for result in results]
    assert max(pilot_times_s) < 0.15 / 100


def test_interference_is_retransmitted_despite_expected_ageing():
    link = create_link(doppler_hz=10, csi_delay_s=0.001, max_power=1e4, carriers_hz=[9e8])
    send = link.send

    def send_first_with_interference(burst):
        link.send = send
        link._noise_powers *= 1e6
        reception = send(burst)
        link._noise_powers /= 1e6
        return reception

    link.send = send_first_with_interference
    (result,) = run_rounds(link, MSE_SCHEME, [1])
    assert (result.cost.resends, result.fault) == (1, None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"doppler_hz": 5, "fading": "none"}, "doppler_hz"),
        ({"subcarriers": 8, "antennas": 2}, "subcarriers"),
        ({"channel_model": "surface"}, "expected module:Class"),
        ({"channel_model": "a:B", "rician_factor": 3}, "rician_factor: channel_model determines"),
        ({"channel_options": {"size": 1}}, "no channel_model"),
    ],
)
def test_conflicting_keys_are_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        create_link(**settings)
