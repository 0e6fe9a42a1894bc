"""`runs.jsonl`: one line for each run, appended when the run ends. A run's last line overrides its earlier ones."""

import json
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from hil.results.files import open_append_log
from hil.results.migrations.metadata import migrate_run_metadata
from hil.results.sweep.layout import JOURNAL_FILE, RUN_STATUSES, Label, RunStatus, SweepManifest
from hil.results.table import RoundTable
from hil.serialization import from_stored, get_stored_fields, stored_keys

SYNC_INTERVAL_S = 1.0
"""A killed process loses no line. A power failure may lose the runs of this interval, which are then repeated."""


@stored_keys(labels="labels", seed="seed", error="error", metadata="facts", rounds="rounds", diverged="diverged")
@dataclass(frozen=True)
class JournalEntry:
    """The result of one run."""

    labels: dict[str, Label]
    seed: int
    error: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    """Values that are constant over the run, such as its level of realism and the declarations of its metrics."""
    rounds: dict[str, Sequence[Any]] = field(default_factory=dict)
    """One JSON value for each round, by metric name."""
    diverged: bool = False
    """If true, `error` gives the reason, and `rounds` holds the rounds that were completed."""

    @property
    def status(self) -> RunStatus:
        return "diverged" if self.diverged else "finished" if self.error is None else "failed"

    @property
    def round_count(self) -> int:
        return len(self.rounds.get("round", ()))

    def to_table(self) -> RoundTable:
        return RoundTable([self.rounds], self.metadata, len(self.metadata["max_power"]))

    @classmethod
    def from_line(cls, line: bytes) -> JournalEntry:
        entry = from_stored(cls, json.loads(line))
        return replace(entry, metadata=migrate_run_metadata(entry.metadata))

    @classmethod
    def try_parse(cls, line: bytes) -> JournalEntry | None:
        """Return the entry, or None if `line` is truncated or damaged. Its run then has the status `not_run`."""
        with suppress(ValueError, TypeError, AttributeError, KeyError):
            entry = cls.from_line(line)
            hash((*entry.labels.items(), entry.seed))
            lengths = {len(values) for values in entry.rounds.values()}
            if entry.status == "failed" or (
                lengths == {entry.round_count} and entry.metadata["level"] and entry.metadata["max_power"]
            ):
                return entry
        return None

    def to_line(self) -> bytes:
        return json.dumps(get_stored_fields(self), separators=(",", ":")).encode() + b"\n"


class Journal:
    """An index of `runs.jsonl` that takes nine bytes for each run. The runs' values remain on disk."""

    def __init__(self, file: BinaryIO, manifest: SweepManifest) -> None:
        self._file = file
        self._last_sync_s = time.monotonic()
        shape = len(manifest.points), len(manifest.seeds)
        self._offsets = np.full(shape, -1)
        self.status = np.zeros(shape, dtype="i1")
        """Each run's index in `RUN_STATUSES`: (points, seeds)."""
        point_indices = {
            frozenset(grid_point.labels.items()): index for index, grid_point in enumerate(manifest.points)
        }
        seed_indices = {seed: seed_index for seed_index, seed in enumerate(manifest.seeds)}
        for offset, entry in self._scan_entries():
            point_index, seed_index = point_indices.get(frozenset(entry.labels.items())), seed_indices.get(entry.seed)
            if point_index is not None and seed_index is not None and seed_index < manifest.points[point_index].runs:
                self._offsets[point_index, seed_index], self.status[point_index, seed_index] = (
                    offset,
                    RUN_STATUSES.index(entry.status),
                )

    @property
    def completed_mask(self) -> np.ndarray:
        """The runs that finished or diverged. They have stored rounds, and a resumed sweep does not repeat them."""
        return self.get_mask("finished") | self.get_mask("diverged")

    def get_mask(self, status: RunStatus) -> np.ndarray:
        """Return which runs have `status`: (points, seeds)."""
        return np.asarray(self.status == RUN_STATUSES.index(status))

    def count_runs(self, status: RunStatus) -> int:
        return int(self.get_mask(status).sum())

    def read_entry(self, point_index: int, seed_index: int) -> JournalEntry:
        self._file.seek(self._offsets[point_index, seed_index])
        return JournalEntry.from_line(self._file.readline())

    def list_radios(self) -> list[dict[str, Any]]:
        """Return the distinct identities of the radios that the completed runs used."""
        entries = (self.read_entry(*index) for index in np.argwhere(self.completed_mask).tolist())
        radios = (radio for entry in entries for radio in entry.metadata.get("link", {}).get("radios", ()))
        return list({json.dumps(radio): radio for radio in radios}.values())

    def append(self, point_index: int, seed_index: int, line: bytes, status: RunStatus) -> None:
        """Append `line`, the serialized entry of the run at `point_index` and `seed_index`."""
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(line)
        self._file.flush()
        self._offsets[point_index, seed_index], self.status[point_index, seed_index] = (
            offset,
            RUN_STATUSES.index(status),
        )
        if time.monotonic() - self._last_sync_s >= SYNC_INTERVAL_S:
            os.fsync(self._file.fileno())
            self._last_sync_s = time.monotonic()

    def _scan_entries(self) -> Iterator[tuple[int, JournalEntry]]:
        offset = self._file.seek(0)
        for line in self._file:
            if entry := JournalEntry.try_parse(line):
                yield offset, entry
            if not line.endswith(b"\n") and self._file.writable():
                self._file.truncate(offset + len(line) * bool(entry))
                self._file.write(b"\n" * bool(entry))
                return
            offset += len(line)


@contextmanager
def open_journal(sweep_directory: Path, manifest: SweepManifest, *, writable: bool = False) -> Iterator[Journal]:
    """Yield the journal of `sweep_directory`. `writable` creates it if needed, and removes a truncated line."""
    with (
        open_append_log(sweep_directory / JOURNAL_FILE)
        if writable
        else (sweep_directory / JOURNAL_FILE).open("rb") as file
    ):
        yield Journal(file, manifest)
