"""An independent solution of the semidefinite relaxation of the beam problem."""

import cvxpy as cp
import numpy as np


def solve_relaxation_with_cvxpy(gains, budgets, noise_power, weights, unit):
    """Solve the relaxation in units of `unit`, since cvxpy's absolute tolerances would exceed an MSE of 1e-9."""
    device_count, phase_count, antenna_count = gains.shape
    scaled_gains = gains * np.sqrt(unit * budgets / noise_power)[:, None, None] / weights[:, None, None]
    norms = np.maximum(np.linalg.norm(scaled_gains, axis=(1, 2)), 1)
    scaled_gains /= norms[:, None, None]
    covariances = [cp.Variable((antenna_count, antenna_count), hermitian=antenna_count > 1) for _ in range(phase_count)]
    real_part = cp.real if antenna_count > 1 else lambda expression: expression
    scaled_gains = scaled_gains if antenna_count > 1 else np.abs(scaled_gains)
    squared_gains = sum(
        real_part(cp.sum(cp.multiply(scaled_gains[:, n].conj() @ covariance, scaled_gains[:, n]), axis=1))
        for n, covariance in enumerate(covariances)
    )
    shortfall, scaled_weights = cp.Variable(device_count), weights / unit**0.5
    objective = cp.sum_squares(shortfall) + sum(real_part(cp.trace(covariance)) for covariance in covariances)
    gain_constraint = cp.multiply(cp.square(1 - shortfall / scaled_weights), norms**-2.0) <= squared_gains
    return (
        cp.Problem(cp.Minimize(objective), [gain_constraint, *(covariance >> 0 for covariance in covariances)]).solve(
            "CLARABEL"
        )
        * unit
    )
