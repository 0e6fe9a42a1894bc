"""Each part of the analysis, on simulated gains with known statistics."""

import json
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from benchmarks.independence_calibration import (
    correlate_placements,
    create_bench_survey,
    create_single_pass_survey,
    draw_correlated_gains,
    draw_identical_states,
    draw_phasors,
    draw_tone_gains,
)
from hil.channel.independence import analyse
from hil.channel.independence.duplicates import find_duplicate_states
from hil.channel.independence.effective_samples import compute_effective_count
from hil.channel.independence.samples import Samples, compute_correlation, compute_covariance
from hil.channel.independence.state_selection import select_least_correlated_columns
from hil.channel.survey import Survey
from hil.errors import InputError
from hil.results.files import to_json_value
from sim_backend.channel import ChannelModel, ChannelSettings
from tests.rayleigh import draw_rayleigh


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def draw_coupled_gains(placement_count, seed=0, count=8, **faults):
    """Return the gains of a coupled ring: (placements, 4, states)."""
    mirrors = {"count": count, "model": "coupled", "radius_wavelengths": 0.25, **faults}
    settings = ChannelSettings(devices=4 * placement_count, mirrors=mirrors)
    return ChannelModel(settings, seed).compute_gains(np.arange(2**count)).reshape(placement_count, 4, -1)


