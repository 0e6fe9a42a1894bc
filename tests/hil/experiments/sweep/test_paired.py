"""Sweeps that move the antennas, share one open bench, and measure fade depths."""

import csv
import json
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

from hil.bench.settings import load_bench
from hil.cli.main import build_app
from hil.errors import AirsumError, BenchError, InputError
from hil.experiments.sweep import sweep
from hil.link import LinkDownError
from sim_backend.emulator.emulator import Emulator
from sim_backend.symbol import SymbolBench, SymbolLink

pytestmark = pytest.mark.slow

BENCH = {"backend": "symbol", "devices": 3, "mirrors": {"count": 2}}
SWEEP = {"task": "sum", "length": 50, "bench": BENCH, "seeds": 2, "grid": {"scheme": ["tdma", "mirror"]}}


@pytest.fixture
def events(monkeypatch):
    """Treat the symbol bench as hardware, and return the list to which each opening and closing is appended."""
    event_list = []

    @contextmanager
    def open_bench(bench, seed):
        event_list.append("open")
        try:
            yield SymbolLink(bench, seed)
        finally:
            event_list.append("close")

    monkeypatch.setattr(SymbolBench, "self_contained", False)
    monkeypatch.setattr(SymbolBench, "open", open_bench)
    return event_list


@pytest.fixture
def run_sweep_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hil.reports.sweep.write_sweep_report", lambda *_: None)
    Path("sweep.yaml").write_text(json.dumps(SWEEP))
    return lambda *argv: build_app()(["sweep", "sweep.yaml", "--out", "out", *argv], standalone_mode=False)


def read_journal(sweep_directory):
    return [json.loads(line) for line in Path(sweep_directory, "runs.jsonl").read_text().splitlines()]


def test_runs_with_equal_benches_share_one_opening_and_the_bench_is_closed_during_a_move(events, tmp_path):
    overrides = {"grid.bench.max_power": [1, 2]}
    sweep(SWEEP, tmp_path, overrides=overrides, move=events.append, on_run=lambda _: events.append("run"), report=False)
    one_seed = ["open", "run", "run", "close"] * 2
    assert events == [0, *one_seed, 1, *one_seed]


def test_the_bench_is_reopened_after_a_failed_run(events, tmp_path):
    sweep_file = SWEEP | {"seeds": 1, "grid": {"scheme.phases": [1, 5, 2]}}  # 5 exceeds the number of states.
    result = sweep(sweep_file, tmp_path, report=False)
    assert (result.finished, result.failed) == (2, 1)
    assert events == ["open", "close"] * 2


def test_the_move_command_gets_each_seeds_index(run_sweep_command):
    run_sweep_command("--set", "seeds=[7, 3]", "--move", "echo {placement} >> moves.txt")
    assert Path("moves.txt").read_text().split() == ["0", "1"]
    assert [entry["seed"] for entry in read_journal("out")] == [7, 7, 3, 3]


def test_a_failed_move_stops_the_sweep_before_its_seed(run_sweep_command):
    with pytest.raises(BenchError, match=r"`test 1 -lt 1` exited with status 1"):
        run_sweep_command("--move", "test {placement} -lt 1")
    assert [entry["seed"] for entry in read_journal("out")] == [0, 0]
    run_sweep_command("--move", "echo {placement} >> moves.txt", "--resume")
    assert Path("moves.txt").read_text().split() == ["1"]


def test_move_ask_prompts_before_each_seed(run_sweep_command, monkeypatch):
    prompts = []

    def confirm_once(prompt):
        prompts.append(prompt)
        if len(prompts) > 1:
            raise EOFError

    monkeypatch.setattr("builtins.input", confirm_once)
    with pytest.raises(AirsumError, match="stdin closed"):
        run_sweep_command("--move", "ask")
    assert "placement 2" in prompts[1]
    assert len(read_journal("out")) == 2


@pytest.mark.parametrize(
    ("argv", "message"),
    [(["--move", " "], "expected a command"), (["--move", "ask", "--scheduler", "tcp://127.0.0.1:1"], "not both")],
)
def test_invalid_move_options_are_rejected(run_sweep_command, argv, message):
    with pytest.raises(InputError, match=message):
        run_sweep_command(*argv)


