"""Logs each round to TensorBoard, for `--tensorboard`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hil.aggregation.observer import CompletedRound, RoundObserver
from hil.results.tensorboard_log import open_tensorboard_log, require_tensorboard


class TensorBoardObserver(RoundObserver):
    """Writes into the run directory, so it requires `observe_run`."""

    def __init__(self) -> None:
        require_tensorboard()

    @contextmanager
    def observe_run(self, run_directory: Path, completed_round_count: int) -> Iterator[None]:
        with open_tensorboard_log(run_directory, completed_round_count + 1) as self._log_record:
            yield

    def observe_round(self, completed: CompletedRound) -> None:
        self._log_record(completed.json_record)
