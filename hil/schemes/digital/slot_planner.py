"""The grouping of devices into time slots, with a mirror state and a power allocation for each slot."""

from collections import Counter
from dataclasses import dataclass
from functools import partial

import numpy as np

from hil.arrays import Floats, Ints
from hil.link import LinkInfo, Sounding
from hil.power import noma
from hil.schemes.digital.settings import AllocationSettings

MIN_SNR = 1e-12
"""Replaces a measured gain of zero, for which no power allocation is defined."""


@dataclass(frozen=True)
class TimeSlot:
    """A group of devices that transmit simultaneously. Every array is (devices,)."""

    devices: Ints
    column: int
    """The index of the mirror state in the sounding."""
    power_gains: Floats
    powers: Floats

    def select_rows(self, rows: list[int]) -> TimeSlot:
        return TimeSlot(self.devices[rows], self.column, self.power_gains[rows], self.powers[rows])


@dataclass(frozen=True)
class SlotPlanner:
    """Chooses the groups, their mirror states and their powers for one round."""

    settings: AllocationSettings
    info: LinkInfo
    total_power: float
    update_bit_count: int
    sender_count: int

    def group_devices(self, devices: Ints) -> list[Ints]:
        """Split `devices` into as few groups as the transmitters and `group_size` allow."""
        count_by_transmitter: Counter[int] = Counter()
        turn_indices = np.empty(len(devices), dtype=int)
        for row, transmitter in enumerate((devices % self.info.transmitters).tolist()):
            turn_indices[row] = count_by_transmitter[transmitter]
            count_by_transmitter[transmitter] += 1
        concurrent_groups = [devices[turn_indices == turn_index] for turn_index in np.unique(turn_indices)]
        group_size = self.settings.group_size or len(devices)
        return [
            group for members in concurrent_groups for group in np.array_split(members, -(-len(members) // group_size))
        ]

    def plan_slot(self, devices: Ints, sounding: Sounding) -> TimeSlot:
        """Return the slot of `devices`, in the state of `sounding` that has the lowest cost."""
        gains = self.compute_power_gains(devices, sounding)
        powers = self._allocate_powers(devices, gains, sounding.noise_power)
        best_column = int(self._compute_slot_cost(gains, powers, sounding.noise_power).argmin())
        return TimeSlot(devices, best_column, gains[best_column], powers[best_column])

    def plan_slots(self, devices: Ints, sounding: Sounding) -> list[TimeSlot]:
        return [self.plan_slot(group, sounding) for group in self.group_devices(devices)]

    def compute_cost(self, slots: list[TimeSlot], noise_power: float) -> float:
        """Return the total cost of `slots` at Shannon rates: energy with `least_energy`, and otherwise time."""
        return float(sum(self._compute_slot_cost(slot.power_gains, slot.powers, noise_power) for slot in slots))

    def compute_upload(self, power_gains: Floats, powers: Floats, noise_power: float) -> noma.Upload:
        """Return the SINRs, rates, times and energies of one update from each device, at Shannon rates."""
        return noma.shannon_upload(power_gains, powers, noise_power, self.update_bit_count, self.info.symbol_rate_hz)

    def compute_deadline_s(self, devices: Ints) -> float:
        """Return the part of the round's deadline for `devices`, in proportion to their number."""
        assert self.settings.deadline_s is not None
        return self.settings.deadline_s * len(devices) / self.sender_count

    def compute_power_gains(self, devices: Ints, sounding: Sounding) -> Floats:
        """Return the power gains of `devices`, with a positive lower bound: (states, devices)."""
        floor = MIN_SNR * sounding.noise_power / self.total_power
        power_gains = np.abs(sounding.gains[devices].T) ** 2
        floored_gains = np.maximum(power_gains, floor, dtype=float)
        return np.asarray(floored_gains)

    def _compute_slot_cost(self, power_gains: Floats, powers: Floats, noise_power: float) -> Floats:
        """Return the energy or the time of a slot at Shannon rates: (..., devices) -> (...)."""
        with np.errstate(divide="ignore", over="ignore"):
            upload = self.compute_upload(power_gains, powers, noise_power)
        saves_energy = self.settings.allocation == "least_energy"
        return np.asarray(upload.energy.sum(axis=-1) if saves_energy else upload.time_s.max(axis=-1))

    def _allocate_powers(self, devices: Ints, power_gains: Floats, noise_power: float) -> Floats:
        settings, budgets = self.settings, self.info.max_power[devices]
        match settings.allocation:
            case "fixed":
                return noma.allocate_fixed_powers(power_gains, self.total_power, settings.fraction, budgets)
            case "fastest":
                allocate = partial(noma.fastest_powers)
            case "least_energy":
                allocate = partial(
                    noma.allocate_least_energy_powers,
                    bits=self.update_bit_count,
                    bandwidth_hz=self.info.symbol_rate_hz,
                    deadline_s=self.compute_deadline_s(devices),
                )
            case "dynamic":
                allocate = partial(noma.dynamic_powers, exponent=settings.exponent)
            case "full_search":
                allocate = partial(noma.allocate_full_search_powers, steps=settings.steps)
            case "iterative":
                allocate = partial(noma.allocate_iterative_powers, steps=settings.steps)
        return allocate(power_gains, self.total_power, noise_power, max_power=budgets)
