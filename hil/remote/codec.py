"""Plain data as MessagePack. Decoding creates only the types of a given annotation, and numeric arrays."""

import dataclasses
import math
from functools import cache
from typing import Any

import msgpack
import numpy as np
from pydantic import ConfigDict, TypeAdapter, ValidationError

from hil.arrays import Numbers
from hil.errors import BenchError

_ARRAY_CODE = 1
_DTYPES = {dtype.str: dtype for dtype in (np.dtype(f"<{code}") for code in "?bhiqBHIQefdFD")}
"""Booleans, integers, floats and complex numbers, by their little-endian names."""
_CONFIG = ConfigDict(arbitrary_types_allowed=True, extra="forbid", allow_inf_nan=False)


class ProtocolError(BenchError):
    """The peer sent a message that is malformed, too large, of another version, or invalid at this point."""


def encode_value(value: object) -> bytes:
    """Encode numbers, text, bytes and numeric arrays, in any nesting of dataclasses, dicts, lists and tuples."""
    return bytes(msgpack.packb(value, default=_convert_value))


def decode_value[T](data: bytes | memoryview, annotation: type[T]) -> T:
    """Decode a result of `encode_value` as `annotation`, or raise `ProtocolError`."""
    try:
        raw_value = msgpack.unpackb(data, ext_hook=_decode_array, strict_map_key=False)
        value: T = _get_adapter(annotation).validate_python((raw_value,))[0]  # type: ignore[arg-type]
    except ValidationError as error:
        failure = error.errors()[0]
        location = ".".join(map(str, failure["loc"][1:])) or "the content"
        raise ProtocolError(f"malformed message: {location!r:.60}: {failure['msg']:.120}") from None
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise ProtocolError(f"malformed message: {str(error) or type(error).__name__:.120}") from None
    return value


@cache
def _get_adapter(annotation: Any) -> TypeAdapter[Any]:
    # A dataclass cannot be given a configuration directly, but it inherits that of a container.
    return TypeAdapter(tuple[annotation], config=_CONFIG)


def _convert_value(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        array = value.astype(value.dtype.newbyteorder("<"), copy=False)
        if array.dtype.str not in _DTYPES:
            raise TypeError(f"an array of dtype {value.dtype} cannot be encoded")
        return msgpack.ExtType(_ARRAY_CODE, msgpack.packb([array.dtype.str, array.shape, array.tobytes()]))
    if isinstance(value, np.generic):
        return value.item()
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    raise TypeError(f"a value of type {type(value).__name__} cannot be encoded")


def _decode_array(code: int, data: bytes) -> Numbers:
    match msgpack.unpackb(data) if code == _ARRAY_CODE else None:
        case [str(dtype_name), list(shape), bytes(content)] if dtype_name in _DTYPES and all(
            type(size) is int and size >= 0 for size in shape
        ):
            values = np.frombuffer(content, _DTYPES[dtype_name])
            if len(values) == math.prod(shape):
                return values.reshape(shape).copy()
    raise ValueError("an array has an invalid dtype, shape or size")
