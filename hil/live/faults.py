"""The page's list of faults."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

MAX_ENTRIES = 64
"""Two faults for each of 32 transmitters."""
RECENT_S = 5.0
"""The time after a fault for which its radios are highlighted."""
MIN_REPEAT_S = 1.0
"""Reports of a fault that are closer together than this count as one occurrence."""


def create_entry(message: str, transmitter_indices: Sequence[int], time_s: float) -> dict[str, Any]:
    """Return a list entry for `message`, which has the form `summary; remedy`, and its `transmitter_indices`."""
    summary, _, remedy = message.partition("; ")
    return {
        "summary": summary,
        "remedy": remedy,
        "radios": list(transmitter_indices),
        "count": 1,
        "at_s": time_s,
        "recent": True,
    }


class FaultList:
    """A thread-safe list in which a recurring fault has one entry with a count."""

    def __init__(self, get_time_s: Callable[[], float] = time.time) -> None:
        self._entries: list[dict[str, Any]] = []
        self._get_time_s = get_time_s
        self._lock = threading.Lock()

    def add(self, message: str, transmitter_indices: Sequence[int] = ()) -> None:
        """Add a fault. A `message` that is a listed one with a prefix, such as `round 3: ...`, replaces its summary."""
        entry = create_entry(message, transmitter_indices, self._get_time_s())
        with self._lock:
            if previous := next((other for other in self._entries if _is_same_fault(entry, other)), None):
                self._entries.remove(previous)
                is_continuous = entry["at_s"] - previous["at_s"] < MIN_REPEAT_S
                entry["count"] = previous["count"] + (not is_continuous)
                entry["radios"] = sorted({*transmitter_indices, *previous["radios"]})
                if is_continuous:
                    entry["summary"] = max(entry["summary"], previous["summary"], key=len)
            self._entries = [entry, *self._entries][:MAX_ENTRIES]

    def get_entries(self) -> list[dict[str, Any]]:
        """Return the entries, with the latest first."""
        with self._lock:
            return [entry | {"recent": self._get_time_s() - entry["at_s"] < RECENT_S} for entry in self._entries]


def _is_same_fault(first: dict[str, Any], second: dict[str, Any]) -> bool:
    shorter, longer = sorted((first["summary"], second["summary"]), key=len)
    return bool(longer == shorter or longer.endswith(f": {shorter}"))
