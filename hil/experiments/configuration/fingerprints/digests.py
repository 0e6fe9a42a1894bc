"""Digests of a Python object's structure, parameters and code that are the same in every process.

The user's classes and functions are hashed with their code and the variables that they read. Those of installed
packages are hashed by name, and the digest lists the versions of those packages. A resource such as a file, a logger
or a random generator is hashed only by its type.

Stored runs contain these digests, so a change to their names or to their computation needs a migration.
"""

import dataclasses
import enum
import functools
import hashlib
import inspect
import numbers
import os
import sys
import sysconfig
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Set
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
from pydantic import BaseModel

from hil.experiments.configuration.fingerprints.bytecode import Reference, find_references, list_operations
from hil.experiments.configuration.fingerprints.versions import PYTHON, append_versions, get_package_name
from hil.settings.objects import AIRSUM_PACKAGES

STRUCTURE = "its structure or parameters"
INITIAL_WEIGHTS = "its initial weights"
CODE_PREFIX = "the code of "

DIGEST_LENGTH = 16
MAX_DEPTH = 150
"""Values that are nested deeper are hashed only by their type, to stay within Python's recursion limit."""
_STANDARD_LIBRARY = sysconfig.get_path("stdlib"), "<frozen"
_SCALAR_TYPES = numbers.Number, str, bytes, range, slice, np.generic, np.dtype, type(None), type(...)
_RECORD_TYPES = SimpleNamespace, Namespace, BaseModel


def compute_digests(root: object) -> dict[str, str]:
    """Return a digest for each component of `root`, by a name that completes "it differs in ..."."""
    hasher = _ObjectHasher()
    hasher.hash_root(root)
    hasher.package_names[INITIAL_WEIGHTS] = hasher.package_names[STRUCTURE]  # Their initializers draw the weights.
    return {
        name: append_versions(digest.hexdigest()[:DIGEST_LENGTH], hasher.package_names[name])
        for name, digest in hasher.components.items()
    }


