"""The errors that a user's scheme gets for violating the scheme contract."""

import re
from pathlib import Path

import numpy as np
import pytest

from hil.aggregation.validation import ValidatingLink
from hil.bench.opening import open_link
from hil.errors import AirsumError, InputError
from hil.experiments.configuration.experiment import load_setup
from hil.experiments.run import run
from hil.experiments.summation import sum_vectors
from hil.schemes.registry import BUILT_IN_SCHEMES, make_scheme
from hil.updates import Dense

BENCH = {"backend": "symbol", "devices": 3, "mirrors": {"count": 2}}


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "learning")

    def run_training(kind="FaultyScheme", rounds=1, resume=False, **scheme_settings):
        scheme = {"kind": f"faulty_schemes:{kind}", **scheme_settings}
        return run({"rounds": rounds, "data": {"name": "own:blobs"}, "scheme": scheme}, BENCH, tmp_path, resume=resume)

    return run_training


@pytest.mark.slow
@pytest.mark.parametrize(
    ("defect", "message"),
    [
        ("precoders over budget", r"round 1: .* device \d send with power .* max_power is 20"),
        ("rows over budget", "device 0 send with power 25"),
        ("one-dimensional precoders", r"must have the shape \(3, 1\), not \(3,\)"),
        ("long combiner", r"combiner.* \(1,\), not \(2,\)"),
        ("ndarray payload", r"Dense\(rows, senders\)"),
        ("complex rows", "takes real rows"),
        ("unknown kind", "one of real, iq, digital, energy"),
        ("unknown state", "no state 4"),
        ("scalar state", "a list of masks"),
        ("ndarray result", "returned ndarray, not a .*Aggregate"),
        ("float cost", "must be a hil.link.Cost"),
        ("short estimate", r"\(2,\), not 1283 real values"),
        ("nan", "not finite"),
        ("complex metric", "gain cannot be stored"),
        ("reserved metric", "metric energy .* rename it"),
    ],
)
def test_an_invalid_burst_or_result_is_reported_and_leaves_no_summary(train, tmp_path, defect, message):
    with pytest.raises(AirsumError, match=message):
        train(defect=defect)
    assert not (tmp_path / "summary.json").exists()


@pytest.mark.parametrize(
    ("kind", "error", "message"),
    [
        ("MisspelledMethod", InputError, "must define aggregate"),
        ("WrongInitSignature", InputError, r"__init__\(self, settings\)"),
        ("DictSettingsModel", InputError, "subclass of hil.settings.Settings"),
        ("NoSettingsKeys", InputError, "scheme.defect: NoSettingsKeys takes no keys"),
        ("UnserializableState", AirsumError, "cannot hold a Generator"),
        ("RaisesInAggregate", ZeroDivisionError, "by zero"),
    ],
)
def test_an_invalid_scheme_class_is_reported_and_leaves_no_summary(train, tmp_path, kind, error, message):
    with pytest.raises(error, match=message):
        train(kind, defect="")
    assert not (tmp_path / "summary.json").exists()


def test_state_without_restore_rejects_the_resume_and_preserves_the_checkpoint(train, tmp_path, monkeypatch):
    monkeypatch.setattr("hil.reports.run.report.write_run_report", lambda *_: None)
    train("MissingRestore")
    before = (tmp_path / "checkpoint.pt").read_bytes()
    with pytest.raises(InputError, match="no restore"):
        train("MissingRestore", rounds=2, resume=True)
    assert (tmp_path / "checkpoint.pt").read_bytes() == before


def test_a_custom_snapshot_does_not_prevent_the_report(train, tmp_path):
    train(defect="custom snapshot")
    assert "faulty_schemes:FaultyScheme" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("kind", BUILT_IN_SCHEMES)
def test_built_in_schemes_pass_link_validation(kind):
    updates = Dense(np.random.default_rng(0).normal(size=(3, 2000)) * [[1], [10], [100]], np.arange(3))
    with open_link(load_setup({}, BENCH | {"max_power": [3, 300, 3000]}).bench) as link:
        link.begin_round(1)
        scheme = make_scheme({"kind": kind})
        result = scheme.aggregate(updates, np.full(3, 1 / 3), ValidatingLink(link), np.random.default_rng(0))
    assert result.participants >= 1
    assert np.isfinite(result.estimate).all()


def test_the_tutorial_scheme_computes_the_sum(tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs" / "tutorials" / "own-scheme.md").read_text()
    (tmp_path / "inversion.py").write_text(re.search(r"# inversion.py\n(.*?)```", page, re.DOTALL)[1])
    monkeypatch.syspath_prepend(tmp_path)
    rows = np.random.default_rng(0).normal(3, 2, size=(3, 500))
    result = sum_vectors(rows, BENCH | {"max_power": 1e9}, overrides={"scheme.kind": "inversion:Inversion"})
    np.testing.assert_allclose(result.values, rows.sum(axis=0), atol=0.01)
