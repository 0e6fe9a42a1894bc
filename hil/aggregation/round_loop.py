"""The round loop of training runs, sweeps, sums, `watch` and `connect`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from hil.aggregation.energy import EnergyLedger
from hil.aggregation.observer import NULL_OBSERVER, CompletedRound, RoundObserver
from hil.aggregation.pipeline import AggregationPipeline
from hil.aggregation.round_result import RoundResult
from hil.aggregation.scores import WEIGHT_UNIT
from hil.aggregation.selection import DeviceSelector
from hil.aggregation.task import RoundTask, TaskReport
from hil.aggregation.telemetry import Telemetry
from hil.aggregation.timing import ComputeTiming
from hil.arrays import Ints
from hil.errors import AirsumError, BenchError
from hil.link import Cost, Link, State, advance_time
from hil.metrics import SENDER, Metric
from hil.results.rounds_log import RoundRecord
from hil.serialization import from_stored, to_stored

if TYPE_CHECKING:  # It imports SciPy.
    from hil.aggregation.privacy.mechanism import PrivacyMechanism

ROUND = Metric("round")
CHANNEL_USES = Metric("channel_uses")
AIR_TIME_S = Metric("air_time_s")
ELAPSED_S = Metric("elapsed_s", label="Elapsed time")
ENERGY = Metric("energy")
RESENDS = Metric("resends")
PARTICIPANTS = Metric("participants")
SENDERS = Metric("senders", ("senders.entry",))
ARRIVING_WEIGHT = Metric("arriving_weight", (SENDER,), WEIGHT_UNIT)
SIDE_INFORMATION_BYTES = Metric("side_information_bytes", unit="bytes", label="Side information")
FAULT = Metric("fault")
SKIPPED = Metric("skipped")


class RoundLoop:
    """Runs rounds on one link, and accumulates their cost."""

    def __init__(
        self,
        link: Link,
        pipeline: AggregationPipeline,
        selector: DeviceSelector,
        max_skipped_rounds: int,
        privacy: PrivacyMechanism | None = None,
        timing: ComputeTiming | None = None,
    ) -> None:
        self.pipeline = pipeline
        """It may be replaced between rounds, for updates of another structure."""
        self.privacy = privacy
        """Every pipeline of this loop must be created with it."""
        self.total_cost = Cost()
        self.telemetry: Telemetry | None = None
        """If set, its metrics are added to each record."""
        self._link, self._selector, self._max_skipped_rounds = link, selector, max_skipped_rounds
        self._skipped_round_faults: list[str | None] = []
        self._timing, self._total_wait_s = timing, 0.0
        self._energy_ledger = EnergyLedger(link.info.devices)

    @property
    def elapsed_s(self) -> float:
        """The air time, plus the time for which the server has waited for devices to train."""
        return self.total_cost.air_time_s + self._total_wait_s

    def run_round(self, round_index: int, task: RoundTask, observer: RoundObserver = NULL_OBSERVER) -> CompletedRound:
        """Select devices, compute their updates, estimate the mean, apply it, and commit the used devices' states.

        Args:
            round_index: The round, counted from 1. It keys the random streams.
            task: Produces the updates and consumes the estimate.
            observer: Is notified last, when all state is that of the completed round.

        Raises:
            BenchError: If the previous `max_skipped_rounds` rounds were all skipped.
            InputError: If the privacy budget is exhausted.
        """
        self._check_progress()
        if self.privacy:
            self.privacy.check_budget()
        with _annotate_errors(round_index):
            self._link.begin_round(round_index)
            link = self._energy_ledger.create_meter(self._link)
            self._selector.observe_energy(self._energy_ledger.total_energy)
            selection = self._selector.select_devices(round_index, link)
        self.total_cost += selection.cost
        updates, weights = task.compute_updates(round_index, self._wait_for_devices(round_index, selection.devices))
        if self.privacy:
            self.privacy.charge_round(updates.senders)
        with _annotate_errors(round_index):
            result = self.pipeline.estimate_mean(round_index, updates, weights, link)
        aggregate = result.aggregate
        self.total_cost += aggregate.cost
        energy_metrics = self._energy_ledger.record_round(link, updates.senders, selection.cost, aggregate)
        self._skipped_round_faults = [*self._skipped_round_faults, aggregate.fault] if aggregate.skipped else []
        if self.privacy and not aggregate.skipped:
            self.privacy.ledger.count_round(updates.senders)
        report = task.apply_result(result)
        self.pipeline.commit_round(result.used_devices)
        self._selector.observe_round(result)
        completed = CompletedRound(result, self._create_record(result, report, energy_metrics), report.progress)
        observer.observe_round(completed)
        return completed

    def get_state(self) -> State:
        state = {"spent": to_stored(self.total_cost), **self.pipeline.get_state(), "link": self._link.state()}
        state |= {"waited_s": self._total_wait_s, "device_energy": self._energy_ledger.get_state()}
        if self.telemetry:
            state["telemetry"] = self.telemetry.get_state()
        if self.privacy:
            state["privacy"] = self.privacy.ledger.get_state()
        return state | ({"selector": selector_state} if (selector_state := self._selector.get_state()) else {})

    def restore(self, state: State) -> None:
        if self.privacy:
            self.privacy.restore(state)
        self.total_cost = from_stored(Cost, state["spent"])
        self.pipeline.restore(state)
        self._link.restore(state["link"])
        if self.telemetry and "telemetry" in state:
            self.telemetry.restore(state["telemetry"])
        self._total_wait_s = state.get("waited_s", 0.0)
        if "device_energy" in state:
            self._energy_ledger.restore(state["device_energy"])
        if "selector" in state:
            self._selector.restore(state["selector"])

    def _wait_for_devices(self, round_index: int, devices: Ints) -> Ints:
        """Let the time for local training pass, and return those of `devices` that meet the deadline."""
        if self._timing is None:
            return devices
        timely_devices, wait_s = self._timing.wait_for_devices(round_index, devices)
        self._total_wait_s += wait_s
        advance_time(self._link, wait_s)
        return timely_devices

    def _check_progress(self) -> None:
        if len(faults := self._skipped_round_faults) >= self._max_skipped_rounds:
            self._skipped_round_faults = []  # The caller may retry after it has fixed the fault.
            raise BenchError(
                f"no progress: the last {len(faults)} rounds were all skipped (max_skipped_rounds), "
                f"the latest because {faults[-1] or 'the scheme set skipped=True'}"
            )

    def _create_record(self, result: RoundResult, report: TaskReport, energy_metrics: RoundRecord) -> RoundRecord:
        """Return the cumulative costs, then the task's metrics, then those of the scheme and the transforms."""
        aggregate, senders = result.aggregate, result.updates.senders
        arriving_weight = aggregate.arriving_weight
        record: RoundRecord = {
            ROUND: result.round_index,
            CHANNEL_USES: self.total_cost.channel_uses,
            AIR_TIME_S: self.total_cost.air_time_s,
            ELAPSED_S: self.elapsed_s,
            ENERGY: self.total_cost.energy,
            RESENDS: aggregate.cost.resends,
            PARTICIPANTS: aggregate.participants,
            **report.metrics,
            SENDERS: senders if len(senders) < self._link.info.devices else None,
            ARRIVING_WEIGHT: None if arriving_weight is None else np.round(arriving_weight, 4),
            SIDE_INFORMATION_BYTES: aggregate.side_information_bytes + report.exact_bytes,
        }
        if self.telemetry:
            record |= self.telemetry.read_metrics()
        if aggregate.fault or aggregate.skipped:
            record |= {FAULT: aggregate.fault, SKIPPED: int(aggregate.skipped)}
        if duplicate_names := record.keys() & aggregate.metrics.keys():
            raise AirsumError(
                f"the scheme's metric {min(duplicate_names)} has a name that airsum already uses; rename it"
            )
        record |= energy_metrics | aggregate.metrics
        return self.privacy.annotate_record(record) if self.privacy else record


@contextmanager
def _annotate_errors(round_index: int) -> Iterator[None]:
    try:
        yield
    except AirsumError as error:
        error.args = (f"round {round_index}: {error}",)
        raise
