"""The `Trainer` protocol, with its input and result types."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from hil.arrays import Floats, Ints
from hil.learning.algorithms.base import LocalModel
from hil.learning.batches import Cohort
from hil.learning.local.optimizers import OptimizerClass
from hil.learning.local.sgd import SgdHyperparameters
from hil.learning.model_batch import ModelBatch
from hil.learning.round_updates import UpdateSegment


@dataclass(frozen=True)
class TrainingJob:
    """The local training of one round, which starts from the weights of the learner's module."""

    cohorts: Sequence[Cohort]
    sgd: SgdHyperparameters
    local_step: Callable[[LocalModel, ModelBatch, int], None] | None = None
    """The algorithm's custom step, whose last argument is the sender's index. It requires the loop trainer."""
    downlink: Callable[[int], Tensor] | None = None
    """Returns the weights that a sender receives, if the downlink is noisy."""
    optimizer: OptimizerClass | None = None
    """Replaces `sgd`, except for its `learning_rate` and `proximal_mu`. It requires the loop trainer."""


@dataclass(frozen=True)
class GroupResult:
    """The results of local training for a group of senders."""

    senders: Ints
    segments: Sequence[UpdateSegment]
    """The trained minus the received weights, in the order of the parameters."""
    training_scores: Floats
    """Each sender's training accuracy or loss, with each batch scored before its step: (sender_count,)."""
    buffer_changes: Mapping[str, Tensor]
    """The change of each model buffer, by name: (sender_count, ...)."""


class Trainer(Protocol):
    name: str
    reason: str
    """The reason why this trainer was selected."""
    uses_rng: bool
    """Whether it may use the global random generators."""

    def train(self, job: TrainingJob) -> Iterator[GroupResult]:
        """Yield the results in sender order, one group at a time. The learner's module is left unchanged."""


def compute_buffer_change(buffer: Tensor, initial_buffer: Tensor) -> Tensor:
    """Return `buffer - initial_buffer` in float64. Equal entries give 0, including the infinities in a mask."""
    return torch.where(buffer == initial_buffer, 0, buffer.double() - initial_buffer.double())
