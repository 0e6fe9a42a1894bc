"""A sweep's stored files, read back with xarray and pandas, and the statistics computed from them."""

import shutil
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.stats
import xarray
from hypothesis import given
from hypothesis import strategies as st

from hil.errors import InputError
from hil.metrics import ENERGY_UNIT
from hil.results.sweep import export, reader, statistics
from hil.results.sweep.reader import open_sweep
from tests.synthetic_sweeps import create_synthetic_sweep

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "sweep-format-1"
THREE_DEVICE_SETTINGS = {"bench": {"backend": "symbol", "devices": 3}}
NAN = np.nan


def test_every_value_type_is_exported_to_netcdf_and_csv(tmp_path):
    def create_rounds(labels, seed):
        if labels["time_units"] == 2:
            return "run failed" if seed == 7 else {"time_units": [9.0]}
        return {
            "time_units": [0.5, 1.0],
            "senders": [[0, 2], [1, 2]],
            "power": [[10, 12], [None, 22]],
            "states": [[4, 5], [6]],
            "note": ["=1+1", {"a": None}],
            "seed": [True, None],
        }

    create_synthetic_sweep(
        tmp_path, THREE_DEVICE_SETTINGS | {"seeds": [7, 3], "grid": {"time_units": [1, 2]}}, create_rounds
    )
    dataset = xarray.load_dataset(tmp_path / "results.nc")
    assert dataset.power.dims == ("time_units.limit", "seed", "round", "device")
    np.testing.assert_array_equal(dataset.time_units.sel(seed=3), [[0.5, 1], [9, NAN]])
    np.testing.assert_array_equal(dataset.power[0, 0], [[10, NAN, 12], [NAN, NAN, 22]])
    np.testing.assert_array_equal(dataset.states[0, 0], [[4, 5], [6, NAN]])
    np.testing.assert_array_equal(dataset["metric.seed"][0, 0], [1, NAN])
    assert dataset.note[0, 0].values.tolist() == ["=1+1", '{"a": null}']
    assert dataset.status.values.tolist() == [[1, 1], [2, 1]]
    assert dataset.error.values.tolist() == [["", ""], ["run failed", ""]]

    table = pd.read_csv(tmp_path / "results.csv")
    assert table[["time_units.limit", "seed", "round"]].values.tolist() == [
        [1, 7, 1],
        [1, 7, 2],
        [1, 3, 1],
        [1, 3, 2],
        [2, 3, 1],
    ]
    np.testing.assert_array_equal(table["power[2]"], [12, 22, 12, 22, NAN])
    assert table.note[0] == "'=1+1"


def test_each_point_keeps_its_own_unit(tmp_path):
    def create_rounds(labels, _):
        return {"energy": [1.0], "power_in_watts": [labels["rounds"] == 1]}

    with open_sweep(
        create_synthetic_sweep(tmp_path, THREE_DEVICE_SETTINGS | {"grid": {"rounds": [1, 2]}}, create_rounds)
    ) as stored_sweep:
        assert [point.get_metric("energy").unit for point in stored_sweep.points] == ["J", ENERGY_UNIT]


