"""Keeps a bench synchronized and sums random vectors on it, to feed the live page."""

import itertools
import math
import time
from collections.abc import Mapping

import numpy as np

from hil.aggregation.task import VectorTask
from hil.errors import InputError
from hil.experiments.configuration.experiment import load_setup
from hil.experiments.observers.page import open_page_observer
from hil.seeds import create_rng
from hil.settings import FileOrContent, Overrides
from hil.settings.overrides import validate_override_sections
from hil.updates import Dense

VECTOR_LENGTH = 20_000
MAX_VALUES = 2_000_000
"""The limit for the vectors of all devices together."""
SUM_INTERVAL_S = 0.5
SOUNDED_STATE_COUNT = 16


def watch_bench(
    bench: FileOrContent, *, overrides: Overrides | None = None, port: int = 0, duration_s: float | None = None
) -> None:
    """Serve the live page for `bench`.

    A link outage is retried indefinitely. Only a radio or a mirror board that stops responding raises an error.

    Args:
        bench: A path or a dict.
        overrides: May set `seed`, `scheme.*` and `bench.*`.
        port: The page's port. 0 selects a free one.
        duration_s: The time after which to return. None runs until interrupted.
    """
    if duration_s is not None and not duration_s > 0:
        raise InputError(f"duration: expected a positive number of seconds, not {duration_s:g}")
    validate_override_sections(overrides or {}, ("seed", "scheme", "bench"), "watch")
    setup = load_setup({"scheme": {"max_sounded_states": SOUNDED_STATE_COUNT}}, bench, overrides, "sum")
    title = "airsum watch" if isinstance(bench, Mapping) else f"airsum watch: {bench}"
    with open_page_observer(True, title, port) as observer, setup.open_bench(observer) as link:
        device_count = link.info.transmitters  # More devices would time-share them.
        weights, deadline = np.full(device_count, 1 / device_count), time.monotonic() + (duration_s or math.inf)
        for round_index in itertools.count(1):
            start_time = time.monotonic()
            shape = device_count, min(VECTOR_LENGTH, MAX_VALUES // device_count)
            rows = create_rng(setup.experiment.seed, "watch", round_index).standard_normal(shape, dtype=np.float32)
            updates = Dense(rows, np.arange(device_count))
            # A new scheme has no channel estimate, so every sum starts with a sounding that refreshes the page's gains.
            setup.create_round_loop(link).run_round(round_index, VectorTask(updates, weights), observer)
            if time.monotonic() >= deadline:
                return
            time.sleep(max(start_time + SUM_INTERVAL_S - time.monotonic(), 0))
