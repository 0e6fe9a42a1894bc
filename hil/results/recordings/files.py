"""One recording: raw samples in `NAME.sigmf-data` and JSON in `NAME.sigmf-meta`. Neither can hold code.

The `sigmf` library reads and writes them. It is imported on first use, which keeps it out of start-up.
"""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from hil.arrays import Complexes
from hil.errors import InputError
from hil.phy.transport.manifest import Manifest
from hil.results.files import check_version
from hil.results.migrations.metadata import migrate_burst_manifest
from hil.results.recordings.annotations import create_annotation, generate_annotations, generate_captures
from hil.results.recordings.directory import DATA_SUFFIX, META_SUFFIX
from hil.results.recordings.metadata import RecordingMetadata
from hil.settings import Source, parse_settings

if TYPE_CHECKING:
    from sigmf import SigMFFile

FORMAT_VERSION = 3
SIGMF_DATATYPE, SAMPLE_DTYPE = "cf32_le", np.dtype("<c8")
NAMESPACE = "airsum:"


@dataclass(frozen=True)
class Recording:
    samples: Complexes
    """The receiver's samples: (samples,). In a burst, the I/Q image has been cancelled."""
    metadata: RecordingMetadata


def encode_recording(recording: Recording, carrier_hz: float, sample_rate_hz: float) -> tuple[bytes, bytes]:
    """Return the contents of the metadata file and of the data file for `recording`."""
    from sigmf import SigMFFile

    recording_metadata, data = recording.metadata, recording.samples.astype(SAMPLE_DTYPE, copy=False).tobytes()
    if recording_metadata.manifest is None:
        subject, capture_entries = "The last samples before the bench failed", [{"core:sample_start": 0}]
        annotation_entries = [
            create_annotation(0, recording.samples.size, f"round {recording_metadata.round}, failure")
        ]
    else:
        manifest = Manifest.from_json(recording_metadata.manifest)
        subject, capture_entries, annotation_entries = (
            "A burst",
            list(generate_captures(manifest)),
            list(generate_annotations(manifest, recording_metadata.round)),
        )
    origin = "measured on physical radios" if recording_metadata.level == "bench" else "simulated"
    global_fields = {
        "core:datatype": SIGMF_DATATYPE,
        "core:sample_rate": sample_rate_hz,
        "core:description": f"{subject} in round {recording_metadata.round}, {origin}",
        "core:recorder": f"airsum {version('airsum')}",
        "core:extensions": [{"name": "airsum", "version": f"{FORMAT_VERSION}.0.0", "optional": True}],
        f"{NAMESPACE}format_version": FORMAT_VERSION,
    }
    metadata = {
        "global": global_fields
        | {NAMESPACE + key: value for key, value in recording_metadata.model_dump(mode="json").items()},
        "captures": [capture | {"core:frequency": carrier_hz} for capture in capture_entries],
        "annotations": annotation_entries,
    }
    sigmf_file = SigMFFile(metadata)
    sigmf_file.set_data_file(data_buffer=io.BytesIO(data))  # This adds the checksum.
    return f"{sigmf_file.dumps(pretty=False)}\n".encode(), data


def read_recording(path: Path) -> Recording:
    """Read the recording at `path`: either file of a pair, or an archive. No file that the metadata names is opened."""
    return (
        _read_pair(path.with_suffix(META_SUFFIX), path.with_suffix(DATA_SUFFIX))
        if path.suffix in (META_SUFFIX, DATA_SUFFIX)
        else _read_archive(path)
    )


def _read_pair(meta_path: Path, data_path: Path) -> Recording:
    from sigmf import SigMFFile

    for path in (meta_path, data_path):
        if not path.is_file():  # This also rejects a symlink to a device, which could be read endlessly.
            raise InputError(
                f"there is no file {path}; a recording is a {META_SUFFIX} and a {DATA_SUFFIX} file side by side"
            )
    metadata = meta_path.read_bytes()
    with _translate_errors(f"{meta_path} is damaged or is not SigMF metadata"):
        sigmf_file = SigMFFile(metadata)  # `sigmf.fromfile` would follow `core:dataset` to any path.
    recording_metadata = _parse_metadata(sigmf_file, meta_path)
    with _translate_errors(
        f"{data_path} is truncated or was changed: it does not match the checksum in {meta_path.name}"
    ):
        sigmf_file.set_data_file(data_path)
        return Recording(sigmf_file.read_samples(), recording_metadata)


def _read_archive(path: Path) -> Recording:
    from sigmf import fromarchive

    message = (
        f"{path} is not an intact SigMF archive of one recording; "
        f"if it holds several, extract it and replay the directory or one {META_SUFFIX} file"
    )
    with _translate_errors(message):
        sigmf_file = fromarchive(path)
        samples = sigmf_file.read_samples()
    return Recording(samples, _parse_metadata(sigmf_file, path))


def _parse_metadata(sigmf_file: SigMFFile, path: Path) -> RecordingMetadata:
    global_fields = sigmf_file.get_global_info()
    fields = {key.removeprefix(NAMESPACE): value for key, value in global_fields.items() if key.startswith(NAMESPACE)}
    check_version(path, fields, FORMAT_VERSION)
    format_version = fields.pop("format_version")
    if fields.get("manifest") is not None:
        with _translate_errors(f"{path} is damaged: its manifest is not valid"):
            fields["manifest"] = migrate_burst_manifest(fields["manifest"], format_version)
    if global_fields.get("core:datatype") != SIGMF_DATATYPE:
        raise InputError(f"{path} has been converted to another sample type; airsum reads {SIGMF_DATATYPE}")
    return parse_settings(RecordingMetadata, fields, Source.from_path(path))


@contextmanager
def _translate_errors(message: str) -> Iterator[None]:
    """Raise `InputError` for damaged input. `sigmf` propagates the errors of its JSON, schema and archive libraries."""
    try:
        with warnings.catch_warnings(action="ignore"):  # It warns of a short file before the checksum fails.
            yield
    except PermissionError:
        raise
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"{message} ({reason!r:.100})") from None
