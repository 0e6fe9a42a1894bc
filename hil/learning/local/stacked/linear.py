"""A linear layer's weights on several devices, dense or low-rank. Inputs are (device_count, row_count, in_features)."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from hil.arrays import Array, Floats
from hil.learning.arrays import (
    allocate_array,
    as_array,
    convert_like,
    get_array_module,
    multiply_by_shared_matrix,
    multiply_matrices,
    sum_rows,
)
from hil.learning.local.sgd import SgdHyperparameters, SgdStepper, unroll_sgd
from hil.learning.round_updates import DenseSegment, UpdateSegment

MAX_LOW_RANK_SIZE_RATIO = 1.5
"""The low-rank form is used up to this ratio of its size to that of the dense weights. A design choice."""


def is_low_rank_cheaper(weight: Tensor, row_count: int) -> bool:
    """Return whether the low-rank form of `weight` is preferable for `row_count` input rows over all steps."""
    return row_count * sum(weight.shape) <= MAX_LOW_RANK_SIZE_RATIO * weight.numel()


class StackedLinear(Protocol):
    def forward(self, inputs: Array) -> Array:
        """Return `inputs @ W^T` with each device's W, as an array that the caller may write to."""

    def backward(self, gradient: Array) -> Array:
        """Return the gradient at the input, given the `gradient` at the output."""

    def step(self, gradient: Array) -> None:
        """Take an SGD step, given the `gradient` at the output."""

    def compute_update(self) -> UpdateSegment:
        """Return each device's trained minus initial weights. Call it once, after the last step."""


class DenseLinear:
    """Stores a weight matrix for each device. Until the first step, all share the initial matrix."""

    def __init__(self, initial_weights: Tensor, sgd: SgdHyperparameters) -> None:
        self._initial_weights, self._stepper, self._learning_rate = (
            initial_weights,
            SgdStepper(sgd, [initial_weights]),
            sgd.learning_rate,
        )
        self._weights, self._matrices = initial_weights, as_array(initial_weights)
        self._multiply: Callable[[Array, Array], Array] = multiply_by_shared_matrix

    def forward(self, inputs: Array) -> Array:
        self._inputs = inputs
        return self._multiply(inputs, self._matrices.mT)

    def backward(self, gradient: Array) -> Array:
        return self._multiply(gradient, self._matrices)

    def step(self, gradient: Array) -> None:
        weight_gradient = torch.as_tensor(multiply_matrices(gradient.mT, self._inputs))
        if self._weights is self._initial_weights:
            direction = self._stepper.compute_direction(0, self._initial_weights, weight_gradient)
            self._weights = self._initial_weights.sub(direction, alpha=self._learning_rate)
            self._matrices, self._multiply = as_array(self._weights), multiply_matrices
        else:
            self._stepper.step([self._weights], [weight_gradient])

    def compute_update(self) -> UpdateSegment:
        self._matrices -= as_array(self._initial_weights)
        return DenseSegment(self._matrices.reshape(len(self._matrices), -1))


