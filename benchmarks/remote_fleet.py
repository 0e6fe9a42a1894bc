"""Remote devices against one host, on emulated Plutos with `measured` clocks. Run it from the repository's root.

python -m benchmarks.remote_fleet training [--seeds 11 12 13] [--rounds 10]
python -m benchmarks.remote_fleet sums [--seeds 11 12 13] [--rounds 10] [--latency-s 0.06] [--packing iq]
python -m benchmarks.remote_fleet delay [--seeds 11 12 13] [--rounds 10] [--latency-s 0.06] [--stall-s 0.1]
python -m benchmarks.remote_fleet lease [--seeds 11 12 13]

`delay` and `lease` run on the wall clock. They require root, and Debian's iproute2, vde-switch and vde-wirefilter.
If the emulator, the server and the devices share two cores, add `--sample-rate-hz 521e3 --latency-s 0.08`.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np

import airsum
from hil.experiments.configuration.experiment import DEMO_EXPERIMENT
from sim_backend.emulator.emulator import Emulator
from sim_backend.emulator.remote_files import write_remote_files
from tests import remote_sums, remote_timeouts
from tests.network_namespaces import start_sums
from tests.remote_processes import TIMEOUT_S, ProcessGroup, update_yaml

BENCH = {"devices": 3, "carrier_hz": 915e6, "clock": "measured", "mirrors": {"count": 2}}
IMPAIRMENTS = 10, 5, 0
"""The delay and the jitter in ms, and the loss in percent."""
STALL_INTERVAL_S = 1.5
LEASE_SCRIPT = """
import os, signal, subprocess, sys, time
from sim_backend.emulator.control import RemoteControl

emulator, (event, server_pid) = RemoteControl("server.yaml"), sys.argv[1:]
assert all(radio["on_air"] for radio in emulator.status()["radios"][1:])
start_s = time.monotonic()
if event == "kill":
    os.kill(int(server_pid), signal.SIGKILL)
else:
    subprocess.run(["ip", "link", "set", "near", "down"], check=True)
while any(radio["on_air"] for radio in emulator.status()["radios"][1:]):
    time.sleep(0.01)
