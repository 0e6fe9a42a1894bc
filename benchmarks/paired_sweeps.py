"""Paired sweeps on emulated Plutos: the gain of mirrors in a fade, and the bias that a drift leaves."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from hil.arrays import Floats
from hil.bench.settings import load_bench
from hil.experiments.configuration.experiment import BUNDLED_CONFIG_DIRECTORY
from hil.experiments.sweep import sweep
from hil.results.sweep.statistics import estimate_mean
from sim_backend.emulator.emulator import Emulator

RESCUE_SWEEP = BUNDLED_CONFIG_DIRECTORY / "sweeps" / "mirror-rescue.yaml"
WAVEFORM_BENCH = BUNDLED_CONFIG_DIRECTORY / "benches" / "waveform.yaml"
FADE_DB, DRIFT_DB = 20, 10


def format_interval(samples: Floats) -> str:
    estimate = estimate_mean([samples])
    return f"{estimate.mean:+.2f} +- {estimate.high - estimate.mean:.2f} dB"


def measure_rescue(output_directory: Path, emulator_seed: int, seed_count: int) -> None:
    """Run the shipped sweep on the shipped bench, with transmitter 1 faded by `FADE_DB` more in state 0."""
    fade = {"kind": "fade", "radio": 1, "gain_db": -FADE_DB, "states": [0]}
    with Emulator(load_bench(WAVEFORM_BENCH, {"faults": [fade]}), seed=emulator_seed, lock_step=True) as emulator:
        overrides = {"bench": emulator.pluto_bench(), "seeds": seed_count}
        results = sweep(RESCUE_SWEEP, output_directory, overrides=overrides, move=emulator.move_antennas).load()
    nmse_db = results.nmse_db.mean("round")
    print("Fade depths:", results.fade_depth_db.sel(device=1).mean(["scheme", "round"]).values.round(1))
    print(f"Fixed state: {format_interval(nmse_db[0].values)}")
    for label, gains_db in zip(results.scheme.values[1:], nmse_db[0].values - nmse_db[1:].values, strict=True):
        print(f"Gain of {label}: {format_interval(gains_db)}, by seed {gains_db.round(1)}")


def measure_drift(output_directory: Path, emulator_seed: int, seed_count: int) -> None:
    """Compare two identical conditions, while the receiver's antenna gains `DRIFT_DB` over the sweep."""
    bench = {"devices": 2, "carrier_hz": 915e6, "clock": "measured", "snr_db": 20, "rician_factor": 100}
    cases = [{"label": "first"}, {"label": "second"}]
    step = {"kind": "gain_step", "radio": "receiver", "gain_db": DRIFT_DB / (2 * seed_count - 1)}
    with Emulator(bench, seed=emulator_seed, lock_step=True) as emulator:
        sweep_file = {"task": "sum", "length": 8000, "seeds": seed_count, "grid": {"case": cases}}
        results = sweep(
            sweep_file | {"bench": emulator.pluto_bench()},
            output_directory,
            move=emulator.move_antennas,
            on_run=lambda _: emulator.plant(step),
        ).load()
    nmse_db = results.nmse_db.mean("round").values
    print("NMSE in order of time:", nmse_db.ravel()[np.argsort(results.started_at.values.ravel())].round(1))
    print(f"Second minus first: {format_interval(nmse_db[1] - nmse_db[0])}")


def main() -> None:
    benchmarks = {"rescue": measure_rescue, "drift": measure_drift}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(benchmarks), help="Default: all.")
    parser.add_argument("--emulator-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=12)
    arguments = parser.parse_args()
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as output_directory:
            benchmarks[name](Path(output_directory), arguments.emulator_seed, arguments.seeds)


if __name__ == "__main__":
    main()
