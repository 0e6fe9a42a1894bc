"""The settings of a bench whose radios are in a GNU Radio flowgraph."""

import re
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from hil.radios.settings import MAX_TRANSMITTERS, RadioSettings
from hil.settings import Settings


class Endpoint(Settings):
    address: str
    """The same address as in the flowgraph's ZeroMQ block."""

    @field_validator("address")
    @classmethod
    def _validate_address(cls, address: str) -> str:
        match = re.fullmatch(r"tcp://([A-Za-z0-9.-]+):([0-9]{1,5})", address)
        if not match or match[1] == "0.0.0.0" or not 0 < int(match[2]) < 2**16:
            raise ValueError(f"expected one host and a port, such as tcp://127.0.0.1:5600, not {address!r:.60}")
        return address


class FlowgraphSettings(RadioSettings):
    simulated: bool  # No default: it cannot be inferred from the samples, and it labels the results.
    pacing: Literal["host", "radios"] | None = None
    """What paces the flowgraph: the samples that airsum sends, or its radios' clocks. See `paced_by_host`."""
    receiver: Endpoint
    transmitters: tuple[Endpoint, ...] = Field(min_length=1, max_length=MAX_TRANSMITTERS)
    timeout_s: float = Field(10.0, gt=0, le=600)
    """Timeout for connecting to the flowgraph, and for receiving each block."""

    @property
    def paced_by_host(self) -> bool:
        """Whether the flowgraph is a channel model, which has no clock. That is the default if it is `simulated`."""
        return self.simulated and self.pacing != "radios"

    @model_validator(mode="after")
    def _validate_pacing_and_addresses(self) -> Self:
        if self.pacing == "host" and not self.simulated:
            raise ValueError("pacing: physical radios keep their own time; leave this key out")
        addresses = [endpoint.address for endpoint in (self.receiver, *self.transmitters)]
        for address in addresses:
            if addresses.count(address) > 1:
                raise ValueError(f"{address} is named twice; every radio needs a port of its own")
        return self