print(time.monotonic() - start_s)
"""
"""It runs in the devices' namespace, and prints an upper bound on the time until every transmitter's LO is off."""


def compare_training(options: argparse.Namespace) -> None:
    """Train the demo experiment in lock-step, on one host and then on three device processes."""
    remote_timeouts.extend_timeouts()
    for seed in options.seeds:
        keys = {"seed": seed, "rounds": options.rounds, "model": options.model}
        with Emulator(BENCH, seed=seed, lock_step=True) as emulator:
            results = {"one host": airsum.run(DEMO_EXPERIMENT, bench=emulator.pluto_bench(), **keys)}
        with (
            tempfile.TemporaryDirectory() as directory,
            Emulator(BENCH, seed=seed, lock_step=True) as emulator,
            ProcessGroup(directory) as processes,
        ):
            server_path, *device_paths = write_remote_files(emulator, Path(directory))
            update_yaml(server_path, deadline_s=TIMEOUT_S)
            for path in device_paths:
                update_yaml(path, model=options.model)
                command = [sys.executable, "-P", remote_timeouts.__file__, "device", path, "--once"]
                os.write(processes.start(path.stem, *command).stdin.fileno(), b"\n")
            results["remote"] = airsum.run(DEMO_EXPERIMENT, bench=server_path, **keys)
            for path in device_paths:
                processes.wait_for_exit(path.stem)
        for name, result in results.items():
            table = result.table
            print(
                f"seed {seed}, {name}: accuracy {table.accuracy.iloc[-1]:.2%}, "
                f"median estimated NMSE {table.estimated_nmse_db.median():.1f} dB, "
                f"{(table.participants < BENCH['devices']).sum()} rounds without every device",
                flush=True,
            )


def compare_sums(options: argparse.Namespace) -> None:
    """Sum the same random vectors in lock-step, on one host and then with remote devices, against the true mean."""
    remote_timeouts.extend_timeouts()
    bench, scheme = BENCH | {"latency_s": options.latency_s}, {"objective": "mse", "packing": options.packing}
    rows = [
        [remote_sums.draw_update(index, round_index, options.length) for index in range(BENCH["devices"])]
        for round_index in range(options.rounds)
    ]
    for seed in options.seeds:
        with (
            Emulator(bench, seed=seed, lock_step=True) as emulator,
            airsum.connect(emulator.pluto_bench(), scheme=scheme) as air,
        ):
            means = {"one host": [air.mean(updates) for updates in rows]}
        with tempfile.TemporaryDirectory() as directory, Emulator(bench, seed=seed, lock_step=True) as emulator:
            server_path, *device_paths = write_remote_files(emulator, Path(directory))
            with ThreadPoolExecutor() as executor, airsum.connect(server_path, scheme=scheme) as air:
                for path in device_paths:
                    executor.submit(remote_sums.run_device, path, options.rounds, options.length)
                means["remote"] = [air.receive_mean() for _ in rows]
        expected = np.mean(rows, axis=1)
        for name, actual in means.items():
            errors_db = 10 * np.log10(np.mean((actual - expected) ** 2, axis=1) / np.mean(expected**2, axis=1))
            print(f"seed {seed}, {name}: {_describe_errors(errors_db)}", flush=True)


def measure_delay(options: argparse.Namespace) -> None:
    """Sum random vectors with the server in another network namespace, and score them against the true mean.

    With `stall_s`, the network repeatedly delivers nothing for that long, so that corrections are late.
    """
    bench = BENCH | {"latency_s": options.latency_s, "sample_rate_hz": options.sample_rate_hz}
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as directory, ProcessGroup(directory) as processes:
            start_sums(processes, bench, ["--seed", seed], IMPAIRMENTS, [options.rounds, options.length])
            stall_count = 0
            while options.stall_s and _wait_for_sums(processes) < options.rounds:
                os.kill(processes.get_pid("wire"), signal.SIGSTOP)
                time.sleep(options.stall_s)
                os.kill(processes.get_pid("wire"), signal.SIGCONT)
                time.sleep(STALL_INTERVAL_S)
                stall_count += 1
            processes.wait_for_exit("server")
            records = remote_sums.read_records(processes.read_log("server"))
        counts = {key: sum(record.get(key, 0) for record in records) for key in ("resends", "relocks")}
        print(
            f"seed {seed}: {_describe_errors([record['nmse_db'] for record in records])}, "
            f"{stall_count} stalls, {counts['resends']} retransmissions, {counts['relocks']} relocks",
            flush=True,
        )


def measure_lease(options: argparse.Namespace) -> None:
    """Kill the server, or cut its link, after the first sum, and time the emulated radios until all are silent."""
    bench = BENCH | {"latency_s": options.latency_s, "sample_rate_hz": options.sample_rate_hz}
    for seed, event in product(options.seeds, ["kill", "cut"]):
        with tempfile.TemporaryDirectory() as directory, ProcessGroup(directory) as processes:
            prefix = start_sums(processes, bench, ["--seed", seed], IMPAIRMENTS, [10**6, options.length])
            _wait_for_sums(processes)
            command = [*prefix, sys.executable, "-c", LEASE_SCRIPT, event, str(processes.get_pid("server"))]
            output = subprocess.check_output(command, cwd=directory, timeout=TIMEOUT_S)
        print(f"seed {seed}, {event}: every radio is silent after {float(output):.2f} s", flush=True)


def _wait_for_sums(processes: ProcessGroup) -> int:
    """Wait for the server's first sum, and return how many it has received."""
    return len(processes.wait_until(lambda: remote_sums.read_records(processes.read_log("server")), "a sum arrives"))


def _describe_errors(errors_db: Sequence[float]) -> str:
    return f"median NMSE {np.median(errors_db):.1f} dB, worst {max(errors_db):.1f} dB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    measurements = {"training": compare_training, "sums": compare_sums, "delay": measure_delay, "lease": measure_lease}
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13])
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--model", default="mlp")
    parser.add_argument("--latency-s", type=float, default=0.06)
    parser.add_argument("--sample-rate-hz", type=float, default=1e6)
    parser.add_argument("--packing", choices=["real", "iq"], default="iq")
    parser.add_argument("--stall-s", type=float, default=0.0)
    parser.add_argument("--length", type=int, default=20_000)
    options = parser.parse_args()
    measurements[options.measurement](options)


if __name__ == "__main__":
    main()
