"""Estimating each transmitter's channel from the pilots of one frame."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from hil.arrays import POWER_EPSILON, Complexes, Floats, Ints, Numbers, compute_power
from hil.phy.waveform import frame
from hil.phy.waveform.frame import (
    ACTIVE_TONE_COUNT,
    MARGIN_SAMPLES,
    PILOT_SYMBOLS,
    TONE_RAD,
    compute_angles_rad,
    compute_phasors,
)

SPAN_SAMPLES = MARGIN_SAMPLES
"""A response is modelled as paths within this many samples, the cyclic extension, on either side of the tracked delay.
"""
JITTER_RAD2 = 1e-6
"""The variance of a symbol's common gain, which its tones cannot reveal: half a degree of jitter over 128 samples."""
MIN_DETECTABLE_SNR = 25.0
"""At 14 dB, noise alone halves the pilots' amplitude in under one frame in a thousand."""
MIN_COHERENT_FRACTION = 0.3
"""Threshold on the fraction of pilot power in the fit: pilots one sample late keep 8%, and faded ones keep all."""
ECHO_THRESHOLD = 20.0
"""Ratio of an echo's power to the mean noise power. Noise alone exceeds it with a probability of 1 in 500 million."""

_COMPLEX_TONE_RAD = TONE_RAD.astype(np.complex64)
_SYMBOL_ONES = np.ones(len(PILOT_SYMBOLS))
_ECHO_DELAYS = np.r_[-60 : -SPAN_SAMPLES - 1, SPAN_SAMPLES + 2 : 61]


@dataclass(frozen=True)
class PilotFit:
    """A frame's three pilot symbols, fitted to their expected values. Arrays are (transmitters,) unless stated."""

    angles_rad: Floats
    """The angles of the least-squares ratios of received to expected pilots: (transmitters, pilot symbols)."""
    angle_variance_rad2: Floats
    """The variances of `angles_rad`."""
    magnitudes: Floats
    """The common magnitude of those ratios."""
    magnitude_variance: Floats
    delay_error_samples: Floats
    delay_variance: Floats
    lost_mask: Numbers
    """True where pilots with a high expected SNR are missing, because the stream has slipped or stopped."""
    shape_error: Complexes
    """The error in the shape of the expected response, and zero outside the comb: (transmitters, tones)."""
    snr: Floats
    """The SNR in one pilot cell."""


def fit_pilots(
    received: Complexes, frame_number: int, expected: Complexes, interference_mask: Numbers, min_noise_power: Floats
) -> PilotFit:
    """Estimate each transmitter's gain and delay relative to its expected response.

    Each symbol is weighted by its inverse noise power, so one with interference has almost no weight.

    Args:
        received: The unscrambled pilot symbols, (pilot symbols, tones).
        frame_number: Selects each transmitter's comb.
        expected: The expected responses, (transmitters, tones).
        interference_mask: True for the symbols with interference, (pilot symbols,).
        min_noise_power: Lower limit of the noise power, (pilot symbols,). With many transmitters, a comb has too few
            cells to estimate it.
    """
    transmitter_count, symbol_count = len(expected), len(PILOT_SYMBOLS)
    comb, comb_amplitude = frame.get_complex_pilots(transmitter_count, frame_number), transmitter_count**0.5
    cell_count = ACTIVE_TONE_COUNT / transmitter_count
    model = comb * expected[:, None]
    energy = np.vecdot(model, model).real.astype(float) + POWER_EPSILON
    ratios = np.vecdot(model, received) / energy
    fitted = model * ratios.astype(np.complex64)[:, :, None]
    residual, slope = comb * (received * (1 / comb_amplitude)) - fitted, fitted * _COMPLEX_TONE_RAD
    residual_power = np.vecdot(residual, residual).real.astype(float) / (cell_count - 1)
    # Sums over the symbols are dot products, which take half the time of `sum` and a tenth of that of `mean`.
    clean_weights = (~interference_mask | interference_mask.all()).astype(float)
    noise_floor: Floats = np.maximum(interference_mask * residual_power.sum(0) / transmitter_count, min_noise_power)
    clean_power = residual_power.dot(clean_weights / clean_weights.sum())
    noise_power = np.maximum(clean_power[:, None], noise_floor) + POWER_EPSILON

    expected_snr, angles_rad = energy / noise_power, compute_angles_rad(ratios)
    measured_snr = compute_power(ratios) * expected_snr
    total_snr, total_measured_snr = expected_snr.dot(_SYMBOL_ONES), measured_snr.dot(_SYMBOL_ONES)
    # Limit each SNR to its expected value, so that strong noise is not mistaken for a strong pilot.
    capped_snr = np.minimum(measured_snr - 1.0, expected_snr)
    limited_snr = np.maximum(capped_snr, 1e-3)
    signal_snr = np.maximum(total_measured_snr - symbol_count, 1e-3)
    coherent_gain = np.abs(np.vecdot(ratios, expected_snr)) / total_snr
    lost_mask = coherent_gain < 0.5
    if lost_mask.any():
        total_power = total_measured_snr + cell_count * symbol_count
        lost_mask &= coherent_gain**2 * total_snr < MIN_COHERENT_FRACTION * total_power
        lost_mask &= (1 - coherent_gain) ** 2 * total_snr > MIN_DETECTABLE_SNR
    delay_information = (np.vecdot(slope, slope).real / noise_power).dot(_SYMBOL_ONES) + POWER_EPSILON
    delay_gradient = (np.vecdot(residual, slope).imag / noise_power).dot(_SYMBOL_ONES)
    # A residual is zero outside its comb. The shape error is the mean of the derotated ones, times the comb.
    shape_weights = compute_phasors(angles_rad) * (clean_weights * (comb_amplitude / symbol_count)).astype(np.complex64)
    return PilotFit(
        angles_rad=angles_rad,
        angle_variance_rad2=0.5 / limited_snr + JITTER_RAD2,
        magnitudes=np.sqrt(signal_snr / total_snr),
        magnitude_variance=0.5 / total_snr + JITTER_RAD2,
        delay_error_samples=np.tanh(delay_gradient / delay_information),
        delay_variance=total_measured_snr / (2.0 * delay_information * signal_snr) + 1e-7 + (total_measured_snr < 1.0),
        lost_mask=lost_mask,
        shape_error=(shape_weights.conj()[:, :, None] * residual).sum(1),
        snr=signal_snr / (cell_count * symbol_count),
    )


