"""Rate control for the coded link: it selects a mode for each device, and splits groups for which none is feasible."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from hil.arrays import Floats, Ints
from hil.link import Sounding
from hil.power import noma
from hil.schemes.digital.ldpc import INFO_BITS
from hil.schemes.digital.modes import MODES, Mode
from hil.schemes.digital.slot_planner import SlotPlanner, TimeSlot

MAX_SHARED_REPETITION_FACTOR = 4
"""A group that would need a higher repetition factor is split in two."""
NOISE_STEP = 4.0
MARGIN_STEP_DB = 0.5
"""Each retransmission multiplies the sounded noise power by `NOISE_STEP` and adds this margin. Design choices."""
MIN_DETECTION_RATIO = 10.0
"""Below the slowest of `MODES`, a power gain must be this many times its error. Noise alone is so once in 20,000."""
GAIN_ERROR_SIGMAS = 2.5
"""A device below the slowest of `MODES` is planned for a gain that is this many standard errors below its estimate."""


@dataclass(frozen=True)
class RateControl:
    """Chooses the modulation and code rate for one attempt in a round. The first is attempt 0."""

    planner: SlotPlanner
    sounding: Sounding
    modes: tuple[Mode, ...]
    """From slowest to fastest."""
    margin_db: float
    distortion: float
    """The fraction of the received power that remains after cancellation."""
    attempt_index: int

    def plan_slots(self, devices: Ints) -> Iterator[tuple[TimeSlot, list[Mode]]]:
        """Yield each slot with its devices' modes.

        A device that is too weak for the slowest mode, even alone and at full power, gets no slot.
        """
        planner = self.planner
        budgets = np.minimum(planner.info.max_power[devices], planner.total_power)
        power_gains = planner.compute_power_gains(devices, self.sounding).max(axis=0)
        snrs_db = 10 * np.log10(power_gains * budgets / self.sounding.noise_power)
        strong_mask = snrs_db >= MODES[0].threshold_db
        for group in planner.group_devices(devices[strong_mask]):
            yield from self._split_to_fit(group)
        detected_mask = power_gains >= MIN_DETECTION_RATIO * self.sounding.gain_variance[devices]
        for row in np.flatnonzero(~strong_mask & detected_mask & (snrs_db >= self.modes[0].threshold_db)):
            yield self._plan_weak_device(int(devices[row]), float(budgets[row]))

    def _plan_weak_device(self, device: int, power: float) -> tuple[TimeSlot, list[Mode]]:
        """Return a slot for `device` alone, at `power`, in its best state."""
        devices = np.array([device])
        power_gains = self.planner.compute_power_gains(devices, self.sounding)
        column = int(power_gains.argmax())
        min_gains = np.sqrt(power_gains[column]) - GAIN_ERROR_SIGMAS * np.sqrt(self.sounding.gain_variance[device] / 2)
        slot = TimeSlot(devices, column, power_gains[column], np.array([power]))
        [index] = self._select_device_modes(replace(slot, power_gains=min_gains**2))
        return slot, [self.modes[max(index, 0)]]

    @property
    def _min_shared_mode_index(self) -> int:
        return sum(mode.repetition_factor > MAX_SHARED_REPETITION_FACTOR for mode in self.modes)

    def _split_to_fit(self, devices: Ints) -> Iterator[tuple[TimeSlot, list[Mode]]]:
        slot = self.planner.plan_slot(devices, self.sounding)
        has_equal_sinrs = self.planner.settings.allocation in ("fastest", "least_energy")
        powers, mode_indices = (
            self._select_common_mode(slot) if has_equal_sinrs else (slot.powers, self._select_device_modes(slot))
        )
        if mode_indices.min() >= self._min_shared_mode_index or len(devices) == 1:
            yield replace(slot, powers=powers), [self.modes[max(index, 0)] for index in mode_indices]
        else:
            # Cancellation works best on unequal powers, so both halves get strong and weak devices.
            sorted_devices = devices[np.argsort(slot.power_gains)]
            yield from self._split_to_fit(sorted_devices[0::2])
            yield from self._split_to_fit(sorted_devices[1::2])

    def _select_device_modes(self, slot: TimeSlot) -> Ints:
        """Return the index of the fastest mode that each device's SINR allows, or -1: (devices,)."""
        received_powers = slot.power_gains * slot.powers
        sinrs = noma.compute_sic_sinrs(
            received_powers, self._compute_noise_power() + self.distortion * float(received_powers.sum())
        )
        return np.searchsorted(self._compute_required_sinrs(), sinrs, side="right") - 1

    def _select_common_mode(self, slot: TimeSlot) -> tuple[Floats, Ints]:
        """Return the minimum powers and the index of one mode for all devices, -1 if none is feasible: (devices,)."""
        planner, device_count = self.planner, len(slot.devices)
        sinrs, budgets = self._compute_required_sinrs()[:, None], planner.info.max_power[slot.devices]
        with np.errstate(all="ignore"):  # Fast modes for many devices overflow, which marks them as infeasible.
            # At equal SINRs, the total received power is `(1 + sinr)^n - 1` times the noise, including distortion.
            thermal_noise_fraction = 1 - self.distortion * ((1 + sinrs) ** device_count - 1)
            powers = noma.compute_min_powers(
                slot.power_gains, slot.powers, self._compute_noise_power() / thermal_noise_fraction, sinrs
            )
            feasible_mask = (
                (thermal_noise_fraction[:, 0] > 0)
                & (powers <= budgets).all(axis=1)
                & (powers.sum(1) <= planner.total_power)
            )
        index = int(feasible_mask.sum()) - 1
        if index < 0:
            return np.minimum(budgets, planner.total_power / device_count), np.full(device_count, -1)
        if planner.settings.allocation == "least_energy":
            symbols_per_block = np.array([mode.symbols_per_block for mode in self.modes])
            times_s = planner.update_bit_count / INFO_BITS * symbols_per_block / planner.info.symbol_rate_hz
            first_timely_index = int((times_s > planner.compute_deadline_s(slot.devices)).sum())
            index = min(index, max(first_timely_index, self._min_shared_mode_index))
        return powers[index], np.full(device_count, index)

    def _compute_noise_power(self) -> float:
        return float(self.sounding.noise_power * NOISE_STEP**self.attempt_index)

    def _compute_required_sinrs(self) -> Floats:
        thresholds_db = np.array([mode.threshold_db for mode in self.modes])
        return np.asarray(10 ** ((thresholds_db + self.margin_db + MARGIN_STEP_DB * self.attempt_index) / 10))
