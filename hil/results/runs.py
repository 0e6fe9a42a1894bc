"""The files of a run directory, and their reader. This module imports no torch and executes no user code."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hil.arrays import Floats
from hil.errors import InputError
from hil.results.files import read_json
from hil.results.migrations.metadata import migrate_summary
from hil.results.rounds_log import RoundRecord, read_blocks
from hil.results.table import RoundTable, assign_variable_names, transpose_records

if TYPE_CHECKING:
    import xarray

FORMAT_VERSION = 3

SUMMARY_FILE = "summary.json"
ROUNDS_FILE = "rounds.jsonl"
SNAPSHOT_FILE = "channel.json"
CHECKPOINT_FILE = "checkpoint.pt"
PREVIOUS_CHECKPOINT_FILE = "checkpoint.previous.pt"
MODEL_FILE = "model.pt"
REPORT_FILE = "report.html"
EXPERIMENT_FILE = "experiment.yaml"
BENCH_FILE = "bench.yaml"
FILE_NAMES = (
    SUMMARY_FILE,
    ROUNDS_FILE,
    SNAPSHOT_FILE,
    CHECKPOINT_FILE,
    PREVIOUS_CHECKPOINT_FILE,
    MODEL_FILE,
    REPORT_FILE,
    EXPERIMENT_FILE,
    BENCH_FILE,
)

COST_METRICS = ("time_units", "channel_uses", "air_time_s", "energy")
SCALAR_METRICS = (
    *COST_METRICS,
    "elapsed_s",
    "accuracy",
    "loss",
    "nmse_db",
    "predicted_nmse_db",
    "participants",
    "turns",
    "skipped",
)
"""The metrics that readers require to be one number for each round."""
SUMMARY_TYPES = {"status": str, "rounds": int, "level": str, "scheme": str, "devices": int, "transmitters": int}
SUMMARY_TYPES |= dict.fromkeys(("link", "experiment", "bench", "versions", "folders"), dict)


@dataclass(frozen=True)
class Run:
    """The summary and the rounds of one training run."""

    run_directory: Path | None
    """None for a run that was kept in memory."""
    summary: dict[str, Any]
    table: RoundTable = field(repr=False)
    snapshot: dict[str, Any] = field(repr=False)
    """The scheme's latest gains and powers."""
    _read_records: Callable[[], Iterable[RoundRecord]] = field(repr=False)

    @classmethod
    def from_records(cls, summary: dict[str, Any], records: list[RoundRecord], snapshot: dict[str, Any]) -> Run:
        """Build a run that has no directory from `records`, one for each round."""
        return cls(
            None, summary, RoundTable([transpose_records(records)], summary, summary["devices"]), snapshot, records.copy
        )

    @cached_property
    def rounds(self) -> list[RoundRecord]:
        """One dict for each round. It is read on first access, and takes ten times the memory of `series`."""
        return list(self._read_records())

    def series(self, key: str) -> Floats:
        """Return the metric `key`: (rounds,), or (rounds, width) for a list. NaN marks an unmeasured value."""
        if key not in self.table.columns:
            return np.full(self.table.round_count, np.nan)
        if (variable := self.table.get_variable(key)).is_text:
            raise InputError(f"{key} holds text, not numbers; see `rounds` or `load()`")
        return self.table.to_array(variable)

    def load(self) -> xarray.Dataset:
        """Return all metrics of all rounds, with the dimensions of one run in a sweep's `results.nc`."""
        import xarray

        table = self.table
        variables = assign_variable_names(map(table.get_variable, table.columns), ("seed", "status", "error"))
        arrays = {
            name: (
                ("round", variable.dimension) if variable.dimension else "round",
                table.to_array(variable),
                variable.attributes,
            )
            for name, variable in variables.items()
        }
        return xarray.Dataset(
            arrays, {"round": np.arange(1, table.round_count + 1), "device": np.arange(table.device_count)}
        )


def read_summary(run_directory: Path) -> dict[str, Any]:
    """Return the validated `summary.json` of `run_directory`, migrated to the current format."""
    if not (run_directory / SUMMARY_FILE).is_file():
        raise InputError(f"{run_directory} is not a run directory: it has no {SUMMARY_FILE}")
    summary = read_json(run_directory / SUMMARY_FILE, FORMAT_VERSION)
    for key, expected_type in SUMMARY_TYPES.items():
        if not isinstance(summary.get(key), expected_type):
            raise InputError(f"{run_directory / SUMMARY_FILE} is damaged: it has no {key}")
    return migrate_summary(summary)


def read_run(folder: Path | str) -> Run:
    """Read the run in the directory `folder`. An unfinished run has the rounds that were written so far."""
    folder = Path(folder)
    summary, log_path = read_summary(folder), folder.absolute() / ROUNDS_FILE
    blocks = read_blocks(folder / ROUNDS_FILE) if log_path.exists() else ()
    table = RoundTable((transpose_records(records) for records, _ in blocks), summary, summary["devices"])
    _validate_table(table, summary["rounds"], folder / ROUNDS_FILE)
    snapshot = read_json(folder / SNAPSHOT_FILE, FORMAT_VERSION) if (folder / SNAPSHOT_FILE).exists() else {}

    def read_records() -> Iterable[RoundRecord]:
        return (
            (record for block, _ in read_blocks(log_path, table.round_count) for record in block)
            if table.round_count
            else ()
        )

    return Run(folder, summary, table, snapshot, read_records)


def _validate_table(table: RoundTable, saved_round_count: int, path: Path) -> None:
    if table.round_count < saved_round_count:
        raise InputError(
            f"{path} has {table.round_count} complete rounds, but {SUMMARY_FILE} records {saved_round_count} as saved"
        )
    for name in SCALAR_METRICS:
        if (column := table.columns.get(name)) and (column.is_text or column.is_list):
            raise InputError(f"{path} is damaged: {name} is not a number in every round")
    senders = table.columns.get("senders")
    if senders and not (senders.is_list and ((senders.values >= 0) & (senders.values < table.device_count)).all()):
        raise InputError(f"{path} is damaged: senders is not a list of devices in every round")
