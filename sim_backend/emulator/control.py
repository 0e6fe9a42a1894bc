"""Remote control of a running emulator from another process. Each request and each reply is one line of JSON."""

import json
import socket
import socketserver
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hil.errors import BenchError, InputError
from sim_backend.emulator import bench_file
from sim_backend.emulator.server import HOST, POLL_INTERVAL_S

COMMANDS = ("move_antennas", "plant", "repair", "unplug", "replug", "status")
MAX_COMMAND_BYTES = 1 << 16
TIMEOUT_S = 30


@contextmanager
def serve_commands(emulator: object) -> Iterator[int]:
    """Serve control commands for `emulator`, with one thread per connection, and yield the port."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            with suppress(ConnectionError):
                self.wfile.write(
                    f"{json.dumps(_execute_command(emulator, self.rfile.readline(MAX_COMMAND_BYTES)))}\n".encode()
                )

    with socketserver.ThreadingTCPServer((HOST, 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(
            target=server.serve_forever, args=[POLL_INTERVAL_S], name="emulator control", daemon=True
        ).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def _execute_command(emulator: object, line: bytes) -> dict[str, Any]:
    try:
        command, *arguments = json.loads(line)
        if command not in COMMANDS:
            raise InputError(f"unknown command; choose from {', '.join(COMMANDS)}")
        return {"result": getattr(emulator, command)(*arguments)}
    except (ValueError, TypeError) as error:
        return {"error": str(error)}


class RemoteControl:
    """The control methods of `Emulator`, for the `airsum-emulate` process that wrote the file `pluto_bench`."""

    def __init__(self, pluto_bench: Path | str) -> None:
        self._path = Path(pluto_bench)
        self._port = bench_file.read_control_port(self._path)

    def move_antennas(self, placement: int | None = None) -> int:
        return int(self._send_command("move_antennas", placement))

    def plant(self, fault: Mapping[str, Any]) -> None:
        self._send_command("plant", dict(fault))

    def repair(self) -> None:
        self._send_command("repair")

    def unplug(self, radio: int | str) -> None:
        self._send_command("unplug", radio)

    def replug(self, radio: int | str) -> None:
        self._send_command("replug", radio)

    def status(self) -> dict[str, Any]:
        return dict(self._send_command("status"))

    def _send_command(self, *request: object) -> Any:
        try:
            with socket.create_connection((HOST, self._port), TIMEOUT_S) as connection, connection.makefile() as reader:
                connection.sendall(f"{json.dumps(request)}\n".encode())
                reply = json.loads(reader.readline())
        except OSError, ValueError:
            raise BenchError(f"the emulator that wrote {self._path} does not respond; restart it") from None
        if "error" in reply:
            raise InputError(reply["error"])
        return reply["result"]
