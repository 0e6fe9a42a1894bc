"""A user's objects are identified by structure, parameters and code, and a resume rejects a change."""

import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import airsum
from hil.errors import InputError
from hil.experiments.configuration.fingerprints.comparison import check_fingerprints
from hil.experiments.configuration.fingerprints.digests import compute_digests
from hil.learning.algorithms import FedSgd

BENCH = {"backend": "symbol", "devices": 2, "mirrors": {"count": 1}}
INPUTS = torch.randn(60, 6, generator=torch.Generator().manual_seed(0))
SETTINGS = {"data": ((INPUTS, INPUTS[:, :3].argmax(1)),) * 2, "bench": BENCH, "scheme": "ideal", "resume": True}
SOURCE = """
import argparse, dataclasses, functools, logging
import numpy as np, torch
from torch import nn
from hil.learning.algorithms import Algorithm

args = argparse.Namespace(width=4, rounds=10)
config = {"slope": 0.1, "output": "here"}
CLASS_WEIGHTS = np.array([1.0, 2.0])
logger = logging.getLogger("study")

@dataclasses.dataclass(slots=True)
class Options:
    margin: float = 0.25

class Server(Algorithm):
    keep: float = 0.75

def create_scaler(factor):
    return lambda values: values * factor

@torch.no_grad()
def clip(values, limit=5):
    '''A docstring.'''
    if values.isnan().any():
        logger.info("NaN")
        values = values.nan_to_num()
    return values.clamp(max=limit)

class Net(nn.Module):
    offset = 7

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, args.width), nn.ReLU(), nn.Dropout(0.5))
        self.memory = nn.LSTM(2, 2)
        self.normalized = nn.utils.spectral_norm(nn.Linear(2, 2))
        self.scale, self.options, self.names = create_scaler(2), Options(), {"a", "b", "c", Server}
        self.pool = functools.partial(torch.amax, dim=1)

    def forward(self, inputs):
        hidden = torch.tanh(self.layers(inputs))
        return clip(hidden) * config["slope"] * CLASS_WEIGHTS

root = Net()
"""
STORED_DIGESTS = {
    "the value of factor": "d4735e3a265e16ee",
    "the value of config['slope']": "14be4b45f18e0d8c",
    "the value of CLASS_WEIGHTS": "41c0a51242140061",
    "the value of Net.offset": "7902699be42c8a8e",
    "the default arguments of clip": "48045d5c0b1498f0",
}


@pytest.fixture(autouse=True)
def _work_in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hil.reports.run.report.write_run_report", lambda *_: None)
    monkeypatch.setattr("hil.reports.sweep.write_sweep_report", lambda *_: None)


@pytest.fixture
def _without_workers(monkeypatch):
    monkeypatch.setattr("sim_backend.symbol.SymbolBench.self_contained", False)


def compute_source_digests(*cells, seed=0):
    namespace = {"__name__": "__main__"}
    with torch.random.fork_rng(), pytest.MonkeyPatch.context() as patch:
        patch.delattr(sys.modules["__main__"], "__file__", raising=False)  # As in a notebook.
        torch.manual_seed(seed)
        for cell in cells:
            exec(cell, namespace)
        return compute_digests(namespace["root"])


