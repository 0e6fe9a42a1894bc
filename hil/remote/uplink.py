"""The uplink of a remote bench: each device runs the scheme's `Encoder` on its own row."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hil.arrays import Complexes, Floats, Ints, Numbers
from hil.errors import InputError
from hil.link import Beams, Burst, Cost, Link, LinkDownError, Reception, Scaling, Sounding
from hil.remote.codec import encode_value
from hil.remote.fleet import Fleet
from hil.remote.messages import EncodeBurst, Reply, ReportSideInformation, ReportStatistics, RoundRequest
from hil.remote.remote_updates import RemotePayload
from hil.schemes.uplink.interface import Decisions, UplinkGrant
from hil.schemes.uplink.link_uplink import LinkUplink
from hil.updates import UpdateShape, UpdateStatistics

_NO_UPLOAD = "scheme: devices of a remote bench never upload their updates, which {} requires"


class RemoteUplink(LinkUplink):
    """An `Uplink` for one attempt. Once a sender is lost it raises `LinkDownError`, so no partial sum is decoded."""

    def __init__(self, link: Link, shape: UpdateShape, fleet: Fleet) -> None:
        super().__init__(link, shape)
        self._fleet = fleet
        self._payloads: dict[bytes, RemotePayload] = {}
        self.standardization_float_count = 0
        """The side information of standardized rows, which the link cannot count because it does not see them."""

    def collect_statistics(self, row_mask: Numbers | None = None) -> UpdateStatistics:
        replies = self._request(ReportStatistics(), self.senders if row_mask is None else self.senders[row_mask])
        return UpdateStatistics(
            np.array([reply.mean for reply in replies]), np.array([reply.power for reply in replies])
        )

    def estimate_channel(self, states: Ints, repeat_count: int, device_indices: Ints) -> Sounding:
        sounding = super().estimate_channel(states, repeat_count, device_indices)
        if undetected_senders := set(sounding.lost) & set(self.senders.tolist()):
            self._fleet.wait_for_senders()  # A killed device must be named for that, and not for its silent radio.
            self._fleet.record_losses(dict.fromkeys(undetected_senders, sounding.lost_because))
        self._validate_senders(sounding.cost)
        return sounding

    def request_burst(
        self,
        grant: UplinkGrant[Any],
        combiner: Complexes | None = None,
        beams: Beams | None = None,
        scaling: Scaling | None = None,
    ) -> Reception:
        replies = self._request(EncodeBurst(encode_value(grant)), grant.senders)
        if any(reply.is_standardized for reply in replies):
            self.standardization_float_count += 2 if self.standardization_float_count else 2 + 2 * len(grant.senders)
        payload = RemotePayload(grant.senders, replies[0].length, np.array([reply.power for reply in replies]))
        # An unchanged payload is the same object, by which a recorder recognizes a retransmission.
        payload = self._payloads.setdefault(encode_value((payload, grant.modulation)), payload)
        reception = self._link.send(Burst(grant.kind, payload, grant.states, grant.precoders, combiner, scaling, beams))
        try:
            self._validate_senders(reception.cost)
        except LinkDownError as error:
            reception.discard(str(error))
            raise
        return reception

    def request_side_information(self, request: object) -> Sequence[Numbers]:
        if not isinstance(request, str):
            raise InputError(_NO_UPLOAD.format("this coding") + "; choose a coding that transmits every bit")
        replies = self._request(ReportSideInformation(request), self.senders)
        return [np.resize(reply.values, reply.length) for reply in replies]

    def request_exact_sum(self, weights: Floats) -> Floats:
        raise InputError(_NO_UPLOAD.format("an error-free baseline") + "; run it on a simulated bench")

    def report_decisions(self, decisions: Decisions) -> None:
        """Do nothing: scoring requires the true updates."""

    def _request(self, request: RoundRequest, senders: Ints) -> list[Reply]:
        """Return the reply of each of `senders`, in that order. All have the same `length`."""
        replies = self._fleet.request(request, senders)
        self._validate_senders(Cost())
        return [replies[sender] for sender in senders.tolist()]

    def _validate_senders(self, cost: Cost) -> None:
        """Raise `LinkDownError` with `cost` if any sender is lost."""
        self._fleet.record_losses()
        if self._fleet.get_lost_mask(self.senders).any():
            raise LinkDownError("a sender was lost", cost)
