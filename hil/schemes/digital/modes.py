"""The modulation and coding schemes of the coded link, and the SINR that each requires."""

import math
from dataclasses import dataclass

from hil.arrays import Complexes, Floats, Ints
from hil.schemes.digital import ldpc, qam


@dataclass(frozen=True)
class Mode:
    bits_per_symbol: int
    symbols_per_block: int
    threshold_db: float
    """The lowest SINR at which 320 consecutive blocks were decoded in benchmarks/noma_modes.py."""

    @property
    def coded_bit_count(self) -> int:
        return self.bits_per_symbol * self.symbols_per_block

    @property
    def repetition_factor(self) -> float:
        """The number of times that the whole codeword is sent. It exceeds 1 below the lowest code rate."""
        return self.coded_bit_count / ldpc.BUFFER_BITS

    def modulate(self, coded: Ints) -> Complexes:
        """Map (blocks, coded bits) to (blocks, symbols). The information bits get the most reliable bit positions."""
        return qam.modulate(coded.reshape(len(coded), self.bits_per_symbol, self.symbols_per_block))

    def demodulate(self, received: Complexes, gains: Complexes, noise_power: Floats) -> Floats:
        """Return `log(P(0) / P(1))`, (blocks, coded bits), for arguments of shape (blocks, symbols)."""
        return qam.demodulate(received, gains, noise_power, self.bits_per_symbol).reshape(len(received), -1)


MODES = (
    Mode(2, 153600, -16.1),
    Mode(2, 115200, -14.9),
    Mode(2, 76800, -13.1),
    Mode(2, 57600, -11.8),
    Mode(2, 38400, -10.0),
    Mode(2, 28800, -8.8),
    Mode(2, 19200, -7.1),
    Mode(2, 15360, -6.1),
    Mode(2, 12288, -4.9),
    Mode(2, 9600, -4.0),
    Mode(2, 7680, -2.9),
    Mode(2, 6144, -1.7),
    Mode(2, 4800, -0.3),
    Mode(2, 3840, 1.0),
    Mode(2, 3200, 2.3),
    Mode(2, 2752, 3.5),
    Mode(4, 2304, 4.9),
    Mode(4, 1920, 6.3),
    Mode(4, 1648, 7.5),
    Mode(4, 1440, 8.8),
    Mode(4, 1280, 10.3),
    Mode(4, 1152, 11.8),
    Mode(6, 1024, 13.0),
    Mode(6, 920, 14.5),
    Mode(6, 840, 15.7),
    Mode(6, 768, 17.4),
    Mode(8, 704, 18.9),
    Mode(8, 640, 20.5),
    Mode(8, 576, 22.8),
)
"""From slowest to fastest."""

REPEATED_MODES = tuple(
    Mode(2, round(factor * MODES[0].symbols_per_block), MODES[0].threshold_db - 10 * math.log10(factor))
    for exponent in range(16, 0, -1)
    for factor in (2**exponent, 0.75 * 2**exponent)
)
"""The slowest of `MODES` with further repetition, down to -64 dB, from slowest to fastest."""
