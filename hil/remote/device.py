"""A device on its own computer. It holds one radio, and rejoins its server whenever the connection is lost."""

import logging
import math
import secrets
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike

from hil.errors import BenchError, InputError
from hil.learning.device_state import DeviceStateStore
from hil.link import State
from hil.phy.io.device.commands import PayloadFormat
from hil.phy.io.keep_alive import SWITCH_INTERVAL_S, limit_background_work
from hil.phy.waveform.spreading import count_frames
from hil.remote import messages
from hil.remote.codec import ProtocolError
from hil.remote.device_encoder import RowEncoder, StageFactory, parse_round_settings
from hil.remote.device_session import DeviceSession
from hil.remote.device_settings import DeviceSettings
from hil.remote.keys import load_device_keys
from hil.remote.messages import Message, Offer, Reply, Task, shorten_text
from hil.remote.server import SESSION_TIMEOUT_S
from hil.settings import Source
from hil.updates import Dense, Updates

if TYPE_CHECKING:
    from hil.remote.device_privacy import PrivateRelease

DUPLICATE_TIMEOUT_S = 2 * SESSION_TIMEOUT_S
"""A key that is in use is retried for this long, because its holder may be this device's killed predecessor."""
RETRY_INTERVAL_S = 0.2
MAX_SQUARABLE_FLOAT32 = 1e12
MIN_SQUARABLE_FLOAT32 = 1e-12
"""A row whose peak is outside this range is held in float64, because its squares could exceed that of float32."""

logger = logging.getLogger("airsum")


@dataclass
class _PendingUpdate:
    """An update from the call of `send_update` until its outcome."""

    offer: Offer
    updates: Updates
    save_state: Callable[[State], None] | None
    encoder: RowEncoder | None = None
    stores: list[DeviceStateStore] = field(default_factory=list)
    is_used: bool | None = None


