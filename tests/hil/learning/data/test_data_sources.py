"""A device trains on the rows and labels that iterating over the user's data object yields."""

from collections import Counter
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate

from hil.errors import InputError
from hil.learning.algorithms import Algorithm
from tests.hil.learning.support import create_federation, flatten_weights, train_rounds

ROW_COUNT = 24
INPUTS = torch.stack([torch.arange(ROW_COUNT), torch.arange(ROW_COUNT) % 5], 1).float()
"""The first feature is the row's index."""
LABELS = torch.arange(ROW_COUNT) % 3
POOLED_DATA = TensorDataset(INPUTS, LABELS)


class Wrapper(Dataset):
    def __init__(self, data_set):
        self.data_set = data_set

    def __len__(self):
        return len(self.data_set)

    def __getitem__(self, index):
        return self.data_set[index]


class Stream(torch_data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


class ReversingSampler(torch_data.Sampler):
    def __init__(self, indices):
        self.indices = indices

    def __iter__(self):
        return reversed(self.indices)


def collate_with_changes(samples):
    inputs, labels = default_collate(samples)
    return inputs + 100, (labels + 1) % 3


def collate_strings(samples):
    rows = [int(text) for text in samples]
    return {"features": INPUTS[rows], "labels": LABELS[rows]}


def record_batches(train, test=POOLED_DATA, device_count=2, round_count=1, seed=0, first_round=1, **training):
    """Return each device's batches as lists of (first feature, label)."""
    batches = [[] for _ in range(device_count)]

    class Recorder(Algorithm):
        def local_step(self, model, batch, device):
            batches[device.index].append(list_rows(batch.inputs[0], batch.labels))

    federation = create_federation("logistic", (train, test), device_count, seed, algorithm=Recorder, **training)
    train_rounds(federation, round_count, first_round)
    return batches


def list_rows(inputs, labels):
    return list(zip(torch.as_tensor(inputs)[:, 0].tolist(), torch.as_tensor(labels).tolist(), strict=True))


def iterate_object(data_set):
    """Return the rows as a plain PyTorch program would read them."""
    if isinstance(data_set, pd.DataFrame):
        return list_rows(data_set[["a", "b"]].to_numpy(copy=True), data_set["label"].tolist())
    if isinstance(data_set, tuple | dict):
        batches = [data_set]
    else:
        batches = data_set if isinstance(data_set, DataLoader) else DataLoader(data_set)
    return [row for batch in batches for row in list_rows(*(batch.values() if isinstance(batch, dict) else batch))]


def split_pairs(rows):
    return [rows[start : start + 2] for start in range(0, len(rows), 2)]


SOURCES = {
    "tensors": lambda x, y, rows: (x[rows], y[rows]),
    "arrays": lambda x, y, rows: (x[rows].numpy(), y[rows].numpy()),
    "dict of lists": lambda x, y, rows: {"x": x[rows].tolist(), "y": y[rows].tolist()},
    "frame": lambda x, y, rows: pd.DataFrame(x[rows].numpy(), columns=["a", "b"]).assign(label=y[rows].numpy()),
    "list of tuples": lambda x, y, rows: [(x[row], int(y[row])) for row in rows],
    "list of dicts": lambda x, y, rows: [{"x": x[row], "label": int(y[row])} for row in rows],
    "tensor data set": lambda x, y, rows: TensorDataset(x[rows], y[rows]),
    "subset": lambda x, y, rows: Subset(TensorDataset(x, y), torch.tensor(rows)),
    "concatenation": lambda x, y, rows: Subset(TensorDataset(x, y), rows[:1]) + Subset(TensorDataset(x, y), rows[1:]),
    "custom data set": lambda x, y, rows: Wrapper(TensorDataset(x[rows], y[rows])),
    "iterable": lambda x, y, rows: Stream([(x[row], y[row]) for row in rows]),
    "shuffled loader": lambda x, y, rows: DataLoader(TensorDataset(x[rows], y[rows]), 3, shuffle=True),
    "drop_last": lambda x, y, rows: DataLoader(TensorDataset(x[rows * 2], y[rows * 2]), 4, drop_last=True),
    "index list": lambda x, y, rows: DataLoader(Wrapper(TensorDataset(x, y)), 3, sampler=rows),
    "subset sampler": lambda x, y, rows: DataLoader(
        TensorDataset(x, y), 3, sampler=torch_data.SubsetRandomSampler(np.array(rows))
    ),
    "distributed sampler": lambda x, y, rows: DataLoader(
        TensorDataset(x, y), 3, sampler=torch_data.DistributedSampler(range(ROW_COUNT), 3, rows[0] % 3)
    ),
    "custom sampler": lambda x, y, rows: DataLoader(TensorDataset(x, y), 3, sampler=ReversingSampler(rows)),
    "weighted sampler": lambda x, y, rows: DataLoader(
        TensorDataset(x, y),
        sampler=torch_data.WeightedRandomSampler(np.isin(range(ROW_COUNT), rows) * 1.0, len(set(rows)), False),
    ),
    "standard batch sampler": lambda x, y, rows: DataLoader(
        TensorDataset(x, y), batch_sampler=torch_data.BatchSampler(rows, 2, drop_last=False)
    ),
    "custom batch sampler": lambda x, y, rows: DataLoader(TensorDataset(x, y), batch_sampler=split_pairs(rows)),
    "batches as items": lambda x, y, rows: DataLoader(TensorDataset(x, y), None, sampler=split_pairs(rows)),
    "collate_fn": lambda x, y, rows: DataLoader(TensorDataset(x, y), 3, sampler=rows, collate_fn=collate_with_changes),
    "collate_fn and batch sampler": lambda x, y, rows: DataLoader(
        TensorDataset(x, y), batch_sampler=split_pairs(rows), collate_fn=collate_with_changes
    ),
    "collate_fn of strings": lambda x, y, rows: DataLoader(list(map(str, rows)), 3, collate_fn=collate_strings),
    "collate_fn of an iterable": lambda x, y, rows: DataLoader(
        Stream([(x[row], y[row]) for row in rows]), 3, collate_fn=collate_with_changes
    ),
}
ROW_INDICES = st.lists(st.integers(0, ROW_COUNT - 1), min_size=3, max_size=9)


@pytest.mark.slow
@pytest.mark.parametrize("name", SOURCES)
@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(
    device_rows=st.lists(ROW_INDICES, min_size=1, max_size=3),
    labels=st.lists(st.integers(0, 4), min_size=ROW_COUNT, max_size=ROW_COUNT).map(torch.tensor),
    batch_size=st.sampled_from([1, 4, "all"]),
    has_device_sets=st.booleans(),
)
def test_an_epoch_has_the_rows_and_labels_of_the_users_object(name, device_rows, labels, batch_size, has_device_sets):
    data_sets = [SOURCES[name](INPUTS, labels, rows) for rows in device_rows]
    train, test = data_sets if has_device_sets else data_sets[0], SOURCES[name](INPUTS, LABELS, [0, 1, 2, 3])
    batches = record_batches(train, test, len(data_sets), local_epochs=1, batch_size=batch_size)
    actual = [Counter(row for batch in device_batches for row in batch) for device_batches in batches]
    expected = [Counter(iterate_object(data_set)) for data_set in data_sets]
    if has_device_sets:
        assert actual == expected
    else:
        assert sum(actual, Counter()) == expected[0]


@pytest.mark.parametrize("name", SOURCES)
def test_the_test_loss_is_that_of_the_rows_of_the_users_object(name):
    data_set = SOURCES[name](INPUTS, LABELS, [1, 5, 6, 6, 11])
    model = nn.Linear(2, 3)
    model.weight.data = torch.tensor([[0.01, 0], [0.0, 0], [-0.02, 0]])
    features, labels = map(torch.tensor, zip(*iterate_object(data_set), strict=True))
    expected = nn.functional.cross_entropy(model(features[:, None].expand(-1, 2)), labels)
    assert create_federation(model, (data_set, data_set), 1).evaluate().loss == pytest.approx(expected.item())


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("tensors", "caec4cfb22c4d13e"),
        ("frame", "caec4cfb22c4d13e"),
        ("list of dicts", "caec4cfb22c4d13e"),
        ("shuffled loader", "caec4cfb22c4d13e"),
    ],
)
def test_fingerprints_are_those_of_release_0_2_0(name, expected):
    """Stored runs can resume only if their fingerprints are unchanged."""
    data_sets = [SOURCES[name](INPUTS, LABELS, rows) for rows in ([0, 1, 2], [3, 4, 5, 6])]
    assert create_federation("logistic", (data_sets, data_sets[0]), 2).data_fingerprint == expected


