"""Expands a sweep file into a validated setup for each point of its grid. No bench is opened."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from hil.errors import InputError
from hil.experiments.configuration.experiment import (
    DEMO_EXPERIMENT,
    PAPER_BENCH,
    SettingsReader,
    Setup,
    load_default_document,
)
from hil.experiments.configuration.fingerprints.comparison import FingerprintCache, compute_sweep_fingerprints
from hil.experiments.sweep.order import order_points
from hil.experiments.sweep.settings import GridValue, SweepFile
from hil.results.files import get_library_versions, to_json_value
from hil.results.sweep.layout import FORMAT_VERSION, GridPoint, SweepManifest, describe_labels
from hil.settings import Document, FileOrContent, Source, parse_settings, read_yaml
from hil.settings.imports import allow_imports_from
from hil.settings.overrides import KIND_SHORTHAND_SECTIONS, flatten_overrides, validate_override_sections

SWEEP_KEYS = {"title", "task", "length", "seeds", "plots", "target_accuracy", "fade_depths"}
SUM_KEYS = ("rounds", "scheme", "bench")


@dataclass(frozen=True)
class SweepPlan:
    manifest: SweepManifest
    setups: list[Setup]
    """One for each of the manifest's points."""
    source: Source
    fade_depths: bool | None
    """The sweep file's key."""

    @property
    def needs_hardware(self) -> bool:
        return not all(setup.bench.self_contained for setup in self.setups)

    def iterate_runs(self, *, is_balanced: bool = False) -> Iterator[tuple[int, int]]:
        """Yield (point_index, seed_index) for every run, in execution order.

        Seeds are the outer loop, so that an interrupted sweep is still paired. Within a seed the order is that of the
        grid, or with `is_balanced` that of `order_points`.
        """
        points, seed_count = self.manifest.points, len(self.manifest.seeds)
        all_groups: dict[str, list[int]] = {}
        for point_index, point in enumerate(points):
            all_groups.setdefault(repr(point.settings["bench"]) if is_balanced else "", []).append(point_index)
        for seed_index in range(seed_count):
            groups = [
                point_indices
                for group in all_groups.values()
                if (point_indices := [point_index for point_index in group if seed_index < points[point_index].runs])
            ]
            if not groups:
                return
            for point_index in order_points(groups, seed_index, seed_count) if is_balanced else groups[0]:
                yield point_index, seed_index


def load_plan(
    sweep_file: FileOrContent, overrides: Mapping[str, Any] | None = None, began_in_format: int = FORMAT_VERSION
) -> SweepPlan:
    """Load and validate a sweep.

    Args:
        sweep_file: A path or a dict.
        overrides: May set `SWEEP_KEYS`, `grid.KEY`, or any key of the experiment and the bench.
        began_in_format: The format version in which the sweep started, whose defaults apply.
    """
    document = Document.from_file_or_content(sweep_file)
    source = document.source
    file, fixed_overrides = _parse_sweep_file(document, overrides or {})
    grid: dict[str, list[GridValue]] = file.grid
    points, setups, read = [], [], cache(read_yaml)
    fingerprint_cache: FingerprintCache = {}
    for choices in itertools.product(*grid.values()):
        labels = {key: choice.label for key, choice in zip(grid, choices, strict=True)}
        try:
            with allow_imports_from(source.base_directory):
                setup = _create_setup(
                    file, _merge_changes(file.set, choices) | fixed_overrides, source, read, began_in_format
                )
                fingerprints = compute_sweep_fingerprints(setup, fingerprint_cache)
        except InputError as error:
            raise InputError(f"{source.name}{', at ' * bool(labels)}{describe_labels(labels)}: {error}") from error
        run_count = min([len(file.seeds), *(choice.max_seed_count for choice in choices)])
        settings = dump_point_settings(setup, file.task)
        points.append(GridPoint(labels=labels, runs=run_count, settings=settings, fingerprints=fingerprints))
        setups.append(setup)
    manifest = SweepManifest(
        title=file.title or ("sweep" if isinstance(sweep_file, Mapping) else Path(sweep_file).stem),
        task=file.task,
        length=file.length if file.task == "sum" else None,
        seeds=list(file.seeds),
        grid={key: [choice.label for choice in choices] for key, choices in grid.items()},
        points=points,
        plots=list(file.plots),
        versions=get_library_versions(),
        target_accuracy=file.target_accuracy,
        began_in_format=began_in_format,
    )
    return SweepPlan(manifest, setups, source, file.fade_depths)


