"""The mirror paper's benchmark 1: devices in a fade do not transmit, and the others invert their channels.

On a bench with subcarriers, it is broadband analog aggregation.
"""

from copy import deepcopy
from functools import partial
from typing import Literal

import numpy as np
from pydantic import NonNegativeFloat

from hil.arrays import Complexes, Floats, Ints, Numbers
from hil.link import LinkInfo, State
from hil.schemes.analog import AnalogScheme, AnalogSettings
from hil.schemes.base import Aggregate
from hil.schemes.planning.broadband_inversion import AUTO_THRESHOLDS, BroadbandInversion
from hil.schemes.planning.objectives import Objective
from hil.schemes.planning.subcarrier_plan import SubcarrierPlanner
from hil.schemes.planning.transceiver_planner import TransceiverPlanner
from hil.schemes.uplink.interface import Uplink
from hil.schemes.uplink.state_selection import StateChoice
from hil.serialization import from_stored, to_stored


class TruncatedInversionSettings(AnalogSettings):
    states: StateChoice = "random"
    """The paper's benchmark does not choose its mirror state."""
    threshold: NonNegativeFloat | Literal["auto"] = "auto"
    """A device transmits if its power gain is at least this fraction of the mean over the devices.

    With subcarriers, it applies to each subcarrier, as a fraction of the device's own mean over the rounds.
    """


class TruncatedInversion(AnalogScheme):
    settings_model = TruncatedInversionSettings
    settings: TruncatedInversionSettings
    supports_subcarriers = True

    def __init__(self, settings: TruncatedInversionSettings) -> None:
        super().__init__(settings)
        self._inversion: BroadbandInversion | None = None
        self._subcarrier_planner: SubcarrierPlanner | None = None
        """Both exist only on a bench with subcarriers."""

    @property
    def _thresholds(self) -> tuple[float, ...]:
        return AUTO_THRESHOLDS if self.settings.threshold == "auto" else (self.settings.threshold,)

    def phases(self, info: LinkInfo) -> int:
        return 1

    def diversity(self, info: LinkInfo) -> tuple[int, int]:
        return info.pilot_slots_per_state, 1

    def create_subcarrier_planner(self, objective: Objective, info: LinkInfo) -> TransceiverPlanner:
        self._inversion = self._inversion or BroadbandInversion.create_empty(info.devices, len(self._thresholds))
        precode = partial(self._inversion.precode, thresholds=self._thresholds)
        settings = self.settings
        self._subcarrier_planner = SubcarrierPlanner(self, precode, objective, settings.packing, settings.tolerance_db)
        return self._subcarrier_planner

    def estimate_mean(self, uplink: Uplink, weights: Floats, rng: np.random.Generator) -> Aggregate:
        aggregate = super().estimate_mean(uplink, weights, rng)
        planner, basis = self._subcarrier_planner, uplink.info.subcarrier_basis
        if self._inversion and planner and planner.latest_plan and basis is not None:
            self._inversion.record_round(uplink.senders, planner.latest_plan.gains @ basis, self._thresholds)
            planner.invalidate_plan()
        return aggregate

    def state(self) -> State:
        return super().state() | ({"inversion": deepcopy(to_stored(self._inversion))} if self._inversion else {})

    def restore(self, state: State) -> None:
        super().restore(state)
        if "inversion" in state:
            self._inversion = from_stored(BroadbandInversion, deepcopy(state["inversion"]))

    def choose(self, gains: Complexes, max_power: Floats, noise_power: float, weights: Floats, phases: int) -> Ints:
        combiners, target_weights = self.invert_channels(gains, max_power, noise_power, weights)
        errors = ((target_weights - weights[:, None]) ** 2).sum(axis=0) + noise_power * combiners**2
        return np.array([errors.argmin()])

    def precode(
        self, gains: Complexes, max_power: Floats, noise_power: float, weights: Floats
    ) -> tuple[Complexes, Complexes, Floats]:
        combiner, target_weights = self.invert_channels(gains, max_power, noise_power, weights)
        precoders = np.divide(target_weights, gains * combiner, out=np.zeros_like(gains), where=target_weights > 0)
        return precoders, combiner + 0j, target_weights[:, 0]

    def invert_channels(
        self, gains: Complexes, max_power: Floats, noise_power: float, weights: Floats
    ) -> tuple[Floats, Floats]:
        """Return the smallest feasible combiner, (states,), and the target weights, (devices, states).

        The weights of the selected devices are scaled so that they add up to the sum of `weights`.
        """
        power_gains = np.abs(gains) ** 2
        if self.settings.threshold == "auto":
            selected_mask = _select_devices(power_gains * max_power[:, None], noise_power, weights)
        else:  # The strongest device always passes, so that there is a mean to estimate.
            selected_mask = power_gains >= np.minimum(
                self.settings.threshold * power_gains.mean(axis=0), power_gains.max(axis=0)
            )
        selected_mask &= power_gains > 0
        target_weights = weights[:, None] * selected_mask
        np.divide(target_weights * weights.sum(), target_weights.sum(axis=0), out=target_weights, where=selected_mask)
        required_combiners = np.divide(
            target_weights,
            np.sqrt(power_gains * max_power[:, None]),
            out=np.zeros_like(target_weights),
            where=selected_mask,
        )
        return required_combiners.max(axis=0), target_weights


def _select_devices(max_received_powers: Floats, noise_power: float, weights: Floats) -> Numbers:
    """Return the mask of the devices that minimizes the MSE in each state: (devices, states).

    `max_received_powers` are the received powers at full transmit power, (devices, states). The weakest selected device
    determines the noise, so each candidate set consists of all devices above some strength.
    """
    strength = max_received_powers / weights[:, None] ** 2
    order = np.argsort(-strength, axis=0)
    sorted_strengths = np.take_along_axis(strength, order, axis=0)
    scale, cumulative_squares = weights.sum() / weights[order].cumsum(axis=0), (weights[order] ** 2).cumsum(axis=0)
    noise = np.divide(
        noise_power * scale**2, sorted_strengths, out=np.full_like(sorted_strengths, np.inf), where=sorted_strengths > 0
    )
    errors = cumulative_squares * (scale - 1) ** 2 + (cumulative_squares[-1] - cumulative_squares) + noise
    return np.asarray(strength >= np.take_along_axis(sorted_strengths, errors.argmin(axis=0)[None], axis=0))