def test_statistics_exclude_failed_runs_and_rounds_missing_from_any_run(tmp_path, monkeypatch):
    for module in (export, reader):
        monkeypatch.setattr(module, "BLOCK_VALUE_COUNT", 20)

    def create_rounds(labels, seed):
        if (labels["rounds"], seed) == (2, 1):
            return "failed"
        length, base = 3 + seed % 2, 10 * labels["rounds"] + seed
        accuracy = [base, None, base + 4, base + 6][:length]
        return {"accuracy": accuracy, "time_units": [2, 4, 6, 8][:length], "cost": [[1, 2, seed]] * length}

    with open_sweep(
        create_synthetic_sweep(
            tmp_path, THREE_DEVICE_SETTINGS | {"seeds": 7, "grid": {"rounds": [1, 2]}}, create_rounds
        )
    ) as stored_sweep:
        first_point, second_point = stored_sweep.points
        np.testing.assert_allclose(statistics.estimate_round_means(first_point, "accuracy").mean, [13, NAN, 17, NAN])
        np.testing.assert_allclose(statistics.estimate_round_means(first_point, "cost", "total").mean, [6, 12, 18, NAN])
        assert statistics.summarize_runs(second_point, "accuracy").tolist() == [24, 26, 29, 28, 31, 30]
        assert (
            statistics.summarize_runs(second_point, "cost", 2).tolist()
            == second_point.seeds.tolist()
            == [0, 2, 3, 4, 5, 6]
        )
        first_values, second_values = (
            statistics.interpolate_at_cost(point, "accuracy", "time_units", 5) for point in (first_point, second_point)
        )
        assert first_values.tolist() == list(range(13, 20))
        assert (
            statistics.compute_paired_differences(second_point, second_values, first_point, first_values).tolist()
            == [10] * 6
        )
        assert np.isnan(statistics.interpolate_at_cost(first_point, "accuracy", "time_units", 7)).tolist() == [
            True,
            False,
        ] * 3 + [True]


@given(st.integers(0, 100), st.lists(st.integers(0, 9), min_size=1), st.booleans())
def test_intervals_match_scipy_for_any_block_boundaries(seed, sizes, geometric):
    samples = 1e6 + np.random.default_rng(seed).normal(size=2 + sum(sizes))
    actual = statistics.estimate_mean(np.split(samples, np.cumsum(sizes)), geometric)
    expected_bounds = scipy.stats.ttest_1samp(np.log(samples) if geometric else samples, 0).confidence_interval(0.95)
    assert (actual.low, actual.high) == pytest.approx(
        np.exp(expected_bounds) if geometric else expected_bounds, abs=1e-6
    )


@pytest.mark.slow
def test_peak_memory_does_not_grow_with_the_run_count(tmp_path, monkeypatch):
    for module in (export, reader):
        monkeypatch.setattr(module, "BLOCK_VALUE_COUNT", 2000)

    def measure_peak_bytes(seed_count):
        tracemalloc.start()
        create_synthetic_sweep(
            tmp_path / str(seed_count),
            THREE_DEVICE_SETTINGS | {"seeds": seed_count},
            lambda *_: {"accuracy": [0.5] * 400},
        )
        with open_sweep(tmp_path / str(seed_count)) as stored_sweep:
            statistics.estimate_round_means(stored_sweep.points[0], "accuracy")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    _, small_peak_bytes, large_peak_bytes = map(measure_peak_bytes, (1, 20, 120))
    assert large_peak_bytes - small_peak_bytes < 100 * 400 * 8 / 3


@pytest.mark.parametrize("file_names", [["results.nc"], ["sweep.json", "runs.jsonl"]])
def test_format_1_is_read_from_the_dataset_or_the_journal(tmp_path, file_names):
    for name in file_names:
        shutil.copy(FORMAT_1_DIRECTORY / name, tmp_path)
    with open_sweep(tmp_path) as stored_sweep:
        assert [point.labels for point in stored_sweep.points] == [{"scheme": "ideal"}, {"scheme": "mirror"}]
        assert statistics.summarize_runs(stored_sweep.points[1], "mse") == pytest.approx([0.02847, 0.03532], rel=1e-3)


def test_newer_and_damaged_datasets_are_rejected(tmp_path):
    shutil.copyfile(FORMAT_1_DIRECTORY / "results.nc", tmp_path / "results.nc")
    with h5py.File(tmp_path / "results.nc", "r+") as file:
        file.attrs["format_version"] = 99
    with pytest.raises(InputError, match="upgrade airsum"), open_sweep(tmp_path):
        pass
    (tmp_path / "results.nc").write_bytes(b"half a file")
    with pytest.raises(InputError, match="is damaged"), open_sweep(tmp_path):
        pass
