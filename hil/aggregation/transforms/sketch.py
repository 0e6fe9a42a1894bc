"""The count sketch, with new shared signs in each round.

A device sends `y[j] = sum of s[i] x[i] over i mod m = j`, and the server estimates `x[i] = s[i] y[i mod m]`. The
estimate is unbiased. For d values, its error has `d / m - 1` times the power of `x`.
"""

from functools import lru_cache

import numpy as np
from pydantic import PositiveInt

from hil.aggregation.transforms.base import TransformContext
from hil.aggregation.transforms.compressor import Compressor
from hil.arrays import Floats
from hil.seeds import create_rng
from hil.settings import Settings


class SketchSettings(Settings):
    values: PositiveInt = 1000


class Sketch(Compressor):
    settings_model = SketchSettings
    settings: SketchSettings

    @property
    def residual_decay(self) -> float:
        return 0.0

    def compress(self, row: Floats, context: TransformContext) -> Floats:
        return compute_sketch(row, min(self.settings.values, context.length), context)

    def decompress(self, values: Floats, context: TransformContext) -> Floats:
        return expand_sketch(values, context)


def compute_sketch(row: Floats, value_count: int, context: TransformContext) -> Floats:
    """Return the sketch of `row`: (context.length,) -> (value_count,), with `value_count <= context.length`."""
    signs = _draw_signs(context.seed, context.round_index, context.length)
    tail_start = len(row) - len(row) % value_count
    values: Floats = np.einsum(
        "ij,ij->j", row[:tail_start].reshape(-1, value_count), signs[:tail_start].reshape(-1, value_count)
    )
    values[: len(row) - tail_start] += row[tail_start:] * signs[tail_start:]
    return values


def expand_sketch(values: Floats, context: TransformContext) -> Floats:
    """Return the unbiased estimate, (context.length,), of the row whose sketch is `values`."""
    repeated_values = np.tile(values, -(-context.length // len(values)))[: context.length]
    repeated_values *= _draw_signs(context.seed, context.round_index, context.length)
    return repeated_values


@lru_cache(maxsize=1)
def _draw_signs(seed: int, round_index: int, length: int) -> Floats:
    random_bytes = create_rng(seed, "sketch", round_index).bytes(-(-length // 8))
    bits = np.unpackbits(np.frombuffer(random_bytes, np.uint8), count=length).view(np.int8)
    signs: Floats = (2 * bits - 1).astype(np.float32)
    signs.flags.writeable = False
    return signs
