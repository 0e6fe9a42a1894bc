"""The semidefinite relaxation of the power control problem with several receive antennas, and a primal-dual solver.

With g[k, n] a device's gains in phase n, scaled so that `|g|^2` is its SNR, t the weights, and
`W_n = noise_power sum_i f_i f_i^H` over the beams f_i of that phase, the optimal precoders give

    MSE(W) = sum_k max(t_k - sqrt(sum_n g[k, n]^H W_n g[k, n]), 0)^2 + sum_n trace(W_n),    W_n >= 0

Any dual variables `p >= 0` with `lambda_max(sum_k p_k g[k, n] g[k, n]^H) <= 1` in every phase prove that
`MSE >= sum_k t_k^2 p_k / (1 + p_k)`. With one antenna this is `hil.power.convex`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hil.arrays import Complexes, Floats, Numbers
from hil.power import convex

GAP_TOLERANCE = 1e-6
"""Relative duality gap at which the solver stops."""
MAX_STEPS = 100
_MAX_DIRECT_SOLVE_DEVICES = 128
"""Above this device count, the normal equations use an SVD, whose cost is linear and not cubic in the count."""
_MIN_GAIN = 1e-40
"""Replaces a gain of zero, whose dual variable would be infinite."""


@dataclass(frozen=True)
class Relaxation:
    """The optimum when a phase may have as many beams as there are antennas."""

    problem_index: int
    """Index of the solved problem in the batch."""
    covariances: Complexes
    """W: (phases, antennas, antennas)."""
    duals: Floats
    """p: (devices,)."""
    lower_bound: float


def compute_dual_constraints(gains: Complexes, duals: Floats) -> Floats:
    """Return each phase's dual constraint value `lambda_max(sum_k p_k g_k g_k^H)`: (..., phases).

    Args:
        gains: g, (..., phases, devices, antennas).
        duals: p, (..., devices).
    """
    return np.asarray(np.linalg.eigvalsh((gains.mT * duals[..., None, None, :]) @ gains.conj())[..., -1])


def solve_relaxation(gains: Complexes, weights: Floats) -> Relaxation:
    """Return the solution of the problem with the lowest MSE in a batch.

    All problems are iterated together, and a problem is eliminated once its lower bound exceeds another's MSE.

    Args:
        gains: g, (problems, phases, devices, antennas).
        weights: t, positive, (devices,).
    """
    gains = np.where(gains.any(axis=(1, 3), keepdims=True), gains, _MIN_GAIN)
    iterate, indices = _Iterate.from_problems(gains, weights), np.arange(len(gains))
    for _ in range(MAX_STEPS):
        mse, bound = iterate.compute_mse(weights), convex.compute_lower_bound(weights, iterate.duals, np.ones(1))
        best_index = int(mse.argmin())
        if mse[best_index] - bound.min() <= GAP_TOLERANCE * mse[best_index]:
            break
        if (bound > mse[best_index]).any():
            candidate_mask = bound <= mse[best_index]
            iterate = iterate.select_problems(candidate_mask)
            indices = indices[candidate_mask]
            best_index = int(mse[candidate_mask].argmin())
        iterate = iterate.take_step(weights**2)
    else:
        best_index = int(iterate.compute_mse(weights).argmin())
    duals, basis = iterate.duals[best_index], iterate.basis[best_index]
    # The bound is recomputed from the dual variables, so it is valid even if the iteration did not converge.
    lower_bound = convex.compute_lower_bound(
        weights, duals, np.asarray(compute_dual_constraints(gains[indices[best_index]], duals).max())
    )
    covariances = (basis * iterate.spectrum[best_index][:, None]) @ basis.conj().mT
    return Relaxation(int(indices[best_index]), covariances, duals, float(lower_bound))


@dataclass(frozen=True)
class _Iterate:
    """An iterate of Mehrotra's primal-dual interior-point method, with a leading axis over the problems.

    With v_k the squared effective gain of device k, and slack variables z and S, the optimality conditions are
    `(1 + p)^2 v = t^2`, `v + z = sum_n g^H W_n g`, `S_n = I - sum_k p g g^H`, `p z = 0` and `W_n S_n = 0`.
    The matrices are stored in the Nesterov-Todd scaling basis R, in which both are the same diagonal matrix:
    `W = R diag(spectrum) R^H` and `R^H S R = diag(spectrum)`.
    """

    duals: Floats
    squared_gains: Floats
    slack: Floats
    """p, v and z: (problems, devices)."""
    basis: Complexes
    """R: (problems, phases, antennas, antennas)."""
    spectrum: Floats
    """(problems, phases, antennas)."""
    gains: Complexes
    """`R^H g`: (problems, phases, devices, antennas)."""

    @classmethod
    def from_problems(cls, gains: Complexes, weights: Floats) -> _Iterate:
        """Return a strictly feasible initial iterate."""
        snrs, identity = np.vecdot(gains, gains).real, np.eye(gains.shape[-1])
        duals = 1 / snrs.max(1)
        duals *= 0.5 / compute_dual_constraints(gains, duals).max(-1, keepdims=True)
        squared_gains, total_snrs = (weights / (1 + duals)) ** 2, snrs.sum(1)
        primal_scale = 2 * (squared_gains / total_snrs).max(-1, keepdims=True)
        dual = identity - (gains.mT * duals[:, None, None]) @ gains.conj()
        basis, spectrum = _compute_scaling_basis(primal_scale[..., None, None] * identity, dual)
        return cls(
            duals, squared_gains, primal_scale * total_snrs - squared_gains, basis, spectrum, gains @ basis.conj()
        )

    def select_problems(self, problem_mask: Numbers) -> _Iterate:
        return _Iterate(*(array[problem_mask] for array in vars(self).values()))

    def compute_mse(self, weights: Floats) -> Floats:
        shortfall = np.maximum(weights - np.sqrt(self.squared_gains + self.slack), 0)
        traces = np.vecdot(self.basis.mT, self.basis.mT).real * self.spectrum
        return np.asarray(np.vecdot(shortfall, shortfall) + traces.sum((1, 2)))

    def take_step(self, squared_weights: Floats) -> _Iterate:
        """Return the iterate after one predictor-corrector step."""
        duals, slack, spectrum = self.duals, self.slack, self.spectrum
        _, phase_count, device_count, antenna_count = self.gains.shape
        one_plus_duals = 1 + duals
        residual = squared_weights / one_plus_duals**2 - self.squared_gains
        slope = 2 * self.squared_gains / one_plus_duals
        ratio, identity = slack / duals, np.eye(antenna_count)
        diagonal, inverse_roots = spectrum[..., None] * identity, spectrum**-0.5
        normalization = inverse_roots[..., None] * inverse_roots[..., None, :]
        conjugates = self.gains.conj()
        solve_normal = _create_normal_solver(self.gains, slope + ratio)

        def solve_direction(scalar_rhs: Floats, matrix_rhs: Numbers) -> tuple[Floats, Floats, Complexes, Floats]:
            """Solve the linearized conditions, with `dz + ratio dp = scalar_rhs` and `dW + dS = matrix_rhs`.

            Returns:
                dp, dz, dW stacked on dS, and the most negative relative change among them.
            """
            d_duals = solve_normal(
                residual + scalar_rhs - np.vecdot(self.gains, self.gains @ matrix_rhs.mT).real.sum(1)
            )
            d_slack = scalar_rhs - ratio * d_duals
            d_constraint = (self.gains.mT * d_duals[:, None, None]) @ conjugates
            d_matrices = np.array([matrix_rhs + d_constraint, -d_constraint])
            min_change = np.linalg.eigvalsh(d_matrices * normalization).min((0, 2, 3))
            min_scalar_change: Floats = np.minimum(d_duals / duals, d_slack / slack).min(1)
            return d_duals, d_slack, d_matrices, np.minimum(min_change, min_scalar_change)

        d_duals, d_slack, d_matrices, min_change = solve_direction(-slack, -diagonal)
        step = -1 / np.minimum(min_change, -1)[:, None]
        gap = np.vecdot(duals, slack) + (spectrum**2).sum((1, 2))
        barrier_parameter = (
            np.maximum(1 - step, 0.05) ** 2 * gap[:, None] / (device_count + phase_count * antenna_count)
        )
        product = step[..., None, None] * d_matrices[0] @ d_matrices[1]
        corrector = 2 * barrier_parameter[..., None, None] * identity - product - product.conj().mT
        d_duals, d_slack, d_matrices, min_change = solve_direction(
            (barrier_parameter - step * d_duals * d_slack) / duals - slack,
            corrector / (spectrum[..., None] + spectrum[..., None, :]) - diagonal,
        )
        d_squared_gains = residual - slope * d_duals
        min_change = np.minimum(min_change, (d_squared_gains / self.squared_gains).min(1))
        step = -0.98 / min_change.clip(max=-0.98)[:, None]
        basis_update, spectrum = _compute_scaling_basis(*(diagonal + step[..., None, None] * d_matrices))
        return _Iterate(
            duals + step * d_duals,
            self.squared_gains + step * d_squared_gains,
            slack + step * d_slack,
            self.basis @ basis_update,
            spectrum,
            self.gains @ basis_update.conj(),
        )


def _compute_scaling_basis(primal: Numbers, dual: Numbers) -> tuple[Complexes, Floats]:
    """Return R and s with `primal = R diag(s) R^H` and `R^H dual R = diag(s)`, for positive definite matrices."""
    cholesky_factor = np.linalg.cholesky(primal)
    eigenvalues, eigenvectors = np.linalg.eigh(cholesky_factor.conj().mT @ dual @ cholesky_factor)
    return cholesky_factor @ eigenvectors * eigenvalues[..., None, :] ** -0.25, np.sqrt(eigenvalues)


def _create_normal_solver(gains: Complexes, device_diagonal: Floats) -> Callable[[Floats], Floats]:
    """Return a solver of `(diag(device_diagonal) + A A^T) x = rhs`. Row k of A is every `g_k g_k^H` as real numbers."""
    problem_count, _, device_count, _ = gains.shape
    outer_products = gains[..., None] * gains[..., None, :].conj()
    scale: Floats = device_diagonal[..., None] ** -0.5
    rows = (outer_products.real + outer_products.imag).swapaxes(1, 2).reshape(problem_count, device_count, -1) * scale
    if device_count <= max(rows.shape[-1], _MAX_DIRECT_SOLVE_DEVICES):
        matrix: Floats = rows @ rows.mT + np.eye(device_count)

        def solve_directly(rhs: Floats) -> Floats:
            scaled_rhs: Floats = scale * rhs[..., None]
            solution: Floats = np.linalg.solve(matrix, scaled_rhs)
            return (scale * solution)[..., 0]

        return solve_directly
    singular_vectors, singular_values, _ = np.linalg.svd(rows, full_matrices=False)

    def solve_by_svd(rhs: Floats) -> Floats:
        projection = singular_vectors.mT @ (scale * rhs[..., None])
        complement = scale * rhs[..., None] - singular_vectors @ projection
        # Reorthogonalize: at high SNR, the rounding error of `projection` in `complement` would exceed the true
        # component.
        correction: Floats = projection / (1 + singular_values[..., None] ** 2) - singular_vectors.mT @ complement
        solution: Floats = scale * (complement + singular_vectors @ correction)
        return solution[..., 0]

    return solve_by_svd
