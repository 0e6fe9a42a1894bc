"""A resumed run equals an uninterrupted one, or is rejected without changing any file."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from hil.errors import BenchError, InputError
from hil.experiments.configuration.resume import find_differences, is_location_key
from hil.experiments.run import run
from hil.experiments.sweep import sweep
from hil.experiments.training import runner
from hil.learning.algorithms import Algorithm
from hil.reports.run.overview import build_overview
from hil.results.runs import read_run
from hil.schemes.base import Aggregate
from hil.schemes.ideal import Ideal

BENCH = {"backend": "symbol", "devices": 3, "mirrors": {"count": 1}}
EXPERIMENT = {"rounds": 4, "evaluate_every": 2, "data": {"name": "mnist", "root": "digits"}}
MORE_ROUNDS = {"rounds": 6}


def write_digits(data_directory, seed):
    """Write random images and labels in MNIST's IDX format."""
    data_directory.mkdir()
    rng = np.random.default_rng(seed)
    for prefix, count in (("train", 90), ("t10k", 30)):
        images = rng.integers(256, size=(count, 12, 12), dtype=np.uint8)
        for name, array in (("images-idx3", images), ("labels-idx1", np.arange(count, dtype=np.uint8) % 10)):
            header = np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes()
            (data_directory / f"{prefix}-{name}-ubyte").write_bytes(header + array.tobytes())


@pytest.fixture
def run_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hil.reports.run.report.write_run_report", lambda *_: None)
    monkeypatch.setattr(runner, "STAGE_INTERVAL_S", 0)
    write_digits(Path("digits"), 0)
    return run(EXPERIMENT, BENCH, "run").run_directory


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def assert_resume_rejected(run_directory, message, **options):
    before = read_files(run_directory)
    with pytest.raises(InputError, match=message) as caught:
        run(out=run_directory, resume=True, **options)
    assert "\n" not in str(caught.value)
    assert read_files(run_directory) == before


def assert_equals_uninterrupted_run(resumed):
    expected = run(EXPERIMENT | MORE_ROUNDS, BENCH, "uninterrupted")
    assert resumed.rounds == expected.rounds
    torch.testing.assert_close(
        *(torch.load(result.run_directory / "model.pt") for result in (resumed, expected)), rtol=0, atol=0
    )


def zero_bytes(path, start, size=40_000):
    content = bytearray(path.read_bytes())
    start = start % len(content)
    content[start : start + size] = bytes(len(content[start : start + size]))
    path.write_bytes(content)


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    "key", ["data.root", "training.device", "bench.mirrors.port", "bench.mirrors.folder", "bench.receiver.uri"]
)
def test_location_keys_match_only_in_their_own_section(key):
    assert is_location_key(key)
    assert not is_location_key(f"scheme.{key.rpartition('.')[2]}")


def test_differences_name_their_keys():
    actual = find_differences({"a": {"b": [1, 2]}, "c": 1}, {"a": {"b": [1, 3]}, "c": 1, "newer": 0})
    assert list(map(str, actual)) == ["a.b.1 = 2, not 3"]


class Tunable(Algorithm):
    keep: float = 1.0


def test_a_defaulted_key_of_a_user_algorithm_cannot_change(run_directory):
    custom_directory = run(
        EXPERIMENT, BENCH, "custom", overrides={"training.algorithm": f"{__name__}:Tunable"}
    ).run_directory
    assert_resume_rejected(
        custom_directory, r"training\.algorithm\.keep", overrides=MORE_ROUNDS | {"training.algorithm.keep": 0.5}
    )


@pytest.mark.parametrize("deleted_names", [["checkpoint.pt"], ["checkpoint.pt", "checkpoint.previous.pt", "model.pt"]])
def test_a_run_without_its_checkpoint_is_not_restarted(run_directory, deleted_names):
    for name in deleted_names:
        (run_directory / name).unlink()
    assert_resume_rejected(run_directory, r"is missing checkpoint\.pt", overrides=MORE_ROUNDS)


@pytest.mark.slow
@pytest.mark.parametrize("start", [0, 20_000, -40_000, -30])
def test_a_corrupt_checkpoint_falls_back_to_the_previous_one(run_directory, start):
    zero_bytes(run_directory / "checkpoint.pt", start)
    resumed = run(out=run_directory, resume=True, overrides=MORE_ROUNDS)
    assert_equals_uninterrupted_run(resumed)
    assert "checkpoint was damaged" in " ".join(build_overview(resumed).notes)


