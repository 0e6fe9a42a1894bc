"""Request and reply with retransmission, over a serial line that may drop, corrupt or insert bytes."""

import re
from collections import deque
from dataclasses import dataclass

from mirror_controller.errors import BoardMismatchError, MirrorError
from mirror_controller.line_code import OLD_FIRMWARE_REPLY, encode
from mirror_controller.port import Port
from mirror_controller.protocol import decode_frame, encode_frame

RETRY_INTERVAL_S = 0.05
_MAX_LINE_BYTES = 128


@dataclass(frozen=True)
class Deadline:
    """A time on the port's clock, and the message of the error to raise once it has passed."""

    end_s: float
    error_message: str


def _is_expected_reply(reply: str, expected: str) -> bool:
    # The string comparison avoids compiling a pattern for every mask.
    return reply == f"OK {expected}" or re.fullmatch(f"OK {expected}|ERR .*", reply) is not None


class Exchange:
    """Gives each command a sequence number, and retransmits it until a valid reply with that number arrives."""

    def __init__(self, port: Port, sequence_number: int) -> None:
        self._port = port
        self._sequence_number = sequence_number
        self._lines: deque[bytes] = deque()
        self._partial_line = b""
        self._disturbed_flag = False
        self._received_old_firmware_reply = self._received_valid_frame = False
        self.round_trip_s = 0.0
        """Time from the last transmission of the last command to its reply."""

    def create_deadline(self, duration_s: float, remedy: str) -> Deadline:
        """Return a deadline `duration_s` from now, whose error message ends with `remedy`."""
        error_message = (
            f"no answer from a mirror board on {self._port.name} within {round(duration_s, 2):g} s; {remedy}"
        )
        return Deadline(self._port.get_time_s() + duration_s, error_message)

    def send_command(self, command: str, expected: str, deadline: Deadline, *, confirms_state: bool = False) -> str:
        """Send `command` until it is answered, and return the text after `OK` in the reply.

        Args:
            command: The command text, without sequence number or CRC.
            expected: A regular expression that the text after `OK` must match.
            deadline: When to stop retransmitting and raise `MirrorError`.
            confirms_state: Whether the reply proves the board's state. If so, it clears the disturbed flag.
        """
        self._sequence_number = (self._sequence_number + 1) % 256
        was_disturbed, self._disturbed_flag = self._disturbed_flag, True  # The flag stays set if anything below raises.
        while (sent_s := self._port.get_time_s()) < deadline.end_s:
            self._port.write(encode(encode_frame(self._sequence_number, command)))
            reply, has_stray_bytes = self._await_reply(expected, min(sent_s + RETRY_INTERVAL_S, deadline.end_s))
            was_disturbed |= has_stray_bytes or reply is None
            if reply is not None:
                self.round_trip_s = self._port.get_time_s() - sent_s
                if not reply.startswith("OK "):
                    raise MirrorError(f"the mirror board on {self._port.name} answered {command} with {reply}")
                self._disturbed_flag = was_disturbed and not confirms_state
                return reply.removeprefix("OK ")
        if self._received_old_firmware_reply and not self._received_valid_frame:
            raise BoardMismatchError(
                f"the mirror board on {self._port.name} has firmware 1.0, whose commands can make its bootloader erase "
                f"it; update it with `airsum mirror --port {self._port.name} flash`, which keeps its count and id"
            )
        raise MirrorError(deadline.error_message)

    def mark_disturbed(self) -> None:
        """Set the disturbed flag, although no anomaly was observed."""
        self._disturbed_flag = True

    def is_disturbed(self) -> bool:
        """Return whether a reply was late or unexpected bytes arrived, as after a reset with a corrupted `!BOOT`."""
        self._receive(wait=False)
        return self._disturbed_flag or bool(self._lines or self._partial_line)

    def _await_reply(self, expected: str, end_s: float) -> tuple[str | None, bool]:
        """Return the reply, or None if `end_s` passes first, and whether unexpected bytes preceded it."""
        has_stray_bytes = False
        while True:
            self._receive(wait=not self._lines)
            while self._lines:
                prefix, start_marker, frame_text = self._lines.popleft().rpartition(b"@")
                self._received_old_firmware_reply |= frame_text == OLD_FIRMWARE_REPLY
                match decode_frame(start_marker + frame_text):
                    case (self._sequence_number, reply) if _is_expected_reply(reply, expected):
                        self._received_valid_frame = True
                        return reply, has_stray_bytes or bool(prefix)
                has_stray_bytes = True
            if self._port.get_time_s() >= end_s:
                return None, has_stray_bytes

    def _receive(self, *, wait: bool) -> None:
        *lines, partial_line = (self._partial_line + self._port.read(wait=wait)).split(b"\n")
        self._lines.extend(lines)
        self._partial_line = partial_line[-_MAX_LINE_BYTES:]
