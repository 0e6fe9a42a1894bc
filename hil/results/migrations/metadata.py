"""The keys that older formats lack in `summary.json`, in a sweep's journal and in a recording's manifest."""

from typing import Any

import numpy as np

from hil.metrics import Metric

FORMAT_1_DECLARATIONS = {name: Metric(name, (f"{name}.entry",)).declaration() for name in ("states", "senders")}
"""Format 1 declared no metrics. These lists are not indexed by sender, even where their length would fit."""


def migrate_summary(summary: dict[str, Any]) -> dict[str, Any]:
    """Return `summary` with every current key. None marks a value that its release did not record."""
    defaults = {"began_in_format": summary["format_version"], "metrics": {}, "changes": []}
    migrated = defaults | dict.fromkeys(("trainer", "data_fingerprint", "fingerprints")) | summary
    if migrated["began_in_format"] == 1 and isinstance(migrated["metrics"], dict):
        migrated["metrics"] = FORMAT_1_DECLARATIONS | migrated["metrics"]
    return migrated


def migrate_sweep_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Add `began_in_format` to `manifest` if it is absent. Only format 1 did not store it."""
    return {"began_in_format": 1} | manifest


def migrate_run_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Complete the metadata of a run in a sweep's journal, whose lines may be of several formats."""
    return {"metrics": FORMAT_1_DECLARATIONS} | metadata if metadata else metadata


def migrate_burst_manifest(manifest: dict[str, Any], format_version: int) -> dict[str, Any]:
    """Return a recording's `manifest` in the current format.

    Format 1 retransmitted entire frames, so it lists only the payload's frames, with the shape (slots, frames).
    """
    if format_version > 1:
        return manifest
    slot_count, frame_count = np.shape(manifest["frame_numbers"])
    return manifest | {
        **{key: np.ravel(manifest[key]).tolist() for key in ("frame_numbers", "drives")},
        "slot_frames": [frame_count] * slot_count,
        "payload_frames": frame_count,
        "moved_symbols": [[], []],
        "hit_pilots": [],
    }
