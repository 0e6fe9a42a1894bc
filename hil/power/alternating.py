"""Algorithm 1 of Hamidi, Mehrabi, Khandani and Gündüz, for complex gains and any number of phases."""

import numpy as np
from numpy.typing import ArrayLike

from hil.power import convex
from hil.power.plan import Plan, PowerProblem


def alternating_plan(
    gains: ArrayLike,
    max_power: ArrayLike = 20.0,
    noise_power: float = 1.0,
    weights: ArrayLike | None = None,
    *,
    max_steps: int = 100,
    tolerance: float = 1e-4,
) -> Plan:
    """Optimize the precoders and the combiner alternately, with the paper's stopping rule.

    Three misprints are corrected: the updates take conjugates, the initial point uses `sqrt(max_power / phases)`, and
    the stopping test takes an absolute value. The lower bound is valid but loose, because the method stalls at high
    SNR.

    Args:
        gains: Complex channel gains, (devices, phases).
        max_power: As in `optimal_plan`.
        noise_power: As in `optimal_plan`.
        weights: As in `optimal_plan`.
        max_steps: Maximum number of iterations.
        tolerance: Iteration stops when the MSE changes by at most this fraction.

    Returns:
        The plan of the last iteration.

    Raises:
        InputError: An argument has the wrong shape, or a value outside its range.
    """
    problem = PowerProblem.from_arguments(gains, max_power, noise_power, weights).require_unbatched()
    channel, targets = problem.gains, problem.weights
    phase_count = channel.shape[1]

    # Initial point: channel inversion in every phase, with the power budget divided equally among the phases.
    max_amplitudes = np.abs(channel) * np.sqrt(problem.max_power * phase_count)[:, None]
    combiner = (
        np.divide(targets[:, None], max_amplitudes, out=np.zeros_like(max_amplitudes), where=max_amplitudes > 0).max(
            axis=0
        )
        + 0j
    )
    effective_gains = channel * combiner * phase_count
    precoders = np.divide(
        targets[:, None], effective_gains, out=np.zeros_like(effective_gains), where=effective_gains != 0
    )
    mse = float(problem.compute_mse(precoders, combiner))

    diagonal_loading = noise_power * np.eye(phase_count)
    for _ in range(max_steps):
        precoders = problem.compute_precoders(combiner)
        received_gains = (channel * precoders).conj().T
        combiner = np.linalg.solve(
            received_gains @ received_gains.conj().T + diagonal_loading, received_gains @ targets
        )
        previous_mse, mse = mse, float(problem.compute_mse(precoders, combiner))
        if abs(previous_mse - mse) <= tolerance * mse:
            break

    snrs = problem.compute_snrs()
    received_amplitudes = np.sqrt(snrs @ np.abs(combiner) ** 2 * noise_power)
    duals = np.maximum(
        np.divide(targets, received_amplitudes, out=np.zeros_like(received_amplitudes), where=received_amplitudes > 0)
        - 1,
        0,
    )
    return Plan(
        precoders, combiner, mse, min(float(convex.compute_lower_bound(targets, duals, (duals @ snrs).max())), mse)
    )
