"""Variants of federated averaging that change local training."""

from typing import ClassVar

from pydantic import Field

from hil.learning.algorithms.base import Algorithm


class FedSgd(Algorithm):
    """Each device takes one step along the gradient of all its samples."""

    full_batch: ClassVar[bool] = True


class FedProx(Algorithm):
    """Adds the proximal term mu/2 |w - w_shared|^2 to the local loss."""

    mu: float = Field(0.01, ge=0)

    @property
    def pull(self) -> float:
        return self.mu
