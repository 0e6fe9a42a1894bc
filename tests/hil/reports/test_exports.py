"""The PDF, CSV and LaTeX files beside a report."""

import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.collections import PathCollection

from hil.cli.commands.report import command as report
from hil.reports.file_names import MAX_STEM_LENGTH, encode_label, join_stem
from hil.reports.line_styles import LineStyle
from hil.reports.paper_figures import Curve, create_paper_figure
from hil.reports.sweep.report import build_sweep_page
from hil.reports.sweep.table_formats import Interval, Table
from tests.synthetic_sweeps import create_synthetic_sweep

SPECIAL_CHARACTER_LABELS = [
    "=_50% & \\bad{$ #1 ~^^M",
    "[1] *<b>|`a` \"q\" --x ''",
    "η = 0.1 ± µ²",
    "Зеркало 镜面 😀",
    "Þór «ząb» é\tbell\a\nnext",
]


def create_sum_rounds(labels, seed):
    return {"mse": [100 + labels.get("bench.max_power_dbm", 0) + seed]}


def make_power_sweep(sweep_directory, powers_dbm, **settings):
    """Write a sweep with one panel for each of `powers_dbm`, since the last grid key distinguishes the lines."""
    grid = {"bench.max_power_dbm": powers_dbm, "scheme": ["ideal"]}
    return create_synthetic_sweep(
        sweep_directory, {"task": "sum", "seeds": 2, "grid": grid, **settings}, create_sum_rounds
    )


def list_exports(sweep_directory):
    return {path.name for name in ("figures", "tables") for path in (sweep_directory / name).glob("*")}


def compile_latex(directory, table_paths):
    """Return the text of a document that has no package and inputs each table."""
    inputs = "".join(rf"\input{{{path}}}\newpage " for path in table_paths)
    preamble = r"\documentclass{article}\pdfpagewidth=200cm"
    (directory / "paper.tex").write_text(rf"{preamble}\begin{{document}}{inputs}\end{{document}}")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    compiled = subprocess.run(command, cwd=directory, capture_output=True, text=True, errors="replace", timeout=300)
    assert compiled.returncode == 0, compiled.stdout[-2000:]
    return subprocess.check_output(["pdftotext", "-layout", directory / "paper.pdf", "-"], text=True)


def test_a_file_name_depends_only_on_its_panel_and_the_file_names_the_panel(tmp_path):
    tables = [
        {table.file_stem: table for table in build_sweep_page([make_power_sweep(tmp_path / name, powers_dbm)])[1]}
        for name, powers_dbm in (("before", [10, 0]), ("after", [-10, 0, 10]))
    ]
    expected = {"minus-10": -10, "0": 0, "10": 10}
    assert tables[0].keys() < tables[1].keys() == {f"result-power-budget-{name}-dbm" for name in expected}
    for name, power_dbm in expected.items():
        table = tables[1][f"result-power-budget-{name}-dbm"]
        assert table.columns["MSE"][0].mean == 100.5 + power_dbm
        assert rf"{{power budget = {power_dbm} dBm}} \\" in table.latex()
        assert f"power budget = {power_dbm} dBm" in table.csv()


LABELS = st.integers() | st.floats(allow_nan=False) | st.text("aAb -_.1η", max_size=4)


@given(st.lists(LABELS, unique=True, max_size=30))
def test_different_labels_have_different_portable_file_names(labels):
    stems = {join_stem(["x" * 110, encode_label(label)]).lower() for label in labels}
    assert len(stems) == len(labels)
    assert all(len(stem) <= MAX_STEM_LENGTH and stem.isascii() and "." not in stem for stem in stems)


def test_plots_of_one_metric_have_separate_files(tmp_path):
    plots = [{"y": "mse"}, {"y": "mse", "mean": "geometric"}, {"y": "mse", "show": "each_device"}]
    page, _ = build_sweep_page([create_synthetic_sweep(tmp_path, {"task": "sum", "plots": plots}, create_sum_rounds)])
    suffixes = [figure.file_stem.removeprefix("mse-against-round") for figure in page.figures]
    assert suffixes == ["", "-geometric-mean", "-each-device"]


