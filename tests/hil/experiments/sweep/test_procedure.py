"""Failed runs, output directories, resuming and hardware. The sweeps use `task: sum`, which needs no training."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from hil.errors import InputError
from hil.experiments.sweep import sweep

AIRSUM = Path(sys.executable).with_name("airsum")
SUM_SWEEP = {
    "task": "sum",
    "length": 50,
    "bench": {"backend": "symbol", "devices": 3, "mirrors": {"count": 2}},
    "seeds": 2,
    "grid": {"scheme": ["ideal", "mirror"]},
}


@pytest.fixture
def hardware_bench(monkeypatch):
    """Treat the symbol bench as hardware, so that its runs execute in this process."""
    monkeypatch.setattr("sim_backend.symbol.SymbolBench.self_contained", False)


def read_journal(sweep_directory):
    return [json.loads(line) for line in (sweep_directory / "runs.jsonl").read_text().splitlines()]


@pytest.mark.slow
@pytest.mark.usefixtures("skip_reports")
def test_failed_runs_are_reported_isolated_and_retried_on_resume(tmp_path):
    shutil.copy(Path(__file__).with_name("failing_scheme.py"), tmp_path)
    settings = {
        "set": {"scheme": {"kind": "failing_scheme:FailingScheme", "disable_file": str(tmp_path / "disable-failures")}}
    }
    (tmp_path / "s.yaml").write_text(
        json.dumps(SUM_SWEEP | settings | {"grid": {"scheme.failure": ["crashes", "raises", "disabled"]}})
    )
    argv = [AIRSUM, "sweep", tmp_path / "s.yaml", "--out", tmp_path / "out", "--workers=2"]
    process = subprocess.run(argv, capture_output=True, text=True, timeout=300)
    assert process.returncode == 1
    assert "failed: scheme.failure = raises, seed = 1: ZeroDivisionError: injected failure" in process.stderr
    assert "failed: scheme.failure = crashes, seed = 0: its worker process died" in process.stderr
    assert "4 of 6 runs failed" in process.stderr
    assert "Traceback" not in process.stderr
    assert "injected failure" in (tmp_path / "out" / "report.html").read_text()

    (tmp_path / "disable-failures").touch()
    dataset = sweep(tmp_path / "s.yaml", tmp_path / "out", workers=1, resume=True).load()
    assert len(read_journal(tmp_path / "out")) == 6 + 4
    assert (dataset.status == 1).all()
    assert (dataset.mse == dataset.mse.sel({"scheme.failure": "disabled"})).all()


@pytest.mark.usefixtures("skip_reports")
def test_hardware_runs_are_serial_and_the_next_seed_reverses_their_order(hardware_bench, tmp_path):
    sweep(SUM_SWEEP, tmp_path, overrides={"grid.bench.max_power": [1, 2]}, workers=4)
    order = [
        (entry["seed"], entry["labels"]["bench.max_power"], entry["labels"]["scheme"][0])
        for entry in read_journal(tmp_path)
    ]
    assert order == [
        *((0, power, scheme) for power in (1, 2) for scheme in "im"),
        *((1, power, scheme) for power in (2, 1) for scheme in "mi"),
    ]
    with pytest.raises(InputError, match="one set of radios"):
        sweep(SUM_SWEEP, tmp_path / "other", scheduler="tcp://127.0.0.1:1")


@pytest.mark.usefixtures("skip_reports")
def test_the_mse_of_a_sum_matches_theory(hardware_bench, tmp_path):
    """One device on I and Q at full power: the minimum MSE is 1 / (1 + SNR), and the direct path makes |h| = 1."""
    bench = {"backend": "symbol", "devices": 1, "rician_factor": 1e9, "channel_knowledge": "perfect"}
    sweep_file = SUM_SWEEP | {
        "bench": bench,
        "length": 20_000,
        "set": {"scheme.packing": "iq"},
        "grid": {"bench.max_power": [1, 9]},
    }
    dataset = sweep(sweep_file, tmp_path).load().mean(["seed", "round"])
    assert dataset.mse.values == pytest.approx([1 / 2, 1 / 10], rel=0.03)
    assert dataset.predicted_mse.values == pytest.approx([1 / 2, 1 / 10], rel=0.001)


@pytest.mark.usefixtures("skip_reports")
def test_a_resumed_sweep_may_be_extended_but_not_changed(hardware_bench, tmp_path):
    original = sweep(SUM_SWEEP, tmp_path).load()
    for overrides, message in (
        ({"bench.noise_power": 2}, "started with bench.noise_power = 1.0, not 2.0"),
        ({"length": 60}, "length = 50, not 60"),
        ({"grid.scheme": ["mirror"]}, "scheme = ideal, which the grid no longer has"),
        ({"grid.rounds": [1]}, r"the grid keys \[scheme\], not \[scheme, rounds\]"),
    ):
        with pytest.raises(InputError, match=message):
            sweep(SUM_SWEEP, tmp_path, overrides=overrides, resume=True)
    with pytest.raises(InputError, match="already holds a sweep"):
        sweep(SUM_SWEEP, tmp_path)
    extended = sweep(
        SUM_SWEEP, tmp_path, overrides={"seeds": 3, "grid.scheme": ["tdma", "mirror", "ideal"]}, resume=True
    ).load()
    assert len(read_journal(tmp_path)) == 9
    np.testing.assert_array_equal(extended.mse.sel(scheme=["ideal", "mirror"], seed=[0, 1]), original.mse)


def test_settings_that_every_point_rejects_raise_and_leave_the_directory_reusable(hardware_bench, tmp_path):
    sweep_file = SUM_SWEEP | {"seeds": 100_000, "grid": {"scheme.phases": [5, 6]}}
    with pytest.raises(InputError, match="phases need as many mirror states"):
        sweep(sweep_file, tmp_path)
    result = sweep(sweep_file, tmp_path, overrides={"seeds": 1, "grid.scheme.phases": [5, 4]})
    assert (result.finished, result.failed) == (1, 1)


@pytest.mark.parametrize("name", ["results.csv", "summary.json", "report.html"])
def test_other_results_are_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("user data")
    with pytest.raises(InputError, match=f"already holds {name}"):
        sweep(SUM_SWEEP, tmp_path, resume=True)
    assert (tmp_path / name).read_text() == "user data"
