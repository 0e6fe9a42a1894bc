"""Feedback control of the noise in the mean updates that training receives.

Constants marked as fitted were chosen on the tuning tasks of `benchmarks/default_tasks.py`, on the MNIST table of
`benchmarks/learning_in_cells.py`, and on MNIST with FedAvgM and with the CNN. See `docs/planning.md`.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from hil.arrays import Floats
from hil.serialization import stored_keys

MIN_LIMIT = 0.0125
"""Derived: the least-MSE estimate of a mean of 20 uncorrelated updates has a noise variance of at most 1 / (4 * 20)."""
INITIAL_LIMIT = 1.0
"""Fitted to the MNIST table, which requires a high value, and to FedAvgM, which requires a low one."""
VALUES_PER_UNIT_LIMIT = 2000
SHORT_UPDATE_MAX_LIMIT = 0.5
"""The limit is at most `length / VALUES_PER_UNIT_LIMIT`, or this value if it is larger. Fitted to the tuning tasks."""
MAX_LIMIT = 100.0
"""Fitted to the MLP on MNIST, which diverges above it."""
MAX_LOG_STEP = 0.5
"""The bound on the change of log(limit) in one round, so that one outlier has little effect. Not fitted."""

HISTORY_DECAY = 0.95
"""The history spans 20 rounds, twice the time constant of a server momentum of 0.9. Not fitted."""
MAX_HISTORY_LENGTH = 2**17
"""Longer updates are subsampled to this length, which bounds the state at 512 KiB."""
MIN_TOTAL_WEIGHT = 0.1
"""The correlation is divided by at least this, so that a mean that is only noise is not amplified. Not fitted."""
CORRELATION_GAIN = 5.0
INITIAL_SETPOINT = 0.08
SETPOINT_ROUNDS = 25.0
"""The correlation's setpoint decays with this time constant, so a run that stalls early loses its initial limit.

