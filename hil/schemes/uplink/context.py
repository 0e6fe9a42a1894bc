"""The context of one round of a scheme, and functions that index its soundings."""

from dataclasses import dataclass, replace

import numpy as np

from hil.arrays import Complexes, Floats, Ints, Numbers
from hil.link import LinkInfo, Sounding, state_of
from hil.schemes.uplink.interface import Uplink


@dataclass(frozen=True)
class RoundContext:
    """The inputs of a scheme's channel estimation and planning in one round."""

    uplink: Uplink
    senders: Ints
    """The devices that have an update: (senders,)."""
    weights: Floats
    """The intended weight of each sender's update: (senders,)."""
    rng: np.random.Generator
    antenna_count: int = 1
    carrier_count: int = 1
    """The numbers of antennas and of carriers that the scheme uses."""
    sounds_idle_devices: bool = False
    """Whether the devices that have no update also send pilots, for use in later rounds."""

    @property
    def info(self) -> LinkInfo:
        return self.uplink.info

    @property
    def max_power(self) -> Floats:
        """The senders' linear power budgets: (senders,)."""
        return self.info.max_power[self.senders]

    @property
    def turn_count(self) -> int:
        return self.info.turns(self.senders)

    @property
    def sounded_devices(self) -> Ints:
        """The senders in ascending order, or all devices if the others' gains are needed or have no extra cost."""
        is_selective = self.info.selective_pilots and not self.sounds_idle_devices
        return np.sort(self.senders) if is_selective else np.arange(self.info.devices)

    def sound(self, states: Ints, repeat_count: int) -> Sounding:
        """Measure the gains of `sounded_devices` in `states`, with at least `repeat_count` pilots each.

        The gains have a column for each antenna of each state, and are divided by the square root of `relative_noise`.
        All columns then have the same noise power, so a carrier with interference is equivalent to one in a fade.
        """
        columns = state_of(states[:, None], antennas=np.arange(self.antenna_count)).ravel()
        sounding = self.uplink.estimate_channel(columns, repeat_count, self.sounded_devices)
        relative_noise = sounding.relative_noise
        return replace(
            sounding,
            states=states,
            gains=sounding.gains / np.sqrt(relative_noise),
            relative_noise=relative_noise[:: self.antenna_count]
            if isinstance(relative_noise, np.ndarray)
            else relative_noise,
        )

    def get_sender_name(self, row: int | np.integer) -> str:
        return self.uplink.get_sender_name(int(self.senders[row]))

    def extend_to_sounded_devices(self) -> RoundContext:
        """Return a context whose senders are all `sounded_devices`, so that its states also suit later rounds."""
        devices = self.sounded_devices
        if np.array_equal(self.senders, devices):
            return self
        weights = np.full(self.info.devices, self.weights.mean())
        weights[self.senders] = self.weights
        return replace(self, senders=devices, weights=weights[devices])


def select_rows(sounding: Sounding, rows: Numbers) -> Sounding:
    """Return `sounding` with only these rows, which are indices or a mask."""
    return replace(
        sounding,
        gains=sounding.gains[rows],
        gain_variance=sounding.gain_variance[rows],
        angle_variance_rad2=sounding.angle_variance_rad2[rows],
    )


def expand_rows(sounding: Sounding, devices: Ints, device_count: int) -> Sounding:
    """Invert `select_rows` for ascending `devices`. All other devices get zeros."""
    if len(devices) == device_count:
        return sounding
    gains = np.zeros((device_count, sounding.gains.shape[1]), dtype=sounding.gains.dtype)
    gain_variance, angle_variance_rad2 = np.zeros((2, device_count))
    gains[devices], gain_variance[devices] = sounding.gains, sounding.gain_variance
    angle_variance_rad2[devices] = sounding.angle_variance_rad2
    return replace(sounding, gains=gains, gain_variance=gain_variance, angle_variance_rad2=angle_variance_rad2)


def get_antenna_gains(sounding: Sounding) -> Complexes:
    """Return the gains of a result of `RoundContext.sound`, reshaped to (devices, states, antennas)."""
    return sounding.gains.reshape(len(sounding.gains), len(sounding.states), -1)


def select_state_columns(sounding: Sounding, columns: Ints) -> Sounding:
    """Return a result of `RoundContext.sound` with only the states at the indices `columns`."""
    return replace(
        sounding,
        states=sounding.states[columns],
        gains=get_antenna_gains(sounding)[:, columns].reshape(len(sounding.gains), -1),
        relative_noise=np.broadcast_to(sounding.relative_noise, len(sounding.states))[columns],
    )
