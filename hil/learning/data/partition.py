"""Partitions the training samples among the devices. Each public function returns every device's sample indices."""

import numpy as np

from hil.arrays import Ints, Numbers
from hil.errors import InputError
from hil.learning.data.samples import DataSet
from hil.learning.settings import DataSettings


def partition_data(data: DataSet, device_count: int, settings: DataSettings, rng: np.random.Generator) -> list[Ints]:
    """Partition `data.train` as the user's data sets or `settings` specify, or else IID in near-equal sizes."""
    sample_count = len(data.train)
    if data.device_sizes:
        if len(data.device_sizes) != device_count:
            raise InputError(
                f"data.name: there are {len(data.device_sizes)} training sets for {device_count} devices; "
                f"set bench.devices to {len(data.device_sizes)}, or if the entries of train are single samples, "
                "wrap the list in a DataLoader"
            )
        if settings.partition_key:
            raise InputError(
                f"data.{settings.partition_key}: data.name has a data set for each device, so remove this key"
            )
        return np.split(np.arange(sum(data.device_sizes)), np.cumsum(data.device_sizes)[:-1])
    if sample_count < device_count:
        raise InputError(f"data.name: there are only {sample_count} training samples for {device_count} devices")
    if not settings.partition_key:
        return np.array_split(rng.permutation(sample_count), device_count)
    labels = data.train.labels
    if isinstance(labels, list) or len(labels) != sample_count or labels[0].numel() > 1:
        raise InputError(
            f"data.{settings.partition_key}: this needs one label for each sample; give a list of data sets instead"
        )
    if settings.shards_per_device:
        return partition_by_shards(labels.flatten().numpy(), device_count, settings.shards_per_device, rng)
    if (labels % 1 != 0).any():
        raise InputError(
            f"data.{settings.partition_key}: the labels are not class indices; use data.shards_per_device instead"
        )
    classes = labels.flatten().long().numpy()
    if settings.dirichlet_alpha:
        return partition_by_dirichlet(classes, device_count, settings.dirichlet_alpha, rng)
    assert settings.labels_per_device
    labelled_rows = np.flatnonzero(classes != data.ignored_label)
    return [
        labelled_rows[rows]
        for rows in partition_by_labels(classes[labelled_rows], device_count, settings.labels_per_device, rng)
    ]


def partition_by_shards(
    labels: Numbers, device_count: int, shards_per_device: int, rng: np.random.Generator
) -> list[Ints]:
    """Sort the samples by label, split them into equal shards, and assign `shards_per_device` at random to each."""
    if device_count * shards_per_device > len(labels):
        raise InputError(
            f"data.shards_per_device: {len(labels)} samples cannot fill {device_count * shards_per_device} shards"
        )
    shuffled_indices = rng.permutation(len(labels))
    shards = np.array_split(
        shuffled_indices[labels[shuffled_indices].argsort(kind="stable")], device_count * shards_per_device
    )
    return [
        np.concatenate([shards[index] for index in shard_indices])
        for shard_indices in rng.permutation(len(shards)).reshape(device_count, -1)
    ]


def _group_indices_by_label(labels: Ints) -> list[Ints]:
    return [np.flatnonzero(labels == label) for label in np.unique(labels)]


def partition_by_labels(
    labels: Ints, device_count: int, labels_per_device: int, rng: np.random.Generator
) -> list[Ints]:
    """Draw `labels_per_device` labels for each device, then an equal number of samples with those labels.

    This is the mirror paper's partition. Devices draw independently, so they may share samples, and a label may be
    assigned to none.
    """
    indices_by_label = _group_indices_by_label(labels)
    if labels_per_device > len(indices_by_label):
        raise InputError(
            f"data.labels_per_device: {labels_per_device} exceeds the data's {len(indices_by_label)} labels"
        )
    labels_by_device = [
        rng.choice(len(indices_by_label), labels_per_device, replace=False) for _ in range(device_count)
    ]
    shard_size = min(
        len(labels) // device_count,
        *(sum(len(indices_by_label[label]) for label in device_labels) for device_labels in labels_by_device),
    )
    return [
        rng.choice(np.concatenate([indices_by_label[label] for label in device_labels]), shard_size, replace=False)
        for device_labels in labels_by_device
    ]


def partition_by_dirichlet(labels: Ints, device_count: int, alpha: float, rng: np.random.Generator) -> list[Ints]:
    """Divide each label's samples in proportions drawn from Dirichlet(`alpha`). Each device gets at least one."""
    device_indices = np.empty(len(labels), dtype=int)
    for indices in _group_indices_by_label(labels):
        device_indices[indices] = rng.choice(device_count, len(indices), p=rng.dirichlet(np.full(device_count, alpha)))
    sizes = np.bincount(device_indices, minlength=device_count)
    for device in np.flatnonzero(sizes == 0):
        largest_device = sizes.argmax()
        device_indices[rng.choice(np.flatnonzero(device_indices == largest_device))] = device
        sizes[largest_device] -= 1
        sizes[device] = 1
    return np.split(device_indices.argsort(kind="stable"), sizes.cumsum()[:-1])
