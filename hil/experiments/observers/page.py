"""Shows a link and its rounds on the live page, for `--live` and `watch`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from hil.aggregation.observer import NULL_OBSERVER, CompletedRound, RoundObserver
from hil.aggregation.wrapped_link import WrappedLink
from hil.arrays import Ints
from hil.errors import InputError
from hil.link import Burst, Link, LinkDownError, Reception, Sounding, TransmitterLostError
from hil.remote.remote_updates import RemoteRows
from hil.results.rounds_log import read_blocks
from hil.results.runs import ROUNDS_FILE

if TYPE_CHECKING:
    from hil.live.gains import GainTable
    from hil.live.page import LivePage


def open_optional_page(
    live: bool, title: str, port: int, *, has_sums: bool = True
) -> AbstractContextManager[LivePage | None]:
    """Return a context manager that serves the live page on `port` if `live` is set, and otherwise yields None."""
    if port and not live:
        raise InputError(f"--port {port} requires --live (in Python, live=True), which serves the page on that port")
    if not live:
        return nullcontext()
    from hil.live.page import open_page  # Imports the physical layer.

    return open_page(title, port, has_sums=has_sums)


@contextmanager
def open_page_observer(live: bool, title: str, port: int) -> Iterator[RoundObserver]:
    """Serve the live page on `port` if `live` is set, and yield the observer that updates it."""
    with open_optional_page(live, title, port) as page:
        yield PageObserver(page) if page else NULL_OBSERVER


class PageObserver(RoundObserver):
    """Reports soundings, bursts and rounds to a `LivePage`."""

    def __init__(self, page: LivePage) -> None:
        self._page = page

    @contextmanager
    def observe_link(self, link: Link, bench_link: Link) -> Iterator[Link]:
        with self._page.observe_link(bench_link) as gains:
            yield _ObservedLink(link, gains)

    def observe_run(self, run_directory: Path, completed_round_count: int) -> AbstractContextManager[None]:
        if completed_round_count:
            for records, _ in read_blocks(run_directory / ROUNDS_FILE, completed_round_count):
                for record in records:
                    self._page.show_round(record)
        return nullcontext()

    def observe_round(self, completed: CompletedRound) -> None:
        result = completed.result
        true_updates = None if isinstance(result.sent_updates, RemoteRows) else result.sent_updates
        self._page.show_sum(result.sent_aggregate, true_updates, result.weights)
        self._page.show_round(completed.record)


class _ObservedLink(WrappedLink):
    def __init__(self, link: Link, gains: GainTable) -> None:
        super().__init__(link)
        self._gains = gains

    def sound(self, states: Ints, repeats: int) -> Sounding:
        with self._clear_gains_on_outage():
            sounding = self._link.sound(states, repeats)
        self._gains.add_sounding(sounding)
        return sounding

    def send(self, burst: Burst) -> Reception:
        self._gains.add_burst(burst)
        with self._clear_gains_on_outage():
            return self._link.send(burst)

    @contextmanager
    def _clear_gains_on_outage(self) -> Iterator[None]:
        try:
            yield
        except LinkDownError as error:
            if not isinstance(error, TransmitterLostError):
                self._gains.clear()
            raise
