"""A channel that the user defines, selected by the bench key `channel_model`."""

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hil.arrays import Complexes, Floats, Ints, compute_power
from hil.bench.settings import MAX_MIRRORS
from hil.errors import InputError
from hil.link import parts_of
from hil.seeds import create_rng
from hil.settings import import_object
from hil.settings.imports import get_signature
from hil.settings.objects import get_display_name
from sim_backend.channel.settings import ChannelSettings

DEFAULT_CARRIER_HZ = 2.44e9
MEAN_POWER_STATE_COUNT = 16
"""The number of leading configurations over which a device's mean power gain is computed."""


class CustomChannel(ABC):
    """The base class of a user's channel. Its gains include the path loss.

    Attributes:
        configurations: The codebook from which schemes choose. The link's state `i` is `configurations[i]`.
    """

    configurations: Sequence[Any] = (None,)

    def reset(self, positions_m: Floats, rng: np.random.Generator) -> None:  # noqa: B027 - It is optional.
        """Draw all random parameters from `rng`, once, when the bench opens with devices at `positions_m`."""

    @abstractmethod
    def compute_gains(self, time_s: float, frequency_hz: float, positions_m: Floats, configuration: Any) -> ArrayLike:
        """Return the complex amplitude gains: (devices,), or (devices, antennas). Equal arguments give equal gains.

        Args:
            time_s: The elapsed time of the run. With `csi_delay_s` it is negative in the first sounding.
            frequency_hz: The frequency of a carrier or of a subcarrier.
            positions_m: The devices' coordinates, (devices, 3). The receiver is at the origin.
            configuration: An entry of `configurations`, or a value that a scheme passed to `set_configuration`.
        """


def create_custom_channel(setting: object, options: Mapping[str, Any], module_directory: Path) -> CustomChannel:
    """Return a new channel for `setting`: `module:Class`, a `CustomChannel` subclass, or an instance."""
    target = import_object(setting, module_directory) if isinstance(setting, str) else setting
    name = get_display_name(target)
    if isinstance(target, CustomChannel):
        if options:
            raise InputError(f"channel_options: {name} is an instance; pass its class instead")
        return copy.deepcopy(target)
    if not (isinstance(target, type) and issubclass(target, CustomChannel)):
        raise InputError(f"channel_model: {name} is not a subclass of sim_backend.channel.CustomChannel")
    if inspect.isabstract(target):
        raise InputError(f"channel_model: {name} must define compute_gains")
    try:
        get_signature(target).bind(**options)
    except TypeError as error:
        raise InputError(f"channel_options: they do not fit the constructor of {name}: {error}") from None
    return target(**options)


class CustomChannelModel:
    """Evaluates a `CustomChannel` through the methods of `ChannelModel`, and validates its gains."""

    def __init__(self, channel: CustomChannel, settings: ChannelSettings, seed: int) -> None:
        self._channel, self._settings = channel, settings
        self._carriers_hz = settings.carriers_hz or (settings.room_carrier_hz or DEFAULT_CARRIER_HZ,)
        distances_m = settings.draw_distances_m(settings.devices, seed)
        bearings_rad = create_rng(seed, "bearings").uniform(0, 2 * np.pi, settings.devices)
        directions = np.column_stack([np.cos(bearings_rad), np.sin(bearings_rad), np.zeros(settings.devices)])
        self.positions_m: Floats = directions if distances_m is None else directions * distances_m[:, None]
        self.positions_m.flags.writeable = False
        channel.reset(self.positions_m, create_rng(seed, "custom channel"))
        self.state_count = len(channel.configurations)
        if not 1 <= self.state_count <= 2**MAX_MIRRORS:
            raise InputError(f"channel_model: it has {self.state_count} configurations, not 1 to {2**MAX_MIRRORS}")
        self.configuration_overrides: dict[int, Any] = {}
        """The configurations that a scheme has set in the current round, by state."""
        leading_states = np.arange(min(self.state_count, MEAN_POWER_STATE_COUNT))
        self.mean_power_gains: Floats = compute_power(self.compute_gains(leading_states)).mean(axis=1)

    def compute_gains(self, states: Ints, round_index: int = 0, time_s: float = 0.0) -> Complexes:
        """Return the gains, (devices, states). `states` are codebook indices, or `hil.link.state_of` values."""
        indices, carriers, antennas = parts_of(states)
        keys = list(zip(indices.tolist(), carriers.tolist(), strict=True))
        gains = {key: self._evaluate_channel(key[0], time_s, self._carriers_hz[key[1]]) for key in dict.fromkeys(keys)}
        return np.column_stack([gains[key][:, antenna] for key, antenna in zip(keys, antennas.tolist(), strict=True)])

    def compute_spectra(self, states: Ints, time_s: float, offsets_hz: Floats) -> Complexes:
        """Return the first antenna's gains at `offsets_hz` from the first carrier: (devices, states, offsets)."""
        frequencies_hz = (self._carriers_hz[0] + offsets_hz).tolist()
        spectra = [
            [self._evaluate_channel(state, time_s, frequency_hz)[:, 0] for frequency_hz in frequencies_hz]
            for state in states.tolist()
        ]
        return np.moveaxis(np.array(spectra), 2, 0)

    def _evaluate_channel(self, state: int, time_s: float, frequency_hz: float) -> Complexes:
        """Return the validated gains of one state: (devices, antennas)."""
        configuration = self.configuration_overrides.get(state, self._channel.configurations[state])
        gains = np.array(self._channel.compute_gains(time_s, frequency_hz, self.positions_m, configuration), complex)
        shape = self._settings.devices, self._settings.antennas
        if gains.shape != shape and (*gains.shape, 1) != shape:
            raise InputError(
                f"channel_model: compute_gains returned the shape {gains.shape}, "
                f"but the bench has {shape[0]} devices and {shape[1]} antennas"
            )
        if not np.isfinite(gains).all():
            raise InputError(f"channel_model: compute_gains returned gains that are not finite at {time_s:g} s")
        return gains.reshape(shape)
