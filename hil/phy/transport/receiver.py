"""The receive path: a pure function of a burst's samples and its manifest."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hil.arrays import Complexes, Floats, Ints, Numbers, compute_power
from hil.phy.transport.manifest import Manifest, Slot
from hil.phy.waveform import frame
from hil.phy.waveform.frame import ACTIVE_TONE_COUNT, NULL_MASK, PAYLOAD_SYMBOLS, PILOT_SYMBOLS, compute_phasors
from hil.phy.waveform.spreading import get_packer

_INTERPOLATION_WEIGHTS = np.array(
    [np.interp(frame.ALL_SYMBOLS, PILOT_SYMBOLS, row) for row in np.eye(len(PILOT_SYMBOLS))]
)
_PAYLOAD_SYMBOL_COUNT = len(PAYLOAD_SYMBOLS)


@dataclass(frozen=True)
class DecodedBurst:
    """The fields of a `Reception` that are computed from the samples. A segment is the payload of one frame."""

    values: Numbers
    gains: Complexes
    gain_variance: Floats
    noise_power: Floats
    check_error: float | None


@dataclass(frozen=True)
class _DecodedSlot:
    """The symbols and estimates of one slot."""

    symbols: Complexes
    """(segments, capacity)."""
    gains: Complexes
    """(segments, transmitters)."""
    noise_power: Floats
    """(segments,)."""
    gain_variance: float


def decode(manifest: Manifest, samples: Sequence[Complexes] | Complexes) -> DecodedBurst:
    """Return the values, gains and noise powers of the burst in `samples`, (frames, FRAME_SAMPLES)."""
    segment_count, (sender_count, phase_count) = (
        manifest.source_indices.shape[1] // _PAYLOAD_SYMBOL_COUNT,
        manifest.precoders.shape,
    )
    symbols = np.zeros((phase_count, segment_count, frame.FRAME_CAPACITY), dtype=np.complex64)
    gains = np.empty((segment_count, sender_count, phase_count), dtype=complex)
    noise_power, variances = np.zeros((segment_count, phase_count)), []
    last_phase = None
    for slot, frame_range, source_indices in zip(
        manifest.slots, manifest.frame_ranges, manifest.source_indices, strict=True
    ):
        slot_samples = samples[frame_range]
        decoded_slot = _decode_slot(manifest, slot, frame_range, source_indices, np.asarray(slot_samples))
        symbols[slot.phase] += decoded_slot.symbols
        # Every transmitter sends pilots in every slot, so a silent sender's gains come from the phase's first slot.
        row_indices = slot.row_indices if slot.phase == last_phase else np.arange(sender_count)
        gains[:, row_indices, slot.phase] = decoded_slot.gains[:, manifest.transmitter_indices[row_indices]]
        noise_power[:, slot.phase] += decoded_slot.noise_power
        variances.append(decoded_slot.gain_variance)
        last_phase = slot.phase
    if manifest.combiner is not None:
        symbols = (manifest.combiner.astype(np.complex64)[:, None, None] * symbols).sum(axis=0)
    packer = get_packer(manifest.kind, manifest.length, manifest.spreading_seed, segment_count)
    values, check_values = packer.unpack(symbols)
    check_error = (
        float(compute_power(check_values).mean(dtype=float))
        if check_values.size and manifest.combiner is not None
        else None
    )
    return DecodedBurst(values, gains, np.full(sender_count, np.mean(variances)), noise_power, check_error)


def _decode_slot(
    manifest: Manifest, slot: Slot, frame_range: slice, source_indices: Numbers, samples: Complexes
) -> _DecodedSlot:
    """Remove the common angle from a slot's frames, extract its symbols, and estimate their gains and noise."""
    transmitter_count, transmitter_indices = manifest.transmitter_count, manifest.transmitter_indices[slot.row_indices]
    frame_numbers, clean_mask = manifest.frame_numbers[frame_range], manifest.clean_pilot_mask[frame_range]
    grids = frame.demodulate(samples, frame_numbers)
    grids *= (1 / manifest.drives[frame_range]).astype(np.complex64)[:, None, None]
    combs, pilot_weights = (
        frame.get_pilots(transmitter_count, frame_numbers),
        clean_mask / clean_mask.sum(-1, keepdims=True),
    )
    amplitudes = np.abs(manifest.precoders[slot.row_indices, slot.phase])

    # The receiver's oscillator rotates all senders equally, so its angle can be removed. Nothing else is refitted.
    symbol_gains = (combs * grids[:, None, PILOT_SYMBOLS]).sum(-1) / (combs**2).sum(-1)
    combining_weights = amplitudes * np.exp(-1j * np.angle(manifest.promised[slot.row_indices, slot.phase]))
    common_rad = _estimate_common_angles_rad(
        np.einsum("k,fkp->fp", combining_weights, symbol_gains[:, transmitter_indices]), clean_mask
    )
    grids *= compute_phasors(-common_rad @ _INTERPOLATION_WEIGHTS)[:, :, None]
    symbol_gains *= compute_phasors(-common_rad)[:, None]

    null_powers = compute_power(grids[:, NULL_MASK]).reshape(*grids.shape[:2], -1).mean(-1, dtype=float)
    pilot_null_powers = null_powers[:, PILOT_SYMBOLS]
    pilot_noise_powers = np.vecdot(pilot_null_powers, pilot_weights)
    gain_variance = float(np.mean(pilot_noise_powers / clean_mask.sum(-1))) / ACTIVE_TONE_COUNT
    symbols = (
        grids.reshape(len(grids), -1).take(frame.PAYLOAD_CELLS, axis=1).reshape(-1, ACTIVE_TONE_COUNT)[source_indices]
    )
    symbols, frame_indices = (
        symbols.reshape(-1, frame.FRAME_CAPACITY),
        (source_indices // _PAYLOAD_SYMBOL_COUNT).reshape(-1, _PAYLOAD_SYMBOL_COUNT),
    )
    noise_power = null_powers[:, PAYLOAD_SYMBOLS].ravel()[source_indices].reshape(frame_indices.shape).mean(-1)
    frame_gains = (symbol_gains * pilot_weights[:, None]).sum(-1)
    gains = frame_gains[frame_indices].mean(1)

    if manifest.kind == "energy":
        # A carrier's rotation within the frame does not reduce the received energy.
        magnitudes = (np.abs(symbol_gains) * pilot_weights[:, None]).sum(-1)[frame_indices].mean(1)
        return _DecodedSlot(symbols, magnitudes * np.exp(1j * np.angle(gains)), noise_power, gain_variance)

    # Gain variation over the tones, within a frame or among a segment's frames adds to the payload's effective noise.
    squared_errors = compute_power(
        (combs > 0) * grids[:, None, PILOT_SYMBOLS] - combs * frame_gains[:, :, None, None]
    ).sum(-1)
    residual_powers = np.vecdot(squared_errors, clean_mask[:, None]) / (
        np.vecdot((combs > 0).sum(-1), clean_mask[:, None]) - 1
    )
    gain_variation = ((residual_powers[:, transmitter_indices] - pilot_noise_powers[:, None]) / transmitter_count)[
        frame_indices
    ].mean(1) + frame_gains[frame_indices].var(1)[:, transmitter_indices]
    return _DecodedSlot(
        symbols, gains, np.maximum(noise_power + gain_variation @ amplitudes**2, noise_power / 2), gain_variance
    )


def _estimate_common_angles_rad(pilots: Complexes, clean_mask: Numbers) -> Floats:
    """Return the angles of `pilots`, (frames, pilot symbols), interpolating where `clean_mask` is false."""
    angles_rad: Floats = np.unwrap(np.angle(pilots))
    for index in np.flatnonzero(~clean_mask.all(-1)).tolist():
        clean_symbols: Ints = PILOT_SYMBOLS[clean_mask[index]]
        clean_pilots: Complexes = pilots[index, clean_mask[index]]
        clean_rad: Floats = np.unwrap(np.angle(clean_pilots))
        interpolated_rad: Floats = np.interp(PILOT_SYMBOLS, clean_symbols, clean_rad)
        angles_rad[index] = interpolated_rad
    return angles_rad
