"""The costs of giving each radio its own computer, on simulated and emulated radios.

Run `python -m benchmarks.remote_devices PART` in the repository's root, where PART is one of:

accuracy  The NMSE with 10 ms of delay and 5 ms of jitter, against one host at the same latency, in virtual time.
device    One device process sends a million values on an emulated Pluto: its CPU time, and its bytes from `ss`.
          It runs by the wall clock, which needs two idle cores. On a busy machine, use --lock-step.
server    The CPU time for 32 transmitters of a server, and of one host, without that of the simulator.
"""

import argparse
import multiprocessing
import re
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from multiprocessing.synchronize import Event
from pathlib import Path

import numpy as np
import psutil
import zmq

import airsum
import hil.remote.server
from hil.bench.settings import load_bench
from hil.phy.io.device.frame_transmitter import FrameTransmitter
from hil.phy.io.device.remote_rig import RemoteRig
from hil.phy.link import RadioLink
from hil.radios.pluto.streams import to_dac
from hil.remote import messages
from hil.remote.keys import generate_keys, get_device_key_path, load_device_keys, load_server_keys
from hil.remote.server import DeviceServer
from hil.remote.transmitters import RemoteTransmitterGroup
from sim_backend.emulator.emulator import Emulator
from tests.hil.phy.support import SumRunner, generate_rows, load_waveform_bench
from tests.hil.remote.simulated_network import open_networked_link
from tests.hil.remote.support import compute_nmse_db, create_settings, find_free_address

VALUE_COUNT = 1_000_000
HEADER_BYTES = 66
"""Of each TCP segment: Ethernet, IPv4, and TCP with timestamps."""
ROUND_COUNT = 4
IDLE_DURATION_S = 10
SERVER_DEVICE_COUNT = 32


def measure_accuracy(seeds: list[int]) -> None:
    bench = load_waveform_bench(devices=3, clock="measured", latency_s=0.045, mirrors={"count": 0})
    for seed in seeds:
        rows, rng = generate_rows(3, 200_000, seed), np.random.default_rng(seed)
        with bench.open(seed) as rig, RadioLink(rig, bench) as link:
            one_host_db = SumRunner(link).run_round(rows)
        with open_networked_link(bench, seed, lambda *_, rng=rng: rng.uniform(0.005, 0.015)) as (link, network):
            remote_db = SumRunner(link).run_round(rows)
        print(
            f"seed {seed}: one host {one_host_db:.1f} dB, remote {remote_db:.1f} dB, {network.late_count} late frames"
        )


def send_update(device_settings: dict, may_send: Event, may_leave: Event) -> None:
    row = generate_rows(1, VALUE_COUNT)[0]
    with airsum.join(device_settings) as device:
        may_send.wait()
        for _ in range(ROUND_COUNT):
            device.send_update(row)
        may_leave.wait()


def read_counters(address: str, process_id: int) -> np.ndarray:
    """Return the time, and the device's CPU time, upstream bytes without and with headers, and downstream bytes."""
    output = subprocess.run(["ss", "-tinH", "dst", address], capture_output=True, text=True, check=True).stdout
    sent_bytes, received_bytes, sent_segments, received_segments = (
        sum(map(int, re.findall(rf"\b{name}:(\d+)", output)))
        for name in ("bytes_sent", "bytes_received", "segs_out", "segs_in")
    )
    cpu_s = sum(psutil.Process(process_id).cpu_times()[:2])
    upstream_bytes = sent_bytes + HEADER_BYTES * sent_segments
    downstream_bytes = received_bytes + HEADER_BYTES * received_segments
    return np.array([time.monotonic(), cpu_s, sent_bytes, upstream_bytes, downstream_bytes])


