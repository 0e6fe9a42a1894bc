"""Runs the training loop, either in memory or with checkpoints in a run directory."""

import math
import shlex
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits
from torch import nn

from hil.aggregation.observer import CompletedRound, ObserverGroup, RoundObserver
from hil.errors import AirsumError, BenchError, DivergenceError, InputError, describe_failure
from hil.experiments.configuration.experiment import Setup
from hil.experiments.configuration.fingerprints.comparison import (
    Fingerprints,
    check_fingerprints,
    compute_run_fingerprints,
    drop_runtime_state,
)
from hil.experiments.configuration.resume import Difference, ResumePlan
from hil.experiments.training.loop import TrainingLoop
from hil.link import Link
from hil.resource_errors import convert_resource_errors
from hil.results import runs
from hil.results.files import get_library_versions, get_utc_timestamp, lock_output_directory, to_json_value
from hil.results.migrations.checkpoints import migrate_run_state
from hil.results.outputs import validate_unused_directory
from hil.results.resume_point import ResumePoint, find_resume_point
from hil.results.rounds_log import RoundRecord
from hil.results.run_writer import RunWriter, open_run_writer
from hil.results.summary import RunProgress, build_summary
from hil.results.table import Declarations, collect_declarations
from hil.serialization import get_stored_fields
from hil.settings.imports import allow_imports_from
from mirror_controller import MirrorError

SAVE_INTERVAL_S = 5.0
STAGE_INTERVAL_S = 0.2
"""The interval between in-memory copies of the state on a symbol-level link, where a copy per round would be slow."""
LOSS_TOLERANCE = 1e-3
"""The relative tolerance within which other processors and libraries reproduce a model's test loss."""


class _RecordCollector(RoundObserver):
    """Keeps the records of a run that writes no files."""

    def __init__(self) -> None:
        self.records: list[RoundRecord] = []
        self.progress, self.metrics = RunProgress(), Declarations()

    def observe_round(self, completed: CompletedRound) -> None:
        self.metrics |= collect_declarations(completed.record.keys() - self.metrics.keys())
        self.records.append(completed.json_record)
        self.progress = self.progress.advance(completed.json_record)


class _Checkpointer(RoundObserver):
    """Logs each round and periodically saves the state, before it notifies `next_observer`."""

    def __init__(
        self, training_loop: TrainingLoop, writer: RunWriter, stage_interval_s: float, next_observer: RoundObserver
    ) -> None:
        self._training_loop, self._writer, self._next_observer = training_loop, writer, next_observer
        self._stage_interval_s = stage_interval_s
        self._staged_at = self._saved_at = time.monotonic()

    def observe_round(self, completed: CompletedRound) -> None:
        writer = self._writer
        writer.log_round(completed.record)
        now = time.monotonic()
        if now - self._staged_at >= self._stage_interval_s or self._training_loop.is_finished:
            writer.stage_state(self._training_loop.get_state())
            self._staged_at = now
        if now - self._saved_at >= SAVE_INTERVAL_S:
            writer.save()
            writer.write_summary("running")
            self._saved_at = time.monotonic()
        try:
            self._next_observer.observe_round(completed)
        except BaseException:  # A user who stops the run from `on_round` expects the model of the current round.
            writer.stage_state(self._training_loop.get_state())
            raise


@contextmanager
def _open_training_loop(setup: Setup, observer: RoundObserver) -> Iterator[tuple[Link, TrainingLoop]]:
    # NumPy's and PyTorch's idle threads busy-wait on the same cores, which triples the time of a demo round.
    with convert_resource_errors(), threadpool_limits(1, "blas"), setup.open_bench(observer) as link:
        yield link, TrainingLoop(setup, link)


def _run_rounds(training_loop: TrainingLoop, observer: RoundObserver) -> None:
    while not training_loop.is_finished:
        training_loop.run_round(observer)
    training_loop.check_divergence()


