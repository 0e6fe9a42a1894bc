"""The CPU time of the physical layer, the waveform simulator and the emulator. All radios are simulated.

usage: python benchmarks/waveform_speed.py PART

rounds     Training rounds of the MLP, side by side with another checkout of airsum: `rounds --baseline DIRECTORY`.
host       The physical layer's and the simulator's CPU time for each second of air time.
memory     The resident memory during `--minutes` of air time.
simulator  The speed of the simulator and of the emulator alone.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections import deque
from contextlib import ExitStack
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from threadpoolctl import threadpool_limits

from hil.bench.settings import load_bench
from hil.experiments.configuration.experiment import BUNDLED_CONFIG_DIRECTORY
from hil.phy.link import RadioLink
from hil.radios.rig import DRIVE_RMS
from hil.radios.streams import BLOCK_SAMPLES
from hil.schemes.registry import make_scheme
from hil.seeds import create_rng
from hil.updates import Dense
from sim_backend.emulator.control import RemoteControl

BENCH = BUNDLED_CONFIG_DIRECTORY / "benches" / "waveform.yaml"
VECTOR_LENGTH = 101_770
ROUND_BENCHES = {}, {"clock": "stock"}, {"devices": 2}, {"devices": 8}, {"devices": 16}
"""Overrides of `BENCH`."""
TRAINING_PROGRAM = """
import json, sys, time
import airsum
from hil.phy.link import RadioLink

def sound_first(link, *arguments, sound=RadioLink.sound):
    global start_s
    RadioLink.sound = sound
    input()
    start_s = time.process_time()
    return sound(link, *arguments)

def report_round(metrics, _):
    global start_s
    print(time.process_time() - start_s, metrics["estimated_nmse_db"], flush=True)
    input()
    start_s = time.process_time()

RadioLink.sound = sound_first
airsum.run(**json.loads(sys.argv[1]), on_round=report_round, evaluate_every=10**6)
"""
"""Runs one round for each line of input, in any release since 0.2.0. The first is timed from its sounding."""
NOISE_BLOCK = np.random.default_rng(0).standard_normal(2 * BLOCK_SAMPLES, np.float32).view(np.complex64) * (
    DRIVE_RMS / 2**0.5
)


def compare_rounds(baseline_directory, overrides, round_count, seed):
    """Alternate single rounds between two processes, so that both checkouts run under the same load."""
    arguments = {"bench": str(BENCH), "model": "mlp", "data": "mnist-5k", "rounds": round_count + 1, "seed": seed}
    arguments |= {f"bench.{key}": value for key, value in overrides.items()}
    results = np.zeros((round_count, 2, 2))
    with ExitStack() as stack:
        processes = []
        for directory in baseline_directory.resolve(), Path(__file__).resolve().parents[1]:
            environment = os.environ | {"PYTHONPATH": str(directory), "OMP_NUM_THREADS": "1"}
            command = [sys.executable, "-P", "-c", TRAINING_PROGRAM, json.dumps(arguments)]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)  # The last round, which evaluates the model, is not run.
        for round_results in results:
            for result, process in zip(round_results, processes, strict=True):
                os.write(process.stdin.fileno(), b"\n")
                result[:] = process.stdout.readline().split()
    times_s, nmse_db = results[..., 0], results[..., 1]
    (baseline_ms, current_ms), ratios = 1000 * np.median(times_s[1:], axis=0), times_s[:, 0] / times_s[:, 1]
    low, median, high = np.quantile(ratios[1:], [0.25, 0.5, 0.75])
    print(
        f"{overrides or 'waveform.yaml'}: {baseline_ms:.0f} -> {current_ms:.0f} ms, {median:.2f} times as fast "
        f"(quartiles {low:.2f} and {high:.2f}); first round {times_s[0, 0]:.2f} -> {times_s[0, 1]:.2f} s; "
        f"median estimated NMSE {np.median(nmse_db[:, 0]):.1f} -> {np.median(nmse_db[:, 1]):.1f} dB",
        flush=True,
    )


class CallRecorder:
    """Records the return values of the simulator's methods, and replays them without the simulator."""

    def __init__(self):
        self.results, self.is_replaying = deque(), False

    def wrap(self, target):
        def wrap_method(method):
            def record_call(*arguments):
                self.results.append(method(*arguments))
                return self.results[-1]

            return (lambda *_: self.results.popleft()) if self.is_replaying else record_call

        members = {name: getattr(target, name) for name in dir(target) if not name.startswith("_")}
        return SimpleNamespace(
            **{name: wrap_method(member) if callable(member) else member for name, member in members.items()}
        )