@dataclass(frozen=True)
class Response:
    """One state's frequency responses, estimated from a sounding frame. Arrays are (transmitters,) unless stated."""

    tones: Complexes
    """(transmitters, tones)."""
    residual_power: Floats
    """The residual power per pilot cell after fitting `tones`."""
    gain_variance: Floats
    """The variance of the mean of `tones`."""
    echo_power: Floats
    """The power of the strongest path beyond `SPAN_SAMPLES`, or zero if none exceeds `ECHO_THRESHOLD`."""
    fluctuation: Floats
    """The variance of the gain magnitude between symbols, in excess of that due to noise."""

    @property
    def powers(self) -> Floats:
        return np.asarray(compute_power(self.tones).mean(-1), dtype=float)

    @property
    def detected_mask(self) -> Numbers:
        """True where the response's power exceeds three times that expected from noise alone."""
        return np.asarray(self.powers > 3 * get_basis_size() * self.gain_variance)


@dataclass(frozen=True)
class SoundingFit:
    response: Response
    channels: Complexes
    """The modelled received value of a unit pilot in each cell: (transmitters, symbols, tones)."""
    residual: Complexes
    """The received values minus the model: (symbols, tones)."""


def fit_sounding(
    received: Complexes,
    frame_number: int,
    symbol_indices: Ints,
    angles_rad: Floats,
    delay_error_samples: Floats,
    noise_power: float,
) -> SoundingFit:
    """Estimate the responses in a sounding frame by ridge regression, after removing the tracked angles and delays.

    Args:
        received: The unscrambled symbols, (symbols, tones).
        frame_number: Selects each transmitter's comb.
        symbol_indices: The indices of those symbols in the frame, (symbols,).
        angles_rad: The residual carrier angles, (transmitters, symbols).
        delay_error_samples: The residual delays, (transmitters,).
        noise_power: The linear noise power per cell.
    """
    transmitter_count, (basis, eigenvalues) = len(delay_error_samples), _get_basis()
    comb = frame.get_pilots(transmitter_count, frame_number, symbol_indices)
    rotations = (
        compute_phasors(angles_rad % (2 * np.pi))[:, :, None]
        * compute_phasors(-delay_error_samples[:, None] * TONE_RAD)[:, None]
    )
    comb_cells, rotated_pilots = (comb > 0) * received, comb * rotations
    weights, cell_count = (
        np.square(comb).sum(1, dtype=float),
        len(symbol_indices) * ACTIVE_TONE_COUNT / transmitter_count,
    )
    # A tenth of the MMSE estimator's ridge interpolates the tones that a short comb omits, without biasing the gains.
    inverse_snr = noise_power * weights.sum(-1) / (compute_power(comb_cells).sum((1, 2), dtype=float) + POWER_EPSILON)
    normal_matrix = basis.T * weights[:, None] @ basis + 0.1 * (inverse_snr[:, None, None] + 1e-9) * np.diag(
        1 / eigenvalues
    )
    tones = (
        np.linalg.solve(normal_matrix, ((rotated_pilots.conj() * comb_cells).sum(1) @ basis)[..., None])[..., 0]
        @ basis.T
    ).astype("F")

    model = rotated_pilots * tones[:, None]
    errors = comb_cells - model
    squared_error = compute_power(errors).sum((1, 2), dtype=float)
    residual_power = squared_error / (cell_count - get_basis_size()) + POWER_EPSILON
    energy = np.vecdot(model, model).real.astype(float) + POWER_EPSILON
    ratios = np.vecdot(model, comb_cells) / energy
    noise_variance = (squared_error - (compute_power(ratios - 1) * energy).sum(-1)) / (
        cell_count - get_basis_size() - len(symbol_indices)
    )
    magnitudes = np.abs(ratios)
    magnitude_variance = ((magnitudes - np.average(magnitudes, -1, energy, keepdims=True)) ** 2 * energy).mean(-1)
    gain_variance = residual_power / weights.sum(-1)
    echo_powers = (
        compute_power((rotated_pilots.conj() * errors).sum(1) @ _get_echo_steering()).max(-1) / weights.sum(-1) ** 2
    )
    response = Response(
        tones=tones,
        residual_power=residual_power,
        gain_variance=gain_variance,
        echo_power=echo_powers * (echo_powers > ECHO_THRESHOLD * gain_variance),
        # Half of the noise power affects the magnitude, and the tolerance is four times that.
        fluctuation=np.maximum(magnitude_variance - 2 * noise_variance, 0) / ACTIVE_TONE_COUNT,
    )
    return SoundingFit(response, rotations * tones[:, None], received - model.sum(0))


