"""The grid that all devices share, and the conversion between values and the code's data symbols."""

import math
from dataclasses import dataclass
from itertools import count

import numpy as np

from hil.arrays import Floats, Ints
from hil.schemes.digital_sum.reed_solomon import MAX_SUM
from hil.seeds import create_rng

MAX_EXACT_SUM = 2**50
"""An integer sum up to this magnitude is recovered from its float64 mean, with a margin for rounding."""
MAX_LIMB_BASE = 1024
"""A larger level is split into limbs, because the field, and with it each parity symbol, grows with the base."""
RANGE_BYTES = 17
"""Two float64 values and a flag."""


def measure_range(row: Floats) -> Floats:
    """Return the bounds of an interval that contains `row` and zero, and 1 if `row` holds only integers, or else 0."""
    return np.array([row.min(initial=0), row.max(initial=0), np.array_equal(row, np.rint(row))], dtype=np.float64)


@dataclass(frozen=True)
class SumQuantization:
    """A device rounds `factor * value / step` to an integer, subtracts `offset`, and sends that level's limbs."""

    senders: tuple[int, ...]
    factors: tuple[float, ...]
    """Each sender's weight, divided by the largest."""
    step: float
    offset: int
    level_count: int
    rounding_seed: int | None
    """With a device's index, it keys that device's stochastic rounding. None if the values are integers already."""

    @classmethod
    def from_ranges(
        cls, senders: Ints, weights: Floats, ranges: Floats, bit_depth: int, rounding_seed: int
    ) -> SumQuantization:
        """Fit the grid to `ranges`, (senders, 3), from `measure_range`. Integers of equal weight keep their values."""
        factors = weights / weights.max()
        minimum, maximum = float((factors * ranges[:, 0]).min()), float((factors * ranges[:, 1]).max())
        devices, device_factors = tuple(senders.tolist()), tuple(factors.tolist())
        if ranges[:, 2].all() and factors.min() == 1 and len(senders) * max(-minimum, maximum) <= MAX_EXACT_SUM:
            return cls(devices, device_factors, 1.0, int(minimum), max(int(maximum - minimum) + 1, 2), None)
        # One spare level lets the grid contain zero, so that the zeros of a sparse row have no rounding error.
        step = (maximum - minimum) / (2**bit_depth - 2) or 1.0
        return cls(devices, device_factors, step, math.floor(minimum / step), 2**bit_depth, rounding_seed)

    @property
    def limb_count(self) -> int:
        """The number of data symbols for each value."""
        max_base = min(MAX_LIMB_BASE, MAX_SUM // len(self.senders))
        return next(limb_count for limb_count in count(1) if max_base**limb_count >= self.level_count)

    @property
    def limb_base(self) -> int:
        """Every data symbol is below this."""
        base: int = math.floor(self.level_count ** (1 / self.limb_count))
        return base if base**self.limb_count >= self.level_count else base + 1

    @property
    def rounding_variance(self) -> float:
        """The error variance of a sum, for values that are uniformly distributed between the grid's points."""
        return 0.0 if self.rounding_seed is None else len(self.senders) * self.step**2 / 6

    def quantize_row(self, row: Floats, device: int, factor: float) -> Ints:
        """Return the data symbols of `row`: (length,) -> (length * limb_count,)."""
        scaled = np.multiply(row, factor, dtype=np.float64)
        scaled /= self.step
        scaled -= self.offset
        if self.rounding_seed is not None:
            scaled += create_rng(self.rounding_seed, "rounding", device).random(len(row))
        levels = scaled.clip(0, self.level_count - 1, out=scaled).astype(np.int64)
        return split_digits(levels, (self.limb_base,) * self.limb_count).astype(np.int16).ravel()

    def dequantize_sum(self, symbol_sums: Ints) -> Floats:
        """Return `factors @ rounded rows` from the sum of all senders' data symbols: -> (length,)."""
        levels = combine_digits(symbol_sums.reshape(-1, self.limb_count), (self.limb_base,) * self.limb_count)
        return np.asarray((levels + len(self.senders) * self.offset) * self.step)


def split_digits(numbers: Ints, radices: tuple[int, ...]) -> Ints:
    """Return the mixed-radix digits of `numbers`, least significant first: (...) -> (..., len(radices)).

    Every number must be below the product of `radices`.
    """
    digits = np.empty((*numbers.shape, len(radices)), dtype=numbers.dtype)
    for index, radix in enumerate(radices[:-1]):
        quotients = numbers // radix
        digits[..., index], numbers = numbers - radix * quotients, quotients
    digits[..., -1] = numbers
    return digits


def combine_digits(digits: Ints, radices: tuple[int, ...]) -> Ints:
    """Invert `split_digits`. It is linear, so the sums of digits give the sums of numbers."""
    return np.asarray(digits @ np.cumprod((1, *radices[:-1])))
