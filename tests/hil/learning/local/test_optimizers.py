"""Compares `training.optimizer` with a plain PyTorch loop, and tests the validation of its keys."""

import copy
import json
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim

from hil.errors import InputError
from hil.experiments.configuration.experiment import load_setup
from hil.experiments.run import run
from hil.learning.algorithms import Algorithm
from tests.hil.learning.support import create_federation, flatten_weights, run_reference_round, train_rounds

BENCH = {"backend": "symbol", "devices": 3}
INPUTS = torch.randn(30, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
LABELS = INPUTS[:, :3].argmax(1)
DATA = ((INPUTS, LABELS),) * 2


def create_model():
    """Return a model with a frozen layer and a parameter without a gradient, which weight decay must not change."""
    model = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 3))
    model.unused = nn.Parameter(torch.ones(2))
    return model.double()


class SignDescent(optim.Optimizer):
    """A user's class that takes neither `weight_decay` nor a closure."""

    def __init__(self, params, lr, gain=1.0):
        super().__init__(params, {"lr": lr * gain})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter -= group["lr"] * parameter.grad.sign()


@pytest.mark.slow
@pytest.mark.parametrize("mu", [0.0, 2.0])
@pytest.mark.parametrize(
    ("training", "reference"),
    [
        ({"optimizer": "adam"}, optim.Adam),
        ({"optimizer": "adam", "weight_decay": 0.1}, partial(optim.Adam, weight_decay=0.1)),
        (
            {"optimizer": {"kind": "adam", "betas": [0, 0.9], "eps": 0.1}},
            partial(optim.Adam, betas=(0.0, 0.9), eps=0.1),
        ),
        ({"optimizer": "adamw"}, optim.AdamW),
        ({"optimizer": "adamw", "weight_decay": 0}, partial(optim.AdamW, weight_decay=0)),
        ({"optimizer": {"kind": "adamw", "weight_decay": 0.5}}, partial(optim.AdamW, weight_decay=0.5)),
        ({"optimizer": {"nesterov": True}, "momentum": 0.9}, partial(optim.SGD, momentum=0.9, nesterov=True)),
        ({"optimizer": "torch.optim:RMSprop", "momentum": 0.5}, partial(optim.RMSprop, momentum=0.5)),
        ({"optimizer": partial(optim.Adagrad, lr_decay=0.5)}, partial(optim.Adagrad, lr_decay=0.5)),
        ({"optimizer": {"kind": SignDescent, "gain": 2.0}, "weight_decay": 0}, partial(SignDescent, gain=2.0)),
    ],
)
def test_updates_equal_those_of_a_plain_loop_with_a_new_optimizer_in_each_round(training, reference, mu):
    federation = train_rounds(
        create_federation(create_model, DATA, algorithm={"kind": "fedprox", "mu": mu}, **training), 1
    )
    cohorts = federation.schedule.draw_cohorts(2)
    expected, _ = run_reference_round(
        federation.model, INPUTS, LABELS, cohorts, mu=mu, optimizer_class=reference, lr=0.02
    )
    np.testing.assert_allclose(federation.train(2, 0.02).updates.dense(), expected, atol=1e-12)
    assert all(parameter.grad is None for parameter in federation.model.parameters())


@pytest.mark.parametrize(
    ("optimizer_class", "model", "inputs"),
    [
        (partial(optim.LBFGS, max_iter=3), nn.Linear(5, 3), INPUTS),
        (optim.SparseAdam, nn.EmbeddingBag(9, 3, sparse=True), (INPUTS.abs() * 3).long().clamp(max=8)),
    ],
)
def test_optimizers_get_a_closure_or_sparse_gradients_if_they_need_them(optimizer_class, model, inputs):
    data = ((inputs, LABELS),) * 2
    federation = create_federation(model.double(), data, 1, optimizer=optimizer_class, batch_size="all", local_steps=2)
    reference = copy.deepcopy(federation.model)
    optimizer = optimizer_class(reference.parameters(), lr=0.1)

    def backpropagate():
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(reference(inputs), LABELS)
        loss.backward()
        return loss

    for _ in range(2):
        optimizer.step(backpropagate)
    torch.testing.assert_close(flatten_weights(train_rounds(federation, 1).model), flatten_weights(reference))