def list_changed_components(old, new):
    assert old in SOURCE
    original, changed = compute_source_digests(SOURCE), compute_source_digests(SOURCE.replace(old, new))
    return [name for name in original if original[name] != changed.get(name)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("nn.ReLU()", "nn.Tanh()", "its structure or parameters"),
        ("Dropout(0.5)", "Dropout(0.4)", "its structure or parameters"),
        ("root = Net()", "root = Net().double()", "its structure or parameters"),
        ("root = Net()", "root = Net().requires_grad_(False)", "its structure or parameters"),
        ("root = Net()", "root = Net(); root.options.margin = 1", "its structure or parameters"),
        ("root = Net()", "root = Net(); root.pool.keywords['dim'] = 0", "its structure or parameters"),
        ("root = Net()", "root = Net(); root.layers.register_forward_hook(print)", "its structure or parameters"),
        ("root = Net()", "root = Net(); root.scale = create_scaler(3)", "the value of factor"),
        ("torch.tanh", "torch.sigmoid", "the code of Net.forward"),
        ("max=limit", "min=limit", "the code of clip"),
        ("        values = values.nan", "    values = values.nan", "the code of clip"),
        ("limit=5", "limit=6", "the default arguments of clip"),
        ("offset = 7", "offset = 8", "the value of Net.offset"),
        ("= 0.75", "= 0.5", "the value of Server.keep"),
        ('"slope": 0.1', '"slope": 0.2', "the value of config['slope']"),
        ("[1.0, 2.0]", "[1.0, 3.0]", "the value of CLASS_WEIGHTS"),
    ],
)
def test_a_change_of_behaviour_changes_its_component(old, new, expected):
    assert expected in list_changed_components(old, new)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("import argparse", "# A comment.\n\n\nimport argparse"),
        ("'''A docstring.'''", "# No docstring."),
        ("nn.Linear(3, args.width), ", "\n nn.Linear(\n3, args.width\n),\n "),
        ("values.clamp(max=limit)", "values.clamp(\nmax=limit,\n)"),
        ("rounds=10", "rounds=20"),
        ('"here"', '"there"'),
        ("root = Net()", "root = Net().eval()"),
        ("root = Net()", "def unrelated(): pass\nroot = Net()"),
    ],
)
def test_an_irrelevant_edit_changes_no_component(old, new):
    assert list_changed_components(old, new) == []


def test_another_seed_changes_only_the_initial_weights():
    first, second = compute_source_digests(SOURCE), compute_source_digests(SOURCE, seed=1)
    assert [name for name in first if first[name] != second[name]] == ["its initial weights"]


@pytest.mark.slow
def test_a_script_in_another_process_has_the_digests_of_notebook_cells():
    Path("script.py").write_text(
        f"import json, torch\nfrom {compute_digests.__module__} import compute_digests\ntorch.manual_seed(0)\n"
        f"{SOURCE}\nprint(json.dumps(compute_digests(root)))"
    )
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    output = subprocess.check_output([sys.executable, "script.py"], env=environment, timeout=300)
    assert json.loads(output) == compute_source_digests(*SOURCE.split("\n\n", 1))


def test_code_is_not_compared_across_python_versions_but_values_are(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("sysconfig.get_python_version", lambda: "3.0")
        stored = {"model": compute_source_digests(SOURCE)}
    current = {"model": compute_source_digests(SOURCE.replace("max=limit", "min=limit"))}
    assert check_fingerprints(stored, current, Path("run")) == current
    changed = {"model": compute_source_digests(SOURCE.replace('"slope": 0.1', '"slope": 0.2'))}
    with pytest.raises(InputError, match=r"differs in the value of config\['slope'\];"):
        check_fingerprints(stored, changed, Path("run"))


def change_airsum_internals(patch):
    patch.setattr("hil.learning.algorithms.Algorithm", FedSgd)


def change_torch_internals(patch):
    patch.setattr(nn, "ReLU", nn.ReLU6)
    patch.setattr(torch, "tanh", torch.special.expit)
    initialize = nn.Linear.__init__

    def initialize_with_new_attribute(self, *arguments):
        initialize(self, *arguments)
        self.uses_fused_kernel = True
        nn.init.zeros_(self.bias)

    patch.setattr(nn.Linear, "__init__", initialize_with_new_attribute)


@pytest.mark.parametrize(
    ("package_name", "change_internals"), [("airsum", change_airsum_internals), ("torch", change_torch_internals)]
)
def test_an_upgraded_package_is_accepted_but_edited_code_is_not(monkeypatch, package_name, change_internals):
    stored = {"model": compute_source_digests(SOURCE)}
    change_internals(monkeypatch)
    with pytest.raises(InputError, match="another model"):
        check_fingerprints(stored, {"model": compute_source_digests(SOURCE)}, Path("run"))

    get_version = importlib.metadata.version
    monkeypatch.setattr("importlib.metadata.version", lambda name: "99" if name == package_name else get_version(name))
    current = {"model": compute_source_digests(SOURCE)}
    assert check_fingerprints(stored, current, Path("run")) == current
    edited = {"model": compute_source_digests(SOURCE.replace("max=limit", "min=limit"))}
    with pytest.raises(InputError, match="differs in the code of clip;"):
        check_fingerprints(stored, edited, Path("run"))


def test_digests_are_those_that_stored_runs_contain():
    digests = compute_source_digests(SOURCE)
    assert {name: digests[name].split()[0] for name in STORED_DIGESTS} == STORED_DIGESTS


def create_model(activation=nn.ReLU):
    return nn.Sequential(nn.Linear(6, 4), activation(), nn.Linear(4, 3))


def create_loss(smoothing):
    return nn.CrossEntropyLoss(label_smoothing=smoothing)


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.is_file()}


