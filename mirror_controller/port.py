"""A serial port with short timeouts, which reports every failure as a `MirrorError`."""

import errno
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

import serial

from mirror_controller.errors import MirrorError, MirrorInputError
from mirror_controller.port_list import describe_ports, is_pluto
from mirror_controller.protocol import BAUD

if sys.platform == "win32":
    _PORT_ERRORS = (OSError, ValueError)
else:
    import termios

    _PORT_ERRORS = (OSError, ValueError, termios.error)

BUSY_TIMEOUT_S = 2.0
_POLL_INTERVAL_S = 0.01
_MAX_READ_BYTES = 4096


class Port(Protocol):
    """A connection to the board, and the clock on which its deadlines are measured."""

    name: str

    def read(self, *, wait: bool) -> bytes:
        """Return the bytes received. If there are none and `wait` is set, block for a few milliseconds first."""

    def write(self, data: bytes) -> None:
        """Send `data` without blocking. If the port has stalled, `data` is dropped, and the caller retransmits it."""

    def get_time_s(self) -> float: ...

    def close(self) -> None: ...


class SerialPort:
    """A `Port` on pyserial, opened exclusively. Opening a busy port is retried for up to `busy_timeout_s`."""

    def __init__(self, name: str, busy_timeout_s: float = BUSY_TIMEOUT_S) -> None:
        if is_pluto(name):
            raise MirrorInputError(f"{name} is the console of a Pluto, not a mirror board; {describe_ports()}")
        self.name = name
        self._serial = _open_serial(name, time.monotonic() + busy_timeout_s)
        # An FTDI adapter otherwise delays each reply by 16 ms. Other adapters and systems reject the request.
        with suppress(ValueError, NotImplementedError, AttributeError):
            self._serial.set_low_latency_mode(True)
        with self._translate_errors():
            if sys.platform != "win32":
                # If DTR stays asserted on close, the next program to open the port does not reset the board.
                attributes = termios.tcgetattr(self._serial.fileno())
                attributes[2] &= ~termios.HUPCL
                termios.tcsetattr(self._serial.fileno(), termios.TCSANOW, attributes)
            # Set last, because macOS rejects `tcsetattr` once the port has this baud rate.
            self._serial.baudrate = BAUD

    def read(self, *, wait: bool) -> bytes:
        with self._translate_errors():
            first_byte = self._serial.read(1) if wait else b""
            return first_byte + self._serial.read(min(self._serial.in_waiting, _MAX_READ_BYTES))

    def write(self, data: bytes) -> None:
        with self._translate_errors(), suppress(serial.SerialTimeoutException):
            self._serial.write(data)

    def get_time_s(self) -> float:
        return time.monotonic()

    def close(self) -> None:
        with suppress(*_PORT_ERRORS):
            # Otherwise `close` would block on bytes that a stalled adapter never sends.
            self._serial.reset_output_buffer()
        with suppress(*_PORT_ERRORS):
            self._serial.close()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        if not self._serial.is_open:
            raise MirrorError(f"{self.name} is closed; open the bank again")
        try:
            yield
        except _PORT_ERRORS as error:
            self.close()  # While the device is open, a reconnected board would get another device name.
            raise MirrorError(
                f"lost the mirror board on {self.name} ({error}); check its cable, and that no other program reads it"
            ) from error


def _open_serial(name: str, deadline_s: float) -> serial.Serial:
    while True:
        try:
            return serial.Serial(name, timeout=_POLL_INTERVAL_S, write_timeout=_POLL_INTERVAL_S, exclusive=True)
        except _PORT_ERRORS as error:
            error_number = getattr(error, "errno", None)
            if error_number not in (errno.EBUSY, errno.EAGAIN) or time.monotonic() >= deadline_s:
                raise _create_open_error(name, error_number, error) from error
        time.sleep(0.1)


def _create_open_error(name: str, error_number: int | None, error: Exception) -> MirrorError:
    if error_number in (errno.EBUSY, errno.EAGAIN):
        return MirrorError(f"{name} is in use; close the other run or serial monitor, or stop ModemManager")
    if error_number == errno.EACCES:
        return MirrorError(f"no permission to open {name}; join its group, usually dialout, and log in again")
    port_listing = describe_ports()
    if error_number == errno.ENOENT:
        return MirrorError(f"{name} does not exist; {port_listing}; if a CH340 vanishes once plugged in, remove brltty")
    if error_number == errno.EISDIR or f"({errno.ENOTTY}," in str(error):  # pyserial keeps only the text of ENOTTY.
        return MirrorInputError(f"{name} is not a serial port; {port_listing}")
    return MirrorError(f"cannot open {name} ({error}); {port_listing}")
