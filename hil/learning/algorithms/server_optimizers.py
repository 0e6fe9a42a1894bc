"""Algorithms whose server treats the mean update d as a step of an optimizer."""

from typing import TYPE_CHECKING

from pydantic import Field

from hil.learning.algorithms.base import Algorithm, Server

if TYPE_CHECKING:
    from torch import Tensor


class FedAvgM(Algorithm):
    """v <- momentum v + d, and the step is v."""

    momentum: float = Field(0.9, ge=0, lt=1)

    def server_step(self, mean: Tensor, server: Server) -> Tensor:
        velocity: Tensor = server.memory["velocity"]
        return velocity.mul_(self.momentum).add_(mean)


class FedAdam(Algorithm):
    """m <- beta1 m + (1 - beta1) d and v <- beta2 v + (1 - beta2) d^2, both from zero.

    The step is learning_rate m / (sqrt(v) + tau).
    """

    learning_rate: float = Field(0.01, gt=0)
    beta1: float = Field(0.9, ge=0, lt=1)
    beta2: float = Field(0.99, ge=0, lt=1)
    tau: float = Field(1e-3, gt=0)

    def server_step(self, mean: Tensor, server: Server) -> Tensor:
        first_moment: Tensor = server.memory["first_moment"].lerp_(mean, 1 - self.beta1)
        second_moment: Tensor = server.memory["second_moment"].lerp_(mean.square(), 1 - self.beta2)
        return self.learning_rate * first_moment / (second_moment.sqrt() + self.tau)
