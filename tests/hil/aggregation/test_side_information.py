"""Side information does not leak the result, and every round counts it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import airsum
from hil.updates import Dense, standardize

ANALOG_KINDS = ["mirror", "truncated_inversion", "zero_forcing", "tdma"]
BENCH = {"backend": "symbol", "devices": 4, "mirrors": {"count": 2}}
ROWS = np.random.default_rng(0).standard_normal((4, 500))


def compute_mean(rows, scheme, **bench):
    with airsum.connect(BENCH | bench, scheme=scheme) as air:
        return air.mean(list(rows)), air.rounds[-1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ANALOG_KINDS)
@pytest.mark.parametrize("values", [(1, 2, 3, 10), (4, 4, 4, 4), (1000, 1000, 1000, 1001)])
@pytest.mark.parametrize("length", [1, 7])
def test_scalars_and_constant_rows_have_the_error_of_the_channel(kind, values, length):
    rows = np.outer(values, np.ones(length))
    weak, strong = (compute_mean(rows, kind, max_power=max_power)[0] for max_power in (1e-3, 1e9))
    assert np.abs(weak / np.mean(values) - 1).max() > 0.01
    assert strong == pytest.approx(np.mean(values), rel=1e-3)


def test_the_step_of_a_vote_is_not_the_mean_of_scalars():
    estimate, _ = compute_mean(np.array([[1.0], [2.0], [3.0], [10.0]]), "majority_vote", channel_knowledge="perfect")
    assert abs(estimate[0] - 4) > 1


@pytest.mark.parametrize("kind", [*ANALOG_KINDS, "majority_vote", "orthogonal"])
def test_the_mean_of_a_lost_device_does_not_reach_the_estimate(kind):
    rows = ROWS + np.array([[5], [0], [0], [0]])
    bench = {"max_power": [1e-12, 1e4, 1e4, 1e4], "channel_knowledge": "perfect"}
    estimate, record = compute_mean(rows, {"kind": kind}, **bench)
    assert record["arriving_weight"][0] == pytest.approx(0, abs=1e-3)
    assert estimate.mean() == pytest.approx(0, abs=0.15)


@pytest.mark.parametrize("kind", ["truncated_inversion", "orthogonal"])
def test_the_estimate_does_not_depend_on_the_update_of_a_silent_device(kind):
    bench = {"max_power": [1e-12, 1e4, 1e4, 1e4], "channel_knowledge": "perfect"}
    expected, actual = (compute_mean(ROWS * [[factor], [1], [1], [1]], kind, **bench)[0] for factor in (1, 1e6))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.slow
@settings(max_examples=60, derandomize=True)
@given(
    level=st.floats(-1e6, 1e6),
    spread=st.sampled_from([0, 0.3, 100]),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_standardized_rows_are_within_budget_and_can_be_restored(level, spread, dtype):
    rows = (ROWS + level + spread * ROWS[:, :1]).astype(dtype)
    payload, weights = standardize(Dense(rows, np.arange(4))), np.array([0.1, 0.2, 0.3, 0.4])
    np.testing.assert_allclose((payload.dense() ** 2).mean(axis=1), payload.mean_squares(), atol=1e-3)
    assert payload.mean_squares().max() == pytest.approx(1)
    assert payload.scale < 2 + 6 * spread
    restored = payload.mix(weights).astype(float) * payload.scale + weights @ payload.offsets
    np.testing.assert_allclose(restored, weights @ rows, atol=1e-4 * payload.scale, rtol=0)


@pytest.mark.parametrize(
    ("scheme", "expected_float_count"),
    [
        ({"kind": "ideal"}, 0),
        ({"phases": 1}, 4 * 2 + 2 + 4 * 2),  # Statistics, offset and scale, precoders.
        ({"kind": "majority_vote"}, 4 + 4 * 2),  # Mean squares, precoders.
        ({"kind": "orthogonal"}, 4 * 2),
        ({"kind": "orthogonal", "coding": "shannon"}, 4 * 2),
    ],
    ids=str,
)
def test_a_round_counts_its_side_information(scheme, expected_float_count):
    assert compute_mean(ROWS, scheme, max_power=1e3)[1]["side_information_bytes"] == 4 * expected_float_count
