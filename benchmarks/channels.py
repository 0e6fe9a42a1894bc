"""The CPU time of a round on subcarriers, and the tables of the broadband and Doppler sweeps in docs/papers.md.

Run `python -m benchmarks.channels speed`, or `python -m benchmarks.channels tables SWEEP_DIRECTORY...`.
"""

import argparse
import time

import numpy as np
from scipy import stats

import airsum

WIDEBAND = {"fading": "per_round", "delay_spread_s": 1e-5}
SPEED_CASES = {
    "static": ({}, "mirror"),
    "per_round": ({"fading": "per_round"}, "mirror"),
    "per_round, 10 us delay spread": (WIDEBAND, "mirror"),
    "the same, perfect CSI, no mirrors": (
        WIDEBAND | {"channel_knowledge": "perfect", "mirrors": {"count": 0}},
        "mirror",
    ),
    "the same with pilots, truncated_inversion": (WIDEBAND, "truncated_inversion"),
    "30 Hz Doppler, 10 us delay spread": ({"doppler_hz": 30, "delay_spread_s": 1e-5}, "mirror"),
}
TABLE_METRICS = ("accuracy", "air_time_s", "round")


def measure_round_ms(bench, scheme, round_count):
    """Return the mean CPU time of the MLP's rounds, without the first and the last."""
    times_s = []
    airsum.run(
        bench={"backend": "symbol", "devices": 20, "mirrors": {"count": 8}} | bench,
        scheme=scheme,
        rounds=round_count,
        evaluate_every=round_count,
        on_round=lambda *_: times_s.append(time.process_time()),
    )
    return 1e3 * np.diff(times_s[:-1]).mean()


def print_speed(round_count):
    for name, (bench, scheme) in SPEED_CASES.items():
        flat_ms, wide_ms = (measure_round_ms(bench | {"subcarriers": n}, scheme, round_count) for n in (1, 1024))
        print(f"| {name} | {flat_ms:.1f} | {wide_ms:.1f} | {wide_ms / flat_ms:.1f} |", flush=True)


def format_interval(samples):
    return f"{samples.mean():.4g} ± {stats.t.ppf(0.975, len(samples) - 1) * stats.sem(samples):.2g}"


def print_tables(sweep_directory):
    """Print each point's final values, and its accuracy minus that of the first point with the same later labels."""
    result = airsum.load(sweep_directory)
    keys = [key for key in result.dataset["status"].dims if key != "seed"]
    runs = result.table.groupby([*keys, "seed"], sort=False).last().reset_index()
    first_accuracies = {}
    for labels, point in runs.groupby(keys, sort=False):
        accuracies = point.set_index("seed")["accuracy"]
        difference = accuracies - first_accuracies.setdefault(labels[1:], accuracies)
        cells = [f"{name} {format_interval(point[name])}" for name in TABLE_METRICS]
        print(*labels, *cells, f"paired {format_interval(difference)}", sep=" | ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["speed", "tables"])
    parser.add_argument("sweep_directories", nargs="*")
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    if options.task == "speed":
        print_speed(options.rounds)
    for sweep_directory in options.sweep_directories:
        print_tables(sweep_directory)
