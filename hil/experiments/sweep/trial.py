"""One run of a sweep, which executes in memory in any process."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from hil.aggregation.round_result import RoundResult
from hil.aggregation.scores import compute_mse
from hil.aggregation.task import VectorTask
from hil.errors import DivergenceError, InputError, describe_failure
from hil.experiments.configuration.experiment import Setup
from hil.experiments.configuration.fingerprints.comparison import Fingerprints, check_worker_code
from hil.experiments.sweep.fade_depths import measure_fade_depths
from hil.link import Link
from hil.metrics import Metric
from hil.resource_errors import ResourceError, find_resource_error
from hil.results.files import get_utc_timestamp, to_json_value
from hil.results.rounds_log import RoundRecord
from hil.results.sweep.journal import JournalEntry
from hil.results.sweep.layout import Label, RunStatus
from hil.results.table import collect_declarations, transpose_records
from hil.seeds import create_rng
from hil.settings.imports import allow_imports_from
from hil.shutdown import preload_library
from hil.updates import Dense

MSE = Metric("mse")
PREDICTED_MSE = Metric("predicted_mse")
DIVERGED = Metric("diverged")
"""1 in every round of a run that diverged, which marks its rows in the tables."""


@dataclass(frozen=True)
class Outcome:
    """The result that a worker returns for a trial."""

    journal_line: bytes
    """The run's line in the journal."""
    status: RunStatus
    error: str | None = None
    """The error message, if the run failed."""
    is_rejected: bool = False
    """Whether the run raised `InputError` before it completed a round."""
    resource_error_type: type[ResourceError] | None = None
    """The type of the error, if the run ran out of memory or its GPU failed."""


@dataclass(frozen=True)
class Trial:
    """The picklable description of one run: a grid point and a seed."""

    index: tuple[int, int]
    """(point_index, seed_index)."""
    labels: dict[str, Label]
    seed: int
    setup: Setup
    length: int | None
    """The length of the vectors to add, or None to train."""
    module_directories: tuple[Path, ...]
    """Additional directories to search for user modules. A worker can have another working directory."""
    fingerprints: Fingerprints = field(default_factory=dict)
    measures_fade_depths: bool = False

    def run(self, open_link: Callable[[Setup], AbstractContextManager[Link]] = Setup.open_bench) -> Outcome:
        """Execute the run on the link from `open_link`. An exception is returned as a failed outcome, not raised."""
        setup = replace(self.setup, experiment=self.setup.experiment.model_copy(update={"seed": self.seed}))
        records: list[RoundRecord] = []
        metadata: dict[str, Any] = {}
        divergence = None
        try:
            with allow_imports_from(*self.module_directories), open_link(setup) as link:
                check_worker_code(self.fingerprints, setup)
                fade_depths = _measure_before_run(setup, link) if self.measures_fade_depths else {}
                metadata["started_at"] = get_utc_timestamp()
                try:
                    records.extend(
                        _run_sums(setup, link, self.length) if self.length else _run_training(setup, link, metadata)
                    )
                except DivergenceError as error:
                    divergence = str(error)
                    records = [record | {DIVERGED: 1} for record in records]
            if fade_depths:
                records = [record | fade_depths for record in records]
            info, columns = link.info, transpose_records(records) or {"round": ()}
            metadata |= {"level": info.level, "max_power": info.max_power, "power_in_watts": info.power_in_watts}
            if setup.uses_radios:
                metadata["link"] = dict(info.details)
            metadata = to_json_value(metadata) | {"metrics": collect_declarations(columns)}
            entry = JournalEntry(self.labels, self.seed, divergence, metadata, columns, divergence is not None)
            return Outcome(entry.to_line(), entry.status)
        except (Exception, SystemExit) as error:  # A user's own code may raise anything.
            if resource_error := find_resource_error(error):
                return replace(self.create_failure(str(resource_error)), resource_error_type=type(resource_error))
            return self.create_failure(
                describe_failure(error), is_rejected=isinstance(error, InputError) and not records
            )

    def create_failure(self, error: str, *, is_rejected: bool = False) -> Outcome:
        return Outcome(JournalEntry(self.labels, self.seed, error).to_line(), "failed", error, is_rejected)


def _measure_before_run(setup: Setup, link: Link) -> RoundRecord:
    """Return the fade depths. A simulation is measured in a second instance, which leaves the run unchanged."""
    with setup.open_bench() if setup.bench.self_contained else nullcontext(link) as measured_link:
        return _copy_record(measure_fade_depths(measured_link))


def _run_training(setup: Setup, link: Link, metadata: dict[str, Any]) -> Iterator[RoundRecord]:
    preload_library("torch")  # Sums do not need it.
    from hil.experiments.training.loop import TrainingLoop

    training_loop = TrainingLoop(setup, link)
    metadata["data_fingerprint"] = training_loop.data_fingerprint
    while not training_loop.is_finished:
        yield _copy_record(training_loop.run_round())
    training_loop.check_divergence()


def _run_sums(setup: Setup, link: Link, length: int) -> Iterator[RoundRecord]:
    """Yield a record per round, each summing new rows of zero mean and unit variance. `mse` is that of the sum."""
    round_loop, seed, device_count = setup.create_round_loop(link), setup.experiment.seed, link.info.devices
    weights = np.full(device_count, 1 / device_count)
    for round_index in range(1, setup.experiment.round_limit + 1):
        rows = create_rng(seed, "vectors", round_index).standard_normal((device_count, length), dtype=np.float32)
        rows -= rows.mean(axis=1, keepdims=True)
        rows /= rows.std(axis=1, keepdims=True)
        task = VectorTask(Dense(rows, np.arange(device_count)), weights, _score_sum)
        yield _copy_record(round_loop.run_round(round_index, task).record)


def _score_sum(result: RoundResult) -> RoundRecord:
    """Return the scheme's actual and predicted MSE, scaled from the mean to the sum, and the round's other scores."""
    aggregate, power_scale = result.sent_aggregate, len(result.weights) ** 2
    return {
        MSE: power_scale * compute_mse(aggregate, result.sent_updates.mix(result.weights)),
        PREDICTED_MSE: aggregate.predicted_error and power_scale * aggregate.predicted_error,
        **result.compute_scores(),
    }


def _copy_record(record: RoundRecord) -> RoundRecord:
    """Copy the values, because a scheme may modify its arrays in the next round. `Metric` keys keep their type."""
    return {name: to_json_value(value) for name, value in record.items()}
