"""`airsum keygen` and the key files."""

import json
import stat

import pytest

from hil.cli.main import build_app
from hil.errors import InputError
from hil.remote.keys import generate_keys, load_device_keys, load_server_keys


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_server_and_devices_list_each_others_public_keys(tmp_path):
    build_app()(["keygen", str(tmp_path / "keys"), "--devices", "2"], standalone_mode=False)
    server = load_server_keys(tmp_path / "keys" / "server.key")
    devices = [load_device_keys(tmp_path / "keys" / f"device-{index}.key") for index in range(2)]
    assert [device.index for device in devices] == [0, 1]
    assert server.device_public_keys == tuple(device.public_key for device in devices)
    assert {device.server_public_key for device in devices} == {server.public_key}


def test_each_secret_key_is_in_one_private_file(tmp_path):
    generate_keys(tmp_path, 2)
    contents = [json.loads(content) for content in read_files(tmp_path).values()]
    for content in contents:
        assert sum(json.dumps(content["secret_key"]) in json.dumps(other) for other in contents) == 1
    assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()] == [0o600] * 3


def test_a_larger_count_adds_devices_and_keeps_existing_keys(tmp_path):
    generate_keys(tmp_path, 2)
    old_server, old_files = load_server_keys(tmp_path / "server.key"), read_files(tmp_path)
    generate_keys(tmp_path, 1)
    assert read_files(tmp_path) == old_files
    assert generate_keys(tmp_path, 3).device_paths == [tmp_path / "device-2.key"]
    server = load_server_keys(tmp_path / "server.key")
    assert server.secret_key == old_server.secret_key
    assert server.device_public_keys == (
        *old_server.device_public_keys,
        load_device_keys(tmp_path / "device-2.key").public_key,
    )


def test_the_key_of_another_server_is_not_overwritten(tmp_path):
    (tmp_path / "device-1.key").write_text("another key")
    with pytest.raises(InputError, match=r"device-1\.key exists"):
        generate_keys(tmp_path, 2)
    assert read_files(tmp_path) == {"device-1.key": b"another key"}


def test_a_file_of_the_other_role_is_rejected(tmp_path):
    generate_keys(tmp_path, 1)
    with pytest.raises(InputError, match="is the key of device 0"):
        load_server_keys(tmp_path / "device-0.key")
    with pytest.raises(InputError, match="is the server's key"):
        load_device_keys(tmp_path / "server.key")


@pytest.mark.parametrize("public_key", ["short", "~" * 40, "#" * 40, 7])
def test_a_damaged_file_is_rejected_without_quoting_its_secret_key(tmp_path, public_key):
    generate_keys(tmp_path, 1)
    path = tmp_path / "device-0.key"
    content = json.loads(path.read_text())
    path.write_text(json.dumps(content | {"server_public_key": public_key}))
    with pytest.raises(InputError, match="is damaged") as raised:
        load_device_keys(path)
    assert content["secret_key"][:8] not in str(raised.value)
