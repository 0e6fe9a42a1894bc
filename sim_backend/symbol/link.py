"""Soundings and bursts on a symbol bench."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from hil.arrays import Complexes, Floats, Ints, Numbers, iterate_chunks, to_numpy
from hil.channel import pilots
from hil.channel.interference import estimate_carrier_noise
from hil.errors import InputError
from hil.link import Beams, Burst, Cost, LinkInfo, Reception, Sounding, State, parts_of, state_of
from hil.seeds import create_rng
from hil.serialization import from_stored, to_stored
from sim_backend.channel import ChannelModel, ChannelSettings
from sim_backend.channel.clock import ChannelClock
from sim_backend.channel.custom import CustomChannelModel
from sim_backend.channel.subcarriers import EXACT_TRUNCATION_POWER, PILOT_TRUNCATION_POWER, SubcarrierChannel
from sim_backend.symbol import line_code
from sim_backend.symbol.noise import draw_gpu_noise, draw_noise
from sim_backend.symbol.settings import SymbolSettings
from sim_backend.symbol.subcarrier_sum import superpose_subcarriers

BURST_PILOT_REPEATS = 4
"""Pilot symbols for each sender in each phase of a burst."""
ROUNDING_TOLERANCE = 1e-14
"""Below this fraction of the real parts, the weights' imaginary parts are rounding error, and their pass is skipped."""


