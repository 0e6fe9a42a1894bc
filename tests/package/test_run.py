"""`airsum.run`, `airsum.sweep` and `airsum.load`, with Python objects as settings."""

import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import airsum
from hil.experiments.configuration.experiment import load_setup
from hil.experiments.sweep.plan import load_plan
from hil.experiments.sweep.serialization import TrialSerializer, deserialize_trial
from hil.experiments.sweep.trial import Trial

BENCH = {"backend": "symbol", "devices": 4, "mirrors": {"count": 2}}
POINTS = torch.randn(400, 5, generator=torch.Generator().manual_seed(0))
LABELS = (POINTS[:, 0] > POINTS[:, 1]).long()
DATA = (POINTS[:300], LABELS[:300]), (POINTS[300:], LABELS[300:])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = nn.Linear(5, 16), nn.Linear(16, 2)

    def forward(self, inputs):
        return self.out(self.hidden(inputs).relu())


RUN_ARGUMENTS = {"model": Net, "data": DATA, "rounds": 20, "training": {"learning_rate": 0.2}, "bench": BENCH}


@pytest.fixture(autouse=True)
def _empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_run_returns_its_model_and_writes_nothing():
    callback_arguments = []
    result = airsum.run(
        **RUN_ARGUMENTS,
        scheme="mirror",
        on_round=lambda record, fraction: callback_arguments.append((record["round"], fraction)),
    )
    assert isinstance(result.model, Net)
    accuracy = (result.model(DATA[1][0]).argmax(1) == DATA[1][1]).float().mean()
    assert accuracy == pytest.approx(result.summary["final_accuracy"])
    assert result.table["accuracy"].iloc[-1] == result.summary["final_accuracy"] > 0.85
    assert result.table["round"].tolist() == list(range(1, 21))
    assert callback_arguments[9::10] == [(10, 0.5), (20, 1)]
    assert result.dataset.arriving_weight.dims == ("round", "device")
    assert "Simulated on the symbol bench" in result._repr_html_()
    assert not list(Path().iterdir())
    result.figures["test-accuracy-against-air-time"].savefig("figure.pdf")
    assert b"Type3" not in Path("figure.pdf").read_bytes()


@pytest.mark.slow
def test_a_stored_run_resumes_loads_and_logs_to_tensorboard(monkeypatch):
    monkeypatch.setattr("hil.reports.run.report.write_run_report", lambda *_: None)
    airsum.run(**RUN_ARGUMENTS | {"rounds": 10}, out="run", tensorboard=True)
    with pytest.raises(airsum.InputError, match="pass it again from Python"):
        airsum.run(out="run", resume=True, rounds=20)
    resumed, uninterrupted = (
        airsum.run(**RUN_ARGUMENTS, out="run", resume=True, tensorboard=True),
        airsum.run(**RUN_ARGUMENTS),
    )
    assert resumed.table.equals(uninterrupted.table)
    with pytest.raises(airsum.InputError, match="model=YourModel"):
        airsum.load("run").model  # noqa: B018
    torch.testing.assert_close(
        airsum.load("run", model=Net()).model.state_dict(), uninterrupted.state_dict, rtol=0, atol=0
    )
    events = EventAccumulator("run/tensorboard").Reload()
    assert [event.step for event in events.Scalars("air_time_s")] == list(range(1, 21))
    assert events.Scalars("accuracy")[-1].value == pytest.approx(uninterrupted.summary["final_accuracy"])


@pytest.mark.parametrize("loss", ["cross_entropy", "mse"])
def test_built_in_model_is_loaded_without_a_model_argument(monkeypatch, loss):
    monkeypatch.setattr("hil.reports.run.report.write_run_report", lambda *_: None)
    training = {"loss": loss, "learning_rate": 1e-4}
    trained = airsum.run(model="logistic", training=training, rounds=2, bench=BENCH, out="run").model
    images = torch.randn(3, 1, 28, 28)
    torch.testing.assert_close(airsum.load("run").model(images), trained(images))
    for invalid_model, message in ((Net(), "do not match the model"), (Net, r"pass model=Net\(\)")):
        with pytest.raises(airsum.InputError, match=message):
            airsum.load("run", model=invalid_model)


def test_exception_in_on_round_saves_the_model_of_that_round(monkeypatch):
    monkeypatch.setattr("hil.reports.run.report.write_run_report", lambda *_: None)
    monkeypatch.setattr("hil.experiments.training.runner.STAGE_INTERVAL_S", float("inf"))
    with pytest.raises(ZeroDivisionError):
        airsum.run(**RUN_ARGUMENTS, out="run", on_round=lambda record, _: 1 / (record["round"] - 5))
    stopped = airsum.load("run")
    assert stopped.summary["rounds"] == len(stopped.table) == 5
    torch.testing.assert_close(
        stopped.state_dict, airsum.run(**RUN_ARGUMENTS | {"rounds": 5}).state_dict, rtol=0, atol=0
    )


@pytest.mark.slow
def test_sweep_bench_path_is_relative_to_the_working_directory():
    Path("study").mkdir()
    Path("study/sweep.yaml").write_text("task: sum")
    Path("bench.yaml").write_text("{backend: symbol, devices: 3}")
    assert airsum.sweep("study/sweep.yaml", bench=Path("bench.yaml"), workers=1).dataset.sizes["device"] == 3


