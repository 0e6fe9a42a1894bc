"""A child process that silences the radios if its parent dies without cleanup: by SIGKILL, a crash or the OOM killer.

It reads their URIs from its standard input, which reaches end of file when the parent exits.
"""

import signal
import subprocess
import sys
from typing import BinaryIO, cast

from hil.radios.pluto.locks import close_on_fork_files
from hil.radios.pluto.silence import silence_radios


class Watchdog:
    """The parent's handle on the watchdog process."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            # Isolates it from signals that a terminal or `timeout` sends to the parent's process group.
            start_new_session=True,
        )
        self._pipe = cast(BinaryIO, self._process.stdin)
        close_on_fork_files.add(self._pipe)

    def watch(self, uri: str) -> None:
        """Add `uri` to the radios to silence."""
        self._pipe.write(f"{uri}\n".encode())

    def terminate(self) -> None:
        """Stop the watchdog process without silencing any radio."""
        self._process.kill()
        self._process.wait()
        self._pipe.close()


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A service manager sends it to the parent and the watchdog together.
    uris = sys.stdin.read().split()
    for error in silence_radios({uri: uri for uri in uris}).values():
        if error:
            print(f"airsum: {error}; it may still be transmitting", file=sys.stderr)


if __name__ == "__main__":
    main()
