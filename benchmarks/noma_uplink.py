"""The digital uplink on the symbol bench: its allocations, its block error curves and its CPU time.

usage: python -m benchmarks.noma_uplink [allocations] [curves] [speed] [--fades N]
"""

import argparse
import time
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from hil.bench.opening import open_link
from hil.bench.settings import load_bench
from hil.link import Cost
from hil.schemes.registry import make_scheme
from hil.seeds import create_rng
from hil.updates import Dense

BENCH = Path(__file__).parents[1] / "configs/benches/noma.yaml"
MLP_LENGTH = 101_770
VECTOR_LENGTH = 21_840
"""The parameter count of the `cnn` model."""

SCHEMES = {
    name: {"kind": "noma", "allocation": name}
    for name in ("dynamic", "fastest", "least_energy", "fixed", "full_search", "iterative")
} | {"orthogonal": {"kind": "orthogonal"}}
CURVE_SCHEMES = {name: SCHEMES[name] for name in ("fastest", "dynamic", "orthogonal")} | {
    "fastest, margin_db: 0": {"kind": "noma", "margin_db": 0}
}
CURVE_QUANTITIES = "air time in ms", "energy in uJ", "resends", "resent blocks"
CURVE_LENGTH = 4000
SEED = 7


def measure_allocations(coding: str, scheme_names: list[str], fade_count: int) -> None:
    """Print median costs. Shannon rates use perfect CSI, as in the paper; coded costs include pilots and resends."""
    bench = load_bench(BENCH, {"channel_knowledge": "perfect" if coding == "shannon" else "pilots"})
    updates = Dense(np.random.default_rng(0).standard_normal((3, VECTOR_LENGTH), dtype=np.float32), np.arange(3))
    costs: dict[str, list[Cost]] = {name: [] for name in scheme_names}
    excluded_counts = dict.fromkeys(scheme_names, 0)
    with open_link(bench) as link:
        for fade in range(1, fade_count + 1):
            for name in scheme_names:
                scheme_settings = SCHEMES[name] | {"coding": coding}
                if name == "least_energy":
                    scheme_settings["deadline_s"] = (
                        costs["dynamic"][-1].payload_uses / link.info.symbol_rate_hz * (1 + 1e-9)
                    )
                link.begin_round(fade)
                aggregate = make_scheme(scheme_settings).aggregate(
                    updates, np.full(3, 1 / 3), link, np.random.default_rng(fade)
                )
                costs[name].append(aggregate.cost)
                excluded_counts[name] += 3 - aggregate.participants
    medians = {
        name: np.median([(cost.air_time_s, cost.energy) for cost in costs[name]], axis=0) for name in scheme_names
    }
    print(f"coding: {coding}; medians over {fade_count} fades, and their ratio to dynamic's")
    for name, (time_s, energy) in medians.items():
        time_ratio, energy_ratio = medians[name] / medians["dynamic"]
        print(
            f"{name:>14} {time_s * 1e3:6.1f} ms ({time_ratio:.2f}) {energy * 1e6:6.1f} uJ ({energy_ratio:.3f}); "
            f"{sum(cost.resends > 0 for cost in costs[name])} rounds with resends, "
            f"{excluded_counts[name]} updates left out",
            flush=True,
        )


def compare_allocations(fade_count: int) -> None:
    measure_allocations("shannon", list(SCHEMES), 4 * fade_count)
    measure_allocations("ldpc", ["dynamic", "fastest", "least_energy", "orthogonal"], fade_count)


def measure_rounds(bench_path: Path, scheme_settings: dict, round_count: int, length: int) -> np.ndarray:
    """Return each round's `CURVE_QUANTITIES`, CPU seconds and number of excluded devices: (round_count, 6)."""
    scheme, rows = make_scheme(scheme_settings), []
    with open_link(load_bench(bench_path), SEED) as link:
        device_count = link.info.devices
        values = np.random.default_rng(SEED).standard_normal((device_count, length), dtype=np.float32)
        updates, weights = Dense(values, np.arange(device_count)), np.full(device_count, 1 / device_count)
        for round_index in range(1, round_count + 1):
            link.begin_round(round_index)
            start = time.process_time()
            aggregate = scheme.aggregate(updates, weights, link, create_rng(SEED, "scheme", round_index))
            cpu_s, cost = time.process_time() - start, aggregate.cost
            resent_count, excluded_count = (
                sum(aggregate.metrics.get("resent_blocks", ())),
                device_count - aggregate.participants,
            )
            rows.append((1e3 * cost.air_time_s, 1e6 * cost.energy, cost.resends, resent_count, cpu_s, excluded_count))
    return np.array(rows)


def compare_curves(fade_count: int) -> None:
    """Print the means of `coding: ldpc` and `coding: curves` on the same fades, with 95% intervals."""
    for name, settings in CURVE_SCHEMES.items():
        decoded, drawn = (
            measure_rounds(BENCH, settings | {"coding": coding}, fade_count, CURVE_LENGTH)
            for coding in ("ldpc", "curves")
        )
        half_widths = 1.96 * (drawn - decoded).std(axis=0, ddof=1) / np.sqrt(fade_count)
        for quantity, expected, actual, half_width in zip(
            CURVE_QUANTITIES, decoded.mean(axis=0), drawn.mean(axis=0), half_widths, strict=False
        ):
            print(
                f"{name}, {quantity}: ldpc {expected:.3f}, curves {actual:.3f}, "
                f"paired difference {actual - expected:+.3f} +- {half_width:.3f}",
                flush=True,
            )


def time_codings() -> None:
    """Print the mean CPU time of a round, without the first, which includes imports and state selection."""
    for bench_path, length, round_count in (BENCH, VECTOR_LENGTH, 11), (BENCH.with_stem("paper"), MLP_LENGTH, 2):
        for coding in ("ldpc", "curves", "none", "shannon"):
            rows = measure_rounds(bench_path, {"kind": "noma", "coding": coding}, round_count, length)
            *_, cpu_s, excluded_count = rows[1:].mean(axis=0)
            print(
                f"{bench_path.name}, {length:,} values, {coding}: {cpu_s:.3f} s, {excluded_count:g} devices left out",
                flush=True,
            )


def main() -> None:
    benchmarks = {
        "allocations": lambda: compare_allocations(arguments.fades),
        "curves": lambda: compare_curves(arguments.fades),
        "speed": time_codings,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=list(benchmarks), help="the default is all")
    parser.add_argument("--fades", type=int, default=250, help="coded fades; Shannon rates get four times as many")
    arguments = parser.parse_args()
    threadpool_limits(1)
    for name in arguments.names or benchmarks:
        benchmarks[name]()


if __name__ == "__main__":
    main()
