"""Simulated sums and training on the waveform bench: clocks, Wi-Fi, movement, radio impairments and multipath.

usage: python benchmarks/rooms.py clocks [--seeds 6]
       python benchmarks/rooms.py sums [--seeds 6] [CASE ...]
       python benchmarks/rooms.py training [--seeds 4] [CASE ...]

Even seeds use each case's nominal values. Odd seeds randomize the periods, powers and magnitudes of its impairments.
"""

import argparse
from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

from hil.bench.opening import open_link
from hil.bench.settings import parse_bench
from hil.schemes.registry import make_scheme
from hil.seeds import create_rng
from hil.settings import Source
from hil.updates import Dense

VECTOR_LENGTH = 101_770
ROUND_COUNT = 30
BASE_BENCH = {"backend": "waveform", "devices": 4, "mirrors": {"count": 4, "model": "coupled"}, "carrier_hz": 915e6}
WIFI = {"carrier_hz": 2.44e9, "clock": "shared"}
CLOCK_CASES = [
    *((clock, 915e6, 4, {}) for clock in ("shared", "measured", "tcxo", "stock")),
    *((clock, 2.44e9, 4, {}) for clock in ("shared", "measured", "tcxo", "stock")),
    ("measured", 915e6, 32, {"phases": 1, "packing": "iq"}),
]
"""(clock, carrier_hz, device count, scheme settings)."""


def create_cases(seed):
    """Return the raw bench settings of every case for `seed`, by case name."""
    rng = create_rng(seed, "rooms")

    def draw_value(nominal, low, high):
        return float(rng.uniform(low, high)) if seed % 2 else nominal

    def create_wifi_faults(every_s, duty, power_db):
        start_s = draw_value(0.003, 0, every_s)
        fault = {"kind": "interferer", "at_s": start_s, "duration_s": duty * every_s, "every_s": every_s}
        return [fault | {"power_db": power_db}]

    def create_beacon_faults(power_db):
        return create_wifi_faults(
            draw_value(0.1024, 0.03, 0.2),
            draw_value(0.001 / 0.1024, 0.005, 0.03),
            draw_value(power_db, power_db - 10, power_db + 15),
        )

    def create_traffic_faults(power_db):
        return create_wifi_faults(
            draw_value(0.0103, 0.002, 0.04),
            draw_value(0.001 / 0.0103, 0.05, 0.3),
            draw_value(power_db, power_db - 10, power_db + 10),
        )

    lab_impairments = {"delay_spread_s": 150e-9, "image_dbc": -30, "mirror_jitter_s": draw_value(0.02, 0.01, 0.03)}
    dead_antenna_fault = {
        "kind": "dead_antenna",
        "radio": int(draw_value(2, 0, 4)),
        "round": 5,
        "at_s": draw_value(0, 0, 0.1),
    }
    case_overrides = {
        "beacon": WIFI | {"faults": create_beacon_faults(20)},
        "busy": WIFI | {"faults": create_traffic_faults(10)},
        "image": {"clock": "shared", "impairments": {"image_dbc": draw_value(-25, -30, -18)}},
        "multipath": {"impairments": {"delay_spread_s": draw_value(3e-6, 1e-6, 10e-6)}},
        "movement": {"impairments": {"path_wander_deg": draw_value(45, 20, 70)}},
        "latency": {"latency_s": draw_value(0.1, 0.07, 0.13)},
        "stock_bad": {"clock": "stock_bad"},
        "lab": {
            "carrier_hz": 2.44e9,
            "clock": "measured",
            "latency_s": 0.06,
            "snr_db": 15,
            "distances_m": [1, 1.7, 2.8, 4.64],
            "impairments": lab_impairments | {"path_wander_deg": draw_value(15, 5, 25)},
            "faults": create_beacon_faults(10),
        },
        "dead-antenna": {"faults": [dead_antenna_fault | {"duration_s": 7}]},
    }
    return {name: BASE_BENCH | {"clock": "stock"} | overrides for name, overrides in case_overrides.items()}


@dataclass
class RoundResult:
    nmse_db: float
    estimated_db: float
    air_time_s: float
    fault: str | None
    skipped: bool


def run_sums(bench_settings, seed, round_count=1, **scheme_settings):
    """Yield the result of each of `round_count` sums of Gaussian vectors, with the defaults of `airsum sum`."""
    bench, scheme = parse_bench(bench_settings, Source.from_python()), make_scheme(scheme_settings, task="sum")
    vectors = np.random.default_rng(seed).standard_normal((bench.devices, VECTOR_LENGTH), dtype=np.float32)
    updates = Dense(vectors, np.arange(len(vectors)))
    weights = np.full(len(vectors), 1 / len(vectors))
    true_mean = vectors.mean(axis=0)
    with open_link(bench, seed) as link:
        for index in range(1, round_count + 1):
            link.begin_round(index)
            aggregate = scheme.aggregate(updates, weights, link, create_rng(seed, "scheme", index))
            nmse_db = 10 * np.log10(np.mean((aggregate.estimate - true_mean) ** 2) / np.mean(true_mean**2))
            yield RoundResult(
                nmse_db,
                aggregate.metrics["likely_nmse_db"],
                aggregate.cost.air_time_s,
                aggregate.fault,
                aggregate.skipped,
            )