def measure_device(key_directory: Path, seed: int, *, lock_step: bool) -> None:
    context = multiprocessing.get_context("spawn")
    bench = {"devices": 1, "carrier_hz": 915e6, "impairments": False}
    with Emulator(bench, seed=seed, lock_step=lock_step) as emulator, ExitStack() as stack:
        server, (device_settings,) = create_settings(emulator, key_directory)
        if not lock_step:
            del server["extrapolation_s"]
        may_send, may_leave = context.Event(), context.Event()
        process = context.Process(target=send_update, args=(device_settings, may_send, may_leave))
        process.start()
        stack.callback(process.terminate)
        stack.callback(process.join, 30)
        stack.callback(may_leave.set)
        with airsum.connect(server, scheme={"packing": "real"}) as air:
            link = air._round_loop._link
            link.rig.transmitter_group.wait_until_ready()
            rounds, start = [], read_counters(server["listen"], process.pid)
            may_send.set()
            for _ in range(ROUND_COUNT):
                start_air_s = link.time_s
                mean = air.receive_mean()
                end = read_counters(server["listen"], process.pid)
                rounds.append((end - start, link.time_s - start_air_s, mean))
                start = end
            if lock_step:
                with link.acquire_streams():
                    time.sleep(1)
                    start = read_counters(server["listen"], process.pid)
                    time.sleep(IDLE_DURATION_S)
                    idle_totals = read_counters(server["listen"], process.pid) - start
    for round_index, (totals, air_s, mean) in enumerate(rounds, 1):
        nmse_db = compute_nmse_db(mean, generate_rows(1, VALUE_COUNT)[0])
        print(f"round {round_index}: {air_s:.2f} s of air in {totals[0]:.1f} s; NMSE {nmse_db:.1f} dB")
        print_costs("as measured", totals, air_s)
        if lock_step:
            # While lock-step pauses the air, the device still polls its radio and reports, as it does without commands.
            print_costs("without the pauses", totals - idle_totals / idle_totals[0] * (totals[0] - air_s), air_s)


def print_costs(label: str, totals: np.ndarray, air_s: float) -> None:
    _, cpu_s, sent_bytes, upstream_bytes, downstream_bytes = totals
    print(
        f"  {label}: upstream {sent_bytes / 4 / VALUE_COUNT:.2%} of the update, or "
        f"{upstream_bytes / 4 / VALUE_COUNT:.2%} with headers and acknowledgements; "
        f"downstream {8 * downstream_bytes / air_s / 1e6:.2f} Mbit/s; {cpu_s / air_s:.3f} cores",
        flush=True,
    )


class ExcludedTime:
    """Delegates to `target`, and adds the CPU time of its methods to `total_s`."""

    total_s = 0.0

    def __init__(self, target: object) -> None:
        self._target = target

    def __getattr__(self, name: str) -> object:
        if not callable(attribute := getattr(self._target, name)):
            return attribute

        def call(*arguments: object) -> object:
            start_s = time.thread_time()
            result = attribute(*arguments)
            ExcludedTime.total_s += time.thread_time() - start_s
            return result

        return call


class ConvertingTransmitter(ExcludedTime):
    """Counts the conversion that the Pluto driver performs, but not its transfer to the radio."""

    def write(self, block: np.ndarray) -> None:
        to_dac(block)
        self.__getattr__("write")(block)


class MirroredGroup(ExcludedTime):
    """Sends every command through `group`, while an uncounted local renderer closes the loop."""

    def __init__(self, renderer: FrameTransmitter, group: RemoteTransmitterGroup) -> None:
        super().__init__(renderer)
        self._group = group

    def transmit(self, command: object, transmitter_mask: np.ndarray) -> None:
        self._group.transmit(command, transmitter_mask)
        self.__getattr__("transmit")(command, transmitter_mask)


def discard_commands(key_directory: Path, address: str) -> None:
    """Join as every device, and read all commands."""
    context, poller = zmq.Context(), zmq.Poller()
    for index in range(SERVER_DEVICE_COUNT):
        keys = load_device_keys(get_device_key_path(key_directory, index))
        for channel in ("control", "bulk"):
            socket = context.socket(zmq.DEALER)
            socket.curve_serverkey, socket.curve_publickey = keys.server_public_key, keys.public_key
            socket.curve_secretkey = keys.secret_key
            socket.connect(f"tcp://{address}")
            socket.send(messages.encode_message(messages.Hello(channel, "", 0)))
            poller.register(socket, zmq.POLLIN)
    welcome_header = messages.encode_message(messages.Welcome(1, (1.0,), 1.0, 0))[: len(messages.FRAME_HEADER)]
    while True:
        for socket, _ in poller.poll():
            if socket.recv().startswith(welcome_header):
                socket.send(messages.encode_message(messages.Ready({})))


