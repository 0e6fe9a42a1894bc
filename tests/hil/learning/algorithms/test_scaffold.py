"""SCAFFOLD over an uplink with errors. `test_algorithms.py` compares it with the published loop over exact sums."""

import numpy as np
import pytest
import torch
from torch import nn

import airsum
from hil.errors import InputError
from hil.experiments.configuration.experiment import load_setup
from hil.learning.exchange import SERVER_KEY
from hil.learning.federation import Federation
from tests.hil.learning.support import create_federation, flatten_weights, train_rounds

pytestmark = pytest.mark.slow

DEVICE_COUNT, SAMPLE_COUNT, FEATURE_COUNT = 6, 20, 30
_generator = torch.Generator().manual_seed(0)
INPUTS = torch.randn(DEVICE_COUNT, SAMPLE_COUNT, FEATURE_COUNT, generator=_generator, dtype=torch.float64)
TARGETS = INPUTS @ (1 + torch.randn(DEVICE_COUNT, FEATURE_COUNT, 1, generator=_generator, dtype=torch.float64))
"""Each device has a different linear model."""
POOLED = INPUTS.flatten(0, 1), TARGETS.flatten(0, 1)
DATA = list(zip(INPUTS, TARGETS, strict=True)), POOLED
OPTIMUM = torch.linalg.lstsq(*POOLED).solution.flatten()
LEARNING_RATE = 0.02


def create_scaffold_federation(**training) -> Federation:
    model = nn.Linear(FEATURE_COUNT, 1, bias=False).double()
    nn.init.zeros_(model.weight)
    training = {"algorithm": "scaffold", "loss": "mse", "batch_size": "all", "local_steps": 2} | training
    return create_federation(model, DATA, DEVICE_COUNT, **training)


def train_with_errors(federation, round_indices, noise_ratio=0.0, loss_probability=0.0, predicts_error=True):
    """`noise_ratio` is the noise power over the power of a mean of uncorrelated messages."""
    rng = np.random.default_rng(0)
    for index in round_indices:
        contribution = federation.train(index, LEARNING_RATE)
        updates, weights = contribution.updates, contribution.weights
        arriving_weight = (rng.random(len(weights)) >= loss_probability).astype(float)
        noise_power = noise_ratio * float(weights**2 @ updates.mean_squares())
        estimate = updates.mix(weights * arriving_weight) + rng.normal(0, noise_power**0.5, updates.length)
        federation.apply(estimate, contribution, arriving_weight, noise_power if predicts_error else None)
    return federation


def compute_distance(federation):
    """Return the distance from the pooled data's least-squares solution, relative to that solution's norm."""
    return float((flatten_weights(federation.model) - OPTIMUM).norm() / OPTIMUM.norm())


@pytest.mark.parametrize("devices_per_round", [None, 2])
@pytest.mark.parametrize(
    "errors", [{"noise_ratio": 0.1}, {"noise_ratio": 0.1, "predicts_error": False}, {"loss_probability": 0.1}]
)
def test_errors_do_not_move_the_model_away_from_the_optimum(devices_per_round, errors):
    federation = train_with_errors(
        create_scaffold_federation(devices_per_round=devices_per_round), range(1, 201), **errors
    )
    assert compute_distance(federation) < 0.3


def test_the_model_reaches_the_optimum_once_the_errors_stop():
    federation = train_with_errors(create_scaffold_federation(), range(1, 11), noise_ratio=10)
    assert compute_distance(train_with_errors(federation, range(11, 301))) < 1e-3


@pytest.mark.parametrize("devices_per_round", [None, 2])
def test_drift_in_a_checkpoint_without_decay_entries_is_removed(devices_per_round):
    """Release 0.2.0 stored only `control`, for the server and for each device."""
    state = train_rounds(create_scaffold_federation(), 5, learning_rate=LEARNING_RATE).get_state()
    memories = {owner: {"control": memory["control"]} for owner, memory in state["learning"]["memories"].items()}
    memories[SERVER_KEY]["control"] += 5
    state["learning"]["memories"] = memories
    federation = create_scaffold_federation(devices_per_round=devices_per_round)
    federation.restore(state)
    assert compute_distance(train_with_errors(federation, range(6, 201), noise_ratio=0.01)) < 0.2


def test_local_momentum_converges_to_the_optimum():
    """Dividing the update by K eta alone would multiply the error of c_i by -3.1 in each round."""
    federation = train_rounds(create_scaffold_federation(momentum=0.9, local_steps=10), 160, learning_rate=0.002)
    assert compute_distance(federation) < 1e-3


def test_a_run_over_the_air_ends_near_its_loss_over_exact_sums():
    training = {"loss": "mse", "batch_size": "all", "learning_rate": LEARNING_RATE, "devices_per_round": 3}
    bench = {"backend": "symbol", "devices": DEVICE_COUNT, "max_power": 20, "mirrors": {"count": 4}}
    model = nn.Linear(FEATURE_COUNT, 1).double()
    arguments = {"model": model, "data": DATA, "algorithm": "scaffold", "training": training, "bench": bench}
    actual, expected = (airsum.run(scheme=kind, rounds=100, **arguments) for kind in ("mirror", "ideal"))
    assert actual.summary["final_loss"] < 1.05 * expected.summary["final_loss"]


def test_a_majority_vote_is_rejected_on_loading():
    with pytest.raises(InputError, match=r"training\.algorithm: Scaffold requires .* the mean.* the majority vote"):
        load_setup({"training": {"algorithm": "scaffold"}, "scheme": "majority_vote"})


def test_a_majority_vote_is_rejected_for_an_algorithm_that_is_imported_by_name():
    with pytest.raises(InputError, match="Scaffold requires a scheme that estimates the mean"):
        airsum.run(algorithm="hil.learning.algorithms:Scaffold", scheme="majority_vote", model="logistic", rounds=1)
