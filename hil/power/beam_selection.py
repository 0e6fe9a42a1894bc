"""Selection of mirror states for a receiver with several antennas."""

import numpy as np
from numpy.typing import ArrayLike

from hil.arrays import Complexes, Floats, Ints
from hil.errors import InputError
from hil.power import semidefinite
from hil.power.beams import BeamProblem

CANDIDATE_COUNT = 32
"""Number of candidate states that are solved when a selection is extended: those with the largest dual constraint
values. A design choice that bounds the run time."""
BATCH_ELEMENT_COUNT = 2_000_000
"""Approximate element count of the largest array in one batch of selections. It bounds the memory use."""
_IMPROVEMENT_FACTOR = 1 - 1e-4
"""An exchange is accepted only if it multiplies the lower bound by less than this factor."""


def select_beam_states(
    gains: ArrayLike,
    phases: int = 1,
    max_power: ArrayLike = 20.0,
    noise_power: float = 1.0,
    weights: ArrayLike | None = None,
) -> Ints:
    """Select the states whose `beam_plan` has the smallest lower bound.

    For one phase the search is exhaustive. For more, states are added greedily and then exchanged one at a time while
    the bound decreases.

    Args:
        gains: Complex channel gains, (devices, states, antennas).
        phases: Number of states to select.
        max_power: As in `optimal_plan`.
        noise_power: As in `optimal_plan`.
        weights: As in `optimal_plan`.

    Returns:
        Indices into axis 1 of `gains`, (phases,), ascending.

    Raises:
        InputError: An argument has the wrong shape, or a value outside its range.
    """
    scaled_gains, targets = BeamProblem.from_arguments(gains, max_power, noise_power, weights).to_convex_form()
    if not 1 <= phases <= len(scaled_gains):
        raise InputError(f"cannot choose {phases} phases from {len(scaled_gains)} states")
    selected_states, best = _find_best_selection(scaled_gains, targets, np.arange(len(scaled_gains))[:, None])
    while len(selected_states) < phases:
        selected_states, best = _extend_selection(scaled_gains, targets, selected_states, best.duals)
    unchanged_count = 1  # The newest state is optimal given the others, so exchanges start with the oldest.
    while unchanged_count < phases:
        other_states = selected_states[1:]
        candidate_states, candidate = _extend_selection(
            scaled_gains,
            targets,
            other_states,
            semidefinite.solve_relaxation(scaled_gains[None, other_states], targets).duals,
        )
        if candidate.lower_bound < best.lower_bound * _IMPROVEMENT_FACTOR:
            selected_states, best, unchanged_count = candidate_states, candidate, 1
        else:
            selected_states, unchanged_count = np.roll(selected_states, -1), unchanged_count + 1
    return np.sort(selected_states)


def _extend_selection(
    gains: Complexes, weights: Floats, selected_states: Ints, duals: Floats
) -> tuple[Ints, semidefinite.Relaxation]:
    """Return `selected_states` with the best additional state, and the solution for that selection.

    A state's dual constraint value at `duals`, the dual solution of `selected_states`, is the rate at which the state
    would lower the MSE.
    """
    other_states = np.setdiff1d(np.arange(len(gains)), selected_states)
    shortlist = other_states[
        semidefinite.compute_dual_constraints(gains[other_states], duals).argsort()[-CANDIDATE_COUNT:]
    ]
    return _find_best_selection(
        gains, weights, np.column_stack([np.tile(selected_states, (len(shortlist), 1)), shortlist])
    )


def _find_best_selection(gains: Complexes, weights: Floats, selections: Ints) -> tuple[Ints, semidefinite.Relaxation]:
    """Return the best row of `selections`, (selections, phases), and its solution."""
    _, device_count, antenna_count = gains.shape
    batch_size = max(
        BATCH_ELEMENT_COUNT // (selections.shape[1] * device_count * max(antenna_count**2, min(device_count, 256))), 1
    )
    batches = [selections[start : start + batch_size] for start in range(0, len(selections), batch_size)]
    solutions = [(batch, semidefinite.solve_relaxation(gains[batch], weights)) for batch in batches]
    batch, best = min(solutions, key=lambda batch_solution: batch_solution[1].lower_bound)
    return batch[best.problem_index], best
