"""Parses YAML files and `KEY=VALUE` overrides into dicts."""

import itertools
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from hil.errors import InputError
from hil.settings.values import AmbiguousFloat, AmbiguousInteger

MAX_FILE_BYTES = 256 * 1024
MAX_EXPANDED_BYTES = 2 * MAX_FILE_BYTES
"""The limit for a file with every YAML alias expanded."""

_TAG_PREFIX = "tag:yaml.org,2002:"
_SCALAR_PATTERNS = {
    "bool": r"(?i:true|false|yes|no|on|off)$",
    "int": r"[-+]?(\d+(_\d+)*|0x[\da-fA-F]+|0b[01]+|0o[0-7]+)$",
    "float": r"[-+]?((\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?|\.inf)$",
    "null": r"(~|null|Null|NULL|)$",
    "merge": r"<<$",
}


class _Loader(yaml.SafeLoader):
    """Reads numbers as YAML 1.2 does: `915e6` is a number, and `010` is ten. A date stays a string."""

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        if re.fullmatch("0+1[01]+", node.value):
            return AmbiguousInteger(node.value)
        return int(node.value, 0 if re.search("[xbo]", node.value) else 10)

    def construct_float(self, node: yaml.ScalarNode) -> float:
        number = self.construct_yaml_float(node)
        return AmbiguousFloat(number) if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", node.value) else number


_Loader.yaml_implicit_resolvers = {
    None: [(_TAG_PREFIX + name, re.compile(form)) for name, form in _SCALAR_PATTERNS.items()]
}
_Loader.add_constructor(_TAG_PREFIX + "int", _Loader.construct_integer)
_Loader.add_constructor(_TAG_PREFIX + "float", _Loader.construct_float)

_NUMBER_WITH_COMMAS = re.compile(r"[-+]?([1-9]\d{0,2}(,\d{3})+(\.\d+)?|\d+,\d+([eE][-+]?\d+)?)")
"""Matches a number with thousands separators or with a decimal comma."""


def _validate_nodes(root: yaml.Node) -> None:
    """Reject duplicate keys and excessive alias expansion, before objects are constructed and `<<` merges keys."""
    pending, size = [root], 0
    while pending:
        node = pending.pop()
        size += len(node.value)  # A scalar's characters, or one separator per item of a collection.
        if size > MAX_EXPANDED_BYTES:
            raise yaml.YAMLError(f"larger than {MAX_EXPANDED_BYTES // 1024} KiB once its aliases are expanded")
        if isinstance(node, yaml.SequenceNode):
            pending += node.value
            _validate_commas(node)
        elif isinstance(node, yaml.MappingNode):
            seen_keys = set()
            for key, value in node.value:
                pending += key, value
                if isinstance(key, yaml.ScalarNode):
                    if key.value in seen_keys:
                        raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                    seen_keys.add(key.value)


def _validate_commas(items: yaml.SequenceNode) -> None:
    """Reject a list whose commas are ambiguous, such as `[100, 1,500]`. `[100,1,500]` is three values."""
    if not (items.flow_style and items.value and all(isinstance(item, yaml.ScalarNode) for item in items.value)):
        return
    groups, has_spaces = [[items.value[0]]], False
    for previous, item in itertools.pairwise(items.value):
        if item.start_mark.index == previous.end_mark.index + 1:
            groups[-1].append(item)
        else:
            groups.append([item])
            has_spaces |= item.start_mark.line == previous.end_mark.line
    for group in groups:
        text = ",".join(item.value for item in group)
        if (has_spaces and _NUMBER_WITH_COMMAS.fullmatch(text)) or re.search(r"\d,000\b", text):
            raise yaml.MarkedYAMLError(
                problem=f"{text:.40} could be one number or several; write numbers without thousands separators, "
                "with a decimal point, and with a space after each comma",
                problem_mark=group[0].start_mark,
            )


def _parse_yaml(text: bytes, name: str) -> Any:
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _validate_nodes(root)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        # An unclosed bracket or quote is detected only on a later line.
        context = f"{error.context} from line {error.context_mark.line + 1}, " if error.context_mark else ""
        hint = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        if "\N{NO-BREAK SPACE}".encode() in text:
            hint += "; replace the no-break spaces, which come with text copied from a page, by plain ones"
        raise InputError(f"{name}{line}: {context}{error.problem}{hint}") from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"{name}: byte {error.position} is not UTF-8 text; save the file as UTF-8") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{name}: {error}") from None
    except RecursionError:
        raise InputError(f"{name}: nested too deeply") from None


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the top-level mapping of the YAML file at `path`. Raise `InputError` if it is unreadable or invalid."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if len(text) > MAX_FILE_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_FILE_BYTES // 1024} KiB")
    content = _parse_yaml(text, str(path))
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected lines of `key: value`, with a space after each colon")
    return content


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `["scheme.phases=3"]` into `{"scheme.phases": 3}`. Values are YAML."""
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set {assignment}: expected KEY=VALUE, such as scheme.phases=3")
        overrides[key.strip()] = _parse_yaml(os.fsencode(value), f"--set {key}")
    return overrides
