"""The 5G LDPC code on base graph 2, at any rate.

The decoder uses a layered schedule, and stops for each block once it passes its check. Sionna, the tests' reference,
takes seconds to import and runs a fixed number of flooding iterations, which on a CPU would dominate the run time.
"""

from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hil.arrays import Floats, Ints, Numbers
from hil.schemes.digital.base_graph import CORE_COLUMN_COUNT, CORE_LAYER_COUNT, INFO_COLUMN_COUNT, LIFTING_SIZE, SHIFTS
from hil.schemes.digital.belief_propagation import MAX_BLOCK_COUNT, DecoderBatch

INFO_BITS = INFO_COLUMN_COUNT * LIFTING_SIZE
PUNCTURED_BITS = 2 * LIFTING_SIZE
"""The number of leading codeword bits that are never sent."""
BUFFER_BITS = 50 * LIFTING_SIZE
"""The length of the circular buffer, at rate 1/5. Higher rates send a prefix, and lower rates wrap around."""

MAX_ITERATIONS = 25
MAX_UNSATISFIED_CHECKS = 32
"""A block with more unsatisfied checks in the last core layer has not converged, so `BlockCheck` is skipped."""
MIN_PENDING_FRACTION = 0.3
"""A batch is compacted below this fraction of pending blocks, because compaction costs as much as an iteration."""

BlockCheck = Callable[[Ints, Ints], Numbers]
"""Maps decoded bits, (blocks, INFO_BITS), and their row indices in the input to the mask of the valid blocks."""


def _list_parity_terms() -> list[Ints]:
    """Return, for each parity column, the earlier columns and the shifts whose XOR it is: (2, terms)."""
    # In the sum of the core's checks, all parity bits cancel but those of the first column in the third layer.
    first_terms = [
        (column, (shift - SHIFTS[2][INFO_COLUMN_COUNT]) % LIFTING_SIZE)
        for layer in SHIFTS[:CORE_LAYER_COUNT]
        for column, shift in layer.items()
        if column < INFO_COLUMN_COUNT
    ]
    # The last column of each layer has no shift. The last core layer adds no column.
    layers = SHIFTS[: CORE_LAYER_COUNT - 1] + SHIFTS[CORE_LAYER_COUNT:]
    return [np.transpose(terms) for terms in (first_terms, *(list(layer.items())[:-1] for layer in layers))]


_PARITY_TERMS = _list_parity_terms()


def encode(bits: Ints, coded_bit_count: int) -> Ints:
    """Encode and rate-match `bits`: (blocks, INFO_BITS) -> (blocks, coded_bit_count)."""
    block_count, layer_count = len(bits), _count_layers(coded_bit_count)
    codeword = np.empty((block_count, INFO_COLUMN_COUNT + layer_count, LIFTING_SIZE), dtype=np.uint8)
    codeword[:, :INFO_COLUMN_COUNT] = bits.reshape(block_count, -1, LIFTING_SIZE)
    # Each core column is stored twice in a row, so that any cyclic shift of it is a window.
    doubled = np.empty((CORE_COLUMN_COUNT, block_count, 2, LIFTING_SIZE), dtype=np.uint8)
    doubled[:INFO_COLUMN_COUNT] = codeword[:, :INFO_COLUMN_COUNT, None].swapaxes(0, 1)
    windows = sliding_window_view(doubled.reshape(CORE_COLUMN_COUNT, block_count, -1), LIFTING_SIZE, axis=-1)
    for column, (term_columns, shifts) in enumerate(_PARITY_TERMS[:layer_count], INFO_COLUMN_COUNT):
        codeword[:, column] = parity = np.bitwise_xor.reduce(windows[term_columns, :, shifts])
        if column < CORE_COLUMN_COUNT:
            doubled[column] = parity[:, None]
    buffer = codeword.reshape(block_count, -1)[:, PUNCTURED_BITS:]
    return np.hstack([buffer[:, : coded_bit_count - start] for start in range(0, coded_bit_count, BUFFER_BITS)])


def decode(llrs: Floats, check: BlockCheck) -> tuple[Ints, Numbers]:
    """Decode by layered belief propagation.

    Args:
        llrs: `log(P(0) / P(1))`, (blocks, coded bits).
        check: Called after each iteration for the blocks that have converged, and after the last for all others. A
            block that passes is not decoded further.

    Returns:
        The bits, (blocks, INFO_BITS), and the mask of the blocks that passed `check`, (blocks,).
    """
    bits, passed_mask = np.empty((len(llrs), INFO_BITS), dtype=np.uint8), np.zeros(len(llrs), dtype=bool)
    for rows in np.array_split(np.arange(len(llrs)), -(-len(llrs) // MAX_BLOCK_COUNT)):
        batch = DecoderBatch.from_llrs(_combine_llrs(llrs[rows[0] : rows[-1] + 1]))
        pending_indices = np.arange(len(rows))
        for iteration in range(1, MAX_ITERATIONS + 1):
            if len(pending_indices) < MIN_PENDING_FRACTION * len(rows):
                batch, rows = batch.select_blocks(pending_indices), rows[pending_indices]
                pending_indices = np.arange(len(rows))
            converged_mask = batch.run_iteration()[pending_indices] <= MAX_UNSATISFIED_CHECKS
            candidate_indices = pending_indices if iteration == MAX_ITERATIONS else pending_indices[converged_mask]
            if not len(candidate_indices):
                continue
            candidate_rows = rows[candidate_indices]
            bits[candidate_rows] = candidate_bits = batch.decide_bits(candidate_indices)
            passed_mask[candidate_rows] = check(candidate_bits, candidate_rows)
            pending_indices = np.flatnonzero(~passed_mask[rows])
            if not len(pending_indices):
                break
    return bits, passed_mask


def _combine_llrs(llrs: Floats) -> Floats:
    """Invert the rate matching: (blocks, coded bits) -> (blocks, columns, LIFTING_SIZE). Unsent bits get zero."""
    block_count, coded_bit_count = llrs.shape
    combined = np.zeros((block_count, INFO_BITS + _count_layers(coded_bit_count) * LIFTING_SIZE), dtype=np.float32)
    for start in range(0, coded_bit_count, BUFFER_BITS):
        buffer_llrs = llrs[:, start : start + BUFFER_BITS]
        combined[:, PUNCTURED_BITS : PUNCTURED_BITS + buffer_llrs.shape[1]] += buffer_llrs
    return combined.reshape(block_count, -1, LIFTING_SIZE)


def _count_layers(coded_bit_count: int) -> int:
    return min(max(CORE_LAYER_COUNT, -(-(coded_bit_count + PUNCTURED_BITS - INFO_BITS) // LIFTING_SIZE)), len(SHIFTS))
