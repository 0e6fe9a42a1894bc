"""Writing HDF5 to a disk that may fill up."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py


class _DeferredErrorFile(io.FileIO):
    """Defers the first write error. HDF5 cannot close a file after such an error, and may then crash the process."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        remainder = memoryview(data)
        with self._defer_errors():
            while remainder:
                remainder = remainder[super().write(remainder) :]
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        with self._defer_errors():
            super().truncate(size)
        return size or 0

    @contextmanager
    def _defer_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = self.error or error


@contextmanager
def open_for_update(path: Path) -> Iterator[Any]:
    """Yield `path` opened in h5py without a chunk cache. A failed write raises its `OSError` when the block exits."""
    with _DeferredErrorFile(path, "r+") as raw_file:
        try:
            with h5py.File(raw_file, "r+", rdcc_nbytes=0) as file:
                yield file
        finally:
            if raw_file.error:
                raise raw_file.error