def train_in_memory(setup: Setup, observer: RoundObserver) -> tuple[runs.Run, nn.Module]:
    """Train without writing files, and return the run and the final model."""
    collector = _RecordCollector()
    with _open_training_loop(setup, observer) as (link, training_loop):
        _run_rounds(training_loop, ObserverGroup(collector, observer))
        description = _describe_run(setup, link, training_loop) | {"metrics": collector.metrics}
        description |= training_loop.privacy_outcome
        summary = build_summary(collector.progress, description, "finished")
    run = runs.Run.from_records(to_json_value(summary), collector.records, to_json_value(training_loop.snapshot))
    return run, training_loop.model


def train_with_checkpoints(
    run_directory: Path, setup: Setup, resume_plan: ResumePlan | None, observer: RoundObserver
) -> nn.Module:
    """Train with checkpoints in `run_directory`, and return the final model.

    All validation precedes the first write, so that a rejected run changes no file.

    Args:
        run_directory: The output directory.
        setup: The validated settings.
        resume_plan: The stored run to continue, or None for a new run.
        observer: Observes the link, the run and each round.
    """
    with ExitStack() as stack:
        resume_point = ResumePoint()
        if resume_plan:
            stack.enter_context(lock_output_directory(run_directory))
            resume_point = find_resume_point(run_directory, resume_plan.summary["rounds"])
        completed_round_count = resume_point.progress.latest_record["round"]
        with setup.annotate_errors():
            fingerprints = compute_run_fingerprints(setup)
        if resume_plan and completed_round_count and resume_plan.summary["fingerprints"] is not None:
            fingerprints = check_fingerprints(resume_plan.summary["fingerprints"], fingerprints, run_directory)
        with _open_training_loop(setup, observer) as (link, training_loop):
            description = {"data_fingerprint": training_loop.data_fingerprint, "fingerprints": fingerprints}
            description = _describe_run(setup, link, training_loop) | description
            if resume_plan:
                description |= _restore_run(run_directory, resume_plan, resume_point, training_loop, description)
            else:
                stack.enter_context(lock_output_directory(run_directory))
                validate_unused_directory(run_directory)
            if training_loop.privacy:
                training_loop.privacy.attach_directory(run_directory, is_resumed=resume_plan is not None)
            stack.enter_context(observer.observe_run(run_directory, completed_round_count))
            stack.enter_context(_handle_early_stop(run_directory))
            writer = stack.enter_context(open_run_writer(run_directory, description, resume_point))
            # This callback runs after the bench is closed, so that no radio transmits while the model is scored.
            stack.callback(_complete_summary, writer, training_loop, setup, fingerprints)
            stage_interval_s = STAGE_INTERVAL_S if link.info.symbol_level else 0
            with _store_outcome(writer):
                writer.stage_state(training_loop.get_state())
                _run_rounds(training_loop, _Checkpointer(training_loop, writer, stage_interval_s, observer))
    return training_loop.model


def _complete_summary(writer: RunWriter, training_loop: TrainingLoop, setup: Setup, fingerprints: Fingerprints) -> None:
    """Store the saved model's score if its round has none, and the fingerprints without what the run itself changed."""
    with suppress(AirsumError, OSError):  # These must not mask an error that stopped the run.
        if outcome := training_loop.privacy_outcome:
            writer.update_summary(outcome)
        if fingerprints:
            writer.update_summary({"fingerprints": drop_runtime_state(fingerprints, compute_run_fingerprints(setup))})
        if state := writer.get_unscored_state():
            with allow_imports_from(setup.source.base_directory):
                training_loop.restore_model(state)
                score = training_loop.score_model()
            writer.update_summary({"final_accuracy": score.accuracy, "final_loss": score.loss})


