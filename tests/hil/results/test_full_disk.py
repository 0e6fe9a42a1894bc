"""A full disk loses nothing that was already saved. A file size limit makes real writes fail partway."""

import resource
from contextlib import contextmanager

import numpy as np
import pytest
import xarray

from hil.experiments.run import run
from hil.experiments.survey import take_survey
from hil.experiments.sweep import sweep
from hil.experiments.training import runner
from hil.results.recordings.directory import RecordingDirectory
from hil.results.resume_point import ResumePoint
from hil.results.run_writer import open_run_writer
from hil.results.runs import read_summary
from hil.results.surveys import read_survey

pytestmark = pytest.mark.slow

BENCH = {"backend": "symbol", "devices": 3, "mirrors": {"count": 2}}


@contextmanager
def expect_write_failure(max_bytes):
    """Limit files to `max_bytes`, and yield pytest's record of the `OSError` that the block must raise."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="File too large") as error_info:  # noqa: PT012
        patch.setattr("sys.dont_write_bytecode", True)  # Python would keep a .pyc file that was truncated.
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, original_limits[1]))
        try:
            yield error_info
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


def read_files(recording_directory):
    return {path.name: path.read_bytes() for path in recording_directory.iterdir()}


def test_a_run_keeps_its_checkpoint_when_writing_the_next_fails(tmp_path, monkeypatch):
    monkeypatch.setattr("hil.reports.run.report.write_run_report", lambda *_: None)
    monkeypatch.setattr(runner, "SAVE_INTERVAL_S", 0)
    first_run = run({"rounds": 2}, BENCH, tmp_path)
    contents_before = read_files(tmp_path)
    with expect_write_failure(100_000) as error_info:
        run(out=tmp_path, resume=True, overrides={"rounds": 4})
    assert "checkpoint" in str(error_info.value)
    contents_after = read_files(tmp_path)
    assert contents_after.keys() == contents_before.keys()
    assert all(
        contents_after[name] == contents_before[name]
        for name in ("checkpoint.pt", "checkpoint.previous.pt", "model.pt")
    )
    assert read_summary(tmp_path)["rounds"] == 2
    assert "File too large" in read_summary(tmp_path)["reason"]
    assert run(out=tmp_path, resume=True, overrides={"rounds": 4}).rounds[:2] == first_run.rounds


def test_closing_a_full_log_preserves_the_first_error_and_its_notes(tmp_path):
    description = {"experiment": {}, "bench": {}, "versions": {}}
    with expect_write_failure(2000) as error_info, open_run_writer(tmp_path, description, ResumePoint()) as writer:
        try:
            writer.log_round({"accuracy": None, "long": "x" * 3000})
        except OSError as error:
            error.add_note("resume hint")
            raise
    assert error_info.value.__notes__ == ["resume hint"]


def test_a_sweep_resumes_after_a_write_failure_in_its_journal_or_export(tmp_path, monkeypatch):
    monkeypatch.setattr("sim_backend.symbol.SymbolBench.self_contained", False)  # The runs then need no worker.
    settings = {"task": "sum", "length": 50, "bench": BENCH, "seeds": 12}
    expected, journal = sweep(settings, tmp_path / "whole").load(), b""
    dataset_bytes = (tmp_path / "whole" / "results.nc").stat().st_size
    for max_bytes in (3000, 10_000, dataset_bytes - 5000, dataset_bytes - 1):
        with expect_write_failure(max_bytes) as error_info:
            sweep(settings, tmp_path / "broken", resume=True)
        assert "--resume" in error_info.value.__notes__[0]
        file_contents = read_files(tmp_path / "broken")
        assert file_contents["runs.jsonl"].startswith(journal)
        assert not [name for name in file_contents if name.endswith(".nc")]
        journal = file_contents["runs.jsonl"].rpartition(b"\n")[0]
    xarray.testing.assert_identical(sweep(settings, tmp_path / "broken", resume=True).load(), expected)
    assert (tmp_path / "broken" / "runs.jsonl").read_bytes().count(b"\n") == 12


def test_a_survey_keeps_its_placements_and_resumes_after_a_write_failure(tmp_path):
    take_survey(BENCH, tmp_path / "whole.nc", 4)
    expected, survey_bytes = read_survey(tmp_path / "whole.nc").gains, (tmp_path / "whole.nc").stat().st_size
    for max_bytes in (
        survey_bytes - 10,
        100,
    ):  # In the last placement, then in the initial rewrite of a continued survey.
        with expect_write_failure(max_bytes):
            take_survey(BENCH, tmp_path / "broken.nc", 4)
        np.testing.assert_array_equal(read_survey(tmp_path / "broken.nc").gains, expected[:3])
    take_survey(BENCH, tmp_path / "broken.nc", 4)
    np.testing.assert_array_equal(read_survey(tmp_path / "broken.nc").gains, expected)


def test_a_failed_write_evicts_no_recording(tmp_path):
    recording_directory = RecordingDirectory(tmp_path, limit_mb=0.01)
    recording_directory.add_recording(1, "used", b"{}", bytes(8000))
    contents_before = read_files(tmp_path)
    with expect_write_failure(4000):
        recording_directory.add_recording(2, "used", b"{}", bytes(8000))
    assert read_files(tmp_path) == contents_before
