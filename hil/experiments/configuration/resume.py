"""Validates that a resumed run has the settings with which it was started."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hil.errors import InputError
from hil.experiments.configuration.experiment import Setup
from hil.results import runs
from hil.results.files import to_json_value
from hil.results.migrations.settings import (
    has_incomplete_settings,
)
from hil.serialization import stored_keys
from hil.settings import Document, FileOrContent, Overrides, Source, read_yaml

LOCATION_KEYS = re.compile(
    r"data\.(root|download)|training\.device|bench\.survey|bench(\..+)?\.(uri|port|address|folder)"
)
"""These keys only specify paths, addresses or compute devices, so they may change when a run is resumed."""
USER_MAPPING_KEYS = re.compile(
    r"(training\.algorithm|scheme\.[^.]+|bench\.(mirrors\.options|gains|channel_options))(\..+)?"
)
"""In these mappings the user chooses the keys, and no defaults are stored."""
RUN_LENGTH_KEYS = ("rounds", "time_units", "air_time_s", "elapsed_s", "energy")
REMEDY_KEYS = ("max_skipped_rounds", "scheme.tolerance_db", "scheme.packing")
"""Keys that airsum's error messages advise changing, in addition to the bench's `remedies`. Each change is recorded."""


@stored_keys(key="key", old="old", new="new")
@dataclass(frozen=True)
class Difference:
    """A setting whose value differs, by its dotted key."""

    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.key} = {self.old!s:.200}, not {self.new!s:.200}"


@dataclass(frozen=True)
class ResumePlan:
    """The validated settings with which a stored run continues."""

    setup: Setup
    summary: dict[str, Any]
    """The run's stored summary."""
    allowed_changes: list[Difference]
    """The changes to `REMEDY_KEYS` and to the bench's `remedies`."""


def plan_resume(
    run_directory: Path, experiment: FileOrContent | None, bench: FileOrContent | None, overrides: Overrides | None
) -> ResumePlan:
    """Return the setup with which the run in `run_directory` resumes, or raise `InputError` for a forbidden change.

    If `experiment` or `bench` is None, the file in `run_directory` is read, so that an edit to it takes effect.
    """
    summary = runs.read_summary(run_directory)
    began_in_format = summary["began_in_format"]
    stored, directory_documents = zip(
        *(_load_documents(run_directory, summary, section) for section in ("experiment", "bench")), strict=True
    )
    documents = [
        directory_document if file is None else Document.from_file_or_content(file)
        for file, directory_document in zip((experiment, bench), directory_documents, strict=True)
    ]
    setup = Setup.from_documents(documents[0], documents[1], overrides, began_in_format=began_in_format)
    new = merge_settings(to_json_value(setup.dump_settings()))
    old = merge_settings(summary)
    edited = merge_settings({"experiment": directory_documents[0].content, "bench": directory_documents[1].content})
    overridden_keys = {difference.key for difference in find_differences(edited, new)}
    for edit in find_differences(edited, old):
        if edit.key in overridden_keys and (experiment, bench)[edit.key.startswith("bench.")] is not None:
            raise InputError(
                f"{edit.key} was edited to {edit.old!s:.60} in {run_directory}, but the given file has another value; "
                "resume without the file, or undo the edit"
            )
    if has_incomplete_settings(summary["format_version"]):
        old = merge_settings(
            to_json_value(Setup.from_documents(stored[0], stored[1], began_in_format=began_in_format).dump_settings())
        )
    if summary.get("privacy_noise") == "receiver" and summary["status"] != "finished":
        _reject_signal_changes(run_directory, old, new)
    # A cosine schedule spans the whole run, so with it the run's length must not change.
    length_keys = () if setup.experiment.training.schedule == "cosine" else RUN_LENGTH_KEYS
    changes = [
        change
        for change in find_differences(old, new)
        if change.key not in length_keys and not is_location_key(change.key)
    ]
    remedy_prefixes = tuple(f"{key}." for key in (*REMEDY_KEYS, *(f"bench.{key}" for key in setup.bench.remedies)))
    for change in changes:
        if not f"{change.key}.".startswith(remedy_prefixes):
            raise InputError(f"{run_directory} was started with {change}; choose another --out")
    if setup.experiment.round_limit < summary["rounds"]:
        raise InputError(f"{run_directory} already has {summary['rounds']} rounds; a resumed run can only be extended")
    return ResumePlan(setup, summary, changes)


def _reject_signal_changes(run_directory: Path, old: dict[str, Any], new: dict[str, Any]) -> None:
    """Rounds after the last checkpoint are repeated with the same noise, so another signal would cancel that noise."""
    for change in find_differences(old, new):
        if change.key == "training.device" or not (change.key == "max_skipped_rounds" or is_location_key(change.key)):
            raise InputError(
                f"{run_directory} was started with {change}, and its privacy relies on the receiver's noise, so it "
                "must repeat its unsaved rounds unchanged; resume it without that change, or choose another --out"
            )


def _load_documents(run_directory: Path, summary: dict[str, Any], section: str) -> tuple[Document, Document]:
    """Return the `section` ("experiment" or "bench") from the summary, and from its file in `run_directory`."""
    path = run_directory / f"{section}.yaml"
    stored = Document(summary[section], Source(str(path), Path(summary["folders"][section])))
    return stored, Document(read_yaml(path), stored.source) if path.exists() else stored


def merge_settings(sections: dict[str, Any]) -> dict[str, Any]:
    """Return the experiment's settings, with the bench's nested under the key `bench`."""
    return {**sections["experiment"], "bench": sections["bench"]}


def is_location_key(key: str) -> bool:
    return bool(LOCATION_KEYS.fullmatch(key))


def find_differences(old: Any, new: Any, key: str = "") -> Iterator[Difference]:
    """Yield each setting that differs between `old` and `new`, by its dotted key below `key`.

    A key that `old` lacks is skipped, because a later version added it, unless its parent matches `USER_MAPPING_KEYS`.
    """
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new if USER_MAPPING_KEYS.fullmatch(key) else old:
            yield from find_differences(old.get(name), new.get(name), f"{key}.{name}" if key else name)
    elif old != new:
        yield Difference(key, old, new)
