"""Users' models, data and losses in their common forms."""

import copy
import random
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from hil.errors import InputError
from hil.learning.data import compute_data_fingerprint, load_data, reader
from hil.learning.federation import Federation
from hil.learning.settings import DataSettings
from hil.learning.tasks import Task
from tests.hil.learning.support import create_federation, flatten_weights, train_rounds

_generator = torch.Generator().manual_seed(0)
INPUTS = torch.randn(120, 4, generator=_generator)
LABELS = (INPUTS[:, 0] > 0).long()
TENSOR_DATA = ((INPUTS, LABELS),) * 2
FRAME = pd.DataFrame(INPUTS.numpy(), columns=list("abcd"))
STRING_LABELS = np.array(["no", "yes"])[LABELS]
TOKENS = torch.randint(1, 5, (120, 6), generator=_generator)
RAGGED = [row[: 2 + index % 5] for index, row in enumerate(TOKENS)]
FIRST_TOKEN = TOKENS[:, 0] % 2


class FunctionDataset(Dataset):
    def __init__(self, get_sample, count=120):
        self.get_sample, self.count = get_sample, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.get_sample(index)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(INPUTS, LABELS, strict=True)


class FunctionModule(nn.Module):
    """`forward` is `function(self, ...)`."""

    def __init__(self, function, layer=None, **parts):
        super().__init__()
        self.function, self.layer, self.parts = function, layer or nn.Linear(4, 2), nn.ModuleDict(parts)

    def forward(self, x):
        return self.function(self, x)


def train_on_data(model, data_set, round_count=15, **training) -> Federation:
    return train_rounds(create_federation(model, (data_set, data_set), **training), round_count, learning_rate=0.5)