def read_thread_time_s(thread: threading.Thread) -> float:
    return time.clock_gettime(time.pthread_getcpuclockid(thread.ident))


def measure_cpu_per_air_second(link: RadioLink, server: DeviceServer | None = None) -> str:
    def read_times_s() -> np.ndarray:
        # The thread that polls runs by the wall clock, so it is charged for each second of that.
        polling_s = read_thread_time_s(server._thread) if server else 0.0
        total_s = time.process_time() - ExcludedTime.total_s - polling_s
        return np.array([total_s, time.thread_time() - ExcludedTime.total_s, polling_s, link.time_s, time.monotonic()])

    runner = SumRunner(link, packing="real")
    runner.run_round(generate_rows(SERVER_DEVICE_COUNT, 2000))
    rows = generate_rows(SERVER_DEVICE_COUNT, 400_000)
    start_times_s = read_times_s()
    runner.run_round(rows)
    total_s, main_s, polling_s, air_s, wall_s = read_times_s() - start_times_s
    return f"{total_s / air_s + polling_s / wall_s:.2f} cores, of which {main_s / air_s:.2f} on the link's thread"


def measure_transfer_cores() -> float:
    """Return the CPU time of the thread that transfers one Pluto's samples, for each second of air."""
    block, block_count = np.zeros(4096, np.complex64), 300
    with (
        Emulator({"devices": 1, "carrier_hz": 915e6, "impairments": False}, lock_step=True) as emulator,
        (bench := load_bench(emulator.pluto_bench())).open(0) as rig,
    ):
        for index in range(block_count):
            rig.transmitters[0].write(block)
            if index >= bench.lead_blocks:
                rig.receiver.read()
        return read_thread_time_s(rig.transmitters[0]._thread) / (block_count * bench.block_s)


def measure_server(key_directory: Path, seed: int) -> None:
    count, address = SERVER_DEVICE_COUNT, find_free_address()
    bench = load_waveform_bench(devices=count, transmitters=count, mirrors={"count": 0}, impairments=False)
    with bench.open(seed) as rig:
        transmitters = list(map(ConvertingTransmitter, rig.transmitters))
        rig = replace(rig, transmitters=transmitters, receiver=ExcludedTime(rig.receiver))
        with RadioLink(rig, bench) as link:
            print(f"one host: {measure_cpu_per_air_second(link)}", flush=True)
    hil.remote.server.SESSION_TIMEOUT_S = 1e6  # The stand-ins for the devices send no `Status`.
    keys = load_server_keys(generate_keys(key_directory, count).server_path)
    with bench.open(seed) as rig, ExitStack() as stack:
        server = DeviceServer(address, keys, messages.Welcome(count, (bench.carrier_hz,), bench.sample_rate_hz, 0))
        stack.callback(server.close, is_finished=True)
        process = multiprocessing.get_context("spawn").Process(target=discard_commands, args=(key_directory, address))
        process.start()
        stack.callback(process.terminate)
        group = RemoteTransmitterGroup(server, bench.carrier_hz, 120, 120)
        group.wait_until_ready()
        mirrored_group = MirroredGroup(FrameTransmitter(rig.transmitters, np.arange(count), count), group)
        with RadioLink(
            RemoteRig.from_rig(replace(rig, receiver=ExcludedTime(rig.receiver)), mirrored_group), bench
        ) as link:
            summary = measure_cpu_per_air_second(link, server)
        assert all(map(server.get_ready_session, range(count)))
        print(f"server: {summary}", flush=True)
    print(f"one host also transfers the samples of {count} Plutos: {count * measure_transfer_cores():.2f} cores")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["accuracy", "device", "server"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    parser.add_argument("--lock-step", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as key_directory:
        if arguments.part == "accuracy":
            measure_accuracy(arguments.seeds)
        elif arguments.part == "device":
            measure_device(Path(key_directory), arguments.seeds[0], lock_step=arguments.lock_step)
        else:
            measure_server(Path(key_directory), arguments.seeds[0])


if __name__ == "__main__":
    main()
