"""A link on radios that have a second receive channel, or several carriers.

The radios use one carrier at a time, and retuning loses the lock. A call that involves several carriers therefore
processes them sequentially.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from hil.arrays import POWER_EPSILON, Floats, Ints
from hil.channel.interference import estimate_carrier_noise
from hil.errors import InputError
from hil.link import (
    Beams,
    Burst,
    Cost,
    LinkDownError,
    Reception,
    Sounding,
    State,
    TransmitterLostError,
    parts_of,
    state_of,
)
from hil.phy.io.beamformer import Beamformer, encode_beam_states
from hil.phy.link import RadioLink
from hil.radios.diversity import DiverseRadioSettings
from hil.radios.rig import Rig
from hil.radios.streams import ArrayReceiver

RETUNE_FRAMES = 80
"""The approximate number of frames that retuning the LOs and relocking take at the default latency."""


class DiverseRadioLink(RadioLink):
    """A `RadioLink` whose states also select a carrier and an antenna, and whose bursts may have beams."""

    def __init__(self, rig: Rig, settings: DiverseRadioSettings, devices: int | None = None, seed: int = 0) -> None:
        self._beamformer = None
        if settings.antennas > 1:
            assert isinstance(rig.receiver, ArrayReceiver)
            self._beamformer = Beamformer(rig.receiver, rig.mirrors)
            rig = replace(rig, receiver=self._beamformer, mirrors=self._beamformer)
        super().__init__(
            rig, settings, devices, seed, carriers_hz=settings.carriers_hz or (), antenna_count=settings.antennas
        )
        self.info = replace(self.info, retune_s=RETUNE_FRAMES * settings.block_s)

    def sound(self, states: Ints, repeats: int) -> Sounding:
        """Estimate the gains in `states`. Among several carriers, one on which the link cannot lock has zero gains."""
        self._validate_carriers_and_antennas(states)
        groups, cost = list(self._group_by_carrier(states)), Cost()
        parts: list[tuple[Ints, Sounding]] = []
        for group_index, (carrier, columns, local_states) in enumerate(groups):
            try:
                cost += self.retune_carrier(carrier)
                try:
                    parts.append((columns, super().sound(local_states, repeats)))
                except TransmitterLostError as loss:
                    if len(groups) == 1:
                        raise
                    cost += loss.cost  # The transmitter may be detectable on another carrier.
                    parts.append((columns, super().sound(local_states, repeats)))
            except LinkDownError as error:
                error.cost = cost = cost + error.cost
                if not parts and group_index == len(groups) - 1:
                    raise
        return replace(_merge_soundings(states, parts, cost), epoch=self.epoch)

    def send(self, burst: Burst) -> Reception:
        self._validate_carriers_and_antennas(burst.states)
        groups, cost = list(self._group_by_carrier(burst.states)), Cost()
        spare_power = np.maximum(1 - np.vecdot(burst.precoders, burst.precoders).real, 0) / len(groups)
        parts: list[tuple[Ints, Reception]] = []
        try:
            for carrier, phases, local_states in groups:
                cost += self.retune_carrier(carrier)
                part = replace(
                    burst,
                    states=local_states,
                    precoders=burst.precoders[:, phases],
                    combiner=None if burst.combiner is None else burst.combiner[phases],
                    beams=None,
                )
                if burst.beams is None:
                    reception = super().send(part)
                else:
                    reception = self._send_with_beams(
                        part, replace(burst.beams, weights=burst.beams.weights[phases]), spare_power
                    )
                parts.append((phases, reception))
                cost += reception.cost
        except LinkDownError as error:
            error.cost += cost
            raise
        return replace(_merge_receptions(burst, parts), cost=cost, epoch=self.epoch)

    def state(self) -> State:
        state = super().state()
        if self._beamformer and "world" in state:
            state["beamformer"] = self._beamformer.get_state()
        return state

    def try_restore_lock(self, state: State) -> bool:
        is_restored = super().try_restore_lock(state)
        if is_restored and self._beamformer:
            self._beamformer.restore(state["beamformer"])
        return is_restored

    def _validate_carriers_and_antennas(self, states: Ints) -> None:
        _, carriers, antennas = parts_of(states)
        if carriers.max() >= self.info.carriers or antennas.max() >= self.info.antennas:
            raise InputError(
                f"states: carrier or antenna index out of range for a bench with {self.info.carriers} carriers "
                f"and {self.info.antennas} antennas"
            )

    def _group_by_carrier(self, states: Ints) -> Iterator[tuple[int, Ints, Ints]]:
        """Yield each carrier, the current one first, with its indices in `states` and the states without carrier."""
        masks, carriers, antennas = parts_of(states)
        for carrier in sorted(set(carriers.tolist()), key=lambda carrier: carrier != self.carrier_index):
            indices = np.flatnonzero(carriers == carrier)
            yield carrier, indices, state_of(masks[indices], antennas=antennas[indices])

    def _send_with_beams(self, burst: Burst, beams: Beams, spare_power: Floats) -> Reception:
        """Send `burst` through `beams`, correcting the precoders for each beam's own reference gain.

        The caller planned with the antennas' gains. `spare_power`, (senders,), is available for the correction.
        """
        assert burst.combiner is not None
        if len(beams.second):
            raise InputError("beams.second must be empty, because radios support one beam per phase")
        cost, masks, senders = Cost(), parts_of(burst.states)[0], burst.payload.senders
        states, antennas = encode_beam_states(masks, beams.weights), state_of(masks[:, None], antennas=np.arange(2))
        unsounded_states = [state for state in antennas.ravel().tolist() if not self.is_sounded(state)]
        unsounded_states += [state for state in states.tolist() if not self.is_sounded(state, fresh=True)]
        if unsounded_states:
            cost = super().sound(np.unique(unsounded_states), 1).cost

        antenna_gains = self.get_reference_gains(antennas.ravel(), senders).reshape(len(senders), -1, 2)
        planned_gains, beam_gains = np.vecdot(beams.weights, antenna_gains), self.get_reference_gains(states, senders)
        ratios = np.divide(planned_gains, beam_gains, out=np.ones_like(planned_gains), where=beam_gains != 0)
        precoders = burst.precoders * ratios
        # If a sender lacks the power for its correction, scale all precoders down and the combiner up.
        power_limits = np.vecdot(burst.precoders, burst.precoders).real + spare_power
        scale_factor = max(
            float(np.sqrt(np.vecdot(precoders, precoders).real / power_limits.clip(POWER_EPSILON)).max()), 1.0
        )
        reception = super().send(
            replace(burst, states=states, precoders=precoders / scale_factor, combiner=burst.combiner * scale_factor)
        )
        return replace(
            reception,
            gains=reception.gains * ratios,
            gain_variance=reception.gain_variance * scale_factor**2,
            noise_power=reception.noise_power * scale_factor**2,
            cost=reception.cost + cost,
        )


def _merge_soundings(states: Ints, parts: list[tuple[Ints, Sounding]], cost: Cost) -> Sounding:
    best_part = min((part for _, part in parts), key=lambda part: part.noise_power)
    gains, noise_powers = (
        np.zeros((len(best_part.gains), len(states)), complex),
        np.full(len(states), best_part.noise_power),
    )
    for columns, part in parts:
        gains[:, columns], noise_powers[columns] = part.gains, part.noise_power
        cost += part.cost
    noise_power, relative_noise = estimate_carrier_noise(noise_powers, parts_of(states)[1])
    lost_devices = tuple(device for device in best_part.lost if not gains[device].any())
    return replace(
        best_part,
        states=states,
        gains=gains,
        noise_power=noise_power,
        relative_noise=relative_noise,
        angle_variance_rad2=np.max([part.angle_variance_rad2 for _, part in parts], axis=0),
        lost=lost_devices,
        lost_because=best_part.lost_because if lost_devices else "",
        cost=cost,
    )


def _merge_receptions(burst: Burst, parts: list[tuple[Ints, Reception]]) -> Reception:
    receptions = [reception for _, reception in parts]
    order = np.concatenate([phases for phases, _ in parts]).argsort()
    values, check_errors = [part.values for part in receptions], [part.check_error for part in receptions]
    return replace(
        max(receptions, key=lambda part: part.noise_power.mean()),
        values=np.concatenate(values)[order] if burst.combiner is None else sum(values[1:], values[0]),
        gains=np.concatenate([part.gains for part in receptions], axis=-1)[..., order],
        noise_power=np.concatenate([part.noise_power for part in receptions], axis=-1)[..., order],
        check_error=None if None in check_errors else sum(filter(None, check_errors)),
    )
