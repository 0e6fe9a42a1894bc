import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hil.learning.arrays import multiply_by_shared_matrix, multiply_matrices

SIZES = st.sampled_from([1, 3, 10, 16, 127, 128, 300, 784, 1009])


@settings(max_examples=30, deadline=None, derandomize=True)
@given(SIZES, SIZES, st.sampled_from([1, 10, 100]), st.booleans())
def test_sliced_products_equal_matmul(row_count, inner_size, column_count, is_transposed):
    rng = np.random.default_rng(0)
    left, right = (
        rng.random((2, row_count, inner_size), np.float32),
        rng.random((2, inner_size, column_count), np.float32),
    )
    if is_transposed:
        left, right = (operand.mT.copy().mT for operand in (left, right))
    for actual, expected in (
        (multiply_matrices(left, right), left @ right),
        (multiply_by_shared_matrix(left, right[0]), left @ right[0]),
    ):
        assert np.allclose(actual, expected, rtol=1e-4)


def test_products_with_few_rows_or_few_columns_equal_matmul():
    rng = np.random.default_rng(0)
    inputs, weights, gradient = rng.random((2, 300, 784)), rng.random((2, 784, 10)), rng.random((2, 300, 10))
    assert np.allclose(multiply_matrices(inputs, weights), inputs @ weights)
    assert np.allclose(multiply_matrices(gradient.mT, inputs), gradient.mT @ inputs)
