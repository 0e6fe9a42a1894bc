"""The manual's examples run, and its links resolve."""

import json
import re
import runpy
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import torch

from hil.bench.settings import load_bench
from hil.cli.commands.init import command as run_init_command
from hil.cli.commands.report import command as run_report_command
from hil.experiments.configuration.experiment import BUNDLED_CONFIG_DIRECTORY
from hil.experiments.run import run
from hil.results.runs import read_run
from hil.settings import read_yaml
from tests.hil.reports.figure_texts import extract_figure_texts

ROOT = Path(__file__).parents[1]


@pytest.mark.usefixtures("skip_automatic_reports")
def test_files_page_examples_run(run_manual_page):
    run_manual_page("docs/files.md")
    assert len(read_run("runs/mirror").rounds) == 30
    assert "truncated_inversion" in Path("both.html").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [("~~~sh\nairsum run\n~~~\n", "has no code block"), ("```sh\nairsun run\n```\n", "no test runs `airsun run`")],
)
def test_a_page_fails_if_its_examples_would_not_run(run_manual_page, tmp_path, text, message):
    (tmp_path / "page.md").write_text(text)
    with pytest.raises(AssertionError, match=message):
        run_manual_page(tmp_path / "page.md")


def test_readme_examples_run(run_manual_page):
    run_manual_page("README.md")
    assert "Simulated on the waveform bench" in Path("comparison.html").read_text()


@pytest.mark.usefixtures("skip_reports")
def test_schemes_page_examples_run(run_manual_page):
    run_manual_page("docs/schemes.md")  # Its Python example asserts.
    assert len(read_run("runs/truncated").rounds) == 5


@pytest.mark.usefixtures("skip_reports")
def test_symbol_bench_page_examples_run(run_manual_page):
    run_manual_page("docs/symbol-bench.md")
    assert len(read_run("runs/cell").rounds) == 5


@pytest.mark.usefixtures("skip_reports")
def test_channel_page_examples_run(run_manual_page):
    run_manual_page("docs/channel.md")
    assert len(read_run("runs/fading").rounds) == 5


@pytest.mark.usefixtures("skip_reports")
def test_planning_page_shows_more_participants_under_the_learning_objective(run_manual_page):
    run_manual_page("docs/planning.md")
    learning_counts, mse_counts = (read_run(f"runs/{name}").series("participants") for name in ("learning", "mse"))
    assert learning_counts.sum() > mse_counts.sum()


def test_extending_page_examples_run(run_manual_page):
    run_manual_page("docs/extending.md")  # Its example asserts.


@pytest.mark.usefixtures("skip_reports")
def test_learning_page_examples_run(run_manual_page):
    run_manual_page("docs/learning.md")
    assert read_run("runs/rings").summary["final_accuracy"] > 0.8
    assert read_run("runs/signs").rounds[-1]["recall"] > 0.6
    assert len(Path("signs.py").read_text().splitlines()) <= 15


@pytest.mark.usefixtures("skip_reports")
def test_noma_page_examples_run(run_manual_page):
    run_manual_page("docs/noma.md")
    assert read_run("runs/noma").series("participants").tolist() == [3, 3]


@pytest.mark.usefixtures("skip_reports")
def test_antennas_page_examples_run(run_manual_page):
    run_manual_page("docs/antennas.md")
    assert read_run("runs/beams").rounds[-1]["lower_bound"] > 0
    assert read_run("runs/sca").rounds[-1]["beams"] == [1]


@pytest.mark.usefixtures("skip_reports")
def test_baselines_page_examples_run(run_manual_page):
    run_manual_page("docs/baselines.md")
    assert read_run("runs/tdma").summary["time_units"] == 10 * (20 / 2 + 1)
    assert read_run("runs/votes").summary["final_accuracy"] > 0.5


def test_physical_layer_page_examples_run(run_manual_page):
    run_manual_page("docs/physical-layer.md")  # Its example asserts.


@pytest.mark.usefixtures("skip_reports")
def test_rooms_page_examples_run(run_manual_page):
    run_manual_page("docs/rooms.md")
    assert read_run("runs/busy").series("participants").tolist() == [3, 2]
    yaml_snippets = re.findall(r"`((?:faults|impairments): .*?)`", (ROOT / "docs" / "rooms.md").read_text())
    assert yaml_snippets
    for yaml_snippet in yaml_snippets:
        Path("recipe.yaml").write_text(yaml_snippet)
        load_bench(BUNDLED_CONFIG_DIRECTORY / "benches" / "waveform.yaml", read_yaml(Path("recipe.yaml")))


