"""The client mod and its strategy on Flower's real SuperLink and three SuperNodes, on loopback and emulated Plutos."""

import json
import os
import socket
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import flwr
import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, RecordDict
from flwr.supercore.task_identity import TaskIdentity

import airsum
from airsum.flower_fleet import OverTheAirFleet, OverTheAirMod
from hil.remote.keys import generate_keys
from sim_backend.emulator.remote_files import write_remote_files
from tests.remote_processes import BIN_DIRECTORY, TIMEOUT_S, ProcessGroup, update_yaml

PROJECT = """
[project]
name = "fleet"
version = "1.0.0"
description = "A test of airsum"
license = "MIT"
dependencies = []

[tool.flwr.app]
publisher = "airsum"

[tool.flwr.app.components]
serverapp = "fleet_app:server_app"
clientapp = "fleet_app:client_app"

[tool.flwr.app.config]
directory = ""
"""
APP = '''
import json
from pathlib import Path

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

import airsum
from airsum.flower_fleet import OverTheAirFleet, OverTheAirMod

client_app = ClientApp(mods=[OverTheAirMod()])
server_app = ServerApp()


@client_app.train()
def train(message, context):
    """Move halfway to the node's optimum."""
    index, arrays = context.node_config["partition-id"], message.content["arrays"]
    optimum = np.random.default_rng(index).normal(size=2000)
    trained = {"w": (arrays["w"].numpy() + optimum) / 2, "steps": np.asarray(arrays["steps"].numpy() + 1)}
    record = ArrayRecord({name: Array(values) for name, values in trained.items()})
    metrics = MetricRecord({"num-examples": index + 1, "loss": 6.0 * index})
    return Message(RecordDict({"arrays": record, "metrics": metrics}), reply_to=message)


@server_app.main()
def main(grid, context):
    directory, uploaded_array_counts, pull_messages = Path(context.run_config["directory"]), [], grid.pull_messages

    def pull_and_count(message_ids):
        replies = list(pull_messages(message_ids))
        uploaded_array_counts.extend(len(reply.content.array_records) for reply in replies if reply.has_content())
        return replies

    grid.pull_messages = pull_and_count
    initial_arrays = ArrayRecord({"w": Array(np.zeros(2000)), "steps": Array(np.array(0))})
    with airsum.connect(directory / "server.yaml") as air:
        strategy = OverTheAirFleet(air, reply_timeout_s=300, fraction_evaluate=0, min_train_nodes=3)
        result = strategy.start(grid, initial_arrays, num_rounds=2)
    outcome = {name: array.numpy().tolist() for name, array in result.arrays.items()}
    outcome |= {"uploaded_array_counts": uploaded_array_counts, "loss": result.train_metrics_clientapp[2]["loss"]}
    (directory / "outcome.json").write_text(json.dumps(outcome))
'''


def find_free_ports(port_count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(port_count)]


def is_listening(port):
    with socket.socket() as client:
        return not client.connect_ex(("127.0.0.1", port))


