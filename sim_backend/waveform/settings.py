"""The keys of a waveform bench file."""

from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, model_validator

from hil.radios.diversity import DiverseRadioSettings
from hil.radios.settings import MAX_TRANSMITTERS
from sim_backend.channel import ChannelSettings
from sim_backend.waveform.clocks import AnyClock
from sim_backend.waveform.faults import FaultList, validate_fault_targets
from sim_backend.waveform.impairments import Impairments

ARRIVAL_DBFS = -26.0
CARRIER_RANGE_HZ = 1e6, 1e11

PolarGain = tuple[Annotated[float, Field(le=60)], float]
"""A gain's magnitude in dB and its angle in degrees."""


class AirSettings(ChannelSettings, DiverseRadioSettings, FaultList):
    carrier_hz: float = Field(ge=CARRIER_RANGE_HZ[0], le=CARRIER_RANGE_HZ[1])
    sample_rate_hz: float = Field(1e6, ge=5e4, le=1e8)
    transmitters: int | None = Field(None, ge=1, le=MAX_TRANSMITTERS)
    """One for each device by default. Additional devices are time-multiplexed, and share their transmitter's channel.
    """
    snr_db: float = Field(35.0, ge=-10, le=200)
    """The SNR of one device at `max_power`, on average over fading, in the whole sample bandwidth."""
    level_dbfs: float = Field(ARRIVAL_DBFS, ge=-100, le=40)
    """The same device's level at the receiver's converter. It models the receiver's gain, at a constant SNR."""
    gains: dict[NonNegativeInt, tuple[PolarGain, ...]] | None = None
    """Measured gains by mirror state: one for each transmitter, relative to its mean level.

    They apply to the first antenna and carrier in the first placement, for any seed. All other gains are drawn.
    """
    clock: AnyClock = "stock"
    impairments: Impairments = Impairments()
    training_s: float = Field(0.05, ge=0, le=1e6)
    """The air time that passes between rounds."""

    @property
    def transmitter_count(self) -> int:
        return self.transmitters or self.devices

    @model_validator(mode="before")
    @classmethod
    def _apply_default_devices(cls, raw_settings: Any) -> Any:
        if isinstance(raw_settings, dict) and raw_settings.get("devices") is None and "transmitters" in raw_settings:
            return {**raw_settings, "devices": raw_settings["transmitters"]}
        return raw_settings

    @model_validator(mode="after")
    def validate_distance_count(self) -> Self:
        if self.distances_m is not None and len(self.distances_m) != self.transmitter_count:
            raise ValueError(
                f"distances_m: {len(self.distances_m)} distances for {self.transmitter_count} transmitters"
            )
        return self

    @model_validator(mode="after")
    def _validate_gains(self) -> Self:
        if self.gains and (self.fading != "static" or self.survey):
            raise ValueError("gains: they define a static channel, so leave them out to use fading or a survey")
        for state, state_gains in (self.gains or {}).items():
            if state >= 2**self.mirrors.count:
                raise ValueError(f"gains: {self.mirrors.count} mirrors have no state {state}; remove it, or all gains")
            if len(state_gains) != self.transmitter_count:
                raise ValueError(
                    f"gains: state {state} has {len(state_gains)} gains for {self.transmitter_count} transmitters; "
                    "leave gains out to change the number of transmitters"
                )
        return self

    @model_validator(mode="after")
    def _validate_radios_and_faults(self) -> Self:
        if self.transmitter_count > MAX_TRANSMITTERS:
            raise ValueError(
                f"devices: a bench has at most {MAX_TRANSMITTERS} transmitters, not {self.devices}; "
                "set transmitters, as in `transmitters: 4`, so that the devices share them by time division"
            )
        if self.transmitter_count > self.devices:
            raise ValueError(f"transmitters: {self.transmitters} is more than the {self.devices} devices")
        for index, fault in enumerate(self.faults):
            try:
                validate_fault_targets(fault, self.transmitter_count, self.mirrors.count, self.antennas)
            except ValueError as error:
                raise ValueError(f"faults.{index}: {error}") from None
        return self
