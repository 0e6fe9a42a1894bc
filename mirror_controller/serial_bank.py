"""The driver of the airsum mirror board."""

import random
import statistics
import threading
import time
from collections.abc import Collection
from os import PathLike, fspath
from typing import Self

from mirror_controller.bank import DEFAULT_SETTLE_S, MAX_MIRRORS, Wiring
from mirror_controller.errors import BoardMismatchError, MirrorInputError, StateLostError
from mirror_controller.exchange import Deadline, Exchange
from mirror_controller.port import Port, SerialPort
from mirror_controller.protocol import BoardInfo, validate_board_id

CONNECT_TIMEOUT_S = 4.0
TIMEOUT_S = 2.0
"""Long enough for the bootloader to finish after a reset."""

_HEX_WORD_PATTERN = "[0-9A-F]{4}"
_IDENTITY_PATTERN = ".+,.+"


class SerialBank:
    """A `MirrorBank` on a serial port. The constructor connects and validates the board, and switches no mirror.

    Args:
        port: The serial port's name or path, or an open `Port`.
        count: The number of mirrors in use. By default, all that the board drives.
        board_id: If given, a board with another id is rejected.
        settle_s: How long `apply` waits after each switch.
        inverted: Indices of the mirrors that are on while their output is low.
        timeout_s: Timeout of `apply`, excluding `settle_s`, and of each query.
        connect_timeout_s: Timeout of the board's first reply.
        rng: Source of the first sequence number and of the mark, for reproducible tests.
    """

    def __init__(
        self,
        port: str | PathLike[str] | Port,
        *,
        count: int | None = None,
        board_id: str | None = None,
        settle_s: float = DEFAULT_SETTLE_S,
        inverted: Collection[int] = (),
        timeout_s: float = TIMEOUT_S,
        connect_timeout_s: float = CONNECT_TIMEOUT_S,
        rng: random.Random | None = None,
    ) -> None:
        # Validate first, because opening the port resets the board.
        Wiring(MAX_MIRRORS if count is None else count, inverted, settle_s)
        board_id = None if board_id is None else validate_board_id(board_id)
        if not (0 < timeout_s < float("inf") and 0 < connect_timeout_s < float("inf")):
            raise MirrorInputError(
                f"timeout_s and connect_timeout_s must be positive and finite, not {timeout_s} and {connect_timeout_s}"
            )
        rng = rng or random.Random()
        self._timeout_s = timeout_s
        self._lock = threading.Lock()
        self._applied_pins: int | None = None
        """The output levels that the last `apply` set, or None if it failed."""
        self._mark = f"{rng.randint(1, 0xFFFF):04X}"
        """A random token stored in the board's RAM, where a reset clears it and another program overwrites it."""
        self._port = SerialPort(fspath(port)) if isinstance(port, str | PathLike) else port
        try:
            # A random first sequence number, so that a stale reply to an earlier program is not accepted.
            self._exchange = Exchange(self._port, sequence_number=rng.randrange(256))
            remedy = f"check the port, and flash a new board with `airsum mirror --port {self._port.name} flash`"
            deadline = self._exchange.create_deadline(connect_timeout_s, remedy)
            self.info = BoardInfo.parse(
                self._exchange.send_command("*IDN?", _IDENTITY_PATTERN, deadline), self._port.name
            )
            self._validate_board(count, board_id)
            self._wiring = Wiring(count or self.info.mirror_count, tuple(inverted), settle_s)
            self._write_mark(self._create_deadline())
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the port. The mirrors keep their state."""
        self._port.close()

    @property
    def mirror_count(self) -> int:
        return self._wiring.mirror_count

    def apply(self, mask: int) -> None:
        """Return once every mirror holds its new state. Bit 0 is mirror 0.

        Raises `StateLostError` if the board was reset, or set by another program, since the previous call.
        """
        pins = self._wiring.to_pins(mask)
        with self._lock:
            deadline = self._create_deadline(self._wiring.settle_s)
            previous_pins, self._applied_pins = self._applied_pins, None
            if pins == previous_pins:
                # The caller is confirming a measurement, so query the board even if the line is undisturbed.
                self._exchange.mark_disturbed()
            is_intact = self._is_state_intact(previous_pins, deadline)
            # With no earlier mask in effect, a reset invalidates no measurement, so retry.
            while is_intact or previous_pins is None:
                self._exchange.send_command(f"SET {pins:04X}", f"{pins:04X}", deadline)
                time.sleep(self._wiring.settle_s)
                if is_intact := self._is_state_intact(pins, deadline):
                    self._applied_pins = pins
                    return
        raise StateLostError(
            f"the mirror board on {self._port.name} was reset or set by another program, so the mirrors left their "
            "state; measure again, and check its power supply if this recurs"
        )

    def read_mask(self) -> int:
        """Query the board for the mirror state."""
        with self._lock:
            pins = int(self._exchange.send_command("STAT?", _HEX_WORD_PATTERN, self._create_deadline()), 16)
        return self._wiring.to_mask(pins)

    def measure_round_trip_s(self, repeat_count: int = 9) -> float:
        """Return the median round-trip time of `repeat_count` queries. About 16 ms indicates an FTDI latency timer."""
        round_trips_s = []
        for _ in range(repeat_count):
            self.read_mask()
            round_trips_s.append(self._exchange.round_trip_s)
        return statistics.median(round_trips_s)

    def configure(self, mirror_count: int, board_id: str) -> None:
        """Store the board's mirror count and id in its EEPROM."""
        wiring = Wiring(mirror_count, self._wiring.inverted, self._wiring.settle_s)
        with self._lock:
            command = f"CONF {mirror_count} {validate_board_id(board_id)}"
            identity = self._exchange.send_command(command, _IDENTITY_PATTERN, self._create_deadline())
            self.info, self._wiring = BoardInfo.parse(identity, self._port.name), wiring

    def _create_deadline(self, extra_s: float = 0.0) -> Deadline:
        return self._exchange.create_deadline(self._timeout_s + extra_s, "check its cable and power")

    def _write_mark(self, deadline: Deadline) -> None:
        self._exchange.send_command(f"MARK {self._mark}", self._mark, deadline, confirms_state=True)

    def _is_state_intact(self, pins: int | None, deadline: Deadline) -> bool:
        """Return whether the board outputs `pins`, with no reset or other program's access in between.

        The board is queried only if the line is disturbed.
        """
        while self._exchange.is_disturbed():
            mark, actual_pins = self._exchange.send_command(
                "MARK?", f"{_HEX_WORD_PATTERN} {_HEX_WORD_PATTERN}", deadline, confirms_state=True
            ).split()
            if mark != self._mark:
                self._write_mark(deadline)
                return False
            if pins is not None and actual_pins != f"{pins:04X}":
                return False
        return True

    def _validate_board(self, count: int | None, board_id: str | None) -> None:
        if board_id not in (None, self.info.board_id):
            raise BoardMismatchError(
                f"{self._port.name} is board {self.info.board_id}, not {board_id}; ports can swap names when "
                "replugged, so use the board's path under /dev/serial/by-id"
            )
        if count is not None and count > self.info.mirror_count:
            raise BoardMismatchError(
                f"{self._port.name} drives {self.info.mirror_count} mirrors but {count} are expected; "
                "correct mirrors.count or check which board is plugged in"
            )
