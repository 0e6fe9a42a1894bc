"""A recording's metadata: the keys of SigMF's `global` object that start with `airsum:`."""

from typing import Any

import numpy as np
from pydantic import Field

from hil.arrays import Floats, Numbers
from hil.link import Level, Scaling
from hil.settings import Settings

EXCERPT_VALUE_COUNT = 32


class SumScaling(Settings):
    """The scaling with which `airsum sum` converts a scheme's mean to the sum of the user's rows."""

    factor: float
    double: bool
    """Whether the sum is in double precision."""

    def scale_mean(self, mean: Numbers) -> Floats:
        """Return `mean * factor` in the precision of the sum."""
        dtype = np.float64 if self.double else np.float32
        scaled_mean = np.multiply(mean, self.factor, dtype=dtype)
        return np.asarray(scaled_mean)


class RecordingMetadata(Settings):
    level: Level
    round: int = Field(ge=0)
    transmitters: int
    started_at: str | None = None
    """The host's time in UTC when it began to send the burst, or when the bench failed. Formats 1 and 2 lack it."""
    fault: str | None = None
    """Why the samples were not used."""
    manifest: dict[str, Any] | None = None
    """The physical layer's description of the burst: plan, spreading seed and frames. It is None after a failure."""
    scaling: Scaling | None = None
    total: SumScaling | None = None
    metrics: dict[str, Any] = Field(default_factory=dict)
    """What the link tracked and measured, such as each sender's carrier offset."""
    excerpt: tuple[float, ...] = ()
    """A few of the values that the receiver decoded when the burst was recorded."""


def extract_excerpt(values: Numbers) -> tuple[float, ...]:
    """Return the real parts of at most `EXCERPT_VALUE_COUNT` evenly spaced `values`, to compare a replay with."""
    return tuple(values.ravel()[:: -(-values.size // EXCERPT_VALUE_COUNT)].real.tolist())
