"""The overview and the figures on the page of a run or of a comparison."""

import itertools
import re

import numpy as np
import pytest

from hil.reports.page import use_plot_style
from hil.reports.run.channel_plots import plot_channel
from hil.reports.run.legend_labels import label_runs
from hil.reports.run.overview import NO_PROBLEMS, build_overview
from hil.reports.run.report import build_run_page
from hil.results.runs import Run

POWER_UNITS = "power units \N{MULTIPLICATION SIGN} s"
WEAK_WEIGHTS = [0.46, 0.32, *[1.1] * 18]


def make_run(scheme=None, *, round_energy=1.0, values=None, experiment=None, **summary):
    """Return a run of three rounds and 20 devices. Every round has `values`."""
    scheme = scheme or {"kind": "mirror", "objective": "learning"}
    records = [
        {"round": index, "accuracy": 0.3 * index, "loss": 1 / index, "energy": round_energy * index, "participants": 20}
        | {"time_units": 1.5 * index, "channel_uses": 100 * index, "air_time_s": 0.5 * index}
        | (values or {})
        for index in (1, 2, 3)
    ]
    defaults = {
        "trainer": None,
        "status": "finished",
        "level": "symbol",
        "scheme": scheme["kind"],
        "devices": 20,
        "transmitters": 20,
    }
    defaults |= {"bench": {"backend": "symbol"}, "link": {}, "versions": {}}
    return Run.from_records(defaults | {"experiment": {"scheme": scheme, **(experiment or {})}} | summary, records, {})


def test_a_private_run_states_its_epsilon_and_marks_the_values_of_a_simulation():
    privacy = {"epsilon": 2.0, "is_budget_exhausted": True, "privacy_noise": "receiver"}
    run = make_run(
        values={"nmse_db": 20}, experiment={"privacy": {"delta": 1e-5}}, simulation_only=["nmse_db", "mse"], **privacy
    )
    assert build_overview(run).notes == [
        "Privacy: epsilon 2 at delta 1e-05, from the receiver's noise. The budget is exhausted. "
        "The guarantee excludes these simulation-only metrics: nmse_db."
    ]


def test_a_run_without_problems_starts_with_its_result_cost_and_nmse_explanation():
    run = make_run(values={"nmse_db": 20, "arriving_weight": WEAK_WEIGHTS, "participants": 18}, power_in_watts=True)
    result, cost, status, weak_devices, nmse = build_run_page([run]).sections[0].items
    assert result == "Test accuracy 90.0% after 3 rounds (simulated, symbol bench)."
    assert cost == "Cost: 1.5 s of air time, and 3 J of transmit energy for 20 devices."
    assert status == NO_PROBLEMS
    assert weak_devices.startswith("2 of 20 devices")
    assert re.search(r"\+20.0 dB.* training averages", nmse)


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (make_run(values={"arriving_weight": [0, *[1] * 19]}), "Missing: device 0"),
        (make_run(values={"participants": 10}), "In 3 of 3 rounds, up to 10 of 20 devices"),
        (make_run(values={"fault": "a slip", "skipped": 1}), "Faults spoiled 3 of 3 rounds"),
        (make_run(status="diverged", reason="training diverged in round 4"), "training diverged in round 4"),
        (make_run(status="running"), "has not ended"),
        (make_run(initial_loss=0.2), "did not lower the test loss"),
        (make_run(final_loss=2.0), "fell to 0.3333, and then rose to 2"),
        (
            make_run(
                values={
                    "arriving_weight": [1] * 20,
                    "true_arriving_weight": [1, -3.5, 9, *[1] * 17],
                    "true_arriving_weight_error": [0.1, 0.1, 5, *[0.1] * 17],
                }
            ),
            "1 of 20 devices.* Device 1 arrived with -3.50",
        ),
    ],
)
def test_each_problem_is_reported(run, expected):
    assert re.search(expected, *build_overview(run).problems)


