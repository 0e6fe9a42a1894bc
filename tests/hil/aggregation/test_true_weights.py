"""The weights that scoring fits to the true updates."""

import numpy as np
import pytest

import airsum
from hil.aggregation import true_weights
from hil.aggregation.true_weights import fit_weights
from hil.updates import Dense

ROWS = np.random.default_rng(0).standard_normal((6, 5000))
WEIGHTS = np.array([1.0, -3.5, 0.0, 0.2, 2.0, 1.0])


def fit_rows(rows, noise=0.0):
    return fit_weights(WEIGHTS @ rows + noise, Dense(rows, np.arange(len(rows))))


def test_the_weights_of_correlated_rows_with_an_offset_are_recovered():
    rows = (ROWS + 30 * ROWS[0] + 100).astype(np.float32)
    np.testing.assert_allclose(fit_rows(rows, noise=7.0).weights, WEIGHTS, atol=1e-6)


def test_linearly_dependent_or_constant_rows_get_nan_weights():
    rows = ROWS.copy()
    rows[1], rows[3] = 2 * rows[0], 0.1
    np.testing.assert_allclose(fit_rows(rows).weights, [np.nan, np.nan, 0, np.nan, 2, 1], atol=1e-9)


def test_there_is_no_fit_with_fewer_values_than_unknowns():
    assert fit_rows(ROWS[:, :5]) is None


def test_the_standard_error_is_that_of_the_sampled_values(monkeypatch):
    monkeypatch.setattr(true_weights, "MAX_MATRIX_VALUES", 6 * 400)
    fit = fit_rows(ROWS, noise=np.random.default_rng(1).normal(0, 2, 5000))
    np.testing.assert_allclose(fit.standard_errors, 2 / 400**0.5, rtol=0.2)
    assert (np.abs(fit.weights - WEIGHTS) < 4 * fit.standard_errors).all()


def test_a_round_stores_true_weights_that_differ_from_the_estimated_ones_under_csi_error():
    rows = np.eye(6).repeat(500, axis=1) * ROWS[0, :3000]  # Each device has its own values, which show its weight.
    bench = {"backend": "symbol", "devices": 6, "max_power": 1e8, "csi_error_db": -10}
    with airsum.connect(bench, scheme={"packing": "real", "states": "random"}) as air:
        estimate, record = air.mean(list(rows)), air.rounds[-1]
    expected = 6 * np.median((estimate / ROWS[0, :3000]).reshape(6, 500), axis=1)
    assert record["true_arriving_weight"] == pytest.approx(expected, abs=0.01)
    assert record["arriving_weight"] != pytest.approx(expected, abs=0.1)
