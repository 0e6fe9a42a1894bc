"""Each compressor's mathematics, through `connect` on an exact or a digital uplink."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import airsum
from hil.aggregation.transforms.top_k import decode_indices, encode_indices

BENCH = {"backend": "symbol", "devices": 3, "max_power": 1000}


def draw_rows(*shape):
    return np.random.default_rng(0).standard_normal((3, *shape))


def connect_exactly(compression):
    return airsum.connect(BENCH, scheme="ideal", compression=compression)


def test_a_sketch_is_unbiased_and_has_the_theoretical_error():
    rows, round_count = draw_rows(1010) + 1, 100
    with connect_exactly({"kind": "sketch", "values": 100}) as air:
        errors = np.array([air.mean(list(rows)) for _ in range(round_count)]) - rows.mean(axis=0)
    expected_error = (1010 / 100 - 1) * np.mean(rows.mean(axis=0) ** 2)
    assert np.mean(errors**2) == pytest.approx(expected_error, rel=0.05)
    assert np.mean(errors.mean(axis=0) ** 2) == pytest.approx(expected_error / round_count, rel=0.25)


def test_the_errors_of_the_channel_and_of_compression_are_stored_separately():
    rows = draw_rows(1000)
    with connect_exactly({"kind": "sketch", "values": 100}) as air:
        error = air.mean(list(rows)) - rows.mean(axis=0)
    record = air.rounds[0]
    assert (record["values_sent"], record["channel_uses"], record["nmse_db"]) == (100, 50, -300)
    expected_db = 10 * np.log10(np.mean(error**2) / np.mean(rows.mean(axis=0) ** 2))
    assert record["compression_nmse_db"] == pytest.approx(expected_db, abs=0.01)


def test_low_rank_recovers_a_matrix_of_its_rank_in_two_rounds_and_charges_its_basis():
    matrix = draw_rows(30, 2)[0] @ draw_rows(2, 40)[1]
    update = {"weight": matrix.reshape(30, 4, 10), "bias": np.arange(30.0)}
    with connect_exactly({"kind": "low_rank", "rank": 2, "decay": 1}) as air:
        first_mean, second_mean = air.mean([update] * 3), air.mean([update] * 3)
    np.testing.assert_allclose(first_mean["weight"] + second_mean["weight"], 2 * update["weight"], atol=1e-4)
    np.testing.assert_allclose(first_mean["bias"], update["bias"], atol=1e-5)
    assert air.table["values_sent"].tolist() == [30 * 2 + 30, 40 * 2 + 30]
    assert air.table["side_information_bytes"].tolist() == [4 * (40 * 2 + 1), 4 * (30 * 2 + 1)]


@pytest.mark.parametrize("kind", ["sketch", "random_k"])
def test_a_size_above_the_length_loses_nothing(kind):
    rows = draw_rows(7)
    with connect_exactly({"kind": kind, "values": 100}) as air:
        np.testing.assert_allclose(air.mean(list(rows)), rows.mean(axis=0), atol=1e-6)


@pytest.mark.parametrize(
    "scheme",
    [{"kind": "orthogonal"}, {"kind": "noma", "coding": "shannon"}, {"kind": "noma", "coding": "shannon", "bits": 3}],
)
def test_top_k_delivers_each_devices_own_indices_over_the_link(scheme):
    rows = draw_rows(3000) * [[1e-4], [2e-4], [3e-4]]
    largest_mask = np.abs(rows) >= np.sort(np.abs(rows))[:, [-30]]
    with airsum.connect(BENCH, scheme=scheme, compression={"kind": "top_k", "values": 30}) as air:
        mean = air.mean(list(rows))
    level_step = np.abs(rows).max() / (2 ** (scheme.get("bits", 8) - 1) - 1)
    assert not mean[~largest_mask.any(axis=0)].any()
    np.testing.assert_allclose(mean, (rows * largest_mask).mean(axis=0), atol=level_step / 2)
    index_bit_count = (air.rounds[0]["values_sent"] - 30) * scheme.get("bits", 8)
    assert index_bit_count > 30 * np.log2(3000 / 30)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.integers(1, 5000).flatmap(lambda n: st.tuples(st.just(n), st.sets(st.integers(0, n - 1), min_size=1))))
def test_the_index_code_is_invertible_within_its_size_bound(length_and_indices):
    length, index_set = length_and_indices
    indices = np.array(sorted(index_set))
    bits = encode_indices(indices, length)
    np.testing.assert_array_equal(decode_indices(np.pad(bits, (0, 3)), len(indices), length), indices)
    assert len(bits) <= len(indices) * (2 + np.ceil(np.log2(length / len(indices))))