class _ObjectHasher:
    def __init__(self) -> None:
        self.components: dict[str, Any] = defaultdict(hashlib.sha256)
        self.package_names: dict[str, set[str]] = defaultdict(set)
        """For each component, the installed packages that its digest depends on."""
        self._torch: Any = sys.modules.get("torch")  # Without it, no object holds a tensor.
        self._component = STRUCTURE
        self._ancestor_ids: list[int] = []
        self._instances: dict[int, tuple[int, object]] = {}
        self._definitions: dict[int, object] = {}
        self._pending: deque[type | FunctionType] = deque()
        self._variables: set[tuple[str, int]] = set()

    def hash_root(self, root: object) -> None:
        self._hash_component(STRUCTURE, root)
        while self._pending:
            definition = self._pending.popleft()
            if isinstance(definition, type):
                self._hash_class(definition)
            else:
                self._hash_function(definition)

    def _hash_component(self, name: str, value: object, package_names: Iterable[str] = ()) -> None:
        self._component, self._instances = name, {}
        self.package_names[name].update(package_names)
        self.components[name].update(self._describe(value).encode(errors="backslashreplace"))

    def _hash_class(self, cls: type) -> None:
        members = {name: value for name, value in vars(cls).items() if _is_user_defined_member(name, value)}
        if issubclass(cls, BaseModel):
            members |= {name: field.default for name, field in cls.model_fields.items()}
        methods = {name: value for name, value in members.items() if hasattr(type(value), "__get__")}
        package_names = _find_packages(cls)  # A base class may add members, such as pydantic's inherited fields.
        outline = cls.__bases__, methods, sorted(members)
        self._hash_component(f"the class {cls.__name__}", outline, {PYTHON, *package_names})
        for name in sorted(members.keys() - methods.keys()):
            self._hash_component(f"the value of {cls.__name__}.{name}", members[name], package_names)

    def _hash_function(self, function: FunctionType) -> None:
        code, name = function.__code__, function.__code__.co_qualname.rpartition("<locals>.")[2]
        self._hash_component(f"{CODE_PREFIX}{name}", code, [PYTHON])
        if function.__defaults__ or function.__kwdefaults__:
            self._hash_component(f"the default arguments of {name}", (function.__defaults__, function.__kwdefaults__))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for reference in find_references(code):
            try:
                scope = function.__globals__ if reference.is_global else None
                value = cells[reference.variable].cell_contents if scope is None else scope[reference.variable]
            except KeyError, ValueError:  # A built-in, or a variable that is not assigned yet.
                continue
            package_names = _find_packages(value) if isinstance(value, type | ModuleType) else set()
            path, value = _follow_accessors(reference, value)
            if (path, id(value)) not in self._variables:
                self._variables.add((path, id(value)))
                self._hash_component(f"the value of {path}", value, package_names)

    def _describe(self, value: Any) -> str:
        """Return a string that identifies `value`, and queue the user's classes and functions that it refers to."""
        if isinstance(value, enum.Enum):
            self._record_packages(type(value))
            return f"{value.name}={self._describe(value.value)}"
        if isinstance(value, _SCALAR_TYPES):
            return repr(value.item() if isinstance(value, np.generic) else value)
        if id(value) in self._ancestor_ids or len(self._ancestor_ids) >= MAX_DEPTH:
            return type(value).__name__
        if hasattr(value, "__dict__") and not isinstance(value, type | FunctionType):
            if id(value) in self._instances:  # A shared layer, or a node that many others refer to.
                return f"instance {self._instances[id(value)][0]}"
            self._instances[id(value)] = len(self._instances), value
        self._ancestor_ids.append(id(value))
        try:
            description = self._describe_composite(value).encode(errors="backslashreplace")
            return hashlib.sha256(description).hexdigest()  # Bounds the length of a nested value's description.
        finally:
            self._ancestor_ids.pop()

    def _describe_composite(self, value: Any) -> str:
        torch = self._torch
        if isinstance(value, type | FunctionType):
            return self._describe_definition(value)
        if isinstance(value, CodeType):
            return self._describe(list_operations(value))
        if torch and isinstance(value, torch.Tensor):
            return self._describe_tensor(value, isinstance(value, torch.nn.Parameter) or not value.is_leaf)
        if torch and isinstance(value, torch.nn.Module):
            return self._describe_module(value)
        if isinstance(value, Mapping) and value is not os.environ and value is not sys.modules:
            return str(sorted(f"{self._describe(key)}: {self._describe(item)}" for key, item in value.items()))
        if isinstance(value, Set):
            return str(sorted(map(self._describe, value)))
        if isinstance(value, list | tuple | deque):
            return f"[{', '.join(map(self._describe, value))}]"
        if hasattr(type(value), "__array__"):
            array = np.asarray(value)
            content = self._describe(array.tolist()) if array.dtype.hasobject else _hash_bytes(array)
            return f"array {array.dtype} {array.shape} {content}"
        if torch and isinstance(value, torch.dtype):
            return str(value)
        if isinstance(value, BuiltinFunctionType | ModuleType):
            self._record_packages(value if isinstance(value, ModuleType) else inspect.getmodule(value) or type(value))
        return f"{self._describe(type(value))}({self._describe(_get_parameters(value))})"

    def _record_packages(self, source: type | FunctionType | ModuleType) -> None:
        self.package_names[self._component].update(_find_packages(source))

    def _describe_definition(self, definition: type | FunctionType) -> str:
        self._record_packages(definition)
        if not _is_user_definition(definition):
            wrapped = vars(definition).get("__wrapped__") if isinstance(definition, FunctionType) else None
            return definition.__name__ + (f"({self._describe(wrapped)})" if wrapped else "")
        if id(definition) not in self._definitions:
            self._definitions[id(definition)] = definition
            self._pending.append(definition)
        return definition.__name__

    def _describe_module(self, module: Any) -> str:
        """Describe a torch module without its training mode and empty hook tables. Submodules keep their order."""
        module = module._modules.get("_orig_mod", module)  # The wrapper of `torch.compile` differs by process.
        base_attributes = _get_module_base_attributes()
        parameters, buffers = dict(module.named_parameters(recurse=False)), dict(module.named_buffers(recurse=False))
        attributes = {
            name: value
            for name, value in vars(module).items()
            if name not in base_attributes and f"{name}_orig" not in parameters  # A weight that a hook recomputes.
        }
        tensors = [f"{name}: {self._describe_tensor(value, True)}" for name, value in (parameters | buffers).items()]
        hooks = [list(getattr(module, name).values()) for name in ("_forward_pre_hooks", "_forward_hooks")]
        return self._describe((type(module), attributes, tensors, hooks, list(module._modules.items())))

    def _describe_tensor(self, tensor: Any, is_weight: bool) -> str:
        """Describe a tensor. The values of the root object's weights are hashed into `INITIAL_WEIGHTS` instead."""
        if self._torch.nn.parameter.is_lazy(tensor):
            return "uninitialized tensor"
        description = f"tensor {tensor.dtype} {tuple(tensor.shape)} {tensor.requires_grad}"
        if tensor.is_meta:
            return description
        values = (tensor.dequantize() if tensor.is_quantized else tensor).detach().cpu().to_dense()
        flat_values = values.resolve_conj().resolve_neg().contiguous().as_strided((values.numel(),), (1,))
        content = _hash_bytes(flat_values.view(self._torch.uint8).numpy())
        if is_weight and self._component == STRUCTURE:
            self.components[INITIAL_WEIGHTS].update(content.encode())
            return description
        return f"{description} {content}"