DATA_FORMS = {
    "numpy": (INPUTS.double().numpy(), LABELS.numpy()),
    "lists": [INPUTS.tolist(), LABELS.tolist()],
    "reversed views": (INPUTS.numpy()[::-1].copy()[::-1], LABELS.numpy().astype(np.uint16)),
    "sparse": (scipy.sparse.csr_matrix(INPUTS.numpy()), LABELS),
    "frame and series": (FRAME, pd.Series(LABELS.numpy(), index=range(500, 620))),
    "frame of objects": (FRAME.astype(object), pd.DataFrame({"kind": LABELS.numpy()})),
    "one frame": FRAME.assign(Label=STRING_LABELS),
    "dict of arrays": {"x": INPUTS, "y": LABELS},
    "strings": (INPUTS, STRING_LABELS.tolist()),
    "categories": (INPUTS, pd.Series(STRING_LABELS, dtype="category")),
    "booleans": (INPUTS, LABELS.bool()),
    "float column": (INPUTS, LABELS.float()[:, None]),
    "signs": (INPUTS, 2 * LABELS - 1),
    "one-hot": (INPUTS, nn.functional.one_hot(LABELS).float()),
    "tensor data set": TensorDataset(INPUTS, LABELS),
    "subset": Subset(TensorDataset(INPUTS, LABELS), range(120)),
    "loader": DataLoader(TensorDataset(INPUTS, LABELS), batch_size=7, shuffle=True),
    "list of samples": list(zip(INPUTS, LABELS.tolist(), strict=True)),
    "stream": Stream(),
    "dict samples": FunctionDataset(
        lambda i: {"img": INPUTS[i], "label": STRING_LABELS[i], "path": f"{i}.png", "writer": i % 7}
    ),
    "table rows": FunctionDataset(
        lambda i: {**dict(zip("abcd", INPUTS[i].tolist(), strict=True)), "target": LABELS[i]}
    ),
    "numpy samples": FunctionDataset(lambda i: (INPUTS[i].numpy(), LABELS.numpy()[i])),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", DATA_FORMS)
def test_every_form_of_the_same_data_gives_the_same_model(form):
    expected = flatten_weights(train_on_data("logistic", (INPUTS, LABELS), 2).model)
    federation = train_on_data("logistic", DATA_FORMS[form], 2)
    torch.testing.assert_close(flatten_weights(federation.model), expected)
    if form in ("one frame", "strings", "categories", "dict samples"):
        assert federation.label_names == ("no", "yes")


def test_pil_images_are_read_as_torchvision_does():
    pixels = np.random.default_rng(0).integers(256, size=(6, 5, 4, 3), dtype=np.uint8)
    colour, grey = (
        FunctionDataset(lambda i, images=images: (Image.fromarray(images[i]), i % 2), 6)
        for images in (pixels, pixels[..., 0])
    )
    data = load_data(DataSettings(name=(colour, grey)), 0, Path())
    np.testing.assert_allclose(data.train.inputs[0], pixels.transpose(0, 3, 1, 2) / 255, rtol=1e-6)
    assert data.test.inputs[0].shape == (6, 1, 5, 4)


class MaskedLinear(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)

    def forward(self, values, mask=None):
        return super().forward(values * mask)


Outputs = namedtuple("Outputs", "aux logits")
MODELS = {
    "dict with logits": (
        lambda: FunctionModule(lambda self, x: {"hidden": x, "logits": self.layer(x)}),
        (INPUTS, LABELS),
    ),
    "object with logits": (
        lambda: FunctionModule(lambda self, x: SimpleNamespace(logits=self.layer(x))),
        (INPUTS, LABELS),
    ),
    "tuple in training": (
        lambda: FunctionModule(lambda self, x: Outputs(x, self.layer(x)) if self.training else self.layer(x)),
        (INPUTS, LABELS),
    ),
    "scores first": (lambda: FunctionModule(lambda self, x: (self.layer(x), x)), (INPUTS, LABELS)),
    "one logit": (lambda: nn.Linear(4, 1), (INPUTS, LABELS)),
    "one squeezed logit": (
        lambda: FunctionModule(lambda self, x: self.layer(x).squeeze(), nn.Linear(4, 1)),
        (INPUTS, STRING_LABELS),
    ),
    "one probability": (lambda: nn.Sequential(nn.Linear(4, 1), nn.Sigmoid(), nn.Flatten(0)), (INPUTS, LABELS)),
    "double": (lambda: nn.Linear(4, 2).double(), (INPUTS, LABELS)),
    "half": (lambda: nn.Linear(4, 2).half(), (INPUTS, LABELS)),
    "bfloat16 data": ("mlp", (INPUTS.bfloat16(), LABELS)),
    "mixed types": (
        lambda: FunctionModule(
            lambda self, x: self.parts.head(self.layer(x.bfloat16()).float()),
            nn.Linear(4, 4).bfloat16(),
            head=nn.Linear(4, 2),
        ),
        (INPUTS, LABELS),
    ),
    "complex": (
        lambda: FunctionModule(lambda self, x: self.layer(x).real, nn.Linear(4, 2, dtype=torch.cfloat)),
        (INPUTS + 0j, LABELS),
    ),
    "channels last": (
        lambda: nn.Sequential(nn.Conv2d(2, 2, (2, 1)), nn.Flatten()).to(memory_format=torch.channels_last),
        (INPUTS.view(-1, 2, 2, 1), LABELS),
    ),
    "writes to its input": (lambda: FunctionModule(lambda self, x: self.layer(x.neg_())), (INPUTS, LABELS)),
    "one feature": (lambda: nn.Linear(1, 2), (INPUTS[:, 0], LABELS)),
    "integer features": ("logistic", ((3 * INPUTS).round().long(), LABELS)),
    "byte tokens": (
        lambda: FunctionModule(lambda self, x: self.layer(x[:, 0]), nn.Embedding(5, 2)),
        (TOKENS.byte(), FIRST_TOKEN),
    ),
    "sparse gradients": (
        lambda: FunctionModule(lambda self, x: self.layer(x[:, 0]), nn.Embedding(5, 2, sparse=True)),
        (TOKENS, FIRST_TOKEN),
    ),
    "ragged": (
        lambda: FunctionModule(
            lambda self, x: self.parts.lstm(self.layer(x))[0][:, 0],
            nn.Embedding(5, 4),
            lstm=nn.LSTM(4, 2, batch_first=True),
        ),
        FunctionDataset(lambda i: (RAGGED[i], int(FIRST_TOKEN[i]))),
    ),
    "ragged lists": (
        lambda: FunctionModule(lambda self, x: self.layer(x[:, 0]), nn.Embedding(5, 2)),
        ([row.tolist() for row in RAGGED], FIRST_TOKEN),
    ),
    "a label for each token": (lambda: nn.Embedding(5, 3), (TOKENS, TOKENS % 3)),
    "ragged labels": (lambda: nn.Embedding(5, 3), FunctionDataset(lambda i: (RAGGED[i], RAGGED[i] % 3))),
    "inputs by name": (
        MaskedLinear,
        FunctionDataset(lambda i: {"mask": torch.ones(4), "id": i, "values": INPUTS[i], "labels": LABELS[i]}),
    ),
    "inputs by position": (MaskedLinear, TensorDataset(INPUTS, torch.ones_like(INPUTS), LABELS)),
    "inputs as one dict": (
        lambda: FunctionModule(lambda self, x: self.layer(x["a"] + x["b"])),
        {"a": INPUTS, "b": INPUTS, "label": LABELS},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_models_in_common_forms_learn(name):
    original = INPUTS.clone()
    federation = train_on_data(*MODELS[name])
    assert federation.evaluate().accuracy > 0.88
    assert federation.evaluate() == federation.evaluate()
    assert torch.equal(INPUTS, original)


def test_a_model_of_low_precision_resumes_exactly():
    uninterrupted, interrupted, resumed = (
        create_federation(nn.Linear(4, 2).bfloat16(), TENSOR_DATA, seed=0) for _ in range(3)
    )
    uninterrupted.restore(interrupted.get_state())
    resumed.restore(train_rounds(interrupted, 3).get_state())
    assert torch.equal(
        train_rounds(resumed, 3, first_round=4).get_state()["learning"]["weights"],
        train_rounds(uninterrupted, 6).get_state()["learning"]["weights"],
    )


def test_a_given_module_is_copied_and_not_changed():
    module = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2))
    original = copy.deepcopy(module.state_dict())
    federation = create_federation(module, TENSOR_DATA)
    torch.testing.assert_close(federation.copy_model_state(), dict(original), rtol=0, atol=0)
    train_rounds(federation, 2)
    torch.testing.assert_close(module.state_dict(), original, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["mse", nn.MSELoss(), nn.functional.smooth_l1_loss])
@pytest.mark.parametrize(
    "labels", [2 * INPUTS[:, 0] + 1, 2 * INPUTS[:, :1].double().numpy() + 1, 2 * INPUTS[:, :3] + 1]
)
def test_regression_fits_a_linear_function(loss, labels):
    federation = train_rounds(create_federation("logistic", ((INPUTS, labels),) * 2, loss=loss), 40)
    accuracy, mean_loss, _ = federation.evaluate()
    assert (accuracy, mean_loss) == (None, pytest.approx(0, abs=0.02))
    assert federation.train(41, 0.1).training_scores == pytest.approx([0] * 3, abs=0.02)


@pytest.mark.parametrize("labels", [LABELS, LABELS.float(), STRING_LABELS])
@pytest.mark.parametrize(
    ("loss", "built_in_loss"),
    [(nn.CrossEntropyLoss(), "cross_entropy"), (nn.BCEWithLogitsLoss, "binary")],
)
def test_torch_losses_receive_labels_in_their_required_form(loss, built_in_loss, labels):
    model = nn.Linear(4, 1) if built_in_loss == "binary" else "mlp"
    actual, expected = (
        train_on_data(model, (INPUTS, labels), 2, loss=setting).evaluate() for setting in (loss, built_in_loss)
    )
    assert actual[:2] == pytest.approx(expected[:2], rel=1e-4)


def test_a_model_may_squeeze_the_batch_axis_of_a_single_test_sample():
    test = INPUTS.repeat(5, 1)[:501], LABELS.repeat(5)[:501]
    assert (
        train_rounds(create_federation(MODELS["one squeezed logit"][0], ((INPUTS, LABELS), test)), 15)
        .evaluate()
        .accuracy
        > 0.85
    )


def test_grey_images_need_no_channel_and_devices_may_have_names():
    images = torch.rand(6, 16, 16), torch.arange(6) % 2
    federation = create_federation("cnn", (dict.fromkeys("abc", images), images))
    assert federation.train(1, 0.1).weights == pytest.approx([1 / 3] * 3)


def test_custom_task_metrics_cover_all_test_samples():
    class PositiveCountTask(Task):
        def loss(self, outputs, labels):
            return nn.functional.cross_entropy(outputs, labels)

        def metrics(self, scores, labels):
            return {"positives": labels.sum()}

    federation = train_rounds(
        create_federation(
            "logistic", ((INPUTS, LABELS), (INPUTS.repeat(10, 1), LABELS.repeat(10))), loss=PositiveCountTask
        ),
        15,
    )
    assert federation.evaluate().task_metrics == {"positives": 10 * int(LABELS.sum())}
    assert federation.evaluate().accuracy > 0.88


def test_a_tasks_metrics_get_padded_sequences():
    class TokenCountTask(Task):
        def loss(self, outputs, labels):
            return nn.functional.cross_entropy(outputs.mT, labels)

        def metrics(self, scores, labels):
            return {"tokens": (labels >= 0).sum(), "length": scores.shape[1]}

    rows = [TOKENS[0, :2]] * 500 + [TOKENS[0]]
    assert create_federation(nn.Embedding(5, 5), ((rows, rows),) * 2, loss=TokenCountTask).evaluate().task_metrics == {
        "tokens": 1006,
        "length": 6,
    }


@pytest.mark.parametrize(
    "form", [TensorDataset, lambda x, y: (x.numpy(), y.tolist()), lambda x, y: list(zip(x, y, strict=True))]
)
@pytest.mark.parametrize("sizes", [(20, 40, 60), (30, 90)])
def test_a_list_gives_each_device_its_own_data(form, sizes):
    device_sets = [form(x, y) for x, y in zip(INPUTS.split(sizes), LABELS.split(sizes), strict=True)]
    federation = create_federation("logistic", (device_sets, device_sets), len(sizes), local_epochs=1)
    assert federation.train(1, 0.1).weights == pytest.approx(np.array(sizes) / 120)
    sample_indices = [sorted(cohort.sample_indices[0]) for cohort in federation.schedule.draw_cohorts(1)]
    assert sample_indices == [rows.tolist() for rows in torch.arange(120).split(sizes)]


@pytest.mark.parametrize("draw_noise", [lambda: torch.rand(()), random.random, np.random.rand])
def test_random_transforms_are_redrawn_reproducibly(draw_noise):
    def record_inputs(seed=0, **data_keys):
        values = []
        data = FunctionDataset(lambda i: (INPUTS[i] + draw_noise(), i % 2), 3), (INPUTS, LABELS)
        model = FunctionModule(lambda self, x: values.append(x) or self.layer(x))
        federation = create_federation(model, data, seed=seed, data_keys=data_keys)
        values.clear()
        train_rounds(federation, 2)
        assert (
            federation.data_fingerprint == compute_data_fingerprint(DataSettings(name=data, **data_keys), seed, Path())
            or data_keys
        )
        return torch.cat(values)[:, 0]

    assert len(record_inputs().unique()) == 2 * 3 * 3 * 10
    assert torch.equal(record_inputs(), record_inputs())
    assert not torch.equal(record_inputs(), record_inputs(seed=1))
    assert len(record_inputs(redraw=False).unique()) == 3


def test_a_data_set_too_large_for_memory_is_read_for_each_batch(monkeypatch):
    cached = train_on_data("logistic", (INPUTS, LABELS), 2)
    monkeypatch.setattr(reader, "MAX_CACHED_BYTES", 100)
    lazy = train_on_data("logistic", FunctionDataset(lambda i: (INPUTS[i], STRING_LABELS[i])), 2)
    assert "read anew" in lazy.trainer["reason"]
    assert lazy.evaluate()[:2] == pytest.approx(cached.evaluate()[:2])


def test_the_fingerprint_does_not_depend_on_the_loss():
    data = ((INPUTS, 2 * LABELS - 1),) * 2
    fingerprints = {create_federation(nn.Linear(4, 1), data, loss=loss).data_fingerprint for loss in ("mse", "binary")}
    assert (
        fingerprints
        == {compute_data_fingerprint(DataSettings(name=data), 0, Path())}
        != {create_federation("mlp", TENSOR_DATA).data_fingerprint}
    )


def create_batch_norm_model():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def test_a_single_sample_at_the_end_of_an_epoch_does_not_break_batch_norm():
    federation = train_rounds(create_federation(create_batch_norm_model, TENSOR_DATA, local_epochs=1, batch_size=13), 1)
    assert federation.schedule.collect_batch_sizes() == {(13, 13, 14)}


def insert_nan(values, row):
    values = values.float().clone()
    values[row] = torch.nan
    return values


def test_nan_inputs_are_accepted_if_the_model_imputes_them():
    assert (
        train_on_data(FunctionModule(lambda self, x: self.layer(x.nan_to_num())), (insert_nan(INPUTS, 3), LABELS))
        .evaluate()
        .accuracy
        > 0.88
    )


SOURCE_LOCATION = rf"{Path(__file__).stem}\.py, line \d+: "


@pytest.mark.parametrize(
    ("model", "data", "training", "message"),
    [
        (create_batch_norm_model, TENSOR_DATA, {"batch_size": 1}, r"training\.batch_size: .* 2 or more"),
        (
            create_batch_norm_model,
            ([(INPUTS, LABELS), (INPUTS[:1], LABELS[:1]), (INPUTS, LABELS)], (INPUTS, LABELS)),
            {"local_epochs": 1},
            "device 1 has one sample",
        ),
        ("mlp", ((INPUTS, LABELS), (insert_nan(INPUTS, 50), LABELS)), {}, "test row 50 .* NaN"),
        ("mlp", ((insert_nan(INPUTS, 7), LABELS), (INPUTS, LABELS)), {}, "training row 7 .* NaN"),
        ("mlp", ((INPUTS, insert_nan(LABELS, 7)), (INPUTS, LABELS)), {}, "label of training row 7"),
        (
            "mlp",
            ((INPUTS, [None, *STRING_LABELS[1:].tolist()]), (INPUTS, STRING_LABELS)),
            {},
            "label of training row 0",
        ),
        ("mlp", ((INPUTS, INPUTS[:, 0]),) * 2, {}, r"training\.loss to mse"),
        ("mlp", ((INPUTS, STRING_LABELS),) * 2, {"loss": "mse"}, "labels are strings"),
        ("mlp", ((INPUTS, STRING_LABELS), (INPUTS, LABELS)), {}, "use one label type"),
        ("mlp", ((FRAME.assign(town=STRING_LABELS), LABELS),) * 2, {}, "column town .*get_dummies"),
        ("mlp", ((FRAME.assign(day=pd.date_range("2020", periods=120)), LABELS),) * 2, {}, "column day"),
        ("mlp", (FRAME, FRAME), {}, "none of the keys a, b, c, d names the label"),
        ("mlp", ((STRING_LABELS.tolist(), LABELS),) * 2, {}, "convert them to numbers"),
        ("mlp", ((INPUTS, LABELS[:5]), (INPUTS, LABELS)), {}, "120 inputs and 5 labels"),
        ("mlp", (INPUTS, LABELS), {}, r"expected \(train, test\)"),
        ("mlp", [TensorDataset(INPUTS, LABELS)] * 3, {}, "make train a list"),
        ("mlp", ([(INPUTS, LABELS)] * 2, (INPUTS, LABELS)), {}, r"set bench\.devices to 2"),
        ("mlp", (FunctionDataset(None, 0), (INPUTS, LABELS)), {}, "is empty"),
        ("mlp", (FunctionDataset(lambda i: INPUTS[i]),) * 2, {}, "without a label"),
        ("mlp", (FunctionDataset(lambda i: (torch.ones(3, 4 + i, 4 + i), 0), 4),) * 2, {}, "resize them"),
        ("mlp", ((RAGGED, LABELS),) * 2, {}, "cannot take"),
        ("mlp", ((INPUTS, LABELS), (INPUTS[:, :3], LABELS)), {}, "cannot take"),
        (nn.Linear(4, 1), ((INPUTS, TOKENS[:, 0]),) * 2, {}, r"return \(2, 5\), one for each class"),
        (nn.Linear(4, 2), TENSOR_DATA, {"loss": "mse"}, "one output for each value"),
        (nn.Linear(4, 2).requires_grad_(False), TENSOR_DATA, {}, "no parameters to train"),
        (FunctionModule(lambda self, x: {"a": x, "b": x}), TENSOR_DATA, {}, "without logits"),
        ("mlp", TENSOR_DATA, {"loss": nn.CrossEntropyLoss(reduction="none")}, r"training\.loss: .* scalar tensor"),
        (
            nn.Linear(4, 1),
            ((INPUTS, INPUTS[:, 0]),) * 2,
            {"loss": lambda outputs, y: nn.functional.mse_loss(outputs, y)},
            "target size",
        ),
        (lambda: nn.Linar(4, 2), TENSOR_DATA, {}, rf"model: AttributeError: .*{SOURCE_LOCATION}.*Linar"),
        (FunctionModule(lambda self, x: self.absent_mask(x)), TENSOR_DATA, {}, rf"model: .*{SOURCE_LOCATION}.*absent"),
        (
            FunctionModule(lambda self, x: self.layer(x).sigmoid().add_(1)),
            TENSOR_DATA,
            {},
            "model: it fails in training: .*inplace",
        ),
        ("mlp", lambda: 1 / 0, {}, rf"data\.name: ZeroDivisionError: .*{SOURCE_LOCATION}.*1 / 0"),
        (
            "mlp",
            (FunctionDataset(lambda i: (INPUTS[i], 1 // (i - 90))),) * 2,
            {},
            rf"data\.name: ZeroDivisionError: .*{SOURCE_LOCATION}",
        ),
    ],
)
def test_invalid_inputs_raise_a_one_line_error_before_the_first_round(model, data, training, message):
    with pytest.raises(InputError, match=message) as error_info:
        create_federation(model, data, **training)
    assert "\n" not in str(error_info.value)
