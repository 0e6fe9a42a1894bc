"""Stores a round's updates in blocks of senders, on the compute device and with bounded memory."""

import pickle
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Protocol

import numpy as np
import torch

from hil.arrays import Array, Floats, Ints, Numbers, to_numpy
from hil.errors import AirsumError
from hil.learning.arrays import convert_like, get_array_module, sum_rows

MAX_RESIDENT_BYTES = 1 << 30
"""On the CPU, updates beyond this total size are written to a temporary file."""
MAX_RESIDENT_GPU_FRACTION = 0.25
"""The same limit on a GPU, as a fraction of the memory that other processes leave. Both are design choices."""


class UpdateSegment(Protocol):
    """A contiguous range of columns of a (sender_count, parameter_count) matrix of updates."""

    @property
    def length(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    def mix(self, weights: Floats) -> Array:
        """Return the weighted sum of the rows as a new array: (sender_count,) -> (length,)."""

    def get_row(self, index: int) -> Array: ...

    def compute_sums(self) -> tuple[Array, Array]:
        """Return each row's sum and sum of squares: both (sender_count,)."""


@dataclass(frozen=True)
class DenseSegment:
    """An `UpdateSegment` that is stored as a matrix."""

    values: Array
    """(sender_count, length)."""

    @property
    def length(self) -> int:
        return int(self.values.shape[1])

    @property
    def nbytes(self) -> int:
        return int(self.values.nbytes)

    def mix(self, weights: Floats) -> Array:
        if len(weights) == 1:  # NumPy does not use BLAS for this product, and takes ten times as long.
            return self.values[0] * weights.item()
        return convert_like(weights, self.values) @ self.values

    def get_row(self, index: int) -> Array:
        return self.values[index]

    def compute_sums(self) -> tuple[Array, Array]:
        return sum_rows(self.values), get_array_module(self.values).linalg.vecdot(self.values, self.values)


class UpdateBlock:
    """The updates of a group of senders: the concatenated segments, each row clipped to an L2 norm of `clip_norm`."""

    def __init__(self, segments: Sequence[UpdateSegment], clip_norm: float | None = None) -> None:
        self._segments = segments
        self.length, self.nbytes = (
            sum(segment.length for segment in segments),
            sum(segment.nbytes for segment in segments),
        )
        sums, square_sums = (
            sum(remainder, first)
            for first, *remainder in zip(*(segment.compute_sums() for segment in segments), strict=True)
        )
        self.device = torch.device(sums.device)
        sums, square_sums = to_numpy(sums).astype(np.float64), to_numpy(square_sums).astype(np.float64)
        self._scales = clip_norm / np.maximum(np.sqrt(square_sums), clip_norm) if clip_norm else np.ones(len(sums))
        self.means, self.mean_squares = sums * self._scales / self.length, square_sums * self._scales**2 / self.length

    def mix(self, weights: Floats) -> Array:
        scaled_weights = weights * self._scales
        parts = [segment.mix(scaled_weights) for segment in self._segments]
        return parts[0] if len(parts) == 1 else get_array_module(parts[0]).concat(parts)

    def each_row(self) -> Iterator[Array]:
        for index, scale in enumerate(self._scales.tolist()):
            parts = [segment.get_row(index) for segment in self._segments]
            row = get_array_module(parts[0]).concat(parts)
            row *= scale
            yield row


class RoundUpdates:
    """The `Updates` that schemes receive. Only results of one row's size are copied from a GPU to the host."""

    def __init__(self, senders: Ints, blocks: Iterator[UpdateBlock]) -> None:
        self.senders = senders
        self._resident_blocks: list[UpdateBlock] = []
        self._file: IO[bytes] | None = None
        self._offsets: list[int] = []
        means, mean_squares, total_bytes = [], [], 0
        max_resident_bytes = None  # Evaluated once, so that the resident blocks precede the others.
        for block in blocks:
            if max_resident_bytes is None:
                max_resident_bytes = _get_max_resident_bytes(block.device)
            self.length = block.length
            means.append(block.means)
            mean_squares.append(block.mean_squares)
            total_bytes += block.nbytes
            if total_bytes <= max_resident_bytes:
                self._resident_blocks.append(block)
            else:
                self._spill_block(block)
        self._means: Floats = np.concatenate(means)
        self._mean_squares: Floats = np.concatenate(mean_squares)

    def means(self) -> Floats:
        return self._means

    def mean_squares(self) -> Floats:
        return self._mean_squares

    def mix(self, weights: Numbers) -> Numbers:
        return to_numpy(self.mix_on_device(weights))

    def each_row(self) -> Iterator[Numbers]:
        return (to_numpy(row) for block in self._iter_blocks() for row in block.each_row())

    def dense(self) -> Numbers:
        return self._dense

    @cached_property
    def _dense(self) -> Numbers:
        dtype = next(self.each_row()).dtype
        return np.fromiter(self.each_row(), np.dtype((dtype, (self.length,))), len(self.senders))

    def mix_on_device(self, weights: Numbers) -> Array:
        total, end = None, 0
        for block in self._iter_blocks():
            start, end = end, end + len(block.means)
            if total is None:
                total = block.mix(weights[start:end])
            else:
                total += block.mix(weights[start:end])
        return total

    def _iter_blocks(self) -> Iterator[UpdateBlock]:
        yield from self._resident_blocks
        for offset in self._offsets:
            assert self._file
            self._file.seek(offset)
            yield pickle.load(self._file)

    def _spill_block(self, block: UpdateBlock) -> None:
        if not self._file:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 - Unnamed, so even SIGKILL leaves no file.
            weakref.finalize(self, self._file.raw.close)
        self._offsets.append(self._file.tell())
        try:
            pickle.dump(block, self._file, protocol=5)
            self._file.flush()
        except OSError as error:
            raise AirsumError(
                f"the updates of {len(self.senders)} devices do not fit in {tempfile.gettempdir()} ({error.strerror}); "
                "set TMPDIR to a directory on a larger disk, or lower training.devices_per_round"
            ) from error


def _get_max_resident_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info(device)
        return MAX_RESIDENT_GPU_FRACTION * (free_bytes + torch.cuda.memory_reserved(device))
    return MAX_RESIDENT_BYTES
