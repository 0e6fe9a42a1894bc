"""The frequency response of a channel with subcarriers, as coefficients of `LinkInfo.subcarrier_basis`."""

from functools import lru_cache

import numpy as np

from hil.arrays import Complexes, Floats, Ints
from hil.link import parts_of
from sim_backend.channel.correlation import compute_carrier_weights
from sim_backend.channel.custom import CustomChannelModel
from sim_backend.channel.model import ChannelModel

PILOT_TRUNCATION_POWER = 1e-6
EXACT_TRUNCATION_POWER = 1e-16
"""A basis omits the components below this fraction of the total power, with pilots and with known gains."""


class SubcarrierChannel:
    """Evaluates a channel model on subcarriers that evenly divide `bandwidth_hz` around the carrier."""

    def __init__(
        self,
        model: ChannelModel | CustomChannelModel,
        subcarrier_count: int,
        bandwidth_hz: float,
        truncation_power: float,
    ) -> None:
        self._model = model
        self._offsets_hz: Floats = (np.arange(subcarrier_count) / subcarrier_count - 0.5) * bandwidth_hz
        self.basis: Complexes
        """(coefficients, subcarriers). A custom channel has no known delay profile, so its basis is the identity."""
        if isinstance(model, CustomChannelModel):
            self.basis = np.eye(subcarrier_count, dtype=complex)
        else:
            self.basis, self._coefficients_by_path = _compute_basis(
                subcarrier_count, bandwidth_hz, model.delay_spread_s, truncation_power
            )

    def compute_gains(self, states: Ints, round_index: int, time_s: float = 0.0) -> Complexes:
        """Return the coefficient that the antenna field of each of `states` indexes: (devices, states)."""
        masks, _, coefficient_indices = parts_of(states)
        unique_masks, mask_indices = np.unique(masks, return_inverse=True)
        if isinstance(self._model, CustomChannelModel):
            coefficients = self._model.compute_spectra(unique_masks, time_s, self._offsets_hz)
        else:
            path_gains = self._model.compute_path_gains(unique_masks, round_index, time_s)
            coefficients = path_gains @ self._coefficients_by_path
        return coefficients[:, mask_indices, coefficient_indices]


@lru_cache(maxsize=4)
def _compute_basis(
    subcarrier_count: int, bandwidth_hz: float, delay_spread_s: float, truncation_power: float
) -> tuple[Complexes, Complexes]:
    """Return the basis, and the matrix from `ChannelModel.compute_path_gains` to its coefficients."""
    offsets_hz = (np.arange(subcarrier_count) / subcarrier_count - 0.5) * bandwidth_hz
    scattered_responses = [compute_carrier_weights(offset_hz, delay_spread_s) for offset_hz in offsets_hz]
    responses = np.vstack([np.transpose(scattered_responses), np.ones(subcarrier_count)])
    _, singular_values, components = np.linalg.svd(responses, full_matrices=False)
    components = components[singular_values**2 > truncation_power * subcarrier_count]
    # The rotation makes each coefficient resemble the gain of one tone of a comb, so that all have similar powers.
    coefficient_count = len(components)
    comb = (np.arange(coefficient_count) * 2 + 1) * subcarrier_count // (2 * coefficient_count)
    left, _, right = np.linalg.svd(components[:, comb].conj().T)
    orthonormal_basis = left @ right @ components
    scale = np.sqrt(subcarrier_count / coefficient_count)
    return orthonormal_basis * scale, responses @ orthonormal_basis.conj().T / scale
