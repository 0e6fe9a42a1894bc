"""The package versions under which a digest is valid.

A new release of Python, airsum or a library may rename its classes and attributes, or change its bytecode. So a digest
is stored as `DIGEST package==version ...`, and is compared only while those versions are installed.
"""

import importlib.metadata
import re
import sys
import sysconfig
from collections.abc import Iterable

from hil.settings.objects import AIRSUM_PACKAGES

PYTHON = "python"


def get_package_name(module_name: str) -> str:
    """Return the name of the package whose version covers the installed module `module_name`."""
    name = module_name.partition(".")[0]
    return PYTHON if name in sys.stdlib_module_names else "airsum" if name in AIRSUM_PACKAGES else name


def get_version(package_name: str) -> str:
    """Return the package's version, or "" if it declares none. For Python it is the minor version."""
    if package_name == PYTHON:
        return sysconfig.get_python_version()
    try:
        return importlib.metadata.version(package_name)
    except importlib.metadata.PackageNotFoundError:  # The distribution has another name, as that of `sklearn` does.
        return "".join(str(getattr(sys.modules.get(package_name), "__version__", "")).split())


def append_versions(digest: str, package_names: Iterable[str]) -> str:
    """Return `digest` followed by the installed version of each package."""
    return " ".join([digest, *(f"{name}=={get_version(name)}" for name in sorted(package_names))])


def is_outdated(digest: str) -> bool:
    """Return whether `digest` was computed with another version of a package than the installed one."""
    return any(get_version(name) != version for name, version in re.findall(r" (\w+)==(\S*)", digest))
