"""A directory of recordings with a size limit.

A file's name gives its sequence number, its round and its outcome.
"""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hil.errors import InputError
from hil.results.files import check_output_directory, replace_atomically

META_SUFFIX, DATA_SUFFIX = ".sigmf-meta", ".sigmf-data"
RUN_SUBDIRECTORY = "recordings"

BurstOutcome = Literal["used", "spoiled", "failure"]
"""A `failure` recording holds no burst, but the last samples before the bench failed."""

_STEM_PATTERN = re.compile(r"([0-9]+)-round-([0-9]+)-(used|spoiled|failure)")


@dataclass(frozen=True, order=True)
class RecordingEntry:
    """One recording, as its file name describes it."""

    sequence_number: int
    round: int
    outcome: str
    path: Path
    """The metadata file."""


def list_recordings(recording_directory: Path) -> list[RecordingEntry]:
    """Return the recordings in `recording_directory`, from the oldest to the newest."""
    matches = ((_STEM_PATTERN.fullmatch(path.stem), path) for path in recording_directory.glob(f"*{META_SUFFIX}"))
    return sorted(RecordingEntry(int(match[1]), int(match[2]), match[3], path) for match, path in matches if match)


class RecordingDirectory:
    """Adds recordings and evicts old ones. The constructor validates `path` and `limit_mb`, and writes nothing."""

    def __init__(self, path: Path, limit_mb: float, *, resuming: bool = False) -> None:
        if not 0 < limit_mb < math.inf:
            raise InputError(f"--record-limit takes a positive number of megabytes, not {limit_mb:g}")
        check_output_directory(path)
        self.path, self.limit_bytes = path, round(limit_mb * 1e6)
        self._bytes_by_entry = {entry: _get_size_bytes(entry.path) for entry in list_recordings(path)}
        if self._bytes_by_entry and not resuming:
            raise InputError(f"{path} already holds recordings; choose another directory")

    @property
    def available_bytes(self) -> int:
        """The number of bytes that can be added without evicting the latest recording."""
        return self.limit_bytes - (self._bytes_by_entry[max(self._bytes_by_entry)] if self._bytes_by_entry else 0)

    def check_capacity(self, size_bytes: int) -> None:
        """Raise `InputError` if one recording of `size_bytes` exceeds the limit."""
        if size_bytes > self.limit_bytes:
            raise InputError(
                f"one burst's recording takes {size_bytes / 1e6:.3g} MB, "
                f"but --record-limit is {self.limit_bytes / 1e6:g}; raise it"
            )

    def add_recording(self, round_index: int, outcome: BurstOutcome, metadata: bytes, data: bytes) -> None:
        """Write a recording, then evict others until the limit is met.

        Used bursts are evicted first, and in each group the oldest. Nothing is evicted before the new recording is on
        disk, since the disk may be full.
        """
        size_bytes, number = (
            len(metadata) + len(data),
            max((entry.sequence_number for entry in self._bytes_by_entry), default=0) + 1,
        )
        self.check_capacity(size_bytes)
        path = self.path / f"{number:05d}-round-{round_index}-{outcome}{META_SUFFIX}"
        # The samples are written first, so every metadata file belongs to a complete recording.
        with (
            replace_atomically(path) as temporary_meta_path,
            replace_atomically(path.with_suffix(DATA_SUFFIX)) as temporary_data_path,
        ):
            temporary_meta_path.write_bytes(metadata)
            temporary_data_path.write_bytes(data)
        while sum(self._bytes_by_entry.values()) + size_bytes > self.limit_bytes:
            evicted_entry = min(
                self._bytes_by_entry, key=lambda entry: (entry.outcome != "used", entry.sequence_number)
            )
            for suffix in (META_SUFFIX, DATA_SUFFIX):
                evicted_entry.path.with_suffix(suffix).unlink(missing_ok=True)
            del self._bytes_by_entry[evicted_entry]
        self._bytes_by_entry[RecordingEntry(number, round_index, outcome, path)] = size_bytes


def _get_size_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, path.with_suffix(DATA_SUFFIX)) if file.exists())