class SymbolLink:
    """The `Link` of a symbol bench."""

    def __init__(self, bench: SymbolSettings, seed: int) -> None:
        self._bench = bench
        self._seed = seed
        self.channel_model = channel_model = bench.create_channel_model(seed)
        mirror_count, known_states = bench.mirrors.count, bench.known_states
        if isinstance(channel_model, CustomChannelModel):
            mirror_count = (channel_model.state_count - 1).bit_length()
            known_states = tuple(range(channel_model.state_count))
        self._subcarrier_channel: SubcarrierChannel | None = None
        if bench.subcarriers > 1:
            truncation_power = PILOT_TRUNCATION_POWER if bench.channel_knowledge == "pilots" else EXACT_TRUNCATION_POWER
            self._subcarrier_channel = SubcarrierChannel(
                channel_model, bench.subcarriers, bench.bandwidth_hz, truncation_power
            )
        self._clock = ChannelClock()
        self._depends_on_time = bool(bench.doppler_hz) or bench.channel_model is not None
        self.info = LinkInfo(
            level="symbol",
            max_power=bench.budgets,
            mirror_count=mirror_count,
            symbol_rate_hz=bench.bandwidth_hz,
            transmitters=bench.devices,
            details={"channel_knowledge": bench.channel_knowledge}
            | ({"moves_in_time": True} if self._depends_on_time else {}),
            known_states=known_states,
            power_in_watts=bench.max_power_dbm is not None or bench.noise_figure_db is not None,
            symbol_level=True,
            antennas=bench.antennas,
            beams_per_phase=2,
            carriers_hz=bench.carriers_hz or (),
            selective_pilots=bench.channel_knowledge == "pilots",
            subcarrier_basis=self._subcarrier_channel.basis if self._subcarrier_channel else None,
            doppler_hz=bench.doppler_hz or 0.0,
            average_power=bench.budgets if bench.power_constraint == "average" else None,
        )
        self._pilot_devices: Ints = np.arange(bench.devices)
        self.begin_round(0)

    @cached_property
    def _csi_error_model(self) -> ChannelModel:
        """The CSI error, modelled as a second channel: it is constant while the gains are, so averaging does not reduce
        it.

        Its delay spread is long enough that the errors on different carriers are independent.
        """
        bench = self._bench
        shared_settings = bench.model_dump(include={"devices", "fading", "coherence_rounds", "antennas", "carriers_hz"})
        shared_settings["fading"] = "static" if bench.fading == "none" else bench.fading
        unit_channel = ChannelSettings.model_validate(shared_settings | {"mirrors": {"count": self.info.mirror_count}})
        return ChannelModel(unit_channel, int(create_rng(self._seed, "csi error").integers(2**32)), delay_spread_s=1.0)

    def begin_round(self, index: int) -> None:
        self._round_index = index
        self._rng = create_rng(self._seed, "noise", index)
        bench, noise = self._bench, np.ones(self.info.carriers)
        for interferer in bench.interferers:
            if index >= interferer.from_round:
                noise[self.info.carriers_hz.index(interferer.carrier_hz)] += 10 ** (interferer.inr_db / 10)
        self._noise_powers = noise * bench.receiver_noise_power
        """The noise powers, including interference: (carriers,)."""
        if bench.fading == "per_round":
            self._clock.sounded_at_s = None
        if isinstance(self.channel_model, CustomChannelModel):
            self.channel_model.configuration_overrides.clear()

    def advance_time(self, duration_s: float) -> None:
        self._clock.time_s += duration_s

    def set_configuration(self, state: int, configuration: object) -> None:
        if not isinstance(self.channel_model, CustomChannelModel):
            raise InputError("set_configuration requires a symbol bench with a channel_model")
        if state not in self.info.states:
            raise InputError(f"set_configuration: state is {state}, but the bench has {len(self.info.states)} states")
        self.channel_model.configuration_overrides[state] = configuration

    @contextmanager
    def select_pilots(self, devices: Ints) -> Iterator[None]:
        """Restrict soundings to `devices`. With perfect channel knowledge, soundings still return all gains."""
        previous_devices = self._pilot_devices
        if self.info.selective_pilots:
            self._pilot_devices = np.unique(devices)
        try:
            yield
        finally:
            self._pilot_devices = previous_devices

    def sound(self, states: Ints, repeats: int) -> Sounding:
        masks, carriers, antennas = parts_of(states)
        devices = self._pilot_devices
        # Consecutive antennas with the same mask and carrier share one pilot transmission.
        shared_pilot_count = np.count_nonzero((np.diff(state_of(masks, carriers)) == 0) & (np.diff(antennas) > 0))
        slot_count = len(states) - (0 if self._subcarrier_channel else int(shared_pilot_count))
        symbol_count = slot_count * pilots.compute_pilot_length(len(devices), repeats) * self.info.selective_pilots
        time_s = self._clock.advance_by_sounding(symbol_count / self.info.symbol_rate_hz, self._bench.csi_delay_s)
        gains, reported_gains = self._compute_gains(states, devices, time_s)
        noise_powers = self._noise_powers[carriers]
        pilot_estimate, cost = self._estimate_gains(gains, reported_gains, devices, noise_powers, repeats, slot_count)
        noise_power, relative_noise = estimate_carrier_noise(pilot_estimate.noise_power, carriers)
        all_gains = np.zeros((self.info.devices, len(states)), dtype=complex)
        gain_variance = np.zeros(self.info.devices)
        all_gains[devices], gain_variance[devices] = (
            pilot_estimate.gains,
            noise_power * pilot_estimate.variance_per_noise,
        )
        return Sounding(
            states=states,
            gains=all_gains,
            gain_variance=gain_variance,
            noise_power=noise_power,
            angle_variance_rad2=np.zeros(self.info.devices),
            epoch=0,
            cost=cost,
            relative_noise=relative_noise,
        )

    def send(self, burst: Burst) -> Reception:
        senders, length = burst.payload.senders, burst.payload.length
        second_beam_count = 0 if burst.beams is None else len(burst.beams.second)
        columns = self._list_subcarrier_columns(burst) if self._subcarrier_channel else burst.states
        gains, reported_gains = self._compute_gains(columns, senders, self._clock.time_s, burst.beams)
        noise_powers = self._noise_powers[parts_of(columns)[1]]
        values = self._receive_burst(burst, gains, np.sqrt(noise_powers / self._bench.receiver_noise_power))
        phase_count = len(burst.states) - second_beam_count
        pilot_estimate, pilot_cost = self._estimate_gains(
            gains, reported_gains, senders, noise_powers, BURST_PILOT_REPEATS, len(columns) - second_beam_count
        )
        symbol_count = (length + 1) // 2 if burst.kind == "iq" else length
        channel_uses = symbol_count * phase_count + symbol_count % 2 * second_beam_count
        power = np.vecdot(burst.precoders, burst.precoders).real @ burst.payload.mean_squares()
        rate_hz = self.info.symbol_rate_hz
        cost = pilot_cost + Cost(
            channel_uses, channel_uses, channel_uses / rate_hz, float(power) * symbol_count / rate_hz
        )
        mean_noise_power = pilot_estimate.noise_power.sum(keepdims=True) / len(pilot_estimate.noise_power)
        noise_power = mean_noise_power if self._subcarrier_channel else pilot_estimate.noise_power
        ageing_variance = self._compute_ageing_variance(senders)
        self.advance_time(cost.air_time_s)
        return Reception(
            values=values,
            gains=pilot_estimate.gains[None],
            gain_variance=mean_noise_power * pilot_estimate.variance_per_noise,
            noise_power=noise_power[None],
            epoch=0,
            cost=cost,
            ageing_variance=ageing_variance,
        )

    def sender_name(self, device: int) -> str:
        return f"device {device}"

    def state(self) -> State:
        """Return the time, if the channel depends on it. The seed and the round index determine all else."""
        return {"clock": to_stored(self._clock)} if self._depends_on_time else {}

    def restore(self, state: State) -> None:
        if "clock" in state:
            self._clock = from_stored(ChannelClock, state["clock"])

    def _compute_ageing_variance(self, senders: Ints) -> Floats | None:
        if not (ageing := self._clock.compute_ageing(self._bench.doppler_hz or 0.0)):
            return None
        return np.asarray(ageing / (1 + self._bench.rician_factor) * self.channel_model.mean_power_gains[senders])

    def _list_subcarrier_columns(self, burst: Burst) -> Ints:
        """Validate `burst` for a link with subcarriers, and return the states that address its coefficients."""
        subcarrier_count = self.info.subcarriers
        is_analog = burst.kind in ("real", "iq") and burst.combiner is not None and burst.beams is None
        if not is_analog or len(burst.states) != 1 or burst.precoders.shape[1] != subcarrier_count:
            raise InputError(
                f"subcarriers: a burst on {subcarrier_count} subcarriers must be of the kind real or iq, "
                "and have one state, a combiner, and precoders of the shape (senders, subcarriers)"
            )
        return state_of(burst.states, antennas=np.arange(self.info.gains_per_state))

    def _compute_gains(
        self, states: Ints, devices: Ints, time_s: float, beams: Beams | None = None
    ) -> tuple[Complexes, Complexes]:
        """Return the true gains, and the gains that schemes receive without pilots. Both are (devices, states)."""
        if beams is not None:
            columns = state_of(states[:, None], antennas=np.arange(self.info.antennas)).ravel()
            gains, reported_gains = np.vecdot(
                beams.weights, np.reshape(self._compute_gains(columns, devices, time_s), (2, -1, *beams.weights.shape))
            )
            return gains, reported_gains
        model = self._subcarrier_channel or self.channel_model
        if self._depends_on_time:
            gains = model.compute_gains(states, self._round_index, time_s)[devices]
        else:
            gains = model.compute_gains(states, self._round_index)[devices]
        if self._bench.csi_error_db is None:
            return gains, gains
        masks, carriers, antennas = parts_of(states)
        errors = self._csi_error_model.compute_gains(
            state_of(self._bench.mirrors.apply_faults(masks), carriers, antennas), self._round_index
        )
        error_ratio, mean_power = 10 ** (self._bench.csi_error_db / 10), self.channel_model.mean_power_gains[devices]
        return gains, (1 - error_ratio) ** 0.5 * gains + np.sqrt(error_ratio * mean_power)[:, None] * errors[devices]

    def _receive_burst(self, burst: Burst, gains: Complexes, noise_gains: Floats) -> Numbers:
        """Return the received values. `noise_gains` is each phase's noise amplitude relative to the receiver's own."""
        if burst.combiner is None:
            phases = zip((gains * burst.precoders).T, noise_gains.tolist(), strict=True)
            return np.stack([self._receive_weighted_sum(burst, weights, noise_gain) for weights, noise_gain in phases])
        if self._subcarrier_channel:
            weights = (gains @ self._subcarrier_channel.basis) * burst.precoders * burst.combiner
            return self._receive_subcarriers(burst, weights, noise_gains[0] * np.abs(burst.combiner))
        # Combining is linear, so one product and one noise draw serve all phases.
        noise_gain = float(np.linalg.norm(burst.combiner * noise_gains))
        if burst.beams is None:
            return self._receive_weighted_sum(burst, (gains * burst.precoders) @ burst.combiner, noise_gain)
        direct_weights, cross_weights = burst.beams.arriving(gains, burst.precoders, burst.combiner)
        values = self._receive_weighted_sum(burst, direct_weights, noise_gain)
        if cross_weights.any():
            values += line_code.compute_crosstalk(burst.payload, cross_weights, iq=burst.kind == "iq")
        return values

    def _receive_subcarriers(self, burst: Burst, weights: Complexes, noise_gains: Floats) -> Numbers:
        """Return the received values for `weights`, (senders, subcarriers), and `noise_gains`, (subcarriers,)."""
        is_iq, subcarrier_count = burst.kind == "iq", len(noise_gains)
        symbol_count = (burst.payload.length + 1) // 2 if is_iq else burst.payload.length
        noise_rms = (self._bench.receiver_noise_power / subcarrier_count * (1.0 if is_iq else 0.5)) ** 0.5
        noise = draw_noise(self._rng, 2 * -(-symbol_count // subcarrier_count) * subcarrier_count, 1.0).view(
            np.complex64
        )
        # Each burst starts on a random subcarrier, so that a static fade does not always affect the same values.
        order = np.roll(np.arange(subcarrier_count), self._rng.integers(subcarrier_count))
        noise = noise.reshape(-1, subcarrier_count) * (noise_rms * noise_gains[order]).astype(np.float32)
        return superpose_subcarriers(burst.payload, weights[:, order], noise, iq=is_iq)

    def _receive_weighted_sum(self, burst: Burst, weights: Complexes, noise_gain: float) -> Numbers:
        payload, length = burst.payload, burst.payload.length
        noise_rms = noise_gain * (self._bench.receiver_noise_power / 2) ** 0.5
        if burst.kind in ("digital", "energy"):
            return payload.mix(weights) + draw_noise(self._rng, 2 * length, noise_rms).view(np.complex64)
        values = payload.mix_on_device(weights.real)
        if burst.kind == "iq":
            noise_rms *= 2**0.5
        if burst.kind == "iq" and np.abs(weights.imag).max() > ROUNDING_TOLERANCE * np.abs(weights.real).max():
            # The first half is sent on I and the second on Q, and a gain's imaginary part couples the two.
            cross_values, half_length = payload.mix_on_device(weights.imag), (length + 1) // 2
            values[: length - half_length] -= cross_values[half_length:]
            values[half_length:] += cross_values[: length - half_length]
        if not isinstance(values, np.ndarray):
            return to_numpy(values.add_(draw_gpu_noise(self._rng, values, noise_rms)))
        for chunk in iterate_chunks(values):
            chunk += draw_noise(self._rng, len(chunk), noise_rms)
        return values

    def _estimate_gains(
        self,
        gains: Complexes,
        reported_gains: Complexes,
        devices: Ints,
        noise_powers: Floats,
        repeat_count: int,
        slot_count: int,
    ) -> tuple[pilots.PilotEstimate, Cost]:
        """Return the receiver's estimate of `gains`, (devices, states), and the cost of `slot_count` pilot slots."""
        power = self.info.max_power[devices]
        if self._bench.channel_knowledge == "perfect":
            error_ratio = 0.0 if self._bench.csi_error_db is None else 10 ** (self._bench.csi_error_db / 10)
            variance = ((1 - (1 - error_ratio) ** 0.5) ** 2 + error_ratio) * self.channel_model.mean_power_gains[
                devices
            ]
            return pilots.PilotEstimate(reported_gains, noise_powers, variance / noise_powers.min()), Cost()
        length = pilots.compute_pilot_length(len(devices), repeat_count)
        receiver_noise_power = self._bench.receiver_noise_power
        noise = draw_noise(self._rng, 2 * gains.shape[1] * length, (receiver_noise_power / 2) ** 0.5)
        noise_gains = np.sqrt(noise_powers / receiver_noise_power)[:, None]
        # The estimator is linear and exact for noiseless pilots, so it need only process the noise.
        noise_estimate = pilots.estimate_gains(noise.view(np.complex64).reshape(-1, length) * noise_gains, power)
        estimate = pilots.PilotEstimate(
            gains + noise_estimate.gains, noise_estimate.noise_power, noise_estimate.variance_per_noise
        )
        air_time_s = slot_count * length / self.info.symbol_rate_hz
        return estimate, Cost(0, slot_count * length, air_time_s, float(power.sum()) * air_time_s)
