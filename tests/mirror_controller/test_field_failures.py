"""Failures that users of pyserial and Arduinos report, with one section for each kind."""

import errno
import os
import random
import termios

import pytest
import serial
from serial.tools.list_ports_common import ListPortInfo

from mirror_controller import BoardMismatchError, MirrorError, SerialBank, StateLostError
from mirror_controller.port import SerialPort
from mirror_controller.protocol import encode_frame
from sim_backend.mirror_board import ARDUINO_BOOTLOADER, Chip, SimulatedBoard
from sim_backend.mirror_board.ports import ChipPort

pytestmark = pytest.mark.needs("gcc", "libsimavr-dev")


@pytest.fixture
def board(airsum_simulated_board):
    return airsum_simulated_board


class Adapter(ChipPort):
    """A USB serial adapter that passes the chip's output through `transform`, and counts the host's writes."""

    transform = staticmethod(bytes)
    latency_s = 0
    write_count = 0

    def read(self, *, wait):
        return self.transform(super().read(wait=wait))

    def write(self, data):
        self.write_count += 1
        super().write(data)
        self.chip.run(self.latency_s)


@pytest.fixture
def adapter():
    with Chip() as chip:
        yield Adapter(chip)


# Opening the port resets the board, and early commands are lost.


@pytest.mark.needs("arduino-core-avr")
def test_command_lost_to_the_bootloader_is_retransmitted():
    with Chip(bootloader=ARDUINO_BOOTLOADER) as chip:
        chip.reset()
        chip.send(encode_frame(7, "SET A5C3"))
        assert chip.pins == 0

        chip.reset()
        chip.read()
        adapter = Adapter(chip)
        SerialBank(adapter).apply(0xA5C3)
        assert chip.pins == 0xA5C3
        assert adapter.write_count > 3  # Without a loss: *IDN?, MARK and SET.


@pytest.mark.needs("arduino-core-avr")
def test_connects_through_the_bootloader_and_opens_the_port_once(monkeypatch):
    opened_paths, real_open = [], serial.Serial.open
    monkeypatch.setattr(serial.Serial, "open", lambda self: (opened_paths.append(self.port), real_open(self)))
    with SimulatedBoard(bootloader=ARDUINO_BOOTLOADER) as board:
        board.reset()
        with SerialBank(board.port) as bank:
            bank.apply(5)
            assert (board.pins, opened_paths) == (5, [board.port])


def test_waits_four_seconds_for_a_board_to_start(adapter):
    adapter.transform = lambda data: data if adapter.get_time_s() > 3.9 else b""
    assert SerialBank(adapter).mirror_count == 16


@pytest.mark.parametrize("boot_message", [b"!BOOT\n", b"!B\xf0OT", b"\n"])
def test_reset_raises_state_lost_even_with_a_corrupted_boot_message(adapter, boot_message):
    bank = SerialBank(adapter)
    bank.apply(1)
    adapter.transform = lambda data: data.replace(b"!BOOT\n", boot_message)
    adapter.chip.reset()
    with pytest.raises(StateLostError, match="was reset"):
        bank.apply(2)
    bank.apply(2)
    assert adapter.chip.pins == 2


def test_reapplying_a_mask_detects_a_reset_whose_boot_message_was_lost(adapter):
    bank = SerialBank(adapter)
    bank.apply(1)
    adapter.chip.reset()
    adapter.chip.read()
    with pytest.raises(StateLostError):
        bank.apply(1)


@pytest.mark.needs("arduino-core-avr")
def test_reset_is_detected_while_the_bootloader_runs():
    with Chip(bootloader=ARDUINO_BOOTLOADER) as chip:
        bank = SerialBank(ChipPort(chip))
        bank.apply(1)
        chip.reset()
        with pytest.raises(StateLostError):
            bank.apply(2)


def test_close_keeps_dtr_asserted_to_avoid_a_reset_on_reopening(board):
    with serial.Serial(board.port) as terminal:
        attributes = termios.tcgetattr(terminal)
        attributes[2] |= termios.HUPCL
        termios.tcsetattr(terminal, termios.TCSANOW, attributes)
        SerialBank(board.port).close()
        assert not termios.tcgetattr(terminal)[2] & termios.HUPCL
        assert termios.tcgetattr(terminal)[5] == termios.B500000


