"""Starting the page's server process, and sending it content from a thread."""

import json
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO, cast

from hil.errors import AirsumError, InputError
from hil.radios.pluto.locks import close_on_fork_files
from hil.results.files import to_json_value

PageUpdate = dict[str, Any]
"""Parts of the page by name."""

REFRESH_INTERVAL_S = 0.25
CLOSE_TIMEOUT_S = 5.0
MAX_PORT = 65_535


class Publisher:
    """Only the publisher's thread blocks on the server, so a slow server only reduces the calls of `get_content`."""

    def __init__(self, get_content: Callable[[], PageUpdate], port: int) -> None:
        if not 0 <= port <= MAX_PORT:
            raise InputError(f"port: expected 1 to {MAX_PORT}, or 0 for a free one, not {port}")
        self._get_content = get_content
        self._server = subprocess.Popen(
            [sys.executable, "-P", "-m", "hil.live.server", str(port)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # The server must survive Ctrl-C, to report it to the page.
        )
        self._pipe = cast(BinaryIO, self._server.stdin)
        close_on_fork_files.add(self._pipe)
        with cast(BinaryIO, self._server.stdout) as stdout:
            self.address = stdout.readline().decode().strip()
        if not self.address.startswith("http:"):
            self._server.wait()
            self._pipe.close()
            if self.address:
                raise InputError(f"cannot serve the live page on port {port}: {self.address}; choose another --port")
            raise AirsumError("the live page's server did not start; install airsum again")
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="airsum-live", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Send the final content, and wait up to `CLOSE_TIMEOUT_S` for the server to deliver it and exit."""
        self._closing.set()
        with suppress(subprocess.TimeoutExpired):
            self._server.wait(CLOSE_TIMEOUT_S)
        self._server.kill()
        self._server.wait()
        self._thread.join()

    def _run(self) -> None:
        with suppress(OSError), self._pipe:  # The run continues if the server has exited.
            self._send_content()
            while not self._closing.wait(REFRESH_INTERVAL_S):
                self._send_content()
            self._send_content()

    def _send_content(self) -> None:
        remainder = memoryview(f"{json.dumps(to_json_value(self._get_content()), separators=(',', ':'))}\n".encode())
        while remainder:
            remainder = remainder[self._pipe.write(remainder) :]
