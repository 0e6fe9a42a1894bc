"""Two network namespaces, for the radios and devices and for the server, with an impaired link between them.

All addresses are in 127.0.0.0/8, so the loopback guard applies unchanged. The server reaches the emulated receiver at
127.0.0.1 over a second, direct link, which stands for its USB cable.
"""

import os
import subprocess
import sys
from pathlib import Path

import yaml

from tests import remote_sums
from tests.remote_processes import BIN_DIRECTORY, TIMEOUT_S, update_yaml

SERVER_ADDRESS = "127.1.0.2"
"""The server's address on the impaired link."""
ENVIRONMENT = {"PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")]))}
"""With it, a process can import this package."""


def can_create_namespaces():
    commands = "ip link add usb0 type veth peer name usb1 && ip tuntap add tap0 mode tap"
    return not subprocess.run(["unshare", "--net", "sh", "-c", commands], capture_output=True).returncode


def create_namespaces(processes, delay_ms, jitter_ms, loss_percent):
    """Return the command prefixes of the devices' and the server's namespace, which end with `processes`.

    In each direction, a packet is delayed by `delay_ms` plus or minus `jitter_ms`, or lost.
    """
    device_pid, server_pid = (_start_namespace(processes, name) for name in ("device-namespace", "server-namespace"))
    device_prefix, server_prefix = (["nsenter", f"--net=/proc/{pid}/ns/net"] for pid in (device_pid, server_pid))
    enable_routing = "echo 1 > /proc/sys/net/ipv4/conf/all/route_localnet"
    _run_script(
        device_prefix,
        enable_routing,
        "ip link set lo up; ip address add 127.0.0.1/32 dev lo; ip address delete 127.0.0.1/8 dev lo",
        "ip tuntap add near mode tap; ip tuntap add far mode tap; ip link set near up; ip link set far up",
        f"ip link add usb type veth peer name usb netns {server_pid}; ip link set usb up",
        "ip address add 127.1.0.1/24 dev near; ip address add 127.2.0.1/24 dev usb",
    )
    switch_directory = processes.directory / "switch"
    processes.start("switch", *device_prefix, "vde_switch", "--hub", "--tap", "near", "--sock", switch_directory)
    processes.wait_until((switch_directory / "ctl").exists, "the switch listens")
    impairments = ["-d", f"{delay_ms}+{jitter_ms}", "-l", loss_percent]
    processes.start("wire", *device_prefix, "wirefilter", "-v", f"{switch_directory}:tap://far", *impairments)
    processes.wait_until(lambda: "LOWER_UP" in _run_script(device_prefix, "ip link show far"), "the wire is attached")
    _run_script(device_prefix, f"ip link set far netns {server_pid}")
    _run_script(
        server_prefix,
        enable_routing,
        "ip link set far up; ip link set usb up",
        f"ip address add {SERVER_ADDRESS}/24 dev far; ip address add 127.2.0.2/24 dev usb",
        "ip route add 127.0.0.1/32 via 127.2.0.1 src 127.2.0.2",
    )
    return device_prefix, server_prefix


def _start_namespace(processes, name):
    """Return the id of a process that holds a new namespace until its standard input closes."""
    pid = processes.start(name, "unshare", "--net", "cat").pid
    outer_namespace = Path("/proc/self/ns/net").readlink()
    processes.wait_until(lambda: Path(f"/proc/{pid}/ns/net").readlink() != outer_namespace, f"{name} exists")
    return pid


def _run_script(prefix, *commands):
    result = subprocess.run([*prefix, "sh", "-ec", "\n".join(commands)], capture_output=True, text=True)
    assert not result.returncode, result.stderr
    return result.stdout


def start_sums(processes, bench, emulator_options, impairments, sum_arguments):
    """Start the processes `emulator`, `device-N` and `server`, and return the command prefix of the devices' namespace.

    Args:
        processes: The `ProcessGroup`, whose directory receives the files.
        bench: The settings of the waveform bench to emulate.
        emulator_options: Further arguments of `airsum-emulate`.
        impairments: The last three arguments of `create_namespaces`.
        sum_arguments: The arguments of `tests.remote_sums` after the file.
    """
    directory = processes.directory
    (directory / "radios.yaml").write_text(yaml.safe_dump({"backend": "waveform", **bench}))
    device_prefix, server_prefix = create_namespaces(processes, *impairments)
    emulator_command = [BIN_DIRECTORY / "airsum-emulate", "radios.yaml", "--write-remote", ".", *emulator_options]
    processes.start("emulator", *device_prefix, *emulator_command)
    processes.wait_until(lambda: "Wrote" in processes.read_log("emulator"), "the emulator serves")
    address, program = f"{SERVER_ADDRESS}:5600", [sys.executable, "-m", remote_sums.__name__]
    for name in (f"device-{index}" for index in range(bench["devices"])):
        update_yaml(directory / f"{name}.yaml", server=address)
        command = [*device_prefix, *program, "device", f"{name}.yaml", *sum_arguments]
        processes.start(name, *command, environment=ENVIRONMENT)
    update_yaml(directory / "server.yaml", listen=address, deadline_s=TIMEOUT_S)
    command = [*server_prefix, *program, "server", "server.yaml", *sum_arguments]
    processes.start("server", *command, environment=ENVIRONMENT)
    return device_prefix
