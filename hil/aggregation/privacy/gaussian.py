"""The exact privacy curve of the Gaussian mechanism.

A mechanism whose sensitivity is `mu` standard deviations of its noise is (epsilon, delta)-private for

    delta = Phi(-epsilon / mu + mu / 2) - exp(epsilon) Phi(-epsilon / mu - mu / 2).

Such mechanisms compose exactly: the squares of their `mu` add.
"""

import math

from scipy.optimize import brentq
from scipy.special import erfcx, ndtr

MAX_THRESHOLD = 12.0
"""The search range of the threshold, in standard deviations. `Phi(-12)` is below the lowest permitted delta."""


def compute_epsilon(mu: float, delta: float) -> float:
    """Return the lowest epsilon for which the mechanism with `mu` is (epsilon, `delta`)-private."""
    max_threshold = min(mu / 2, MAX_THRESHOLD)
    if _compute_delta(max_threshold, mu) <= delta:
        return 0.0
    threshold = brentq(lambda value: _compute_delta(value, mu) - delta, -MAX_THRESHOLD, max_threshold, xtol=1e-14)
    return float(mu * (mu / 2 - threshold))


def compute_mu(epsilon: float, delta: float) -> float:
    """Return the highest `mu` that is (`epsilon`, `delta`)-private."""
    max_mu = math.sqrt(2 * epsilon) + 2 * MAX_THRESHOLD
    return float(brentq(lambda mu: compute_epsilon(mu, delta) - epsilon, 0.0, max_mu, xtol=1e-16))


def _compute_delta(threshold: float, mu: float) -> float:
    """Return delta at `threshold = mu / 2 - epsilon / mu`. This form has no `exp(epsilon)`, which would overflow."""
    return float(ndtr(threshold) - math.exp(-(threshold**2) / 2) * erfcx((mu - threshold) / math.sqrt(2)) / 2)
