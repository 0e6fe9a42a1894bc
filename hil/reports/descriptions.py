"""Sentences and statistics about a run, which the terminal and the report share."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hil.arrays import Floats, Numbers
from hil.results.runs import PREVIOUS_CHECKPOINT_FILE
from hil.results.table import RoundTable

BLOCK_VALUE_COUNT = 2**20


def describe_change(change: Mapping[str, Any]) -> str:
    """Describe an entry of a run's or a sweep's `changes`."""
    if change["key"] == "format_version":
        if "after_runs" in change:
            earlier_part, later_part = f"The first {change['after_runs']:,} runs were", "later runs"
        else:
            earlier_part, later_part = f"The rounds up to {change['after_round']:,} were", "later rounds"
        return (
            f"{earlier_part} computed by an earlier release of airsum (stored format {change['old']}). "
            f"After the resume, {later_part} used the corrected behaviour of format {change['new']}."
        )
    if change["new"] == PREVIOUS_CHECKPOINT_FILE:
        return f"The checkpoint was damaged, so the run went on from the one after round {change['after_round']}."
    return "After round {after_round}, {key} changed from {old!s:.200} to {new!s:.200}.".format_map(change)


@np.errstate(invalid="ignore")
def compute_device_means(table: RoundTable, name: str, round_mask: Numbers | None = None) -> Floats:
    """Return each device's mean of the metric `name`: (devices,).

    The mean is over the rounds in which the device has a value and `round_mask`, if given, is true.
    """
    values, device_indices = table.columns[name].values, table.get_entry_indices(table.get_variable(name))
    if round_mask is not None:
        value_mask = np.repeat(round_mask, np.diff(table.columns[name].offsets))
        values, device_indices = values[value_mask], device_indices[value_mask]
    totals, counts = np.zeros(table.device_count), np.zeros(table.device_count)
    for start in range(0, len(values), BLOCK_VALUE_COUNT):
        block = slice(start, start + BLOCK_VALUE_COUNT)
        measured_mask = np.isfinite(values[block])
        totals += np.bincount(device_indices[block], np.where(measured_mask, values[block], 0), table.device_count)
        counts += np.bincount(device_indices[block], measured_mask, table.device_count)
    return totals / counts


def describe_trainer(summary: dict[str, Any]) -> str:
    """Return a sentence that names the trainer, or "" if the run did not record one."""
    return "Trainer: {name} ({reason}).".format_map(summary["trainer"]) if summary["trainer"] else ""
