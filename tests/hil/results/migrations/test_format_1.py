"""Files of format 1, which every later release must open. Add a fixture for a new format, and never edit one.

Other tests resume the run, replay the recording and continue the survey of this format.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
import xarray

from hil.cli.commands.report import command as report
from hil.errors import InputError
from hil.experiments.configuration.experiment import load_setup
from hil.experiments.configuration.resume import find_differences
from hil.experiments.run import run as train
from hil.experiments.sweep import sweep
from hil.results.checkpoint import load_checkpoint
from hil.results.runs import read_run
from hil.results.sweep.export import export_journal
from hil.results.sweep.journal import open_journal
from hil.results.sweep.layout import read_manifest
from hil.results.sweep.reader import open_sweep
from hil.results.sweep.statistics import summarize_runs

RUN_DIRECTORY, SUM_SWEEP_DIRECTORY, TRAINING_SWEEP_DIRECTORY = (
    Path(__file__).parents[1] / f"{name}-format-1" for name in ("run", "sweep", "training-sweep")
)


def test_a_runs_files_agree_with_each_other():
    run, checkpoint = read_run(RUN_DIRECTORY), load_checkpoint(RUN_DIRECTORY / "checkpoint.pt")
    assert run.series("round").tolist() == [1, 2, 3, 4]
    assert run.summary["final_accuracy"] == run.rounds[-1]["accuracy"] == 0.7
    assert checkpoint["latest"] == run.rounds[-1]
    assert checkpoint["log_bytes"] == (RUN_DIRECTORY / "rounds.jsonl").stat().st_size
    assert run.snapshot["states"] == run.rounds[-1]["states"] == [0, 2]
    torch.testing.assert_close(torch.load(RUN_DIRECTORY / "model.pt"), checkpoint["run"]["model"], rtol=0, atol=0)
    for section_name, content in (
        load_setup(RUN_DIRECTORY / "experiment.yaml", RUN_DIRECTORY / "bench.yaml").dump_settings().items()
    ):
        assert not list(find_differences(run.summary[section_name], content))


@pytest.mark.slow
def test_a_waveform_run_resumes_without_relocking(tmp_path, monkeypatch):
    shutil.copytree(RUN_DIRECTORY.with_name("waveform-run-format-1"), tmp_path / "run")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "learning")
    stored = read_run(tmp_path / "run")
    experiment, bench = stored.summary["experiment"] | {"rounds": 3}, stored.summary["bench"]
    resumed = train(experiment, bench, out=tmp_path / "run", resume=True)
    assert resumed.summary["changes"] == [{"after_round": 2, "key": "format_version", "old": 1, "new": 3}]
    *earlier_records, latest_record = resumed.rounds
    assert earlier_records == list(stored.rounds)
    assert (latest_record["relocks"], latest_record["resends"]) == (0, 0)
    assert latest_record["nmse_db"] < -35


@pytest.mark.parametrize(
    "sweep_directory", [SUM_SWEEP_DIRECTORY, TRAINING_SWEEP_DIRECTORY], ids=lambda sweep_directory: sweep_directory.name
)
def test_exporting_a_journal_reproduces_the_stored_tables(sweep_directory, tmp_path):
    manifest = read_manifest(sweep_directory)
    with open_journal(sweep_directory, manifest) as journal:
        export_journal(journal, manifest, tmp_path)
    xarray.testing.assert_equal(
        *(xarray.load_dataset(directory / "results.nc") for directory in (sweep_directory, tmp_path))
    )
    pd.testing.assert_frame_equal(
        *(pd.read_csv(directory / "results.csv") for directory in (sweep_directory, tmp_path))
    )


@pytest.mark.slow
def test_a_sweep_with_devices_and_failed_runs_is_reported(tmp_path):
    report([TRAINING_SWEEP_DIRECTORY], tmp_path / "report.html")
    assert "3 phases need as many mirror states" in (tmp_path / "report.html").read_text()
    with open_sweep(TRAINING_SWEEP_DIRECTORY) as stored:
        assert summarize_runs(stored.points[0], "train_accuracy", reduction=2) == pytest.approx([0.1, 0.1667])


@pytest.mark.slow
def test_a_sweep_resumes_with_more_seeds(tmp_path):
    shutil.copytree(SUM_SWEEP_DIRECTORY, tmp_path / "sweep")
    bench = {"backend": "symbol", "devices": 2, "mirrors": {"count": 1}}
    settings = {"task": "sum", "length": 50, "bench": bench, "seeds": 3, "grid": {"scheme": ["ideal", "mirror"]}}
    extended_sweep = sweep(settings, tmp_path / "sweep", workers=1, resume=True)
    assert extended_sweep.finished == (tmp_path / "sweep" / "runs.jsonl").read_bytes().count(b"\n") == 6
    xarray.testing.assert_equal(
        extended_sweep.load().mse.sel(seed=[0, 1]), xarray.load_dataset(SUM_SWEEP_DIRECTORY / "results.nc").mse
    )
    sweep(settings, tmp_path / "sweep", resume=True, report=False)
    assert read_manifest(extended_sweep.sweep_directory).changes == [
        {"after_runs": 4, "key": "format_version", "old": 1, "new": 3}
    ]


@pytest.mark.parametrize("selection", [{"scheme": [1, 0]}, {"scheme": [1]}, {"seed": [1]}])
def test_a_subset_or_reordered_dataset_is_rejected(tmp_path, selection):
    dataset = xarray.load_dataset(SUM_SWEEP_DIRECTORY / "results.nc")
    dataset.to_netcdf(tmp_path / "results.nc", engine="h5netcdf")
    with open_sweep(tmp_path) as stored:
        assert len(stored.points) == 2
    dataset.isel(selection).to_netcdf(tmp_path / "results.nc", engine="h5netcdf")
    with pytest.raises(InputError, match="sliced or reordered"), open_sweep(tmp_path):
        pass


def test_files_that_airsum_did_not_write_are_rejected(tmp_path):
    (tmp_path / "summary.json").write_text(json.dumps({"format_version": 1, "score": 3}))
    with pytest.raises(InputError, match="it has no status"):
        read_run(tmp_path)
    torch.save(torch.zeros(2), tmp_path / "checkpoint.pt")
    with pytest.raises(InputError, match="not written by airsum"):
        load_checkpoint(tmp_path / "checkpoint.pt")
