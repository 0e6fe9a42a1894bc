"""The tutorial of docs/remote.md, and the files that the emulator writes for it."""

import re

import pytest
import yaml

from hil.bench.settings import load_bench
from hil.errors import InputError
from hil.remote.device_settings import load_device_settings
from hil.results.runs import read_run
from sim_backend.emulator.remote_files import write_remote_files
from tests.manual import ROOT
from tests.remote_processes import update_yaml

pytestmark = pytest.mark.slow


@pytest.mark.usefixtures("skip_reports")
def test_tutorial_trains_on_two_device_processes(run_manual_page):
    run_manual_page("docs/remote.md")
    run = read_run("runs/remote")
    assert run.series("participants").tolist() == [2, 2]
    assert run.summary["final_loss"] < run.summary["initial_loss"]


def test_example_files_are_valid():
    """They have addresses on a real network, so they are only parsed."""
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / "remote.md").read_text(), re.DOTALL)
    server_settings, device_settings = map(yaml.safe_load, blocks[1:])
    assert load_bench(server_settings).carrier_hz in load_device_settings(device_settings)[0].carriers_hz


def test_rewritten_files_keep_the_keys_and_a_devices_model(airsum_emulate, tmp_path):
    device_path = write_remote_files(airsum_emulate(), tmp_path)[1]
    update_yaml(device_path, model="cnn")
    key = (tmp_path / "keys" / "device-0.key").read_bytes()
    emulator = airsum_emulate()
    write_remote_files(emulator, tmp_path)
    settings = load_device_settings(device_path)[0]
    assert (settings.model, settings.radio.uri) == ("cnn", emulator.transmitters[0].uri)
    assert settings.key.read_bytes() == key


def test_a_users_file_is_not_overwritten(airsum_emulate, tmp_path):
    (tmp_path / "device-1.yaml").write_text("model: cnn\n")
    with pytest.raises(InputError, match=r"device-1\.yaml was not written by airsum-emulate"):
        write_remote_files(airsum_emulate(), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["device-1.yaml"]


@pytest.mark.parametrize("options", [{"shared_receiver": True}, {"devices": 4, "transmitters": 2}], ids=str)
def test_shared_radios_are_rejected(airsum_emulate, tmp_path, options):
    with pytest.raises(InputError, match="share"):
        write_remote_files(airsum_emulate(**options), tmp_path)
