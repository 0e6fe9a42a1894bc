"""Fault models, listed under `faults:` in a bench file or injected from Python with `plant`."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, field_validator, model_validator

from hil.errors import InputError
from hil.radios.streams import BLOCK_SAMPLES
from hil.settings import Settings, Source, parse_settings, suggest_name
from sim_backend.waveform.clocks import AnyClock


def _validate_radio_name(name: Any) -> Any:
    if name != "receiver" and not str(name).isdecimal():
        raise ValueError(f"expected a transmitter's number, counted from 0, or receiver; found {name!r:.60}")
    return name


RadioName = Annotated[int | Literal["receiver"], BeforeValidator(_validate_radio_name)]

MAX_SAMPLES = 10**9


class Fault(Settings):
    at_s: float = Field(0.0, ge=0)
    """Air time since the start of `round`; without one, since the bench was opened or the fault was injected."""
    round: int | None = Field(None, ge=1)
    every_s: float | None = Field(None, ge=1e-3)
    """The period at which the fault repeats. By default it occurs once."""


class PersistentFault(Fault):
    duration_s: float | None = Field(None, gt=0)
    """The time from the fault's start to its end. None makes the fault permanent."""

    @model_validator(mode="after")
    def _validate_period(self) -> Self:
        if self.every_s is not None and (self.duration_s is None or self.duration_s >= self.every_s):
            raise ValueError("a fault that repeats needs a duration_s shorter than its every_s")
        return self


class Slip(Fault):
    """Delays the stream of transmitter `radio` by `samples`, or advances it if negative. No status bit is set."""

    kind: Literal["slip"] = "slip"
    radio: NonNegativeInt
    samples: int = Field(BLOCK_SAMPLES, ge=-MAX_SAMPLES, le=MAX_SAMPLES)


class Underflow(Fault):
    """Transmitter `radio` sends `samples` zeros, which delay its stream, and sets its status bit."""

    kind: Literal["underflow"] = "underflow"
    radio: NonNegativeInt
    samples: int = Field(BLOCK_SAMPLES, ge=1, le=MAX_SAMPLES)


class Overflow(Fault):
    """The receiver drops `samples` samples, and sets its status bit if `flagged`."""

    kind: Literal["overflow"] = "overflow"
    samples: int = Field(BLOCK_SAMPLES, ge=1, le=MAX_SAMPLES)
    flagged: bool = True


class CarrierJump(Fault):
    """The carrier of `radio` steps by `angle_deg`. `offset_hz` detunes its crystal, and so its sample clock too."""

    kind: Literal["carrier_jump"] = "carrier_jump"
    radio: RadioName
    angle_deg: float = 90.0
    offset_hz: float = Field(0.0, ge=-1e5, le=1e5)


class BoardReset(Fault):
    """Every mirror turns off until the next command. If `announced`, that command reports the reset."""

    kind: Literal["board_reset"] = "board_reset"
    announced: bool = True


class Clipping(PersistentFault):
    """The receiver's gain increases by `gain_db`."""

    kind: Literal["clipping"] = "clipping"
    gain_db: float = Field(30.0, gt=0, le=100)


class Interferer(PersistentFault):
    """White noise, or a tone at `offset_hz` from the carrier. `power_db` is relative to a device at `max_power`."""

    kind: Literal["interferer"] = "interferer"
    duration_s: float | None = Field(1e-3, gt=0)
    power_db: float = Field(0.0, le=100)
    offset_hz: float | None = None
    carrier_hz: PositiveFloat | None = None
    """The only carrier that it affects. By default white noise is on every carrier, and a tone is near the first."""
    bandwidth_hz: float | None = Field(None, ge=1e3)
    """If given, it is noise of this bandwidth around the tone's frequency. `power_db` is then the received power."""


class DeadAntenna(PersistentFault):
    """The antenna gain of `radio` is zero. Its stream continues."""

    kind: Literal["dead_antenna", "missing_device"] = "dead_antenna"
    radio: RadioName


class GainStep(PersistentFault):
    """The antenna gain of `radio` changes by `gain_db` and `angle_deg`, equally in every mirror state."""

    kind: Literal["gain_step"] = "gain_step"
    radio: RadioName
    gain_db: float = Field(-6.0, le=100)
    angle_deg: float = 0.0


class Fade(PersistentFault):
    """The gain from transmitter `radio` to `antenna` changes by `gain_db`, at `carrier_hz` or on all carriers."""

    kind: Literal["fade"] = "fade"
    radio: NonNegativeInt
    gain_db: float = Field(-25.0, le=0)
    antenna: int = Field(0, ge=0, le=1)
    carrier_hz: PositiveFloat | None = None
    states: tuple[NonNegativeInt, ...] | None = Field(None, min_length=1, exclude_if=lambda states: states is None)
    """The only mirror masks in which it applies. By default it applies in all."""


class MovingScatterer(PersistentFault):
    """In every channel gain, independent scattering replaces the fraction `share` of the power."""

    kind: Literal["passer_by"] = "passer_by"
    share: float = Field(0.25, gt=0, le=1)


