"""The settings of the digital schemes."""

from typing import Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from hil.link import LinkInfo
from hil.schemes.uplink.state_selection import RepeatCount, StateSettings
from hil.settings import CountOrAll, Settings


class DigitalSettings(StateSettings):
    coding: Literal["auto", "curves", "ldpc", "shannon", "none"] = "auto"
    bits: int = Field(8, ge=2, le=16)
    """Each value is quantized to this many bits."""
    total_power: PositiveFloat | None = None
    """Shared by the devices that transmit simultaneously. By default the bench's `max_power`."""
    margin_db: float = Field(0.5, ge=0, le=20)
    """The plan keeps this margin above the SINR that a rate needs."""
    max_resends: int = Field(6, ge=0, le=16)
    pilot_repeats: RepeatCount = 32
    """Digital schemes need many pilots: a code fails within 0.5 dB, so the noise estimate must be more precise."""

    def resolve_coding(self, info: LinkInfo) -> Literal["curves", "ldpc", "shannon", "none"]:
        """Return `coding`, where `auto` is `curves` on the symbol bench and `ldpc` on radios."""
        if self.coding == "auto":
            return "curves" if info.symbol_level else "ldpc"
        return self.coding


class AllocationSettings(Settings):
    allocation: Literal["fastest", "least_energy", "dynamic", "fixed", "full_search", "iterative"] = "fastest"
    exponent: float = Field(0.6, ge=0, le=4)
    """With `dynamic`, each device's power is proportional to its SINR raised to this exponent."""
    fraction: float = Field(0.6, gt=0, lt=1)
    """With `fixed`, each device gets this fraction of the remaining power."""
    steps: int = Field(100, ge=1, le=10_000)
    """The number of equal power increments that `full_search` and `iterative` allocate."""
    deadline_s: PositiveFloat | None = None
    """With `least_energy`, a round's payload must be sent in this time. With any allocation, the slowest mode
    is repeated for a weak device only if its payload then fits in this time."""
    group_size: CountOrAll = None
    """The maximum number of devices that transmit simultaneously."""

    @model_validator(mode="after")
    def _require_deadline(self) -> Self:
        if self.allocation == "least_energy" and self.deadline_s is None:
            raise ValueError("allocation least_energy needs deadline_s, the time in which a round's upload must end")
        return self
