"""Normalizes setting values: the keywords `none` and `all`, and ambiguous number formats."""

import types
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import numpy as np
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt


class AmbiguousFloat(float):
    """A float written like `10.000`, whose dot is a thousands separator in many locales."""


class AmbiguousInteger(int):
    """An integer written like `0101`, which could be binary or decimal."""


def _convert_all_to_none(value: object) -> object:
    return None if isinstance(value, str) and value.lower() == "all" else value


def _reject_ambiguous_mask(value: object) -> object:
    if isinstance(value, AmbiguousInteger):
        raise ValueError(
            f"0{value} could be binary or decimal; write 0b{value} for the bits, or {value} for the number"
        )
    return value


CountOrAll = Annotated[PositiveInt | None, BeforeValidator(_convert_all_to_none), Field(examples=["all"])]
"""None stands for all, and may be written `all`."""

Mask = Annotated[NonNegativeInt, BeforeValidator(_reject_ambiguous_mask)]
"""A mirror state."""


def normalize_value(value: Any, annotation: Any) -> Any:
    """Normalize `value` for a field of type `annotation`. Raise `ValueError` where pydantic's coercion would guess."""
    if type(value) in (int, float) or (isinstance(value, str) and value.lower() != "none"):
        return value
    accepted = _get_accepted_types(annotation)
    if Any in accepted:
        return value
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        items = [normalize_value(item, annotation) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, str) and value.lower() == "none" and "none" not in accepted:
        return None if type(None) in accepted else () if get_origin(annotation) in (tuple, list) else value
    if isinstance(value, bool) and bool not in accepted and accepted & {int, float}:
        raise ValueError("expected a number, not yes or no")
    if isinstance(value, AmbiguousFloat) and int in accepted and float not in accepted:
        digits = f"{value:.3f}"
        raise ValueError(f"{digits} could mean {value:g} or {digits.replace('.', '')}; write an integer with no dot")
    return value


def _get_accepted_types(annotation: Any) -> frozenset[Any]:
    """Return the scalar types and the literal strings that `annotation` accepts, directly or as list items."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return frozenset((*arguments, *(type(argument) for argument in arguments if not isinstance(argument, str))))
    if origin is Annotated:
        return _get_accepted_types(arguments[0])
    if origin in (Union, types.UnionType, tuple, list):
        return frozenset().union(*map(_get_accepted_types, arguments))
    return frozenset([origin or annotation])
