import numpy as np
import pytest
from scipy import stats

from hil.bench.settings import load_bench
from hil.errors import InputError
from hil.experiments.configuration.experiment import BUNDLED_CONFIG_DIRECTORY
from hil.link import Burst
from hil.power import optimal_plan
from hil.updates import Dense
from sim_backend.symbol import SymbolBench, SymbolLink

STATES = np.array([1, 6])


def create_link(**settings):
    return SymbolLink(SymbolBench(backend="symbol", **{"devices": 5, "mirrors": {"count": 3}} | settings), seed=0)


def draw_gaussian_rows(length):
    return Dense(np.random.default_rng(0).normal(size=(5, length)), np.arange(5))


@pytest.mark.parametrize(("kind", "noise_factor"), [("real", 0.5), ("iq", 1.0)])
def test_measured_error_matches_the_planned_mse(kind, noise_factor):
    link, rows = create_link(max_power=2.0), draw_gaussian_rows(100_001)
    plan = optimal_plan(link.channel_model.compute_gains(STATES), 2.0, noise_factor)
    values = link.send(Burst(kind, rows, STATES, plan.precoders, plan.combiner)).values
    assert np.mean((values - rows.rows.sum(axis=0)) ** 2) == pytest.approx(plan.mse, rel=0.02)


def test_iq_values_follow_the_complex_equation():
    link, rows = create_link(noise_power=1e-20), draw_gaussian_rows(7)
    symbols = rows.rows[:, :4] + 1j * np.pad(rows.rows[:, 4:], [(0, 0), (0, 1)])
    expected = link.channel_model.compute_gains(STATES).T @ symbols
    values = link.send(Burst("iq", rows, STATES, np.ones((5, 2), complex))).values
    np.testing.assert_allclose(values, np.hstack([expected.real, expected.imag[:, :3]]), atol=1e-8)


def test_noise_is_circular_and_gaussian():
    zero_payload = Dense(np.zeros((1, 50_000), np.complex64), np.array([2]))
    noise = (
        create_link(noise_power=8.0)
        .send(Burst("digital", zero_payload, STATES[:1], np.ones((1, 1), complex)))
        .values[0]
    )
    assert stats.kstest(np.concatenate([noise.real, noise.imag]) / 2, "norm").pvalue > 0.01
    assert abs(np.mean(noise**2)) < 0.2


def test_noise_is_white_throughout_a_long_burst():
    zero_payload = Dense(np.zeros((1, 400_001), np.float32), np.array([2]))
    noise = (
        create_link(noise_power=2.0).send(Burst("real", zero_payload, STATES[:1], np.ones((1, 1), complex))).values[0]
    )
    correlation = np.fft.irfft(np.abs(np.fft.rfft(noise)) ** 2) / len(noise)
    assert correlation[0] == pytest.approx(1, abs=0.01)
    assert np.abs(correlation[1:]).max() < 0.01
    assert noise[-1000:].std() == pytest.approx(1, abs=0.1)


def test_sounding_reports_its_error_variance_and_its_cost():
    link, states = create_link(mirrors={"count": 10}, noise_power=3.0), np.arange(1024)
    sounding = link.sound(states, repeats=8)
    errors = np.mean(np.abs(sounding.gains - link.channel_model.compute_gains(states)) ** 2, axis=1)
    assert errors == pytest.approx(np.full(5, 3 / (40 * 20)), rel=0.1)
    assert sounding.gain_variance == pytest.approx(errors, rel=0.1)
    assert sounding.cost.air_time_s == pytest.approx(1024 * 40 / 1e6)
    assert sounding.cost.energy == pytest.approx(5 * 20 * sounding.cost.air_time_s)


def test_perfect_channel_knowledge_is_exact_and_has_no_cost():
    link = create_link(channel_knowledge="perfect")
    sounding = link.sound(STATES, repeats=1)
    np.testing.assert_array_equal(sounding.gains, link.channel_model.compute_gains(STATES))
    assert sounding.cost.channel_uses == 0


def test_energy_is_power_times_air_time():
    link, rows = create_link(channel_knowledge="perfect"), draw_gaussian_rows(1000)
    cost = link.send(Burst("real", rows, STATES, np.full((5, 2), 3j))).cost
    assert cost.energy == pytest.approx(2 * 9 * np.sum(rows.rows**2) / 1e6)
    assert cost.payload_uses == 2000


