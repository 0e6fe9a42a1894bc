"""The jobs that `features.py` times. A job is the arguments of an `airsum` command, or a function."""

import shlex
from functools import partial
from pathlib import Path

import numpy as np
import torch
import yaml

import airsum
from hil import power
from hil.experiments.configuration.experiment import BUNDLED_CONFIG_DIRECTORY
from hil.schemes.registry import BUILT_IN_SCHEMES

PAPER, WAVEFORM, BROADBAND, PHASES_SWEEP = (
    shlex.quote(str(BUNDLED_CONFIG_DIRECTORY / name))
    for name in ("benches/paper.yaml", "benches/waveform.yaml", "benches/broadband.yaml", "sweeps/mse-phases.yaml")
)
ARRAY_SHAPES = {"small": (4, 1000), "model": (4, 100_000), "large": (20, 2_000_000), "crowd": (500, 20_000)}
WIDE_MODEL = """
from torch import nn

class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.scores = nn.Linear(784, 1300), nn.Linear(1300, 10)

    def forward(self, x):
        return self.scores(self.hidden(x.flatten(1)).relu())
"""
TRAINING_SWEEP = {"seeds": 6, "set": {"rounds": 10}, "grid": {"scheme": ["ideal", "mirror"]}}
WIDE_KEYS = {"model": "wide:Wide"}
CROWD_KEYS = {"model": "logistic", "bench.devices": 500}
PRIVACY = {"epsilon": 8, "clip_norm": 0.3}


def write_inputs():
    """Write the jobs' input files to the working directory."""
    rng = np.random.default_rng(0)
    for name, shape in ARRAY_SHAPES.items():
        np.save(f"{name}.npy", rng.standard_normal(shape, dtype=np.float32))
    Path("wide.py").write_text(WIDE_MODEL)
    Path("training.yaml").write_text(yaml.safe_dump(TRAINING_SWEEP))


def create_training_job(*key_groups, **keys):
    """Return a job of five rounds in memory, with the demo's settings except for the given keys."""
    return partial(
        airsum.run, rounds=5, **{key: value for group in (*key_groups, keys) for key, value in group.items()}
    )


def average_tensors(tensor_count, tensor_size, round_count, **keys):
    updates = [{str(index): torch.randn(tensor_size) for index in range(tensor_count)} for _ in range(10)]
    with airsum.connect(**keys) as air:
        for _ in range(round_count):
            air.mean(updates)


def add_integers(device_count, length):
    with airsum.connect(scheme="digital_sum", **{"bench.devices": device_count}) as air:
        air.sum(np.random.default_rng(0).poisson(40, (device_count, length)))


def solve_random_channel(solver, shape, *arguments):
    parts = np.random.default_rng(0).standard_normal((*shape, 2)) * 0.5**0.5
    solver(parts.view(complex)[..., 0], *arguments)


def load_tables(directory):
    result = airsum.load(directory)
    return result.table, result.dataset


