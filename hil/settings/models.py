"""The base class of all settings models, and validation with one-line errors that name the file and the key."""

import difflib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, ValidationInfo, model_validator
from pydantic_core import PydanticCustomError

from hil.errors import InputError
from hil.settings.values import normalize_value


@dataclass(frozen=True)
class Source:
    """The origin of settings: a name for error messages, and the directory against which relative paths resolve."""

    name: str
    base_directory: Path

    @classmethod
    def from_path(cls, path: Path) -> Source:
        return cls(str(path), path.absolute().parent)

    @classmethod
    def from_python(cls) -> Source:
        """Return the source of settings that were passed from Python, whose paths start at the working directory."""
        return cls("settings", Path.cwd())

    def resolve_path(self, path: Path | str) -> Path:
        """Return `path` with `~` expanded, joined to `base_directory` if it is relative."""
        return self.base_directory / os.path.expanduser(path)  # noqa: PTH111 - pathlib raises on a name such as `~old.yaml`.


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return the advice for an unknown `name`: its closest match in `valid_names`, or else a list of them all.

    If `valid_names` includes the form `module:object`, a dotted `name` gets the syntax of that form.
    """
    choices = list(valid_names)
    if "." in name and any(":" in choice for choice in choices):
        return "name your own Python code as module:object, with a colon and without .py"
    matches = difflib.get_close_matches(name.lower(), choices, n=1)
    return f"did you mean {matches[0]}?" if matches else f"choose from {', '.join(choices)}"


def _get_section_keys(annotation: Any) -> set[str]:
    """Return the keys of the settings class `annotation`, or of all such classes in a union."""
    members = get_args(annotation) if isinstance(annotation, UnionType) else [annotation]
    return {key for member in members for key in getattr(member, "model_fields", ())}


class Settings(BaseModel):
    """Frozen, typed, and strict about unknown keys. A validator reports a problem by raising `ValueError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, content: Any) -> Any:
        if content is None or (isinstance(content, str) and content == "none"):  # None: an empty YAML section.
            return {}
        if not isinstance(content, dict):
            return content
        normalized = {}
        for key, value in content.items():
            try:
                if key not in cls.model_fields:
                    raise ValueError(f"unknown key; {cls.suggest_key(str(key))}")
                normalized[key] = normalize_value(value, cls.model_fields[key].annotation)
            except ValueError as error:
                raise PydanticCustomError("key", "{problem}", {"problem": str(error), "key": str(key)}) from None
        return normalized

    @classmethod
    def suggest_key(cls, unknown_key: str) -> str:
        """Return the advice for `unknown_key`: the sections that have it, or else the closest key."""
        nested_keys = [
            f"{name}.{unknown_key}"
            for name, field in cls.model_fields.items()
            if unknown_key in _get_section_keys(field.annotation)
        ]
        if nested_keys:
            return f"did you mean {' or '.join(nested_keys)}?"
        return suggest_name(unknown_key, cls.model_fields)


def _resolve_file_path(path: Path, info: ValidationInfo) -> Path:
    return (info.context if isinstance(info.context, Source) else Source.from_python()).resolve_path(path).resolve()


FilePath = Annotated[Path, AfterValidator(_resolve_file_path)]
"""A path that resolves against the directory of the settings file that contains it."""


def parse_settings[S: BaseModel](model: type[S], content: Any, source: Source, *, key_prefix: str = "") -> S:
    """Validate `content` as `model`, or raise a one-line `InputError`.

    Args:
        model: The settings class.
        content: The raw settings.
        source: Names the file in errors, and resolves relative paths.
        key_prefix: The dotted key of `content` in its file.
    """
    try:
        return model.model_validate(content, context=source)
    except ValidationError as error:
        raise InputError(f"{source.name}: {_format_validation_error(error, content, key_prefix)}") from None


_MAPPING_DESCRIPTION, _LIST_DESCRIPTION = "`key: value` pairs", "a list, such as [a, b]"
_STRUCTURE_BY_ERROR_TYPE = {
    "model_type": _MAPPING_DESCRIPTION,
    "dict_type": _MAPPING_DESCRIPTION,
    "tuple_type": _LIST_DESCRIPTION,
    "list_type": _LIST_DESCRIPTION,
}
"""The expected YAML structure for each of pydantic's container type errors."""


def _format_validation_error(error: ValidationError, content: Any, key_prefix: str) -> str:
    # A union fails once for each of its members. Errors other than type mismatches are the most specific.
    failures = sorted(error.errors(), key=lambda e: e["type"].endswith(("_type", "_parsing", "literal_error")))
    failure = failures[0]
    keys = [key_prefix] if key_prefix else []
    for part in failure["loc"]:
        if (isinstance(content, dict) and part in content) or (isinstance(content, list) and isinstance(part, int)):
            content = content[part]  # type: ignore[index]
            keys.append(str(part))
    message = failure["msg"].removeprefix("Value error, ")
    if failure["type"] == "key":
        keys.append(failure["ctx"]["key"])
    elif failure["type"] == "missing":
        keys.append(str(failure["loc"][-1]))
        message = "this key is required"
    elif failure["type"] in _STRUCTURE_BY_ERROR_TYPE:
        message = f"expected {_STRUCTURE_BY_ERROR_TYPE[failure['type']]}, not {failure['input']!r:.60}"
    elif failure["type"] != "value_error":
        message = f"{message[0].lower()}{message[1:]}; found {failure['input']!r:.60}"
    return f"{'.'.join(keys)}: {message}" if keys else message
