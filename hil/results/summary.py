"""The content of a run's `summary.json`."""

from dataclasses import dataclass, field
from typing import Any

from hil.results.rounds_log import RoundRecord
from hil.results.runs import COST_METRICS, FORMAT_VERSION
from hil.results.table import resolve_units
from hil.serialization import stored_keys


@stored_keys(latest_record="latest", accuracy="accuracy")
@dataclass(frozen=True)
class RunProgress:
    """The record of a run's latest round, and its latest test accuracy."""

    latest_record: RoundRecord = field(default_factory=lambda: {"round": 0})
    accuracy: float | None = None
    """The test accuracy when it was last measured."""

    def advance(self, record: RoundRecord) -> RunProgress:
        """Return the progress after the round of `record`."""
        return RunProgress(record, self.accuracy if record["accuracy"] is None else record["accuracy"])


def build_summary(
    progress: RunProgress, description: dict[str, Any], status: str, reason: str | None = None
) -> dict[str, Any]:
    """Return the content of `summary.json`, which includes the entries of `description`.

    `status` is `running`, `finished`, `stopped` or `diverged`. The last two have a `reason`.
    """
    latest_record = progress.latest_record
    return {
        "format_version": FORMAT_VERSION,
        "status": status,
        "reason": reason,
        "final_accuracy": progress.accuracy,
        "final_loss": latest_record.get("loss"),
        "rounds": latest_record["round"],
        **{key: latest_record.get(key, 0) for key in COST_METRICS},
        "elapsed_s": latest_record.get("elapsed_s", latest_record.get("air_time_s", 0)),
        **description,
        "metrics": resolve_units(description.get("metrics", {}), description.get("power_in_watts", False)),
    }
