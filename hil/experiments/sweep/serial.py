"""Executes a sweep's trials one at a time in this process, as radios and moving antennas require."""

import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from hil.experiments.configuration.experiment import Setup
from hil.experiments.sweep.trial import Trial
from hil.experiments.sweep.workers import Outcomes
from hil.link import Link
from hil.resource_errors import GpuError


def run_serially(trials: Iterator[Trial], prepare_seed: Callable[[int], None] | None = None) -> Outcomes:
    """Run `trials`, calling `prepare_seed` with the seed's index before each seed, while the radios are off.

    An interrupt closes the bench, which stops its transmitters.
    """
    for seed_index, seed_trials in itertools.groupby(trials, lambda trial: trial.index[1]):
        if prepare_seed:
            prepare_seed(seed_index)
        with ExitStack() as stack:
            shared_link = _SharedLink(stack)
            for trial in seed_trials:
                outcome = trial.run(shared_link.acquire_link)
                yield trial, outcome
                if outcome.resource_error_type is GpuError:  # Every later run in this process would fail too.
                    raise GpuError(outcome.error)


class _SharedLink:
    """Keeps radios open and locked between consecutive runs that have equal bench settings."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._current: tuple[Setup, Link] | None = None

    @contextmanager
    def acquire_link(self, setup: Setup) -> Iterator[Link]:
        """Yield a link for `setup`. An exception closes it, so that the next run starts with reopened radios."""
        if self._current is None or setup.bench.self_contained or setup.bench != self._current[0].bench:
            self._current = None
            self._stack.close()
            self._current = setup, self._stack.enter_context(setup.open_bench())
        try:
            yield self._current[1]
        except BaseException:
            self._current = None
            self._stack.__exit__(*sys.exc_info())
            raise
