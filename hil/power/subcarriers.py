"""Globally optimal power control over subcarriers that share each device's power budget.

With SNRs G at a uniform power allocation, weights t, noise variances w and relative powers q, the problem is

    minimize mean_m [sum_k (sqrt(G_km w_m q_km) - t_k)^2 + w_m]    subject to mean_m q_km <= 1

It is convex in w and q. Dual variables `p > 0` separate the subcarriers, and prove the lower bound

    D(p) = mean_m min_w [sum_k t_k^2 p_k / (p_k + G_km w) + w] - sum_k p_k

The solver maximizes D by Newton's method with a logarithmic barrier.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from hil.arrays import Floats
from hil.power.plan import Plan, PowerProblem

GAP_TOLERANCE = 1e-6
"""Relative duality gap at which the solver stops."""
MAX_STEPS = 200
MAX_BACKTRACKING_STEPS = 30
MIN_DUAL_RATIO = 0.05
"""One step multiplies a dual variable by at least this."""
NOISE_TOLERANCE = 1e-9
"""The residual of each subcarrier's optimality condition. The error of the bound is of the order of its square."""
_MIN_SNR = 1e-30
"""A device whose mean SNR is below this does not transmit."""


def subcarrier_plan(
    gains: ArrayLike, max_power: ArrayLike = 20.0, noise_power: float = 1.0, weights: ArrayLike | None = None
) -> Plan:
    """Compute the precoders and the combiner that minimize the mean MSE over the subcarriers.

    Subcarrier m has the noise power `noise_power / subcarriers`, and carries its own values with `precoders[:, m]` and
    `combiner[m]`. Equal gains on all subcarriers therefore give the MSE of `optimal_plan`.

    Args:
        gains: Complex channel gains, (devices, subcarriers).
        max_power: Linear power budget over all subcarriers together: a scalar, or (devices,).
        noise_power: Linear noise power over all subcarriers together.
        weights: Non-negative weight of each device in the sum, (devices,). The default is all ones.

    Returns:
        A plan whose phase axis indexes the subcarriers.

    Raises:
        InputError: An argument has the wrong shape, or a value outside its range.
    """
    problem = PowerProblem.from_arguments(gains, max_power, noise_power, weights).require_unbatched()
    snrs, subcarrier_count = problem.compute_snrs(), problem.gains.shape[1]
    active_mask = (problem.weights > 0) & (snrs.mean(axis=1) > _MIN_SNR)
    silent_error = float(np.sum(problem.weights[~active_mask] ** 2))
    precoders = np.zeros_like(problem.gains)
    if not active_mask.any():
        return Plan(precoders, np.zeros(subcarrier_count, dtype=complex), silent_error, silent_error)
    point = _maximize_dual(snrs[active_mask], problem.weights[active_mask] ** 2)
    amplitude_scales = np.sqrt(problem.max_power[active_mask] / subcarrier_count / np.maximum(point.mean_powers, 1))
    amplitudes = np.sqrt(point.powers) * (amplitude_scales * (1 - 1e-12))[:, None]
    active_gains = problem.gains[active_mask]
    precoders[active_mask] = active_gains.conj() * (amplitudes / np.maximum(np.abs(active_gains), 1e-300))
    combiner = np.sqrt(point.noise_variances * subcarrier_count / noise_power).astype(complex)
    mse = point.compute_feasible_mse() + silent_error
    return Plan(precoders, combiner, mse, min(point.lower_bound + silent_error, mse))


@dataclass(frozen=True)
class _DualPoint:
    """Dual variables with the primal variables that minimize the Lagrangian. Matrices are (devices, subcarriers)."""

    snrs: Floats
    squared_weights: Floats
    duals: Floats
    noise_variances: Floats
    reciprocals: Floats
    """`1 / (p + G w)`."""
    powers: Floats
    mean_powers: Floats
    lower_bound: float

    @classmethod
    def from_duals(cls, snrs: Floats, squared_weights: Floats, duals: Floats, initial_variances: Floats) -> _DualPoint:
        """Solve `S(w) = sum_k t^2 p G / (p + G w)^2 = 1` on each subcarrier, by Newton's method on `S^(-1/2)`.

        That function is concave and nearly linear, so the iteration converges from any start.
        """
        numerators, noise_variances = squared_weights * duals, initial_variances
        for _ in range(MAX_STEPS):
            reciprocals = 1 / (duals[:, None] + snrs * noise_variances)
            snr_ratios = snrs * reciprocals
            terms = snr_ratios * reciprocals
            total = numerators @ terms
            residual = np.sqrt(total) - 1
            if np.abs(residual[(noise_variances > 0) | (residual > 0)]).max(initial=0) < NOISE_TOLERANCE:
                break
            slope = np.maximum(numerators @ (terms * snr_ratios), 1e-300)
            noise_variances = np.maximum(noise_variances + total * residual / slope, 0)
        powers = squared_weights[:, None] * terms * noise_variances
        lower_bound = float(np.mean(numerators @ reciprocals + noise_variances) - duals.sum())
        return cls(snrs, squared_weights, duals, noise_variances, reciprocals, powers, powers.mean(axis=1), lower_bound)

    def compute_feasible_mse(self) -> float:
        """Return the MSE after each device's powers are scaled down to its budget."""
        scales = np.maximum(self.mean_powers, 1)[:, None] ** -0.5
        shortfalls = 1 - scales + scales * self.duals[:, None] * self.reciprocals
        return float(np.mean(self.squared_weights @ shortfalls**2 + self.noise_variances))

    def compute_curvature(self) -> Floats:
        """Return the negated Hessian of D with respect to relative changes of the duals: (devices, devices)."""
        shortfalls = self.duals[:, None] * self.reciprocals
        snr_ratios = self.snrs * self.reciprocals
        terms = self.squared_weights[:, None] * shortfalls * snr_ratios
        mixed_derivatives = terms * (2 * shortfalls - 1)
        noise_derivatives = np.maximum(2 * np.vecdot(terms, snr_ratios, axis=0), 1e-300)
        coupling = (mixed_derivatives * ((self.noise_variances > 0) / noise_derivatives)) @ mixed_derivatives.T
        diagonal = 2 * self.duals * np.vecdot(self.powers, shortfalls)
        return np.asarray((np.diag(diagonal) + coupling) / self.snrs.shape[1])


def _maximize_dual(snrs: Floats, squared_weights: Floats) -> _DualPoint:
    mean_snrs = snrs.mean(axis=1)
    duals = squared_weights * mean_snrs / (1 + mean_snrs) ** 2
    point = _DualPoint.from_duals(snrs, squared_weights, duals, np.full(snrs.shape[1], duals.sum()))
    barrier = np.inf
    for _ in range(MAX_STEPS):
        mse, duals = point.compute_feasible_mse(), point.duals
        if mse - point.lower_bound <= GAP_TOLERANCE * mse:
            break
        slacks = duals * (1 - point.mean_powers)
        barrier = min(barrier, 0.05 * float(np.abs(slacks).mean()))
        gradient = barrier - slacks
        step = np.linalg.solve(point.compute_curvature() + np.diag(np.maximum(slacks, barrier)), gradient)
        for _ in range(MAX_BACKTRACKING_STEPS):
            ratios = np.clip(1 + step, MIN_DUAL_RATIO, 1e3)
            candidate = _DualPoint.from_duals(snrs, squared_weights, duals * ratios, point.noise_variances)
            if candidate.lower_bound + barrier * np.log(ratios).sum() >= point.lower_bound - 1e-14 * mse:
                break
            step /= 2
        point = candidate
    return point
