"""The messages between the server and a device.

A message is a header, with the protocol's version and the message's type, and a body. The header's layout is the same
in every version. A device has two connections: `control` for its radio, and `bulk` for everything that may be large.
"""

import hashlib
import struct
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from hil.arrays import Numbers
from hil.link import Kind
from hil.radios.settings import MAX_TRANSMITTERS
from hil.remote.codec import ProtocolError, decode_value, encode_value
from hil.remote.frame_message import Frame, unpack_frame

PROTOCOL_VERSION = 1
MAX_CONTROL_BYTES = 1 << 12
MAX_ATTACHMENT_BYTES = 1 << 23
MAX_TASK_BYTES = 1 << 28
MAX_TEXT_LENGTH = 500
MAX_SIDE_VALUES = 8
"""The most values that a scheme can request from a device off the air, apart from its statistics."""

_HEADER = struct.Struct("<2sHB")
_MAGIC = b"AS"

type Channel = Literal["control", "bulk"]
type _Text = Annotated[str, Field(max_length=MAX_TEXT_LENGTH)]
type _Count = Annotated[int, Field(ge=0, lt=2**49)]
type _Power = Annotated[float, Field(ge=0)]
type _Positive = Annotated[float, Field(gt=0)]


@dataclass(frozen=True)
class Hello:
    """The first message on each connection."""

    channel: Channel
    process_token: _Text
    """Distinguishes a device that reconnects from another process with the same key."""
    session_number: _Count


@dataclass(frozen=True)
class Ready:
    """The device has opened its radio."""

    identity: dict[_Text, _Text | bool]


@dataclass(frozen=True)
class Status:
    """A device's periodic report, which the server answers with a `Heartbeat`."""

    sent_s: float
    """On the device's clock."""
    confirmed_frame: int
    """Every late frame up to this number has been reported."""
    late_frames: tuple[_Count, ...]
    has_underflowed: bool


@dataclass(frozen=True)
class Offer:
    """The device holds an update. It contains none of the update's values."""

    offer_number: _Count
    round_index: _Count | None
    """That of the `Task` that the update answers, or None for the server's next round."""
    length: _Count
    weight: _Positive
    form: bytes
    attachment: bytes

    def compute_structure_key(self) -> str:
        """Return a key that is equal among updates that can be averaged."""
        return f"{self.length}-{hashlib.sha256(self.form).hexdigest()[:16]}"


@dataclass(frozen=True)
class Decline:
    """The device will offer no update for a `Task`."""

    round_index: _Count
    reason: _Text


@dataclass(frozen=True)
class Withdrawal:
    """The device has stopped waiting for the round of its `Offer`."""


@dataclass(frozen=True)
class Reply:
    """The answer to a request. The request defines which fields are set."""

    length: _Count = 0
    mean: float = 0.0
    power: _Power = 0.0
    is_standardized: bool = False
    offset_hz: float = 0.0
    values: Annotated[tuple[float, ...], Field(max_length=MAX_SIDE_VALUES)] = ()
    is_withdrawn: bool = False
    """The offer was withdrawn while the request was in transit."""


@dataclass(frozen=True)
class PrivacyLoss:
    """What a device with `privacy` has spent in all runs. It precedes every message that depends on a new release."""

    epsilon: _Power
    delta: Annotated[float, Field(gt=0, le=1)]


@dataclass(frozen=True)
class Leave:
    """The device ends its session."""

    error: _Text | None


@dataclass(frozen=True)
class Welcome:
    """The server's answer once both connections have sent `Hello`."""

    device_count: Annotated[int, Field(ge=1, le=MAX_TRANSMITTERS)]
    carriers_hz: Annotated[tuple[_Positive, ...], Field(min_length=1)]
    sample_rate_hz: _Positive
    extrapolation_s: Annotated[float, Field(ge=0, le=0.5)]


@dataclass(frozen=True)
class Disconnect:
    """The server ends a session, or refuses one. A device may join again unless the cause is `rejected`."""

    cause: Literal["rejected", "duplicate", "timeout", "finished"]
    reason: _Text


@dataclass(frozen=True)
class Heartbeat:
    """Renews the device's lease."""

    echoed_s: float
    """The `sent_s` of the `Status` that it answers."""


@dataclass(frozen=True)
class Signal:
    """One frame period of an acquisition signal."""

    kind: Literal["silence", "tones", "preamble"]
    start_index: _Count
    """The server's index of the first sample. The device adopts it as the position of its stream."""
    amplitude: Annotated[float, Field(ge=0, le=1)] = 0.0
    seed: _Count = 0
    offset: Annotated[float, Field(ge=-1, le=1)] = 0.0


@dataclass(frozen=True)
class Tune:
    """Tune the radio. With `is_request`, the device replies with the actual `offset_hz`."""

    carrier_hz: _Positive
    offset_hz: float
    is_request: bool


@dataclass(frozen=True)
class Task:
    """The broadcast that starts a round of `airsum run`. The protocol does not interpret `payload`."""

    round_index: _Count
    payload: bytes


