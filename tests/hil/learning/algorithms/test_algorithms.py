"""Compares each algorithm with a reference implementation, over exact sums."""

import copy
import pickle

import cloudpickle
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from hil.errors import InputError
from hil.experiments.configuration.experiment import load_setup
from hil.experiments.run import run
from hil.learning.algorithms import ALGORITHMS, Algorithm, FedProx
from hil.learning.batches import BatchSchedule
from hil.learning.settings import TrainingSettings
from tests.hil.learning.support import create_federation, flatten_weights, train_rounds

LEARNING_RATE, ROUND_COUNT, SHARD_SIZES = 0.1, 4, (7, 12, 12, 20)
BENCH = {"backend": "symbol", "devices": len(SHARD_SIZES)}
_generator = torch.Generator().manual_seed(0)
INPUTS = torch.randn(sum(SHARD_SIZES), 5, generator=_generator, dtype=torch.float64)
LABELS = (INPUTS[:, :3] + torch.linspace(-1, 1, len(INPUTS))[:, None] * torch.tensor([2, 0, -2])).argmax(1)
DATA = list(zip(INPUTS.split(SHARD_SIZES), LABELS.split(SHARD_SIZES), strict=True)), (INPUTS, LABELS)


def create_model():
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3)).double()


def compute_reference_weights(name, model, schedule: BatchSchedule):
    shared = flatten_weights(model)
    first_moment, second_moment, control = (torch.zeros_like(shared) for _ in range(3))
    controls = [torch.zeros_like(shared) for _ in SHARD_SIZES]

    def compute_gradient(weights, rows):
        nn.utils.vector_to_parameters(weights, model.parameters())
        loss = nn.functional.cross_entropy(model(INPUTS[rows]), LABELS[rows])
        return nn.utils.parameters_to_vector(torch.autograd.grad(loss, list(model.parameters())))

    for index in range(1, ROUND_COUNT + 1):
        federation = {
            int(sender): np.split(sample_indices, np.cumsum(cohort.batch_sizes)[:-1])
            for cohort in schedule.draw_cohorts(index)
            for sender, sample_indices in zip(cohort.senders, cohort.sample_indices, strict=True)
        }
        mean = torch.zeros_like(shared)
        for sender, batches in federation.items():
            local = shared
            for rows in [np.arange(SHARD_SIZES[sender]) + sum(SHARD_SIZES[:sender])] if name == "fedsgd" else batches:
                correction = {"fedprox": 0.01 * (local - shared), "scaffold": control - controls[sender]}.get(name, 0)
                local = local - LEARNING_RATE * (compute_gradient(local, rows) + correction)
            controls[sender] = controls[sender] - control + (shared - local) / (len(batches) * LEARNING_RATE)
            mean += SHARD_SIZES[sender] / sum(SHARD_SIZES[other] for other in federation) * (local - shared)
        control = sum(size * c for size, c in zip(SHARD_SIZES, controls, strict=True)) / sum(SHARD_SIZES)
        if name == "fedavgm":
            mean = first_moment = 0.9 * first_moment + mean
        elif name == "fedadam":
            first_moment, second_moment = 0.9 * first_moment + 0.1 * mean, 0.99 * second_moment + 0.01 * mean**2
            mean = 0.01 * first_moment / (second_moment.sqrt() + 1e-3)
        shared = shared + mean
    return shared


@pytest.mark.slow
@pytest.mark.parametrize("training", [{}, {"local_epochs": 2, "devices_per_round": 3}, {"device_dropout": 0.4}])
@pytest.mark.parametrize("name", ALGORITHMS)
def test_each_algorithm_matches_its_reference_implementation(name, training):
    federation = create_federation(create_model, DATA, len(SHARD_SIZES), algorithm=name, batch_size=5, **training)
    expected = compute_reference_weights(name, copy.deepcopy(federation.model), federation.schedule)
    torch.testing.assert_close(
        flatten_weights(train_rounds(federation, ROUND_COUNT).model), expected, rtol=0, atol=1e-12
    )


