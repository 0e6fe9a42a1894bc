"""Atomic writes, locks and JSON files for results. A crash or a full disk loses nothing that was already saved."""

import json
import math
import os
import platform
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import numpy as np

from hil.errors import InputError

_EXACT_JSON_TYPES = frozenset({int, str, bool, type(None)})


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which atomically replaces `path` if the block exits normally."""
    temporary_path = path.with_name(f".{path.stem}.partial{path.suffix}")
    temporary_path.unlink(missing_ok=True)  # In an untrusted directory it could be a symlink to another file.
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if error.errno and not error.filename:  # The error of a failed write has no file name.
            error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def open_append_log(path: Path) -> Iterator[BinaryIO]:
    """Open the log at `path` for reading and appending. The caller must flush after every line."""
    file = path.open("a+b")
    try:
        yield file
    finally:
        with suppress(OSError):  # On a full disk, closing retries the failed write and would mask the first error.
            file.close()


def get_utc_timestamp() -> str:
    """Return the current time in ISO 8601, such as "2027-01-09T15:04:05.678Z"."""
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def check_output_directory(output_directory: Path) -> None:
    """Raise `InputError` if `output_directory` exists and is not a directory."""
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"{output_directory} is a file, but the results need a directory")


@contextmanager
def hold_file_lock(lock_file: Path, protected_path: Path) -> Iterator[None]:
    """Hold `lock_file`, so that no other process writes to `protected_path`. Missing parent directories are created."""
    try:
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(lock_file).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"{protected_path} is being written by another process") from None
    except OSError as error:
        raise InputError(f"cannot write to {protected_path}: {error.strerror}") from None
    with lock:
        yield


def lock_output_directory(output_directory: Path) -> AbstractContextManager[None]:
    """Create `output_directory` if necessary, and lock it against writes by other processes."""
    return hold_file_lock(output_directory / ".lock", output_directory)


def get_library_versions() -> dict[str, str]:
    """Return the versions of Python, airsum and its numerical and radio libraries, by name."""
    libraries = ("airsum", "numpy", "scipy", "torch", "torchvision", "pyadi-iio")
    return {name: version(name) for name in libraries} | {"python": platform.python_version()}


def write_text(path: Path, text: str) -> None:
    """Atomically write `text` to `path` as UTF-8."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def to_json_value(value: Any) -> Any:
    """Convert `value` to JSON types: arrays and tensors become lists, and non-finite numbers become None."""
    if type(value) in _EXACT_JSON_TYPES:
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, dict):
        return {str(key) if isinstance(key, str) else key: to_json_value(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [to_json_value(item) for item in value]
    if isinstance(value, np.ndarray) and value.dtype.kind in "iuf" and np.isfinite(value).all():
        return value.tolist()
    return to_json_value(value.tolist()) if hasattr(value, "tolist") else value


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Atomically write `content` to `path`, converted by `to_json_value`."""
    write_text(path, json.dumps(to_json_value(content), indent=2) + "\n")


def read_json(path: Path, max_version: int) -> dict[str, Any]:
    """Return the JSON object at `path`. Raise `InputError` if it is damaged or newer than `max_version`."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
    check_version(path, content, max_version)
    return dict(content)


def check_version(path: Path, content: object, max_version: int) -> None:
    """Raise `InputError` unless `content`, read from `path`, has a `format_version` of at most `max_version`."""
    stored_version = content.get("format_version") if isinstance(content, Mapping) else None
    if not isinstance(stored_version, int | np.integer):
        raise InputError(f"{path} was not written by airsum: it has no format_version")
    if stored_version > max_version:
        raise InputError(
            f"{path} has format version {stored_version}, but this airsum reads up to {max_version}; upgrade airsum"
        )
