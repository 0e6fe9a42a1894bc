"""The settings of a device file. They are the limits within which any server can use the device."""

from typing import Any

from pydantic import Field, PositiveFloat

from hil.aggregation.privacy.settings import PrivacySettings
from hil.radios.pluto.settings import MAX_SIMPLEX_RATE_HZ, TransmitterEntry
from hil.remote.sockets import Address
from hil.settings import Document, FileOrContent, FilePath, Settings, Source, parse_settings


class DeviceSettings(Settings):
    server: Address
    key: FilePath
    radio: TransmitterEntry
    carriers_hz: tuple[PositiveFloat, ...] = Field(min_length=1)
    """All carriers that the radio may use."""
    max_sample_rate_hz: PositiveFloat = MAX_SIMPLEX_RATE_HZ
    """It limits the bandwidth that the radio may occupy."""
    join_timeout_s: float | None = Field(300.0, gt=0, le=1e6)
    """How long the device waits for an unreachable server. None means indefinitely."""
    allowed_imports: tuple[str, ...] = ()
    """Each `module:Class` that the server may name as a scheme or a transform."""
    privacy: PrivacySettings | None = None
    """If set, the device clips each row and adds noise to it, whatever the server requests."""
    model: str | None = None
    data: dict[str, Any] | None = None
    training: dict[str, Any] = Field(default_factory=dict)
    state_directory: FilePath | None = None
    """`model`, `data`, `training` and `state_directory` are used only by `airsum device`."""


def load_device_settings(device_file: FileOrContent) -> tuple[DeviceSettings, Source]:
    """Load and validate a device file, given as a path or a dict."""
    document = Document.from_file_or_content(device_file)
    return parse_settings(DeviceSettings, document.content, document.source), document.source
