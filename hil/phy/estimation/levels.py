"""Controlling the transmitters' drive level relative to the receiver's full scale and noise."""

import math
from dataclasses import dataclass

import numpy as np

from hil.arrays import POWER_EPSILON, Floats
from hil.errors import BenchError
from hil.serialization import stored_keys

HEADROOM_RMS = 10 ** (-12 / 20)
"""The maximum RMS level as a fraction of full scale, which is then 5.6 standard deviations of I or Q."""
SAFE_PEAK = 0.8
"""The peak, as a fraction of full scale, up to which the drive recovers after a back-off."""
MIN_DRIVE = 10 ** (-40 / 20)
"""At a lower drive, a 12-bit converter's quantization noise would corrupt the signal."""
TARGET_TOLERANCE_DB = 1.0


@stored_keys(
    drive="drive",
    max_drive="ceiling",
    snr_max_drive="snr_ceiling",
    noise_power="noise_power",
    noise_floor="noise_floor",
    distortion="distortion",
)
@dataclass
class Levels:
    """The drive and its limits, as amplitude fractions of full drive, and the measured noise levels."""

    drive: float = 1.0
    max_drive: float = 1.0
    """The limit set by the receiver's headroom and the target SNR. Clipping temporarily lowers `drive` below it."""
    snr_max_drive: float | None = None
    """The limit set by the target SNR alone. None until the bench has been calibrated after the first lock."""
    noise_power: float = 0.0
    """The noise power per sample, at the last sounding."""
    noise_floor: float = math.inf
    """The noise power without interference."""
    distortion: float = 0.0
    """The fraction of the received power in the last sounding's residual, excluding noise and interference."""

    @property
    def is_calibrated(self) -> bool:
        return self.snr_max_drive is not None

    @property
    def interference_power(self) -> float:
        """The part of `noise_power` above twice the receiver's noise floor."""
        return max(self.noise_power - 2 * self.noise_floor, 0)

    def update_noise(self, mean_powers: Floats, median_powers: Floats) -> None:
        """Update the noise estimates from the mean and median tone power of silent symbols, each (symbols,)."""
        noise_power = float(mean_powers.mean()) + POWER_EPSILON
        # One symbol estimates the noise only to 10%, so a value consistent with the previous one is averaged with it.
        is_consistent = 0.6 * self.noise_power < noise_power < 1.6 * self.noise_power
        weight = len(mean_powers) / (len(mean_powers) + 24) if is_consistent else 1.0
        self.noise_power += weight * (noise_power - self.noise_power)
        noise_floor = float(np.median(median_powers)) / math.log(2) + POWER_EPSILON
        if (
            noise_floor < 2 * self.noise_floor
        ):  # A receiver's own noise does not double, so a larger rise is interference.
            self.noise_floor = noise_floor

    def update_distortion(self, residual_power: float, signal_power: float) -> None:
        """Update `distortion` from a sounding's residual and total received power, both scaled to full drive."""
        noise_power = self.noise_power / self.drive**2
        self.distortion = max(residual_power - noise_power, 0) / (signal_power + noise_power)

    def reduce_drive(self, clipped_drive: float) -> None:
        """Limit the drive to half of `clipped_drive`, so that queued frames which also clip do not lower it again."""
        self.drive = max(min(self.drive, clipped_drive / 2), MIN_DRIVE)

    def recover_drive(self, peak: float) -> None:
        """Reverse a back-off as far as a burst's highest value `peak` allows, if it allows more than 6 dB."""
        if (headroom := SAFE_PEAK / (peak + POWER_EPSILON)) > 2:
            self.drive = min(headroom * self.drive, self.max_drive)

    def limit_drive(self, powers: Floats) -> None:
        """Limit the drive so that the receiver has headroom with the power gains `powers`, (transmitters, states)."""
        max_total_power = float(powers.sum(axis=0).max())
        max_drive = min(self.snr_max_drive or 1.0, max(HEADROOM_RMS / (max_total_power**0.5 + 1e-15), MIN_DRIVE))
        self.drive, self.max_drive = min(self.drive, max_drive), max_drive

    def calibrate_drive(self, target_snr_db: float | None, powers: Floats) -> None:
        """Set the drive for the rest of the run, from the power gains `powers` at full drive, (transmitters, states).

        Raises:
            BenchError: `target_snr_db` is outside the range that the drive can reach.
        """
        self.limit_drive(powers)
        snr_max_drive = 1.0
        if target_snr_db is not None:
            full_drive_snr_db = 10 * math.log10(powers.mean() / self.noise_power)
            min_db, max_db = (full_drive_snr_db + 20 * math.log10(drive) for drive in (MIN_DRIVE, self.max_drive))
            if not min_db - TARGET_TOLERANCE_DB <= target_snr_db <= max_db + TARGET_TOLERANCE_DB:
                raise BenchError(
                    f"target_snr_db is {target_snr_db:g}, but this bench's range is {min_db:.0f} to {max_db:.0f} dB; "
                    "change the target or the transmitters' gains"
                )
            snr_max_drive = min(10 ** ((target_snr_db - full_drive_snr_db) / 20), 1.0)
        self.snr_max_drive = snr_max_drive
        self.drive = self.max_drive = min(self.max_drive, snr_max_drive)
