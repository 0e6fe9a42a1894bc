import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hil.radios.pluto.streams import from_adc, to_dac


def test_full_scale_is_32768_for_the_dac_and_2048_for_the_adc():
    """The expected scaling is that of GNU Radio's Pluto blocks."""
    assert to_dac(np.array([0.5 - 0.25j])).tolist() == [16384, -8192]
    assert from_adc(bytearray(np.array([1024, -512], "<i2").tobytes())).tolist() == [0.5 - 0.25j]


@given(st.floats(-1e6, 1e6, width=32))
def test_to_dac_rounds_to_the_nearest_level_and_saturates(value):
    word = int(to_dac(np.array([value + 0j]))[0])
    assert word % 16 == 0
    assert abs(word / 2**15 - np.clip(value, -1, 2047 / 2048)) <= 0.5 / 2048
