"""The device's half of the aggregation pipeline: its own transforms and the scheme's `Encoder`, on its own row."""

import json
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, get_args, get_origin

import numpy as np

from hil.aggregation.transforms.base import TransformContext, UpdateTransform
from hil.arrays import Numbers
from hil.errors import InputError
from hil.learning.device_state import DeviceStateStore
from hil.remote.codec import ProtocolError, decode_value
from hil.remote.messages import MAX_SIDE_VALUES, Reply
from hil.schemes.base import Scheme
from hil.schemes.split import SplitScheme
from hil.schemes.uplink.interface import Encoder, UplinkGrant
from hil.updates import Payload, Standardized, Updates

type StageFactory = Callable[[Mapping[str, Any]], tuple[Scheme, Sequence[UpdateTransform]]]
"""Creates the scheme and the transforms from the settings that the server sent."""


def parse_round_settings(settings_json: str, allowed_imports: Sequence[str]) -> dict[str, Any]:
    """Parse the server's settings. Raise `InputError` if they name any `module:Class` outside `allowed_imports`."""
    try:
        settings = json.loads(settings_json)
        names = [text for text in _iterate_texts(settings) if ":" in text and text not in allowed_imports]
    except ValueError, RecursionError:
        settings = None
    if not isinstance(settings, dict):
        raise ProtocolError("malformed message: the round's settings are not a JSON object")
    if names:
        raise InputError(f"the server names {names[0]!r:.80}, which is not in the device file's allowed_imports")
    return settings


def _iterate_texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_texts(item)


class RowEncoder:
    """One attempt to send `updates`, which has one row. The server applies each transform, and then uses the encoder.

    Args:
        updates: The device's update.
        scheme: The scheme, of which only `create_encoder` is used.
        stages: The transforms in order, each with its store.
        release_row: The last step before anything about the row is reported or transmitted. It adds privacy noise.
    """

    def __init__(
        self,
        updates: Updates,
        scheme: Scheme,
        stages: Sequence[tuple[UpdateTransform, DeviceStateStore]],
        release_row: Callable[[Updates], Updates],
    ) -> None:
        if not isinstance(scheme, SplitScheme):
            raise InputError(f"the scheme {type(scheme).__name__} has no device side")
        self._updates, self._scheme, self._pending_stages, self._release_row = updates, scheme, [*stages], release_row
        self._encoder: Encoder[Any] | None = None
        self._payload: Payload | None = None

    @property
    def is_transformed(self) -> bool:
        """Whether every transform has staged its state."""
        return not self._pending_stages

    def apply_transform(self, encoded_context: bytes) -> Reply:
        if not self._pending_stages:
            raise ProtocolError("the server requests more transforms than its settings define")
        transform, device_states = self._pending_stages.pop(0)
        device_states.discard_round()
        context = decode_value(encoded_context, TransformContext)
        self._updates = transform.encode_update(self._updates, device_states, context)
        return Reply(length=self._updates.length)

    def report_statistics(self) -> Reply:
        statistics = self._get_encoder().compute_statistics()
        return Reply(mean=float(statistics.means[0]), power=float(statistics.variances[0]))

    def report_side_information(self, request: str) -> Reply:
        (values,) = self._get_encoder().encode_side_information(request)
        if values.size > MAX_SIDE_VALUES:
            raise InputError(f"the scheme requests {values.size} values off the air; the limit is {MAX_SIDE_VALUES}")
        return Reply(length=values.size, values=tuple(np.ravel(values).tolist()))

    def encode_burst(self, encoded_grant: bytes) -> Reply:
        encoder = self._get_encoder()
        generic_grant: Any = UplinkGrant
        grant_type = generic_grant[_find_modulation_type(type(encoder))]
        self._payload = payload = encoder.encode_updates(decode_value(encoded_grant, grant_type))
        power = float(payload.mean_squares()[0])
        return Reply(length=payload.length, power=power, is_standardized=isinstance(payload, Standardized))

    def get_encoded_row(self) -> Numbers:
        if self._payload is None:
            raise ProtocolError("the server requests a payload before a grant")
        return next(self._payload.each_row())

    def _get_encoder(self) -> Encoder[Any]:
        if self._pending_stages:
            raise ProtocolError("the server requests the encoder before the last transform")
        if self._encoder is None:
            self._encoder = self._scheme.create_encoder(self._release_row(self._updates))
        return self._encoder


def _find_modulation_type(encoder_class: type) -> Any:
    """Return `Modulation` for a subclass of `Encoder[Modulation]`. It is the only type that a grant can create."""
    for ancestor in encoder_class.__mro__:
        for base in types.get_original_bases(ancestor):
            if get_origin(base) is Encoder:
                return get_args(base)[0]
    raise InputError(f"{encoder_class.__name__} must declare its modulation, as a subclass of Encoder[Modulation]")
