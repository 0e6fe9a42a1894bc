"""Compares both trainers with `torch.optim`, on generated models."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

from hil.learning import arrays, exchange, round_updates
from hil.learning.local import loop, selection
from hil.learning.local.stacked import gradients, operations, trainer
from hil.learning.local.stacked import linear as linear_layers
from hil.learning.model import evaluation
from hil.learning.model.builders import create_cnn, create_logistic, create_mlp, create_resnet18
from tests.cuda import parametrize_torch_device
from tests.hil.learning.local.support import (
    CLASS_COUNT,
    INPUTS,
    LABELS,
    TRAINING_SETTINGS,
    FunctionModule,
    assert_matches_reference,
)
from tests.hil.learning.support import create_federation, run_reference_round, train_rounds

WIDTH, CHANNEL_COUNT = 40, 4


def create_linear(**arguments):
    return nn.Linear(WIDTH, WIDTH, **arguments)


def create_conv(**arguments):
    return nn.Conv2d(CHANNEL_COUNT, CHANNEL_COUNT, 3, padding=1, **arguments)


def add_in_place(self, x):
    out = self.inner(x)
    out += x
    return F.relu(out, inplace=True)


IMAGE_LAYERS = {
    "conv": create_conv,
    "grouped": lambda: create_conv(groups=2, bias=False),
    "transposed": lambda: nn.ConvTranspose2d(CHANNEL_COUNT, CHANNEL_COUNT, 3, padding=1),
    "reflected": lambda: create_conv(padding_mode="reflect"),
    "batch norm": lambda: nn.BatchNorm2d(CHANNEL_COUNT),
    "group norm": lambda: nn.GroupNorm(2, CHANNEL_COUNT),
    "max pool": lambda: FunctionModule(lambda _, x: F.max_pool2d(x, 3, 1, 1)),
    "average pool": lambda: nn.AvgPool2d(3, 1, 1),
    "dropout2d": lambda: nn.Dropout2d(0.3),
    "dropout": lambda: nn.Dropout(0.2),
    "residual": lambda: FunctionModule(add_in_place, inner=create_conv()),
    "gate": lambda: FunctionModule(lambda _, x: x * torch.sigmoid(x.mean((2, 3), keepdim=True))),
    "frozen conv": lambda: create_conv().requires_grad_(False),
    "conv1d": lambda: FunctionModule(
        lambda self, x: self.inner(x.flatten(2)).view(x.shape), inner=nn.Conv1d(CHANNEL_COUNT, CHANNEL_COUNT, 1)
    ),
    "tokens": lambda: nn.Linear(6, 6),
}
FLAT_LAYERS = {
    "linear": create_linear,
    "no bias": lambda: create_linear(bias=False),
    "frozen": lambda: create_linear().requires_grad_(False),
    "tied": lambda: FunctionModule(lambda self, x: self.inner(torch.tanh(self.inner(x))), inner=create_linear()),
    "relu": lambda: FunctionModule(lambda _, x: F.relu(x)),
    "gelu": nn.GELU,
    "leaky": lambda: FunctionModule(lambda _, x: F.leaky_relu(x, 0.2)),
    "dropout": lambda: FunctionModule(lambda self, x: F.dropout(x, 0.4, training=self.training)),
    "only in training": lambda: FunctionModule(lambda self, x: 2 * x if self.training else x),
    "batch norm": lambda: nn.BatchNorm1d(WIDTH),
    "layer norm": lambda: nn.LayerNorm(WIDTH),
    "residual": lambda: FunctionModule(add_in_place, inner=create_linear()),
    "across the batch": lambda: FunctionModule(lambda _, x: x - x.mean(0) / len(x)),
    "scale": lambda: FunctionModule(lambda self, x: 1 - x * self.scale, scale=nn.Parameter(torch.rand(WIDTH))),
    "constant": lambda: FunctionModule(lambda _, x: x + torch.arange(WIDTH, device=x.device) / WIDTH),
    "halves": lambda: FunctionModule(lambda _, x: torch.cat([x[:, 20:].tanh(), x[:, :20]], dim=1)),
    "softmax": lambda: nn.Softmax(dim=1),
    "threshold": lambda: FunctionModule(lambda _, x: torch.where(x > 0.1, x, x / 2)),
}


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -gradient


def count_calls(self, x):
    self.call_count += self.training
    return x * (1 if self.call_count < 5 else 2)


def record_batch_size(self, x):
    self.batch_sizes.append(len(x) * self.training)
    return x * (1 if sum(self.batch_sizes) < 20 else 2)


def subtract_running_mean(self, x):
    if self.training:
        self.mean.mul_(0.5).add_(x.detach().mean(0))
    return x - self.mean


def add_mean_buffer(module):
    module.register_buffer("mean", torch.zeros(WIDTH))
    return module


def write_through_view(_, x):
    x = x * 1
    x[:, :5].mul_(2)
    return x


def limit_norm(self, x):
    self.inner.weight.data = self.inner.weight.data.renorm(2, 0, 0.5)
    return self.inner(x)


def create_hooked_layer(register):
    layer = create_linear()
    register(layer)
    return layer


UNTRACEABLE_LAYERS = {
    "branch": lambda: FunctionModule(lambda _, x: x if x[0, 0] > 0 else -x),
    "rare branch": lambda: FunctionModule(lambda _, x: x if float(x.detach().sum()) % 1 < 0.9 else -x),
    "mask index": lambda: FunctionModule(lambda _, x: x * x[x > -2].mean()),
    "comparison in place": lambda: FunctionModule(lambda _, x: x * x.detach().clone().gt_(0)),
    "counter": lambda: FunctionModule(count_calls, call_count=0),
    "history": lambda: FunctionModule(record_batch_size, batch_sizes=[]),
    "buffer": lambda: add_mean_buffer(FunctionModule(subtract_running_mean)),
    "frozen state": lambda: FunctionModule(
        subtract_running_mean, mean=nn.Parameter(torch.zeros(WIDTH), requires_grad=False)
    ),
    "cumulative batch norm": lambda: nn.BatchNorm1d(WIDTH, momentum=None),
    "noise": lambda: FunctionModule(lambda _, x: x + torch.randn(WIDTH, device=x.device)),
    "python rng": lambda: FunctionModule(lambda _, x: x if random.random() < 0.9 else -x),
    "numpy rng": lambda: FunctionModule(lambda _, x: x if np.random.rand() < 0.9 else -x),  # noqa: NPY002
    "custom gradient": lambda: FunctionModule(lambda _, x: ReverseGradient.apply(x)),
    "max norm": lambda: FunctionModule(limit_norm, inner=create_linear()),
    "view": lambda: FunctionModule(write_through_view),
    "forward hook": lambda: create_hooked_layer(
        lambda module: module.register_forward_hook(lambda _, __, output: 2 * output)
    ),
    "pre-hook": lambda: create_hooked_layer(
        lambda module: module.register_forward_pre_hook(lambda _, inputs: -inputs[0])
    ),
    "backward hook": lambda: create_hooked_layer(
        lambda module: module.register_full_backward_hook(lambda _, grad_inputs, __: (grad_inputs[0] / 2,))
    ),
}


def assemble_model(image_layers, flat_layers):
    image_modules = (
        [nn.Conv2d(2, CHANNEL_COUNT, 1), *(IMAGE_LAYERS[name]() for name in image_layers)] if image_layers else []
    )
    flatten = FunctionModule(lambda _, x: x.reshape(x.size(0), -1))
    flat_modules = [(FLAT_LAYERS | UNTRACEABLE_LAYERS)[name]() for name in flat_layers]
    input_layer = nn.Linear(36 * (CHANNEL_COUNT if image_layers else 2), WIDTH)
    return nn.Sequential(
        *image_modules, flatten, input_layer, nn.Tanh(), *flat_modules, nn.Linear(WIDTH, CLASS_COUNT)
    ).double()


def generate_layer_names(layers, max_size):
    return st.lists(st.sampled_from(list(layers)), max_size=max_size)


@pytest.mark.slow
@parametrize_torch_device
@settings(max_examples=60, deadline=None, derandomize=True)
@given(generate_layer_names(IMAGE_LAYERS, 3), generate_layer_names(FLAT_LAYERS, 4), TRAINING_SETTINGS)
def test_generated_models_are_stacked_and_match_the_reference(device, image_layers, flat_layers, training):
    federation = assert_matches_reference(lambda: assemble_model(image_layers, flat_layers), device=device, **training)
    assert federation.trainer["name"] == "stacked", federation.trainer
    with torch.no_grad():
        scores = federation.model.eval()(INPUTS.to(device)).cpu()
    expected = float((scores.argmax(1) == LABELS).double().mean()), float(F.cross_entropy(scores, LABELS))
    assert federation.evaluate()[:2] == pytest.approx(expected)


@pytest.mark.slow
@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    generate_layer_names(["linear", "no bias", "relu", "dropout"], 4),
    st.sampled_from([nn.Sigmoid(), nn.LogSoftmax(1)]),
    TRAINING_SETTINGS,
)
def test_perceptrons_match_the_reference_without_autograd(flat_layers, last_layer, training):
    federation = assert_matches_reference(lambda: assemble_model([], flat_layers).append(last_layer), **training)
    assert "perceptron" in federation.trainer["reason"]


@pytest.mark.parametrize(
    ("image_layers", "first_layer"), [([], "linear"), (["conv"], "softmax")], ids=["flat", "convolutional"]
)
def test_the_trial_accepts_rounding_that_batch_norm_amplifies(image_layers, first_layer):
    flat_layers = [first_layer, "softmax", "linear", "batch norm"]
    federation = assert_matches_reference(lambda: assemble_model(image_layers, flat_layers))
    assert federation.trainer["name"] == "stacked", federation.trainer


@pytest.mark.parametrize("batch_size", [2, 30], ids=["low-rank", "dense"])
def test_a_layer_without_a_gradient_keeps_its_weights(batch_size):
    layer = FunctionModule(lambda self, x: x + self.inner(x).detach(), inner=create_linear()).double()
    federation = assert_matches_reference(assemble_model([], []).insert(3, layer), batch_size=batch_size)
    assert federation.trainer["name"] == "stacked", federation.trainer


@pytest.mark.parametrize("mu", [0.0, 2.0])
@pytest.mark.parametrize("batch_size", [2, 30], ids=["low-rank", "dense"])
def test_weight_decay_skips_parameters_without_a_gradient_as_in_torch_optim(batch_size, mu):
    layer = FunctionModule(
        lambda self, x: x + self.detached(x).detach(), detached=create_linear(), unused=create_linear()
    ).double()
    federation = assert_matches_reference(
        assemble_model([], []).insert(3, layer), batch_size=batch_size, mu=mu, weight_decay=0.3, momentum=0.9
    )
    assert federation.trainer["name"] == "stacked", federation.trainer


def test_momentum_and_weight_decay_skip_a_layer_in_the_steps_that_do_not_call_it():
    layer = FunctionModule(lambda self, x: self.inner(x) if x[0, 0] > x[1, 0] else x, inner=create_linear()).double()
    federation = assert_matches_reference(assemble_model([], []).insert(3, layer), weight_decay=0.3, momentum=0.9)
    assert federation.trainer["name"] == "loop"


def expand_kernel(self, x):
    """Return a square matrix for the batch dimension, which an unbatched convolution takes as its channels."""
    return self.kernel.view(4, 4)[: len(x), : len(x)]


AMBIGUOUS_SHAPES = {
    "average pool of features": lambda _, x: F.avg_pool1d(x, 3, 1, 1),
    "max pool of features": lambda _, x: F.max_pool1d(x, 3, 1, 1),
    "adaptive pool of features": lambda _, x: x * F.adaptive_avg_pool1d(x, 1),
    "unbatched 2d pool": lambda _, x: F.max_pool2d(x.view(-1, 5, 8), 3, 1, 1).flatten(1),
    "unbatched conv1d": lambda self, x: F.conv1d(x, expand_kernel(self, x).unsqueeze(2)),
    "unbatched conv2d": lambda self, x: F.conv2d(x.view(-1, 5, 8), expand_kernel(self, x)[..., None, None]).flatten(1),
    "sum over no dimensions": lambda _, x: x * x.sum(dim=()) / 100,
    "mean over an axis": lambda _, x: x * x.mean(axis=1, keepdim=True),
    "sum of a scalar": lambda _, x: x * x.mean().sum(-1),
    "softmax of a scalar": lambda _, x: x * x.mean().softmax(-1),
    "vector as weight": lambda self, x: x * F.linear(x[:, :16], self.kernel).unsqueeze(1),
    "matrix as bias": lambda self, x: F.linear(x[:, :4], self.kernel.view(4, 4), x[:, 4:8]).repeat(1, 10),
}
"""Calls whose shapes would mean something else with the devices as an extra dimension."""


def create_gated_model(branch, initial_gate):
    gate, kernel = nn.Parameter(torch.tensor(initial_gate)), nn.Parameter(torch.linspace(-1, 1, 16))
    layer = FunctionModule(
        lambda self, x: x + self.gate * self.inner(branch(self, x)), gate=gate, kernel=kernel, inner=create_linear()
    )
    return assemble_model([], []).insert(3, layer.double())


@pytest.mark.slow
@pytest.mark.parametrize("name", AMBIGUOUS_SHAPES)
def test_calls_with_ambiguous_shapes_do_not_mix_the_stacked_devices(name):
    federation = assert_matches_reference(lambda: create_gated_model(AMBIGUOUS_SHAPES[name], 0.0))
    assert federation.trainer["name"] == "stacked", federation.trainer


@pytest.mark.parametrize("initial_gate", [0.0, 1e-6])
def test_the_trial_detects_a_wrong_operation_behind_a_near_zero_gate(monkeypatch, initial_gate):
    monkeypatch.setattr(operations, "is_stackable", lambda *_: True)
    model = create_gated_model(AMBIGUOUS_SHAPES["average pool of features"], initial_gate)
    nn.init.zeros_(model[3].inner.weight)
    federation = create_federation(model, ((INPUTS, LABELS),) * 2)
    assert "different updates in a trial" in federation.trainer["reason"]
    torch.testing.assert_close(federation.model.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_pruned_model_trains_only_its_unmasked_weights():
    model = assemble_model([], [])
    prune.l1_unstructured(model[1], "weight", 0.5)
    trained = train_rounds(create_federation(model, ((INPUTS, LABELS),) * 2, 5), 2).model
    assert torch.equal(trained[1].weight_orig != model[1].weight_orig, model[1].weight_mask.bool())


class Adapter(nn.Module):
    """A low-rank adapter that merges itself into a frozen matrix for scoring."""

    def __init__(self, merges):
        super().__init__()
        self.base, self.merges, self.merged = create_linear().requires_grad_(False), merges, False
        self.down, self.up = nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH, bias=False)

    def train(self, mode=True):
        if self.merges and self.merged == mode:
            self.base.weight.data += (-1 if mode else 1) * self.up.weight.data @ self.down.weight.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return self.base(x) if self.merged else self.base(x) + self.up(self.down(x))


@pytest.mark.parametrize("algorithm", ["fedavg", "scaffold"])
def test_layers_that_merge_in_eval_mode_give_the_losses_of_unmerged_layers(algorithm):
    def compute_losses(merges):
        def create_model():
            return assemble_model([], []).insert(3, Adapter(merges).double())

        federation = create_federation(
            create_model, ((INPUTS, LABELS),) * 2, 5, batch_size=4, algorithm={"kind": algorithm}
        )
        assert federation.trainer["name"] == ("stacked" if algorithm == "fedavg" else "loop")
        return [train_rounds(federation, 1, learning_rate=0.3).evaluate().loss for _ in range(4)]

    assert compute_losses(merges=True) == pytest.approx(compute_losses(merges=False), rel=1e-9)


@pytest.mark.parametrize("layer", ["dropout", "branch"])
def test_the_gpu_code_path_matches_the_reference_on_cpu_tensors(monkeypatch, layer):
    for module in (arrays, evaluation, exchange, gradients, linear_layers, loop, trainer):
        monkeypatch.setattr(module, "as_array", torch.Tensor.detach)
    monkeypatch.setattr(round_updates, "MAX_RESIDENT_BYTES", 20_000)
    federation = assert_matches_reference(lambda: assemble_model([], [layer]), weight_decay=0.1, momentum=0.5)
    assert federation.trainer["name"] == ("stacked" if layer == "dropout" else "loop")
    assert isinstance(federation.train(3, 0.1).updates.mix_on_device(np.ones(5)), torch.Tensor)


@pytest.mark.slow
@parametrize_torch_device
@pytest.mark.parametrize("layer", UNTRACEABLE_LAYERS)
@settings(max_examples=3, deadline=None, derandomize=True)
@given(generate_layer_names(FLAT_LAYERS, 2), TRAINING_SETTINGS)
def test_untraceable_models_use_the_loop_trainer_and_match_the_reference(device, layer, flat_layers, training):
    federation = assert_matches_reference(lambda: assemble_model([], [*flat_layers, layer]), device=device, **training)
    assert federation.trainer["name"] == "loop"
    assert "cannot be stacked" not in federation.trainer["reason"], (
        "expected a specific reason, not the generic fallback"
    )


@pytest.mark.parametrize(
    ("loss", "labels", "reference_loss"),
    [
        ("mse", INPUTS[:, 0, 0, :3], F.mse_loss),
        ("mae", INPUTS[:, 0, 0, :3], F.l1_loss),
        ("binary", (INPUTS[:, 0, 0, :3] > 0).double(), F.binary_cross_entropy_with_logits),
        (nn.CrossEntropyLoss(torch.tensor([1.0, 5, 2]).double(), label_smoothing=0.1), LABELS, None),
        (lambda scores, labels: F.cross_entropy(scores, labels, reduction="none").max(), LABELS, None),
    ],
)
def test_other_losses_are_stacked(loss, labels, reference_loss):
    federation = assert_matches_reference(
        lambda: assemble_model([], ["relu"]), labels, reference_loss or loss, loss=loss
    )
    assert federation.trainer["name"] == "stacked"


@pytest.mark.parametrize("build", [create_mlp, create_cnn, create_logistic])
def test_the_built_in_models_are_stacked(build):
    images = INPUTS.repeat(1, 1, 3, 3)
    federation = assert_matches_reference(lambda: build(images.shape[1:], CLASS_COUNT).double(), inputs=images)
    assert federation.trainer["name"] == "stacked"


@pytest.mark.parametrize("layer", ["dropout", "branch"])
def test_updates_are_the_same_in_small_groups_and_from_a_temporary_file(monkeypatch, layer):
    monkeypatch.setitem(trainer.MAX_GROUP_ELEMENTS, "cpu", 1)
    monkeypatch.setattr(selection, "MIN_GROUP_SIZE", 1)
    monkeypatch.setattr(round_updates, "MAX_RESIDENT_BYTES", 20_000)
    federation = assert_matches_reference(lambda: assemble_model([], ["batch norm", layer]), weight_decay=0.1)
    assert federation.train(3, 0.1).updates._offsets


TEMPERATURE = 1.0


def test_a_global_that_changes_during_the_run_takes_effect(monkeypatch):
    model = nn.Sequential(assemble_model([], []), FunctionModule(lambda _, x: x / TEMPERATURE))
    federation = create_federation(model, ((INPUTS, LABELS),) * 2)
    assert federation.trainer["name"] == "stacked"
    monkeypatch.setitem(globals(), "TEMPERATURE", 5.0)
    expected_updates, _ = run_reference_round(
        federation.model, INPUTS, LABELS, federation.schedule.draw_cohorts(1), lr=0.1
    )
    np.testing.assert_allclose(federation.train(1, 0.1).updates.dense(), expected_updates, atol=1e-9)


@pytest.mark.slow
def test_the_loop_trainer_is_selected_where_stacking_would_be_slower():
    data, model = ((INPUTS, LABELS),) * 2, assemble_model([], ["layer norm"])
    unequal = create_federation(model, data, 4, data_keys={"dirichlet_alpha": 0.3}, local_epochs=1)
    assert "too few devices" in unequal.trainer["reason"]
    assert "too large" in create_federation(assemble_model(["conv"], []), data, batch_size=60_000).trainer["reason"]
    decoder = nn.Sequential(nn.ConvTranspose2d(2, CLASS_COUNT, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten()).double()
    assert "transposed convolutions" in create_federation(decoder, data).trainer["reason"]


def test_state_outside_the_model_is_detected():
    calls = []
    model = nn.Sequential(assemble_model([], []), FunctionModule(lambda _, x: calls.append(1) or x))
    assert "state" in create_federation(model, ((INPUTS, LABELS),) * 2).trainer["reason"]


@parametrize_torch_device
@pytest.mark.parametrize("dropout", [nn.Dropout(0.25), nn.Dropout1d(0.25)], ids=["elements", "channels"])
def test_group_masks_are_independent_between_devices_and_depend_only_on_the_seed_and_round(
    monkeypatch, device, dropout
):
    monkeypatch.setattr(selection, "GROUP_MASK_DEVICE_TYPES", {device})
    model = FunctionModule(
        lambda self, x: self.dropout(self.weight.expand(len(x), -1, -1)).sum((1, 2)) * x[:, 0],
        weight=nn.Parameter(torch.ones(2000, 2)),
        dropout=dropout,
    )
    data = ((torch.ones(6, 1), torch.full((6,), -0.5)),) * 2
    first, second = (
        create_federation(model, data, loss="mae", batch_size=1, local_steps=1, device=device) for _ in "ab"
    )
    assert first.trainer["name"] == "stacked", first.trainer
    # The gradient of the weights is the mask.
    masks = -first.train(2, 1.0).updates.dense()
    assert set(masks.ravel().astype(float).round(3)) == {0, 1.333}
    assert (masks == 0).mean(axis=1) == pytest.approx(0.25, abs=0.04)
    assert abs(np.corrcoef(masks)[np.triu_indices(3, 1)]).max() < 0.1
    assert np.array_equal(masks[:, ::2], masks[:, 1::2]) == isinstance(dropout, nn.Dropout1d)
    assert not np.array_equal(-second.train(1, 1.0).updates.dense(), masks)
    assert np.array_equal(-second.train(2, 1.0).updates.dense(), masks)


def test_training_accuracy_is_that_of_each_batch_before_its_step():
    for layer in ("relu", "branch"):
        federation = create_federation(assemble_model([], [layer]), ((INPUTS, LABELS),) * 2, local_steps=1)
        (cohort,) = federation.schedule.draw_cohorts(1)
        expected = [
            float((federation.model(INPUTS[module]).argmax(1) == LABELS[module]).double().mean())
            for module in cohort.sample_indices
        ]
        assert federation.train(1, 0.1).training_scores == pytest.approx(expected)


def test_the_models_have_the_published_sizes():
    with torch.device("meta"):
        models = (
            create_mlp((1, 28, 28), 10),
            create_cnn((1, 28, 28), 10),
            create_logistic((1, 28, 28), 10),
            create_resnet18((3, 32, 32), 10),
        )
    sizes = [sum(parameter.numel() for parameter in model.parameters()) for model in models]
    assert sizes == [101_770, 21_840, 7850, 11_173_962]
