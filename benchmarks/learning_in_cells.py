"""Accuracy at equal air time in simulated cells: the two objectives, truncated inversion, and the gain from mirrors.

usage: python benchmarks/learning_in_cells.py table DATA [--model cnn] [--seeds 10 11] [--benches far edge]
       python benchmarks/learning_in_cells.py mirrors SWEEP

DATA is a directory with MNIST. SWEEP is the output directory of sweeps/mirrors-in-a-cell.yaml.
"""

import argparse
from pathlib import Path

import numpy as np
from paper_claims import format_interval
from threadpoolctl import threadpool_limits

from hil.bench.opening import open_link
from hil.errors import InputError
from hil.experiments.configuration.experiment import load_setup
from hil.experiments.training.loop import TrainingLoop
from hil.results.sweep.reader import open_sweep
from hil.results.sweep.statistics import compute_paired_differences, summarize_runs

AIR_TIME_S = 6.1
FINAL_FRACTION = 0.1
"""The accuracy is averaged over this final fraction of the air time, since one round's accuracy is noisy."""
ONE_PHASE = {"packing": "iq", "phases": 1, "max_sounded_states": 16}
"""The keys whose `auto` depends on the objective. With them fixed, both objectives get about as many rounds."""
SCHEMES = {
    "exact sums": {"kind": "ideal"},
    "default": {},
    "objective: learning": ONE_PHASE | {"objective": "learning"},
    "objective: mse": ONE_PHASE | {"objective": "mse"},
    **{
        f"inversion, threshold: {threshold}, states: {states}, packing: {packing}": {
            "kind": "truncated_inversion",
            "threshold": threshold,
            "states": states,
            "packing": packing,
        }
        for threshold, states, packing in [
            ("auto", "random", "auto"),
            ("auto", "best", "auto"),
            ("auto", "best", "iq"),
            (1e-3, "best", "iq"),
            (1e-2, "best", "iq"),
        ]
    },
}

PAPER = {"backend": "symbol", "devices": 20, "mirrors": {"count": 8}}
CELL = PAPER | {"noise_figure_db": 7, "reference_loss_db": 15.3, "path_loss_exponent": 3.76}
NEAR_DISTANCES_M = [400, 261, 107, 73, 451, 478, 390, 427, 369, 484, 452, 44, 463, 98, 428, 212, 465, 369, 275, 326]
FAR_DISTANCES_M = [
    2394,
    1558,
    608,
    387,
    2706,
    2866,
    2337,
    2562,
    2212,
    2901,
    2710,
    161,
    2778,
    551,
    2563,
    1258,
    2787,
    2208,
    1643,
    1951,
]
BENCHES = {
    "near": CELL | {"max_power_dbm": -20, "distances_m": NEAR_DISTANCES_M},
    "far": CELL | {"max_power_dbm": 0, "distances_m": FAR_DISTANCES_M},
    "edge": CELL | {"max_power_dbm": -10, "distances_m": FAR_DISTANCES_M},
    "paper": PAPER | {"max_power": 20},
    # Held out: no constant of the schemes was fitted to these two benches.
    "shadowed": CELL
    | {"devices": 40, "max_power_dbm": -8, "cell": {"radius_m": 1500, "min_distance_m": 50}, "shadowing_db": 8},
    "indoor": CELL
    | {
        "devices": 10,
        "max_power_dbm": -48,
        "cell": {"radius_m": 60, "min_distance_m": 3},
        "reference_loss_db": 40,
        "path_loss_exponent": 3,
        "rician_factor": 2,
        "mirrors": {"count": 4, "model": "coupled"},
    },
}


def iterate_rounds(data_directory, bench, scheme, seed, model):
    """Yield each round's record and the round loop, for `AIR_TIME_S` of air time or until the run diverges."""
    experiment = {
        "seed": seed,
        "air_time_s": AIR_TIME_S,
        "evaluate_every": 10**6,
        "model": model,
        "data": {"name": "mnist", "root": str(data_directory), "labels_per_device": 2, "test_samples": 1000},
        "training": {"learning_rate": 0.05},
        "scheme": scheme,
    }
    setup = load_setup(experiment, bench)
    with open_link(setup.bench, seed) as link, np.errstate(over="ignore"):
        round_loop = TrainingLoop(setup, link)
        while not round_loop.is_finished:
            try:
                yield round_loop.run_round(), round_loop
            except InputError as error:
                if "not finite" not in str(error):
                    raise
                return


def measure_late_accuracy(*arguments):
    """Return the mean accuracy in percent over `FINAL_FRACTION` of the run, and the round count.

    A run that diverged counts as chance level, 10%.
    """
    accuracies, next_evaluation_progress, round_count, is_finished = [], 1 - FINAL_FRACTION, 0, False
    for _, round_loop in iterate_rounds(*arguments):
        round_count, is_finished = round_count + 1, round_loop.is_finished
        if round_loop.progress >= next_evaluation_progress or is_finished:
            accuracies.append(round_loop.federation.evaluate()[0])
            next_evaluation_progress += FINAL_FRACTION / 5
    return 100 * np.mean(accuracies) if is_finished else 10.0, round_count


def print_accuracy_table(options):
    print(f"Test accuracy in percent after {AIR_TIME_S} s of air time, with gains from pilots: mean (worst seed)")
    for bench_name in options.benches:
        bench = BENCHES[bench_name] | {"channel_knowledge": "pilots", "fading": options.fading}
        for label, scheme in SCHEMES.items():
            accuracies, round_counts = np.transpose(
                [measure_late_accuracy(options.directory, bench, scheme, seed, options.model) for seed in options.seeds]
            )
            print(
                f"{bench_name}, {label}: {accuracies.mean():.1f} ({accuracies.min():.1f}), "
                f"{round_counts.mean():.0f} rounds",
                flush=True,
            )


def print_mirror_gains(options):
    with open_sweep(options.directory) as sweep:
        for point in sweep.points:
            accuracy = 100 * summarize_runs(point, "accuracy")
            if point.labels["case"] == "no mirrors":
                baseline_point, baseline_accuracy = point, accuracy
                print(f"{point.labels['bench']}: no mirrors {format_interval(accuracy, 1)}")
            else:
                print(
                    f"  {point.labels['case']}: "
                    + format_interval(compute_paired_differences(point, accuracy, baseline_point, baseline_accuracy), 1)
                    + " more"
                )


if __name__ == "__main__":
    commands = {"table": print_accuracy_table, "mirrors": print_mirror_gains}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=commands)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", default="mlp")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(20, 26), help="Seeds 0 to 15 served for tuning.")
    parser.add_argument("--benches", nargs="+", choices=BENCHES, default=["near", "far", "edge"])
    parser.add_argument("--fading", default="static")
    arguments = parser.parse_args()
    with threadpool_limits(1):
        commands[arguments.part](arguments)
