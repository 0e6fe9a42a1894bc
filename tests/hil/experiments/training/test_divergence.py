"""Runs and sweeps report divergence at any scale of the targets, and do not report a run that recovers."""

import math
from contextlib import nullcontext

import pandas as pd
import pytest
import torch
from torch import nn

import airsum
from hil.experiments.training.divergence import ModelScore, check_final_score
from hil.results.sweep.reader import open_sweep
from hil.schemes.base import Aggregate
from hil.schemes.ideal import Ideal

BENCH = {"backend": "symbol", "devices": 4, "mirrors": {"count": 1}}
INPUTS = torch.randn(200, 6, generator=torch.Generator().manual_seed(0))
TARGETS = INPUTS.sum(1, keepdim=True)


@pytest.fixture(autouse=True)
def _skip_reports_and_workers(monkeypatch):
    monkeypatch.setattr("hil.reports.run.report.write_run_report", lambda *_: None)
    monkeypatch.setattr("hil.reports.sweep.write_sweep_report", lambda *_: None)
    monkeypatch.setattr("sim_backend.symbol.SymbolBench.self_contained", False)


def create_linear_model(weight=0.0):
    model = nn.Linear(6, 1, bias=False)
    nn.init.constant_(model.weight, weight)
    return model


def create_settings(target_scale=1.0, **overrides):
    data = ((INPUTS, TARGETS * target_scale),) * 2
    settings = {"model": create_linear_model(), "data": data, "loss": "mse", "bench": BENCH, "scheme": "ideal"}
    return settings | {"rounds": 4} | overrides


@pytest.mark.parametrize("target_scale", [1e-9, 1, 1e9])
def test_only_a_diverging_loss_is_reported_at_any_target_scale(target_scale):
    summary = airsum.run(**create_settings(target_scale)).summary
    assert summary["status"] == "finished"
    assert summary["initial_loss"] == pytest.approx(float(TARGETS.square().mean()) * target_scale**2, rel=1e-4, abs=0)
    with pytest.raises(airsum.DivergenceError, match=r"test loss went from .* after round 4"):
        airsum.run(**create_settings(target_scale, training={"learning_rate": 1.2}))


@pytest.mark.parametrize(("round_count", "reason"), [(4, "test loss"), (100, "not finite")])
def test_the_summary_stores_divergence_also_after_a_resume(tmp_path, round_count, reason):
    settings = create_settings(rounds=round_count, training={"learning_rate": 2}, out=tmp_path, resume=True)
    for _ in range(2):
        with pytest.raises(airsum.DivergenceError):
            airsum.run(**settings)
        summary = airsum.load(tmp_path).summary
        assert summary["status"] == "diverged"
        assert reason in summary["reason"]


class FirstRoundError(Ideal):
    """Adds 1,000 to every weight in the first round."""

    error = 1000

    def aggregate(self, updates, weights, link, rng):
        exact = super().aggregate(updates, weights, link, rng)
        error, self.error = self.error, 0
        return Aggregate(exact.estimate + error, exact.cost, exact.participants)


def test_a_run_that_recovers_from_a_spike_finishes():
    settings = create_settings(scheme=FirstRoundError, rounds=20, evaluate_every=1, training={"learning_rate": 0.1})
    result = airsum.run(**settings)
    assert result.table["loss"].max() > 1e5 * result.summary["initial_loss"]
    assert result.summary["status"] == "finished"


def test_a_pretrained_model_whose_tiny_loss_rises_finishes():
    settings = create_settings(model=create_linear_model(1.0001), training={"weight_decay": 0.5})
    summary = airsum.run(**settings).summary
    assert summary["final_loss"] > 1e4 * summary["initial_loss"] > 0
    assert summary["status"] == "finished"


@pytest.mark.parametrize(
    ("final", "initial", "expected_divergence"),
    [
        (ModelScore(None, math.nan), ModelScore(None, 1), True),
        (ModelScore(None, math.inf), ModelScore(None, 1), True),
        (ModelScore(None, 1e9), ModelScore(None, math.inf), True),
        (ModelScore(None, -300), ModelScore(None, 0.01), False),
        (ModelScore(0.12, 500), ModelScore(0.1, 2.3), True),
        (ModelScore(0.9, 500), ModelScore(0.1, 2.3), False),
        (ModelScore(0.9, 1e6), ModelScore(0.1, 2.3), True),
    ],
)
def test_final_scores_are_assessed_against_the_initial_score(final, initial, expected_divergence):
    with pytest.raises(airsum.DivergenceError) if expected_divergence else nullcontext():
        check_final_score(final, initial, lambda: 1.0, 10)


@pytest.mark.slow
def test_a_sweep_stores_and_counts_diverged_runs_and_does_not_repeat_them(tmp_path):
    settings = create_settings(grid={"training.learning_rate": [0.01, 2, 1e30]}, seeds=2, out=tmp_path, resume=True)
    for _ in range(2):
        with pytest.warns(UserWarning, match="4 of 6 runs diverged"):
            result = airsum.sweep(**settings)
    assert len((tmp_path / "runs.jsonl").read_text().splitlines()) == 6
    assert result.dataset.status.values.tolist() == [[1, 1], [3, 3], [3, 3]]
    assert ["diverged" in failure for failure in result.failures] == [True] * 4
    rows = pd.read_csv(tmp_path / "results.csv")
    assert rows.groupby("training.learning_rate")["diverged"].sum().to_dict() == {0.01: 0, 2: 8}
    with open_sweep(tmp_path) as stored:
        assert [(len(point.finished_indices), len(point.diverged_indices)) for point in stored.points] == [
            (2, 0),
            (0, 2),
            (0, 2),
        ]
        assert (stored.failed_count, stored.diverged_count) == (0, 4)


def test_a_sweep_in_which_all_runs_diverge_raises():
    with pytest.raises(airsum.DivergenceError, match="1 of 1 runs diverged"):
        airsum.sweep(**create_settings(training={"learning_rate": 1e30}))