def format_summary(results):
    nmse_db = np.array([result.nmse_db for result in results if not result.skipped])
    estimate_errors_db = nmse_db - [result.estimated_db for result in results if not result.skipped]
    fault_count = sum(result.fault is not None for result in results)
    skipped_count = sum(result.skipped for result in results)
    return (
        f"NMSE median {np.median(nmse_db):.1f} dB, worst {nmse_db.max():.1f}; of {len(results)} rounds, "
        f"{fault_count} had a fault and {skipped_count} were skipped; "
        f"estimate within 3 dB in {np.mean(np.abs(estimate_errors_db) <= 3):.1%}, "
        f"truth {estimate_errors_db.min():+.1f} to "
        f"{estimate_errors_db.max():+.1f} dB from it"
    )


def measure_clocks(seeds, _):
    for clock, carrier_hz, device_count, scheme_settings in CLOCK_CASES:
        bench_settings = BASE_BENCH | {"clock": clock, "carrier_hz": carrier_hz, "devices": device_count}
        results = [result for seed in seeds for result in run_sums(bench_settings, seed, 2, **scheme_settings)]
        title = f"{clock}, {carrier_hz / 1e6:g} MHz, {device_count} devices, {scheme_settings or 'default scheme'}"
        print(f"{title}: {format_summary(results)}", flush=True)


def measure_sums(seeds, case_names):
    for name in case_names or ["beacon", "busy", "image", "multipath"]:
        results, ratios = [], []
        for seed in seeds:
            bench_settings = create_cases(seed)[name]
            results += run_sums(bench_settings, seed, round_count=2)
            if name == "busy":
                undisturbed = run_sums(bench_settings | {"faults": []}, seed, round_count=2)
                ratios += [
                    result.air_time_s / base.air_time_s for result, base in zip(results[-2:], undisturbed, strict=True)
                ]
        print(f"{name}: {format_summary(results)}", flush=True)
        if ratios:
            print(f"  air time over that without interference: median {np.median(ratios):.2f}, most {max(ratios):.2f}")
        if faults := [result.fault for result in results if result.fault]:
            print(f"  the last fault: {faults[-1]}")


def run_training(bench_settings, seed, scheme):
    from hil.experiments.configuration.experiment import load_setup  # Only training needs PyTorch.
    from hil.experiments.training.loop import TrainingLoop

    experiment = {"seed": seed, "rounds": ROUND_COUNT, "evaluate_every": 1, "scheme": {"kind": scheme}}
    setup = load_setup(
        experiment | {"data": {"name": "mnist-5k"}, "training": {"learning_rate": 0.1}}, bench_settings, {}
    )
    with open_link(setup.bench, seed) as link:
        rounds = TrainingLoop(setup, link)
        return [rounds.run_round() for _ in range(ROUND_COUNT)]


def measure_training(seeds, case_names):
    ideal_accuracies = {seed: run_training(BASE_BENCH, seed, "ideal")[-1]["accuracy"] for seed in seeds}
    for name in case_names or ["movement", "latency", "stock_bad", "lab", "dead-antenna", "busy"]:
        runs = {seed: run_training(create_cases(seed)[name], seed, "mirror") for seed in seeds}
        accuracy_losses = [100 * (ideal_accuracies[seed] - run[-1]["accuracy"]) for seed, run in runs.items()]
        results = [
            RoundResult(
                record["nmse_db"], record["likely_nmse_db"], 0, record.get("fault"), bool(record.get("skipped"))
            )
            for run in runs.values()
            for record in run
        ]
        print(
            f"{name}: points behind exact sums: median {np.median(accuracy_losses):.1f}, "
            f"worst {max(accuracy_losses):.1f}"
        )
        print(f"  {format_summary(results)}")
        print("  air time in s:", *(f"{run[-1]['air_time_s']:.1f}" for run in runs.values()), flush=True)
        if name == "dead-antenna":
            print("  participants:", *("".join(str(record["participants"]) for record in run) for run in runs.values()))


def main():
    benchmarks = {
        "clocks": (measure_clocks, 6),
        "sums": (measure_sums, 6),
        "training": (measure_training, 4),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=benchmarks)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--first-seed", type=int, default=100)
    arguments = parser.parse_intermixed_args()
    benchmark, default_seed_count = benchmarks[arguments.part]
    with threadpool_limits(1):
        benchmark(
            range(arguments.first_seed, arguments.first_seed + (arguments.seeds or default_seed_count)), arguments.cases
        )


if __name__ == "__main__":
    main()
