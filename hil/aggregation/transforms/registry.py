"""Creation of the compression transform from the `compression:` section of an experiment file."""

import inspect
from collections.abc import Mapping
from typing import Any

from hil.aggregation.transforms.auto import Auto, AutoCompression
from hil.aggregation.transforms.compression import Compression
from hil.aggregation.transforms.compressor import Compressor
from hil.errors import InputError
from hil.schemes.base import Scheme
from hil.settings import Settings, Source, import_object, parse_settings, suggest_name
from hil.settings.objects import get_display_name, reject_stored_object

NO_COMPRESSION = "none"
BUILT_IN_COMPRESSORS = {
    "auto": "hil.aggregation.transforms.auto:Auto",
    "sketch": "hil.aggregation.transforms.sketch:Sketch",
    "low_rank": "hil.aggregation.transforms.low_rank:LowRank",
    "random_k": "hil.aggregation.transforms.random_k:RandomK",
    "top_k": "hil.aggregation.transforms.top_k:TopK",
}


def create_compression(content: Mapping[str, Any], scheme: Scheme, source: Source) -> Compression | None:
    """Return the transform for `content`, such as `{"kind": "sketch", "values": 1000}`, or None for the kind `none`.

    Raises:
        InputError: If `content` is invalid, or `scheme` cannot carry the compressed values. It names `source`.
    """
    raw_settings = dict(content)
    kind = raw_settings.pop("kind", NO_COMPRESSION)
    if kind == NO_COMPRESSION:
        if raw_settings:
            raise InputError(
                f"{source.name}: compression.{next(iter(raw_settings))}: the kind none takes no keys; "
                "set compression.kind, for example to sketch"
            )
        return None
    try:
        compressor_class = resolve_compressor_class(kind, source)
    except InputError as error:
        raise InputError(f"{source.name}: compression.kind: {error}") from error
    if raw_settings and not compressor_class.settings_model.model_fields:
        raise InputError(f"{source.name}: compression.{next(iter(raw_settings))}: this kind takes no keys")
    settings = parse_settings(compressor_class.settings_model, raw_settings, source, key_prefix="compression")
    try:
        return (AutoCompression if compressor_class is Auto else Compression)(compressor_class(settings), scheme)
    except InputError as error:
        raise InputError(f"{source.name}: compression: {error}") from error


def resolve_compressor_class(kind: object, source: Source) -> type[Compressor]:
    """Return the class for `kind`: a built-in name, `module:Class`, or a `Compressor` subclass."""
    candidate, name = kind, get_display_name(kind)
    if isinstance(kind, Compressor):
        raise InputError(f"pass the class {type(kind).__name__} and its keys, not an instance")
    if not isinstance(kind, type):
        reject_stored_object(kind)
        name = BUILT_IN_COMPRESSORS.get(str(kind), str(kind))
        if ":" not in name:
            valid_names = [NO_COMPRESSION, *BUILT_IN_COMPRESSORS, "module:Class"]
            raise InputError(f"unknown compression {kind}; {suggest_name(name, valid_names)}")
        candidate = import_object(name, source.base_directory)
    if not (isinstance(candidate, type) and issubclass(candidate, Compressor)):
        raise InputError(f"{name} is not a subclass of hil.aggregation.transforms.compressor.Compressor")
    if inspect.isabstract(candidate):
        raise InputError(f"{name} must define {', '.join(sorted(candidate.__abstractmethods__))}")
    if not (isinstance(candidate.settings_model, type) and issubclass(candidate.settings_model, Settings)):
        raise InputError(f"the settings_model of {name} must be a subclass of hil.settings.Settings")
    return candidate
