"""Each device's scrambling sequence, which the device and the server both know."""

import math
from functools import lru_cache

import numpy as np

from hil.arrays import Complexes, Ints, Numbers
from hil.schemes.digital.modes import Mode
from hil.seeds import create_rng

CACHED_SEQUENCE_COUNT = 32
"""A burst uses each device's sequence three times: to encode, to decode and to cancel."""


def generate_scrambling_bits(device: int, shape: tuple[int, ...]) -> Ints:
    """Return the scrambling bits of `device`. XOR with them makes its symbols uniform and independent of others'."""
    bit_count = math.prod(shape)
    return np.unpackbits(_generate_scrambling_bytes(device, -(-bit_count // 8)), count=bit_count).reshape(shape)


@lru_cache(CACHED_SEQUENCE_COUNT)
def _generate_scrambling_bytes(device: int, byte_count: int) -> Numbers:
    return scramble_bytes(np.zeros(byte_count, np.uint8), device)


def scramble_bytes(data: Numbers, device: int) -> Numbers:
    """Return `data` XOR the scrambling sequence of `device`. A second call restores `data`."""
    return data ^ np.frombuffer(create_rng(0, "scrambling", device).bytes(len(data)), dtype=np.uint8)


def modulate_scrambled(coded_bits: Ints, mode: Mode, device: int) -> Complexes:
    """Scramble `coded_bits`, (blocks, coded bits), and return their symbols as one vector."""
    return mode.modulate(coded_bits ^ generate_scrambling_bits(device, coded_bits.shape)).ravel()
