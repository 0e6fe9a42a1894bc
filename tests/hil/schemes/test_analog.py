"""The analog schemes on the symbol bench."""

from dataclasses import replace

import numpy as np
import pytest

from hil.bench.settings import load_bench
from hil.errors import InputError
from hil.experiments.configuration.experiment import BUNDLED_CONFIG_DIRECTORY
from hil.metrics import Metric
from hil.schemes.registry import BUILT_IN_SCHEMES, make_scheme
from hil.updates import Dense
from sim_backend.symbol import SymbolLink

LENGTH = 20_000
ROWS = np.random.default_rng(0).normal(size=(20, LENGTH)).astype(np.float32)
EQUAL_WEIGHTS = np.full(20, 0.05)


def open_bench(seed=0, **overrides):
    return SymbolLink(load_bench(BUNDLED_CONFIG_DIRECTORY / "benches" / "paper.yaml", overrides), seed)


def run_rounds(link, round_count, rows=ROWS, weights=EQUAL_WEIGHTS, **scheme_settings):
    scheme, results = make_scheme(scheme_settings, task="sum"), []
    for round_index in range(1, round_count + 1):
        link.begin_round(round_index)
        updates = Dense(rows, np.arange(len(rows)))
        results.append(scheme.aggregate(updates, weights, link, np.random.default_rng(round_index)))
    return results


def compute_mse(result, expected=EQUAL_WEIGHTS @ ROWS):
    return np.mean((result.estimate - expected) ** 2)


@pytest.mark.parametrize("packing", ["real", "iq"])
@pytest.mark.parametrize(
    "scheme_settings", [{}, {"states": "random", "solver": "alternating", "phases": 3}, {"kind": "truncated_inversion"}]
)
def test_measured_error_matches_the_prediction(scheme_settings, packing):
    [result] = run_rounds(open_bench(channel_knowledge="perfect"), 1, packing=packing, **scheme_settings)
    assert compute_mse(result) == pytest.approx(result.predicted_error, rel=0.04)


def test_error_with_pilots_matches_the_prediction_and_perfect_csi():
    with_pilots, perfect = (
        [run_rounds(open_bench(seed, channel_knowledge=channel_knowledge), 1, states=[3, 9])[0] for seed in range(12)]
        for channel_knowledge in ("pilots", "perfect")
    )
    measured = np.mean([compute_mse(result) for result in with_pilots])
    assert measured == pytest.approx(np.mean([result.predicted_error for result in with_pilots]), rel=0.06)
    assert measured == pytest.approx(np.mean([compute_mse(result) for result in perfect]), rel=0.06)


@pytest.mark.parametrize("scheme_settings", [{}, {"kind": "truncated_inversion", "threshold": 0}, {"kind": "ideal"}])
def test_rows_of_any_mean_and_scale_give_the_weighted_mean(scheme_settings):
    rng = np.random.default_rng(1)
    rows, weights = ROWS * rng.uniform(0.01, 5, (20, 1)) + rng.normal(0, 3, (20, 1)), rng.dirichlet(np.ones(20))
    [result] = run_rounds(open_bench(max_power=1e12), 1, rows, weights, **scheme_settings)
    np.testing.assert_allclose(result.estimate, weights @ rows, atol=1e-4)


def test_no_device_exceeds_its_power_budget():
    budgets = np.linspace(1, 20, 20)
    link, bursts = open_bench(max_power=budgets.tolist()), []
    send = link.send
    link.send = lambda burst: bursts.append(burst) or send(burst)
    run_rounds(link, 1, ROWS * np.linspace(9, 1, 20)[:, None] + 4)
    powers = np.sum(np.abs(bursts[0].precoders) ** 2, axis=1) * np.mean(bursts[0].payload.dense() ** 2, axis=1)
    assert (powers <= budgets * (1 + 1e-6)).all()
    assert (powers / budgets).max() > 0.9


