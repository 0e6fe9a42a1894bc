"""Keeps everything but the noisy sum out of the server's side of a private training run."""

from dataclasses import replace

import numpy as np

from hil.errors import InputError
from hil.learning.federation import Contribution, Federation
from hil.learning.private_buffers import reject_buffer_changes, reject_running_statistics
from hil.learning.settings import TrainingSettings


def prepare_federation(federation: Federation, training: TrainingSettings) -> None:
    """Give all devices equal weight, or raise `InputError` if the model or the algorithm needs unprotected values."""
    reject_running_statistics(federation.model)
    if training.local_epochs and federation.algorithm.overrides("message"):
        raise InputError(
            "privacy: this training.algorithm may use the mean number of steps, which with training.local_epochs "
            "discloses the devices' sample counts; use training.local_steps"
        )
    federation.hides_sample_counts = True


def hide_statistics(contribution: Contribution, clip_norm: float) -> Contribution:
    """Return `contribution` with the public bound in place of each message's mean square. Call it before any burst."""
    reject_buffer_changes(contribution.buffer_byte_count)
    mean_square = clip_norm**2 / contribution.updates.length
    return replace(contribution, reported_mean_squares=np.full(len(contribution.weights), mean_square))
