"""Runs a sweep in its output directory: executes the pending runs, saves each, and writes the tables and report."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hil.errors import InputError
from hil.experiments.sweep.cluster import run_on_cluster
from hil.experiments.sweep.plan import SweepPlan, load_plan
from hil.experiments.sweep.resume import check_output_directory, check_same_code, check_same_data, list_changes
from hil.experiments.sweep.serial import run_serially
from hil.experiments.sweep.trial import Trial
from hil.experiments.sweep.workers import Outcomes, compute_default_worker_count, run_in_processes
from hil.results.files import get_utc_timestamp, lock_output_directory
from hil.results.sweep import layout
from hil.results.sweep.journal import Journal, JournalEntry, open_journal
from hil.results.sweep.layout import SweepManifest, describe_labels
from hil.settings import FileOrContent

if TYPE_CHECKING:
    import xarray

MAX_WORKERS = 1024
STALE_PLACEMENT = "the antennas were moved before the other runs of its seed had finished"


@dataclass(frozen=True)
class Progress:
    """The run counts of a sweep in progress."""

    finished: int
    failed: int
    total: int
    failure: str | None
    """The labels and the error of the latest run, if it failed."""
    diverged: int = 0


@dataclass(frozen=True)
class FinishedSweep:
    """A completed sweep's directory, run counts and simulation levels."""

    sweep_directory: Path
    finished: int
    failed: int
    levels: list[str]
    diverged: int = 0

    def load(self) -> xarray.Dataset:
        """Load all of `results.nc` into memory."""
        import xarray

        return xarray.load_dataset(self.sweep_directory / layout.DATASET_FILE, engine="h5netcdf")


def sweep(
    file: FileOrContent,
    out: Path | str,
    *,
    overrides: Mapping[str, Any] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    resume: bool = False,
    move: Callable[[int], None] | None = None,
    is_move_repeatable: bool = True,
    on_run: Callable[[Progress], None] | None = None,
    report: bool = True,
) -> FinishedSweep:
    """Run a sweep, and write its results to the directory `out`. Runs that fail or diverge are counted, not raised.

    Args:
        file: The sweep, as a path or a dict.
        out: The output directory.
        overrides: May set the sweep's own keys, `grid.KEY`, or any key of the experiment and the bench.
        workers: The number of local processes. The default is one for each core, and at most four for each GPU.
        scheduler: The address of a Dask scheduler, as an alternative to `workers`.
        resume: Whether to continue the sweep in `out`.
        move: Moves the antennas. It is called with the seed's index before each seed, while the radios are off.
        is_move_repeatable: Whether `move` reaches the same placement for the same index. If not, a resumed sweep
            repeats all runs of an incomplete seed on radios.
        on_run: Called after each run.
        report: Whether to write `report.html`.
    """
    sweep_directory = Path(out)
    stored_manifest = (
        layout.read_manifest(sweep_directory) if resume and (sweep_directory / layout.MANIFEST_FILE).exists() else None
    )
    plan = load_plan(file, overrides, stored_manifest.began_in_format if stored_manifest else layout.FORMAT_VERSION)
    _validate_executor_options(plan, workers, scheduler, move is not None)
    check_output_directory(sweep_directory, plan, resume)  # Before the lock file is created, and again once it is held.
    with lock_output_directory(sweep_directory):
        check_output_directory(sweep_directory, plan, resume)
        if stored_manifest:
            check_same_code(sweep_directory, stored_manifest, plan)
        with open_journal(sweep_directory, plan.manifest, writable=True) as journal:
            check_same_data(sweep_directory, plan, journal)
            is_journal_empty = not (sweep_directory / layout.JOURNAL_FILE).stat().st_size
            started_at = stored_manifest.started_at if stored_manifest else get_utc_timestamp()
            manifest = plan.manifest.model_copy(
                update={"changes": list_changes(stored_manifest, journal), "started_at": started_at}
            )
            layout.write_manifest(sweep_directory, manifest, export_pending=True)
            stale_mask = _find_stale_runs(manifest, journal) & bool(
                move and plan.needs_hardware and not is_move_repeatable
            )
            retained_mask = journal.completed_mask & ~stale_mask
            trials = _iterate_pending_trials(plan, retained_mask, move is not None)
            if move:
                outcomes = run_serially(trials, partial(_start_placement, move, manifest, journal, stale_mask))
            elif plan.needs_hardware:
                outcomes = run_serially(trials)
            elif scheduler is None:
                outcomes = run_in_processes(trials, workers or compute_default_worker_count(plan.setups))
            else:
                outcomes = run_on_cluster(trials, scheduler)
            try:
                with closing(outcomes):
                    _save_outcomes(outcomes, journal, manifest, retained_mask, on_run)
                if plan.needs_hardware:
                    manifest = manifest.model_copy(update={"radios": journal.list_radios()})
                return _export_results(sweep_directory, manifest, journal, report)
            except BaseException as error:
                if is_journal_empty and not journal.completed_mask.any():
                    _remove_sweep(sweep_directory)  # It has no result, and the corrected command needs the directory.
                else:
                    error.add_note("the finished runs are saved; repeat the command with --resume")
                raise


