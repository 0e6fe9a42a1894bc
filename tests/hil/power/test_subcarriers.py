"""The optimum over subcarriers, against cvxpy and against the flat solver."""

import cvxpy as cp
import numpy as np
import pytest

from hil.power import optimal_plan, subcarrier_plan


def draw_gains(rng, *shape):
    return (rng.normal(size=shape) + 1j * rng.normal(size=shape)) / 2**0.5


def compute_mse(plan, gains, noise_power, weights):
    errors = np.abs(gains * plan.precoders * plan.combiner - weights[:, None]) ** 2
    return np.mean(errors.sum(axis=0) + noise_power / gains.shape[1] * np.abs(plan.combiner) ** 2)


@pytest.mark.parametrize("max_power", [0.1, 3.0, 100.0])
def test_plan_and_bound_match_cvxpy(max_power):
    rng = np.random.default_rng(1)
    gains, weights = draw_gains(rng, 4, 6), rng.uniform(0.5, 1.5, 4)
    # With v the squared effective weight and w = |combiner|^2, the transmit power is v / (|gain|^2 w).
    amplitudes, squared_combiner = cp.Variable((4, 6)), cp.Variable(6, nonneg=True)
    constraints = [
        sum(cp.quad_over_lin(amplitudes[k, m], squared_combiner[m]) / abs(gains[k, m]) ** 2 for m in range(6))
        <= max_power
        for k in range(4)
    ]
    objective = (cp.sum_squares(amplitudes - weights[:, None]) + 0.5 / 6 * cp.sum(squared_combiner)) / 6
    expected = cp.Problem(cp.Minimize(objective), constraints).solve(cp.CLARABEL)
    plan = subcarrier_plan(gains, max_power, 0.5, weights)
    assert (plan.mse, plan.lower_bound) == pytest.approx((expected, expected), rel=1e-5)


def test_random_plans_are_feasible_and_meet_their_bound():
    rng = np.random.default_rng(2)
    for _ in range(60):
        device_count, subcarrier_count = rng.integers(1, 12, 2)
        gains = draw_gains(rng, device_count, subcarrier_count) * 10 ** rng.normal(size=(device_count, 1))
        gains *= rng.random(gains.shape) > 0.2
        weights, max_power = rng.random(device_count), 10 ** rng.uniform(-4, 6) * rng.random(device_count)
        plan = subcarrier_plan(gains, max_power, 2.0, weights)
        assert (np.sum(np.abs(plan.precoders) ** 2, axis=1) <= max_power).all()
        assert plan.mse == pytest.approx(compute_mse(plan, gains, 2.0, weights), rel=1e-7)
        assert plan.lower_bound <= plan.mse <= plan.lower_bound * (1 + 2e-6)


def test_equal_subcarriers_have_the_flat_optimum():
    gains = draw_gains(np.random.default_rng(3), 8, 1)
    assert subcarrier_plan(np.tile(gains, 16)).mse == pytest.approx(optimal_plan(gains).mse, rel=2e-6)


def test_zero_gains_give_a_silent_plan():
    plan = subcarrier_plan(np.zeros((2, 3)))
    assert (plan.mse, plan.precoders.any(), plan.combiner.any()) == (2, False, False)
