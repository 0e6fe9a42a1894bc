"""A measured channel: each device takes the gains of one surveyed transmitter at one placement."""

import hashlib
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
from pydantic import PositiveFloat

from hil.arrays import Complexes, Floats, Ints, compute_power
from hil.channel.survey import Survey
from hil.errors import InputError
from hil.radios.diversity import DiversitySettings
from hil.settings import CountOrAll, FilePath


@dataclass(frozen=True)
class MeasuredChannel:
    survey: Survey
    gains: Complexes
    """(carriers, placements, transmitters, states). Each transmitter has unit mean power at the first carrier."""
    mean_power_gains: Floats
    """Each transmitter's mean power gain, relative to the mean over transmitters: (transmitters,)."""

    @property
    def mirror_count(self) -> int:
        return self.survey.mirror_count or int(self.survey.states.max()).bit_length()

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the measurements, which does not depend on the paths of their files."""
        arrays = self.survey.states.astype(np.int64), self.survey.gains.astype(np.complex64)
        return "sha256:" + hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]

    def get_gains(self, carrier_index: int, sample_indices: tuple[Ints, Ints], states: Ints) -> Complexes:
        """Return the gains of the samples that `draw_samples` chose: (devices, states)."""
        return np.asarray(self.gains[carrier_index][sample_indices][:, self.survey.get_columns(states.tolist())])

    def draw_samples(self, device_count: int, rng: np.random.Generator) -> tuple[Ints, Ints]:
        """Return each device's placement index and transmitter index, both (device_count,).

        Consecutive devices take the transmitters of one placement, and no two devices share a sample.
        """
        _, placement_count, transmitter_count, _ = self.gains.shape
        if device_count > placement_count * transmitter_count:
            raise InputError(
                f"survey: {device_count} devices need as many samples, "
                f"but it has {placement_count * transmitter_count}; "
                "survey more placements, or use fewer devices"
            )
        group_indices, transmitter_indices = np.divmod(np.arange(device_count), transmitter_count)
        return rng.choice(placement_count, group_indices[-1] + 1, replace=False)[group_indices], transmitter_indices


class SurveySettings(DiversitySettings):
    """The keys of a bench file that name a survey, and the carriers to take from it."""

    survey: FilePath | None = None
    """A file or a pattern of files. Its gains replace the mirror model and Rayleigh fading."""
    survey_trace: str | None = None
    survey_carrier_hz: PositiveFloat | None = None
    """This key and `survey_trace` correspond to `--carrier` and `--trace` of `airsum independence`."""
    survey_placements: CountOrAll = None
    """The number of leading placements to use, by default all. It is stored with the results, as a survey can grow."""
    survey_fingerprint: str | None = None
    """A digest of the gains in use. It is stored with the results, so that a resumed run detects a changed survey."""

    @property
    def measured_channel(self) -> MeasuredChannel | None:
        """The channel of `survey`, or None without one. It is cached until the files change."""
        if self.survey is None:
            return None
        from hil.results.surveys import list_survey_files  # Deferred: only a bench with a survey needs it.

        try:
            file_stats = [(path, path.stat()) for path in list_survey_files(self.survey)]
        except OSError as error:
            raise InputError(f"{error.filename}: {error.strerror}") from None
        version = tuple((path, file_stat.st_mtime_ns, file_stat.st_size) for path, file_stat in file_stats)
        carriers_hz = self.carriers_hz or (() if self.survey_carrier_hz is None else (self.survey_carrier_hz,))
        return _load_measured_channel(
            _SurveySource(self.survey, carriers_hz, self.survey_trace, version), self.survey_placements
        )


@dataclass(frozen=True)
class _SurveySource:
    path: Path
    carriers_hz: tuple[float, ...]
    trace: str | None
    version: Hashable


@lru_cache(maxsize=1)
def _read_cached_survey(source: _SurveySource) -> Survey:
    from hil.results.surveys import read_survey

    return read_survey(source.path, carriers_hz=source.carriers_hz, trace=source.trace)


@lru_cache(maxsize=4)
def _load_measured_channel(source: _SurveySource, placement_count: int | None) -> MeasuredChannel:
    from hil.channel.independence.samples import Samples

    full_survey = _read_cached_survey(source)
    if placement_count is not None and placement_count > full_survey.placement_count:
        raise InputError(f"{source.path} holds {full_survey.placement_count} placements, not {placement_count}")
    if len(source.carriers_hz) > full_survey.gains.shape[1]:
        raise InputError(f"carriers_hz: two of them are nearest to the same frequency in {source.path}")
    carrier_count = max(len(source.carriers_hz), 1)
    control = None if full_survey.control is None else full_survey.control[:placement_count, :carrier_count]
    survey = replace(
        full_survey,
        gains=full_survey.gains[:placement_count, :carrier_count],
        control=control,
        carriers_hz=full_survey.carriers_hz[:carrier_count],
    )
    carrier_indices = np.argsort(np.argsort(source.carriers_hz or [0]))  # A survey's carriers ascend.
    mean_powers = compute_power(survey.gains / np.abs(survey.gains).max()).mean(axis=(0, 3, 4), dtype=float)[
        carrier_indices
    ]
    gains = (
        Samples.from_survey(survey).gains.swapaxes(0, 1)[carrier_indices]
        * np.sqrt(mean_powers / mean_powers[0])[:, None, :, None]
    )
    return MeasuredChannel(survey, gains, mean_powers[0] / mean_powers[0].mean())
