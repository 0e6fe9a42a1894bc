"""Helpers for the learning tests: a federation built from objects, and a reference loop in plain PyTorch."""

import copy
from pathlib import Path

import numpy as np
import torch
from torch import nn

from hil.learning.batches import Cohort
from hil.learning.federation import Federation
from hil.learning.settings import DataSettings, TrainingSettings


def create_federation(model, data, device_count=3, seed=0, data_keys=None, **training) -> Federation:
    data = DataSettings(name=data, **data_keys or {})
    return Federation(model, data, TrainingSettings(**training), device_count, seed, Path(__file__).parent)


def train_rounds(federation: Federation, round_count, first_round=1, learning_rate=0.1) -> Federation:
    """Train `federation` for `round_count` rounds over exact sums, and return it."""
    for index in range(first_round, first_round + round_count):
        contribution = federation.train(index, learning_rate)
        federation.apply(contribution.updates.mix(contribution.weights), contribution)
    return federation


def flatten_weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters() if parameter.requires_grad])


def get_untrained_tensors(model):
    frozen = {name: parameter for name, parameter in model.named_parameters() if not parameter.requires_grad}
    return dict(model.named_buffers()) | frozen


def run_reference_round(
    model,
    inputs,
    labels,
    cohorts: list[Cohort],
    loss=nn.functional.cross_entropy,
    mu=0.0,
    optimizer_class=torch.optim.SGD,
    **arguments,
):
    """Return each sender's update and buffers. All devices use one model, so its Python attributes carry over."""
    local_model, updates, buffers = copy.deepcopy(model).train(), [], []
    for cohort in cohorts:
        for sample_indices in cohort.sample_indices:
            local_model.load_state_dict(model.state_dict())
            optimizer = optimizer_class(local_model.parameters(), **arguments)
            for batch in np.split(sample_indices, np.cumsum(cohort.batch_sizes)[:-1]):
                optimizer.zero_grad()
                task_loss = loss(local_model(inputs[batch]), labels[batch])
                pairs = zip(local_model.parameters(), model.parameters(), strict=True)
                distance = sum((parameter - shared.detach()).square().sum() for parameter, shared in pairs)
                (task_loss + mu / 2 * distance if mu else task_loss).backward()
                optimizer.step()
            updates.append((flatten_weights(local_model) - flatten_weights(model)).cpu().numpy())
            buffers.append(
                {name: buffer.double().clone() for name, buffer in get_untrained_tensors(local_model).items()}
            )
    return np.array(updates), buffers
