import itertools

import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hil.errors import InputError
from hil.power import alternating_plan, compute_optimal_mse, convex, optimal_plan, select_states, selection
from tests.rayleigh import draw_rayleigh


@st.composite
def draw_problem(draw):
    """Generate 1-200 devices, 1-16 phases, -10 to 60 dB, a spread of up to 60 dB, zero gains and duplicate states."""
    device_count, phase_count = draw(st.integers(1, 200)), draw(st.integers(1, 16))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    spread_shape = draw(st.sampled_from([(1, 1), (device_count, 1), (1, phase_count), (device_count, phase_count)]))
    gains = draw_rayleigh(rng, device_count, phase_count) * 10 ** rng.uniform(-1.5, 1.5, spread_shape)
    gains[rng.random(gains.shape) < draw(st.sampled_from([0, 0, 0.1, 0.7, 1]))] = 0
    if draw(st.booleans()):
        gains = gains[:, rng.integers(phase_count, size=phase_count)]
    noise_power = draw(st.sampled_from([1.0, 2e-14]))
    budgets = (
        noise_power
        * 10 ** (draw(st.floats(-10, 60)) / 10)
        * rng.uniform(draw(st.sampled_from([0.1, 1])), 1, device_count)
    )
    weights = rng.dirichlet(np.ones(device_count)) if draw(st.booleans()) else np.ones(device_count)
    return gains, budgets, noise_power, weights


def compute_reference_mse(plan, gains, noise_power, weights):
    """Return the MSE of `plan` by equation (5) of the mirror paper."""
    effective_gains = (gains * plan.precoders * plan.combiner).sum(axis=1)
    return np.sum(np.abs(effective_gains - weights) ** 2) + noise_power * np.sum(np.abs(plan.combiner) ** 2)


@pytest.mark.slow
@given(draw_problem())
@settings(max_examples=300)
def test_optimal_plan_is_feasible_attains_its_bound_and_is_no_worse_than_alternating(problem):
    gains, budgets, noise_power, weights = problem
    plan, baseline = optimal_plan(*problem), alternating_plan(*problem)
    for solution in (plan, baseline):
        assert solution.mse == pytest.approx(
            compute_reference_mse(solution, gains, noise_power, weights), rel=1e-9, abs=0
        )
        assert (np.sum(np.abs(solution.precoders) ** 2, axis=1) <= budgets).all()
    assert plan.lower_bound <= plan.mse <= plan.lower_bound * (1 + 1e-6)
    assert plan.mse <= baseline.mse * (1 + 1e-9)
    assert plan.lower_bound <= baseline.mse * (1 + 1e-12)
    assert baseline.lower_bound <= plan.mse * (1 + 1e-12)


@pytest.mark.slow
@given(draw_problem())
@settings(max_examples=60)
@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
def test_optimal_plan_agrees_with_cvxpy(problem):
    gains, budgets, noise_power, weights = problem
    plan = optimal_plan(*problem)
    # Scale by plan.mse, since the solver's absolute tolerances would exceed an MSE of 1e-9.
    snrs = np.abs(gains) ** 2 * budgets[:, None] / noise_power * plan.mse / weights[:, None] ** 2
    row_scales = np.maximum(snrs.max(axis=1), 1)
    noise_variances, gain_errors = cp.Variable(gains.shape[1], nonneg=True), cp.Variable(len(gains))
    amplitudes = 1 - cp.multiply(np.sqrt(plan.mse) / weights, gain_errors)
    gain_constraint = (
        cp.square(cp.multiply(row_scales**-0.5, amplitudes)) <= (snrs / row_scales[:, None]) @ noise_variances
    )
    optimum = cp.Problem(cp.Minimize(cp.sum_squares(gain_errors) + cp.sum(noise_variances)), [gain_constraint]).solve(
        cp.CLARABEL
    )
    assert optimum == pytest.approx(1, rel=1e-3)


@st.composite
def draw_batch(draw):
    """Generate up to two leading axes, with zero gains, and with a power and a weight per device, some of them zero."""
    batch_shape = tuple(draw(st.lists(st.integers(1, 4), min_size=1, max_size=2)))
    device_count, phase_count = draw(st.integers(1, 30)), draw(st.sampled_from([1, 1, 2, 3, 6]))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    gains = draw_rayleigh(rng, *batch_shape, device_count, phase_count)
    gains *= 10 ** rng.uniform(-2, 2, (*batch_shape, 1, phase_count))
    gains[rng.random(gains.shape) < draw(st.sampled_from([0, 0.3]))] = 0
    gains[rng.random(batch_shape) < 0.1] = 0
    budgets, weights = rng.uniform(0.1, 1, (2, device_count)) * (rng.random((2, device_count)) > 0.1)
    weights[0] = 1
    return gains, 30 * budgets, draw(st.sampled_from([1.0, 1e-3])), weights


@given(draw_batch())
@settings(max_examples=40)
def test_a_batch_equals_its_single_calls(problem):
    gains, *arguments = problem
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convex, "_CHUNK_ELEMENT_COUNT", 100)
        batch = optimal_plan(*problem)
    assert compute_optimal_mse(*problem) == pytest.approx(batch.mse, rel=1e-9, abs=0)
    for index in np.ndindex(gains.shape[:-2]):
        for name, expected in vars(optimal_plan(gains[index], *arguments)).items():
            np.testing.assert_allclose(getattr(batch, name)[index], expected, rtol=1e-9, strict=True)


