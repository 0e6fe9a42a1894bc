"""The impairments of the simulated radios, other than oscillator noise and thermal noise."""

from typing import Any

from pydantic import ConfigDict, Field, model_validator

from hil.settings import Settings

_SWITCH_VALUES = {"on": True, "off": False}
"""YAML parses these as booleans, but they arrive as strings from Python or in quotes."""


def _allow_switches(schema: dict[str, Any]) -> None:
    """Extend the JSON Schema, so that an editor accepts the values that `_resolve_switches` accepts."""
    switch_schema = {"enum": [*_SWITCH_VALUES, True, False]}
    for property_schema in schema["properties"].values():
        property_schema["anyOf"] = [
            {key: property_schema.pop(key) for key in list(property_schema) if key not in ("default", "title")},
            switch_schema,
        ]
    schema["properties"]["all"] = switch_schema | {"default": "on"}


class Impairments(Settings):
    """Each key takes a value, `on` or `off`. `impairments: off` disables all keys, and `all: off` the unlisted ones."""

    model_config = ConfigDict(json_schema_extra=_allow_switches)

    random_start: bool = True
    """Random start times and carrier phases."""
    converters: bool = True
    """12 bits, clipping at full scale."""
    leakage_dbc: float | None = Field(-45.0, le=0)
    """A transmitter's carrier and a receiver's DC offset, relative to one device at `max_power`."""
    image_dbc: float | None = Field(-45.0, le=0)
    phase_jitter_deg: float = Field(0.5, ge=0, le=90)
    """The RMS of white phase noise on every LO."""
    delay_spread_s: float = Field(50e-9, ge=0, le=10e-6)
    path_wander_deg: float = Field(1.0, ge=0, le=1000)
    """The RMS of the random walk of each path's angle after one second. It grows with the square root of time."""
    mirror_jitter_s: float = Field(3e-3, ge=0, le=1)
    """The maximum delay between a mirror command and its effect."""

    @model_validator(mode="before")
    @classmethod
    def _resolve_switches(cls, raw_settings: Any) -> Any:
        if isinstance(raw_settings, bool | str):
            raw_settings = {"all": raw_settings}
        if not isinstance(raw_settings, dict):
            return raw_settings
        values: dict[str, Any] = {
            name: _SWITCH_VALUES.get(str(value).lower(), value) for name, value in raw_settings.items()
        }
        if not isinstance(default_switch := values.pop("all", True), bool):
            raise ValueError(f"write on or off, not {default_switch!r:.60}")
        for name, field in cls.model_fields.items():
            if values.setdefault(name, default_switch) is True:
                values[name] = field.default
            elif values[name] is False and field.annotation is not bool:
                values[name] = None if name.endswith("_dbc") else 0.0
        return values
