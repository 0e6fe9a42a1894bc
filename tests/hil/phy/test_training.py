"""Training runs on the waveform bench."""

import re
from pathlib import Path

import pytest
import torch

from hil.bench.opening import open_link
from hil.experiments.run import run
from hil.results.checkpoint import load_checkpoint
from hil.results.migrations.radio_link import migrate_radio_link
from sim_backend.waveform.faults import GainStep
from tests.hil.phy.support import BENCH_PATH, SumRunner, generate_rows, load_waveform_bench

pytestmark = pytest.mark.slow

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "results" / "waveform-run-format-1"
EXPERIMENT = {
    "rounds": 4,
    "evaluate_every": 2,
    "model": "cnn",
    "data": {"test_samples": 100},
    "training": {"learning_rate": 0.1},
}
STOCK_OVERRIDES = {"bench.clock": "stock", "bench.mirrors.count": 2, "bench.training_s": 0.02}


@pytest.fixture(autouse=True)
def _disabled_report(monkeypatch):
    monkeypatch.setattr("hil.reports.run.report.write_run_report", lambda *_: None)


def load_model(result):
    return torch.load(result.run_directory / "model.pt")


def test_run_matches_the_ideal_scheme_and_resumes_exactly(tmp_path):
    def interrupt(record, _):
        if record["round"] == 2:
            raise KeyboardInterrupt

    overrides = STOCK_OVERRIDES | {"bench.faults": [{"kind": "slip", "radio": 1, "round": 3, "at_s": 0.03}]}
    uninterrupted = run(EXPERIMENT, BENCH_PATH, tmp_path / "uninterrupted", overrides=overrides)
    with pytest.raises(KeyboardInterrupt):
        run(EXPERIMENT, BENCH_PATH, tmp_path / "resumed", overrides=overrides, on_round=interrupt)
    resumed = run(out=tmp_path / "resumed", resume=True)
    assert resumed.rounds == uninterrupted.rounds
    torch.testing.assert_close(load_model(resumed), load_model(uninterrupted), rtol=0, atol=0)

    assert uninterrupted.series("resends").tolist() == [0, 0, 1, 0]
    assert all(len(uninterrupted.rounds[-1][key]) == 4 for key in ("angle_error_deg", "carrier_offset_hz", "snr_db"))
    ideal = run(EXPERIMENT, BENCH_PATH, tmp_path / "ideal", overrides=STOCK_OVERRIDES | {"scheme.kind": "ideal"})
    assert uninterrupted.rounds[-1]["loss"] == pytest.approx(ideal.rounds[-1]["loss"], abs=0.01)


@pytest.mark.parametrize("remedy", [{"latency_s": 0.02}, {"carrier_hz": 433e6}, {"transmitters": 3}, {"snr_db": 30}])
@pytest.mark.parametrize("in_format_1", [False, True])
def test_link_resumes_on_a_changed_bench_with_its_persistent_faults(remedy, in_format_1):
    bench_settings = {"devices": 4, "mirrors.count": 1, "faults": [{"kind": "gain_step", "radio": 1, "round": 1}]}
    rows = generate_rows(4, 20_000)
    with open_link(load_waveform_bench(**bench_settings)) as link:
        runner = SumRunner(link)
        runner.run_round(rows)
        state, time_s = link.state(), link.rig.air.time_s
    if in_format_1:
        state = migrate_radio_link(
            load_checkpoint(FORMAT_1_DIRECTORY / "checkpoint.pt")["run"]["link"], unchanged_bench=None
        )
        bench_settings, time_s = (
            {"devices": 4, "transmitters": 2, "mirrors.count": 1, "clock": "stock", "latency_s": 0.025},
            0,
        )
        runner = SumRunner(link)
    with open_link(load_waveform_bench(**bench_settings | remedy)) as runner.link:
        runner.link.restore(state)
        assert runner.link.rig.air.time_s >= time_s
        assert runner.run_round(rows) < -24
        assert len(runner.link.rig.air.schedule.get_active_faults(GainStep)) == (not in_format_1)


def test_noisy_clocks_are_reported_in_every_round_and_majority_vote_tolerates_them(tmp_path):
    overrides = STOCK_OVERRIDES | {
        "bench.clock": "stock_bad",
        "bench.carrier_hz": 2.4e9,
        "rounds": 2,
        "evaluate_every": 1,
    }
    records = run(EXPERIMENT, BENCH_PATH, tmp_path / "mirror", overrides=overrides).rounds
    assert len(records) == 2
    for record in records:
        assert re.search(r"transmitter \d .* drifts by \d+ degrees.*majority_vote", record["fault"])
        assert record["estimated_nmse_db"] >= record["nmse_db"] - 3
        assert record["likely_nmse_db"] == pytest.approx(record["nmse_db"], abs=3)

    votes = run(EXPERIMENT, BENCH_PATH, tmp_path / "votes", overrides=overrides | {"scheme.kind": "majority_vote"})
    assert votes.series("wrong_vote_share").max() < 0.2