def test_true_weights_are_compared_with_the_estimates_of_the_same_rounds():
    run = make_run(values={"arriving_weight": [2] * 20})
    records = run.rounds
    records[-1] |= {"arriving_weight": [0.8] * 20, "true_arriving_weight": [0.8] * 20}
    records[-1] |= {"true_arriving_weight_error": [0.01] * 20}
    assert not build_overview(Run.from_records(run.summary, records, {})).problems


def test_a_diverged_run_shows_no_score_as_its_result():
    diverged = make_run(status="diverged", reason="training diverged")
    assert build_overview(diverged).result.startswith("No result: training diverged after 3 rounds")
    assert build_run_page([make_run(), diverged]).sections[0].table[2][1:3] == ["diverged", "3 (diverged)"]


def test_the_overview_records_a_resume_from_an_earlier_release():
    run = make_run(changes=[{"after_round": 2, "key": "format_version", "old": 2, "new": 3}])
    assert re.search("rounds up to 2 .* earlier release.* corrected behaviour", *build_overview(run).notes)


def test_joules_and_power_units_share_no_axis():
    page = build_run_page([make_run(round_energy=0.001, power_in_watts=True), make_run()])
    figures = [figure for figure in page.figures if "energy" in figure.file_stem]
    assert len({figure.file_stem for figure in figures}) == 4
    for axes in (figure.axes[0] for figure in figures):
        [line] = axes.lines
        is_in_joules = "Energy (J)" in (axes.get_xlabel(), axes.get_ylabel())
        assert (line.get_xydata()[-1] == 0.003).any() == is_in_joules
    assert [row[-2] for row in page.sections[0].table] == ["Energy", "0.003 J", f"3 {POWER_UNITS}"]


@pytest.mark.slow
@pytest.mark.parametrize(("low", "high"), [(3e-5, 6e-5), (4e-4, 5e-4), (2e-3, 4e-3), (2, 70), (3e4, 3.2e4), (1e6, 1e9)])
def test_tick_labels_do_not_overlap(low, high):
    runs = [make_run(round_energy=low), make_run(round_energy=high), make_run({"kind": "ideal"}, round_energy=0)]
    [figure] = (figure for figure in build_run_page(runs).figures if figure.file_stem == "test-accuracy-against-energy")
    with use_plot_style():
        figure.draw_without_rendering()
    axes = figure.axes[0]
    x_min, x_max = axes.get_xlim()
    labels = [label for label in axes.get_xticklabels(which="both") if label.get_text()]
    boxes = [label.get_window_extent() for label in labels if x_min <= label.get_position()[0] <= x_max]
    assert len(boxes) >= 2
    assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))


def test_legends_name_the_differing_settings():
    mirror, inversion = {"kind": "mirror", "states": "best"}, {"kind": "truncated_inversion", "states": "random"}
    assert label_runs({"a": make_run(mirror), "b": make_run(inversion), "ideal": make_run({"kind": "ideal"})}) == {
        "a": "mirror (a)",
        "b": "truncated inversion (b)",
        "ideal": "ideal",
    }
    runs = {name: make_run(experiment={"training": {"learning_rate": rate}}) for name, rate in (("a", 0.1), ("b", 1))}
    assert list(label_runs(runs).values()) == ["learning rate = 0.1 (a)", "learning rate = 1 (b)"]


def test_both_plots_give_a_state_in_use_the_same_gain():
    candidates = {"states": [3, 7], "weakest_db": [-140, -133.3], "median_db": [-120] * 2, "strongest_db": [-99] * 2}
    snapshot = {"candidates": candidates, "states": [7], "gains_db": [[-136.1], [None], [-100.0]]}
    by_state, by_device = (figure.axes[0] for figure in plot_channel(snapshot))
    assert by_state.lines[-1].get_xydata().tolist() == [[7, np.nanmin(by_device.lines[0].get_ydata())]]
