"""Federated averaging in plain PyTorch: the baseline of the speed benchmarks."""

import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from hil.learning.data import load_data
from hil.learning.data.partition import partition_data
from hil.learning.federation import Federation
from hil.learning.settings import TrainingSettings
from hil.seeds import create_rng

NOISE_RMS = 1e-5
"""The baselines have no channel. They only add noise to the mean."""


@dataclass(frozen=True)
class TrainingJob:
    """The model, data and settings of an airsum run, with the data in memory as float tensors."""

    model: nn.Module
    inputs: torch.Tensor
    labels: torch.Tensor
    shards: list[torch.Tensor]
    training: TrainingSettings

    @classmethod
    def from_setup(cls, setup):
        experiment, device_count, seed = setup.experiment, setup.bench.devices, setup.experiment.seed
        model = Federation(experiment.model, experiment.data, experiment.training, device_count, seed, Path()).model
        data = load_data(experiment.data, seed, Path())
        shards = partition_data(data, device_count, experiment.data, create_rng(seed, "partition"))
        inputs, labels = data.train.view(np.arange(len(data.train)))
        device = experiment.training.device
        shards = [torch.from_numpy(shard).to(device) for shard in shards]
        return cls(model, inputs[0].to(device), labels.to(device), shards, experiment.training)

    def select_devices(self):
        cohort_size = self.training.devices_per_round
        return torch.randperm(len(self.shards))[:cohort_size].tolist() if cohort_size else range(len(self.shards))

    def draw_batches(self, device):
        shard, training = self.shards[device], self.training
        if not training.batch_size:
            return [shard] * training.local_steps
        if training.local_epochs:
            permutations = (
                shard[torch.randperm(len(shard), device=shard.device)] for _ in range(training.local_epochs)
            )
            return [batch for permutation in permutations for batch in permutation.split(training.batch_size)]
        shape = training.local_steps, training.batch_size
        return shard[torch.randint(len(shard), shape, device=shard.device)].unbind()


def train_with_plain_loop(job, round_count, after_round):
    """Train the devices sequentially with one local model. `after_round` gets the round number and the model."""
    model, local_model = copy.deepcopy(job.model), copy.deepcopy(job.model).train()
    optimizer = torch.optim.SGD(local_model.parameters(), lr=job.training.learning_rate)
    for index in range(1, round_count + 1):
        mean_update = [torch.zeros_like(parameter) for parameter in model.parameters()]
        device_indices = job.select_devices()
        for device in device_indices:
            local_model.load_state_dict(model.state_dict())
            for batch in job.draw_batches(device):
                optimizer.zero_grad()
                nn.functional.cross_entropy(local_model(job.inputs[batch]), job.labels[batch]).backward()
                optimizer.step()
            with torch.no_grad():
                for mean, local_parameter, global_parameter in zip(
                    mean_update, local_model.parameters(), model.parameters(), strict=True
                ):
                    mean.add_(local_parameter - global_parameter, alpha=1 / len(device_indices))
        with torch.no_grad():
            for parameter, mean in zip(model.parameters(), mean_update, strict=True):
                parameter.add_(mean).add_(torch.randn_like(mean), alpha=NOISE_RMS)
        after_round(index, model)
