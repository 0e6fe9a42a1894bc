"""Reads a user's data: `(train, test)`, where `train` may be a list with a data set for each device."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hil.errors import InputError
from hil.learning.data.image_folders import unify_classes
from hil.learning.data.labels import LabelSpec, infer_label_encoding
from hil.learning.data.layout import split_test_sets, split_training_sets
from hil.learning.data.loaders import unwrap_data_source
from hil.learning.data.reader import DataSplit, read_split
from hil.learning.data.samples import DataSet


@dataclass(frozen=True)
class CustomData:
    train: DataSplit
    test: DataSplit
    device_sizes: tuple[int, ...] | None
    class_names: tuple[str, ...] | None

    def encode_labels(self, spec: LabelSpec) -> DataSet:
        train, test = self.train, self.test
        is_padded = any(isinstance(split.labels, list) and not split.is_collated for split in (train, test))
        if is_padded and spec.kind in ("values", "binary"):
            raise InputError("the labels differ in length, which only cross_entropy or a custom loss supports")
        encoding = infer_label_encoding(train.labels, test.labels, spec)
        return DataSet(
            train.create_samples(encoding),
            test.create_samples(encoding),
            encoding.output_count,
            self.class_names or encoding.label_names,
            self.device_sizes,
            (train.labels, test.labels),
            encoding.ignored_label,
            train.batch_sources,
        )


def read_custom_data(source: Any, redraw: bool, device_count: int | None) -> CustomData:
    """Read `source`, which is the pair `(train, test)` or a function that returns it."""
    splits = source() if callable(source) else source
    if isinstance(splits, Mapping) and {"train", "test"} <= splits.keys():
        splits = splits["train"], splits["test"]
    if not (isinstance(splits, tuple | list) and len(splits) == 2):
        raise InputError(
            "expected (train, test), each a Dataset or a pair (inputs, labels); "
            "to give each device its own data, make train a list of them"
        )
    raw_train, raw_test, class_names = unify_classes(*splits)
    device_sets = split_training_sets(raw_train, device_count)
    redraws_rows = redraw and device_sets is not None
    train = read_split(
        [unwrap_data_source(entry, redraws_rows) for entry in device_sets or [raw_train]], "training", redraw
    )
    test_sets = split_test_sets(raw_test, np.ndim(train.labels[0])) or [raw_test]
    test = read_split([unwrap_data_source(entry, redraws_rows=False) for entry in test_sets], "test", redraw)
    if train.inputs.keys() != test.inputs.keys():
        raise InputError(
            f"a training sample has the inputs {list(train.inputs)}, but a test sample {list(test.inputs)}"
        )
    return CustomData(train, test, train.sizes if device_sets else None, class_names)
