"""`airsum run` and three `airsum device` processes on emulated Plutos, with `kill -9` of a device and of the server."""

import json
import re
import sys
import urllib.request

import numpy as np
import pytest
import yaml

from hil.results import runs
from sim_backend.emulator.remote_files import write_remote_files
from tests import remote_timeouts
from tests.remote_processes import TIMEOUT_S, ProcessGroup, update_yaml

pytestmark = pytest.mark.slow

DATA_MODULE = """
import numpy as np

def load_samples(seed, sample_count):
    labels = np.arange(sample_count) % 4
    inputs = np.random.default_rng(seed).normal(size=(sample_count, 200)) + np.repeat(np.eye(4), 50, 1)[labels]
    return inputs.astype(np.float32), labels

def load_data():
    return load_samples({seed}, 40), load_samples(100, 40)
"""
EXPERIMENT = {
    "rounds": 10_000,
    "evaluate_every": 1,
    "model": "logistic",
    "data": {"name": "server_data:load_data"},
    "training": {"learning_rate": 0.03},
    "compression": {"kind": "sketch", "values": 400},
}


def test_a_run_survives_a_killed_device_and_resumes_after_a_killed_server(tmp_path, airsum_emulate):
    emulator = airsum_emulate(devices=3, mirrors={"count": 1}, clock="measured")
    server_path, *device_paths = write_remote_files(emulator, tmp_path)
    update_yaml(server_path, deadline_s=TIMEOUT_S)
    (tmp_path / "server_data.py").write_text(DATA_MODULE.format(seed=50))
    (tmp_path / "experiment.yaml").write_text(yaml.safe_dump(EXPERIMENT))
    for index, path in enumerate(device_paths):
        (tmp_path / f"data_{index}.py").write_text(DATA_MODULE.format(seed=index))
        update_yaml(path, model="logistic", data={"name": f"data_{index}:load_data"})
    rounds_path = tmp_path / "run" / runs.ROUNDS_FILE

    def read_records():
        return [*map(json.loads, rounds_path.read_text().split("\n")[:-1])] if rounds_path.exists() else []

    def wait_for_round(senders, first_round):
        """Return the first record from `first_round` on whose round used `senders`. None means all devices."""
        return processes.wait_until(
            lambda: next(
                (
                    record
                    for record in read_records()[first_round - 1 :]
                    if record["senders"] == senders and record["participants"] == len(senders or device_paths)
                ),
                None,
            ),
            f"a round uses the devices {senders}",
        )

    def is_any_on_air(plutos):
        return any(pluto.on_air for pluto in plutos)

    def start_commands(*names):
        for name in names:
            waiting_processes[name].stdin.write(b"\n")
            waiting_processes[name].stdin.flush()

    commands = {f"device-{index}": ["device", path] for index, path in enumerate(device_paths)}
    commands["server"] = ["run", "experiment.yaml", "--bench", server_path, "--out", "run", "--live"]
    commands |= {"new-device": commands["device-2"], "new-server": ["run", "--out", "run", "--resume"]}
    with ProcessGroup(tmp_path) as processes:
        waiting_processes = {
            name: processes.start(name, sys.executable, "-P", remote_timeouts.__file__, *arguments)
            for name, arguments in commands.items()
        }
        processes.wait_until(
            lambda: all(remote_timeouts.READY_TEXT in processes.read_log(name) for name in commands), "all are ready"
        )
        start_commands("device-0", "device-1", "device-2", "server")
        record = wait_for_round(None, 1)
        assert record["nmse_db"] is None
        assert record["estimated_nmse_db"] < -15
        page_url = re.search(r"http://127\.0\.0\.1:\d+\S*", processes.read_log("server"))[0]
        with urllib.request.urlopen(page_url) as response:
            assert response.status == 200

        processes.kill("device-2")
        record = wait_for_round([0, 1], len(read_records()) + 1)
        assert record["fault"].startswith("device 2 was left out: its connection has closed")
        for record in read_records():  # The kill may have interrupted any of them. All devices have equal weights.
            assert np.mean(record["arriving_weight"]) == pytest.approx(1, abs=0.1) or record["skipped"]
        processes.wait_until(lambda: not is_any_on_air(emulator.transmitters[2:]), "the killed device's radio is muted")
        start_commands("new-device")
        wait_for_round(None, len(read_records()) + 1)

        processes.wait_until(lambda: runs.read_summary(tmp_path / "run")["rounds"], "a checkpoint has a round")
        assert is_any_on_air(emulator.transmitters)
        processes.kill("server")
        processes.wait_until(lambda: not is_any_on_air(emulator.transmitters), "every radio is muted")
        first_new_round = len(read_records()) + 1
        start_commands("new-server")
        record = wait_for_round(None, first_new_round)
        assert len(list(tmp_path.glob(f"device-?-state/*/round-{record['round']}.pt"))) == 3

    records = read_records()
    assert [record["round"] for record in records] == list(range(1, len(records) + 1))
    assert record["accuracy"] > 0.9
    assert len(list(tmp_path.glob("device-?-state/*"))) == 3, "the resumed run must keep its identifier"
