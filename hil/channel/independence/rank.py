"""The rank of the states' covariance. The 2^M states of M switches span at most M + 1 dimensions."""

from dataclasses import dataclass

import numpy as np

from hil.arrays import Floats, compute_power
from hil.channel.independence.samples import Samples

NOISE_HEADROOM = 2.0
"""An eigenvalue counts if it exceeds this multiple of the largest noise eigenvalue. It is a design choice."""
ROUNDING_TOLERANCE = 1e-10


@dataclass(frozen=True)
class Rank:
    effective: float
    """`trace(C)^2 / trace(C^2)` for the covariance C."""
    if_independent: float
    """The expected value of `effective` for independent states at this sample count."""
    above_noise: int
    """The number of eigenvalues above `threshold`, which is set by noise or, without repeats, by rounding error."""
    eigenvalues: Floats
    """The eigenvalues of the covariance including noise, in descending order, as fractions of their sum."""
    threshold: float


def measure_rank(samples: Samples, effective_samples: float) -> Rank:
    """Return the rank of the covariance of `samples`, whose effective sample count is `effective_samples`."""
    signal, state_count = samples.signal_covariance, len(samples.states)
    trace = float(np.trace(samples.measured_covariance).real)
    eigenvalues = np.linalg.eigvalsh(samples.measured_covariance)[::-1] / trace
    threshold = ROUNDING_TOLERANCE
    if samples.errors is not None:
        threshold = max(threshold, NOISE_HEADROOM * float(np.linalg.eigvalsh(samples.noise_covariance)[-1]) / trace)
    return Rank(
        effective=max(float(np.trace(signal).real ** 2 / max(compute_power(signal).sum(), np.finfo(float).tiny)), 1.0),
        if_independent=(state_count * effective_samples + 1) / (state_count + effective_samples),
        above_noise=int((eigenvalues > threshold).sum()),
        eigenvalues=eigenvalues,
        threshold=threshold,
    )