class Device:
    """Use it in a `with` block, which returns once the server has admitted the device and the radio is open."""

    def __init__(self, settings: DeviceSettings, source: Source, create_stages: StageFactory) -> None:
        self.settings, self.source = settings, source
        self._keys, self._create_stages = load_device_keys(settings.key), create_stages
        self.index = self._keys.index
        self.device_count = 0
        """That of the latest server."""
        self.join_timeout_s = settings.join_timeout_s
        """How long to wait for an unreachable server, or None for no limit. It may be changed at any time."""
        self.has_server_finished = False
        """Whether the latest server closed its bench normally."""
        self._private_release: PrivateRelease | None = None
        if settings.privacy:
            from hil.remote import device_privacy  # It imports SciPy's optimizers.

            ledger_path = settings.key.with_suffix(".privacy.json")
            self._private_release = device_privacy.PrivateRelease(settings.privacy, ledger_path)
        self._changed = threading.Condition(threading.RLock())
        self._session: DeviceSession | None = None
        self._ready_session: DeviceSession | None = None
        self._task: Task | None = None
        self._pending: _PendingUpdate | None = None
        self._offer_numbers = count()
        self._stores = defaultdict[str, DeviceStateStore](DeviceStateStore)
        """The state of each transform, by the update's structure and the transform's position."""
        self._has_unreported_finish = False
        self._error: Exception | None = None
        self._closing = threading.Event()
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.callback(sys.setswitchinterval, sys.getswitchinterval())
            sys.setswitchinterval(SWITCH_INTERVAL_S)
            limit_background_work(stack)
            thread = threading.Thread(target=self._run_sessions, name="airsum-device", daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(self._stop_sessions)
            with self._changed:
                self._wait_until(lambda: self.device_count > 0, None)
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._exit_stack.close()

    def receive_task(self, timeout_s: float | None = None) -> Task | None:
        """Return the server's latest task. Return None after `timeout_s`, or once when a server has finished."""
        with self._changed:
            self._wait_until(lambda: self._task is not None or self._has_unreported_finish, timeout_s)
            task, self._task, self._has_unreported_finish = self._task, None, False
            return task

    def decline_task(self, reason: str, task: Task) -> None:
        """Tell the server that `task` will get no update, so that the round does not wait for it."""
        if session := self._ready_session:
            session.send_bulk(messages.Decline(task.round_index, shorten_text(reason)))

    def send_update(
        self,
        row: ArrayLike,
        weight: float = 1,
        attachment: bytes = b"",
        task: Task | None = None,
        timeout_s: float | None = None,
        *,
        form: bytes = b"",
        save_state: Callable[[State], None] | None = None,
    ) -> bool:
        """Transmit `row` in a round of the server, and return whether the round used it.

        Args:
            row: The update, (length,).
            weight: Its weight in the mean, before normalization.
            attachment: Side information, which the server receives exactly.
            task: The task that the update answers. Without one, the update enters the server's next round.
            timeout_s: The timeout for that round to begin.
            form: A description of the update that does not depend on its values. Only equal forms are averaged.
            save_state: Is called before the transmission, with the result of `get_state` for the case that the round
                uses the row. A device that is lost after its burst never learns that outcome.
        """
        updates = Dense(_validate_row(row)[None], np.array([self.index]))
        if not (isinstance(weight, int | float | np.number) and 0 < weight < math.inf):
            raise InputError(f"weight must be a positive number, not {weight!r:.60}")
        if self.settings.privacy and (weight != 1 or attachment):
            raise InputError("privacy: a weight other than 1, or any exact value, would be disclosed without noise")
        if (byte_count := len(attachment) + len(form)) > messages.MAX_ATTACHMENT_BYTES:
            raise InputError(
                f"the update's form and exact values have {byte_count:,} bytes, but at most "
                f"{messages.MAX_ATTACHMENT_BYTES:,} can bypass the channel"
            )
        round_index = task.round_index if task else None
        offer = Offer(next(self._offer_numbers), round_index, updates.length, float(weight), form, attachment)
        with self._changed:
            if task and not self._ready_session:
                return False
            self._pending = pending = _PendingUpdate(offer, updates, save_state)
            try:
                if self._ready_session:
                    self._ready_session.send_bulk(offer)
                if self._wait_until(lambda: pending.is_used is not None or pending.encoder is not None, timeout_s):
                    self._wait_until(lambda: pending.is_used is not None, None)
            finally:
                self._pending = None
                if pending.is_used is None and self._ready_session:
                    self._ready_session.send_bulk(messages.Withdrawal())
            return bool(pending.is_used)

    def get_state(self) -> State:
        """Return the transforms' state after the latest round that used this device."""
        return {key: dict(store.get_state()) for key, store in self._stores.items()}

    def restore(self, state: State) -> None:
        """Restore a result of `get_state`. An empty `state` is the initial one."""
        self._stores.clear()
        for key, store_state in state.items():
            self._stores[key].restore(store_state)

    def _wait_until(self, predicate: Callable[[], bool], timeout_s: float | None) -> bool:
        if self._closing.is_set():
            raise InputError("the device is closed; use it inside the `with` block")
        self._changed.wait_for(lambda: predicate() or self._error, timeout_s)
        if self._error and not predicate():
            raise self._error
        return predicate()

    def _stop_sessions(self) -> None:
        with self._changed:
            self._closing.set()
            if self._session:
                self._session.end()

    def _run_sessions(self) -> None:
        process_token, connected_s, duplicate_s = secrets.token_hex(16), time.monotonic(), math.inf
        server = self.settings.server
        try:
            for session_number in count():
                hello = messages.Hello("control", process_token, session_number)
                with self._changed:
                    if self._closing.is_set():
                        return
                    session = DeviceSession(self.settings, self._keys, hello, self._start_session, self._handle_message)
                    self._session = session
                disconnect, now_s = session.run(), time.monotonic()
                duplicate_s = min(duplicate_s, now_s) if disconnect.cause == "duplicate" else math.inf
                if disconnect.cause == "rejected" or now_s - duplicate_s > DUPLICATE_TIMEOUT_S:
                    raise BenchError(f"the server at {server} rejected this device: {disconnect.reason}")
                if session.welcome:
                    connected_s = now_s
                    self._finish_session(disconnect)
                if now_s - connected_s > (timeout_s := self.join_timeout_s or math.inf):
                    raise BenchError(f"no server answered at {server} within {timeout_s:g} s (join_timeout_s)")
                self._closing.wait(RETRY_INTERVAL_S)
        except Exception as error:
            with self._changed:
                self._error, self._ready_session = error, None
                self._changed.notify_all()

    def _start_session(self, session: DeviceSession) -> None:
        assert session.welcome is not None
        with self._changed:
            self._ready_session, self.device_count = session, session.welcome.device_count
            self.has_server_finished = self._has_unreported_finish = False
            if self._pending and self._pending.is_used is None:
                session.send_bulk(self._pending.offer)
            self._changed.notify_all()

    def _finish_session(self, disconnect: messages.Disconnect) -> None:
        with self._changed:
            self._ready_session = self._task = None
            self.has_server_finished = self._has_unreported_finish = disconnect.cause == "finished"
            if not (self.has_server_finished or self._closing.is_set()):
                logger.warning("device %d muted its radio and is rejoining: %s", self.index, disconnect.reason)
            # An update that no round has begun to use is offered again in the next session.
            pending = self._pending
            if pending and (pending.encoder or pending.offer.round_index is not None or self.has_server_finished):
                pending.is_used = bool(pending.is_used)
                for store in pending.stores:
                    store.discard_round()
            self._changed.notify_all()

    def _handle_message(self, session: DeviceSession, message: Message) -> None:
        pending, stream = self._pending, session.stream
        if stream is None:
            raise ProtocolError(f"{type(message).__name__} precedes the device's Ready")
        match message:
            case Task():
                with self._changed:
                    self._task = message
                    self._changed.notify_all()
            case messages.Outcome():
                with self._changed:
                    if pending and pending.offer.offer_number == message.offer_number:
                        for store in pending.stores:
                            store.commit_round([self.index] if message.is_used else [])
                        pending.is_used = message.is_used
                        self._changed.notify_all()
            case messages.UnloadPayload():
                stream.unload_row()
            case messages.BeginRound():
                self._send_staged_reply(session, self._begin_round(session, message))
            case messages.LoadPayload():
                row = self._get_encoder().get_encoded_row() if message.test_row is None else message.test_row
                if row.shape != (message.length,):
                    raise ProtocolError(f"the server expects {message.length} values, but the row has {row.size}")
                frame_count = count_frames(message.kind, message.length)
                stream.load_row(row, PayloadFormat(message.kind, message.length, message.spreading_seed, frame_count))
                session.send_bulk(Reply())
            case messages.ApplyTransform():
                self._send_staged_reply(session, self._get_encoder().apply_transform(message.context))
            case messages.ReportStatistics():
                session.send_bulk(self._get_encoder().report_statistics())
            case messages.ReportSideInformation():
                session.send_bulk(self._get_encoder().report_side_information(message.request))
            case messages.EncodeBurst():
                session.send_bulk(self._get_encoder().encode_burst(message.grant))
            case _:
                raise ProtocolError(f"{type(message).__name__} is not valid on the bulk connection")

    def _begin_round(self, session: DeviceSession, request: messages.BeginRound) -> Reply:
        scheme, transforms = self._create_stages(
            parse_round_settings(request.settings_json, self.settings.allowed_imports)
        )
        with self._changed:
            if (pending := self._pending) is None or pending.offer.offer_number != request.offer_number:
                return Reply(is_withdrawn=True)
            structure_key = pending.offer.compute_structure_key()
            pending.stores = [self._stores[f"{structure_key}/{index}"] for index in range(len(transforms))]
            stages = list(zip(transforms, pending.stores, strict=True))
            pending.encoder = RowEncoder(pending.updates, scheme, stages, partial(self._release_row, session))
            self._changed.notify_all()
        return Reply()

    def _send_staged_reply(self, session: DeviceSession, reply: Reply) -> None:
        """Send `reply`. If the transforms have finished, their staged state is saved first."""
        pending = self._pending
        if pending and pending.save_state and pending.encoder and pending.encoder.is_transformed:
            pending.save_state(
                {key: dict(store.get_state(includes_staged=True)) for key, store in self._stores.items()}
            )
        session.send_bulk(reply)

    def _release_row(self, session: DeviceSession, updates: Updates) -> Updates:
        if self._private_release is None:
            return updates
        noisy_updates = self._private_release(updates)
        session.send_bulk(self._private_release.compute_loss())
        return noisy_updates

    def _get_encoder(self) -> RowEncoder:
        if (pending := self._pending) is None or pending.encoder is None:
            raise ProtocolError("the server requests a row outside a round")
        return pending.encoder


def _validate_row(row: ArrayLike) -> np.ndarray:
    values = np.asarray(row)
    if values.ndim != 1 or values.dtype.kind != "f" or not values.size:
        raise InputError(f"an update must be a vector of floats, not {values.dtype} {values.shape}")
    peak = float(np.abs(values).max())
    if not math.isfinite(peak * peak * values.size):
        raise InputError("the update is not finite, or too large to be squared")
    is_squarable = not peak or MIN_SQUARABLE_FLOAT32 < peak < MAX_SQUARABLE_FLOAT32
    return values.astype(np.result_type(values, np.float32 if is_squarable else np.float64), copy=False)
