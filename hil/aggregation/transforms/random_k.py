"""Sparsification to a random subset of the indices, which all devices share and which changes in each round."""

from functools import lru_cache

import numpy as np
from pydantic import Field, PositiveInt

from hil.aggregation.transforms.base import TransformContext
from hil.aggregation.transforms.compressor import Compressor
from hil.arrays import Floats, Ints
from hil.seeds import create_rng
from hil.settings import Settings

DEFAULT_RATIO = 10


class RandomKSettings(Settings):
    values: PositiveInt | None = None
    """None selects one value in `DEFAULT_RATIO`."""
    decay: float = Field(1.0, gt=0, le=1)


class RandomK(Compressor):
    settings_model = RandomKSettings
    settings: RandomKSettings

    @property
    def residual_decay(self) -> float:
        return self.settings.decay

    def compress(self, row: Floats, context: TransformContext) -> Floats:
        value_count = min(self.settings.values or -(-context.length // DEFAULT_RATIO), context.length)
        return row[_draw_indices(context.seed, context.round_index, context.length, value_count)]

    def decompress(self, values: Floats, context: TransformContext) -> Floats:
        row = np.zeros(context.length, values.dtype)
        row[_draw_indices(context.seed, context.round_index, context.length, len(values))] = values
        return row


@lru_cache(maxsize=1)
def _draw_indices(seed: int, round_index: int, length: int, index_count: int) -> Ints:
    return np.sort(create_rng(seed, "random_k", round_index).choice(length, index_count, replace=False, shuffle=False))