def test_flower_trains_with_updates_that_cross_only_the_air(tmp_path, airsum_emulate):
    server_path, *device_paths = write_remote_files(
        airsum_emulate(devices=3, mirrors={"count": 2}, clock="measured"), tmp_path
    )
    update_yaml(server_path, deadline_s=TIMEOUT_S)
    link_port, *node_ports = find_free_ports(4)
    link_address = f"127.0.0.1:{link_port}"
    for path, text in {
        "app/pyproject.toml": PROJECT,
        "app/fleet_app.py": APP,
        "home/config.toml": f'[superlink]\n[superlink.test]\naddress = "{link_address}"\ninsecure = true',
    }.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(text)
    flower_programs = Path(flwr.__file__).parents[1] / "bin"  # That of `pip install --target`.
    environment = {
        "PATH": os.pathsep.join([str(flower_programs), str(BIN_DIRECTORY), os.environ["PATH"]]),
        "FLWR_HOME": str(tmp_path / "home"),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    }
    listen_options = ["--insecure", "--host", "127.0.0.1", "--port"]

    with ProcessGroup(tmp_path) as processes:
        processes.start("superlink", "flower-superlink", *listen_options, link_port, environment=environment)
        processes.wait_until(lambda: is_listening(link_port), "the SuperLink listens")
        for index, (path, port) in enumerate(zip(device_paths, node_ports, strict=True)):
            node_options = [
                "--superlink",
                link_address,
                "--node-config",
                f'airsum-device="{path}" partition-id={index}',
            ]
            processes.start(
                f"node-{index}",
                *("flower-supernode", *listen_options, port, *node_options),
                environment=environment | {"FLWR_HOME": str(tmp_path / f"home-{index}")},
            )
        run_options = ["--stream", "--run-config", f'directory="{tmp_path}"']
        processes.start("run", "flwr", "run", "app", "test", *run_options, environment=environment)
        processes.wait_for_exit("run")
        assert (tmp_path / "outcome.json").exists(), processes.read_log("run")

    outcome = json.loads((tmp_path / "outcome.json").read_text())
    optima = [np.random.default_rng(index).normal(size=2000) for index in range(3)]
    expected = 0.75 * np.average(optima, axis=0, weights=[1, 2, 3])
    assert 0 < np.mean((outcome["w"] - expected) ** 2) < 0.01 * np.mean(expected**2)
    assert (outcome["steps"], outcome["loss"]) == (2, 8)
    assert outcome["uploaded_array_counts"] == [0] * 9


def create_node_context(tmp_path, **extra_settings):
    generate_keys(tmp_path, 2)
    device_settings = {"server": "127.0.0.1:5600", "key": "device-1.key", "carriers_hz": [915e6]}
    device_settings["radio"] = {"uri": "ip:127.0.0.1:30431", "gain_db": -20}
    (tmp_path / "device.yaml").write_text(json.dumps(device_settings | extra_settings))
    return SimpleNamespace(node_config={"airsum-device": str(tmp_path / "device.yaml")})


@pytest.mark.parametrize("message_type", ["evaluate", "query", "query.statistics"])
def test_only_a_node_without_privacy_answers_other_messages_than_train(tmp_path, message_type):
    message = Message(RecordDict(), 5, message_type)
    assert OverTheAirMod()(message, create_node_context(tmp_path), lambda *_: "reply") == "reply"
    private_context = create_node_context(tmp_path, privacy={"epsilon": 8, "clip_norm": 1, "rounds": 3})
    with pytest.raises(airsum.InputError, match="fraction_evaluate=0"):
        OverTheAirMod()(message, private_context, lambda *_: pytest.fail("the client app was called"))


def test_mod_identifies_its_device_without_training(tmp_path):
    context = create_node_context(tmp_path)
    request = Message(RecordDict({"airsum": ConfigRecord({"request": "device"})}), 5, "train")
    assert dict(OverTheAirMod()(request, context, None).content["airsum"]) == {"device": 1}


def test_mod_without_a_device_file_does_not_train_but_evaluates():
    context = SimpleNamespace(node_config={})
    with pytest.raises(airsum.InputError, match="--node-config 'airsum-device="):
        OverTheAirMod()(Message(RecordDict(), 5, "train"), context, None)
    assert OverTheAirMod()(Message(RecordDict(), 5, "evaluate"), context, lambda *_: "reply") == "reply"


def test_a_node_without_the_mod_never_receives_the_model():
    sent_messages = []

    def push_messages(messages):
        sent_messages.extend(messages)
        return ["id"]

    def pull_messages(message_ids):
        vars(sent_messages[-1].metadata)["_message_id"] = "id"
        return [Message(Error(0, "KeyError: 'arrays'"), reply_to=sent_messages[-1])]

    grid = SimpleNamespace(get_node_ids=lambda: [5], push_messages=push_messages, pull_messages=pull_messages)
    strategy = OverTheAirFleet(SimpleNamespace(devices=1), min_train_nodes=1, min_available_nodes=1)
    assert not strategy.configure_train(1, ArrayRecord({"w": Array(np.ones(3))}), ConfigRecord(), grid)
    assert strategy.aggregate_train(1, []) == (None, None)
    assert [len(message.content.array_records) for message in sent_messages] == [0]


@pytest.fixture(autouse=True)
def _server_app_identity(monkeypatch):
    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)
