"""A Rayleigh or Rician fit to the gains' magnitudes, by their moments."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from hil.arrays import Complexes, Floats, compute_power
from hil.channel.independence.samples import Samples, compute_correlation
from hil.serialization import stored_keys

MAX_RICIAN_FACTOR = 1e4
MIN_DEPTH_TOLERANCE = 0.05
MAX_DEPTH_TOLERANCE = 0.75


@stored_keys(model="model", rician_factor="rician_factor", depth="depth")
@dataclass(frozen=True)
class FadingFit:
    model: Literal["rayleigh", "rician", "deeper than rayleigh"]
    rician_factor: float
    """The power of the direct path divided by the scattered power, linear."""
    depth: float
    """The variance of a gain's power over its squared mean: 1 for Rayleigh fading, 0 for none."""


def compute_fading_depths(gains: Complexes) -> Floats:
    """Return each state's `FadingFit.depth`, from `gains`, (placements, ..., states), with at least 2 placements."""
    placement_count = len(gains)
    powers = compute_power(gains).reshape(placement_count, -1, gains.shape[-1])
    squares = np.square(powers).sum(axis=(0, 1))
    # Products across placements estimate the squared mean without bias.
    cross_products = (np.square(powers.sum(axis=0)).sum(axis=0) - squares) / (placement_count - 1)
    fading_depths = squares / np.maximum(cross_products, np.finfo(np.float32).tiny) - 1
    return np.asarray(fading_depths)


def fit_fading(samples: Samples, effective_samples: float) -> FadingFit:
    """Fit a fading model. It is Rayleigh unless the depth differs significantly from 1 for `effective_samples`.

    The Rician factor K solves `depth = 1 - (K / (K + 1))^2`.
    """
    depth = float(np.clip(compute_fading_depths(samples.gains).mean(), 0, None))
    # One state's depth has the variance 4 / effective_samples. Two states' depths correlate as |correlation|^4.
    standard_error = 2 * np.sqrt(np.mean(compute_correlation(samples.measured_covariance) ** 4) / effective_samples)
    if abs(depth - 1) < np.clip(2.5 * standard_error, MIN_DEPTH_TOLERANCE, MAX_DEPTH_TOLERANCE):
        return FadingFit("rayleigh", 0.0, depth)
    if depth > 1:
        return FadingFit("deeper than rayleigh", 0.0, depth)
    direct_fraction = (1 - depth) ** 0.5
    return FadingFit("rician", direct_fraction / max(1 - direct_fraction, 1 / MAX_RICIAN_FACTOR), depth)
