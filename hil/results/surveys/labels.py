"""The labels that files give to placements, states and the other axes, and their natural order."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hil.arrays import Floats, Ints, Numbers
from hil.bench.settings import MAX_MIRRORS
from hil.errors import InputError

MAX_STATE = 2**62
_DIGITS = re.compile(r"([0-9]{1,18})")


def normalize_signs(text: str) -> str:
    """Replace typographic minus signs, and remove the apostrophe with which a spreadsheet marks a number as text."""
    return text.replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-").replace("'", "")


def parse_number(text: str) -> float:
    """Parse `text` as a float with a decimal point or comma, or return NaN."""
    try:
        return float(normalize_signs(text).replace(",", "."))
    except ValueError:
        return math.nan


def _parse_mask(text: str) -> int | None:
    if re.fullmatch(r"0x[0-9a-f]{1,64}|0b[01]{1,256}|[0-9]{1,64}", text):
        return int(text, 10 if text.isdigit() else 0)
    number = parse_number(text)
    return int(number) if number >= 0 and number.is_integer() else None


def _get_sort_key(label: str | float) -> tuple[object, ...]:
    """Order numbers by value, then names in natural order, so that p2 precedes p10."""
    if not isinstance(label, str):
        return 0, label
    if math.isfinite(number := parse_number(label)):
        return 0, number
    text = " ".join(label.casefold().split())
    return 1, [int(part) if index % 2 else part for index, part in enumerate(_DIGITS.split(text))], text


@dataclass(frozen=True)
class Labels:
    """A categorical column: row `i` has the label `values[codes[i]]`. `values` has dtype object if any is text."""

    values: Numbers
    codes: Ints

    @classmethod
    def from_values(cls, values: Sequence[str] | Numbers) -> Labels:
        """Return one row for each of `values`."""
        array = values if isinstance(values, np.ndarray) else np.array(values, dtype=object)
        return cls(array, np.arange(len(array), dtype=np.int32))

    @classmethod
    def concatenate(cls, parts: Sequence[Labels]) -> Labels:
        offsets = np.cumsum([0, *(len(part.values) for part in parts[:-1])]).tolist()
        codes = [part.codes + offset for part, offset in zip(parts, offsets, strict=True)]
        return cls(np.concatenate([part.values for part in parts]), np.concatenate(codes))

    def __getitem__(self, rows: Numbers) -> Labels:
        used_codes, codes = np.unique(self.codes[rows], return_inverse=True)
        return Labels(self.values[used_codes], codes.astype(np.int32))

    def sort_unique(self) -> Labels:
        """Return the same rows, with `values` deduplicated and sorted in natural order."""
        if self.values.dtype != object:
            values, ranks = np.unique(self.values, return_inverse=True)
            return Labels(values, ranks.astype(np.int32)[self.codes])
        rank_by_value: dict[str | float, int] = {}
        sorted_values, previous_key = [], None
        for key, value in sorted(
            ((_get_sort_key(label), label) for label in dict.fromkeys(self.values)), key=lambda pair: pair[0]
        ):
            if key != previous_key:
                sorted_values.append(value)
            rank_by_value[value], previous_key = len(sorted_values) - 1, key
        ranks = np.fromiter(map(rank_by_value.__getitem__, self.values), np.int32, len(self.values))
        return Labels(np.array(sorted_values, dtype=object), ranks[self.codes])

    def to_numbers(self) -> Floats:
        """Return `values` as floats, with NaN for a label that is not a number."""
        if self.values.dtype != object:
            return self.values.astype(float)
        return np.array([parse_number(str(value)) for value in self.values])

    def format_label(self, index: int) -> str:
        """Return `values[index]` as text for a message."""
        value = self.values[index]
        return " ".join(value.split()) if isinstance(value, str) else f"{value:.12g}"


@dataclass(frozen=True)
class StateNumbering:
    """The mirror state number of each state label."""

    labels: Labels
    """Deduplicated and sorted."""
    numbers: Ints
    mirror_count: int | None
    """None unless `numbers` are read as mirror masks."""
    note: str | None = None

    @classmethod
    def from_labels(cls, labels: Labels, *, declared_as_masks: bool) -> StateNumbering:
        """Number the states: a number in any base keeps its value, and names are numbered in natural order.

        `declared_as_masks` says that the file or the pattern identifies its states as mirror masks.
        """
        text_by_label = {value: normalize_signs(str(value)).strip().lower() for value in dict.fromkeys(labels.values)}
        text_by_label = _prefix_bit_strings(text_by_label)
        masks = {value: mask for value, text in text_by_label.items() if (mask := _parse_mask(text)) is not None}
        if len(masks) < len(text_by_label) or max(masks.values()) >= MAX_STATE:
            name_labels = labels.sort_unique()
            numbering = ", ".join(
                f"{number} is {name_labels.format_label(number)}" for number in range(len(name_labels.values))
            )
            note = f"States are numbered in order of their names: {numbering}."
            return cls(name_labels, np.arange(len(name_labels.values)), None, note)
        mask_labels = Labels(np.array([masks[value] for value in labels.values]), labels.codes).sort_unique()
        numbers, mirror_count = mask_labels.values, int(mask_labels.values[-1]).bit_length()
        declared_as_masks |= any(text.startswith(("0x", "0b")) for text in text_by_label.values())
        if mirror_count > MAX_MIRRORS:
            return cls(mask_labels, numbers, None)
        if declared_as_masks or len(numbers) == 2**mirror_count or not _has_constant_step(numbers):
            return cls(mask_labels, numbers, mirror_count)
        return cls(mask_labels, numbers, None, "The states count up, so they are read as numbered patterns.")


def _has_constant_step(numbers: Ints) -> bool:
    """Return whether `numbers` have a constant step, as 1, 2, 3 and 0, 10, 20 do and a sample of masks does not."""
    steps = np.diff(numbers)
    return bool((steps == 1).all() or (len(steps) > 1 and (steps == steps[0]).all()))


def _prefix_bit_strings(text_by_label: dict[object, str]) -> dict[object, str]:
    """Prefix `0b` to the labels if they are bit strings of equal length. Reject ambiguous ones."""
    texts = set(text_by_label.values())
    if not all(re.fullmatch("[01]+", text) for text in texts) or max(map(len, texts)) == 1:
        return text_by_label
    if len(set(map(len, texts))) == 1 and (len(texts) > 2 or min(texts).startswith("0")):
        return {value: f"0b{text}" for value, text in text_by_label.items()}
    if len(texts) > 3:
        longest = max(text_by_label.values(), key=len)
        raise InputError(f"state {longest[:40]!r} may be binary or decimal; write masks as 0b101, 0x5 or 5")
    return text_by_label
