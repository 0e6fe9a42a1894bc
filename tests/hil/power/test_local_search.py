"""The local search for large problems, tested on problems small enough for an exhaustive search."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hil.power import compute_optimal_mse, convex, optimal_plan, select_states, selection
from hil.power.local_search import compute_single_phase_mse
from tests.rayleigh import draw_rayleigh


def select_by_local_search(gains, phase_count, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(selection, "MAX_EXHAUSTIVE_SIZE", 0)
        patch.setattr(selection, "MAX_FULL_EXCHANGE_SIZE", 0)
        return select_states(gains, phase_count, **options)


@given(
    st.integers(0, 2**32), st.integers(1, 12), st.integers(5, 12), st.integers(1, 4), st.sampled_from([0.1, 20, 1e4])
)
@settings(max_examples=10)
def test_local_search_is_optimal_for_few_states_with_duplicates_and_zeros(
    seed, device_count, state_count, phase_count, max_power
):
    rng = np.random.default_rng(seed)
    gains = draw_rayleigh(rng, device_count, state_count)
    options = {"max_power": max_power, "weights": rng.uniform(0.1, 1, device_count)}
    gains[:, 0], gains[:, 1], gains[0, 2] = gains[:, -1], 0, 0
    selected_states = select_by_local_search(gains, phase_count, **options)
    combinations = np.array(list(itertools.combinations(range(state_count), phase_count)))
    assert selected_states.tolist() == sorted(set(selected_states))
    assert len(selected_states) == phase_count
    expected_mse = compute_optimal_mse(gains[:, combinations].swapaxes(0, 1), **options).min()
    assert compute_optimal_mse(gains[:, selected_states], **options) == pytest.approx(expected_mse, rel=1e-5)


@given(st.integers(0, 2**32), st.integers(1, 30), st.sampled_from([0.01, 20, 1e4]))
@settings(max_examples=20)
def test_closed_form_single_phase_mse_matches_convex_solver(seed, device_count, max_power):
    rng = np.random.default_rng(seed)
    gains, weights = draw_rayleigh(rng, device_count, 6), rng.uniform(0.1, 1, device_count)
    gains[0, 0] = 0
    expected = convex.minimize_mse(max_power * np.abs(gains.T[..., None]) ** 2, weights).mse
    assert compute_single_phase_mse(max_power * np.abs(gains) ** 2, weights) == pytest.approx(expected, rel=1e-8)


def test_local_search_is_no_worse_than_full_exchange_search():
    gains = draw_rayleigh(np.random.default_rng(0), 60, 200)
    assert compute_optimal_mse(gains[:, select_by_local_search(gains, 6)]) <= compute_optimal_mse(
        gains[:, select_states(gains, 6)]
    )


def test_excess_phases_attain_the_mse_of_all_states():
    gains = draw_rayleigh(np.random.default_rng(0), 20, 256)
    assert compute_optimal_mse(gains[:, select_states(gains, 40)]) == pytest.approx(
        compute_optimal_mse(gains), rel=1e-5
    )


@pytest.mark.parametrize(
    ("device_count", "state_count", "phase_count", "expected_states"),
    [(100, 256, 2, [8, 85]), (20, 256, 8, [1, 86, 113, 119, 134, 135, 204, 235]), (3, 64, 6, [23, 45, 54])],
)
def test_small_problems_reproduce_selections_of_stored_runs(device_count, state_count, phase_count, expected_states):
    """The expected states are those in which release 0.1.0 transmits. Any states can fill the unused phases."""
    gains = draw_rayleigh(np.random.default_rng(0), device_count, state_count)
    states = select_states(gains, phase_count)
    assert len(set(states)) == phase_count
    assert states[optimal_plan(gains[:, states]).combiner != 0].tolist() == expected_states