def test_tcsetattr_is_not_called_after_setting_a_custom_baud_rate(board, monkeypatch):
    """On macOS, pyserial sets 500000 baud with a separate ioctl, and `tcsetattr` rejects that rate."""
    calls, real_set = [], termios.tcsetattr
    monkeypatch.delattr(termios, "B500000")
    monkeypatch.setattr(serial.Serial, "BAUDRATE_CONSTANTS", {})
    monkeypatch.setattr(serial.Serial, "_set_special_baudrate", lambda self, baud: calls.append(baud))
    monkeypatch.setattr(termios, "tcsetattr", lambda *arguments: (calls.append("tcsetattr"), real_set(*arguments)))
    SerialPort(board.port).close()
    assert calls.index(500_000) == len(calls) - 1


# Garbage or stale text arrives after connecting.


def test_garbage_bytes_are_discarded(board):
    port = SerialPort(board.port)
    board.inject(b"Hello from the old sketch\r\n\xff\xfe\x00OK 0003\n" + random.Random(0).randbytes(2000))
    with SerialBank(port) as bank:
        bank.apply(3)
        assert board.pins == 3


@pytest.mark.parametrize(
    "forge_reply",
    [
        lambda sequence: encode_frame((sequence - 1) % 256, "OK 0002"),
        lambda sequence: encode_frame(sequence, "OK 0002")[:-5] + b"0000\n",
        lambda sequence: encode_frame(sequence, "OK 0001"),
        lambda sequence: b"OK 0002\n",
    ],
    ids=["wrong sequence number", "wrong CRC", "wrong mask", "unchecked"],
)
def test_mismatched_reply_is_not_accepted(adapter, forge_reply):
    bank = SerialBank(adapter, rng=random.Random(0))
    adapter.transform = lambda data: forge_reply(int(data[1:3], 16)) if b"OK 0002~" in data else data
    with pytest.raises(MirrorError, match="no answer"):
        bank.apply(2)


# An FTDI timer adds 16 ms to each exchange.


def test_requests_low_latency_mode(board, monkeypatch):
    requests = []
    monkeypatch.setattr(serial.Serial, "set_low_latency_mode", lambda self, is_enabled: requests.append(is_enabled))
    SerialBank(board.port).close()
    assert requests == [True]


def test_measures_the_round_trip(adapter):
    bank = SerialBank(adapter)
    direct_s = bank.measure_round_trip_s()
    adapter.latency_s = 0.016
    assert 41 * 10 / 500_000 < direct_s < 0.0011  # `STAT?` takes 24 bytes in the line code, and its reply 17.
    assert bank.measure_round_trip_s() == pytest.approx(direct_s + 0.016, abs=1e-4)


# The port reappears under another device name.


def test_by_id_path_opens_the_board_and_board_id_detects_a_swap(tmp_path):
    by_id = tmp_path / "usb-1a86_USB_Serial-if00-port0"
    with SimulatedBoard(board_id="left") as left, SimulatedBoard(board_id="right") as right:
        by_id.symlink_to(left.port)
        with SerialBank(str(by_id), board_id="left") as bank:
            bank.apply(1)
        with pytest.raises(BoardMismatchError, match=r"is board RIGHT, not LEFT.*by-id"):
            SerialBank(right.port, board_id="left")
        assert (left.pins, right.pins) == (1, 0)


def test_opens_only_the_specified_port(board, monkeypatch, tmp_path):
    monkeypatch.setattr("mirror_controller.port_list.comports", lambda: [ListPortInfo(board.port)])
    opened_paths, real_open = [], os.open
    monkeypatch.setattr(os, "open", lambda path, *arguments: opened_paths.append(path) or real_open(path, *arguments))
    with pytest.raises(MirrorError):
        SerialBank(str(tmp_path / "ttyUSB0"))
    assert opened_paths == [str(tmp_path / "ttyUSB0")]


