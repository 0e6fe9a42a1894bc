"""End-to-end runs on a GPU, compared with the same runs on the CPU."""

import warnings
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import airsum
from hil.learning import round_updates
from hil.learning.algorithms import ALGORITHMS
from hil.resource_errors import OutOfMemoryError
from tests.cuda import requires_cuda, use_tf32_matmul
from tests.hil.learning.support import create_federation

pytestmark = requires_cuda

BENCH = {"backend": "symbol", "devices": 4, "mirrors": {"count": 2}}
MNIST_SETTINGS = {"data": {"name": "mnist-5k", "test_samples": 500}, "bench": BENCH}
GPU_SETTINGS = {"training.device": "cuda"}


class BatchNormCnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.MaxPool2d(2)),
            *(nn.Dropout(0.2), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(1152, 10)),
        )

    def forward(self, images):
        return self.layers(images)


class LstmClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(28, 32, batch_first=True), nn.Linear(32, 10)

    def forward(self, images):
        self.lstm.flatten_parameters()
        return self.head(self.lstm(images.squeeze(1))[0][:, -1])


class DropoutLstm(LstmClassifier):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(28, 32, 2, batch_first=True, dropout=0.2)


class TransformerClassifier(nn.Module):
    """Attends to 392 pairs of pixels. Fused attention may split a long sequence, and add the parts in any order."""

    def __init__(self, dropout=0.1, token_size=2):
        super().__init__()
        self.embedding, self.head = nn.Linear(token_size, 32), nn.Linear(32, 10)
        self.encoder = nn.TransformerEncoderLayer(32, 2, 64, dropout, batch_first=True)

    def forward(self, images):
        return self.head(
            self.encoder(self.embedding(images.flatten(1).unflatten(1, (-1, self.embedding.in_features)))).mean(1)
        )


def run_on_cpu_and_gpu(**keys):
    return airsum.run(**MNIST_SETTINGS | keys), airsum.run(**MNIST_SETTINGS | keys | GPU_SETTINGS)


@pytest.mark.parametrize("model", ["mlp", "cnn", "logistic", LstmClassifier, partial(TransformerClassifier, 0.0, 28)])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_ideal_scheme_trains_the_same_model_as_on_the_cpu(model, algorithm):
    cpu, gpu = run_on_cpu_and_gpu(model=model, algorithm=algorithm, scheme="ideal", rounds=3)
    torch.testing.assert_close(gpu.state_dict, cpu.state_dict, rtol=0, atol=2e-3, check_device=False)
    assert gpu.summary["final_accuracy"] == pytest.approx(cpu.summary["final_accuracy"], abs=0.01)


@pytest.mark.parametrize(
    "keys",
    [
        *({"scheme": kind} for kind in ("mirror", "truncated_inversion", "tdma", "majority_vote", "orthogonal")),
        {"bench": BENCH | {"antennas": 4}},
        {"bench": BENCH | {"antennas": 4}, "scheme": "zero_forcing"},
        {"bench": BENCH | {"backend": "waveform", "carrier_hz": 915e6}},
        {"training.clip_norm": 0.1, "training.momentum": 0.5, "training.weight_decay": 0.01},
        {"training.downlink_snr_db": 30},
        {"training.batch_size": "all", "training.devices_per_round": 3},
    ],
    ids=str,
)
def test_nmse_and_accuracy_match_the_cpu(keys):
    cpu, gpu = run_on_cpu_and_gpu(model="logistic", rounds=5, evaluate_every=1, **keys)
    assert gpu.table["nmse_db"].mean() == pytest.approx(cpu.table["nmse_db"].mean(), abs=1)
    assert gpu.summary["final_accuracy"] == pytest.approx(cpu.summary["final_accuracy"], abs=0.05)


@pytest.mark.parametrize("model", ["cnn", "resnet18", BatchNormCnn, DropoutLstm, TransformerClassifier])
@pytest.mark.parametrize("algorithm", ["fedavg", "scaffold"])
def test_resumed_run_matches_an_uninterrupted_run(model, algorithm, tmp_path):
    keys = MNIST_SETTINGS | GPU_SETTINGS | {"model": model, "algorithm": algorithm}
    uninterrupted = airsum.run(**keys, rounds=6)
    airsum.run(**keys, rounds=3, out=tmp_path / "run")
    resumed = airsum.run(**keys, rounds=6, out=tmp_path / "run", resume=True)
    torch.testing.assert_close(resumed.state_dict, uninterrupted.state_dict, rtol=0, atol=0)
    assert all(tensor.is_cpu for tensor in torch.load(tmp_path / "run" / "model.pt").values())


