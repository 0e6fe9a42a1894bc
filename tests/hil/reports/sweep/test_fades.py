"""The figures and tables against the weakest device's fade depth, from runs with known values."""

import pytest

from hil.reports.sweep.report import build_sweep_page
from hil.reports.sweep.summary import summarize_sweep
from tests.synthetic_sweeps import create_synthetic_sweep

SWEEP = {
    "task": "sum",
    "bench": {"backend": "symbol", "devices": 2},
    "seeds": [4, 0, 2, 1],
    "grid": {"case": [{"label": "control"}, {"label": "mirrors"}]},
}
DEPTH_DB_BY_SEED = {4: 20.0, 0: 2.0, 2: 30.0, 1: 12.0}


def create_rounds(labels, seed):
    """Device `seed % 2` is the weakest. The control has one state, and so no depth. One run with mirrors failed."""
    is_control, depth_db = labels["case"] == "control", DEPTH_DB_BY_SEED[seed]
    if seed == 1 and is_control:
        return "injected failure"
    step = -1 if seed % 2 else 1
    return {
        "nmse_db": [-30 + depth_db * is_control],
        "mse": [0.1],
        "air_time_s": [1.0 if is_control else 3.0],
        "reference_gain_db": [[-depth_db, 0.0][::step]],
        "fade_depth_db": [[None, None] if is_control else [depth_db, 40.0][::step]],
        "true_arriving_weight": [[0.25 if is_control else 1.0, 0.9][::step]],
    }


@pytest.fixture(scope="module")
def sweep_directory(tmp_path_factory):
    return create_synthetic_sweep(tmp_path_factory.mktemp("fades"), SWEEP, create_rounds)


@pytest.fixture(scope="module")
def report(sweep_directory):
    return build_sweep_page([sweep_directory])


def test_the_terminal_shows_the_paired_difference(sweep_directory):
    *_, heading, line = summarize_sweep(sweep_directory)
    assert heading.startswith("NMSE (dB) minus that of control")
    assert line.startswith("  mirrors: -17 +- ")


def test_each_marker_is_a_seed_at_the_depth_of_its_weakest_device(report):
    lines = {figure.file_stem: figure.axes[0].lines for figure in report[0].figures}
    control_nmse, _ = lines["nmse-against-fade-depth"]
    assert control_nmse.get_xdata().tolist() == [2, 12, 30, 20]
    assert control_nmse.get_ydata().tolist() == pytest.approx([-28, float("nan"), 0, -10], nan_ok=True)
    assert lines["weakest-device-weight-against-fade-depth"][1].get_ydata().tolist() == [1] * 4
    assert lines["air-time-against-fade-depth"][1].get_ydata().tolist() == [3] * 4


def test_differences_use_only_the_seeds_that_both_lines_finished(report):
    columns = {table.heading: table.columns for table in report[1]}
    assert columns["Paired differences"]["Seeds"] == ["3", "4"]
    assert columns["Paired differences"]["Paired NMSE difference (dB)"][1].mean == pytest.approx(-52 / 3)
    assert columns["Paired differences"]["Paired weight difference"][1].mean == pytest.approx(0.75)
    assert columns["Paired differences in deep fades"]["Paired NMSE difference (dB)"][1].mean == pytest.approx(-25)