class NoisyOscillator(PersistentFault):
    """The oscillator of `radio` has the noise coefficients of `clock`."""

    kind: Literal["poor_clock"] = "poor_clock"
    radio: RadioName
    clock: AnyClock = "stock_bad"


class SlowLink(PersistentFault):
    """The USB link of `radio` carries only the fraction `share` of the sample rate."""

    kind: Literal["slow_link"] = "slow_link"
    radio: RadioName
    share: float = Field(0.5, ge=0.01, lt=1)


class Unplug(PersistentFault):
    """`radio` is disconnected from its power supply and its link."""

    kind: Literal["unplug"] = "unplug"
    radio: RadioName


class WrongState(PersistentFault):
    """The mirrors in the mask `flipped` take the inverse of their commanded state."""

    kind: Literal["wrong_state"] = "wrong_state"
    flipped: int = Field(1, ge=1)


class StuckMirrors(PersistentFault):
    """The board responds, but no mirror switches."""

    kind: Literal["stuck_mirrors"] = "stuck_mirrors"


class DeadBoard(PersistentFault):
    """The board does not respond, and no mirror switches."""

    kind: Literal["dead_board"] = "dead_board"


class DeadMirror(PersistentFault):
    """The mirror with index `mirror` stays off."""

    kind: Literal["dead_mirror"] = "dead_mirror"
    mirror: NonNegativeInt


class ShortedMirrors(PersistentFault):
    """Both of `mirrors` turn on when either is commanded on."""

    kind: Literal["shorted_mirrors"] = "shorted_mirrors"
    mirrors: tuple[NonNegativeInt, NonNegativeInt]


InstantFault = Slip | Underflow | Overflow | CarrierJump | BoardReset
PersistentRadioFault = (
    Clipping | Interferer | DeadAntenna | GainStep | Fade | MovingScatterer | NoisyOscillator | SlowLink | Unplug
)
MirrorFault = WrongState | StuckMirrors | DeadBoard | DeadMirror | ShortedMirrors

FAULT_KINDS = [
    kind
    for model in get_args(InstantFault | PersistentRadioFault | MirrorFault)
    for kind in get_args(model.__annotations__["kind"])
]


def _validate_kind(raw_fault: Any) -> Any:
    kind = raw_fault.get("kind") if isinstance(raw_fault, dict) else getattr(raw_fault, "kind", None)
    if kind is None:
        raise ValueError(f"a fault needs a kind, as in {{kind: slip, radio: 0}}; choose from {', '.join(FAULT_KINDS)}")
    if kind not in FAULT_KINDS:
        raise ValueError(f"unknown kind of fault {kind!s:.60}; {suggest_name(str(kind), FAULT_KINDS)}")
    return raw_fault


AnyFault = Annotated[
    InstantFault | PersistentRadioFault | MirrorFault, Field(discriminator="kind"), BeforeValidator(_validate_kind)
]


class FaultList(Settings):
    faults: tuple[AnyFault, ...] = Field((), max_length=1000)

    @field_validator("faults", mode="before")
    @classmethod
    def _normalize_faults(cls, raw_faults: Any) -> Any:
        return () if raw_faults is None else (raw_faults,) if isinstance(raw_faults, dict | str) else raw_faults


def parse_fault(raw_fault: Mapping[str, Any]) -> Fault:
    """Validate `raw_fault` as one entry of `faults`, and return its model."""
    try:
        return parse_settings(FaultList, {"faults": [dict(raw_fault)]}, Source.from_python()).faults[0]
    except InputError as error:
        raise InputError(re.sub(r"^settings: faults\.0(\.|: )", "", str(error))) from None


def validate_fault_targets(fault: Fault, transmitter_count: int, mirror_count: int, antenna_count: int = 1) -> None:
    """Raise `InputError` if `fault` refers to a radio, an antenna or a mirror that the bench does not have."""
    if isinstance(fault, Fade) and fault.antenna >= antenna_count:
        raise InputError(
            f"there is no antenna {fault.antenna}; antennas is {antenna_count}, and they are numbered from 0"
        )
    if isinstance(fault, Fade) and fault.states and max(fault.states) >= 2**mirror_count:
        raise InputError(
            f"there is no mirror state {max(fault.states)}; mirrors.count is {mirror_count}, "
            f"so states are 0 to {2**mirror_count - 1}"
        )
    radio = getattr(fault, "radio", "receiver")
    if radio != "receiver" and int(radio) >= transmitter_count:
        raise InputError(f"there is no transmitter {radio}; they are numbered 0 to {transmitter_count - 1}")
    match fault:
        case DeadMirror():
            max_mirror_index = fault.mirror
        case ShortedMirrors():
            max_mirror_index = max(fault.mirrors)
        case WrongState():
            max_mirror_index = fault.flipped.bit_length() - 1
        case StuckMirrors() | DeadBoard() | BoardReset():
            max_mirror_index = 0
        case _:
            return
    if max_mirror_index >= mirror_count:
        raise InputError(
            f"there is no mirror {max_mirror_index}; mirrors.count is {mirror_count}, and they are numbered from 0"
        )
