"""Receive beams and precoders for a receiver with several antennas.

A beam f combines the antennas as `f^H y`, so device k has the beam gain `f^H gains[k, n]`. Each beam is then equivalent
to one phase of `hil.power.plan`, with the combiner absorbed into f. Two beams can share one phase by the space-time
line code of `hil.link.Beams`.
"""

from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.typing import ArrayLike

from hil.arrays import Complexes, Floats
from hil.errors import InputError
from hil.power import semidefinite
from hil.power.annealing import GLOBAL_SEARCH_TOLERANCE, find_beam_candidates, rescale_beams
from hil.power.plan import PowerProblem

MAX_BEAMS = 2
"""Maximum number of beams in one phase. No full-rate line code exists for more."""
MSE_TOLERANCE = 2e-5
"""Relative MSE increase within which a beam is dropped or the local search is skipped. A design choice."""
RANDOM_START_COUNT = 64
"""Number of random initial points of the local search. A design choice."""
CONTINUATION_SHORTFALLS = (0.03, 3e-3, 3e-4)
"""Continuation schedule, a design choice: the search raises the SNR in steps at which the MSE is about these fractions
of the weakest devices' squared weights. At high SNR the MSE is nearly non-smooth where a device just attains its
weight, and direct descent stalls there."""


@dataclass(frozen=True)
class BeamPlan:
    """Receive beams and precoders, with their MSE.

    Attributes:
        beams: (phases, beams, antennas). The estimate is the sum of `beams[n, i]^H y[n]`. The beams of a phase are
            orthogonal and their first coefficients are real. An all-zero beam is unused.
        precoders: The factor on each device's values for each beam: (devices, phases, beams).
        mse: The MSE for uncorrelated values of unit variance.
        lower_bound: Proven lower bound on the MSE of any plan for these gains, with any number of beams.
    """

    beams: Complexes
    precoders: Complexes
    mse: float
    lower_bound: float


@dataclass(frozen=True)
class BeamProblem:
    """A validated power control problem for several antennas."""

    flat_problem: PowerProblem
    """The same problem with one column for each pair of phase and antenna."""
    antenna_count: int

    @classmethod
    def from_arguments(
        cls, gains: ArrayLike, max_power: ArrayLike, noise_power: float, weights: ArrayLike | None
    ) -> BeamProblem:
        """Validate the arguments of `beam_plan`, or raise `InputError`."""
        channel = np.asarray(gains, dtype=complex)
        if channel.ndim != 3 or not channel.size:
            raise InputError(f"gains must have the shape (devices, phases, antennas), not {channel.shape}")
        return cls(
            PowerProblem.from_arguments(channel.reshape(len(channel), -1), max_power, noise_power, weights),
            channel.shape[2],
        )

    @property
    def gains(self) -> Complexes:
        """(phases, devices, antennas)."""
        return self.flat_problem.gains.reshape(len(self.flat_problem.gains), -1, self.antenna_count).swapaxes(0, 1)

    def to_convex_form(self) -> tuple[Complexes, Floats]:
        """Return the gains, scaled so that `|gain|^2` is an SNR, and the weights, for devices of positive weight."""
        flat, active_mask = self.flat_problem, self.flat_problem.weights > 0
        return (self.gains * np.sqrt(flat.max_power / flat.noise_power)[:, None])[:, active_mask], flat.weights[
            active_mask
        ]

    def create_plan(self, beams: Complexes, lower_bound: float) -> BeamPlan:
        """Return the plan with the optimal precoders for `beams`, (phases, beams, antennas)."""
        flat, ones = self.flat_problem, np.ones(beams.shape[0] * beams.shape[1], dtype=complex)
        beam_gains = (self.gains @ beams.conj().mT).swapaxes(0, 1)
        columns = beam_gains.reshape(len(beam_gains), -1)
        precoders = PowerProblem(columns, flat.max_power, flat.noise_power, flat.weights).compute_precoders(ones)
        gain_errors = (columns * precoders).sum(1) - flat.weights
        mse = float(np.vdot(gain_errors, gain_errors).real + flat.noise_power * np.vdot(beams, beams).real)
        return BeamPlan(beams, precoders.reshape(beam_gains.shape), mse, min(lower_bound, mse))


def beam_plan(
    gains: ArrayLike,
    max_power: ArrayLike = 20.0,
    noise_power: float = 1.0,
    weights: ArrayLike | None = None,
    beams: int = MAX_BEAMS,
) -> BeamPlan:
    """Compute the receive beams and precoders that minimize the MSE.

    The plan is the global optimum if that requires at most `beams` beams per phase, as with two beams on two antennas.
    Otherwise it is a local optimum, for one beam the best of a global search, and its `lower_bound` limits the possible
    improvement.

    Args:
        gains: Complex channel gains, (devices, phases, antennas).
        max_power: As in `optimal_plan`.
        noise_power: As in `optimal_plan`.
        weights: As in `optimal_plan`.
        beams: Maximum number of beams per phase, 1 or 2.

    Returns:
        The beams and the precoders, with their MSE and its lower bound.

    Raises:
        InputError: An argument has the wrong shape, or a value outside its range.
    """
    if not 1 <= beams <= MAX_BEAMS:
        raise InputError(f"beams is {beams}, but a phase can have only 1 or {MAX_BEAMS} beams")
    problem = BeamProblem.from_arguments(gains, max_power, noise_power, weights)
    scaled_gains, targets = problem.to_convex_form()
    relaxation = semidefinite.solve_relaxation(scaled_gains[None], targets)
    search = _BeamSearch(scaled_gains, targets)
    plan_beams = search.find_beams(relaxation, beams)
    # The MSE is invariant under a unitary transform of a phase's beams. This one orthogonalizes them, strongest first.
    plan_beams = search.drop_unused_beams(np.linalg.svd(plan_beams)[0].conj().mT @ plan_beams)
    plan_beams *= np.exp(-1j * np.angle(plan_beams[..., :1]))  # The SVD leaves each beam's angle arbitrary.
    return problem.create_plan(plan_beams / np.sqrt(noise_power), relaxation.lower_bound)