def run_rounds(device_count, wrap=lambda component: component, clock="stock", **scheme_settings):
    """Yield the simulated time after each round, with almost no pause between bursts."""
    bench = load_bench(BENCH, {"devices": device_count, "clock": clock, "training_s": 0})
    updates = Dense(
        np.random.default_rng(0).standard_normal((device_count, VECTOR_LENGTH), dtype=np.float32),
        np.arange(device_count),
    )
    scheme, weights = make_scheme(scheme_settings, task="sum"), np.full(device_count, 1 / device_count)
    with bench.open(0) as rig:
        components = {name: wrap(getattr(rig, name)) for name in ("receiver", "mirrors", "clock")}
        with RadioLink(replace(rig, transmitters=list(map(wrap, rig.transmitters)), **components), bench) as link:
            for index in count(1):
                link.begin_round(index)
                scheme.aggregate(updates, weights, link, create_rng(0, "scheme", index))
                yield link.time_s


def measure_speed(device_count, timed_round_count=12, **settings):
    """Run the same rounds twice, the second time from the recording, to separate host and simulator CPU time."""
    recorder, cpu_ratios = CallRecorder(), []
    for recorder.is_replaying in (False, True):
        times_s = run_rounds(device_count, recorder.wrap, **settings)
        first_s, start_s = next(times_s), time.process_time()
        *_, last_s = islice(times_s, timed_round_count)
        cpu_ratios.append((time.process_time() - start_s) / (last_s - first_s))
    print(
        f"{device_count} transmitters, CPU time over air time: host {cpu_ratios[1]:.2f}, "
        f"simulator {cpu_ratios[0] - cpu_ratios[1]:.2f}"
    )


def measure_memory(minutes):
    sizes_mb = []
    for time_s in run_rounds(4):
        if time_s > 60 * (len(sizes_mb) + 1):
            sizes_mb.append(int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6)
        if len(sizes_mb) == minutes:
            break
    print("resident MB after each minute of air time:", *(f"{size:.1f}" for size in sizes_mb))


def stream_noise(rig, bench, duration_s):
    """Stream noise from every transmitter for `duration_s`, with no signal processing on the host."""
    rig.receiver.flush()
    for index in range(round(duration_s / bench.block_s)):
        for transmitter in rig.transmitters * (1 if index else bench.lead_blocks):
            transmitter.write(NOISE_BLOCK)
        rig.receiver.read()


def measure_simulator(transmitter_count, duration_s):
    bench = load_bench(BENCH, {"devices": transmitter_count, "clock": "stock"})
    with bench.open(0) as rig:
        stream_noise(rig, bench, 0.1)
        start_s = time.process_time()
        stream_noise(rig, bench, duration_s)
        print(
            f"simulator, {transmitter_count:2} transmitters: "
            f"{duration_s / (time.process_time() - start_s):.1f} times real time"
        )


def measure_emulator(duration_s):
    with tempfile.TemporaryDirectory() as temp_directory:
        bench_path = Path(temp_directory, "pluto.yaml")
        command = [
            Path(sys.executable).with_name("airsum-emulate"),
            BENCH,
            "--write",
            bench_path,
            "--set",
            "clock=stock",
        ]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                next(line for line in process.stdout if line.startswith("Wrote"))
                bench, control = load_bench(bench_path), RemoteControl(bench_path)
                with bench.open(0) as rig:
                    start_status = control.status()
                    stream_noise(rig, bench, duration_s)
                    end_status = control.status()
            finally:
                process.terminate()
    core_fraction = (end_status["cpu_s"] - start_status["cpu_s"]) / (end_status["time_s"] - start_status["time_s"])
    print(f"emulator,   4 transmitters: {core_fraction:.2f} of a core, by the wall clock")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["rounds", "host", "memory", "simulator"])
    parser.add_argument("--baseline", type=Path, help="the other checkout, such as one of release 0.2.0")
    parser.add_argument("--benches", type=json.loads, nargs="+", default=ROUND_BENCHES, help="overrides, as JSON")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--minutes", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=10, help="the air time of each measurement of the simulator")
    arguments = parser.parse_args()
    if arguments.part == "rounds" and not (arguments.baseline and (arguments.baseline / "airsum").is_dir()):
        parser.error("rounds requires --baseline, the root directory of a checkout of airsum")
    with threadpool_limits(1):
        match arguments.part:
            case "rounds":
                for overrides in arguments.benches:
                    compare_rounds(arguments.baseline, overrides, arguments.rounds, arguments.seed)
            case "host":
                measure_speed(4)
                measure_speed(8)
                measure_speed(32, clock="measured", phases=1, packing="iq")
            case "memory":
                measure_memory(arguments.minutes)
            case "simulator":
                for transmitter_count in (4, 8, 16):
                    measure_simulator(transmitter_count, arguments.seconds)
                measure_emulator(arguments.seconds)


if __name__ == "__main__":
    main()
