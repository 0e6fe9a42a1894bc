"""The server's soundings and grants in a digital round, with per-device accounting of air time and energy."""

import math
from dataclasses import replace

import numpy as np

from hil.arrays import Floats, Ints
from hil.link import Cost, Metrics, Reception, Sounding
from hil.metrics import ENERGY_UNIT, POWER_UNIT, SENDER, Metric
from hil.power.noma import Upload
from hil.schemes.digital.encoder import DigitalModulation, ProbeModulation
from hil.schemes.digital.ldpc import INFO_BITS
from hil.schemes.digital.modes import MODES, REPEATED_MODES, Mode
from hil.schemes.digital.rates import RateControl
from hil.schemes.digital.sic import ReceivedBurst
from hil.schemes.digital.slot_planner import SlotPlanner, TimeSlot
from hil.schemes.uplink.context import RoundContext
from hil.schemes.uplink.interface import Uplink, UplinkGrant
from hil.schemes.uplink.state_selection import STATES, ChannelEstimator, get_undetected_mask

MAX_BURST_SYMBOLS = 2**19
MAX_BURST_VALUES = 2**23
"""The limit on symbols times devices. Longer uploads use several bursts, which bounds the memory."""
MAX_SNR = 1e12
"""Links use single precision, so the noise power is raised to keep the linear SNR below this."""

MAX_GAIN_ERROR = 0.005
"""Pilots are lengthened until every gain's error is below this fraction of its power: 0.4 dB RMS."""
MAX_PILOT_GROWTH = 16
"""The limit on one step of that lengthening, since a gain that is below its error does not show the needed length."""
MAX_SOUNDING_SYMBOLS, MIN_PILOT_LIMIT = 2**21, 2**18
"""The limit on a lengthened sounding, and the length that each of its states may have in any case."""
MIN_WEAK_STATE_COUNT = 4
"""A survey cannot rank the states for a device far below the noise, so it can choose among this many states."""

PLAN_METRICS = (
    Metric("power", (SENDER,), POWER_UNIT),
    Metric("sinr_db", (SENDER,)),
    Metric("shannon_rate_bps", (SENDER,)),
    Metric("shannon_time_s", (SENDER,)),
    Metric("shannon_energy", (SENDER,), ENERGY_UNIT),
)
DEVICE_AIR_TIME = Metric("device_air_time_s", (SENDER,))
DEVICE_ENERGY = Metric("device_energy", (SENDER,), ENERGY_UNIT)
GROUPS = Metric("groups")


