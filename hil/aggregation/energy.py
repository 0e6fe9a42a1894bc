"""Accounts for each device's transmit energy, and for the power that it saves under an average constraint."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from hil.aggregation.wrapped_link import WrappedLink
from hil.arrays import Floats, Ints
from hil.link import Burst, Cost, Link, Reception, Sounding, State, select_pilots
from hil.metrics import ENERGY_UNIT, SENDER, Metric
from hil.results.rounds_log import RoundRecord
from hil.schemes.base import Aggregate

DEVICE_ENERGY = Metric("device_energy", (SENDER,), ENERGY_UNIT)
IDLE_DEVICE_ENERGY = Metric("idle_device_energy", ("device",), ENERGY_UNIT, "Pilot energy of idle devices")
ROUNDING_TOLERANCE = 1e-9


class EnergyMeter(WrappedLink):
    """Divides the energy of one round's soundings and bursts among the devices."""

    def __init__(self, link: Link, saved_power: Floats) -> None:
        """`saved_power`, (devices,), raises the `max_power` that schemes see, if the link has an `average_power`."""
        super().__init__(link)
        self._pilot_power = link.info.max_power
        if link.info.average_power is not None:
            self.info = replace(link.info, max_power=link.info.average_power + saved_power)
        self.energy, self._payload_energy, self._payload_time_s = np.zeros((3, link.info.devices))
        self._pilot_devices: Ints | slice = slice(None)

    @contextmanager
    def select_pilots(self, devices: Ints) -> Iterator[None]:
        previous_devices = self._pilot_devices
        if self.info.selective_pilots:
            self._pilot_devices = np.unique(devices)
        try:
            with select_pilots(self._link, devices):
                yield
        finally:
            self._pilot_devices = previous_devices

    def sound(self, states: Ints, repeats: int) -> Sounding:
        sounding = self._link.sound(states, repeats)
        self.add_pilot_energy(self._pilot_devices, sounding.cost.energy)
        return sounding

    def send(self, burst: Burst) -> Reception:
        reception, payload = self._link.send(burst), burst.payload
        senders, total_energy = payload.senders, reception.cost.energy
        duration_s = ((payload.length + 1) // 2 if burst.kind == "iq" else payload.length) / self.info.symbol_rate_hz
        payload_energy = np.vecdot(burst.precoders, burst.precoders).real * payload.mean_squares() * duration_s
        self._payload_energy[senders] += payload_energy
        self._payload_time_s[senders] += duration_s
        if (payload_total := float(payload_energy.sum())) > total_energy:  # Radios may send less than was requested.
            payload_energy *= total_energy / payload_total
        self.energy[senders] += payload_energy
        self.add_pilot_energy(senders, max(total_energy - payload_total, 0.0))
        return reception

    def add_pilot_energy(self, devices: Ints | slice, total_energy: float) -> None:
        """Divide `total_energy` among `devices` in proportion to their budgets, at which they send pilots."""
        powers = self._pilot_power[devices]
        self.energy[devices] += powers * (total_energy / powers.sum())

    def compute_saved_power(self, previous_saved_power: Floats) -> Floats:
        """Return each device's sum of `average_power` minus its mean payload power, over its rounds as a sender."""
        if self.info.average_power is None:
            return previous_saved_power
        sent_mask = self._payload_time_s > 0
        mean_powers = self._payload_energy / np.where(sent_mask, self._payload_time_s, 1)
        return np.maximum(previous_saved_power + sent_mask * (self.info.average_power - mean_powers), 0)


class EnergyLedger:
    """Each device's totals over the rounds."""

    def __init__(self, device_count: int) -> None:
        self.total_energy: Floats = np.zeros(device_count)
        self._saved_power: Floats = np.zeros(device_count)

    def create_meter(self, link: Link) -> EnergyMeter:
        """Return the link for one round."""
        return EnergyMeter(link, self._saved_power)

    def record_round(
        self, meter: EnergyMeter, senders: Ints, selection_cost: Cost, aggregate: Aggregate
    ) -> RoundRecord:
        """Add a round to the totals, and return the energy of its `senders` and of any other devices that sent pilots.

        A scheme may charge energy that `meter` did not see, as for `coding: shannon`. That is divided in proportion to
        the scheme's own `device_energy`, or else to the budgets.
        """
        round_energy = selection_cost.energy + aggregate.cost.energy
        if (unmetered_energy := round_energy - meter.energy.sum()) > ROUNDING_TOLERANCE * round_energy:
            reported_energy = np.asarray(aggregate.metrics.get(DEVICE_ENERGY, 0.0))
            if reported_energy.shape == senders.shape and reported_energy.any():
                meter.energy[senders] += reported_energy * (unmetered_energy / reported_energy.sum())
            else:
                meter.add_pilot_energy(senders, unmetered_energy)
        self.total_energy = self.total_energy + meter.energy
        self._saved_power = meter.compute_saved_power(self._saved_power)
        idle_energy = meter.energy.copy()
        idle_energy[senders] = 0
        return {DEVICE_ENERGY: meter.energy[senders]} | ({IDLE_DEVICE_ENERGY: idle_energy} if idle_energy.any() else {})

    def get_state(self) -> State:
        return {"total_energy": self.total_energy, "saved_power": self._saved_power}

    def restore(self, state: State) -> None:
        self.total_energy, self._saved_power = state["total_energy"], state["saved_power"]
