"""The channel model against textbook statistics."""

import numpy as np
import pytest
from scipy import special, stats

from hil.channel.independence.samples import compute_correlation, compute_covariance, get_pair_values
from hil.errors import InputError
from hil.settings import Source, parse_settings
from sim_backend.channel import ChannelModel, ChannelSettings

DEVICE_COUNT = 10_000


def create_channel_model(seed=0, placement=0, **settings):
    return ChannelModel(
        parse_settings(ChannelSettings, {"devices": DEVICE_COUNT, **settings}, Source.from_python()), seed, placement
    )


def compute_similarity(first, second):
    return abs(np.vdot(first, second)) / np.linalg.norm(first) / np.linalg.norm(second)


def test_gains_are_circular_rayleigh_and_independent_between_states():
    gains = create_channel_model(mirrors={"count": 9}).compute_gains(np.array([0, 1, 256, 257]))
    assert stats.kstest(np.abs(gains.ravel()) ** 2, "expon").pvalue > 0.01
    assert stats.kstest(np.angle(gains.ravel()), "uniform", (-np.pi, 2 * np.pi)).pvalue > 0.01
    assert get_pair_values(compute_correlation(compute_covariance(gains))).max() < 0.03


@pytest.mark.parametrize("factor", [1.0, 10.0])
def test_rician_gains_have_rice_magnitudes_and_a_direct_path_common_to_all_states(factor):
    gains = create_channel_model(mirrors={"count": 1}, rician_factor=factor).compute_gains(np.arange(2))
    rice = stats.rice(np.sqrt(2 * factor), scale=np.sqrt(0.5 / (1 + factor)))
    assert stats.kstest(np.abs(gains[:, 0]), rice.cdf).pvalue > 0.01
    assert compute_similarity(*gains.T) == pytest.approx(factor / (1 + factor), abs=0.02)


def test_path_loss_follows_the_exponent():
    channel_model = create_channel_model(devices=3, mirrors={"count": 12}, distances_m=[1, 2, 10], path_loss_exponent=4)
    assert channel_model.mean_power_gains == pytest.approx([1, 1 / 16, 1e-4])
    assert np.mean(np.abs(channel_model.compute_gains(np.arange(4096))) ** 2, axis=1) == pytest.approx(
        channel_model.mean_power_gains, rel=0.05
    )


def test_static_gains_are_constant_and_per_round_gains_are_independent():
    static, per_round, state = create_channel_model(), create_channel_model(fading="per_round"), np.array([0])
    assert np.array_equal(static.compute_gains(state, 1), static.compute_gains(state, 50))
    assert compute_similarity(per_round.compute_gains(state, 1), per_round.compute_gains(state, 2)) < 0.03


@pytest.mark.parametrize("lag_rounds", [1, 10, 20, 50])
def test_slow_fading_follows_clarkes_model(lag_rounds):
    slow, state = create_channel_model(fading="slow", coherence_rounds=20), np.array([0])
    expected = abs(special.j0(1.5211 * lag_rounds / 20))
    assert compute_similarity(slow.compute_gains(state, 7), slow.compute_gains(state, 7 + lag_rounds)) == pytest.approx(
        expected, abs=0.03
    )
    assert np.mean(np.abs(slow.compute_gains(state, lag_rounds)) ** 2) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("model", ["independent", "coupled"])
@pytest.mark.parametrize("fading", ["static", "per_round", "slow"])
def test_gain_does_not_depend_on_earlier_calls_or_other_requested_states(model, fading):
    settings = {"devices": 3, "mirrors": {"count": 10, "model": model}, "fading": fading}
    used_model = create_channel_model(**settings)
    used_model.compute_gains(np.array([5]), 1)
    assert used_model.compute_gains(np.array([700, 3, 700]), 9)[:, 2] == pytest.approx(
        create_channel_model(**settings).compute_gains(np.array([700]), 9)[:, 0]
    )


def test_different_seeds_and_placements_are_independent():
    first, state = create_channel_model().compute_gains(np.array([0])), np.array([0])
    assert compute_similarity(first, create_channel_model(seed=1).compute_gains(state)) < 0.03
    assert compute_similarity(first, create_channel_model(placement=1).compute_gains(state)) < 0.03


@pytest.mark.parametrize("model", ["independent", "coupled"])
@pytest.mark.parametrize(
    ("fault", "expected_masks"),
    [
        ({"dead": [1]}, [0, 1, 0, 1, 4, 5, 4, 5]),
        ({"shorted": [[0, 2]]}, [0, 5, 2, 7, 5, 5, 7, 7]),
        ({"shorted": [[0, 1], [1, 2]]}, [0, 7, 7, 7, 7, 7, 7, 7]),
        ({"shorted": [[0, 1]], "dead": [0]}, [0, 2, 2, 2, 4, 6, 6, 6]),
    ],
)
def test_faulty_mirrors_give_the_gains_of_their_actual_masks(model, fault, expected_masks):
    healthy_mirrors = {"count": 3, "model": model}
    faulty = create_channel_model(devices=2, mirrors=healthy_mirrors | fault).compute_gains(np.arange(8))
    assert faulty == pytest.approx(
        create_channel_model(devices=2, mirrors=healthy_mirrors).compute_gains(np.array(expected_masks))
    )


def test_inert_mirrors_give_the_same_gain_in_every_state():
    gains = create_channel_model(devices=2, mirrors={"count": 3, "model": "inert"}).compute_gains(np.arange(8))
    assert (gains == gains[:, :1]).all()
    assert gains[0, 0] != gains[1, 0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mirrors": {"count": 3, "dead": [3]}}, "mirrors: there is no mirror 3"),
        ({"mirrors": {"count": 3, "shorted": [[1, 1]]}}, "two different mirrors"),
        ({"mirrors": {"count": 3, "radius_wavelengths": 164}}, "mirrors.radius_wavelengths: .* equal to 5"),
        ({"distances_m": [1, 2]}, "2 distances for 10000 devices"),
        ({"survey_placements": 3}, "there is no survey"),
    ],
)
def test_invalid_settings_are_rejected_with_their_key(settings, message):
    with pytest.raises(InputError, match=message):
        create_channel_model(**settings)
