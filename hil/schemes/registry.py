"""Creation of a scheme from the `scheme:` section of an experiment file."""

import copy
import inspect
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal

from hil.errors import InputError
from hil.schemes.base import Scheme
from hil.settings import Settings, Source, import_object, parse_settings, suggest_name
from hil.settings.imports import get_signature
from hil.settings.objects import get_display_name, reject_stored_object

BUILT_IN_SCHEMES = {
    "ideal": "hil.schemes.ideal:Ideal",
    "mirror": "hil.schemes.mirror:Mirror",
    "truncated_inversion": "hil.schemes.truncated_inversion:TruncatedInversion",
    "zero_forcing": "hil.schemes.zero_forcing:ZeroForcing",
    "tdma": "hil.schemes.tdma:Tdma",
    "majority_vote": "hil.schemes.majority_vote:MajorityVote",
    "noma": "hil.schemes.noma:Noma",
    "orthogonal": "hil.schemes.orthogonal:Orthogonal",
    "digital_sum": "hil.schemes.digital_sum.scheme:DigitalSum",
}
DEFAULT_KIND = "mirror"

Task = Literal["train", "sum"]


def resolve_scheme_class(kind: object, source: Source) -> type[Scheme]:
    """Return the class for `kind`: a built-in name, `module:Class`, or a `Scheme` subclass or instance."""
    try:
        if isinstance(kind, type | Scheme):
            return _validate_class(kind if isinstance(kind, type) else type(kind), get_display_name(kind))
        reject_stored_object(kind)
        name = BUILT_IN_SCHEMES.get(str(kind), str(kind))
        if ":" not in name:
            raise InputError(f"unknown scheme {kind}; {suggest_name(name, [*BUILT_IN_SCHEMES, 'module:Class'])}")
        return _validate_class(import_object(name, source.base_directory), name)
    except InputError as error:
        raise InputError(f"{source.name}: scheme.kind: {error}") from error


def _validate_class(candidate: object, name: str) -> type[Scheme]:
    if not (isinstance(candidate, type) and issubclass(candidate, Scheme)):
        raise InputError(f"{name} is not a subclass of hil.schemes.base.Scheme")
    if inspect.isabstract(candidate):
        raise InputError(f"{name} must define {', '.join(sorted(candidate.__abstractmethods__))}")
    if not (isinstance(candidate.settings_model, type) and issubclass(candidate.settings_model, Settings)):
        raise InputError(f"the settings_model of {name} must be a subclass of hil.settings.Settings")
    if not _accepts_settings(candidate):
        raise InputError(f"{name} must have __init__(self, settings), which calls that of its base class")
    return candidate


@lru_cache(maxsize=32)
def _accepts_settings(scheme_type: type) -> bool:
    try:
        get_signature(scheme_type).bind("settings")
    except TypeError:
        return False
    return True


def make_scheme(content: Mapping[str, Any], source: Source | None = None, task: Task = "train") -> Scheme:
    """Create a scheme.

    Args:
        content: Its settings, such as `{"kind": "mirror", "phases": 3}`.
        source: The origin of the settings, for error messages and for importing `module:Class`.
        task: With `sum`, the scheme's `sum_defaults` apply.
    """
    source = source or Source.from_python()
    raw_settings = dict(content)
    kind = raw_settings.pop("kind", DEFAULT_KIND)
    if isinstance(kind, Scheme):
        if raw_settings:
            raise InputError(
                f"{source.name}: scheme.{min(raw_settings)}: an instance has its settings; pass its class instead"
            )
        return copy.deepcopy(kind)  # A scheme keeps state, so each run needs its own instance.
    scheme_type = resolve_scheme_class(kind, source)
    if raw_settings and not scheme_type.settings_model.model_fields:
        raise InputError(
            f"{source.name}: scheme.{next(iter(raw_settings))}: {scheme_type.__name__} takes no keys; "
            "give it a settings_model"
        )
    defaults = scheme_type.sum_defaults if task == "sum" else {}
    return scheme_type(
        parse_settings(scheme_type.settings_model, {**defaults, **raw_settings}, source, key_prefix="scheme")
    )
