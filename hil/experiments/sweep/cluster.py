"""Executes a sweep's trials on a Dask cluster."""

import itertools
import logging
import queue
from collections.abc import Iterator
from concurrent.futures import CancelledError
from typing import Any

from hil.errors import AirsumError, InputError
from hil.experiments.sweep.trial import Trial
from hil.experiments.sweep.workers import WORKER_DIED, Outcomes, run_in_worker

CONNECT_TIMEOUT_S = 10
POLL_INTERVAL_S = 1.0
"""The interval between queries of the cluster's thread count, which bounds how long a new worker is idle."""


def run_on_cluster(trials: Iterator[Trial], address: str) -> Outcomes:
    """Run `trials` through the scheduler at `address`, which reassigns the trials of a worker that leaves."""
    try:
        import distributed
    except ImportError:
        raise InputError("--scheduler requires Dask; install it with: pip install distributed") from None
    dask: Any = distributed
    try:
        client = dask.Client(address, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except ValueError as error:
        raise InputError(f"--scheduler {address}: {error}; expected an address such as tcp://HOST:8786") from None
    except OSError:
        raise AirsumError(f"no Dask scheduler answered at {address} within {CONNECT_TIMEOUT_S} s") from None
    # A client that is closed while it tries to reconnect logs a traceback.
    with dask.utils.silence_logging_cmgr(logging.CRITICAL), client:
        try:
            for trial, future in _submit_trials(client, trials):
                try:
                    outcome = future.result()
                except dask.KilledWorker:
                    outcome = trial.create_failure(WORKER_DIED)
                yield trial, outcome
        except Exception as error:
            if isinstance(error, CancelledError | OSError) or client.status != "running":
                raise AirsumError(f"lost the Dask scheduler at {address}") from error
            raise AirsumError(
                f"Dask could not deserialize a run ({error.__cause__ or error!r:.200}); "
                "install this airsum for the scheduler and for every worker"
            ) from error


def _submit_trials(client: Any, trials: Iterator[Trial]) -> Iterator[tuple[Trial, Any]]:
    """Submit `trials`, and yield each with its future when that completes.

    Only one trial is submitted per thread, because Dask also attributes a worker's death to the tasks queued on it.
    """
    running: dict[Any, Trial] = {}
    completed_futures: queue.SimpleQueue[Any] = queue.SimpleQueue()
    while True:
        idle_thread_count = max(sum(client.nthreads().values()), 1) - len(running)
        for trial in itertools.islice(trials, max(idle_thread_count, 0)):
            future = client.submit(run_in_worker, trial, pure=False)
            running[future] = trial
            future.add_done_callback(completed_futures.put)
        if not running:
            return
        try:
            future = completed_futures.get(timeout=POLL_INTERVAL_S)
        except queue.Empty:
            continue
        yield running.pop(future), future
        future.release()
