"""Low-rank compression: PowerSGD (Vogels, Karimireddy and Jaggi, 2019), with one transmission in each round.

For each weight matrix M, rounds alternate between sending `M Q` and `M^T P`. The server orthonormalizes the received
mean, and broadcasts it as the next round's basis. Vectors, and matrices too small to gain, are sent whole.
"""

import math

import numpy as np
from pydantic import Field, PositiveInt

from hil.aggregation.transforms.base import TransformContext
from hil.aggregation.transforms.compressor import Compressor
from hil.arrays import Floats
from hil.errors import InputError
from hil.link import State
from hil.seeds import create_rng
from hil.settings import Settings


class LowRankSettings(Settings):
    rank: PositiveInt = 8
    decay: float = Field(0.9, gt=0, le=1)


class LowRank(Compressor):
    """A broadcast maps a tensor's name to its `basis`, (side, rank), and the `axis` of the matrix that it spans."""

    settings_model = LowRankSettings
    settings: LowRankSettings

    def __init__(self, settings: LowRankSettings) -> None:
        super().__init__(settings)
        self._projections: State = {}

    @property
    def residual_decay(self) -> float:
        return self.settings.decay

    def create_broadcast(self, context: TransformContext) -> State:
        if all(len(shape) < 2 for _, shape in context.layout):
            raise InputError("compression: low_rank needs weight matrices, but the updates are vectors; use sketch")
        rank, broadcast = self.settings.rank, {}
        for index, (name, shape) in enumerate(context.layout):
            if len(shape) > 1 and min(shape[0], column_count := math.prod(shape[1:])) > rank:
                if name not in self._projections:
                    matrix = create_rng(context.seed, "low_rank", index).standard_normal((column_count, rank))
                    self._projections[name] = {"axis": 1, "basis": _orthonormalize(matrix)}
                broadcast[name] = self._projections[name]
        return broadcast

    def compress(self, row: Floats, context: TransformContext) -> Floats:
        parts = []
        for name, tensor in context.split_row(row).items():
            if projection := context.broadcast.get(name):
                matrix = tensor.reshape(len(tensor), -1)
                parts.append((matrix if projection["axis"] else matrix.T) @ projection["basis"])
            else:
                parts.append(tensor)
        return np.concatenate([part.ravel() for part in parts])

    def decompress(self, values: Floats, context: TransformContext) -> Floats:
        row = np.empty(context.length, np.result_type(values, np.float32))
        tensors = context.split_row(row)
        for name, part in self._split_values(values, context).items():
            if projection := context.broadcast.get(name):
                left, right = (part, projection["basis"]) if projection["axis"] else (projection["basis"], part)
                np.matmul(left, right.T, out=tensors[name].reshape(len(left), -1))
            else:
                tensors[name][...] = part
        return row

    def observe_mean(self, values: Floats, context: TransformContext) -> None:
        for name, part in self._split_values(values, context).items():
            if projection := context.broadcast.get(name):
                self._projections[name] = {"axis": 1 - projection["axis"], "basis": _orthonormalize(part)}

    def get_state(self) -> State:
        return {"projections": dict(self._projections)}

    def restore(self, state: State) -> None:
        self._projections = dict(state["projections"])

    def _split_values(self, values: Floats, context: TransformContext) -> dict[str, Floats]:
        """Return each tensor's part of `values`: a factor, (side, rank), or the whole tensor."""
        parts, start = {}, 0
        for name, shape in context.layout:
            part_shape = shape
            if projection := context.broadcast.get(name):
                part_shape = shape[0] if projection["axis"] else math.prod(shape[1:]), self.settings.rank
            parts[name] = values[start : start + math.prod(part_shape)].reshape(part_shape)
            start += parts[name].size
        return parts


def _orthonormalize(matrix: Floats) -> Floats:
    basis: Floats = np.linalg.qr(matrix).Q.astype(np.float32, order="C")
    return basis