def _remove_sweep(sweep_directory: Path) -> None:
    """Remove the files in an order in which a kill leaves a directory that is either free or resumable."""
    for name in (layout.REPORT_FILE, layout.TABLE_FILE, layout.DATASET_FILE):
        (sweep_directory / name).unlink(missing_ok=True)
    os.truncate(sweep_directory / layout.JOURNAL_FILE, 0)
    for name in (layout.MANIFEST_FILE, layout.JOURNAL_FILE):
        (sweep_directory / name).unlink()


def _validate_executor_options(plan: SweepPlan, workers: int | None, scheduler: str | None, has_move: bool) -> None:
    if workers is not None and not 1 <= workers <= MAX_WORKERS:
        raise InputError(f"--workers: expected 1 to {MAX_WORKERS}; found {workers}")
    if scheduler is None:
        return
    if workers is not None:
        raise InputError("give --workers or --scheduler, not both")
    if plan.needs_hardware:
        raise InputError(f"--scheduler: the bench of {plan.source.name} is one set of radios, so it must run locally")
    if has_move:
        raise InputError("give --move or --scheduler, not both")


def _find_stale_runs(manifest: SweepManifest, journal: Journal) -> np.ndarray:
    """Return which runs are completed while another run of their seed is not: (points, seeds)."""
    planned_mask = np.arange(len(manifest.seeds)) < np.array([[point.runs] for point in manifest.points])
    return np.asarray(journal.completed_mask & (planned_mask & ~journal.completed_mask).any(axis=0))


def _start_placement(
    move: Callable[[int], None], manifest: SweepManifest, journal: Journal, stale_mask: np.ndarray, seed_index: int
) -> None:
    """Move the antennas, and mark the seed's runs in `stale_mask` as failed, so that no pair spans two placements."""
    move(seed_index)
    for point_index in np.flatnonzero(stale_mask[:, seed_index]).tolist():
        entry = JournalEntry(manifest.points[point_index].labels, manifest.seeds[seed_index], STALE_PLACEMENT)
        journal.append(point_index, seed_index, entry.to_line(), entry.status)


def _iterate_pending_trials(plan: SweepPlan, retained_mask: np.ndarray, has_move: bool) -> Iterator[Trial]:
    """Yield the runs that are not in `retained_mask`, (points, seeds), in execution order."""
    manifest, module_directories = plan.manifest, (plan.source.base_directory, Path.cwd())
    for point_index, seed_index in plan.iterate_runs(is_balanced=plan.needs_hardware or has_move):
        if not retained_mask[point_index, seed_index]:
            point, setup = manifest.points[point_index], plan.setups[point_index]
            yield Trial(
                (point_index, seed_index),
                point.labels,
                manifest.seeds[seed_index],
                setup,
                manifest.length,
                module_directories,
                point.fingerprints,
                has_move or setup.uses_radios if plan.fade_depths is None else plan.fade_depths,
            )


def _save_outcomes(
    outcomes: Outcomes,
    journal: Journal,
    manifest: SweepManifest,
    retained_mask: np.ndarray,
    on_run: Callable[[Progress], None] | None,
) -> None:
    run_count = sum(point.runs for point in manifest.points)
    counts = Counter[str](
        finished=int((journal.get_mask("finished") & retained_mask).sum()),
        diverged=int((journal.get_mask("diverged") & retained_mask).sum()),
    )
    rejected_points: set[int] = set()
    for trial, outcome in outcomes:
        journal.append(*trial.index, outcome.journal_line, outcome.status)
        counts[outcome.status] += 1
        if outcome.is_rejected and not counts["finished"] + counts["diverged"]:
            rejected_points.add(trial.index[0])
            if len(rejected_points) == len(manifest.points):
                raise InputError(outcome.error)
        elif on_run:
            failure = outcome.error and f"{describe_labels(trial.labels | {'seed': trial.seed})}: {outcome.error}"
            on_run(Progress(counts["finished"], counts["failed"], run_count, failure, counts["diverged"]))


def _export_results(sweep_directory: Path, manifest: SweepManifest, journal: Journal, report: bool) -> FinishedSweep:
    # Imported here, so that the workers need not load HDF5 and matplotlib.
    from hil.results.sweep.export import export_journal

    levels = export_journal(journal, manifest, sweep_directory)
    layout.write_manifest(sweep_directory, manifest)
    if report:
        from hil.reports.sweep import write_sweep_report

        write_sweep_report([sweep_directory], sweep_directory / layout.REPORT_FILE)
    return FinishedSweep(
        sweep_directory,
        journal.count_runs("finished"),
        journal.count_runs("failed"),
        levels,
        journal.count_runs("diverged"),
    )