def compute_min_sounding_symbols(transmitter_count: int) -> int:
    """Return the fewest usable symbols with which a sounding frame can be fitted.

    That is a third of the frame, or more if each comb needs them to have a third more cells than unknowns.
    """
    required_count = int(np.ceil(get_basis_size() / (0.75 * ACTIVE_TONE_COUNT / transmitter_count - 1)))
    return max(required_count, len(frame.SOUNDING_SYMBOLS) // 3)


def align_responses(tones: Complexes, reference: Complexes) -> tuple[Complexes, Floats, Floats]:
    """Remove the angle and delay by which `tones` differ from `reference`. Both are (transmitters, tones).

    Returns:
        The aligned responses, and the removed angles in radians and delays in samples, each (transmitters,).
    """
    product = tones * reference.conj()
    delay_grid = np.linspace(-SPAN_SAMPLES, SPAN_SAMPLES, 16 * SPAN_SAMPLES + 1)
    correlations = np.abs(product @ np.exp(1j * TONE_RAD[:, None] * delay_grid))
    delay_samples = np.array(
        [np.interp(interpolate_peak(row), np.arange(len(delay_grid)), delay_grid) for row in correlations]
    )
    shift = np.exp(1j * delay_samples[:, None] * TONE_RAD)
    angle_rad = np.angle((product * shift).sum(-1))
    return (tones * shift * np.exp(-1j * angle_rad)[:, None]).astype(np.complex64), angle_rad, delay_samples


def interpolate_peak(values: Floats) -> float:
    """Return the fractional index of the vertex of the parabola through the maximum of `values` and its neighbours."""
    peak_index = int(np.clip(values.argmax(), 1, len(values) - 2))
    left, centre, right = values[peak_index - 1 : peak_index + 2]
    return peak_index + float(np.clip((right - left) / (2 * (2 * centre - left - right) + POWER_EPSILON), -1, 1))


def smooth_responses(tones: Complexes) -> Complexes:
    """Project the responses `tones`, (..., tones), onto the subspace of paths within `SPAN_SAMPLES`."""
    components, basis = np.ascontiguousarray(tones, np.complex64).view(np.float32), _get_interleaved_basis()
    return np.asarray(components.dot(basis).dot(basis.T).view(np.complex64))


def get_basis_size() -> int:
    """Return the number of unknowns in one response."""
    return len(_get_basis()[1])


@cache
def _get_basis() -> tuple[Floats, Floats]:
    """Return orthonormal columns that model any path within the span to -55 dB, and the mean power of each."""
    correlation = np.sinc(SPAN_SAMPLES * (TONE_RAD[:, None] - TONE_RAD).astype(float) / np.pi)
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    selected_mask = eigenvalues > 3e-6 * eigenvalues.max()
    return eigenvectors[:, selected_mask], eigenvalues[selected_mask]


@cache
def _get_interleaved_basis() -> Floats:
    """Return the basis for responses whose real and imaginary parts are interleaved."""
    return np.asarray(np.kron(_get_basis()[0], np.eye(2)), dtype=np.float32)


@cache
def _get_echo_steering() -> Complexes:
    return compute_phasors(TONE_RAD[:, None] * _ECHO_DELAYS)
