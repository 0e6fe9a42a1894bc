"""The interface of a transform, such as a compressor or a privacy mechanism."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from hil.arrays import Floats, Ints
from hil.learning.device_state import DeviceStateStore
from hil.link import LinkInfo, Metrics, State
from hil.schemes.base import Aggregate, NoiseBudget
from hil.seeds import create_rng
from hil.updates import Updates

type TensorLayout = tuple[tuple[str, tuple[int, ...]], ...]
"""The name and the shape of each tensor of a row, in the order of its columns."""


@dataclass(frozen=True)
class TransformContext:
    """What both sides of a transform know in one round. It contains no update values.

    Attributes:
        round_index: The round's index, counted from 1.
        seed: The run's seed. With `round_index`, it keys the random streams that both sides share.
        link_info: The link's constant properties.
        senders: The device index of each row: (sender_count,).
        weights: Each row's weight in the mean: (sender_count,).
        length: The length of a row before this transform, which `decode_mean` restores.
        layout: The tensors of a row before this transform. Their sizes sum to `length`.
        broadcast: This round's result of `create_broadcast`: the only server state that a device may use.
    """

    round_index: int
    seed: int
    link_info: LinkInfo
    senders: Ints
    weights: Floats
    length: int
    layout: TensorLayout = ()
    broadcast: State = field(default_factory=dict)

    def create_rng(self, purpose: str) -> np.random.Generator:
        """Return the round's generator for `purpose`, which draws the same numbers on the server and on all devices."""
        return create_rng(self.seed, purpose, self.round_index)

    def split_row(self, row: Floats) -> dict[str, Floats]:
        """Return views of `row`, (length,), by the names and in the shapes of `layout`."""
        stops = accumulate(math.prod(shape) for _, shape in self.layout)
        return {
            name: row[stop - math.prod(shape) : stop].reshape(shape)
            for (name, shape), stop in zip(self.layout, stops, strict=True)
        }


def fit_layout(layout: TensorLayout, length: int) -> TensorLayout:
    """Return a layout for `length` values: `layout`, repeated if a row holds several models, or else one vector."""
    size = sum(math.prod(shape) for _, shape in layout)
    if size == length:
        return layout
    if size and length % size == 0:
        return tuple((f"{index}/{name}", shape) for index in range(length // size) for name, shape in layout)
    return ((f"vector of {length}", (length,)),)


class UpdateTransform(ABC):
    """Devices apply a list of transforms in order, and the server inverts them in reverse order."""

    def create_broadcast(self, context: TransformContext) -> State:
        """Server side: return the round's `context.broadcast`, as numbers and arrays in dicts. It is charged."""
        return {}

    @abstractmethod
    def encode_update(self, updates: Updates, device_states: DeviceStateStore, context: TransformContext) -> Updates:
        """Device side: return the rows to transmit, of any one length, for the same senders.

        Args:
            updates: One row for each sender. A remote device passes only its own.
            device_states: This transform's store. A staged state is committed only if the round uses its device.
            context: The round.
        """

    def get_noise_budget(self, value_count: int, context: TransformContext) -> NoiseBudget | None:
        """Server side: return the scheme's noise budget for rows of `value_count` values, or None for its own."""
        return None

    def decode_mean(self, aggregate: Aggregate, context: TransformContext) -> Aggregate:
        """Server side: return `aggregate` with an estimate of `context.length` values. Skipped rounds omit this call.

        Use `dataclasses.replace`, also to add to `metrics`, `cost` and `side_information_bytes`.
        """
        return aggregate

    def observe_aggregate(self, aggregate: Aggregate, context: TransformContext) -> Aggregate:
        """Server side: account for `aggregate` in every round, also a skipped one. It precedes `decode_mean`."""
        return aggregate

    def score_round(self, updates: Updates, encoded_updates: Updates, context: TransformContext) -> Metrics:
        """Return metrics that need the true rows before and after `encode_update`. It must change no state."""
        return {}

    def get_state(self) -> State:
        """Return the server side's state, for a checkpoint."""
        return {}

    def restore(self, state: State) -> None:  # noqa: B027 - A stateless transform has nothing to restore.
        """Restore a result of `get_state`."""