def test_updates_from_a_temporary_file_give_the_same_model(monkeypatch):
    in_memory = airsum.run(**MNIST_SETTINGS | GPU_SETTINGS, model="cnn", rounds=2)
    monkeypatch.setattr(round_updates, "MAX_RESIDENT_GPU_FRACTION", 0)
    torch.testing.assert_close(
        airsum.run(**MNIST_SETTINGS | GPU_SETTINGS, model="cnn", rounds=2).state_dict, in_memory.state_dict
    )


def test_the_workers_of_a_sweep_share_the_gpu():
    keys = MNIST_SETTINGS | GPU_SETTINGS | {"model": "cnn", "rounds": 3}
    sweep_result = airsum.sweep(**keys, grid={"scheme.kind": ["mirror", "ideal"]}, seeds=2, workers=2)
    single_run = airsum.run(**keys, scheme="ideal", seed=1)
    assert not sweep_result.failures
    assert (
        sweep_result.dataset["loss"].sel({"scheme.kind": "ideal", "seed": 1})[-1] == single_run.table["loss"].iloc[-1]
    )


def test_a_device_side_assertion_fails_only_its_own_run():
    def create_model(token_count):
        return nn.Sequential(nn.Embedding(token_count, 2), nn.Flatten())

    tokens = torch.arange(40)[:, None]
    models = [partial(create_model, token_count) for token_count in (20, 40)]
    sweep_result = airsum.sweep(
        data=((tokens, tokens[:, 0] % 2),) * 2,
        bench=BENCH,
        rounds=2,
        grid={"model": models},
        seeds=2,
        workers=1,
        **GPU_SETTINGS,
    )
    assert (sweep_result.dataset["status"] == 1).sum("seed").values.tolist() == [0, 2]
    assert all("the GPU failed" in str(failure) for failure in sweep_result.failures)


def test_workers_that_do_not_fit_on_the_gpu_together_still_finish_the_sweep():
    byte_count = int(0.6 * torch.cuda.mem_get_info()[0])

    def create_model():
        torch.empty(byte_count, dtype=torch.uint8, device="cuda")  # The allocator caches the block during the run.
        return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))

    sweep_result = airsum.sweep(**MNIST_SETTINGS | GPU_SETTINGS, model=create_model, rounds=50, seeds=4, workers=3)
    assert not sweep_result.failures
    assert (sweep_result.dataset["status"] == 1).all()


def test_a_model_that_does_not_fit_on_the_gpu_is_not_blamed_on_its_inputs():
    def create_model():
        return nn.Sequential(nn.ConstantPad2d(1_000_000, 0), nn.Linear(1, 10))

    with pytest.raises(OutOfMemoryError, match="CUDA out of memory"):
        airsum.run(**MNIST_SETTINGS | GPU_SETTINGS, model=create_model, rounds=1)


@pytest.mark.parametrize("model", ["mlp", "cnn", BatchNormCnn])
def test_tf32_does_not_change_the_trainer(model):
    with use_tf32_matmul():
        result = airsum.run(**MNIST_SETTINGS | GPU_SETTINGS, model=model, rounds=1)
    assert result.summary["trainer"]["name"] == "stacked"


def test_the_synchronizations_of_the_loop_trainer_do_not_grow_with_devices_or_steps():
    def count_synchronizations(size):
        federation = create_federation(
            BatchNormCnn, "mnist-5k", size, local_steps=size, optimizer="adam", device="cuda"
        )
        federation.train(1, 0.1)
        with warnings.catch_warnings(record=True, action="always") as records:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                federation.train(2, 0.1)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(record.message) for record in records)

    assert count_synchronizations(6) == count_synchronizations(2) > 0


def test_data_on_the_gpu_is_accepted():
    points = torch.randn(400, 5, generator=torch.Generator().manual_seed(0))
    labels = (points[:, 0] > points[:, 1]).long()
    keys = GPU_SETTINGS | {"model": "mlp", "rounds": 3, "bench": BENCH}
    from_gpu_data, from_cpu_data = (
        airsum.run(data=((points.to(device), labels.to(device)),) * 2, **keys) for device in ("cuda", "cpu")
    )
    torch.testing.assert_close(from_gpu_data.state_dict, from_cpu_data.state_dict, rtol=0, atol=0)


def test_mean_is_returned_on_the_torch_device_of_the_updates():
    rows = np.random.default_rng(0).normal(size=(4, 1000))
    with airsum.connect(BENCH, scheme="ideal") as air:
        mean = air.mean([{"w": torch.tensor(row, device="cuda")} for row in rows])
    torch.testing.assert_close(mean["w"], torch.tensor(rows.mean(axis=0), device="cuda"))
