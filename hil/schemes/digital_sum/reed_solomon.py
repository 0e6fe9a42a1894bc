"""A systematic Reed-Solomon code over a prime field, so that the sum of codewords modulo the prime is a codeword.

Position i of a codeword c has the locator `x[i] = i + 1`, and `sum_i c[i] x[i]^j = 0` for every j below the parity
count. The parity symbols come first. Every function takes a batch of blocks, with the block on the last axis.
"""

import math
from functools import cached_property
from itertools import count

import numpy as np

from hil.arrays import Ints, Numbers

MAX_BLOCK_LENGTH = 1024
MAX_SUM = 2**21
"""The largest sum that a field must hold. A block's dot products then stay below 2^53, so float64 is exact."""
CHECK_SYMBOL_COUNT = 4
"""Parity symbols that only detect errors. A random block passes with a probability below `prime^-4`, at most 1e-12."""


def find_field_prime(max_sum: int) -> int:
    """Return the smallest prime above `max_sum` that has a nonzero locator for each position of the longest block."""
    candidates = count(max(max_sum, MAX_BLOCK_LENGTH) + 1)
    return next(number for number in candidates if all(number % factor for factor in range(2, math.isqrt(number) + 1)))


def count_parity_symbols[Count: (int, Ints)](correctable_count: Count) -> Count:
    """Return the number of parity symbols that correct `correctable_count` symbols and check the result."""
    return 2 * correctable_count + CHECK_SYMBOL_COUNT


class ReedSolomonCode:
    """Blocks of `data_count` symbols modulo `prime`, in which any `correctable_count` symbol errors are corrected."""

    def __init__(self, prime: int, data_count: int, correctable_count: int) -> None:
        self.prime, self.correctable_count = prime, correctable_count
        self.parity_count = count_parity_symbols(correctable_count)
        self.length = self.parity_count + data_count
        if not self.length < prime <= math.isqrt(2**53 // self.length):
            raise ValueError(f"a block of {self.length} symbols cannot be coded exactly modulo {prime}")
        self._locators = np.arange(1, self.length + 1)

    def compute_parity(self, data: Ints) -> Ints:
        """Return the parity symbols of `data`, which is in [0, prime): (..., data_count) -> (..., parity_count)."""
        return self._multiply_matrices(data, self._parity_matrix)

    def decode_blocks(self, received: Ints) -> tuple[Ints, Numbers]:
        """Decode `received`, (block_count, length), which may hold any integers.

        Returns:
            The data symbols, (block_count, data_count), and the mask of the blocks that are within `correctable_count`
            symbols of a codeword, (block_count,). The data of the other blocks is meaningless.
        """
        blocks = received % self.prime
        syndromes = self._multiply_matrices(blocks, self._locator_powers.T)
        valid_mask = ~syndromes.any(axis=1)
        if len(corrupt_indices := np.flatnonzero(~valid_mask)):
            corrected = (blocks[corrupt_indices] - self._compute_errors(syndromes[corrupt_indices])) % self.prime
            blocks[corrupt_indices] = corrected
            valid_mask[corrupt_indices] = ~self._multiply_matrices(corrected, self._locator_powers.T).any(axis=1)
        return blocks[:, self.parity_count :], valid_mask

    @cached_property
    def _parity_matrix(self) -> Ints:
        """Minus the Lagrange basis of the parity locators at each data locator: (data_count, parity_count)."""
        differences = self._locators[:, None] - self._locators[: self.parity_count]
        products = np.ones(self.length, dtype=np.int64)
        for column in differences.T:
            products = products * np.where(column, column, 1) % self.prime
        numerators, denominators = products[self.parity_count :], products[: self.parity_count]
        basis = numerators[:, None] * self._invert_elements(denominators) % self.prime
        return np.asarray(-basis * self._inverse_locators[differences[self.parity_count :] - 1] % self.prime)

    @cached_property
    def _inverse_locators(self) -> Ints:
        return self._invert_elements(self._locators)

    @cached_property
    def _locator_powers(self) -> Ints:
        """The parity-check matrix: (parity_count, length)."""
        return self._compute_powers(self._locators, self.parity_count)

    def _compute_errors(self, syndromes: Ints) -> Ints:
        """Return the error in each symbol, (block_count, length), by Chien's search and Forney's formula."""
        locator_polynomials, degree = self._find_error_locators(syndromes), self.correctable_count
        evaluators = np.zeros((len(syndromes), degree), dtype=np.int64)
        for power in range(degree):
            evaluators[:, power:] += locator_polynomials[:, [power]] * syndromes[:, : degree - power]
        derivatives = locator_polynomials[:, 1:] * np.arange(1, degree + 1)
        inverse_powers = self._compute_powers(self._inverse_locators, degree + 1)
        root_mask = self._multiply_matrices(locator_polynomials, inverse_powers) == 0
        numerators = -self._locators * self._multiply_matrices(evaluators % self.prime, inverse_powers[:-1])
        denominators = self._multiply_matrices(derivatives % self.prime, inverse_powers[:-1])
        errors: Ints = np.zeros_like(numerators)
        errors[root_mask] = numerators[root_mask] * self._invert_elements(denominators[root_mask]) % self.prime
        return errors

    def _find_error_locators(self, syndromes: Ints) -> Ints:
        """Return the coefficients, (block_count, correctable_count + 1), by Berlekamp-Massey without inversions."""
        block_count, degree = len(syndromes), self.correctable_count
        polynomials = np.zeros((block_count, degree + 1), dtype=np.int64)
        polynomials[:, 0] = 1
        corrections, shifted = polynomials.copy(), np.zeros_like(polynomials)
        previous_discrepancies = np.ones((block_count, 1), dtype=np.int64)
        register_lengths = np.zeros((block_count, 1), dtype=np.int64)
        for step in range(2 * degree):
            recent_syndromes = syndromes[:, step::-1][:, : degree + 1]
            discrepancies = np.vecdot(polynomials[:, : step + 1], recent_syndromes, keepdims=True) % self.prime
            shifted[:, 1:] = corrections[:, :-1]
            growth_mask = (discrepancies != 0) & (2 * register_lengths <= step)
            corrections = np.where(growth_mask, polynomials, shifted)
            polynomials = (previous_discrepancies * polynomials - discrepancies * shifted) % self.prime
            register_lengths = np.where(growth_mask, step + 1 - register_lengths, register_lengths)
            previous_discrepancies = np.where(growth_mask, discrepancies, previous_discrepancies)
        return polynomials

    def _multiply_matrices(self, left: Ints, right: Ints) -> Ints:
        """Return `left @ right` in the field. NumPy uses BLAS only for floating-point types."""
        products = left.astype(np.float64) @ right.astype(np.float64)
        return np.asarray(products.astype(np.int64) % self.prime)

    def _compute_powers(self, elements: Ints, power_count: int) -> Ints:
        """Return `elements^j` for every j below `power_count`: (power_count, len(elements))."""
        powers = np.ones((power_count, len(elements)), dtype=np.int64)
        for exponent in range(1, power_count):
            powers[exponent] = powers[exponent - 1] * elements % self.prime
        return powers

    def _invert_elements(self, elements: Ints) -> Ints:
        """Return `elements^(prime - 2)`, which is the inverse by Fermat's little theorem, and 0 for 0."""
        inverses = np.ones_like(elements)
        for bit in f"{self.prime - 2:b}":
            inverses = inverses * inverses % self.prime
            if bit == "1":
                inverses = inverses * elements % self.prime
        return inverses
