"""A simulated mirror board behind a serial port."""

import os
import select
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from mirror_controller.avrdude import IMAGE
from mirror_controller.bank import MAX_MIRRORS, Wiring
from mirror_controller.protocol import validate_board_id
from sim_backend.mirror_board.chip import Chip


class SimulatedBoard:
    """The shipped firmware image under simavr, on the pseudo-terminal `port`.

    Simulated time is paused while the chip waits for the host. An idle board therefore uses no CPU, and a bootloader
    waits for avrdude however slow the machine is.

    Args:
        mirror_count: The mirror count to store in the board's EEPROM.
        board_id: The id to store in the board's EEPROM.
        on_latch: Called with `pins` at every latch, and with zero at a reset. It returns before the command's reply is
            sent.
        image: The firmware's HEX file, or None for blank flash memory.
        bootloader: A bootloader's HEX file, or None for no bootloader.
    """

    def __init__(
        self,
        mirror_count: int = MAX_MIRRORS,
        *,
        board_id: str = "SIM",
        on_latch: Callable[[int], None] | None = None,
        image: Path | None = IMAGE,
        bootloader: Path | None = None,
    ) -> None:
        import tty  # Imported here because Windows has no `tty`, and the rest of this package works there.

        configure_command = f"CONF {Wiring(mirror_count).mirror_count} {validate_board_id(board_id)}\n"
        self._lock = threading.Lock()
        self._failure: Exception | None = None
        with ExitStack() as stack:
            self._chip = stack.enter_context(Chip(image, bootloader))
            if image:
                self._chip.send(configure_command.encode())
                self._chip.read()
            self._chip.on_latch = on_latch
            # Holding the host's end open keeps the pseudo-terminal alive between clients.
            self._board_fd, host_fd = os.openpty()
            self._stop_reader, self._stop_writer = os.pipe()
            for descriptor in (host_fd, self._stop_reader, self._stop_writer):
                stack.callback(os.close, descriptor)
            tty.setraw(host_fd)
            os.set_blocking(self._board_fd, False)
            self.port = os.ttyname(host_fd)
            self._plugged_in = True
            self._thread = threading.Thread(target=self._serve, name="mirror board", daemon=True)
            self._thread.start()
            stack.callback(self.unplug)
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def pins(self) -> int:
        """The levels of the sixteen outputs."""
        return self._chip.pins

    def reset(self) -> None:
        """Reset the chip. On an Arduino, opening the port does the same."""
        with self._lock:
            self._chip.reset()
            self.send_to_host(self._chip.read())

    def inject(self, data: bytes) -> None:
        """Send `data` to the host, bypassing the chip."""
        with self._lock:
            self.send_to_host(data)

    def unplug(self) -> None:
        """Close the pseudo-terminal, as if the USB cable had been disconnected."""
        if self._thread.is_alive():
            os.write(self._stop_writer, b"x")
            self._thread.join()

    def close(self) -> None:
        """Unplug the board, and re-raise any exception that stopped its thread, such as one from `on_latch`."""
        self._resources.close()
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def _serve(self) -> None:
        poll = select.poll()
        poll.register(self._board_fd, select.POLLIN)
        poll.register(self._stop_reader, select.POLLIN)
        try:
            while self._stop_reader not in dict(poll.poll()):
                with self._lock, suppress(BlockingIOError):  # The host may have flushed what it wrote.
                    self._chip.send(os.read(self._board_fd, 4096))
                    self.send_to_host(self._chip.read())
        except Exception as error:
            self._failure = error
        finally:
            with self._lock:
                self._plugged_in = False
                os.close(self._board_fd)

    def send_to_host(self, data: bytes) -> None:
        if self._plugged_in:
            with suppress(BlockingIOError):  # As on a physical line, unread bytes are lost.
                os.write(self._board_fd, data)
