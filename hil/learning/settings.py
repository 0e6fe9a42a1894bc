"""The `model`, `data` and `training` settings of an experiment. From Python, an object may replace a name."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, field_serializer, field_validator, model_validator
from pydantic_core import to_jsonable_python

from hil.learning.algorithms import ALGORITHMS, Algorithm
from hil.learning.optimizer_settings import OPTIMIZERS, PLAIN_SGD, normalize_optimizer
from hil.settings import CountOrAll, FilePath, Settings, suggest_name
from hil.settings.objects import NameOrObject, get_display_name, get_stored_name, reject_stored_object

DATA_SETS = ("mnist-5k", "mnist", "fashion-mnist", "cifar-10", "cifar-100")
MODELS = ("mlp", "cnn", "logistic", "resnet18")
LOSSES = ("cross_entropy", "binary", "mse", "mae")
SCHEDULERS = ("random", "round_robin", "best_channel", "proportional_fair")
PARTITION_KEYS = ("labels_per_device", "dirichlet_alpha", "shards_per_device")


def validate_name_or_object(value: Any, built_in: tuple[str, ...]) -> Any:
    """Return `value` if it is one of `built_in`, a `module:object` name or an object. Raise `ValueError` if not."""
    reject_stored_object(value)
    if value is None or isinstance(value, int | float):
        raise ValueError(f"expected a name, such as {built_in[0]}, not {value}")
    if isinstance(value, str) and value not in built_in and ":" not in value:
        raise ValueError(f"unknown name {value}; {suggest_name(value, [*built_in, 'module:object'])}")
    return value


class DataSettings(Settings):
    name: NameOrObject = "mnist-5k"
    root: FilePath = Field(Path("data"), validate_default=True)
    download: bool = False
    labels_per_device: int | None = Field(None, ge=1)
    dirichlet_alpha: float | None = Field(None, gt=0)
    shards_per_device: int | None = Field(None, ge=1)
    test_samples: CountOrAll = None
    redraw: bool = True

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: Any) -> Any:
        return validate_name_or_object(name, DATA_SETS)

    @model_validator(mode="after")
    def _validate_single_partition(self) -> Self:
        if len(partition_keys := [key for key in PARTITION_KEYS if getattr(self, key)]) > 1:
            raise ValueError(f"give {partition_keys[0]} or {partition_keys[1]}, not both")
        return self

    @property
    def partition_key(self) -> str | None:
        """The key that selects the partitioning method, or None for IID data."""
        return next((key for key in PARTITION_KEYS if getattr(self, key)), None)


class TrainingSettings(Settings):
    algorithm: dict[str, Any] = Field(default_factory=lambda: {"kind": "fedavg"})
    loss: NameOrObject = "cross_entropy"
    local_steps: int = Field(3, ge=1, le=10_000)
    local_epochs: int | None = Field(None, ge=1, le=1000)
    batch_size: CountOrAll = 10
    optimizer: dict[str, Any] = Field(default_factory=PLAIN_SGD.copy)
    learning_rate: float = Field(0.01, gt=0)
    momentum: float = Field(0.0, ge=0, lt=1)
    weight_decay: float | None = Field(None, ge=0)
    """None selects the default of the optimizer's class. `normalize_optimizer` resolves it to 0 for `sgd`."""
    clip_norm: float | None = Field(None, gt=0)
    schedule: Literal["constant", "cosine", "exponential", "inverse_sqrt"] = "constant"
    decay: float = Field(0.99, gt=0, le=1)
    server_step: float = Field(1.0, gt=0)
    devices_per_round: CountOrAll = None
    scheduler: NameOrObject = "random"
    compute_time_s: NonNegativeFloat | tuple[NonNegativeFloat, ...] = 0.0
    """The time that a device needs to train in one round: one value, or one for each device."""
    compute_jitter: float = Field(0.0, ge=0, le=1000)
    """The mean of an exponentially distributed additional time, as a multiple of `compute_time_s`."""
    deadline_s: float | None = Field(None, gt=0)
    """A device that has not finished training this long after the start of a round is left out of it."""
    device_dropout: float = Field(0.0, ge=0, le=0.99)
    downlink_snr_db: float | None = Field(None, ge=-100, le=300)
    device: str = Field("cpu", pattern=r"^(cpu|cuda(:\d+)?)$")

    @field_validator("algorithm", mode="before")
    @classmethod
    def _normalize_algorithm(cls, setting: Any) -> dict[str, Any]:
        """Return `kind` and its keys. Those of a user's module are validated when the run starts and imports it."""
        keys = dict(setting) if isinstance(setting, Mapping) else {"kind": setting}
        kind = keys.pop("kind", "fedavg")
        if isinstance(kind, Algorithm):
            keys, kind = dict(kind) | keys, type(kind)
        kind = next((name for name, algorithm_class in ALGORITHMS.items() if kind is algorithm_class), kind)
        validate_name_or_object(kind, tuple(ALGORITHMS))
        algorithm_class = ALGORITHMS.get(kind) if isinstance(kind, str) else kind
        is_algorithm = isinstance(algorithm_class, type) and issubclass(algorithm_class, Algorithm)
        return {
            "kind": kind,
            **(dict(algorithm_class.model_validate(keys)) if algorithm_class and is_algorithm else keys),
        }

    @model_validator(mode="before")
    @classmethod
    def _normalize_optimizer(cls, raw_settings: Any) -> Any:
        return normalize_optimizer(raw_settings) if isinstance(raw_settings, dict) else raw_settings

    @field_validator("optimizer")
    @classmethod
    def _validate_optimizer(cls, optimizer: dict[str, Any]) -> dict[str, Any]:
        """The keys of a user's class are checked by its constructor, when a run starts."""
        keys = dict(optimizer)
        kind = validate_name_or_object(keys.pop("kind"), tuple(OPTIMIZERS))
        if not isinstance(kind, str | type):
            raise ValueError(
                f"expected a name or a torch.optim class, not an instance of {get_display_name(type(kind))}"
            )
        if kind in OPTIMIZERS:
            keys = OPTIMIZERS[kind].model_validate(keys).model_dump(mode="json", exclude_defaults=True)
        return {"kind": kind, **keys}

    @model_validator(mode="after")
    def _validate_momentum(self) -> Self:
        if self.momentum and (kind := self.optimizer["kind"]) in ("adam", "adamw"):
            raise ValueError(f"momentum is {self.momentum}, but {kind} has no momentum; set optimizer.betas instead")
        return self

    @field_serializer("algorithm", "optimizer", when_used="json")
    def _serialize_kind(self, setting: dict[str, Any]) -> dict[str, Any]:
        return dict(to_jsonable_python(setting | {"kind": get_stored_name(setting["kind"])}, fallback=get_stored_name))

    @property
    def algorithm_class(self) -> type[Algorithm]:
        """The class that `algorithm` names, or `Algorithm` for a user's class that is not imported yet."""
        kind = self.algorithm["kind"]
        candidate = ALGORITHMS.get(kind) if isinstance(kind, str) else kind
        return candidate if isinstance(candidate, type) and issubclass(candidate, Algorithm) else Algorithm

    @field_validator("loss")
    @classmethod
    def _validate_loss(cls, loss: Any) -> Any:
        return validate_name_or_object(loss, LOSSES)

    @field_validator("scheduler")
    @classmethod
    def _validate_scheduler(cls, scheduler: Any) -> Any:
        return validate_name_or_object(scheduler, SCHEDULERS)

    @field_validator("batch_size")
    @classmethod
    def _validate_batch_size(cls, size: int | None) -> int | None:
        if size and size > 65_536:
            raise ValueError(f"{size} exceeds the limit of 65536; write all for full batches")
        return size

    def compute_learning_rate(self, round_index: int, progress: float) -> float:
        """Return the rate of the 1-based `round_index`. `progress` is the completed fraction of the run, 0 to 1."""
        factors = {
            "constant": 1.0,
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "exponential": self.decay ** (round_index - 1),
            "inverse_sqrt": round_index**-0.5,
        }
        return float(self.learning_rate * factors[self.schedule])
