"""Array type aliases and numeric helpers that all layers share. Docstrings give the shapes at each use."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Complexes = NDArray[np.complexfloating[Any, Any]]
Ints = NDArray[np.integer[Any]]
Numbers = NDArray[Any]
"""Real or complex."""
Array = Any
"""A NumPy array on the CPU, or a PyTorch tensor on a GPU. Callers use only the operations that both support."""

CACHE_CHUNK_LENGTH = 1 << 17
"""The number of values in a chunk that stays in the CPU cache across several passes."""
POWER_EPSILON = 1e-30
"""Added to a power to keep its logarithm, or a quotient by it, finite."""


def to_numpy(array: Array) -> Numbers:
    """Return `array` as a NumPy array, copying it from the GPU if necessary."""
    return array if isinstance(array, np.ndarray) else array.cpu().numpy()


def compute_power(values: Numbers) -> Floats:
    """Return `|values|^2` elementwise."""
    return np.asarray(np.square(np.abs(values)))


def to_decibels(powers: Floats | float) -> Floats:
    """Convert linear `powers` to decibels. Zero becomes -300 dB."""
    return np.asarray(10 * np.log10(powers + POWER_EPSILON))


def iterate_chunks(vector: Numbers) -> Iterator[Numbers]:
    """Return consecutive views of `vector`, each of at most `CACHE_CHUNK_LENGTH` values."""
    return (vector[start : start + CACHE_CHUNK_LENGTH] for start in range(0, len(vector), CACHE_CHUNK_LENGTH))


def compute_mean_square(values: Floats) -> float:
    """Return the mean square of the real vector `values`, accumulated in double precision."""
    float64_chunks = (chunk.astype(np.float64, copy=False) for chunk in iterate_chunks(values))
    return sum(float(chunk @ chunk) for chunk in float64_chunks) / len(values)
