import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hil.power import beam_plan
from hil.power.zero_forcing import compute_eigenvector_beam, compute_sca_beam, compute_sdr_beam, draw_best_beam
from tests.rayleigh import draw_rayleigh


def compute_squared_norm(beam):
    return np.vdot(beam, beam).real


@given(st.integers(1, 100), st.integers(1, 16), st.sampled_from([0, 1.5]), st.sampled_from([1e-7, 1, 1e4]))
@settings(max_examples=40)
def test_beams_satisfy_gain_constraints_and_lower_bound(device_count, antenna_count, spread, gain_scale):
    rng = np.random.default_rng(device_count * antenna_count)
    gains = (
        draw_rayleigh(rng, device_count, antenna_count)
        * 10 ** rng.uniform(-spread, spread, (device_count, 1))
        * gain_scale
    )
    sdr, sca = (method(gains, np.random.default_rng(0)) for method in (compute_sdr_beam, compute_sca_beam))
    bound = beam_plan(gains[:, None], 1.0).lower_bound
    for beam in (compute_eigenvector_beam(gains), sdr, sca):
        assert np.abs(gains @ beam.conj()).min() == pytest.approx(1)
        assert compute_squared_norm(beam) >= bound
    assert compute_squared_norm(sca) <= compute_squared_norm(sdr) * (1 + 1e-12)


def test_sdr_agrees_with_the_relaxation_solved_by_cvxpy():
    gains = draw_rayleigh(np.random.default_rng(0), 30, 4)
    covariance = cp.Variable((4, 4), hermitian=True)
    gain_constraints = [cp.real(row.conj() @ covariance @ row) >= 1 for row in gains]
    cp.Problem(cp.Minimize(cp.real(cp.trace(covariance))), [covariance >> 0, *gain_constraints]).solve("CLARABEL")
    expected_beam = draw_best_beam(gains, covariance.value, np.random.default_rng(1))
    assert compute_squared_norm(compute_sdr_beam(gains, np.random.default_rng(1))) == pytest.approx(
        compute_squared_norm(expected_beam), rel=0.02
    )


def test_sca_converges_to_a_fixed_point_of_cvxpys_step():
    gains = draw_rayleigh(np.random.default_rng(1), 30, 4)
    final_beam = compute_sca_beam(gains, np.random.default_rng(0))
    beam, beam_gains = cp.Variable(4, complex=True), gains.conj() @ final_beam
    linearized = 2 * cp.real(cp.multiply(beam_gains.conj(), gains.conj() @ beam)) >= 1 + np.abs(beam_gains) ** 2
    assert cp.Problem(cp.Minimize(cp.sum_squares(beam)), [linearized]).solve() == pytest.approx(
        compute_squared_norm(final_beam), rel=1e-4
    )


@pytest.mark.parametrize(("antenna_count", "min_fraction"), [(4, 0.39), (5, 0.78)])
def test_sca_attains_success_rates_of_yang_et_al_figure_5(antenna_count, min_fraction):
    rng = np.random.default_rng(0)
    assert (
        np.mean(
            [
                compute_squared_norm(compute_sca_beam(gains, rng)) <= 10**0.3
                for gains in draw_rayleigh(rng, 60, 20, antenna_count)
            ]
        )
        >= min_fraction
    )


def test_the_eigenvector_beam_is_matched_to_devices_in_one_direction():
    direction = np.array([1, 1j, -1]) / 3**0.5
    beam = compute_eigenvector_beam(np.outer([2j, 5, -30], direction))
    assert abs(np.vdot(direction, beam)) == pytest.approx(np.linalg.norm(beam)) == pytest.approx(0.5)
