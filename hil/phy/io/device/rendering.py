"""Rendering commands into samples. A transmitter's samples depend only on its row, its index and the count."""

from collections.abc import Mapping
from functools import cache

import numpy as np

from hil.arrays import Complexes, Floats, Ints, Numbers
from hil.phy.estimation.iq_imbalance import cancel_images
from hil.phy.io.device.commands import (
    NO_SENDER,
    RENDERED_SAMPLES,
    FrameCommand,
    PayloadSelection,
    PreambleCommand,
    SignalCommand,
    SilenceCommand,
    ToneCommand,
)
from hil.phy.waveform import frame
from hil.phy.waveform.acquisition_signals import generate_preambles, generate_tones
from hil.phy.waveform.frame import FRAME_SAMPLES, SYMBOL_COUNT, SYMBOL_SAMPLES
from hil.radios.rig import DRIVE_RMS

_TONE_INDICES = np.maximum(np.cumsum(~frame.NULL_MASK, axis=1) - 1, 0)
"""For each cell of the grid, its index among the active tones of its symbol."""
_SELECTION_INDICES = np.searchsorted(frame.PAYLOAD_SYMBOLS[:-1], frame.ALL_SYMBOLS)
"""For each payload symbol of the frame, its index in `PayloadSelection.symbol_indices`."""
_ACTIVE_CELLS = (~frame.NULL_MASK).astype(np.complex64)


def render_signal(command: SignalCommand, transmitter_indices: Ints, transmitter_count: int) -> Complexes:
    """Return the samples of `command` for `transmitter_indices`, (transmitters, FRAME_SAMPLES)."""
    match command:
        case SilenceCommand():
            return np.zeros((len(transmitter_indices), FRAME_SAMPLES), dtype=np.complex64)
        case ToneCommand():
            tones = generate_tones(transmitter_count)[transmitter_indices]
            tones *= command.amplitudes.astype(np.float32)[:, None]
            return tones
        case PreambleCommand():
            preambles = generate_preambles(transmitter_count, command.seed)[transmitter_indices]
            rotations = np.exp(-2j * np.pi * command.offsets[:, None] * np.arange(FRAME_SAMPLES))
            return np.asarray(preambles * rotations * command.amplitudes[:, None], dtype=np.complex64)


def render_frame(
    command: FrameCommand, symbols_by_sender: Mapping[int, Numbers], transmitter_indices: Ints, transmitter_count: int
) -> Complexes:
    """Modulate one frame, and precompensate it for each transmitter's delay, carrier offset, channel and I/Q image.

    Args:
        command: The frame number, the correction and any selection of payload.
        symbols_by_sender: Each sender's packed row, (OFDM symbols, ACTIVE_TONE_COUNT).
        transmitter_indices: The index on the bench of each row's transmitter, (transmitters,).
        transmitter_count: The number of transmitters on the bench.

    Returns:
        The samples to write at `command.start_indices`, (transmitters, RENDERED_SAMPLES).
    """
    frame_number, correction, row_count = command.frame_number, command.correction, len(transmitter_indices)
    selection = command.selection
    tone_gains = (correction.equalizer * (DRIVE_RMS * correction.drive))[:, None]
    is_sounding = correction.is_sounding and not selection
    pilot_indices = frame.SOUNDING_SYMBOLS if is_sounding else frame.PILOT_SYMBOLS
    pilot_cells = frame.get_complex_pilots(transmitter_count, frame_number, is_sounding=is_sounding)
    pilot_cells = pilot_cells.take(transmitter_indices, axis=0) * tone_gains
    if selection:
        symbol_indices, cells = frame.ALL_SYMBOLS, _gather_cells(selection, symbols_by_sender)
        cells *= tone_gains * selection.precoders[:, None, None]
        cells[:, pilot_indices] = pilot_cells
        cells *= frame.get_scrambling(frame_number) * _ACTIVE_CELLS
    else:
        symbol_indices, cells = pilot_indices, pilot_cells
        cells *= frame.get_scrambling(frame_number).take(symbol_indices, axis=0)

    phasors = _compute_correction_phasors(command, symbol_indices)
    cells *= phasors[:, SYMBOL_SAMPLES:].reshape(cells.shape)
    symbol_samples = frame.modulate(cells)
    symbol_samples *= phasors[:, None, :SYMBOL_SAMPLES]

    samples = np.zeros((row_count, RENDERED_SAMPLES), dtype=np.complex64)
    frame_symbols = samples[:, : SYMBOL_COUNT * SYMBOL_SAMPLES].reshape(row_count, SYMBOL_COUNT, SYMBOL_SAMPLES)
    frame_symbols[:, symbol_indices] = cancel_images(symbol_samples, correction.images[:, None])
    return samples


