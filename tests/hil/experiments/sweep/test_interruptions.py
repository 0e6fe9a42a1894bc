"""Every executor, also after an interruption, gives the results of a single uninterrupted worker."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from subprocess import PIPE

import pytest
import xarray

from hil.cli.main import main
from hil.experiments.run import run
from hil.experiments.sweep import sweep
from hil.experiments.sweep.plan import load_plan
from hil.experiments.sweep.trial import Trial
from hil.experiments.sweep.workers import run_in_processes
from tests.command_line import call_main

pytestmark = pytest.mark.slow

AIRSUM, DASK = (Path(sys.executable).with_name(name) for name in ("airsum", "dask"))
BARRIER_PORT_VARIABLE = "AIRSUM_TEST_BARRIER_PORT"
TIMEOUT_S = 300
LOOPBACK_OPTIONS = "--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"
SUM_SWEEP = {"task": "sum", "length": 50, "bench": {"backend": "symbol", "devices": 3, "mirrors": {"count": 2}}}
SWEEP_YAML = """
experiment: {rounds: 3, evaluate_every: 2, data: {test_samples: 200}}
bench: {backend: symbol, devices: 4, mirrors: {count: 2}}
seeds: 4
grid:
  scheme: [failing_scheme:FailingScheme, ideal]
