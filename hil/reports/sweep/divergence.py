"""Counts of diverged runs, which accompany every mean that excludes them."""

from collections.abc import Sequence

from hil.results.sweep.reader import StoredPoint


def count_ended_runs(point: StoredPoint) -> int:
    """Return the number of runs that finished or diverged."""
    return len(point.finished_indices) + len(point.diverged_indices)


def format_diverged_count(points: Sequence[StoredPoint]) -> str:
    """Return text such as "1 of 3"."""
    return f"{sum(len(point.diverged_indices) for point in points):,} of {sum(map(count_ended_runs, points)):,}"


def has_diverged_runs(points: Sequence[StoredPoint]) -> bool:
    return any(len(point.diverged_indices) for point in points)