class RandomStateful(Algorithm):
    """Draws random numbers and writes to a memory in every method."""

    def local_step(self, model, batch, device):
        device.memory["steps"] = device.memory.get("steps", 0) + 1
        model.descend(model.gradient(model.loss(batch)) + torch.randn_like(model.weights) / device.memory["steps"])

    def message(self, update, device):
        total = update + device.memory["residual"]
        sent = total * (torch.rand_like(total) < 0.5)
        device.memory["residual"] = total - sent
        return sent

    def server_step(self, mean, server):
        server.memory["sum"] += mean * np.random.rand()  # noqa: NPY002
        return server.memory["sum"] / server.round


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [*ALGORITHMS, RandomStateful])
def test_each_algorithm_resumes_exactly_through_a_noisy_channel(tmp_path, monkeypatch, algorithm):
    monkeypatch.setattr("hil.reports.run.report.write_run_report", lambda *_: None)
    training = {"algorithm": algorithm, "learning_rate": LEARNING_RATE, "devices_per_round": 3, "local_epochs": 1}
    experiment = {"model": create_model, "data": {"name": DATA}, "training": training, "evaluate_every": 2}
    uninterrupted = run(experiment | {"rounds": 4}, BENCH, tmp_path / "uninterrupted")
    run(experiment | {"rounds": 2}, BENCH, tmp_path / "resumed")
    resumed = run(experiment | {"rounds": 4}, BENCH, tmp_path / "resumed", resume=True)
    assert list(resumed.rounds) == list(uninterrupted.rounds)
    torch.testing.assert_close(
        *(torch.load(tmp_path / name / "model.pt") for name in ("uninterrupted", "resumed")), rtol=0, atol=0
    )


def run_first_round(**training):
    from hil.experiments.training.loop import TrainingLoop

    experiment = {
        "model": create_model,
        "data": {"name": DATA},
        "training": training,
        "rounds": 1,
    }
    setup = load_setup(experiment | {"scheme": {"kind": "ideal", "packing": "real"}}, BENCH)
    with setup.bench.open(0) as link:
        return TrainingLoop(setup, link).run_round()


def test_scaffold_is_charged_for_its_control_variates_in_both_directions():
    baseline, scaffold = run_first_round(), run_first_round(algorithm="scaffold")
    assert (scaffold["channel_uses"], scaffold["time_units"]) == (
        2 * baseline["channel_uses"],
        2 * baseline["time_units"],
    )


@pytest.mark.parametrize("name", ["fedavgm", "fedadam"])
def test_a_server_optimizer_is_not_scored_as_aggregation_error(name):
    assert run_first_round(algorithm=name)["nmse_db"] == -300


def test_a_skipped_round_changes_no_state():
    skipping, baseline = (
        train_rounds(create_federation(create_model, DATA, 4, algorithm="scaffold"), 1) for _ in range(2)
    )
    skipping.train(2, LEARNING_RATE)
    assert torch.equal(
        *(flatten_weights(train_rounds(federation, 2, first_round=3).model) for federation in (skipping, baseline))
    )


@pytest.mark.parametrize("model", [create_model, "mlp"])
def test_clipping_scales_only_updates_above_clip_norm(model):
    unclipped = create_federation(model, DATA, 4, batch_size=2).train(1, LEARNING_RATE).updates.dense()
    norms = np.linalg.norm(unclipped, axis=1, keepdims=True)
    limit = float(np.median(norms))
    clipped = create_federation(model, DATA, 4, batch_size=2, clip_norm=limit).train(1, LEARNING_RATE).updates
    expected = unclipped * np.minimum(1, limit / norms)
    np.testing.assert_allclose(clipped.dense(), expected, atol=1e-6)
    np.testing.assert_allclose(clipped.mix(np.ones(4)), expected.sum(0), atol=1e-6)
    np.testing.assert_allclose(clipped.mean_squares(), (expected**2).mean(1), rtol=1e-4)


