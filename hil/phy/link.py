"""The `Link` implementation for free-running radios."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace

import numpy as np

from hil.arrays import Complexes, Ints
from hil.link import (
    Burst,
    LinkDownError,
    Reception,
    Sounding,
    State,
    parts_of,
)
from hil.phy.controller import RigController
from hil.phy.diagnostics import metrics
from hil.phy.diagnostics.noise_sources import compute_echo_fractions, identify_noise_source
from hil.phy.transport.manifest import Manifest
from hil.phy.transport.receiver import decode
from hil.phy.transport.transmission import Transmission
from hil.phy.waveform import frame
from hil.radios.rig import BenchChangedError, Rig
from hil.radios.settings import RadioSettings
from hil.seeds import create_rng

MAX_STREAMED_PAUSE_S = 0.5
"""In virtual time, a longer pause is skipped and the link relocks, which is faster than simulating the pause."""
SOUNDING_REPEATS = len(frame.SOUNDING_SYMBOLS) * frame.ACTIVE_TONE_COUNT
"""The number of pilot repeats per device to which one sounding frame is equivalent."""


class RadioLink(RigController):
    """A link on a `Rig`. Use it in a `with` block. It transmits nothing before the first call that requires a lock.

    Every device has a `max_power` of 1, and a gain is the RMS level at which that power is received, as a fraction of
    the receiver's full scale. Reducing the drive leaves the gains unchanged and raises the noise power.

    Args:
        rig: The open radios.
        settings: The settings with which `rig` was opened.
        devices: The number of devices, by default one for each transmitter.
        seed: The seed of the spreading.
        carriers_hz: The carriers among which `retune_carrier` selects. All other calls use the current carrier.
        antenna_count: Above 1, `rig.mirrors` must accept states that also select an antenna or a beam.
    """

    def __init__(
        self,
        rig: Rig,
        settings: RadioSettings,
        devices: int | None = None,
        seed: int = 0,
        *,
        carriers_hz: Sequence[float] = (),
        antenna_count: int = 1,
    ) -> None:
        devices = devices or len(rig.transmitters)
        super().__init__(rig, settings, devices, carriers_hz, antenna_count)
        self.on_burst: Callable[[Manifest, Complexes], None] | None = None
        """A callback that receives the arguments of `receiver.decode` for each burst, so that it can be replayed."""
        self._transmitter_indices = np.arange(devices) % self.info.transmitters
        self._seed = seed
        self._round_index = self._relocks_before_round = 0
        self._has_sent = False
        self._fixed_masks: tuple[int, ...] = ()

    def begin_round(self, index: int) -> None:
        clock = self.rig.clock
        self._round_index, self._relocks_before_round = index, self._log.relock_count
        if clock is None:
            return
        pause_s = clock.begin_round(index)
        if self._carrier.synchronizer.is_locked and pause_s <= MAX_STREAMED_PAUSE_S:
            for _ in range(round(pause_s / self._streams.frame_s)):
                self._carrier.synchronizer.keep_alive()
        else:
            self._carrier.synchronizer.drop_lock()
            clock.sleep(pause_s)

    def sound(self, states: Ints, repeats: int) -> Sounding:
        """Probe for absent transmitters, and then estimate the gains in `states`.

        Raises:
            TransmitterLostError: A transmitter became absent. Each loss is raised once.
        """
        self._validate_states(states)
        if self._fixed_masks and not np.isin(parts_of(states)[0], self._fixed_masks).all():
            self.restrict_states(())
        visit_count = -(-repeats // SOUNDING_REPEATS)
        with self.acquire_streams():
            self._carrier.synchronizer.readmit_transmitters()
            self._carrier.sounder.ensure_calibrated()
            # Drift headroom lowers the gains. A survey never sends a burst, and needs the gains without headroom.
            sounding = self._carrier.sounder.measure_sounding(
                states, visit_count, self._transmitter_indices, with_headroom=self._has_sent or self._round_index > 1
            )
            if (self._carrier.synchronizer.absent_mask & ~self._reported_absent_mask).any():
                raise self._create_loss_error(sounding.cost)
            self._reported_absent_mask = self._carrier.synchronizer.absent_mask
            return sounding

    def send(self, burst: Burst) -> Reception:
        """Transmit and decode `burst`. Raises `TransmitterLostError` if an active sender's transmitter is absent."""
        self._validate_states(burst.states)
        seed = int(create_rng(self._seed, "spreading", self._round_index).integers(2**32))
        transmission, states = Transmission(self._carrier, burst, seed), burst.states.tolist()
        self._has_sent = True
        self._transmitters.wait_until_ready()
        try:
            # Packing the payload takes longer than the latency, so the keep-alive thread must still be running.
            with self._streams.load_payload(burst.payload, transmission.payload_format), self.acquire_streams():
                if not transmission.deliver_burst():
                    raise self._create_loss_error()
                channel, levels = self._carrier.estimates.channel, replace(self._carrier.estimates.levels)
                if any(map(channel.has_gain_doubled, set(states))):
                    channel.advance_epoch()
                target_gains = np.column_stack([channel[state].reference_gains for state in states])
                echo_fractions, epoch, cost = (
                    compute_echo_fractions(channel, burst.states),
                    self.epoch,
                    self._log.pop_cost(),
                )
                link_metrics = metrics.create_link_metrics(
                    self._carrier.synchronizer.carrier_offsets_hz[self._transmitter_indices[burst.payload.senders]],
                    levels.drive,
                    self._streams.latency_s,
                    self._log.relock_count - self._relocks_before_round,
                )
        except LinkDownError as error:
            error.cost += transmission.compute_payload_cost(self.info.symbol_rate_hz)
            raise
        manifest, samples = transmission.build_decoder_inputs(target_gains)
        if self.on_burst:
            self.on_burst(manifest, np.array(samples))
        decoded = decode(manifest, samples)
        return Reception(
            values=decoded.values,
            gains=decoded.gains,
            gain_variance=decoded.gain_variance,
            noise_power=decoded.noise_power,
            epoch=epoch,
            cost=cost + transmission.compute_payload_cost(self.info.symbol_rate_hz),
            metrics=metrics.compute_burst_metrics(
                manifest, decoded, levels.noise_power, transmission.interference_fraction
            )
            | link_metrics,
            check_error=decoded.check_error,
            disturbance=str(identify_noise_source(self._log, manifest, decoded, echo_fractions, levels.distortion)),
        )

    def restrict_states(self, masks: Sequence[int]) -> None:
        """Lock, calibrate and track only in `masks`, until another mask is sounded. Empty `masks` allow all states."""
        if tuple(masks) != self._fixed_masks:
            self._fixed_masks = tuple(masks)
            for carrier in self._carriers:
                carrier.synchronizer.restrict_states(masks)

    def sender_name(self, device: int) -> str:
        return self.rig.transmitters[device % self.info.transmitters].name

    def state(self) -> State:
        simulator_state = self.rig.clock.state() if self.rig.clock else {}
        if not simulator_state:
            return {"epoch": self.epoch}
        return {
            "epoch": self.epoch,
            "world": simulator_state,
            "streams": self._streams.get_state(),
            "switcher": self._switcher.get_state(),
            "log": self._log.get_state(),
            "carriers": [carrier.get_state() for carrier in self._carriers],
            "carrier_index": self._carrier_index,
            "reported_absent": self._reported_absent_mask,
        }

    def restore(self, state: State) -> None:
        """Restore the lock of an unchanged simulated bench. Any other bench relocks and starts a new epoch."""
        if not self.try_restore_lock(state):
            self._carrier.estimates.channel.advance_epoch(after=state["epoch"])

    def try_restore_lock(self, state: State) -> bool:
        """Restore the simulator and the lock. Return False unless `state` is of this simulated bench."""
        if self.rig.clock is None or "world" not in state:
            return False
        try:
            self.rig.clock.restore(state["world"])
        except BenchChangedError:
            return False
        self._streams.restore(deepcopy(state["streams"]))
        self._switcher.restore(state["switcher"])
        self._log.restore(deepcopy(state["log"]))
        for carrier, stored in zip(self._carriers, deepcopy(state["carriers"]), strict=True):
            carrier.restore(stored)
        self._select_carrier(state["carrier_index"])
        self._reported_absent_mask = state["reported_absent"]
        return True

    def is_sounded(self, state: int, *, fresh: bool = False) -> bool:
        """Return whether `state` has a stored response and, with `fresh`, whether a burst could still use it."""
        channel = self._carrier.estimates.channel
        return channel.is_fresh(state, self.time_s) if fresh else state in channel

    def get_reference_gains(self, states: Ints, devices: Ints) -> Complexes:
        """Return the gains that the equalizer targets in the sounded `states`, (devices, states)."""
        channel = self._carrier.estimates.channel
        gains = np.column_stack([channel[state].reference_gains for state in states.tolist()])
        transmitter_indices = self._transmitter_indices[devices]
        device_gains = gains[transmitter_indices]
        return np.asarray(device_gains)
