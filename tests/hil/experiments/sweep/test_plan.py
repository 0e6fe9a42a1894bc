"""The expansion of sweep files into plans."""

import re

import pytest

from hil.errors import InputError
from hil.experiments.configuration.experiment import BUNDLED_CONFIG_DIRECTORY, load_setup
from hil.experiments.sweep.plan import load_plan


def load_point_settings(sweep_file, overrides=None):
    return [point.settings for point in load_plan(sweep_file, overrides).manifest.points]


@pytest.mark.parametrize(
    "path",
    [BUNDLED_CONFIG_DIRECTORY / "sweep.yaml", *sorted(BUNDLED_CONFIG_DIRECTORY.glob("sweeps/*.yaml"))],
    ids=lambda p: p.stem,
)
def test_bundled_sweeps_have_distinct_settings_at_every_point(path):
    points = list(map(str, load_point_settings(path)))
    assert len(set(points)) == len(points) > 1


def test_figure_2_has_the_papers_curves_and_realizations():
    plan = load_plan(BUNDLED_CONFIG_DIRECTORY / "sweeps" / "mirror-fig2a.yaml")
    assert [point.runs for point in plan.manifest.points] == [1000] * 6 + [200] * 4
    assert [setup.experiment.scheme.get("phases") for setup in plan.setups[:6]] == [None, None, 2, 3, 4, 5]
    assert len(set(plan.iterate_runs())) == len(list(plan.iterate_runs())) == 6800
    assert plan.setups[0].experiment.compute_progress(round_count=200, time_units=75, air_time_s=1) == 0.5


def test_nested_keys_equal_dotted_keys_and_preserve_sibling_keys():
    experiment = {"data": {"name": "fashion-mnist"}}
    nested = {"set": {"data": {"test_samples": 9}}, "grid": {"bench": {"mirrors": {"count": [1, 2]}}}}
    dotted = {"set": {"data.test_samples": 9}, "grid": {"bench.mirrors.count": [1, 2]}}
    actual = load_point_settings(nested | {"experiment": experiment})
    assert actual == load_point_settings(dotted | {"experiment": experiment})
    assert [(entry["data"]["name"], entry["bench"]["mirrors"]["count"]) for entry in actual] == [
        ("fashion-mnist", n) for n in (1, 2)
    ]


def test_a_grid_scheme_with_a_kind_replaces_the_experiments_scheme_before_dotted_keys_apply():
    sweep_file = {
        "experiment": {"scheme": {"kind": "mirror", "phases": 3}},
        "grid": {"scheme.packing": ["iq"], "scheme": ["ideal", {"kind": "mirror"}, {"solver": "alternating"}]},
    }
    schemes = [entry["scheme"] for entry in load_point_settings(sweep_file)]
    assert [(entry["kind"], entry.get("phases"), entry["packing"]) for entry in schemes] == [
        ("ideal", None, "iq"),
        ("mirror", "auto", "iq"),
        ("mirror", 3, "iq"),
    ]


def test_overrides_take_precedence_over_a_case_and_a_case_over_set():
    sweep_file = {"set": {"rounds": 1, "evaluate_every": 1}, "grid": {"case": [{"rounds": 2, "evaluate_every": 2}, {}]}}
    actual = load_point_settings(sweep_file, {"rounds": 3})
    assert [(entry["rounds"], entry["evaluate_every"]) for entry in actual] == [(3, 2), (3, 1)]


def test_a_scheme_in_the_grid_has_the_values_that_its_label_names():
    sweep_file = {"set": {"scheme.phases": 2}, "grid": {"scheme": [{"kind": "mirror", "phases": 3}, "mirror"]}}
    assert [entry["scheme"]["phases"] for entry in load_point_settings(sweep_file)] == [3, 2]


def test_a_title_may_be_a_number_and_a_section_may_be_empty(tmp_path):
    (tmp_path / "s.yaml").write_text("title: 2027\nplots:\n  # - {y: loss}\nset:\ngrid:\n")
    manifest = load_plan(tmp_path / "s.yaml").manifest
    assert (manifest.title, manifest.plots, len(manifest.points)) == ("2027", [], 1)


def test_bench_paths_in_a_grid_resolve_against_the_sweep_directory(tmp_path):
    for device_count in (2, 3):
        (tmp_path / f"{device_count}.yaml").write_text(f"backend: symbol\ndevices: {device_count}")
    (tmp_path / "s.yaml").write_text("grid: {bench: [2.yaml, 3.yaml]}")
    assert [entry["bench"]["devices"] for entry in load_point_settings(tmp_path / "s.yaml")] == [2, 3]


