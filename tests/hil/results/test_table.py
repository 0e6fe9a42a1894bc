"""Metrics have the array layout that they declare, and the same one in runs and in sweeps."""

import numpy as np
import pytest
import xarray
from hypothesis import given
from hypothesis import strategies as st

from hil.experiments.run import run
from hil.experiments.sweep import sweep
from hil.metrics import ENERGY_UNIT, SENDER, Metric
from hil.results.columns import Column
from hil.results.table import RoundTable, collect_declarations

NAN = np.nan
NUMBERS = st.none() | st.integers(-9, 9)
CELLS = st.lists(NUMBERS) | st.lists(st.none() | st.lists(NUMBERS, min_size=1)) | st.lists(NUMBERS | st.just("a"))


def create_table(values, **metadata):
    return RoundTable(
        [{"round": [1, 2]} | values], {"metrics": collect_declarations(values)} | metadata, device_count=3
    )


@given(st.lists(CELLS.filter(len), min_size=1, max_size=4))
def test_a_column_is_independent_of_its_block_boundaries(parts):
    expected = Column.from_cells([cell for part in parts for cell in part])
    assert Column.concatenate(list(map(Column.from_cells, parts))).to_cells() == expected.to_cells()


@pytest.mark.parametrize(
    ("name", "dimension", "expected"),
    [
        (Metric("power", (SENDER,)), "device", [[NAN, 5, 6], [7, 8, 9]]),
        (Metric("masks", ("phase",)), "phase", [[5, 6, NAN], [7, 8, 9]]),
        ("plain", "device", [[NAN, 5, 6], [7, 8, 9]]),
    ],
)
def test_the_declaration_determines_the_dimension_regardless_of_length(name, dimension, expected):
    table = create_table({"senders": [[1, 2], None], name: [[5, 6], [7, 8, 9]]})
    assert table.get_variable(name).dimension == dimension
    np.testing.assert_array_equal(table.to_array(table.get_variable(name)), expected)


def test_a_long_run_with_a_late_metric_keeps_its_order():
    parts = (
        {"round": [round_index]} | ({"late": [[round_index, 0]]} if round_index > 300 else {})
        for round_index in range(1, 1001)
    )
    table = RoundTable(parts, {}, device_count=2)
    assert table.columns["round"].to_cells() == list(range(1, 1001))
    assert table.columns["late"].to_cells() == [None] * 300 + [[round_index, 0] for round_index in range(301, 1001)]


def test_an_undeclared_list_of_another_length_than_the_senders_gets_its_own_dimension():
    table = create_table({"plain": [[1, 2, 3], [4]]})
    assert table.get_variable("plain").dimension == "plain.entry"


@pytest.mark.parametrize(("power_in_watts", "unit"), [(True, "J"), (False, ENERGY_UNIT)])
def test_energy_is_in_joules_where_power_is_in_watts(power_in_watts, unit):
    assert create_table({"energy": [1, 2]}, power_in_watts=power_in_watts).get_metric("energy").unit == unit


def test_run_and_sweep_datasets_are_identical_when_phase_and_sender_counts_are_equal(tmp_path, monkeypatch):
    monkeypatch.setattr("sim_backend.symbol.SymbolBench.self_contained", False)  # The runs then need no worker.
    monkeypatch.setattr("hil.reports.run.report.write_run_report", lambda *_: None)
    monkeypatch.setattr("hil.reports.sweep.write_sweep_report", lambda *_: None)
    experiment = {"rounds": 3, "training": {"devices_per_round": 2}, "scheme": {"phases": 2}}
    bench = {"backend": "symbol", "devices": 4, "mirrors": {"count": 2}}
    run_dataset = run(experiment, bench, tmp_path / "run").load()
    sweep_dataset = sweep({"experiment": experiment, "bench": bench}, tmp_path / "sweep").load()
    sweep_run_dataset = sweep_dataset.sel(seed=0, drop=True).drop_vars(["status", "error"]).drop_attrs(deep=False)
    xarray.testing.assert_identical(run_dataset, sweep_run_dataset)
    assert (run_dataset.states.dims, run_dataset.arriving_weight.dims) == (("round", "phase"), ("round", "device"))
    assert run_dataset.air_time_s.units == "s"
