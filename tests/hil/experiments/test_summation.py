import numpy as np
import pytest

from hil.cli.formatting import describe_nmse
from hil.errors import InputError
from hil.experiments.summation import sum_vectors

BENCH = {"backend": "symbol", "devices": 4, "max_power": 1e5}
ROWS = np.random.default_rng(0).normal(size=(3, 501))


@pytest.mark.parametrize(
    "rows", [ROWS, ROWS * 1e-200, ROWS * 1e200, ROWS.astype(np.float32), (ROWS * 40).astype(np.int8)]
)
def test_the_sum_and_its_reported_nmse_are_correct_at_any_scale(rows):
    result, expected = sum_vectors(rows, BENCH), rows.sum(axis=0, dtype=float)
    peak_magnitude = np.abs(expected).max()
    nmse_db = 10 * np.log10(
        np.sum(((result.values - expected) / peak_magnitude) ** 2) / np.sum((expected / peak_magnitude) ** 2)
    )
    assert result.nmse_db == pytest.approx(nmse_db, abs=0.1)
    assert nmse_db < -30


def test_a_large_offset_does_not_mask_the_variation():
    rows = (ROWS + 1e4).astype(np.float32)
    assert np.std(sum_vectors(rows, BENCH).values - rows.sum(axis=0)) < 0.05


@pytest.mark.parametrize("offset", [1e6, 1e10, -1e12])
@pytest.mark.parametrize("kind", ["mirror", "tdma"])
def test_a_large_common_offset_does_not_reduce_accuracy(offset, kind):
    rows = ROWS + offset
    result = sum_vectors(rows, BENCH, overrides={"scheme.kind": kind})
    assert np.sqrt(np.mean((result.values - rows.sum(axis=0)) ** 2)) < 0.05
    assert describe_nmse(result.nmse_db) != "no aggregation error"


def test_offsets_that_differ_between_rows_are_subject_to_channel_noise():
    rows = ROWS + np.array([[1e10], [-1e10], [0]])
    assert 1e-4 < np.std(sum_vectors(rows, BENCH).values - rows.sum(axis=0)) / 1e10 < 0.05


def test_a_sum_that_overflows_the_input_dtype_is_widened_or_rejected():
    rows = ((1 + ROWS / 10) * 2e38).astype(np.float32)
    np.testing.assert_allclose(sum_vectors(rows, BENCH).values, rows.sum(axis=0, dtype=float), rtol=0.01)
    with pytest.raises(InputError, match="could overflow"):
        sum_vectors(np.full((3, 9), 1e308), BENCH)


def test_constant_rows_have_noise_unless_they_are_zero():
    assert 1e-5 < np.abs(sum_vectors(np.full((3, 9), 0.1), BENCH).values - 0.3).max() < 3e-3
    assert not sum_vectors(np.zeros((3, 9)), BENCH).values.any()


@pytest.mark.parametrize(("mirrors", "phases"), [(0, 1), (4, 2)])
def test_two_phases_are_used_where_the_bench_has_them(mirrors, phases):
    result = sum_vectors(np.ones((20, 1)) * ROWS[0], overrides={"bench.mirrors.count": mirrors})
    assert result.cost.payload_uses == phases * 501


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (ROWS[0], "shape"),
        (ROWS + 0j, "must be real"),
        (ROWS.T, "501 rows"),
        (ROWS * [[1], [np.nan], [1]], "device 1 is not finite"),
    ],
)
def test_invalid_vectors_are_rejected(rows, message):
    with pytest.raises(InputError, match=message):
        sum_vectors(rows, BENCH)
