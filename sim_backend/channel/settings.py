"""The keys of a bench file that describe the simulated channel."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, ValidationInfo, model_validator

from hil.bench.settings import MAX_DEVICES, MAX_MIRRORS
from sim_backend.channel.measured import SurveySettings
from sim_backend.channel.mirrors import MirrorSettings
from sim_backend.channel.path_loss import PathLossSettings

MAX_LINKS = 40_000
"""The limit on devices times antennas times carriers. Their gains in 256 states take 160 MB."""


class ChannelSettings(SurveySettings, PathLossSettings):
    devices: int = Field(ge=1, le=MAX_DEVICES)
    mirrors: MirrorSettings = MirrorSettings(count=0)
    antenna_spacing_wavelengths: float | None = Field(None, ge=0.01, le=1000)
    """The spacing of a uniform linear array. Without it, the antennas fade independently."""
    room_carrier_hz: PositiveFloat | None = None
    """The reference carrier, at which the seed determines the gains. By default it is the bench's first carrier."""
    rician_factor: float = Field(0.0, ge=0)
    """Power in the direct path over power in the scattered ones, linear. Zero is Rayleigh fading."""
    fading: Literal["static", "per_round", "slow", "none"] = "static"
    """With `none` there is only a direct path, whose gain is the square root of the mean power gain."""
    coherence_rounds: float = Field(100.0, ge=1)
    """With `slow` fading, gains this many rounds apart correlate at one half."""

    @model_validator(mode="before")
    @classmethod
    def _apply_survey_defaults(cls, raw_settings: Any, info: ValidationInfo) -> Any:
        if not isinstance(raw_settings, dict) or not isinstance(raw_settings.get("survey"), str | Path):
            return raw_settings
        survey_settings = {key: raw_settings.get(key) for key in SurveySettings.model_fields if key in raw_settings}
        measured_channel = SurveySettings.model_validate(survey_settings, context=info.context).measured_channel
        assert measured_channel is not None
        if measured_channel.mirror_count > MAX_MIRRORS:
            raise ValueError(f"survey: its states are not masks of up to {MAX_MIRRORS} mirrors")
        if raw_settings.get("survey_fingerprint") not in (None, measured_channel.fingerprint):
            raise ValueError(
                f"survey: {raw_settings['survey']} has gains that do not match survey_fingerprint; "
                "name the survey that the run began with, or for a new run remove that key"
            )
        mirrors = raw_settings.get("mirrors") or {}
        return {
            **raw_settings,
            "mirrors": {"count": measured_channel.mirror_count, **mirrors} if isinstance(mirrors, dict) else mirrors,
            "survey_placements": measured_channel.survey.placement_count,
            "survey_fingerprint": measured_channel.fingerprint,
        }

    @model_validator(mode="after")
    def _validate_survey_keys(self) -> Self:
        if (measured_channel := self.measured_channel) is None:
            for key in SurveySettings.model_fields:
                if key.startswith("survey") and getattr(self, key) is not None:
                    raise ValueError(f"{key}: there is no survey")
            return self
        mirror_count = measured_channel.mirror_count
        if self.mirrors.count != mirror_count:
            raise ValueError(
                f"mirrors.count: the survey has {mirror_count} mirrors, not {self.mirrors.count}; leave it out"
            )
        if self.mirrors.model != "independent" or self.rician_factor:
            raise ValueError(
                "survey: it determines the mirrors' effect and the fading; leave out mirrors.model and rician_factor"
            )
        if self.antennas > 1:
            raise ValueError("antennas: a survey holds the gains of one antenna")
        if self.carriers_hz and self.survey_carrier_hz:
            raise ValueError("survey_carrier_hz: carriers_hz chooses the survey's carriers already, so leave it out")
        if self.fading in ("slow", "none"):
            raise ValueError("fading: a survey holds separate placements, so choose static or per_round")
        return self

    @model_validator(mode="after")
    def validate_distance_count(self) -> Self:
        if self.distances_m is not None and len(self.distances_m) != self.devices:
            raise ValueError(f"distances_m: {len(self.distances_m)} distances for {self.devices} devices")
        return self

    @model_validator(mode="after")
    def _validate_link_count(self) -> Self:
        if (link_count := self.devices * self.antennas * len(self.carriers_hz or [None])) > MAX_LINKS:
            raise ValueError(
                f"antennas: devices times antennas times carriers is {link_count:,}; the limit is {MAX_LINKS:,}"
            )
        return self

    @property
    def known_states(self) -> tuple[int, ...] | None:
        """The masks that the survey has gains for, or None if all masks have gains."""
        if (measured_channel := self.measured_channel) is None:
            return None
        states = measured_channel.survey.states
        return None if len(states) == 2**self.mirrors.count else tuple(sorted(states.tolist()))
