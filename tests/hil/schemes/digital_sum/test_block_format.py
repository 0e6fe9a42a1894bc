"""Properties of the quantization and of the formats that the planner selects."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hil.schemes.digital_sum.encoder import find_index_ranges
from hil.schemes.digital_sum.planner import ChannelQuality, plan_burst
from hil.schemes.digital_sum.quantization import SumQuantization, measure_range
from hil.schemes.digital_sum.reed_solomon import MAX_SUM

quick = settings(max_examples=40, derandomize=True, deadline=None)


def fit_quantization(rows, weights, bit_depth=8):
    return SumQuantization.from_ranges(
        np.arange(len(rows)), weights, np.array([measure_range(row) for row in rows]), bit_depth, 0
    )


def sum_quantized_rows(quantization, rows):
    return quantization.dequantize_sum(
        sum(
            quantization.quantize_row(row, device, quantization.factors[device]).astype(int)
            for device, row in enumerate(rows)
        )
    )


@quick
@given(st.integers(1, 30), st.integers(2, 1024), st.integers(1, 1500), st.floats(-5, 0))
def test_extreme_data_keeps_the_power_budget_and_survives_a_common_gain_error(device_count, base, length, log_noise):
    quality = ChannelQuality(np.full(device_count, 10**log_noise), *np.zeros((2, device_count)))
    block_format = plan_burst(quality, base, length, 64).block_format
    data = (base - 1) * np.random.default_rng(0).integers(2, size=(device_count, block_format.data_count))
    data[0] = 0
    devices = np.arange(device_count)
    symbols = block_format.encode_blocks(data[:, None], devices)
    assert np.mean(np.abs(symbols) ** 2, axis=1).max() <= 1 + 1e-5
    blocks = block_format.decode_blocks(0.8 * np.exp(0.5j) * symbols.sum(axis=0, keepdims=True), devices)
    assert blocks.valid_mask.all()
    np.testing.assert_array_equal(blocks.sums[0], data.sum(axis=0))


@quick
@given(st.lists(st.integers(-(2**48), 2**48), min_size=4, max_size=4), st.integers(0, 48))
def test_integers_pass_through_the_quantization_unchanged(values, shift):
    rows = np.reshape(values, (2, 2)) >> shift
    quantization = fit_quantization(rows.astype(float), np.full(2, 0.5))
    np.testing.assert_array_equal(sum_quantized_rows(quantization, rows), rows.sum(axis=0))


@quick
@given(st.integers(1, 10_000), st.integers(2, 2**36))
def test_the_limbs_cover_the_levels_and_their_sums_fit_the_field(device_count, level_count):
    quantization = SumQuantization((0,) * device_count, (), 1.0, 0, level_count, None)
    assert quantization.limb_base**quantization.limb_count >= level_count
    assert device_count * (quantization.limb_base - 1) < MAX_SUM


def test_rounding_is_unbiased_and_keeps_zeros():
    rows, weights = np.tile([[-0.31, 0, 0.77], [0.12, 0, -0.05]], 20_000), np.array([0.25, 0.75])
    sums = sum_quantized_rows(fit_quantization(rows, weights, bit_depth=3), rows).reshape(-1, 3)
    np.testing.assert_allclose(0.75 * sums.mean(axis=0), weights @ rows[:, :3], atol=1e-3)
    assert not sums[:, 1].any()


@quick
@given(st.sets(st.integers(0, 30), min_size=1).map(sorted))
def test_index_ranges_list_exactly_their_indices(indices):
    assert [index for bounds in find_index_ranges(np.array(indices)) for index in range(*bounds)] == indices
