"""The `privacy` section of an experiment."""

from typing import Literal

from pydantic import Field

from hil.settings import Settings


class PrivacySettings(Settings):
    epsilon: float | None = Field(None, ge=1e-3, le=1e9)
    """The budget of each device. With None, the updates are clipped and accounted for, at full power."""
    delta: float = Field(1e-5, ge=1e-30, le=0.5)
    clip_norm: float = Field(ge=1e-12, le=1e12)
    """The bound on the L2 norm of the values that a device sends in one round."""
    rounds: int | None = Field(None, ge=1)
    """The number of rounds over which `epsilon` is spread. None selects the experiment's `rounds`."""
    noise: Literal["auto", "receiver", "device"] = "auto"
    """The source of the noise. `auto` is `receiver` on a symbol-level bench, and `device` on any other."""
