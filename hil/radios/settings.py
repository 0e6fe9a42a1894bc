"""The settings that all benches with radios share."""

import math
from typing import Self

from pydantic import Field, model_validator

from hil.radios.rig import MIN_LEAD_BLOCKS
from hil.radios.streams import BLOCK_SAMPLES, QUEUE_BLOCKS
from hil.settings import Settings

MAX_TRANSMITTERS = 32
MAX_LEAD_BLOCKS = QUEUE_BLOCKS // 4
"""Far below the queue capacity, because a reacquisition adds blocks to queues that may still be full."""


class RadioSettings(Settings):
    carrier_hz: float = Field(gt=0)  # No default: the user must choose the band to transmit in.
    sample_rate_hz: float = Field(1e6, gt=0)
    latency_s: float = Field(0.03, gt=0)
    """From a sample arriving at the receiver to a correction leaving a transmitter. It sets the queues' depth.
    With real radios this is the minimum: the link raises the latency if the host keeps stalling."""
    target_snr_db: float | None = Field(None, ge=0, le=60)
    """Back the drive off until a device at `max_power` has this SNR per symbol, on average over devices and states."""
    mirror_guard_s: float = Field(0.012, gt=0, le=1)
    """The minimum guard interval for a mirror switch. The link extends it when switches are late."""

    @property
    def block_s(self) -> float:
        return BLOCK_SAMPLES / self.sample_rate_hz

    @property
    def lead_blocks(self) -> int:
        """The latency in blocks. On reading block n, the host writes what must arrive as block `n + lead_blocks`."""
        return math.ceil(self.latency_s / self.block_s - 1e-9)

    @model_validator(mode="after")
    def _validate_latency(self) -> Self:
        if not MIN_LEAD_BLOCKS <= self.lead_blocks <= MAX_LEAD_BLOCKS:
            min_latency_s, max_latency_s = MIN_LEAD_BLOCKS * self.block_s, MAX_LEAD_BLOCKS * self.block_s
            raise ValueError(
                f"latency_s: must be from {min_latency_s:.3g} to {max_latency_s:.3g} at this sample rate, "
                f"not {self.latency_s:g}"
            )
        return self
