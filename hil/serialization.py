"""Converting dataclasses to and from stored dicts, whose keys are independent of the field names."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import fields
from functools import cache
from typing import Any, get_args

_KEYS_BY_CLASS: dict[type, dict[str, str]] = {}


def stored_keys[T](**key_by_field: str) -> Callable[[type[T]], type[T]]:
    """Return a dataclass decorator that declares the stored key of every field, as `field_name="key"`.

    The keys belong to a stored format. Renaming a field leaves its key as it is, and changing a key needs a migration.
    """

    def register(cls: Any) -> Any:
        field_names = [field.name for field in fields(cls)]
        if mismatched_names := key_by_field.keys() ^ set(field_names):
            raise TypeError(f"stored_keys and the fields of {cls.__name__} differ in {sorted(mismatched_names)}")
        _KEYS_BY_CLASS[cls] = {name: key_by_field[name] for name in field_names}
        return cls

    return register


def get_stored_fields(instance: object) -> dict[str, Any]:
    """Return the fields of `instance` by their stored keys, without copying or converting them."""
    return {key: getattr(instance, name) for name, key in _KEYS_BY_CLASS[type(instance)].items()}


def to_stored(instance: object) -> dict[str, Any]:
    """Return a deep copy of the fields of `instance` by their stored keys. Nested dataclasses become dicts too."""
    return {key: _convert_value(value) for key, value in get_stored_fields(instance).items()}


def from_stored[T](cls: type[T], stored: Mapping[str, Any]) -> T:
    """Invert `to_stored`, without copying. A field whose key is absent gets its default.

    Raises:
        KeyError: `stored` has a key that `cls` does not declare.
        TypeError: `stored` lacks the key of a field that has no default.
    """
    stored_class: type = cls  # mypy does not know that `type[T]` is hashable.
    field_by_key, arguments = _index_fields(stored_class), {}
    for key, value in stored.items():
        name, nested_class = field_by_key[key]
        arguments[name] = from_stored(nested_class, value) if nested_class and isinstance(value, dict) else value
    return cls(**arguments)


@cache
def _index_fields(cls: Any) -> dict[str, tuple[str, Any]]:
    """Return, by stored key, each field's name and its registered dataclass, or None if it has none."""
    return {
        _KEYS_BY_CLASS[cls][field.name]: (
            field.name,
            next(filter(_is_registered, (field.type, *get_args(field.type))), None),
        )
        for field in fields(cls)
    }


def _is_registered(annotation: object) -> bool:
    return isinstance(annotation, type) and annotation in _KEYS_BY_CLASS


def _convert_value(value: Any) -> Any:
    if type(value) in _KEYS_BY_CLASS:
        return to_stored(value)
    if type(value) in (list, tuple):
        return type(value)(map(_convert_value, value))
    return deepcopy(value)