def test_downlink_noise_is_independent_per_device_and_absent_from_updates():
    initial_weights = []

    class WeightRecorder(Algorithm):
        def local_step(self, model, batch, device):
            initial_weights.append(model.weights)

    federation = create_federation("mlp", DATA, 4, algorithm=WeightRecorder, downlink_snr_db=10, local_steps=1)
    shared = flatten_weights(federation.model)
    assert not federation.train(1, LEARNING_RATE).updates.dense().any()
    noise = (torch.stack(initial_weights) - shared).numpy() / float(shared.square().mean().sqrt())
    np.testing.assert_allclose(np.cov(noise), 0.1 * np.eye(4), atol=0.015)
    assert torch.equal(flatten_weights(federation.model), shared)


def test_devices_drop_out_at_the_given_rate_and_at_least_one_remains():
    shards = np.arange(40).reshape(20, 2)
    counts = {
        rate: [
            len(BatchSchedule(shards, TrainingSettings(device_dropout=rate), 0, 1).draw_cohorts(i)[0].senders)
            for i in range(100)
        ]
        for rate in (0.3, 0.99)
    }
    assert np.mean(counts[0.3]) == pytest.approx(14, abs=0.7)
    assert min(counts[0.99]) == 1


@pytest.mark.slow
@given(st.lists(st.integers(2, 30), min_size=1, max_size=5), st.integers(2, 12), st.integers(1, 3), st.integers(1, 2))
def test_an_epoch_uses_each_of_a_devices_samples_once(sizes, batch_size, epochs, min_batch_size):
    shards = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    training = TrainingSettings(local_epochs=epochs, batch_size=batch_size)
    cohorts = BatchSchedule(shards, training, 0, min_batch_size).draw_cohorts(1)
    assert sorted(sender for cohort in cohorts for sender in cohort.senders) == list(range(len(sizes)))
    for cohort in cohorts:
        assert min_batch_size <= min(cohort.batch_sizes) <= max(cohort.batch_sizes) < batch_size + min_batch_size
        for sender, sample_indices in zip(cohort.senders, np.hstack(cohort.split_batches()), strict=True):
            assert np.sort(sample_indices.reshape(epochs, -1)).tolist() == [shards[sender].tolist()] * epochs


def test_object_settings_can_be_pickled_and_are_stored_by_name():
    training = {"algorithm": RandomStateful(), "loss": nn.MSELoss()}
    setup = load_setup({"model": create_model(), "data": {"name": DATA}, "training": training}, BENCH)
    stored = pickle.loads(cloudpickle.dumps(setup)).dump_settings()["experiment"]
    assert stored == setup.dump_settings()["experiment"]
    assert (stored["model"], stored["data"]["name"], stored["training"]["loss"]) == (
        "<Sequential>",
        "<tuple>",
        "<MSELoss>",
    )
    assert stored["training"]["algorithm"] == {"kind": "<RandomStateful>"}
    assert TrainingSettings(algorithm=FedProx(mu=2)).algorithm == {"kind": "fedprox", "mu": 2}


class AttributeState(Algorithm):
    def server_step(self, mean, server):
        self.velocity = mean


class TruncatedMessage(Algorithm):
    def message(self, update, device):
        return update[:3]


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ("fedprocs", r"training\.algorithm: .*did you mean fedprox"),
        ({"kind": "fedprox", "mu": -1}, r"training\.algorithm\.mu: "),
        ({"mu": 1}, r"training\.algorithm\.mu: unknown key"),
        (create_model, "subclass of"),
        (AttributeState, r"keep velocity in server\.memory.*test_algorithms\.py, line \d+: self\.velocity = mean"),
        (TruncatedMessage, "server_step must return a vector of 75 values"),
    ],
)
def test_an_invalid_algorithm_raises_a_specific_error(algorithm, message):
    with pytest.raises(InputError, match=message):
        run_first_round(algorithm=algorithm)