def test_after_a_kill_the_previous_checkpoint_is_one_round_older(run_directory, monkeypatch):
    monkeypatch.setattr(runner, "SAVE_INTERVAL_S", 0)
    run(
        EXPERIMENT,
        BENCH,
        "again",
        on_round=lambda record, _: record["round"] == 3 and shutil.copytree("again", "killed"),
    )
    zero_bytes(Path("killed/checkpoint.pt"), 20_000)
    round_indices = []
    assert_equals_uninterrupted_run(
        run(
            out="killed",
            resume=True,
            overrides=MORE_ROUNDS,
            on_round=lambda record, _: round_indices.append(record["round"]),
        )
    )
    assert round_indices == [3, 4, 5, 6]


def test_two_corrupt_checkpoints_are_rejected_with_advice_to_restore_a_backup(run_directory):
    for name in ("checkpoint.pt", "checkpoint.previous.pt"):
        zero_bytes(run_directory / name, 20_000)
    assert_resume_rejected(run_directory, "is damaged .* restore it from a backup")


def test_a_checkpoint_of_another_run_is_rejected(run_directory):
    shutil.copy(run(EXPERIMENT | {"seed": 1}, BENCH, "other").run_directory / "checkpoint.pt", run_directory)
    assert_resume_rejected(run_directory, "is not the one in checkpoint")


@pytest.mark.parametrize("format_1", [False, True])
def test_data_is_identified_by_content_and_not_by_path(run_directory, format_1):
    if format_1:
        summary = json.loads((run_directory / "summary.json").read_text())
        del summary["data_fingerprint"]
        (run_directory / "summary.json").write_text(json.dumps(summary))
    write_digits(Path("others"), 1)
    assert_resume_rejected(run_directory, "other data", overrides=MORE_ROUNDS | {"data.root": "others"})
    shutil.copytree("digits", "moved")
    assert_equals_uninterrupted_run(run(out=run_directory, resume=True, overrides=MORE_ROUNDS | {"data.root": "moved"}))


def test_a_sweep_identifies_its_data_by_content(run_directory, monkeypatch):
    monkeypatch.setattr("sim_backend.symbol.SymbolBench.self_contained", False)  # The runs then need no worker.
    monkeypatch.setattr("hil.reports.sweep.write_sweep_report", lambda *_: None)
    sweep_file = {"experiment": EXPERIMENT, "bench": BENCH}
    sweep(sweep_file, "sweep")
    before = read_files(Path("sweep"))
    Path("digits").rename("moved")
    write_digits(Path("digits"), 1)
    with pytest.raises(InputError, match="other data"):
        sweep(sweep_file | {"seeds": 2}, "sweep", resume=True)
    assert read_files(Path("sweep")) == before
    assert sweep(sweep_file | {"seeds": 2}, "sweep", resume=True, overrides={"data.root": "moved"}).finished == 2

    def create_object_sweep(shift):
        data_sets = [[(torch.eye(6) + offset, torch.arange(6) % 2)] * 2 for offset in (0, shift)]
        return sweep_file | {
            "grid": {"data": [{"label": index, "name": data_set} for index, data_set in enumerate(data_sets)]}
        }

    sweep(create_object_sweep(1), "objects")
    with pytest.raises(InputError, match="other data"):
        sweep(create_object_sweep(2), "objects", resume=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: text.rstrip(),
        lambda text: text.replace(b"\n", b"\n\n"),
        lambda text: text.replace(b", ", b",").replace(b": ", b":"),
    ],
    ids=["crlf", "bom", "no final newline", "blank lines", "compact"],
)
def test_a_reformatted_round_log_gives_the_same_result(run_directory, reformat):
    log, expected_rounds = run_directory / "rounds.jsonl", read_run(run_directory).rounds
    log.write_bytes(reformat(log.read_bytes()))
    assert read_run(run_directory).rounds == expected_rounds
    assert_equals_uninterrupted_run(run(out=run_directory, resume=True, overrides=MORE_ROUNDS))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda lines: [lines[0], "{}", *lines[1:]], "line 2: expected round 2"),
        (lambda lines: [lines[0], "[1]", *lines[1:]], "line 2: expected round 2"),
        (lambda lines: [lines[0], *lines[2:]], "line 2: expected round 2"),
        (lambda lines: [lines[0], lines[1][:50], *lines[2:]], "line 2: damaged"),
        (lambda lines: lines[:2], "has 2 complete rounds"),
    ],
)
def test_a_corrupt_round_log_gives_a_one_line_error_with_the_cause(run_directory, change, message):
    log = run_directory / "rounds.jsonl"
    log.write_text("\n".join(change(log.read_text().splitlines())) + "\n")
    with pytest.raises(InputError, match=message):
        read_run(run_directory)
    assert_resume_rejected(run_directory, message)


