"""The `Scheme` interface. To write your own scheme, subclass it and name it as `kind: module:Class`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from hil.arrays import Floats
from hil.errors import InputError
from hil.link import Cost, Link, LinkInfo, Metrics, State
from hil.settings import Settings
from hil.updates import Updates

FLOAT_BYTES = 4
"""Side information is counted in single precision."""


@dataclass(frozen=True)
class NoiseBudget:
    """The state of a noise controller outside the scheme, which sees the estimate after decompression."""

    limit: float
    max_limit: float
    """As in `NoiseController`, for the decompressed estimate."""
    gain: float
    """The factor by which decompression multiplies the relative noise variance."""
    noise_weight_factor: float = 1.0
    """The factor on the objective's noise weight. A higher one gives less noise, and weak devices less weight."""


@dataclass(frozen=True)
class NoiseReport:
    """What a noise controller needs from the scheme. The first two are as in `NoiseController.update_limit`."""

    variance: float
    total_weight: float
    imbalance: float = 0.0
    """The result of `measure_imbalance`."""


@dataclass(frozen=True)
class Aggregate:
    """The result of one round of a scheme.

    Attributes:
        estimate: The estimate of `sum_k weights[k] * updates[k]`: (length,).
        cost: The total cost of the round's soundings and receptions.
        participants: How many senders arrive with more than half of their intended weight.
        predicted_error: The mean squared error per value that the scheme expects.
        metrics: Stored with the round. A list has one entry for each sender.
        snapshot: Larger values, such as gains and powers. A run stores only the latest snapshot.
        arriving_weight: Each sender's effective weight in the estimate, divided by its intended weight: (senders,).
        fault: The fault that remained after all resends. Training stores it and continues; a single sum raises an
            error.
        skipped: Whether the estimate is unusable, so that training must leave the model unchanged.
        side_information_bytes: Bytes that bypassed the channel, except the precoders and `standardize`'s statistics,
            which airsum counts.
        noise_report: The input of a noise controller outside the scheme, if the scheme limits its noise.
        read_row: Returns the received row of a device whose `arriving_weight` is positive, if the scheme
            `delivers_rows`.
    """

    estimate: Floats
    cost: Cost
    participants: int
    predicted_error: float | None = None
    metrics: Metrics = field(default_factory=dict)
    snapshot: Metrics = field(default_factory=dict)
    arriving_weight: Floats | None = None
    fault: str | None = None
    skipped: bool = False
    side_information_bytes: int = 0
    noise_report: NoiseReport | None = None
    read_row: Callable[[int], Floats] | None = None


def count_participants(arriving_weight: Floats) -> int:
    """Return the number of senders whose relative weight in `arriving_weight`, (senders,), exceeds one half."""
    return int(np.count_nonzero(arriving_weight > 0.5))


class Scheme(ABC):
    """An aggregation scheme. One instance serves one run, so it may keep channel state between rounds.

    Attributes:
        settings_model: Validates the keys other than `kind`.
        sum_defaults: The keys whose default for single sums differs from that for training.
        instead_of_mean: A description of the estimate, if it does not estimate the mean.
        supports_subcarriers: Whether the scheme can run on a link that has a `subcarrier_basis`.
        sums_integers_exactly: Whether integer rows of equal weight give their exact mean, so that a sum of them is
            returned as integers.
        delivers_rows: Whether the server receives each row separately, as `Aggregate.read_row`.
        settings: The validated keys, as an instance of `settings_model`.
    """

    settings_model: ClassVar[type[Settings]] = Settings
    sum_defaults: ClassVar[Mapping[str, Any]] = {}
    instead_of_mean: ClassVar[str] = ""
    supports_subcarriers: ClassVar[bool] = False
    sums_integers_exactly: ClassVar[bool] = False
    delivers_rows: ClassVar[bool] = False

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def check(self, info: LinkInfo) -> None:  # noqa: B027
        """Called before the first round. Raise `InputError("scheme.KEY: ...")` if the settings do not fit `info`."""

    def set_noise_budget(self, budget: NoiseBudget | None) -> None:  # noqa: B027
        """Called before each compressed round. A scheme that limits its noise follows `budget`, unless it is None."""

    @abstractmethod
    def aggregate(self, updates: Updates, weights: Floats, link: Link, rng: np.random.Generator) -> Aggregate:
        """Estimate the weighted mean of the updates over the link.

        Args:
            updates: One row for each sender.
            weights: The intended weights, (senders,). They are positive and sum to 1.
            link: The link to the receiver.
            rng: The generator for this round.

        Returns:
            The estimate, with its cost and the senders' weights.
        """

    def state(self) -> State:
        """Return everything that later rounds depend on, for checkpoints."""
        return {}

    def restore(self, state: State) -> None:
        """Restore what `state` returned."""
        if state:
            raise InputError(f"{type(self).__name__} has a state() but no restore(state); add one, and resume again")
