"""The live page's learning curve, decimated to a bounded number of points."""

from collections.abc import Mapping
from typing import Any

KEYS = ("round", "accuracy", "loss", "nmse_db")
MAX_POINTS = 256


class LearningCurve:
    def __init__(self) -> None:
        self._points: list[list[float | None]] = []
        self._latest_point: list[float | None] = []
        self._round_count, self._stride = 0, 1

    def add_round(self, record: Mapping[str, Any]) -> None:
        """Add the scores in a round's `record`. A round without scores is skipped."""
        point = [record.get(key) for key in KEYS]
        if all(value is None for value in point[1:]):
            return
        self._latest_point = point
        if self._round_count % self._stride == 0:
            self._points.append(point)
        self._round_count += 1
        if len(self._points) > MAX_POINTS:
            self._points, self._stride = self._points[::2], 2 * self._stride

    def get_columns(self) -> dict[str, list[float | None]]:
        """Return the values by key, for evenly spaced rounds from the first, and for the latest round."""
        points, latest = self._points.copy(), self._latest_point
        if points and points[-1] is not latest:
            points.append(latest)
        return {key: [point[index] for point in points] for index, key in enumerate(KEYS)}
