"""The programs of a server and its devices that average random vectors, which both can draw from the same seeds.

python -m tests.remote_sums server|device FILE ROUND_COUNT LENGTH [--long-timeouts]
"""

import json
import sys

import numpy as np

import airsum
from tests.remote_timeouts import extend_timeouts

SUM_DEFAULTS = {"objective": "mse", "packing": "real"}
"""The scheme of `airsum sum`. The default for training accepts more error to save air time."""


def draw_update(device_index, round_index, length):
    return np.random.default_rng([device_index, round_index]).standard_normal(length, np.float32)


def run_device(device_path, round_count, length):
    with airsum.join(device_path) as device:
        for round_index in range(round_count):
            device.send_update(draw_update(device.index, round_index, length))


def run_server(bench_path, round_count, length):
    """Print each round's record as JSON, with the true NMSE against the mean of all devices."""
    with airsum.connect(bench_path, scheme=SUM_DEFAULTS) as air:
        for round_index in range(round_count):
            actual = air.receive_mean()
            expected = np.mean([draw_update(index, round_index, length) for index in range(air.devices)], axis=0)
            nmse_db = 10 * np.log10(np.mean((actual - expected) ** 2) / np.mean(expected**2))
            print(json.dumps(air.rounds[-1] | {"nmse_db": float(nmse_db)}), flush=True)


def read_records(server_output):
    return [json.loads(line) for line in server_output.splitlines() if line.startswith("{")]


if __name__ == "__main__":
    if "--long-timeouts" in sys.argv:
        extend_timeouts()
    {"server": run_server, "device": run_device}[sys.argv[1]](sys.argv[2], *map(int, sys.argv[3:5]))
    assert sys.argv[1] == "server" or "torch" not in sys.modules
