import numpy as np

from hil.schemes.scoring import DecisionScorer
from hil.schemes.uplink.interface import BitDecisions, BitPayload, VoteDecisions
from hil.updates import Dense


def test_votes_are_scored_against_the_weighted_majority_of_the_values_that_have_one():
    rows = np.array([[1.0, 1, -1, 0, 1], [-9, 1, -1, 0, 1], [-9, 1, -1, 0, 1]])
    scorer = DecisionScorer(Dense(rows, np.arange(3)), np.array([0.6, 0.2, 0.2]))
    scorer.score_decisions(VoteDecisions(np.array([-1.0, 1, -1, 1, 0])))
    assert scorer.get_metrics() == {"wrong_vote_share": 1 / 4}


def test_bit_errors_accumulate_over_bursts_in_the_order_of_the_senders():
    scorer = DecisionScorer(Dense(np.ones((3, 1)), np.array([7, 2, 5])), np.full(3, 1 / 3))
    for devices, decided_bits in [([2, 7], [[1, 1], [0, 0]]), ([2], [[1, 0]])]:
        senders = np.array(devices)
        scorer.observe_payload(BitPayload(np.ones((len(senders), 1)), senders, [np.zeros(2)] * len(senders)))
        scorer.score_decisions(BitDecisions(senders, np.array(decided_bits)))
    assert scorer.get_metrics() == {"raw_ber": [0, 3 / 4, None]}