def test_a_run_resumes_with_a_new_instance_but_not_with_another_model_or_loss():
    settings = SETTINGS | {"model": create_model(), "loss": create_loss(0.1), "rounds": 3}
    airsum.run(**settings | {"rounds": 2}, out="run")
    files = read_files("run")
    for change, key in (({"model": create_model(nn.Tanh)}, "model"), ({"loss": create_loss(0.2)}, "training.loss")):
        with pytest.raises(InputError, match=f"started with another {key}, which differs in its structure"):
            airsum.run(**settings | change, out="run")
    assert read_files("run") == files
    resumed = airsum.run(**settings | {"model": create_model(), "loss": create_loss(0.1)}, out="run")
    expected = airsum.run(**settings, out="uninterrupted")
    assert all(resumed.summary[key] == expected.summary[key] for key in ("initial_loss", "final_loss"))


def test_a_variable_that_the_run_itself_changes_does_not_prevent_a_resume():
    batch_sizes = []

    def compute_loss(outputs, labels):
        batch_sizes.append(len(labels))
        return nn.functional.cross_entropy(outputs, labels)

    for round_count in (1, 2):
        result = airsum.run(**SETTINGS, model=create_model(), loss=compute_loss, rounds=round_count, out="run")
    assert result.summary["rounds"] == 2


@pytest.mark.usefixtures("_without_workers")
def test_a_sweep_rejects_another_model_and_other_initial_weights():
    model = create_model()
    airsum.sweep(**SETTINGS, model=model, rounds=1, out="sweep")
    files = read_files("sweep")
    for other_model, component in ((create_model(nn.Tanh), "its structure"), (create_model(), "its initial weights")):
        with pytest.raises(InputError, match=f"another model, which differs in {component}"):
            airsum.sweep(**SETTINGS, model=other_model, rounds=1, seeds=2, out="sweep")
    assert read_files("sweep") == files
    assert (airsum.sweep(**SETTINGS, model=model, rounds=1, seeds=2, out="sweep").dataset.status == 1).all()


@pytest.mark.usefixtures("_without_workers")
def test_an_edit_to_a_module_that_named_code_imports_is_rejected(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("edited_model.py").write_text("import edited_layers\ndef build(): return edited_layers.create_layer()")
    layers_source = "import torch\ndef create_layer(): return torch.nn.Linear(6, 3, bias={})"
    Path("edited_layers.py").write_text(layers_source.format(True))
    settings = SETTINGS | {"model": "edited_model:build", "rounds": 1}
    airsum.run(**settings, out="run")
    airsum.sweep(**settings, out="sweep")

    Path("edited_layers.py").write_text(layers_source.format(False))
    with pytest.raises(InputError, match="another model, which differs in the code of create_layer"):
        airsum.sweep(**settings, seeds=2, out="sweep")
    with pytest.raises(InputError, match="edited after it was imported"):
        airsum.sweep(**settings, out="stale")
    del sys.modules["edited_model"], sys.modules["edited_layers"]
    with pytest.raises(InputError, match="another model, which differs in the code of create_layer"):
        airsum.run(**settings | {"rounds": 2}, out="run")