COMMAND_JOBS = {
    "start-up": "--help",
    "init": "init templates",
    "keygen, 4 devices": "keygen few-keys --devices 4",
    "keygen, 500 devices": "keygen many-keys --devices 500",
    "run, 1 round": "run --out short --set rounds=1",
    "run, demo": "run --out demo",
    "run, CNN, 10 rounds": "run --out cnn --set model=cnn --set rounds=10",
    "run, a million parameters, 10 rounds": "run --out wide --set model=wide:Wide --set rounds=10",
    "run, 1,000 devices, 10 rounds": "run --out many --set bench.devices=1000 --set rounds=10",
    "report, demo": "report demo",
    "report, 1,000 devices": "report many",
    "report, two runs": "report demo short",
    "sweep, 180 sums": f"sweep {PHASES_SWEEP} --out few-errors --set seeds=10",
    "sweep, 1,800 sums": f"sweep {PHASES_SWEEP} --out errors",
    "sweep, 12 runs, 1 worker": "sweep training.yaml --out one-worker --workers 1",
    "sweep, 12 runs, 2 workers": "sweep training.yaml --out two-workers --workers 2",
    "report, 180 sums": "report few-errors",
    "report, 12 runs": "report one-worker",
    "sum, 4 x 1,000": f"sum small.npy --bench {PAPER} --out sum.npy",
    "sum, 20 x 2,000,000": f"sum large.npy --bench {PAPER} --out sum.npy",
    "sum, 500 x 20,000": f"sum crowd.npy --bench {PAPER} --out sum.npy --set bench.devices=500",
    "sum, 20 x 2,000,000, subcarriers": f"sum large.npy --bench {BROADBAND} --out sum.npy",
    **{
        f"sum, 4 x 100,000, {kind}, {name}": f"sum model.npy --bench {bench} --out sum.npy --set scheme.kind={kind}"
        for name, bench in (("symbol", PAPER), ("waveform", WAVEFORM))
        for kind in BUILT_IN_SCHEMES
    },
    "sum, 4 x 100,000, recorded": f"sum model.npy --bench {WAVEFORM} --out sum.npy --record recording",
    "replay, 4 x 100,000": "replay recording --out replayed.npy",
    "survey, 256 states x 32 placements": f"survey --bench {PAPER} --out room.nc",
    "survey, 16 states x 300 placements": f"survey --bench {PAPER} --out long.nc --sample 16 --placements 300",
    "survey, waveform, 16 states x 2 placements": f"survey --bench {WAVEFORM} --out air.nc --placements 2",
    "independence, 256 states x 32 placements": "independence room.nc",
    "independence, 16 states x 300 placements": "independence long.nc",
    "doctor, waveform": f"doctor --bench {WAVEFORM}",
    "scan, waveform, 4 MHz": f"scan --bench {WAVEFORM} --from 913e6 --to 917e6",
}
FUNCTION_JOBS = {
    **{
        f"5 rounds, {feature}, {size}": create_training_job(size_keys, feature_keys)
        for size, size_keys in (("MLP", {}), ("a million parameters", WIDE_KEYS), ("500 devices", CROWD_KEYS))
        for feature, feature_keys in {
            "default": {},
            **{kind: {"compression": kind} for kind in ("auto", "sketch", "low_rank", "random_k")},
            "top_k, noma": {"compression": "top_k", "scheme": "noma"},
            "privacy, receiver noise": {"privacy": PRIVACY},
            "privacy, device noise": {"privacy": PRIVACY | {"noise": "device"}},
            "digital_sum": {"scheme": "digital_sum"},
            "256 subcarriers": {"bench.subcarriers": 256},
            "Doppler": {"bench.doppler_hz": 5},
            "4 antennas": {"bench.antennas": 4},
            "best_channel": {"training.scheduler": "best_channel", "training.devices_per_round": 10},
        }.items()
    },
    "air.mean, 1 x 100 values, 200 rounds": partial(average_tensors, 1, 100, 200),
    "air.mean, 300 x 1,000 values, 10 rounds": partial(average_tensors, 300, 1000, 10),
    "air.mean, 4 x 500,000 values, 3 rounds": partial(average_tensors, 4, 500_000, 3),
    "air.sum, integers, 20 x 5,000": partial(add_integers, 20, 5000),
    "air.sum, integers, 200 x 50,000": partial(add_integers, 200, 50_000),
    "load, demo": partial(load_tables, "demo"),
    "load, 1,000 devices": partial(load_tables, "many"),
    "load, 180 sums": partial(load_tables, "few-errors"),
    **{
        f"{solver.__name__}, {' x '.join(f'{size:,}' for size in shape)}": partial(
            solve_random_channel, solver, shape, *arguments
        )
        for solver, shapes, arguments in (
            (power.optimal_plan, ((20, 2), (5000, 32)), ()),
            (power.select_states, ((20, 256), (1000, 1024)), (4,)),
            (power.subcarrier_plan, ((20, 64), (200, 2048)), ()),
            (power.beam_plan, ((20, 1, 4), (200, 2, 16)), ()),
        )
        for shape in shapes
    },
}
JOBS = COMMAND_JOBS | FUNCTION_JOBS
PREREQUISITES = {
    "report, demo": ["run, demo"],
    "report, 1,000 devices": ["run, 1,000 devices, 10 rounds"],
    "report, two runs": ["run, demo", "run, 1 round"],
    "report, 180 sums": ["sweep, 180 sums"],
    "report, 12 runs": ["sweep, 12 runs, 1 worker"],
    "replay, 4 x 100,000": ["sum, 4 x 100,000, recorded"],
    "independence, 256 states x 32 placements": ["survey, 256 states x 32 placements"],
    "independence, 16 states x 300 placements": ["survey, 16 states x 300 placements"],
    "load, demo": ["run, demo"],
    "load, 1,000 devices": ["run, 1,000 devices, 10 rounds"],
    "load, 180 sums": ["sweep, 180 sums"],
}
"""The titles of the jobs whose output a job reads."""
