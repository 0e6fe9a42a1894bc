import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hil.errors import InputError
from hil.power import noma

TOTAL_POWER, NOISE_POWER, BIT_COUNT, BANDWIDTH_HZ = 0.01, 2e-14, 174_720, 1e6
GAINS = np.array([1e-8, 2e-9, 5e-10])

ALLOCATIONS = {
    "dynamic": lambda gains, **options: noma.dynamic_powers(gains, TOTAL_POWER, NOISE_POWER, **options),
    "fixed": lambda gains, **options: noma.allocate_fixed_powers(gains, TOTAL_POWER, **options),
    "full_search": lambda gains, **options: noma.allocate_full_search_powers(
        gains, TOTAL_POWER, NOISE_POWER, steps=12, **options
    ),
    "iterative": lambda gains, **options: noma.allocate_iterative_powers(
        gains, TOTAL_POWER, NOISE_POWER, steps=12, **options
    ),
    "fastest": lambda gains, **options: noma.fastest_powers(gains, TOTAL_POWER, NOISE_POWER, **options),
    "least_energy": lambda gains, **options: noma.allocate_least_energy_powers(
        gains, TOTAL_POWER, NOISE_POWER, BIT_COUNT, BANDWIDTH_HZ, 0.2, **options
    ),
}


def build_gain_strategy(min_size, max_size):
    return st.lists(st.floats(-13, -6), min_size=min_size, max_size=max_size).map(
        lambda exponents: 10 ** np.array(exponents)
    )


def draw_fades(fade_count):
    return np.random.default_rng(0).exponential(size=(fade_count, 3)) / np.array([100.0, 150.0, 200.0]) ** 4


def compute_upload(gains, powers):
    return noma.shannon_upload(gains, powers, NOISE_POWER, BIT_COUNT, BANDWIDTH_HZ)


def evaluate_grid(gains, grid):
    """Yield upload times and energies for each decoding order and row of `grid`, computed independently of `noma`."""
    for order in itertools.permutations(range(len(gains))):
        received_powers = (grid * gains)[:, order]
        interference = np.stack([received_powers[:, k + 1 :].sum(axis=1) for k in range(len(gains))], axis=1)
        times = BIT_COUNT / (BANDWIDTH_HZ * np.log2(1 + received_powers / (interference + NOISE_POWER)))
        yield times.max(axis=1), (times * grid[:, order]).sum(axis=1)


def test_dynamic_fractions_match_reference_values():
    fractions = noma.dynamic_powers(GAINS, total_power=TOTAL_POWER, noise_power=NOISE_POWER, exponent=0.6) / TOTAL_POWER
    assert fractions == pytest.approx([0.8158, 0.1314, 0.0528], abs=5e-5)


@given(build_gain_strategy(1, 20), st.floats(0, 4))
def test_dynamic_powers_sum_to_total_power(gains, exponent):
    assert noma.dynamic_powers(gains, TOTAL_POWER, NOISE_POWER, exponent).sum() == pytest.approx(TOTAL_POWER, rel=1e-12)


def test_fixed_allocation_takes_a_fraction_of_remaining_power():
    assert noma.allocate_fixed_powers([2.0, 9.0, 1.0], 10.0, fraction=0.6) == pytest.approx([2.4, 6.0, 0.96])


@given(build_gain_strategy(1, 20))
def test_rates_sum_to_multiple_access_capacity(gains):
    powers = noma.dynamic_powers(gains, TOTAL_POWER, NOISE_POWER)
    assert compute_upload(gains, powers).rate_bps.sum() == pytest.approx(
        BANDWIDTH_HZ * np.log2(1 + gains @ powers / NOISE_POWER)
    )


def test_strongest_received_signal_is_decoded_first():
    assert noma.compute_sic_sinrs(np.array([2.0, 12.0, 1.0]), 1.0) == pytest.approx([1.0, 3.0, 1.0])


@given(build_gain_strategy(1, 200))
def test_fastest_uses_total_power_at_equal_sinr(gains):
    powers = noma.fastest_powers(gains, total_power=TOTAL_POWER, noise_power=NOISE_POWER)
    sinr = compute_upload(gains, powers).sinr
    assert powers.sum() == pytest.approx(TOTAL_POWER)
    assert sinr == pytest.approx(sinr[0])


@settings(max_examples=25)
@given(build_gain_strategy(2, 3), st.sampled_from([TOTAL_POWER, 0.4 * TOTAL_POWER]))
def test_grid_search_is_not_faster_than_fastest(gains, budget):
    powers = noma.fastest_powers(gains, TOTAL_POWER, NOISE_POWER, budget)
    axis = np.concatenate([np.geomspace(1e-9, 1e-2, 60), np.linspace(0.011, 1, 150)]) * TOTAL_POWER
    free_powers = np.stack(np.meshgrid(*[axis] * (len(gains) - 1)), axis=-1).reshape(-1, len(gains) - 1)
    grid = np.minimum(np.column_stack([free_powers, TOTAL_POWER - free_powers.sum(axis=1)]), budget)
    best_s = min(times.min() for times, _ in evaluate_grid(gains, grid[(grid > 1e-12).all(axis=1)]))
    assert best_s / 1.5 < compute_upload(gains, powers).time_s.max() <= best_s * (1 + 1e-6)


