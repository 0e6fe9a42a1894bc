"""FedAvg, FedProx and SCAFFOLD over exact sums, in airsum and in pfl: the models that they give, and their CPU time.

usage: python benchmarks/pfl_algorithms.py DATA_DIRECTORY

`pfl_loop.py` says how to install pfl. Twenty devices hold 200 MNIST images of one or two labels each, and take five
full-batch steps a round. Nothing is then random, so the same algorithm must give the same model.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from pfl_loop import train_with_pfl
from plain_loop import TrainingJob
from threadpoolctl import threadpool_limits
from torch.nn.utils import parameters_to_vector

from hil.learning.algorithms import Scaffold
from hil.learning.data import load_data
from hil.learning.federation import Federation
from hil.learning.settings import DataSettings, TrainingSettings

DEVICE_COUNT, SAMPLES_PER_DEVICE, ROUND_COUNT = 20, 200, 10


class ScaffoldWithPflSign(Scaffold):
    """pfl 0.6 adds the update to a device's control variate, where airsum subtracts it."""

    def message(self, update, device):
        message = super().message(-update, device)
        message[: len(update)] += 2 * update
        return message


ALGORITHMS = {  # In airsum, and in pfl.
    "FedAvg": ("fedavg", "fedavg"),
    "FedProx": ({"kind": "fedprox", "mu": 0.5},) * 2,
    "SCAFFOLD": ("scaffold", "scaffold"),
    "SCAFFOLD with pfl's sign": (ScaffoldWithPflSign, "scaffold"),
}


def compare_implementations(algorithms, data, seed):
    """Return the models' relative distance, airsum's and pfl's accuracies, and pfl's CPU time over airsum's."""
    inputs, labels = data.train.take(
        np.random.default_rng(seed).choice(len(data.train), DEVICE_COUNT * SAMPLES_PER_DEVICE, False)
    )
    inputs, shards = inputs[0], list(labels.argsort().split(SAMPLES_PER_DEVICE))
    test_inputs, test_labels = data.test.take(np.arange(len(data.test)))
    training, pfl_training = (
        TrainingSettings(algorithm=algorithm, batch_size="all", local_steps=5, learning_rate=0.02)
        for algorithm in algorithms
    )
    data_settings = DataSettings(name=([(inputs[shard], labels[shard]) for shard in shards], (inputs, labels)))
    federation, pfl_models = Federation("mlp", data_settings, training, DEVICE_COUNT, seed, Path()), []
    initial_vector = parameters_to_vector(federation.model.parameters()).detach()

    start = time.process_time()
    job = TrainingJob(federation.model, inputs, labels, shards, pfl_training)
    train_with_pfl(job, ROUND_COUNT, lambda _, model: pfl_models.append(model), noisy=False)
    middle = time.process_time()
    for index in range(1, ROUND_COUNT + 1):
        contribution = federation.train(index, training.learning_rate)
        federation.apply(contribution.updates.mix(contribution.weights), contribution)
    speedup = (middle - start) / (time.process_time() - middle)

    with torch.no_grad():
        models = federation.model, pfl_models[-1]
        airsum_vector, pfl_vector = (parameters_to_vector(model.parameters()) for model in models)
        accuracies = [float((model(test_inputs[0]).argmax(1) == test_labels).float().mean()) for model in models]
    return float((airsum_vector - pfl_vector).norm() / (airsum_vector - initial_vector).norm()), *accuracies, speedup


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the directory that contains MNIST/raw")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    threadpool_limits(1)
    data = load_data(DataSettings(name="mnist", root=arguments.data), 0, Path())
    print("| Algorithm | Largest distance of the models, over their change | Accuracy: airsum | pfl | Times as fast |")
    print("|---" * 5 + "|")
    for title, algorithms in ALGORITHMS.items():
        results = np.array([compare_implementations(algorithms, data, seed) for seed in range(arguments.seeds)])
        _, airsum_accuracy, pfl_accuracy, speedup = np.median(results, axis=0)
        print(f"| {title} | {results[:, 0].max():.1e} | {airsum_accuracy:.1%} | {pfl_accuracy:.1%} | {speedup:.2f} |")


if __name__ == "__main__":
    main()
