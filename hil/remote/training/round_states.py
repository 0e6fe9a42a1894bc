"""A device's state after each round that may have used its update. The server's next task names the valid one."""

import logging
from pathlib import Path

from hil.link import State
from hil.results.checkpoint import encode_state, load_checkpoint, save_checkpoint

RETENTION_S = 30.0
"""A server's two checkpoints are 5 s apart, or one round if that is longer. States this recent are kept."""
OLDER_STATE_COUNT = 3
"""The number of states that are kept beyond `RETENTION_S`, for rounds that take longer than that."""

_logger = logging.getLogger(__name__)


class RoundStates:
    """The files `round-N.pt` in the directory of one run."""

    def __init__(self, run_directory: Path) -> None:
        self._run_directory = run_directory

    def save_state(self, round_index: int, state: State) -> None:
        """Store the state after `round_index`, and delete the states that no checkpoint of the server requires."""
        self._run_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        save_checkpoint(self._get_path(round_index), encode_state(state, copy=False))
        cutoff_time = self._get_path(round_index).stat().st_mtime - RETENTION_S
        older_paths = [path for path in map(self._get_path, self._list_rounds()) if path.stat().st_mtime < cutoff_time]
        for path in older_paths[:-OLDER_STATE_COUNT]:
            path.unlink()

    def roll_back(self, round_index: int) -> State | None:
        """Delete the states after `round_index`, and return the latest remaining one, or None if there is none."""
        stored_rounds = self._list_rounds()
        for stored_round in stored_rounds:
            if stored_round > round_index:
                self._get_path(stored_round).unlink()
        latest_round = max((stored_round for stored_round in stored_rounds if stored_round <= round_index), default=0)
        if latest_round != round_index:
            _logger.warning(
                "%s has no state of round %d, which used this device; continuing from round %d",
                self._run_directory,
                round_index,
                latest_round,
            )
        return load_checkpoint(self._get_path(latest_round)) if latest_round else None

    def _get_path(self, round_index: int) -> Path:
        return self._run_directory / f"round-{round_index}.pt"

    def _list_rounds(self) -> list[int]:
        suffixes = [path.stem.removeprefix("round-") for path in self._run_directory.glob("round-*.pt")]
        return sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())
