"""Baseline zero-forcing beamformers, in which every device inverts its gain through one receive beam.

With `g_k = h_k sqrt(P_k) / t_k`, the problem is to minimize `|f|^2` subject to `|f^H g_k| >= 1`, and the MSE is then
`noise_power |f|^2` (Yang, Jiang, Shi and Ding, arXiv 1812.11750). Each function takes g, (devices, antennas), with no
row of zeros, and returns f, (antennas,), with a real first coefficient and `min_k |f^H g_k| = 1`.
"""

import numpy as np

from hil.arrays import Complexes
from hil.power import semidefinite
from hil.power.annealing import GLOBAL_SEARCH_TOLERANCE, find_beam_candidates

SDR_DRAW_COUNT = 100
SDR_SNR = 1e6
"""At this SNR no device is power-limited, so `hil.power.semidefinite` solves the semidefinite relaxation (SDR)."""
MAX_SCA_STEPS = 200
SCA_TOLERANCE = 1e-6
"""Successive convex approximation (SCA) stops once a step lowers `|f|^2` by less than this fraction."""


def compute_eigenvector_beam(gains: Complexes) -> Complexes:
    """Return the principal eigenvector of `sum_k g_k g_k^H / |g_k|^2`, the direction closest to all rows of `gains`."""
    directions = gains / np.linalg.norm(gains, axis=1, keepdims=True)
    return _select_best_beam(gains, np.linalg.eigh(directions.T @ directions.conj())[1].T[-1:])


def compute_sdr_beam(gains: Complexes, rng: np.random.Generator) -> Complexes:
    """Minimize `trace F` subject to `g_k^H F g_k >= 1`, and return the best beam that `rng` draws from CN(0, F)."""
    return draw_best_beam(gains, _solve_relaxation(_scale_to_high_snr(gains)).covariances[0], rng)


def _scale_to_high_snr(gains: Complexes) -> Complexes:
    """Return a multiple of `gains` for which the beam of minimum MSE is the zero-forcing one."""
    scaled_gains: Complexes = gains * (np.sqrt(SDR_SNR * len(gains)) / np.linalg.norm(gains, axis=1).min())
    return scaled_gains


def _solve_relaxation(scaled_gains: Complexes) -> semidefinite.Relaxation:
    return semidefinite.solve_relaxation(scaled_gains[None, None], np.ones(len(scaled_gains)))


def draw_best_beam(gains: Complexes, covariance: Complexes, rng: np.random.Generator) -> Complexes:
    """Return the best beam among the principal eigenvector of `covariance` and draws from CN(0, covariance)."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    # The Hermitian root does not depend on which eigenvectors the library returns.
    root = (eigenvectors * np.sqrt(eigenvalues.clip(0))) @ eigenvectors.conj().T
    draws = rng.standard_normal((SDR_DRAW_COUNT, 2 * len(eigenvalues))).view(complex) @ root.T
    return _select_best_beam(gains, np.vstack([eigenvectors[:, -1], draws]))


def compute_sca_beam(gains: Complexes, rng: np.random.Generator) -> Complexes:
    """Return the best beam that `refine_beam` reaches from the SDR beam and from the results of a global search."""
    scaled_gains = _scale_to_high_snr(gains)
    relaxation = _solve_relaxation(scaled_gains)
    beams = [refine_beam(scaled_gains, draw_best_beam(gains, relaxation.covariances[0], rng))]
    if np.linalg.norm(beams[0]) ** 2 > relaxation.lower_bound * (1 + GLOBAL_SEARCH_TOLERANCE):
        candidates = find_beam_candidates(scaled_gains[None], np.ones(len(gains)), rng)
        beams += [refine_beam(scaled_gains, candidate) for candidate in candidates[:, 0, 0]]
    return _select_best_beam(gains, np.array(beams))


def refine_beam(gains: Complexes, beam: Complexes) -> Complexes:
    """Return the local optimum that successive convex approximation reaches from `beam`, which may have any scale.

    Each constraint is linearized at the previous beam z: `2 Re(z^H g_k g_k^H f) >= 1 + |z^H g_k|^2`.
    """
    from scipy.optimize import nnls  # The import takes 0.5 s, and the other beamformers skip it.

    beam = _select_best_beam(gains, beam[None])
    last_unit_vector = np.eye(2 * len(beam) + 1)[-1]
    for _ in range(MAX_SCA_STEPS):
        beam_norm, beam_gains = np.linalg.norm(beam), gains.conj() @ beam
        constraints = (2 * beam_norm * gains * (beam_gains / (1 + np.abs(beam_gains) ** 2))[:, None]).view(float)
        # The minimum-norm x with `constraints x >= 1` follows from a non-negative least-squares residual.
        system = np.vstack([constraints.T, np.ones(len(constraints))])
        residual = system @ nnls(system, last_unit_vector)[0] - last_unit_vector
        beam = _select_best_beam(gains, np.array([beam, residual[:-1].view(complex)]))
        if np.linalg.norm(beam) ** 2 > (1 - SCA_TOLERANCE) * beam_norm**2:
            break
    return beam


def _select_best_beam(gains: Complexes, candidates: Complexes) -> Complexes:
    """Scale `candidates`, (candidates, antennas), to `min_k |f^H g_k| = 1`, and return the one of minimum norm."""
    directions = candidates / np.linalg.norm(candidates, axis=1, keepdims=True)
    # The floor keeps the norm finite for a beam that is orthogonal to a device's gains.
    min_gains = np.maximum(np.abs(directions.conj() @ gains.T), 1e-15 * np.linalg.norm(gains, axis=1)).min(axis=1)
    best_direction = directions[min_gains.argmax()]
    return np.asarray(best_direction * np.exp(-1j * np.angle(best_direction[0])) / min_gains.max())
