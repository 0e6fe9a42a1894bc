"""Two beams against the proven bound, cvxpy, and the baseline beamformers, in simulated Rayleigh fading.

usage: python -m benchmarks.beams [bound] [starts] [mse] [speed] [shares]
"""

import sys
import time
import warnings

import cvxpy as cp
import numpy as np
import scipy.optimize  # noqa: F401  Imported here so that its import time is not measured.
from threadpoolctl import threadpool_limits

from hil.arrays import to_decibels
from hil.power import beam_plan
from hil.power.zero_forcing import compute_eigenvector_beam, compute_sca_beam, compute_sdr_beam, draw_best_beam
from tests.hil.power.random_start_oracle import compute_alternating_mse, compute_sca_mse
from tests.hil.power.relaxation_oracle import solve_relaxation_with_cvxpy
from tests.rayleigh import draw_rayleigh

MAX_POWER = 20.0
YANG_FRACTIONS = {2: 0, 3: 0.14, 4: 0.39, 5: 0.78, 6: 0.95, 7: 0.97, 8: 1}
"""Fraction of draws within 3 dB, by antenna count. Estimated to within 0.03 from Fig. 5 of Yang et al., arXiv
1812.11750."""


def compute_squared_norm(beam):
    return np.vdot(beam, beam).real


def draw_problem(rng, antenna_count):
    device_count = int(rng.integers(1, 201))
    gains = draw_rayleigh(rng, device_count, 1, antenna_count) * 10 ** rng.uniform(-1.5, 1.5, (device_count, 1, 1))
    return gains, np.full(device_count, 10 ** rng.uniform(-1, 4)), 1.0, np.ones(device_count)


def compare_bound_with_cvxpy(rng):
    differences, margins = [], []
    for antenna_count in [*range(1, 17)] * 2:
        problem = draw_problem(rng, antenna_count)
        plan = beam_plan(*problem)
        optimum = solve_relaxation_with_cvxpy(*problem, unit=plan.lower_bound)
        differences.append(abs(plan.lower_bound / optimum - 1))
        margins.append(plan.mse / optimum - 1)
    print("32 problems with 1 to 16 antennas, 1 to 200 devices, and gains spread over 60 dB:")
    print(f"  the bound differs from cvxpy's optimum by {np.median(differences):.1e}, {max(differences):.1e} at worst")
    print(f"  the plan is above that optimum by {min(margins):.1e} to {max(margins):.1e}")
    gaps = [plan.mse / plan.lower_bound - 1 for plan in (beam_plan(*draw_problem(rng, 2)) for _ in range(1000))]
    print(f"1,000 problems with 2 antennas: {np.median(gaps):.1e} above the bound, {max(gaps):.1e} at worst")


def draw_hard_channel(rng):
    """Return gains at full power: 5 to 200 devices, 2 to 16 antennas, -10 to 50 dB, a spread of up to 40 dB."""
    device_count, antenna_count = int(rng.uniform(5**0.5, 201**0.5) ** 2), round(2 ** rng.uniform(1, 4))
    line_of_sight = np.exp(1j * np.pi * np.outer(np.sin(rng.uniform(-1, 1, device_count)), range(antenna_count)))
    gains = draw_rayleigh(rng, device_count, antenna_count) + rng.choice([0, 0, 0, 2]) * line_of_sight
    gains_db = rng.uniform(-10, 50) + rng.choice([0, 0, 10, 40]) * rng.uniform(-0.5, 0.5, (device_count, 1))
    return gains * 10 ** (gains_db / 20)


def compare_with_random_starts(rng):
    rows = []
    for gains in (draw_hard_channel(rng) for _ in range(100)):
        sca_mse = compute_sca_mse(gains, rng)
        # Alternation stalls at high SNR, where the zero-forcing beam is the better reference.
        expected = np.array([min(compute_alternating_mse(gains, rng), sca_mse), sca_mse])
        actual = [beam_plan(gains[:, None], 1.0, beams=1).mse, compute_squared_norm(compute_sca_beam(gains, rng))]
        rows.append(to_decibels(actual / expected))
    for name, excess_db in zip(("One beam", "SCA"), np.transpose(rows), strict=True):
        print(
            f"{name} against the best of 300 random starts: within 0.2 dB on {np.mean(excess_db <= 0.2):.0%} of 100 "
            f"channels, {excess_db.mean():+.2f} dB on average, {excess_db.max():+.2f} dB at worst"
        )