@given(draw_batch())
@settings(max_examples=40)
def test_a_batch_is_feasible_and_no_nearby_combiner_is_better(problem):
    """The oracle is equation (5) with the best precoders. It is convex in `|combiner|^2`, so a local test suffices."""
    gains, budgets, noise_power, weights = problem
    plan = optimal_plan(*problem)
    assert (np.sum(np.abs(plan.precoders) ** 2, axis=-1) <= budgets).all()
    gain_errors = (gains * plan.precoders * plan.combiner[..., None, :]).sum(axis=-1) - weights
    powers = np.abs(plan.combiner) ** 2
    assert np.sum(np.abs(gain_errors) ** 2, axis=-1) + noise_power * powers.sum(axis=-1) == pytest.approx(plan.mse)
    changes = np.random.default_rng(0).normal(size=(50, *powers.shape)) * powers.max(axis=-1, keepdims=True)
    trial_powers = np.maximum(powers + 1e-3 * changes, 0)
    max_amplitudes = np.sqrt(budgets * (np.abs(gains) ** 2 * trial_powers[..., None, :]).sum(axis=-1))
    trial_mse = np.sum(np.maximum(weights - max_amplitudes, 0) ** 2, axis=-1) + noise_power * trial_powers.sum(axis=-1)
    assert (trial_mse >= plan.mse * (1 - 1e-8)).all()


@pytest.mark.parametrize("phase_count", [1, 3])
def test_an_empty_batch_gives_empty_arrays(phase_count):
    plan = optimal_plan(np.zeros((2, 0, 5, phase_count)))
    shapes = [array.shape for array in vars(plan).values()]
    assert shapes == [(2, 0, 5, phase_count), (2, 0, phase_count), (2, 0), (2, 0)]


@pytest.mark.parametrize("phase_count", [1, 3])
def test_one_channel_gives_floats(phase_count):
    plan = optimal_plan(np.ones((5, phase_count)))
    assert type(plan.mse) is type(plan.lower_bound) is float


def test_one_device_has_the_wiener_mse():
    assert optimal_plan([[3, 4j]], max_power=2.0, noise_power=0.5).mse == pytest.approx(1 / (1 + 2 * 16 / 0.5))


def test_unused_phase_has_zero_combiner():
    gains = draw_rayleigh(np.random.default_rng(0), 20, 1) * [1, 0.01]
    assert optimal_plan(gains).combiner[1] == 0


def test_device_of_zero_weight_has_zero_precoders():
    plan = optimal_plan(draw_rayleigh(np.random.default_rng(0), 3, 2), weights=[1, 0, 1])
    assert plan.precoders.any(axis=1).tolist() == [True, False, True]


def test_algorithm_1_is_near_the_optimum_at_the_papers_snr_and_stalls_above_it():
    channels = draw_rayleigh(np.random.default_rng(1), 40, 20, 2)
    ratios = [
        np.mean([alternating_plan(gains, max_power).mse for gains in channels])
        / compute_optimal_mse(channels, max_power).mean()
        for max_power in (20.0, 1000.0)
    ]
    assert ratios[0] < 1.02
    assert ratios[1] > 2


@given(st.integers(0, 2**32), st.integers(1, 12), st.integers(4, 14), st.integers(1, 4))
@settings(max_examples=30)
def test_selection_matches_exhaustive_search(seed, device_count, state_count, phase_count):
    gains = draw_rayleigh(np.random.default_rng(seed), device_count, state_count)
    combinations = np.array(list(itertools.combinations(range(state_count), phase_count)))
    selected_states = select_states(gains, phase_count)
    assert len(set(selected_states)) == phase_count
    assert compute_optimal_mse(gains[:, selected_states]) == pytest.approx(
        compute_optimal_mse(gains[:, combinations].swapaxes(0, 1)).min(), rel=1e-5
    )


def test_no_exchange_improves_a_greedy_selection(monkeypatch):
    monkeypatch.setattr(selection, "MAX_EXHAUSTIVE_SIZE", 0)
    gains = draw_rayleigh(np.random.default_rng(2), 20, 40)
    selected_states = select_states(gains, 3)
    exchanges = np.array([[*np.delete(selected_states, n), state] for n in range(3) for state in range(40)])
    assert compute_optimal_mse(gains[:, selected_states]) <= compute_optimal_mse(
        gains[:, exchanges].swapaxes(0, 1)
    ).min() * (1 + 1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: optimal_plan([1, 2]), "shape"),
        (lambda: optimal_plan(np.ones((4, 0, 2))), "shape"),
        (lambda: optimal_plan(np.ones((4, 3, 2)), max_power=np.ones(4)), "max_power .* 3 devices"),
        (lambda: optimal_plan(np.ones((4, 3, 2)), weights=np.ones((4, 3))), "weights .* 3 devices"),
        (lambda: optimal_plan(np.ones((4, 3, 2)), noise_power=np.ones(4)), "noise_power must be one"),
        (lambda: alternating_plan(np.ones((4, 3, 2))), "shape"),
        (lambda: optimal_plan([[np.nan]]), "finite"),
        (lambda: optimal_plan([[1]], noise_power=0), "noise_power"),
        (lambda: alternating_plan([[1]], max_power=[1, 2]), "max_power"),
        (lambda: optimal_plan([[1]], weights=[-1]), "weights"),
        (lambda: select_states([[1, 2]], phases=3), "3 phases from 2 states"),
    ],
)
def test_input_error_names_the_invalid_argument(call, message):
    with pytest.raises(InputError, match=message):
        call()
