"""The text protocol of libiio 0.x. A command is a line, and a reply starts with a count or a negative error number."""

import errno
import time

from sim_backend.emulator.hardware.streams import Adc, Dac, Stream
from sim_backend.emulator.hardware.sysfs import IIOD_VERSION, CommandError, reject_command
from sim_backend.emulator.hardware.usb import ROUND_TRIP_S
from sim_backend.emulator.pluto import EmulatedPluto
from sim_backend.emulator.server import Connection, Task, sleep_until

MAX_VALUE_BYTES = 1 << 16


def _parse_count(token: str, base: int = 10) -> int:
    try:
        return count if (count := int(token, base)) >= 0 else reject_command()
    except ValueError:
        reject_command()


def _prefix_length(data: bytes) -> bytes:
    return b"%d\n%b\n" % (len(data), data)


class Session:
    """One client connection. A client opens one for attributes, and another for each buffer."""

    def __init__(self, pluto: EmulatedPluto, connection: Connection) -> None:
        self._pluto, self._connection = pluto, connection
        self._air, self._pacer, self._usb = pluto.air, pluto.pacer, pluto.usb

    @classmethod
    def run(cls, pluto: EmulatedPluto, connection: Connection) -> Task[None]:
        return cls(pluto, connection)._serve_commands()

    def _serve_commands(self) -> Task[None]:
        """Serve commands until the client disconnects, the radio is unplugged, or the protocol loses framing."""
        try:
            while self._pluto.plugged_in:
                tokens = (yield from self._connection.read_line()).decode(errors="replace").split()
                if tokens == ["EXIT"]:
                    break
                if tokens:
                    yield from self._connection.send((yield from self._handle_command(tokens)))
        finally:
            for stream in (self._pluto.adc, self._pluto.dac):
                if self in stream.clients:
                    self._close_stream(stream)

    def _handle_command(self, tokens: list[str]) -> Task[bytes]:
        try:
            match tokens:
                case ["WRITEBUF", device, size_text]:
                    return (yield from self._write_buffer(device, _parse_count(size_text)))
                case ["READBUF", device, size_text]:
                    return (yield from self._read_buffer(device, _parse_count(size_text)))
                case ["WRITE", device, *path, size_text]:
                    return (yield from self._write_attribute(device, path, _parse_count(size_text)))
            yield from self._wait_for_link(self._compute_ready_time_s(round_trip_count=1))
            return self._execute_command(tokens)
        except CommandError as error:
            return b"-%d\n" % (error.errno or errno.EINVAL)

    def _compute_ready_time_s(self, round_trip_count: int) -> float:
        """Return the monotonic time after `round_trip_count` USB round trips. In lock-step, they take no time."""
        return time.monotonic() + (0 if self._pacer.lock_step else round_trip_count * ROUND_TRIP_S)

    def _wait_for_transfer(self, stream: Stream, byte_count: int, ready_s: float, requested_s: float) -> Task[None]:
        """Wait for the USB transfer of `byte_count` bytes. A `slow_link` fault's delay counts from `requested_s`."""
        if not self._pacer.lock_step:
            ready_s = self._usb.schedule_transfer(ready_s, byte_count, to_radio=isinstance(stream, Dac))
        fault_delay_s = self._air.compute_link_time_s(stream.chain, byte_count // stream.sample_bytes)
        yield from self._wait_for_link(max(ready_s, requested_s + fault_delay_s))

    def _wait_for_link(self, deadline_s: float) -> Task[None]:
        yield from sleep_until(deadline_s)
        if not self._pluto.plugged_in:
            raise ConnectionResetError

    def _execute_command(self, tokens: list[str]) -> bytes:
        match tokens:
            case ["READ", device, *path]:
                return _prefix_length(f"{self._pluto.get_device(device).find_file(path)[1].read()}\0".encode())
            case ["PRINT"]:
                return _prefix_length(self._pluto.build_xml())
            case ["VERSION"]:
                return "{}.{}.{}\n".format(*IIOD_VERSION).encode()
            case ["TIMEOUT", milliseconds]:
                _parse_count(milliseconds)
            case ["GETTRIG", _]:
                reject_command(errno.ENOENT)
            case ["SET", device, "BUFFERS_COUNT", buffer_count]:
                self._pluto.get_stream(device).set_buffer_count(_parse_count(buffer_count))
            case ["OPEN", device, sample_count, mask, *mode] if mode in ([], ["CYCLIC"]):
                self._air.render_pending()
                self._pluto.get_stream(device).open(
                    self, _parse_count(sample_count), _parse_count(mask, 16), cyclic=bool(mode)
                )
            case ["CLOSE", device]:
                self._close_stream(self._require_open(self._pluto.get_stream(device), errno.ENXIO))
            case _:
                reject_command()
        return b"0\n"

    def _require_open(self, stream: Stream, error_number: int = errno.EBADF) -> Stream:
        return stream if self in stream.clients else reject_command(error_number)

    def _close_stream(self, stream: Stream) -> None:
        self._air.render_pending()
        stream.close(self)

    def _write_attribute(self, device: str, path: list[str], byte_count: int) -> Task[bytes]:
        if byte_count > MAX_VALUE_BYTES:
            yield from self._connection.send(b"-%d\n" % errno.EFBIG)
            raise ConnectionAbortedError  # The value's bytes are in transit, and would be parsed as commands.
        yield from self._wait_for_link(self._compute_ready_time_s(round_trip_count=1))
        text = (yield from self._connection.read(byte_count)).decode(errors="replace").partition("\0")[0].strip()
        self._pluto.write(*self._pluto.get_device(device).find_file(path), text)
        return b"%d\n" % byte_count

    def _write_buffer(self, device: str, byte_count: int) -> Task[bytes]:
        dac = self._require_open(self._pluto.get_stream(device))
        if not isinstance(dac, Dac) or byte_count > dac.samples_per_buffer * dac.sample_bytes:
            reject_command()
        requested_s, ready_s = (
            time.monotonic(),
            self._compute_ready_time_s(round_trip_count=2),
        )  # The client waits for two replies.
        yield from self._connection.send(b"0\n")
        yield from self._wait_for_transfer(dac, byte_count, ready_s, requested_s)
        data = yield from self._connection.read(byte_count)
        self._require_open(dac)
        dac.push(data)
        yield from self._pacer.wait(dac.chain, lambda: dac.excess_sample_count)
        return b"%d\n" % byte_count

    def _read_buffer(self, device: str, byte_count: int) -> Task[bytes]:
        """Send `byte_count` bytes, one kernel buffer at a time. The channel mask follows the first buffer's length."""
        adc = self._require_open(self._pluto.get_stream(device))
        if not isinstance(adc, Adc) or not byte_count or byte_count % adc.sample_bytes:
            reject_command()
        mask, remaining_count = b"%08x\n" % adc.mask, byte_count // adc.sample_bytes
        while remaining_count:
            sample_count = min(remaining_count, adc.samples_per_buffer)
            data = yield from self._read_samples(adc, sample_count)
            yield from self._connection.send(b"%d\n%b%b" % (len(data), mask, data))
            mask, remaining_count = b"", remaining_count - sample_count
        return b""

    def _read_samples(self, adc: Adc, sample_count: int) -> Task[bytes]:
        requested_s, ready_s = time.monotonic(), self._compute_ready_time_s(round_trip_count=1)
        yield from self._pacer.wait(
            adc.chain,
            lambda: (
                adc.count_missing_ticks(sample_count)
                if sample_count <= adc.samples_per_buffer and self in adc.clients
                else 0
            ),
        )
        if adc.count_missing_ticks(sample_count):
            reject_command(errno.EPIPE)  # The buffer was closed, or reallocated with a smaller size.
        data = adc.read_samples(sample_count)
        yield from self._wait_for_transfer(adc, len(data), max(ready_s, time.monotonic()), requested_s)
        return data
