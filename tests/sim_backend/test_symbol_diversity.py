"""Antennas and carriers on the symbol bench."""

import numpy as np
import pytest
from scipy.special import j0

from hil.aggregation.validation import ValidatingLink
from hil.bench.settings import load_bench
from hil.errors import AirsumError, InputError
from hil.link import Beams, Burst, state_of
from hil.updates import Dense
from sim_backend.symbol import SymbolLink

CARRIERS_HZ = [915e6, 917e6, 925e6]


def create_link(**settings):
    return SymbolLink(load_bench({"backend": "symbol", "devices": 5, "mirrors": {"count": 2}} | settings), seed=0)


def draw_complex_normal(rng, *shape):
    return rng.normal(size=(*shape, 2)) @ [1, 1j]


def compute_covariance(gains):
    return gains.T @ gains.conj() / len(gains)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"fading": "slow"},
        {"fading": "per_round", "rician_factor": 2},
        {"mirrors": {"count": 2, "model": "coupled"}},
    ],
)
def test_additional_antennas_and_carriers_do_not_change_the_first(settings):
    diverse_link = create_link(antennas=3, antenna_spacing_wavelengths=0.2, carriers_hz=CARRIERS_HZ, **settings)
    single_link = create_link(**settings)
    for link in diverse_link, single_link:
        link.begin_round(3)
    np.testing.assert_array_equal(diverse_link.sound(np.arange(4), 4).gains, single_link.sound(np.arange(4), 4).gains)


@pytest.mark.parametrize("spacing", [None, 0.01, 0.15, 0.5])
def test_antenna_correlation_follows_clarkes_model(spacing):
    channel_model = create_link(devices=2500, antennas=16, antenna_spacing_wavelengths=spacing).channel_model
    index_distances = np.abs(np.arange(16)[:, None] - np.arange(16))
    expected = np.eye(16) if spacing is None else j0(2 * np.pi * spacing * index_distances)
    np.testing.assert_allclose(
        compute_covariance(channel_model.compute_gains(state_of(1, antennas=np.arange(16)))), expected, atol=0.07
    )


@pytest.mark.parametrize("delay_spread_s", [0, 50e-9, 100e-9])
def test_carrier_correlation_follows_an_exponential_delay_profile(delay_spread_s):
    channel_model = create_link(devices=4000, carriers_hz=CARRIERS_HZ, delay_spread_s=delay_spread_s).channel_model
    separations_hz = np.subtract.outer(CARRIERS_HZ, CARRIERS_HZ)
    expected = 1 / (1 + (2 * np.pi * separations_hz * delay_spread_s) ** 2)
    np.testing.assert_allclose(
        np.abs(compute_covariance(channel_model.compute_gains(state_of(1, np.arange(3))))) ** 2, expected, atol=0.1
    )


def test_a_carriers_gains_do_not_depend_on_which_others_are_listed():
    expected = create_link(carriers_hz=CARRIERS_HZ).channel_model.compute_gains(state_of(np.arange(4), 2))
    actual = create_link(carriers_hz=CARRIERS_HZ[2:], room_carrier_hz=CARRIERS_HZ[0]).channel_model.compute_gains(
        np.arange(4)
    )
    np.testing.assert_array_equal(actual, expected)


def test_antennas_share_one_pilot_and_have_independent_noise():
    link = create_link(devices=300, antennas=4)
    states = state_of(np.arange(2)[:, None], antennas=np.arange(4)).ravel()
    sounding = link.sound(states, 4)
    assert sounding.cost == link.sound(np.arange(2), 4).cost
    errors = (sounding.gains - link.channel_model.compute_gains(states)) / np.sqrt(sounding.gain_variance)[:, None]
    np.testing.assert_allclose(compute_covariance(errors), np.eye(8), atol=0.2)


