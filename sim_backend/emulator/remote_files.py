"""Writes the files with which a server and its devices share a running emulator's radios on one machine."""

import socket
from pathlib import Path
from typing import Any

from hil.errors import InputError
from hil.remote.keys import SERVER_KEY_FILE, generate_keys, get_device_key_path
from hil.settings import read_yaml
from sim_backend.emulator import bench_file
from sim_backend.emulator.emulator import Emulator
from sim_backend.emulator.server import HOST

KEY_DIRECTORY = Path("keys")
DEFAULT_WORKLOAD = {"model": "mlp", "data": {"name": "mnist-5k"}}
"""The model and the data of the demo experiment."""
USER_KEYS = ("model", "data", "training", "privacy", "allowed_imports", "state_directory")
"""The keys of a device's file that are kept when the file is written again."""


def write_remote_files(emulator: Emulator, output_directory: Path) -> list[Path]:
    """Write `server.yaml`, a `device-N.yaml` for each transmitter and their keys, and return the YAML files' paths."""
    server_settings = emulator.pluto_bench()
    radios = server_settings.pop("transmitters")
    if emulator.receiver in emulator.transmitters:
        raise InputError("--shared-receiver: a remote bench's server and devices cannot share a radio")
    if "devices" in server_settings:
        raise InputError(
            f"devices: a remote bench has one radio for each device, but {server_settings['devices']} devices share "
            f"{len(radios)} transmitters"
        )
    server_path = output_directory / "server.yaml"
    device_paths = [output_directory / f"device-{index}.yaml" for index in range(len(radios))]
    output_directory.mkdir(parents=True, exist_ok=True)
    for path in (server_path, *device_paths):
        bench_file.validate_destination(path)
    user_settings = [_read_user_settings(path) for path in device_paths]
    generate_keys(output_directory / KEY_DIRECTORY, len(radios))

    address = f"{HOST}:{_find_free_port()}"
    server_settings |= {
        "backend": "remote",
        "listen": address,
        "key": str(KEY_DIRECTORY / SERVER_KEY_FILE),
        "devices": len(radios),
    }
    if emulator.lock_step:  # Simulated time waits for every stream, so no correction can be late.
        server_settings["extrapolation_s"] = 0
    for index, (path, radio) in enumerate(zip(device_paths, radios, strict=True)):
        device_settings = {
            "server": address,
            "key": str(get_device_key_path(KEY_DIRECTORY, index)),
            "radio": radio,
            "carriers_hz": list(emulator.bench.all_carriers_hz),
            "max_sample_rate_hz": emulator.bench.sample_rate_hz,
        }
        bench_file.write_bench_file(path, device_settings | user_settings[index], emulator.control_port)
    bench_file.write_bench_file(server_path, server_settings, emulator.control_port)
    return [server_path, *device_paths]


def _read_user_settings(device_path: Path) -> dict[str, Any]:
    stored_settings = read_yaml(device_path) if device_path.exists() and device_path.stat().st_size else {}
    return DEFAULT_WORKLOAD | {key: stored_settings[key] for key in USER_KEYS if key in stored_settings}


def _find_free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])
