"""Scores a scheme's estimate against the true updates."""

import math

import numpy as np

from hil.aggregation.true_weights import fit_weights
from hil.arrays import Floats, compute_mean_square
from hil.metrics import SENDER, Metric
from hil.schemes.base import Aggregate
from hil.updates import Updates

EXACT_NMSE_DB = -300.0
"""This is stored as the NMSE of an exact sum, because JSON has no infinity."""

NMSE_DB = Metric("nmse_db")
PREDICTED_NMSE_DB = Metric("predicted_nmse_db")
WEIGHT_UNIT = "share of the intended weight"
TRUE_ARRIVING_WEIGHT = Metric("true_arriving_weight", (SENDER,), WEIGHT_UNIT)
TRUE_ARRIVING_WEIGHT_ERROR = Metric(
    "true_arriving_weight_error", (SENDER,), WEIGHT_UNIT, "Standard error of the true weight"
)


def compute_mse(aggregate: Aggregate, true_mean: Floats) -> float:
    """Return `mean((aggregate.estimate - true_mean)^2)`, where `true_mean` is (length,)."""
    return compute_mean_square(aggregate.estimate - true_mean)


def compute_nmse_metrics(aggregate: Aggregate, true_mean: Floats) -> dict[str, float | None]:
    """Return the actual and the predicted NMSE, `10 log10(MSE / mean(true_mean^2))`, by metric name.

    A value is None if `true_mean` is zero, or if the scheme predicts no error.
    """
    power = compute_mean_square(true_mean)

    def to_relative_db(error: float | None) -> float | None:
        if error is None or power == 0:
            return None
        return 10 * math.log10(error / power) if error else EXACT_NMSE_DB

    actual = compute_mse(aggregate, true_mean)
    return {NMSE_DB: to_relative_db(actual), PREDICTED_NMSE_DB: to_relative_db(aggregate.predicted_error)}


def score_weights(aggregate: Aggregate, updates: Updates, weights: Floats) -> dict[str, Floats | None]:
    """Return each update's fitted weight in the estimate and its standard error, both divided by `weights`.

    Both are (sender_count,), or None if `fit_weights` returns no fit.
    """
    fit = fit_weights(aggregate.estimate, updates)
    if fit is None:
        return dict.fromkeys((TRUE_ARRIVING_WEIGHT, TRUE_ARRIVING_WEIGHT_ERROR))
    return {
        TRUE_ARRIVING_WEIGHT: np.round(fit.weights / weights, 4),
        TRUE_ARRIVING_WEIGHT_ERROR: np.round(fit.standard_errors / weights, 4),
    }
