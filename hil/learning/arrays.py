"""Operations on an `Array`, which is a NumPy array on the CPU and a PyTorch tensor on a GPU.

On the CPU, NumPy has less call overhead than PyTorch, and on AMD processors its matrix products take half the time.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hil.arrays import Array, Numbers

MAX_MATMUL_ROW_LENGTH = 1 << 16
"""Longer rows are summed by `sum` instead of a product with a vector of ones. A design choice."""
MAX_SINGLE_THREAD_MULTIPLICATIONS = 1 << 27
"""NumPy has one thread during a run, so larger products use PyTorch's threads. A design choice."""
MAX_UNPACKED_MULTIPLICATIONS = 1_000_000
"""OpenBLAS packs the operands of a larger product, which took half the time of logistic regression."""
MAX_THIN_DIMENSION = 16
"""If a dimension of a product is at most this, slices that need no packing are faster. A design choice."""


def as_array(tensor: Tensor) -> Array:
    """Return a view of `tensor` that is detached from autograd."""
    return tensor.detach().numpy() if tensor.is_cpu else tensor.detach()


def get_array_module(array: Array) -> Any:
    """Return the module that operates on `array`: `numpy` or `torch`."""
    return np if isinstance(array, np.ndarray) else torch


def allocate_array(like: Array, *shape: int) -> Array:
    """Return an uninitialized array of `shape`, with the type, dtype and device of `like`."""
    return get_array_module(like).empty(shape, dtype=like.dtype, device=like.device)


def convert_like(values: Numbers, like: Array) -> Array:
    """Return `values` with the type, dtype and device of `like`."""
    return get_array_module(like).asarray(values, dtype=like.dtype, device=like.device)


def multiply_matrices(left: Array, right: Array) -> Array:
    """Return `left @ right`, (..., m, k) @ (..., k, n), by the fastest method for the operands' sizes."""
    (row_count, inner_size), column_count = left.shape[-2:], right.shape[-1]
    if not isinstance(left, np.ndarray) or row_count * inner_size * column_count <= MAX_UNPACKED_MULTIPLICATIONS:
        return left @ right
    if left.size * column_count > MAX_SINGLE_THREAD_MULTIPLICATIONS and torch.get_num_threads() > 1:
        return (torch.from_numpy(left) @ torch.from_numpy(right)).numpy()
    if column_count <= MAX_THIN_DIMENSION and (slice_size := _find_slice_size(row_count, inner_size * column_count)):
        slices = left.reshape(*left.shape[:-2], -1, slice_size, inner_size) @ right[..., None, :, :]
        return slices.reshape(*slices.shape[:-3], row_count, column_count)
    if row_count <= MAX_THIN_DIMENSION and (slice_size := _find_slice_size(inner_size, row_count * column_count)):
        left, right = (
            operand.reshape(*operand.shape[:-2], -1, slice_size, operand.shape[-1]) for operand in (left.mT, right)
        )
        return (left.mT @ right).sum(-3)
    return left @ right


@cache
def _find_slice_size(length: int, multiplications_per_index: int) -> int:
    """Return the largest divisor of `length` above `MAX_THIN_DIMENSION` that needs no packing, or 0 if none does."""
    max_size = MAX_UNPACKED_MULTIPLICATIONS // multiplications_per_index
    return next((slice_size for slice_size in range(max_size, MAX_THIN_DIMENSION, -1) if length % slice_size == 0), 0)


def multiply_by_shared_matrix(rows: Array, matrix: Array) -> Array:
    """Return `rows @ matrix`, (..., n) @ (n, m), as one product. BLAS is faster with the longer dimension first."""
    flat_rows = rows.reshape(-1, rows.shape[-1])
    has_few_rows = 4 * len(flat_rows) < matrix.shape[1] < matrix.shape[0]
    return (
        multiply_matrices(matrix.T, flat_rows.T).T if has_few_rows else multiply_matrices(flat_rows, matrix)
    ).reshape(*rows.shape[:-1], -1)


def sum_rows(matrices: Array) -> Array:
    """Return `matrices.sum(-1)`. Short rows are multiplied by a vector of ones, which is several times as fast."""
    if matrices.shape[-1] > MAX_MATMUL_ROW_LENGTH:
        return matrices.sum(-1)
    ones = allocate_array(matrices, matrices.shape[-1])
    ones[:] = 1
    return matrices @ ones
