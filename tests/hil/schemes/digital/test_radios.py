"""The coded link on simulated radios and on emulated Plutos."""

from pathlib import Path

import numpy as np
import pytest

from hil.bench.opening import open_link
from hil.bench.settings import load_bench
from hil.experiments.run import run
from hil.schemes.registry import make_scheme
from hil.updates import Dense
from sim_backend.emulator.emulator import Emulator
from tests.hil.schemes.digital.quantized_rows import compute_quantized_rows

pytestmark = pytest.mark.slow

CONFIGS = Path(__file__).parents[4] / "configs"
WAVEFORM_BENCH_PATH = CONFIGS / "benches/waveform.yaml"


def run_verified_round(bench, length):
    """Run one round, assert that its estimate is the mean of the quantized updates, and return its aggregate."""
    with open_link(bench) as link:
        device_count = link.info.devices
        rows, weights = (
            np.random.default_rng(0).standard_t(3, (device_count, length)),
            np.full(device_count, 1 / device_count),
        )
        link.begin_round(1)
        scheme = make_scheme({"kind": "noma"})
        aggregate = scheme.aggregate(Dense(rows, np.arange(device_count)), weights, link, np.random.default_rng(1))
    rng = np.random.default_rng(1)
    assert aggregate.estimate == pytest.approx(
        weights @ compute_quantized_rows(rows, range(device_count), 8, rng), abs=1e-5
    )
    return aggregate


@pytest.mark.usefixtures("skip_reports")
def test_training_on_stock_clocks_matches_the_ideal_scheme(tmp_path):
    def run_training(kind):
        overrides = {"rounds": 3, "scheme": {"kind": kind}, "bench.clock": "stock", "bench.mirrors.count": 1}
        return run(CONFIGS / "experiments/noma.yaml", WAVEFORM_BENCH_PATH, tmp_path / kind, overrides=overrides).rounds

    noma, ideal = run_training("noma"), run_training("ideal")
    assert [(record["participants"], record["groups"]) for record in noma] == [(4, 1)] * 3
    assert noma[-1]["loss"] == pytest.approx(ideal[-1]["loss"], rel=0.002)
    assert noma[-1]["nmse_db"] < -30
    assert len(noma[-1]["angle_error_deg"]) == 4


def test_five_devices_on_two_transmitters_are_decoded_despite_an_interferer():
    interferer = {"kind": "interferer", "every_s": 0.05, "power_db": 0}
    overrides = {"devices": 5, "transmitters": 2, "mirrors.count": 0, "faults": [interferer]}
    aggregate = run_verified_round(load_bench(WAVEFORM_BENCH_PATH, overrides), 8000)
    assert aggregate.metrics["groups"] == 3
    assert aggregate.cost.resends > 0
    assert sum(aggregate.metrics["resent_blocks"]) == 0  # The link itself retransmitted the corrupt symbols.


@pytest.mark.needs("libiio0", "gcc", "libsimavr-dev")
def test_a_round_is_error_free_on_emulated_plutos(tmp_path):
    bench_settings = {
        "backend": "waveform",
        "devices": 3,
        "carrier_hz": 915e6,
        "clock": "stock",
        "mirrors": {"count": 2},
    }
    with Emulator(bench_settings, lock_step=True) as emulator:
        aggregate = run_verified_round(load_bench(emulator.write(tmp_path / "pluto.yaml")), 21_840)
    assert aggregate.metrics["groups"] == 1
