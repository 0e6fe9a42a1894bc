"""A run or sweep that is killed or stopped leaves its results, and a usable directory."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import xarray

import airsum
from hil.errors import BenchError
from hil.experiments.training import runner
from hil.schemes.ideal import Ideal

pytestmark = pytest.mark.slow

BENCH = {"backend": "symbol", "devices": 2, "mirrors": {"count": 1}}
INPUTS = torch.randn(60, 6, generator=torch.Generator().manual_seed(0))
RUN = {"model": "logistic", "data": ((INPUTS, INPUTS[:, :3].argmax(1)),) * 2, "bench": BENCH, "scheme": "ideal"}
SWEEP = {"task": "sum", "length": 10, "bench": BENCH, "scheme": "ideal"}


@pytest.fixture(autouse=True)
def _work_in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hil.reports.run.report.write_run_report", lambda *_: None)
    monkeypatch.setattr("hil.reports.sweep.write_sweep_report", lambda *_: None)
    monkeypatch.setattr("sim_backend.symbol.SymbolBench.self_contained", False)
    monkeypatch.setattr(runner, "STAGE_INTERVAL_S", 0)


def copy_before_each_file_change(action):
    """Return the states in which a kill could leave the directory `out` while `action` runs."""
    copies, states = [], set()

    def wrap(method):
        def copy_and_call(path, *args, **kwargs):
            state = frozenset((file.name, file.stat().st_size) for file in Path("out").glob("*"))
            if state and state not in states:
                states.add(state)
                copies.append(shutil.copytree("out", f"killed-{len(copies)}"))
            return method(path, *args, **kwargs)

        return copy_and_call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, wrap(getattr(Path, name)))
        action()
    assert len(copies) > 3
    return copies


def test_a_run_that_is_killed_at_any_write_resumes():
    copies = copy_before_each_file_change(lambda: airsum.run(**RUN, rounds=1, out="out"))
    expected_loss = airsum.load("out").summary["final_loss"]
    assert airsum.run(**RUN, rounds=1, out=shutil.copytree(copies[0], "new")).summary["final_loss"] == expected_loss
    for directory in copies:
        assert airsum.run(**RUN, rounds=1, out=directory, resume=True).summary["final_loss"] == expected_loss


@pytest.mark.parametrize("rejected_settings", [{}, {"scheme": {"kind": "mirror", "phases": 9}}])
def test_a_sweep_that_is_killed_at_any_write_resumes(rejected_settings):
    def run_sweep(directory="out"):
        with pytest.raises(airsum.InputError, match="phases need") if rejected_settings else nullcontext():
            airsum.sweep(**SWEEP | rejected_settings, out=directory, resume=True)

    for directory in copy_before_each_file_change(run_sweep):
        run_sweep(directory)
        assert Path(directory, "results.nc").exists() == (not rejected_settings)


def raise_interrupt(*_):
    raise KeyboardInterrupt


def test_an_interrupted_resume_keeps_the_tables_and_load_includes_the_new_runs():
    airsum.sweep(**SWEEP, out="out")
    tables = {name: Path("out", name).read_bytes() for name in ("results.nc", "results.csv")}
    with pytest.raises(KeyboardInterrupt):
        airsum.sweep(**SWEEP, seeds=3, out="out", resume=True, on_run=raise_interrupt)
    assert {name: Path("out", name).read_bytes() for name in tables} == tables
    assert airsum.load("out").dataset.status.values.tolist() == [1, 1, 0]
    airsum.sweep(**SWEEP, seeds=3, out="out", resume=True)
    assert xarray.load_dataset("out/results.nc").status.values.tolist() == [1, 1, 1]
    assert not json.loads(Path("out/sweep.json").read_text())["export_pending"]


class FailingScheme(Ideal):
    """Fails in its fourth round."""

    round_count = 0

    def aggregate(self, updates, weights, link, rng):
        self.round_count += 1
        if self.round_count == 4:
            raise BenchError("the radio is disconnected")
        return super().aggregate(updates, weights, link, rng)


@pytest.mark.parametrize(
    "cause", [{"on_round": lambda record, _: record["round"] == 3 and raise_interrupt()}, {"scheme": FailingScheme}]
)
def test_a_stopped_run_has_the_score_of_its_saved_model(cause):
    with pytest.raises((KeyboardInterrupt, BenchError)):
        airsum.run(**RUN | cause, rounds=9, evaluate_every=2, out="out")
    actual, expected = airsum.load("out").summary, airsum.run(**RUN, rounds=3).summary
    assert actual["status"] == "stopped"
    assert all(actual[key] == expected[key] for key in ("rounds", "final_accuracy", "final_loss"))
