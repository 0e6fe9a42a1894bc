import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import kstest

from hil.aggregation.privacy.gaussian import compute_epsilon, compute_mu
from hil.aggregation.privacy.ledger import PrivacyLedger
from hil.aggregation.privacy.settings import PrivacySettings
from hil.aggregation.privacy.transforms import MAX_SINGLE_PRECISION_LENGTH, DeviceNoise, clip_updates, draw_secure_noise
from hil.errors import InputError
from hil.updates import Dense
from tests.hil.aggregation.privacy.audit import run_audit

DP_ACCOUNTING_EPSILONS = [
    ([(1, 1)], 1e-5, 4.37718),
    ([(6, 100)], 1e-5, 8.00369),
    ([(50, 10)], 1e-6, 0.24323),
    ([(4, 30), (2, 3), (10, 200)], 1e-5, 10.93633),
    ([(0.5, 4)], 1e-9, 31.38184),
    ([(30, 1000)], 1e-3, 3.35039),
    ([(0.25, 10)], 1e-5, 133.08628),
]
"""From dp-accounting 0.7.0: `PLDAccountant(value_discretization_interval=1e-3)`, composed with
`GaussianDpEvent(noise_multiplier), count` for each pair, and then `get_epsilon(delta)`.
"""
PRIVACY = {"epsilon": 8, "delta": 1e-5, "clip_norm": 1, "rounds": 3}
BENCH = {"backend": "symbol", "devices": 4, "mirrors": {"count": 2}}
RANDOM_ROWS = np.random.default_rng(0).standard_normal((4, 8))
CONSTANT_ROWS = np.full((4, 8), 100.0)


@pytest.mark.parametrize(("events", "delta", "expected"), DP_ACCOUNTING_EPSILONS)
def test_epsilon_matches_dp_accounting(events, delta, expected):
    ledger = PrivacyLedger(PrivacySettings(delta=delta, clip_norm=1), 2)
    for noise_multiplier, count in events:
        for _ in range(count):
            ledger.charge_losses(np.arange(2), np.array([0.5, 1]) / noise_multiplier**2)
    assert expected <= ledger.epsilon <= 1.002 * expected


@settings(max_examples=30, derandomize=True)
@given(st.floats(-3, 9), st.floats(-30, math.log10(0.5)))
def test_compute_mu_inverts_compute_epsilon(log_epsilon, log_delta):
    epsilon, delta = 10**log_epsilon, 10**log_delta
    assert compute_epsilon(compute_mu(epsilon, delta), delta) == pytest.approx(epsilon, rel=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bench", "scheme", "rows", "forces_retransmissions"),
    [
        ({}, {"phases": 2, "objective": "mse", "packing": "real"}, RANDOM_ROWS, False),
        ({"antennas": 8}, {"phases": 2}, RANDOM_ROWS, False),
        ({"antennas": 8}, {"kind": "truncated_inversion"}, RANDOM_ROWS, False),
        ({"antennas": 2, "devices": 12}, {"objective": "mse"}, np.tile(RANDOM_ROWS, (3, 1)), False),
        ({"fading": "per_round"}, {}, RANDOM_ROWS, True),
        ({}, {}, CONSTANT_ROWS, False),
        ({"carriers_hz": [9e8, 9.1e8]}, {"kind": "tdma"}, CONSTANT_ROWS, False),
    ],
    ids=["two phases", "8 antennas", "unused antennas", "line code", "retransmissions", "only a mean", "tdma"],
)
@pytest.mark.parametrize("channel_knowledge", ["perfect", "pilots"])
def test_the_audit_finds_the_stated_leakage_and_no_more(bench, scheme, rows, forces_retransmissions, channel_knowledge):
    bench = BENCH | bench | {"channel_knowledge": channel_knowledge}
    audit = run_audit(bench, scheme, rows, PRIVACY, 1000, forces_retransmissions=forces_retransmissions)
    stated_epsilon = audit.records[-1]["epsilon"]
    min_fraction = 0.999 if channel_knowledge == "perfect" else 0.9
    assert min_fraction * stated_epsilon < compute_epsilon(audit.true_mu, 1e-5) <= stated_epsilon <= 8
    assert audit.measured_mu == pytest.approx(audit.true_mu, rel=0.12)
    assert 1 < audit.epsilon_lower_bound < stated_epsilon
    assert all(record["resends"] == 2 * forces_retransmissions for record in audit.records)


