"""Executes a sweep's trials on this machine. Trials are not queued, so memory does not grow with their number."""

import gc
import itertools
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from multiprocessing.connection import Connection, wait
from types import ModuleType
from typing import Any

from threadpoolctl import threadpool_limits

from hil.cores import count_usable_cores
from hil.errors import AirsumError
from hil.experiments.configuration.experiment import Setup
from hil.experiments.sweep.serialization import TrialSerializer, deserialize_trial
from hil.experiments.sweep.trial import Outcome, Trial
from hil.resource_errors import GpuError, OutOfMemoryError
from hil.shutdown import register_fast_shutdown

Outcomes = Generator[tuple[Trial, Outcome]]
"""Yields trials in order of completion. Closing the generator stops those in progress."""

WORKER_DIED = "its worker process died, for example by crashing or running out of memory"
MAX_DEFAULT_WORKERS_PER_GPU = 4
"""A design choice: each worker holds a CUDA context and the data, and a GPU runs one worker's kernels at a time."""

_SPAWN_CONTEXT = multiprocessing.get_context("spawn")  # A fork would inherit the locks of torch's and BLAS's threads.
_RUN_LOCK = threading.Lock()
_GPU_FAILED = threading.Event()


def compute_default_worker_count(setups: Iterable[Setup]) -> int:
    """Return the number of cores, limited to `MAX_DEFAULT_WORKERS_PER_GPU` for each GPU that `setups` train on."""
    device_names = {setup.experiment.training.device for setup in setups}
    gpu_indices = {int(name.partition(":")[2] or 0) for name in device_names - {"cpu"}}
    core_count = count_usable_cores()
    return min(core_count, MAX_DEFAULT_WORKERS_PER_GPU * len(gpu_indices)) if gpu_indices else core_count


def run_in_processes(trials: Iterator[Trial], worker_count: int) -> Outcomes:
    """Run `trials` on up to `worker_count` spawned processes. A crash fails only the trial that caused it.

    A trial that runs out of memory while other workers run is retried after the other trials, and its worker exits. So
    the number of workers falls until they fit, and a trial fails only if it does not fit on its own.
    """
    workers: list[_Worker] = []
    deferred_trials: list[Trial] = []
    try:
        first_trials = list(itertools.islice(trials, worker_count))
        for trial in first_trials:
            workers.append(_Worker())
            workers[-1].submit(trial, shares_memory=len(first_trials) > 1)
        while workers:
            ready = wait([worker.connection for worker in workers])
            for worker in [worker for worker in workers if worker.connection in ready]:
                if not (outcome := worker.receive()):
                    continue
                trial, has_peers = worker.trial, len(workers) > 1
                if is_deferred := worker.shares_memory and outcome.resource_error_type is OutOfMemoryError:
                    deferred_trials.append(trial)
                next_trial = None
                if not (is_deferred and has_peers):
                    next_trial = next(trials, None) or (deferred_trials.pop(0) if deferred_trials else None)
                if next_trial:
                    worker.submit(next_trial, shares_memory=has_peers)
                else:
                    worker.close()
                    workers.remove(worker)
                if not is_deferred:
                    yield trial, outcome
    finally:
        for worker in workers:
            worker.kill()


def run_in_worker(trial: Trial) -> Outcome:
    """Run `trial` single-threaded and exclusively in this process, so that every worker gives identical bits."""
    with _RUN_LOCK:  # Models draw from torch's global generator, which a Dask worker's threads would share.
        if _GPU_FAILED.is_set():
            os._exit(1)  # Dask restarts this worker and reassigns `trial`. A local worker is replaced before this.
        _use_one_thread(threading.get_ident())
        outcome = trial.run()
        if outcome.resource_error_type is GpuError:
            _GPU_FAILED.set()
        elif (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()  # Other workers cannot use the memory that this one has cached.
        return outcome


@cache
def _use_one_thread(_thread_id: int) -> None:
    """Limit numerical libraries to one thread.

    `_thread_id` is the cache key, because OpenMP's limit is per thread. The environment variables apply to libraries
    that are not yet loaded.
    """
    for library in ("OMP", "OPENBLAS", "MKL"):
        os.environ[f"{library}_NUM_THREADS"] = "1"
    threadpool_limits(1)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


class _Worker:
    """A process and a pipe to it.

    In a `ProcessPoolExecutor` one crash fails every run, and a pool per worker opens so many file descriptors that a
    machine with 128 cores exceeds the usual limit.
    """

    _has_started: bool

    def __init__(self) -> None:
        self._start()

    def submit(self, trial: Trial, shares_memory: bool) -> None:
        """`shares_memory` is whether other workers run concurrently with `trial`."""
        if not self._process.is_alive():
            self.close()
            self._start()
        self.trial, self.shares_memory = trial, shares_memory
        serialized = self._serializer.serialize(trial)
        with suppress(OSError):  # `receive` reports the death.
            self.connection.send(serialized)

    def receive(self) -> Outcome | None:
        """Return the outcome of the worker's trial, or None for the message that a new worker sends once it starts."""
        try:
            outcome: Outcome | None = self.connection.recv()
        except EOFError, OSError:
            if not self._has_started:
                raise AirsumError("a worker process could not start; its error output, if any, is above") from None
            self.kill()
            return self.trial.create_failure(WORKER_DIED)
        self._has_started = True
        if outcome and outcome.resource_error_type:
            self.close()  # Only a new process recovers from a device-side assertion. `submit` starts one.
        return outcome

    def close(self) -> None:
        self.connection.close()
        self._process.join()

    def kill(self) -> None:
        self._process.kill()
        self.close()

    def _start(self) -> None:
        self.connection, child_connection = _SPAWN_CONTEXT.Pipe()
        self._process = _SPAWN_CONTEXT.Process(target=_serve_trials, args=(child_connection,))
        self._has_started, self._serializer = False, TrialSerializer()
        with _hide_user_code(), child_connection:
            self._process.start()


@contextmanager
def _hide_user_code() -> Iterator[None]:
    """Prevent a process that is spawned in the block from executing the user's files at start-up.

    It would run the main script again, although objects are sent by value. And until it receives the parent's
    `sys.path`, it would import a `signal.py` in the working directory instead of the standard library's.
    """
    script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    safe_path = os.environ.get("PYTHONSAFEPATH")
    os.environ["PYTHONSAFEPATH"] = "1"
    try:
        yield
    finally:
        sys.modules["__main__"] = script
        if safe_path is None:
            del os.environ["PYTHONSAFEPATH"]
        else:
            os.environ["PYTHONSAFEPATH"] = safe_path


def _serve_trials(connection: Connection) -> None:
    _use_one_thread(threading.get_ident())  # Before a user's objects load torch.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C, and kills the workers.
    register_fast_shutdown()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        connection.send(None)
        data_sets: dict[int, Any] = {}
        while True:
            connection.send(run_in_worker(deserialize_trial(connection.recv(), data_sets)))


def _exit_with_parent() -> None:
    """Exit this worker when its parent exits, even during a run or after SIGKILL."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