def _parse_sweep_file(document: Document, overrides: Mapping[str, Any]) -> tuple[SweepFile, dict[str, Any]]:
    """Return the parsed file with the overrides of `SWEEP_KEYS` and `grid.*` applied, and the remaining overrides."""
    content, source = dict(document.content), document.source
    fixed_overrides: dict[str, Any] = {}
    for key, value in overrides.items():
        if key in SWEEP_KEYS:
            content[key] = value
        elif key.startswith("grid.") and isinstance(grid := content.get("grid") or {}, dict):
            content["grid"] = dict(flatten_overrides(grid)) | {key.removeprefix("grid."): value}
        else:
            fixed_overrides.update(flatten_overrides({key.removeprefix("set."): value}))
    file = parse_settings(SweepFile, content, source)
    if swept_keys := file.grid.keys() & fixed_overrides.keys():
        key = min(swept_keys)
        raise InputError(f"--set {key}: {source.name} sweeps this key; give it a list with --set grid.{key}=[...]")
    return file, fixed_overrides


def _merge_changes(common_changes: dict[str, Any], choices: Sequence[GridValue]) -> dict[str, Any]:
    """Merge the file's `set` with one combination of the grid.

    The grid takes precedence, also for a key nested in a complete scheme or bench, because the combination's label
    would otherwise be wrong.
    """
    changes: dict[str, Any] = {}
    grid_keys: set[str] = set()
    for choice in choices:
        choice_keys = set(_iterate_nested_keys(choice.changes))
        if duplicate_keys := grid_keys & choice_keys:
            raise InputError(f"two keys of the grid set {min(duplicate_keys)}")
        changes |= choice.changes
        grid_keys |= choice_keys
    return {key: value for key, value in common_changes.items() if key not in grid_keys} | changes


def _iterate_nested_keys(changes: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in changes.items():
        yield f"{prefix}{key}"
        if key in KIND_SHORTHAND_SECTIONS and not isinstance(value, dict):
            yield f"{key}.kind"
        elif isinstance(value, dict):
            yield from _iterate_nested_keys(value, f"{prefix}{key}.")


def _create_setup(
    file: SweepFile, changes: dict[str, Any], source: Source, read: SettingsReader, began_in_format: int
) -> Setup:
    if "seed" in changes:
        raise InputError("seed: a sweep takes `seeds`, a count or a list")
    experiment, bench = changes.pop("experiment", file.experiment), changes.pop("bench", file.bench)
    if file.task == "sum":
        validate_override_sections(changes, SUM_KEYS, "a sum")
        experiment, changes = experiment or {}, {"rounds": 1} | changes
    return Setup.from_documents(
        _load_document("experiment", experiment, DEMO_EXPERIMENT, source, read),
        _load_document("bench", bench or None, PAPER_BENCH, source, read),
        changes,
        file.task,
        began_in_format,
    )


def _load_document(key: str, path_or_content: object, default: Path, source: Source, read: SettingsReader) -> Document:
    if path_or_content is None:
        return load_default_document(default, source.base_directory, read)
    if isinstance(path_or_content, dict):
        return Document(path_or_content, Source(key, source.base_directory))
    if not isinstance(path_or_content, str):
        raise InputError(f"{key}: expected a file's path; found {path_or_content!r:.60}")
    path = source.resolve_path(path_or_content)
    return Document(read(path), Source(path_or_content, path.parent))


def dump_point_settings(setup: Setup, task: str) -> dict[str, Any]:
    """Return the settings that the manifest stores for a point: those that apply to `task`, without the seed."""
    experiment = setup.experiment.model_dump(
        mode="json", include=set(SUM_KEYS) if task == "sum" else None, exclude={"seed"}
    )
    return dict(to_json_value(experiment | {"bench": setup.bench.model_dump(mode="json")}))