"""


@pytest.fixture(scope="module")
def sweep_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    shutil.copy(Path(__file__).with_name("failing_scheme.py"), directory)
    (directory / "sweep.yaml").write_text(SWEEP_YAML)
    return directory / "sweep.yaml"


@pytest.fixture(scope="module")
def reference_sweep(sweep_file):
    return sweep(sweep_file, sweep_file.parent / "reference", workers=1, report=False)


@pytest.fixture
def barrier():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(TIMEOUT_S)
        yield server


@contextmanager
def start_process(*argv, barrier=None, **popen_options):
    environment = os.environ | ({BARRIER_PORT_VARIABLE: str(barrier.getsockname()[1])} if barrier else {})
    with subprocess.Popen(argv, env=environment, text=True, **popen_options) as process:
        try:
            yield process
        finally:
            process.kill()


def assert_same_results(directory, reference_sweep):
    assert (directory / "results.csv").read_bytes() == (reference_sweep.sweep_directory / "results.csv").read_bytes()
    xarray.testing.assert_identical(xarray.load_dataset(directory / "results.nc"), reference_sweep.load())


@pytest.mark.usefixtures("skip_reports")
def test_sweep_results_equal_those_of_single_runs(reference_sweep, tmp_path):
    single_run = run(
        {"seed": 2, "rounds": 3, "evaluate_every": 2, "data": {"test_samples": 200}},
        {"backend": "symbol", "devices": 4, "mirrors": {"count": 2}},
        tmp_path,
    )
    dataset = reference_sweep.load()
    assert dataset.accuracy.dims == ("scheme", "seed", "round")
    for name in ("accuracy", "nmse_db", "time_units", "energy"):
        assert dataset[name].sel(scheme="failing_scheme:FailingScheme", seed=2).values == pytest.approx(
            single_run.series(name), 1e-4, nan_ok=True
        )


def test_schemes_with_the_same_seed_share_data_and_initial_weights(reference_sweep):
    first_round_accuracy = reference_sweep.load().train_accuracy.sel(round=1).values
    assert (first_round_accuracy[0] == first_round_accuracy[1]).all()
    assert (first_round_accuracy[:, 0] != first_round_accuracy[:, 1]).any()


def interrupt_sweep(argv, barrier, signal_number):
    """Signal the command while its worker is in the third run. Return its stderr once the worker has exited too."""
    with start_process(*argv, "--workers=1", barrier=barrier, stdout=PIPE, stderr=PIPE) as process:
        assert "2 of 8 runs\n" in process.stdout
        with barrier.accept()[0] as worker:
            process.send_signal(signal_number)
            worker.settimeout(TIMEOUT_S)
            assert worker.recv(1) == b""
        return process.communicate(timeout=TIMEOUT_S)[1]


@pytest.mark.usefixtures("skip_reports")
def test_a_sweep_killed_with_sigkill_resumes(sweep_file, reference_sweep, barrier, tmp_path):
    argv = AIRSUM, "sweep", sweep_file, "--out", tmp_path
    interrupt_sweep(argv, barrier, signal.SIGKILL)
    journal_bytes = (tmp_path / "runs.jsonl").read_bytes()
    assert journal_bytes.count(b"\n") == 2
    (tmp_path / "runs.jsonl").write_bytes(journal_bytes + journal_bytes[:50])  # A line that the kill truncated.

    assert call_main(main, *argv[1:], "--workers=2", "--resume").returncode == 0
    assert (tmp_path / "runs.jsonl").read_bytes().count(b"\n") == 8
    assert_same_results(tmp_path, reference_sweep)


def test_sigint_stops_the_workers_and_prints_how_to_resume(sweep_file, barrier, tmp_path):
    stderr = interrupt_sweep((AIRSUM, "sweep", sweep_file, "--out", tmp_path, "--set=task=sum"), barrier, signal.SIGINT)
    assert stderr == "airsum: interrupted; the finished runs are saved; repeat the command with --resume\n"


def test_each_worker_opens_at_most_three_file_descriptors():
    """The usual limit of 1,024 file descriptors must suffice for a machine with 256 cores."""
    plan, descriptor_counts = load_plan(SUM_SWEEP), []
    for worker_count in (1, 2):
        trials = (Trial((0, seed), {}, seed, plan.setups[0], 50, ()) for seed in range(4))
        with closing(run_in_processes(trials, worker_count)) as outcomes:
            next(outcomes)
            descriptor_counts.append(len(list(Path("/dev/fd").iterdir())))
    assert descriptor_counts[1] - descriptor_counts[0] <= 3


@contextmanager
def start_dask_scheduler():
    with start_process(DASK, "scheduler", "--port=0", *LOOPBACK_OPTIONS, stderr=PIPE) as process:
        yield process, next(match[1] for line in process.stderr if (match := re.search(r"Scheduler at: +(\S+)", line)))


def start_dask_worker(address, directory, thread_count=1, barrier=None):
    options = "--no-nanny", f"--local-directory={directory}", f"--nthreads={thread_count}"
    return start_process(DASK, "worker", address, *LOOPBACK_OPTIONS, *options, barrier=barrier)


def test_a_dask_sweep_uses_a_new_worker_and_survives_a_killed_one(sweep_file, reference_sweep, barrier, tmp_path):
    with (
        start_dask_scheduler() as (_, address),
        start_dask_worker(address, tmp_path, barrier=barrier) as blocked_worker,
        start_process(
            AIRSUM, "sweep", sweep_file, "--out", tmp_path / "out", "--scheduler", address, stdout=PIPE
        ) as client,
        barrier.accept()[0],  # The first worker is now blocked in a run, and has no other run queued.
        start_dask_worker(address, tmp_path, thread_count=2),
    ):
        assert "7 of 8 runs\n" in client.stdout
        blocked_worker.kill()
        assert client.wait(TIMEOUT_S) == 0
    assert_same_results(tmp_path / "out", reference_sweep)


def test_a_dask_worker_crash_fails_one_run_and_a_lost_scheduler_gives_a_one_line_error(sweep_file, tmp_path):
    failure_settings = {
        "set": {"scheme.kind": "failing_scheme:FailingScheme"},
        "grid": {"scheme.failure": ["crashes", "disabled"]},
    }
    sweep_file.with_name("crash.yaml").write_text(json.dumps(SUM_SWEEP | failure_settings))
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.setenv("DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES", "0")
        scheduler, address = stack.enter_context(start_dask_scheduler())
        stack.enter_context(start_dask_worker(address, tmp_path))
        argv = AIRSUM, "sweep", sweep_file.with_name("crash.yaml"), "--out", tmp_path / "out", "--scheduler", address
        client = stack.enter_context(start_process(*argv, stderr=PIPE))
        assert client.stderr.readline().startswith(
            "failed: scheme.failure = crashes, seed = 0: its worker process died"
        )
        scheduler.kill()  # The second run is waiting for a worker.
        stderr = client.stderr.read()
    assert stderr == f"airsum: lost the Dask scheduler at {address}\n"
