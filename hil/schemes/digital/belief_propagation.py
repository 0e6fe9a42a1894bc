"""Layered sum-product decoding of a batch of LDPC blocks.

Beliefs and messages are likelihood ratios `r = P(0) / P(1)`, for which the sum-product rule needs no transcendental
function. A belief that leaves the range of float32, at an LLR of about 88, is final.
"""

import math
import threading
from functools import cache, lru_cache, partial
from typing import NamedTuple

import numpy as np

from hil.arrays import Floats, Ints
from hil.schemes.digital.base_graph import CORE_COLUMN_COUNT, CORE_LAYER_COUNT, INFO_COLUMN_COUNT, LIFTING_SIZE, SHIFTS

MAX_BLOCK_COUNT = 48
"""The number of blocks that are decoded together, a measured compromise between call overhead and cache misses."""
MAX_LLR = 20.0
"""The limit on the magnitude of a channel LLR, which leaves most of the range of float32 to the messages."""
MAX_PRODUCT = 1 - 2e-6
"""The factor on each check's product of soft bits, which keeps the messages of saturated bits finite."""
CACHE_LINE_BYTES = 64
CACHED_BATCH_COUNT = 64

_ONE, _TWO = np.array(1, np.float32), np.array(2, np.float32)
_BELOW_ONE = np.array(1 - 2.0**-24, np.float32)
"""No float32 quotient `2 / x` rounds to this value, so `_BELOW_ONE - 2 / x` is never zero and can be a divisor."""


class _Schedule(NamedTuple):
    """The order of the layers, and the cyclic shifts between the updates of each core column.

    A column is stored with the cyclic shift of the latest layer that updated it, so only reading it needs a shift.
    """

    layers: list[int]
    edges: list[list[tuple[int, int]]]
    """For each of `layers`, its core columns, each with the shift from its stored order to the layer's."""
    rotations: list[int]
    """For each core column, the shift with which it is stored between iterations."""

    def count_rows(self) -> list[int]:
        """Return the length of the first axis of each array of a `DecoderBatch`."""
        degrees = [len(edges) for edges in self.edges]
        return [CORE_COLUMN_COUNT, len(degrees), sum(degrees), max(degrees), max(degrees), 2]


@cache
def _create_schedule(layer_count: int) -> _Schedule:
    # Checks of low degree send the most reliable messages, so updating them first saves a sixth of the iterations.
    punctured_counts = [len({0, 1} & {*layer}) for layer in SHIFTS]
    layers = sorted(range(layer_count), key=lambda layer: (len(SHIFTS[layer]), punctured_counts[layer]))
    # A check on both punctured columns sends nothing until another check has recovered one of them.
    start = next(index for index, layer in enumerate(layers) if punctured_counts[layer] < 2)
    layers = layers[start:] + layers[:start]
    rotations = {column: shift for layer in layers for column, shift in SHIFTS[layer].items()}
    edges = []
    for layer in layers:
        shifts = {column: shift for column, shift in SHIFTS[layer].items() if column < CORE_COLUMN_COUNT}
        edges.append([(column, (shift - rotations[column]) % LIFTING_SIZE) for column, shift in shifts.items()])
        rotations |= shifts
    return _Schedule(layers, edges, [rotations[column] for column in range(CORE_COLUMN_COUNT)])


