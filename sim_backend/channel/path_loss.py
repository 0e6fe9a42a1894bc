"""Large-scale fading: the devices' distances, and their mean power gains after path loss and shadowing."""

from typing import Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from hil.arrays import Floats
from hil.seeds import create_rng
from hil.settings import Settings


class CellSettings(Settings):
    """An annulus around the receiver, over whose area the devices are uniformly distributed."""

    radius_m: float = Field(gt=0, le=1e8)
    min_distance_m: PositiveFloat = 1.0

    @model_validator(mode="after")
    def _validate_radii(self) -> Self:
        if self.min_distance_m > self.radius_m:
            raise ValueError(f"min_distance_m is {self.min_distance_m:g}, which is beyond radius_m, {self.radius_m:g}")
        return self


class PathLossSettings(Settings):
    """A device's loss in dB is `reference_loss_db + 10 path_loss_exponent log10(distance_m) + shadowing`."""

    distances_m: tuple[PositiveFloat, ...] | None = None
    cell: CellSettings | None = None
    path_loss_exponent: float = Field(3.0, ge=0, le=8)
    reference_loss_db: float = Field(0.0, ge=0, le=200)
    """The loss at 1 m. It is never negative, so that a gain such as -30 dB is not accepted as a loss."""
    shadowing_db: float = Field(0.0, ge=0, le=30)
    """The standard deviation of log-normal shadowing, which is independent between devices and constant in time."""

    @model_validator(mode="after")
    def _validate_exclusive_keys(self) -> Self:
        if self.cell is not None and self.distances_m is not None:
            raise ValueError("cell: it places the devices at random, so give either cell or distances_m")
        return self

    def draw_distances_m(self, device_count: int, seed: int) -> Floats | None:
        """Return each device's distance in metres, (devices,), or None without `cell` and `distances_m`.

        Increasing `device_count` does not change the distances of the existing devices.
        """
        if self.cell is None:
            return None if self.distances_m is None else np.array(self.distances_m)
        return np.sqrt(
            create_rng(seed, "cell").uniform(self.cell.min_distance_m**2, self.cell.radius_m**2, device_count)
        )

    def draw_mean_power_gains(self, device_count: int, seed: int) -> Floats:
        """Return the linear power gains, averaged over small-scale fading: (devices,). The default distance is 1 m."""
        distances_m = self.draw_distances_m(device_count, seed)
        loss_db = create_rng(seed, "shadowing").normal(self.reference_loss_db, self.shadowing_db, device_count)
        return 10 ** (-loss_db / 10) * (1.0 if distances_m is None else distances_m**-self.path_loss_exponent)
