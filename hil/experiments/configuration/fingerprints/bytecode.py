"""A function's code in a form that does not depend on its file, comments, docstring or line breaks.

Bytecode replaces the source text here. It exists also for code from a notebook or a prompt, and it describes what
will run, even if the file was edited after its import.
"""

import bisect
import dis
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

LAYOUT_OPCODES = {"NOP", "NOT_TAKEN", "EXTENDED_ARG", "PUSH_NULL"}
"""The compiler emits these depending on line breaks, and on whether the same file or cell imports a name."""


class Operation(NamedTuple):
    name: str
    argument: Any


class Reference(NamedTuple):
    """A read of a global or enclosed variable, such as `config.layers["width"]`."""

    variable: str
    is_global: bool
    accessors: tuple[Operation, ...]
    """The attributes (`LOAD_ATTR`) and constant subscripts (`LOAD_CONST`) that follow the variable."""


def list_operations(code: CodeType) -> list[Operation]:
    """Return the normalized instructions. A jump's argument is the index of its target."""
    offsets: list[int] = []
    operations: list[Operation] = []
    for instruction in dis.get_instructions(code):
        name, argument = instruction.opname.replace("_BORROW", ""), instruction.argval
        if name in LAYOUT_OPCODES:
            continue
        if name.count("_FAST") == 2:  # Two instructions on one line are fused, as in STORE_FAST_LOAD_FAST.
            first, second, _ = name.split("_FAST")
            operations += Operation(f"{first}_FAST", argument[0]), Operation(f"{second[1:]}_FAST", argument[1])
            offsets += instruction.offset, instruction.offset
            continue
        if (name, argument) == ("STORE_NAME", "__firstlineno__"):
            operations[-1] = Operation("LOAD_CONST", None)
        name = "JUMP" + name if instruction.opcode in dis.hasjump else name.replace("LOAD_SMALL_INT", "LOAD_CONST")
        operations.append(Operation(name, argument))
        offsets.append(instruction.offset)
    return [
        Operation(name, bisect.bisect_left(offsets, argument) if name.startswith("JUMP") else argument)
        for name, argument in operations
    ]


def find_references(code: CodeType) -> Iterator[Reference]:
    """Yield the variables that `code` and the functions and classes defined in it read from outside."""
    operations = list_operations(code)
    for index, (name, argument) in enumerate(operations):
        if isinstance(argument, CodeType):
            nested = find_references(argument)
            yield from (
                reference for reference in nested if reference.is_global or reference.variable in code.co_freevars
            )
        elif name in ("LOAD_GLOBAL", "LOAD_NAME") or (name == "LOAD_DEREF" and argument in code.co_freevars):
            yield Reference(argument, name != "LOAD_DEREF", tuple(_find_accessors(operations, index + 1)))


def _find_accessors(operations: list[Operation], index: int) -> Iterator[Operation]:
    while index + 1 < len(operations):
        operation = operations[index]
        is_subscript = operation.name == "LOAD_CONST" and operations[index + 1] == _SUBSCRIPT
        if operation.name != "LOAD_ATTR" and not is_subscript:
            return
        yield operation
        index += 1 + is_subscript


_SUBSCRIPT = list_operations((lambda items, key: items[key]).__code__)[-2]
