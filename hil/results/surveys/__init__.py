"""Reading surveys from airsum's netCDF files and from the files of other instruments."""

from collections.abc import Sequence
from pathlib import Path

from hil.channel.survey import Survey
from hil.results.surveys.formats import annotate_path_errors, is_netcdf, read_measurements
from hil.results.surveys.pattern import FilePattern
from hil.results.surveys.selection import Selection

__all__ = ["list_survey_files", "read_survey"]


def read_survey(path: Path | str, *, carriers_hz: Sequence[float] | None = None, trace: str | None = None) -> Survey:
    """Read a survey from one file or from many.

    Args:
        path: A file, or a pattern such as `room/rx_{placement}/{state}.csv`.
        carriers_hz: Selects the nearest measured frequency to each value.
        trace: Selects a trace such as `S21`, or a MATLAB variable.
    """
    path, selection = Path(path), Selection(tuple(carriers_hz or ()), trace)
    if pattern := FilePattern.from_path(path):
        return pattern.read(selection)
    if is_netcdf(path):
        from hil.results.surveys.netcdf import read_netcdf

        return read_netcdf(path, selection)
    with annotate_path_errors(path):
        return read_measurements(path, selection).to_survey()


def list_survey_files(path: Path | str) -> list[Path]:
    """Return the files that `read_survey` reads for `path`."""
    pattern = FilePattern.from_path(Path(path))
    return list(pattern.find_files()) if pattern else [Path(path)]
