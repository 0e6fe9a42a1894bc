"""Distances, path loss and shadowing against hand calculations, on both simulated benches."""

import numpy as np
import pytest
from scipy import stats

from hil.bench.settings import parse_bench
from hil.errors import InputError
from hil.settings import Source
from sim_backend.channel import ChannelModel

CELL = {"cell": {"radius_m": 500, "min_distance_m": 35}, "path_loss_exponent": 3.76, "reference_loss_db": 15.3}


def create_bench(**settings):
    return parse_bench({"backend": "symbol", "devices": 10_000, **settings}, Source.from_python())


def compute_loss_db(channel_model):
    return -10 * np.log10(channel_model.mean_power_gains)


def test_sounding_measures_the_urban_macro_path_loss():
    """128.1 + 37.6 log10(km) is 15.3 dB at 1 m, 90.5 dB at 100 m and 128.1 dB at 1 km."""
    settings = CELL | {"cell": None, "devices": 3, "distances_m": [1, 100, 1000], "mirrors": {"count": 12}}
    with create_bench(**settings, noise_power=1e-18).open(0) as link:
        measured = np.mean(np.abs(link.sound(np.arange(4096), 1).gains) ** 2, axis=1)
    assert -10 * np.log10(measured) == pytest.approx([15.3, 90.5, 128.1], abs=0.2)


def test_devices_without_distances_are_at_one_metre():
    assert compute_loss_db(ChannelModel(create_bench(devices=2, reference_loss_db=30), 0)) == pytest.approx([30, 30])


def test_devices_are_uniform_over_the_cell_area():
    channel_model = ChannelModel(create_bench(**CELL), 0)
    assert 35 <= channel_model.distances_m.min() < channel_model.distances_m.max() <= 500
    assert (
        stats.kstest(channel_model.distances_m, lambda radius_m: (radius_m**2 - 35**2) / (500**2 - 35**2)).pvalue > 0.01
    )
    assert compute_loss_db(channel_model) == pytest.approx(128.1 + 37.6 * np.log10(channel_model.distances_m / 1000))


def test_shadowing_is_normal_in_db_and_independent_of_distance():
    unshadowed, shadowed = ChannelModel(create_bench(**CELL), 0), ChannelModel(create_bench(**CELL, shadowing_db=8), 0)
    shadowing_db = compute_loss_db(shadowed) - compute_loss_db(unshadowed)
    assert stats.kstest(shadowing_db, stats.norm(0, 8).cdf).pvalue > 0.01
    assert abs(np.corrcoef(shadowing_db, unshadowed.distances_m)[0, 1]) < 0.03
    state = np.array([0])
    assert shadowed.compute_gains(state)[:, 0] / unshadowed.compute_gains(state)[:, 0] == pytest.approx(
        10 ** (-shadowing_db / 20)
    )


def test_path_loss_depends_only_on_the_seed():
    small_bench, large_bench = (create_bench(**CELL, shadowing_db=8, devices=device_count) for device_count in (5, 9))
    expected_db = compute_loss_db(ChannelModel(small_bench, 1))
    assert compute_loss_db(ChannelModel(large_bench, 1, placement=3, path_index=2))[:5] == pytest.approx(expected_db)
    assert np.abs(compute_loss_db(ChannelModel(small_bench, 2)) - expected_db).min() > 0.01


def test_every_path_of_the_waveform_bench_has_its_transmitters_loss():
    settings = CELL | {"shadowing_db": 8, "mirrors": {"count": 8}}
    expected = ChannelModel(create_bench(**settings, devices=4), 5).mean_power_gains
    with create_bench(**settings, backend="waveform", carrier_hz=915e6, devices=20, transmitters=4).open(5) as rig:
        paths = np.array([rig.air.paths.compute_gains(state) for state in range(256)])
    assert np.mean(np.sum(np.abs(paths) ** 2, axis=2), axis=0) == pytest.approx(expected / expected.mean(), rel=0.15)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cell": {"radius_m": 10, "min_distance_m": 35}}, "cell: min_distance_m is 35, which is beyond radius_m, 10"),
        ({"cell": {"min_distance_m": 35}}, "cell.radius_m: this key is required"),
        ({"devices": 1, "cell": {"radius_m": 10}, "distances_m": [5]}, "either cell or distances_m"),
        ({"reference_loss_db": -30}, "reference_loss_db: input should be greater than or equal to 0"),
        ({"shadowing_db": -8}, "shadowing_db"),
    ],
)
def test_invalid_settings_are_rejected_with_their_key(settings, message):
    with pytest.raises(InputError, match=message):
        create_bench(**settings)