def _restore_run(
    run_directory: Path,
    resume_plan: ResumePlan,
    resume_point: ResumePoint,
    training_loop: TrainingLoop,
    description: dict[str, Any],
) -> dict[str, Any]:
    """Restore the checkpoint's state, and return the entries that the new summary inherits from the old one."""
    stored_summary, completed_round_count = resume_plan.summary, resume_point.progress.latest_record["round"]
    for key in ("level", "devices", "parameters"):
        if stored_summary[key] != description[key]:
            raise InputError(
                f"{run_directory} was started with {key} {stored_summary[key]}, not {description[key]}; "
                "choose another --out"
            )
    if resume_point.state:
        is_bench_changed = any(change.key.startswith("bench.") for change in resume_plan.allowed_changes)
        unchanged_bench = None if is_bench_changed else resume_plan.setup.bench
        training_loop.restore(
            migrate_run_state(
                resume_point.state, resume_point.format_version, stored_summary["parameters"], unchanged_bench
            )
        )
    if not _is_same_data(stored_summary, resume_point.progress, training_loop):
        raise InputError(f"{run_directory} was started on other data; correct data.root, or choose another --out")
    changes = [
        {"after_round": completed_round_count, **get_stored_fields(remedy)} for remedy in resume_plan.allowed_changes
    ]
    if completed_round_count and stored_summary["format_version"] < runs.FORMAT_VERSION:
        upgrade = Difference("format_version", stored_summary["format_version"], runs.FORMAT_VERSION)
        changes.append({"after_round": completed_round_count, **get_stored_fields(upgrade)})
    if resume_point.checkpoint_name == runs.PREVIOUS_CHECKPOINT_FILE:
        changes.append(
            {
                "after_round": completed_round_count,
                "key": "checkpoint",
                "old": "damaged",
                "new": resume_point.checkpoint_name,
            }
        )
    return {
        **training_loop.metadata,
        "started_at": stored_summary.get("started_at"),
        "began_in_format": stored_summary["began_in_format"],
        "metrics": stored_summary["metrics"],
        "changes": stored_summary["changes"] + changes,
    }


def _is_same_data(stored_summary: dict[str, Any], progress: RunProgress, training_loop: TrainingLoop) -> bool:
    """Compare the data fingerprints or, if none is stored, the restored model's test loss with the logged one."""
    if stored_summary["data_fingerprint"] is not None:
        return bool(stored_summary["data_fingerprint"] == training_loop.data_fingerprint)
    loss = progress.latest_record.get("loss")
    return loss is None or math.isclose(training_loop.score_model().loss, loss, rel_tol=LOSS_TOLERANCE)


@contextmanager
def _handle_early_stop(run_directory: Path) -> Iterator[None]:
    """Add the resume command to an error. After a user error in round 1, delete the run's files so it can be rerun."""
    try:
        yield
    except BaseException as error:
        is_user_error = not isinstance(error, BenchError | MirrorError | OSError | KeyboardInterrupt)
        if is_user_error and not (run_directory / runs.ROUNDS_FILE).stat().st_size:
            for name in reversed(runs.FILE_NAMES):  # With the summary last, a kill here leaves a resumable run.
                (run_directory / name).unlink(missing_ok=True)
        elif not isinstance(error, InputError):
            error.add_note(f"resume with: airsum run --out {shlex.quote(str(run_directory))} --resume")
        raise


@contextmanager
def _store_outcome(writer: RunWriter) -> Iterator[None]:
    """Mark the run as finished after the block, or as stopped or diverged if the block raises."""
    try:
        yield
        writer.finish()
    except BaseException as error:
        writer.stop("diverged" if isinstance(error, DivergenceError) else "stopped", describe_failure(error))
        raise


def _describe_run(setup: Setup, link: Link, training_loop: TrainingLoop) -> dict[str, Any]:
    resolved = setup.dump_settings()
    return {
        "started_at": get_utc_timestamp(),
        "level": link.info.level,
        "scheme": resolved["experiment"]["scheme"]["kind"],
        "devices": link.info.devices,
        "transmitters": link.info.transmitters,
        "power_in_watts": link.info.power_in_watts,
        **training_loop.metadata,
        "link": dict(link.info.details),
        **resolved,
        "folders": {"experiment": str(setup.source.base_directory), "bench": str(setup.bench_source.base_directory)},
        "versions": get_library_versions(),
        "began_in_format": runs.FORMAT_VERSION,
    }
