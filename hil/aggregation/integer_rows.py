"""Conversion between integer rows and the float64 rows and mean of a scheme that sums integers exactly."""

from dataclasses import dataclass

import numpy as np

from hil.arrays import Floats, Ints, Numbers
from hil.errors import InputError
from hil.schemes.digital_sum.quantization import MAX_EXACT_SUM

WORD_BITS = 32


@dataclass(frozen=True)
class IntegerRows:
    """Integer rows in float64, in which their sum is exact."""

    rows: Floats
    """(row_count, length). If `is_split`, the high words of a row are followed by its low words."""
    is_split: bool
    is_unsigned: bool
    """Whether the rows are uint64, which int64 cannot hold."""
    name: str
    """The name of the rows in error messages."""

    @classmethod
    def from_array(cls, integers: Numbers, name: str) -> IntegerRows:
        """Convert `integers`, (row_count, length), which has an integer or boolean dtype."""
        is_split = len(integers) * max(int(integers.max()), -int(integers.min())) > MAX_EXACT_SUM
        words = np.hstack([integers >> WORD_BITS, integers & (2**WORD_BITS - 1)]) if is_split else integers
        return cls(words.astype(np.float64), is_split, integers.dtype.kind == "u" and integers.itemsize == 8, name)

    def restore_sum(self, mean: Floats) -> Ints:
        """Return the sum of the integers, (length,), in int64 or uint64, from the exact `mean` of `rows`."""
        dtype = np.dtype(np.uint64 if self.is_unsigned else np.int64)
        sums = np.rint(mean * len(self.rows)).astype(dtype)
        if not self.is_split:
            return sums
        high_words, low_words = np.split(sums, 2)
        high_words = high_words + (low_words >> WORD_BITS)
        limits = np.iinfo(dtype)
        overflow_mask = (high_words < limits.min >> WORD_BITS) | (high_words > limits.max >> WORD_BITS)
        if overflow_mask.any():
            raise InputError(f"{self.name}: the sum of column {overflow_mask.argmax()} overflows {dtype}")
        return np.asarray((high_words << WORD_BITS) | (low_words & (2**WORD_BITS - 1)))