@pytest.mark.parametrize("bench", [{"max_power": 1e-3}, {"csi_error_db": -10}])
@pytest.mark.parametrize(("seed", "epsilon"), [(0, None), (1, 0.1), (2, 0.1)])
def test_poor_channel_estimates_do_not_understate_epsilon(bench, seed, epsilon):
    audit = run_audit(BENCH | bench, {}, RANDOM_ROWS, PRIVACY | {"epsilon": epsilon}, 4, seed=seed)
    assert compute_epsilon(audit.true_mu, 1e-5) < audit.records[-1]["epsilon"] <= (epsilon or math.inf)


def test_devices_that_seldom_send_spend_their_budget_in_fewer_bursts():
    ledger, allowances = PrivacyLedger(PrivacySettings(**PRIVACY | {"rounds": 200}), 10), []
    for round_index in range(200):
        senders = np.array([round_index % 10])
        allowances.append(ledger.compute_allowances(senders)[0])
        ledger.charge_losses(senders, allowances[-1])
        ledger.count_round(senders)
    assert np.median(allowances) > 0.8 * ledger.loss_budget / 20
    assert ledger.epsilon == pytest.approx(8)


def test_clipping_shortens_only_the_long_rows():
    rows = np.array([[0, 0], [0.3, 0.4], [30, 40]], np.float32)
    clipped = clip_updates(Dense(rows, np.arange(3)), 1.0)
    np.testing.assert_allclose(clipped.dense(), [[0, 0], [0.3, 0.4], [0.6, 0.8]], rtol=2e-4)
    np.testing.assert_allclose(list(clipped.each_row()), clipped.dense())
    np.testing.assert_allclose(clipped.mix(np.ones(3)), clipped.dense().sum(0))
    assert np.linalg.norm(clipped.dense()[2]) < 1


def test_secure_noise_is_a_standard_normal_function_of_the_cryptographic_bytes(monkeypatch):
    monkeypatch.setattr("ssl.RAND_bytes", np.random.default_rng(0).bytes)
    noise = draw_secure_noise(100_000)
    assert kstest(noise, "norm").pvalue > 0.01
    assert kstest(np.concatenate([draw_secure_noise(count) for count in (1, 2, 3) * 300]), "norm").pvalue > 0.01
    monkeypatch.setattr("ssl.RAND_bytes", np.random.default_rng(0).bytes)
    np.testing.assert_array_equal(draw_secure_noise(100_000), noise)


def test_a_device_enforces_its_own_budget_across_a_restart():
    updates, device_settings = Dense(np.zeros((1, 100_000)), np.array([5])), PrivacySettings(**PRIVACY | {"rounds": 1})
    transform, restarted_transform = DeviceNoise(device_settings), DeviceNoise(device_settings)
    # dp-accounting 0.7.0: get_sigma_gaussian(8, 1e-5).
    assert transform.encode_update(updates, None, None).dense().std() == pytest.approx(0.60023, rel=0.015)
    restarted_transform.restore_device_state(transform.get_device_state())
    with pytest.raises(InputError, match="device 5 has spent its budget"):
        restarted_transform.encode_update(updates, None, None)


@pytest.mark.parametrize("length", [MAX_SINGLE_PRECISION_LENGTH, 10**7])
def test_long_single_precision_rows_stay_within_the_clip_norm(length):
    for value in (0.1, 0.3, 0.7, 1.1):
        updates = Dense(np.full((1, length), value, np.float32), np.array([0]))
        (row,) = clip_updates(updates, 1).each_row()
        assert 0.9998 < float(row[0]) * math.sqrt(length) <= 1
