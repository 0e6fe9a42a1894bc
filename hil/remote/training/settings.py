"""Combines a server's training settings with a device's own, which alone may name code or a compute device."""

from collections.abc import Mapping
from typing import Any

from hil.errors import InputError
from hil.learning.algorithms import ALGORITHMS
from hil.learning.optimizer_settings import OPTIMIZERS
from hil.learning.settings import LOSSES, TrainingSettings
from hil.settings import Source, parse_settings

SERVER_ONLY_SETTINGS = {"devices_per_round": None, "device_dropout": 0.0}
"""The server has applied these keys before a device receives a task."""


def merge_training_settings(
    server_settings: Mapping[str, Any], device_settings: Mapping[str, Any], source: Source
) -> TrainingSettings:
    """Return `server_settings` with each key of `device_settings` replaced. `source` is the device's file.

    Raises:
        InputError: If a key that the device does not set names anything but a built-in algorithm, loss or optimizer.
    """
    accepted_settings = {
        key: value for key, value in server_settings.items() if key not in {"device", *device_settings}
    }
    for key, built_in_names in (("algorithm", ALGORITHMS), ("loss", LOSSES), ("optimizer", OPTIMIZERS)):
        if key in accepted_settings:
            setting = accepted_settings[key]
            name = setting.get("kind") if isinstance(setting, Mapping) else setting
            if not (isinstance(name, str) and name in built_in_names):
                raise InputError(
                    f"training.{key}: the server requests {name!r:.80}, but a device imports only what its own file "
                    f"names; set training.{key} in {source.name}"
                )
    return parse_settings(TrainingSettings, accepted_settings | dict(device_settings) | SERVER_ONLY_SETTINGS, source)
