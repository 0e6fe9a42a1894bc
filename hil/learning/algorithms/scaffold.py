"""SCAFFOLD: control variates correct each local gradient for the drift towards the device's own data."""

import math
from typing import TYPE_CHECKING, Any, ClassVar

from hil.learning.algorithms.base import Algorithm, Device, LocalModel, Server

if TYPE_CHECKING:
    from torch import Tensor

    from hil.learning.model_batch import ModelBatch

MIN_DECAY = 1e-6
"""Keeps the logarithm of the decay factor finite."""


class Scaffold(Algorithm):
    """Device i steps along g + c - c_i. After K steps of size eta, c_i changes by -c - update / (K eta).

    Accumulating the received changes of c_i would make the error of c a random walk. So the server multiplies c by a
    `decay` factor in each round, and each sender compensates for the decay of its term. With h_i the product of c_i
    and all decay factors since the device last sent, c stays the weighted mean of all h_i, and its errors decay too.

    The message has two halves, so both directions cost twice what FedAvg does:

    - `update + K eta (c - c_i + h_i)`. The server subtracts `K eta decay c`, the mean of `K eta h_i` over all devices.
      The error of c thus reaches the model's step only times `decay`, and does not inflate the next messages.
    - `K eta (new c_i - h_i)`. The factor gives both halves the same size under their shared power budget.

    Over exact sums `decay` is 1 and h_i is c_i, which is the published algorithm.
    """

    mean_required_because: ClassVar[str] = "its control variate c must be the mean of the devices' c_i"
    sgd_required_because: ClassVar[str] = "its control variates assume that an update is linear in the gradients"

    def broadcast(self, server: Server) -> dict[str, Any]:
        memory = server.memory
        memory["decay"] = compute_decay(memory.get("control_error", 0.0), server.share)
        memory["log_total_decay"] = memory.get("log_total_decay", 0.0) + math.log(memory["decay"])
        return {"control": memory["control"], "log_total_decay": memory["log_total_decay"]}

    def local_step(self, model: LocalModel, batch: ModelBatch, device: Device) -> None:
        gradient = model.gradient(model.loss(batch))
        model.descend(gradient.add_(device.received["control"]).sub_(device.memory["control"]))

    def message(self, update: Tensor, device: Device) -> Tensor:
        import torch

        memory, log_total_decay = device.memory, device.received["log_total_decay"]
        correction = device.received["control"] - memory["control"]
        decayed_control = memory["control"] * math.exp(log_total_decay - memory.get("log_total_decay", 0.0))
        memory["control"] = -correction - update / _compute_step_size(device.steps, device)
        memory["log_total_decay"] = log_total_decay
        scale = _compute_step_size(device.mean_steps, device)
        corrected_update = update + scale * (correction + decayed_control)
        return torch.cat([corrected_update, scale * (memory["control"] - decayed_control)])

    def server_step(self, mean: Tensor, server: Server) -> Tensor:
        memory, scale = server.memory, _compute_step_size(server.steps, server)
        corrected_update, control_change = mean.chunk(2)
        decayed_control: Tensor = memory["control"] * memory["decay"]
        memory["control"] = decayed_control + control_change * (server.share / scale)
        decayed_error = memory.get("control_error", 0.0) * memory["decay"] ** 2
        memory["control_error"] = decayed_error + server.share * server.relative_error
        return corrected_update - scale * decayed_control


def compute_decay(control_error: float, sample_fraction: float) -> float:
    """Return the factor on c that balances the uplink's error against the variance from sampling devices.

    Let s be `sample_fraction` and `decay = 1 - s b`. In each round the model accumulates a sampling variance of about
    `b^2 (1 - s)` and an uplink error of `r / b^2`, where r is `Server.relative_error`. The minimum is at
    `b^4 = r / (1 - s)`, and `control_error` converges to about `r / (2 b)`. With all devices and any error, b is 1
    and c is re-estimated in every round.
    """
    if not control_error:
        return 1.0
    relative_rate = math.cbrt(2 * control_error / max(1 - sample_fraction, 2 * control_error))
    return max(1 - sample_fraction * relative_rate, MIN_DECAY)


def _compute_step_size(step_count: float, context: Device | Server) -> float:
    """Return how far a constant unit gradient moves the weights: K eta, or more with local momentum."""
    momentum = context.momentum
    momentum_lag: float = momentum * (1 - momentum**step_count) / (1 - momentum)
    return context.learning_rate * (step_count - momentum_lag) / (1 - momentum)
