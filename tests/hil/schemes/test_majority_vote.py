from dataclasses import replace

import numpy as np
import pytest

from hil.bench.opening import open_link
from hil.schemes.registry import make_scheme
from hil.updates import Dense
from sim_backend.symbol import SymbolBench, SymbolLink
from sim_backend.waveform.bench import WaveformBench


class UnlockedLink(SymbolLink):
    """A link with new random carrier phases at every use. Entry n of `levels` scales the gains of burst n."""

    def __init__(self, gains, levels=(), noise_power=1e-4):
        gains = np.array(gains, dtype=complex).reshape(len(gains), -1)
        mirrors = {"count": gains.shape[1].bit_length() - 1}
        super().__init__(SymbolBench(backend="symbol", devices=len(gains), noise_power=noise_power, mirrors=mirrors), 0)
        rng = np.random.default_rng(0)
        self._levels, self._level = iter(levels), 1
        self.channel_model.compute_gains = lambda states, _: (
            gains[:, states] * (self._level * np.exp(2j * np.pi * rng.random(len(gains))))[:, None]
        )

    def send(self, burst):
        assert (np.abs(burst.precoders[:, 0]) ** 2 * burst.payload.mean_squares() <= 20.001).all()
        self._level = np.array(next(self._levels, 1))
        reception = super().send(burst)
        self._level = 1
        return reception


def run_vote(rows, link, weights=None, **scheme_settings):
    rows = np.array(rows, dtype=float)
    weights = np.full(len(rows), 1 / len(rows)) if weights is None else np.array(weights)
    scheme = make_scheme({"kind": "majority_vote"} | scheme_settings)
    return scheme.aggregate(Dense(rows, np.arange(len(rows))), weights, link, np.random.default_rng(0))


def test_a_single_vote_sets_the_sign_and_no_vote_gives_zero():
    rows = [[3.0, 0, 0, 0, -0.1], [0, -2.0, 0, 0, 0], [0, 0, 0.5, 0, 0]]
    aggregate = run_vote(rows, UnlockedLink([1, 0.05, 20]), step=0.25)
    assert aggregate.estimate.tolist() == [0.25, -0.25, 0.25, 0, -0.25]
    assert aggregate.cost.payload_uses == 10


def test_the_default_step_is_the_updates_root_mean_square():
    assert run_vote([[3.0, -4.0]], UnlockedLink([1])).estimate == pytest.approx(np.sqrt(12.5) * np.array([1, -1]))


def test_the_error_rate_of_two_votes_against_one_matches_theory():
    """Two unit votes at an angle t have the energy 2 + 2 cos t. They lose below 3/4 and win above 5/4."""
    aggregate = run_vote(np.ones((3, 30_000)) * [[1], [1], [-1]], UnlockedLink([1, 0.1, 5]), step=1)
    loss_probability, win_probability = 1 - np.arccos(-5 / 8) / np.pi, np.arccos(-3 / 8) / np.pi
    assert [np.mean(aggregate.estimate < 0), np.mean(aggregate.estimate > 0)] == pytest.approx(
        [loss_probability, win_probability], abs=0.012
    )
    assert aggregate.metrics["wrong_vote_share"] == np.mean(aggregate.estimate < 0)


def test_repeats_converge_to_the_weighted_majority():
    """Two votes against one exceed the tie threshold by 0.75 * sqrt(repeats / 2) standard deviations: 4.2 here."""
    rows = np.ones((3, 500)) * [[1], [-1], [-1]]
    assert run_vote(rows, UnlockedLink([1, 0.1, 5]), repeats=64).estimate.max() < 0
    assert run_vote(rows, UnlockedLink([1, 0.1, 5]), [0.7, 0.15, 0.15], repeats=64).estimate.min() > 0


def test_a_device_in_a_deep_fade_does_not_raise_the_error_rate():
    assert run_vote(np.ones((2, 2000)), UnlockedLink([1, 1e-6], noise_power=1)).metrics["wrong_vote_share"] < 0.002


def test_the_selected_state_maximizes_the_minimum_gain():
    assert run_vote(np.ones((2, 9)), UnlockedLink([[9, 0.1, 1, 2], [0.1, 9, 1, 0.5]])).metrics["states"] == [2]


def test_a_burst_that_lacks_a_device_is_retransmitted():
    aggregate = run_vote([[1.0, 0], [0, -1.0]], UnlockedLink([1, 1], levels=[[1, 0]]), step=1)
    assert (aggregate.estimate.tolist(), aggregate.cost.resends) == ([1, -1], 1)


def test_a_persistent_dropout_is_reported_without_skipping_the_round():
    aggregate = run_vote(np.ones((2, 9)), UnlockedLink([1, 1], levels=[[1, 0]] * 9))
    assert "device 1" in aggregate.fault
    assert (aggregate.skipped, aggregate.estimate.min()) == (False, 1)


def test_interference_above_the_vote_power_skips_the_round():
    link = UnlockedLink([1, 1])
    send = link.send
    link.send = lambda burst: replace(send(burst), noise_power=np.array([[1e-4], [50.0]]))
    aggregate = run_vote(np.ones((2, 9)), link)
    assert "interference" in aggregate.fault
    assert aggregate.skipped


def test_the_error_rate_without_phase_lock_matches_the_symbol_bench():
    rows = np.random.default_rng(0).standard_normal((4, 30_000))
    bench = WaveformBench(backend="waveform", devices=4, carrier_hz=2.4e9, clock="stock_bad")
    with open_link(bench) as link:
        waveform_metrics = run_vote(rows, link).metrics
    assert min(waveform_metrics["angle_error_deg"]) > 30
    expected = run_vote(rows, UnlockedLink([1, 1, 1, 1])).metrics["wrong_vote_share"]
    assert waveform_metrics["wrong_vote_share"] == pytest.approx(expected, abs=0.015)
