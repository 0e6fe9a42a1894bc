"""The uplink of a bench whose devices all run in the server's process."""

from collections.abc import Sequence
from typing import Any

from hil.arrays import Complexes, Floats, Numbers
from hil.link import Beams, Burst, Link, Reception, Scaling
from hil.schemes.scoring import DecisionScorer
from hil.schemes.uplink.interface import Decisions, Encoder, UplinkGrant
from hil.schemes.uplink.link_uplink import LinkUplink
from hil.updates import UpdateShape, UpdateStatistics


class LocalUplink(LinkUplink):
    """An `Uplink` that calls one `Encoder` for all senders, and transmits its payloads on a `Link`."""

    def __init__(self, link: Link, shape: UpdateShape, encoder: Encoder[Any], scorer: DecisionScorer) -> None:
        super().__init__(link, shape)
        self._encoder, self._scorer = encoder, scorer

    def collect_statistics(self, row_mask: Numbers | None = None) -> UpdateStatistics:
        statistics = self._encoder.compute_statistics()
        if row_mask is None:
            return statistics
        return UpdateStatistics(statistics.means[row_mask], statistics.variances[row_mask])

    def request_burst(
        self,
        grant: UplinkGrant[Any],
        combiner: Complexes | None = None,
        beams: Beams | None = None,
        scaling: Scaling | None = None,
    ) -> Reception:
        payload = self._encoder.encode_updates(grant)
        self._scorer.observe_payload(payload)
        return self._link.send(Burst(grant.kind, payload, grant.states, grant.precoders, combiner, scaling, beams))

    def request_side_information(self, request: object) -> Sequence[Numbers]:
        return self._encoder.encode_side_information(request)

    def request_exact_sum(self, weights: Floats) -> Floats:
        return self._encoder.compute_exact_sum(weights)

    def report_decisions(self, decisions: Decisions) -> None:
        self._scorer.score_decisions(decisions)