@settings(max_examples=15)
@given(build_gain_strategy(2, 3), st.floats(1.5, 20))
def test_grid_search_does_not_meet_deadline_with_less_energy(gains, deadline_factor):
    deadline_s = (
        deadline_factor * compute_upload(gains, noma.fastest_powers(gains, TOTAL_POWER, NOISE_POWER)).time_s.max()
    )
    powers = noma.allocate_least_energy_powers(gains, TOTAL_POWER, NOISE_POWER, BIT_COUNT, BANDWIDTH_HZ, deadline_s)
    factors = np.concatenate([np.geomspace(1e-3, 1e3, 24), np.linspace(0.8, 1.2, 20)])
    grid = powers * np.stack(np.meshgrid(*[factors] * len(gains)), axis=-1).reshape(-1, len(gains))
    min_energy = min(energy[times <= deadline_s].min(initial=np.inf) for times, energy in evaluate_grid(gains, grid))
    assert compute_upload(gains, powers).time_s == pytest.approx(deadline_s)
    assert min_energy / 1.1 < compute_upload(gains, powers).energy.sum() <= min_energy


def test_infeasible_deadline_gives_fastest_powers():
    powers = noma.allocate_least_energy_powers(
        GAINS, TOTAL_POWER, NOISE_POWER, BIT_COUNT, BANDWIDTH_HZ, deadline_s=1e-9
    )
    assert powers == pytest.approx(noma.fastest_powers(GAINS, TOTAL_POWER, NOISE_POWER))


def test_a_strong_channel_with_a_small_budget_is_decoded_last():
    gains, budgets = np.array([2.0, 1.0]), np.array([1.0, 100.0])
    fastest = noma.fastest_powers(gains, 100.0, 1.0, budgets)
    assert noma.compute_sic_sinrs(gains * fastest, 1.0) == pytest.approx([2.0, 2.0])
    least_energy = noma.allocate_least_energy_powers(gains, 100.0, 1.0, np.log2(2.5), 1.0, 1.0, budgets)
    assert noma.compute_sic_sinrs(gains * least_energy, 1.0) == pytest.approx([1.5, 1.5])


def test_full_and_iterative_searches_approach_fastest():
    gains = draw_fades(20)
    fastest_s, full_search_s, iterative_s = (
        compute_upload(gains, powers).time_s.max(axis=1)
        for powers in (
            noma.fastest_powers(gains, TOTAL_POWER, NOISE_POWER),
            noma.allocate_full_search_powers(gains, TOTAL_POWER, NOISE_POWER, steps=200),
            noma.allocate_iterative_powers(gains, TOTAL_POWER, NOISE_POWER, steps=200),
        )
    )
    assert (fastest_s <= full_search_s).all()
    assert (full_search_s <= iterative_s * (1 + 1e-9)).all()
    assert np.median(iterative_s / fastest_s) < 1.05


def test_fastest_halves_the_time_and_least_energy_quarters_the_energy_of_dynamic():
    gains = draw_fades(1000)
    dynamic = compute_upload(gains, noma.dynamic_powers(gains, TOTAL_POWER, NOISE_POWER))
    times_s = dynamic.time_s.max(axis=1)
    fastest = compute_upload(gains, noma.fastest_powers(gains, TOTAL_POWER, NOISE_POWER))
    least_energy = compute_upload(
        gains, noma.allocate_least_energy_powers(gains, TOTAL_POWER, NOISE_POWER, BIT_COUNT, BANDWIDTH_HZ, times_s)
    )
    assert np.median(fastest.time_s.max(axis=1)) <= np.median(times_s) / 2
    assert least_energy.time_s.max(axis=1) == pytest.approx(times_s)
    assert np.median(least_energy.energy.sum(axis=1)) <= np.median(dynamic.energy.sum(axis=1)) / 4


@pytest.mark.parametrize("allocate", ALLOCATIONS.values(), ids=ALLOCATIONS)
class TestEveryAllocation:
    @settings(max_examples=30)
    @given(build_gain_strategy(1, 4), st.lists(st.floats(1e-4, 0.02), min_size=4, max_size=4))
    def test_respects_max_power_and_total_power(self, allocate, gains, budgets):
        budgets = np.array(budgets[: len(gains)])
        powers = allocate(gains, max_power=budgets)
        assert ((powers > 0) & (powers <= budgets)).all()
        assert powers.sum() <= TOTAL_POWER * (1 + 1e-9)

    def test_batch_result_matches_individual_results(self, allocate):
        assert allocate(draw_fades(5)) == pytest.approx(np.array([allocate(gains) for gains in draw_fades(5)]))

    @pytest.mark.parametrize("gains", [[], 1.0, [1.0, 0.0], [1.0, np.nan], [-1.0], [1j, 1]])
    def test_rejects_invalid_power_gains(self, allocate, gains):
        with pytest.raises(InputError, match="power_gains"):
            allocate(gains)


def test_infeasible_allocations_raise_input_error():
    with pytest.raises(InputError, match="too large"):
        noma.allocate_full_search_powers(np.ones(20), TOTAL_POWER, NOISE_POWER)
    with pytest.raises(InputError, match="raise steps"):
        noma.allocate_iterative_powers(np.ones(20), TOTAL_POWER, NOISE_POWER, steps=10)
    with pytest.raises(InputError, match="no power"):
        noma.allocate_fixed_powers(np.ones(1000), TOTAL_POWER)