def _gather_cells(selection: PayloadSelection, symbols_by_sender: Mapping[int, Numbers]) -> Complexes:
    """Return the grids of the selected symbols, (transmitters, symbols, tones). Pilot and null cells are arbitrary.

    Gathering all cells is faster than scattering the payload.
    """
    first_indices = selection.symbol_indices[_SELECTION_INDICES] * frame.ACTIVE_TONE_COUNT
    cell_indices = first_indices[:, None] + _TONE_INDICES
    cells = np.empty((len(selection.senders), *cell_indices.shape), dtype=np.complex64)
    for index, sender in enumerate(selection.senders.tolist()):
        cells[index] = 0 if sender == NO_SENDER else symbols_by_sender[sender].take(cell_indices)
    return cells


def _compute_correction_phasors(command: FrameCommand, symbol_indices: Ints) -> Complexes:
    """Return the rotations of one symbol's samples, and then of all cells: (transmitters, SYMBOL_SAMPLES + cells).

    The integer delay shifts the frame. The fractional delay, which changes as the clocks drift, rotates the tones. The
    carrier angle at each symbol's start is also applied to the tones, so all symbols share one ramp over their samples.
    """
    correction, rounding_errors = command.correction, command.start_indices - command.ideal_starts
    step_rad = correction.angle_step_rad * (1 + correction.delay_step)
    first_rad = correction.angle_rad + correction.angle_step_rad * rounding_errors
    coefficients = np.empty((6, len(step_rad)), dtype=np.float32)
    coefficients[0], coefficients[1], coefficients[2] = rounding_errors, correction.delay_step, step_rad
    # Whole cycles are removed in double precision.
    coefficients[3], coefficients[4] = first_rad % (2 * np.pi), np.fmod(step_rad * SYMBOL_SAMPLES, 2 * np.pi)
    coefficients[5] = np.pi / 2
    components = coefficients.T.dot(_get_angle_basis(tuple(symbol_indices.tolist())))
    return np.asarray(np.sin(components, out=components).view(np.complex64))


@cache
def _get_angle_basis(symbol_indices: tuple[int, ...]) -> Floats:
    """Return the derivatives of each angle by the coefficients of `_compute_correction_phasors`: (6, 2 * angles).

    Every angle has two columns. The first adds the last coefficient, a quarter cycle, so that its sine is the cosine.
    """
    indices = np.array(symbol_indices)[:, None]
    sample_basis, cell_basis = np.zeros((6, SYMBOL_SAMPLES)), np.zeros((6, len(indices), len(frame.TONES)))
    sample_basis[2] = -np.arange(SYMBOL_SAMPLES)
    cell_basis[0], cell_basis[1] = frame.TONE_RAD, frame.SYMBOL_CENTRES[indices] * frame.TONE_RAD
    cell_basis[3], cell_basis[4] = -1, -indices
    basis = np.hstack([sample_basis, cell_basis.reshape(6, -1)], dtype=np.float32).repeat(2, axis=1)
    basis[5, ::2] = 1
    return basis
