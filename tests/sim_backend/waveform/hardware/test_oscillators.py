import numpy as np
import pytest

from sim_backend.waveform.clocks import CLOCKS
from sim_backend.waveform.hardware.oscillators import Oscillators

ALLAN_DEVIATIONS = {
    "ocxo": (1.5e-12, 2.4e-12),
    "measured": (6.7e-11, 2.8e-10),
    "tcxo": (1.5e-10, 3.5e-10),
    "stock": (1e-9, 2.6e-9),
    "stock_bad": (5e-9, 1.6e-8),
}
"""The specification, at 0.1 s and 1 s, drift included."""


def record_time_errors(clocks, step_s, step_count):
    errors = []
    for time_s in step_s * np.arange(step_count):
        clocks.advance(time_s)
        errors.append(clocks.compute_errors_s(np.array([time_s]))[:, 0])
    return np.array(errors)


def measure_allan_deviation(errors_s, step_s, stride=1):
    second_differences = errors_s[2 * stride :] - 2 * errors_s[stride:-stride] + errors_s[: -2 * stride]
    return np.sqrt(np.mean(second_differences**2) / 2) / (stride * step_s)


def predict_allan_deviation(clock, tau_s):
    """Return the Allan deviation from IEEE 1139's power-law conversions, plus a linear drift that is uniform in its
    limits.
    """
    noise = clock.h0 / (2 * tau_s) + 2 * np.log(2) * clock.h1 + 2 * np.pi**2 / 3 * clock.h2 * tau_s
    return np.sqrt(noise + (clock.drift_per_s * tau_s) ** 2 / 6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ALLAN_DEVIATIONS)
def test_allan_deviations_match_the_specification(name):
    errors_s = record_time_errors(Oscillators(name, 64, seed=0), 0.1, 80)
    measured = measure_allan_deviation(errors_s, 0.1), measure_allan_deviation(errors_s, 0.1, stride=10)
    assert measured == pytest.approx(ALLAN_DEVIATIONS[name], rel=0.2, abs=0)


@pytest.mark.parametrize(
    ("name", "tau_s"), [("stock", 1e-3), ("stock", 0.03), ("ocxo", 0.3), ("tcxo", 2.0), ("ocxo", 10.0)]
)
def test_short_and_long_steps_follow_the_power_laws(name, tau_s):
    errors_s = record_time_errors(Oscillators(name, 100, seed=1), tau_s, 12)
    assert measure_allan_deviation(errors_s, tau_s) == pytest.approx(
        predict_allan_deviation(CLOCKS[name], tau_s), rel=0.1, abs=0
    )


def test_stock_offsets_span_their_range():
    clocks = Oscillators("stock", 200, seed=0)
    offsets_ppm = record_time_errors(clocks, 1.0, 2)[1] * 1e6
    assert 24 < offsets_ppm.max() < 25.1
    assert -25.1 < offsets_ppm.min() < -24
    assert [clocks.get_frequency_offset(radio) * 1e6 for radio in range(200)] == pytest.approx(offsets_ppm, abs=0.03)


def test_shared_clock_has_no_time_error():
    assert not record_time_errors(Oscillators("shared", 3, seed=0), 0.7, 5).any()


def test_drift_decays_so_offsets_stay_below_60_ppm_after_a_day():
    clocks = Oscillators("stock_bad", 50, seed=0)
    clocks.advance(86_400.0)
    assert max(abs(clocks.get_frequency_offset(radio)) for radio in range(50)) < 60e-6


def test_past_time_errors_do_not_change():
    clocks = Oscillators("stock_bad", 2, seed=0)
    errors_s = record_time_errors(clocks, 0.0123, 60)
    recent_s = 0.0123 * np.arange(40, 60)
    assert clocks.compute_errors_s(recent_s)[1] == pytest.approx(errors_s[40:, 1], rel=0, abs=1e-15)
