import numpy as np
import pytest

from hil.channel import pilots


@pytest.mark.parametrize(("device_count", "repeat_count"), [(1, 1), (3, 8), (20, 1), (20, 4)])
def test_errors_match_least_squares_theory(device_count, repeat_count):
    """A gain's error has the variance noise / (length * power), and the noise estimate is unbiased."""
    rng, trial_count, noise_power = np.random.default_rng(0), 4000, 0.3
    gains = rng.normal(size=(device_count, trial_count, 2)) @ [1, 1j]
    power, length = rng.uniform(1, 20, device_count), pilots.compute_pilot_length(device_count, repeat_count)
    noise = rng.normal(size=(trial_count, length, 2)) @ [1, 1j] * np.sqrt(noise_power / 2)
    sequences = np.exp(2j * np.pi * np.outer(np.arange(device_count), np.arange(length)) / length)
    actual = pilots.estimate_gains((gains.T * np.sqrt(power)) @ sequences + noise, power)
    assert actual.gains == pytest.approx(gains + pilots.estimate_gains(noise, power).gains)
    expected_variance = noise_power / (length * power)
    assert np.mean(np.abs(actual.gains - gains) ** 2, axis=1) == pytest.approx(expected_variance, rel=0.07)
    assert actual.variance_per_noise * noise_power == pytest.approx(expected_variance)
    assert actual.noise_power.mean() == pytest.approx(noise_power, rel=0.02)
