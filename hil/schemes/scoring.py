"""Scores a server's hard decisions against the true updates. Nothing here returns to the server side."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from hil.arrays import Floats, Ints
from hil.link import Metrics
from hil.metrics import SENDER, Metric
from hil.schemes.uplink.interface import BitPayload, Decisions, VoteDecisions
from hil.updates import Payload, Updates

WRONG_VOTE_SHARE = Metric("wrong_vote_share")
RAW_BER = Metric("raw_ber", (SENDER,))

TIE_TOLERANCE = 1e-6
"""A weighted sum of signs below this magnitude is a tie with rounding error."""


class DecisionScorer:
    """Accumulates the error rates of one round. It compares bits burst by burst, so that it need not store them all."""

    def __init__(self, updates: Updates, weights: Floats) -> None:
        self._updates, self._weights = updates, weights
        self._vote_metrics: Metrics = {}
        self._sent_bits: Sequence[Ints] = ()
        self._bit_error_counts, self._bit_counts = Counter[int](), Counter[int]()

    def observe_payload(self, payload: Payload) -> None:
        """Keep the bits of a burst's `payload`, if it has any, as the reference for the next decisions."""
        self._sent_bits = payload.bits if isinstance(payload, BitPayload) else ()

    def score_decisions(self, decisions: Decisions) -> None:
        if isinstance(decisions, VoteDecisions):
            error_rate = compute_vote_error_rate(decisions.votes, self._updates, self._weights)
            self._vote_metrics = {WRONG_VOTE_SHARE: error_rate}
            return
        devices = decisions.senders.tolist()
        for device, sent_bits, decided_bits in zip(devices, self._sent_bits, decisions.bits, strict=True):
            self._bit_error_counts[device] += int(np.count_nonzero(sent_bits != decided_bits))
            self._bit_counts[device] += sent_bits.size
        self._sent_bits = ()

    def get_metrics(self) -> Metrics:
        """Return the error rates of the decisions so far. A sender that sent no bits has a bit error rate of None."""
        if not self._bit_counts:
            return self._vote_metrics
        bit_error_rates = [
            self._bit_error_counts[device] / self._bit_counts[device] if self._bit_counts[device] else None
            for device in self._updates.senders.tolist()
        ]
        return self._vote_metrics | {RAW_BER: bit_error_rates}


def compute_vote_error_rate(votes: Floats, updates: Updates, weights: Floats) -> float | None:
    """Return the fraction of the values with a true majority whose vote has the opposite sign, or None without any.

    Args:
        votes: The decided signs, (length,).
        updates: The true rows.
        weights: Each row's weight in the majority, (senders,).
    """
    sign_sums = np.zeros(updates.length)
    for weight, row in zip(weights, updates.each_row(), strict=True):
        sign_sums += weight * np.sign(row)
    majority_mask = np.abs(sign_sums) > TIE_TOLERANCE
    return float((votes[majority_mask] * sign_sums[majority_mask] < 0).mean()) if majority_mask.any() else None
