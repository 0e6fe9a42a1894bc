"""Random channel gains for tests and benchmarks."""

import numpy as np

from hil.arrays import Complexes


def draw_rayleigh(rng: np.random.Generator, *shape: int) -> Complexes:
    """Return independent circular Gaussian values of unit power."""
    return np.asarray(rng.normal(size=(*shape, 2)) @ [1, 1j] / np.sqrt(2))
