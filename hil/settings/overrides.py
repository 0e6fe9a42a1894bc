"""The rules for changing settings, which `--set`, Python's arguments and a sweep's `set` and `grid` all follow.

- A key is dotted or nested, and a number indexes a list. Keys of the bench start with `bench.`.
- A mapping changes only the keys that it names, unless it names a `kind` or a `backend`. Those determine the meaning
  of the other keys, so such a mapping replaces the whole section.
- A whole section is replaced before the keys inside it are set.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hil.errors import InputError

Overrides = Mapping[str, Any]

BENCH = "bench"
DISCRIMINATOR_KEYS = ("kind", "backend")
KIND_SHORTHAND_SECTIONS = ("scheme", "compression", "training.algorithm")
"""The sections for which a bare value is shorthand for `{kind: value}`."""
NAME_SHORTHAND_SECTION = "data"
"""Setting this section to a name, or to a data set itself, sets only its `name`."""


def flatten_overrides(content: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten nested mappings into (dotted key, value) pairs: `{data: {root: x}}` yields `("data.root", x)`."""
    for name, value in content.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and not (_is_complete_section(value) or _is_data_set(key, value)):
            yield from flatten_overrides(value, f"{key}.")
        else:
            yield key, value


def _is_complete_section(section: Mapping[Any, Any]) -> bool:
    """Return whether `section` replaces a whole section. A list-valued `kind`, as in a sweep's grid, does not."""
    return any(key in section and not isinstance(section[key], list | tuple) for key in DISCRIMINATOR_KEYS)


def _is_data_set(key: str, section: Mapping[Any, Any]) -> bool:
    return key.removesuffix(".name") == NAME_SHORTHAND_SECTION and {"train", "test"} <= section.keys()


def merge_overrides(content: Mapping[str, Any], overrides: Overrides) -> dict[str, Any]:
    """Return a copy of `content` with `overrides` applied."""
    result = dict(content)
    for dotted_key, value in sorted(flatten_overrides(overrides), key=lambda change: change[0].count(".")):
        dotted_key += ".name" * (dotted_key == NAME_SHORTHAND_SECTION and value is not None)
        try:
            result = _replace_value(result, dotted_key.split("."), 0, value)
        except IndexError, ValueError:
            raise InputError(f"cannot set {dotted_key}: {dotted_key.rpartition('.')[0]} has no such item") from None
    return result


def _replace_value(node: Any, keys: list[str], depth: int, value: Any) -> Any:
    """Return `node` with `value` at `keys[depth:]`. Nodes on the path are copied, as YAML aliases may share them."""
    if depth == len(keys):
        return value
    key = keys[depth]
    if isinstance(node, list | tuple):
        items = list(node)
        items[int(key)] = _replace_value(items[int(key)], keys, depth + 1, value)
        return items
    if not isinstance(node, Mapping):
        node = {"kind": node} if node is not None and ".".join(keys[:depth]) in KIND_SHORTHAND_SECTIONS else {}
    return {**node, key: _replace_value(node.get(key), keys, depth + 1, value)}


def split_bench_overrides(overrides: Overrides) -> tuple[dict[str, Any], Any, dict[str, Any]]:
    """Return the experiment's overrides, a replacement bench or None, and the bench's overrides without `bench.`."""
    changes, prefix = dict(flatten_overrides(overrides)), f"{BENCH}."
    replacement_bench = changes.pop(BENCH, None)
    bench_overrides = {key.removeprefix(prefix): value for key, value in changes.items() if key.startswith(prefix)}
    return (
        {key: value for key, value in changes.items() if not key.startswith(prefix)},
        replacement_bench,
        bench_overrides,
    )


def validate_override_sections(overrides: Overrides, sections: Sequence[str], task_name: str) -> None:
    """Raise `InputError` for a key outside `sections`. `task_name`, such as "a sum", is for the message."""
    for key in overrides:
        if key.split(".")[0] not in sections:
            prefixes = " or ".join(filter(None, (", ".join(sections[:-1]), sections[-1])))
            raise InputError(
                f"{key} has no meaning for {task_name}; its keys start with {prefixes}, such as {BENCH}.devices"
            )