def test_without_redraw_a_collate_fn_gets_samples_that_were_read_once():
    class NoisyRows(Wrapper):
        def __getitem__(self, index):
            return INPUTS[index] + torch.rand(2), LABELS[index]

    loader = DataLoader(NoisyRows(range(3)), collate_fn=collate_with_changes)
    for redraw, expected_count in ((False, 3), (True, 6)):
        (batches,) = record_batches(loader, device_count=1, local_epochs=2, data_keys={"redraw": redraw})
        assert len({row for batch in batches for row in batch}) == expected_count


def test_a_fixed_sampler_keeps_the_stacked_trainer():
    loaders = [SOURCES["subset sampler"](INPUTS, LABELS, rows) for rows in ([0, 1, 2], [3, 4, 5])]
    assert create_federation("logistic", (loaders, POOLED_DATA), 2).trainer["name"] == "stacked"


def test_a_custom_batch_sampler_forms_the_batches():
    index_batches = [[0, 3, 6], [1, 4], [2]]
    loaders = [DataLoader(POOLED_DATA, batch_sampler=index_batches), TensorDataset(INPUTS[20:], LABELS[20:])]
    expected = [list_rows(INPUTS[rows], LABELS[rows]) for rows in index_batches]
    sampled, unsampled = record_batches(loaders, local_epochs=2)
    assert sampled == 2 * expected
    assert list(map(sorted, unsampled)) == 2 * [list_rows(INPUTS[20:], LABELS[20:])]
    assert set(map(tuple, record_batches(loaders, local_steps=30)[0])) == set(map(tuple, expected))