class _BeamSearch:
    """Local search for a low-rank solution of the convex form. Beams are (..., phases, beams, antennas)."""

    def __init__(self, gains: Complexes, weights: Floats) -> None:
        self._gains, self._weights = gains, weights

    def find_beams(self, relaxation: semidefinite.Relaxation, beam_count: int) -> Complexes:
        """Return `beam_count` beams per phase, found by Gaussian randomization of `relaxation` and local descent."""
        eigenvalues, eigenvectors = np.linalg.eigh(relaxation.covariances)
        roots = (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))[:, None]).mT[:, ::-1]
        phase_count, antenna_count, _ = roots.shape
        strongest, mse = self._rescale_beams((np.eye(beam_count, antenna_count) @ roots)[None])
        if mse[0] <= relaxation.lower_bound * (1 + MSE_TOLERANCE):
            return np.asarray(strongest[0])
        hermitian_roots = eigenvectors.conj() @ roots[:, ::-1]  # Independent of the choice of eigenvectors.
        # Draw beams with the optimal covariance. The fixed seed makes the plan a function of its inputs alone.
        rng = np.random.default_rng(0)
        coefficients = rng.standard_normal((RANDOM_START_COUNT, phase_count, beam_count, 2 * antenna_count)).view(
            complex
        )
        initial_points, mse = self._rescale_beams(np.concatenate([strongest, coefficients @ hermitian_roots]))
        # The dual variables equal the shortfalls divided by the weights, and decrease in proportion to the SNR.
        backoffs = [min(float(relaxation.duals.max()) / shortfall, 1) for shortfall in CONTINUATION_SHORTFALLS]
        beams, best_mse = self._refine_beams(initial_points[[mse.argmin()]], backoffs)
        if beam_count == 1 and best_mse > relaxation.lower_bound * (1 + GLOBAL_SEARCH_TOLERANCE):
            # The candidates are near their optima already, so they skip the first backoff. The second ranks them.
            candidates = find_beam_candidates(self._gains, self._weights, rng)
            searched_beams, _ = self._refine_beams(candidates, backoffs[1:2])
            searched_beams, searched_mse = self._refine_beams(searched_beams[None], backoffs[1:])
            return searched_beams if searched_mse < best_mse else beams
        return beams

    def _refine_beams(self, initial_points: Complexes, backoffs: list[float]) -> tuple[Complexes, float]:
        """Descend from `initial_points` with each of `backoffs` in turn, and return the best beams and their MSE."""
        local_optima = reduce(self._minimize_locally, sorted(set(backoffs)), initial_points)
        candidates, mse = self._rescale_beams(np.concatenate([initial_points, local_optima]))
        return candidates[mse.argmin()], float(mse.min())

    def drop_unused_beams(self, beams: Complexes) -> Complexes:
        """Zero the beams that hold only the interior-point method's residual power, since they can cost air time."""
        ranks = np.vecdot(beams, beams).real.argsort(axis=None).argsort().reshape(*beams.shape[:2], 1)
        pruned, mse = self._rescale_beams(beams * (ranks >= np.arange(ranks.size)[:, None, None, None]))
        last_index = np.flatnonzero(mse <= mse[0] * (1 + MSE_TOLERANCE))[-1]
        return np.asarray(pruned[last_index])

    def _rescale_beams(self, candidates: Complexes) -> tuple[Complexes, Floats]:
        """Return each of `candidates` multiplied by its MSE-optimal scale factor, and the resulting MSEs."""
        return rescale_beams(self._gains, self._weights, candidates)

    def _minimize_locally(self, beams: Complexes, backoff: float) -> Complexes:
        """Return the local optima reached from the candidates in `beams`, with the SNRs multiplied by `backoff`."""
        from scipy.optimize import minimize  # The import takes 0.5 s, and plans that attain their bound skip it.

        beam_norm, weights = float(np.linalg.norm(beams[0])), self._weights
        gains = self._gains.mT * beam_norm
        conjugates, penalty_weight = gains.conj().mT, backoff / beam_norm**2

        def compute_mse_and_gradient(point: Floats) -> tuple[float, Floats]:
            beam_gains = point.view(complex).reshape(beams.shape).conj() @ gains
            amplitudes = np.sqrt((beam_gains.real**2 + beam_gains.imag**2).sum((1, 2), keepdims=True)) + 1e-300
            shortfall = np.maximum(weights - amplitudes, 0)
            shortfall_gradient = ((beam_gains * (shortfall / amplitudes)) @ conjugates).conj().ravel().view(float)
            return float(penalty_weight * np.vdot(shortfall, shortfall) + point @ point), 2 * (
                point - penalty_weight * shortfall_gradient
            )

        initial_point = (beams / beam_norm).ravel().view(float)
        result = minimize(
            compute_mse_and_gradient, initial_point, jac=True, method="L-BFGS-B", options={"ftol": 1e-5, "maxiter": 200}
        )
        return np.asarray(result.x.view(complex).reshape(beams.shape) * beam_norm)