def test_an_interferer_raises_the_noise_of_its_carrier_from_its_round_on():
    link = create_link(devices=100, carriers_hz=CARRIERS_HZ, interferers=[{"carrier_hz": 917e6, "from_round": 2}])
    states, zero_payload = state_of(0, np.arange(3)), Dense(np.zeros((1, 5000)), np.arange(1))
    assert link.sound(states, 4).relative_noise == 1
    link.begin_round(2)
    sounding = link.sound(states, 4)
    assert sounding.noise_power * sounding.relative_noise == pytest.approx([1, 1001, 1], rel=0.2)
    values = link.send(Burst("iq", zero_payload, states, np.ones((1, 3)))).values
    assert values.var(axis=1) == pytest.approx([1, 1001, 1], rel=0.1)


@pytest.mark.parametrize(("kind", "length"), [("real", 8), ("real", 7), ("iq", 8), ("iq", 7), ("iq", 10), ("iq", 1)])
def test_two_beam_burst_matches_a_per_slot_line_code_reference(kind, length):
    """The precoders do not match the gains, so each symbol has crosstalk from its paired symbol."""
    rng, link = np.random.default_rng(0), create_link(antennas=3, noise_power=1e-20)
    rows, precoders, combiner = (
        rng.normal(size=(5, length)),
        draw_complex_normal(rng, 5, 2),
        draw_complex_normal(rng, 2),
    )
    weights = np.linalg.qr(draw_complex_normal(rng, 3, 2)).Q.T
    beams = Beams(weights, np.array([1]))
    reception = link.send(Burst(kind, Dense(rows, np.arange(5)), np.array([2, 2]), precoders, combiner, beams=beams))

    symbol_count = (length + 1) // 2 if kind == "iq" else length
    symbols = np.zeros((5, symbol_count + symbol_count % 2), complex)
    symbols.real[:, :symbol_count], symbols.imag[:, : length - symbol_count] = (
        rows[:, :symbol_count],
        rows[:, symbol_count:],
    )
    (x1, x2), (p1, p2) = np.split(symbols, 2, axis=1), precoders.T[:, :, None]
    antennas = link.channel_model.compute_gains(state_of(2, antennas=np.arange(3))).T
    slot1, slot2 = (
        combiner[:, None] * (weights.conj() @ antennas @ sent)
        for sent in (p1 * x1 + p2 * x2.conj(), p2 * x1.conj() - p1 * x2)
    )
    received = np.concatenate([slot1[0] + slot2[1].conj(), slot1[1].conj() - slot2[0]])[:symbol_count]
    np.testing.assert_allclose(reception.values, np.concatenate([received.real, received.imag])[:length], atol=1e-6)
    assert reception.cost.payload_uses == symbols.shape[1]
    np.testing.assert_allclose(reception.gains[0], (weights.conj() @ antennas).T, atol=1e-6)


@pytest.mark.parametrize(
    ("states", "weights", "second", "message"),
    [
        ([0, 0], 2 * np.eye(2), [1], "unit norm"),
        ([0, 0], np.eye(2)[[0, 0]], [1], "orthogonal"),
        ([0, 1], np.eye(2), [1], "same state"),
        ([0, 0], np.eye(2), [0, 1], "must follow a first"),
        ([0, 0], np.eye(2), [2], "must follow a first"),
        ([0, 0], np.eye(3), [1], "must have the shape"),
        (state_of(0, np.arange(2)), np.eye(2), [], "no state"),
    ],
)
def test_unrealizable_beams_are_rejected(states, weights, second, message):
    beams, rows = Beams(weights, np.array(second, dtype=int)), Dense(np.ones((1, 4)), np.arange(1))
    with pytest.raises(AirsumError, match=message):
        ValidatingLink(create_link(antennas=2)).send(
            Burst("iq", rows, states, np.ones((1, 2)), np.ones(2), beams=beams)
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"carriers_hz": [915e6, 915e6]}, "carriers_hz: a carrier is listed twice"),
        ({"carriers_hz": [915, 925]}, "give carriers in hertz"),
        ({"antennas": 0}, "antennas"),
        ({"devices": 10_000, "antennas": 8}, "the limit is 40,000"),
        ({"interferers": [{"carrier_hz": 1e9}]}, "is not in carriers_hz"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        create_link(**settings)
