"""The result of one round of aggregation, and its scores against the true updates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hil.aggregation.scores import NMSE_DB, PREDICTED_NMSE_DB, compute_nmse_metrics, score_weights
from hil.arrays import Floats, Ints
from hil.results.rounds_log import RoundRecord
from hil.schemes.base import Aggregate
from hil.updates import Updates


@dataclass(frozen=True)
class RoundResult:
    """Without transforms, `sent_updates` is `updates`, and `sent_aggregate` is `aggregate`."""

    round_index: int
    updates: Updates
    """The true rows before the transforms. They serve only for scoring."""
    weights: Floats
    """Each row's weight in the mean: (sender_count,)."""
    aggregate: Aggregate
    """The decoded estimate of the mean of `updates`. In a skipped round it is not decoded, and must not be used."""
    sent_updates: Updates
    """The rows after the transforms, which the scheme transmitted."""
    sent_aggregate: Aggregate
    """The scheme's estimate of the mean of `sent_updates`."""
    used_devices: Ints
    """The senders that have any weight in the estimate. It is empty in a skipped round."""
    instead_of_mean: str
    """The scheme's `instead_of_mean`."""
    broadcast_value_count: int = 0
    """The number of values that the transforms broadcast."""
    transform_scorers: Sequence[Callable[[], RoundRecord]] = ()

    def compute_nmse_metrics(self) -> RoundRecord:
        """Return the actual and the predicted NMSE of the scheme, and separately the errors of the transforms."""
        if not self.sent_updates.length:
            return dict.fromkeys((NMSE_DB, PREDICTED_NMSE_DB))
        scores: RoundRecord = dict(compute_nmse_metrics(self.sent_aggregate, self.sent_updates.mix(self.weights)))
        for score_transform in self.transform_scorers:
            scores |= score_transform()
        return scores

    def compute_scores(self) -> RoundRecord:
        """Return the NMSE metrics and, if the scheme estimates a mean, the fitted true weights, which cost more."""
        scores = self.compute_nmse_metrics()
        if self.instead_of_mean or not self.sent_updates.length:
            return scores
        return scores | score_weights(self.sent_aggregate, self.sent_updates, self.weights)