@pytest.mark.usefixtures("skip_automatic_reports")
def test_sweeps_page_examples_run(run_manual_page):
    run_manual_page("docs/sweeps.md")
    assert all(
        documented_names in Path("both.html").read_text() for documented_names in ("two chosen states", "phases = 2")
    )


@pytest.mark.usefixtures("skip_automatic_reports")
def test_scheme_tutorial_runs_and_its_scheme_resumes_exactly(run_manual_page):
    run_manual_page("docs/tutorials/own-scheme.md")
    sparse_run = read_run("runs/sparse")
    assert sparse_run.summary["final_accuracy"] > 0.75
    assert sparse_run.summary["time_units"] == pytest.approx(20 * (1 + (10_177 / 2) / 101_770), rel=1e-4)
    assert sparse_run.series("values_sent").tolist() == [10_177] * 20
    run_report_command([Path("study")], Path("study.html"))
    assert "channel inversion" in Path("study.html").read_text()

    run("sparse.yaml", out="runs/halves", overrides={"rounds": 10})
    run("sparse.yaml", out="runs/halves", resume=True)
    torch.testing.assert_close(torch.load("runs/halves/model.pt"), torch.load("runs/sparse/model.pt"), rtol=0, atol=0)


@pytest.mark.usefixtures("skip_reports")
def test_python_page_examples_run(run_manual_page, capsys):
    run_manual_page("docs/python.md")
    assert "100% done: accuracy" in capsys.readouterr().out
    assert Path("accuracy.pdf").read_bytes().startswith(b"%PDF")
    assert read_run("runs/rings").summary["rounds"] == 20


@pytest.mark.needs("libiio0", "libsimavr-dev")
@pytest.mark.usefixtures("skip_reports")
def test_bench_tutorial_runs(run_manual_page, capsys):
    run_manual_page("docs/tutorials/first-bench.md")
    assert "(simulated, emulated bench)" in capsys.readouterr().out
    assert np.std(np.load("sum.npy") - np.load("rows.npy").sum(axis=0)) < 0.1


@pytest.mark.slow
def test_first_study_notebook_runs_in_a_jupyter_kernel(tmp_path):
    notebook = runpy.run_path(str(ROOT / "docs" / "run_notebook.py"))["execute_notebook"](tmp_path)
    html_outputs = [
        output.get("data", {}).get("text/html", "") for cell in notebook.cells for output in cell.get("outputs", ())
    ]
    result, _, figure = filter(None, html_outputs)
    assert "Simulated on the symbol bench" in result
    assert {"StrongestTen", "truncated inversion", "Air time (s)"} <= set(extract_figure_texts(figure))
    assert (tmp_path / "accuracy.pdf").read_bytes().startswith(b"%PDF")
    accuracies = dict(re.findall(r"^(\w+) & \$([\d.]+)", (tmp_path / "accuracy.tex").read_text(), re.MULTILINE))
    assert float(accuracies["mirror"]) > float(accuracies["StrongestTen"]) > 30


def test_key_list_is_up_to_date_and_every_key_is_documented():
    expected_page = runpy.run_path(str(ROOT / "docs" / "list_keys.py"))["render_page"]()
    assert (ROOT / "docs" / "keys.md").read_text() == expected_page, "run `make docs`"
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md") if page.name != "keys.md")
    documented_names = set(re.findall(r"\w+", " ".join(re.findall(r"`+([^`]+)`+", manual))))
    keys = re.findall(r"^\| `(.*?)`", expected_page, re.MULTILINE)
    assert "scheme.pilot_repeats" in keys
    assert {key.rpartition(".")[2] for key in keys} - documented_names == set()


def test_init_schemas_accept_bundled_files_and_reject_invalid_settings(tmp_path):
    run_init_command(tmp_path)
    validators = {}
    for path in tmp_path.rglob("*.yaml"):
        schema = path.parent / re.match(r"# yaml-language-server: \$schema=(.*)", path.read_text())[1]
        validators[schema.name] = jsonschema.Draft202012Validator(json.loads(schema.read_text()))
        validators[schema.name].validate(read_yaml(path))
    bench, experiment = validators["bench.schema.json"], validators["experiment.schema.json"]
    assert experiment.is_valid({"scheme": "ideal", "data": {"test_samples": "all"}, "model": "mine:Net"})
    assert bench.is_valid({"backend": "waveform", "devices": 2, "carrier_hz": 1e9, "impairments": {"image_dbc": "off"}})
    assert not bench.is_valid({"backend": "symbol", "devices": 2, "clock": "stock"})
    for invalid_settings in (
        {"round": 3},
        {"scheme": {"kind": "ideal", "phases": 2}},
        {"scheme": {"phases": 65}},
        {"model": "x"},
    ):
        assert not experiment.is_valid(invalid_settings)
