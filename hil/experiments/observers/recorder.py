"""A link that saves the received samples of every burst, for `--record`."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from hil.aggregation.wrapped_link import WrappedLink
from hil.arrays import Complexes
from hil.errors import BenchError, InputError
from hil.link import Burst, Link, Reception
from hil.phy.link import RadioLink
from hil.phy.transport.manifest import Manifest
from hil.phy.transport.receiver import decode
from hil.radios.settings import RadioSettings
from hil.results.files import get_utc_timestamp, to_json_value
from hil.results.recordings.directory import BurstOutcome, RecordingDirectory
from hil.results.recordings.files import SAMPLE_DTYPE, Recording, encode_recording
from hil.results.recordings.metadata import RecordingMetadata, SumScaling, extract_excerpt
from hil.updates import Payload
from mirror_controller import MirrorError

RETRANSMITTED_FAULT = "the scheme judged it spoiled and sent it again"
MAX_FAILURE_SIZE_FRACTION = 0.25
"""The samples before a failure use at most this fraction of the directory's size limit, to preserve earlier bursts."""


@dataclass
class _Attempt:
    recordings: list[tuple[Recording, float]]
    """One (recording, carrier_hz) pair for each carrier that the burst used."""
    payload: Payload
    fault: str | None = None

    def discard(self, reason: str) -> None:
        self.fault = reason


class Recorder(WrappedLink):
    """A context manager that records the bursts of a `RadioLink`.

    A burst is buffered until the scheme sends another payload or the round ends, because only then is it known
    whether the scheme used it.
    """

    _link: RadioLink

    def __init__(
        self, link: Link, settings: RadioSettings, recording_directory: RecordingDirectory, total: SumScaling | None
    ) -> None:
        assert isinstance(link, RadioLink)
        super().__init__(link)
        self._settings, self._recording_directory, self._total = settings, recording_directory, total
        self._round_index = 0
        self._pending_attempts: list[_Attempt] = []
        """The transmission attempts of the current payload."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, BenchError | MirrorError):
            self._flush_attempts(None)
            return
        with suppress(OSError, InputError):  # These must not mask the bench's error.
            self._flush_attempts(str(error))
            samples = self._link.get_recent_samples().ravel()
            if sample_count := min(
                len(samples),
                int(MAX_FAILURE_SIZE_FRACTION * self._recording_directory.available_bytes) // SAMPLE_DTYPE.itemsize,
            ):
                self._write_recording(
                    Recording(
                        samples[-sample_count:], self._create_metadata(started_at=get_utc_timestamp(), fault=str(error))
                    ),
                    self._carrier_hz,
                    "failure",
                )
                error.add_note(f"the received samples are in {self._recording_directory.path}")

    def begin_round(self, index: int) -> None:
        self._flush_attempts(None)
        self._round_index = index
        self._link.begin_round(index)

    def send(self, burst: Burst) -> Reception:
        if self._pending_attempts and self._pending_attempts[-1].payload is not burst.payload:
            self._flush_attempts(None)
        captures: list[tuple[Manifest, Complexes, float]] = []
        self._link.on_burst = lambda manifest, samples: captures.append((manifest, samples, self._carrier_hz))
        started_at = get_utc_timestamp()
        reception = self._link.send(burst)
        self._recording_directory.check_capacity(sum(samples.nbytes for _, samples, _ in captures))
        attempt, is_single_carrier = _Attempt([], burst.payload), len(captures) == 1
        for manifest, samples, carrier_hz in captures:
            scaling = (
                burst.scaling if is_single_carrier else None
            )  # One carrier's subset of the phases gives no estimate.
            notes = self._create_metadata(
                started_at=started_at,
                manifest=manifest.to_json(),
                scaling=scaling,
                total=self._total if scaling else None,
                metrics=to_json_value(reception.metrics),
                excerpt=extract_excerpt(reception.values if is_single_carrier else decode(manifest, samples).values),
            )
            attempt.recordings.append((Recording(samples.ravel(), notes), carrier_hz))
        self._pending_attempts.append(attempt)
        return replace(reception, discard=attempt.discard)

    @property
    def _carrier_hz(self) -> float:
        return self._link.carrier_hz

    def _create_metadata(self, **fields: Any) -> RecordingMetadata:
        return RecordingMetadata(
            level=self.info.level, round=self._round_index, transmitters=self.info.transmitters, **fields
        )

    def _flush_attempts(self, fault: str | None) -> None:
        """Write the pending attempts. The last one not discarded was used, unless the round ended with `fault`."""
        attempts, self._pending_attempts = self._pending_attempts, []
        accepted_attempts = [attempt for attempt in attempts if attempt.fault is None]
        for attempt in accepted_attempts:
            attempt.fault = fault if attempt is accepted_attempts[-1] else RETRANSMITTED_FAULT
        # `replay` selects a round's last recording, so the attempt that was used is written last.
        for attempt in sorted(attempts, key=lambda attempt: attempt.fault is None):
            for recording, carrier_hz in attempt.recordings:
                notes = recording.metadata.model_copy(update={"fault": attempt.fault})
                self._write_recording(
                    Recording(recording.samples, notes), carrier_hz, "used" if attempt.fault is None else "spoiled"
                )

    def _write_recording(self, recording: Recording, carrier_hz: float, status: BurstOutcome) -> None:
        contents = encode_recording(recording, carrier_hz, self._settings.sample_rate_hz)
        self._recording_directory.add_recording(recording.metadata.round, status, *contents)
