import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hil.errors import InputError
from hil.power import beam_plan, beam_selection, optimal_plan, select_beam_states
from tests.hil.power.relaxation_oracle import solve_relaxation_with_cvxpy
from tests.rayleigh import draw_rayleigh


@st.composite
def draw_problem(draw, antenna_count=st.integers(1, 16), phase_count=st.integers(1, 3)):  # noqa: B008
    """Generate 1-200 devices at -10 to 60 dB, with gains spread over up to 60 dB, zero gains and duplicate antennas."""
    device_count, phase_count, antenna_count = draw(st.integers(1, 200)), draw(phase_count), draw(antenna_count)
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    spread_shape = draw(
        st.sampled_from(
            [(1, 1, 1), (device_count, 1, 1), (1, 1, antenna_count), (device_count, phase_count, antenna_count)]
        )
    )
    gains = draw_rayleigh(rng, device_count, phase_count, antenna_count) * 10 ** rng.uniform(-1.5, 1.5, spread_shape)
    gains[rng.random(device_count) < draw(st.sampled_from([0, 0, 0, 0.1, 1]))] = 0
    if draw(st.booleans()):
        gains = gains[:, :, rng.integers(antenna_count, size=antenna_count)]
    noise_power = draw(st.sampled_from([1.0, 2e-14]))
    budgets = noise_power * 10 ** (draw(st.floats(-10, 60)) / 10) * rng.uniform(0.1, 1, device_count)
    weights = rng.dirichlet(np.ones(device_count)) if draw(st.booleans()) else np.ones(device_count)
    return gains, budgets, noise_power, weights


@pytest.mark.slow
@given(draw_problem(), st.sampled_from([1, 2]))
@settings(max_examples=60)
def test_plan_reports_its_mse_and_respects_max_power_and_lower_bound(problem, beams):
    gains, budgets, noise_power, weights = problem
    plan = beam_plan(*problem, beams=beams)
    effective_gains = np.einsum("nia,kna,kni->k", plan.beams.conj(), gains, plan.precoders)
    mse = np.sum(np.abs(effective_gains - weights) ** 2) + noise_power * np.sum(np.abs(plan.beams) ** 2)
    assert plan.beams.shape[1] == beams
    assert plan.mse == pytest.approx(mse, rel=1e-9, abs=0)
    assert (np.sum(np.abs(plan.precoders) ** 2, axis=(1, 2)) <= budgets).all()
    assert plan.lower_bound <= plan.mse
    assert plan.lower_bound <= optimal_plan(gains[:, :, 0], budgets, noise_power, weights).mse * (1 + 1e-12)


@pytest.mark.slow
@given(draw_problem(antenna_count=st.integers(1, 2)))
@settings(max_examples=100)
def test_two_beams_on_two_antennas_attain_lower_bound(problem):
    plan = beam_plan(*problem)
    assert plan.mse <= plan.lower_bound * (1 + 1e-4)


@pytest.mark.slow
@given(draw_problem(antenna_count=st.sampled_from([1, 2, 3, 4, 6]), phase_count=st.integers(1, 2)))
@settings(max_examples=15)
@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
def test_lower_bound_matches_cvxpy(problem):
    plan = beam_plan(*problem)
    expected_mse = solve_relaxation_with_cvxpy(*problem, unit=plan.lower_bound)
    assert plan.lower_bound == pytest.approx(expected_mse, rel=1e-4, abs=0)
    assert plan.mse >= expected_mse * (1 - 1e-4)


@pytest.mark.parametrize("max_power", [20.0, 2e7])
def test_two_beams_approach_lower_bound_and_beat_one_beam_for_100_devices(max_power):
    for gains in draw_rayleigh(np.random.default_rng(1), 3, 100, 1, 8):
        one_beam_plan, two_beam_plan = beam_plan(gains, max_power, beams=1), beam_plan(gains, max_power)
        assert two_beam_plan.mse < 1.4 * two_beam_plan.lower_bound
        assert two_beam_plan.mse < 0.65 * one_beam_plan.mse


def test_2000_devices_at_high_snr_attain_lower_bound():
    plan = beam_plan(draw_rayleigh(np.random.default_rng(0), 2000, 2, 2), 1e14)
    assert plan.mse <= plan.lower_bound * (1 + 1e-4)


def test_unused_beams_and_phases_are_zeroed():
    gains = np.array([[[1, 1j, 0], [0.1, 0, 0]]])
    plan = beam_plan(gains, 10.0)
    assert plan.beams.any(axis=2).tolist() == [[True, False], [False, False]]
    assert plan.mse == pytest.approx(1 / (1 + 10 * 2))  # Maximum-ratio combining for one device.


@pytest.mark.parametrize("batch_values", [2_000_000, 1000])
def test_single_selected_state_has_minimum_lower_bound(monkeypatch, batch_values):
    monkeypatch.setattr(beam_selection, "BATCH_ELEMENT_COUNT", batch_values)
    gains = draw_rayleigh(np.random.default_rng(2), 12, 24, 3)
    bounds = [beam_plan(gains[:, [state]]).lower_bound for state in range(24)]
    assert select_beam_states(gains).tolist() == [np.argmin(bounds)]


def test_selected_pair_is_jointly_optimal():
    gains = draw_rayleigh(np.random.default_rng(3), 6, 50, 2) * 0.1
    gains[:, 7] *= 3  # The best single state, but not a member of the best pair.
    gains[:3, 20] *= 30
    gains[3:, 41] *= 30
    assert select_beam_states(gains).tolist() == [7]
    assert select_beam_states(gains, 2).tolist() == [20, 41]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: beam_plan(np.ones((3, 2))), "devices, phases, antennas"),
        (lambda: beam_plan(np.ones((3, 1, 2)), beams=3), "1 or 2 beams"),
        (lambda: beam_plan(np.full((3, 1, 2), np.nan)), "finite"),
        (lambda: select_beam_states(np.ones((3, 2, 2)), 3), "cannot choose 3 phases"),
    ],
)
def test_invalid_arguments_raise_input_error(call, message):
    with pytest.raises(InputError, match=message):
        call()
