"""Test support: rounds of summation on the example waveform bench."""

import numpy as np

from hil.bench.settings import load_bench
from hil.experiments.configuration.experiment import BUNDLED_CONFIG_DIRECTORY
from hil.schemes.registry import make_scheme
from hil.seeds import create_rng
from hil.updates import Dense

BENCH_PATH = BUNDLED_CONFIG_DIRECTORY / "benches" / "waveform.yaml"


def load_waveform_bench(**overrides):
    return load_bench(BENCH_PATH, {"training_s": 0.01, "clock": "shared"} | overrides)


def generate_rows(device_count, length, seed=0):
    return np.random.default_rng(seed).standard_normal((device_count, length), dtype=np.float32)


def compute_nmse_db(actual, expected):
    return 10 * np.log10(np.sum(np.abs(actual - expected) ** 2) / np.sum(np.abs(expected) ** 2) + 1e-30)


class SumRunner:
    def __init__(self, link, **scheme_settings):
        self.link, self.scheme, self.round_index = link, make_scheme(scheme_settings, task="sum"), 0

    def begin_round(self):
        self.round_index += 1
        self.link.begin_round(self.round_index)

    def aggregate_rows(self, rows):
        """Aggregate `rows` in the current round, store the result in `aggregate`, and return its NMSE in dB."""
        row_count = len(rows)
        updates, rng = Dense(rows, np.arange(row_count)), create_rng(0, "scheme", self.round_index)
        self.aggregate = self.scheme.aggregate(updates, np.full(row_count, 1 / row_count), self.link, rng)
        self.nmse_db = compute_nmse_db(self.aggregate.estimate, rows.mean(axis=0))
        return self.nmse_db

    @property
    def nmse_estimate_error_db(self):
        """The error of `likely_nmse_db`. This also asserts that `estimated_nmse_db` is at most 3 dB too low."""
        assert self.aggregate.metrics["estimated_nmse_db"] >= self.nmse_db - 3
        return self.aggregate.metrics["likely_nmse_db"] - self.nmse_db

    def run_round(self, rows):
        self.begin_round()
        return self.aggregate_rows(rows)
