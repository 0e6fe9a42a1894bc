"""Logging each completed round to TensorBoard."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

from hil.errors import InputError
from hil.results.rounds_log import RoundRecord

SUBDIRECTORY = "tensorboard"
FLUSH_INTERVAL_S = 2


def require_tensorboard() -> None:
    """Raise `InputError` if TensorBoard is not installed."""
    if not find_spec("tensorboard"):
        raise InputError("--tensorboard needs TensorBoard; install it with: pip install tensorboard")


@contextmanager
def open_tensorboard_log(run_directory: Path, first_round: int) -> Iterator[Callable[[RoundRecord], None]]:
    """Yield a function that logs a round's record: each number under its name, and each list as its min, mean and max.

    TensorBoard hides the events that an earlier start of the run logged from `first_round` on.
    """
    from torch.utils.tensorboard.writer import SummaryWriter

    def log_round(record: RoundRecord) -> None:
        for name, value in record.items():
            if isinstance(value, int | float) and name != "round":
                writer.add_scalar(name, value, record["round"])
            elif isinstance(value, list) and (numbers := [entry for entry in value if isinstance(entry, float)]):
                for statistic_name, reduce in (("min", min), ("mean", fmean), ("max", max)):
                    writer.add_scalar(f"{name}/{statistic_name}", reduce(numbers), record["round"])

    with SummaryWriter(
        str(run_directory / SUBDIRECTORY), purge_step=first_round, flush_secs=FLUSH_INTERVAL_S
    ) as writer:
        yield log_round
