"""The report of sweeps."""

import shutil
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from hil.cli.commands.report import command as report
from hil.errors import InputError
from hil.reports.page import use_plot_style
from hil.reports.sweep.budgets import describe_unequal_budgets
from hil.reports.sweep.panels import group_into_panels
from hil.reports.sweep.plots import generate_figures
from hil.reports.sweep.report import build_sweep_page
from hil.reports.sweep.tables import build_panel_tables
from hil.results.sweep.layout import Plot
from hil.results.sweep.reader import open_sweep
from tests.hil.reports.figure_texts import extract_figure_texts
from tests.synthetic_sweeps import create_synthetic_sweep

FIXTURES = Path(__file__).parents[2] / "results"
MARKUP_LABEL = "_<b>$\\bad{$"


def create_training_rounds(labels, seed):
    """Return a run's rounds. Any scheme but `ideal` takes twice the time units, and its accuracy is 0.1 higher."""
    is_slow = labels["scheme"] != "ideal"
    return {
        "accuracy": [0.2 + seed / 10 + is_slow / 10, 0.6 + seed / 10 + is_slow / 10],
        "time_units": [2 + 2 * is_slow, 4 + 4 * is_slow],
        "air_time_s": [1 + 3 * is_slow, 6 + 2 * is_slow],
        "energy": [is_slow * 1.0, is_slow * 2.0],
    }


@pytest.fixture
def sweep_directory(tmp_path):
    settings = {
        "seeds": 3,
        "grid": {"scheme": ["ideal", {"label": MARKUP_LABEL}]},
        "plots": [{"y": "acuracy"}],
        "title": MARKUP_LABEL,
    }
    return create_synthetic_sweep(tmp_path / "study", settings, create_training_rounds)


@pytest.mark.slow
def test_the_page_has_a_pdf_for_each_cost_and_escapes_user_text(sweep_directory):
    report([sweep_directory])
    page = (sweep_directory / "report.html").read_text()
    assert "Simulated on the symbol bench" in page
    assert "<b>" not in page
    assert "did you mean accuracy?" in page
    pdfs = {path.stem: path.read_bytes() for path in (sweep_directory / "figures").iterdir()}
    assert set(pdfs) == {f"test-accuracy-against-{cost}" for cost in ("round", "time-units", "air-time", "energy")}
    assert all(pdf.startswith(b"%PDF") and b"Type3" not in pdf for pdf in pdfs.values())


def test_lines_are_means_with_student_t_confidence_bands(sweep_directory):
    with open_sweep(sweep_directory) as stored_sweep:
        [by_time], [by_energy] = (
            generate_figures(Plot(y="accuracy", x=x), stored_sweep.points) for x in ("time_units", "energy")
        )
    np.testing.assert_allclose(by_time.axes[0].lines[1].get_xydata(), [[4, 40], [8, 80]])
    band = by_time.axes[0].collections[1].get_paths()[0].vertices
    assert band[:, 1].max() == pytest.approx(80 + 4.303 * 10 / 3**0.5, abs=0.01)
    assert len(by_energy.axes[0].lines) == 1


def test_figures_are_one_column_wide_with_consistent_line_styles(sweep_directory):
    def get_line_style(line):
        return line.get_color(), line.get_linestyle(), line.get_marker()

    with open_sweep(sweep_directory) as stored_sweep, use_plot_style():
        [by_time], [by_energy] = (
            generate_figures(Plot(y="accuracy", x=x), stored_sweep.points) for x in ("time_units", "energy")
        )
    first_style, second_style = map(get_line_style, by_time.axes[0].lines)
    assert all(
        first_option != second_option for first_option, second_option in zip(first_style, second_style, strict=True)
    )
    assert get_line_style(by_energy.axes[0].lines[0]) == second_style  # Though the ideal scheme is absent.
    assert by_time.get_figwidth() == 3.5
    assert by_time.axes[0].get_ylim()[1] <= 101 < by_time.axes[0].dataLim.y1
    assert "Means of 3 seeds" in by_time.get_label()
    assert not by_time.texts


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Glyph .* missing")  # In the PDF, on a machine with no Chinese font.
def test_legend_and_tick_labels_are_verbatim_regardless_of_matplotlibrc(tmp_path):
    labels = ["_<b>$x^{$", "Зеркало η 5%", "镜面" * 4, "bell\a"]
    grid = {"bench.max_power": [1, 2], "case": [{"label": label} for label in labels]}
    create_synthetic_sweep(
        tmp_path, {"task": "sum", "grid": grid, "plots": [{"y": "mse", "x": "case"}]}, lambda *_: {"mse": [1]}
    )
    with matplotlib.rc_context({"text.usetex": True}):
        report([tmp_path])
    texts = "".join(extract_figure_texts((tmp_path / "report.html").read_text())).replace(" ", "")
    assert all(texts.count(label.strip("\a").replace(" ", "")) == 2 for label in labels)


