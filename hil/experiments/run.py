"""Runs a training experiment, from its settings files to its report."""

import secrets
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from hil.aggregation.observer import ObserverGroup, RoundObserver
from hil.errors import AirsumError, InputError
from hil.experiments.configuration.experiment import Setup, load_setup
from hil.experiments.configuration.resume import ResumePlan, plan_resume
from hil.experiments.observers.callback import CallbackObserver, RoundCallback
from hil.experiments.observers.page import open_page_observer
from hil.experiments.observers.recording import RecordingObserver
from hil.experiments.observers.tensorboard import TensorBoardObserver
from hil.results import runs
from hil.results.outputs import validate_unused_directory
from hil.results.recordings import DEFAULT_LIMIT_MB
from hil.results.recordings.directory import RUN_SUBDIRECTORY, RecordingDirectory
from hil.settings import FileOrContent, Overrides
from hil.shutdown import preload_library

if TYPE_CHECKING:
    from torch import nn


def run(
    experiment: FileOrContent | None = None,
    bench: FileOrContent | None = None,
    out: Path | str | None = None,
    *,
    overrides: Overrides | None = None,
    resume: bool = False,
    record: bool = False,
    record_limit_mb: float = DEFAULT_LIMIT_MB,
    on_round: RoundCallback | None = None,
    tensorboard: bool = False,
    live: bool = False,
    port: int = 0,
) -> runs.Run:
    """Train, write the run directory, and return the stored run.

    Args:
        experiment: A path or a dict. The default is the demo, or when resuming the file in `out`.
        bench: A path or a dict. The default is that of `load_setup`, or when resuming the file in `out`.
        out: The run directory. The default is a new directory under `runs/`.
        overrides: Changes by dotted key. Keys of the bench start with `bench.`.
        resume: Whether to continue the run in `out`.
        record: Whether to save the bursts in `out/recordings/`.
        record_limit_mb: The size limit of the recordings.
        on_round: Called with each round's record and the completed fraction of the run.
        tensorboard: Whether to write a TensorBoard log.
        live: Whether to serve the live page.
        port: The live page's port. 0 selects a free one.
    """
    job = Job.from_arguments(experiment, bench, out, overrides, resume)
    return job.execute(on_round, record_limit_mb if record else None, tensorboard, live, port)[0]


@dataclass(frozen=True)
class Job:
    """A run whose settings and directory have been validated. Nothing has been opened or written."""

    run_directory: Path
    setup: Setup
    resume_plan: ResumePlan | None = None
    resume: bool = False
    """Whether `--resume` was given. A run that was killed before its first summary has no `resume_plan`."""

    @classmethod
    def from_arguments(
        cls,
        experiment: FileOrContent | None,
        bench: FileOrContent | None,
        out: Path | str | None,
        overrides: Overrides | None,
        resume: bool,
    ) -> Job:
        if resume and out is None:
            raise InputError("--resume requires --out, the output directory of the run to resume")
        # The random suffix distinguishes runs that start in the same second.
        run_directory = (
            Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}") if out is None else Path(out)
        )
        has_summary = (run_directory / runs.SUMMARY_FILE).exists()
        if resume and has_summary:
            resume_plan = plan_resume(run_directory, experiment, bench, overrides)
            return cls(run_directory, resume_plan.setup, resume_plan, resume)
        if resume and experiment is None:
            raise InputError(f"{run_directory} holds no run to resume")
        validate_unused_directory(run_directory, ", or continue with --resume" * has_summary)
        return cls(run_directory, load_setup(experiment, bench, overrides), None, resume)

    def execute(
        self, on_round: RoundCallback | None, record_limit_mb: float | None, tensorboard: bool, live: bool, port: int
    ) -> tuple[runs.Run, nn.Module]:
        """Train, and write the report. Bursts are recorded unless `record_limit_mb` is None."""
        run_directory, observers = self.run_directory, list[RoundObserver]()
        if tensorboard:
            observers.append(TensorBoardObserver())
        if record_limit_mb is not None:
            recordings = RecordingDirectory(run_directory / RUN_SUBDIRECTORY, record_limit_mb, resuming=self.resume)
            observers.append(RecordingObserver(self.setup.bench, recordings))

        try:
            with open_page_observer(live, f"airsum run: {run_directory}", port) as page_observer:
                # Imported late, so that invalid settings are reported without the seconds that importing torch takes.
                preload_library("torch")
                from hil.experiments.training.runner import train_with_checkpoints

                observer = ObserverGroup(*observers, page_observer, CallbackObserver(on_round))
                model = train_with_checkpoints(run_directory, self.setup, self.resume_plan, observer)
        except BaseException:
            with suppress(AirsumError, OSError):  # These must not mask the run's error.
                summary = runs.read_summary(run_directory)
                is_unchanged = self.resume_plan and summary == self.resume_plan.summary
                if summary["status"] in ("stopped", "diverged") and not is_unchanged:
                    _write_report(run_directory)
            raise
        return _write_report(run_directory), model


def _write_report(run_directory: Path) -> runs.Run:
    from hil.reports.run.report import write_run_report

    result = runs.read_run(run_directory)
    write_run_report([result], run_directory / runs.REPORT_FILE)
    return result
