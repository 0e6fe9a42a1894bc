"""Remote benches on loopback."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np

import airsum
from hil.remote.keys import generate_keys, get_device_key_path

TIMEOUT_S = 120


def find_free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def create_settings(emulator, key_directory, **overrides):
    """Return the settings of the server, and a list with those of each device, for a lock-step emulator."""
    server = emulator.pluto_bench()
    radios, address = server.pop("transmitters"), find_free_address()
    key_path = generate_keys(key_directory, len(radios)).server_path
    server |= {"backend": "remote", "listen": address, "key": str(key_path), "devices": len(radios)}
    server |= {"extrapolation_s": 0, "join_timeout_s": TIMEOUT_S, "deadline_s": TIMEOUT_S}
    devices = [
        {
            "server": address,
            "key": str(get_device_key_path(key_directory, index)),
            "radio": radio,
            "carriers_hz": list(emulator.bench.all_carriers_hz),
            "join_timeout_s": TIMEOUT_S,
        }
        for index, radio in enumerate(radios)
    ]
    return server | overrides, devices


class DeviceThreads(ExitStack):
    """Joins devices, and calls their blocking methods, concurrently."""

    def __init__(self):
        super().__init__()
        self.executor = ThreadPoolExecutor(8)
        self.callback(self.executor.shutdown, wait=False)

    def join_all(self, device_settings):
        return list(self.executor.map(lambda settings: self.enter_context(airsum.join(settings)), device_settings))

    def send_all(self, devices, updates, weights=None):
        weights = weights or [1] * len(devices)
        return [
            self.executor.submit(device.send_update, update, weight)
            for device, update, weight in zip(devices, updates, weights, strict=True)
        ]


def get_results(futures):
    return [future.result(TIMEOUT_S) for future in futures]


def compute_nmse_db(estimate, expected):
    return 10 * np.log10(np.mean((estimate - expected) ** 2) / np.mean(expected**2))
