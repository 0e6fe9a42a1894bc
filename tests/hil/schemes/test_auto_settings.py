"""How the `auto` settings allocate air time, and how they compare with the defaults of format 1."""

import copy

import numpy as np
import pytest

from hil.experiments.configuration.experiment import BUNDLED_CONFIG_DIRECTORY
from hil.experiments.sweep.plan import load_plan
from hil.results.migrations.checkpoints import migrate_scheme_state
from hil.schemes.registry import make_scheme
from tests.hil.schemes.symbol_rounds import (
    LENGTH,
    PERFECT_CSI,
    ROWS,
    compute_pilot_fraction,
    fit_relative_weights,
    open_bench,
    run_rounds,
)

FORMAT_1_DEFAULTS = {"objective": "mse", "packing": "real", "pilot_repeats": 4}
FADING_OVERRIDES = [{"fading": "per_round"}, {"fading": "slow", "coherence_rounds": 5}, {"fading": "slow"}]


def measure_weight_errors(link, scheme, round_indices, **options):
    """Return each round's RMS difference between the reported weights and those from the true gains."""
    errors, send, scheme = [], link.send, make_scheme(scheme)
    bursts = []
    link.send = lambda burst: bursts.append(burst) or send(burst)
    for round_index in round_indices:
        [result] = run_rounds(link, scheme, [round_index], **options)
        burst = bursts[-1]
        true_weights = (
            (link.channel_model.compute_gains(burst.states, round_index)[burst.payload.senders] * burst.precoders)
            @ burst.combiner
        ).real
        errors.append(np.sqrt(np.mean((true_weights * len(true_weights) - result.arriving_weight) ** 2)))
    return np.array(errors)


@pytest.mark.parametrize("fading", ["static", "per_round"])
def test_strong_channels_use_one_iq_phase_and_few_pilots(fading):
    results = run_rounds(open_bench("paper", fading=fading), {}, range(1, 21))
    assert {result.cost.payload_uses for result in results} == {LENGTH / 2}
    assert compute_pilot_fraction(results) < 0.08
    assert fit_relative_weights(results[-1]) == pytest.approx(np.ones(20), abs=0.06)


def test_real_packing_is_selected_at_low_snr():
    packings = [
        run_rounds(open_bench(max_power_dbm=dbm, **PERFECT_CSI), {}, [1])[0].metrics["packing"] for dbm in (-10, -25)
    ]
    assert packings == ["iq", "real"]


def test_a_second_phase_is_used_if_no_state_suits_all_devices():
    link = open_bench("paper", devices=2, mirrors={"count": 1}, **PERFECT_CSI)
    link.channel_model.compute_gains = lambda states, _: np.array([[1, 1e-4], [1e-4, 1]], complex)[:, states]
    [result] = run_rounds(link, {}, [1])
    assert (result.metrics["states"], result.participants) == ([0, 1], 2)


def test_listed_and_random_states_are_not_reselected():
    assert run_rounds(open_bench("paper"), {"states": [3, 9]}, [1])[0].snapshot["states"] == [3, 9]
    assert (
        len({tuple(result.metrics["states"]) for result in run_rounds(open_bench(), {"states": "random"}, range(1, 5))})
        == 1
    )


def test_a_weak_cell_is_searched_only_if_its_channel_is_static():
    searched, rows = {}, np.tile(ROWS, 5)
    for fading in ("static", "per_round"):
        results = run_rounds(open_bench(fading=fading), {}, range(1, 16), rows)
        searched[fading] = any(result.snapshot.get("candidates") for result in results)
        assert 0.05 < compute_pilot_fraction(results) < 0.4
    assert searched == {"static": True, "per_round": False}


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["learning", "mse"])
def test_estimates_of_a_static_channel_improve(objective):
    scheme = {"objective": objective, "states": [0], "packing": "iq"}
    errors = np.mean(
        [measure_weight_errors(open_bench("paper", seed, max_power=0.1), scheme, range(1, 41)) for seed in range(6)], 0
    )
    assert errors[-1] < 0.9 * errors[1]
    assert errors[1] < 0.6 * errors[0]


