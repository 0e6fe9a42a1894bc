"""A sweep report's notes on diverged runs, missing values, units and format upgrades."""

import re

import pytest

from hil.reports.sweep.report import build_sweep_page
from hil.reports.sweep.summary import summarize_sweep
from hil.reports.sweep.tables import DIVERGED_HEADING
from hil.results.sweep.export import export_journal
from hil.results.sweep.journal import open_journal
from hil.results.sweep.layout import read_manifest
from tests.synthetic_sweeps import create_synthetic_sweep

pytestmark = pytest.mark.slow

DIVERGED_COUNTS = {0.1: 0, 1: 1, 10: 3}


def create_diverging_rounds(labels, seed):
    if seed < DIVERGED_COUNTS[labels["training.learning_rate"]]:
        return {"accuracy": [0.1], "air_time_s": [1], "energy": [1], "diverged": [1]}
    return {"accuracy": [0.5, 0.8], "air_time_s": [1, 2], "energy": [1, 2]}


@pytest.fixture(scope="module")
def diverging_sweep(tmp_path_factory):
    settings = {"seeds": 3, "grid": {"training.learning_rate": list(DIVERGED_COUNTS)}}
    return create_synthetic_sweep(tmp_path_factory.mktemp("sweep"), settings, create_diverging_rounds)


def test_every_table_counts_diverged_runs_beside_means_that_exclude_them(diverging_sweep):
    page, tables = build_sweep_page([diverging_sweep])
    assert [table.columns[DIVERGED_HEADING] for table in tables] == [["0 of 3", "1 of 3", "3 of 3"]] * 3
    assert [row[3] for row in tables[-1].to_section().table[1:]] == ["80", "80", "all diverged"]
    counts = dict(zip(*page.sections[0].table, strict=True))
    assert (counts["Finished runs"], counts["Diverged"], counts["Not yet run"]) == ("5", "4", "0")


def test_plots_count_diverged_runs_in_the_legend_and_at_each_point(diverging_sweep):
    figures = {figure.file_stem: figure for figure in build_sweep_page([diverging_sweep])[0].figures}
    legend = [text.get_text() for text in figures["test-accuracy-against-round"].legends[0].texts]
    assert [label.partition("\n")[2] for label in legend] == ["", "(1 of 3 diverged)", "(3 of 3 diverged)"]
    annotations = figures["test-accuracy-against-learning-rate"].axes[0].texts
    assert {text.xy[0]: text.get_text().strip() for text in annotations} == {0: "diverged", 1: "1 of 3", 10: "3 of 3"}


def test_the_terminal_counts_diverged_runs_beside_each_mean(diverging_sweep):
    assert list(summarize_sweep(diverging_sweep))[1:] == [
        "  learning rate = 0.1: 80",
        "  learning rate = 1: 80 (1 of 3 diverged)",
        "  learning rate = 10: all diverged (3 of 3 diverged)",
    ]


def test_a_sweep_in_which_every_run_diverged_has_a_report(tmp_path):
    settings = {"seeds": 2, "grid": {"training.learning_rate": [10], "scheme": ["ideal", "mirror"]}}
    page, tables = build_sweep_page([create_synthetic_sweep(tmp_path, settings, create_diverging_rounds)])
    assert "training diverged" in page.render_html()
    assert tables[-1].columns[DIVERGED_HEADING] == ["2 of 2"] * 2


def test_a_line_that_was_scored_too_late_gives_the_reason_and_the_remedy(tmp_path):
    def create_rounds(labels, _):
        return {"accuracy": [None, 0.8], "air_time_s": [4, 8] if labels["scheme"] == "tdma" else [0.5, 1]}

    table, *_ = build_sweep_page(
        [create_synthetic_sweep(tmp_path, {"grid": {"scheme": ["mirror", "tdma"]}}, create_rounds)]
    )[1]
    assert table.to_section().table[2][:2] == ["tdma", "first scored at 8 s"]
    assert re.search(r"of mirror, ended after 1 s .* --set rounds=none --set air_time_s=8\.1 ", *table.warnings)


def test_joules_and_power_units_share_no_axis_and_no_column(tmp_path):
    def create_rounds(labels, _):
        is_in_watts = labels["case"] == "watts"
        return {"accuracy": [0.8], "air_time_s": [1], "energy": [2 + is_in_watts], "power_in_watts": [is_in_watts]}

    grid = {"case": [{"label": "watts"}, {"label": "units"}]}
    page, tables = build_sweep_page([create_synthetic_sweep(tmp_path, {"grid": grid}, create_rounds)])
    energy_axes = [figure.axes[0] for figure in page.figures if "energy" in figure.file_stem]
    actual = {axes.get_xlabel(): [line.get_xdata().tolist() for line in axes.lines] for axes in energy_axes}
    assert actual == {"Energy (J)": [[3]], "Energy (power units \N{MULTIPLICATION SIGN} s)": [[2]]}
    header, *rows = tables[-1].to_section().table
    assert [[row[header.index(heading)] for row in rows] for heading in actual] == [["3", ""], ["", "2"]]
    assert "Unequal power budgets" in tables[0].warnings[0]


def test_the_report_records_a_resume_from_an_earlier_release(tmp_path):
    create_synthetic_sweep(tmp_path, {"task": "sum"}, lambda *_: {"mse": [1]})
    change = {"after_runs": 6, "key": "format_version", "old": 2, "new": 3}
    manifest = read_manifest(tmp_path).model_copy(update={"changes": [change]})
    with open_journal(tmp_path, manifest) as journal:
        export_journal(journal, manifest, tmp_path)
    assert re.search(
        "first 6 runs .* earlier release.* corrected behaviour", build_sweep_page([tmp_path])[0].render_html()
    )
