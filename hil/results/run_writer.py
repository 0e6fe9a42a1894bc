"""Writing a run directory so that it can be resumed after the process is killed at any point."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import yaml

from hil.errors import InputError
from hil.link import State
from hil.results import runs
from hil.results.checkpoint import decode_state, encode_state, save_checkpoint, save_tensors
from hil.results.files import open_append_log, replace_atomically, to_json_value, write_json, write_text
from hil.results.resume_point import ResumePoint
from hil.results.rounds_log import RoundRecord
from hil.results.summary import RunProgress, build_summary
from hil.results.table import collect_declarations
from hil.serialization import get_stored_fields
from hil.settings import read_yaml


class RunWriter:
    """Writes a run's files.

    Only the checkpoint decides where a run resumes, and the other files are then made to match.
    """

    def __init__(
        self, run_directory: Path, log_file: BinaryIO, description: dict[str, Any], resume_point: ResumePoint
    ) -> None:
        self._run_directory, self._log_file, self._description = run_directory, log_file, description
        self._logged_progress = self._saved_progress = resume_point.progress
        self._staged: tuple[RunProgress, State] | None = None
        self._is_checkpoint_intact = resume_point.checkpoint_name == runs.CHECKPOINT_FILE
        self._metric_names: set[str] = set()
        self._status: tuple[str, str | None] = "running", None

    def log_round(self, record: RoundRecord) -> RoundRecord:
        """Append one round's `record` to the log, and return it converted to JSON types."""
        if not record.keys() <= self._metric_names:
            self._metric_names |= record.keys()
            self._description["metrics"] = self._description.get("metrics", {}) | collect_declarations(record)
            self.write_summary("running")
        record = dict(to_json_value(record))
        self._log_file.write(json.dumps(record).encode() + b"\n")
        self._log_file.flush()
        self._logged_progress = self._logged_progress.advance(record)
        return record

    def stage_state(self, state: State) -> None:
        """Keep a copy of `state`, the state after the last logged round, for the next `save`."""
        self._staged = self._logged_progress, encode_state(state)

    def save(self) -> None:
        """Write the staged state, its model and its snapshot. The existing checkpoint becomes the previous one."""
        assert self._staged is not None
        (progress, state), run_directory = self._staged, self._run_directory
        os.fsync(self._log_file.fileno())
        self._back_up_checkpoint()
        save_checkpoint(
            run_directory / runs.CHECKPOINT_FILE, {"run": state, **encode_state(get_stored_fields(progress))}
        )
        self._saved_progress, self._is_checkpoint_intact = progress, True
        save_tensors(run_directory / runs.MODEL_FILE, state["model"])
        write_json(run_directory / runs.SNAPSHOT_FILE, {"format_version": runs.FORMAT_VERSION, **state["snapshot"]})

    def finish(self) -> None:
        """Save the staged state, and mark the run as finished."""
        self.save()
        self._back_up_checkpoint()  # A finished run then loses no round if one of the two files is damaged.
        self.write_summary("finished")

    def stop(self, status: str, reason: str) -> None:
        """Save the staged state, `status` and `reason` if possible. On a full disk, the last checkpoint remains."""
        with suppress(OSError):
            if self._staged:
                self.save()
                self._back_up_checkpoint()
        with suppress(OSError):
            self.write_summary(status, reason)

    def get_unscored_state(self) -> State | None:
        """Return the saved state if the run ended after a round in which the model was not scored."""
        if self._staged is None or self._staged[0] is not self._saved_progress:
            return None
        latest_record = self._saved_progress.latest_record
        return dict(decode_state(self._staged[1])) if latest_record["round"] and latest_record["loss"] is None else None

    def update_summary(self, entries: dict[str, Any]) -> None:
        """Add or replace `entries`, and keep the status."""
        self._description |= entries
        self.write_summary(*self._status)

    def write_summary(self, status: str, reason: str | None = None) -> None:
        self._status = status, reason
        write_json(
            self._run_directory / runs.SUMMARY_FILE,
            build_summary(self._saved_progress, self._description, status, reason),
        )

    def _back_up_checkpoint(self) -> None:
        """Copy rather than move the checkpoint, so that `checkpoint.pt` exists at all times."""
        if self._is_checkpoint_intact:
            with replace_atomically(self._run_directory / runs.PREVIOUS_CHECKPOINT_FILE) as temporary_path:
                shutil.copyfile(self._run_directory / runs.CHECKPOINT_FILE, temporary_path)


@contextmanager
def open_run_writer(run_directory: Path, description: dict[str, Any], resume_point: ResumePoint) -> Iterator[RunWriter]:
    """Yield a writer for `run_directory`, and discard the logged rounds after `resume_point`.

    `description` is merged into the summary, and must have the keys `experiment`, `bench` and `versions`.
    """
    with open_append_log(run_directory / runs.ROUNDS_FILE) as log_file:
        writer = RunWriter(run_directory, log_file, description, resume_point)
        writer.write_summary("running")
        for name, key in ((runs.EXPERIMENT_FILE, "experiment"), (runs.BENCH_FILE, "bench")):
            _write_settings(run_directory / name, to_json_value(description[key]), description["versions"])
        log_file.truncate(resume_point.log_bytes)
        log_file.seek(max(resume_point.log_bytes - 1, 0))
        if log_file.read(1) not in (b"", b"\n"):
            log_file.write(b"\n")
        yield writer


def _write_settings(path: Path, content: dict[str, Any], versions: dict[str, str]) -> None:
    with suppress(InputError):
        if read_yaml(path) == content:
            return  # Preserve the user's comments.
    versions_text = ", ".join(f"{name} {version}" for name, version in versions.items())
    write_text(path, f"# Resolved by {versions_text}\n" + yaml.safe_dump(content, sort_keys=False))
