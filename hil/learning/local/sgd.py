"""The SGD update rule of both trainers. `torch.optim` would add two seconds of imports to every run."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from hil.arrays import Floats


@dataclass(frozen=True)
class SgdHyperparameters:
    learning_rate: float
    momentum: float = 0.0
    weight_decay: float = 0.0
    proximal_mu: float = 0.0
    """FedProx's mu: the coefficient of the proximal term around the round's initial weights."""


class SgdStepper:
    """Takes one round's SGD steps from `initial_weights`. The momentum buffers start at zero."""

    def __init__(self, sgd: SgdHyperparameters, initial_weights: Sequence[Tensor]) -> None:
        self._sgd, self._initial_weights = sgd, initial_weights
        self._velocities: dict[int, Tensor] = {}

    def step(self, weights: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
        """Subtract `learning_rate * direction` from `weights` in place.

        As in `torch.optim`, a parameter whose gradient is None is skipped, unless the proximal term gives it one.
        """
        stepped_weights, directions = [], []
        for index, (weight, gradient) in enumerate(zip(weights, gradients, strict=True)):
            if gradient is None and self._sgd.proximal_mu:
                gradient = torch.zeros_like(weight)
            if gradient is not None:
                stepped_weights.append(weight)
                directions.append(self.compute_direction(index, weight, gradient))
        if directions:  # A GPU updates all tensors in one kernel, as it does for `torch.optim`.
            torch._foreach_sub_(stepped_weights, directions, alpha=self._sgd.learning_rate)

    def compute_direction(self, index: int, weight: Tensor, gradient: Tensor) -> Tensor:
        """Return parameter `index`'s next `v = momentum v + gradient + weight_decay w + proximal_mu (w - w_0)`."""
        sgd = self._sgd
        if sgd.weight_decay or sgd.proximal_mu:
            gradient = gradient.add(weight, alpha=sgd.weight_decay + sgd.proximal_mu)
        if sgd.proximal_mu:
            gradient.sub_(self._initial_weights[index], alpha=sgd.proximal_mu)
        if sgd.momentum:
            if index in self._velocities:
                gradient = gradient.add(self._velocities[index], alpha=sgd.momentum)
            self._velocities[index] = gradient
        return gradient


@lru_cache(maxsize=4)
def unroll_sgd(sgd: SgdHyperparameters, step_count: int) -> Floats:
    """Return the coefficients of the weights as a linear combination of the initial weights and the gradients.

    The result is (step_count + 1, step_count + 1). Row t holds the coefficients after t steps: first that of the
    initial weights, then that of each step's gradient.
    """
    basis = torch.eye(step_count + 1, dtype=torch.float64)
    coefficients, stepper = basis[:1].repeat(step_count + 1, 1), SgdStepper(sgd, [basis[0]])
    for step in range(1, step_count + 1):
        stepper.step([coefficients[step].copy_(coefficients[step - 1])], [basis[step]])
    return coefficients.numpy()
