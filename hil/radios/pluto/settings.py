"""The radio settings of a `backend: pluto` file."""

from dataclasses import dataclass
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from hil.radios.diversity import DiverseRadioSettings
from hil.radios.pluto.addresses import normalize_uri
from hil.radios.rig import MIN_LEAD_BLOCKS
from hil.radios.settings import MAX_TRANSMITTERS
from hil.settings import Settings

MIN_SAMPLE_RATE_HZ = 521e3
"""A Pluto's minimum sample rate, with the 4x FIR filter that pyadi-iio loads."""
MAX_SIMPLEX_RATE_HZ = 3e6
"""Derived from user reports that a Pluto accepts 17 to 20 MB/s; round trips take 2 ms of each 8 ms buffer."""
MAX_DUPLEX_RATE_HZ = 2e6
"""Both directions share the link. Users report 1.92 MS/s as working."""
TWO_ANTENNA_RATE_FACTOR = 0.6
"""With two antennas, both limits are scaled by this factor, since 8 bytes per sample must fit into the link's 20 MB/s.
"""
LOW_NOISE_GAIN_DB = 40
"""Up to 30 dB, the Linux driver's gain table keeps the low-noise amplifier on its lowest step, which is noisy."""
BUFFER_S = 0.004
"""Duration of an RX buffer. Fetching one costs a round trip of 1 to 2 ms, so a shorter buffer would cause gaps."""
TX_ROUND_TRIP_COUNT = 2
"""Sending a buffer takes two round trips, a request and then the samples, so TX buffers are twice as long."""


class RadioEntry(Settings):
    uri: str  # No default: pyadi-iio would open the first radio that it finds on the network.
    serial: str | None = None
    """If set, a radio with another serial number is rejected."""
    firmware: str | None = None
    """If set, such as to `v0.39`, a radio with another firmware version is rejected."""

    @field_validator("uri")
    @classmethod
    def _validate_uri(cls, uri: str) -> str:
        normalize_uri(uri)
        return uri

    @field_validator("serial", "firmware", mode="before")
    @classmethod
    def _reject_number(cls, value: Any) -> Any:
        if isinstance(value, int | float):
            raise ValueError("this reads as a number; put it in quotes, exactly as `airsum doctor` prints it")
        return value

    @property
    def address(self) -> str:
        return normalize_uri(self.uri)


class TransmitterEntry(RadioEntry):
    gain_db: float = -30


class ReceiverEntry(RadioEntry):
    gain_db: float = LOW_NOISE_GAIN_DB
    quadrature_tracking: bool = False
    """Off by default, since it varies the receiver's gain and phase while it adapts."""
    dc_tracking: bool = True
    """On by default, since it affects only the centre subcarriers, which are empty."""


@dataclass(frozen=True)
class RadioRoles:
    """The roles of one radio on the bench: receiver, transmitter or both."""

    entries: dict[str, RadioEntry]
    """The bench file's entries by role, such as `transmitter 2`."""
    receives: bool
    transmitter_index: int | None

    @property
    def uri(self) -> str:
        return next(iter(self.entries.values())).uri

    @property
    def role(self) -> str:
        return " and ".join(self.entries)

    @property
    def name(self) -> str:
        return f"{self.role} ({self.uri})"


class PlutoSettings(DiverseRadioSettings):
    receiver: ReceiverEntry
    transmitters: list[TransmitterEntry] = Field(min_length=1, max_length=MAX_TRANSMITTERS)
    """One of them may be the receiver's radio."""
    max_sample_rate_hz: float | None = Field(None, gt=0)
    """The sample rate that the radios' links sustain, if it differs from that of a stock Pluto's USB."""

    @property
    def buffer_blocks(self) -> int:
        """The number of blocks in one RX buffer."""
        return max(1, round(BUFFER_S / self.block_s))

    @property
    def radios(self) -> list[RadioRoles]:
        """The distinct radios: the receiver, unless it is also a transmitter, then the transmitters in order."""
        radios = []
        for index, entry in enumerate(self.transmitters):
            receives = entry.address == self.receiver.address
            entries: dict[str, RadioEntry] = {"receiver": self.receiver} if receives else {}
            radios.append(RadioRoles(entries | {f"transmitter {index}": entry}, receives, index))
        if not any(radio.receives for radio in radios):
            radios.insert(0, RadioRoles({"receiver": self.receiver}, True, None))
        return radios

    @model_validator(mode="after")
    def _validate_streams(self) -> Self:
        addresses = [transmitter.address for transmitter in self.transmitters]
        for index, address in enumerate(addresses):
            if (first_index := addresses.index(address)) != index:
                raise ValueError(
                    f"transmitters.{index}.uri: {self.transmitters[index].uri} is transmitter {first_index} too; "
                    "give each Pluto its own address in its config.txt"
                )
        is_duplex = self.receiver.address in addresses
        stock_max_rate_hz = (MAX_DUPLEX_RATE_HZ if is_duplex else MAX_SIMPLEX_RATE_HZ) * (
            TWO_ANTENNA_RATE_FACTOR if self.antennas > 1 else 1
        )
        max_rate_hz = self.max_sample_rate_hz or stock_max_rate_hz
        if not MIN_SAMPLE_RATE_HZ <= self.sample_rate_hz <= max_rate_hz:
            raise ValueError(
                f"sample_rate_hz: a Pluto{' with two antennas' if self.antennas > 1 else ''}"
                f"{' that both sends and receives' if is_duplex else ''} streams without gaps "
                f"from {MIN_SAMPLE_RATE_HZ:,.0f} to {max_rate_hz:,.0f} samples a second, not {self.sample_rate_hz:,.0f}"
            )
        if self.lead_blocks < (min_lead_blocks := (MIN_LEAD_BLOCKS + TX_ROUND_TRIP_COUNT - 1) * self.buffer_blocks):
            raise ValueError(
                f"latency_s: must be at least {min_lead_blocks * self.block_s:.3g}, not {self.latency_s:g}"
            )
        return self
