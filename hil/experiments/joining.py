"""Opens a device file as a device that takes part in a server's experiment."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from hil.aggregation.transforms.base import UpdateTransform
from hil.aggregation.transforms.registry import create_compression
from hil.errors import InputError
from hil.remote.codec import ProtocolError
from hil.remote.device import Device
from hil.remote.device_settings import load_device_settings
from hil.schemes.base import Scheme
from hil.schemes.registry import make_scheme
from hil.settings import FileOrContent, Source
from hil.settings.imports import allow_imports_from


@contextmanager
def open_device(device_file: FileOrContent) -> Iterator[Device]:
    """Join the server of `device_file`, a path or a dict. On exit the radio is muted, and the key is free again."""
    settings, source = load_device_settings(device_file)
    server_source = Source("the server's experiment", source.base_directory)
    create_stages = partial(_create_stages, server_source, settings.privacy is not None)
    with allow_imports_from(source.base_directory), Device(settings, source, create_stages) as device:
        yield device


def _create_stages(
    source: Source, is_private: bool, settings: Mapping[str, Any]
) -> tuple[Scheme, list[UpdateTransform]]:
    if settings.keys() != {"scheme", "compression"} or not all(isinstance(value, dict) for value in settings.values()):
        raise ProtocolError("malformed message: the round's settings must have the sections scheme and compression")
    scheme = make_scheme(settings["scheme"], source)
    if (compression := create_compression(settings["compression"], scheme, source)) is None:
        return scheme, []
    if is_private and not compression.compressor.is_linear:
        raise InputError("privacy: noise would destroy the code of the server's compression; use a linear one")
    return scheme, [compression]
