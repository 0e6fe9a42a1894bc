"""Ports for testing `SerialBank` against resets and line noise."""

import random

from mirror_controller.port import Port
from mirror_controller.protocol import BAUD
from sim_backend.mirror_board.chip import CLOCK_HZ, Chip

_READ_TIMEOUT_S = 0.01


class ChipPort:
    """A `Port` connected directly to a `Chip`, on its simulated clock: timeouts take no real time, and runs repeat."""

    name = "the simulated port"

    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self.reset_after_s: float | None = None
        """If set, the chip is reset this long after the start of the next write."""
        chip.set_host_baud(BAUD)

    def read(self, *, wait: bool) -> bytes:
        data = self.chip.read()
        if wait and not data:
            self.chip.run(_READ_TIMEOUT_S)
        return data

    def write(self, data: bytes) -> None:
        if self.reset_after_s is None:
            self.chip.send(data)
        else:
            self.chip.enqueue(data)
            self.chip.run(self.reset_after_s)
            self.reset_after_s = None
            self.chip.reset()

    def get_time_s(self) -> float:
        return self.chip.cycle / CLOCK_HZ

    def close(self) -> None:
        """Do nothing: the chip's owner closes it."""


class NoisyPort:
    """A `Port` that drops a byte, flips one of its bits or inserts a byte before it, with `fault_rate` per byte."""

    def __init__(self, port: Port, rng: random.Random, fault_rate: float = 0.0) -> None:
        self.name = port.name
        self.fault_rate = fault_rate
        self.fault_count = 0
        self._port, self._rng = port, rng

    def read(self, *, wait: bool) -> bytes:
        return self._corrupt(self._port.read(wait=wait))

    def write(self, data: bytes) -> None:
        self._port.write(self._corrupt(data))

    def get_time_s(self) -> float:
        return self._port.get_time_s()

    def close(self) -> None:
        self._port.close()

    def _corrupt(self, data: bytes) -> bytes:
        rng, corrupted = self._rng, bytearray()
        for byte in data:
            if rng.random() >= self.fault_rate:
                corrupted.append(byte)
                continue
            self.fault_count += 1
            # Half of the inserted bytes are protocol characters, since those are the most disruptive.
            inserted = rng.choice([rng.randrange(256), rng.choice(b"\r\n@~ 0F")])
            corrupted.extend(rng.choice([[], [byte ^ 1 << rng.randrange(8)], [inserted, byte]]))
        return bytes(corrupted)