class LowRankLinear:
    """Represents a device's weights as `a W + (f G)^T X`, without storing a matrix for it.

    W is the shared matrix, X holds the inputs of the steps so far, and G the gradients at their outputs. The
    coefficients a and f come from `unroll_sgd`.
    """

    def __init__(
        self,
        initial_weights: Tensor,
        sgd: SgdHyperparameters,
        device_count: int,
        row_counts: list[int],
        inputs: Array = None,
    ) -> None:
        """`row_counts` has one entry for each step. If all steps' `inputs` are given, `X W^T` is one product."""
        self._initial_weights = as_array(initial_weights)
        factors, total_row_count = unroll_sgd(sgd, len(row_counts)), sum(row_counts)
        self._decay_factors = factors[:, 0].tolist() if sgd.weight_decay else [1.0] * len(factors)
        self._factors = convert_like(np.repeat(factors[:, 1:], row_counts, axis=1), self._initial_weights)
        self._row_offsets, self._step_index = [0, *accumulate(row_counts)], 0
        self._inputs = (
            allocate_array(self._initial_weights, device_count, total_row_count, initial_weights.shape[1])
            if inputs is None
            else inputs
        )
        self._precomputed_outputs = (
            None if inputs is None else multiply_by_shared_matrix(inputs, self._initial_weights.T)
        )
        self._gradients = allocate_array(self._initial_weights, device_count, total_row_count, initial_weights.shape[0])
        self._gram = allocate_array(self._initial_weights, device_count, total_row_count, total_row_count)
        """The Gram matrix X X^T."""

    def forward(self, inputs: Array) -> Array:
        start, end = self._row_offsets[self._step_index : self._step_index + 2]
        if self._precomputed_outputs is None:
            self._inputs[:, start:end] = inputs
        output = self._apply_decay(
            multiply_by_shared_matrix(inputs, self._initial_weights.T)
            if self._precomputed_outputs is None
            else self._precomputed_outputs[:, start:end]
        )
        # NumPy multiplies a matrix by its own transpose in a routine that is slow on few rows. One more row avoids it.
        gram = inputs @ self._inputs[:, : end + (self._precomputed_outputs is not None)].mT
        self._gram[:, start:end, :end] = gram[:, :, :end]
        if start:
            self._gram[:, :start, start:end] = gram[:, :, :start].mT
            output += (gram[:, :, :start] * self._factors[self._step_index, :start]) @ self._gradients[:, :start]
        return output

    def backward(self, gradient: Array) -> Array:
        start, input_gradient = (
            self._row_offsets[self._step_index],
            self._apply_decay(multiply_by_shared_matrix(gradient, self._initial_weights)),
        )
        if start:
            overlaps = (gradient @ self._gradients[:, :start].mT) * self._factors[self._step_index, :start]
            input_gradient += overlaps @ self._inputs[:, :start]
        return input_gradient

    def step(self, gradient: Array) -> None:
        self._gradients[:, self._row_offsets[self._step_index] : self._row_offsets[self._step_index + 1]] = gradient
        self._step_index += 1

    def compute_update(self) -> UpdateSegment:
        self._gradients *= self._factors[-1, :, None]
        decay_coefficient = self._decay_factors[-1] - 1
        return LowRankSegment(
            self._gradients,
            self._inputs,
            self._gram,
            self._initial_weights * decay_coefficient if decay_coefficient else None,
        )

    def _apply_decay(self, values: Array) -> Array:
        return values if self._decay_factors[self._step_index] == 1 else values * self._decay_factors[self._step_index]


@dataclass(frozen=True)
class LowRankSegment:
    """An `UpdateSegment` whose row k is the flattened `scaled_gradients[k]^T inputs[k] + decay`."""

    scaled_gradients: Array
    inputs: Array
    gram: Array
    decay: Array | None
    """The change of the shared matrix due to weight decay."""

    @property
    def length(self) -> int:
        return int(self.scaled_gradients.shape[2] * self.inputs.shape[2])

    @property
    def nbytes(self) -> int:
        return sum(
            part.nbytes for part in (self.scaled_gradients, self.inputs, self.gram, self.decay) if part is not None
        )

    def mix(self, weights: Floats) -> Array:
        scaled_gradients = self.scaled_gradients * convert_like(weights, self.scaled_gradients)[:, None, None]
        total = multiply_matrices(
            scaled_gradients.reshape(-1, scaled_gradients.shape[2]).T, self.inputs.reshape(-1, self.inputs.shape[2])
        )
        return (total if self.decay is None else total + self.decay * float(weights.sum())).ravel()

    def get_row(self, index: int) -> Array:
        row = multiply_matrices(self.scaled_gradients[index].T, self.inputs[index])
        return (row if self.decay is None else row + self.decay).ravel()

    def compute_sums(self) -> tuple[Array, Array]:
        dot, device_count = get_array_module(self.scaled_gradients).linalg.vecdot, len(self.scaled_gradients)
        sums, gram_products, decay_square_sum = (
            dot(sum_rows(self.scaled_gradients), sum_rows(self.inputs)),
            self.gram @ self.scaled_gradients,
            0,
        )
        if self.decay is not None:
            sums += self.decay.sum()
            gram_products += 2 * multiply_by_shared_matrix(self.inputs, self.decay.T)
            decay_square_sum = (self.decay**2).sum()
        return sums, abs(
            dot(gram_products.reshape(device_count, -1), self.scaled_gradients.reshape(device_count, -1))
            + decay_square_sum
        )