def compare_mse(rng):
    print("Mean MSE of 200 draws: eigenvector (median), SDR, SCA, one beam, two beams, bound")
    for device_count, antenna_count in [(20, 2), (20, 4), (20, 8), (100, 8)]:
        rows = []
        for gains in draw_rayleigh(rng, 200, device_count, antenna_count):
            scaled_gains, two_beam_plan = gains * MAX_POWER**0.5, beam_plan(gains[:, None], MAX_POWER)
            zero_forcing_mses = [
                compute_squared_norm(beam)
                for beam in (
                    compute_eigenvector_beam(scaled_gains),
                    compute_sdr_beam(scaled_gains, rng),
                    compute_sca_beam(scaled_gains, rng),
                )
            ]
            rows.append(
                [
                    *zero_forcing_mses,
                    beam_plan(gains[:, None], MAX_POWER, beams=1).mse,
                    two_beam_plan.mse,
                    two_beam_plan.lower_bound,
                ]
            )
        means = [np.median(rows, axis=0)[0], *np.mean(rows, axis=0)[1:]]
        _, sdr, sca, _, two_beam_mse, lower_bound = means
        print(f"  {device_count} devices, {antenna_count} antennas: {np.round(means, 4)}", end="; ")
        print(
            f"{two_beam_mse / sdr:.2f} of SDR's, {two_beam_mse / sca:.2f} of SCA's, "
            f"{two_beam_mse / lower_bound - 1:.2%} above the bound"
        )


def solve_sdr_with_cvxpy(gains, rng, vectorized):
    covariance = cp.Variable((gains.shape[1],) * 2, hermitian=True)
    if vectorized:
        gain_constraints = [cp.real(cp.sum(cp.multiply(gains.conj() @ covariance, gains), axis=1)) >= 1]
    else:
        gain_constraints = [cp.real(row.conj() @ covariance @ row) >= 1 for row in gains]
    cp.Problem(cp.Minimize(cp.real(cp.trace(covariance))), [covariance >> 0, *gain_constraints]).solve()
    return draw_best_beam(gains, covariance.value, rng)


def compare_speed(rng):
    methods = [
        lambda gains: beam_plan(gains[:, None], MAX_POWER),
        lambda gains: beam_plan(gains[:, None], MAX_POWER, beams=1),
        lambda gains: compute_sca_beam(gains, rng),
        lambda gains: solve_sdr_with_cvxpy(gains, rng, vectorized=False),
        lambda gains: solve_sdr_with_cvxpy(gains, rng, vectorized=True),
    ]
    for device_count in (20, 100):
        times_s = np.zeros((21, len(methods)))
        for draw, gains in enumerate(draw_rayleigh(rng, len(times_s), device_count, 8)):
            for column, method in enumerate(methods):
                start = time.process_time()
                method(gains)
                times_s[draw, column] = time.process_time() - start
        # The first draw includes import time.
        plan_s, one_beam_s, sca_s, per_device_s, vectorized_s = times_s[1:].mean(axis=0)
        print(f"{device_count} devices, 8 antennas: one beam {one_beam_s * 1e3:.1f} ms, SCA {sca_s * 1e3:.1f} ms,")
        print(f"  two beams {plan_s * 1e3:.1f} ms. SDR through cvxpy takes {per_device_s / plan_s:.1f} times")
        print(f"  as long with a constraint for each device, and {vectorized_s / plan_s:.1f} times with one for all")


def compare_success_rates(rng):
    for antenna_count, published_fraction in YANG_FRACTIONS.items():
        fraction = np.mean(
            [
                compute_squared_norm(compute_sca_beam(gains, rng)) <= 10**0.3
                for gains in draw_rayleigh(rng, 500, 20, antenna_count)
            ]
        )
        print(
            f"{antenna_count} antennas: SCA is within 3 dB in {fraction:.3f} of 500 draws (Yang et al.: "
            f"{published_fraction})"
        )


if __name__ == "__main__":
    threadpool_limits(1)
    warnings.filterwarnings("ignore", "Solution may be inaccurate")
    benchmarks = {
        "bound": compare_bound_with_cvxpy,
        "starts": compare_with_random_starts,
        "mse": compare_mse,
        "speed": compare_speed,
        "shares": compare_success_rates,
    }
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name](np.random.default_rng(0))
