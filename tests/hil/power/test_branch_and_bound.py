import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hil.power import branch_and_bound, convex
from hil.power.branch_and_bound import BranchAndBound
from hil.power.local_search import rank_states


@given(st.integers(0, 2**32), st.integers(1, 12), st.integers(-30, 60), st.integers(0, 30), st.booleans())
@settings(max_examples=25)
def test_search_matches_solving_every_selection(seed, device_count, snr_db, spread_db, is_degenerate):
    rng = np.random.default_rng(seed)
    levels_db = snr_db + spread_db * rng.uniform(-1, 1, (device_count, 1))
    snrs, weights = rng.exponential(size=(device_count, 9)) * 10 ** (levels_db / 10), rng.uniform(0.1, 1, device_count)
    if is_degenerate:  # An undetected device, a useless state and a duplicate state.
        snrs[0], snrs[:, 1], snrs[:, 2] = 0, 0, snrs[:, 3]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(branch_and_bound, "BATCH_SIZE", 4)
        search = BranchAndBound(snrs, weights, rank_states(snrs, weights))
        for phase_count in (2, 3):  # The second search uses the bounds of the first.
            selections = np.array(list(itertools.combinations(range(9), phase_count)))
            best = search.find_best_selection(selections)
            expected_mse = convex.minimize_mse(snrs[:, selections].swapaxes(0, 1), weights).mse.min()
            assert best.mse == pytest.approx(expected_mse, rel=2e-6)
            assert convex.minimize_mse(snrs[:, best.states], weights).mse == pytest.approx(expected_mse, rel=2e-6)
