"""The optimal lengths of pilots and state searches for a plan.

Air time is in symbols, and a horizon is the number of rounds that use a result. The constants are heuristics.
"""

import math
from dataclasses import dataclass

import numpy as np

from hil.schemes.csi.source import CsiRequest
from hil.schemes.planning.transceiver_plan import TransceiverPlan

MAX_SHORTFALL = 10.0
"""The upper bound on a device's intended weight over its target weight, which scales its benefit from pilots."""
SURVEY_SNR = 4.0
"""States are distinguishable once the lowest gain that meets a device's weight has this linear SNR."""
SEARCH_GAIN = 0.2
"""Doubling the candidate states lowers the error by about this fraction, over the square root of the device count."""
SEARCH_FRACTION_RANGE = (0.01, 0.15)
"""The minimum and maximum fraction of the air time for a search. The minimum is too small to affect any result."""
MAX_SOUNDING_SYMBOLS = 2**23
"""The maximum number of symbols in a sounding, which bounds its memory."""
MAX_SOUNDING_DOPPLER_PERIODS = 0.1
"""The maximum duration of a sounding times the Doppler shift. Its middle then correlates with its end at 0.975."""
MAX_SEARCH_FACTOR = 3
"""A search may be this many times longer, since its states are sounded again. That correlation is then 0.79."""


@dataclass(frozen=True)
class PilotBudget:
    """The trade-off between the air time of pilots and the error of a plan."""

    payload_symbol_count: float
    """The payload symbols of one round."""
    symbols_per_value: float
    """The symbols that a round uses for each value."""
    symbols_per_repeat: float
    """The symbols of one pilot repeat, for all devices in all selected states."""
    csi_loss: float
    """The cost of estimation errors after one pilot repeat, as a fraction of the air time. It falls as 1 / repeats."""
    stale_loss: float
    """The same cost for gains that have decorrelated by one half."""
    search_fraction: float
    """The fraction of the air time that a search may use."""
    survey_repeat_count: float
    """The pilot repeats that each candidate of a search needs."""
    coherent_symbol_count: float = math.inf
    """The length of the longest sounding that does not age significantly while it is sent."""

    @classmethod
    def from_plan(
        cls, request: CsiRequest, plan: TransceiverPlan, state_count: int, repeat_count: float
    ) -> PilotBudget:
        """Create the budget for a `plan` from `repeat_count` pilot repeats in each of `state_count` states."""
        weights, compute_error_cost, error = (
            request.context.weights,
            request.objective.compute_error_cost,
            request.compute_error(plan),
        )
        # A poor estimate also misallocates power, which costs a device in proportion to its weight shortfall.
        shortfall = weights / np.clip(plan.target_weights, weights / MAX_SHORTFALL, weights)
        # The error variance of the effective weights at full power, after one pilot repeat.
        info = request.context.info
        combiner_power = np.vdot(plan.combiner, plan.combiner).real / info.subcarriers**2
        weight_variance = combiner_power * (request.context.max_power @ plan.gain_variance) * repeat_count
        return cls(
            payload_symbol_count=request.length * plan.symbols_per_value,
            symbols_per_value=plan.symbols_per_value,
            symbols_per_repeat=len(weights) * state_count * info.pilot_slots_per_state,
            csi_loss=compute_error_cost(float(plan.compute_csi_errors() @ shortfall), error) * repeat_count,
            stale_loss=compute_error_cost(float(weights @ weights), error),
            search_fraction=min(
                SEARCH_FRACTION_RANGE[0] + compute_error_cost(error, error) * SEARCH_GAIN / len(weights) ** 0.5,
                SEARCH_FRACTION_RANGE[1],
            ),
            survey_repeat_count=float(SURVEY_SNR * weight_variance / (weights @ weights)),
            coherent_symbol_count=MAX_SOUNDING_DOPPLER_PERIODS * info.symbol_rate_hz / info.doppler_hz
            if info.doppler_hz
            else math.inf,
        )

    def compute_repeat_count(self, horizon: float) -> float:
        """Return the n that minimizes `n symbols_per_repeat / (horizon payload_symbol_count) + csi_loss / n`.

        The optimum is unbounded for a device far below the noise, so one round's pilots are limited to its payload
        length.
        """
        single_round_symbols = min(
            math.sqrt(self.csi_loss * self.symbols_per_repeat * self.payload_symbol_count), self.payload_symbol_count
        )
        max_symbols = min(self.coherent_symbol_count, MAX_SOUNDING_SYMBOLS)
        return min(single_round_symbols * math.sqrt(horizon), max_symbols) / self.symbols_per_repeat

    def compute_lifetime(self, drift: float, min_repeat_count: int) -> float:
        """Return the number of rounds for which to use a sounding, if gains decorrelate by `(drift rounds)^2`.

        It is the h that minimizes `2 pilot_fraction / sqrt(h) + 2 stale_loss (drift h)^2 / 3`, where `pilot_fraction`
        is the fraction of the air time that pilots would use if they served only one round.
        """
        if not drift:
            return math.inf
        pilot_fraction = (
            max(self.compute_repeat_count(1), min_repeat_count) * self.symbols_per_repeat / self.payload_symbol_count
        )
        return float(min((0.75 * pilot_fraction / (self.stale_loss * drift**2)) ** 0.4, 1 / drift))

    def compute_search_symbols(self, horizon: float) -> float:
        """Return the number of symbols for a search whose result serves `horizon` rounds."""
        max_symbols = min(MAX_SEARCH_FACTOR * self.coherent_symbol_count, MAX_SOUNDING_SYMBOLS)
        return min(self.search_fraction * horizon * self.payload_symbol_count, max_symbols)
