import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from hil.errors import InputError
from hil.learning.federation import Federation
from hil.learning.randomness import use_deterministic_kernels
from hil.learning.settings import DataSettings, TrainingSettings


def create_federation(model="own:normalized", data=None, seed=0, **training) -> Federation:
    data = DataSettings(**{"name": "own:blobs"} | (data or {}))
    return Federation(model, data, TrainingSettings(**training), 6, seed, Path(__file__).parent)


def train_rounds(federation: Federation, round_count) -> Federation:
    for index in range(1, round_count + 1):
        contribution = federation.train(index, 0.1)
        federation.apply(contribution.updates.mix(contribution.weights), contribution)
    return federation


def test_a_users_model_learns_a_users_data_with_its_batch_norm_statistics():
    federation = train_rounds(create_federation(), 20)
    assert federation.evaluate()[0] > 0.9
    assert federation.model[0].running_mean.tolist() == pytest.approx([6, 6, 6, 5, 5, 5], abs=0.3)
    assert federation.model[0].num_batches_tracked == 60


def test_the_seed_determines_dropout_and_the_callers_generator_is_unchanged():
    initial = torch.get_rng_state()
    first, repeated, other_seed = (
        train_rounds(create_federation(seed=seed), 2).copy_model_state() for seed in (0, 0, 1)
    )
    assert torch.equal(initial, torch.get_rng_state())
    torch.testing.assert_close(first, repeated, rtol=0, atol=0)
    assert not torch.equal(first["1.weight"], other_seed["1.weight"])


@pytest.mark.parametrize("data", ["own:blobs", "mnist-5k"])
def test_random_draws_on_import_do_not_affect_the_first_run_in_a_process(data):
    sys.modules.pop("own", None)
    first, second = (
        train_rounds(create_federation("own:create_lazy_model", {"name": data}), 1).copy_model_state() for _ in range(2)
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_sampled_devices_change_and_are_weighted_by_their_data():
    all_weights = create_federation(data={"dirichlet_alpha": 0.5}).train(1, 0.1).weights
    federation = create_federation(data={"dirichlet_alpha": 0.5}, devices_per_round=3)
    contributions = [federation.train(index, 0.1) for index in range(1, 9)]
    assert all_weights.std() > 0.02
    assert {device for contribution in contributions for device in contribution.updates.senders} == set(range(6))
    for contribution in contributions:
        assert contribution.weights == pytest.approx(
            all_weights[contribution.updates.senders] / all_weights[contribution.updates.senders].sum()
        )


def test_the_server_step_scales_the_estimate():
    federation = create_federation("mlp", server_step=0.5)
    initial = federation.copy_model_state()["1.bias"]
    federation.apply(np.ones(federation.parameter_count), federation.train(1, 0.1))
    torch.testing.assert_close(federation.copy_model_state()["1.bias"], initial + 0.5)


@pytest.mark.parametrize("training", [{}, {"algorithm": "scaffold"}])
def test_a_non_finite_update_names_its_round_and_device(training):
    with pytest.raises(InputError, match="round 7: the update of device 0 is not finite"):
        create_federation("mlp", **training).train(7, 1e30)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "own:create_mismatched_model"}, r"model: it cannot take inputs of shape \(2, 6\)"),
        ({"model": "own:absent"}, "model: cannot import own:absent"),
        ({"model": "own:blobs"}, "model: it returned a tuple"),
        (
            {"model": "own:create_with_one_argument"},
            r"must take \(input_shape, classes\) or nothing, not \(num_classes\)",
        ),
        ({"model": "cnn"}, "model: cnn needs images"),
        ({"data": {"name": "own:create_mismatched_model"}}, r"data\.name: expected \(train, test\)"),
        ({"data": {"labels_per_device": 4}}, r"data\.labels_per_device"),
        ({"devices_per_round": 7}, r"training\.devices_per_round"),
        ({"device": "cuda:99"}, r"training\.device"),
    ],
)
def test_incompatible_settings_raise_an_error_that_names_the_key(arguments, message):
    with pytest.raises(InputError, match=message):
        create_federation(**arguments)


def test_a_gpus_kernels_are_deterministic_only_while_airsum_trains(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with use_deterministic_kernels(torch.device("cuda")):
        assert (torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark) == (True, False)
    assert (torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark) == (False, True)
