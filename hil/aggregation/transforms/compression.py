"""The transform that runs a `Compressor`: error feedback on the devices, and noise control on the server."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from hil.aggregation.scores import NMSE_DB, compute_nmse_metrics
from hil.aggregation.transforms.base import TransformContext, UpdateTransform
from hil.aggregation.transforms.compressor import Compressor
from hil.arrays import Floats, compute_mean_square
from hil.errors import AirsumError, InputError
from hil.learning.algorithms import Algorithm
from hil.learning.device_state import DeviceStateStore
from hil.link import Cost, Metrics, State
from hil.metrics import Metric
from hil.schemes.base import Aggregate, NoiseBudget, NoiseReport, Scheme
from hil.schemes.planning.noise_control import MAX_LIMIT, NoiseController
from hil.serialization import from_stored, to_stored
from hil.settings import Source
from hil.updates import Dense, Updates

VALUES_SENT = Metric("values_sent")
COMPRESSION_NMSE_DB = Metric("compression_nmse_db")

SIGNIFICANCE = 2.0
"""A sketch's noise dominates the measured correlation, so only this many standard errors change the limit."""
IMBALANCE_SETPOINT = 0.08
IMBALANCE_GAIN = 0.4
"""The noise weight rises with a power of the noise gain, from 0 to 1, which integrates the imbalance's deviation.

So weak devices lose weight for the sake of less noise only while the others' data can replace theirs. Not fitted.
"""
ASSUMED_MEAN_POWER = 0.2
"""The power of the mean over that of the largest update, if the scheme reports none. Typical of the MLP on MNIST."""


