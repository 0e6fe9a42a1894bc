"""Files that release 0.2.0 wrote, which every later release must open and resume. The fixtures are never edited."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray

import airsum
from hil.experiments.replay import replay
from hil.experiments.survey import take_survey
from hil.results.checkpoint import load_checkpoint
from hil.results.migrations.checkpoints import migrate_run_state
from hil.results.runs import FORMAT_VERSION, read_run
from hil.results.surveys import read_survey
from hil.schemes.registry import make_scheme

FIXTURES = Path(__file__).parents[1]
SYMBOL_BENCH = {"backend": "symbol", "devices": 3, "mirrors": {"count": 2}}


@pytest.fixture(autouse=True)
def importable_user_module(monkeypatch):
    """The stored runs name their model and data as `own:normalized` and `own:blobs`."""
    monkeypatch.syspath_prepend(FIXTURES.parent / "learning")


def copy_fixture(name, tmp_path):
    return shutil.copytree(FIXTURES / f"{name}-format-2", tmp_path / name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["run", "scaffold-run", "noma-run", "majority-vote-run", "waveform-run"])
def test_a_run_keeps_its_rounds_and_records_the_upgrade_when_resumed(name, tmp_path):
    run_directory = copy_fixture(name, tmp_path)
    stored_rounds = [json.loads(line) for line in (run_directory / "rounds.jsonl").read_text().splitlines()]
    assert read_run(run_directory).rounds == stored_rounds

    airsum.run(out=run_directory, resume=True, rounds=len(stored_rounds) + 2)
    resumed = read_run(run_directory)
    assert resumed.rounds[:-2] == stored_rounds
    assert resumed.summary["final_loss"] < stored_rounds[-1]["loss"]
    assert not resumed.rounds[-1].get("relocks")
    assert resumed.summary["changes"] == [
        {"after_round": len(stored_rounds), "key": "format_version", "old": 2, "new": FORMAT_VERSION}
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("sweep", {"task": "sum", "length": 50, "bench": {"backend": "symbol", "devices": 2, "mirrors": {"count": 1}}}),
        (
            "training-sweep",
            {"model": "own:normalized", "data": {"name": "own:blobs"}, "bench": SYMBOL_BENCH}
            | {"rounds": 2, "evaluate_every": 2, "training": {"learning_rate": 0.1}},
        ),
    ],
)
def test_a_sweep_keeps_its_values_when_resumed_with_more_seeds(name, settings, tmp_path):
    sweep_directory = copy_fixture(name, tmp_path)
    expected = xarray.load_dataset(sweep_directory / "results.nc")
    airsum.sweep(**settings, grid={"scheme": ["ideal", "mirror"]}, seeds=3, out=sweep_directory, workers=1, resume=True)
    actual = xarray.load_dataset(sweep_directory / "results.nc")
    assert (actual.status == 1).all()
    assert actual.seed.values.tolist() == [0, 1, 2]
    assert {"status", "nmse_db"} <= set(expected.data_vars)
    for variable in expected.data_vars:
        xarray.testing.assert_equal(actual[variable].sel(seed=[0, 1]), expected[variable])


def test_a_recording_replays_to_the_sum_of_its_rows():
    expected = np.random.default_rng(0).normal(size=(2, 100)).sum(axis=0)
    assert np.std(replay(FIXTURES / "recording-format-2").values - expected) < 0.1


def test_a_survey_keeps_its_placements_when_continued(tmp_path):
    path = shutil.copy(FIXTURES / "surveys" / "version-2.nc", tmp_path)
    expected = read_survey(path).gains
    take_survey(SYMBOL_BENCH | {"devices": 2}, path, placements=6)
    actual = read_survey(path).gains
    assert (len(expected), len(actual)) == (4, 6)
    np.testing.assert_array_equal(actual[:4], expected)


@pytest.mark.parametrize(("name", "expected_objective"), [("run-format-1", "mse"), ("run-format-2", "learning")])
def test_a_scheme_inside_a_users_scheme_continues_with_the_defaults_of_its_format(name, expected_objective):
    checkpoint = load_checkpoint(FIXTURES / name / "checkpoint.pt")
    state = checkpoint["run"] | {"scheme": {"residual": None, "carriers": [checkpoint["run"]["scheme"]]}}
    migrated = migrate_run_state(state, checkpoint["format_version"], parameter_count=1, unchanged_bench=None)

    carrier = make_scheme({"kind": "mirror"})
    carrier.restore(migrated["scheme"]["carriers"][0])
    resumed_again = make_scheme({"kind": "mirror"})
    resumed_again.restore(carrier.state())
    assert carrier.settings.objective == resumed_again.settings.objective == expected_objective