def test_truncation_averages_the_devices_above_a_fraction_of_the_mean_power():
    link = open_bench(channel_knowledge="perfect", distances_m=[100] * 20, noise_power=1e-20)
    power_gains = np.abs(link.channel_model.compute_gains(np.array([0]))[:, 0]) ** 2
    selected_mask = power_gains >= 0.5 * power_gains.mean()
    [result] = run_rounds(link, 1, kind="truncated_inversion", threshold=0.5, states=[0])
    assert 0 < result.participants == selected_mask.sum() < 20
    np.testing.assert_allclose(result.estimate, ROWS[selected_mask].mean(axis=0), atol=1e-5)


@pytest.mark.parametrize("kind", ["mirror", "truncated_inversion"])
def test_selected_states_have_lower_mse_than_random_states(kind):
    best, random = (
        np.mean([compute_mse(run_rounds(open_bench(seed), 1, kind=kind, states=states)[0]) for seed in range(4)])
        for states in ("best", "random")
    )
    assert best < random / 2


@pytest.mark.parametrize(("kind", "phases"), [("ideal", 1), ("truncated_inversion", 1), ("mirror", 2)])
def test_iq_halves_the_payload_of_every_scheme(kind, phases):
    real, iq = (run_rounds(open_bench(), 1, kind=kind, packing=packing)[0] for packing in ("real", "iq"))
    assert real.cost.payload_uses == 2 * iq.cost.payload_uses == phases * LENGTH


@pytest.mark.parametrize("kind", BUILT_IN_SCHEMES)
def test_every_scheme_reports_declared_metrics_and_arriving_weights(kind):
    scheme_settings = {"coding": "none"} if kind in ("noma", "orthogonal") else {}
    [result] = run_rounds(
        open_bench(devices=3, max_power=1e4), 1, ROWS[:3, :500], np.full(3, 1 / 3), kind=kind, **scheme_settings
    )
    assert result.metrics or kind == "ideal"
    for name, value in result.metrics.items():
        assert isinstance(name, Metric)
        assert len(name.dims) == np.ndim(value)
    assert result.arriving_weight.mean() == pytest.approx(1, abs=0.02)


def test_with_fixed_pilots_a_static_channel_is_not_sounded_again():
    overheads = [
        result.cost.channel_uses - result.cost.payload_uses for result in run_rounds(open_bench(), 6, pilot_repeats=4)
    ]
    assert overheads[0] > 256 * 20
    assert overheads[2:] == [2 * 20 * 4] * 4  # The burst's own pilots.


@pytest.mark.parametrize("fading", [{"fading": "per_round"}, {"fading": "slow", "coherence_rounds": 40}])
def test_a_fading_channel_is_tracked_without_retransmission(fading):
    results = run_rounds(open_bench(**fading), 25, max_sounded_states=16)
    assert max(compute_mse(result) / result.predicted_error for result in results) < 3
    assert sum(result.cost.resends for result in results) == 0


def test_a_sudden_channel_change_causes_one_retransmission():
    link = open_bench()
    begin_round, other_channel_model = link.begin_round, open_bench(seed=1).channel_model
    link.begin_round = lambda round_index: (
        begin_round(round_index),
        round_index == 4 and setattr(link, "channel_model", other_channel_model),
    )
    results = run_rounds(link, 4)
    assert [result.cost.resends for result in results] == [0, 0, 0, 1]
    assert results[3].cost.payload_uses == 2 * 2 * LENGTH
    assert compute_mse(results[3]) < 1.5 * results[3].predicted_error


def test_the_fault_names_a_device_with_a_persistent_gain_error():
    link = open_bench(devices=4)
    send = link.send

    def send_with_device_2_inverted(burst):
        reception = send(burst)
        return replace(reception, gains=reception.gains * np.array([1, 1, -1, 1])[:, None])

    link.send = send_with_device_2_inverted
    [result] = run_rounds(link, 1, ROWS[:4], np.full(4, 0.25))
    assert "device 2" in result.fault
    assert result.cost.resends == 4


@pytest.mark.parametrize(
    ("scheme_settings", "message"),
    [({"phases": 5}, "scheme.phases: 5 phases"), ({"states": [0, 4]}, "scheme.states: the bench has no state 4")],
)
def test_unavailable_states_are_rejected(scheme_settings, message):
    with pytest.raises(InputError, match=message):
        make_scheme(scheme_settings).check(open_bench(mirrors={"count": 2}).info)
