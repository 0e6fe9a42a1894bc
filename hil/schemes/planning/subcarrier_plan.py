"""The plan of an analog burst on subcarriers, and the planner that creates it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from hil.arrays import Complexes, Floats, Ints, Numbers, compute_power
from hil.link import Metrics, Sounding
from hil.schemes.planning.objectives import Objective
from hil.schemes.planning.transceiver_plan import NOISE_FRACTION_BY_PACKING, ResolvedPacking, TransceiverPlan
from hil.schemes.planning.transceiver_planner import Packing, Precoding, TransceiverPlanner
from hil.schemes.uplink.context import RoundContext

SubcarrierPrecoding = Callable[[RoundContext, Complexes, float], tuple[Complexes, Complexes, Metrics]]
"""Maps a context, its senders' gains on the subcarriers and the weighted noise power to precoders, combiner, metrics.

The conventions are those of `hil.power.subcarrier_plan`.
"""


@dataclass(frozen=True)
class SubcarrierPlan(TransceiverPlan):
    """A plan with one state, whose weights and errors are means over the subcarriers.

    All gains are coefficients of `basis`. The last axis of `precoders` and `combiner` indexes the subcarriers.
    """

    basis: Complexes = field(kw_only=True)
    """The link's `subcarrier_basis`."""

    def _compute_subcarrier_weights(self, gains: Complexes) -> Numbers:
        """(..., senders, coefficients) -> (..., senders, subcarriers)."""
        return self._project_weights((gains @ self.basis) * self.precoders * self.combiner)

    def compute_effective_weights(self, gains: Complexes) -> Numbers:
        return self._project_weights(np.sum(gains * self._coefficient_weights, axis=-1))

    @cached_property
    def _coefficient_weights(self) -> Complexes:
        """The derivative of each sender's mean effective weight by each coefficient: (senders, coefficients)."""
        return np.asarray((self.precoders * self.combiner) @ self.basis.T / len(self.combiner))

    def compute_gain_errors(self, gains: Complexes) -> Floats:
        return np.asarray(compute_power(self._compute_subcarrier_weights(gains - self.gains)).mean(axis=-1))

    @cached_property
    def weight_variance(self) -> Floats:
        return np.asarray(self._compute_subcarrier_weights(self.gains).var(axis=-1))

    @cached_property
    def _noise_gains(self) -> Floats:
        return np.asarray(NOISE_FRACTION_BY_PACKING[self.packing] * compute_power(self.combiner / len(self.combiner)))

    @cached_property
    def _error_sensitivity(self) -> Floats:
        return np.asarray(compute_power(self.precoders) @ self._noise_gains * len(self.combiner))

    def compute_angle_errors(self) -> Floats:
        """Return zeros, since only the symbol bench has subcarriers, and it has no phase errors."""
        return np.zeros(len(self.gains))

    def find_strongest_column(self, row: int) -> int:
        return int(np.abs(self.gains[row]).argmax())


class SubcarrierPlanner(TransceiverPlanner):
    """Selects one state by its mean power gain over the band, and precodes each subcarrier."""

    def __init__(
        self,
        precoding: Precoding,
        precode_subcarriers: SubcarrierPrecoding,
        objective: Objective,
        packing: Packing,
        tolerance_db: float,
    ) -> None:
        super().__init__(precoding, objective, packing, tolerance_db)
        self._precode_subcarriers = precode_subcarriers

    def select_columns(
        self, gains: Complexes, max_power: Floats, noise_power: float, weights: Floats, phase_count: int
    ) -> Ints:
        rms_gains = np.sqrt(compute_power(gains).mean(axis=2, keepdims=True)).astype(complex)
        return super().select_columns(rms_gains, max_power, noise_power, weights, phase_count)

    def create_packed_plan(
        self, packing: ResolvedPacking, context: RoundContext, sounding: Sounding
    ) -> TransceiverPlan:
        basis, senders = context.info.subcarrier_basis, context.senders
        assert basis is not None
        coefficients = sounding.gains[senders]
        noise_power = self.compute_weighted_noise(packing, context, sounding)
        precoders, combiner, metrics = self._precode_subcarriers(context, coefficients @ basis, noise_power)
        flat_plan = TransceiverPlan.from_sounding(
            packing, context, sounding, coefficients, (precoders, combiner, context.weights)
        )
        plan_fields: dict[str, Any] = vars(flat_plan) | {"metrics": metrics}
        return SubcarrierPlan(**plan_fields, basis=basis)