class Compression(UpdateTransform):
    """The noise controller sees the decompressed means, because a scheme's own would see only unrelated projections."""

    def __init__(self, compressor: Compressor, scheme: Scheme) -> None:
        """Raise `InputError` if `scheme` cannot carry the values of `compressor`."""
        if scheme.instead_of_mean:
            raise InputError(
                f"it needs a scheme that estimates the mean, but this one delivers {scheme.instead_of_mean}"
            )
        if not (compressor.is_linear or scheme.delivers_rows):
            raise InputError(
                f"{type(compressor).__name__} is not linear: each device sends its own indices or code, which a sum "
                "over the air would destroy; use a digital scheme (noma or orthogonal), or a linear kind such as sketch"
            )
        compressor.prepare(scheme)
        self.compressor = compressor
        # Raising the limit from a low start would take a large part of a compressed run's air time.
        self._controller = NoiseController(MAX_LIMIT)
        self._gain_exponent = 1.0

    def validate_algorithm(self, algorithm_class: type[Algorithm], source: Source) -> None:
        """Raise `InputError` if the algorithm needs each round's own mean, which error feedback does not deliver."""
        if self.compressor.residual_decay and algorithm_class.mean_required_because:
            raise InputError(
                f"{source.name}: compression: error feedback delays part of each mean, but {algorithm_class.__name__} "
                f"requires all of it, because {algorithm_class.mean_required_because}; use sketch or auto"
            )

    def create_broadcast(self, context: TransformContext) -> State:
        self._controller.clip_limit(context.length)
        return self.compressor.create_broadcast(context)

    def encode_update(self, updates: Updates, device_states: DeviceStateStore, context: TransformContext) -> Updates:
        if self.compressor.residual_decay:
            sent_rows = [
                self._compress_with_feedback(row, device, device_states, context)
                for device, row in zip(updates.senders.tolist(), updates.each_row(), strict=True)
            ]
        else:
            sent_rows = [self._compress_row(row, context) for row in updates.each_row()]
        if len(value_counts := {len(values) for values in sent_rows}) > 1:
            raise AirsumError(
                f"{type(self.compressor).__name__}.compress must return the same number of values on all devices, "
                f"not {min(value_counts)} and {max(value_counts)}"
            )
        return Dense(np.stack(sent_rows), updates.senders)

    def get_noise_budget(self, value_count: int, context: TransformContext) -> NoiseBudget | None:
        controller, gain = self._controller, self._compute_noise_gain(value_count, context)
        return NoiseBudget(controller.limit, controller.max_limit, gain, gain**self._gain_exponent)

    def observe_aggregate(self, aggregate: Aggregate, context: TransformContext) -> Aggregate:
        return replace(aggregate, metrics=aggregate.metrics | {VALUES_SENT: len(aggregate.estimate)})

    def decode_mean(self, aggregate: Aggregate, context: TransformContext) -> Aggregate:
        if not self.compressor.is_linear:
            return replace(aggregate, estimate=self._decode_rows(aggregate, context), predicted_error=None)
        values = aggregate.estimate
        estimate = self._decompress_values(values, context)
        self.compressor.observe_mean(values, context)
        report = get_noise_report(aggregate)
        exponent = self._gain_exponent - IMBALANCE_GAIN * (report.imbalance - IMBALANCE_SETPOINT)
        self._gain_exponent = min(max(exponent, 0.0), 1.0)
        kept_fraction, predicted_error = min(len(values) / context.length, 1), None
        variance = report.variance * kept_fraction  # Compression approximately preserves a row's energy.
        if self.compressor.residual_decay:
            self._controller.limit_growth(variance, context.length)
        else:
            self._controller.update_limit(estimate, variance, report.total_weight, SIGNIFICANCE * (1 - kept_fraction))
            # An unbiased estimate from m of d dimensions is error, apart from the fraction m / d of its power.
            channel_error = kept_fraction * (aggregate.predicted_error or 0.0)
            predicted_error = (1 - kept_fraction) * compute_mean_square(estimate) + channel_error
        return replace(aggregate, estimate=estimate, predicted_error=predicted_error)

    def score_round(self, updates: Updates, encoded_updates: Updates, context: TransformContext) -> Metrics:
        """Return the error that the round's estimate would have over an exact channel."""
        if self.compressor.is_linear:
            estimate = self._decompress_values(encoded_updates.mix(context.weights), context)
        else:
            estimate = self._sum_decompressed(zip(context.weights, encoded_updates.each_row(), strict=True), context)
        scores = compute_nmse_metrics(Aggregate(estimate, Cost(), len(context.weights)), updates.mix(context.weights))
        return {COMPRESSION_NMSE_DB: scores[NMSE_DB]}

    def get_state(self) -> State:
        return {
            "compressor": self.compressor.get_state(),
            "controller": to_stored(self._controller),
            "gain_exponent": self._gain_exponent,
        }

    def restore(self, state: State) -> None:
        self.compressor.restore(state["compressor"])
        self._controller = from_stored(NoiseController, state["controller"])
        self._gain_exponent = state["gain_exponent"]

    def _compute_noise_gain(self, value_count: int, context: TransformContext) -> float:
        """An unbiased compressor must scale up what it keeps, and the noise with it. A projection does not."""
        return 1.0 if self.compressor.residual_decay else context.length / value_count

    def _compress_with_feedback(
        self, row: Floats, device: int, device_states: DeviceStateStore, context: TransformContext
    ) -> Floats:
        """Compress `row` plus the device's residual, and stage what the values do not represent.

        Residuals are stored by tensor, so a tensor that is absent from a round keeps its own.
        """
        device_state, corrected_row = device_states.read_state(device), np.array(row)
        residuals, tensors = device_state.get_stored_entries(), context.split_row(corrected_row)
        for name in tensors.keys() & residuals.keys():
            tensors[name] += device_state[name]
        values = self._compress_row(corrected_row, context)
        corrected_row -= self._decompress_values(values, context)
        corrected_row *= self.compressor.residual_decay
        device_states.stage_state(device, residuals | tensors)
        return values

    def _decode_rows(self, aggregate: Aggregate, context: TransformContext) -> Floats:
        assert aggregate.read_row is not None
        assert aggregate.arriving_weight is not None
        weights = context.weights * aggregate.arriving_weight
        rows = ((weights[row], aggregate.read_row(int(context.senders[row]))) for row in np.flatnonzero(weights))
        return self._sum_decompressed(rows, context)

    def _sum_decompressed(self, weighted_rows: Iterable[tuple[float, Floats]], context: TransformContext) -> Floats:
        total = np.zeros(context.length, np.float32)
        for weight, values in weighted_rows:
            total += float(weight) * self._decompress_values(values, context)
        return total

    def _compress_row(self, row: Floats, context: TransformContext) -> Floats:
        values = np.asarray(self.compressor.compress(row, context))
        if values.ndim != 1 or not len(values) or values.dtype.kind != "f":
            raise AirsumError(
                f"{type(self.compressor).__name__}.compress must return a vector of floats, "
                f"not {values.dtype} {values.shape}"
            )
        return values.copy()  # It may be a view of `row`, which then becomes the residual.

    def _decompress_values(self, values: Floats, context: TransformContext) -> Floats:
        row = np.asarray(self.compressor.decompress(values, context))
        if row.shape != (context.length,) or row.dtype.kind != "f":
            raise AirsumError(
                f"{type(self.compressor).__name__}.decompress must return {context.length} floats, "
                f"not {row.dtype} {row.shape}"
            )
        return row


def get_noise_report(aggregate: Aggregate) -> NoiseReport:
    """Return the scheme's report, or one that is inferred from the received values."""
    return aggregate.noise_report or NoiseReport(compute_mean_square(aggregate.estimate) / ASSUMED_MEAN_POWER, 1.0)
