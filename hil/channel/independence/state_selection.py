"""Selection of states on the first half of the placements, and their evaluation on the second half."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from hil.arrays import Complexes, Floats, Ints, compute_power
from hil.channel.independence.effective_samples import compute_effective_count
from hil.channel.independence.samples import Samples, compute_correlation
from hil.channel.independence.verdict import Verdict, assess_independence
from hil.power import compute_optimal_mse
from hil.seeds import create_rng
from hil.serialization import stored_keys

START_PAIR_COUNT = 64

MAX_POWER = 20.0
DEVICE_COUNT = 20
"""These two values, with unit noise, are the mirror paper's setting."""
CANDIDATE_COUNT = 6
MAX_SCREENING_SAMPLES = 4096
SELECTION_DRAW_COUNT = 64
SCORING_DRAW_COUNT = 400
MIN_GAIN_DB = 0.5
"""Additional states cost pilots, so together they must lower the MSE by more than this. It is a design choice."""


@stored_keys(
    states="states",
    device_count="devices",
    mse="mse",
    gain_db="gain_db",
    gain_error_db="gain_error_db",
    model_mse="model_mse",
    model_gain_db="model_gain_db",
    verdict="verdict",
)
@dataclass(frozen=True)
class SummationScore:
    """The optimizer's mean MSE with `states`, for `device_count` samples drawn from the held-out placements."""

    states: tuple[int, ...]
    device_count: int
    mse: float
    gain_db: float
    """The MSE reduction relative to the best single state, at equal energy."""
    gain_error_db: float
    """The standard error of `gain_db`."""
    model_mse: float
    """The MSE with the same number of states in the paper's independent Rayleigh model."""
    model_gain_db: float
    verdict: Verdict | None
    """The verdict on the held-out placements, or None for a single state."""


def select_least_correlated_columns(correlations: Floats, size: int) -> Ints:
    """Return the indices of `size` states with a locally minimal largest correlation.

    The search extends each of the least correlated pairs greedily, and then exchanges single states.
    """
    costs = np.where(np.eye(len(correlations), dtype=bool), np.inf, correlations)
    row_indices, column_indices = np.triu_indices(len(costs), 1)
    start_pairs = np.argsort(costs[row_indices, column_indices], kind="stable")[:START_PAIR_COUNT]

    def get_max_correlation(columns: list[int]) -> float:
        return float(max(costs[pair] for pair in combinations(columns, 2)))

    def extend_and_exchange(columns: list[int]) -> list[int]:
        while len(columns) < size:
            columns = _append_best_column(costs, columns)
        while True:
            swapped = min(
                (_append_best_column(costs, columns[:index] + columns[index + 1 :]) for index in range(size)),
                key=get_max_correlation,
            )
            if get_max_correlation(swapped) >= get_max_correlation(columns):
                return columns
            columns = swapped

    return np.sort(
        min(
            (extend_and_exchange([row_indices[pair_index], column_indices[pair_index]]) for pair_index in start_pairs),
            key=get_max_correlation,
        )
    )


def _append_best_column(costs: Floats, columns: list[int]) -> list[int]:
    return [*columns, int(costs[columns].max(axis=0).argmin())]


def _select_summation_columns(rows: Complexes, size: int, device_count: int) -> list[int]:
    """Select `size` columns of `rows`, (samples, states), greedily by the mean MSE of `device_count` devices.

    Each step screens candidates by the cost of channel inversion, and selects among them by the exact MSE.
    """
    rng = create_rng(0, "states for summation")
    powers = compute_power(rng.permutation(rows)[:MAX_SCREENING_SAMPLES])
    draws = _draw_sample_indices(len(rows), device_count, SELECTION_DRAW_COUNT, rng)
    selected_columns: list[int] = []
    while len(selected_columns) < size:
        inversion_costs = (1 / (1 / MAX_POWER + powers[:, selected_columns].sum(axis=1, keepdims=True) + powers)).mean(
            axis=0
        )
        candidates = [column for column in np.argsort(inversion_costs).tolist() if column not in selected_columns][
            :CANDIDATE_COUNT
        ]
        mse = compute_optimal_mse(
            np.stack([rows[:, [*selected_columns, column]][draws] for column in candidates]), MAX_POWER
        )
        selected_columns.append(candidates[mse.mean(axis=1).argmin()])
    return selected_columns


