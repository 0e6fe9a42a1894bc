"""Fits the weight of each update in an estimate by least squares. It is used only for scoring."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from hil.arrays import Floats, Ints
from hil.updates import Updates

MAX_SENDERS = 512
"""The fit's time grows with the cube of the number of senders."""
MAX_MATRIX_VALUES = 2**18
"""Longer updates are sampled, so that the fit's matrix has about this many values."""
MIN_SAMPLES_PER_SENDER = 4
"""This takes precedence over `MAX_MATRIX_VALUES`, to keep the fit well conditioned."""
MIN_DEGREES_OF_FREEDOM = 8
"""With fewer residuals than this, the standard errors would be meaningless."""
RANK_TOLERANCE = 1e-11
"""Eigenvalues of the correlation matrix below this fraction of the largest are float32 rounding error."""
MAX_NULL_SPACE_POWER = 1e-6
"""A sender whose unit vector has more power than this in the null space has no unique weight."""


@dataclass(frozen=True)
class WeightFit:
    """Both arrays are (senders,), with NaN for a row that is constant or a linear combination of the others."""

    weights: Floats
    standard_errors: Floats


def fit_weights(estimate: Floats, updates: Updates) -> WeightFit | None:
    """Fit `estimate = weights @ rows + constant + noise`. Return None if there are too many rows or too few values.

    Args:
        estimate: The scheme's result, (length,).
        updates: The true rows, (sender_count, length).
    """
    sender_count, length = len(updates.senders), updates.length
    if sender_count > MAX_SENDERS or length <= sender_count + MIN_DEGREES_OF_FREEDOM:
        return None
    sample_count = max(MAX_MATRIX_VALUES // sender_count, MIN_SAMPLES_PER_SENDER * sender_count)
    columns = _sample_columns(length, sample_count) if length > 2 * sample_count else slice(None)
    target = estimate[columns].astype(np.float64)
    rows = np.empty((sender_count, len(target)))
    for index, row in enumerate(updates.each_row()):
        values = row[columns]
        # Subtracting the first value makes a constant row exactly zero, which the rounded mean alone would not.
        np.subtract(values, values[0], out=rows[index], dtype=np.float64)
    rows -= rows.mean(axis=1, keepdims=True)
    return _solve_least_squares(rows, target - target.mean())


@lru_cache(maxsize=1)
def _sample_columns(length: int, sample_count: int) -> Ints:
    """Return ascending indices. They are random, because a stride could coincide with the width of a layer."""
    columns = np.random.default_rng(0).choice(length, sample_count, replace=False)
    return np.sort(columns)


def _solve_least_squares(rows: Floats, target: Floats) -> WeightFit:
    gram = rows @ rows.T
    norms = np.sqrt(gram.diagonal())
    norms[norms == 0] = 1
    eigenvalues, eigenvectors = np.linalg.eigh(gram / np.outer(norms, norms))
    range_mask = eigenvalues > RANK_TOLERANCE * eigenvalues[-1]
    basis = eigenvectors[:, range_mask] / norms[:, None]
    inverse_gram = (basis / eigenvalues[range_mask]) @ basis.T
    weights = inverse_gram @ (rows @ target)
    residuals = target - weights @ rows
    noise_variance = float(residuals @ residuals) / (len(target) - int(range_mask.sum()) - 1)
    standard_errors = np.sqrt(noise_variance * inverse_gram.diagonal())
    null_basis = eigenvectors[:, ~range_mask]
    ambiguous_mask = np.vecdot(null_basis, null_basis) > MAX_NULL_SPACE_POWER
    weights[ambiguous_mask] = standard_errors[ambiguous_mask] = np.nan
    return WeightFit(weights, standard_errors)