@dataclass(frozen=True)
class BeginRound:
    """Request: start an attempt to send the offered update."""

    offer_number: _Count
    settings_json: str
    """The experiment's settings that define the scheme and the transforms."""


@dataclass(frozen=True)
class ApplyTransform:
    """Request: apply the next transform to the row. The reply has the new `length`."""

    context: bytes


@dataclass(frozen=True)
class ReportStatistics:
    """Request: reply with the row's `mean`, and with its variance as `power`."""


@dataclass(frozen=True)
class ReportSideInformation:
    """Request: reply with the `values` of `Encoder.encode_side_information`, and their count as `length`."""

    request: _Text


@dataclass(frozen=True)
class EncodeBurst:
    """Request: encode the row. The reply has the payload's `length` and `power`, and `is_standardized`."""

    grant: bytes


@dataclass(frozen=True)
class LoadPayload:
    """Request: pack the encoded row, so that frames can select its symbols."""

    kind: Kind
    length: _Count
    spreading_seed: _Count
    test_row: Numbers | None
    """If set, it is packed instead. The server supplies it for sums whose true result it must know."""


@dataclass(frozen=True)
class UnloadPayload:
    """Release the packed row."""


@dataclass(frozen=True)
class Outcome:
    """The round of an `Offer` has ended."""

    offer_number: _Count
    is_used: bool


type DeviceMessage = Hello | Ready | Status | Offer | Decline | Withdrawal | Reply | Leave | PrivacyLoss
type RoundRequest = BeginRound | ApplyTransform | ReportStatistics | ReportSideInformation | EncodeBurst | LoadPayload
type ServerMessage = (
    Welcome | Disconnect | Heartbeat | Signal | Frame | Tune | Task | RoundRequest | UnloadPayload | Outcome
)
type Message = DeviceMessage | ServerMessage

DEVICE_MESSAGE_TYPES = Hello, Ready, Status, Offer, Decline, Withdrawal, Reply, Leave, PrivacyLoss
SERVER_MESSAGE_TYPES = (
    *(Welcome, Disconnect, Heartbeat, Signal, Frame, Tune, Task),
    *(BeginRound, ApplyTransform, ReportStatistics, ReportSideInformation, EncodeBurst, LoadPayload),
    *(UnloadPayload, Outcome),
)
_TYPES_BY_CODE: dict[int, type[Message]] = {
    **dict(enumerate(DEVICE_MESSAGE_TYPES)),
    **dict(enumerate(SERVER_MESSAGE_TYPES, 64)),
}
_HEADERS = {message_type: _HEADER.pack(_MAGIC, PROTOCOL_VERSION, code) for code, message_type in _TYPES_BY_CODE.items()}
_MAX_BODY_BYTES: dict[type[Message], int] = {
    Offer: MAX_ATTACHMENT_BYTES + MAX_CONTROL_BYTES,
    BeginRound: 1 << 20,
    **dict.fromkeys((Task, ApplyTransform, EncodeBurst, LoadPayload), MAX_TASK_BYTES + MAX_CONTROL_BYTES),
}
"""Every other message is limited to `MAX_CONTROL_BYTES`."""
FRAME_HEADER = _HEADERS[Frame]


def encode_message(message: Message) -> bytes:
    """Encode any message except a `Frame`, which is `FRAME_HEADER` followed by a result of `pack_frames`."""
    body = encode_value(message)
    _validate_size(type(message), len(body))
    return _HEADERS[type(message)] + body


def decode_message(data: bytes, allowed_types: tuple[type[Message], ...]) -> Message:
    """Decode `data` as one of `allowed_types`, or raise `ProtocolError`."""
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        raise ProtocolError("malformed message: it has no airsum header")
    _, version, code = _HEADER.unpack_from(data)
    if version != PROTOCOL_VERSION:
        raise ProtocolError(
            f"a message has protocol version {version}, but its recipient has version {PROTOCOL_VERSION}; "
            "install the same release of airsum on the server and on every device"
        )
    if (message_type := _TYPES_BY_CODE.get(code)) is None or message_type not in allowed_types:
        raise ProtocolError(f"malformed message: the type code {code} is not valid in this direction")
    body = memoryview(data)[_HEADER.size :]
    _validate_size(message_type, len(body))
    return unpack_frame(body) if message_type is Frame else decode_value(body, message_type)


def shorten_text(text: object) -> str:
    """Return `text` as one printable line that fits into a message. A peer's text may contain terminal controls."""
    return "".join(character if character.isprintable() else " " for character in str(text)[:MAX_TEXT_LENGTH])


def _validate_size(message_type: type[Message], byte_count: int) -> None:
    if byte_count > (max_byte_count := _MAX_BODY_BYTES.get(message_type, MAX_CONTROL_BYTES)):
        raise ProtocolError(
            f"oversized message: {message_type.__name__} has {byte_count:,} bytes, but the limit is {max_byte_count:,}"
        )
