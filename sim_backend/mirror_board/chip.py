"""The firmware image under simavr, stepped from Python in simulated time."""

import atexit
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Self

from hil.errors import BenchError
from mirror_controller.avrdude import IMAGE

CLOCK_HZ = 16_000_000
ARDUINO_BOOTLOADER = Path("/usr/share/arduino/hardware/arduino/avr/bootloaders/atmega/ATmegaBOOT_168_atmega328.hex")
"""Debian's package arduino-core-avr installs it."""

_MAX_QUEUED_BYTES = 4096


@cache
def _build_harness() -> Path:
    """Compile the harness on first use. It links libsimavr, which is under the GPL, so no binary is shipped."""
    build_directory = tempfile.mkdtemp(prefix="airsum-harness-")
    atexit.register(shutil.rmtree, build_directory, ignore_errors=True)
    executable = Path(build_directory, "harness")
    command = ["cc", "-O1", str(Path(__file__).with_name("harness.c")), "-o", str(executable), "-lsimavr"]
    try:
        subprocess.run(command, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = next((line for line in getattr(error, "stderr", "").splitlines() if "error" in line), error)
        raise BenchError(
            f"cannot build the simulated mirror board ({cause}); install the Debian packages gcc and libsimavr-dev"
        ) from error
    return executable


class Chip:
    """An Arduino with its two shift registers. Simulated time advances only within its methods.

    `on_latch` is called with `pins` at every latch, and whenever the outputs are enabled or disabled.
    """

    def __init__(
        self,
        image: Path | None = IMAGE,
        bootloader: Path | None = None,
        on_latch: Callable[[int], None] | None = None,
    ) -> None:
        self.on_latch = on_latch
        self.pins = 0
        self.cycle = 0
        self.latch_cycle = 0
        self.first_bit_cycle = 0
        """The clock cycle at which the last burst of bytes from the host began."""
        self.baud = 0
        self._uart_output = bytearray()
        self._flash_checksum = 0
        # In a new session, so that Ctrl-C does not preempt `close`. The process exits at the end of its input.
        self._process = subprocess.Popen(
            [_build_harness(), bootloader or "-", image or "-"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,
        )
        try:
            self.run_until_idle()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._process.communicate()

    def set_host_baud(self, baud: int) -> None:
        """Set the host's baud rate. A program that receives at another rate, such as a bootloader, then misreads it."""
        self._request(f"baud {baud}")

    def read_flash_checksum(self) -> int:
        self._request("flash")
        return self._flash_checksum

    def enqueue(self, data: bytes) -> None:
        """Queue `data`, up to 64 KiB, for delivery once simulated time advances."""
        self._request(f"send {data.hex()}")

    def run_until_idle(self) -> None:
        """Run until the chip is blocked waiting for input."""
        self._request("settle")

    def run(self, duration_s: float) -> None:
        self._request(f"run {round(duration_s * CLOCK_HZ)}")

    def send(self, data: bytes) -> None:
        """Deliver `data` at line rate, and run until the chip has processed it."""
        for start in range(0, len(data), _MAX_QUEUED_BYTES):
            self._request(f"send {data[start : start + _MAX_QUEUED_BYTES].hex()}", "settle")

    def read(self) -> bytes:
        """Return the bytes that the chip has sent since the last call."""
        output, self._uart_output = self._uart_output, bytearray()
        return bytes(output)

    def reset(self) -> None:
        """Pulse the reset pin, and run until the firmware or the bootloader waits for the host."""
        self._request("reset", "settle")

    def hang(self, *, interrupts: bool) -> None:
        """Put the program in an infinite loop, with `interrupts` enabled or disabled, to test its watchdog."""
        self._request(f"hang {interrupts:d}")

    def _request(self, *requests: str) -> None:
        assert self._process.stdin
        assert self._process.stdout
        with suppress(BrokenPipeError):  # Reported below, at the end of the process's output.
            self._process.stdin.write("".join(f"{request}\n" for request in requests))
            self._process.stdin.flush()
        pending_count = len(requests)
        while pending_count:
            match self._process.stdout.readline().split():
                case ["tx", data]:
                    self._uart_output += bytes.fromhex(data)
                case ["rx", cycle, _]:
                    self.first_bit_cycle = int(cycle)
                case ["pins", cycle, pins]:
                    self.latch_cycle, self.pins = int(cycle), int(pins)
                    if self.on_latch:
                        self.on_latch(self.pins)
                case ["flash", _, checksum]:
                    self._flash_checksum = int(checksum)
                case ["done", cycle, baud]:
                    self.cycle, self.baud = int(cycle), int(baud)
                    pending_count -= 1
                case _:
                    raise BenchError("the simulated mirror board stopped: its image did not load, or it crashed")