class DecoderBatch:
    """The beliefs and messages of up to `MAX_BLOCK_COUNT` blocks. Every array is (..., LIFTING_SIZE, blocks).

    All batches of a thread share one buffer, so `from_llrs` and `select_blocks` invalidate its earlier batches.
    """

    def __init__(self, buffer: Floats, layer_count: int, block_count: int) -> None:
        self._schedule = schedule = _create_schedule(layer_count)
        row_counts = schedule.count_rows()
        shape = (sum(row_counts), LIFTING_SIZE, block_count)
        rows = buffer[: math.prod(shape)].reshape(shape)
        self._state = rows[: sum(row_counts[:3])]
        arrays = np.split(rows, np.cumsum(row_counts[:-1]))
        self._beliefs, self._parity_factors, self._messages, self._incoming, self._soft_bits = arrays[:-1]
        self._core_product, extension_product = arrays[-1]
        # Creating a view takes as long as an operation on a small batch, so each operation is bound to its views once.
        self._operations: list[tuple[np.ufunc, Floats, Floats, Floats]] = []
        start = 0
        for layer, edges in zip(schedule.layers, schedule.edges, strict=True):
            product = self._core_product if layer < CORE_LAYER_COUNT else extension_product
            self._bind_layer(edges, self._parity_factors[layer], self._messages[start : start + len(edges)], product)
            start += len(edges)

    @staticmethod
    def from_llrs(llrs: Floats) -> DecoderBatch:
        """Return the state before the first iteration. `llrs` is (blocks, columns, LIFTING_SIZE) and is overwritten."""
        block_count, column_count, _ = llrs.shape
        batch = _workspace.get_batch(column_count - INFO_COLUMN_COUNT, block_count)
        columns = llrs.clip(-MAX_LLR, MAX_LLR, out=llrs).transpose(1, 2, 0)
        for beliefs, column_llrs, rotation in zip(batch._beliefs, columns, batch._schedule.rotations, strict=False):
            np.concatenate([column_llrs[rotation:], column_llrs[:rotation]], out=beliefs)
        np.exp(batch._beliefs, out=batch._beliefs)
        batch._parity_factors[:CORE_LAYER_COUNT] = MAX_PRODUCT  # The core layers have no column of their own.
        factors = batch._parity_factors[CORE_LAYER_COUNT:]
        factors[:] = columns[CORE_COLUMN_COUNT:]
        factors *= 0.5
        np.tanh(factors, out=factors)
        factors *= MAX_PRODUCT
        batch._messages.fill(1)
        return batch

    def _bind_layer(
        self, edges: list[tuple[int, int]], parity_factors: Floats, messages: Floats, product: Floats
    ) -> None:
        """Append the operations of the sum-product rule for one layer, in which no two checks share a bit."""
        operations = self._operations
        incoming, soft_bits = self._incoming[: len(edges)], self._soft_bits[: len(edges)]
        belief_updates = []
        for (column, shift), edge_messages, edge_incoming in zip(edges, messages, incoming, strict=True):
            beliefs, split = self._beliefs[column], LIFTING_SIZE - shift
            operations.append((np.divide, beliefs[shift:], edge_messages[:split], edge_incoming[:split]))
            if shift:
                operations.append((np.divide, beliefs[:shift], edge_messages[split:], edge_incoming[split:]))
            belief_updates.append((np.multiply, edge_incoming, edge_messages, beliefs))
        # The soft bit tanh(LLR / 2) is 1 - 2 / (r + 1). The message is (1 + t) / (1 - t), with t = product / soft bit.
        operations += [
            (np.add, incoming, _ONE, soft_bits),
            (np.divide, _TWO, soft_bits, soft_bits),
            (np.subtract, _BELOW_ONE, soft_bits, soft_bits),
            (np.multiply, parity_factors, soft_bits[0], product),
            *((np.multiply, product, edge_soft_bits, product) for edge_soft_bits in soft_bits[1:]),
            (np.add, soft_bits, product, messages),
            (np.subtract, soft_bits, product, soft_bits),
            (np.divide, messages, soft_bits, messages),
            *belief_updates,
        ]

    def run_iteration(self) -> Ints:
        """Update each layer in turn, and return the number of unsatisfied checks in the last core layer: (blocks,)."""
        with np.errstate(over="ignore", under="ignore"):
            for operation, left, right, result in self._operations:
                operation(left, right, result)
        # Summing along long rows first is several times as fast as one sum along rows of a few blocks.
        partial_counts = (self._core_product < 0).view(np.uint8).reshape(24, -1).sum(axis=0, dtype=np.uint8)
        unsatisfied_counts: Ints = partial_counts.reshape(LIFTING_SIZE // 24, -1).sum(axis=0, dtype=np.int16)
        return unsatisfied_counts

    def decide_bits(self, block_indices: Ints) -> Ints:
        """Return the hard decisions on the information bits of the blocks at `block_indices`: (blocks, bits)."""
        signs = (self._beliefs[:INFO_COLUMN_COUNT] < _ONE).view(np.uint8)
        parts = []
        for column_signs, rotation in zip(signs, self._schedule.rotations, strict=False):
            parts += [column_signs[LIFTING_SIZE - rotation :], column_signs[: LIFTING_SIZE - rotation]]
        bits = np.concatenate(parts).T
        return np.ascontiguousarray(bits[block_indices])

    def select_blocks(self, block_indices: Ints) -> DecoderBatch:
        """Return a batch of only the blocks at `block_indices`."""
        batch = _workspace.get_batch(len(self._schedule.layers), len(block_indices))
        batch._state[:] = self._state.take(block_indices, axis=-1)
        return batch


class _Workspace(threading.local):
    """A thread's buffer, and its recent batches. New memory costs page faults, and a new batch costs its views."""

    def __init__(self) -> None:
        byte_count = 4 * sum(_create_schedule(len(SHIFTS)).count_rows()) * LIFTING_SIZE * MAX_BLOCK_COUNT
        memory = np.empty(byte_count + CACHE_LINE_BYTES, dtype=np.uint8)
        start = -memory.ctypes.data % CACHE_LINE_BYTES  # NumPy does not align arrays to cache lines.
        buffer = memory[start : start + byte_count].view(np.float32)
        self.get_batch = lru_cache(CACHED_BATCH_COUNT)(partial(DecoderBatch, buffer))


_workspace = _Workspace()
