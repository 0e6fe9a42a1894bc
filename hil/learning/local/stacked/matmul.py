"""A differentiable matrix product on `multiply_matrices`, which is faster than PyTorch's on the CPU."""

from typing import Any

import torch
from torch import Tensor

from hil.learning.arrays import as_array, multiply_matrices


def multiply_tensors(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right`, (..., m, k) @ (..., k, n), for real tensors whose leading dimensions broadcast."""
    product: Tensor = _MatrixProduct.apply(left, right)
    return product


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    return torch.as_tensor(multiply_matrices(as_array(left), as_array(right)))


def _multiply_like(left: Tensor, right: Tensor, like: Tensor) -> Tensor:
    """Return `left @ right`, in column-major order if `like` has that order, which saves a later transposition."""
    return _multiply(right.mT, left.mT).mT if like.stride(-2) == 1 else _multiply(left, right)


class _MatrixProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, left: Tensor, right: Tensor) -> Tensor:
        context.save_for_backward(left, right)
        return _multiply(left, right)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Autograd sums the results over the dimensions that were broadcast."""
        (left, right), (needs_left, needs_right) = context.saved_tensors, context.needs_input_grad
        return (
            _multiply_like(gradient, right.mT, left) if needs_left else None,
            _multiply_like(left.mT, gradient, right) if needs_right else None,
        )
