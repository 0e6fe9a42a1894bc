"""Each device's cumulative privacy loss, as the square of the Gaussian mechanism's `mu`."""

import math
from collections.abc import Callable

import numpy as np

from hil.aggregation.privacy.gaussian import compute_epsilon, compute_mu
from hil.aggregation.privacy.settings import PrivacySettings
from hil.arrays import Floats, Ints
from hil.link import State

ESTIMATION_DELTA_FRACTION = 0.01
"""The fraction of delta that covers the failure of any confidence bound on the channel. It costs 0.03% of epsilon 8."""
ROUNDING_MARGIN = 1e-9
"""The fraction of the budget that is never planned, so that rounding errors cannot exceed the budget."""
MIN_ALLOWANCE_FRACTION = 0.01
"""A budget is exhausted if less than this fraction of an average round's loss remains. A design choice."""


def compute_loss_budget(settings: PrivacySettings) -> float:
    """Return the `mu^2` that a device may spend in total. It is infinite if `settings.epsilon` is None."""
    if settings.epsilon is None:
        return math.inf
    return compute_mu(settings.epsilon, settings.delta * (1 - ESTIMATION_DELTA_FRACTION)) ** 2 * (1 - ROUNDING_MARGIN)


class PrivacyLedger:
    """Records every release before it happens, whether or not the server then uses it."""

    def __init__(self, settings: PrivacySettings, device_count: int) -> None:
        self._settings = settings
        self.loss_budget = compute_loss_budget(settings)
        self.on_charge: Callable[[], None] = lambda: None
        """Called after each charge, before the release."""
        self._losses = np.zeros(device_count)
        self._participation_counts = np.zeros(device_count, dtype=np.int64)
        self._round_count = self._charge_count = 0

    @property
    def epsilon(self) -> float:
        """The epsilon of the device with the highest loss."""
        gaussian_delta = self._settings.delta * (1 - ESTIMATION_DELTA_FRACTION)
        return compute_epsilon(math.sqrt(self._losses.max()), gaussian_delta)

    @property
    def failure_probability(self) -> float:
        """The probability with which the next charge may be too low. Its sum over all charges is part of delta."""
        charge_number = self._charge_count + 1
        return self._settings.delta * ESTIMATION_DELTA_FRACTION / (charge_number * (charge_number + 1))

    def can_afford(self, loss: float) -> bool:
        """Return whether a planned round remains, and every device can spend `loss` more."""
        if self._settings.epsilon is None:
            return True
        has_budget = self._losses.max() + loss <= self.loss_budget * (1 + ROUNDING_MARGIN / 2)
        return bool(has_budget and self._round_count < (self._settings.rounds or 0))

    def compute_allowances(self, senders: Ints) -> Floats:
        """Return the loss that each of `senders` may spend on one burst: (sender_count,).

        The remaining budget is spread over the remaining rounds in which the device is expected to send, at its rate so
        far. Later rounds thus pay for a retransmission, and inherit what a burst did not spend.
        """
        later_round_count = max((self._settings.rounds or 0) - self._round_count - 1, 0)
        participation_rates = (self._participation_counts[senders] + 1) / (self._round_count + 1)
        remaining_losses = np.maximum(self.loss_budget - self._losses[senders], 0)
        return np.asarray(remaining_losses / (1 + later_round_count * participation_rates))

    def charge_losses(self, senders: Ints, losses: Floats | float) -> None:
        """Add `losses`, (sender_count,), to the totals of `senders`."""
        self._losses[senders] += losses
        self._charge_count += 1
        self.on_charge()

    def count_round(self, senders: Ints) -> None:
        """Count a round of `senders` that the server has used."""
        self._participation_counts[senders] += 1
        self._round_count += 1

    def get_state(self) -> State:
        return {
            "losses": self._losses.tolist(),
            "participation_counts": self._participation_counts.tolist(),
            "round_count": self._round_count,
            "charge_count": self._charge_count,
        }

    def restore(self, state: State) -> None:
        self._losses = np.array(state["losses"], dtype=float)
        self._participation_counts = np.array(state["participation_counts"], dtype=np.int64)
        self._round_count, self._charge_count = state["round_count"], state["charge_count"]

    def merge_losses(self, state: State) -> None:
        """Raise each device's loss to that in `state`, which may include rounds after the restored checkpoint."""
        self._losses = np.maximum(self._losses, state["losses"])
