"""The HTML report of stored runs."""

import html
import re
import shutil
from pathlib import Path

import pytest

from hil.errors import InputError
from hil.experiments.run import run
from hil.reports.run.report import write_run_report
from hil.results.runs import read_run
from tests.hil.reports.figure_texts import extract_figure_texts

RUN_DIRECTORY = Path(__file__).parents[2] / "results" / "run-format-1"


def test_the_report_is_self_contained_and_has_its_level_assumptions_and_figures(tmp_path):
    write_run_report([read_run(RUN_DIRECTORY)], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert not re.search(r'(src|href)="(?!data:)', page)
    assert "Simulated on the symbol bench" in page
    assert re.search("downlink and side information .* ideal", page)
    expected_texts = {
        "Round",
        "Time units",
        "actual",
        "predicted",
        "Gains per sounded state",
        "Power per device and phase",
    }
    assert expected_texts <= set(extract_figure_texts(page))


@pytest.mark.slow
def test_run_names_are_escaped_in_a_comparison(tmp_path):
    name = "_<script>$\\frac{$&"
    shutil.copytree(RUN_DIRECTORY, tmp_path / name)
    write_run_report([read_run(RUN_DIRECTORY), read_run(tmp_path / name)], tmp_path / "both.html")
    page = (tmp_path / "both.html").read_text()
    assert "<script>" not in page
    assert html.escape(name) in page
    assert name in extract_figure_texts(page)
    assert (tmp_path / "both-figures" / "test-accuracy-against-air-time.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.usefixtures("skip_reports")
def test_a_run_stored_in_format_1_resumes(tmp_path):
    shutil.copytree(RUN_DIRECTORY, tmp_path / "run")
    experiment = read_run(RUN_DIRECTORY).summary["experiment"] | {"rounds": 5}
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "learning")
        resumed = run(experiment, out=tmp_path / "run", resume=True)
    assert resumed.rounds[:4] == read_run(RUN_DIRECTORY).rounds
    assert resumed.rounds[4]["loss"] < resumed.rounds[3]["loss"]


def test_a_newer_format_is_rejected(tmp_path):
    (tmp_path / "summary.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="upgrade airsum"):
        read_run(tmp_path)
