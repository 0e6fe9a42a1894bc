import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from hil.errors import AirsumError
from hil.schemes.digital import blocks

UPDATE_STRATEGY = arrays(np.float32, st.integers(1, 2500), elements=st.floats(-(2.0**100), 2.0**100, width=32))


def quantize_and_pack(update, bits, device):
    quantized = blocks.quantize(update, bits, np.random.default_rng(0))
    return blocks.pack_blocks(quantized, device, np.arange(len(quantized.scales)))


@given(UPDATE_STRATEGY, st.integers(2, 16))
def test_a_round_trip_has_an_error_of_at_most_one_step(update, bits):
    packed = quantize_and_pack(update, bits, device=3)
    values = blocks.unpack_blocks(packed, bits).dequantize(len(update))
    step = float(np.abs(update).max()) / (2 ** (bits - 1) - 1)
    assert blocks.check_crc(packed, 3, np.arange(len(packed))).all()
    assert np.abs(values - update).max() <= step * 1.01 + 1e-38
    assert not values[update == 0].any()


@pytest.mark.parametrize("bits", [2, 8])
def test_rounding_is_unbiased(bits):
    rng, draw_count = np.random.default_rng(0), 2000
    update = rng.standard_normal(400)
    mean = np.mean([blocks.quantize(update, bits, rng).dequantize(400) for _ in range(draw_count)], axis=0)
    step = np.abs(update).max() / (2 ** (bits - 1) - 1)
    assert np.abs(mean - update).max() < 4.5 * (step / 2) / np.sqrt(draw_count)


def test_an_outlier_raises_the_step_of_only_its_block():
    update = np.random.default_rng(0).standard_normal(5000)
    update[0] = 1e6
    errors = blocks.quantize(update, 8, np.random.default_rng(1)).dequantize(5000) - update
    assert np.abs(errors[472:]).max() < 0.04


@given(st.sets(st.integers(0, 3839), min_size=1, max_size=40))
def test_bit_errors_fail_the_crc(bit_indices):
    packed = quantize_and_pack(np.linspace(-1, 1, 900), 8, device=0)
    packed[1, list(bit_indices)] ^= 1
    assert blocks.check_crc(packed, 0, np.arange(2)).tolist() == [True, False]


def test_a_block_with_the_wrong_device_or_index_fails_the_crc():
    packed = quantize_and_pack(np.zeros(900), 8, device=0)
    assert not blocks.check_crc(packed, 1, np.arange(2)).any()
    assert not blocks.check_crc(packed[::-1], 0, np.arange(2)).any()
    assert not blocks.check_crc(np.zeros_like(packed), 0, np.arange(2)).any()


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
def test_a_non_finite_update_is_rejected(value):
    with pytest.raises(AirsumError, match="not finite"):
        blocks.quantize(np.array([1.0, value]), 8, np.random.default_rng(0))
