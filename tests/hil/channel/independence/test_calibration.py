"""The verdict's error rates, on simulated gains with known statistics."""

import pytest
from scipy.stats import binom

from benchmarks.independence_calibration import (
    FALSE_INDEPENDENCE_CASES,
    IDENTICAL_SPREAD_CASES,
    INDEPENDENT_CASES,
    INDEPENDENT_SPREAD_CASES,
    MARGINAL_CASES,
    compute_verdict_fractions,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", MARGINAL_CASES)
def test_false_independent_rate_at_the_margin_is_at_most_5_percent(name):
    trial_count = 1000 if name == "2 states, 32 placements" else 200
    assert (
        compute_verdict_fractions(MARGINAL_CASES[name], trial_count)["independent"]
        <= binom.ppf(0.995, trial_count, 0.05) / trial_count
    )


def test_32_samples_of_4_independent_states_pass_85_percent_of_the_time():
    assert compute_verdict_fractions(INDEPENDENT_CASES["4 states, 32 placements"], 600)["independent"] >= 0.85


def test_many_states_on_few_samples_are_not_reported_as_correlated():
    assert compute_verdict_fractions(INDEPENDENT_CASES["16 states, 8 placements"], 300)["correlated"] <= 0.05


@pytest.mark.parametrize("name", FALSE_INDEPENDENCE_CASES)
def test_misleading_surveys_are_never_reported_as_independent(name):
    assert compute_verdict_fractions(FALSE_INDEPENDENCE_CASES[name], 50)["independent"] == 0


@pytest.mark.parametrize("name", IDENTICAL_SPREAD_CASES)
def test_identical_states_are_correlated_under_any_power_spread(name):
    assert compute_verdict_fractions(IDENTICAL_SPREAD_CASES[name], 20)["correlated"] >= 0.95


@pytest.mark.parametrize("name", [name for name in INDEPENDENT_SPREAD_CASES if "falling" not in name])
def test_power_spread_does_not_inflate_the_effective_sample_count(name):
    trial_count = 50
    assert (
        compute_verdict_fractions(INDEPENDENT_SPREAD_CASES[name], trial_count)["inconclusive"]
        >= 1 - binom.ppf(0.995, trial_count, 0.05) / trial_count
    )
