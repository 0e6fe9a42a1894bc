"""An empirical audit of the stated epsilon, and the accuracy of private training on the full MNIST.

python -m benchmarks.privacy audit [--trials N] [--seeds N ...]
python -m benchmarks.privacy mnist --data DIRECTORY [--seeds N ...]
"""

import argparse
from pathlib import Path

import numpy as np

import airsum
from hil.aggregation.privacy.gaussian import compute_epsilon
from hil.experiments.configuration.experiment import BUNDLED_CONFIG_DIRECTORY
from tests.hil.aggregation.privacy.audit import run_audit

PRIVACY = {"epsilon": 8, "delta": 1e-5, "clip_norm": 1, "rounds": 3}
BENCH = {"backend": "symbol", "devices": 12, "mirrors": {"count": 2}}
TWO_PHASES = {"phases": 2, "objective": "mse"}
RANDOM_ROWS, CONSTANT_ROWS = np.random.default_rng(0).standard_normal((12, 8)), np.full((12, 8), 100.0)
AUDIT_CASES = {
    "two phases": ({}, TWO_PHASES, RANDOM_ROWS, False),
    "8 antennas": ({"antennas": 8}, {}, RANDOM_ROWS, False),
    "retransmissions": ({"fading": "per_round"}, {}, RANDOM_ROWS, True),
    "only a mean": ({}, {}, CONSTANT_ROWS, False),
    "all four": ({"antennas": 8}, TWO_PHASES, CONSTANT_ROWS, True),
}


def print_audits(seeds, trial_count):
    print("case, channel knowledge, stated epsilon, true over stated, measured over true mu, attack's bound on epsilon")
    for name, (bench, scheme, rows, retransmits) in AUDIT_CASES.items():
        for knowledge in "perfect", "pilots":
            case_bench = BENCH | bench | {"channel_knowledge": knowledge}
            results = []
            for seed in seeds:
                audit = run_audit(
                    case_bench, scheme, rows, PRIVACY, trial_count, seed=seed, forces_retransmissions=retransmits
                )
                stated_epsilon, true_epsilon = audit.records[-1]["epsilon"], compute_epsilon(audit.true_mu, 1e-5)
                mu_ratio = audit.measured_mu / audit.true_mu
                results.append((stated_epsilon, true_epsilon / stated_epsilon, mu_ratio, audit.epsilon_lower_bound))
            ranges = (f"{min(values):.4f} to {max(values):.4f}" for values in zip(*results, strict=True))
            print(name, knowledge, *ranges, sep=", ", flush=True)


def print_accuracies(seeds, data_directory):
    experiment = BUNDLED_CONFIG_DIRECTORY / "experiments" / "private.yaml"
    overrides = {"data.name": "mnist", "data.root": str(data_directory.absolute()), "bench.devices": 200}
    for seed in seeds:
        summary = airsum.run(experiment, seed=seed, **overrides).summary
        print(f"seed {seed}: {summary['final_accuracy']:.2%} at epsilon {summary['epsilon']:.4f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=["audit", "mnist"])
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    parser.add_argument("--trials", type=int, default=10_000)
    arguments = parser.parse_args()
    if arguments.measurement == "audit":
        print_audits(arguments.seeds, arguments.trials)
    else:
        print_accuracies(arguments.seeds, arguments.data)


if __name__ == "__main__":
    main()
