"""`compression: auto`: a sketch whose size follows the noise limit, or no compression if little would be saved.

Constants marked as fitted were chosen on seeds 0 and 6 of the MNIST jobs of `benchmarks/compressed_training.py`.
"""

import math
from dataclasses import replace

from hil.aggregation.transforms.base import TransformContext
from hil.aggregation.transforms.compression import Compression, get_noise_report
from hil.aggregation.transforms.compressor import Compressor
from hil.aggregation.transforms.sketch import compute_sketch, expand_sketch
from hil.arrays import Floats, compute_mean_square
from hil.learning.device_state import DeviceStateStore
from hil.link import State
from hil.schemes.base import Aggregate, NoiseBudget, Scheme
from hil.updates import Updates

MIN_VALUE_COUNT = 700
"""Fitted: a smaller sketch needs more rounds than it saves."""
MIN_RATIO = 2
"""Updates that would shrink by less than this factor are sent whole. A design choice."""
INITIAL_POWER_LIMIT = 11.0
INITIAL_FRACTION_RANGE = (0.22, 0.5)
FINAL_FRACTION = 0.03
ANNEALING_ROUNDS = 75
"""The sketch may use a falling fraction of the limit: noise costs few rounds early on, but sets the final accuracy.

At first it is `INITIAL_POWER_LIMIT` over the limit's upper bound, within its range. These four are fitted.
"""
POWER_SMOOTHING = 0.3
OVERHEAD_ROUND_COUNT = 3
"""The overhead is the least of this many rounds, because surveys and resends do not recur in every round."""


class Auto(Compressor):
    """A sketch of the broadcast size. `AutoCompression` selects that size."""

    @property
    def residual_decay(self) -> float:
        return 0.0

    def compress(self, row: Floats, context: TransformContext) -> Floats:
        return compute_sketch(row, context.broadcast["value_count"], context)

    def decompress(self, values: Floats, context: TransformContext) -> Floats:
        return expand_sketch(values, context) if context.broadcast else values


class AutoCompression(Compression):
    """A sketch of m of d values multiplies the power of the received mean, with its channel noise, by `d / m`.

    The size is the smallest that keeps this power within a fraction of the noise limit, enlarged where a round's
    overhead makes values cheap. It depends only on what the server received.
    """

    def __init__(self, compressor: Compressor, scheme: Scheme) -> None:
        super().__init__(compressor, scheme)
        self._relative_power: float | None = None
        """The smoothed power of the received mean, over the variance of the largest transmitted row."""
        self._overheads = [0.0]
        """The latest rounds' pilots, guards and padding, as the number of values that would cost as much."""

    def create_broadcast(self, context: TransformContext) -> State:
        self._controller.clip_limit(context.length)
        noise_count = context.length * (self._relative_power or 0.0) / self._compute_power_limit()
        noise_count = max(noise_count, MIN_VALUE_COUNT)
        # An odd size shares no factor of 2 with the tensors' sides, so each sum covers many columns.
        value_count = int(math.sqrt(noise_count * (noise_count + min(self._overheads)))) | 1
        return {"value_count": value_count} if MIN_RATIO * value_count <= context.length else {}

    def encode_update(self, updates: Updates, device_states: DeviceStateStore, context: TransformContext) -> Updates:
        return super().encode_update(updates, device_states, context) if context.broadcast else updates

    def get_noise_budget(self, value_count: int, context: TransformContext) -> NoiseBudget | None:
        """Updates that are too short ever to be compressed stay under the scheme's own controller."""
        return super().get_noise_budget(value_count, context) if context.length > MIN_RATIO * MIN_VALUE_COUNT else None

    def decode_mean(self, aggregate: Aggregate, context: TransformContext) -> Aggregate:
        report, cost = get_noise_report(aggregate), aggregate.cost
        if (reference_power := report.variance * report.total_weight**2) > 0:
            power = compute_mean_square(aggregate.estimate) / reference_power
            previous_power = self._relative_power or power
            self._relative_power = previous_power + POWER_SMOOTHING * (power - previous_power)
        if cost.payload_uses:
            overhead = len(aggregate.estimate) * max(cost.channel_uses / cost.payload_uses - 1, 0.0)
            self._overheads = [*self._overheads, overhead][-OVERHEAD_ROUND_COUNT:]
        decoded = super().decode_mean(aggregate, context)
        return decoded if context.broadcast else replace(decoded, predicted_error=aggregate.predicted_error)

    def _compute_power_limit(self) -> float:
        """Return the limit on the decompressed mean's power, relative to the variance of the largest update."""
        controller, (min_fraction, max_fraction) = self._controller, INITIAL_FRACTION_RANGE
        initial_fraction = min(max(INITIAL_POWER_LIMIT / controller.max_limit, min_fraction), max_fraction)
        annealed_fraction = initial_fraction / (1 + (controller.round_count / ANNEALING_ROUNDS) ** 4)
        return controller.limit * max(annealed_fraction, FINAL_FRACTION)

    def get_state(self) -> State:
        return super().get_state() | {"relative_power": self._relative_power, "overheads": self._overheads}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._relative_power, self._overheads = state["relative_power"], list(state["overheads"])
