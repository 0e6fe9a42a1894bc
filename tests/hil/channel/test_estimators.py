from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hil.channel.estimators import MeanPower, average_soundings, estimate_decorrelation, has_gain_changed, shrink_gains
from hil.link import Cost, Sounding
from tests.rayleigh import draw_rayleigh


def create_sounding(gains, variance, rng):
    device_count, state_count = gains.shape
    noisy = gains + np.sqrt(variance) * draw_rayleigh(rng, device_count, state_count)
    return Sounding(
        np.arange(state_count), noisy, np.full(device_count, variance), 1.0, np.zeros(device_count), 0, Cost()
    )


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.floats(1e-3, 10), min_size=2, max_size=6))
def test_average_has_the_summed_precision_and_its_reported_variance(variances):
    rng = np.random.default_rng(0)
    gains = draw_rayleigh(rng, 100, 20)
    estimate = create_sounding(gains, variances[0], rng)
    for variance in variances[1:]:
        estimate = average_soundings(estimate, create_sounding(gains, variance, rng), forgetting_factor=1.0)
    assert estimate.gain_variance == pytest.approx(1 / np.sum(1 / np.array(variances)))
    assert np.mean(np.abs(estimate.gains - gains) ** 2) == pytest.approx(estimate.gain_variance[0], rel=0.1)


def test_average_discards_the_old_gain_only_of_a_changed_device():
    rng, gains = np.random.default_rng(0), np.ones((3, 1), complex)
    old, new = create_sounding(gains, 1e-8, rng), create_sounding(gains * [[1], [-1], [1]], 1e-4, rng)
    errors = np.abs(average_soundings(old, new, forgetting_factor=1.0).gains[:, 0] - [1, -1, 1])
    assert (errors < [1e-3, 0.05, 1e-3]).all()


@pytest.mark.parametrize("correlation", [0, 0.9, 0.999])
def test_decorrelation_is_estimated_from_the_strong_devices_of_a_cell(correlation):
    rng, power = np.random.default_rng(0), np.logspace(-4, 6, 2000)
    first, innovation = draw_rayleigh(rng, 2, 2000, 1) * np.sqrt(power)[:, None]
    second = correlation * first + np.sqrt(1 - correlation**2) * innovation
    change, noise_threshold = estimate_decorrelation(
        create_sounding(first, 1.0, rng), create_sounding(second, 1.0, rng), power
    )
    assert change == pytest.approx(1 - correlation, rel=0.12)
    assert change > noise_threshold


@pytest.mark.parametrize("power", [[1.0], np.ones(20), np.logspace(-2, 4, 20)], ids=["one", "equal", "cell"])
def test_false_alarm_rate_on_a_static_channel_is_below_1_percent(power):
    rng, power, false_alarms = np.random.default_rng(0), np.array(power), []
    for _ in range(500):
        gains = draw_rayleigh(rng, len(power), 1) * np.sqrt(power)[:, None]
        old, new = create_sounding(gains, 1.0, rng), create_sounding(gains, 1.0, rng)
        change, noise_threshold = estimate_decorrelation(old, new, power)
        false_alarms.append([change > noise_threshold, has_gain_changed(old.gains, new.gains, 2 * old.gain_variance)])
    assert (np.mean(false_alarms, axis=0) < 0.01).all()


def test_shrinkage_attains_the_minimum_mse():
    """For gains of power p in noise of power v, the minimum MSE is p v / (p + v)."""
    rng, power = np.random.default_rng(0), np.array([0.25, 1, 10])
    gains = draw_rayleigh(rng, 3, 20_000) * np.sqrt(power)[:, None]
    noisy = create_sounding(gains, 1.0, rng)
    estimate = shrink_gains(noisy, MeanPower().with_sounding(noisy, 4).estimate_power(noisy, 4))
    assert np.mean(np.abs(estimate.gains - gains) ** 2, axis=1) == pytest.approx(power / (power + 1), rel=0.04)


def test_strong_gain_is_not_shrunk_after_weak_soundings():
    rng = np.random.default_rng(0)
    weak_sounding = create_sounding(np.zeros((1, 64), complex), 1.0, rng)
    strong_sounding = replace(weak_sounding, gains=np.full((1, 1), 30 + 0j))
    assert shrink_gains(
        strong_sounding, MeanPower().with_sounding(weak_sounding, 4).estimate_power(strong_sounding, 4)
    ).gains == pytest.approx(30, rel=0.01)
