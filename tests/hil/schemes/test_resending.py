"""The selection among transmission attempts, and the NMSE estimates, with faults injected into the symbol bench."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hil.bench.opening import open_link
from hil.bench.settings import load_bench
from hil.link import Cost, LinkDownError
from hil.schemes.registry import make_scheme
from hil.seeds import create_rng
from hil.updates import Dense


def generate_rows(device_count, length, correlation=0.0, seed=0):
    rng = np.random.default_rng(seed)
    independent, common = rng.standard_normal((device_count, length)), rng.standard_normal(length)
    return (1 - correlation) ** 0.5 * independent + correlation**0.5 * common


def run_round(rows, disturbances=(), seed=0, scheme=None, **bench):
    """Return the aggregate and its true NMSE in dB. Burst n gets `disturbances[n]`: a noise power or an exception."""
    device_count, rng, pending_disturbances = len(rows), create_rng(seed, "disturbance"), list(disturbances)
    bench_settings = {"backend": "symbol", "devices": device_count, "max_power": 1e4, "mirrors": {"count": 3}} | bench
    with open_link(load_bench(bench_settings), seed) as link:
        send = link.send

        def send_with_disturbance(burst):
            reception, disturbance = send(burst), pending_disturbances.pop(0) if pending_disturbances else 0
            if isinstance(disturbance, Exception):
                raise disturbance
            if not disturbance:
                return reception
            noise = rng.normal(0, (disturbance / device_count) ** 0.5, len(reception.values))
            return replace(reception, values=reception.values + noise, check_error=disturbance / device_count)

        link.send = send_with_disturbance
        link.begin_round(1)
        weights, scheme_instance = np.full(device_count, 1 / device_count), make_scheme(scheme or {}, task="sum")
        aggregate = scheme_instance.aggregate(
            Dense(rows, np.arange(device_count)), weights, link, create_rng(seed, "scheme", 1)
        )
    true_mean = rows.mean(axis=0)
    return aggregate, 10 * np.log10(np.mean((aggregate.estimate - true_mean) ** 2) / np.mean(true_mean**2))


ROWS = generate_rows(4, 5000)


def test_the_best_of_five_faulty_attempts_is_used():
    aggregate, nmse_db = run_round(ROWS, [3, 0.5, 0.1, 2, 0.3])
    assert (aggregate.skipped, aggregate.cost.resends) == (False, 4)
    assert aggregate.fault.startswith("after 5 attempts, the sum's error is ")
    assert (nmse_db, aggregate.metrics["likely_nmse_db"]) == pytest.approx((-10, -10), abs=0.5)


def test_a_round_whose_best_nmse_exceeds_0_db_is_skipped():
    aggregate, _ = run_round(ROWS, [9, 3, 5, 4, 8])
    assert aggregate.skipped
    assert "interference" in aggregate.fault


def test_the_previous_attempt_is_used_if_the_link_goes_down():
    aggregate, nmse_db = run_round(ROWS, [0.1, LinkDownError("no lock", Cost(air_time_s=7))])
    assert (aggregate.skipped, round(nmse_db), round(aggregate.cost.air_time_s)) == (False, -10, 7)


def test_an_outage_skips_the_round_and_counts_its_cost():
    aggregate, _ = run_round(ROWS, [LinkDownError("no lock", Cost(air_time_s=7))])
    assert (aggregate.skipped, aggregate.fault, aggregate.participants) == (True, "no lock", 0)
    assert aggregate.cost.air_time_s >= 7
    assert not aggregate.estimate.any()


@settings(max_examples=40, derandomize=True)
@given(
    st.integers(8, 20),
    st.floats(0, 0.9),
    st.floats(-1, 1),
    st.sampled_from([3, 100, 1e4]),
    st.sampled_from(
        [{}, {"packing": "iq"}, {"objective": "learning"}, {"kind": "truncated_inversion"}, {"kind": "tdma"}]
    ),
    st.integers(0, 1000),
)
def test_the_likely_nmse_is_within_3_db_of_the_true_nmse(device_count, correlation, mean, max_power, scheme, seed):
    rows = generate_rows(device_count, 4000, correlation, seed) + mean
    aggregate, nmse_db = run_round(rows, seed=seed, scheme=scheme, max_power=max_power)
    assert aggregate.metrics["likely_nmse_db"] == pytest.approx(nmse_db, abs=3)


@pytest.mark.slow
@settings(max_examples=120, derandomize=True)
@given(
    device_count=st.integers(2, 20),
    length=st.sampled_from([1, 30, 2000]),
    remaining_amplitude=st.sampled_from([1, 0.3, 0.1, 0.01, 1e-4]),
    is_rank_one=st.booleans(),
    bench=st.sampled_from([{}, {"max_power": 1}, {"csi_error_db": -10}, {"csi_error_db": -30}]),
    scheme=st.sampled_from(
        [
            {},
            {"objective": "learning", "packing": "iq"},
            {"kind": "truncated_inversion", "threshold": 0.5},
            {"kind": "tdma"},
            {"kind": "orthogonal", "coding": "shannon", "bits": 4},
        ]
    ),
    seed=st.integers(0, 1000),
)
def test_the_estimated_nmse_is_at_most_3_db_too_low(
    device_count, length, remaining_amplitude, is_rank_one, bench, scheme, seed
):
    rows = generate_rows(device_count, length, seed=seed)
    rows = np.outer(rows[:, 0], rows[0]) if is_rank_one else rows
    rows -= (1 - remaining_amplitude) * rows.mean(axis=0)
    aggregate, nmse_db = run_round(rows, seed=seed, scheme=scheme, **bench)
    assert aggregate.metrics["estimated_nmse_db"] >= nmse_db - 3


def test_the_estimated_nmse_allows_for_a_missing_digital_update_that_cancels_the_others():
    rows = generate_rows(4, 500)
    rows[2] = -0.99 * rows[[0, 1, 3]].sum(axis=0)
    aggregate, nmse_db = run_round(rows, scheme={"kind": "orthogonal"}, max_power=[1e3, 1e3, 1e-6, 1e3])
    assert aggregate.participants == 3
    assert aggregate.metrics["estimated_nmse_db"] >= nmse_db - 3 > 30


@pytest.mark.parametrize("correlation", [0, 0.9])
def test_the_estimated_nmse_is_tight_if_the_weights_are_right_and_the_sum_is_above_the_noise(correlation):
    aggregate, nmse_db = run_round(generate_rows(10, 4000, correlation), channel_knowledge="perfect")
    assert aggregate.metrics["estimated_nmse_db"] == pytest.approx(nmse_db, abs=1)


@pytest.mark.parametrize("seed", range(8))
def test_dominant_noise_is_not_attributed_to_anticorrelated_rows(seed):
    rows = generate_rows(20, 40_000, seed=seed)
    aggregate, nmse_db = run_round(rows, seed=seed, scheme={"objective": "learning"}, max_power=0.003)
    assert nmse_db > 8
    assert aggregate.metrics["likely_nmse_db"] == pytest.approx(nmse_db, abs=4)


@pytest.mark.slow
@pytest.mark.parametrize("bits", [3, 8])
@pytest.mark.parametrize("budgets", [[1e3] * 4, [1e3, 1e3, 1e-6, 1e3]], ids=["all", "one excluded"])
def test_the_digital_nmse_includes_quantization_and_missing_updates(bits, budgets):
    rows = generate_rows(4, 3000, 0.4) ** 3
    aggregate, nmse_db = run_round(rows, scheme={"kind": "orthogonal", "bits": bits}, max_power=budgets)
    assert aggregate.participants == budgets.count(1e3)
    assert aggregate.metrics["likely_nmse_db"] == pytest.approx(nmse_db, abs=2)
