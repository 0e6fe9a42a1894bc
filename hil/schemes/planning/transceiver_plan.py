"""The precoders and the combiner of an analog burst, and the errors that they are expected to produce."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from hil.arrays import Complexes, Floats, Ints, Numbers
from hil.link import Beams, Metrics, Reception, Sounding
from hil.schemes.uplink.context import RoundContext, get_antenna_gains, select_state_columns

ResolvedPacking = Literal["real", "iq"]

NOISE_FRACTION_BY_PACKING = {"real": 0.5, "iq": 1.0}
"""The noise variance of one value, as a fraction of the complex noise power."""
SIGNIFICANT_ERROR_RATIO = 18.0
"""Noise alone makes a gain's squared error this many times its estimated variance in under one case in 100,000.

A weak device's few pilots in a burst are mostly noise, so a false detection would report a grossly wrong weight.
"""


@dataclass(frozen=True)
class TransceiverPlan:
    """Precoders and a combiner, with the channel estimates that they assume.

    Errors are mean squares per value, for uncorrelated rows of unit variance. With `beams`, every entry along the phase
    axis is a beam, and two beams may share one phase.
    """

    packing: ResolvedPacking
    states: Ints
    """(phases,)."""
    gains: Complexes
    """(senders, phases)."""
    gain_variance: Floats
    angle_variance_rad2: Floats
    """Both are (senders,)."""
    noise_power: float | Floats
    """Per symbol, summed over the turns: a scalar, or (phases,)."""
    interference_power: float
    """The part of `noise_power` that is not receiver noise."""
    distortion: float
    precoders: Complexes
    """(senders, phases)."""
    combiner: Complexes
    """(phases,)."""
    target_weights: Floats
    """The target weight of each sender, zero if it is excluded: (senders,)."""
    beams: Beams | None = None
    metrics: Metrics = field(default_factory=dict)
    """Stored with the rounds that use this plan."""

    @classmethod
    def from_sounding(
        cls,
        packing: ResolvedPacking,
        context: RoundContext,
        sounding: Sounding,
        gains: Complexes,
        solution: tuple[Complexes, Complexes, Floats],
    ) -> TransceiverPlan:
        """Create a plan from `solution`: the precoders, combiner and target weights for `gains`, (senders, phases)."""
        return cls(
            packing,
            sounding.states,
            gains,
            sounding.gain_variance[context.senders],
            sounding.angle_variance_rad2[context.senders],
            sounding.noise_power * context.turn_count,
            sounding.interference_power * context.turn_count,
            sounding.distortion,
            *solution,
        )

    @cached_property
    def phase_starts(self) -> Ints:
        """The indices along the phase axis that use their own air time: all except second beams."""
        return np.delete(np.arange(len(self.states)), [] if self.beams is None else self.beams.second)

    @property
    def symbols_per_value(self) -> float:
        return len(self.phase_starts) * (0.5 if self.packing == "iq" else 1.0)

    def extract_gains(self, sounding: Sounding) -> Complexes:
        """Return the counterpart of `gains` from another `sounding` of the round: (devices, phases)."""
        plan_sounding = select_state_columns(
            sounding, np.array([sounding.states.tolist().index(state) for state in self.states])
        )
        gains = (
            plan_sounding.gains
            if self.beams is None
            else np.vecdot(self.beams.weights, get_antenna_gains(plan_sounding))
        )
        scaled_gains = gains * np.sqrt(plan_sounding.relative_noise)
        return np.asarray(scaled_gains)

    @cached_property
    def planned_weights(self) -> Numbers:
        """The effective weights if the assumed gains are exact: (senders,)."""
        return self.compute_effective_weights(self.gains)

    def compute_effective_weights(self, gains: Complexes) -> Numbers:
        """Return the effective weights, `sum_n gains[k, n] precoders[k, n] combiner[n]`.

        The shapes are (..., senders, phases) -> (..., senders). With `real` packing, only the real part is returned.
        """
        if self.beams is None:
            return self._project_weights((gains * self.precoders) @ self.combiner)
        return self._project_weights(self.beams.arriving(gains, self.precoders, self.combiner)[0])

    @cached_property
    def weight_variance(self) -> Floats:
        """The variance of each sender's planned weight over the values, which only subcarriers cause: (senders,)."""
        return np.zeros(len(self.gains))

    def find_strongest_column(self, row: int) -> int:
        """Return the index of the column of `gains` that contributes most to the sender in `row`."""
        return int(np.abs(self.precoders[row]).argmax())

    def _project_weights(self, weights: Complexes) -> Numbers:
        return np.asarray(weights.real if self.packing == "real" else weights)

    def estimate_effective_weights(self, reception: Reception) -> Floats:
        """Estimate the effective weights of a burst from the pilots in `reception`: (senders,).

        The assumed gains are more precise but older, so their weight falls as the pilots deviate from them.
        """
        change = reception.mean_gains - self.gains
        variance = reception.gain_variance / len(reception.gains)
        mean_square_change = np.vecdot(change, change).real / change.shape[1]
        prior_variance = self.gain_variance + np.maximum(mean_square_change - SIGNIFICANT_ERROR_RATIO * variance, 0)
        if reception.ageing_variance is not None:
            prior_variance += reception.ageing_variance
        pilot_weight = np.divide(
            prior_variance, prior_variance + variance, out=np.ones(len(change)), where=variance > 0
        )
        return np.asarray(self.compute_effective_weights(self.gains + pilot_weight[:, None] * change).real)

    def compute_noise_variance(self, noise_power: Floats | float) -> Floats:
        """Return the output noise variance, `fraction * sum_n noise_power[n] |combiner[n]|^2`.

        `fraction` depends on the packing. `noise_power` is a scalar or (..., phases), and the result is (...).
        """
        return np.asarray((noise_power * self._noise_gains).sum(-1))

    @cached_property
    def _noise_gains(self) -> Floats:
        return np.asarray(NOISE_FRACTION_BY_PACKING[self.packing] * np.abs(self.combiner) ** 2)

    @cached_property
    def noise_variance(self) -> float:
        return float(self.compute_noise_variance(self.noise_power))

    def compute_gain_errors(self, gains: Complexes) -> Floats:
        """Return each sender's error if the channel has `gains`: (..., senders, phases) -> (..., senders)."""
        errors = np.abs(self.compute_effective_weights(gains - self.gains)) ** 2
        if self.beams is not None:
            errors += np.abs(self._project_weights(self.beams.arriving(gains, self.precoders, self.combiner)[1])) ** 2
        return np.asarray(errors)

    def compute_csi_errors(self, gain_variance: Floats | float = 0.0) -> Floats:
        """Return each sender's expected error from the plan's gain variance plus `gain_variance`: (senders,)."""
        return np.asarray(self._error_sensitivity * (self.gain_variance + gain_variance))

    @cached_property
    def _error_sensitivity(self) -> Floats:
        noise_gains = self._noise_gains.copy()
        if self.beams is not None:  # In the line code, each precoder also multiplies the other beam's error.
            second_beams = self.beams.second
            noise_gains[second_beams] = noise_gains[second_beams - 1] = (
                noise_gains[second_beams] + noise_gains[second_beams - 1]
            )
        return np.asarray(np.abs(self.precoders) ** 2 @ noise_gains)

    def compute_angle_errors(self) -> Floats:
        """Return each sender's expected error from carrier phase errors, independent in every phase: (senders,)."""
        phase_amplitudes, variance = np.abs(self.gains * self.precoders * self.combiner), self.angle_variance_rad2
        if self.packing == "iq":
            return np.asarray((phase_amplitudes**2).sum(-1) * variance)
        # The real axis loses only the cosine, whose mean falls by variance / 2 and which varies by variance^2 / 2.
        return np.asarray((phase_amplitudes.sum(-1) ** 2 / 4 + (phase_amplitudes**2).sum(-1) / 2) * variance**2)

    def compute_misalignment(self, weights: Floats) -> Floats:
        """Return each sender's expected squared deviation of its effective weight from `weights`: (senders,)."""
        return np.asarray(
            np.abs(self.planned_weights - weights) ** 2 + self.weight_variance + self.compute_csi_errors()
        )

    def compute_ageing_error(self, reception: Reception, variances: Floats) -> float:
        """Return the expected MSE that the channel's movement adds, for rows with `variances`, (senders,)."""
        if reception.ageing_variance is None:
            return 0.0
        return float((self._error_sensitivity * reception.ageing_variance) @ variances)

    def compute_mse(self, weights: Floats, variances: Floats | float = 1.0) -> float:
        """Return the expected MSE against the sum with `weights`, for rows with `variances`. Both are (senders,)."""
        sender_errors = self.compute_misalignment(weights)
        if self.distortion or self.angle_variance_rad2.any():
            received_powers = (np.abs(self.gains * self.precoders * self.combiner) ** 2).sum(-1)
            sender_errors += (
                self.compute_angle_errors()
                + NOISE_FRACTION_BY_PACKING[self.packing] * self.distortion * received_powers
            )
        return float((sender_errors * variances).sum() + self.noise_variance)
