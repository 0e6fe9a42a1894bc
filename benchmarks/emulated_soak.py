"""Training against `airsum-emulate` on the wall clock: incorrect sums, retransmissions and loop latency.

    python benchmarks/emulated_soak.py DATA_DIRECTORY [--minutes 5] [--transmitters 4] [--clock stock] [--latency-s S]

The emulator runs in a separate process, and shares the machine with the drivers, the physical layer and PyTorch.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import yaml

from hil.bench.opening import open_link
from hil.experiments.configuration.experiment import load_setup
from hil.experiments.training.loop import TrainingLoop
from sim_backend.emulator.control import RemoteControl

MAX_NMSE_DB = -15.0
"""The schemes' default tolerance."""


@contextmanager
def run_emulator(transmitter_count: int, clock: str, seed: int = 0, lock_step: bool = False) -> Iterator[Path]:
    """Run `airsum-emulate`, and yield the path of the bench file that it writes."""
    waveform = {"backend": "waveform", "devices": transmitter_count, "carrier_hz": 915e6, "sample_rate_hz": 1e6}
    waveform |= {"snr_db": 35, "clock": clock, "mirrors": {"count": 4, "model": "coupled"}}
    with tempfile.TemporaryDirectory() as temp_directory:
        waveform_path, bench_path = Path(temp_directory, "waveform.yaml"), Path(temp_directory, "pluto.yaml")
        waveform_path.write_text(yaml.safe_dump(waveform))
        command = [
            Path(sys.executable).with_name("airsum-emulate"),
            waveform_path,
            "--write",
            bench_path,
            "--seed",
            str(seed),
        ]
        command += ["--lock-step"] * lock_step
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as process:
            try:
                while not bench_path.exists():
                    if process.poll() is not None:
                        sys.exit("the emulator did not start")
                    time.sleep(0.1)
                yield bench_path
            finally:
                process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the directory that contains MNIST/")
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--transmitters", type=int, default=4)
    parser.add_argument("--clock", default="stock")
    parser.add_argument("--latency-s", type=float)
    arguments = parser.parse_args()

    experiment = {
        "rounds": 10**6,
        "evaluate_every": 1,
        "data": {"name": "mnist", "root": str(arguments.data.resolve())},
    }
    overrides = {"bench.latency_s": arguments.latency_s} if arguments.latency_s else {}
    records = []
    with run_emulator(arguments.transmitters, arguments.clock) as bench_path:
        setup = load_setup(experiment, bench_path, overrides)
        with open_link(setup.bench) as link:
            rounds = TrainingLoop(setup, link)
            control = RemoteControl(bench_path)
            start_s, cpu_s, emulator_cpu_s = time.monotonic(), time.process_time(), control.status()["cpu_s"]
            while (elapsed_s := time.monotonic() - start_s) < 60 * arguments.minutes:
                records.append(rounds.run_round())
            cpu_s, emulator_cpu_s = time.process_time() - cpu_s, control.status()["cpu_s"] - emulator_cpu_s

    nmse_db = np.array([record["nmse_db"] for record in records])
    latencies_ms = 1e3 * np.array([record["latency_s"] for record in records])
    resent_count = sum(record["resends"] > 0 for record in records)
    print(f"{arguments.transmitters} emulated transmitters at 1 MS/s, {arguments.clock} clocks, {elapsed_s:.0f} s")
    print(f"sums           {len(records)} of {rounds.federation.parameter_count:,} values each")
    print(f"wrong sums     {np.count_nonzero(nmse_db > MAX_NMSE_DB)} above {MAX_NMSE_DB:g} dB")
    print(f"NMSE           median {np.median(nmse_db):.1f} dB, worst {nmse_db.max():.1f} dB")
    print(f"bursts resent  {resent_count} in whole or in part, {resent_count / len(records):.2%}")
    print(f"locks lost     {sum(record['relocks'] for record in records)}")
    print(f"loop latency   median {np.median(latencies_ms):.1f} ms, longest {latencies_ms.max():.1f} ms")
    print(f"accuracy       {records[-1]['accuracy']:.1%}")
    print(f"cores          host {cpu_s / elapsed_s:.2f}, emulator {emulator_cpu_s / elapsed_s:.2f}")


if __name__ == "__main__":
    main()
