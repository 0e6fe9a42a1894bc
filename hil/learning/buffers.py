"""Averages the model buffers that local training changes, such as batch-norm statistics."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from hil.arrays import Floats
from hil.learning.model.learner import Learner


class BufferChanges:
    """Each sender's changes in one round. They are averaged exactly, since noise could make a variance negative."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._groups: list[tuple[slice, Mapping[str, Tensor]]] = []
        self._sender_count = 0
        self.byte_count = 0
        """The size of all senders' changed buffers, in their original dtypes."""

    def append(self, sender_count: int, changes: Mapping[str, Tensor]) -> None:
        """Add the next senders' `changes`, which are keyed by the buffer's name: (sender_count, ...)."""
        self._groups.append((slice(self._sender_count, self._sender_count + sender_count), changes))
        self._sender_count += sender_count
        self.byte_count += sender_count * sum(self._learner.get_buffer(name).nbytes for name in changes)

    def apply_mean(self, weights: Floats) -> None:
        """Add the weighted mean to the model's buffers, over the senders whose entry in `weights` is positive.

        The weights are normalized, so each buffer stays within the range of the senders' values.
        """
        if not self.byte_count:
            return
        total_weight = weights[weights > 0].sum()
        means: dict[str, Tensor] = {}
        for rows, changes in self._groups:
            indices = np.flatnonzero(weights[rows] > 0)
            normalized_weights = torch.from_numpy(weights[rows][indices] / total_weight)
            for name, values in changes.items():
                means[name] = means.get(name, 0) + values[torch.from_numpy(indices)].movedim(
                    0, -1
                ) @ normalized_weights.to(values)
        for name, mean in means.items():
            buffer = self._learner.get_buffer(name)
            buffer.copy_(buffer + (mean if buffer.is_floating_point() else mean.round()))
