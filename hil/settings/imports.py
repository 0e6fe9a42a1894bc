"""Imports user code that settings name as `module:object`."""

import inspect
import pkgutil
import sys
from annotationlib import Format
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from hil.errors import InputError
from hil.settings.objects import AIRSUM_PACKAGES, reject_stored_object

IMPORT_MACHINERY = ("importlib", "_frozen_importlib", "_frozen_importlib_external", "pkgutil")
"""These packages import on behalf of their caller."""

_user_packages = {"__main__"}
"""The top-level modules whose imports may be served from the user's directories."""


class _UserModuleFinder:
    """Finds a top-level module in the user's directories, but only for `import_object` and for the user's own code.

    The directories are not put on `sys.path`. There, a library that tries an optional import, as PyTorch does with
    `dill` and `cuda`, would run any file of that name.
    """

    def __init__(self, directories: Sequence[Path]) -> None:
        self._directories = list(dict.fromkeys(map(str, directories)))

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if path is not None:  # A submodule is found through its package.
            return None
        importer = _find_importer(sys._getframe(1))
        if importer != __name__ and importer.partition(".")[0] not in _user_packages:
            return None
        if spec := PathFinder.find_spec(name, self._directories):
            _user_packages.add(name)
        return spec


def _find_importer(frame: FrameType | None) -> str:
    """Return the name of the module whose code started the import that is running in `frame`."""
    while frame:
        module_name = str(frame.f_globals.get("__name__"))
        if module_name.partition(".")[0] not in IMPORT_MACHINERY:
            return module_name
        frame = frame.f_back
    return ""


@contextmanager
def allow_imports_from(*directories: Path) -> Iterator[None]:
    """Inside the block, the user's code can import from `directories` and the working directory.

    Installed packages take precedence. Wrap a whole run in it, since a user's module may import others at any time.
    """
    finder = _UserModuleFinder([*directories, Path.cwd()])
    sys.meta_path.append(finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


@contextmanager
def reimport_user_modules(module_directory: Path) -> Iterator[None]:
    """Inside the block, the modules of `module_directory` and the working directory are read from their files again.

    The block sees the code that a new process would see, and leaves the modules of this process as they were.
    """
    directories = {module_directory.absolute(), Path.cwd()}

    def pop_user_modules() -> dict[str, ModuleType]:
        top_level = [(name, module) for name, module in list(sys.modules.items()) if "." not in name]
        packages = {name for name, module in top_level if _get_parent_directory(module) in directories}
        packages = (packages | _user_packages) - {"__main__", *AIRSUM_PACKAGES}
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}

    hidden_modules = pop_user_modules()
    try:
        yield
    finally:
        pop_user_modules()
        sys.modules.update(hidden_modules)


def _get_parent_directory(module: ModuleType) -> Path | None:
    """Return the directory in which a top-level module or package was found."""
    if not (spec := getattr(module, "__spec__", None)) or not spec.has_location:
        return None
    return Path(spec.origin).parents[0 if spec.submodule_search_locations is None else 1]


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature with annotations as strings, since they may use names that only a type checker imports."""
    return inspect.signature(function, annotation_format=Format.STRING)


def import_object(name: str, module_directory: Path) -> Any:
    """Import `module:object`, searching installed packages, then `module_directory`, then the working directory."""
    reject_stored_object(name)
    try:
        with allow_imports_from(module_directory):
            return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise InputError(
            f"cannot import {name}: {error}; install its module or put it in {module_directory}"
        ) from error
