import errno
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

from hil.errors import InputError
from hil.experiments.run import Job, run
from hil.experiments.training import runner
from hil.results.files import lock_output_directory
from hil.results.runs import read_run

EXPERIMENT = {
    "rounds": 8,
    "evaluate_every": 3,
    "training": {"momentum": 0.5, "devices_per_round": 3, "schedule": "exponential"},
}
BENCH = {"backend": "symbol", "devices": 4, "mirrors": {"count": 3}, "fading": "slow", "coherence_rounds": 30}


@pytest.fixture(autouse=True)
def _skip_reports_and_stage_every_round(monkeypatch):
    monkeypatch.setattr("hil.reports.run.report.write_run_report", lambda *_: None)
    monkeypatch.setattr(runner, "STAGE_INTERVAL_S", 0)


def create_interrupt_callback(last_round):
    def on_round(record, _):
        if record["round"] == last_round:
            raise KeyboardInterrupt

    return on_round


def assert_same_run(first, second):
    assert first.rounds == second.rounds
    assert first.snapshot == second.snapshot
    assert first.summary["final_accuracy"] == second.summary["final_accuracy"]
    torch.testing.assert_close(
        *(torch.load(result.run_directory / "model.pt") for result in (first, second)), rtol=0, atol=0
    )


def test_rounds_are_logged_in_the_papers_time_units(tmp_path):
    result = run(
        EXPERIMENT, BENCH, tmp_path, overrides={"scheme.kind": "truncated_inversion", "bench.fading": "static"}
    )
    assert result.series("time_units").tolist() == [1.5 * index for index in range(1, 9)]
    for key in ("accuracy", "nmse_db", "predicted_nmse_db"):
        assert [record["round"] for record in result.rounds if record[key] is not None] == [3, 6, 8]
    assert result.summary["final_accuracy"] == result.rounds[-1]["accuracy"]
    assert (result.summary["rounds"], result.summary["level"], result.summary["status"]) == (8, "symbol", "finished")
    assert result.summary["channel_uses"] > 4 * 101_770


def test_the_summary_declares_joules_where_power_is_in_watts(tmp_path):
    summary = run(None, None, tmp_path, overrides={"rounds": 1}).summary
    assert (summary["power_in_watts"], summary["metrics"]["energy"]["unit"]) == (True, "J")


def test_time_units_can_limit_a_run(tmp_path):
    result = run({"time_units": 10, "scheme": {"kind": "ideal", "packing": "iq"}}, BENCH, tmp_path)
    assert [record["time_units"] for record in result.rounds[-2:]] == [9, 10.5]
    assert result.rounds[-1]["accuracy"] is not None


def test_air_time_can_limit_a_run_and_sets_the_length_of_a_cosine_schedule(tmp_path):
    result = run({"air_time_s": 0.5, "scheme": "ideal", "training": {"schedule": "cosine"}}, BENCH, tmp_path)
    before_last, last = result.series("air_time_s")[-2:]
    assert before_last < 0.5 <= last
    assert result.series("learning_rate")[-1] == pytest.approx(0.005 * (1 + np.cos(np.pi * before_last / 0.5)))


def test_runs_that_start_in_the_same_second_get_distinct_directories(tmp_path, monkeypatch):
    monkeypatch.setattr("time.strftime", lambda _: "20270101-120000")
    assert len({Job.from_arguments(EXPERIMENT, BENCH, None, None, False).run_directory for _ in range(5)}) == 5


@pytest.mark.slow
def test_the_resolved_files_reproduce_the_run_and_another_seed_does_not(tmp_path):
    first = run(EXPERIMENT, BENCH, tmp_path / "first")
    assert_same_run(
        first, run(first.run_directory / "experiment.yaml", first.run_directory / "bench.yaml", tmp_path / "again")
    )
    assert run(EXPERIMENT, BENCH, tmp_path / "other", overrides={"seed": 1}).rounds != first.rounds


@pytest.mark.slow
@pytest.mark.parametrize("fading", ["static", "slow", "per_round"])
@pytest.mark.parametrize("last_round", [1, 5])
def test_an_interrupted_run_resumes_exactly(tmp_path, last_round, fading):
    bench = BENCH | {"fading": fading}
    with pytest.raises(KeyboardInterrupt):
        run(EXPERIMENT, bench, tmp_path / "interrupted", on_round=create_interrupt_callback(last_round))
    assert read_run(tmp_path / "interrupted").summary["rounds"] == last_round
    with (tmp_path / "interrupted" / "rounds.jsonl").open("a") as log:
        log.write(f'{{"round": {last_round + 1}}}\n{{"round": 1')  # Lines logged after the checkpoint.
    assert_same_run(run(out=tmp_path / "interrupted", resume=True), run(EXPERIMENT, bench, tmp_path / "uninterrupted"))


