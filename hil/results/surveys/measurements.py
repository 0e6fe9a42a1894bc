"""Labelled gains from files of any format, and their conversion to a `Survey`."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hil.arrays import Complexes, Floats, Ints
from hil.channel.survey import Survey, validate_survey_size
from hil.errors import InputError
from hil.results.surveys.labels import Labels, StateNumbering
from hil.results.surveys.selection import Selection, describe_frequencies

AXES = ("placement", "carrier", "device", "repeat", "state")
REQUIRED_AXES = ("placement", "state")


@dataclass(frozen=True)
class Measurements:
    """Rows, each with a gain and a label on every axis that the file has."""

    gains: Complexes
    labels: dict[str, Labels]
    line_numbers: Ints | None = None
    """The line number of each row in its file."""
    declared_as_masks: bool = False
    """Whether the file identifies its states as mirror masks."""
    notes: tuple[str, ...] = ()

    @classmethod
    def from_sweep(cls, frequencies_hz: Floats, gains: Complexes) -> Measurements:
        """Convert one analyzer trace. Where its segments overlap, the first measurement of a frequency is used."""
        unique_frequencies_hz, indices = np.unique(frequencies_hz, return_index=True)
        return cls(gains[indices], {"carrier": Labels.from_values(unique_frequencies_hz)})

    @classmethod
    def concatenate(cls, parts: Sequence[Measurements]) -> Measurements:
        """Return the rows of all `parts`, which must have the same axes."""
        validate_survey_size(0, sum(len(part.gains) for part in parts))
        line_numbers = [part.line_numbers for part in parts if part.line_numbers is not None]
        return replace(
            parts[0],
            gains=np.concatenate([part.gains for part in parts]),
            labels={axis: Labels.concatenate([part.labels[axis] for part in parts]) for axis in parts[0].labels},
            line_numbers=np.concatenate(line_numbers) if len(line_numbers) == len(parts) else None,
        )

    def select_carriers(self, selection: Selection) -> Measurements:
        """Return the rows at the frequencies that `selection` chooses."""
        is_sweep = not self.labels.keys() >= set(REQUIRED_AXES)
        carriers = self.labels.get("carrier", Labels.from_values([]))
        if not selection.carriers_hz and not (is_sweep and len(carriers.values)):
            return self
        frequencies_hz = carriers.to_numbers()
        is_number = np.isfinite(frequencies_hz)  # The others are comments, unless they are the majority.
        if 2 * is_number.sum() < len(is_number):
            example = carriers.format_label(int(is_number.argmin()))
            raise InputError(f"the frequency {example[:40]!r} is not a plain number; write it as 3500000000 or 3.5e9")
        selected_hz = selection.select_carriers(frequencies_hz[is_number], is_sweep=is_sweep)
        row_indices = np.flatnonzero(np.isin(frequencies_hz, selected_hz)[carriers.codes])
        labels = self.labels | {"carrier": Labels(frequencies_hz, carriers.codes)}
        return replace(
            self,
            gains=self.gains[row_indices],
            labels={axis: axis_labels[row_indices] for axis, axis_labels in labels.items()},
            line_numbers=None if self.line_numbers is None else self.line_numbers[row_indices],
            notes=(*self.notes, f"The gains are those at {describe_frequencies(selected_hz)}."),
        )

    def to_survey(self) -> Survey:
        """Arrange the gains along `AXES`. Raise `InputError` if a combination of labels is missing or duplicated."""
        states = StateNumbering.from_labels(self.labels["state"], declared_as_masks=self.declared_as_masks)
        validate_survey_size(len(states.numbers), len(self.gains))
        axes = {axis: self.labels[axis].sort_unique() for axis in AXES[:-1] if axis in self.labels}
        axes["state"] = states.labels
        try:
            cell_indices = compute_cell_indices(axes)
        except GridError as error:
            if not error.row_indices:
                raise InputError(f"no line gives {error.cell_description}; every placement needs every state") from None
            lines_text = (
                "two lines"
                if self.line_numbers is None
                else "lines {} and {}".format(*self.line_numbers[list(error.row_indices)])
            )
            advice = "remove one, or distinguish them in a column named repeat, device or carrier"
            raise InputError(f"{lines_text} both give {error.cell_description}; {advice}") from None
        gains = np.empty(len(cell_indices), complex)
        gains[cell_indices] = self.gains
        shape = [len(axes[axis].values) if axis in axes else 1 for axis in AXES]
        notes = (*self.notes, states.note) if states.note else self.notes
        carriers_hz = axes.get("carrier", Labels.from_values([])).to_numbers()
        return Survey(
            gains.reshape(shape),
            states.numbers,
            mirror_count=states.mirror_count,
            notes=notes,
            carriers_hz=tuple(carriers_hz.tolist()) if np.isfinite(carriers_hz).all() else (),
        )


def check_axes(column_axes: Collection[str], path_axes: Collection[str]) -> None:
    """Raise `InputError` if an axis is in both `column_axes` and `path_axes`, or a required one is in neither."""
    if duplicate_axes := [axis for axis in path_axes if axis in column_axes]:
        raise InputError(
            f"the file has a column for the {duplicate_axes[0]}, so the pattern cannot name the {duplicate_axes[0]} too"
        )
    if missing_axes := " and ".join(
        axis for axis in REQUIRED_AXES if axis not in column_axes and axis not in path_axes
    ):
        raise InputError(
            f"the file does not specify which {missing_axes} its gains belong to; give the {missing_axes} in a column, "
            "or in the files' names with a pattern such as 'rx_{placement}/{state}.s2p'"
        )


class GridError(Exception):
    """A combination of labels that has two rows, given by `row_indices`, or none."""

    def __init__(self, axes: Mapping[str, Labels], indices: Sequence[int], row_indices: Sequence[int] = ()) -> None:
        self.labels = {axis: axes[axis].format_label(index) for axis, index in zip(axes, indices, strict=True)}
        self.cell_description = ", ".join(f"{axis} {label:.40}" for axis, label in self.labels.items())
        self.row_indices = tuple(row_indices)


def compute_cell_indices(axes: Mapping[str, Labels]) -> Ints:
    """Return each row's flat index in the grid of all labels of `axes`.

    Raises:
        GridError: The rows do not fill each cell exactly once.
    """
    shape = [len(labels.values) for labels in axes.values()]
    row_count = len(next(iter(axes.values())).codes)
    # The first error is within the first row_count + 1 cells, so all later cells share one index, to bound memory.
    cell_count, cell_indices = min(math.prod(shape), row_count + 1), np.zeros(row_count, np.int64)
    for length, labels in zip(shape, axes.values(), strict=True):
        cell_indices *= length
        cell_indices += labels.codes
        np.minimum(cell_indices, cell_count, out=cell_indices)
    counts = np.bincount(cell_indices, minlength=cell_count)[:cell_count]
    if (counts == 1).all():
        return cell_indices
    invalid_index = int(counts.argmax() if counts.max() > 1 else counts.argmin())
    indices = [invalid_index // math.prod(shape[axis + 1 :]) % length for axis, length in enumerate(shape)]
    raise GridError(axes, indices, np.flatnonzero(cell_indices == invalid_index)[:2].tolist())
