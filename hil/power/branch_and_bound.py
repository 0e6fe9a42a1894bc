"""Finds the best of many selections of states, and solves few of them to convergence.

Any dual variables bound the MSE of every selection from below. So each batch of selections is solved only until its
bounds exceed the best MSE so far, and its dual variables then eliminate most of the selections that remain.
"""

import math
from typing import NamedTuple

import numpy as np

from hil.arrays import Floats, Ints, Numbers
from hil.power import convex
from hil.power.local_search import IMPROVEMENT_FACTOR

BATCH_SIZE = 48
"""The number of selections that are solved together. Up to it, a step's time is mostly NumPy's call overhead."""
MAX_STORED_DUALS = 96
"""The number of dual solutions whose bounds serve later searches. A design choice."""


class Incumbent(NamedTuple):
    """The best selection so far."""

    states: Ints
    mse: float
    """An upper bound on the minimum MSE with `states`, within `IMPROVEMENT_FACTOR` of it."""


NO_INCUMBENT = Incumbent(np.empty(0, dtype=int), math.inf)


class BranchAndBound:
    """Searches selections of the columns of `snrs`, (devices, states), for positive `weights`, (devices,)."""

    def __init__(self, snrs: Floats, weights: Floats, ranked_states: Ints) -> None:
        """The first bounds come from the single-phase solutions of the first `ranked_states`."""
        self._state_snrs, self._weights = np.ascontiguousarray(snrs.T), weights
        phase_snrs = self._state_snrs[ranked_states[:BATCH_SIZE], :, None]
        squared_gains = phase_snrs[..., 0] * convex.minimize_single_phase_mse(phase_snrs, weights)
        floored_gains = np.maximum(squared_gains, np.finfo(float).tiny)
        duals = np.maximum(weights / np.sqrt(floored_gains) - 1, 0)
        self._state_bounds = self._compute_state_bounds(duals[duals.any(axis=1)], 1.0)

    def find_best_selection(self, selections: Ints, incumbent: Incumbent = NO_INCUMBENT) -> Incumbent:
        """Return the best row of `selections`, (selections, phases), or `incumbent` if no row improves on it."""
        state_bounds, bounds = self._state_bounds, np.zeros(len(selections))
        while True:
            candidate_mask = _find_candidates(state_bounds >= incumbent.mse * IMPROVEMENT_FACTOR, selections)
            selections, bounds = selections[candidate_mask], bounds[candidate_mask]
            if not len(selections):
                return incumbent
            if len(selections) <= BATCH_SIZE:
                return self._solve_batch(selections, incumbent)[0]
            bounds = np.maximum(bounds, _compute_selection_bounds(state_bounds, selections))
            order = np.argpartition(bounds, BATCH_SIZE)
            incumbent, state_bounds = self._solve_batch(selections[order[:BATCH_SIZE]], incumbent)
            selections, bounds = selections[order[BATCH_SIZE:]], bounds[order[BATCH_SIZE:]]

    def _solve_batch(self, selections: Ints, incumbent: Incumbent) -> tuple[Incumbent, Floats]:
        """Return the new incumbent, and the state bounds of the batch's dual variables."""
        snrs = self._state_snrs[selections].mT
        iterate, rows = convex.InteriorPoint(snrs, self._weights), np.arange(len(selections))
        duals = np.empty(snrs.shape[:2])
        iterate.take_step()
        for _ in range(convex.MAX_STEPS):
            iterate.take_step()
            solution = iterate.compute_solution()
            duals[rows] = solution.duals
            if solution.mse[best_index := solution.mse.argmin()] < incumbent.mse:
                incumbent = Incumbent(selections[rows[best_index]], float(solution.mse[best_index]))
            pending_mask = solution.lower_bound < incumbent.mse * IMPROVEMENT_FACTOR
            if not (pending_count := np.count_nonzero(pending_mask)):
                break
            if pending_count < len(rows):
                iterate.retain_rows(pending_mask)
                rows = rows[pending_mask]
        state_bounds = self._compute_state_bounds(duals, np.vecmat(duals, snrs).max(-1, keepdims=True))
        self._state_bounds = np.hstack([state_bounds, self._state_bounds])[:, :MAX_STORED_DUALS]
        return incumbent, state_bounds

    def _compute_state_bounds(self, duals: Floats, constraints: Floats | float) -> Floats:
        """Return bounds, (states, solutions), whose minimum over a selection's states bounds its MSE from below.

        With c the largest entry of `G^T p` in the selection, `duals` p, (solutions, devices), prove the bound
        `f(c) = sum_k t_k^2 p_k / (p_k + c)`. Since `1 / f` is concave, its tangent at `constraints`, (solutions, 1),
        gives a bound too, which costs one matrix product for all states.
        """
        squared_weights, denominators = self._weights**2, duals + constraints
        fractions = duals / denominators
        values = fractions @ squared_weights
        relative_slopes = (fractions / denominators) @ squared_weights / values
        constraint_changes = self._state_snrs @ duals.T - np.ravel(constraints)
        bounds: Floats = values / np.maximum(1 + relative_slopes * constraint_changes, np.finfo(float).eps)
        return bounds


def _compute_selection_bounds(state_bounds: Floats, selections: Ints) -> Floats:
    """Return the highest lower bound of each row of `selections`."""
    bounds = state_bounds[selections[:, 0]]
    for states in selections.T[1:]:
        np.minimum(bounds, state_bounds[states], out=bounds)
    return np.asarray(bounds.max(axis=1, initial=0))


def _find_candidates(excess_mask: Numbers, selections: Ints) -> Numbers:
    """Return which `selections` have no column of `excess_mask`, (states, solutions), that holds for all states."""
    padded_mask = np.zeros((len(excess_mask), -(-excess_mask.shape[1] // 64) * 64), dtype=bool)
    padded_mask[:, : excess_mask.shape[1]] = excess_mask
    candidate_mask = np.ones(len(selections), dtype=bool)
    for words in np.packbits(padded_mask, axis=1).view(np.uint64).T:
        candidate_mask &= np.bitwise_and.reduce(words[selections.T]) == 0
    return candidate_mask
