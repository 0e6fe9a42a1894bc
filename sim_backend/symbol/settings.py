"""The keys of a symbol bench."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat, PrivateAttr, field_validator, model_validator

from hil.arrays import Floats
from hil.bench.settings import Bench
from hil.settings import Settings, Source
from hil.settings.objects import OptionalNameOrObject, reject_stored_object
from sim_backend.channel import ChannelModel, ChannelSettings
from sim_backend.channel.correlation import TAP_COUNT
from sim_backend.channel.custom import CustomChannelModel, create_custom_channel
from sim_backend.channel.model import DELAY_SPREAD_S
from sim_backend.channel.settings import MAX_LINKS

THERMAL_NOISE_W_PER_HZ = 1.380649e-23 * 290
"""Boltzmann's constant times the 290 K at which noise figures are defined: -174 dBm/Hz."""
LINEAR_KEY_BY_DB_KEY = {"max_power_dbm": "max_power", "noise_figure_db": "noise_power"}
BUILT_IN_CHANNEL_KEYS = (
    *("fading", "rician_factor", "mirrors", "survey", "antenna_spacing_wavelengths"),
    *("path_loss_exponent", "reference_loss_db", "shadowing_db"),
)
"""The keys that `channel_model` replaces."""

Dbm = Annotated[float, Field(ge=-200, le=200)]


class Interferer(Settings):
    """White noise on one carrier, independent at each antenna."""

    carrier_hz: PositiveFloat
    inr_db: float = Field(30.0, ge=-100, le=100)
    """The ratio of its power to the receiver's noise power."""
    from_round: int = Field(0, ge=0)


