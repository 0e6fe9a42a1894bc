"""CPU time of whole rounds on one thread: `airsum.run`, a plain PyTorch loop and pfl.

usage: python benchmarks/round_speed.py DATA_DIRECTORY [ROW...] [--repeats N] [--cuda]

`pfl_loop.py` says how to install pfl. The three implementations are interleaved, so that they run under the same load,
and start from the same model and shards. Only airsum's time includes the channel, power control and storing results.
The single-round rows exclude evaluation. In Fig. 2a all three evaluate equally many images after the same rounds.

With `--cuda` all three keep their data and models on the GPU, and the times are wall-clock times.
"""

import argparse
import json
import statistics
import time
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import users_models as models
from pfl_loop import train_with_pfl
from plain_loop import TrainingJob, train_with_plain_loop
from threadpoolctl import threadpool_info, threadpool_limits

import airsum
from hil.experiments.configuration.experiment import BUNDLED_CONFIG_DIRECTORY, load_setup
from hil.experiments.sweep.plan import load_plan
from hil.experiments.sweep.trial import Trial
from hil.learning.data import load_data

EXPERIMENT = BUNDLED_CONFIG_DIRECTORY / "experiments" / "mirror.yaml"
BASELINES = train_with_plain_loop, train_with_pfl
PUBLISHED_CURVE_COUNT = 6
WARM_UP_ROUND_COUNT = 3
"""Not timed, because the first rounds select the mirror states."""


@cache
def create_cifar_like_data():
    """Return random data in CIFAR-10's shape, which takes as long to train on as the real images."""
    images, labels = torch.randn(50_000, 3, 32, 32), torch.arange(50_000) % 10
    return (images, labels), (images[:10], labels[:10])


def create_text_like_data(length):
    """Return random sequences of `length` characters out of 80, with a next character as each label."""
    tokens = torch.randint(80, (4000, length + 1), generator=torch.Generator().manual_seed(0))
    return (tokens[:, :-1], tokens[:, -1]), (tokens[:10, :-1], tokens[:10, -1])


class Row(NamedTuple):
    title: str
    overrides: dict
    round_count: int
    """The number of timed rounds."""
    target: float | str
    """The speed-up over the plain loop."""


IID = {"data.labels_per_device": None}
ONE_EPOCH = IID | {"training.local_epochs": 1}
FULL_BATCH = IID | {"training.local_steps": 1, "training.batch_size": "all"}
ROWS = {
    "mlp": Row("The paper's MLP", {}, 40, 5),
    "mlp-class": Row("The same as a class", {"model": models.Mlp}, 40, 5),
    "cnn": Row("The CNN as a class, with dropout", {"model": models.CnnWithDropout}, 6, 2.2),
    "mlp-epoch": Row(
        "The MLP, one local epoch",
        ONE_EPOCH | {"bench.devices": 100, "training.devices_per_round": 10, "training.batch_size": 50}, 10, 2,
    ),
    "logistic": Row(
        "Logistic regression, full batches", FULL_BATCH | {"model": "logistic", "bench.devices": 200}, 5, 3
    ),
    "cifar": Row(
        "pfl's CIFAR-10 CNN",
        ONE_EPOCH | {"model": models.CifarCnn, "data.name": create_cifar_like_data, "bench.devices": 1000}
        | {"training.devices_per_round": 5, "scheme.states": "random"}, 2, 1.15,
    ),
    "residual-mlp": Row("A residual MLP with layer norm", {"model": models.ResidualMlp}, 8, 1),
    "residual-cnn": Row("A residual CNN with batch norm", {"model": models.NormalizedCnn}, 4, 1),
    "lstm": Row("An LSTM", {"model": models.RowLstm}, 4, 1.5),
    "transformer": Row("A small transformer", {"model": models.RowTransformer}, 4, 2),
    "shakespeare": Row(
        "LEAF's Shakespeare LSTM",
        IID | {"model": models.ShakespeareLstm, "data.name": partial(create_text_like_data, 80), "bench.devices": 5},
        2, 1,
    ),
    "gpt": Row("A tiny GPT", IID | {"model": models.TinyGpt, "data.name": partial(create_text_like_data, 32)}, 4, 1),
    "branching": Row(
        "A wide MLP that branches on its data", {"model": models.WideAndBranching, "bench.devices": 5}, 4, 1
    ),
}  # fmt: skip
GPU_ROWS = {name: row._replace(round_count=2 * row.round_count, target="") for name, row in ROWS.items()} | {
    "cifar": Row("pfl's CIFAR-10 job", ROWS["cifar"].overrides | {"training.devices_per_round": 50}, 8, "4 times pfl"),
    "resnet": Row("ResNet-18", IID | {"model": "resnet18", "data.name": create_cifar_like_data}, 4, ""),
}
FIGURE_ROW_NAME = "fig2a"


