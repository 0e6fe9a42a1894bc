"""The entry points `run` and `sweep`, which accept every key of the experiment file as a keyword argument."""

import tempfile
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from airsum.results import Result, SweepResult
from hil.aggregation.observer import ObserverGroup
from hil.errors import AirsumError, DivergenceError, InputError
from hil.experiments import sweep as sweeps
from hil.experiments.configuration.experiment import load_setup
from hil.experiments.observers.callback import CallbackObserver, RoundCallback
from hil.experiments.observers.page import open_page_observer
from hil.experiments.run import Job
from hil.experiments.sweep.plan import SWEEP_KEYS
from hil.results.recordings import DEFAULT_LIMIT_MB
from hil.results.runs import SUMMARY_FILE
from hil.settings import FileOrContent

TOP_LEVEL_TRAINING_KEYS = ("loss", "algorithm")
"""The keys of `training` that are also accepted as top-level keyword arguments."""


def run(
    experiment: FileOrContent | None = None,
    *,
    bench: FileOrContent | None = None,
    out: Path | str | None = None,
    resume: bool = False,
    on_round: RoundCallback | None = None,
    tensorboard: bool = False,
    record: bool = False,
    live: bool = False,
    port: int = 0,
    **keys: Any,
) -> Result:
    """Train a model over the air.

    Args:
        experiment: An experiment file or dict to start from. Without one, every key has its default.
        bench: A bench file or dict. The default is the mirror paper's simulated bench, with 20 devices.
        out: The output directory for results and checkpoints. Without one, nothing is written.
        resume: Resume the run in `out`, if there is one. Pass the same Python objects again.
        on_round: Called after each round with its metrics as a dict, and the completed fraction of the run.
        tensorboard: Also log each round to `out/tensorboard`.
        record: Also save the radios' bursts in `out/recordings`.
        live: Serve a live page of the bench and the learning curve on 127.0.0.1, and print its address.
        port: The live page's port, which requires `live`. The default is any free port.
        **keys: Any key of the experiment file, such as `model`, `data`, `rounds`, `training`, `scheme`, `compression`,
            `privacy` or `seed`, and `loss` and `algorithm`. A model, data set, loss, algorithm, scheduler, scheme or
            compressor may be a Python object.

    Returns:
        The trained model, with the run's metrics and figures.

    Raises:
        InputError: A setting or an argument is invalid.
        DivergenceError: Training diverged.
        BenchError: The bench failed. A run with `out` can be resumed.
    """
    overrides = _qualify_keys(keys)
    if not (resume and out is not None and Path(out, SUMMARY_FILE).exists()):
        experiment = experiment or {}
    if out is not None:
        job = Job.from_arguments(experiment, bench, out, overrides, resume)
        return Result(*job.execute(on_round, DEFAULT_LIMIT_MB if record else None, tensorboard, live, port))
    for name, is_enabled in {"resume": resume, "tensorboard": tensorboard, "record": record}.items():
        if is_enabled:
            raise InputError(f"{name} requires out=, the output directory of the run")
    setup = load_setup(experiment, bench, overrides)

    from hil.experiments.training.runner import train_in_memory  # Loads torch.

    with open_page_observer(live, "airsum run", port) as page_observer:
        return Result(*train_in_memory(setup, ObserverGroup(page_observer, CallbackObserver(on_round))))


def sweep(
    file: FileOrContent | None = None,
    *,
    grid: Mapping[str, Any] | None = None,
    bench: FileOrContent | None = None,
    out: Path | str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    resume: bool = False,
    on_run: Callable[[sweeps.Progress], None] | None = None,
    **keys: Any,
) -> SweepResult:
    """Run every combination of a grid for several seeds. If only some runs fail or diverge, it warns.

    Args:
        file: A sweep file or dict to start from.
        grid: The values of each swept key, as a list or a NumPy array. Keys of the bench start with `bench.`.
        bench: A bench file or dict. The default is the mirror paper's simulated bench, with 20 devices.
        out: The output directory. Without one, the results are deleted with the returned object.
        workers: The number of local processes. The default is one for each core, and at most four for each GPU.
        scheduler: The address of a Dask scheduler, instead of local processes.
        resume: Execute only the runs that are missing from `out`.
        on_run: Called after each run, with an object that has the run counts `finished`, `failed`, `diverged` and
            `total`, and `failure`, which describes the latest run if it failed.
        **keys: Keys of the sweep file, such as `seeds`, `plots` or `target_accuracy`, and any that `run` takes.

    Returns:
        The metrics of all runs, with the report's figures and tables.

    Raises:
        InputError: A setting or an argument is invalid.
        DivergenceError: Every run diverged.
        AirsumError: No run finished, and at least one failed.
    """
    if resume and out is None:
        raise InputError("resume requires out=, the output directory of the sweep")
    sweep_overrides = {key: keys.pop(key) for key in SWEEP_KEYS & keys.keys()}
    settings = _qualify_keys(keys)
    if bench is not None:  # As in `run`, a path is relative to the working directory, not to the sweep file.
        settings["bench"] = str(Path(bench).absolute()) if isinstance(bench, str | Path) else bench
    grid_values = _qualify_keys(grid or {})
    if file is None:
        experiment = settings.pop("experiment", {})
        file = {"experiment": experiment, "bench": settings.pop("bench", None), "set": settings, "grid": grid_values}
    else:
        sweep_overrides |= settings | {f"grid.{key}": values for key, values in grid_values.items()}
    temporary_directory = tempfile.TemporaryDirectory(prefix="airsum-")
    outcome = sweeps.sweep(
        file,
        Path(temporary_directory.name, "sweep") if out is None else out,
        overrides=sweep_overrides,
        workers=workers,
        scheduler=scheduler,
        resume=resume,
        on_run=on_run,
        report=out is not None,
    )
    result = SweepResult(outcome.sweep_directory, temporary_directory)
    if outcome.failed or outcome.diverged:
        run_count = outcome.finished + outcome.failed + outcome.diverged
        counts = {"failed": outcome.failed, "diverged": outcome.diverged}
        message = " and ".join(f"{count:,} of {run_count:,} runs {status}" for status, count in counts.items() if count)
        message += f"; the first: {result.failures[0]}"
        if not outcome.finished:
            raise AirsumError(message) if outcome.failed else DivergenceError(message)
        warnings.warn(message, stacklevel=2)
    return result


def _qualify_keys(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {f"training.{key}" if key in TOP_LEVEL_TRAINING_KEYS else key: value for key, value in keys.items()}