def test_a_weighted_sampler_is_redrawn_each_round_and_depends_only_on_seed_and_round():
    weights = (LABELS == 0) * 9.0 + (LABELS == 1)
    loaders = [DataLoader(POOLED_DATA, sampler=torch_data.WeightedRandomSampler(weights, 4))] * 2
    record_rounds = partial(record_batches, loaders, local_epochs=1)
    batches = record_rounds(round_count=60)[0]
    rows = [row for batch in batches for row in batch]
    assert Counter(label for _, label in rows) == {0: pytest.approx(216, abs=15), 1: pytest.approx(24, abs=15)}
    assert len(set(rows)) > 8
    assert record_rounds(first_round=60)[0] == batches[-1:] != record_rounds(first_round=60, seed=1)[0]


def test_a_collate_fn_may_return_other_objects_than_tensors():
    class PackedClassifier(nn.GRU):
        def forward(self, packed):
            return super().forward(packed)[1][0]

    def collate(samples):
        sequences, labels = zip(*samples, strict=True)
        return pack_sequence(sequences, enforce_sorted=False), torch.tensor(labels)

    samples = [(torch.full((1 + index % 4, 1), index % 2 - 0.5), index % 2) for index in range(12)]
    loader = DataLoader(samples, 4, collate_fn=collate)
    federation = train_rounds(create_federation(PackedClassifier(1, 2), (loader, loader), 2), 6, learning_rate=1)
    assert federation.evaluate().accuracy == 1


def test_a_test_loaders_collate_fn_gets_its_own_batches():
    class MeanOverTime(nn.Linear):
        def forward(self, sequences):
            return super().forward(sequences.mean(0))

    def collate(samples):
        return pad_sequence([sequence for sequence, _ in samples]), torch.tensor([label for _, label in samples])

    loader = DataLoader([(torch.ones(1 + index, 1), index % 2) for index in range(9)], 3, collate_fn=collate)
    model = MeanOverTime(1, 2)
    expected = np.mean([nn.functional.cross_entropy(model(inputs), labels).item() for inputs, labels in loader])
    assert create_federation(model, (loader, loader)).evaluate().loss == pytest.approx(expected)


@pytest.mark.parametrize(
    "empty_set", [[], ([], []), {"x": [], "y": []}, Subset(POOLED_DATA, []), Subset(Wrapper(POOLED_DATA), [])]
)
def test_an_empty_test_set_among_several_is_ignored(empty_set):
    def evaluate(test):
        return create_federation("logistic", (columns, test)).evaluate()

    columns = {"x": INPUTS, "y": LABELS} if isinstance(empty_set, dict) else (INPUTS, LABELS)
    assert evaluate([empty_set, columns]) == evaluate({"a": columns, "b": empty_set}) == evaluate(columns)
    with pytest.raises(InputError, match=r"test data set 0 .* is empty"):
        evaluate([empty_set, empty_set])


TOKEN_LISTS = [[(index + offset) % 7 for offset in range(3 + index % 3)] for index in range(12)]


