"""Properties of the code. The expected values come from its definition, evaluated with Python's integers."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hil.schemes.digital_sum.reed_solomon import MAX_SUM, ReedSolomonCode, find_field_prime

codes = st.builds(
    ReedSolomonCode, st.integers(1, MAX_SUM).map(find_field_prime), st.integers(1, 200), st.integers(1, 24)
)
generators = st.integers(0, 2**32).map(np.random.default_rng)
quick = settings(max_examples=40, derandomize=True, deadline=None)


def draw_codewords(code, block_count, rng):
    data = rng.integers(code.prime, size=(block_count, code.length - code.parity_count))
    return np.hstack([code.compute_parity(data), data])


def corrupt_symbols(code, codewords, error_counts, rng):
    error_mask = rng.random(codewords.shape).argsort(axis=1) < np.reshape(error_counts, (-1, 1))
    return codewords + error_mask * rng.integers(1, code.prime, codewords.shape)


@quick
@given(codes, generators)
def test_a_codeword_satisfies_every_parity_check(code, rng):
    [codeword] = draw_codewords(code, 1, rng).tolist()
    for power in range(code.parity_count):
        terms = (symbol * pow(locator, power, code.prime) for locator, symbol in enumerate(codeword, 1))
        assert sum(terms) % code.prime == 0


@quick
@given(codes, generators)
def test_a_sum_of_codewords_is_corrected_for_every_error_count_up_to_the_limit(code, rng):
    sums = sum(draw_codewords(code, code.correctable_count + 1, rng) for _ in range(3))
    data, valid_mask = code.decode_blocks(corrupt_symbols(code, sums, np.arange(len(sums)), rng))
    assert valid_mask.all()
    np.testing.assert_array_equal(data, sums[:, code.parity_count :] % code.prime)


@quick
@given(codes, generators)
def test_every_larger_error_count_is_detected(code, rng):
    error_counts = np.arange(code.correctable_count + 1, code.length + 1)
    received = corrupt_symbols(code, draw_codewords(code, len(error_counts), rng), error_counts, rng)
    assert not code.decode_blocks(received)[1].any()


def test_the_longest_block_in_the_largest_field_has_no_rounding_error():
    code, rng = ReedSolomonCode(find_field_prime(MAX_SUM), 508, 256), np.random.default_rng(0)
    data = np.full((1, 508), code.prime - 1)
    decoded, valid_mask = code.decode_blocks(
        corrupt_symbols(code, np.hstack([code.compute_parity(data), data]), 256, rng)
    )
    assert valid_mask.all()
    np.testing.assert_array_equal(decoded, data)


@pytest.mark.parametrize(("max_sum", "expected"), [(1, 1031), (20 * 255, 5101), (5101, 5107), (1368, 1373)])
def test_the_field_prime_exceeds_the_sum_and_the_block_length(max_sum, expected):
    assert find_field_prime(max_sum) == expected


@pytest.mark.parametrize("prime", [101, 2**31 - 1])
def test_a_field_that_is_too_small_or_too_large_is_rejected(prime):
    with pytest.raises(ValueError, match="cannot be coded exactly"):
        ReedSolomonCode(prime, 200, 4)
