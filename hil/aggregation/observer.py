"""The interface through which displays, logs, recorders and callbacks observe the round loop."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from hil.aggregation.round_result import RoundResult
from hil.link import Link
from hil.results.files import to_json_value
from hil.results.rounds_log import RoundRecord


@dataclass(frozen=True)
class CompletedRound:
    """A round whose estimate has been applied and whose device states have been committed."""

    result: RoundResult
    record: RoundRecord
    """The values to store. Its arrays are valid only until the next round."""
    progress: float
    """The completed fraction of the run, or 0 if the number of rounds is not known."""

    @cached_property
    def json_record(self) -> RoundRecord:
        """A copy of `record` in JSON types."""
        return dict(to_json_value(self.record))


class RoundObserver:
    """Observes nothing. A subclass overrides the methods that it needs."""

    def observe_link(self, link: Link, bench_link: Link) -> AbstractContextManager[Link]:
        """Return a context that lasts while the bench is open, and yields `link` or a wrapper of it.

        Args:
            link: The link with the wrappers of the preceding observers.
            bench_link: The link without any wrapper.
        """
        return nullcontext(link)

    def observe_run(self, run_directory: Path, completed_round_count: int) -> AbstractContextManager[object]:
        """Return a context that lasts while a run writes `run_directory`, from `completed_round_count` rounds on."""
        return nullcontext()

    def observe_round(self, completed: CompletedRound) -> None:
        """Handle a completed round. An exception stops the loop."""


NULL_OBSERVER = RoundObserver()


class ObserverGroup(RoundObserver):
    """Notifies several observers in order."""

    def __init__(self, *observers: RoundObserver) -> None:
        self._observers = observers

    @contextmanager
    def observe_link(self, link: Link, bench_link: Link) -> Iterator[Link]:
        with ExitStack() as stack:
            for observer in self._observers:
                link = stack.enter_context(observer.observe_link(link, bench_link))
            yield link

    @contextmanager
    def observe_run(self, run_directory: Path, completed_round_count: int) -> Iterator[None]:
        with ExitStack() as stack:
            for observer in self._observers:
                stack.enter_context(observer.observe_run(run_directory, completed_round_count))
            yield

    def observe_round(self, completed: CompletedRound) -> None:
        for observer in self._observers:
            observer.observe_round(completed)
