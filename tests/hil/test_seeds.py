import zlib

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hil.seeds import create_rng

NUMBERS = st.integers(0, 2**200) | st.sampled_from([0, 2**32 - 1, 2**32, 2**128 - 1, 2**128, np.int64(7)])


@given(NUMBERS, st.text(max_size=8), st.lists(NUMBERS, max_size=3))
def test_stream_is_that_of_numpys_spawn_key(seed, purpose, indices):
    expected = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *indices)))
    actual = create_rng(seed, purpose, *indices)
    assert actual.bit_generator.state == expected.bit_generator.state
    assert actual.spawn(1)[0].bit_generator.state == expected.spawn(1)[0].bit_generator.state
