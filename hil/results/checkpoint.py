"""`checkpoint.pt`, which holds only built-in values and tensors, so that loading it executes no code."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.serialization import config

from hil.errors import AirsumError, InputError
from hil.learning.device_state import ImmutableState
from hil.link import State
from hil.results.files import check_version, replace_atomically

FORMAT_VERSION = 3
_ARRAY_KEY = "numpy.ndarray"
"""The only key of a dict that encodes a NumPy array."""


class DamagedCheckpointError(InputError):
    """A checkpoint fails its checksum or cannot be deserialized."""


def encode_state(value: Any, copy: bool = True) -> Any:
    """Return a deep copy of the state `value`, converted to the types that a checkpoint can store.

    Arrays are shared instead of copied inside an `ImmutableState`, or if `copy` is False.
    """
    copy = copy and not isinstance(value, ImmutableState)
    if isinstance(value, np.generic):
        return value.item()
    if value is None:
        return value
    for scalar_type in (bool, int, float, complex, str):
        if isinstance(value, scalar_type):
            return scalar_type(value)  # type: ignore[arg-type]  # A subclass, such as Metric, could not be loaded.
    if isinstance(value, np.ndarray):
        return {_ARRAY_KEY: torch.from_numpy(value.copy() if copy else np.require(value, requirements=["C", "W"]))}
    if isinstance(value, torch.Tensor):
        return value.detach().clone() if copy else value.detach()
    if isinstance(value, dict):
        return {encode_state(key): encode_state(item, copy) for key, item in value.items()}
    if isinstance(value, list):
        return [encode_state(item, copy) for item in value]
    if isinstance(value, tuple):
        return tuple(encode_state(item, copy) for item in value)
    raise AirsumError(
        f"a checkpoint cannot hold a {type(value).__name__}; state() may return built-in values and arrays"
    )


def decode_state(value: Any) -> Any:
    """Invert `encode_state`. The returned arrays and tensors share their memory with `value`."""
    if isinstance(value, dict):
        return (
            value[_ARRAY_KEY].numpy()
            if _ARRAY_KEY in value
            else {key: decode_state(item) for key, item in value.items()}
        )
    return type(value)(map(decode_state, value)) if isinstance(value, list | tuple) else value


def save_tensors(path: Path, content: dict[str, Any]) -> None:
    """Atomically write `content` to `path` in torch's format, with checksums."""
    with (
        replace_atomically(path) as temporary_path,
        temporary_path.open("wb") as file,
        config.patch("save.compute_crc32", True),  # type: ignore[attr-defined]
    ):
        try:
            torch.save(content, file)
        except RuntimeError as error:  # After a failed write, torch raises this when it closes the archive.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def save_checkpoint(path: Path, encoded_state: State) -> None:
    """Write `encoded_state`, a result of `encode_state`, with the current format version."""
    save_tensors(path, {"format_version": FORMAT_VERSION, "state": encoded_state})


def load_tensors(path: Path, *, mmap: bool = False) -> Any:
    """Load a torch file without executing code, or raise `DamagedCheckpointError`.

    With `mmap`, a tensor's values are read from the file only when they are used.
    """
    try:
        with zipfile.ZipFile(path) as archive:  # Torch writes a checksum for each member, but never verifies it.
            if archive.testzip():
                raise zipfile.BadZipFile
        return torch.load(path, weights_only=True, mmap=mmap)
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, EOFError, OSError, ValueError) as error:
        raise DamagedCheckpointError(f"{path} is damaged or is not a checkpoint") from error


def load_checkpoint(path: Path) -> State:
    """Return the stored state, with the file's `format_version` added to it."""
    content = load_tensors(path, mmap=True)
    check_version(path, content, FORMAT_VERSION)
    return dict(decode_state(content["state"]), format_version=content["format_version"])
