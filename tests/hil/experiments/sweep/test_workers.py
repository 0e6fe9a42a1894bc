"""How a sweep's workers share a GPU and recover from its failures, which `gpu_scheme.py` imitates."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from hil.experiments.sweep import sweep, workers
from hil.experiments.sweep.plan import load_plan
from hil.experiments.sweep.trial import Trial
from hil.resource_errors import GpuError

pytestmark = pytest.mark.slow

BENCH = {"backend": "symbol", "devices": 3, "mirrors": {"count": 2}}


@pytest.fixture
def sweep_file(tmp_path):
    shutil.copy(Path(__file__).with_name("gpu_scheme.py"), tmp_path)
    settings = {"task": "sum", "length": 50, "bench": BENCH, "seeds": 2, "set": {"scheme.kind": "gpu_scheme:GpuScheme"}}
    (tmp_path / "sweep.yaml").write_text(json.dumps(settings))
    yield tmp_path / "sweep.yaml"
    sys.modules.pop("gpu_scheme", None)


def run_sweep(sweep_file, key, values, worker_count=None):
    """Return the number of finished runs at each of `values`, and the messages of the failed runs."""
    progress, overrides = [], {f"grid.scheme.{key}": values}
    result = sweep(
        sweep_file,
        sweep_file.parent / "out",
        overrides=overrides,
        workers=worker_count,
        on_run=progress.append,
        report=False,
    )
    return (result.load().status == 1).sum("seed").values.tolist(), [
        entry.failure for entry in progress if entry.failure
    ]


def test_a_run_is_out_of_memory_only_if_it_does_not_fit_on_its_own(sweep_file):
    finished_counts, failures = run_sweep(sweep_file, "max_worker_count", [1, 0, 2], worker_count=3)
    assert finished_counts == [2, 0, 2]
    assert ["out of memory" in failure for failure in failures] == [True, True]


def test_a_device_side_assertion_does_not_fail_the_workers_later_runs(sweep_file):
    finished_counts, failures = run_sweep(sweep_file, "fails_assertion", [True, False], worker_count=1)
    assert finished_counts == [0, 2]
    assert ["the GPU failed" in failure for failure in failures] == [True, True]


def test_a_device_side_assertion_stops_a_sweep_that_runs_in_this_process(sweep_file, monkeypatch):
    monkeypatch.setattr("sim_backend.symbol.SymbolBench.self_contained", False)
    with pytest.raises(GpuError):
        run_sweep(sweep_file, "fails_assertion", [True, False])


def test_a_dask_worker_exits_instead_of_running_on_a_failed_gpu(sweep_file, monkeypatch):
    monkeypatch.setattr(workers, "_GPU_FAILED", workers.threading.Event())
    monkeypatch.setattr(workers, "_use_one_thread", lambda _: None)
    monkeypatch.setattr("os._exit", sys.exit)
    setup = load_plan(sweep_file, {"scheme.fails_assertion": True}).setups[0]
    trial = Trial((0, 0), {}, 0, setup, 50, (sweep_file.parent,))
    assert workers.run_in_worker(trial).status == "failed"
    with pytest.raises(SystemExit):
        workers.run_in_worker(trial)


@pytest.mark.parametrize(
    ("devices", "expected_count"), [(["cpu"], 64), (["cpu", "cuda", "cuda:0"], 4), (["cuda", "cuda:1"], 8)]
)
def test_the_default_worker_count_is_limited_for_each_gpu(devices, expected_count, monkeypatch):
    monkeypatch.setattr(workers, "count_usable_cores", lambda: 64)
    plan = load_plan({"bench": BENCH, "grid": {"training.device": devices}})
    assert workers.compute_default_worker_count(plan.setups) == expected_count
