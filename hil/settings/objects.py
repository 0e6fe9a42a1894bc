"""Settings that Python callers may give as an object, where a file would give a name."""

import functools
import re
from typing import Annotated, Any

from pydantic import BaseModel, PlainSerializer

from hil.errors import InputError

AIRSUM_PACKAGES = ("airsum", "hil", "mirror_controller", "sim_backend")
_STORED_NAME_PATTERN = re.compile(r"<.*>", re.DOTALL)
_ALWAYS_NAMED_KEYS = frozenset(
    {
        *("allocation", "beamformer", "beta1", "beta2", "bits", "coding", "deadline_s"),
        *("exponent", "fraction", "group_size", "learning_rate", "margin_db", "max_resends", "max_sounded_states"),
        *("momentum", "mu", "objective", "packing", "phases", "pilot_repeats", "repeats"),
        *("solver", "states", "step", "steps", "tau", "threshold", "tolerance_db", "total_power"),
    }
)
"""The built-in keys that stored names list even at their defaults. Never extend this set.

Any other built-in key is omitted at its default, so that a new key changes no name that a stored run or sweep has.
"""
_ADDED_KEYS = frozenset({("OrthogonalSettings", "deadline_s")})
"""Keys of `_ALWAYS_NAMED_KEYS` that a built-in model gained later. There they are omitted at their default too."""


def get_stored_name(value: object) -> str:
    """Return a string unchanged, and for an object a `<name>` that is the same in every process."""
    return value if isinstance(value, str) else f"<{get_display_name(value)}>"


def get_display_name(value: object) -> str:
    """Return the display name of a class, a function or an instance, with its settings if it has any."""
    if isinstance(value, functools.partial):
        arguments = [
            *map(_format_argument, value.args),
            *(f"{key}={_format_argument(item)}" for key, item in value.keywords.items()),
        ]
        return f"{get_display_name(value.func)}({', '.join(arguments)})"
    if isinstance(name := getattr(value, "__name__", None), str):
        return name
    settings = value if isinstance(value, BaseModel) else getattr(value, "settings", None)
    if isinstance(settings, BaseModel):
        arguments = [f"{key}={_format_argument(item)}" for key, item in settings if _is_named(settings, key)]
        return f"{type(value).__name__}({', '.join(arguments)})"
    return type(value).__name__


def _is_named(settings: BaseModel, key: str) -> bool:
    is_added_key = any((model.__name__, key) in _ADDED_KEYS for model in type(settings).__mro__)
    if key in _ALWAYS_NAMED_KEYS and not is_added_key:
        return True
    for model in type(settings).__mro__:
        is_built_in = model.__module__.partition(".")[0] in AIRSUM_PACKAGES
        if is_built_in and issubclass(model, BaseModel) and key in model.model_fields:
            return bool(getattr(settings, key) != model.model_fields[key].get_default(call_default_factory=True))
    return True


def _format_argument(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_format_argument, value))}]"
    return str(value) if value is None or isinstance(value, int | float | str) else get_display_name(value)


def reject_stored_object(name: object) -> None:
    """Raise `InputError` if `name` is a stored `<name>`, from which the object cannot be reconstructed."""
    if isinstance(name, str) and _STORED_NAME_PATTERN.fullmatch(name):
        raise InputError(f"{name} was given as a Python object, which is not stored; pass it again from Python")


NameOrObject = Annotated[Any, PlainSerializer(get_stored_name, when_used="json")]
"""The type of a setting that is a name or an object. Its validator should call `reject_stored_object`."""
OptionalNameOrObject = Annotated[Any, PlainSerializer(get_stored_name, when_used="json-unless-none")]
"""Like `NameOrObject`, but None is stored as null."""
