"""The channel model: every device's true gain in every state, as a pure function of seed, round and time."""

from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np

from hil.arrays import Complexes, Floats, Ints
from hil.link import parts_of
from hil.seeds import create_rng
from sim_backend.channel.correlation import TAP_COUNT, compute_antenna_weights, compute_carrier_weights
from sim_backend.channel.settings import ChannelSettings

STATES_PER_BLOCK = 256
"""Independent states are drawn in blocks of this size, so that only the blocks in use are generated."""

DELAY_SPREAD_S = 50e-9
"""The RMS delay spread of a typical office, where gains correlate at one half in power about 3 MHz apart."""
DOPPLER_PATH_COUNT = 16
J0_HALF = 1.5211
"""The argument at which the Bessel function J0, the correlation of Clarke's model, equals one half."""
MAX_CACHED_PATH_COUNT = 2**22
"""The number of Doppler paths' amplitudes that a model keeps, which take 64 MiB."""


class _Instant(NamedTuple):
    """All that the small-scale fading needs of the round and the time."""

    draw_index: int
    doppler_angle_rad: float | None
    """The rotation of a path with the maximum Doppler shift, or None if the channel does not follow Clarke's model."""


class ChannelModel:
    """The channel at one placement of the antennas.

    Only `seed` determines the distances and the shadowing. Each `placement` has independent small-scale fading, as if
    the antennas had moved by a few wavelengths. So has each `path_index`, for the additional paths of one placement.
    With `doppler_hz`, the gains follow Clarke's model in time, and `coherence_rounds` has no effect.
    """

    def __init__(
        self,
        settings: ChannelSettings,
        seed: int,
        placement: int = 0,
        path_index: int = 0,
        delay_spread_s: float = DELAY_SPREAD_S,
        doppler_hz: float | None = None,
    ) -> None:
        self.settings = settings
        self.delay_spread_s, self._doppler_hz = delay_spread_s, doppler_hz
        self._carriers_hz = settings.carriers_hz or (settings.room_carrier_hz or 0.0,)
        self.distances_m = settings.draw_distances_m(settings.devices, seed)
        self.mean_power_gains = settings.draw_mean_power_gains(settings.devices, seed)
        self._seed = seed = int(create_rng(seed, "echoes", path_index).integers(2**32)) if path_index else seed
        self._placement = placement
        self._measured_channel = settings.measured_channel
        if self._measured_channel:
            _, transmitters = self._measured_channel.draw_samples(
                settings.devices, create_rng(seed, "surveyed", placement, 0)
            )
            if self.distances_m is None:
                self.mean_power_gains *= self._measured_channel.mean_power_gains[transmitters]
        self._get_cached_field = lru_cache(maxsize=7 + settings.antennas * len(self._carriers_hz))(self._compute_field)
        self._get_cached_gains = lru_cache(maxsize=1)(
            self._compute_state_gains
        )  # Consecutive rounds request the same states.
        self._get_cached_taps = lru_cache(maxsize=1)(self._draw_taps)
        paths_per_block = settings.devices * min(STATES_PER_BLOCK, 2**settings.mirrors.count) * DOPPLER_PATH_COUNT
        self._get_cached_paths = lru_cache(maxsize=min(MAX_CACHED_PATH_COUNT // paths_per_block, 256))(self._draw_paths)
        self._bearing_rad, self._direct_angle_rad = create_rng(seed, "direct path", placement).uniform(
            0, 2 * np.pi, (2, settings.devices)
        )

    def compute_gains(self, states: Ints, round_index: int = 0, time_s: float = 0.0) -> Complexes:
        """Return the gains with path loss, (devices, states). `states` are masks, or `hil.link.state_of` values."""
        return self._get_cached_gains(tuple(states.tolist()), self._get_instant(round_index, time_s)).copy()

    def compute_gains_at(self, masks: Ints, round_index: int, carrier_hz: float, antenna: int) -> Complexes:
        """Return the gains at any `carrier_hz`, listed or not, and one `antenna`: (devices, masks).

        Each antenna has its own mirrors, and all antennas' mirrors take the same mask.
        """
        return self._compute_antenna_gains(masks, self._get_instant(round_index, 0.0), carrier_hz, antenna)

    def compute_path_gains(self, masks: Ints, round_index: int, time_s: float) -> Complexes:
        """Return the terms of the first antenna's frequency response: (devices, masks, TAP_COUNT + 1).

        `compute_carrier_weights` weights all but the last, which is the direct path and has a weight of 1.
        """
        states, instant = self.settings.mirrors.apply_faults(masks), self._get_instant(round_index, time_s)
        direct = np.broadcast_to(self._compute_direct_gains(states, 0), (self.settings.devices, len(states)))
        scattered = self._compute_scattered_gains(states, partial(self._get_cached_taps, instant), (TAP_COUNT,))
        scattered_fraction = self.scattered_fraction
        paths = np.concatenate([scattered_fraction**0.5 * scattered, [(1 - scattered_fraction) ** 0.5 * direct]])
        return np.moveaxis(np.sqrt(self.mean_power_gains)[:, None] * paths, 0, -1)

    @property
    def scattered_fraction(self) -> float:
        """The fraction of the mean power gain that is in the scattered paths."""
        return 0.0 if self.settings.fading == "none" else 1 / (1 + self.settings.rician_factor)

    def _get_instant(self, round_index: int, time_s: float) -> _Instant:
        settings = self.settings
        draw_index = round_index if settings.fading == "per_round" else 0
        if self._doppler_hz is not None:
            return _Instant(draw_index, 2 * np.pi * self._doppler_hz * time_s)
        if settings.fading == "slow":
            return _Instant(draw_index, J0_HALF * round_index / settings.coherence_rounds)
        return _Instant(draw_index, None)

    def _compute_state_gains(self, states: tuple[int, ...], instant: _Instant) -> Complexes:
        masks, carriers, antennas = parts_of(np.array(states, dtype=int))
        gains = np.empty((self.settings.devices, len(states)), dtype=complex)
        for carrier, antenna in set(zip(carriers.tolist(), antennas.tolist(), strict=True)):
            group_mask = (carriers == carrier) & (antennas == antenna)
            gains[:, group_mask] = self._compute_antenna_gains(
                masks[group_mask], instant, self._carriers_hz[carrier], antenna
            )
        return gains

    def _compute_antenna_gains(self, masks: Ints, instant: _Instant, carrier_hz: float, antenna: int) -> Complexes:
        settings = self.settings
        states = settings.mirrors.apply_faults(masks)
        if self._measured_channel:
            sample_indices = self._measured_channel.draw_samples(
                settings.devices, create_rng(self._seed, "surveyed", self._placement, instant.draw_index)
            )
            carrier_offsets_hz = np.subtract(self._carriers_hz, carrier_hz)
            carrier_index = int(np.abs(carrier_offsets_hz).argmin())
            measured = self._measured_channel.get_gains(carrier_index, sample_indices, states)
            scaled_gains = np.sqrt(self.mean_power_gains)[:, None] * measured
            return np.asarray(scaled_gains)
        direct = self._compute_direct_gains(states, antenna)
        if settings.fading == "none":
            return np.asarray(np.sqrt(self.mean_power_gains)[:, None] * direct * np.ones(len(states)))
        offset_hz = carrier_hz - (settings.room_carrier_hz or self._carriers_hz[0])
        scattered = self._compute_scattered_gains(
            states, partial(self._compute_scattered_field, instant, offset_hz, antenna)
        )
        rician_factor = settings.rician_factor
        return np.asarray(
            np.sqrt(self.mean_power_gains / (1 + rician_factor))[:, None] * (scattered + rician_factor**0.5 * direct)
        )

    def _compute_direct_gains(self, states: Ints, antenna: int) -> Complexes:
        """Return the direct path's gains without path loss: (devices, states), or (devices, 1) if all are equal."""
        settings = self.settings
        # Independently fading antennas are assumed to be half a wavelength apart.
        path_difference = antenna * (settings.antenna_spacing_wavelengths or 0.5) * np.cos(self._bearing_rad)
        angle_rad = 0.0 if settings.fading == "none" else self._direct_angle_rad
        direct: Complexes = np.exp(1j * (angle_rad + 2 * np.pi * path_difference))[:, None]
        if settings.mirrors.model != "coupled" or not (settings.rician_factor or settings.fading == "none"):
            return direct
        ring = settings.mirrors.create_ring()
        return np.asarray(direct * ring.compute_direct_fields(self._bearing_rad) @ ring.compute_weights(states))

    def _compute_scattered_gains(
        self, states: Ints, draw_field: Callable[[int, int], Complexes], batch_shape: tuple[int, ...] = ()
    ) -> Complexes:
        """Return the scattered paths' gains without path loss: (*batch_shape, devices, states).

        `draw_field` maps a block index and a width to CN(0, 1) values of the shape (*batch_shape, devices, width).
        """
        mirrors = self.settings.mirrors
        if mirrors.model == "coupled":
            ring = mirrors.create_ring()
            fields = ring.compute_scattered_fields(draw_field(0, mirrors.count + 1))
            return np.asarray(fields @ ring.compute_weights(states))
        scattered = np.empty((*batch_shape, self.settings.devices, len(states)), dtype=complex)
        blocks, columns = np.divmod(states, STATES_PER_BLOCK)
        for block_index in set(blocks.tolist()):
            block_mask = blocks == block_index
            block = draw_field(block_index, min(STATES_PER_BLOCK, 2**mirrors.count))
            block_columns = columns[block_mask]
            scattered[..., block_mask] = block[..., block_columns]
        return scattered

    def _compute_scattered_field(
        self, instant: _Instant, offset_hz: float, antenna: int, block_index: int, width: int
    ) -> Complexes:
        """Return CN(0, 1) values, correlated between antennas by their spacing: (devices, width)."""
        spacing = self.settings.antenna_spacing_wavelengths
        if spacing is None or not antenna:
            return self._get_cached_field(instant, offset_hz, antenna, block_index, width)
        fields = [
            self._get_cached_field(instant, offset_hz, antenna_draw, block_index, width)
            for antenna_draw in range(antenna + 1)
        ]
        return np.tensordot(
            compute_antenna_weights(self.settings.antennas, spacing)[antenna, : antenna + 1], fields, axes=1
        )

    def _compute_field(
        self, instant: _Instant, offset_hz: float, antenna_draw: int, block_index: int, width: int
    ) -> Complexes:
        """Return CN(0, 1) values, correlated between carriers by the delay spread: (devices, width)."""
        if not offset_hz * self.delay_spread_s:
            return self._draw_fading(instant, antenna_draw, 0, block_index, width)
        field = np.zeros((self.settings.devices, width), dtype=complex)
        for tap, weight in enumerate(compute_carrier_weights(offset_hz, self.delay_spread_s)):
            field += weight * self._draw_fading(instant, antenna_draw, tap, block_index, width)
        return field

    def _draw_taps(self, instant: _Instant, block_index: int, width: int) -> Complexes:
        """Return all draws of the first antenna: (TAP_COUNT, devices, width)."""
        return np.array([self._draw_fading(instant, 0, tap, block_index, width) for tap in range(TAP_COUNT)])

    def _draw_fading(self, instant: _Instant, antenna_draw: int, tap: int, block_index: int, width: int) -> Complexes:
        """Return independent CN(0, 1) values: (devices, width)."""
        stream_key = (antenna_draw, tap) if antenna_draw or tap else ()
        if instant.doppler_angle_rad is None:
            return _draw_complex_normal(
                create_rng(self._seed, "fading", self._placement, block_index, instant.draw_index, *stream_key),
                (self.settings.devices, width),
            )
        # A sum of paths with fixed Doppler shifts has a value at any time, so resuming needs no history.
        path_key = (antenna_draw, tap, instant.draw_index) if instant.draw_index else stream_key
        paths = self._get_cached_paths((block_index, *path_key), width)
        rotations = np.exp(1j * self._doppler_fractions * instant.doppler_angle_rad)
        return np.asarray((paths @ rotations[:, :, None])[:, :, 0] / np.sqrt(DOPPLER_PATH_COUNT))

    def _draw_paths(self, stream_key: tuple[int, ...], width: int) -> Complexes:
        rng = create_rng(self._seed, "paths", self._placement, *stream_key)
        return _draw_complex_normal(rng, (self.settings.devices, width, DOPPLER_PATH_COUNT))

    @cached_property
    def _doppler_fractions(self) -> Floats:
        """Each path's Doppler shift over the maximum: (devices, DOPPLER_PATH_COUNT)."""
        offset = create_rng(self._seed, "doppler", self._placement).random((self.settings.devices, 1))
        return np.asarray(np.cos(np.pi * (np.arange(DOPPLER_PATH_COUNT) + offset) / DOPPLER_PATH_COUNT))


def _draw_complex_normal(rng: np.random.Generator, shape: tuple[int, ...]) -> Complexes:
    samples = rng.standard_normal((*shape, 2)).view(complex)[..., 0] * 0.5**0.5
    return np.asarray(samples)
