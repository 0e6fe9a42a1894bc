"""Builds a survey's header, which specifies what to measure, from the user's request and the bench."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hil.bench.settings import MAX_MIRRORS, Bench
from hil.channel.survey import describe_states, validate_survey_size
from hil.errors import InputError
from hil.experiments.survey.benches import get_carriers_hz
from hil.experiments.survey.visits import PILOT_COUNT, REPEAT_COUNT
from hil.link import LinkInfo
from hil.results.surveys.netcdf import SurveyHeader
from hil.seeds import create_rng

DEFAULT_STATE_COUNT = 256
ALL_STATES = 2**MAX_MIRRORS
"""The sample size that includes every state."""
DEFAULT_AVERAGE = 4
"""By default, this many visits are averaged into each gain.

With many states there are fewer, so that one repeat has at most `DEFAULT_STATE_COUNT` visits.
"""
MAX_AVERAGE = 64
MAX_PILOT_SYMBOLS = 2**27
"""The limit for one sounding."""


@dataclass(frozen=True)
class SurveyRequest:
    """The user's options. None selects the default or, when a survey is resumed, the value in its file."""

    states: Sequence[int] | None = None
    sample_size: int | None = None
    carriers_hz: Sequence[float] | None = None
    average: int | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        if self.states is not None and self.sample_size is not None:
            raise InputError("give a list of states or the size of a sample, not both")
        for name, values in (("state", self.states), ("carrier", self.carriers_hz)):
            if values is not None and len(set(values)) < len(values):
                raise InputError(f"a {name} is listed twice")
        if self.average is not None and not 1 <= self.average <= MAX_AVERAGE:
            raise InputError(f"average: expected 1 to {MAX_AVERAGE} visits, not {self.average}")
        if self.seed is not None and not 0 <= self.seed < 2**31:
            raise InputError(f"seed: expected 0 to {2**31 - 1}, not {self.seed}")


def _sample_states(
    available_states: Sequence[int], mirror_count: int, size: int, rng: np.random.Generator
) -> tuple[int, ...]:
    """Return `size` of `available_states`, sorted.

    Up to half of them differ from a few base states in one mirror, which detects dead and shorted mirrors. The
    remainder are random.
    """
    shuffled = rng.permutation(np.asarray(available_states)).tolist()
    base_states = [0, 2**mirror_count - 1, *shuffled[:2]][: max(size // 2 // (mirror_count + 1), size > mirror_count)]
    toggled = [base_state ^ (1 << bit >> 1) for base_state in base_states for bit in range(mirror_count + 1)]
    return tuple(
        sorted(list(dict.fromkeys([state for state in toggled if state in available_states] + shuffled))[:size])
    )


def create_header(info: LinkInfo, benches: list[Bench], request: SurveyRequest) -> SurveyHeader:
    """Return the header of a new survey, given the open link's `info` and the bench's settings at each carrier."""
    seed, available_states = request.seed or 0, info.states
    if len(available_states) < 2:
        raise InputError("this bench has one state; give it `mirrors` to survey")
    if request.states is not None:
        validate_survey_size(len(request.states), 0)
        for state in request.states:
            if state not in available_states:
                raise InputError(f"the bench has no state {state}, only {describe_states(available_states)}")
        states = tuple(sorted(request.states))
    else:
        size = DEFAULT_STATE_COUNT if request.sample_size is None else max(request.sample_size, 0)
        states = _sample_states(available_states, info.mirror_count, size, create_rng(seed, "survey states"))
    if len(states) < 2:
        raise InputError("a survey requires two states or more")
    return SurveyHeader(
        states=states,
        carriers_hz=get_carriers_hz(benches),
        device_count=min(info.devices, info.transmitters),
        mirror_count=info.mirror_count,
        average=request.average or int(np.clip(DEFAULT_STATE_COUNT // len(states), 1, DEFAULT_AVERAGE)),
        seed=seed,
        level=info.level,
        bench=benches[0].model_dump(mode="json"),
        details=dict(info.details),
    )


def check_survey_size(header: SurveyHeader, placement_count: int) -> None:
    """Raise `InputError` if the survey's gains, or the pilot symbols of one sounding, exceed their limit."""
    gains_per_carrier = header.device_count * REPEAT_COUNT * len(header.states)
    validate_survey_size(len(header.states), placement_count * max(len(header.carriers_hz), 1) * gains_per_carrier)
    if gains_per_carrier * header.average * PILOT_COUNT > MAX_PILOT_SYMBOLS:
        raise InputError(
            f"a placement would need over {MAX_PILOT_SYMBOLS:,} pilot symbols; reduce the states or `average`"
        )
