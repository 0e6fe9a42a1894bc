"""The interface between schemes and benches. In mirror state s, a link gives `y = sum_k h[k, s] x[k] + noise`.

Powers are linear, and a noise power counts I and Q together. A *symbol* is one complex channel use.

A state is a mirror mask, which implies the first carrier and the first antenna. `state_of` encodes the others.

Attributes:
    Level: The label of results. `bench` means physical radios, and any other string names a simulator.
    Kind: How a payload becomes symbols. `real` sends real rows, one value a symbol, on the real axis. `iq` sends real
        rows, two values a symbol, each divided by sqrt(2) so that a symbol has a value's power; the noise variance of a
        value is twice that of `real`. The link packs and unpacks both, and may spread them. `digital` sends complex
        rows unmodified, one value a symbol. `energy` is like `digital`, but only the received magnitudes matter, so the
        link needs no phase lock.
    Metrics: JSON values by name: numbers, text, or lists with one entry for each device.
    State: Checkpoint data: JSON values and NumPy arrays, in any nesting of dicts and lists.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np

from hil.arrays import Complexes, Floats, Ints, Numbers
from hil.errors import BenchError, InputError
from hil.serialization import stored_keys
from hil.updates import Payload

Level = str

Kind = Literal["real", "iq", "digital", "energy"]

Metrics = dict[str, Any]

State = dict[str, Any]


_CARRIER_BIT, _ANTENNA_BIT = 32, 40


def state_of(masks: Ints | int, carriers: Ints | int = 0, antennas: Ints | int = 0) -> Ints:
    """Return the states that encode `masks`, `carriers` and `antennas`, which broadcast against each other.

    A carrier is an index into `LinkInfo.carriers_hz`, and an antenna is an index too.
    """
    carrier_bits = np.left_shift(carriers, _CARRIER_BIT)
    antenna_bits = np.left_shift(antennas, _ANTENNA_BIT)
    packed_states = masks | carrier_bits | antenna_bits
    return np.asarray(packed_states)


def parts_of(states: Ints) -> tuple[Ints, Ints, Ints]:
    """Invert `state_of`: return the masks, carrier indices and antenna indices of `states`."""
    upper_bits, masks = np.divmod(states, np.int64(1 << _CARRIER_BIT))
    antennas, carriers = np.divmod(upper_bits, 1 << _ANTENNA_BIT - _CARRIER_BIT)
    return masks, carriers, antennas


@stored_keys(
    payload_uses="payload_uses",
    channel_uses="channel_uses",
    air_time_s="air_time_s",
    energy="energy",
    resends="resends",
)
@dataclass(frozen=True)
class Cost:
    """The resources that a use of the uplink consumed.

    Attributes:
        payload_uses: Symbol slots that carried payload, resends included. One per model value makes one of the paper's
            time units.
        channel_uses: All symbol slots: payload, pilots and guards.
        air_time_s: The duration for which the uplink was in use.
        energy: Transmitted by all devices, in the unit of `max_power` times seconds.
        resends: The number of retransmissions.
    """

    payload_uses: float = 0.0
    channel_uses: float = 0.0
    air_time_s: float = 0.0
    energy: float = 0.0
    resends: int = 0

    def __add__(self, other: Cost) -> Cost:
        return Cost(
            self.payload_uses + other.payload_uses,
            self.channel_uses + other.channel_uses,
            self.air_time_s + other.air_time_s,
            self.energy + other.energy,
            self.resends + other.resends,
        )


class LinkDownError(BenchError):
    """A sounding or a burst failed temporarily, for the reason in `message`. A later call of the link may succeed.

    Attributes:
        cost: The cost of the failed call.
    """

    def __init__(self, message: str, cost: Cost | None = None) -> None:
        super().__init__(message)
        self.cost = cost or Cost()


class TransmitterLostError(LinkDownError):
    """The link has excluded a transmitter. Soundings list its devices in `lost` until it is reacquired."""


@dataclass(frozen=True)
class LinkInfo:
    """The constant properties and capabilities of a link.

    Attributes:
        level: The label of the results. `bench` means physical radios, and any other string names a simulator.
        max_power: Each device's budget for `sum_n |precoder_n|^2`: (devices,).
        mirror_count: The number of mirrors, and so of bits in a mask.
        symbol_rate_hz: The number of symbols per second.
        transmitters: The number of transmitters. Device k sends on transmitter `k % transmitters`. Devices that share
            one are time-multiplexed, in *turns*.
        details: JSON values that are stored with the results, such as serial numbers.
        known_states: The mirror masks that the bench supports, or None if it supports all.
        holds_gains: Whether the link itself stabilizes the angle of each sounded gain, and its magnitude against slow
            drift.
        power_in_watts: Whether `max_power` is in watts, and so energy in joules.
        symbol_level: Whether the link only evaluates the channel equation, so that it has no samples and no time base.
        antennas: The number of receive antennas.
        beams_per_phase: Two if the link can send the line code of `Beams`.
        carriers_hz: The carriers that a state may use. It is empty if the bench lists none.
        retune_s: The approximate air time of one change of carrier.
        selective_pilots: Whether the link has `SelectivePilots`, so that a sounding costs less for fewer devices.
        fleet: On a remote bench, the `hil.remote.fleet.Fleet` whose devices hold the updates.
        subcarrier_basis: (coefficients, subcarriers), or None if the link has one subcarrier. A gain is then a
            coefficient, and `coefficients @ subcarrier_basis` are the gains of the subcarriers. A sounding addresses
            coefficient `i` as antenna `i` of a state. A burst has one state, the phase axis of its precoders and its
            combiner indexes the subcarriers, and that of its reception's gains indexes the coefficients. The
            subcarriers share `max_power`, and each has `1 / subcarriers` of the noise power.
        doppler_hz: The maximum Doppler shift, or zero if it is unknown.
        average_power: Each device's budget for its mean power over the rounds, (devices,), or None if `max_power` holds
            in each burst. The round loop then adds the power that a device has saved to its `max_power`.
        read_temperatures_c: As in `Rig`. It neither blocks nor raises. None if the bench has no temperature sensors.
    """

    level: Level
    max_power: Floats
    mirror_count: int
    symbol_rate_hz: float
    transmitters: int
    details: Mapping[str, Any] = field(default_factory=dict)
    known_states: Sequence[int] | None = None
    holds_gains: bool = False
    power_in_watts: bool = False
    symbol_level: bool = False
    antennas: int = 1
    beams_per_phase: int = 1
    carriers_hz: Sequence[float] = ()
    retune_s: float = 0.0
    selective_pilots: bool = False
    fleet: Any = field(default=None, compare=False, repr=False)
    subcarrier_basis: Complexes | None = None
    doppler_hz: float = 0.0
    average_power: Floats | None = None

    @property
    def subcarriers(self) -> int:
        """The number of subcarriers. Radios equalize their band, and report one."""
        return 1 if self.subcarrier_basis is None else self.subcarrier_basis.shape[1]

    @property
    def gains_per_state(self) -> int:
        """The number of gains that a device has in one state on one carrier: antennas, or subcarrier coefficients."""
        return self.antennas if self.subcarrier_basis is None else len(self.subcarrier_basis)

    @property
    def pilot_slots_per_state(self) -> int:
        """The pilot transmissions that sound one state. Antennas share one, and subcarrier coefficients do not."""
        return 1 if self.subcarrier_basis is None else len(self.subcarrier_basis)

    read_temperatures_c: Callable[[], list[float | None]] | None = field(default=None, compare=False)

    @property
    def carriers(self) -> int:
        """The number of carriers."""
        return max(len(self.carriers_hz), 1)

    @property
    def devices(self) -> int:
        """The number of devices."""
        return len(self.max_power)

    @property
    def states(self) -> Sequence[int]:
        """The mirror masks that can be used."""
        return range(2**self.mirror_count) if self.known_states is None else self.known_states

    def turns(self, senders: Ints) -> int:
        """Return the number of turns that the devices in `senders` need. The link sums the turns, and their noise."""
        return int(np.bincount(senders % self.transmitters).max())


@stored_keys(
    states="states",
    gains="gains",
    gain_variance="gain_variance",
    noise_power="noise_power",
    angle_variance_rad2="angle_variance_rad2",
    epoch="epoch",
    cost="cost",
    interference_power="interference_power",
    distortion="distortion",
    relative_noise="relative_noise",
    lost="lost",
    lost_because="lost_because",
)
@dataclass(frozen=True)
class Sounding:
    """Channel estimates from orthogonal pilots.

    Attributes:
        states: The sounded states: (states,).
        gains: The estimated complex gains: (devices, states).
        gain_variance: The expected |error|^2 of a device's gains: (devices,).
        noise_power: The noise power per symbol, in one turn.
        angle_variance_rad2: The expected variance of each device's residual carrier phase during a burst: (devices,).
        epoch: Changes when the link detects a change of the channel, after which the states should be sounded again.
        cost: The cost of the pilots.
        interference_power: The part of `noise_power` that is not receiver noise.
        distortion: The fraction of the received power that radio impairments convert into additional noise.
        relative_noise: Above 1 on a carrier that is noisier than the others, where it multiplies `noise_power` and
            `gain_variance`: (states,), or one number for all.
        lost: The devices whose transmitters the link cannot track. Their gains are zero, and they must not send.
        lost_because: A message with the affected radios, the cause and the remedy.
    """

    states: Ints
    gains: Complexes
    gain_variance: Floats
    noise_power: float
    angle_variance_rad2: Floats
    epoch: int
    cost: Cost
    interference_power: float = 0.0
    distortion: float = 0.0
    relative_noise: Floats | float = 1.0
    lost: tuple[int, ...] = ()
    lost_because: str = ""


@dataclass(frozen=True)
class Scaling:
    """The side information that converts a burst's received values into the scheme's estimate.

    Attributes:
        scale: The factor on the received values.
        offset: The term that is added after scaling.
    """

    scale: float
    offset: float

    def apply(self, values: Numbers) -> Numbers:
        """Compute `values * scale + offset` in place, and return `values`."""
        values *= self.scale
        if self.offset:
            values += self.offset
        return values


@dataclass(frozen=True)
class Beams:
    """How a burst is received on several antennas. Every *phase* of the burst, and of its reception, is then a beam.

    Two orthogonal beams in one state can share their air time, by the space-time line code. With the precoders p1
    and p2, a sender maps two symbols x1 and x2 to two time slots, and the combiner's c1 and c2 add what beam i
    receives in slot t, r[i, t]:

        sent        p1 x1 + p2 x2*,               p2 x1* - p1 x2
        received    c1 r[1, 1] + (c2 r[2, 2])*,   (c2 r[2, 1])* - c1 r[1, 2]

    Attributes:
        weights: A beam is `weights[n]^H y` over the antennas, and has unit norm: (beams, antennas).
        second: The indices of the beams that share the air time of the preceding beam.
    """

    weights: Complexes
    second: Ints

    def arriving(self, gains: Complexes, precoders: Complexes, combiner: Complexes) -> tuple[Complexes, Complexes]:
        """Return the effective weights of each sender's symbols, and of the conjugates of their paired symbols.

        Precoders that are matched to `gains` make the second result zero.

        Args:
            gains: The gains after beamforming, (..., senders, beams).
            precoders: (senders, beams).
            combiner: (beams,).

        Returns:
            Two arrays of shape (..., senders).
        """
        combined_gains, first_beams, second_beams = gains * combiner, self.second - 1, self.second
        direct_terms = combined_gains * precoders
        direct_terms[..., second_beams] = direct_terms[..., second_beams].conj()
        cross_terms = (
            combined_gains[..., first_beams] * precoders[:, second_beams]
            - (combined_gains[..., second_beams] * precoders[:, first_beams]).conj()
        )
        return direct_terms.sum(-1), cross_terms.sum(-1)


@dataclass(frozen=True)
class Burst:
    """All phases of one transmission. In phase n, sender k sends its row times `precoders[k, n]` in `states[n]`.

    Attributes:
        kind: How `payload` becomes symbols: `real`, `iq`, `digital` or `energy`. See `Kind`.
        payload: One row for each sender.
        states: The state of each phase: (phases,).
        precoders: (senders, phases). A sender whose precoders are all zero does not transmit.
        combiner: (phases,), or None to receive each phase separately.
        scaling: Links ignore it. With it, a recording of the burst gives the estimate even if the scheme discarded the
            burst.
        beams: For `real` and `iq` with a combiner. Without beams, each phase is received on the antenna of its state.
    """

    kind: Kind
    payload: Payload
    states: Ints
    precoders: Complexes
    combiner: Complexes | None = None
    scaling: Scaling | None = None
    beams: Beams | None = None


@dataclass(frozen=True)
class Reception:
    """A received burst, with the estimates from its embedded pilots. A *segment* is an equal part of every phase.

    Attributes:
        values: (length,) with a combiner, else (phases, length). Real for `real` and `iq`, else complex.
        gains: The channel gains during the payload, excluding the precoders: (segments, senders, phases).
        gain_variance: The expected |error|^2 of a sender's entries in `gains`: (senders,).
        noise_power: Noise and interference per symbol, summed over the turns: (segments, phases).
        epoch: As in `Sounding`.
        cost: The cost of the burst, with its pilots and guards.
        metrics: The link's own values, which a scheme may store with the round.
        check_error: The mean square of extra values that every sender sent as zero. It is None unless the link spreads
            the burst and the burst has a combiner. It measures the error of `values`, excluding the part that the
            senders' mean gains explain.
        disturbance: A message with the probable cause of any excess noise, and the remedy.
        discard: A scheme that does not use the burst may call this with the reason, which a recording then stores.
        ageing_variance: The expected |change|^2 of a sender's gains since the latest sounding, (senders,), if the
            Doppler is known.
    """

    values: Numbers
    gains: Complexes
    gain_variance: Floats
    noise_power: Floats
    epoch: int
    cost: Cost
    metrics: Metrics = field(default_factory=dict)
    check_error: float | None = None
    disturbance: str = "the receiver hears interference; try another carrier"
    discard: Callable[[str], None] = lambda reason: None
    ageing_variance: Floats | None = None

    @cached_property
    def mean_gains(self) -> Complexes:
        """The mean of `gains` over the segments: (senders, phases)."""
        return np.asarray(self.gains.sum(0) / len(self.gains))


class Link(Protocol):
    """The channel between the devices and the receiver, on any bench."""

    @property
    def info(self) -> LinkInfo:
        """The link's constant properties."""

    def begin_round(self, index: int) -> None:
        """Advance time and fading to round `index`. Rounds count from 1, and a resumed run can start at any of them."""

    def sound(self, states: Ints, repeats: int) -> Sounding:
        """Return every device's gain in each of `states`, from at least `repeats` pilot symbols a device.

        Adjacent entries of `states` that differ only in their antenna may share their pilots.

        Raises:
            LinkDownError: The sounding failed temporarily.
        """

    def send(self, burst: Burst) -> Reception:
        """Transmit all phases of `burst`, and return what was received.

        Raises:
            LinkDownError: The burst failed temporarily.
        """

    def sender_name(self, device: int) -> str:
        """Return the name of `device` for error messages. On a bench it identifies the radio."""

    def state(self) -> State:
        """Return the checkpoint data that is needed to resume after the current round."""

    def restore(self, state: State) -> None:
        """Restore what `state` returned."""


