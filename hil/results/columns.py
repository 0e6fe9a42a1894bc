"""Compact storage for the values of one metric over the rounds of a run."""

import itertools
import json
import operator
import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from hil.arrays import Ints, Numbers

_NONE_TYPE = type(None)
_NUMBER_TYPES = {int, float, bool, _NONE_TYPE}


@dataclass(frozen=True)
class Column:
    """A metric in the simplest form that fits all rounds: one number for each round, lists of numbers, or text."""

    values: Numbers
    """Floats with NaN for a missing value, or objects that are `str` or None. Lists are concatenated."""
    list_lengths: Ints | None = None
    """The length of each round's list, if the values are lists."""
    is_integer: bool = False
    """Whether every number was an integer."""

    @classmethod
    def from_cells(cls, cells: Sequence[Any]) -> Column:
        """Build a column from `cells`, one JSON value for each round."""
        numbers, counts, types = cells, None, set(map(type, cells))
        if types - {_NONE_TYPE} == {list}:
            lists = [cell or () for cell in cells] if _NONE_TYPE in types else cells
            numbers, counts = reduce(operator.iconcat, lists, []), np.fromiter(map(len, lists), np.int32, len(lists))
        with suppress(struct.error):  # Most columns hold only numbers, which this converts several times as fast.
            return cls(
                np.frombuffer(struct.pack(f"{len(numbers)}d", *numbers)), counts, float not in map(type, numbers)
            )
        if (types := types if counts is None else set(map(type, numbers))) <= _NUMBER_TYPES:
            with suppress(OverflowError):
                return cls(np.array(numbers, float), counts, float not in types)
        return cls(
            np.array([cell if cell is None or type(cell) is str else json.dumps(cell) for cell in cells], object)
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Column]) -> Column:
        """Return one column with the rounds of all `parts`, in order."""
        forms = {(part.is_text, part.is_list) for part in parts if not part.is_empty}
        if len(forms) > 1:
            return cls.from_cells([cell for part in parts for cell in part.to_cells()])
        is_text, is_list = forms.pop() if forms else (False, False)
        parts = [cls._create_empty(len(part), is_text, is_list) if part.is_empty else part for part in parts]
        counts = (
            np.concatenate([part.list_lengths for part in parts if part.list_lengths is not None]) if is_list else None
        )
        return cls(np.concatenate([part.values for part in parts]), counts, all(part.is_integer for part in parts))

    @classmethod
    def _create_empty(cls, round_count: int, is_text: bool, is_list: bool) -> Column:
        if is_list:
            return cls(np.empty(0), np.zeros(round_count, np.int32), True)
        return cls(np.full(round_count, None if is_text else np.nan), None, True)

    def __len__(self) -> int:
        return len(self.values if self.list_lengths is None else self.list_lengths)

    @property
    def is_text(self) -> bool:
        return bool(self.values.dtype == object)

    @property
    def is_list(self) -> bool:
        return self.list_lengths is not None

    @property
    def is_empty(self) -> bool:
        """Whether no round has a value."""
        return not len(self.values) or not (self.is_text or self.is_list or np.isfinite(self.values).any())

    @property
    def offsets(self) -> Ints:
        """The index in `values` at which each round starts, followed by the end of the last: (rounds + 1,)."""
        return (
            np.arange(len(self) + 1) if self.list_lengths is None else np.concatenate([[0], self.list_lengths.cumsum()])
        )

    def to_cells(self) -> list[Any]:
        """Return one JSON value for each round. A text column returns values of other types as their JSON text."""
        if self.is_text:
            return list(self.values)
        numbers = to_json_numbers(self.values, self.is_integer)
        if self.list_lengths is None:
            return numbers
        return [numbers[start:end] or None for start, end in itertools.pairwise(self.offsets.tolist())]


def to_json_numbers(values: Numbers, is_integer: bool) -> list[Any]:
    """Convert a vector of floats to Python numbers, with None for NaN. They are `int` if `is_integer`."""
    number_type = int if is_integer else float
    return [number_type(value) if value == value else None for value in values.tolist()]
