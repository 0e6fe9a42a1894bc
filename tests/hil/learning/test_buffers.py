"""Batch-norm statistics are averaged over the devices that arrive."""

import numpy as np
import pytest
import torch
from torch import nn

import airsum
from hil.link import Cost
from hil.schemes.base import Aggregate, Scheme
from tests.hil.learning.support import create_federation

OFFSETS = (1.0, 3.0, 1000.0)
"""The mean of each device's inputs."""
LABELS = torch.tensor([0, 1])
SHARDS = [(offset + torch.tensor([[-1.0], [1.0]]), LABELS) for offset in OFFSETS]
DATA = SHARDS, SHARDS[0]


def create_model():
    return nn.Sequential(nn.BatchNorm1d(1, momentum=1.0), nn.Linear(1, 2))


@pytest.mark.parametrize("optimizer", ["sgd", "adam"], ids=["stacked", "loop"])
@pytest.mark.parametrize(
    ("arriving_weight", "expected_mean"),
    [([1, 1, 0], 2.0), ([0.3, 0.1, 0], 1.5), ([1, 1, -3.5], 2.0), ([0, 0, 0], 0.0), ([1, 1, 1], 1004 / 3)],
)
def test_statistics_are_averaged_with_the_arriving_weights(monkeypatch, optimizer, arriving_weight, expected_mean):
    monkeypatch.setattr("hil.learning.local.loop.MAX_BLOCK_ELEMENTS", 1)  # One group for each device.
    federation = create_federation(create_model, DATA, batch_size="all", optimizer=optimizer)
    contribution = federation.train(1, 0.1)
    federation.apply(np.zeros(federation.parameter_count), contribution, np.array(arriving_weight, dtype=float))
    assert federation.model[0].running_mean.item() == pytest.approx(expected_mean)
    assert federation.model[0].num_batches_tracked == (3 if any(arriving_weight) else 0)
    assert contribution.buffer_byte_count == len(OFFSETS) * (4 + 4 + 8)


class LoseLastDevice(Scheme):
    def aggregate(self, updates, weights, link, rng):
        arriving_weight = np.array([1.0, 1.0, 0.0])
        return Aggregate(updates.mix(weights * arriving_weight), Cost(), 2, arriving_weight=arriving_weight)


def test_a_device_with_zero_arriving_weight_does_not_change_the_statistics():
    bench, training = {"backend": "symbol", "devices": len(OFFSETS)}, {"batch_size": "all"}
    result = airsum.run(model=create_model, data=DATA, scheme=LoseLastDevice, bench=bench, training=training, rounds=1)
    assert result.model[0].running_mean.item() == pytest.approx(2.0)
