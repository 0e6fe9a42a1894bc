"""Validates that a sweep's output directory is unused, or contains the sweep that is being resumed."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hil.errors import InputError
from hil.experiments.configuration.experiment import Setup
from hil.experiments.configuration.fingerprints.comparison import check_fingerprints
from hil.experiments.configuration.resume import Difference, find_differences, is_location_key
from hil.experiments.sweep.plan import SweepPlan, dump_point_settings
from hil.results.migrations.settings import (
    has_incomplete_settings,
)
from hil.results.outputs import validate_unused_directory
from hil.results.sweep import layout
from hil.results.sweep.journal import Journal, open_journal
from hil.results.sweep.layout import SweepManifest, describe_labels
from hil.serialization import get_stored_fields
from hil.settings import Document
from hil.settings.imports import allow_imports_from


def check_output_directory(sweep_directory: Path, plan: SweepPlan, resume: bool) -> None:
    """Raise `InputError` unless `sweep_directory` is unused or, with `resume`, has a sweep compatible with `plan`."""
    if not (sweep_directory / layout.MANIFEST_FILE).exists():
        validate_unused_directory(sweep_directory)
        return
    if not resume:
        raise InputError(f"{sweep_directory} already holds a sweep; choose another --out, or continue with --resume")
    journal_path = sweep_directory / layout.JOURNAL_FILE
    if not journal_path.exists() or (
        not journal_path.stat().st_size and (sweep_directory / layout.DATASET_FILE).exists()
    ):
        raise InputError(
            f"{sweep_directory} has lost {layout.JOURNAL_FILE}, so it cannot be resumed; choose another --out"
        )
    for difference in _find_incompatibilities(layout.read_manifest(sweep_directory), plan):
        raise InputError(f"{sweep_directory} was started with {difference}; choose another --out")


def _find_incompatibilities(old: SweepManifest, plan: SweepPlan) -> Iterator[str]:
    """Yield each change that would invalidate the stored runs. Other seeds and additional grid values are allowed."""
    new = plan.manifest
    for key in ("task", "length"):
        if getattr(old, key) != getattr(new, key):
            yield f"{key} = {getattr(old, key)}, not {getattr(new, key)}"
    if old.grid.keys() != new.grid.keys():
        yield f"the grid keys [{', '.join(old.grid)}], not [{', '.join(new.grid)}]"
    point_indices = {frozenset(point.labels.items()): point_index for point_index, point in enumerate(new.points)}
    for point in old.points:
        if (point_index := point_indices.get(frozenset(point.labels.items()))) is None:
            yield f"{describe_labels(point.labels)}, which the grid no longer has"
            continue
        settings = point.settings
        if has_incomplete_settings(old.began_in_format):
            settings = _add_missing_keys(settings, plan.setups[point_index], old, plan)
        changes = find_differences(settings, new.points[point_index].settings)
        yield from (str(change) for change in changes if not is_location_key(change.key))


def _add_missing_keys(
    settings: dict[str, Any], current_setup: Setup, old: SweepManifest, plan: SweepPlan
) -> dict[str, Any]:
    """Return stored `settings` with the keys that later versions added, at the defaults of the stored format."""
    experiment = Document({key: value for key, value in settings.items() if key != "bench"}, current_setup.source)
    with allow_imports_from(plan.source.base_directory):
        setup = Setup.from_documents(
            experiment, Document(settings["bench"], current_setup.bench_source), None, old.task, old.began_in_format
        )
    return dump_point_settings(setup, old.task)


def check_same_code(sweep_directory: Path, stored: SweepManifest, plan: SweepPlan) -> None:
    """Reject a change to the user's code or objects, except at points that have no result yet."""
    current = {frozenset(point.labels.items()): point.fingerprints for point in plan.manifest.points}
    points = [(index, point) for index, point in enumerate(stored.points) if point.fingerprints]
    if not points:
        return
    with open_journal(sweep_directory, stored) as journal:
        completed_mask = journal.completed_mask
    for index, point in points:
        if completed_mask[index].any():
            check_fingerprints(point.fingerprints, current[frozenset(point.labels.items())], sweep_directory)


def list_changes(stored: SweepManifest | None, journal: Journal) -> list[dict[str, Any]]:
    """Return the recorded changes, plus one if a release with an older format computed the runs so far."""
    if stored is None:
        return []
    run_count = int(journal.completed_mask.sum())
    if stored.format_version == layout.FORMAT_VERSION or not run_count:
        return stored.changes
    upgrade = Difference("format_version", stored.format_version, layout.FORMAT_VERSION)
    return [*stored.changes, {"after_runs": run_count, **get_stored_fields(upgrade)}]


def check_same_data(sweep_directory: Path, plan: SweepPlan, journal: Journal) -> None:
    """Raise `InputError` if a data set's content differs from that of a completed run. Its path may change."""
    checked_keys, completed_mask = set(), journal.completed_mask
    for point_index, (point, setup) in enumerate(zip(plan.manifest.points, plan.setups, strict=True)):
        name = setup.experiment.data.name  # Two Python objects may be stored under the same name.
        data_key = json.dumps(point.settings.get("data")), name if isinstance(name, str) else id(name)
        seed_indices = completed_mask[point_index].nonzero()[0]
        if data_key in checked_keys or not len(seed_indices):
            continue
        entry = journal.read_entry(point_index, seed_indices[0])
        if stored_fingerprint := entry.metadata.get("data_fingerprint"):
            from hil.learning.data import compute_data_fingerprint  # Imports torch.

            checked_keys.add(data_key)
            with allow_imports_from(setup.source.base_directory, plan.source.base_directory):
                device_count = len(entry.metadata["max_power"])
                actual_fingerprint = compute_data_fingerprint(
                    setup.experiment.data, entry.seed, setup.source.base_directory, device_count
                )
            if actual_fingerprint != stored_fingerprint:
                raise InputError(
                    f"{sweep_directory} was started on other data; correct data.root, or choose another --out"
                )
