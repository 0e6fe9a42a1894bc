"""The interface between the round loop and the work that produces updates and consumes their mean."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from hil.aggregation.round_result import RoundResult
from hil.arrays import Floats, Ints
from hil.results.rounds_log import RoundRecord
from hil.updates import Updates


@dataclass(frozen=True)
class TaskReport:
    """A task's part of a round's record."""

    metrics: RoundRecord
    exact_bytes: int = 0
    """The size of the values that the task averages exactly, which count as side information."""
    progress: float = 0.0
    """The completed fraction of the task, if it has an end."""


class RoundTask(Protocol):
    """Federated training, or the averaging of given vectors."""

    def compute_updates(self, round_index: int, devices: Ints) -> tuple[Updates, Floats]:
        """Return the updates of those selected `devices` that have one, and their weights in the mean."""

    def apply_result(self, result: RoundResult) -> TaskReport:
        """Use the estimate, unless the round was skipped, and score it."""


@dataclass(frozen=True)
class VectorTask:
    """A `RoundTask` that averages given rows. Their senders are the caller's selection."""

    updates: Updates
    weights: Floats
    """Each row's weight in the mean: (sender_count,)."""
    score_result: Callable[[RoundResult], RoundRecord] = RoundResult.compute_nmse_metrics
    exact_bytes_per_device: int = 0
    """The size of the values that each used device contributes to an exact average."""

    def compute_updates(self, round_index: int, devices: Ints) -> tuple[Updates, Floats]:
        return self.updates, self.weights

    def apply_result(self, result: RoundResult) -> TaskReport:
        return TaskReport(self.score_result(result), len(result.used_devices) * self.exact_bytes_per_device)
