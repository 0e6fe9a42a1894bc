"""Finding the checkpoint and log offset from which a stored run resumes. This module modifies no file."""

import json
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

from hil.errors import InputError
from hil.link import State
from hil.results import runs
from hil.results.checkpoint import FORMAT_VERSION, DamagedCheckpointError, load_checkpoint
from hil.results.rounds_log import read_blocks
from hil.results.summary import RunProgress


@dataclass(frozen=True)
class ResumePoint:
    """The state from which a run resumes. The defaults describe a new run."""

    progress: RunProgress = field(default_factory=RunProgress)
    state: State | None = None
    log_bytes: int = 0
    """The length of the part of `rounds.jsonl` that `state` includes."""
    checkpoint_name: str | None = None
    """The name of the file that held the state."""
    format_version: int = FORMAT_VERSION
    """The format of `state`."""


def find_resume_point(run_directory: Path, saved_round_count: int) -> ResumePoint:
    """Return the resume point of the run in `run_directory`, whose summary records `saved_round_count` rounds."""
    if not (run_directory / runs.CHECKPOINT_FILE).exists():
        if not saved_round_count and not (run_directory / runs.MODEL_FILE).exists():
            return ResumePoint()  # The run was killed before its first checkpoint.
        remedy = "restore it from a backup"
        if (run_directory / runs.PREVIOUS_CHECKPOINT_FILE).exists():
            remedy = f"copy {runs.PREVIOUS_CHECKPOINT_FILE} to that name"
        raise InputError(
            f"{run_directory} is missing {runs.CHECKPOINT_FILE}, so it cannot "
            f"be resumed; {remedy}, or choose another --out"
        )
    name, content = _load_intact_checkpoint(run_directory)
    progress = RunProgress(content["latest"], content["accuracy"])
    return ResumePoint(
        progress,
        content["run"],
        _find_log_offset(run_directory / runs.ROUNDS_FILE, progress, name),
        name,
        content["format_version"],
    )


def _load_intact_checkpoint(run_directory: Path) -> tuple[str, State]:
    """Return the file name and the content of the latest checkpoint that is not damaged."""
    for name in (runs.CHECKPOINT_FILE, runs.PREVIOUS_CHECKPOINT_FILE):
        try:
            return name, load_checkpoint(run_directory / name)
        except DamagedCheckpointError:
            continue
    raise InputError(
        f"{run_directory / runs.CHECKPOINT_FILE} is damaged or is not a "
        "checkpoint, and no previous checkpoint is intact; "
        "restore it from a backup, or start again with another --out"
    )


def _find_log_offset(path: Path, progress: RunProgress, checkpoint_name: str) -> int:
    """Return the byte offset at which the checkpoint's round ends in the log at `path`."""
    round_count = progress.latest_record["round"]
    if not round_count:
        return 0
    last_block = deque(read_blocks(path, round_count) if path.exists() else (), maxlen=1)
    records, end_offset = last_block.pop() if last_block else ([{"round": 0}], 0)
    if (logged_round_count := records[-1]["round"]) < round_count:
        raise InputError(
            f"{path} has {logged_round_count} complete rounds, "
            f"but {checkpoint_name} was saved after round {round_count}"
        )
    if records[-1] != json.loads(json.dumps(progress.latest_record)):
        raise InputError(
            f"round {round_count} in {path} is not the one in {checkpoint_name}; one of them was edited or replaced"
        )
    return end_offset