def get_max_burst_symbols(slot: TimeSlot) -> int:
    """Return the maximum number of symbols in one burst of `slot`."""
    return min(MAX_BURST_SYMBOLS, MAX_BURST_VALUES // len(slot.devices))


class SlotReceiver:
    """Requests the bursts of one round and accumulates its metrics. Arrays are indexed by device."""

    def __init__(
        self, uplink: Uplink, context: RoundContext, estimator: ChannelEstimator, planner: SlotPlanner
    ) -> None:
        self._uplink, self._context, self._planner = uplink, context, planner
        self._estimator = estimator
        self._cost, self.sounding_count = Cost(), 0
        self.sound()
        device_count = context.info.devices
        self._planned_metrics = np.full((len(PLAN_METRICS), device_count), np.nan)
        self._states: list[int] = []
        self._link_metrics: Metrics = {}
        self._air_time_s, self._energy = np.zeros((2, device_count))

    def sound(self) -> None:
        """Sound the channel, and update `sounding`."""
        self._store_sounding(*self._estimator.sound(self._context, 1, self._select_states, self._score_sounding))

    def refine_sounding(self, devices: Ints, slowest_mode: Mode) -> None:
        """Sound with longer pilots until the gain of each of `devices` is precise or too weak for `slowest_mode`.

        Radios keep their sounding, because they cannot track a transmitter that is weak enough to need this.
        """
        info, states = self._uplink.info, self.sounding.states
        while info.symbol_level and (pilot_length := self.sounding.cost.channel_uses / len(states)):
            snr_factors = info.max_power[devices] / self.sounding.noise_power
            snrs = snr_factors * np.abs(self.sounding.gains[devices]).max(axis=1) ** 2
            relevant_snrs = np.maximum(snrs, 10 ** (slowest_mode.threshold_db / 10))
            excess_error = (snr_factors * self.sounding.gain_variance[devices] / relevant_snrs).max() / MAX_GAIN_ERROR
            if relevant_snrs.min() < 10 ** (MODES[0].threshold_db / 10):
                states = self._add_spare_states(states)
            max_growth = max(MAX_SOUNDING_SYMBOLS // len(states), MIN_PILOT_LIMIT) / pilot_length
            if excess_error <= 1 or max_growth < 2:
                return
            doubling_count = int(math.log2(min(2 * excess_error, MAX_PILOT_GROWTH, max_growth)))
            repeat_count = round(pilot_length / len(self._context.sounded_devices)) << doubling_count
            sounding = self._context.sound(states, repeat_count)
            self._store_sounding(sounding, sounding.cost)

    def _add_spare_states(self, states: Ints) -> Ints:
        """Extend `states` to `MIN_WEAK_STATE_COUNT` with random candidates, as far as there are any."""
        if len(states) >= MIN_WEAK_STATE_COUNT:
            return states
        spare_states = self._context.rng.permutation(np.setdiff1d(self._estimator.get_state()["candidates"], states))
        return np.append(states, spare_states[: MIN_WEAK_STATE_COUNT - len(states)])

    def _store_sounding(self, sounding: Sounding, cost: Cost) -> None:
        self.sounding_count += 1
        max_received_power = float((np.abs(sounding.gains).max(axis=1) ** 2 * self._uplink.info.max_power).max())
        self.sounding = replace(sounding, noise_power=max(sounding.noise_power, max_received_power / MAX_SNR))
        self._cost += cost

    def pop_cost(self) -> Cost:
        """Return the cost since the last call, and reset it."""
        cost, self._cost = self._cost, Cost()
        return cost

    def plan_slots(self) -> list[TimeSlot]:
        """Return the slots of all senders for `sounding`."""
        return self._planner.plan_slots(self._uplink.senders, self.sounding)

    def list_modes(self, max_block_symbols: float) -> tuple[Mode, ...]:
        """Return `MODES`, after those of `REPEATED_MODES` that fit `max_block_symbols` and the deadline."""
        if (deadline_s := self._planner.settings.deadline_s) is not None:
            block_count = self._planner.update_bit_count / INFO_BITS
            max_block_symbols = min(max_block_symbols, deadline_s * self._uplink.info.symbol_rate_hz / block_count)
        return (*(mode for mode in REPEATED_MODES if mode.symbols_per_block <= max_block_symbols), *MODES)

    def create_rate_control(
        self, modes: tuple[Mode, ...], margin_db: float, distortion: float, attempt_index: int
    ) -> RateControl:
        """Return the selection of slots and modes for `sounding`. The arguments are those of `RateControl`."""
        return RateControl(self._planner, self.sounding, modes, margin_db, distortion, attempt_index)

    def record_plan(self, slot: TimeSlot) -> Upload:
        """Record the mirror state of `slot` and the paper's metrics, and return the upload at Shannon rates."""
        upload = self._planner.compute_upload(slot.power_gains, slot.powers, self.sounding.noise_power)
        sinr_db = 10 * np.log10(upload.sinr)
        self._planned_metrics[:, slot.devices] = slot.powers, sinr_db, upload.rate_bps, upload.time_s, upload.energy
        self._states.append(int(self.sounding.states[slot.column]))
        return upload

    def request_burst(self, slot: TimeSlot, modulation: DigitalModulation, lengths: Ints) -> ReceivedBurst:
        """Receive one burst of `slot`, in which the devices send `lengths` symbols, (devices,)."""
        reception = self._send_grant(slot, modulation)
        self.record_cost(slot, lengths / self._uplink.info.symbol_rate_hz, reception.cost)
        for name, value in reception.metrics.items():
            if isinstance(value, list) and getattr(name, "dims", (SENDER,)) == (SENDER,):
                self._link_metrics.setdefault(name, {}).update(zip(slot.devices.tolist(), value, strict=True))
            elif name != "turns":  # A burst always has one turn, and `groups` counts the round's slots.
                self._link_metrics[name] = value
        return ReceivedBurst.from_reception(reception, self.sounding, slot.column, slot.devices, slot.powers, lengths)

    def charge_bursts(self, slot: TimeSlot, lengths: Ints, burst_count: int) -> None:
        """Record the cost of `burst_count` bursts like those of `request_burst`, from a burst of one symbol."""
        probe_cost, rate_hz = self._send_grant(slot, ProbeModulation()).cost, self._uplink.info.symbol_rate_hz
        payload_uses = float(lengths.max())
        channel_uses = probe_cost.channel_uses + payload_uses - 1
        energy = probe_cost.energy + float(slot.powers @ (lengths - 1)) / rate_hz
        cost = Cost(
            burst_count * payload_uses,
            burst_count * channel_uses,
            burst_count * (channel_uses / rate_hz),
            burst_count * energy,
        )
        self.record_cost(slot, burst_count * lengths / rate_hz, cost)

    def _send_grant(self, slot: TimeSlot, modulation: DigitalModulation) -> Reception:
        states, precoders = self.sounding.states[[slot.column]], np.sqrt(slot.powers)[:, None] + 0j
        return self._uplink.request_burst(UplinkGrant("digital", slot.devices, states, precoders, modulation))

    def record_cost(self, slot: TimeSlot, times_s: Floats, cost: Cost) -> None:
        """Charge each device for its payload time in `times_s`, and for its part of the pilots and guards in `cost`."""
        energies = slot.powers * times_s
        self._air_time_s[slot.devices] += times_s + cost.air_time_s - times_s.max()
        self._energy[slot.devices] += energies + max(cost.energy - float(energies.sum()), 0) / len(energies)
        self._cost += cost

    def get_metrics(self) -> Metrics:
        """Return the round's metrics. A device that had no slot has None for the per-slot metrics."""
        senders, columns = self._uplink.senders, dict(zip(PLAN_METRICS, self._planned_metrics, strict=True))
        columns |= {DEVICE_AIR_TIME: self._air_time_s, DEVICE_ENERGY: self._energy}
        metrics: Metrics = {STATES: self._states, GROUPS: len(self._states)}
        for metric, column in columns.items():
            metrics[metric] = [value if np.isfinite(value) else None for value in column[senders].tolist()]
        for key, latest in self._link_metrics.items():
            metrics[key] = [latest.get(device) for device in senders.tolist()] if isinstance(latest, dict) else latest
        return metrics

    def _select_states(self, survey: Sounding) -> Ints:
        return np.unique([slot.column for slot in self._plan_detected_slots(survey)])

    def _score_sounding(self, sounding: Sounding) -> float:
        return self._planner.compute_cost(self._plan_detected_slots(sounding), sounding.noise_power)

    def _plan_detected_slots(self, sounding: Sounding) -> list[TimeSlot]:
        """Plan slots for the detected senders. A lost transmitter is equally slow in every state, so it is ignored."""
        senders = self._uplink.senders
        lost_mask = get_undetected_mask(sounding)[senders]
        return self._planner.plan_slots(senders if lost_mask.all() else senders[~lost_mask], sounding)
