"""Loads the built-in and users' data sets, and partitions them among the devices."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

from hil.errors import InputError
from hil.learning.data.built_in import load_built_in_data
from hil.learning.data.custom import read_custom_data
from hil.learning.data.labels import LabelSpec
from hil.learning.data.samples import DataSet
from hil.learning.randomness import derive_torch_seed, seed_generators
from hil.learning.settings import DATA_SETS, DataSettings
from hil.learning.user_code import DataError, annotate_errors, resolve_object


def create_data_set_factory(
    settings: DataSettings, seed: int, module_directory: Path, device_count: int | None
) -> Callable[[LabelSpec], DataSet]:
    """Read the data once, and return a function that builds the `DataSet` for the `LabelSpec` of a loss.

    The two steps are separate because a model, which is built after reading, may compute its own loss.
    """
    if isinstance(settings.name, str) and settings.name in DATA_SETS:
        with annotate_errors("data.root"):
            data = load_built_in_data(settings.name, settings.root, settings.download)
        return lambda label_spec: _apply_label_spec(data, label_spec)
    with (
        annotate_errors("data.name", include_libraries=True),
        seed_generators(derive_torch_seed(seed, "data", 0), only_torch=not settings.redraw),
    ):
        source = resolve_object(settings.name, module_directory, only_torch=not settings.redraw)
        custom_data = read_custom_data(source, settings.redraw, device_count)

    @cache
    def encode_labels(label_spec: LabelSpec) -> DataSet:
        try:
            return custom_data.encode_labels(label_spec)
        except InputError as error:
            raise DataError(f"data.name: {error}") from error

    return encode_labels


def _apply_label_spec(data: DataSet, label_spec: LabelSpec) -> DataSet:
    """Return the built-in data set `data` with the ignored label or output count that `label_spec` requires."""
    if label_spec.ignore_index in range(data.output_count):
        return replace(data, ignored_label=label_spec.ignore_index)
    return replace(data, output_count=1) if label_spec.kind == "values" else data


def load_data(settings: DataSettings, seed: int, module_directory: Path) -> DataSet:
    """Return the data with class labels. `module_directory` is searched for the module of a user's data set."""
    return create_data_set_factory(settings, seed, module_directory, None)(LabelSpec())


def compute_data_fingerprint(
    settings: DataSettings, seed: int, module_directory: Path, device_count: int | None = None
) -> str:
    """Return the fingerprint of the data that a run with `seed` reads. It does not depend on the loss."""
    return create_data_set_factory(settings, seed, module_directory, device_count)(LabelSpec("as given")).fingerprint
