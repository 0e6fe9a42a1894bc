"""The batch type that trainers pass to models and algorithms."""

from typing import NamedTuple

from torch import Tensor


class ModelBatch(NamedTuple):
    """A batch in the dtypes that the model accepts, on the model's device."""

    inputs: tuple[Tensor, ...]
    """The last entry is the labels if the model takes them as an argument."""
    labels: Tensor
