"""Snapshots the Python values that a model's `forward` may read. A trace is valid only while they are unchanged.

A trace stores such values as constants. Without these snapshots, the stacked trainer would differ from the loop on a
model that counts its calls or reads a global that a callback changes, which `test_trainers.py` tests. Tracing again is
no substitute: it cannot see a counter that changes the operations only after many calls.
"""

import dis
import io
import pickle
import sys
import weakref
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from hil.learning.user_code import is_user_file

MAX_COMPARED_ELEMENTS = 100_000
"""Larger arrays are treated as data and compared by identity, which is fast enough for every round. A design choice."""
Variable = tuple[Mapping[str, Any], str]
"""A namespace, and a name in it."""


class PythonState:
    """The model's attributes, and the globals, closures and class attributes that the user's code in it can reach."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = list(model.modules())
        self._variables: list[Variable] = []
        self._cells: list[Any] = []
        self._model_tensor_ids = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        self._visited_ids: set[int] = set()
        for module in self._modules:
            self._visit_code(type(module))
        self.snapshot_attributes()  # Finds the functions and objects that the attributes hold.
        self.snapshot_external_values()

    def snapshot_attributes(self) -> bytes:
        """Return the serialized attributes of the model's modules."""
        return self._serialize_values([vars(module) for module in self._modules])

    def snapshot_external_values(self) -> bytes:
        """Return the serialized globals, class attributes and closure variables that the model's code can reach."""
        values = [namespace.get(name) for namespace, name in self._variables] + [
            cell.cell_contents for cell in self._cells
        ]
        return self._serialize_values(values) if values else b""

    def _serialize_values(self, values: Any) -> bytes:
        buffer = io.BytesIO()
        pickler = pickle.Pickler(buffer)
        pickler.persistent_id = self._get_persistent_id  # type: ignore[method-assign]
        pickler.dump(values)
        return buffer.getvalue()

    def _get_persistent_id(self, value: Any) -> int | tuple[int, ...] | None:
        """Return an identifier if `value` is compared by identity, or None if it is compared by content."""
        if isinstance(value, Tensor):
            return id(value), 0 if id(value) in self._model_tensor_ids else value._version
        if isinstance(value, Dataset | DataLoader) or (
            isinstance(value, np.ndarray) and value.size > MAX_COMPARED_ELEMENTS
        ):
            return id(value)
        if isinstance(value, type | FunctionType | ModuleType | nn.Module | weakref.ref):
            self._visit_code(value)
            return id(value)
        return None

    def _visit_code(self, code: Any) -> None:
        if id(code) in self._visited_ids:
            return
        self._visited_ids.add(id(code))
        if isinstance(code, type):
            for base in code.__mro__:
                if _is_user_module(sys.modules.get(base.__module__)):
                    self._watch_variables(
                        vars(base), [name for name in vars(base) if not name.startswith(("__", "_abc_"))]
                    )
        elif isinstance(code, ModuleType) and _is_user_module(code):
            self._watch_variables(
                vars(code), [name for name, value in vars(code).items() if isinstance(value, int | float)]
            )
        elif isinstance(code, FunctionType) and is_user_file(code.__code__.co_filename):
            self._watch_variables(code.__globals__, list(dict.fromkeys(_find_global_names(code.__code__))))
            self._cells += [cell for cell in code.__closure__ or () if not self._visit_if_code(cell.cell_contents)]

    def _watch_variables(self, namespace: Mapping[str, Any], names: list[str]) -> None:
        self._variables += [
            (namespace, name) for name in names if name in namespace and not self._visit_if_code(namespace[name])
        ]

    def _visit_if_code(self, value: Any) -> bool:
        """Return whether `value` is code. If so, watch the values that it reads instead of `value` itself."""
        value = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
        if is_code := isinstance(value, type | FunctionType | ModuleType):
            self._visit_code(value)
        return is_code


def _is_user_module(module: ModuleType | None) -> bool:
    """A notebook has no file, and the module of a class that came from another process may be missing here."""
    if module is None or module.__name__ == "__main__":
        return True
    return is_user_file(getattr(module, "__file__", None) or "<frozen")


def _find_global_names(code: CodeType) -> Iterator[str]:
    yield from (
        instruction.argval for instruction in dis.get_instructions(code) if instruction.opname.endswith("_GLOBAL")
    )
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _find_global_names(constant)
