"""The retry policy that all schemes share within a round.

`send_with_retries` repeats a burst that arrived with a fault, and keeps the best attempt. `despite_outages` restarts a
round whose set of transmitters changed, which invalidates its earlier attempts. Neither retries after any other
`LinkDownError`, since the link raises that only when its own retries have failed.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from hil.link import Cost, LinkDownError, Metrics, TransmitterLostError
from hil.schemes.base import Aggregate
from hil.schemes.quality.burst_quality import BurstQuality
from hil.schemes.quality.nmse_bound import create_nmse_metrics
from hil.updates import UpdateShape

MAX_ATTEMPT_COUNT = 5


@dataclass(frozen=True)
class Attempt[T]:
    """One attempt to deliver a round's updates."""

    result: T
    """The data from which the scheme computes its estimate if this attempt is selected."""
    cost: Cost
    """The cost of this attempt alone: its soundings and bursts, and `resends` if it repeats an earlier one."""
    quality: BurstQuality


@dataclass(frozen=True)
class TransmissionOutcome[T]:
    """The selected attempt. A scheme copies every field except `result` to its `Aggregate`."""

    result: T
    cost: Cost
    """The cost of all attempts."""
    fault: str | None
    skipped: bool
    metrics: Metrics


def send_with_retries[T](
    attempts: Iterable[Attempt[T]], max_attempt_count: int = MAX_ATTEMPT_COUNT
) -> TransmissionOutcome[T]:
    """Consume attempts until one has no fault or a persistent one, and return the best.

    Args:
        attempts: A generator that transmits when it is advanced, so its code after a `yield` runs only if that attempt
            had a fault. It yields at least once, and ends early if another attempt cannot succeed.
        max_attempt_count: The maximum number of attempts.

    Raises:
        LinkDownError: The first attempt failed, or the link lost a transmitter. Its `cost` covers all attempts.
    """
    cost, best_attempt, attempt_count = Cost(), None, 0
    try:
        for attempt_count, attempt in enumerate(islice(attempts, max_attempt_count), 1):  # noqa: B007 - used after the loop.
            cost += attempt.cost
            best_attempt, rejected_attempt = (
                (attempt, best_attempt)
                if best_attempt is None or attempt.quality.sort_key <= best_attempt.quality.sort_key
                else (best_attempt, attempt)
            )
            if rejected_attempt:
                rejected_attempt.quality.discard("another attempt of the round was better")
            if attempt.quality.fault is None or attempt.quality.is_persistent:
                break
    except LinkDownError as error:
        cost += error.cost
        if best_attempt is None or isinstance(error, TransmitterLostError):
            error.cost = cost
            raise
    assert best_attempt is not None
    quality = best_attempt.quality
    fault, skipped = quality.fault, quality.fault is not None and not quality.is_usable
    if fault and attempt_count > 1:
        fault = f"after {attempt_count} attempts, {fault}"
    if fault and skipped:
        quality.discard(fault)
    return TransmissionOutcome(best_attempt.result, cost, fault, skipped, quality.metrics)


def despite_outages(
    aggregate: Callable[[], Aggregate], updates: UpdateShape, sound_next: Callable[[], None] = lambda: None
) -> Aggregate:
    """Run a round, restart it whenever the link loses a transmitter, and skip it if the link is down.

    Args:
        aggregate: Runs the round once.
        updates: The round's `Updates` or its `Uplink`, which give the shapes of a skipped result.
        sound_next: Forces one sounding. It is needed by a scheme that does not begin every round with a sounding.
    """
    cost = Cost()
    for _ in range(MAX_ATTEMPT_COUNT):
        try:
            result = aggregate()
            return replace(result, cost=result.cost + cost)
        except LinkDownError as error:
            cost, fault = cost + error.cost, str(error)
            sound_next()
            if not isinstance(error, TransmitterLostError):
                break
    return Aggregate(
        estimate=np.zeros(updates.length, dtype=np.float32),
        cost=cost,
        participants=0,
        metrics=create_nmse_metrics(1.0, 1.0),  # The estimate is zero, so its error is the whole sum.
        arriving_weight=np.zeros(len(updates.senders)),
        fault=fault,
        skipped=True,
    )
