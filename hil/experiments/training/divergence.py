"""Detects from the test loss whether training has diverged.

Only the final model is assessed, so a run that recovers from a spike of any height is not reported. A divergence
that overflows ends the run earlier, at the first update that is not finite.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from hil.errors import DivergenceError
from hil.serialization import stored_keys

MAX_LOSS_RATIO = 100.0
"""The limit of the final loss divided by an untrained model's. Overfitting and channel noise give up to about 10."""
MAX_CLASSIFIER_LOSS_RATIO = 1e4
"""The limit for a classifier that has gained accuracy: large weights raise its loss, but keep its predictions."""
MIN_ACCURACY_GAIN = 0.1
"""The increase in test accuracy from which `MAX_CLASSIFIER_LOSS_RATIO` applies. It is a design choice."""


@stored_keys(accuracy="accuracy", loss="loss")
@dataclass(frozen=True)
class ModelScore:
    """A model's result on the test samples."""

    accuracy: float | None
    loss: float


def check_final_score(
    final: ModelScore, initial: ModelScore, compute_zero_output_loss: Callable[[], float], round_count: int
) -> None:
    """Raise `DivergenceError` if the final loss is not finite, or is far above the loss of an untrained model.

    The reference is the larger magnitude of the initial loss and of the loss of an all-zero output. The first has
    the scale of the model's outputs and the second that of the targets, so the test has no absolute threshold, and a
    pretrained model with a loss near zero raises no false alarm.

    Args:
        final: The score after the last round.
        initial: The score before the first round.
        compute_zero_output_loss: Called only if the initial loss alone does not rule out divergence.
        round_count: The number of completed rounds, for the message.
    """
    if math.isfinite(final.loss):
        accuracy_gain = (final.accuracy or 0) - (initial.accuracy or 0)
        max_ratio = MAX_CLASSIFIER_LOSS_RATIO if accuracy_gain >= MIN_ACCURACY_GAIN else MAX_LOSS_RATIO
        if final.loss <= max_ratio * abs(initial.loss) < math.inf:
            return
        reference = max(map(abs, filter(math.isfinite, (initial.loss, compute_zero_output_loss()))), default=0)
        if not reference or final.loss <= max_ratio * reference:
            return
    advice = "lower training.learning_rate, or scale the inputs"
    if not math.isfinite(initial.loss):
        advice = "check training.loss and the test data"
    raise DivergenceError(
        f"training diverged: the test loss went from {initial.loss:.3g} before round 1 "
        f"to {final.loss:.3g} after round {round_count}; {advice}"
    )
