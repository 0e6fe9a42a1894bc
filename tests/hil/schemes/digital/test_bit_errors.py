"""The uncoded link against theory."""

import itertools

import numpy as np
import pytest
from scipy.stats import norm

from hil.schemes.noma import bit_error_rates
from sim_backend.symbol import SymbolBench, SymbolLink

pytestmark = pytest.mark.slow

QPSK = np.array([1 + 1j, 1 - 1j, -1 + 1j, -1 - 1j]) / np.sqrt(2)


def create_link(**overrides):
    return SymbolLink(SymbolBench(backend="symbol", channel_knowledge="perfect", **overrides), seed=0)


def measure_two_user_bers(strong_gain, weak_gain):
    """Return both bit error rates for the complex gains `strong_gain` and `weak_gain`, at a noise power of 1."""
    symbol_link = create_link(devices=2, max_power=2.0)
    symbol_link.channel_model.compute_gains = lambda states, round_index: np.array([[weak_gain], [strong_gain]])
    return bit_error_rates(symbol_link, rounds=1, length=100_000, allocation="dynamic", exponent=0)[::-1]


@pytest.mark.parametrize("snr", [1.0, 10.0])
def test_one_user_matches_the_closed_form_for_rayleigh_fading(snr):
    """Proakis's result for coherent QPSK, in the SNR per bit. Sixty devices, each alone, make 6,000 fades."""
    fading_link = create_link(devices=60, max_power=snr, fading="per_round")
    rates = bit_error_rates(fading_link, rounds=100, allocation="dynamic", group_size=1)
    snr_per_bit = snr / 2
    assert rates.mean() == pytest.approx((1 - np.sqrt(snr_per_bit / (1 + snr_per_bit))) / 2, rel=0.06)


@pytest.mark.parametrize(("a", "b"), [(4.0, 2.0), (3.0, 2.5)])
def test_two_aligned_users_match_the_closed_form(a, b):
    """Each axis holds +-a +-b in unit noise. The first decision is y > 0, and the second y > a or -a < y < 0."""
    q = norm.sf
    first_ber = (q(a + b) + q(a - b)) / 2
    second_ber = q(b) + (q(a - b) - q(a + b) + q(2 * a + b) - q(2 * a - b)) / 2
    assert measure_two_user_bers(a + 0j, b + 0j) == pytest.approx([first_ber, second_ber], rel=0.03)


@pytest.mark.parametrize("angle_rad", [0.4, np.pi / 4, 2.0])
def test_two_users_at_an_angle_match_an_integral_over_the_noise(angle_rad):
    strong_gain, weak_gain = 4 * np.exp(1j), 2.2 * np.exp(1j * (1 + angle_rad))
    axis = norm.ppf((np.arange(300) + 0.5) / 300) / np.sqrt(2)
    noise = (axis[:, None] + 1j * axis).ravel()

    def find_nearest_symbols(received, gain):
        return QPSK[np.abs(received[:, None] - gain * QPSK).argmin(axis=1)]

    expected = np.zeros(2)
    for first_symbol, second_symbol in itertools.product(QPSK, QPSK):
        received = strong_gain * first_symbol + weak_gain * second_symbol + noise
        first_decision = find_nearest_symbols(received, strong_gain)
        second_decision = find_nearest_symbols(received - strong_gain * first_decision, weak_gain)
        # Each wrong bit adds 2 to the squared distance.
        expected += [
            np.mean(np.abs(first_decision - first_symbol) ** 2) / 4,
            np.mean(np.abs(second_decision - second_symbol) ** 2) / 4,
        ]
    assert measure_two_user_bers(strong_gain, weak_gain) == pytest.approx(expected / 16, rel=0.03)
