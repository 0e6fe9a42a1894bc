"""The `training.optimizer` key: a built-in name or a `torch.optim` class, with the keys of its constructor."""

import functools
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from hil.settings import Settings

PLAIN_SGD = {"kind": "sgd"}
"""The optimizer that airsum implements itself, and the only one that the stacked trainer supports."""
TRAINING_KEYS = {"lr": "learning_rate", "momentum": "momentum", "weight_decay": "weight_decay"}
"""The constructor's arguments that are keys of `training`."""

DecayRate = Annotated[float, Field(ge=0, lt=1)]


class SgdSettings(Settings):
    nesterov: bool = False


class AdamSettings(Settings):
    betas: tuple[DecayRate, DecayRate] = (0.9, 0.999)
    eps: float = Field(1e-8, gt=0)
    amsgrad: bool = False


OPTIMIZERS: dict[str, type[Settings]] = {"sgd": SgdSettings, "adam": AdamSettings, "adamw": AdamSettings}
OPTIMIZER_CLASSES = {"sgd": "torch.optim:SGD", "adam": "torch.optim:Adam", "adamw": "torch.optim:AdamW"}


def normalize_optimizer(training: dict[str, Any]) -> dict[str, Any]:
    """Return the raw `training` settings with `optimizer` as `kind` and keys, of which `TRAINING_KEYS` move out.

    An unset `weight_decay` becomes None for any optimizer but `sgd`, which selects the default of its class.
    """
    setting = training.get("optimizer", PLAIN_SGD)
    optimizer = PLAIN_SGD | (dict(setting) if isinstance(setting, Mapping) else {"kind": setting})
    if isinstance(partial := optimizer["kind"], functools.partial) and not partial.args:
        optimizer = partial.keywords | optimizer | {"kind": partial.func}
    normalized = training | {"optimizer": optimizer}
    for argument, key in TRAINING_KEYS.items():
        if argument in optimizer:
            value = optimizer.pop(argument)
            if normalized.setdefault(key, value) != value:
                raise ValueError(f"{key} is {normalized[key]} but optimizer.{argument} is {value}; set only {key}")
    if normalized.get("weight_decay") is None:
        normalized["weight_decay"] = 0.0 if optimizer["kind"] == "sgd" else None
    return normalized
