"""Channel uses to reach an accuracy, and the final accuracy, with compression against none. All benches are simulated.

usage: python benchmarks/compressed_training.py DATA [--jobs NAME ...] [--compression YAML] [--seeds N ...]
    [--cache DIRECTORY]

DATA contains MNIST/raw and FashionMNIST/raw. `--cache` stores the uncompressed curves between invocations.
"""

import argparse
import json
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import yaml
from threadpoolctl import threadpool_limits
from torch import nn

from hil.experiments.configuration.experiment import BUNDLED_CONFIG_DIRECTORY, load_setup
from hil.experiments.training.loop import TrainingLoop

FINAL_ROUNDS_BEFORE_END = (10, 5, 0)
"""The final accuracy is the mean over these rounds, since one round's accuracy is noisy."""
EVALUATION_INTERVAL = 5


def create_deep_mlp():
    hidden_layers = [nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden_layers, nn.Linear(64, 10))


@dataclass(frozen=True)
class Job:
    bench: str
    target_accuracy: float
    round_count: int = 200
    model: object = "mlp"
    data: dict = field(default_factory=dict)
    learning_rate: float = 0.1
    cost_name: str = "channel_uses"


TWO_LABELS = {"labels_per_device": 2}
FASHION = {"name": "fashion-mnist"}
JOBS = {
    "paper-iid": Job("paper", 0.9),
    "paper-two-labels": Job("paper", 0.85, data=TWO_LABELS),
    "cell-iid": Job("cell", 0.9, 250),
    "cell-two-labels": Job("cell", 0.85, 250, data=TWO_LABELS),
    "cnn": Job("paper", 0.9, 120, "cnn", {"test_samples": 2000}),
    "radios": Job("waveform", 0.9, 90, cost_name="air_time_s"),
    # Held out: no constant was fitted to these.
    "fashion-mlp": Job("paper", 0.78, data=FASHION),
    "fashion-logistic": Job("paper", 0.78, model="logistic", data=FASHION, learning_rate=0.03),
    "deep-mlp-dirichlet": Job("paper", 0.85, model=create_deep_mlp, data={"dirichlet_alpha": 0.5}),
}


def measure_curve(job, compression, seed, data_directory):
    """Return the cost at the target accuracy, the final accuracy, the values sent and the CPU time of a round."""
    experiment = {
        "seed": seed,
        "rounds": job.round_count + 1,  # The last round of a run is always evaluated, which would be timed.
        "evaluate_every": 10**6,
        "model": job.model,
        "data": {"name": "mnist", "root": str(data_directory), **job.data},
        "training": {"learning_rate": job.learning_rate},
    }
    experiment |= {} if compression == "none" else {"compression": compression}
    setup = load_setup(experiment, BUNDLED_CONFIG_DIRECTORY / "benches" / f"{job.bench}.yaml")
    target_cost, previous_point, final_accuracies, value_counts, round_times_s = np.inf, (0, 0), [], [], []
    with setup.open_bench() as link:
        loop = TrainingLoop(setup, link)
        for round_index in range(1, job.round_count + 1):
            start_s = time.process_time()
            record = loop.run_round()
            round_times_s.append(time.process_time() - start_s)
            value_counts.append(record.get("values_sent", loop.federation.parameter_count))
            is_final = job.round_count - round_index in FINAL_ROUNDS_BEFORE_END
            if is_final or (target_cost == np.inf and round_index % EVALUATION_INTERVAL == 0):
                accuracy, cost = loop.federation.evaluate().accuracy, record[job.cost_name]
                if target_cost == np.inf and accuracy >= job.target_accuracy:
                    target_cost = np.interp(job.target_accuracy, *zip(previous_point, (accuracy, cost), strict=True))
                previous_point = accuracy, cost
                final_accuracies += [accuracy] * is_final
    return {
        "cost": float(target_cost),
        "accuracy": 100 * float(np.mean(final_accuracies)),
        "value_counts": value_counts,
        "round_ms": 1000 * float(np.median(round_times_s)),
    }


def load_baseline(job_name, seed, options):
    path = options.cache / f"{job_name}-{seed}.json" if options.cache else None
    if path and path.exists():
        return json.loads(path.read_text())
    curve = measure_curve(JOBS[job_name], "none", seed, options.data.resolve())
    if path:
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(curve))
    return curve


def print_table(options):
    print("| Job | Seeds | Fewer by: median, worst | Uncompressed accuracy | Change: median, worst | CPU ratio |")
    print("|---|---|---|---|---|---|")
    for job_name in options.jobs:
        rows = []
        for seed in options.seeds:
            baseline = load_baseline(job_name, seed, options)
            curve = baseline
            if options.compression != "none":
                curve = measure_curve(JOBS[job_name], options.compression, seed, options.data.resolve())
            gain, change = baseline["cost"] / curve["cost"], curve["accuracy"] - baseline["accuracy"]
            rows.append((gain, baseline["accuracy"], change, curve["round_ms"] / baseline["round_ms"]))
            if options.verbose:
                print(job_name, seed, np.round(rows[-1], 2), curve["value_counts"][::20], flush=True)
        (gain, accuracy, change, cpu_ratio), (worst_gain, _, worst_change, _) = np.median(rows, 0), np.min(rows, 0)
        print(
            f"| {job_name} | {len(rows)} | {gain:.1f}, {worst_gain:.1f} | {accuracy:.1f}% | "
            f"{change:+.1f}, {worst_change:+.1f} | {cpu_ratio:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--compression", type=yaml.safe_load, default="auto")
    parser.add_argument("--seeds", nargs="+", type=int, default=range(1, 6), help="seeds 0 and 6 were used for tuning")
    parser.add_argument("--cache", type=Path)
    parser.add_argument("--verbose", action="store_true", help="also print each seed's figures")
    with threadpool_limits(1):
        print_table(parser.parse_args())