def test_an_edit_to_the_stored_settings_is_applied_or_rejected(run_directory):
    replace_text(run_directory / "experiment.yaml", "learning_rate: 0.01", "learning_rate: 0.1")
    assert_resume_rejected(run_directory, r"training\.learning_rate = 0\.01, not 0\.1")
    replace_text(run_directory / "experiment.yaml", "learning_rate: 0.1", "learning_rate: 0.01")
    replace_text(run_directory / "bench.yaml", "devices: 3", "devices: 4")
    assert_resume_rejected(run_directory, r"bench\.devices = 3, not 4")
    assert_resume_rejected(run_directory, r"bench\.devices was edited to 4", bench=BENCH)
    replace_text(run_directory / "bench.yaml", "devices: 4", "devices: 3")
    replace_text(run_directory / "experiment.yaml", "\nrounds: 4", "\nrounds: 6  # Not converged yet.")
    assert_resume_rejected(run_directory, "rounds was edited to 6", experiment=EXPERIMENT)
    assert_equals_uninterrupted_run(run(out=run_directory, resume=True))
    assert "Not converged yet" in (run_directory / "experiment.yaml").read_text()


def test_a_change_to_a_remedy_key_is_accepted_and_recorded(run_directory):
    run(out=run_directory, resume=True, overrides={"rounds": 5, "scheme.tolerance_db": -9})
    resumed = run(out=run_directory, resume=True, overrides=MORE_ROUNDS)
    assert resumed.summary["changes"] == [{"after_round": 4, "key": "scheme.tolerance_db", "old": -15, "new": -9}]
    assert "After round 4, scheme.tolerance_db changed from -15.0 to -9.0." in build_overview(resumed).notes


class JammedScheme(Ideal):
    """Sums exactly, except in the rounds that the environment variable `JAMMED_ROUNDS` lists."""

    def aggregate(self, updates, weights, link, rng):
        exact = super().aggregate(updates, weights, link, rng)
        self.rounds = getattr(self, "rounds", 0) + 1
        if str(self.rounds) not in os.getenv("JAMMED_ROUNDS").split():
            return exact
        return Aggregate(exact.estimate + 100, exact.cost, 0, fault="a <b>jammer</b>", skipped=True)


@pytest.mark.slow
def test_skipped_rounds_do_not_update_the_model_and_too_many_stop_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "STAGE_INTERVAL_S", 0)
    monkeypatch.setenv("JAMMED_ROUNDS", "2 3 5 6 7")
    experiment = {"rounds": 9, "evaluate_every": 1, "max_skipped_rounds": 3, "scheme": JammedScheme}
    with pytest.raises(BenchError, match="last 3 rounds were all skipped"):
        run(experiment, BENCH, tmp_path)
    stopped = read_run(tmp_path)
    assert (np.diff(stopped.series("loss")) == 0).tolist() == [True, True, False, True, True, True]
    assert (stopped.summary["status"], stopped.summary["rounds"]) == ("stopped", 7)
    assert "a <b>jammer</b>" in stopped.summary["reason"]
    page = (tmp_path / "report.html").read_text()
    assert "The run stopped before its end: no progress" in page
    assert "5 of 7 rounds, and 5 of them were skipped." in page
    assert "a &lt;b&gt;jammer" in page

    monkeypatch.setenv("JAMMED_ROUNDS", "")
    with pytest.raises(InputError, match="pass it again from Python"):
        run(out=tmp_path, resume=True)
    finished = run(experiment, out=tmp_path, resume=True).summary
    assert (finished["status"], finished["reason"]) == ("finished", None)


def test_an_error_in_user_code_is_stored_with_its_location(run_directory):
    with pytest.raises(ZeroDivisionError):
        run(out=run_directory, resume=True, overrides=MORE_ROUNDS, on_round=lambda *_: 1 / 0)
    assert "ZeroDivisionError: division by zero (" + __file__ in read_run(run_directory).summary["reason"]
