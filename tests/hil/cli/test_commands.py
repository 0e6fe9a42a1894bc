"""`run`, `sum`, `report` and `init`."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from hil.cli.main import main
from hil.experiments.configuration.experiment import BUNDLED_CONFIG_DIRECTORY
from hil.experiments.run import run
from tests.command_line import call_main

AIRSUM_EXECUTABLE = Path(sys.executable).with_name("airsum")
PAPER_BENCH = BUNDLED_CONFIG_DIRECTORY / "benches" / "paper.yaml"


@pytest.fixture(autouse=True)
def _empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_airsum(tmp_path):
    return lambda *arguments: subprocess.run(
        [AIRSUM_EXECUTABLE, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=300
    )


@pytest.mark.slow
def test_the_demo_reaches_85_percent(run_airsum, tmp_path):
    process = run_airsum("run", "--open")
    [run_directory] = (tmp_path / "runs").iterdir()
    assert (process.returncode, process.stderr) == (0, "")
    assert "round 10: accuracy" in process.stdout
    assert "simulated" in process.stdout
    assert json.loads((run_directory / "summary.json").read_text())["final_accuracy"] >= 0.85
    assert "Simulated on the symbol bench" in (run_directory / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
@pytest.mark.usefixtures("skip_reports")
def test_killed_and_resumed_run_matches_an_uninterrupted_run(tmp_path, signal_number):
    """The child saves after every round, so the signal is likely to arrive during a write."""
    script = (
        "import hil.experiments.training.runner as r, hil.cli.main as m; "
        "r.SAVE_INTERVAL_S = r.STAGE_INTERVAL_S = 0; m.main()"
    )
    arguments = ["run", "--out", tmp_path / "interrupted", "--set", "rounds=100000", "--set", "bench.devices=3"]
    with subprocess.Popen(
        [sys.executable, "-c", script, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        assert any(line.startswith(b"round 10: accuracy") for line in child.stdout)
        child.send_signal(signal_number)
        stderr = child.communicate(timeout=60)[1]
    assert child.returncode != 0
    assert b"Traceback" not in stderr
    assert signal_number == signal.SIGKILL or b"--resume" in stderr
    round_count = len((tmp_path / "interrupted" / "rounds.jsonl").read_text().splitlines()) // 10 * 10 + 20
    records = []
    resumed = run(
        out=tmp_path / "interrupted",
        resume=True,
        overrides={"rounds": round_count},
        on_round=lambda record, _: records.append(record),
    )
    uninterrupted = run(out=tmp_path / "uninterrupted", overrides={"rounds": round_count, "bench.devices": 3})
    assert records[0]["round"] > 10
    assert resumed.rounds == uninterrupted.rounds
    torch.testing.assert_close(
        *(torch.load(result.run_directory / "model.pt") for result in (resumed, uninterrupted)), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "absent.yaml"], "absent.yaml: No such file"),
        (["run", "--set", "scheme.phses=3"], "scheme.phses: unknown key; did you mean phases?"),
        (
            ["run", "--set", "scheme.phases=3", "--set", "bench.mirrors.count=1"],
            "demo.yaml (with overrides): scheme.phases",
        ),
        (["run", "--set", "rounds"], "expected KEY=VALUE"),
        (["sum", PAPER_BENCH, "--bench", PAPER_BENCH, "--out", "sum.npy"], "not a complete .npy file"),
        (["report", "."], "summary.json"),
    ],
)
def test_invalid_input_prints_one_line_and_exits_with_2(tmp_path, arguments, message):
    process = call_main(main, *arguments)
    assert process.returncode == 2
    assert message in process.stderr
    assert process.stderr.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_sum_writes_the_sum_and_does_not_overwrite_its_input(tmp_path):
    rows = np.random.default_rng(0).normal(size=(20, 1000))
    np.save(tmp_path / "rows.npy", rows)
    arguments = "sum", "rows.npy", "--bench", PAPER_BENCH
    assert call_main(main, *arguments, "--out", "rows.npy").returncode == 2
    assert call_main(main, *arguments, "--out", "sum.npy", "--set", "bench.max_power=1e6").returncode == 0
    np.testing.assert_allclose(np.load(tmp_path / "sum.npy"), rows.sum(axis=0), atol=0.02)


def test_init_copies_the_configs_and_preserves_edits(run_airsum, tmp_path):
    assert run_airsum("init", "mine").returncode == 0
    copied_path = tmp_path / "mine" / "benches" / "paper.yaml"
    assert copied_path.read_text().endswith(PAPER_BENCH.read_text())
    copied_path.write_text("edited")
    rejected_process = run_airsum("init", "mine")
    assert (rejected_process.returncode, rejected_process.stderr.count("\n")) == (2, 1)
    assert copied_path.read_text() == "edited"


def test_start_up_does_not_import_numpy_pydantic_or_torch():
    script = "import sys, hil.cli.main as m; m.build_app(); print({'numpy', 'pydantic', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
