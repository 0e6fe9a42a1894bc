"""Selecting the trace and the frequencies to read from a file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hil.arrays import Floats
from hil.errors import InputError

MAX_RELATIVE_OFFSET = 0.01
"""The maximum distance from a requested carrier to the nearest measured frequency, as a fraction of the carrier."""
FREQUENCY_TOLERANCE = 1e-6
"""Files round their frequencies, so two whose relative difference is within this are treated as equal."""
MAX_LISTED_ITEMS = 16


@dataclass(frozen=True)
class Selection:
    carriers_hz: tuple[float, ...] = ()
    trace: str | None = None

    def select_trace(self, names: Sequence[str]) -> int:
        """Return the index of `trace` in `names`. `S21` also matches `Trc1_S21`. An unnamed trace has the name ''."""
        if self.trace is None:
            matches = list(range(len(names)))
        elif names.count(self.trace) == 1:
            return names.index(self.trace)
        else:
            trace_words = _split_words(self.trace)
            matches = [index for index, name in enumerate(names) if _split_words(name) == trace_words]
            matches = matches or [
                index for index, name in enumerate(names) if trace_words and trace_words <= _split_words(name)
            ]
        if len(matches) == 1:
            return matches[0]
        if not matches:
            available_text = f"only {_format_names(names)}" if any(names) else "and its gains have no name"
            raise InputError(f"the file has no trace {self.trace}, {available_text}")
        raise InputError(
            f"the file has the traces {_format_names([names[index] for index in matches])}; "
            "choose one with --trace, or survey_trace in a bench file"
        )

    def select_carriers(self, frequencies_hz: Floats, *, is_sweep: bool) -> Floats:
        """Return the elements of `frequencies_hz` that are nearest to `carriers_hz`.

        Without `carriers_hz`, all are returned, unless `is_sweep`: a sweep's frequencies are too many and too
        correlated.
        """
        measured_hz = np.unique(frequencies_hz)
        if not self.carriers_hz:
            if is_sweep and len(measured_hz) > 1:
                raise InputError(
                    f"it has {describe_frequencies(measured_hz)}; "
                    "choose one with --carrier, or survey_carrier_hz in a bench file"
                )
            return measured_hz
        if not len(measured_hz):
            raise InputError("the file contains no frequency values, so no carrier can be selected")
        requested_hz = np.array(self.carriers_hz)
        nearest_indices = np.abs(measured_hz - requested_hz[:, None]).argmin(axis=1)
        nearest_hz = measured_hz[nearest_indices]
        in_range_mask = (measured_hz[0] * (1 - FREQUENCY_TOLERANCE) <= requested_hz) & (
            requested_hz <= measured_hz[-1] * (1 + FREQUENCY_TOLERANCE)
        )
        matched_mask = in_range_mask & (np.abs(nearest_hz - requested_hz) <= MAX_RELATIVE_OFFSET * requested_hz)
        if not matched_mask.all():
            unmatched_text = format_frequency(requested_hz[matched_mask.argmin()])
            raise InputError(
                f"the file has no frequency at or near {unmatched_text} Hz, but {describe_frequencies(measured_hz)}"
            )
        return np.unique(nearest_hz)


def format_frequency(frequency_hz: float) -> str:
    """Format `frequency_hz` as a command-line option accepts it: 3.5e9 or 915e6."""
    exponent = next((exponent for exponent in (9, 6) if 10**exponent <= abs(frequency_hz)), 0)
    return f"{frequency_hz / 10**exponent:.9g}" + (f"e{exponent}" if exponent else "")


def describe_frequencies(frequencies_hz: Floats) -> str:
    if len(frequencies_hz) <= MAX_LISTED_ITEMS:
        return (
            f"the frequenc{'ies' if len(frequencies_hz) > 1 else 'y'} "
            f"{', '.join(map(format_frequency, frequencies_hz))} Hz"
        )
    first_text, second_text, last_text = map(format_frequency, frequencies_hz[[0, 1, -1]])
    return f"{len(frequencies_hz):,} frequencies: {first_text}, {second_text}, ..., {last_text} Hz"


def _split_words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", name.casefold()))


def _format_names(names: Sequence[str]) -> str:
    listed_text = ", ".join(f"{name:.40}" or "one with no name" for name in names[:MAX_LISTED_ITEMS])
    return listed_text + (f" and {len(names) - MAX_LISTED_ITEMS} more" if len(names) > MAX_LISTED_ITEMS else "")
