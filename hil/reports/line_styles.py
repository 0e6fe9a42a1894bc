"""The colour, marker and dashes of each line. A scheme has the same style in every figure of every report."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

COLOURS = ("#0072B2", "#000000", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#7F3C8D", "#8C6D31", "#7F7F7F")
"""The first seven are Okabe and Ito's, which colour-blind readers can distinguish."""
MARKERS, DASHES = "os^Dvx+*P", ("-", "--", "-.", ":")
"""These distinguish the lines in greyscale print."""
SCHEME_KINDS = (
    "mirror",
    "ideal",
    "truncated_inversion",
    "tdma",
    "majority_vote",
    "noma",
    "orthogonal",
    "zero_forcing",
    "digital_sum",
)
"""Each built-in scheme has the style at its index in this tuple."""


@dataclass(frozen=True)
class LineStyle:
    index: int

    @property
    def options(self) -> dict[str, str]:
        """The keyword arguments for matplotlib's `plot`."""
        choices = {"color": COLOURS, "marker": MARKERS, "linestyle": DASHES}
        return {name: values[self.index % len(values)] for name, values in choices.items()}


def assign_line_styles(kind_by_label: Mapping[str, str]) -> dict[str, LineStyle]:
    """Return a style for each label in `kind_by_label`. A scheme's first line gets its style, others unused ones."""
    first_labels = {kind: label for label, kind in reversed(list(kind_by_label.items())) if kind in SCHEME_KINDS}
    style_indices = {label: SCHEME_KINDS.index(kind) for kind, label in first_labels.items()}
    used_indices = set(style_indices.values())
    unused_indices = (index for index in itertools.count() if index not in used_indices)
    return {
        label: LineStyle(style_indices[label] if label in style_indices else next(unused_indices))
        for label in kind_by_label
    }
