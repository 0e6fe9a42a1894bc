"""Helpers that run rounds of a scheme on the symbol bench, without training."""

import numpy as np

from hil.bench.settings import load_bench
from hil.experiments.configuration.experiment import BUNDLED_CONFIG_DIRECTORY
from hil.schemes.registry import make_scheme
from hil.seeds import create_rng
from hil.updates import Dense
from sim_backend.symbol import SymbolLink

LENGTH = 20_000
ROWS = np.random.default_rng(0).standard_normal((20, LENGTH), dtype=np.float32)
PERFECT_CSI = {"channel_knowledge": "perfect"}


def open_bench(name="cell", seed=0, **overrides):
    return SymbolLink(load_bench(BUNDLED_CONFIG_DIRECTORY / "benches" / f"{name}.yaml", overrides), seed)


def run_rounds(link, scheme, round_indices, rows=ROWS, weights=None, senders=None):
    """Return the aggregates of `round_indices`.

    `scheme` is a scheme or its settings, and `senders` maps a round index to the devices that send.
    """
    scheme, results = make_scheme(scheme) if isinstance(scheme, dict) else scheme, []
    for round_index in round_indices:
        link.begin_round(round_index)
        devices = senders(round_index) if senders else np.arange(link.info.devices)
        round_weights = np.full(len(devices), 1 / len(devices)) if weights is None else weights
        results.append(
            scheme.aggregate(
                Dense(rows[: len(devices)], devices), round_weights, link, create_rng(0, "scheme", round_index)
            )
        )
    return results


def fit_relative_weights(result, rows=ROWS, weights=None):
    """Return each row's least-squares weight in the estimate, divided by its intended weight."""
    rows = rows[: len(result.arriving_weight)]
    return np.linalg.solve(rows @ rows.T, rows @ result.estimate) / (1 / len(rows) if weights is None else weights)


def compute_pilot_fraction(results):
    return 1 - sum(result.cost.payload_uses for result in results) / sum(result.cost.channel_uses for result in results)