@runtime_checkable
class SelectivePilots(Protocol):
    """An optional capability of a `Link`."""

    def select_pilots(self, devices: Ints) -> AbstractContextManager[None]:
        """Return a context in which only `devices` send pilots in a sounding. The others' gains and variances are 0."""


def select_pilots(link: Link, devices: Ints) -> AbstractContextManager[None]:
    """Return a context in which `link.sound` measures `devices`, and no others if `link` has `SelectivePilots`."""
    return link.select_pilots(devices) if isinstance(link, SelectivePilots) else nullcontext()


@runtime_checkable
class SimulatedTime(Protocol):
    """An optional capability of a `Link` whose channel depends on a simulated time."""

    def advance_time(self, duration_s: float) -> None:
        """Let `duration_s` pass without a transmission."""


def advance_time(link: Link, duration_s: float) -> None:
    """Let `duration_s` pass on `link`, if it has `SimulatedTime`."""
    if isinstance(link, SimulatedTime):
        link.advance_time(duration_s)


@runtime_checkable
class ConfigurableChannel(Protocol):
    """An optional capability of a `Link` whose bench has a `channel_model`."""

    def set_configuration(self, state: int, configuration: object) -> None:
        """Make `state` select `configuration` until the end of the round."""


def set_configuration(link: Link, state: int, configuration: object) -> None:
    """Make `state` select `configuration` of the `channel_model` of `link` until the end of the round.

    Raises:
        InputError: The bench has no `channel_model`.
    """
    if not isinstance(link, ConfigurableChannel):
        raise InputError("set_configuration requires a symbol bench with a channel_model")
    link.set_configuration(state, configuration)


@runtime_checkable
class RestrictableStates(Protocol):
    """An optional capability of a `Link` that also visits mirror states to lock, calibrate and track."""

    def restrict_states(self, masks: Sequence[int]) -> None:
        """Visit only `masks`. The restriction ends with an empty `masks`, or with a sounding of any other mask."""


def restrict_states(link: Link, masks: Sequence[int]) -> None:
    """Keep `link` in the mirror states `masks`, or allow all states if it is empty."""
    if isinstance(link, RestrictableStates):
        link.restrict_states(masks)
