"""The result types of `airsum doctor`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from hil.link import Level, Metrics
from hil.serialization import stored_keys, to_stored

FORMAT_VERSION = 1

CheckStatus = Literal["pass", "warn", "fail"]
Capability = Literal["iq", "real", "majority_vote", "none"]

CAPABILITY_DESCRIPTIONS: dict[Capability, str] = {
    "iq": "This bench can sum on I/Q (`packing: iq`), as well as on the real axis.",
    "real": "This bench can sum on the real axis (`packing: real`, the default), but not on I/Q.",
    "majority_vote": "This bench can do majority vote only (`kind: majority_vote`).",
    "none": "This bench cannot sum until the failures above are fixed.",
}

SNR_DEPENDENT_CHECKS = {"phase error", "mirror states", "trial sum"}
"""The checks that can fail on a healthy bench whose gains are too low."""


@stored_keys(check="check", status="status", summary="summary", remedy="remedy", values="values")
@dataclass(frozen=True)
class CheckResult:
    """The result of one check."""

    check: str
    status: CheckStatus
    summary: str
    remedy: str = ""
    values: Metrics = field(default_factory=dict)


ResultCallback = Callable[[CheckResult], None]


def create_failure_result(check: str, error: Exception) -> CheckResult:
    """Convert `error`, whose message has the form `summary; remedy`, to a failed result of `check`."""
    summary, _, remedy = str(error).partition("; ")
    return CheckResult(check, "fail", summary, remedy or "fix this error, then run `airsum doctor` again")


@dataclass
class Diagnosis:
    """The results of all checks, and the kind of aggregation that the bench supports."""

    level: Level | None = None
    """None if the bench did not open."""
    check_results: list[CheckResult] = field(default_factory=list)
    capability: Capability = "none"
    is_leakage_only: bool = False
    """Whether only the leakage was measured, which does not determine `capability`."""

    @property
    def suggested_gains_db(self) -> dict[str, float]:
        """The suggested gains of a Pluto bench by dotted key, such as `receiver.gain_db`."""
        gains_db: dict[str, float] = {}
        for result in self.check_results:
            gains_db |= result.values.get("gains_db", {})
        return gains_db

    @property
    def conclusion(self) -> str:
        """One or two sentences on what the bench can do."""
        if self.is_leakage_only:
            return "Only the leakage was measured. It bypasses the mirrors, and fills any fade that is deeper."
        failed_checks = {result.check for result in self.check_results if result.status == "fail"}
        if (
            self.capability in ("none", "majority_vote")
            and failed_checks <= SNR_DEPENDENT_CHECKS
            and any(result.values.get("needs_gain") for result in self.check_results)
        ):
            return "The signals are too weak at these gains. Apply the suggested ones (`--write FILE`), and run again."
        description = CAPABILITY_DESCRIPTIONS[self.capability]
        if self.capability != "none" and any(result.check == "gains" for result in self.check_results):
            return f"{description} It needs the suggested gains (`--write FILE`)."
        return description

    @property
    def status(self) -> CheckStatus:
        """The most severe status of any check."""
        statuses = {result.status for result in self.check_results}
        return "fail" if "fail" in statuses else "warn" if "warn" in statuses else "pass"

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "level": self.level,
            "status": self.status,
            "capability": None if self.is_leakage_only else self.capability,
            "checks": [to_stored(result) for result in self.check_results],
        }
