import gzip
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from hil.errors import InputError
from hil.learning.data import load_data
from hil.learning.data.partition import partition_data
from hil.learning.data.samples import DataSet, Samples
from hil.learning.settings import DataSettings, TrainingSettings

LABELS = np.repeat(np.arange(10), 60)
DATA = DataSet(*[Samples({}, torch.from_numpy(LABELS))] * 2, output_count=10)


def take_all(samples):
    batch = samples.take(np.arange(len(samples)))
    return batch.inputs[0], batch.labels


def test_mnist_5k_holds_out_every_digit_and_is_standardized():
    data = load_data(DataSettings(), 0, Path())
    (train, train_labels), (test, test_labels) = take_all(data.train), take_all(data.test)
    assert train_labels.bincount().tolist() == [400] * 10
    assert test_labels.bincount().tolist() == [100] * 10
    assert not {image.numpy().tobytes() for image in train} & {image.numpy().tobytes() for image in test}
    assert (float(train.mean()), float(train.std())) == pytest.approx((0, 1), abs=1e-4)


IMAGES = np.random.default_rng(0).integers(256, size=(8, 28, 28), dtype=np.uint8)


def write_idx(directory, pattern="{}-idx{}-ubyte", labels=range(8)):
    directory.mkdir(parents=True, exist_ok=True)
    compress = gzip.compress if pattern.endswith(".gz") else bytes
    for part in ("train", "t10k"):
        images = struct.pack(">4i", 2051, *IMAGES.shape) + IMAGES.tobytes()
        (directory / pattern.format(f"{part}-images", 3)).write_bytes(compress(images))
        (directory / pattern.format(f"{part}-labels", 1)).write_bytes(
            compress(struct.pack(">2i", 2049, len(labels)) + bytes(labels))
        )


@pytest.mark.parametrize("download", [False, True])
@pytest.mark.parametrize(
    ("name", "directory", "pattern"),
    [
        ("mnist", "MNIST/raw", "{}-idx{}-ubyte"),
        ("fashion-mnist", "FashionMNIST/raw", "{}-idx{}-ubyte.gz"),
        ("fashion-mnist", "", "{}-idx{}-ubyte.gz"),
        ("mnist", "", "{}.idx{}-ubyte"),
    ],
)
def test_idx_files_load_under_each_name_pattern_without_writes(tmp_path, name, directory, pattern, download):
    write_idx(tmp_path / directory, pattern)
    initial_paths = set(tmp_path.rglob("*"))
    test = load_data(DataSettings(name=name, root=tmp_path, download=download), 0, Path()).test
    np.testing.assert_allclose(take_all(test)[0][:, 0], (IMAGES - IMAGES.mean()) / IMAGES.std(), atol=1e-5)
    assert test.labels.tolist() == list(range(8))
    assert set(tmp_path.rglob("*")) == initial_paths


def test_downloaded_data_equals_the_data_reloaded_from_its_files(tmp_path, monkeypatch):
    monkeypatch.setattr(torchvision.datasets.MNIST, "download", lambda self: write_idx(Path(self.raw_folder)))
    downloaded, reloaded = (
        load_data(DataSettings(name="mnist", root=tmp_path / "new", download=download), 0, Path()).test
        for download in (True, False)
    )
    torch.testing.assert_close(take_all(downloaded), take_all(reloaded), rtol=0, atol=0)


def test_fashion_mnist_files_are_rejected_as_mnist(tmp_path):
    write_idx(tmp_path, labels=[9, 0, 0, 3, 0, 2, 7, 2])
    with pytest.raises(InputError, match="contains fashion-mnist, not mnist"):
        load_data(DataSettings(name="mnist", root=tmp_path), 0, Path())


@pytest.mark.parametrize("pattern", ["{}-idx{}-ubyte", "{}-idx{}-ubyte.gz"])
@pytest.mark.parametrize("corrupt", [lambda payload: payload[:-9], lambda _: b"<html>Not found</html>", lambda _: b""])
def test_the_error_for_a_corrupt_file_names_it(tmp_path, pattern, corrupt):
    write_idx(tmp_path, pattern)
    path = tmp_path / pattern.format("t10k-images", 3)
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(InputError, match=r"data\.root: cannot read .*t10k-images"):
        load_data(DataSettings(name="mnist", root=tmp_path), 0, Path())


def test_image_and_label_counts_must_match(tmp_path):
    write_idx(tmp_path, labels=range(5))
    with pytest.raises(InputError, match="8 images for 5 labels"):
        load_data(DataSettings(name="mnist", root=tmp_path), 0, Path())


