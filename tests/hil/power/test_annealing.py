"""The global search for one beam. Local methods from random starts give the expected values."""

import numpy as np
import pytest

from hil.arrays import to_decibels
from hil.power import beam_plan
from hil.power.annealing import find_beam_candidates, rescale_beams
from hil.power.zero_forcing import compute_sca_beam
from tests.hil.power.random_start_oracle import compute_alternating_mse, compute_sca_mse
from tests.rayleigh import draw_rayleigh


def test_one_beam_is_as_good_as_alternation_from_random_starts():
    rng = np.random.default_rng(0)
    for gains in draw_rayleigh(rng, 10, 40, 5) * 20**0.5:
        expected_mse = compute_alternating_mse(gains, rng, start_count=100)
        assert to_decibels(beam_plan(gains[:, None], 1.0, beams=1).mse / expected_mse) < 0.2


def test_sca_is_as_good_as_sca_from_random_starts():
    rng = np.random.default_rng(0)
    for gains in draw_rayleigh(rng, 5, 40, 5):
        expected_mse = compute_sca_mse(gains, rng, start_count=40)
        assert to_decibels(np.linalg.norm(compute_sca_beam(gains, rng)) ** 2 / expected_mse) < 0.2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("gain_scale", [1, 1e8])
def test_candidates_for_two_phases_beat_random_beams_despite_a_zero_gain(gain_scale):
    rng = np.random.default_rng(0)
    gains, weights = draw_rayleigh(rng, 2, 60, 4) * gain_scale, rng.uniform(0.5, 1, 60)
    gains[:, 0], weights[0] = 0, 1e-12
    candidate_mse = rescale_beams(gains, weights, find_beam_candidates(gains, weights, rng))[1]
    assert candidate_mse[0] < 0.9 * rescale_beams(gains, weights, draw_rayleigh(rng, 2000, 2, 1, 4))[1].min()
