"""The time of day in runs and recordings, and each round's time on radios."""

import json
from datetime import UTC, datetime
from types import SimpleNamespace

import numpy as np
import pytest

import airsum
from hil.experiments.configuration.experiment import Setup
from hil.experiments.summation import sum_vectors

pytestmark = pytest.mark.usefixtures("skip_reports")

RUN = {"model": "logistic", "bench": {"backend": "symbol", "devices": 2}, "data": {"test_samples": 20}}


@pytest.mark.slow
def test_a_resumed_run_keeps_its_start_time_and_a_simulated_round_has_no_time_of_day(tmp_path):
    start_time = datetime.now(UTC).replace(microsecond=0)
    started_at = airsum.run(**RUN, rounds=1, out=tmp_path).summary["started_at"]
    assert start_time <= datetime.fromisoformat(started_at) <= datetime.now(UTC)
    resumed = airsum.run(**RUN, rounds=2, out=tmp_path, resume=True)
    assert resumed.summary["started_at"] == started_at
    assert "wall_time_s" not in resumed.table


def test_the_time_of_a_round_on_radios_includes_the_pause_before_resuming(tmp_path, monkeypatch):
    monkeypatch.setattr(Setup, "uses_radios", True)
    for round_count, now_s in ((1, 1000.0), (2, 1600.0)):
        monkeypatch.setattr("hil.aggregation.telemetry.time", SimpleNamespace(time=lambda now_s=now_s: now_s))
        result = airsum.run(**RUN, rounds=round_count, out=tmp_path, resume=round_count > 1)
    assert result.table["wall_time_s"].tolist() == [0, 600]


def test_a_recording_has_its_start_time(tmp_path):
    start_time = datetime.now(UTC).replace(microsecond=0)
    bench = {"backend": "waveform", "devices": 1, "carrier_hz": 915e6}
    sum_vectors(np.random.default_rng(0).normal(size=(1, 100)), bench, record=tmp_path)
    metadata = json.loads(min(tmp_path.glob("*.sigmf-meta")).read_text())["global"]
    assert start_time <= datetime.fromisoformat(metadata["airsum:started_at"]) <= datetime.now(UTC)