@pytest.mark.slow
@pytest.mark.parametrize("overrides", FADING_OVERRIDES)
@pytest.mark.parametrize("scheme", [{}, {"pilot_repeats": 256, "max_sounded_states": 2}])
def test_fading_is_tracked_even_if_noise_dominates_the_error(scheme, overrides):
    assert measure_weight_errors(open_bench(max_power_dbm=-5, **overrides), scheme, range(1, 26))[1:].mean() < 0.35


def test_a_sudden_channel_change_is_tracked_in_the_next_round():
    link, scheme = open_bench(max_power_dbm=0), make_scheme({})
    run_rounds(link, scheme, range(1, 20))
    link.channel_model = type(link.channel_model)(link.channel_model.settings, 0, placement=1)
    assert fit_relative_weights(run_rounds(link, scheme, [20, 21])[1]).mean() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("overrides", [{}, *FADING_OVERRIDES[:2]])
def test_a_changing_subset_of_many_devices_has_the_intended_weights(overrides):
    link = open_bench("paper", devices=1000, **overrides)
    results = run_rounds(link, {}, range(1, 7), senders=lambda round_index: np.arange(round_index, 1000, 100))
    for result in results:
        assert fit_relative_weights(result).mean() == pytest.approx(1, abs=0.05)
        assert result.participants >= 9


@pytest.mark.parametrize("overrides", [{}, PERFECT_CSI, *FADING_OVERRIDES[:2]])
def test_a_single_device_has_unit_weight(overrides):
    for result in run_rounds(open_bench("paper", devices=1, **overrides), {}, range(1, 7)):
        assert fit_relative_weights(result) == pytest.approx([1], abs=0.05)


def test_pilot_overhead_is_bounded_for_undetectable_devices():
    link = open_bench(max_power_dbm=-90)
    assert compute_pilot_fraction(run_rounds(link, {"kind": "truncated_inversion", "threshold": 0}, range(1, 31))) < 0.6


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [{}, PERFECT_CSI, *FADING_OVERRIDES])
def test_a_restored_scheme_continues_bit_exactly(overrides):
    link, scheme, restored = open_bench(**overrides), make_scheme({}), make_scheme({})
    run_rounds(link, scheme, range(1, 6))
    restored.restore(copy.deepcopy(scheme.state()))
    for expected, actual in zip(
        run_rounds(link, scheme, range(6, 14)), run_rounds(link, restored, range(6, 14)), strict=True
    ):
        assert np.array_equal(expected.estimate, actual.estimate)


@pytest.mark.slow
@pytest.mark.parametrize("bench", [("paper", {}), ("paper", {"max_power": 0.1}), ("paper", {"devices": 3})])
def test_a_single_sum_is_no_worse_than_with_the_settings_of_format_1(bench):
    def compute_mean_mse(overrides):
        links = [open_bench(bench[0], seed, mirrors={"count": 5}, **bench[1]) for seed in range(8)]
        expected = ROWS[: links[0].info.devices].mean(axis=0)
        return np.mean(
            [(run_rounds(link, make_scheme(overrides, task="sum"), [1])[0].estimate - expected) ** 2 for link in links]
        )

    assert compute_mean_mse({}) < 1.02 * compute_mean_mse(FORMAT_1_DEFAULTS)


def test_a_nested_scheme_keeps_its_original_defaults():
    """The outer scheme's state contains the inner scheme's state, but not its settings."""
    link, original = open_bench("paper", mirrors={"count": 3}), make_scheme(FORMAT_1_DEFAULTS)
    run_rounds(link, original, [1, 2])
    state = original.state()["csi"]
    assert state.keys() == {"channel", "restless"}  # The keys of format 1.
    state = migrate_scheme_state(state)
    for round_index in (3, 4):
        inner = make_scheme({})
        inner.restore(state)
        assert np.array_equal(
            run_rounds(link, inner, [round_index])[0].estimate, run_rounds(link, original, [round_index])[0].estimate
        )
        state = inner.state()


@pytest.mark.parametrize("name", ["mirror-fig2a", "mirror-fig2b", "equal-cost", "mse-devices", "mse-phases", "mse-snr"])
def test_the_paper_sweeps_use_no_auto_settings(name):
    setups = load_plan(BUNDLED_CONFIG_DIRECTORY / "sweeps" / f"{name}.yaml").setups
    assert any("pilot_repeats" in setup.experiment.scheme for setup in setups), "the defaults must be filled in"
    for setup in setups:
        assert not {"auto", "learning"} & set(map(str, setup.experiment.scheme.values()))