# ModemManager holds the port and sends AT commands.


def test_modem_probes_switch_no_mirror(adapter):
    chip = adapter.chip
    chip.send(b"SET 0005\n")
    chip.read()
    chip.send(b"AT\rATE1 E0\rAT+GCAP\r")
    assert chip.read() == 3 * b"ERR COMMAND\n"
    chip.send(b"\x7e\x00\x78\xf0\x7e")  # Its last probe, for Qualcomm's diagnostic port, has no line terminator.
    assert chip.pins == 5
    SerialBank(adapter).apply(6)
    assert chip.pins == 6


def test_busy_port_is_retried(board, monkeypatch):
    pending_errors, real_open = [OSError(errno.EBUSY, "Device or resource busy")] * 2, os.open

    def open_once_free(path, *arguments):
        if path == board.port and pending_errors:
            raise pending_errors.pop()
        return real_open(path, *arguments)

    monkeypatch.setattr(os, "open", open_once_free)
    with SerialBank(board.port) as bank:
        bank.apply(1)
    assert (board.pins, pending_errors) == (1, [])


# Two processes share a port.


def test_second_open_is_rejected_without_affecting_the_first(board):
    with SerialBank(board.port) as bank:
        bank.apply(1)
        with pytest.raises(MirrorError, match="is in use"):
            SerialPort(board.port, busy_timeout_s=0)
        bank.apply(2)
        assert board.pins == 2


@pytest.mark.parametrize(
    "foreign_command", [b"SET 00FF\n", encode_frame(200, "SET 00FF"), encode_frame(200, "MARK 0001")]
)
def test_access_that_bypasses_the_lock_raises_state_lost(adapter, foreign_command):
    bank = SerialBank(adapter, rng=random.Random(0))
    bank.apply(1)
    adapter.chip.send(foreign_command)
    with pytest.raises(StateLostError, match="another program"):
        bank.apply(2)


# Unplugging raises SerialException, OSError or termios.error.


def test_unplugging_raises_mirror_error(board):
    with SerialBank(board.port) as bank:
        bank.apply(1)
        board.unplug()
        with pytest.raises(MirrorError, match=f"lost the mirror board on {board.port}"):
            bank.apply(1)
        with pytest.raises(MirrorError, match="is closed"):
            bank.apply(1)


@pytest.mark.parametrize("method", ["read", "write"])
@pytest.mark.parametrize("error", [serial.SerialException("gone"), OSError(5, "gone"), termios.error(5, "gone")])
def test_every_port_exception_is_translated_to_mirror_error(board, monkeypatch, method, error):
    def raise_error(*arguments):
        raise error

    with SerialBank(board.port) as bank:
        monkeypatch.setattr(serial.Serial, method, raise_error)
        with pytest.raises(MirrorError, match=r"lost the mirror board.*gone"):
            bank.apply(1)


# A read returns a partial line, or the line is never terminated.


def test_reply_may_arrive_a_byte_at_a_time(adapter):
    backlog = bytearray()

    def deliver_one_byte(data):
        backlog.extend(data)
        return bytes([backlog.pop(0)]) if backlog else b""

    adapter.transform = deliver_one_byte
    adapter.read = lambda wait: Adapter.read(adapter, wait=wait and not backlog)
    SerialBank(adapter).apply(9)
    assert adapter.chip.pins == 9


@pytest.mark.parametrize(
    "transform",
    [lambda data: b"", lambda data: data[:9], lambda data: b"x" * 4096],
    ids=["silent", "partial", "unterminated"],
)
def test_unterminated_line_times_out_in_bounded_memory(adapter, transform):
    bank = SerialBank(adapter, timeout_s=0.5)
    adapter.transform, start_s = transform, adapter.get_time_s()
    with pytest.raises(MirrorError, match=r"no answer .* within 0\.5 s"):
        bank.apply(1)
    assert adapter.get_time_s() - start_s == pytest.approx(0.5, abs=0.02)
    assert len(bank._exchange._partial_line) <= 128
    adapter.transform = bytes
    bank.apply(2)
    assert adapter.chip.pins == 2
