"""The files of a sweep directory, and the manifest `sweep.json`, which defines the sweep's runs."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import BaseModel, Field, ValidationError

from hil.errors import InputError
from hil.results.files import read_json, write_json
from hil.results.migrations.metadata import migrate_sweep_manifest
from hil.settings import Settings

FORMAT_VERSION = 3

MANIFEST_FILE = "sweep.json"
JOURNAL_FILE = "runs.jsonl"
DATASET_FILE = "results.nc"
TABLE_FILE = "results.csv"
REPORT_FILE = "report.html"
FIGURES_DIRECTORY = "figures"
TABLES_DIRECTORY = "tables"
FILE_NAMES = (MANIFEST_FILE, JOURNAL_FILE, DATASET_FILE, TABLE_FILE, REPORT_FILE)

RunStatus = Literal["not_run", "finished", "failed", "diverged"]
"""`results.nc` stores the index of each run's status in this order."""
RUN_STATUSES: tuple[RunStatus, ...] = get_args(RunStatus)

Label = int | float | str
"""The name of one value of a grid key."""


class Plot(Settings):
    """One entry of a sweep file's `plots`."""

    y: str
    x: str = "round"
    mean: Literal["arithmetic", "geometric"] = "arithmetic"
    show: Literal["mean", "each_device", "total"] = "mean"


class GridPoint(BaseModel, frozen=True):
    """One combination of the grid."""

    labels: dict[str, Label]
    runs: int
    """The number of the sweep's seeds, from the first, for which this point is run."""
    settings: dict[str, Any]
    """The resolved experiment, with the resolved bench under `bench`."""
    fingerprints: dict[str, dict[str, str]] = Field(default_factory=dict)
    """For each setting that is the user's own code or object, the digest of each of its components."""


class SweepManifest(BaseModel, frozen=True):
    title: str
    task: Literal["train", "sum"]
    length: int | None
    seeds: list[int]
    grid: dict[str, list[Label]]
    points: list[GridPoint]
    """In the order of `iterate_positions`."""
    plots: list[Plot]
    versions: dict[str, str]
    target_accuracy: float | None = None
    began_in_format: int
    changes: list[dict[str, Any]] = Field(default_factory=list)
    """Each has the `key` that changed, its `old` and `new` value, and `after_runs`, the number of earlier runs."""
    started_at: str | None = None
    """The time in UTC at which the sweep was first started. Formats 1 and 2 did not store it."""
    radios: list[dict[str, Any]] = Field(default_factory=list)
    """The identity of every radio that a completed run used, with its serial number."""
    format_version: int = Field(FORMAT_VERSION, exclude=True)
    """The version of the `sweep.json` that this was read from."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.grid.values()))

    def iterate_positions(self) -> Iterator[tuple[int, ...]]:
        """Yield each point's indices in the grid. The last key varies fastest."""
        return itertools.product(*map(range, self.shape))


def describe_labels(labels: dict[str, Label]) -> str:
    """Return `labels` as text, such as "scheme = mirror, seed = 0"."""
    return ", ".join(f"{key} = {label}" for key, label in labels.items())


def is_sweep_directory(sweep_directory: Path) -> bool:
    return (sweep_directory / MANIFEST_FILE).is_file() or (sweep_directory / DATASET_FILE).is_file()


def write_manifest(sweep_directory: Path, manifest: SweepManifest, *, export_pending: bool = False) -> None:
    """Write `sweep.json`. `export_pending` records that the journal may hold runs that the exported files lack."""
    header = {"format_version": FORMAT_VERSION, "export_pending": export_pending}
    write_json(sweep_directory / MANIFEST_FILE, header | manifest.model_dump())


def is_export_pending(sweep_directory: Path) -> bool:
    """Return the manifest's `export_pending`, or False if the manifest is unreadable or there is no journal.

    In those cases `results.nc` is the only source of results.
    """
    with suppress(InputError):
        content = read_json(sweep_directory / MANIFEST_FILE, FORMAT_VERSION)
        return bool(content.get("export_pending")) and (sweep_directory / JOURNAL_FILE).exists()
    return False


def read_manifest(sweep_directory: Path) -> SweepManifest:
    try:
        return SweepManifest.model_validate(
            migrate_sweep_manifest(read_json(sweep_directory / MANIFEST_FILE, FORMAT_VERSION))
        )
    except ValidationError as error:
        raise InputError(f"{sweep_directory / MANIFEST_FILE} is damaged at {error.errors()[0]['loc'][0]}") from None
