"""Records the bursts of a link, for `--record`."""

from collections.abc import Iterator
from contextlib import contextmanager

from hil.aggregation.observer import RoundObserver
from hil.bench.settings import Bench, RigBench
from hil.errors import InputError
from hil.link import Link
from hil.results.files import lock_output_directory
from hil.results.recordings.directory import RecordingDirectory
from hil.results.recordings.metadata import SumScaling


class RecordingObserver(RoundObserver):
    """Saves the received samples of each burst. It must precede every other observer that wraps the link."""

    def __init__(self, bench: Bench, directory: RecordingDirectory, total: SumScaling | None = None) -> None:
        """`total` is the conversion from the scheme's mean to the user's sum, which each recording stores."""
        if not isinstance(bench, RigBench):
            raise InputError(
                f"--record requires radios, and the {bench.backend} bench has no samples; try `backend: waveform`"
            )
        self._bench, self._directory, self._total = bench, directory, total

    @contextmanager
    def observe_link(self, link: Link, bench_link: Link) -> Iterator[Link]:
        from hil.experiments.observers.recorder import Recorder  # Imports the physical layer.

        with (
            lock_output_directory(self._directory.path),
            Recorder(link, self._bench, self._directory, self._total) as recorder,
        ):
            yield recorder
