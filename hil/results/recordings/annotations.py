"""SigMF captures and annotations for a burst, so that any viewer can show its structure."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np

from hil.phy.transport.manifest import Manifest
from hil.phy.waveform.frame import FRAME_SAMPLES, PILOT_SYMBOLS, SYMBOL_COUNT, SYMBOL_SAMPLES


def generate_captures(manifest: Manifest) -> Iterator[dict[str, Any]]:
    """Yield a capture for each contiguous range of the receiver's stream. Guards and unusable frames are omitted."""
    frame_numbers = manifest.frame_numbers
    for index in (0, *(1 + np.flatnonzero(np.diff(frame_numbers) != 1)).tolist()):
        yield {
            "core:sample_start": index * FRAME_SAMPLES,
            "core:global_index": int(frame_numbers[index]) * FRAME_SAMPLES,
        }


def generate_annotations(manifest: Manifest, round_index: int) -> Iterator[dict[str, Any]]:
    """Yield an annotation for each turn of each phase, followed by those for the pilots and the data in its frames."""
    symbol_groups = [
        (is_pilot, list(symbol_indices))
        for is_pilot, symbol_indices in groupby(range(SYMBOL_COUNT), set(PILOT_SYMBOLS.tolist()).__contains__)
    ]
    for slot, frames in zip(manifest.slots, manifest.frame_ranges, strict=True):
        mirror_state, first_sample, end_sample = (
            int(manifest.states[slot.phase]),
            frames.start * FRAME_SAMPLES,
            frames.stop * FRAME_SAMPLES,
        )
        yield create_annotation(
            first_sample,
            end_sample - first_sample,
            f"round {round_index}, phase {slot.phase}, mirror state {mirror_state}",
        ) | {
            "airsum:round": round_index,
            "airsum:phase": slot.phase,
            "airsum:mirror_state": mirror_state,
            "airsum:transmitters": manifest.transmitter_indices[slot.row_indices].tolist(),
        }
        for frame_start in range(first_sample, end_sample, FRAME_SAMPLES):
            for is_pilot, symbol_indices in symbol_groups:
                yield create_annotation(
                    frame_start + symbol_indices[0] * SYMBOL_SAMPLES,
                    len(symbol_indices) * SYMBOL_SAMPLES,
                    "pilots" if is_pilot else "data",
                )


def create_annotation(start_sample: int, sample_count: int, label: str) -> dict[str, Any]:
    """Return a SigMF annotation for `sample_count` samples from `start_sample` on."""
    return {"core:sample_start": start_sample, "core:sample_count": sample_count, "core:label": label}