def test_cifar_is_channels_first_and_standardized_per_channel(tmp_path, monkeypatch):
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)  # The files are synthetic.
    images = np.random.default_rng(0).integers(80, size=(4, 3, 32, 32), dtype=np.uint8) * np.uint8(
        [[[1]], [[2]], [[3]]]
    )
    directory = tmp_path / "cifar-10-batches-py"
    directory.mkdir()
    for name in ("test_batch", *(f"data_batch_{n}" for n in range(1, 6))):
        (directory / name).write_bytes(pickle.dumps({"data": images.reshape(4, -1), "labels": [0, 1, 2, 3]}))
    (directory / "batches.meta").write_bytes(pickle.dumps({"label_names": list("abcd")}))
    mean, deviation = (statistic(images, axis=(0, 2, 3), keepdims=True) for statistic in (np.mean, np.std))
    test = load_data(DataSettings(name="cifar-10", root=tmp_path), 0, Path()).test
    np.testing.assert_allclose(take_all(test)[0], (images - mean) / deviation, atol=1e-5)


@pytest.mark.parametrize("name", ["mnist", "cifar-10", "cifar-100"])
def test_the_error_for_a_missing_data_set_suggests_data_download(tmp_path, name):
    with pytest.raises(InputError, match=rf"data\.root: .* {name}.* data\.download"):
        load_data(DataSettings(name=name, root=tmp_path), 0, Path())


@given(st.integers(1, 600), st.sampled_from([None, 0.001, 0.5, 100.0]), st.integers(0, 99))
def test_iid_and_dirichlet_give_every_sample_to_one_device_and_every_device_a_sample(device_count, alpha, seed):
    shards = partition_data(DATA, device_count, DataSettings(dirichlet_alpha=alpha), np.random.default_rng(seed))
    assert sorted(np.concatenate(shards)) == list(range(600))
    assert len(shards) == device_count
    assert min(map(len, shards)) >= 1


def test_a_small_alpha_concentrates_the_labels():
    def compute_max_fraction(**settings):
        shards = partition_data(DATA, 5, DataSettings(**settings), np.random.default_rng(0))
        return np.mean(np.max([np.bincount(LABELS[shard], minlength=10) for shard in shards], axis=0)) / 60

    assert compute_max_fraction() < 0.35
    assert compute_max_fraction(dirichlet_alpha=0.02) > 0.85


@given(st.integers(1, 8), st.integers(1, 5), st.integers(0, 99))
def test_labels_per_device_gives_that_label_count_and_equal_shard_sizes(device_count, labels, seed):
    shards = partition_data(DATA, device_count, DataSettings(labels_per_device=labels), np.random.default_rng(seed))
    assert {len(set(LABELS[shard])) for shard in shards} == {labels}
    assert {len(set(shard)) for shard in shards} == {min(600 // device_count, 60 * labels)}


@pytest.mark.parametrize(
    ("schedule", "factor"), [("constant", 1), ("cosine", 0.5), ("exponential", 0.125), ("inverse_sqrt", 0.5)]
)
def test_learning_rate_schedules_give_the_expected_factor_in_round_4_of_6(schedule, factor):
    settings = TrainingSettings(learning_rate=0.2, schedule=schedule, decay=0.5)
    assert settings.compute_learning_rate(1, 0) == 0.2
    assert settings.compute_learning_rate(4, 0.5) == pytest.approx(0.2 * factor)


def test_the_fingerprint_depends_on_the_content_and_not_the_directory(tmp_path):
    write_idx(tmp_path / "original")
    write_idx(tmp_path / "compressed", "{}-idx{}-ubyte.gz")
    write_idx(tmp_path / "relabelled", labels=range(1, 9))
    original, compressed, relabelled = (
        load_data(DataSettings(name="mnist", root=tmp_path / name), 0, Path()).fingerprint
        for name in ("original", "compressed", "relabelled")
    )
    assert original == compressed != relabelled


def test_cifar_100_has_its_fine_labels(tmp_path, monkeypatch):
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)  # The files are synthetic.
    directory = tmp_path / "cifar-100-python"
    directory.mkdir()
    images = np.random.default_rng(0).integers(256, size=(3, 3072), dtype=np.uint8)
    for name in ("train", "test"):
        payload = {"data": images, "fine_labels": [99, 0, 7], "coarse_labels": [19, 0, 1]}
        (directory / name).write_bytes(pickle.dumps(payload))
    (directory / "meta").write_bytes(pickle.dumps({"fine_label_names": list(map(str, range(100)))}))
    data = load_data(DataSettings(name="cifar-100", root=tmp_path), 0, Path())
    assert (data.output_count, take_all(data.train)[0].shape, data.test.labels.tolist()) == (
        100,
        (3, 3, 32, 32),
        [99, 0, 7],
    )


@given(st.sampled_from([(10, 1), (10, 2), (5, 2), (20, 3), (30, 2)]), st.integers(0, 99))
def test_label_shards_give_every_sample_to_one_device_and_each_device_few_labels(sizes, seed):
    device_count, shards_per_device = sizes
    shards = partition_data(
        DATA, device_count, DataSettings(shards_per_device=shards_per_device), np.random.default_rng(seed)
    )
    assert sorted(np.concatenate(shards)) == list(range(600))
    assert {len(shard) for shard in shards} == {600 // device_count}
    assert max(len(set(LABELS[shard])) for shard in shards) <= shards_per_device
