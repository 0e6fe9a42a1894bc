"""An empirical audit: the best attack on the symbols at every antenna, which shares no code with the accounting."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.stats import beta

from airsum.air import Air
from hil.aggregation.wrapped_link import WrappedLink
from hil.experiments.configuration.experiment import load_setup
from hil.link import Burst, parts_of, state_of
from hil.updates import Dense

CONFIDENCE_LEVEL = 0.999


class InterceptingLink(WrappedLink):
    """Keeps every burst. With `forces_retransmissions`, it reports two of every three bursts as corrupted."""

    def __init__(self, link, forces_retransmissions=False):
        super().__init__(link)
        self.bursts = []
        self._forces_retransmissions = forces_retransmissions

    def begin_round(self, index):
        self._round_index = index
        super().begin_round(index)

    def send(self, burst):
        self.bursts.append((self._round_index, burst))
        reception = self._link.send(burst)
        is_corrupted = self._forces_retransmissions and len(self.bursts) % 3
        return replace(reception, check_error=1e30) if is_corrupted else reception


@dataclass(frozen=True)
class AuditResult:
    records: list
    true_mu: float
    """From the simulator's true gains, for the device that is easiest to detect."""
    measured_mu: float
    """The separation of the attack's scores with and without that device, in standard deviations."""
    epsilon_lower_bound: float
    """From the attack's error rates, at `CONFIDENCE_LEVEL`."""


def run_audit(bench, scheme, rows, privacy, trial_count, *, seed=0, forces_retransmissions=False):
    """Average `rows` for `privacy["rounds"]` rounds, and attack `trial_count` receptions of all the bursts."""
    setup = load_setup({"seed": seed, "scheme": scheme, "privacy": privacy}, bench)
    with setup.open_bench() as link:
        intercepting_link = InterceptingLink(link, forces_retransmissions)
        air = Air(setup, intercepting_link)
        for _ in range(privacy["rounds"] - forces_retransmissions):  # The last round could not afford a retransmission.
            air.mean(list(rows))
        slots = [
            (round_index, state, symbols, link.channel_model.compute_gains(state, round_index))
            for round_index, burst in intercepting_link.bursts
            for state, symbols in _render_phases(burst, link.info.antennas)
        ]
        energies = sum((abs(gains) ** 2).sum(1) * (abs(symbols) ** 2).sum(1) for _, _, symbols, gains in slots)
        device = energies.argmax()
        absent_scores, present_scores = np.zeros((2, trial_count))
        for slot_index, (round_index, state, symbols, gains) in enumerate(slots):
            link.begin_round(round_index)
            link._rng = np.random.default_rng([seed, slot_index])  # The round's own stream would repeat in each slot.
            # The attacker knows all other updates, so their signals are omitted.
            payload = Dense(np.tile(symbols[device], 2 * trial_count)[None], np.array([device]))
            payload.rows[:, : payload.length // 2] = 0
            received = link.send(Burst("digital", payload, state, np.ones((1, len(state)), complex))).values
            matched = received.reshape(len(state), 2, trial_count, -1) @ symbols[device].conj()
            absent, present = np.tensordot(gains[device].conj(), matched, 1).real
            absent_scores += absent
            present_scores += present
    return AuditResult(
        air.rounds,
        float(np.sqrt(2 * energies[device] / setup.bench.receiver_noise_power)),
        float((present_scores.mean() - absent_scores.mean()) / absent_scores.std()),
        _bound_epsilon(absent_scores, present_scores, privacy["delta"]),
    )


def _render_phases(burst, antenna_count):
    """Yield each phase's state on all antennas, and the symbols that the senders transmit: (senders, symbols)."""
    rows = burst.payload.dense()
    in_phase, quadrature = np.hsplit(rows, 2)
    symbols = (in_phase + 1j * quadrature) / np.sqrt(2) if burst.kind == "iq" else rows + 0j
    first_half, second_half = np.hsplit(symbols, 2)
    second_beams = [] if burst.beams is None else burst.beams.second.tolist()
    for phase, (mask, carrier, _) in enumerate(zip(*parts_of(burst.states), strict=True)):
        if phase in second_beams:
            continue
        p1 = burst.precoders[:, [phase]]
        sent = p1 * symbols
        if phase + 1 in second_beams:  # The line code of `hil.link.Beams`.
            p2 = burst.precoders[:, [phase + 1]]
            sent = np.hstack([p1 * first_half + p2 * second_half.conj(), p2 * first_half.conj() - p1 * second_half])
        yield state_of(mask, carrier, np.arange(antenna_count)), sent


def _bound_epsilon(absent_scores, present_scores, delta):
    """Return the highest `log((true positive rate - delta) / false positive rate)`, with Clopper-Pearson bounds."""
    trial_count = len(absent_scores)
    false_positive_counts = np.unique(np.geomspace(1, trial_count // 2, 12).astype(int))
    thresholds = np.sort(absent_scores)[-false_positive_counts]
    true_positive_counts = (present_scores >= thresholds[:, None]).sum(1)
    tail = (1 - CONFIDENCE_LEVEL) / (2 * len(thresholds))
    max_false_rates = beta.isf(tail, false_positive_counts + 1, trial_count - false_positive_counts)
    min_true_rates = np.nan_to_num(beta.ppf(tail, true_positive_counts, trial_count - true_positive_counts + 1))
    return float(np.log(np.maximum((min_true_rates - delta) / max_false_rates, 1)).max())
