"""A survey in many files, named by a pattern such as `room/rx_{placement}/{state}.csv`."""

import glob
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from hil.channel.survey import Survey
from hil.errors import InputError
from hil.results.surveys.formats import annotate_path_errors, read_measurements
from hil.results.surveys.labels import Labels
from hil.results.surveys.measurements import GridError, Measurements, compute_cell_indices
from hil.results.surveys.selection import FREQUENCY_TOLERANCE, Selection, describe_frequencies

AXIS_BY_FIELD = {"placement": "placement", "state": "state", "mask": "state", "device": "device", "repeat": "repeat"}
"""The axis that each field names."""
_FIELD_REGEX = r"\{(?:" + "|".join(AXIS_BY_FIELD) + r")\}"
_WILDCARD = re.compile(rf"({_FIELD_REGEX}|\*)")


@dataclass(frozen=True)
class FilePattern:
    """A path with fields such as `{state}` and with `*` wildcards."""

    path: Path

    @classmethod
    def from_path(cls, path: Path) -> FilePattern | None:
        """Return the validated pattern, or None if `path` names a single file."""
        if path.exists() or not re.search(r"\{\w*\}|\*", str(path)):
            return None
        if not re.search(_FIELD_REGEX, str(path)) or re.search(r"\{\w*\}", _WILDCARD.sub("", path.name)):
            raise InputError(f"{path}: a pattern's fields are {', '.join(f'{{{name}}}' for name in AXIS_BY_FIELD)}")
        if re.search(_FIELD_REGEX * 2, str(path)):
            raise InputError(f"{path}: two fields need a separator between them, such as _ or /")
        return cls(path)

    @property
    def base_directory(self) -> Path:
        """The deepest directory that contains all matching files."""
        return next(parent for parent in self.path.parents if not _WILDCARD.search(str(parent)))

    def find_files(self) -> dict[Path, dict[str, str]]:
        """Return each matching file with its label on each axis."""
        labels_by_path = {path: labels for path, labels in _find_matches(self.path) if path.is_file()}
        if not labels_by_path:
            raise InputError(f"{self.path}: no file matches this pattern")
        return labels_by_path

    def read(self, selection: Selection) -> Survey:
        """Read all matching files into one survey."""
        files = self.find_files()
        with annotate_path_errors(self.path):
            self._check_complete(files)
        measurements_per_file: list[Measurements] = []
        for path, path_labels in files.items():
            with annotate_path_errors(path):
                file_measurements = read_measurements(path, selection, list(path_labels))
                if not np.isfinite(file_measurements.gains).all():
                    raise InputError("a gain is not a finite number")
                codes = np.zeros(len(file_measurements.gains), np.int32)
                constant_labels = {
                    axis: Labels(np.array([name], dtype=object), codes) for axis, name in path_labels.items()
                }
                file_measurements = replace(file_measurements, labels=file_measurements.labels | constant_labels)
                measurements_per_file.append(
                    _align_frequencies(file_measurements, measurements_per_file[0], next(iter(files)))
                    if measurements_per_file
                    else file_measurements
                )
        with annotate_path_errors(self.path):
            measurements = Measurements.concatenate(measurements_per_file)
            return replace(
                measurements, declared_as_masks=measurements.declared_as_masks or "{mask}" in str(self.path)
            ).to_survey()

    def _check_complete(self, files: dict[Path, dict[str, str]]) -> None:
        """Require one file for each combination of labels, also for a placement whose directory is empty."""
        rows, paths = list(files.values()), list(files)
        if "{placement}" in str(self.path.parent):
            placements_with_files = {row["placement"] for row in rows}
            # With {placement} alone, any other directory would match, such as one for plots.
            is_numbered = all(name.isdigit() for name in placements_with_files)
            for placement_directory, labels in _find_matches(self.path.parent):
                name = labels["placement"]
                if (
                    name not in placements_with_files
                    and placement_directory.is_dir()
                    and is_numbered
                    and name.isdigit()
                ):
                    raise InputError(
                        f"placement {name} has no files in {placement_directory}; add them, or remove the directory"
                    )
        try:
            compute_cell_indices(
                {axis: Labels.from_values([row[axis] for row in rows]).sort_unique() for axis in rows[0]}
            )
        except GridError as error:
            if error.row_indices:
                first_path, second_path = (paths[row] for row in error.row_indices)
                raise InputError(
                    f"{first_path} and {second_path} both give {error.cell_description}; remove one"
                ) from None
            raise InputError(self._describe_missing_file(error, files)) from None

    def _describe_missing_file(self, error: GridError, files: dict[Path, dict[str, str]]) -> str:
        for axis, label in error.labels.items():
            paths_with_label = [path for path, labels in files.items() if labels[axis] == label]
            if (
                axis == "state"
                and len(paths_with_label) == 1
                and len({labels.get("placement") for labels in files.values()}) > 2
            ):
                return (
                    f"only {paths_with_label[0]} gives state {label}; "
                    "move it away, or measure that state at every placement"
                )
        missing_path = re.sub(_FIELD_REGEX, lambda field: error.labels[AXIS_BY_FIELD[field[0][1:-1]]], str(self.path))
        return f"no file gives {error.cell_description}; expected {missing_path}"


def _find_matches(pattern: Path) -> Iterator[tuple[Path, dict[str, str]]]:
    glob_pattern, regex = "", ""
    for index, token in enumerate(_WILDCARD.split(str(pattern))):
        glob_pattern += "*" if index % 2 else glob.escape(token)
        if index % 2 == 0 or token == "*":
            regex += "[^/]*?" if index % 2 else re.escape(token)
        else:
            axis = AXIS_BY_FIELD[token[1:-1]]
            regex += f"(?P={axis})" if f"(?P<{axis}>" in regex else f"(?P<{axis}>[^/]+?)"
    for name in sorted(glob.glob(glob_pattern)):  # noqa: PTH207 - pathlib takes no absolute pattern, and lists hidden files.
        if match := re.fullmatch(regex, name):
            yield Path(name), match.groupdict()


def _align_frequencies(
    file_measurements: Measurements, first_measurements: Measurements, first_path: Path
) -> Measurements:
    """Return `part` with the frequency values of `first_part`, which must equal its own up to rounding."""
    if file_measurements.labels.keys() != first_measurements.labels.keys():
        raise InputError(f"its columns differ from those of {first_path}")
    if "carrier" not in file_measurements.labels or first_measurements.labels["carrier"].values.dtype == object:
        return file_measurements
    if np.array_equal(file_measurements.labels["carrier"].values, first_measurements.labels["carrier"].values):
        return file_measurements
    actual, expected = (
        measurements.labels["carrier"].sort_unique() for measurements in (file_measurements, first_measurements)
    )
    if len(actual.values) != len(expected.values) or not np.allclose(
        actual.values, expected.values, FREQUENCY_TOLERANCE, 0
    ):
        raise InputError(
            f"it gives {describe_frequencies(actual.values)}, but {first_path} gives "
            f"{describe_frequencies(expected.values)}; all files need the same sweep"
        )
    return replace(
        file_measurements, labels=file_measurements.labels | {"carrier": Labels(expected.values, actual.codes)}
    )