@pytest.mark.parametrize("device_count", [3, 12])
def test_a_list_of_tagged_sequences_is_one_data_set(device_count):
    samples = [{"input_ids": tokens, "labels": [token % 3 for token in tokens]} for tokens in TOKEN_LISTS]
    federation = create_federation(nn.Embedding(7, 3), (samples, samples), device_count)
    assert federation.schedule.sizes.tolist() == [12 // device_count] * device_count


@pytest.mark.parametrize(
    ("model", "samples"),
    [
        (nn.Embedding(7, 3), [(torch.tensor(tokens), torch.tensor(tokens) % 3) for tokens in TOKEN_LISTS]),
        (nn.Conv2d(3, 2, 1), [(torch.ones(3, 4, 4), torch.eye(4).long())] * 12),
    ],
)
def test_a_list_of_pairs_with_array_labels_is_one_data_set(model, samples):
    assert create_federation(model, (samples, samples)).schedule.sizes.tolist() == [4] * 3


def test_pairs_that_may_be_samples_or_data_sets_raise_an_error_naming_both():
    with pytest.raises(InputError, match=r"set bench\.devices to 4, or if .* single samples"):
        create_federation("logistic", ([(INPUTS, LABELS)] * 4, POOLED_DATA))


class PairModel(nn.Linear):
    def forward(self, pair):
        features, scale = pair
        return super().forward(features * scale[:, None])


class TwoArgumentModel(nn.Linear):
    def forward(self, features, scale):
        return super().forward(features * scale[:, None])


class NestedModel(nn.Linear):
    def forward(self, views, offset):
        return super().forward(views["pair"][0] * views["pair"][1][:, None] + offset[:, None])


@pytest.mark.parametrize(
    ("model_class", "create_inputs"),
    [
        (PairModel, lambda features: [(features / 2, 2)]),
        (TwoArgumentModel, lambda features: [(features / 2, torch.tensor(2))]),
        (NestedModel, lambda features: [{"pair": (features / 2, 2), "path": "a.png"}, 0.0]),
    ],
)
def test_nested_inputs_reach_the_model_in_their_structure(model_class, create_inputs):
    samples = [(*create_inputs(features), label) for features, label in POOLED_DATA]
    actual = train_rounds(create_federation(lambda: model_class(2, 3), (samples, samples)), 1, learning_rate=0.01)
    expected = train_rounds(
        create_federation(lambda: nn.Linear(2, 3), (POOLED_DATA, POOLED_DATA)), 1, learning_rate=0.01
    )
    torch.testing.assert_close(flatten_weights(actual.model), flatten_weights(expected.model))


@pytest.mark.parametrize("mode", ["RGBA", "L", "CMYK"])
@pytest.mark.parametrize("as_columns", [False, True])
def test_images_of_mixed_modes_become_rgb(mode, as_columns):
    def evaluate(images):
        data_set = (images, [0, 1, 0]) if as_columns else Wrapper(list(zip(images, [0, 1, 0], strict=True)))
        return create_federation("logistic", (data_set, data_set)).evaluate()

    images = [Image.new("RGB", (2, 2), colour) for colour in ("grey", "red", "blue")]
    assert evaluate([images[0].convert(mode), *images[1:]]) == evaluate(images)


def test_tensors_with_mixed_channel_counts_are_not_padded():
    samples = [(torch.ones(channel_count, 2, 2), 0) for channel_count in (3, 3, 4)]
    with pytest.raises(InputError, match=r'sizes \[3, 4\].*convert\("RGB"\).*collate_fn'):
        create_federation("logistic", (samples, samples))


RED_LEVELS = {"ant": 0, "bee": 51, "cat": 102, "dog": 153}


@pytest.fixture
def create_image_folder(tmp_path_factory):
    from torchvision.datasets import ImageFolder  # Every worker would spend seconds on a module-level import.

    def create(*class_names, **arguments):
        root = tmp_path_factory.mktemp("images")
        for name in class_names:
            (root / name).mkdir()
            Image.new("RGB", (1, 1), (RED_LEVELS[name], 0, 0)).save(root / name / "0.png")
        return ImageFolder(root, lambda image: np.asarray(image, np.float32).ravel(), **arguments)

    return create


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap",
    [
        lambda image_folder: image_folder,
        DataLoader,
        lambda image_folder: Subset(image_folder, [0]) + Subset(image_folder, [1]),
    ],
)
def test_image_folders_share_class_indices_by_name(create_image_folder, wrap):
    image_folders = [create_image_folder("ant", "cat"), create_image_folder("cat", "dog")]
    train, test = list(map(wrap, image_folders)), create_image_folder("bee", "dog")
    batches = record_batches(train, test, local_epochs=1)
    assert [sorted(device_batches[0]) for device_batches in batches] == [[(0, 0), (102, 2)], [(102, 2), (153, 3)]]
    assert create_federation("logistic", (train, test), 2).label_names == tuple(RED_LEVELS)
    assert image_folders[1].targets == [0, 1]


def test_class_indices_that_the_user_has_aligned_are_kept(create_image_folder):
    train = [create_image_folder("ant", "bee"), create_image_folder("bee", target_transform=lambda target: target + 1)]
    assert record_batches(train, train[0], local_epochs=1)[1] == [[(51, 1)]]


def test_image_folders_with_unknown_label_transforms_raise_an_ambiguity_error(create_image_folder):
    first = create_image_folder("ant", "bee")
    for second in (
        Wrapper(create_image_folder("bee")),
        create_image_folder("bee", target_transform=lambda target: target + 5),
    ):
        with pytest.raises(InputError, match="equal names or equal labels"):
            create_federation("logistic", ([first, second], first), 2)
