"""Bench settings for multiple receive antennas and multiple carriers."""

from typing import Any, Self

from pydantic import Field, PositiveFloat, field_validator, model_validator

from hil.radios.settings import RadioSettings
from hil.settings import Settings

MAX_ANTENNAS = 64
MAX_RADIO_ANTENNAS = 2
MAX_CARRIERS = 16


class DiversitySettings(Settings):
    antennas: int = Field(1, ge=1, le=MAX_ANTENNAS)
    carriers_hz: tuple[PositiveFloat, ...] | None = Field(None, min_length=1, max_length=MAX_CARRIERS)
    """The carriers that a phase may use. A scheme without carrier selection uses the first."""

    @field_validator("carriers_hz")
    @classmethod
    def _validate_carriers(cls, carriers_hz: tuple[float, ...] | None) -> tuple[float, ...] | None:
        if carriers_hz and len(set(carriers_hz)) < len(carriers_hz):
            raise ValueError("a carrier is listed twice")
        if carriers_hz and min(carriers_hz) < 1e6:
            raise ValueError(f"{min(carriers_hz):g} is below 1 MHz; give carriers in hertz, such as 915e6")
        return carriers_hz


class DiverseRadioSettings(RadioSettings, DiversitySettings):
    """Settings of radios that have a second receive channel, or that can all be retuned while they stream."""

    @property
    def all_carriers_hz(self) -> tuple[float, ...]:
        return self.carriers_hz or (self.carrier_hz,)

    @model_validator(mode="before")
    @classmethod
    def _default_to_first_carrier(cls, raw_settings: Any) -> Any:
        carriers_hz = raw_settings.get("carriers_hz") if isinstance(raw_settings, dict) else None
        if carriers_hz and raw_settings.get("carrier_hz") is None:
            return raw_settings | {
                "carrier_hz": carriers_hz[0] if isinstance(carriers_hz, list | tuple) else carriers_hz
            }
        return raw_settings

    @model_validator(mode="after")
    def _validate_radio_diversity(self) -> Self:
        if self.antennas > MAX_RADIO_ANTENNAS:
            raise ValueError(
                f"antennas: a radio has 1 or 2 receive channels, not {self.antennas}; use `backend: symbol`"
            )
        if self.all_carriers_hz[0] != self.carrier_hz:
            raise ValueError(
                f"carriers_hz: it must begin with carrier_hz, {self.carrier_hz:g}; or leave carrier_hz out, or null"
            )
        return self