@pytest.mark.slow
@pytest.mark.parametrize("label", ["m{}", "method {}, " + "long " * 18, "{}" + "镜面" * 6, "{}" + "镜面" * 30])
@pytest.mark.filterwarnings("ignore:Glyph .* missing")
def test_the_legend_stays_inside_the_figure_and_clear_of_the_plot(tmp_path, label):
    grid = {"case": [{"label": label.format(number)} for number in range(7)]}
    with (
        open_sweep(create_synthetic_sweep(tmp_path, {"grid": grid}, lambda *_: {"mse": [1, 2]})) as stored_sweep,
        use_plot_style(),
    ):
        [figure] = generate_figures(Plot(y="mse"), stored_sweep.points)
        figure.draw_without_rendering()
        legend = figure.legends[0].get_window_extent()
        assert 0 <= legend.x0 < legend.x1 <= figure.bbox.x1
        assert legend.y1 <= figure.axes[0].get_tightbbox().y0


def test_the_tables_compare_at_equal_air_time_and_give_the_cost_of_an_accuracy(sweep_directory):
    with open_sweep(sweep_directory) as stored_sweep:
        air_time_table, cost_table, _ = build_panel_tables(group_into_panels(stored_sweep.points)[0], 0.65)
    header, first_row, second_row = air_time_table.to_section().table
    assert header[1] == "Test accuracy (%) at 6\N{NO-BREAK SPACE}s"
    assert [row[1].split() for row in (first_row, second_row)] == [["70", "±", "25"], ["60", "±", "25"]]
    assert second_row[2] == "-10"
    header, first_row, second_row = cost_table.to_section().table
    assert header[1:4] == ["Runs that reach 65%", "Rounds", "Air time (s)"]
    assert (first_row[1:3], second_row[1:]) == (["2 of 3", "not all reach it"], ["3 of 3", "2", "8", "2"])


@pytest.mark.slow
def test_the_tables_are_saved_for_spreadsheets_and_latex_with_labels_as_text(tmp_path):
    grid = {"scheme": ["ideal", {"label": "=_50% & \\bad{$"}]}
    report(
        [create_synthetic_sweep(tmp_path, {"seeds": 3, "grid": grid, "target_accuracy": 0.5}, create_training_rounds)]
    )
    table = pd.read_csv(tmp_path / "tables" / "at-equal-air-time.csv")
    assert table["Line"].tolist() == ["ideal", "'=_50% & \\bad{$"]
    assert table.iloc[0, 1:3].tolist() == pytest.approx([70, 4.303 * 10 / 3**0.5], abs=0.01)
    latex = (tmp_path / "tables" / "at-equal-air-time.tex").read_text()
    assert r"=\_50\% \& \textbackslash{}bad\{\$ & $60 \pm 25$ & $-10$ \\" in latex
    assert "reach 50%" in (tmp_path / "tables" / "cost-of-an-accuracy.csv").read_text()


def test_a_schemes_colour_is_independent_of_its_grid_index(tmp_path):
    colours = []
    for name, schemes in (("a", ["mirror", "ideal"]), ("b", ["tdma", "ideal", "mirror"])):
        with open_sweep(
            create_synthetic_sweep(tmp_path / name, {"grid": {"scheme": schemes}}, create_training_rounds)
        ) as stored_sweep:
            [figure] = generate_figures(Plot(y="accuracy"), stored_sweep.points)
        colours.append({scheme: line.get_color() for scheme, line in zip(schemes, figure.axes[0].lines, strict=True)})
    assert colours[0].items() < colours[1].items()
    assert len(set(colours[1].values())) == 3