These three are fitted to the MNIST table and to FedAvgM.
"""
CHANCE_MARGIN = 14.0
"""Short updates correlate by chance, so only a cosine above this over the length counts. Fitted to the linear task."""
CORRELATION_DEADBAND = 0.02
"""Sampling noise alone makes the correlation of a converged run slightly negative. Fitted to the CNN on MNIST."""
RECOVERY_LOG_STEP = 0.2
"""Where the correlation is not used, log(limit) rises by this much in each round without growth. Not fitted."""

VARIANCE_SMOOTHING = 0.3
BASELINE_SMOOTHING = 0.05
GROWTH_GAIN = 0.5
"""These three act on the logarithm of the update variance. Not fitted."""
GROWTH_DEADBAND = 1.0
"""Updates also grow without noise, while a network leaves its initial plateau. Fitted to the CNN on MNIST."""


@stored_keys(
    limit="limit",
    max_limit="max_limit",
    round_count="round_count",
    history="history",
    log_variance="log_variance",
    baseline_log_variance="baseline_log_variance",
)
@dataclass
class NoiseController:
    """Sets a limit on the noise variance of a received mean, relative to the variance of the largest update.

    The limit integrates the correlation of each received mean with the earlier ones. That is positive while training
    advances, and negative when updates undo earlier noise. The limit also falls while the updates grow. The controller
    depends neither on the source of the noise nor on the server's optimizer. Its fields are its complete state.
    """

    limit: float = INITIAL_LIMIT
    max_limit: float = MAX_LIMIT
    """The bound on `limit` for the latest length of the updates."""
    round_count: int = 0
    history: Floats = field(default_factory=lambda: np.empty(0, dtype=np.float32))
    """The exponentially weighted sum of the earlier means, each over its round's standard deviation."""
    log_variance: float = 0.0
    """The smoothed logarithm of the largest update's variance."""
    baseline_log_variance: float = 0.0
    """Follows `log_variance` down immediately, and up slowly."""

    def clip_limit(self, length: int) -> None:
        """Bound the limit for updates of `length` values. Small models have few flat directions to absorb noise."""
        self.max_limit = min(max(length / VALUES_PER_UNIT_LIMIT, SHORT_UPDATE_MAX_LIMIT), MAX_LIMIT)
        self.limit = min(max(self.limit, MIN_LIMIT), self.max_limit)

    def update_limit(self, estimate: Floats, variance: float, total_weight: float, significance: float = 0.0) -> None:
        """Adjust the limit after a round.

        Args:
            estimate: The received mean, (length,). Its length may change between rounds.
            variance: The variance of the round's largest update. A round in which it is zero is ignored.
            total_weight: The sum of the weights in `estimate`, which is below 1 if the mean was scaled down.
            significance: The deadband widens by this many standard errors of the correlation. If it is positive,
                growth is ignored while the means clearly correlate, as when a network leaves its initial plateau.
        """
        if not 0 < variance < math.inf:
            return
        log_step = -GROWTH_GAIN * self._measure_growth(variance)
        if (measurement := self._measure_correlation(estimate, variance)) is not None:
            correlation, standard_error = (value / max(total_weight, MIN_TOTAL_WEIGHT) for value in measurement)
            deadband = CORRELATION_DEADBAND + significance * standard_error
            if significance and correlation > standard_error:
                log_step = 0.0
            setpoint = INITIAL_SETPOINT * math.exp(-self.round_count / SETPOINT_ROUNDS)
            deviation = correlation - setpoint
            deviation -= min(max(deviation, -deadband), deadband)
            # This divisor makes the noise's standard deviation, not its variance, the integral of the correlation.
            log_step += CORRELATION_GAIN * deviation / math.sqrt(self.limit)
        self._apply_step(log_step, len(estimate))

    def limit_growth(self, variance: float, length: int) -> None:
        """Adjust the limit by the growth of `variance` alone. Error feedback makes the correlation unusable."""
        if 0 < variance < math.inf:
            self._apply_step(RECOVERY_LOG_STEP - GROWTH_GAIN * self._measure_growth(variance), length)

    def _apply_step(self, log_step: float, length: int) -> None:
        self.limit *= math.exp(min(max(log_step, -MAX_LOG_STEP), MAX_LOG_STEP))
        self.clip_limit(length)
        self.round_count += 1

    def _measure_growth(self, variance: float) -> float:
        """Track `variance`, and return by how much its logarithm exceeds the baseline and the deadband."""
        if not self.round_count:
            self.log_variance = self.baseline_log_variance = math.log(variance)
        self.log_variance += VARIANCE_SMOOTHING * (math.log(variance) - self.log_variance)
        baseline = self.baseline_log_variance + BASELINE_SMOOTHING * (self.log_variance - self.baseline_log_variance)
        self.baseline_log_variance = min(baseline, self.log_variance)
        return max(self.log_variance - self.baseline_log_variance - GROWTH_DEADBAND, 0.0)

    def _measure_correlation(self, estimate: Floats, variance: float) -> tuple[float, float] | None:
        """Add `estimate` to the history. Return their mean product beyond chance, and its standard error.

        The result is None if their lengths differ.
        """
        if len(estimate) > MAX_HISTORY_LENGTH:
            estimate = estimate[np.linspace(0, len(estimate) - 1, MAX_HISTORY_LENGTH, dtype=np.int64)]
        normalized = np.divide(estimate, math.sqrt(variance), dtype=np.float64).astype(np.float32)
        if len(normalized) != len(self.history):
            self.history = normalized
            return None
        # Unlike a BLAS dot product, this sum does not depend on the thread count, so a resumed run is bit-exact.
        correlation = float(np.mean(normalized * self.history, dtype=np.float64))
        rms_product = math.sqrt(_compute_mean_square(normalized) * _compute_mean_square(self.history))
        if correlation > 0:
            correlation = max(correlation - CHANCE_MARGIN * rms_product / len(normalized), 0.0)
        self.history = HISTORY_DECAY * self.history + normalized
        return correlation, rms_product / math.sqrt(len(normalized))


def measure_imbalance(variances: Floats, weights: Floats, effective_weights: Floats) -> float:
    """Return the logarithm of the mean of `variances` under `weights`, over their mean under `effective_weights`.

    It is positive if the devices that lose weight have the larger updates, which shows that the model neglects their
    data. With identically distributed data it is zero on average. All arguments are (senders,).
    """
    effective_weights = np.maximum(effective_weights, 0)
    if not (intended := float(weights @ variances)) > 0 or not (effective := float(effective_weights @ variances)) > 0:
        return 0.0
    return math.log(intended / effective * float(effective_weights.sum() / weights.sum()))


def _compute_mean_square(values: Floats) -> float:
    return float(np.mean(np.square(values, dtype=np.float64)))
