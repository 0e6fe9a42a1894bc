"""State selection by local search, for problems that are too large to bound every exchange.

Each step adds one state to an incomplete selection. Two cheap scores rank the states, and the convex problem is solved
only for the best candidates. The budget counts steps, not time, so the result is deterministic.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hil.arrays import Floats, Ints
from hil.power import convex

MAX_STEPS, MAX_TOTAL_COST = 100, 1_000_000
"""Limits on the step count and on steps * devices * phases, chosen to bound the run time. Where devices * phases is
large, the first initial selection is hard to improve in any case."""
CANDIDATE_COUNT = 8
"""Number of candidate states taken from each score. A design choice."""
TRIAL_POWER_FACTORS = (0.5, 1.0)
"""A candidate is scored at these multiples of an equal fraction of the combiner power. A design choice."""
POOL_ITERATION_COUNT = 12
"""Number of times that the weakest quarter of the pool of states is replaced before pruning. A design choice."""
IMPROVEMENT_FACTOR = 1 - 1e-6
"""A selection counts as an improvement only if it multiplies the MSE by less than this factor."""
_RANKING_CHUNK_SIZE = 2**16


def compute_single_phase_mse(snrs: Floats, weights: Floats) -> Floats:
    """Return the minimum MSE with each state as the only phase, (states,), for `snrs`, (devices, states)."""
    phase_snrs = np.ascontiguousarray(snrs.T)[..., None]
    return convex.compute_mse(phase_snrs, weights, convex.minimize_single_phase_mse(phase_snrs, weights))


def rank_states(snrs: Floats, weights: Floats) -> Ints:
    """Return the state indices in ascending order of single-phase MSE. Chunking `snrs` bounds the memory use."""
    chunks = np.array_split(snrs, min(-(-snrs.size // _RANKING_CHUNK_SIZE), snrs.shape[1]), axis=1)
    return np.argsort(np.concatenate([compute_single_phase_mse(chunk, weights) for chunk in chunks]), kind="stable")


class StateSelection(NamedTuple):
    """Selected states, (phases,), with the solution of their convex problem."""

    mse: float
    states: Ints
    noise_variances: Floats
    duals: Floats


class LocalSearch:
    """Multi-start local search for `phase_count` states, which must be at least 2.

    `snrs`, (devices, states), and `weights`, (devices,), are as in `convex.minimize_mse`.
    """

    def __init__(self, snrs: Floats, weights: Floats, phase_count: int) -> None:
        self._snrs, self._weights, self._phase_count = snrs, weights, phase_count
        self._remaining_step_count = min(MAX_STEPS, MAX_TOTAL_COST // (len(weights) * phase_count))

    def find_states(self) -> Ints:
        """Improve each initial selection by exchanges within the step budget, and return the best states: (phases,)."""
        local_optima = []
        for start in self._generate_initial_selections():
            local_optima.append(self._exchange_states(start))
            if self._remaining_step_count < 2 * self._phase_count or self._is_optimal(local_optima[-1]):
                break
        return min(local_optima, key=lambda selection: selection.mse).states

    def _generate_initial_selections(self) -> Iterator[StateSelection]:
        """Yield a pruned selection, which is best for many phases, then greedy ones, which are best for few."""
        ranked_states = rank_states(self._snrs, self._weights)
        yield (pruned := self._prune_pool(ranked_states[: self._phase_count]))
        for first_state in ranked_states:
            selection = self._find_best_selection(np.array([[first_state]]))
            while len(selection.states) < self._phase_count:
                selection = self._extend_selection(selection.states, pruned)
            yield selection

    def _prune_pool(self, states: Ints) -> StateSelection:
        """Replace the lowest-power states of an oversized pool repeatedly, then shrink it to the phase count."""
        pool_size = min(3 * self._phase_count + 4 * CANDIDATE_COUNT, self._snrs.shape[1])
        for _ in range(POOL_ITERATION_COUNT):
            selection = self._find_best_selection(states[None])
            retained_states = states[np.argsort(-selection.noise_variances)[: 3 * pool_size // 4]]
            states = np.append(
                retained_states,
                self._find_top_states(selection.duals @ self._snrs, retained_states, pool_size - len(retained_states)),
            )
        while len(states) > self._phase_count:
            selection = self._find_best_selection(states[None])
            order, excess_count = np.argsort(selection.noise_variances), len(states) - self._phase_count
            if excess_count > 2 * CANDIDATE_COUNT:
                states = states[order[excess_count // 8 :]]
            else:
                states = self._find_best_selection(
                    np.array([np.delete(states, index) for index in order[: 2 * CANDIDATE_COUNT]])
                ).states
        return self._find_best_selection(states[None])

    def _exchange_states(self, selection: StateSelection) -> StateSelection:
        """Exchange one state at a time, in ascending order of power, until no exchange lowers the MSE."""
        tried_states: set[int] = set()
        while self._remaining_step_count > 0 and not self._is_optimal(selection):
            untried_indices = [
                index for index in np.argsort(selection.noise_variances) if selection.states[index] not in tried_states
            ]
            if not untried_indices:
                break
            tried_states.add(selection.states[untried_indices[0]])
            candidate = self._extend_selection(np.delete(selection.states, untried_indices[0]), selection)
            if candidate.mse < selection.mse * IMPROVEMENT_FACTOR:
                selection, tried_states = candidate, {candidate.states[-1]}
        return selection

    def _extend_selection(self, states: Ints, reference: StateSelection) -> StateSelection:
        """Add the best state to `states`, assuming about the same combiner power per phase as in `reference`."""
        self._remaining_step_count -= 1
        base = self._find_best_selection(states[None])
        total_power = float(reference.noise_variances.sum()) * self._phase_count / (len(states) + 1)
        estimates = [
            self._estimate_extension_mse(base, total_power, fraction / (len(states) + 1))
            for fraction in TRIAL_POWER_FACTORS
        ]
        # The dual constraint value is the MSE's derivative, which ranks best among many states. The MSE at a trial
        # power ranks best among few.
        scores = (base.duals @ self._snrs, -np.min(estimates, axis=0))
        candidate_states = np.unique([self._find_top_states(score, states, CANDIDATE_COUNT) for score in scores])
        return self._find_best_selection(
            np.column_stack([np.tile(states, (len(candidate_states), 1)), candidate_states])
        )

    def _estimate_extension_mse(self, base: StateSelection, total_power: float, fraction: float) -> Floats:
        """Return the MSE, up to a constant, if each state were added with `fraction` of `total_power`: (states,)."""
        squared_gains = (
            self._snrs[:, base.states]
            @ base.noise_variances
            * ((1 - fraction) * total_power / base.noise_variances.sum())
        )
        limited_mask = squared_gains < self._weights**2
        shortfalls = self._snrs[limited_mask]
        shortfalls *= fraction * total_power
        shortfalls += squared_gains[limited_mask, None]
        np.sqrt(shortfalls, out=shortfalls)
        limited_weights = self._weights[limited_mask, None]
        np.subtract(limited_weights, shortfalls, out=shortfalls)
        shortfalls.clip(0, out=shortfalls)
        return np.asarray(np.einsum("ks,ks->s", shortfalls, shortfalls))

    def _find_top_states(self, scores: Floats, excluded_states: Ints, candidate_count: int) -> Ints:
        other_states: Ints = np.setdiff1d(np.arange(len(scores)), excluded_states)
        return other_states[np.argsort(-scores[other_states], kind="stable")[:candidate_count]]

    def _is_optimal(self, selection: StateSelection) -> bool:
        """Return whether the dual variables of `selection` prove that no set of any size has a lower MSE."""
        max_constraint = (selection.duals @ self._snrs).max()
        return bool(
            convex.compute_lower_bound(self._weights, selection.duals, max_constraint)
            >= selection.mse * IMPROVEMENT_FACTOR
        )

    def _find_best_selection(self, selections: Ints) -> StateSelection:
        solution = convex.minimize_mse(self._snrs[:, selections].swapaxes(0, 1), self._weights)
        best_index = solution.mse.argmin()
        return StateSelection(
            float(solution.mse[best_index]),
            selections[best_index],
            solution.noise_variances[best_index],
            solution.duals[best_index],
        )
