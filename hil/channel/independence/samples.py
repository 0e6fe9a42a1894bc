"""A survey normalized for path loss, and its covariance over the states.

The mean over states and placements is not subtracted, because that makes inert mirrors appear independent.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hil.arrays import Complexes, Floats, Ints, compute_power
from hil.channel.survey import Survey
from hil.errors import InputError

MIN_PLACEMENTS = 8
"""Fewer placements cannot separate a device's path loss from its fading, and sample too few environments."""
MIN_CLIP_RATIO = 1e-12
"""The minimum clipping level, relative to the strongest sample. It keeps the level above zero."""


def compute_covariance(rows: Complexes) -> Complexes:
    """Return the uncentred covariance `mean(x x^H)` of `rows`: (..., states) -> (states, states)."""
    flat = rows.reshape(-1, rows.shape[-1])
    return np.asarray(flat.T @ flat.conj() / len(flat))


def compute_correlation(matrix: Complexes) -> Floats:
    """Return `|C[i, j]| / sqrt(C[i, i] C[j, j])` for the covariance C = `matrix`, or 1 for a state of zero power."""
    rms = np.sqrt(np.maximum(matrix.diagonal().real, 0))
    scale, magnitudes = np.outer(rms, rms), np.abs(matrix)
    ratios: Floats = np.ones_like(scale)
    np.divide(magnitudes, scale, out=ratios, where=scale > 0)
    return ratios.clip(max=1)


def get_pair_values(matrix: Floats) -> Floats:
    """Return the entries above the diagonal of `matrix`: one for each pair of states."""
    return matrix[np.triu_indices(len(matrix), 1)]


def compute_sample_powers(gains: Complexes) -> Floats:
    """Return each sample's power after normalizing every state to unit mean power: (..., states) -> (...)."""
    powers = compute_power(gains)
    means = powers.reshape(-1, gains.shape[-1]).mean(axis=0)
    sample_powers = (powers / np.maximum(means, np.finfo(float).tiny)).mean(axis=-1)
    return np.asarray(sample_powers)


def clip_samples(gains: Complexes, fraction: float) -> Complexes:
    """Return `gains`, (..., states), with the strongest `fraction` of the samples scaled to the weakest of those."""
    sample_powers = compute_sample_powers(gains)
    clip_power = max(float(np.quantile(sample_powers, 1 - fraction)), float(sample_powers.max()) * MIN_CLIP_RATIO)
    factors: Floats = np.sqrt(clip_power / sample_powers.clip(clip_power))
    scaled: Complexes = gains * factors[..., None]
    return scaled


@dataclass(frozen=True)
class Samples:
    """A *sample* is one device's gains over the states, at one placement and carrier."""

    states: Ints
    gains: Complexes
    """The mean of the repeats: (placements, carriers, devices, states). Each device has unit power at each carrier."""
    errors: Complexes | None
    """Draws of the error in `gains`, from the repeats' differences: (placements, carriers, devices, draws, states)."""
    weights: Floats
    """Each sample's amplitude weight in a covariance: (placements, carriers, devices)."""
    has_control: bool
    """Whether the survey has a same-state control, which detects drift."""

    @classmethod
    def from_survey(cls, survey: Survey) -> Samples:
        """Normalize the gains of `survey`, average its repeats, and estimate their errors."""
        repeats = survey.gains.astype(complex)
        _validate_nonzero(repeats, survey.states)
        repeats /= np.abs(repeats).max(axis=(0, 3, 4), keepdims=True)  # This prevents overflow in the squares.
        repeats /= np.sqrt(compute_power(repeats).mean(axis=(0, 3, 4), keepdims=True))
        weights = _compute_weights(compute_power(repeats).mean(axis=(3, 4)))
        has_control, repeat_count = survey.control is not None, survey.repeat_count
        if repeat_count == 1:
            return cls(survey.states, repeats[..., 0, :], None, weights, has_control)
        scale = repeat_count**-0.5
        if not has_control:
            first_repeats = repeats[..., :1, :]
            overlaps: Complexes = np.vecdot(repeats, first_repeats)
            repeats *= np.exp(1j * np.angle(overlaps))[..., None]
            scale /= (1 - 1 / (2 * len(survey.states))) ** 0.5  # Fitting that angle absorbed one real dimension.
        # Orthonormal contrasts: each repeat against the mean of those before it.
        previous_counts = np.arange(1, repeat_count)[:, None]
        errors = repeats[..., 1:, :] - np.cumsum(repeats[..., :-1, :], axis=-2) / previous_counts
        errors *= scale * np.sqrt(previous_counts / (previous_counts + 1))
        return cls(survey.states, repeats.mean(axis=-2), errors, weights, has_control)

    def select_subset(self, placements: slice = slice(None), columns: Ints | slice = slice(None)) -> Samples:
        """Return the samples at the selected `placements` and state `columns`."""
        errors = None if self.errors is None else self.errors[placements][..., columns]
        gains = self.gains[placements][..., columns]
        return Samples(self.states[columns], gains, errors, self.weights[placements], self.has_control)

    def split_placements(self) -> tuple[Samples, Samples]:
        """Return the first and second half of the placements, for selecting and for testing states.

        The split is contiguous because neighbouring placements are correlated.
        """
        middle_index = self.placement_count // 2
        return self.select_subset(slice(middle_index)), self.select_subset(slice(middle_index, None))

    @property
    def placement_count(self) -> int:
        return len(self.gains)

    @property
    def rows(self) -> Complexes:
        """(samples, states)."""
        return self.gains.reshape(-1, len(self.states))

    @cached_property
    def measured_covariance(self) -> Complexes:
        """The covariance, noise included."""
        return compute_covariance(self.gains * self.weights[..., None])

    @cached_property
    def noise_covariance(self) -> Complexes:
        """The part of `measured` that the repeats do not share, or zeros without repeats."""
        if self.errors is None:
            return np.zeros_like(self.measured_covariance)
        return compute_covariance(self.errors * self.weights[..., None, None])

    @property
    def signal_covariance(self) -> Complexes:
        """The covariance of each repeat with the others, in which noise cancels."""
        return self.measured_covariance - self.noise_covariance

    def compute_signal_fractions(self) -> Floats:
        """Return a lower bound on the fraction of each state's measured power that is not noise: (states,)."""
        noise = self.noise_covariance.diagonal().real * (1 + 2 / np.sqrt(self.weights.size))
        total = np.maximum(self.measured_covariance.diagonal().real, np.finfo(float).tiny)
        signal_fractions = np.maximum(1 - noise / total, 0)
        return np.asarray(signal_fractions)


def _validate_nonzero(gains: Complexes, states: Ints) -> None:
    nonzero_counts = np.count_nonzero(gains, axis=(0, 3))
    by_state, by_device = nonzero_counts.sum(axis=(0, 1)), nonzero_counts.sum(axis=2).min(axis=0)
    if not by_state.all():
        raise InputError(f"state {states[by_state.argmin()]} has a gain of zero at every placement")
    if not by_device.all():
        raise InputError(f"device {by_device.argmin()} has a gain of zero at every placement")


def _compute_weights(sample_power: Floats) -> Floats:
    """Return weights that remove path loss, estimated for each sample from the other placements.

    Dividing a sample by its own power would bias the correlations downward.
    """
    placement_count = len(sample_power)
    if placement_count < MIN_PLACEMENTS or sample_power.size == placement_count:
        return np.ones_like(sample_power)
    return np.asarray(np.sqrt((placement_count - 1) / np.maximum(placement_count - sample_power, 1)))
