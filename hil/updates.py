"""The devices' updates after local training, and their standardization. They need not be stored as one matrix."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from hil.arrays import Array, Floats, Ints, Numbers, to_numpy

MAX_OFFSET_POWER = 100
"""Above this ratio of squared mean to variance, `mean_squares - means**2` loses precision, so rows are centred."""


class UpdateShape(Protocol):
    """The dimensions of a round's updates, without their values."""

    @property
    def senders(self) -> Ints:
        """The device index of each row: (senders,), without duplicates."""

    @property
    def length(self) -> int:
        """The number of values in a row."""


class Payload(Protocol):
    """One row of values for each transmitting device."""

    @property
    def senders(self) -> Ints:
        """The device index of each row: (senders,), without duplicates."""

    @property
    def length(self) -> int:
        """The number of values in a row."""

    def mix(self, weights: Numbers) -> Numbers:
        """Return `weights @ rows` as a new array: (senders,) -> (length,). Real rows require real `weights`."""

    def mean_squares(self) -> Floats:
        """Return each row's mean of |value|^2: (senders,)."""

    def dense(self) -> Numbers:
        """Return all rows: (senders, length). Callers must not modify it. It can be far larger than the payload."""

    def each_row(self) -> Iterator[Numbers]:
        """Return an iterator over the rows of `dense`, which does not keep all of them in memory."""

    def mix_on_device(self, weights: Numbers) -> Array:
        """Return `weights @ rows` as `mix` does, but as a GPU tensor if the rows are on a GPU."""


class Updates(Payload, Protocol):
    """Real rows: model updates, or any vectors to be summed."""

    def means(self) -> Floats:
        """Return each row's mean: (senders,)."""


@dataclass(frozen=True)
class Dense:
    """Rows stored as one matrix, (senders, length): real for `Updates`, real or complex for a `Payload`."""

    rows: Numbers
    senders: Ints

    @property
    def length(self) -> int:
        return int(self.rows.shape[1])

    def mix(self, weights: Numbers) -> Numbers:
        return np.asarray(weights.astype(self.rows.dtype) @ self.rows)

    def means(self) -> Floats:
        return np.asarray(self.rows.mean(axis=1), dtype=np.float64)

    def mean_squares(self) -> Floats:
        return np.asarray(np.vecdot(self.rows, self.rows).real, dtype=np.float64) / self.length

    def dense(self) -> Numbers:
        return self.rows

    def each_row(self) -> Iterator[Numbers]:
        return iter(self.rows)

    mix_on_device = mix


@dataclass(frozen=True)
class ScaledUpdates:
    """Each row of `updates` times its own factor, evaluated lazily."""

    updates: Updates
    factors: Floats
    """(senders,)."""

    @property
    def senders(self) -> Ints:
        return self.updates.senders

    @property
    def length(self) -> int:
        return self.updates.length

    def mix(self, weights: Numbers) -> Numbers:
        return self.updates.mix(weights * self.factors)

    def mix_on_device(self, weights: Numbers) -> Array:
        return self.updates.mix_on_device(weights * self.factors)

    def means(self) -> Floats:
        return self.updates.means() * self.factors

    def mean_squares(self) -> Floats:
        return self.updates.mean_squares() * self.factors**2

    def dense(self) -> Numbers:
        rows = self.updates.dense()
        row_factors = self.factors.astype(rows.dtype)[:, None]
        scaled_rows = rows * row_factors
        return np.asarray(scaled_rows)

    def each_row(self) -> Iterator[Numbers]:
        return (row * factor for row, factor in zip(self.updates.each_row(), self.factors.tolist(), strict=True))


@dataclass(frozen=True)
class Standardization:
    """The offset and the scale that all senders share. Each transmits `(row - offset) / scale`."""

    offset: float
    scale: float
    """Zero only if all rows are zero, in which case the received values do not affect the estimate."""

    @property
    def inverse_scale(self) -> float:
        return 1 / self.scale if self.scale else 0.0


