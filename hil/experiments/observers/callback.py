"""Calls the user's `on_round` function."""

from collections.abc import Callable
from typing import Any

from hil.aggregation.observer import CompletedRound, RoundObserver

RoundCallback = Callable[[dict[str, Any], float], None]
"""Receives each round's record and the completed fraction of the run."""


class CallbackObserver(RoundObserver):
    """Passes each round to `on_round`, unless that is None."""

    def __init__(self, on_round: RoundCallback | None) -> None:
        self._on_round = on_round

    def observe_round(self, completed: CompletedRound) -> None:
        if self._on_round:
            self._on_round(completed.json_record, completed.progress)
