"""The interface of a learning algorithm: a local step, a message, a server step, and their persistent state.

Weights, gradients and updates are flat PyTorch vectors, with the trainable parameters in the model's order.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from hil.errors import InputError
from hil.learning.device_state import DeviceState
from hil.learning.optimizer_settings import PLAIN_SGD
from hil.settings import Settings

if TYPE_CHECKING:  # Settings are validated before PyTorch is loaded.
    from torch import Tensor, nn

    from hil.learning.model_batch import ModelBatch


class Memory(DeviceState):
    """Tensors and numbers that persist across rounds and in checkpoints.

    Indexing creates a missing entry as a vector of zeros. The other methods treat it as missing, as a dict does.
    """

    def __init__(self, like: Tensor, entries: Mapping[str, Any]) -> None:
        super().__init__(entries)
        self._like = like

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            self[name] = self._like.new_zeros(self._like.shape)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default

    def setdefault(self, name: str, default: Any = None) -> Any:
        if name not in self:
            self[name] = default
        return self[name]

    def pop(self, name: str, *default: Any) -> Any:
        return super().pop(name) if name in self else dict[str, Any]().pop(name, *default)


@dataclass(frozen=True)
class Server:
    """The server's context in one round.

    Attributes:
        weights: The shared model before this round's step. Do not change it.
        memory: Tensors and numbers that persist across rounds and in checkpoints. Indexing creates a missing entry as a
            vector of zeros. A skipped round leaves it unchanged.
        round: The round's index, counted from 1.
        learning_rate: The local learning rate in this round, after `training.schedule`.
        steps: The mean number of local steps of this round's senders.
        share: The senders' fraction of all training samples.
        momentum: `training.momentum`.
        relative_error: In `server_step`: the expected error power of the received mean, over the power of a mean of
            uncorrelated messages. It is 0 for an exact sum.
    """

    weights: Tensor
    memory: Memory
    round: int
    learning_rate: float
    steps: float
    share: float
    momentum: float = 0.0
    relative_error: float = 0.0


@dataclass(frozen=True)
class Device:
    """A device's context in one round.

    Attributes:
        index: The device's index on the bench.
        memory: As `Server.memory`. Changes are kept only if the server uses the round, and this device has any weight
            in it.
        received: What `broadcast` returned, with the downlink's noise.
        round: The round's index, counted from 1.
        learning_rate: The local learning rate in this round, after `training.schedule`.
        steps: This device's number of local steps in this round.
        mean_steps: The mean number of local steps of this round's senders.
        momentum: `training.momentum`.
    """

    index: int
    memory: Memory
    received: dict[str, Any]
    round: int
    learning_rate: float
    steps: int
    mean_steps: float
    momentum: float = 0.0


class LocalModel(Protocol):
    """A device's model during local training, as `Algorithm.local_step` receives it."""

    @property
    def module(self) -> nn.Module:
        """The PyTorch module that is being trained."""

    @property
    def start(self) -> Tensor:
        """The weights that the device received."""

    @property
    def weights(self) -> Tensor:
        """A copy of the current weights. Assign to it to change the model."""

    @weights.setter
    def weights(self, vector: Tensor) -> None: ...

    def loss(self, batch: ModelBatch) -> Tensor:
        """Return the mean loss on `batch`."""

    def gradient(self, loss: Tensor) -> Tensor:
        """Return the gradient of `loss` with respect to the weights."""

    def descend(self, gradient: Tensor) -> None:
        """Apply `gradient` with `training.optimizer`, at the run's learning rate, momentum and weight decay."""

    def step(self, batch: ModelBatch) -> None:
        """Take one step on `batch`, like `descend(gradient(loss(batch)))` but without a flat copy of the gradient."""


class Algorithm(Settings):
    """FedAvg. A subclass overrides the methods that differ, and its annotated attributes are its settings.

    Weights, gradients and updates are flat PyTorch vectors, with the trainable parameters in the model's order.

    Attributes:
        full_batch: Whether a device takes one step on all its samples, whatever the training settings say.
        mean_required_because: If set, schemes that do not estimate the mean, such as a majority vote, are rejected with
            this reason.
        sgd_required_because: If set, any `training.optimizer` but plain `sgd` is rejected with this reason.
    """

    full_batch: ClassVar[bool] = False
    mean_required_because: ClassVar[str] = ""
    sgd_required_because: ClassVar[str] = ""

    @classmethod
    def validate_estimate(cls, instead_of_mean: str) -> None:
        """Raise `InputError` if the algorithm cannot work with a scheme that has this `instead_of_mean`."""
        if instead_of_mean and cls.mean_required_because:
            raise InputError(
                f"training.algorithm: {cls.__name__} requires a scheme that estimates the mean, because "
                f"{cls.mean_required_because}; this scheme.kind delivers {instead_of_mean}"
            )

    @classmethod
    def validate_optimizer(cls, optimizer: dict[str, Any]) -> None:
        """Raise `InputError` if the algorithm cannot work with `optimizer`, the keys of `training.optimizer`."""
        if optimizer != PLAIN_SGD and cls.sgd_required_because:
            raise InputError(
                f"training.optimizer: {cls.__name__} requires sgd without further keys, because "
                f"{cls.sgd_required_because}"
            )

    @property
    def pull(self) -> float:
        """The coefficient mu of the proximal term mu/2 |w - w_shared|^2 in the local loss."""
        return 0.0

    def broadcast(self, server: Server) -> dict[str, Any]:
        """Return what `server` sends with the model. Tensors cost downlink time; numbers arrive exactly."""
        return {}

    def local_step(self, model: LocalModel, batch: ModelBatch, device: Device) -> None:
        """Train `model` on one `batch` of the data of `device`."""
        model.step(batch)

    def message(self, update: Tensor, device: Device) -> Tensor:
        """Return the vector that `device` sends, of any length. `update` is its trained minus received weights."""
        return update

    def server_step(self, mean: Tensor, server: Server) -> Tensor:
        """Return the step that `server` adds to its weights. `mean` estimates the weighted mean of the messages."""
        return mean

    def overrides(self, method: str) -> bool:
        """Return whether the subclass overrides the method named `method`."""
        return getattr(type(self), method) is not getattr(Algorithm, method)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"keep {name} in server.memory or device.memory, so that a resumed run has it too")
