"""Means over seeds, with 95% confidence intervals by Student's t."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import stdtrit

from hil.arrays import Floats
from hil.results.sweep.reader import StoredPoint

CONFIDENCE = 0.95
FINAL_VALUE_METRICS = {"accuracy", "loss", "time_units", "channel_uses", "air_time_s", "elapsed_s", "energy"}
"""A run is summarized by its last value of these metrics, and by the mean over its rounds of any other."""

DeviceReduction = Literal["mean", "total"] | int
"""How a per-device metric is reduced: the mean over devices, the cumulative sum over devices and rounds, or an index.
"""


@dataclass(frozen=True)
class MeanEstimate:
    """A mean with its confidence bounds. The bounds are NaN for one sample, and all three are where a sample is NaN."""

    mean: Floats
    low: Floats
    high: Floats


@np.errstate(all="ignore")
def estimate_mean(blocks: Iterable[Floats], geometric: bool = False) -> MeanEstimate:
    """Return the mean of `n` samples and its bounds, `mean +- t(n - 1) * sqrt(variance / n)`.

    Args:
        blocks: Arrays of shape (samples, ...), which are accumulated one at a time.
        geometric: Whether to estimate the mean of the logarithms, and return the exponentials.
    """
    sample_count, mean, squared_deviation_sum = 0, np.zeros(()), np.zeros(())
    for block in filter(len, blocks):
        samples = np.log(np.where(block > 0, block, np.nan)) if geometric else block
        block_mean, new_count = samples.mean(axis=0), sample_count + len(samples)
        squared_deviation_sum = (
            squared_deviation_sum
            + np.square(samples - block_mean).sum(axis=0)
            + (block_mean - mean) ** 2 * sample_count * len(samples) / new_count
        )
        sample_count, mean = new_count, mean + (block_mean - mean) * len(samples) / new_count
    mean = mean if sample_count else mean * np.nan
    margin = stdtrit(sample_count - 1, (1 + CONFIDENCE) / 2) * np.sqrt(
        squared_deviation_sum / (sample_count - 1) / sample_count
    )
    bounds = mean, mean - margin, mean + margin
    return MeanEstimate(*(map(np.exp, bounds) if geometric else bounds))


def estimate_round_means(
    point: StoredPoint, name: str, reduction: DeviceReduction = "mean", geometric: bool = False
) -> MeanEstimate:
    """Return the mean of the metric `name` over the finished runs of `point`: (rounds,).

    It is NaN where any run has no value, since a mean over only the longest runs would be biased.
    """
    return estimate_mean((_reduce_entries(block, reduction) for (block,) in point.read_blocks(name)), geometric)


def summarize_runs(point: StoredPoint, name: str, reduction: DeviceReduction = "mean") -> Floats:
    """Return the final value or the mean over rounds of the metric `name` (see `FINAL_VALUE_METRICS`): (runs,)."""

    def reduce_block(block: Floats) -> Floats:
        values = _reduce_entries(block, reduction)
        if name not in FINAL_VALUE_METRICS and reduction != "total":
            return average_measured_values(values)
        last_indices = -1 - np.isfinite(values[:, ::-1]).argmax(axis=1)
        return np.asarray(values[np.arange(len(values)), last_indices])

    return point.reduce_runs(reduce_block, name)


def interpolate_at_cost(point: StoredPoint, name: str, cost_name: str, cost_value: float) -> Floats:
    """Return each finished run's metric `name` where the metric `cost_name` equals `cost_value`: (runs,).

    It is interpolated linearly between the rounds that have a value, and NaN outside them.
    """

    def reduce_block(values: Floats, costs: Floats) -> Floats:
        return np.array(
            [
                np.interp(cost_value, run_costs[scored_mask], run_values[scored_mask], left=np.nan, right=np.nan)
                if scored_mask.any()
                else np.nan
                for run_values, run_costs, scored_mask in zip(
                    values[..., 0], costs[..., 0], np.isfinite(values[..., 0]), strict=True
                )
            ]
        )

    return point.reduce_runs(reduce_block, name, cost_name)


def compute_cost_to_target(point: StoredPoint, name: str, target: float, cost_name: str) -> Floats:
    """Return each finished run's `cost_name` in the first round with `name >= target`, or NaN if there is none."""

    def reduce_block(values: Floats, costs: Floats | None = None) -> Floats:
        reached_mask = values[..., 0] >= target
        first_indices = reached_mask.argmax(axis=1)
        first_costs = first_indices + 1 if costs is None else costs[np.arange(len(first_indices)), first_indices, 0]
        return np.where(
            reached_mask.any(axis=1),
            first_costs,
            np.nan,
        )

    return (
        point.reduce_runs(reduce_block, name)
        if cost_name == "round"
        else point.reduce_runs(reduce_block, name, cost_name)
    )


def compute_paired_differences(
    first_point: StoredPoint, first_values: Floats, second_point: StoredPoint, second_values: Floats
) -> Floats:
    """Return `first_values - second_values` for the seeds that finished at both `first_point` and `second_point`."""
    _, first_indices, second_indices = np.intersect1d(first_point.seeds, second_point.seeds, return_indices=True)
    return np.asarray(first_values[first_indices] - second_values[second_indices])


def _reduce_entries(block: Floats, reduction: DeviceReduction) -> Floats:
    """Reduce a block of shape (runs, rounds, entries) to (runs, rounds)."""
    if reduction == "total":
        return np.where(np.isfinite(block).any(axis=-1), np.nansum(block, axis=-1).cumsum(axis=-1), np.nan)
    return average_measured_values(block) if reduction == "mean" else block[..., reduction]


@np.errstate(invalid="ignore")
def average_measured_values(values: Floats) -> Floats:
    """Return the mean over the last axis without its NaN entries, or NaN if there are no others."""
    return np.asarray(np.nansum(values, axis=-1) / np.isfinite(values).sum(axis=-1))
