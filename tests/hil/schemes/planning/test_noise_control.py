"""The noise controller in closed loop with a quadratic loss, and its state."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import airsum
from hil.experiments.configuration.experiment import DEMO_BENCH
from hil.results.checkpoint import encode_state, load_checkpoint, save_checkpoint
from hil.schemes.planning.noise_control import (
    INITIAL_LIMIT,
    MAX_HISTORY_LENGTH,
    MAX_LIMIT,
    MIN_LIMIT,
    NoiseController,
)
from hil.serialization import from_stored, to_stored

pytestmark = pytest.mark.slow

LENGTH = 8000


def minimize_quadratic(controller, curvature, momentum):
    """Return the final mean square error of descent in which each mean has all the noise that `controller` allows."""
    rng = np.random.default_rng(0)
    error, velocity = rng.standard_normal(LENGTH), np.zeros(LENGTH)
    for _ in range(200):
        update = -curvature * error
        variance = np.mean(update**2) + (0.1 * curvature) ** 2
        estimate = update + np.sqrt(controller.limit * variance) * rng.standard_normal(LENGTH)
        controller.update_limit(estimate, variance, 1.0)
        velocity = momentum * velocity + estimate
        error += velocity
    return np.mean(error**2)


@pytest.mark.parametrize(("curvature", "momentum"), [(1.5, 0.0), (0.5, 0.0), (0.05, 0.0), (0.5, 0.9), (0.05, 0.9)])
def test_a_quadratic_loss_converges_without_knowledge_of_curvature_or_momentum(curvature, momentum):
    """A fixed limit diverges once `limit * curvature` exceeds about `2 * (1 - momentum)`."""
    assert minimize_quadratic(NoiseController(), curvature, momentum) < 1e-3


def test_growing_updates_lower_the_limit():
    steady, growing = NoiseController(round_count=1000), NoiseController(round_count=1000)
    for index in range(12):
        steady.update_limit(np.zeros(LENGTH), 1.0, 1.0)
        growing.update_limit(np.zeros(LENGTH), 2.0**index, 1.0)
    assert steady.limit == INITIAL_LIMIT
    assert growing.limit < INITIAL_LIMIT / 10


def test_the_limit_recovers_during_a_warm_up():
    controller, direction = NoiseController(), np.random.default_rng(0).standard_normal(LENGTH)
    for scale in np.linspace(0.05, 1, 20):
        controller.update_limit(0.3 * scale * direction, scale**2, 1.0)
    assert controller.limit > INITIAL_LIMIT


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from([1, 7, 4000]), st.floats(0, 1e30), st.floats(0, 1)), max_size=12))
def test_the_limit_stays_in_range_for_any_lengths_and_variances(rounds):
    controller, rng = NoiseController(), np.random.default_rng(0)
    for length, variance, total_weight in rounds:
        controller.update_limit(np.sqrt(variance) * rng.standard_normal(length), variance, total_weight)
        assert MIN_LIMIT <= controller.limit <= MAX_LIMIT


@pytest.mark.parametrize("scale", [2.0**-40, 2.0**40])
def test_the_limit_does_not_depend_on_the_scale_of_the_updates(scale):
    reference, scaled, rng = NoiseController(), NoiseController(), np.random.default_rng(0)
    for _ in range(6):
        estimate = 0.2 + rng.standard_normal(LENGTH, dtype=np.float32)
        reference.update_limit(estimate, 1.0, 1.0)
        scaled.update_limit(scale * estimate, scale**2, 1.0)
    assert scaled.limit == pytest.approx(reference.limit)


def test_a_checkpoint_of_a_long_update_is_bounded_and_resumes_exactly(tmp_path):
    estimates = 0.2 + np.random.default_rng(0).standard_normal((4, 3 * MAX_HISTORY_LENGTH), dtype=np.float32)
    controller, path = NoiseController(), tmp_path / "checkpoint.pt"
    for estimate in estimates[:2]:
        controller.update_limit(estimate, 1.0, 1.0)
    save_checkpoint(path, encode_state({"controller": to_stored(controller)}))
    resumed = from_stored(NoiseController, load_checkpoint(path)["controller"])
    for estimate in estimates[2:]:
        controller.update_limit(estimate, 3.0, 1.0)
        resumed.update_limit(estimate, 3.0, 1.0)
    assert path.stat().st_size < 600_000
    assert resumed.limit == controller.limit != INITIAL_LIMIT


def test_linear_regression_in_a_cell_approaches_the_variance_of_its_label_noise():
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(3000, 50, generator=generator)
    targets = inputs.sum(1, keepdim=True) / 50**0.5 + 0.1 * torch.randn(3000, 1, generator=generator)
    data = (inputs[:2000], targets[:2000]), (inputs[2000:], targets[2000:])
    result = airsum.run(
        model="logistic", loss="mse", data=data, rounds=50, training={"learning_rate": 0.1}, bench=DEMO_BENCH
    )
    assert result.summary["final_loss"] < 2 * 0.1**2


def test_chance_correlations_of_short_updates_do_not_raise_the_limit():
    controller, rng = NoiseController(limit=MIN_LIMIT), np.random.default_rng(0)
    for _ in range(300):
        controller.update_limit(np.sqrt(controller.limit + 0.01) * rng.standard_normal(50), 1.0, 0.15)
        assert controller.limit < 4 * MIN_LIMIT