def test_perfect_csi_is_declared_in_a_banner(tmp_path):
    create_synthetic_sweep(
        tmp_path, {"task": "sum", "set": {"bench.channel_knowledge": "perfect"}}, lambda *_: {"mse": [1]}
    )
    assert "With known gains" in build_sweep_page([tmp_path])[0].render_html().partition("<h2>")[0]


def test_a_plot_against_a_grid_key_has_a_line_for_each_device(tmp_path):
    settings = {"bench": {"backend": "symbol", "devices": 2}, "grid": {"bench.max_power": [100, 1]}}
    create_synthetic_sweep(
        tmp_path, settings, lambda labels, _: {"raw_ber": [[1, 2 / labels["bench.max_power"]], [3, 0]]}
    )
    with open_sweep(tmp_path) as stored_sweep:
        [figure] = generate_figures(Plot(y="raw_ber", x="bench.max_power", show="each_device"), stored_sweep.points)
    assert [line.get_xydata().tolist() for line in figure.axes[0].lines] == [[[1, 2], [100, 2]], [[1, 1], [100, 0.01]]]
    assert figure.axes[0].get_xscale() == figure.axes[0].get_yscale() == "log"


@pytest.mark.parametrize(
    ("other_case", "expected_warning"),
    [
        ({"scheme": "ideal", "bench.max_power": 1}, None),
        ({"scheme": "orthogonal"}, None),
        ({"scheme": {"kind": "noma", "total_power": 400}}, None),
        ({"scheme": "noma"}, "20 shared by the 20 devices that send at once: other"),
        ({"scheme": {"kind": "orthogonal", "total_power": 5}}, "5 for each device: other"),
        ({"bench.max_power": 40}, "40 for each device: other"),
    ],
)
def test_unequal_power_budgets_are_flagged(tmp_path, other_case, expected_warning):
    create_synthetic_sweep(tmp_path, {"grid": {"case": [{}, other_case]}}, lambda *_: {"mse": [1]})
    with open_sweep(tmp_path) as stored_sweep:
        text = describe_unequal_budgets(dict(zip(("mirror", "other"), stored_sweep.points, strict=True)))
    assert expected_warning in text if expected_warning else not text


@pytest.mark.slow
def test_one_page_combines_sweeps_of_both_tasks_and_runs(sweep_directory, tmp_path):
    copied_directory = shutil.copytree(sweep_directory, tmp_path / "twin")
    report(
        [sweep_directory, copied_directory, FIXTURES / "sweep-format-1", FIXTURES / "run-format-1"],
        tmp_path / "all.html",
    )
    page = (tmp_path / "all.html").read_text()
    assert all(
        expected in page for expected in ("study, ideal", "twin, ideal", "MSE minus the first row", "run-format-1")
    )
    assert (tmp_path / "all-figures").is_dir()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tables/result.tex", "tables/result.csv", "figures/test-accuracy-against-round.pdf"])
def test_a_users_own_file_beside_the_page_is_not_replaced(sweep_directory, name):
    (user_file := sweep_directory / name).parent.mkdir()
    user_file.write_text("written by hand")
    with pytest.raises(InputError, match="left as it is"):
        report([sweep_directory])
    assert user_file.read_text() == "written by hand"


@pytest.mark.slow
def test_a_figure_that_the_user_drew_with_matplotlib_is_not_replaced(sweep_directory):
    (user_file := sweep_directory / "figures" / "test-accuracy-against-round.pdf").parent.mkdir()
    Figure().savefig(user_file)
    with pytest.raises(InputError, match="left as it is"):
        report([sweep_directory])


@pytest.mark.parametrize(
    ("powers", "expected_labels"),
    [
        ([0.1 + 0.2, 10**-1.5, 1234.5678], ["0.3", "0.03162", "1234.5678"]),
        ([0.1 + 0.2, 0.3], ["0.30000000000000004", "0.3"]),
    ],
)
def test_computed_numbers_are_rounded_in_legends_while_they_stay_distinct(tmp_path, powers, expected_labels):
    output_directory = create_synthetic_sweep(
        tmp_path / "study", {"grid": {"bench.max_power": powers}}, lambda *_: {"accuracy": [0.5]}
    )
    with open_sweep(output_directory) as stored_sweep:
        [panel] = group_into_panels(stored_sweep.points)
    assert list(panel.lines) == [f"power budget = {number}" for number in expected_labels]