@dataclass(frozen=True)
class UpdateStatistics:
    """The moments that the senders report as side information. Both are (senders,)."""

    means: Floats
    variances: Floats

    @classmethod
    def from_updates(cls, updates: Updates) -> UpdateStatistics:
        means = updates.means()
        variances = np.maximum(updates.mean_squares() - means**2, 0.0)
        if (means**2).max() > MAX_OFFSET_POWER * variances.max():
            means, variances = np.transpose([_compute_moments(row) for row in updates.each_row()])
        return cls(means, variances)

    def compute_powers(self, offset: float = 0.0) -> Floats:
        """Return each row's mean square about `offset`: (senders,)."""
        return self.variances + (self.means - offset) ** 2

    def compute_standardized_powers(self, standardization: Standardization) -> Floats:
        """Return each row's mean square after `standardization`: (senders,)."""
        return self.compute_powers(standardization.offset) * standardization.inverse_scale**2

    def fit_standardization(self, active_mask: Numbers) -> Standardization:
        """Fit the offset and the scale to the rows in `active_mask`, (senders,), since the others do not transmit."""
        if not (self.variances[active_mask].any() or self.means[active_mask].any()):
            active_mask = np.ones(len(self.means), dtype=bool)
        offset = _choose_offset(self.means[active_mask], self.variances[active_mask])
        return Standardization(offset, math.sqrt(self.compute_powers(offset)[active_mask].max()))


@dataclass(frozen=True)
class Standardized:
    """`(rows - offset) / scale`, evaluated lazily."""

    updates: Updates
    offset: float
    scale: float
    """Zero only if all rows are zero, in which case the received values do not affect the estimate."""
    powers: Floats
    """Each row's mean square about `offset`, before scaling: (senders,)."""
    is_centred: bool = False
    """Whether `offset` has already been subtracted from `updates`."""

    @classmethod
    def from_updates(
        cls, updates: Updates, statistics: UpdateStatistics, standardization: Standardization
    ) -> Standardized:
        """Apply `standardization` to `updates`, whose moments are `statistics`."""
        offset, scale = standardization.offset, standardization.scale
        is_centred = offset**2 > MAX_OFFSET_POWER * scale**2
        if is_centred:  # In double precision, since single precision may be unable to represent the offset.
            rows = updates.dense()
            updates = Dense(np.subtract(rows, offset, out=np.empty_like(rows), dtype=np.float64), updates.senders)
        return cls(updates, offset, scale, statistics.compute_powers(offset), is_centred)

    @property
    def offsets(self) -> Floats:
        """The common offset, once for each row: (senders,)."""
        return np.full(len(self.powers), self.offset)

    @property
    def senders(self) -> Ints:
        return self.updates.senders

    @property
    def length(self) -> int:
        return self.updates.length

    @property
    def _inverse_scale(self) -> float:
        return 1 / self.scale if self.scale else 0.0

    def mix(self, weights: Numbers) -> Numbers:
        return to_numpy(self.mix_on_device(weights))

    def mix_on_device(self, weights: Numbers) -> Array:
        mixed = self.updates.mix_on_device(weights * self._inverse_scale)
        if self.offset and not self.is_centred:
            mixed -= float(weights.sum()) * self.offset * self._inverse_scale
        return mixed

    def mean_squares(self) -> Floats:
        return self.powers * self._inverse_scale**2

    def dense(self) -> Numbers:
        return self._standardize_values(self.updates.dense())

    def each_row(self) -> Iterator[Numbers]:
        return map(self._standardize_values, self.updates.each_row())

    def _standardize_values(self, values: Numbers) -> Numbers:
        return np.asarray(
            (values - self.offset if self.offset and not self.is_centred else values) * self._inverse_scale
        )


def standardize(updates: Updates) -> Standardized:
    """Subtract one common offset from all rows, and divide them by the largest root mean square that remains.

    A common scale preserves the sum, and the largest keeps every device within its power budget. The offset is zero
    unless all rows share a mean that is large relative to their spread. It is rounded to a multiple of that spread,
    so the rows' means are still transmitted over the channel.

    Args:
        updates: One row for each sender.

    Returns:
        The standardized rows, as a burst's payload. Its `scale` and `offsets`, (senders,), invert the mapping.
    """
    statistics = UpdateStatistics.from_updates(updates)
    standardization = statistics.fit_standardization(np.ones(len(updates.senders), dtype=bool))
    return Standardized.from_updates(updates, statistics, standardization)


def _compute_moments(row: Numbers) -> tuple[float, float]:
    """Return the mean and the variance. Shifting by the first value gives a constant row a variance of exactly 0."""
    shifted = np.subtract(row, row[0], dtype=np.float64)
    return float(shifted.mean() + row[0]), float(shifted.var())


def _choose_offset(means: Floats, variances: Floats) -> float:
    """Return the level that all rows share, rounded to a multiple of their largest deviation from it.

    The level is the point nearest zero in the range of `means`, so one row with a large mean cannot raise it.
    Scalars and constant rows get no offset, because it would be their whole content.
    """
    if not variances.any():
        return 0.0
    level = min(max(0.0, float(means.min())), float(means.max()))
    if not level:
        return 0.0
    step = math.sqrt((variances + (means - level) ** 2).max())
    return round(level / step) * step
