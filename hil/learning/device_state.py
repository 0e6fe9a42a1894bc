"""State that belongs to a device and persists across rounds, such as a control variate or an error-feedback residual.

A round works on a `DeviceState`, stages it, and commits it only if it used that device. Stored values are never
modified, so a rollback and a checkpoint need no copy. This module imports PyTorch only when it is given a tensor.
"""

import copy
import ctypes
import mmap
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from hil.arrays import Array
from hil.errors import AirsumError

type Owner = int | str
"""A device index, or a name for state that belongs to no device."""

MAX_RESIDENT_BYTES = 1 << 30
"""Arrays beyond this total size are written to temporary files. The value is a design choice."""
MIN_FILE_BYTES = 1 << 16
"""Smaller arrays stay in memory, because Linux limits a process to about 65,000 file mappings."""
TRIM_INTERVAL_BYTES = 1 << 25
"""The heap is trimmed each time that this many bytes have moved to files. The value is a design choice."""


class ImmutableState(dict[Any, Any]):
    """State whose arrays are never modified, so that a checkpoint may refer to them instead of copying them."""


class DeviceState(MutableMapping[str, Any]):
    """One owner's entries during a round. An entry is copied when it is first read, so it may be modified in place."""

    def __init__(self, stored_entries: Mapping[str, Any]) -> None:
        self._entries = dict(stored_entries)
        self._shared_names = set(stored_entries)

    def __getitem__(self, name: str) -> Any:
        if name in self._shared_names:
            self[name] = _copy_value(self._entries[name])
        return self._entries[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._entries[name] = value
        self._shared_names.discard(name)

    def __delitem__(self, name: str) -> None:
        del self._entries[name]
        self._shared_names.discard(name)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def get_stored_entries(self) -> dict[str, Any]:
        """Return the entries in the store's representation, without copying those that were not read."""
        return dict(self._entries)


class DeviceStateStore:
    """Holds each owner's committed state, and the state that the current round has staged."""

    def __init__(self, max_resident_bytes: int = MAX_RESIDENT_BYTES) -> None:
        """`max_resident_bytes` limits the committed and the staged arrays together."""
        self._max_resident_bytes = max_resident_bytes
        self._committed: dict[Owner, dict[str, Any]] = {}
        self._staged: dict[Owner, dict[str, Any]] = {}
        self._untrimmed_bytes = 0
        self.resident_bytes = 0
        """The size of the arrays that are not in files. One that is both committed and staged counts twice."""

    def read_state(self, owner: Owner) -> DeviceState:
        """Return the committed state of `owner`, which is empty at first. Changing it does not affect the store."""
        return DeviceState(self._committed.get(owner, {}))

    def stage_state(self, owner: Owner, state: Mapping[str, Any]) -> None:
        """Keep `state` until the round ends. Its arrays are not copied, so the caller must not modify them again."""
        entries = state.get_stored_entries() if isinstance(state, DeviceState) else state
        self._release_entries(self._staged.pop(owner, {}))
        self._staged[owner] = {name: self._store_value(value) for name, value in entries.items()}

    def commit_round(self, owners: Iterable[Owner]) -> None:
        """Commit the staged states of `owners`, and discard all other staged states."""
        for owner in owners if self._staged else ():
            if owner in self._staged:
                self._release_entries(self._committed.get(owner, {}))
                self._committed[owner] = self._staged.pop(owner)
        self.discard_round()

    def discard_round(self) -> None:
        """Discard all staged states."""
        while self._staged:
            self._release_entries(self._staged.popitem()[1])

    def get_state(self, *, includes_staged: bool = False) -> ImmutableState:
        """Return the committed entries by owner, with all arrays on the CPU. Later rounds do not change the result.

        With `includes_staged`, the result is what a commit of all staged states would give.
        """
        states = self._committed | self._staged if includes_staged else self._committed
        return ImmutableState(
            {
                owner: {name: _get_host_value(value) for name, value in entries.items()}
                for owner, entries in states.items()
            }
        )

    def restore(self, state: Mapping[Owner, Mapping[str, Any]]) -> None:
        """Replace all states by `state`, a result of `get_state`."""
        self._committed, self._staged, self.resident_bytes = {}, {}, 0
        for owner, entries in state.items():
            self.stage_state(owner, entries)
        self.commit_round(state)

    def _store_value(self, value: Any) -> Any:
        byte_count = _count_bytes(value)
        if byte_count >= MIN_FILE_BYTES and self.resident_bytes + byte_count > self._max_resident_bytes:
            self._untrimmed_bytes += byte_count
            if self._untrimmed_bytes >= TRIM_INTERVAL_BYTES:
                self._untrimmed_bytes = 0
                _trim_heap()
            return _FileArray(value)
        self.resident_bytes += byte_count
        return value

    def _release_entries(self, entries: Mapping[str, Any]) -> None:
        self.resident_bytes -= sum(map(_count_bytes, entries.values()))


class _FileArray:
    """An array or a tensor in an unnamed temporary file, which is deleted with the last reference to its values."""

    def __init__(self, array: Array) -> None:
        self._device = array.device
        if isinstance(array, np.ndarray):
            self._mapping = _map_to_file(array.ravel().view(np.uint8))
            self.values: Array = np.frombuffer(self._mapping, array.dtype).reshape(array.shape)
        else:
            import torch

            host_tensor = array.detach().cpu().resolve_conj().contiguous()
            self._mapping = _map_to_file(host_tensor.view(-1).view(torch.uint8).numpy())
            self.values = torch.frombuffer(self._mapping, dtype=array.dtype).reshape(array.shape)

    def load_copy(self) -> Array:
        """Return a copy on the original compute device, and release the file's pages from this process."""
        values = self.values.copy() if isinstance(self.values, np.ndarray) else self.values.to(self._device, copy=True)
        self._mapping.madvise(mmap.MADV_DONTNEED)
        return values


def _map_to_file(content: Array) -> mmap.mmap:
    try:
        with tempfile.TemporaryFile() as file:
            file.write(content.data)
            file.flush()
            return mmap.mmap(file.fileno(), 0, trackfd=False)
    except OSError as error:
        raise AirsumError(
            f"the devices' states do not fit in {tempfile.gettempdir()} ({error.strerror}); "
            "set TMPDIR to a directory on a larger disk"
        ) from error


def _trim_heap() -> None:
    """Return freed heap memory to the system.

    glibc cannot reuse a freed tensor for an aligned allocation of the same size, so without this call the process
    grows by the size of every array that moves to a file.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)


def _is_dense_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor) and value.layout == torch.strided


def _count_bytes(value: Any) -> int:
    return int(value.nbytes) if isinstance(value, np.ndarray) or _is_dense_tensor(value) else 0


def _copy_value(value: Any) -> Any:
    if isinstance(value, _FileArray):
        return value.load_copy()
    if _is_dense_tensor(value):
        return value.detach().clone().requires_grad_(value.requires_grad)
    return copy.deepcopy(value)


def _get_host_value(value: Any) -> Any:
    if isinstance(value, _FileArray):
        return value.values
    return value.detach().cpu() if _is_dense_tensor(value) else value