@pytest.mark.slow
def test_a_full_disk_preserves_the_last_checkpoint(tmp_path, monkeypatch):
    def write_partially(content, file):
        file.write(bytes(100))
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(runner, "SAVE_INTERVAL_S", 0)

        def fill_disk(record, _):
            if record["round"] == 4:
                patch.setattr("torch.save", write_partially)

        with pytest.raises(OSError, match="No space"):
            run(EXPERIMENT, BENCH, tmp_path / "interrupted", on_round=fill_disk)
    resumed_at = []
    resumed = run(
        out=tmp_path / "interrupted", resume=True, on_round=lambda record, _: resumed_at.append(record["round"])
    )
    assert resumed_at[0] == 5
    assert_same_run(resumed, run(EXPERIMENT, BENCH, tmp_path / "uninterrupted"))


@pytest.mark.slow
def test_a_finished_run_can_be_extended_but_not_changed(tmp_path):
    run(EXPERIMENT | {"rounds": 6}, BENCH, tmp_path / "short")
    before = {path.name: path.read_bytes() for path in (tmp_path / "short").iterdir()}
    with pytest.raises(InputError, match="already holds"):
        run(EXPERIMENT, BENCH, tmp_path / "short")
    with pytest.raises(InputError, match=r"bench\.devices = 4, not 5"):
        run(out=tmp_path / "short", resume=True, overrides={"bench.devices": 5})
    with pytest.raises(InputError, match="already has 6 rounds"):
        run(out=tmp_path / "short", resume=True, overrides={"rounds": 5})
    assert {path.name: path.read_bytes() for path in (tmp_path / "short").iterdir()} == before
    assert_same_run(run(EXPERIMENT, BENCH, tmp_path / "short", resume=True), run(EXPERIMENT, BENCH, tmp_path / "long"))


def test_a_resumed_run_cannot_change_its_simulation_level(tmp_path):
    summary = run(EXPERIMENT | {"rounds": 1}, BENCH, tmp_path).summary
    (tmp_path / "summary.json").write_text(json.dumps(summary | {"level": "emulated"}))
    with pytest.raises(InputError, match="started with level emulated, not symbol"):
        run(out=tmp_path, resume=True)


def test_a_locked_directory_is_rejected(tmp_path):
    with lock_output_directory(tmp_path), pytest.raises(InputError, match="another process"):
        run(EXPERIMENT, BENCH, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("invalid_overrides", [{"scheme.phases": 9}, {"training.learning_rate": 1e30}])
def test_an_input_error_before_any_result_leaves_the_directory_reusable(tmp_path, invalid_overrides):
    with pytest.raises(InputError):
        run(EXPERIMENT, BENCH, tmp_path, overrides=invalid_overrides)
    assert len(run(EXPERIMENT, BENCH, tmp_path).rounds) == 8


def test_a_checkpoint_that_would_execute_code_is_rejected(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    run(EXPERIMENT | {"rounds": 1}, BENCH, tmp_path)
    for name in ("checkpoint.pt", "checkpoint.previous.pt"):
        torch.save(Touch(), tmp_path / name)
    with pytest.raises(InputError, match="not a checkpoint"):
        run(out=tmp_path, resume=True)
    assert not (tmp_path / "touched").exists()


def test_schemes_with_the_same_seed_share_data_and_initial_weights(tmp_path):
    overrides = {"bench.max_power": 1e12, "bench.fading": "static"}
    ideal, mirror = (
        run(EXPERIMENT | {"scheme": kind}, BENCH, tmp_path / kind, overrides=overrides) for kind in ("ideal", "mirror")
    )
    np.testing.assert_allclose(mirror.series("loss"), ideal.series("loss"), rtol=1e-4)
    assert json.loads((tmp_path / "ideal" / "summary.json").read_text())["versions"]["torch"]


def test_blas_has_one_thread_during_the_rounds_only(tmp_path):
    def record_thread_count(*_):
        thread_counts.append(max(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"))

    thread_counts = []
    with threadpool_limits(2, "blas"):
        run(EXPERIMENT | {"rounds": 1}, BENCH, out=tmp_path, on_round=record_thread_count)
        record_thread_count()
    assert thread_counts == [1, 2]
