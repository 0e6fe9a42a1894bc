"""Random number generators keyed by purpose and indices, independent of the number of earlier draws.

Two schemes therefore get the same data and channel under one seed, and a resumed run is bit-exact.
"""

import operator
import zlib

import numpy as np

SEED_WORD_COUNT = 4
"""NumPy pads a seed to the size of its entropy pool before it appends a spawn key."""


def create_rng(seed: int, purpose: str, *indices: int) -> np.random.Generator:
    """Return a new generator for `seed`, `purpose` and `indices`, such as a round index or a device index.

    Its stream is that of `SeedSequence(seed, spawn_key=(crc32(purpose), *indices))`. Passing the same entropy as one
    array takes less than half the time.
    """
    entropy = b"".join(
        [_encode_words(seed, SEED_WORD_COUNT), *map(_encode_words, (zlib.crc32(purpose.encode()), *indices))]
    )
    return np.random.Generator(np.random.PCG64(np.frombuffer(entropy, "<u4")))


def _encode_words(number: int, min_word_count: int = 1) -> bytes:
    """Return the non-negative `number` as at least `min_word_count` little-endian words of 32 bits."""
    number = operator.index(number)
    return number.to_bytes(4 * max(-(-number.bit_length() // 32), min_word_count), "little")