def test_grid_labels_are_strings_or_storable_numbers():
    grid = {"data.labels_per_device": [None, 1], "scheme": [{"kind": "mirror", "states": [0, 5]}, {"label": "plain"}]}
    assert load_plan({"grid": grid}).manifest.grid == {
        "data.labels_per_device": ["null", 1],
        "scheme": ["mirror states=[0, 5]", "plain"],
    }
    unstorable = [{"label": float("inf")}, {"label": 10**20}]
    assert load_plan({"grid": {"case": unstorable}}).manifest.grid == {"case": ["Infinity", "1" + "0" * 20]}


@pytest.mark.parametrize(
    ("sweep_file", "overrides", "message"),
    [
        ({"seed": 3}, {}, "did you mean seeds"),
        ({"rounds": 3}, {}, "rounds: unknown key; .* put it under `set`"),
        ({"bench.devices": [2, 3]}, {}, "bench.devices: unknown key; .* under `grid`"),
        ({"seeds": 0}, {}, "seeds: expected a count"),
        ({"seeds": True}, {}, "seeds: expected a number, not yes or no"),
        ({"seeds": [1, 1]}, {}, "seed 1 is given twice"),
        ({"grid": {"seed": [1, 2]}}, {}, "a sweep takes `seeds`"),
        ({"grid": {"rounds": "1, 2"}}, {}, "rounds needs a list of values in brackets"),
        ({"grid": {"rounds": []}}, {}, "rounds needs a list"),
        ({"grid": {"rounds": [1, 1.0]}}, {}, "rounds: 1 is given twice"),
        ({"grid": {"data": {"name": ["mnist"]}, "data.name": ["mnist"]}}, {}, "data.name is given twice"),
        ({"grid": {"scheme.phase": [1]}}, {}, "at scheme.phase = 1: .* did you mean phases"),
        ({"grid": {"bench.devices": [2, 0]}}, {}, "at bench.devices = 0: .*devices: input should be greater"),
        ({"grid": {"case": [1]}}, {}, "each case is a mapping"),
        ({"grid": {"case": [{"rounds": 1}], "rounds": [2]}}, {}, "two keys of the grid set rounds"),
        ({"grid": {"scheme": [{"kind": "mirror", "phases": 3}], "scheme.phases": [1]}}, {}, "two keys of the grid"),
        ({"grid": {"case": [{"label": False}]}}, {}, "label such as on, off, yes or no in quotes"),
        ({"plots": "accuracy"}, {}, "plots: expected a list"),
        ({"grid": {"rounds": [1]}, "set": {"rounds": 2}}, {}, "under both set and grid"),
        ({"grid": {"rounds": [1]}}, {"rounds": 2}, "--set grid.rounds"),
        ({"task": "sum", "set": {"model": "cnn"}}, {}, "no meaning for a sum"),
        ({"length": 10}, {}, "only with `task: sum`"),
        ({"bench": "missing.yaml"}, {}, "missing.yaml: No such file"),
        ({"grid": {key: list(range(1, 30)) for key in "abc"}}, {}, "24,389 combinations"),
        ({"grid": {"rounds": range(10**12)}}, {}, "1,000,000,000,000 combinations"),
        ({"grid": {f"bench.max_power.{device}": [1] for device in range(30)}}, {}, "30 keys; the limit is 24"),
        ({"grid": {"rounds": [1, 2]}, "seeds": 600_000}, {}, "1,200,000 runs"),
    ],
)
def test_an_invalid_sweep_is_rejected_with_its_cause(sweep_file, overrides, message):
    with pytest.raises(InputError, match=message):
        load_plan(sweep_file, overrides)


def test_paths_in_the_default_experiment_resolve_against_the_users_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "study").mkdir()
    (tmp_path / "study" / "sweep.yaml").write_text("set: {data.root: custom}")
    assert load_plan("study/sweep.yaml").setups[0].experiment.data.root == tmp_path / "study" / "custom"
    assert load_setup(overrides={"data.root": "custom"}).experiment.data.root == tmp_path / "custom"
    assert load_setup().experiment.data.root == tmp_path / "data"
    with pytest.raises(InputError, match=re.escape(str(tmp_path / "room.nc"))):
        load_setup(overrides={"bench.survey": "room.nc"})