def test_custom_modules_are_imported_from_the_experiment_directory_and_sys_path_is_restored():
    Path("study").mkdir()
    Path("study/late_layers.py").write_text("from torch.nn import Linear")
    Path("study/late_model.py").write_text("def make():\n    import late_layers\n    return late_layers.Linear(5, 2)")
    Path("study/experiment.yaml").write_text("{rounds: 1, model: 'late_model:make'}")
    original_sys_path = list(sys.path)
    assert isinstance(airsum.run("study/experiment.yaml", data=DATA, bench=BENCH).model, nn.Linear)
    assert sys.path == original_sys_path


def test_a_regression_is_reported_by_its_loss():
    record = POINTS[:, 0] * 2
    data = (POINTS[:300], record[:300]), (POINTS[300:], record[300:])
    result = airsum.run(**RUN_ARGUMENTS | {"model": nn.Linear(5, 1), "data": data}, loss="mse", algorithm="fedprox")
    assert result.summary["final_loss"] < 0.1
    assert "test-loss-against-round" in result.figures


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"round": 3}, "did you mean rounds"),
        ({"resume": True}, "requires out="),
        ({"bench": 3}, "a file's path or a dict"),
    ],
)
def test_invalid_arguments_raise_input_error(keys, message):
    with pytest.raises(airsum.InputError, match=message):
        airsum.run(**keys)


@pytest.mark.slow
def test_connect_and_mean_do_not_import_torch():
    script = """
import sys, numpy, airsum
with airsum.connect() as air:
    air.mean(numpy.eye(3))
print({"torch", "matplotlib", "pandas"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


SWEEP_SCRIPT = """
import numpy as np, torch, airsum
print("started")
class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
points = torch.randn(80, 3)
data = [(points, (points[:, 0] > 0).long())] * 2
keys = {"model": Net, "data": data, "rounds": 3, "bench": {"backend": "symbol", "devices": 2}}
sweep_result = airsum.sweep(grid={"bench.max_power": np.logspace(0, 1, 2)}, seeds=np.arange(2), workers=1, **keys)
single_run = airsum.run(**keys, seed=1, **{"bench.max_power": 10})
assert sweep_result.table["loss"].iloc[-1] == single_run.summary["final_loss"]
print(len(sweep_result.table), sorted(sweep_result.tables))
"""


@pytest.mark.slow
def test_script_sweeps_custom_objects_without_a_main_guard():
    Path("script.py").write_text(SWEEP_SCRIPT)
    stdout = subprocess.check_output([sys.executable, "script.py"], text=True)
    assert stdout == "started\n12 ['at-equal-air-time', 'cost-of-an-accuracy', 'result']\n"
    assert [path.name for path in Path().iterdir()] == ["script.py"]


def test_data_set_is_serialized_once_and_unpicklable_data_is_rejected():
    def create_trial(data):
        return Trial((0, 0), {}, 0, load_setup({}, BENCH, {"data": data}), None, ())

    serializer, data_set_cache = TrialSerializer(), {}
    serialized_trials = [serializer.serialize(create_trial(DATA)) for _ in range(2)]
    assert [serialized_trial.data_set is None for serialized_trial in serialized_trials] == [False, True]
    for serialized_trial in serialized_trials:
        torch.testing.assert_close(deserialize_trial(serialized_trial, data_set_cache).setup.experiment.data.name, DATA)
    with pytest.raises(airsum.InputError, match="cannot be pickled for a worker process"):
        serializer.serialize(create_trial((threading.Lock(), DATA[1])))


def test_failed_runs_of_a_sweep_emit_a_warning(monkeypatch):
    monkeypatch.setattr("sim_backend.symbol.SymbolBench.self_contained", False)  # The runs then need no worker.
    with pytest.warns(UserWarning, match="1 of 2 runs failed; the first: scheme.phases = 9"):
        result = airsum.sweep(task="sum", bench=BENCH, grid={"scheme.phases": np.array([1, 9])})
    assert result.table["scheme.phases"].tolist() == [1]
    sweep_directory = result.folder
    del result
    assert not sweep_directory.exists()


def test_data_may_be_a_dict_of_train_and_test():
    dict_result = airsum.run(**RUN_ARGUMENTS | {"data": dict(zip(("train", "test"), DATA, strict=True))})
    assert dict_result.table.equals(airsum.run(**RUN_ARGUMENTS).table)


def test_unprefixed_bench_key_suggests_the_bench_prefix():
    with pytest.raises(airsum.InputError, match=r"did you mean bench\.devices\?"):
        airsum.run(devices=3)


def test_tensor_is_accepted_as_grid_values():
    plan = load_plan({"task": "sum", "grid": {"bench.devices": torch.arange(2, 4)}})
    assert [setup.bench.devices for setup in plan.setups] == [2, 3]


def test_unresolvable_annotations_run_locally_but_cannot_be_serialized():
    class Annotated(Net):
        def __init__(self, shape: Shape, classes: Count):  # noqa: F821
            super().__init__()

        def forward(self, points: Points):  # noqa: F821
            return super().forward(points)

    data = [{"points": points, "label": labels} for points, labels in DATA]
    trial = Trial((0, 0), {}, 0, load_setup({}, BENCH, {"model": Annotated, "data": data, "rounds": 1}), None, ())
    assert trial.run().error is None
    with pytest.raises(airsum.InputError, match=r"'Shape' is not defined.*string literal"):
        TrialSerializer().serialize(trial)
