"""The base class of analog schemes that use several antennas and carriers. With one of each it is `AnalogScheme`."""

import math
from abc import abstractmethod
from dataclasses import dataclass, field, replace
from itertools import combinations

import numpy as np

from hil.arrays import Complexes, Floats, Ints
from hil.link import Beams, LinkInfo, Metrics, Sounding, parts_of
from hil.metrics import Metric
from hil.power import select_beam_states
from hil.schemes.analog import AnalogScheme
from hil.schemes.planning.objectives import Objective
from hil.schemes.planning.transceiver_plan import ResolvedPacking, TransceiverPlan
from hil.schemes.planning.transceiver_planner import Packing, TransceiverPlanner
from hil.schemes.uplink.context import RoundContext, get_antenna_gains, select_state_columns

BEAMS = Metric("beams", ("phase",))
CARRIERS_HZ = Metric("carriers_hz", ("phase",), label="Carrier")


@dataclass(frozen=True)
class Beamforming:
    """The result of `BeamformingScheme.form_beams`."""

    beams: Complexes
    """(phases, beams, antennas), as in `hil.power.BeamPlan`."""
    precoders: Complexes
    """(senders, phases, beams)."""
    targets: Floats
    """The target weights: (senders,)."""
    metrics: Metrics = field(default_factory=dict)


class BeamformingScheme(AnalogScheme):
    """A subclass defines `form_beams`, in addition to the methods of `AnalogScheme`."""

    @abstractmethod
    def form_beams(
        self, gains: Complexes, max_power: Floats, noise_power: float, weights: Floats, beams: int
    ) -> Beamforming:
        """Return the receive beams and the precoders. It replaces `precode` with several antennas or carriers.

        Args:
            gains: The gains in the selected states, (senders, phases, antennas).
            max_power: As in `choose`.
            noise_power: As in `choose`.
            weights: As in `choose`.
            beams: The maximum number of beams in a phase.
        """

    def diversity(self, info: LinkInfo) -> tuple[int, int]:
        return info.gains_per_state, info.carriers

    def create_planner(self, objective: Objective) -> TransceiverPlanner:
        return BeamformingPlanner(self, objective, self.settings.packing, self.settings.tolerance_db)


class BeamformingPlanner(TransceiverPlanner):
    """Plans over several antennas and carriers, with the beams of `BeamformingScheme.form_beams`."""

    def __init__(self, scheme: BeamformingScheme, objective: Objective, packing: Packing, tolerance_db: float) -> None:
        super().__init__(scheme, objective, packing, tolerance_db)
        self._scheme = scheme

    def select_columns(
        self, gains: Complexes, max_power: Floats, noise_power: float, weights: Floats, phase_count: int
    ) -> Ints:
        if gains.shape[2] == 1:
            return super().select_columns(gains, max_power, noise_power, weights, phase_count)
        return select_beam_states(gains, phase_count, max_power, noise_power, weights)

    def select_states(self, sounded_context: RoundContext, length: int, survey: Sounding) -> Ints:
        """Select states. On radios, the cost includes the retuning time and each carrier's phase noise."""
        info, objective, select_states = sounded_context.info, self.objective, super().select_states
        unconstrained_columns, carriers = select_states(sounded_context, length, survey), parts_of(survey.states)[1]
        if not info.retune_s or sounded_context.carrier_count == 1:
            return unconstrained_columns
        frequencies_hz = np.array(info.carriers_hz)[carriers]

        def compute_total_cost(columns: Ints) -> float:
            # The survey has the phase errors of its highest carrier. They are proportional to the frequency.
            variances = survey.angle_variance_rad2 * (frequencies_hz[columns].max() / frequencies_hz.max()) ** 2
            plan = self.predict_plan(sounded_context, replace(survey, angle_variance_rad2=variances), columns)
            retune_count = len(set(parts_of(plan.states)[1])) - 1
            air_time_s = length * plan.symbols_per_value / info.symbol_rate_hz + retune_count * info.retune_s
            error = objective.compute_error(plan, sounded_context.weights)
            # For minimum MSE, n times the air time must outperform n repetitions, which divide the noise by n.
            error_cost = objective.compute_error_cost(error, error) if objective.saves_air_time else math.log(error)
            return math.log(air_time_s) + error_cost

        columns_by_carrier = [np.flatnonzero(carriers == carrier) for carrier in np.unique(carriers)]
        single_carrier_choices = [
            carrier_columns[select_states(sounded_context, length, select_state_columns(survey, carrier_columns))]
            for carrier_columns in columns_by_carrier
            if len(carrier_columns) >= self._scheme.phases(info)
        ]
        two_carrier_choices = [
            np.concatenate(pair)
            for pair in combinations(single_carrier_choices, 2)
            if sum(map(len, pair)) <= self._scheme.most_phases(info)
        ]
        return min([*single_carrier_choices, *two_carrier_choices, unconstrained_columns], key=compute_total_cost)

    def create_packed_plan(
        self, packing: ResolvedPacking, context: RoundContext, sounding: Sounding
    ) -> TransceiverPlan:
        if context.antenna_count == context.carrier_count == 1:
            return super().create_packed_plan(packing, context, sounding)
        gains = get_antenna_gains(sounding)[context.senders]
        noise_power = self.compute_weighted_noise(packing, context, sounding)
        beamforming = self._scheme.form_beams(
            gains, context.max_power, noise_power, context.weights, context.info.beams_per_phase
        )
        beam_norms = np.linalg.norm(beamforming.beams, axis=2)
        # A burst needs one beam even if no device is detected. That beam has a combiner of zero.
        phase_indices, beam_indices = np.nonzero(beam_norms if beam_norms.any() else [[True]])
        beam_weights = (
            beamforming.beams[phase_indices, beam_indices]
            if beam_norms.any()
            else np.eye(1, context.antenna_count, dtype=complex)
        )
        beam_weights = beam_weights / np.linalg.norm(beam_weights, axis=1, keepdims=True)
        # The sounding's gains were divided by this, which equalized the noise power of the carriers.
        relative_noise_rms = np.sqrt(np.broadcast_to(sounding.relative_noise, len(sounding.states))[phase_indices])
        plan = TransceiverPlan.from_sounding(
            packing,
            context,
            replace(sounding, states=sounding.states[phase_indices]),
            np.vecdot(beam_weights, gains[:, phase_indices]) * relative_noise_rms,
            (
                beamforming.precoders[:, phase_indices, beam_indices],
                beam_norms[phase_indices, beam_indices] / relative_noise_rms + 0j,
                beamforming.targets,
            ),
        )
        used_phases, beam_counts = np.unique(phase_indices, return_counts=True)
        metrics = dict(beamforming.metrics)
        if context.antenna_count > 1:
            metrics[BEAMS] = beam_counts.tolist()
        if context.carrier_count > 1:
            metrics[CARRIERS_HZ] = [
                context.info.carriers_hz[carrier] for carrier in parts_of(sounding.states[used_phases])[1]
            ]
        return replace(
            plan,
            noise_power=plan.noise_power * relative_noise_rms**2,
            beams=Beams(beam_weights, np.flatnonzero(np.diff(phase_indices, prepend=-1) == 0))
            if context.antenna_count > 1
            else None,
            metrics=metrics,
        )