@pytest.mark.parametrize("has_index", [True, False], ids=["indexed", "page of 0.2.0"])
def test_outdated_files_are_deleted_and_users_files_remain(tmp_path, has_index):
    sweep_directory = make_power_sweep(tmp_path / "study", [10], plots=[{"y": "mse"}])
    report([sweep_directory])
    [figure_path] = (sweep_directory / "figures").iterdir()
    shutil.copy(figure_path, figure_path.with_name("mse-against-round-final.pdf"))
    figure_path.with_name("notes.txt").write_text("mine")
    (sweep_directory / "tables" / "result-power-budget-10-dbm.csv").write_text("edited")
    if not has_index:
        (sweep_directory / ".report.files.json").unlink()
    for name in ("results.nc", "runs.jsonl", "sweep.json"):
        shutil.copy(make_power_sweep(tmp_path / name, [0]) / name, sweep_directory)
    report([sweep_directory])
    user_files = {"mse-against-round-final.pdf", "notes.txt", "result-power-budget-10-dbm.csv"}
    current_files = {"result-power-budget-0-dbm.csv", "result-power-budget-0-dbm.tex"}
    assert list_exports(sweep_directory) == user_files | current_files


@pytest.mark.needs("texlive-latex-base", "poppler-utils")
def test_every_exported_table_compiles_with_special_characters_in_labels(tmp_path, monkeypatch):
    def create_rounds(labels, seed):
        divergence = {"diverged": [0, 1]} if seed == 2 else {}
        return {"accuracy": [0.2, 0.6 + seed / 10], "air_time_s": [1, 2], "energy": [0, 1e-9 * (1 + seed)]} | divergence

    monkeypatch.setattr("hil.reports.sweep.report.generate_figures", lambda *_: ())
    grid = {
        "training": [{"label": label} for label in SPECIAL_CHARACTER_LABELS[:2]],
        "scheme": [{"label": label} for label in SPECIAL_CHARACTER_LABELS],
    }
    sweep_directory = create_synthetic_sweep(tmp_path / "study", {"seeds": 3, "grid": grid}, create_rounds)
    report([sweep_directory])
    table_paths = sorted((sweep_directory / "tables").glob("*.tex"))
    text = compile_latex(tmp_path, [path.relative_to(tmp_path) for path in table_paths])
    assert len(table_paths) == 6
    assert text.count("1 of 3") >= len(table_paths) * len(SPECIAL_CHARACTER_LABELS)
    for expected in ("50% & \\bad{$ #1", "[1] *<b>|", "--x", "η = 0.1 ±", "[U+955C]", "bell next"):
        assert text.count(expected) >= len(table_paths)
    assert pd.read_csv(table_paths[0].with_suffix(".csv"))["Line"].tolist()[1:] == SPECIAL_CHARACTER_LABELS[1:]


@pytest.mark.needs("texlive-latex-base", "poppler-utils")
def test_any_character_and_any_magnitude_compiles(tmp_path):
    code_points = (*range(0x600), *range(0x1E00, 0x2800), *range(0xFB00, 0xFB10))
    labels = ["".join(map(chr, code_points[start : start + 32])) for start in range(0, len(code_points), 32)]
    cells = [Interval((-10.0) ** exponent, 10.0 ** (exponent - 1)) for exponent in range(-60, len(labels) - 60)]
    (tmp_path / "table.tex").write_text(Table("All", "", labels, {"Value": cells}).latex(), encoding="utf-8")
    assert "ABCDEFGHIJKLMNOPQRSTUVWXYZ" in compile_latex(tmp_path, ["table.tex"])


def test_a_mean_that_rounds_to_zero_has_no_minus_sign():
    assert Interval(-0.2, 17).format_parts() == ["0", "17"]
    assert Interval(-0.2, 17, signed=True).format_parts() == ["+0", "17"]
    assert Interval(-0.6, 17, signed=True).format_parts() == ["-1", "17"]


def test_coinciding_error_bars_have_a_cap_at_each_bound():
    x, y = np.array([5.0]), np.array([50.0])
    curves = [Curve(str(margin), LineStyle(margin), x, y, (y - margin, y + margin)) for margin in (1, 2, 3)]
    axes = create_paper_figure("Accuracy", "", ("x", "y"), curves, "").axes[0]
    caps = [
        collection.get_offsets().tolist() for collection in axes.collections if isinstance(collection, PathCollection)
    ]
    assert sorted(caps) == [[[5, bound]] for bound in (47, 48, 49, 51, 52, 53)]
