"""The learning objective, and the reported arriving weights."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize

from hil.schemes.planning.noise_control import INITIAL_LIMIT, MIN_LIMIT
from hil.schemes.planning.objectives import LearningObjective
from hil.schemes.registry import make_scheme
from tests.hil.schemes.noise_limit import hold_max_noise_limit
from tests.hil.schemes.symbol_rounds import PERFECT_CSI, ROWS, fit_relative_weights, open_bench, run_rounds

ANALOG_KINDS = ["mirror", "truncated_inversion", "tdma"]
LONG_ROWS = np.random.default_rng(1).standard_normal((6, 400_000), dtype=np.float32)


@pytest.mark.parametrize(
    ("keys", "task", "objective"),
    [
        *[
            ({"kind": kind}, task, goal)
            for kind in ANALOG_KINDS
            for task, goal in [("train", "learning"), ("sum", "mse")]
        ],
        ({"solver": "alternating"}, "train", "mse"),
        ({"solver": "alternating", "objective": "learning"}, "train", "learning"),
        ({"objective": "learning"}, "sum", "learning"),
    ],
)
def test_the_default_objective_depends_on_the_task_and_the_solver(keys, task, objective):
    assert make_scheme(keys, task=task).settings.objective == objective


def test_learning_has_more_participants_than_mse_in_a_cell():
    mse, learning = (
        run_rounds(open_bench(**PERFECT_CSI), {"objective": goal}, range(1, 8))[-1] for goal in ("mse", "learning")
    )
    assert mse.participants <= 5
    assert learning.participants >= 18
    assert mse.predicted_error < learning.predicted_error


@pytest.mark.parametrize("kind", ANALOG_KINDS)
@pytest.mark.parametrize("max_power_dbm", [-25, -10, 30])
def test_below_the_noise_limit_the_weights_add_up_to_the_intended_total(kind, max_power_dbm, monkeypatch):
    hold_max_noise_limit(monkeypatch)
    weights = np.random.default_rng(0).dirichlet(np.full(20, 3))
    [result] = run_rounds(open_bench(max_power_dbm=max_power_dbm, **PERFECT_CSI), {"kind": kind}, [1], weights=weights)
    assert result.arriving_weight @ weights == pytest.approx(1)


@pytest.mark.parametrize("seed", range(3))
def test_with_equal_weights_no_plan_of_that_total_has_less_error(seed):
    """The reference is SciPy's SLSQP on the constrained problem itself."""
    link = open_bench(seed=seed, devices=6, max_power_dbm=-10, mirrors={"count": 0}, **PERFECT_CSI)
    max_amplitudes = np.abs(link.channel_model.compute_gains(np.array([0]))[:, 0]) * np.sqrt(link.info.max_power)
    max_amplitudes /= (LearningObjective().noise_weight * link.sound(np.array([0]), 1).noise_power) ** 0.5
    [result] = run_rounds(link, {"packing": "iq"}, [1])
    effective_weights = result.arriving_weight / result.arriving_weight.sum()

    def error(x):
        return ((x[:6] - 1 / 6) ** 2).sum() + x[6] ** 2

    constraints = (
        {"type": "ineq", "fun": lambda x: x[6] * max_amplitudes - x[:6]},
        {"type": "eq", "fun": lambda x: x[:6].sum() - 1},
    )
    best = minimize(error, np.ones(7), constraints=constraints, method="SLSQP", tol=1e-12)
    assert error(np.append(effective_weights, (effective_weights / max_amplitudes).max())) == pytest.approx(
        best.fun, rel=1e-4
    )


@pytest.mark.parametrize("keys", [PERFECT_CSI, {}, {"fading": "per_round"}], ids=["known", "pilots", "fading"])
@pytest.mark.parametrize(
    "scheme",
    [{}, {"objective": "mse"}, {"packing": "real", "phases": 2}, *({"kind": kind} for kind in ANALOG_KINDS[1:])],
)
def test_the_arriving_weights_agree_with_a_regression_of_the_estimate_on_the_rows(scheme, keys):
    weights = np.array([3, 2, 2, 1, 1, 1]) / 10
    result = run_rounds(
        open_bench(devices=6, max_power_dbm=0, mirrors={"count": 2}, **keys), scheme, [1, 2], LONG_ROWS, weights
    )[-1]
    measured = fit_relative_weights(result, LONG_ROWS, weights)
    standard_error = np.std(result.estimate) / LONG_ROWS.shape[1] ** 0.5 / weights  # Of the regression.
    unexplained = np.maximum(np.abs(result.arriving_weight - measured) - 4 * standard_error, 0)
    assert unexplained.mean() <= (0 if keys is PERFECT_CSI else 0.1)  # Pilots add estimation error.
    assert result.participants == np.count_nonzero(result.arriving_weight > 0.5)


