import socket
from contextlib import ExitStack

import numpy as np
import pytest

from sim_backend.emulator.emulator import Emulator

IDEAL_BENCH = {"devices": 1, "carrier_hz": 915e6, "clock": "shared", "snr_db": 200, "impairments": False}

PHY, DAC, ADC = "ad9361-phy", "cf-ad9361-dds-core-lpc", "cf-ad9361-lpc"


@pytest.fixture
def start_emulator():
    """A factory of lock-step emulators, whose bench is ideal except for the given overrides."""
    with ExitStack() as stack:
        yield lambda options=None, **overrides: stack.enter_context(
            Emulator(IDEAL_BENCH | overrides, **{"lock_step": True, **(options or {})})
        )


class Client:
    """A minimal iiod client, which exposes each raw reply to the test."""

    def __init__(self, uri):
        self.socket = socket.create_connection(("127.0.0.1", int(uri.rpartition(":")[2])), timeout=30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.reader = self.socket.makefile("rb")

    def close(self):
        self.reader.close()
        self.socket.close()

    def send_command(self, line, data=b""):
        self.socket.sendall(f"{line}\r\n".encode() + data)
        return int(self.reader.readline())

    def read(self, path):
        byte_count = self.send_command(f"READ {path}")
        return byte_count if byte_count < 0 else self.reader.read(byte_count + 1).rstrip(b"\0\n").decode()

    def write(self, path, value):
        """Write `value` to the attribute `path`, and return zero or the negative error number."""
        data = f"{value}\0".encode()
        return min(self.send_command(f"WRITE {path} {len(data)}", data), 0)

    def tune(self):
        """Set 915 MHz, the nominal gains and a sample rate that needs no FIR filter."""
        for path, value in (
            ("INPUT voltage0 sampling_frequency", 2_500_000),
            ("OUTPUT altvoltage0 frequency", 915_000_000),
            ("OUTPUT altvoltage1 frequency", 915_000_000),
            ("INPUT voltage0 gain_control_mode", "manual"),
            ("INPUT voltage0 hardwaregain", 30),
            ("OUTPUT voltage0 hardwaregain", -20),
        ):
            assert self.write(f"{PHY} {path}", value) == 0
        return self

    def push(self, samples):
        data = np.asarray(samples, complex).view(float).astype("<i2").tobytes()
        if (reply := self.send_command(f"WRITEBUF {DAC} {len(data)}")) < 0:
            return reply
        self.socket.sendall(data)
        return min(int(self.reader.readline()), 0)

    def refill(self, sample_count):
        assert self.send_command(f"READBUF {ADC} {4 * sample_count}") == 4 * sample_count
        assert self.reader.readline() == b"00000003\n"
        return np.frombuffer(self.reader.read(4 * sample_count), "<i2").astype(float).view(complex)

    def capture(self, sample_count=4096):
        assert self.send_command(f"OPEN {ADC} {sample_count} 00000003") == 0
        samples = self.refill(sample_count)
        assert self.send_command(f"CLOSE {ADC}") == 0
        return samples

    def read_status(self, device):
        assert self.write(f"{device} DEBUG direct_reg_access", 0x80000088) == 0
        return int(self.read(f"{device} DEBUG direct_reg_access"), 16)

    def clear_status(self, device, bits):
        assert self.write(f"{device} DEBUG direct_reg_access", f"0x80000088 {bits:#x}") == 0


@pytest.fixture
def connect_client():
    clients = []

    def create_client(pluto):
        clients.append(Client(pluto.uri))
        return clients[-1]

    yield create_client
    for client in clients:
        client.close()


@pytest.fixture
def no_idle_timeout(monkeypatch):
    """Disables the idle timeout of lock-step, so that a busy machine causes no gap."""
    monkeypatch.setattr("sim_backend.emulator.pacer.IDLE_TIMEOUT_S", 1e9)
