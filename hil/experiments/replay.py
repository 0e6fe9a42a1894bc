"""Decodes a recorded burst again, without a bench."""

from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np

from hil.arrays import Complexes, Numbers
from hil.bench.settings import MAX_DEVICES
from hil.errors import InputError
from hil.link import Kind
from hil.phy.transport.manifest import Manifest
from hil.phy.transport.receiver import DecodedBurst, decode
from hil.phy.waveform.frame import ACTIVE_TONE_COUNT, FRAME_SAMPLES
from hil.phy.waveform.spreading import count_symbols
from hil.radios.settings import MAX_TRANSMITTERS
from hil.results.recordings.directory import DATA_SUFFIX, META_SUFFIX, RUN_SUBDIRECTORY, list_recordings
from hil.results.recordings.files import read_recording
from hil.results.recordings.metadata import RecordingMetadata, extract_excerpt

RELATIVE_TOLERANCE = 1e-4
"""The tolerance, relative to the largest value. FFT rounding differs between machines by far less."""


@dataclass(frozen=True)
class ReplayResult:
    """The result of decoding one recording."""

    path: Path
    values: Numbers
    """The sum, or a run's mean update. For a burst without `notes.scaling`, the symbols: (phases, length)."""
    matches_recording: bool
    """Whether the decoded values match those that were decoded during the recording."""
    metadata: RecordingMetadata
    manifest: Manifest
    decoded: DecodedBurst
    """Each frame's gains and noise, for comparison with the expected gains in `manifest.promised`."""


def replay(recording: Path | str, round_index: int | None = None) -> ReplayResult:
    """Decode one recorded burst.

    Args:
        recording: A SigMF file, or a recording directory or run directory, whose last burst is selected.
        round_index: For a directory, selects the last burst of this round.
    """
    path = _find_recording(Path(recording), round_index)
    stored = read_recording(path)
    notes = stored.metadata
    if notes.manifest is None:
        raise InputError(f"{path} holds no burst, only the samples before a failure; open it in a SigMF viewer")
    try:
        manifest = Manifest.from_json(notes.manifest)
        with np.errstate(all="ignore"):
            decoded = decode(manifest, _split_frames(manifest, stored.samples))
            values = notes.scaling.apply(decoded.values.copy()) if notes.scaling else decoded.values
            values = notes.total.scale_mean(values) if notes.total else values
    except ValueError, TypeError, LookupError, OverflowError:
        raise InputError(f"{path} is damaged: airsum:manifest does not describe these samples") from None
    if not np.isfinite(values).all():
        raise InputError(f"{path} is damaged: the result is not finite")
    return ReplayResult(
        path, values, _excerpts_match(extract_excerpt(decoded.values), notes.excerpt), notes, manifest, decoded
    )


def _find_recording(path: Path, round_index: int | None) -> Path:
    if not path.is_dir():
        if round_index is not None:
            raise InputError(f"--round requires a directory of recordings, but {path} is not a directory")
        return (
            path
            if path.is_file() or path.suffix in (META_SUFFIX, DATA_SUFFIX)
            else path.with_name(path.name + META_SUFFIX)
        )
    entries = list_recordings(path) or list_recordings(path / RUN_SUBDIRECTORY)
    if not entries:
        raise InputError(
            f"{path} contains no recordings with the file names that --record writes; pass the {META_SUFFIX} file"
        )
    matching_entries = [entry for entry in entries if round_index in (None, entry.round)]
    if not matching_entries:
        round_indices = sorted({entry.round for entry in entries})
        raise InputError(
            f"{path} has no burst of round {round_index}; it has {len(round_indices)} rounds, up to {round_indices[-1]}"
        )
    return ([entry for entry in matching_entries if entry.outcome != "failure"] or matching_entries)[-1].path


def _split_frames(manifest: Manifest, samples: Complexes) -> Complexes:
    """Return `samples` reshaped to (frame_count, FRAME_SAMPLES).

    Raises `ValueError` if `manifest` is inconsistent with the sample count, which bounds the work that a corrupt
    manifest can cause.
    """
    (sender_count, phase_count), (slot_count, ofdm_symbol_count) = (
        manifest.precoders.shape,
        manifest.source_indices.shape,
    )
    frames = samples.reshape(len(manifest.drives), FRAME_SAMPLES)
    if not (
        manifest.kind in get_args(Kind)
        and 0 < count_symbols(manifest.kind, manifest.length) <= ofdm_symbol_count * ACTIVE_TONE_COUNT
        and (manifest.slot_frame_counts > 0).all()
        and manifest.slot_frame_counts.sum() == len(frames)
        and 0 < manifest.transmitter_count <= MAX_TRANSMITTERS
        and 0 < sender_count <= MAX_DEVICES
        and 0 < phase_count <= slot_count == len(manifest.slots)
    ):
        raise ValueError
    return frames


def _excerpts_match(actual: tuple[float, ...], expected: tuple[float, ...]) -> bool:
    return len(actual) == len(expected) and np.allclose(
        actual, expected, rtol=0, atol=RELATIVE_TOLERANCE * np.abs(expected).max()
    )