def _hash_bytes(array: np.ndarray) -> str:
    return hashlib.sha256(np.ravel(array).view(np.uint8).data).hexdigest()


@functools.cache
def _get_module_base_attributes() -> frozenset[str]:
    return frozenset(vars(sys.modules["torch"].nn.Module()))


def _find_packages(source: type | FunctionType | ModuleType) -> set[str]:
    """Return the installed packages that define `source` or its base classes. Python's built-ins count as stable."""
    definitions = source.__mro__ if isinstance(source, type) else (source,)
    module_names = {_get_origin(definition)[0] for definition in definitions if not _is_user_definition(definition)}
    return {get_package_name(name) for name in module_names - {"builtins", ""}}


def _get_origin(definition: type | FunctionType | ModuleType) -> tuple[str, str]:
    """Return the module name and the file of `definition`. Either is "" if it is unknown."""
    if isinstance(definition, FunctionType):  # `functools.wraps` overwrites `__module__`.
        return definition.__globals__.get("__name__", ""), definition.__code__.co_filename
    module_name = definition.__name__ if isinstance(definition, ModuleType) else definition.__module__
    return module_name, getattr(sys.modules.get(module_name), "__file__", None) or ""


def _is_user_definition(definition: type | FunctionType | ModuleType) -> bool:
    """Return whether `definition` belongs neither to Python, nor to airsum, nor to an installed package."""
    module_name, file = _get_origin(definition)
    if not file and module_name.partition(".")[0] in {*sys.stdlib_module_names, "torch"}:
        return False
    is_installed = file.startswith(_STANDARD_LIBRARY) or "site-packages" in file or "dist-packages" in file
    return not is_installed and module_name.partition(".")[0] not in AIRSUM_PACKAGES


def _is_user_defined_member(name: str, value: object) -> bool:
    """Return False for what Python, dataclasses and pydantic add to a class."""
    if name.startswith("__") and name.endswith("__"):
        return isinstance(value, FunctionType) and not name.startswith("__annotate")
    return name != "_abc_impl"


def _get_parameters(value: Any) -> object:
    """Return what determines the behaviour of an object that is neither a container nor a definition."""
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, functools.cached_property):
        return value.func
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, staticmethod | classmethod) or "__wrapped__" in getattr(value, "__dict__", ()):
        return value.__wrapped__
    cls = type(value)
    is_record = isinstance(value, _RECORD_TYPES) or dataclasses.is_dataclass(value)
    if is_record or _is_user_definition(cls):
        return dict(_iterate_attributes(value))
    if callable(value) or cls.__module__.partition(".")[0] in AIRSUM_PACKAGES:  # E.g. a C function or built-in scheme.
        public = {name: item for name, item in _iterate_attributes(value) if not name.startswith("_")}
        return getattr(value, "__name__", None), public
    return None


def _iterate_attributes(value: object) -> Iterator[tuple[str, object]]:
    yield from getattr(value, "__dict__", {}).items()
    for cls in filter(_is_user_definition, type(value).__mro__):
        for name, member in vars(cls).items():
            if isinstance(member, MemberDescriptorType) and hasattr(value, name):
                yield name, getattr(value, name)


def _follow_accessors(reference: Reference, value: Any) -> tuple[str, object]:
    """Narrow a variable to the part that is read, so that `args.width` does not depend on `args.rounds`."""
    path = reference.variable
    for operation, key in reference.accessors:
        is_attribute = operation == "LOAD_ATTR"
        members = getattr(value, "__dict__", None) if is_attribute else value
        if not isinstance(members, dict) or not isinstance(key, str | int) or key not in members:
            break
        path, value = f"{path}.{key}" if is_attribute else f"{path}[{key!r}]", members[key]
    return path, value
