"""Globally optimal precoders and combiner for a receiver with one antenna."""

import numpy as np
from numpy.typing import ArrayLike

from hil.arrays import Floats
from hil.power import convex
from hil.power.plan import Plan, PowerProblem

MSE_TOLERANCE = 6e-10
"""Unused phases are dropped only if the MSE stays within this relative distance of its lower bound."""


def optimal_plan(
    gains: ArrayLike, max_power: ArrayLike = 20.0, noise_power: float = 1.0, weights: ArrayLike | None = None
) -> Plan:
    """Compute the precoders and the combiner that minimize the MSE of the weighted sum.

    Args:
        gains: Complex channel gains, (devices, phases). Any leading axes are a batch of channels, which share the
            other arguments. Every field of the plan is then an array with those leading axes.
        max_power: Linear power budget over all phases together: a scalar, or (devices,).
        noise_power: Linear noise power at the receiver.
        weights: Non-negative weight of each device in the sum, (devices,). The default is all ones.

    Returns:
        The optimal plan, with a lower bound that proves it.

    Raises:
        InputError: An argument has the wrong shape, or a value outside its range.
    """
    problem = PowerProblem.from_arguments(gains, max_power, noise_power, weights)
    noise_variances, lower_bound = _minimize_mse(*problem.to_convex_form())
    combiner = np.sqrt(noise_variances / noise_power).astype(complex)
    precoders = problem.compute_precoders(combiner)
    mse = problem.compute_mse(precoders, combiner)
    lower_bound = np.minimum(lower_bound, mse)
    if mse.ndim:
        return Plan(precoders, combiner, mse, lower_bound)
    return Plan(precoders, combiner, float(mse), float(lower_bound))


def compute_optimal_mse(
    gains: ArrayLike, max_power: ArrayLike = 20.0, noise_power: float = 1.0, weights: ArrayLike | None = None
) -> Floats:
    """Return the MSE of `optimal_plan`, without computing the precoders: (..., devices, phases) -> (...)."""
    snrs, targets = PowerProblem.from_arguments(gains, max_power, noise_power, weights).to_convex_form()
    return convex.compute_mse(snrs, targets, _minimize_mse(snrs, targets)[0])


def _minimize_mse(snrs: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Return the optimal noise variances, (..., phases), and a lower bound on the MSE, (...)."""
    if snrs.shape[-1] == 1:
        noise_variances = convex.minimize_single_phase_mse(snrs, weights)
        return noise_variances, convex.compute_mse(snrs, weights, noise_variances)
    solution = convex.minimize_mse(snrs, weights)
    return _drop_unused_phases(snrs, weights, solution), solution.lower_bound


def _drop_unused_phases(snrs: Floats, weights: Floats, solution: convex.Solution) -> Floats:
    """Return the noise variances, with zeros where only the solver's residual power would cost a phase's air time."""
    noise_variances = solution.noise_variances
    unused_mask = noise_variances / noise_variances.sum(-1, keepdims=True) < 1 - np.vecmat(solution.duals, snrs)
    if not unused_mask.any():
        return noise_variances
    pruned = np.where(unused_mask, 0, noise_variances) * (1 + MSE_TOLERANCE / 3)
    tolerance_mask = convex.compute_mse(snrs, weights, pruned) <= solution.lower_bound * (1 + MSE_TOLERANCE)
    pruning_mask = tolerance_mask & unused_mask.any(-1) & ~unused_mask.all(-1)
    return np.where(pruning_mask[..., None], pruned, noise_variances)
