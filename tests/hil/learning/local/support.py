"""Data and a comparison with `torch.optim`, for the tests of the trainers."""

import copy
from unittest import mock

import numpy as np
import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from hil.learning.federation import Federation
from hil.learning.local import selection
from hil.learning.randomness import derive_torch_seed, seed_generators
from tests.hil.learning.support import create_federation, get_untrained_tensors, run_reference_round, train_rounds

SHAPE, CLASS_COUNT = (2, 6, 6), 3
_generator = torch.Generator().manual_seed(0)
INPUTS = torch.randn(47, *SHAPE, generator=_generator, dtype=torch.float64)
LABELS = torch.randint(CLASS_COUNT, (47,), generator=_generator)


class FunctionModule(nn.Module):
    """A user's class, whose `forward` is `function(self, x)`."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def assert_matches_reference(
    model, labels=LABELS, reference_loss=F.cross_entropy, mu=0.0, inputs=INPUTS, **training
) -> Federation:
    """Compare round 2, so that the shared weights have changed since the trainer was selected."""
    training = {"batch_size": 4, "algorithm": {"kind": "fedprox", "mu": mu}} | training
    with mock.patch.object(selection, "GROUP_MASK_DEVICE_TYPES", set()):  # The reference draws for each device.
        federation = create_federation(model, ((inputs, labels),) * 2, 5, **training)
    train_rounds(federation, 1, learning_rate=0.01)
    shared, sgd = copy.deepcopy(federation.model), {key: training.get(key, 0) for key in ("momentum", "weight_decay")}
    inputs, labels = inputs.to(device := training.get("device", "cpu")), labels.to(device)
    with seed_generators(derive_torch_seed(0, "dropout", 2), torch.device(device)):
        expected_updates, buffers = run_reference_round(
            shared, inputs, labels, federation.schedule.draw_cohorts(2), reference_loss, mu, lr=0.02, **sgd
        )
    contribution = federation.train(2, 0.02)
    updates, weights = contribution.updates, np.array([0.2, -1.0, 3.0, 0.0, 1.0])
    np.testing.assert_allclose(updates.dense(), expected_updates, atol=1e-9)
    np.testing.assert_allclose(updates.mix(weights), weights @ expected_updates, atol=1e-9)
    np.testing.assert_allclose(updates.means(), expected_updates.mean(axis=1), atol=1e-11)
    np.testing.assert_allclose(updates.mean_squares(), np.mean(expected_updates**2, axis=1), rtol=1e-7)
    torch.testing.assert_close(federation.model.state_dict(), shared.state_dict(), rtol=0, atol=0)
    federation.apply(updates.mix(contribution.weights), contribution)
    for name, buffer in get_untrained_tensors(federation.model).items():
        mean = sum(weight * module[name] for weight, module in zip(contribution.weights, buffers, strict=True))
        torch.testing.assert_close(buffer.double(), mean if buffer.is_floating_point() else mean.round())
    return federation


TRAINING_SETTINGS = st.fixed_dictionaries(
    {
        "momentum": st.sampled_from([0.0, 0.9]),
        "weight_decay": st.sampled_from([0.0, 0.3]),
        "mu": st.sampled_from([0.0, 2.0]),
    },
    optional={"local_epochs": st.integers(1, 2), "local_steps": st.integers(1, 9)},
)
