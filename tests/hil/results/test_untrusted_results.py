"""Reading untrusted results executes no code and writes to no other path."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from hil.cli.commands.report import command as report
from hil.errors import InputError
from hil.experiments.replay import replay
from hil.results.npy import read_array
from hil.results.surveys import read_survey
from tests.synthetic_sweeps import create_synthetic_sweep

UNTRUSTED_IMPORT_PATH = "untrusted:code"


@pytest.fixture
def marker_path(tmp_path, monkeypatch):
    """The file that the importable module `untrusted` would create if it were imported."""
    (tmp_path / "untrusted.py").write_text("open(__file__ + '.ran', 'w').close()\ncode = print")
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path / "untrusted.py.ran"


class TouchOnUnpickle:
    """Creates the file at `path` when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def copy_fixture(name, tmp_path):
    return Path(shutil.copytree(Path(__file__).with_name(f"{name}-format-1"), tmp_path / name))


def insert_untrusted_import_path(experiment):
    experiment["model"] = experiment["data"]["name"] = experiment["scheme"]["kind"] = UNTRUSTED_IMPORT_PATH


def test_a_report_imports_no_module_and_loads_no_pickle(tmp_path, marker_path, monkeypatch):
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig", lambda _, target, **options: isinstance(target, Path) and target.touch()
    )
    run_directory, sweep_directory = copy_fixture("run", tmp_path), copy_fixture("training-sweep", tmp_path)
    summary, manifest = (
        json.loads(path.read_text()) for path in (run_directory / "summary.json", sweep_directory / "sweep.json")
    )
    for experiment in (summary["experiment"], *(point["settings"] for point in manifest["points"])):
        insert_untrusted_import_path(experiment)
    summary["scheme"] = summary["bench"]["mirrors"]["driver"] = UNTRUSTED_IMPORT_PATH
    (run_directory / "summary.json").write_text(json.dumps(summary))
    (sweep_directory / "sweep.json").write_text(json.dumps(manifest))
    (sweep_directory / "results.nc").unlink()
    for name in ("model.pt", "checkpoint.pt"):
        (run_directory / name).write_bytes(pickle.dumps(TouchOnUnpickle(marker_path)))
    report([run_directory, sweep_directory], tmp_path / "both.html")
    assert UNTRUSTED_IMPORT_PATH in (tmp_path / "both.html").read_text()
    assert not marker_path.exists()


def test_a_replay_imports_no_module(tmp_path, marker_path):
    [path] = copy_fixture("recording", tmp_path).glob("*.sigmf-meta")
    metadata = json.loads(path.read_text())
    metadata["global"]["airsum:manifest"]["kind"] = UNTRUSTED_IMPORT_PATH
    path.write_text(json.dumps(metadata))
    with pytest.raises(InputError, match="is damaged"):
        replay(path)
    assert not marker_path.exists()


@pytest.mark.parametrize("read", [read_array, read_survey])
def test_an_array_of_pickles_is_rejected(tmp_path, marker_path, read):
    np.save(tmp_path / "gains.npy", np.array([[TouchOnUnpickle(marker_path)]]))
    with pytest.raises(InputError, match="file of numbers"):
        read(tmp_path / "gains.npy")
    assert not marker_path.exists()


def test_a_report_is_not_written_through_a_symlink(tmp_path):
    sweep_directory, user_file = copy_fixture("sweep", tmp_path), tmp_path / "mine.txt"
    user_file.write_text("mine")
    for name in ("report.html", ".report.partial.html"):
        (sweep_directory / name).symlink_to(user_file)
    with pytest.raises(InputError, match="not a page that airsum wrote"):
        report([sweep_directory])
    (sweep_directory / "report.html").unlink()
    report([sweep_directory])
    assert user_file.read_text() == "mine"


def test_csv_labels_and_metric_names_are_escaped_against_formula_injection(tmp_path):
    labels = ["=1+1", "+1", "-3 dB", "@here", "\t=1", 'a,"b"\nc', "Größe"]
    settings = {"grid": {"case": [{"label": label} for label in labels], "scheme.tolerance_db": [-9]}}
    create_synthetic_sweep(tmp_path, settings, lambda *_: {"=metric": [1.0]})
    table = pd.read_csv(tmp_path / "results.csv")
    assert table["case"].tolist() == [f"'{label}" for label in labels[:5]] + labels[5:]
    assert table[["scheme.tolerance_db", "'=metric"]].values.tolist() == [[-9, 1]] * len(labels)