class CustomStep(Algorithm):
    def local_step(self, model, batch, device):
        model.descend(model.gradient(model.loss(batch)))


def test_descend_in_a_users_algorithm_uses_the_optimizer():
    actual, expected = (
        create_federation(create_model, DATA, optimizer="adam", algorithm=kind) for kind in (CustomStep, "fedavg")
    )
    torch.testing.assert_close(
        flatten_weights(train_rounds(actual, 2).model), flatten_weights(train_rounds(expected, 2).model)
    )


def test_a_run_with_an_optimizer_class_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr("hil.reports.run.report.write_run_report", lambda *_: None)
    training = {"optimizer": partial(optim.AdamW, betas=(0.5, 0.9))}
    experiment = {"model": create_model, "data": {"name": DATA}, "training": training}
    run(experiment | {"rounds": 3}, BENCH, tmp_path / "uninterrupted")
    run(experiment | {"rounds": 1}, BENCH, tmp_path / "resumed")
    run(experiment | {"rounds": 3}, BENCH, tmp_path / "resumed", resume=True)
    actual, expected = (torch.load(tmp_path / name / "model.pt") for name in ("resumed", "uninterrupted"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", {"kind": "adam", "betas": [0.5, 0.9], "lr": 0.3}])
def test_stored_settings_load_as_the_same_settings(optimizer):
    setup = load_setup({"training": {"optimizer": optimizer}}, BENCH)
    stored = json.loads(json.dumps(setup.dump_settings()["experiment"]))
    assert load_setup(stored, BENCH).experiment.training == setup.experiment.training


@pytest.mark.parametrize(
    ("training", "message"),
    [
        ({"optimizer": "adamm"}, r"training\.optimizer: .*did you mean adam"),
        ({"optimizer": {"kind": "adam", "beta": 0.9}}, r"training\.optimizer\.beta: unknown key; did you mean betas"),
        ({"optimizer": {"kind": "adam", "betas": [0.9, 1]}}, r"training\.optimizer\.betas\.1: "),
        ({"optimizer": "adam", "momentum": 0.9}, r"adam has no momentum; set optimizer\.betas"),
        ({"optimizer": {"kind": "adam", "lr": 1}, "learning_rate": 2}, r"learning_rate is 2 but optimizer\.lr is 1"),
        ({"optimizer": SignDescent([torch.ones(1)], 0.1)}, "not an instance of SignDescent"),
        ({"optimizer": "adam", "algorithm": "scaffold"}, "Scaffold requires sgd"),
    ],
)
def test_invalid_settings_are_rejected_on_loading(training, message):
    with pytest.raises(InputError, match=message):
        load_setup({"training": training}, BENCH)


@pytest.mark.parametrize(
    ("training", "message"),
    [
        ({"optimizer": "torch.nn:Linear"}, r"Linear is not a subclass of torch\.optim\.Optimizer"),
        ({"optimizer": SignDescent, "momentum": 0.9}, "unexpected keyword argument 'momentum'"),
        ({"optimizer": SignDescent, "weight_decay": 0.1}, "unexpected keyword argument 'weight_decay'"),
        ({"optimizer": optim.SparseAdam}, "does not support dense gradients"),
        ({"optimizer": "adam", "algorithm": "hil.learning.algorithms:Scaffold"}, "Scaffold requires sgd"),
    ],
)
def test_an_unsuitable_class_is_rejected_before_the_first_round(training, message):
    with pytest.raises(InputError, match=rf"training\.optimizer: .*{message}"):
        create_federation(create_model, DATA, **training)