def test_db_keys_give_the_snr_and_the_energy_of_a_link_budget():
    """The loss at 500 m is 128.1 + 37.6 log10(0.5) = 116.8 dB. The noise is -174 + 70 + 7 = -97 dBm in 10 MHz."""
    link = create_link(
        max_power_dbm=23,
        noise_figure_db=7,
        bandwidth_hz=1e7,
        reference_loss_db=15.3,
        path_loss_exponent=3.76,
        distances_m=[500] * 5,
        mirrors={"count": 12},
    )
    sounding = link.sound(np.arange(4096), repeats=64)
    snr = np.mean(np.abs(sounding.gains) ** 2 * link.info.max_power[:, None]) / sounding.noise_power
    assert 10 * np.log10(snr) == pytest.approx(23 - 116.8 + 97, abs=0.1)
    assert link.info.power_in_watts
    assert sounding.cost.energy == pytest.approx(5 * 0.1995 * sounding.cost.air_time_s, rel=1e-3)


def test_max_power_dbm_defaults_to_thermal_noise():
    link = create_link(max_power_dbm=[0, 0, 10, 20, 30], channel_knowledge="perfect")
    assert link.info.max_power == pytest.approx([1e-3, 1e-3, 0.01, 0.1, 1])
    assert 10 * np.log10(link.sound(STATES, 1).noise_power * 1000) == pytest.approx(-114, abs=0.03)
    assert not create_link().info.power_in_watts


@pytest.mark.parametrize("settings", [{}, {"max_power_dbm": 0}, {"noise_figure_db": 0}, {"csi_error_db": -10}])
def test_settings_round_trip_through_json(settings):
    bench = load_bench({"backend": "symbol", "devices": 2} | settings)
    assert load_bench(bench.model_dump(mode="json")) == bench


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_power": 1, "max_power_dbm": 30}, "either it or max_power"),
        ({"noise_power": 1, "noise_figure_db": 7}, "either it or noise_power"),
        ({"max_power": None}, "either it or max_power"),
        ({"max_power_dbm": [0, 0, 0]}, "max_power_dbm: 3 budgets for 2 devices"),
        ({"csi_error_db": -10, "channel_knowledge": "pilots"}, "replaces pilots"),
        ({"csi_error_db": 10}, "csi_error_db"),
    ],
)
def test_conflicting_keys_are_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        load_bench({"backend": "symbol", "devices": 2} | settings)


@pytest.mark.parametrize(("fading", "is_constant"), [("static", True), ("per_round", False)])
def test_csi_error_scales_with_device_power_and_changes_with_the_fading(fading, is_constant):
    link = create_link(csi_error_db=-10, mirrors={"count": 12}, distances_m=[1, 2, 5, 10, 50], fading=fading)
    states, errors = np.arange(4096), []
    for index in (1, 2):
        link.begin_round(index)
        sounding, true_gains = link.sound(states, repeats=1), link.channel_model.compute_gains(states, index)
        errors.append(sounding.gains - 0.9**0.5 * true_gains)
    assert np.mean(np.abs(errors[1]) ** 2, axis=1) == pytest.approx(0.1 * link.channel_model.mean_power_gains, rel=0.05)
    assert np.mean(np.abs(sounding.gains - true_gains) ** 2, axis=1) == pytest.approx(sounding.gain_variance, rel=0.05)
    assert np.allclose(*errors) == is_constant
    assert sounding.cost.channel_uses == 0


def test_override_replaces_the_alternative_key_in_the_file():
    cell_path = BUNDLED_CONFIG_DIRECTORY / "benches" / "cell.yaml"
    linear_bench = load_bench(cell_path, {"bench.max_power": 2, "noise_power": 3, "distances_m": [1] * 20})
    assert (linear_bench.budgets[0], linear_bench.receiver_noise_power, linear_bench.cell) == (2, 3, None)
    db_bench = load_bench(linear_bench.model_dump(mode="json"), {"max_power_dbm": 30, "csi_error_db": -20})
    assert (db_bench.budgets[0], db_bench.receiver_noise_power, db_bench.channel_knowledge) == (1, 3, "perfect")
