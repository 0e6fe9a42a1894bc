"""The error of `estimated_nmse_db` against the true NMSE, over simulated benches, schemes and kinds of updates."""

import argparse
from collections import defaultdict
from collections.abc import Callable
from itertools import product

import numpy as np

import airsum
from hil.errors import BenchError
from hil.schemes.quality.nmse_bound import UNBOUNDED_DB

BENCHES = {
    "paper": {},
    "strong": {"max_power": 1e4},
    "weak": {"max_power": 0.1},
    "known gains": {"max_power": 1e3, "channel_knowledge": "perfect"},
    "CSI error -10 dB": {"max_power": 1e3, "csi_error_db": -10},
    "CSI error -30 dB": {"max_power": 1e3, "csi_error_db": -30},
    "slow fading": {"max_power": 1e3, "fading": "slow", "coherence_rounds": 5},
    "two antennas": {"max_power": 100, "antennas": 2},
    "one lost device": {},
}
RADIO_BENCHES = {
    "radios": {"backend": "waveform", "carrier_hz": 915e6},
    "radios, stock clocks": {"backend": "waveform", "carrier_hz": 915e6, "clock": "stock_bad"},
}
SCHEMES = {
    "mirror": {},
    "mirror, mse": {"objective": "mse", "packing": "real"},
    "truncated_inversion": {"kind": "truncated_inversion"},
    "tdma": {"kind": "tdma"},
    "orthogonal": {"kind": "orthogonal", "coding": "shannon", "bits": 4},
}


def attenuate_mean(rows: np.ndarray, remaining_amplitude: float) -> np.ndarray:
    """Return `rows`, (device_count, length), with their mean over devices scaled by `remaining_amplitude`."""
    return rows - (1 - remaining_amplitude) * rows.mean(axis=0)


UPDATE_TRANSFORMS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "independent": lambda rows: rows,
    "correlated": lambda rows: rows + 5 * rows.mean(axis=0),
    "identical": lambda rows: 0 * rows + rows[0],
    "rank one": lambda rows: np.outer(rows[:, 0], rows[0]),
    "large offset": lambda rows: rows + 100,
    "per-device offsets": lambda rows: rows + 3 * rows[:, :1],
    "heavy tails": lambda rows: rows**5,
    "cancel by 10 dB": lambda rows: attenuate_mean(rows, 0.3),
    "cancel by 20 dB": lambda rows: attenuate_mean(rows, 0.1),
    "cancel by 60 dB": lambda rows: attenuate_mean(rows, 0.001),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--radios", action="store_true", help="use simulated radios instead of the symbol bench")
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    groups = defaultdict(list)
    benches, device_counts = (RADIO_BENCHES, (3,)) if arguments.radios else (BENCHES, (2, 6, 20))
    for seed, bench_name, scheme_name, device_count in product(seeds, benches, SCHEMES, device_counts):
        bench = {"backend": "symbol", "devices": device_count, "mirrors": {"count": 3}} | benches[bench_name]
        scheme = SCHEMES[scheme_name]
        if arguments.radios and "coding" in scheme:
            scheme = scheme | {"coding": "ldpc"}
        if bench_name == "one lost device":
            bench["max_power"] = [1e-7] + [1e3] * (device_count - 1)
        rng = np.random.default_rng([seed, device_count, len(groups["all"])])
        with airsum.connect(bench, seed, scheme=scheme) as air:
            for (update_name, transform), length in product(UPDATE_TRANSFORMS.items(), (1, 30, 4000)):
                try:
                    air.mean(list(transform(rng.standard_normal((device_count, length)))))
                except BenchError:
                    continue
                record = air.rounds[-1]
                if record["nmse_db"] is None or record["estimated_nmse_db"] is None:
                    continue
                sample = record["nmse_db"], record["estimated_nmse_db"], record["likely_nmse_db"] or np.nan
                if sample[0] > sample[1] + 3:
                    print("underestimate:", seed, bench_name, scheme_name, device_count, update_name, length, sample)
                groups["all"].append(sample)
                groups[f"length {length}"].append(sample)
                if length == 4000:
                    groups[update_name].append(sample)
                    if update_name in ("independent", "correlated"):
                        groups[bench_name].append(sample)
    print("| Rounds | Count | Max underestimate | Median excess | Unbounded | `likely_nmse_db` max underestimate |")
    for name, samples in groups.items():
        actual, estimated, likely = np.transpose(samples)
        bounded_mask = estimated < UNBOUNDED_DB
        median_excess = np.median((estimated - actual)[bounded_mask]) if bounded_mask.any() else np.nan
        print(
            f"| {name} | {len(samples)} | {(actual - estimated).max():.1f} dB | {median_excess:.1f} dB "
            f"| {1 - bounded_mask.mean():.0%} | {np.nanmax(actual - likely):.1f} dB |"
        )


if __name__ == "__main__":
    main()