def get_time_s():
    """Return the CPU time or, once CUDA is in use, the wall-clock time after synchronizing the GPU."""
    if not torch.cuda.is_initialized():
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def time_airsum_round(overrides, round_count):
    """Return the mean seconds per round, and the name of the trainer."""
    timestamps_s, round_settings = [], {"rounds": WARM_UP_ROUND_COUNT + round_count + 1, "evaluate_every": 10**6}
    result = airsum.run(
        EXPERIMENT, on_round=lambda *_: timestamps_s.append(get_time_s()), **overrides, **round_settings
    )
    # The last round includes evaluation, so it is excluded.
    return (timestamps_s[-2] - timestamps_s[WARM_UP_ROUND_COUNT - 1]) / round_count, result.summary["trainer"]["name"]


def time_baseline_round(train, job, round_count):
    timestamps_s = []
    train(job, round_count + 1, lambda *_: timestamps_s.append(get_time_s()))
    return (timestamps_s[-1] - timestamps_s[0]) / round_count


def time_rounds(overrides, round_count, repeat_count):
    job, times = TrainingJob.from_setup(load_setup(EXPERIMENT, overrides=overrides)), []
    for _ in range(repeat_count):
        airsum_s, trainer = time_airsum_round(overrides, round_count)
        times.append([airsum_s, *(time_baseline_round(train, job, max(2, round_count // 2)) for train in BASELINES)])
    return np.array(times), trainer


def time_figure_2a(overrides, seed_count):
    """Time the runs of the Fig. 2a sweep in this process: (seed_count, implementations)."""
    plan = load_plan(BUNDLED_CONFIG_DIRECTORY / "sweeps" / "mirror-fig2a.yaml", overrides | {"seeds": seed_count})
    data = plan.setups[0].experiment.data
    inputs, labels = load_data(data, 0, Path()).test.take(np.arange(data.test_samples))
    times = np.zeros((seed_count, 1 + len(BASELINES)))

    @torch.no_grad()
    def evaluate_model(accuracies, index, model):
        if accuracies[index - 1] is not None:
            float((model(inputs[0]).argmax(1) == labels).float().mean())

    for seed in range(seed_count):
        first_setup = plan.setups[0]
        job = TrainingJob.from_setup(
            replace(first_setup, experiment=first_setup.experiment.model_copy(update={"seed": seed}))
        )
        for point, setup in enumerate(plan.setups[:PUBLISHED_CURVE_COUNT]):
            start = time.process_time()
            outcome = Trial((point, seed), plan.manifest.points[point].labels, seed, setup, None, ()).run()
            times[seed, 0] += time.process_time() - start
            accuracies = json.loads(outcome.journal_line)["rounds"]["accuracy"]
            for column, train in enumerate(BASELINES, start=1):
                start = time.process_time()
                train(job, len(accuracies), partial(evaluate_model, accuracies))
                times[seed, column] += time.process_time() - start
    return times, "stacked"


def print_row(title, times, trainer, target):
    airsum_ms, plain_ms, pfl_ms = 1e3 * np.median(times, axis=0)
    plain_speedups, pfl_speedups = (times[:, 1:] / times[:, :1]).T
    ratio = f"{statistics.median(plain_speedups):.2f} ({plain_speedups.min():.2f} to {plain_speedups.max():.2f})"
    cells = (
        title,
        trainer,
        f"{airsum_ms:.1f}",
        f"{plain_ms:.1f}",
        f"{pfl_ms:.1f}",
        ratio,
        target,
        f"{np.median(pfl_speedups):.2f}",
    )
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the directory that contains MNIST/raw")
    parser.add_argument("rows", nargs="*", choices=[*(ROWS | GPU_ROWS), FIGURE_ROW_NAME], help="the default is all")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--cuda", action="store_true")
    arguments = parser.parse_args()
    rows = GPU_ROWS if arguments.cuda else ROWS
    available_names = list(rows) if arguments.cuda else [*rows, FIGURE_ROW_NAME]
    if unavailable_names := [name for name in arguments.rows if name not in available_names]:
        parser.error(f"row {unavailable_names[0]} runs only {'without' if arguments.cuda else 'with'} --cuda")
    torch.set_num_threads(1)
    threadpool_limits(1)
    data_overrides = {"data.root": str(arguments.data.resolve()), "data.download": False}
    print("BLAS kernels:", *{pool["architecture"] for pool in threadpool_info() if "architecture" in pool})
    print("| Job | Trainer | airsum, ms | Plain loop, ms | pfl, ms | Times the plain loop | Target | Times pfl |")
    print("|---" * 8 + "|")
    common_overrides = data_overrides | ({"training.device": "cuda"} if arguments.cuda else {})
    for name in arguments.rows or available_names:
        if name == FIGURE_ROW_NAME:
            print_row("One seed of Fig. 2a", *time_figure_2a(data_overrides, arguments.repeats), 6)
        else:
            title, overrides, round_count, target = rows[name]
            print_row(title, *time_rounds(common_overrides | overrides, round_count, arguments.repeats), target)


if __name__ == "__main__":
    main()
