"""The loop trainer's optimizers: built-in SGD, or any `torch.optim` class. An instance lasts one device's round."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from hil.errors import InputError
from hil.learning.local.sgd import SgdHyperparameters, SgdStepper
from hil.learning.model.parameters import FlatParameters, as_real
from hil.learning.optimizer_settings import OPTIMIZER_CLASSES, PLAIN_SGD
from hil.learning.settings import TrainingSettings
from hil.learning.user_code import annotate_errors, resolve_object
from hil.settings.objects import get_display_name


class LocalOptimizer(Protocol):
    def minimize(self, compute_loss: Callable[[], Tensor]) -> None:
        """Take one step on the loss."""

    def descend(self, gradients: Sequence[Tensor]) -> None:
        """Take one step on the given gradients, one for each of `Parameters.tensors`."""


@dataclass(frozen=True)
class OptimizerClass:
    """A `torch.optim` class with all its arguments except the parameters and the learning rate."""

    constructor: type[torch.optim.Optimizer]
    arguments: dict[str, Any]


class SgdOptimizer:
    def __init__(self, parameters: FlatParameters, sgd: SgdHyperparameters, initial_weights: list[Tensor]) -> None:
        self._parameters, self._stepper = parameters, SgdStepper(sgd, initial_weights)

    def minimize(self, compute_loss: Callable[[], Tensor]) -> None:
        gradients = self._parameters.compute_gradients(compute_loss())
        self._stepper.step(self._parameters.tensors, gradients)

    def descend(self, gradients: Sequence[Tensor]) -> None:
        self._stepper.step(self._parameters.tensors, gradients)


class TorchOptimizer:
    """Uses the class as a plain PyTorch loop does, so it skips parameters without a gradient and gets sparse ones."""

    def __init__(
        self,
        parameters: FlatParameters,
        optimizer: OptimizerClass,
        sgd: SgdHyperparameters,
        initial_weights: list[Tensor],
    ) -> None:
        """Of `sgd`, only the learning rate and `proximal_mu` are used."""
        self._trainable, self._initial_weights, self._proximal_mu = (
            parameters.trainable,
            initial_weights,
            sgd.proximal_mu,
        )
        self._optimizer = optimizer.constructor(self._trainable, lr=sgd.learning_rate, **optimizer.arguments)  # type: ignore[call-arg]
        closure = inspect.signature(self._optimizer.step).parameters.get("closure")
        self._requires_closure = closure is not None and closure.default is closure.empty

    def minimize(self, compute_loss: Callable[[], Tensor]) -> None:
        def backpropagate() -> Any:
            self._optimizer.zero_grad()
            loss = compute_loss() + self._compute_proximal_term()
            torch.autograd.backward(loss, inputs=self._trainable)
            return loss

        if self._requires_closure:
            self._optimizer.step(backpropagate)
        else:
            backpropagate()
            self._optimizer.step()
        self._optimizer.zero_grad()

    def descend(self, gradients: Sequence[Tensor]) -> None:
        if self._requires_closure:
            raise InputError(
                f"training.optimizer: {get_display_name(self._optimizer)} evaluates "
                "the loss itself, so it cannot take the "
                "gradient that the algorithm passes to model.descend"
            )
        pairs = list(zip(self._trainable, gradients, strict=True))
        # The loss whose gradients are the given ones.
        self.minimize(lambda: _sum_tensors([as_real(parameter) * gradient for parameter, gradient in pairs]))

    def _compute_proximal_term(self) -> Tensor | float:
        if not self._proximal_mu:
            return 0.0
        pairs = zip(self._trainable, self._initial_weights, strict=True)
        return (
            self._proximal_mu
            / 2
            * _sum_tensors([(as_real(parameter) - initial).square() for parameter, initial in pairs])
        )


def _sum_tensors(tensors: list[Tensor]) -> Tensor:
    return torch.stack([tensor.sum() for tensor in tensors]).sum()


def load_optimizer_class(training: TrainingSettings, module_directory: Path) -> OptimizerClass | None:
    """Return the class that `training.optimizer` names, or None for plain SGD."""
    if training.optimizer == PLAIN_SGD:
        return None
    arguments = dict(training.optimizer)
    optimizer_kind = arguments.pop("kind")
    with annotate_errors("training.optimizer"):
        constructor = resolve_object(OPTIMIZER_CLASSES.get(optimizer_kind, optimizer_kind), module_directory)
        if not (isinstance(constructor, type) and issubclass(constructor, torch.optim.Optimizer)):
            raise InputError(f"{get_display_name(constructor)} is not a subclass of torch.optim.Optimizer")
    if training.momentum:
        arguments["momentum"] = training.momentum
    parameters = inspect.signature(constructor).parameters
    # A class without weight decay already has a weight decay of 0.
    if training.weight_decay or (training.weight_decay == 0 and "weight_decay" in parameters):
        arguments["weight_decay"] = training.weight_decay
    return OptimizerClass(constructor, arguments)
