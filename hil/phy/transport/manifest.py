"""The metadata that the receiver needs to decode a burst. It contains no payload."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hil.arrays import Complexes, Floats, Ints, Numbers
from hil.link import Kind
from hil.phy.waveform.frame import PAYLOAD_SYMBOLS, PILOT_SYMBOLS
from hil.serialization import from_stored, get_stored_fields, stored_keys


@dataclass(frozen=True)
class Slot:
    """One time slot of one phase. Its senders transmit simultaneously, so their signals are summed over the air."""

    phase: int
    row_indices: Ints
    """The senders' row indices in the payload, at most one for each transmitter."""


def assign_slots(transmitter_indices: Ints, precoders: Complexes) -> list[Slot]:
    """Assign senders to slots. Those that share a transmitter get separate slots, and a zero precoder gets none.

    Args:
        transmitter_indices: Each sender's transmitter, (senders,).
        precoders: (senders, phases).
    """
    slots = []
    for phase, column in enumerate(precoders.T):
        row_indices = np.flatnonzero(column)
        row_indices = row_indices[np.argsort(transmitter_indices[row_indices], kind="stable")]
        slot_indices = np.arange(len(row_indices)) - np.searchsorted(
            transmitter_indices[row_indices], transmitter_indices[row_indices]
        )
        slots += [
            Slot(phase, row_indices[slot_indices == slot_index])
            for slot_index in range(slot_indices.max(initial=0) + 1)
        ]
    return slots


@stored_keys(
    kind="kind",
    length="length",
    spreading_seed="spreading_seed",
    transmitter_count="transmitters",
    transmitter_indices="radios",
    states="states",
    precoders="precoders",
    promised="promised",
    combiner="combiner",
    slot_frame_counts="slot_frames",
    frame_numbers="frame_numbers",
    drives="drives",
    clean_pilot_mask="clean_pilots",
    source_indices="sources",
)
@dataclass(frozen=True)
class Manifest:
    """The format, plan and frame layout of one transmitted burst."""

    kind: Kind
    length: int
    spreading_seed: int
    transmitter_count: int
    transmitter_indices: Ints
    """Each sender's transmitter: (senders,)."""
    states: Ints
    """(phases,)."""
    precoders: Complexes
    promised: Complexes
    """The reference gains that the equalizer targeted. Like `precoders`, it is (senders, phases)."""
    combiner: Complexes | None
    slot_frame_counts: Ints
    """The number of frames in each slot, (slots,). The frames are in the order of `slots`."""
    frame_numbers: Ints
    drives: Floats
    """Each frame's drive amplitude. Like `frame_numbers`, it is (frames,)."""
    clean_pilot_mask: Numbers
    """False for the pilot symbols with interference: (frames, pilot symbols)."""
    source_indices: Ints
    """The index of each payload OFDM symbol among the received payload symbols of its slot, (slots, symbols). It is 0,
    1, 2 and so on unless symbols were retransmitted."""

    @property
    def slots(self) -> list[Slot]:
        return assign_slots(self.transmitter_indices, self.precoders)

    @property
    def frame_ranges(self) -> list[slice]:
        """Each slot's frames."""
        ends = np.cumsum(self.slot_frame_counts).tolist()
        return [
            slice(end - frame_count, end)
            for end, frame_count in zip(ends, self.slot_frame_counts.tolist(), strict=True)
        ]

    def to_json(self) -> dict[str, Any]:
        """Return JSON values from which `from_json` restores the manifest bit for bit.

        Complex numbers become pairs. Of `source_indices`, only the entries that differ from their index are listed.
        """

        def to_json_value(value: Any) -> Any:
            if not isinstance(value, np.ndarray):
                return value
            return (np.stack([value.real, value.imag], axis=-1) if np.iscomplexobj(value) else value).tolist()

        stored = {key: to_json_value(value) for key, value in get_stored_fields(self).items()}
        del stored["sources"], stored["clean_pilots"]
        moved_mask = self.source_indices != np.arange(self.source_indices.shape[1])
        return stored | {
            "payload_frames": self.source_indices.shape[1] // len(PAYLOAD_SYMBOLS),
            "moved_symbols": [np.flatnonzero(moved_mask).tolist(), self.source_indices[moved_mask].tolist()],
            "hit_pilots": np.flatnonzero(~self.clean_pilot_mask).tolist(),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Manifest:
        """Invert `to_json`. Raises `ValueError`, `TypeError` or `LookupError` if `stored` is not a valid manifest."""
        stored = dict(stored)
        if null_keys := [key for key, value in stored.items() if value is None and key != "combiner"]:
            raise ValueError(f"{', '.join(null_keys)}: must not be null")
        for key in ("radios", "states", "slot_frames", "frame_numbers"):
            stored[key] = np.array(stored[key], dtype=int)
        stored["drives"] = np.array(stored["drives"], dtype=float)
        for key in ("precoders", "promised", "combiner"):
            if stored[key] is not None:
                stored[key] = np.array(stored[key], dtype=float).view(complex)[..., 0]
        slot_count, frame_count, payload_frame_count = (
            len(stored["slot_frames"]),
            len(stored["drives"]),
            stored.pop("payload_frames"),
        )
        if not 0 < slot_count * payload_frame_count <= frame_count:
            raise ValueError(
                f"payload_frames: {slot_count} slots of {payload_frame_count} frames do not fit {frame_count} frames"
            )
        source_indices = np.tile(np.arange(payload_frame_count * len(PAYLOAD_SYMBOLS)), (slot_count, 1))
        source_indices.put(*stored.pop("moved_symbols"))
        clean_pilot_mask = np.ones((frame_count, len(PILOT_SYMBOLS)), dtype=bool)
        clean_pilot_mask.put(stored.pop("hit_pilots"), False)
        return from_stored(cls, stored | {"clean_pilots": clean_pilot_mask, "sources": source_indices})
