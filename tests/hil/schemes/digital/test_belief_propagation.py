"""The decoder's arithmetic. The textbook sum-product rule on LLRs, in double precision, gives the expected values."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hil.schemes.digital import belief_propagation, ldpc
from hil.schemes.digital.base_graph import INFO_COLUMN_COUNT, LIFTING_SIZE, SHIFTS


def compute_reference_llrs(llrs, layers, iteration_count):
    """Return the posterior of `llrs`, (blocks, columns, LIFTING_SIZE), after updating `layers` in turn."""
    beliefs, messages = llrs.astype(float), dict.fromkeys(layers, 0)
    for layer in layers * iteration_count:
        columns, shifts = np.transpose(list(SHIFTS[layer].items()))[..., None]
        bit_indices = (np.arange(LIFTING_SIZE) + shifts) % LIFTING_SIZE
        incoming = beliefs[:, columns, bit_indices] - messages[layer]
        soft_bits = np.tanh(incoming / 2)
        products = [np.delete(soft_bits, edge, axis=1).prod(axis=1) for edge in range(len(columns))]
        messages[layer] = 2 * np.arctanh(np.stack(products, axis=1))
        beliefs[:, columns, bit_indices] = incoming + messages[layer]
    return beliefs


@given(st.integers(4, len(SHIFTS)), st.integers(0, 2**32))
@settings(max_examples=10)
def test_decisions_follow_the_sum_product_rule_across_a_compaction(layer_count, seed):
    shape = (3, INFO_COLUMN_COUNT + layer_count, LIFTING_SIZE)
    llrs = 2 * np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)
    llrs[:, :2] = 0
    layers = belief_propagation._create_schedule(layer_count).layers
    expected = compute_reference_llrs(llrs[1:], layers, 2)[:, :INFO_COLUMN_COUNT].reshape(2, -1)
    batch = belief_propagation.DecoderBatch.from_llrs(llrs)
    batch.run_iteration()
    batch = batch.select_blocks(np.array([1, 2]))
    batch.run_iteration()
    significant_mask = np.abs(expected) > 1e-3
    assert np.array_equal(batch.decide_bits(np.arange(2))[significant_mask], expected[significant_mask] < 0)


@pytest.mark.filterwarnings("error")
def test_beliefs_that_overflow_keep_their_decisions():
    bits = np.random.default_rng(0).integers(0, 2, (2, ldpc.INFO_BITS), dtype=np.uint8)
    llrs = 1e4 * (1 - 2 * ldpc.encode(bits, ldpc.BUFFER_BITS).astype(np.float32))
    assert np.array_equal(ldpc.decode(llrs, lambda _, rows: np.zeros(len(rows), bool))[0], bits)


def test_threads_decode_independently():
    def decode_noisy_blocks(seed):
        rng = np.random.default_rng(seed)
        bits = rng.integers(0, 2, (60, ldpc.INFO_BITS), dtype=np.uint8)
        symbols = 1 - 2 * ldpc.encode(bits, 7680).astype(np.float32)
        llrs = 2 * (symbols + 0.8 * rng.standard_normal(symbols.shape, dtype=np.float32)) / 0.8**2
        return ldpc.decode(llrs, lambda decoded_bits, rows: (decoded_bits == bits[rows]).all(axis=1))[1]

    with ThreadPoolExecutor(3) as executor:
        assert np.all(list(executor.map(decode_noisy_blocks, range(3))))
