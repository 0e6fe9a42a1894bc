"""Selection of mirror states for a receiver with one antenna."""

import itertools
import math
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from hil.arrays import Ints
from hil.errors import InputError
from hil.power.branch_and_bound import NO_INCUMBENT, BranchAndBound, Incumbent
from hil.power.local_search import IMPROVEMENT_FACTOR, LocalSearch, rank_states
from hil.power.plan import PowerProblem

MAX_EXHAUSTIVE_SIZE = 1_000_000
"""The search is exhaustive while combinations * devices is at most this. A design choice that bounds the run time."""
MAX_FULL_EXCHANGE_SIZE, MAX_FULL_EXCHANGE_PHASES = 300_000, 16
"""Limits on devices * states * phases, and on phases, up to which every exchange is evaluated. They are chosen to bound
the run time, which `benchmarks/power_control.py --large` measures."""


def select_states(
    gains: ArrayLike,
    phases: int = 2,
    max_power: ArrayLike = 20.0,
    noise_power: float = 1.0,
    weights: ArrayLike | None = None,
) -> Ints:
    """Select the states whose `optimal_plan` has the minimum MSE.

    The result is optimal for one phase, and up to `MAX_EXHAUSTIVE_SIZE`, which covers pairs of 256 states for 30
    devices. Larger problems get a greedy selection, improved until no exchange of one state lowers the MSE. Above
    `MAX_FULL_EXCHANGE_SIZE`, where that could take minutes, only the best-ranked exchanges are evaluated, from several
    initial selections.

    Args:
        gains: Complex channel gains, (devices, states).
        phases: Number of states to select.
        max_power: As in `optimal_plan`.
        noise_power: As in `optimal_plan`.
        weights: As in `optimal_plan`.

    Returns:
        Column indices into `gains`, (phases,), ascending.

    Raises:
        InputError: An argument has the wrong shape, or a value outside its range.
    """
    snrs, targets = (
        PowerProblem.from_arguments(gains, max_power, noise_power, weights).require_unbatched().to_convex_form()
    )
    device_count, state_count = snrs.shape
    if not 1 <= phases <= state_count:
        raise InputError(f"cannot choose {phases} phases from {state_count} states")
    if phases == 1:
        return rank_states(snrs, targets)[:1]
    combination_count = math.comb(state_count, phases)
    is_exhaustive = combination_count * max(device_count, phases) <= MAX_EXHAUSTIVE_SIZE
    is_large = device_count * state_count * phases > MAX_FULL_EXCHANGE_SIZE or phases > MAX_FULL_EXCHANGE_PHASES
    if is_large and not is_exhaustive:
        return np.sort(LocalSearch(snrs, targets, phases).find_states())

    ranked_states = rank_states(snrs, targets)
    search, best = BranchAndBound(snrs, targets, ranked_states), NO_INCUMBENT
    # An exhaustive search starts from the greedy selection too, unless that alone has as many candidates.
    if not is_exhaustive or combination_count > state_count * phases:
        best = Incumbent(ranked_states[:1], math.inf)
        for _ in range(phases - 1):
            best = search.find_best_selection(_list_extensions(best.states[None], best.states, state_count))
    if is_exhaustive:
        return np.sort(search.find_best_selection(_list_combinations(state_count, phases), best).states)
    while True:
        subsets = np.broadcast_to(best.states, (phases, phases))[~np.eye(phases, dtype=bool)].reshape(phases, -1)
        candidate = search.find_best_selection(_list_extensions(subsets, best.states, state_count), best)
        if candidate.mse >= best.mse * IMPROVEMENT_FACTOR:
            return np.sort(best.states)
        best = candidate


@lru_cache(maxsize=1)
def _list_combinations(state_count: int, phase_count: int) -> Ints:
    """Return every selection as a row of a read-only array."""
    combinations = itertools.chain.from_iterable(itertools.combinations(range(state_count), phase_count))
    selections = np.asfortranarray(np.fromiter(combinations, int).reshape(-1, phase_count))
    selections.flags.writeable = False
    return selections


def _list_extensions(subsets: Ints, excluded_states: Ints, state_count: int) -> Ints:
    """Return each row of `subsets` followed by each state that is not in `excluded_states`."""
    other_states = np.delete(np.arange(state_count), excluded_states)
    return np.column_stack([subsets.repeat(len(other_states), axis=0), np.tile(other_states, len(subsets))])