def _draw_sample_indices(sample_count: int, device_count: int, draw_count: int, rng: np.random.Generator) -> Ints:
    """Return indices of `device_count` distinct samples for each draw: (draw_count, device_count)."""
    draws = [rng.choice(sample_count, device_count, replace=False) for _ in range(draw_count)]
    return np.array(draws)


def select_state_sets(
    samples: Samples, up_to: int, margin: float, invalid_reason: str | None
) -> tuple[list[Verdict], list[SummationScore]]:
    """Return the least correlated sets of 2 to `up_to` states, and the best sets of 1 to `up_to` for summation.

    `margin` and `invalid_reason` are passed to `assess_independence`.
    """
    selection_samples, held_out = samples.split_placements()
    held_out_count, sizes = compute_effective_count(held_out), range(1, min(up_to, len(samples.states)) + 1)

    def assess_columns(columns: Ints) -> Verdict:
        return assess_independence(
            held_out.select_subset(columns=columns), held_out_count, margin, invalid_reason, placement_fraction=0.5
        )

    # Use pessimistic correlations, so that a noisy state is not selected because of estimation error.
    signal_amplitudes = np.sqrt(np.maximum(selection_samples.compute_signal_fractions(), 1e-6))
    pessimistic_correlations = (
        compute_correlation(selection_samples.measured_covariance) + len(selection_samples.rows) ** -0.5
    ) / np.outer(signal_amplitudes, signal_amplitudes)
    least_correlated = [
        assess_columns(select_least_correlated_columns(pessimistic_correlations, size)) for size in sizes[1:]
    ]

    device_count = int(np.clip(len(selection_samples.rows) // 2, 1, DEVICE_COUNT))
    best_columns = _select_summation_columns(selection_samples.rows, sizes[-1], device_count)
    rng = create_rng(0, "summation scores")
    measured_gains = held_out.rows[:, best_columns][
        _draw_sample_indices(len(held_out.rows), device_count, SCORING_DRAW_COUNT, rng)
    ]
    model_gains = (
        rng.standard_normal((SCORING_DRAW_COUNT, device_count, 2 * len(best_columns))).view(complex) * 0.5**0.5
    )
    mse_by_draw = np.array(
        [compute_optimal_mse(np.stack([measured_gains, model_gains])[..., :size], MAX_POWER) for size in sizes]
    )
    mse = mse_by_draw.mean(axis=-1)
    gain_db = 10 * np.log10(mse[0] / mse)
    # The draws overlap, so the standard error counts only as many as could be disjoint.
    relative_mse = mse_by_draw[:, 0] / mse[:, :1]
    disjoint_draw_count = max(held_out_count.samples / device_count - 1, 1)
    error_db = (
        10
        / np.log(10)
        * (relative_mse[0] - relative_mse).std(axis=1)
        / np.sqrt(min(disjoint_draw_count, SCORING_DRAW_COUNT))
    )
    return least_correlated, [
        SummationScore(
            states=tuple(sorted(samples.states[best_columns[:size]].tolist())),
            device_count=device_count,
            mse=float(mse[size - 1, 0]),
            gain_db=float(gain_db[size - 1, 0]),
            gain_error_db=float(error_db[size - 1]),
            model_mse=float(mse[size - 1, 1]),
            model_gain_db=float(gain_db[size - 1, 1]),
            verdict=assess_columns(np.sort(best_columns[:size])) if size > 1 else None,
        )
        for size in sizes
    ]


def recommend_states(
    samples: Samples, scores: list[SummationScore], duplicates: list[tuple[int, ...]]
) -> SummationScore:
    """Return the smallest set in `scores` whose MSE is within `MIN_GAIN_DB` of the largest set without duplicates.

    The MSE is computed on all placements.
    """
    scores = [score for score in scores if all(len(set(group) & set(score.states)) < 2 for group in duplicates)]
    draws = _draw_sample_indices(
        len(samples.rows), scores[0].device_count, SCORING_DRAW_COUNT, create_rng(0, "recommendation")
    )
    gain_sets = (samples.rows[:, np.isin(samples.states, score.states)] for score in scores)
    mse_db = 10 * np.log10([compute_optimal_mse(rows[draws], MAX_POWER).mean() for rows in gain_sets])
    return scores[int(np.argmax(mse_db <= mse_db[-1] + MIN_GAIN_DB))]