class SymbolSettings(Bench, ChannelSettings):
    alternatives: ClassVar[tuple[tuple[str, ...], ...]] = (
        *LINEAR_KEY_BY_DB_KEY.items(),
        ("csi_error_db", "channel_knowledge"),
        ("cell", "distances_m"),
    )

    max_power: PositiveFloat | tuple[PositiveFloat, ...] | None = 20.0
    max_power_dbm: Dbm | tuple[Dbm, ...] | None = None
    noise_power: PositiveFloat | None = 1.0
    noise_figure_db: float | None = Field(None, ge=0, le=100)
    bandwidth_hz: float = Field(1e6, gt=0)
    channel_knowledge: Literal["pilots", "perfect"] = "pilots"
    csi_error_db: float | None = Field(None, ge=-200, le=0)
    """With e this power ratio, schemes receive `sqrt(1 - e) h + sqrt(e) CN(0, mean power of h)`, at no cost."""
    delay_spread_s: float = Field(DELAY_SPREAD_S, ge=0, le=1e-3)
    """The RMS delay spread. It only determines how much the gains differ between carriers and subcarriers."""
    interferers: tuple[Interferer, ...] = ()
    subcarriers: int = Field(1, ge=1, le=4096)
    power_constraint: Literal["burst", "average"] = "burst"
    doppler_hz: float | None = Field(None, ge=0, le=1e6)
    """The maximum Doppler shift. Gains `t` seconds apart correlate at `J0(2 pi doppler_hz t)`."""
    csi_delay_s: float = Field(0.0, ge=0, le=1e6)
    """A sounding returns the gains as they were this long before it."""
    channel_model: OptionalNameOrObject = None
    """A `CustomChannel`, as `module:Class`, a class or an instance."""
    channel_options: dict[str, Any] = Field(default_factory=dict)
    """The keyword arguments of the constructor of `channel_model`."""
    _module_directory: Path = PrivateAttr(Path())

    def model_post_init(self, context: Any) -> None:
        if isinstance(self.channel_model, str) and isinstance(context, Source):
            self._module_directory = context.base_directory

    @field_validator("channel_model")
    @classmethod
    def _validate_channel_name(cls, name: Any) -> Any:
        if isinstance(name, str) and name.lower() == "none":
            return None
        reject_stored_object(name)
        if isinstance(name, int | float | list | dict) or (isinstance(name, str) and ":" not in name):
            raise ValueError(f"expected module:Class; found {name!r:.60}")
        return name

    @model_validator(mode="after")
    def _validate_channel_keys(self) -> Self:
        if self.channel_model is None and self.channel_options:
            raise ValueError("channel_options: there is no channel_model")
        for key in () if self.channel_model is None else BUILT_IN_CHANNEL_KEYS:
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key}: channel_model determines the gains, so leave it out")
        if self.doppler_hz and (self.fading == "none" or self.survey):
            raise ValueError("doppler_hz: it moves simulated scattered paths, so leave out survey and `fading: none`")
        if self.subcarriers > 1 and (self.antennas > 1 or len(self.carriers_hz or ()) > 1 or self.survey):
            raise ValueError("subcarriers: they require one antenna, one carrier and no survey")
        if self.subcarriers > 1 and self.devices * TAP_COUNT > MAX_LINKS:
            raise ValueError(f"subcarriers: they allow {MAX_LINKS // TAP_COUNT:,} devices, not {self.devices:,}")
        return self

    @model_validator(mode="before")
    @classmethod
    def _apply_db_key_defaults(cls, raw_settings: Any) -> Any:
        if not isinstance(raw_settings, dict):
            return raw_settings
        given_keys = {key for key, value in raw_settings.items() if value is not None}
        if "max_power_dbm" in given_keys and not given_keys & {"noise_power", "noise_figure_db"}:
            raw_settings = raw_settings | {"noise_figure_db": 0.0}  # The linear default would be a watt of noise.
        if "csi_error_db" in given_keys:
            raw_settings = {"channel_knowledge": "perfect"} | raw_settings
        return {
            linear_key: None
            for db_key, linear_key in LINEAR_KEY_BY_DB_KEY.items()
            if raw_settings.get(db_key) is not None
        } | raw_settings

    @model_validator(mode="after")
    def _validate_power_keys(self) -> Self:
        for db_key, linear_key in LINEAR_KEY_BY_DB_KEY.items():
            if (getattr(self, db_key) is None) == (getattr(self, linear_key) is None):
                raise ValueError(f"{db_key}: give either it or {linear_key}, and leave the other out or set it to null")
        for key, budgets in ("max_power", self.max_power), ("max_power_dbm", self.max_power_dbm):
            if isinstance(budgets, tuple) and len(budgets) != self.devices:
                raise ValueError(f"{key}: {len(budgets)} budgets for {self.devices} devices")
        if self.csi_error_db is not None and self.channel_knowledge == "pilots":
            raise ValueError("csi_error_db: it replaces pilots, so leave out channel_knowledge")
        for index, interferer in enumerate(self.interferers):
            if interferer.carrier_hz not in (self.carriers_hz or ()):
                raise ValueError(f"interferers.{index}.carrier_hz: {interferer.carrier_hz:g} is not in carriers_hz")
        return self

    @property
    def budgets(self) -> Floats:
        """The linear power budgets, which are in watts if a key in dB is given: (devices,)."""
        linear = self.max_power or 10 ** (np.array(self.max_power_dbm) / 10 - 3)
        return np.full(self.devices, linear, dtype=float)

    @property
    def receiver_noise_power(self) -> float:
        """The noise power per complex symbol, in the unit of the budgets."""
        if self.noise_figure_db is None:
            return float(self.noise_power or 0)
        return float(THERMAL_NOISE_W_PER_HZ * self.bandwidth_hz * 10 ** (self.noise_figure_db / 10))

    def create_channel_model(self, seed: int) -> ChannelModel | CustomChannelModel:
        if self.channel_model is None:
            return ChannelModel(self, seed, delay_spread_s=self.delay_spread_s, doppler_hz=self.doppler_hz)
        channel = create_custom_channel(self.channel_model, self.channel_options, self._module_directory)
        return CustomChannelModel(channel, self, seed)
