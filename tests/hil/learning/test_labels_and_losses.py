"""Labels and losses have PyTorch's semantics, and PyTorch computes the expected values."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset, default_collate

import airsum
from hil.errors import InputError
from hil.learning.tasks import Task
from tests.hil.learning.support import create_federation, run_reference_round, train_rounds

_generator = torch.Generator().manual_seed(0)
LABELS = torch.arange(60) % 3
POINTS = 2 * torch.eye(3)[LABELS] + torch.randn(60, 3, generator=_generator)
MASKS = torch.randint(3, (12, 4, 4), generator=_generator)
IMAGES = functional.one_hot(MASKS).movedim(3, 1) + torch.randn(12, 3, 4, 4, generator=_generator)
TOKENS = torch.randint(1, 7, (30, 5), generator=_generator)


def replace_labels(labels, marker):
    """Return `labels` with `marker` at a random 60% of the entries."""
    return labels.masked_fill(torch.rand(labels.shape, generator=torch.Generator().manual_seed(1)) < 0.6, marker)


def compute_accuracy(predictions, labels, marker=-100):
    return (predictions == labels)[labels != marker].double().mean().item()


@pytest.mark.parametrize(
    ("marker", "loss"),
    [
        (-100, "cross_entropy"),
        (-100, nn.CrossEntropyLoss()),
        (-1, nn.CrossEntropyLoss(ignore_index=-1)),
        (255, nn.CrossEntropyLoss(ignore_index=255)),
        (255, partial(functional.cross_entropy, ignore_index=255)),
        (0, nn.CrossEntropyLoss(ignore_index=0)),
    ],
)
@pytest.mark.parametrize(
    ("layer", "inputs", "labels"), [(nn.Linear, POINTS, LABELS), (partial(nn.Conv2d, kernel_size=1), IMAGES, MASKS)]
)
def test_an_ignored_label_is_not_a_class_and_is_not_scored(marker, loss, layer, inputs, labels):
    labels, expected_loss = replace_labels(labels, marker), nn.CrossEntropyLoss(ignore_index=marker)
    federation = create_federation(
        lambda shape, classes: layer(3, classes), ((inputs, labels),) * 2, loss=loss, batch_size=2
    )
    scores = federation.model(inputs)
    assert scores.shape[1] == 3
    expected = compute_accuracy(scores.argmax(1), labels, marker), expected_loss(scores, labels).item()
    assert federation.evaluate()[:2] == pytest.approx(expected)
    updates, _ = run_reference_round(
        federation.model, inputs, labels, federation.schedule.draw_cohorts(1), expected_loss, lr=0.1
    )
    np.testing.assert_allclose(federation.train(1, 0.1).updates.dense(), updates, atol=1e-6)


@pytest.mark.parametrize(("trainer", "training"), [("stacked", {}), ("loop", {"optimizer": "adam"})])
def test_the_training_accuracy_excludes_ignored_labels(trainer, training):
    model = nn.Linear(3, 3, bias=False)
    model.weight.data = torch.eye(3)
    data = (torch.eye(3)[LABELS], replace_labels(LABELS, -100))
    federation = create_federation(model, (data, data), batch_size=1, local_epochs=1, **training)
    assert federation.trainer["name"] == trainer
    assert federation.train(1, 0.01).training_scores.tolist() == [1, 1, 1]


def test_a_test_batch_without_labels_has_no_weight():
    test = POINTS.repeat(10, 1), torch.cat([torch.full((540,), -100), LABELS])
    actual, expected = (
        create_federation("mlp", ((POINTS, LABELS), test_set)).evaluate() for test_set in (test, (POINTS, LABELS))
    )
    assert actual[:2] == pytest.approx(expected[:2])


def test_padded_labels_get_the_ignore_index_of_the_loss():
    sequences = [row[: 2 + index % 4] for index, row in enumerate(TOKENS)]
    data = (sequences, [row % 3 for row in sequences])
    model, tokens = nn.Embedding(7, 3), torch.cat(sequences)
    actual = create_federation(model, (data, data), loss=nn.CrossEntropyLoss(ignore_index=-1)).evaluate().loss
    assert actual == pytest.approx(functional.cross_entropy(model(tokens), tokens % 3).item())


def test_labels_per_device_never_draws_the_ignored_label():
    labels = replace_labels(LABELS, -100)
    federation = create_federation("logistic", ((POINTS, labels),) * 2, 12, data_keys={"labels_per_device": 1})
    assert (labels[federation.schedule.draw_cohorts(1)[0].sample_indices] >= 0).all()


def test_a_custom_loss_receives_unchanged_labels_and_minus_one_is_not_scored():
    labels = replace_labels(LABELS, -1)
    federation = create_federation(
        "logistic", ((POINTS, labels),) * 2, loss=lambda scores, y: functional.cross_entropy(scores, y, ignore_index=-1)
    )
    assert federation.evaluate().accuracy == pytest.approx(
        compute_accuracy(federation.model(POINTS).argmax(1), labels, -1)
    )


@pytest.mark.parametrize("marker", [-1, 255])
@pytest.mark.parametrize(("inputs", "labels"), [(POINTS, LABELS), (IMAGES, MASKS)])
def test_a_marker_that_the_loss_does_not_ignore_raises_an_ambiguity_error(marker, inputs, labels):
    with pytest.raises(InputError, match=rf"^data\.name: the label {marker} may mark unlabelled entries or be a class"):
        create_federation("logistic", ((inputs, replace_labels(labels, marker)),) * 2)


@pytest.mark.parametrize("loss", ["binary", nn.BCEWithLogitsLoss()])
@pytest.mark.parametrize(("negative", "positive"), [(0, 255), (-1, 1), (0.1, 0.9), (False, True)])
def test_binary_masks_are_read_as_probabilities(loss, negative, positive):
    masks, model = torch.where(MASKS[:, None] > 0, positive, negative), nn.Conv2d(3, 1, 1)
    expected = functional.binary_cross_entropy_with_logits(model(IMAGES), masks.float().clamp(0, 1))
    assert create_federation(model, ((IMAGES, masks),) * 2, loss=loss).evaluate().loss == pytest.approx(expected.item())


@pytest.mark.parametrize("loss", ["binary", nn.BCEWithLogitsLoss()])
@pytest.mark.parametrize("labels", [MASKS - 1, replace_labels(MASKS % 2, 255), MASKS * 0.7, MASKS % 2 - 1, MASKS * 1j])
def test_binary_labels_outside_0_to_1_are_rejected(loss, labels):
    with pytest.raises(InputError, match="labels from 0 to 1"):
        create_federation(nn.Conv2d(3, 1, 1), ((IMAGES, labels),) * 2, loss=loss)


@pytest.mark.parametrize("labels", [[b"c", b"a", b"\xc3\xa9"] * 20, np.array([b"c", b"a", b"\xc3\xa9"] * 20)])
def test_bytes_labels_are_decoded_as_strings(labels):
    actual = create_federation("logistic", ((POINTS, labels),) * 2)
    assert actual.label_names == ("a", "c", "é")
    assert actual.evaluate() == create_federation("logistic", ((POINTS, [1, 0, 2] * 20),) * 2).evaluate()


def test_soft_labels_from_a_collate_fn_train_with_cross_entropy():
    def collate(samples):
        inputs, labels = default_collate(samples)
        return inputs, 0.7 * functional.one_hot(labels, 3) + 0.1

    loader, model = DataLoader(TensorDataset(POINTS, LABELS), 7, collate_fn=collate), nn.Linear(3, 3)
    scores = model(POINTS)
    expected_loss = functional.cross_entropy(scores, LABELS, label_smoothing=0.3).item()
    actual = create_federation(model, (loader, loader)).evaluate()[:2]
    assert actual == pytest.approx((compute_accuracy(scores.argmax(1), LABELS), expected_loss))


SIGNALS = torch.complex(POINTS[:, :2], POINTS[:, 1:])


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "exponent"), [("mse", 2), ("mae", 1)])
@pytest.mark.parametrize("model", ["logistic", nn.Linear(2, 2, dtype=torch.cfloat)])
def test_the_loss_includes_the_real_and_imaginary_parts_of_targets(model, loss, exponent):
    targets = (1 + 2j) * SIGNALS
    federation = create_federation(model, ((SIGNALS, targets),) * 2, loss=loss)
    outputs = federation.model(SIGNALS)
    outputs = outputs if outputs.is_complex() else torch.view_as_complex(outputs.view(-1, 2, 2))
    initial_loss = federation.evaluate().loss
    assert initial_loss == pytest.approx((outputs - targets).abs().pow(exponent).mean().item())
    assert train_rounds(federation, 25).evaluate().loss < 0.2 * initial_loss


@pytest.mark.parametrize("loss", ["mse", nn.MSELoss()])
def test_one_real_output_for_a_complex_target_is_rejected(loss):
    with pytest.raises(InputError, match="a complex output, or its real and imaginary part"):
        create_federation(nn.Linear(3, 1), ((POINTS, SIGNALS[:, 0].tolist()),) * 2, loss=loss)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "shape"), [("mlp", (4,)), ("cnn", (16, 16)), ("cnn", (2, 16, 16))])
def test_built_in_models_use_the_imaginary_part_of_inputs(model, shape):
    signals = 1j * (LABELS[:12] % 2 * 2 - 1).view(-1, *[1] * len(shape)).expand(-1, *shape)
    assert train_rounds(create_federation(model, ((signals, LABELS[:12] % 2),) * 2, 2), 10).evaluate().accuracy == 1


def test_the_error_for_complex_inputs_to_a_real_model_suggests_view_as_real():
    with pytest.raises(InputError, match="view_as_real"):
        create_federation(nn.Linear(2, 3), ((SIGNALS, LABELS),) * 2)


class FunctionModule(nn.Module):
    """`forward` returns `function(layer, inputs)`."""

    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, inputs):
        return self.function(self.layer, inputs)


@pytest.mark.parametrize("loss", ["cross_entropy", nn.CrossEntropyLoss()])
def test_masks_may_have_a_channel_and_the_scores_may_be_named_out(loss):
    layer = nn.Conv2d(3, 3, 1)
    model = FunctionModule(layer, lambda layer, images: {"aux": images, "out": layer(images)})
    actual = create_federation(model, ((IMAGES, MASKS[:, None]),) * 2, loss=loss).evaluate()[:2]
    scores = layer(IMAGES)
    assert actual == pytest.approx(
        (compute_accuracy(scores.argmax(1), MASKS), functional.cross_entropy(scores, MASKS).item())
    )


def test_a_custom_loss_receives_a_dict_without_logits():
    model = FunctionModule(nn.Linear(3, 3), lambda layer, points: {"a": layer(points), "b": points})
    federation = create_federation(
        model, ((POINTS, LABELS),) * 2, loss=lambda outputs, _: (outputs["a"] - outputs["b"]).square().mean()
    )
    assert train_rounds(federation, 20).evaluate()[:2] == (None, pytest.approx(0, abs=0.05))


@pytest.mark.parametrize("loss", ["cross_entropy", nn.CrossEntropyLoss()])
@pytest.mark.parametrize(
    ("model", "inputs", "labels", "class_axis"),
    [
        (nn.Conv2d(3, 4, 1), IMAGES, MASKS, 1),
        (FunctionModule(nn.Conv2d(3, 4, 1), lambda layer, images: layer(images).movedim(1, 3)), IMAGES, MASKS, 3),
        (nn.Embedding(7, 5), TOKENS, TOKENS % 5, 2),
        (
            FunctionModule(nn.Embedding(7, 5), lambda layer, tokens: layer(tokens).mT.contiguous()),
            TOKENS,
            TOKENS % 5,
            1,
        ),
    ],
)
def test_the_class_axis_is_found_when_all_axes_have_one_size(model, inputs, labels, class_axis, loss):
    expected = functional.cross_entropy(model(inputs).movedim(class_axis, 1), labels).item()
    assert create_federation(model, ((inputs, labels),) * 2, loss=loss).evaluate().loss == pytest.approx(expected)


def test_an_undetermined_class_axis_raises_an_ambiguity_error():
    model = nn.Sequential(nn.Linear(5, 25), nn.Unflatten(1, (5, 5)))
    with pytest.raises(InputError, match="on axis 1 or on the last axis"):
        create_federation(model, ((TOKENS, TOKENS % 5),) * 2)


class Tagger(nn.Embedding):
    def __init__(self, shift, pack_outputs, **loss_arguments):
        super().__init__(7, 7)
        self.shift, self.pack_outputs, self.loss_arguments = shift, pack_outputs, loss_arguments

    def forward(self, input_ids, targets=None):
        logits = super().forward(input_ids)
        scores = logits[:, : logits.shape[1] - self.shift].mT
        loss = functional.cross_entropy(scores, targets[:, self.shift :], **self.loss_arguments)
        return self.pack_outputs(loss, logits)


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize(
    ("pack_outputs", "loss_arguments"),
    [
        (lambda loss, logits: SimpleNamespace(loss=loss, logits=logits), {}),
        (lambda loss, logits: {"loss": loss, "logits": logits}, {"label_smoothing": 0.1}),
        (lambda loss, logits: (loss, logits), {"ignore_index": 0}),
        (lambda loss, logits: (logits, loss), {"ignore_index": -1}),
    ],
)
def test_a_models_own_loss_is_used_and_the_accuracy_follows_it(shift, pack_outputs, loss_arguments):
    marker = loss_arguments.get("ignore_index", -100)
    labels = torch.cat([TOKENS[:, :4], torch.full((30, 1), marker)], 1)
    model = Tagger(shift, pack_outputs, **loss_arguments)
    scores, targets = model.weight[TOKENS[:, : 5 - shift]].mT, labels[:, shift:]
    expected = compute_accuracy(scores.argmax(1), targets, marker)
    expected_loss = functional.cross_entropy(scores, targets, **loss_arguments).item()
    assert create_federation(model, ((TOKENS, labels),) * 2).evaluate()[:2] == pytest.approx((expected, expected_loss))


def test_a_model_may_return_only_its_regression_loss():
    class Regressor(nn.Linear):
        def forward(self, points, labels):
            return (super().forward(points)[:, 0] - labels).square().mean()

    federation = train_rounds(create_federation(Regressor(3, 1), ((POINTS, 0.5 * POINTS[:, 0]),) * 2), 20)
    assert federation.evaluate()[:2] == (None, pytest.approx(0, abs=0.01))


def test_a_model_that_returns_no_loss_does_not_get_optional_labels():
    class LabelLeakingModel(nn.Linear):
        def forward(self, points, labels=None):
            return super().forward(points) if labels is None else functional.one_hot(labels, 3).float()

    expected = create_federation(lambda: nn.Linear(3, 3), ((POINTS, LABELS),) * 2).evaluate()
    assert create_federation(lambda: LabelLeakingModel(3, 3), ((POINTS, LABELS),) * 2).evaluate() == expected


def test_an_input_may_fill_a_parameter_named_labels():
    class Conditional(nn.Linear):
        def forward(self, points, labels):
            return super().forward(points) + labels[:, None]

    model, conditions = Conditional(3, 3), POINTS[:, 0]
    actual = create_federation(model, (TensorDataset(POINTS, conditions, LABELS),) * 2).evaluate().loss
    assert actual == pytest.approx(functional.cross_entropy(model(POINTS, conditions), LABELS).item())


def test_labels_equal_to_input_ids_are_rejected_unless_the_model_computes_the_loss():
    with pytest.raises(InputError, match=r"same as input_ids; to predict the next token.*to reconstruct"):
        create_federation(nn.Embedding(7, 7), ({"input_ids": TOKENS, "labels": TOKENS},) * 2)


def test_sequences_are_padded_with_the_padding_index_of_the_embedding():
    model = FunctionModule(nn.Embedding(8, 2, padding_idx=7), lambda layer, tokens: layer(tokens).sum(1))
    sequences, labels = [row[: 2 + index % 4] for index, row in enumerate(TOKENS)], TOKENS[:, 0] % 2
    expected = functional.cross_entropy(torch.cat([model(row[None]) for row in sequences]), labels).item()
    assert create_federation(model, ((sequences, labels),) * 2).evaluate().loss == pytest.approx(expected)


def test_a_task_that_overrides_fitted_decides_whether_there_is_an_accuracy():
    class Unscored(Task):
        def loss(self, outputs, labels):
            return functional.cross_entropy(outputs, labels)

        def fitted(self, scores, labels, classes):
            assert (scores.shape[1], classes) == (3, 3)
            return self

    samples = torch.randn(40, 4), torch.arange(40) % 3
    arguments = {"model": "logistic", "data": (samples, samples), "bench": {"backend": "symbol", "devices": 2}}
    assert airsum.run(**arguments, loss=Unscored(), rounds=1).summary["final_accuracy"] is None
