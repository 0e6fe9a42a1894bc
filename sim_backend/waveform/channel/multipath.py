"""The multipath channel: each transmitter's gain to the receiver, split among paths of different delay."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import ClassVar

import numpy as np

from hil.arrays import Complexes
from sim_backend.channel import ChannelModel
from sim_backend.waveform.faults import Fade, MovingScatterer
from sim_backend.waveform.schedule import Schedule
from sim_backend.waveform.settings import AirSettings
from sim_backend.waveform.snapshots import Stateful

UNIT_DELAYS = np.array([-1.0, 0.0, 1.0]) * 1.5**0.5
"""The delays of three paths of equal mean power, with an RMS delay spread of 1."""
CARRIER_GRID_HZ = 10e3
"""Carriers are rounded to this grid, so that a synthesizer's rounding error does not change the channel."""


class MultipathChannel(Stateful):
    """The paths' gains. At the carrier, their initial sum is the symbol bench's gain for the same seed."""

    ATTRIBUTE_BY_KEY: ClassVar[Mapping[str, str]] = {
        "placement": "placement",
        "round": "round_index",
        "_angles_rad": "_angles_rad",
    }

    def __init__(self, settings: AirSettings, seed: int, schedule: Schedule) -> None:
        overrides = {
            "devices": settings.transmitter_count,
            "room_carrier_hz": settings.room_carrier_hz or settings.carrier_hz,
        }
        self._settings = settings.model_copy(update=overrides)
        self._seed = seed
        self._schedule = schedule
        self._wander_rad = math.radians(settings.impairments.path_wander_deg)
        self._get_channel_model = lru_cache(maxsize=16)(self._create_channel_model)
        self._get_cached_gains = lru_cache(maxsize=1024)(self._compute_path_gains)
        self.placement = 0
        self.round_index = 0
        self._angles_rad = np.zeros((settings.transmitter_count, len(UNIT_DELAYS)))
        self.delays_s: list[float] = (settings.impairments.delay_spread_s * UNIT_DELAYS).tolist()
        self._scale = float(np.mean(self._get_channel_model(0, 0).mean_power_gains)) ** -0.5

    def advance_angles(self, duration_s: float, rng: np.random.Generator) -> None:
        """Advance the random walk of the paths' angles by `duration_s`."""
        steps = rng.standard_normal(self._angles_rad.shape)
        self._angles_rad = self._angles_rad + self._wander_rad * duration_s**0.5 * steps

    def compute_gains(self, state: int, antenna: int = 0, tuned_hz: float | None = None) -> Complexes:
        """Return the gains in `state`, (transmitters, paths). Their sum over paths has unit mean power over
        transmitters.
        """
        time_index = 0 if self._settings.fading == "static" else self.round_index
        first_hz = self._settings.carrier_hz
        tuned_hz = tuned_hz or first_hz
        carrier_hz = first_hz + round((tuned_hz - first_hz) / CARRIER_GRID_HZ) * CARRIER_GRID_HZ
        gains = self._get_cached_gains(state, antenna, carrier_hz, self.placement, time_index, 0)
        for fault_index, scatterer in self._schedule.enumerate_active_faults(MovingScatterer):
            scattered_gains = self._get_cached_gains(
                state, antenna, carrier_hz, self.placement, time_index, 1 + fault_index
            )
            gains = (1 - scatterer.share) ** 0.5 * gains + scatterer.share**0.5 * scattered_gains
        rotated_gains = gains * np.exp(1j * self._angles_rad)
        gains = np.asarray(rotated_gains)
        for fade in self._schedule.get_active_faults(Fade):
            is_on_carrier = abs((fade.carrier_hz or tuned_hz) - tuned_hz) < CARRIER_GRID_HZ
            if fade.antenna == antenna and is_on_carrier and self._is_state_faded(fade, state):
                gains[fade.radio] *= 10 ** (fade.gain_db / 20)
        return gains

    def _is_state_faded(self, fade: Fade, state: int) -> bool:
        """Compare the masks that the mirrors actually take, so that a dead mirror cannot end a fade."""
        if fade.states is None:
            return True
        actual_mask, *faded_masks = self._settings.mirrors.apply_faults(np.array([state, *fade.states])).tolist()
        return actual_mask in faded_masks

    def _compute_path_gains(
        self, state: int, antenna: int, carrier_hz: float, placement: int, time_index: int, scatterer_index: int
    ) -> Complexes:
        # An orthogonal transform of independent channels gives independent paths, with the mirrors' correlations.
        path_count = len(UNIT_DELAYS)
        channel_models = [
            self._get_channel_model(placement, path_count * scatterer_index + path_index)
            for path_index in range(path_count)
        ]
        draws = np.hstack(
            [
                channel_model.compute_gains_at(np.array([state]), time_index, carrier_hz, antenna)
                for channel_model in channel_models
            ]
        )
        draws[:, 1:] /= (1 + self._settings.rician_factor) ** 0.5
        measured_gains = (self._settings.gains or {}).get(int(self._settings.mirrors.apply_faults(np.array(state))))
        if measured_gains and (antenna, carrier_hz, placement, scatterer_index) == (
            0,
            self._settings.room_carrier_hz,
            0,
            0,
        ):
            gains_db, angles_deg = np.transpose(measured_gains)
            draws[:, 0] = np.sqrt(channel_models[0].mean_power_gains * 10 ** (gains_db / 10)) * np.exp(
                1j * np.radians(angles_deg)
            )
        return np.asarray(self._scale * np.fft.ifft(draws))

    def _create_channel_model(self, placement: int, path_index: int) -> ChannelModel:
        return ChannelModel(
            self._settings, self._seed, placement, path_index, self._settings.impairments.delay_spread_s
        )
