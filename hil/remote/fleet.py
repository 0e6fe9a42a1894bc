"""The devices of a remote bench in a round: collecting their offers by a deadline, and reporting the outcome."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from hil.arrays import Ints, Numbers
from hil.errors import BenchError
from hil.remote.messages import (
    BeginRound,
    Disconnect,
    Offer,
    Outcome,
    PrivacyLoss,
    Reply,
    RoundRequest,
    Task,
    encode_message,
    shorten_text,
)
from hil.remote.remote_updates import RemoteUpdates
from hil.remote.server import DeviceServer, Session
from hil.remote.transmitters import RemoteTransmitterGroup


class Fleet:
    """A round lasts from `collect_updates` until `end_round`."""

    def __init__(
        self, server: DeviceServer, transmitters: RemoteTransmitterGroup, join_timeout_s: float, deadline_s: float
    ) -> None:
        self._server, self._transmitters = server, transmitters
        self.device_count = len(server.sessions)
        self._join_timeout_s, self._deadline_s = join_timeout_s, deadline_s
        self._offers: dict[Session, Offer] = {}
        """Those of the current round."""
        self._missed_sessions: dict[int, Session | None] = {}
        """For each device that was left out of its latest round, its latest session at that time."""
        self.loss_reasons: dict[int, str] = {}
        """Why each sender of the current attempt was lost, as of the latest call of `record_losses`."""

    @property
    def privacy_outcome(self) -> dict[str, float]:
        """The largest `epsilon` and `delta` that devices with `privacy` have reported, or nothing if none has."""
        if (loss := self._server.max_privacy_loss) is None:
            return {}
        return {"epsilon": loss.epsilon, "delta": loss.delta}

    def restore_privacy_outcome(self, outcome: Mapping[str, float]) -> None:
        """Include a stored, nonempty `privacy_outcome`, since its devices may never rejoin."""
        self._server.record_privacy_loss(PrivacyLoss(outcome["epsilon"], outcome["delta"]))

    def collect_updates(self, devices: Ints, task: Task | None = None) -> RemoteUpdates:
        """Send `task` to `devices`, and wait until each has offered an update or the deadline has passed.

        The deadline starts with the first offer. A device that missed its previous round is awaited only if it has
        been connected since.

        Raises:
            BenchError: No device offered an update within the join timeout.
        """
        self.end_round(())
        server, indices = self._server, devices.tolist()
        with server.changed:
            offers = self._wait_for_offers(indices, task)
            if not offers:
                reasons = "; ".join(
                    f"device {index}: {self._describe_absence(index, 'join_timeout_s')}" for index in indices
                )
                raise BenchError(f"no device sent an update to {server.address}; {reasons}")
            length, form = statistics.mode((offer.length, offer.form) for offer in offers.values())
            offered_indices = {session.index for session in offers}
            absence_reasons = {
                index: self._describe_absence(index, "deadline_s") for index in set(indices) - offered_indices
            }
            for index in indices:
                self._missed_sessions.pop(index, None)
            self._missed_sessions |= {index: server.sessions[index] for index in absence_reasons}
            for session, offer in offers.items():
                session.offer = None
                if (offer.length, offer.form) == (length, form):
                    self._offers[session] = offer
                else:
                    absence_reasons[session.index] = (
                        "its update has other keys, shapes or dtypes than those of the others"
                    )
                    self._send_outcome(session, offer, is_used=False)
        self._transmitters.set_round_sessions({session.index: session for session in self._offers})
        return RemoteUpdates(
            senders=np.array([session.index for session in self._offers]),
            length=length,
            weights=np.array([offer.weight for offer in self._offers.values()]),
            attachments=tuple(offer.attachment for offer in self._offers.values()),
            form=form,
            absence_reasons=absence_reasons,
        )

    def begin_attempt(self, settings_json: str) -> None:
        """Make each sender restart from its offered update, with the scheme and the transforms of `settings_json`."""
        self.loss_reasons = {}
        self._request(lambda offer: encode_message(BeginRound(offer.offer_number, settings_json)), self._offers)

    def request(self, request: RoundRequest, devices: Ints | None = None) -> dict[int, Reply]:
        """Send `request` to `devices`, by default to all senders, and return the replies by device index.

        A device that fails, misses the deadline or replies with another `length` than most is disconnected, and has
        no reply.
        """
        data = encode_message(request)
        sessions = [session for session in self._offers if devices is None or session.index in devices]
        replies = self._request(lambda _: data, sessions)
        length = statistics.mode([reply.length for reply in replies.values()] or [0])
        for session in sessions:
            if (reply := replies.get(session.index)) and reply.length != length:
                reason = f"its encoded row has {reply.length} values, but those of the others have {length}"
                self._server.end_session(session, Disconnect("rejected", reason))
        return {index: reply for index, reply in replies.items() if reply.length == length}

    @property
    def has_connected_senders(self) -> bool:
        return any(session.end_reason is None for session in self._offers)

    def wait_for_senders(self) -> None:
        """Wait until each sender has shown that it is connected, or has been disconnected."""
        self._server.wait_for_status(self._offers)

    def record_losses(self, link_reasons: Mapping[int, str] | None = None) -> None:
        """Add the disconnected senders to `loss_reasons`, and those that the link lost, with their `link_reasons`."""
        self.loss_reasons |= link_reasons or {}
        self.loss_reasons |= {
            session.index: session.end_reason for session in self._offers if session.end_reason is not None
        }

    def get_lost_mask(self, senders: Ints) -> Numbers:
        """Return whether each of `senders` is in `loss_reasons`: (senders,)."""
        return np.isin(senders, list(self.loss_reasons))

    def end_round(self, used_devices: Iterable[int]) -> None:
        """Tell each sender whether it is among `used_devices`."""
        used_indices = set(used_devices)
        for session, offer in self._offers.items():
            self._send_outcome(session, offer, is_used=session.index in used_indices)
            if session.end_reason is not None:
                self._missed_sessions[session.index] = session
        if self._offers:
            self._offers = {}
            self._transmitters.set_round_sessions({})

    def _request(self, encode_request: Callable[[Offer], bytes], sessions: Iterable[Session]) -> dict[int, Reply]:
        requests = {session: encode_request(self._offers[session]) for session in sessions}
        replies = self._server.request(requests, "bulk", self._deadline_s)
        if all(session.has_failed for session in self._offers):
            raise BenchError(f"every device rejected the round: {next(iter(self._offers)).end_reason}")
        return {session.index: reply for session, reply in replies.items()}

    def _wait_for_offers(self, indices: list[int], task: Task | None) -> dict[Session, Offer]:
        server, task_data = self._server, task and encode_message(task)
        round_index, tasked_sessions = task.round_index if task else None, set[Session]()
        for session in filter(None, server.sessions):
            session.decline = None
        end_s, has_deadline = time.monotonic() + self._join_timeout_s, False
        while True:
            offers = {}
            for session in filter(None, map(server.get_ready_session, sorted(indices))):
                if session.offer and session.offer.round_index != round_index:
                    self._send_outcome(session, session.offer, is_used=False)
                    session.offer = None
                if session.offer:
                    offers[session] = session.offer
                elif task_data and session not in tasked_sessions:
                    server.send(session, "bulk", task_data)
                    tasked_sessions.add(session)
            if bool(offers) != has_deadline:
                has_deadline = bool(offers)
                end_s = time.monotonic() + (self._deadline_s if has_deadline else self._join_timeout_s)
            declined_sessions = {
                session for session in tasked_sessions if session.decline and session.decline.round_index == round_index
            }
            answered_sessions = offers.keys() | declined_sessions
            is_complete = all(
                server.sessions[index] in answered_sessions for index in filter(self._is_awaited, indices)
            )
            if (answered_sessions and is_complete) or (remaining_s := end_s - time.monotonic()) <= 0:
                return offers
            server.changed.wait(remaining_s)

    def _is_awaited(self, index: int) -> bool:
        session = self._server.sessions[index]
        if session and session.end_reason is None:
            return True
        return index not in self._missed_sessions or self._missed_sessions[index] is not session

    def _describe_absence(self, index: int, timeout_key: str) -> str:
        if (session := self._server.sessions[index]) is None:
            return f"it did not join within {timeout_key}"
        if session.decline:
            return shorten_text(session.decline.reason)
        return session.end_reason or f"it sent no update within {timeout_key}"

    def _send_outcome(self, session: Session, offer: Offer, *, is_used: bool) -> None:
        self._server.send(session, "bulk", encode_message(Outcome(offer.offer_number, is_used)))