@pytest.mark.parametrize(("is_move_repeatable", "expected_run_count"), [(True, 1), (False, 2)])
def test_a_resumed_seed_is_repeated_whole_unless_its_placement_is_repeatable(
    events, tmp_path, is_move_repeatable, expected_run_count
):
    def interrupt_third_run(progress):
        if progress.finished == 3:
            raise KeyboardInterrupt

    options = {"move": events.append, "is_move_repeatable": is_move_repeatable, "report": False}
    with pytest.raises(KeyboardInterrupt):
        sweep(SWEEP, tmp_path, on_run=interrupt_third_run, **options)
    assert events[-1] == "close"
    started_at, updates = json.loads((tmp_path / "sweep.json").read_text())["started_at"], []
    result = sweep(SWEEP, tmp_path, resume=True, on_run=updates.append, **options)
    assert (len(updates), updates[-1].finished, result.finished) == (expected_run_count, 4, 4)
    assert json.loads((tmp_path / "sweep.json").read_text())["started_at"] == started_at


def test_fade_depths_match_the_true_gains_and_change_no_other_result(tmp_path):
    bench = BENCH | {"max_power": 1e6}
    measured, plain = (
        sweep(SWEEP | {"bench": bench, "fade_depths": flag}, tmp_path / str(flag), move=int, report=False).load()
        for flag in (True, False)
    )
    np.testing.assert_array_equal(measured.mse, plain.mse)
    assert "fade_depth_db" not in plain
    powers = np.abs(SymbolLink(load_bench(bench), 1).channel_model.compute_gains(np.arange(4), 1)) ** 2
    expected_db = 10 * np.log10(powers[:, 1:].mean(axis=1) / powers[:, 0])
    assert measured.fade_depth_db.sel(scheme="tdma", seed=1, round=1).values == pytest.approx(expected_db, abs=0.02)


def test_an_outage_while_measuring_leaves_no_depth_and_does_not_fail_the_run(tmp_path, monkeypatch):
    def raise_outage(*_):
        raise LinkDownError("injected outage")

    monkeypatch.setattr(SymbolLink, "sound", raise_outage)
    result = sweep(SWEEP | {"grid": {"scheme": ["ideal"]}}, tmp_path, move=int)
    assert result.finished == 2
    assert "fade_depth_db" not in result.load() or result.load().fade_depth_db.isnull().all()


@pytest.mark.needs("libiio0", "gcc", "libsimavr-dev")
def test_mirrors_rescue_a_fade_on_emulated_plutos_and_the_runs_can_be_traced(tmp_path):
    fade = {"kind": "fade", "radio": 1, "gain_db": -20, "states": [0]}
    bench = {"devices": 2, "carrier_hz": 915e6, "clock": "ocxo", "snr_db": 25, "mirrors": {"count": 1}}
    bench |= {"gains": {0: [[0, 0], [0, 0]], 1: [[0, 0], [0, 90]]}, "faults": [fade]}
    schemes = [{"label": "chosen", "states": "best", "phases": 1}, {"label": "fixed", "states": [0]}]
    start_time = datetime.now(UTC).replace(microsecond=0)
    with Emulator(bench, lock_step=True) as emulator:
        overrides = {"bench": emulator.pluto_bench(), "length": 2000, "seeds": 1, "grid.scheme": schemes}
        results = sweep(SWEEP, tmp_path, overrides=overrides, report=False).load().isel(seed=0, round=0)
    chosen, fixed = results.sel(scheme="chosen"), results.sel(scheme="fixed")
    assert fixed.nmse_db - chosen.nmse_db > 15
    assert results.fade_depth_db.values.ravel() == pytest.approx([0, 20, 0, 20], abs=2)
    assert (
        start_time <= datetime.fromisoformat(chosen.started_at.item()) < datetime.fromisoformat(fixed.started_at.item())
    )
    assert 0 < fixed.wall_time_s < (datetime.now(UTC) - start_time).total_seconds()
    assert np.isfinite(fixed.temperature_c).values.tolist() == [True] * 3
    assert len({radio["serial"] for radio in json.loads((tmp_path / "sweep.json").read_text())["radios"]}) == 3
    with (tmp_path / "results.csv").open() as file:
        assert next(csv.DictReader(file))["started_at"] == chosen.started_at.item()
