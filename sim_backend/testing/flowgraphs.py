"""Compiles GNU Radio flowgraphs, and runs them under the system's Python on free loopback ports."""

import os
import socket
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from hil.errors import AirsumError

COMPILE_TIMEOUT_S = 120


def compile_flowgraph(source: Path, output_directory: Path) -> Path:
    """Compile the GNU Radio Companion file `source` into `output_directory`, and return the script's path."""
    name = yaml.safe_load(source.read_bytes())["options"]["parameters"]["id"]
    compiler = subprocess.run(
        ["grcc", "--output", output_directory, source],
        env=_build_environment(),
        capture_output=True,
        text=True,
        timeout=COMPILE_TIMEOUT_S,
    )
    script = output_directory / f"{name}.py"
    if compiler.returncode or not script.exists():
        raise AirsumError(f"grcc could not compile {source}:\n{compiler.stdout}{compiler.stderr}")
    return script


def find_free_addresses(address_count: int) -> list[str]:
    """Return `address_count` ZeroMQ addresses of unused loopback ports."""
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(address_count)]
        return [f"tcp://127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]


def build_bench_settings(addresses: list[str], **overrides: Any) -> dict[str, Any]:
    """Return the settings of a simulated bench. `addresses[0]` is the receiver's, and the rest are transmitters'."""
    receiver, *transmitters = ({"address": address} for address in addresses)
    streams = {"receiver": receiver, "transmitters": transmitters}
    return {"backend": "gnuradio", "simulated": True, "carrier_hz": 915e6, "timeout_s": 60, **streams, **overrides}


@dataclass(frozen=True)
class Flowgraph:
    process: subprocess.Popen[bytes]
    bench: dict[str, Any]
    """The settings of its bench file."""


@contextmanager
def run_flowgraph(
    script: Path, transmitter_count: int = 3, options: Mapping[str, object] | None = None
) -> Iterator[Flowgraph]:
    """Run `script`, which takes `--receiver`, `--transmitter0` and so on like the shipped flowgraphs."""
    addresses = find_free_addresses(1 + transmitter_count)
    names = ["receiver", *(f"transmitter{index}" for index in range(transmitter_count))]
    arguments = dict(zip(names, addresses, strict=True)) | dict(options or {})
    command = [str(script), *(f"--{name}={value}" for name, value in arguments.items())]
    with subprocess.Popen(command, env=_build_environment()) as process:
        try:
            yield Flowgraph(process, build_bench_settings(addresses))
        finally:
            process.kill()


def _build_environment() -> dict[str, str]:
    """Put /usr/bin first in PATH: the scripts run `python3`, and only the system's Python has GNU Radio."""
    return os.environ | {"PATH": f"/usr/bin{os.pathsep}{os.environ['PATH']}"}