@pytest.mark.slow
def test_coupled_mirrors_have_low_rank_and_the_selected_pair_is_independent_on_new_placements(rng):
    analysis = analyse(create_bench_survey(rng, draw_coupled_gains(32)))
    assert analysis.verdict == "correlated"
    assert 5 <= analysis.rank.above_noise <= 9
    assert analysis.rank.effective == pytest.approx(3.7, abs=0.4)  # This and the next are from nec2c.
    assert analysis.correlation_by_distance[0].mean == pytest.approx(0.80, abs=0.03)
    assert [entry.pair_count for entry in analysis.correlation_by_distance[:2]] == [256 * 8 // 2, 256 * 28 // 2]
    assert (analysis.dead_mirrors, analysis.shorted_mirrors) == ([], [])
    pair = analysis.least_correlated[0]
    assert (
        pair.verdict
        == analyse(create_bench_survey(rng, draw_coupled_gains(64, seed=1)), pair.states).verdict
        == "independent"
    )


def test_selected_states_are_tested_on_held_out_placements(rng):
    gains = np.concatenate([draw_rayleigh(rng, 50, 6), draw_correlated_gains(rng, 0.9, 50, 6)])
    analysis = analyse(create_single_pass_survey(rng, gains))
    assert {selection.verdict for selection in analysis.least_correlated} == {"correlated"}
    assert {score.verdict.verdict for score in analysis.best_for_summation[1:]} == {"correlated"}


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_least_correlated_states_match_an_exhaustive_search(rng, size):
    correlations = compute_correlation(compute_covariance(draw_rayleigh(rng, 10, 12)))
    expected = min(
        combinations(range(12), size), key=lambda columns: np.triu(correlations[np.ix_(columns, columns)], 1).max()
    )
    actual = select_least_correlated_columns(correlations, size)
    assert (
        np.triu(correlations[np.ix_(actual, actual)], 1).max()
        == np.triu(correlations[np.ix_(expected, expected)], 1).max()
    )


@pytest.mark.slow
def test_summation_gain_matches_the_model_for_independent_states_and_is_zero_for_inert_ones(rng):
    scores = analyse(create_single_pass_survey(rng, draw_rayleigh(rng, 4000, 8))).best_for_summation
    # The optimum for 20 devices at a power of 20, from a separate implementation.
    assert [selection.model_mse for selection in scores[1:]] == pytest.approx([0.269, 0.164, 0.125, 0.100], rel=0.1)
    for selection in scores[1:]:
        assert selection.gain_db == pytest.approx(selection.model_gain_db, abs=3 * selection.gain_error_db)
        assert selection.gain_error_db < 0.5
    assert analyse(create_single_pass_survey(rng, draw_identical_states(rng, 400, 8))).best_for_summation[
        -1
    ].gain_db == pytest.approx(0, abs=0.01)


def test_summation_selects_strong_uncorrelated_states(rng):
    gains = draw_rayleigh(rng, 400, 12) * 0.2
    gains[:, [3, 9]] *= 5
    gains[:, 4] = gains[:, 3] * 0.99
    assert analyse(create_single_pass_survey(rng, gains), up_to=2).best_for_summation[1].states == (3, 9)


@pytest.mark.parametrize("has_control", [True, False])
def test_repeats_correct_the_correlation_for_noise(rng, has_control):
    survey = create_bench_survey(rng, draw_correlated_gains(rng, 0.8, 4000, 1, 2), 11)
    if not has_control:
        survey = Survey(survey.gains * draw_phasors(rng, 4000, 1, 1, 2, 1), survey.states)
    analysis = analyse(survey, up_to=1)
    assert analysis.overall_verdict.max_correlation == pytest.approx(0.8, abs=0.012)
    assert analysis.validity.repeatability == pytest.approx(1 / (1 + 10**-1.1), abs=0.01)


@pytest.mark.parametrize(("snr_db", "drift_rad", "cause"), [(40, 0.3, "phases drift"), (10, 0, "noise")])
def test_failed_control_invalidates_the_survey_and_reports_the_cause(rng, snr_db, drift_rad, cause):
    analysis = analyse(create_bench_survey(rng, draw_rayleigh(rng, 200, 2, 4), snr_db, drift_rad), up_to=2)
    assert analysis.validity.control == pytest.approx(np.exp(-(drift_rad**2)) / (1 + 10 ** (-snr_db / 10)), abs=0.02)
    assert analysis.verdict == analysis.least_correlated[0].verdict == "inconclusive"
    assert cause in analysis.overall_verdict.reason


def test_noise_only_state_is_neither_independent_nor_selected(rng):
    gains = draw_rayleigh(rng, 100, 2, 4)
    gains[..., 2] *= 1e-3
    analysis = analyse(create_bench_survey(rng, gains), up_to=3)
    assert analysis.verdict == "inconclusive"
    assert "State 2 is mostly noise" in analysis.overall_verdict.reason
    assert analysis.least_correlated[-1].states == (0, 1, 3)


def test_repeated_placement_in_strong_noise_is_detected_by_its_constant_phase(rng):
    survey = Survey.of_array(np.array([0.9, 0.3j]) + draw_rayleigh(rng, 100, 2))
    assert "hardly changes" in analyse(survey).overall_verdict.reason


def test_independence_is_detected_with_phases_relative_to_one_state(rng):
    gains = draw_rayleigh(rng, 200, 3)
    assert analyse(Survey.of_array(gains * np.exp(-1j * np.angle(gains[:, :1])))).verdict == "independent"


@pytest.mark.slow
def test_analysis_is_invariant_to_units_and_path_loss(rng):
    survey = create_bench_survey(rng, draw_correlated_gains(rng, 0.3, 40, 3, 4))
    loss = np.array([1e-9, 1, 1e12])[:, None]
    scaled = replace(survey, gains=survey.gains * loss[..., None], control=survey.control * loss)
    assert analyse(scaled).correlations == pytest.approx(analyse(survey).correlations)
    assert analyse(scaled).verdict == analyse(survey).verdict


@pytest.mark.slow
def test_suggested_placement_count_usually_gives_a_verdict(rng):
    conclusive_count = 0
    for _ in range(20):
        gains = draw_rayleigh(rng, 2000, 4)
        additional_count = analyse(create_single_pass_survey(rng, gains[:10]), up_to=1).overall_verdict.more_placements
        conclusive_count += (
            additional_count is not None
            and analyse(create_single_pass_survey(rng, gains[: 10 + additional_count]), up_to=1).verdict
            == "independent"
        )
    assert conclusive_count >= 14


def count_effective_samples(survey):
    return compute_effective_count(Samples.from_survey(survey))


def test_effective_counts_match_the_true_correlation_along_each_axis(rng):
    assert count_effective_samples(create_single_pass_survey(rng, draw_rayleigh(rng, 500, 4))).samples == 500
    assert count_effective_samples(create_single_pass_survey(rng, draw_tone_gains(rng, 4))).samples == pytest.approx(
        1, abs=0.1
    )
    stepped_count = count_effective_samples(
        create_single_pass_survey(rng, correlate_placements(draw_rayleigh(rng, 2000, 8), 0.8))
    )
    assert stepped_count.placements == pytest.approx(2000 * (1 - 0.64) / (1 + 0.64), rel=0.25)
    carrier_gains = np.moveaxis(draw_correlated_gains(rng, 0.6, 300, 2, 1, 8, 6), -1, 1)
    hopped_count = count_effective_samples(Survey(carrier_gains, np.arange(8)))
    assert (hopped_count.carriers, hopped_count.devices) == (pytest.approx(6 / (1 + 5 * 0.36), rel=0.1), 2)
    assert count_effective_samples(
        create_bench_survey(rng, draw_rayleigh(rng, 50, 1, 4).repeat(3, axis=1))
    ).samples == pytest.approx(50, rel=0.1)


def test_effective_rank_of_independent_states_matches_the_reference(rng):
    rank = analyse(create_single_pass_survey(rng, draw_rayleigh(rng, 40, 64)), up_to=1).rank
    assert rank.effective == pytest.approx(rank.if_independent, rel=0.05)
    assert rank.above_noise == 40


@pytest.mark.parametrize(("factor", "model"), [(0, "rayleigh"), (2, "rician"), (10, "rician")])
def test_fading_fit_recovers_the_rician_factor(rng, factor, model):
    gains = factor**0.5 + draw_rayleigh(rng, 500, 4, 8)
    fading = analyse(create_bench_survey(rng, gains * np.array([1, 3, 10, 30])[:, None], 40), up_to=1).fading
    assert (fading.model, fading.rician_factor) == (model, pytest.approx(factor, rel=0.1))


def test_shadowing_is_not_classified_as_rayleigh(rng):
    gains = draw_rayleigh(rng, 500, 8) * 10 ** rng.normal(0, 0.3, (500, 1))
    assert analyse(create_single_pass_survey(rng, gains), up_to=1).fading.model == "deeper than rayleigh"


@pytest.mark.parametrize("placement_count", [1, 16])
def test_dead_and_shorted_mirrors_are_detected(rng, placement_count):
    analysis = analyse(
        create_bench_survey(rng, draw_coupled_gains(placement_count, count=5, dead=[3], shorted=[[0, 4]])), up_to=1
    )
    assert (analysis.dead_mirrors, analysis.shorted_mirrors) == ([3], [(0, 4)])


def test_no_mirror_is_reported_dead_at_low_snr_or_without_repeats(rng):
    assert analyse(create_bench_survey(rng, draw_coupled_gains(8, count=3), -15), up_to=1).dead_mirrors is None
    unrepeated = analyse(create_single_pass_survey(rng, draw_coupled_gains(8, count=3, dead=[1])[:, 0]), up_to=1)
    assert unrepeated.dead_mirrors is None
    assert "dead and shorted mirrors need repeats" in unrepeated.skipped_checks[1]


def draw_single_lobe_gains(rng):
    return (0.05 + np.exp(-(((np.arange(60) - 30) / 2) ** 2)))[:, None] * draw_phasors(rng, 60, 1)


def test_identical_states_under_one_strong_lobe_are_correlated_and_one_is_recommended(rng):
    analysis = analyse(Survey.of_array(draw_single_lobe_gains(rng) + 0.007 * draw_rayleigh(rng, 60, 11)))
    assert (analysis.verdict, analysis.overall_verdict.more_placements) == ("correlated", None)
    assert {selection.verdict for selection in analysis.least_correlated} == {"correlated"}
    assert analysis.duplicate_states == [tuple(range(11))]
    assert len(analysis.recommended.states) == 1


def test_all_duplicates_are_reported_and_one_of_each_group_is_recommended(rng):
    gains = draw_rayleigh(rng, 200, 1, 4)[..., [0, 1, 2, 3, 2, 1, 1]] * np.array([1, 1, 1, 1, -1, 0.9j, 1])
    analysis = analyse(create_bench_survey(rng, gains, 20), up_to=7)
    assert analysis.duplicate_states == [(1, 5, 6), (2, 4)]
    assert sorted([0, 1, 2, 3, 2, 1, 1][state] for state in analysis.recommended.states) == [0, 1, 2, 3]


def test_one_dominant_placement_causes_no_false_duplicates(rng):
    gains = draw_rayleigh(rng, 60, 5)[:, [0, 1, 2, 3, 4, 0]]
    gains[7] *= 1000
    assert find_duplicate_states(Samples.from_survey(create_single_pass_survey(rng, gains))) == [(0, 5)]


@pytest.mark.slow
def test_high_estimate_from_few_samples_is_not_reported_as_near_the_margin(rng):
    verdicts = [
        analyse(create_single_pass_survey(rng, draw_rayleigh(rng, 5, 4)), up_to=1).overall_verdict for _ in range(150)
    ]
    uncertain = [verdict for verdict in verdicts if verdict.verdict == "inconclusive" and verdict.max_correlation > 0.8]
    assert len(uncertain) > 10
    for verdict in uncertain:
        assert "too near" not in verdict.reason
        assert verdict.more_placements < 1000


def test_invalid_survey_has_no_recommendation(rng):
    assert analyse(create_bench_survey(rng, draw_rayleigh(rng, 40, 2, 4), drift_rad=1), up_to=2).recommended is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"states": [0, 7]}, "state 7 is not in the survey, which has 0,1,2"),
        ({"states": [1]}, "two states or more"),
        ({"states": [1, 1]}, "listed twice"),
        ({"margin": 1}, "between 0 and 1"),
        ({"margin": float("nan")}, "between 0 and 1"),
        ({"up_to": 0}, "sets of 1 to 16"),
    ],
)
def test_invalid_arguments_are_rejected(rng, options, message):
    with pytest.raises(InputError, match=message):
        analyse(create_single_pass_survey(rng, draw_rayleigh(rng, 8, 3)), **options)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@settings(max_examples=150)
@given(
    arrays.arrays(
        complex,
        st.tuples(st.integers(1, 10), st.integers(1, 2), st.integers(1, 2), st.integers(1, 3), st.integers(2, 4)),
        elements=st.sampled_from([0, 1, -1, 1j, 0.5 - 2j, 1e-30, 1e30j]),
    ),
    st.booleans(),
)
def test_degenerate_gains_raise_input_error_or_give_a_consistent_analysis(gains, has_control):
    control = gains[..., 0, :] if has_control else None
    try:
        analysis = analyse(Survey(gains, np.arange(gains.shape[-1]), control, mirror_count=2), up_to=2)
    except InputError as error:
        error_message = str(error)
    else:
        verdict, error_message = analysis.overall_verdict, None
        assert 0 <= verdict.lower_bound <= verdict.max_correlation <= verdict.upper_bound <= 1
        assert 1 <= analysis.effective_count.samples <= np.prod(gains.shape[:3]) + 1e-9
        json.dumps(to_json_value(analysis.to_summary()), allow_nan=False)
    assert error_message is None or "zero" in error_message