def test_the_arriving_weights_of_votes_match_the_dominant_device():
    """Of two devices that always disagree, the stronger wins every vote."""
    link = open_bench("paper", devices=2, distances_m=[1, 1e3], max_power=1e3, **PERFECT_CSI)
    [result] = run_rounds(link, {"kind": "majority_vote"}, [1], np.stack([ROWS[0], -ROWS[0]]))
    assert result.arriving_weight == pytest.approx([2, 0], abs=0.01)
    assert np.mean(np.sign(result.estimate) == np.sign(ROWS[0])) > 0.99
    assert result.participants == 1


@pytest.mark.parametrize("kind", ANALOG_KINDS)
def test_weights_are_renormalized_without_a_device_with_zero_gain(kind):
    link = open_bench("paper", devices=4, max_power=1e6, **PERFECT_CSI)
    gains = link.channel_model.compute_gains
    link.channel_model.compute_gains = lambda *args: gains(*args) * np.array([1, 0, 1, 1])[:, None]
    rows = ROWS[:4] + np.arange(4, dtype=np.float32)[:, None]
    [result] = run_rounds(link, {"kind": kind}, [1], rows)
    assert result.arriving_weight == pytest.approx([4 / 3, 0, 4 / 3, 4 / 3], abs=1e-3)
    assert result.estimate == pytest.approx(rows[[0, 2, 3]].mean(axis=0), abs=0.02)


def test_a_sum_far_below_the_noise_is_scaled_to_the_noise_limit():
    [result] = run_rounds(open_bench(max_power_dbm=-100, **PERFECT_CSI), {}, [1])
    assert np.var(result.estimate) == pytest.approx(INITIAL_LIMIT, rel=0.1)
    assert result.participants == 0


@pytest.mark.parametrize("kind", ANALOG_KINDS)
def test_the_noise_falls_while_updates_alternate_and_recovers_once_they_persist(kind):
    link, scheme = open_bench(max_power_dbm=-5, **PERFECT_CSI), make_scheme({"kind": kind, "states": [0]})
    rows = 0.6 * ROWS + 0.8 * np.roll(ROWS[0], 1)

    def measure_noise(result, rows):
        return np.var(result.estimate - result.arriving_weight @ rows / len(rows))

    for index in range(1, 15):
        [result] = run_rounds(link, scheme, [index], (-1) ** index * rows)
    assert measure_noise(result, rows) < 2 * MIN_LIMIT
    result = run_rounds(link, scheme, range(15, 35), rows)[-1]
    assert measure_noise(result, rows) > 4 * MIN_LIMIT
    assert result.arriving_weight.mean() == pytest.approx(1, abs=0.02)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(1, 7), st.integers(0, 2**32), st.floats(-40, 10))
def test_the_automatic_threshold_selects_the_optimal_set_of_devices(device_count, seed, noise_db):
    rng, noise_power = np.random.default_rng(seed), 10 ** (noise_db / 10)
    gains = 10 ** rng.uniform(-3, 0, (device_count, 1)) + 0j
    budgets, weights = rng.uniform(1, 9, device_count), np.full(device_count, 1 / device_count)

    def error(targets):
        return ((targets - weights) ** 2).sum() + noise_power * (targets**2 / budgets / gains[:, 0].real ** 2).max()

    candidate_targets = [
        np.array(kept) / sum(kept) for kept in itertools.product([0, 1], repeat=device_count) if any(kept)
    ]
    targets = make_scheme({"kind": "truncated_inversion"}).precode(gains, budgets, noise_power, weights)[2]
    assert error(targets) == pytest.approx(min(map(error, candidate_targets)))
