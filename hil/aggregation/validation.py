"""Validates a user's scheme against the rules that make results comparable. Each error names the violated rule."""

import json
from dataclasses import replace
from typing import get_args

import numpy as np
from numpy.typing import ArrayLike

from hil.aggregation.wrapped_link import WrappedLink
from hil.arrays import Floats, Ints
from hil.errors import AirsumError
from hil.link import Beams, Burst, Cost, Kind, Link, Reception, Sounding, parts_of
from hil.results.files import to_json_value
from hil.schemes.base import Aggregate, Scheme
from hil.updates import Dense, Updates

POWER_TOLERANCE = 6.0
"""A burst of N symbols may have `1 + POWER_TOLERANCE / sqrt(N)` times its power budget.

The value is a design choice. It allows for the sampling error of the power of N random symbols.
"""


def aggregate_with_validation(
    scheme: Scheme, updates: Updates, weights: Floats, link: Link, rng: np.random.Generator
) -> Aggregate:
    """Call `scheme.aggregate` and validate its result. Built-in schemes skip most checks, which their tests cover."""
    if type(scheme).__module__.startswith("hil."):
        aggregate = scheme.aggregate(updates, weights, link, rng)
    else:
        aggregate = _validate_aggregate(scheme.aggregate(updates, weights, ValidatingLink(link), rng), updates.length)
    if not np.isfinite(aggregate.estimate).all():
        raise AirsumError("the scheme's estimate is not finite")
    return aggregate


def _validate_aggregate(aggregate: object, length: int) -> Aggregate:
    if not isinstance(aggregate, Aggregate):
        raise AirsumError(f"the scheme returned {type(aggregate).__name__}, not a hil.schemes.base.Aggregate")
    estimate = np.asarray(aggregate.estimate)
    if estimate.shape != (length,) or estimate.dtype.kind not in "fiu":
        raise AirsumError(f"the scheme returned {estimate.dtype} {estimate.shape}, not {length} real values")
    if not isinstance(aggregate.cost, Cost):
        raise AirsumError("the scheme's cost must be a hil.link.Cost: the sum of its soundings' and receptions' costs")
    for name, value in (*aggregate.metrics.items(), *aggregate.snapshot.items()):
        try:
            json.dumps(to_json_value(value))
        except TypeError:
            raise AirsumError(f"the scheme's {name} cannot be stored; use real numbers, strings or lists") from None
    return replace(aggregate, estimate=estimate)


class ValidatingLink(WrappedLink):
    """Rejects bursts that no radio could transmit, which the symbol bench would simulate with optimistic results."""

    def sound(self, states: Ints, repeats: int) -> Sounding:
        return self._link.sound(self._validate_states(states), repeats)

    def send(self, burst: Burst) -> Reception:
        if burst.kind not in get_args(Kind):
            raise AirsumError(f"a burst's kind is one of {', '.join(get_args(Kind))}, not {burst.kind!r:.40}")
        if not hasattr(burst.payload, "senders"):
            raise AirsumError("a burst's payload needs senders; wrap the rows in hil.updates.Dense(rows, senders)")
        if burst.kind in ("real", "iq") and isinstance(burst.payload, Dense) and np.iscomplexobj(burst.payload.rows):
            raise AirsumError(f"a burst of the kind {burst.kind} takes real rows; send complex ones as digital")
        states = self._validate_states(burst.states)
        shape = (len(burst.payload.senders), len(states) * self.info.subcarriers)
        precoders = _validate_factors(burst.precoders, shape, "precoders, (senders, phases),")
        combiner = (
            None if burst.combiner is None else _validate_factors(burst.combiner, shape[1:], "combiner, (phases,),")
        )
        burst = replace(burst, states=states, precoders=precoders, combiner=combiner)
        self._validate_power(burst)
        if burst.beams is not None:
            self._validate_beams(burst, burst.beams)
        return self._link.send(burst)

    def _validate_states(self, states: ArrayLike) -> Ints:
        masks = np.asarray(states)
        if masks.ndim != 1 or masks.dtype.kind not in "iu":
            raise AirsumError(f"states must be a list of masks, such as [0]; found {masks.tolist()!r:.60}")
        info = self.info
        for state, mask, carrier, antenna in zip(masks, *np.array(parts_of(masks.astype(int))).tolist(), strict=True):
            if mask not in info.states or carrier >= info.carriers or not 0 <= antenna < info.gains_per_state:
                raise AirsumError(f"the bench has no state {state}; link.info.states lists those that it has")
        return masks

    def _validate_beams(self, burst: Burst, beams: Beams) -> None:
        states, second_beam_indices = burst.states, beams.second
        if burst.kind not in ("real", "iq") or burst.combiner is None:
            raise AirsumError("a burst with beams must be of the kind real or iq, and have a combiner")
        weights = _validate_factors(beams.weights, (len(states), self.info.antennas), "beams, (beams, antennas),")
        if not np.allclose(np.linalg.norm(weights, axis=1), 1):
            raise AirsumError("every beam must have unit norm; put its magnitude into the combiner")
        if len(second_beam_indices) and self.info.beams_per_phase < 2:
            raise AirsumError("this bench supports one beam per phase; see link.info.beams_per_phase")
        is_paired = (np.diff(second_beam_indices, prepend=-1, append=len(states) + 1) > 1).all()
        if not is_paired or (states[second_beam_indices] != states[second_beam_indices - 1]).any():
            raise AirsumError("a second beam must follow a first one in the same state")
        first_beams = weights[second_beam_indices - 1]
        second_beams = weights[second_beam_indices]
        overlaps = np.vecdot(second_beams, first_beams)
        if not np.allclose(overlaps, 0, atol=1e-6):
            raise AirsumError("the two beams of a phase must be orthogonal")

    def _validate_power(self, burst: Burst) -> None:
        payload = burst.payload
        powers = (np.abs(burst.precoders) ** 2).sum(axis=1) * payload.mean_squares()
        budgets = self.info.max_power[payload.senders]
        within_budget_mask = powers <= budgets * (1 + POWER_TOLERANCE / np.sqrt(payload.length))
        if not within_budget_mask.all():
            row = within_budget_mask.argmin()
            raise AirsumError(
                f"the scheme would have device {payload.senders[row]} send with power {powers[row]:.3g}, but its "
                f"max_power is {budgets[row]:.3g}; lower its precoders, or scale the rows with hil.updates.standardize"
            )


def _validate_factors(raw_factors: ArrayLike, shape: tuple[int, ...], name: str) -> np.ndarray:
    factors = np.asarray(raw_factors, dtype=complex)
    if factors.shape != shape:
        raise AirsumError(f"a burst's {name} must have the shape {shape}, not {factors.shape}")
    return factors
