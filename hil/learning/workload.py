"""Builds the model, the devices' data and the batch schedule from the settings."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hil.arrays import Ints
from hil.errors import InputError
from hil.learning.batches import BatchSchedule
from hil.learning.data import create_data_set_factory
from hil.learning.data.labels import LabelSpec
from hil.learning.data.partition import partition_data
from hil.learning.data.samples import DataSet, Samples
from hil.learning.model.builders import DataDimensions, build_model
from hil.learning.model.learner import Learner, create_learner, find_single_sample_error, get_input_shape
from hil.learning.model.probe import probe_model
from hil.learning.randomness import derive_torch_seed, seed_generators
from hil.learning.settings import DataSettings, TrainingSettings
from hil.learning.tasks import create_task
from hil.learning.user_code import annotate_errors
from hil.seeds import create_rng


@dataclass(frozen=True)
class Workload:
    """The model and the data of a run, on the compute device."""

    data: DataSet
    learner: Learner
    train_samples: Samples
    test_samples: Samples
    schedule: BatchSchedule


class DataAssignment:
    """Assigns the data to the devices that this process trains. By default it trains all of them."""

    def adapt_labels(self, data: DataSet) -> DataSet:
        """Return `data` with the classes of the shared model."""
        return data

    def partition_data(self, data: DataSet, device_count: int, settings: DataSettings, seed: int) -> list[Ints]:
        """Return the training sample indices of each shard."""
        return partition_data(data, device_count, settings, create_rng(seed, "partition"))


ALL_DEVICES = DataAssignment()


def prepare_workload(
    model: Any,
    settings: DataSettings,
    training: TrainingSettings,
    device_count: int,
    seed: int,
    module_directory: Path,
    assignment: DataAssignment = ALL_DEVICES,
) -> Workload:
    """Load and partition the data, and build the model. `module_directory` is searched for the user's modules."""
    device = torch.device(training.device)
    with annotate_errors("training.loss"):
        task = create_task(training.loss, module_directory, device)
    create_data_set = create_data_set_factory(settings, seed, module_directory, device_count)

    def encode_labels(label_spec: LabelSpec) -> DataSet:
        return assignment.adapt_labels(create_data_set(label_spec))

    with seed_generators(derive_torch_seed(seed, "model", 0), device):
        with annotate_errors("model", include_libraries=True):
            module = build_model(model, lambda: _get_dimensions(encode_labels(task.label_spec)), module_directory)
        with annotate_errors("model"):
            probe, task = probe_model(module.to(device).eval(), task, encode_labels, device)
        data = probe.data
        shards = assignment.partition_data(data, device_count, settings, seed)
        learner = create_learner(module, task, probe)
    test = data.test.select(_select_test_rows(len(data.test), settings, seed)).to(device)
    train = data.train
    if training.batch_size is None and not data.batch_sources:
        # If each device's samples are contiguous, a full batch needs no gather.
        train = train.select(np.concatenate(shards))
        shards = np.split(np.arange(len(train)), np.cumsum([len(shard) for shard in shards])[:-1])
    create_schedule = partial(BatchSchedule, shards, training, seed, batch_sources=data.batch_sources)
    return Workload(data, learner, train.to(device), test, _select_schedule(create_schedule, train, learner, training))


def _get_dimensions(data: DataSet) -> DataDimensions:
    has_complex_inputs = any(column[0].is_complex() for column in data.train.inputs.values())
    return DataDimensions(
        get_input_shape(data.train), data.output_count, has_complex_inputs, data.train.labels[0].is_complex()
    )


def _select_schedule(
    create_schedule: Callable[[int], BatchSchedule], train: Samples, learner: Learner, training: TrainingSettings
) -> BatchSchedule:
    """`create_schedule` takes the minimum size of an epoch's last batch."""
    schedule = create_schedule(1)
    if min(map(min, schedule.collect_batch_sizes())) > 1 or not (error := find_single_sample_error(learner, train)):
        return schedule
    schedule = create_schedule(2)
    if training.batch_size == 1:
        raise InputError(f"training.batch_size: the model cannot train on one sample, so use 2 or more: {error}")
    if min(map(min, schedule.collect_batch_sizes())) == 1:
        raise InputError(
            f"data: device {schedule.sizes.argmin()} has one sample, on which the model cannot train; "
            f"use fewer devices, or training.local_steps with a batch_size: {error}"
        )
    return schedule


def _select_test_rows(sample_count: int, data: DataSettings, seed: int) -> Ints:
    if not data.test_samples:
        return np.arange(sample_count)
    if data.test_samples > sample_count:
        raise InputError(f"data.test_samples: {data.test_samples} exceeds the test set's size, {sample_count}")
    return create_rng(seed, "test").choice(sample_count, data.test_samples, replace=False)
