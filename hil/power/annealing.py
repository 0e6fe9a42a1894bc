"""Global search for one receive beam per phase, by ADMM with an increasing penalty parameter.

With u_k the direction of device k's gains g_k, and t_k its weight, the MSE of a beam f is

    |f|^2 + sum_k |g_k|^2 max(t_k / |g_k| - |z_k|, 0)^2,    z_k = f^H u_k

The alternating direction method of multipliers (ADMM) treats f and z as separate variables. A local optimum is a fixed
point only while the penalty parameter exceeds its largest multiplier, and poor optima have large multipliers. So a
slowly increasing penalty leaves those, and converges to the best ones first. With several phases, `|z_k|` is the norm
over the phases. Gains and beams are scaled as in `hil.power.semidefinite`.
"""

import numpy as np

from hil.arrays import Complexes, Floats, Ints
from hil.power import convex

GLOBAL_SEARCH_TOLERANCE = 0.02
"""Callers skip the search if a local optimum's MSE is within this fraction of its lower bound."""
STAGES = ((128, np.geomspace(0.3, 5, 10)), (24, np.geomspace(5, 50, 6)))
"""For each stage, the number of the best iterates that it keeps, and its penalty parameters. They were fitted to 106
Rayleigh channels of up to 200 devices and 16 antennas."""
STEPS_PER_PENALTY = 10
CANDIDATE_COUNT = 8
"""The number of beams that the search returns for local descent. A design choice."""
MAX_CANDIDATE_CORRELATION = 0.98
"""Beams with a higher correlation coefficient are taken to lead to the same local optimum."""
_MIN_SNR, _MIN_SQUARED_AMPLITUDE = 1e-100, 1e-30
"""These replace zeros in divisors."""


def rescale_beams(gains: Complexes, weights: Floats, candidates: Complexes) -> tuple[Complexes, Floats]:
    """Return each of `candidates` multiplied by its MSE-optimal scale factor, and the resulting MSEs, (candidates,).

    Args:
        gains: (phases, devices, antennas).
        weights: Positive, (devices,).
        candidates: (candidates, phases, beams, antennas).
    """
    beam_gains = candidates.transpose(1, 2, 0, 3).conj() @ gains.mT[:, None]
    squared_norms = np.vecdot(candidates, candidates).real.sum((1, 2))
    squared_norms[squared_norms == 0] = 1
    snrs = ((beam_gains.real**2 + beam_gains.imag**2).sum((0, 1)) / squared_norms[:, None])[..., None]
    noise_variances = convex.minimize_single_phase_mse(snrs, weights)
    factors = np.sqrt(noise_variances[:, 0] / squared_norms)
    return candidates * factors[:, None, None, None], convex.compute_mse(snrs, weights, noise_variances)


def find_beam_candidates(gains: Complexes, weights: Floats, rng: np.random.Generator) -> Complexes:
    """Return up to `CANDIDATE_COUNT` distinct beams near the best local optima: (candidates, phases, 1, antennas).

    Args:
        gains: (phases, devices, antennas), not all zero.
        weights: Positive, (devices,).
        rng: Draws the initial beams.
    """
    phase_count, _, antenna_count = gains.shape
    draws = rng.standard_normal((STAGES[0][0], phase_count, 1, 2 * antenna_count)).view(complex)
    best_beams, best_mse = rescale_beams(gains, weights, draws)
    search = _Admm(gains, weights, best_beams)
    for iterate_count, penalties in STAGES:
        indices = best_mse.argsort()[:iterate_count]
        best_beams, best_mse = best_beams[indices], best_mse[indices]
        search.select_iterates(indices)
        for penalty in penalties:
            beams, mse = rescale_beams(gains, weights, search.take_steps(penalty))
            improved_mask = mse < best_mse
            best_beams[improved_mask], best_mse[improved_mask] = beams[improved_mask], mse[improved_mask]
    return _select_distinct_beams(best_beams[best_mse.argsort()])


class _Admm:
    """The iterates from several initial beams, (iterates, phases, 1, antennas).

    They are stored in single precision, with all real parts above all imaginary parts, which NumPy vectorizes best.
    """

    def __init__(self, gains: Complexes, weights: Floats, beams: Complexes) -> None:
        snrs = np.vecdot(gains, gains).real.sum(0)
        # Beams are in units of their median initial norm, which keeps them in the range of float32.
        unit = np.median(np.linalg.norm(beams.reshape(len(beams), -1), axis=1))
        self._snrs = np.maximum(snrs, _MIN_SNR)[:, None]
        self._targets = weights[:, None] / np.sqrt(self._snrs) / unit
        directions = gains.conj() / np.sqrt(self._snrs)
        real_directions = np.block([[directions.real, -directions.imag], [directions.imag, directions.real]])
        # In the eigenbasis of the directions' Gram matrix, the update of f is diagonal for every penalty.
        self._eigenvalues, self._basis = np.linalg.eigh(real_directions.mT @ real_directions)
        self._directions = (real_directions @ self._basis).astype(np.float32)
        columns = beams[:, :, 0].transpose(1, 2, 0) / unit
        self._points = (real_directions @ np.concatenate([columns.real, columns.imag], axis=1)).astype(np.float32)
        """The argument of the proximal operator, z plus the scaled multipliers: (phases, 2 * devices, iterates)."""

    def select_iterates(self, indices: Ints) -> None:
        self._points = self._points.take(indices, axis=-1)

    def take_steps(self, penalty: float) -> Complexes:
        """Take `STEPS_PER_PENALTY` steps, and return the beams, at any scale."""
        points, shape = self._points, (len(self._snrs), self._points.shape[-1])
        device_slopes = self._snrs / (self._snrs + penalty)
        slopes = np.full(shape, device_slopes, np.float32)
        scaled_targets = np.full(shape, device_slopes * self._targets, np.float32)
        projection = (self._directions.mT / (1 / penalty + self._eigenvalues[..., None])).astype(np.float32)
        components, corrections = points.reshape(-1, *shape), np.empty_like(points).reshape(-1, *shape)
        for _ in range(STEPS_PER_PENALTY):
            # The proximal operator scales up each point that is short of its target, by `1 + factors`.
            factors = np.square(components, out=corrections).sum(axis=0, initial=_MIN_SQUARED_AMPLITUDE)
            np.divide(scaled_targets, np.sqrt(factors, out=factors), out=factors)
            np.maximum(factors, slopes, out=factors)
            factors -= slopes
            np.multiply(components, factors, out=corrections)
            components += corrections
            components += corrections
            coefficients = projection @ points
            np.matmul(self._directions, coefficients, out=points)
            components -= corrections
        real_parts, imaginary_parts = np.split((self._basis @ coefficients).transpose(2, 0, 1), 2, axis=-1)
        beams: Complexes = (real_parts + 1j * imaginary_parts)[:, :, None]
        return beams


def _select_distinct_beams(beams: Complexes) -> Complexes:
    """Return the first `CANDIDATE_COUNT` of `beams`, (beams, phases, 1, antennas), that differ from earlier ones."""
    directions = beams[:, :, 0] / np.linalg.norm(beams[:, :, 0], axis=(1, 2), keepdims=True)
    correlations = np.abs(np.vecdot(directions[:, None], directions)).sum(-1)
    duplicate_mask = np.tril(correlations > MAX_CANDIDATE_CORRELATION, -1).any(axis=1)
    distinct_beams: Complexes = beams[~duplicate_mask][:CANDIDATE_COUNT]
    return distinct_beams
