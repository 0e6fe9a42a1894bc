import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special

from benchmarks.independence_calibration import draw_correlated_gains
from hil.channel.independence import coherence


@pytest.mark.parametrize(
    ("observed_coherence", "true_correlation", "sample_count"),
    [(0.3, 0.5, 32), (0.9, 0.95, 4), (0.2, 0, 8), (0.6, 0.5, 2)],
)
def test_cdf_matches_goodmans_distribution(observed_coherence, true_correlation, sample_count):
    def compute_density(squared_coherence):
        unnormalized_density = (1 - squared_coherence) ** (sample_count - 2) * special.hyp2f1(
            sample_count, sample_count, 1, true_correlation**2 * squared_coherence
        )
        return (sample_count - 1) * (1 - true_correlation**2) ** sample_count * unnormalized_density

    assert coherence.compute_cdf(observed_coherence, true_correlation, sample_count) == pytest.approx(
        integrate.quad(compute_density, 0, observed_coherence**2)[0]
    )


@pytest.mark.parametrize(("true_correlation", "sample_count"), [(0.3, 64), (0.8, 6)])
def test_bounds_have_95_percent_coverage(true_correlation, sample_count):
    gains = draw_correlated_gains(np.random.default_rng(0), true_correlation, 20_000, sample_count, 2)
    first_state_gains, second_state_gains = gains.transpose(2, 0, 1)
    inner_products = np.abs(np.vecdot(first_state_gains, second_state_gains))
    observed_coherence = (
        inner_products / np.linalg.norm(first_state_gains, axis=1) / np.linalg.norm(second_state_gains, axis=1)
    )
    assert coherence.compute_upper_bound(np.quantile(observed_coherence, 0.05), sample_count) == pytest.approx(
        true_correlation, abs=0.006
    )
    assert coherence.compute_lower_bound(
        np.quantile(observed_coherence, 0.95), sample_count, pair_count=1
    ) == pytest.approx(true_correlation, abs=0.006)


@given(st.floats(0, 1), st.integers(1, 5000), st.integers(1, 10**6))
def test_bounds_are_ordered_and_more_pairs_widen_them(observed_coherence, sample_count, pair_count):
    multi_pair_bound, single_pair_bound = (
        coherence.compute_lower_bound(observed_coherence, sample_count, pair_count),
        coherence.compute_lower_bound(observed_coherence, sample_count, 1),
    )
    assert (
        0
        <= multi_pair_bound
        <= single_pair_bound
        <= coherence.compute_upper_bound(observed_coherence, sample_count)
        <= 1
    )
    assert single_pair_bound <= observed_coherence + 1e-5


def test_required_sample_count_grows_with_more_pairs_and_a_lower_margin():
    assert coherence.estimate_required_samples(0, 0.5, 6) == pytest.approx(32, abs=1)
    assert 32 < coherence.estimate_required_samples(0, 0.5, 28) <= 64
    assert 64 < coherence.estimate_required_samples(0, 0.3, 6) <= 128
