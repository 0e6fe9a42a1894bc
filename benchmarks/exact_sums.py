"""The air time of `digital_sum`, and the number of wrong sums under stress. All benches are simulated.

OMP_NUM_THREADS=1 python benchmarks/exact_sums.py [air_time] [radios] [stress]
"""

import math
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

import airsum
from hil.experiments.configuration.experiment import BUNDLED_CONFIG_DIRECTORY
from hil.schemes.registry import make_scheme
from hil.updates import Dense
from sim_backend.symbol import SymbolBench, SymbolLink

BENCH = {"backend": "symbol", "devices": 20, "max_power": 100, "csi_error_db": -30, "rician_factor": 1e6}
LENGTH = 20_000
FIRST_SEED = 100


def create_rows(pattern: str, device_count: int, rng: np.random.Generator) -> np.ndarray:
    rows = rng.integers(256, size=(device_count, LENGTH))
    identical_rows = np.tile(rows[0], (device_count, 1))
    return {
        "random": rows,
        "identical": identical_rows,
        "extreme": 255 * (rows > 127),
        "identical extreme": 255 * (identical_rows > 127),
    }[pattern]


def measure_air_time(label: str, bench: dict | Path, seed_count: int, round_count: int = 1, **keys: int) -> None:
    """Print the channel uses for each 8-bit value in each of `round_count` sums, including all pilots."""
    uses = []
    for seed in range(FIRST_SEED, FIRST_SEED + seed_count):
        with airsum.connect(bench, seed, scheme="digital_sum", **keys) as air:
            for _ in range(round_count):
                rows = create_rows("random", air.devices, np.random.default_rng([seed, len(air.rounds)]))
                assert (air.sum(rows) == rows.sum(axis=0)).all()
            uses.append(np.diff([0, *(record["channel_uses"] for record in air.rounds)]) / LENGTH)
    for index, round_uses in enumerate(np.transpose(uses), 1):
        print(f"{label}, sum {index}: median {np.median(round_uses):.2f}, worst {round_uses.max():.2f}", flush=True)


def count_wrong_sums(pattern: str, excess_db: float, min_block_count: int) -> None:
    """Sum with noise and gain errors that are `excess_db` above those that the soundings report."""
    block_count = failed_count = wrong_count = skipped_count = 0
    seed, factor = FIRST_SEED, 10 ** (excess_db / 10)
    while block_count < min_block_count:
        link = SymbolLink(SymbolBench(**BENCH | {"csi_error_db": excess_db - 30, "noise_power": factor}), seed)
        link.begin_round(1)
        link.sound = lambda *arguments, sound=link.sound: replace(
            sound(*arguments), gain_variance=np.full(20, 1e-3), noise_power=1.0
        )
        rng, scheme = np.random.default_rng(seed), make_scheme({"kind": "digital_sum"})
        scheme.restore(scheme.state() | {"excess_error": 0.0})  # Skips the short first burst, which would adapt.
        rows = create_rows(pattern, 20, rng)
        result = scheme.aggregate(Dense(rows.astype(float), np.arange(20)), np.full(20, 1 / 20), link, rng)
        seed, skipped_count = seed + 1, skipped_count + result.skipped
        if not result.skipped:
            block_count += result.metrics["blocks"]
            failed_count += result.metrics["failed_blocks"]
            wrong_count += np.count_nonzero(np.rint(20 * result.estimate) != rows.sum(axis=0))
    print(
        f"{pattern}, {excess_db:+g} dB: {block_count} blocks, {failed_count} failed and were sent again, "
        f"{wrong_count} wrong sums, {skipped_count} skipped rounds",
        flush=True,
    )


def main() -> None:
    parts = sys.argv[1:] or ["air_time", "radios", "stress"]
    if "air_time" in parts:
        for snr_db in 20, 35:
            for device_count in 4, 8, 20:
                orthogonal_uses = 8 * device_count / math.log2(1 + 10 ** (snr_db / 10))
                label = f"{device_count} devices, {snr_db} dB (orthogonal {orthogonal_uses:.1f})"
                measure_air_time(label, BENCH | {"devices": device_count, "max_power": 10 ** (snr_db / 10)}, 20)
        measure_air_time("Rayleigh fading, 8 mirrors", BENCH | {"rician_factor": 0, "mirrors": {"count": 8}}, 20)
    if "radios" in parts:
        radios = BUNDLED_CONFIG_DIRECTORY / "benches" / "waveform.yaml"
        measure_air_time("8 simulated radios", radios, 5, round_count=2, **{"bench.devices": 8})
    if "stress" in parts:
        for pattern in "random", "identical", "extreme", "identical extreme":
            for excess_db in 0, 6:
                count_wrong_sums(pattern, excess_db, 1250)


if __name__ == "__main__":
    main()
