"""Sums and training through pyadi-iio, libiio, TCP, pyserial and the firmware."""

import json
from importlib.resources import files

import numpy as np
import pytest

from hil.cli.main import main
from hil.errors import BenchError
from hil.experiments.run import run
from hil.experiments.summation import sum_vectors
from tests.command_line import call_main

pytestmark = pytest.mark.needs("libiio0", "libsimavr-dev")

DEMO = files("hil.configs") / "experiments" / "demo.yaml"
BENCH = {
    "devices": 3,
    "mirrors": {"count": 2, "model": "coupled", "radius_wavelengths": 0.25, "coupling": "normalized"},
}
"""On this channel the optimal plan uses both of its two phases."""
VECTORS = np.random.default_rng(0).standard_normal((3, 101_770), dtype=np.float32)


@pytest.mark.parametrize("phase_count", [1, 2])
@pytest.mark.parametrize(("clock", "limit_db"), [("shared", -32), ("stock", -25)])
def test_sums_meet_nmse_limits(airsum_emulate, clock, limit_db, phase_count):
    bench = airsum_emulate(**BENCH, clock=clock).pluto_bench()
    result = sum_vectors(VECTORS, bench, overrides={"scheme.phases": phase_count})
    expected_sum = VECTORS.sum(axis=0)
    assert 10 * np.log10(np.mean((result.values - expected_sum) ** 2) / np.mean(expected_sum**2)) < limit_db
    assert len(set(result.metrics["states"])) == phase_count


@pytest.mark.usefixtures("skip_reports")
def test_training_accuracy_matches_symbol_bench(airsum_emulate, tmp_path):
    emulator = airsum_emulate(**BENCH, clock="stock")
    arguments = ["run", DEMO, "--bench", emulator.write(tmp_path / "pluto.yaml"), "--out", tmp_path / "emulated"]
    assert call_main(main, *arguments, "--set", "rounds=6", "--set", "scheme.phases=2").returncode == 0
    summary = json.loads((tmp_path / "emulated" / "summary.json").read_text())
    rounds = [json.loads(line) for line in (tmp_path / "emulated" / "rounds.jsonl").read_text().splitlines()]
    symbol_bench = {"backend": "symbol", "noise_power": 0.01, **BENCH}
    symbol_summary = run(DEMO, symbol_bench, tmp_path / "symbol", overrides={"rounds": 6}).summary

    assert summary["level"] == "emulated"
    assert summary["final_accuracy"] > 0.5
    assert summary["final_accuracy"] == pytest.approx(symbol_summary["final_accuracy"], abs=0.02)
    assert [len(set(record["states"])) for record in rounds] == [2] * 6
    assert summary["link"]["radios"][1]["serial"] == emulator.transmitters[0].context_attributes["hw_serial"]
    assert not any(pluto.on_air for pluto in emulator.transmitters)


@pytest.mark.usefixtures("skip_reports")
def test_disconnected_radio_stops_run_at_a_resumable_checkpoint(airsum_emulate, tmp_path):
    emulator = airsum_emulate(devices=2, clock="shared")
    experiment = {"rounds": 4, "evaluate_every": 1, "data": {"name": "mnist-5k"}}

    def unplug_after_round_2(record, _):
        if record["round"] == 2:
            emulator.unplug(1)

    with pytest.raises(BenchError, match="round 3: transmitter 1 ") as error_info:
        run(experiment, emulator.pluto_bench(), tmp_path, on_round=unplug_after_round_2)
    assert "--resume" in error_info.value.__notes__[-1]
    assert not emulator.transmitters[0].on_air

    emulator.replug(1)
    records = []
    run(out=tmp_path, resume=True, on_round=lambda record, _: records.append(record))
    assert [record["round"] for record in records] == [3, 4]
    assert all(record["nmse_db"] < -20 for record in records)
