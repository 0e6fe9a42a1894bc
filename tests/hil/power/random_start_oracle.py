"""The best beam that a local method reaches from many random starts, with unit noise power, budgets and weights."""

import numpy as np

from hil.power.zero_forcing import refine_beam
from tests.rayleigh import draw_rayleigh


def compute_alternating_mse(gains, rng, start_count=300):
    """Return the lowest MSE of 150 alternations between the best precoders and the MMSE beam."""
    device_count, antenna_count = gains.shape
    outer_products = (gains[:, :, None] * gains[:, None].conj()).reshape(device_count, -1).view(float)
    beams = draw_rayleigh(rng, start_count, antenna_count)
    for _ in range(150):
        beam_gains = beams.conj() @ gains.T
        magnitudes = np.abs(beam_gains)
        amplitudes = np.minimum(1, 1 / magnitudes)
        covariances = (amplitudes**2 @ outer_products).view(complex).reshape(-1, antenna_count, antenna_count)
        correlations = (beam_gains.conj() * (amplitudes / magnitudes)) @ gains
        beams = np.linalg.solve(covariances + np.eye(antenna_count), correlations[..., None])[..., 0]
    shortfalls = np.maximum(1 - np.abs(beams.conj() @ gains.T), 0)
    return np.min(np.vecdot(shortfalls, shortfalls) + np.vecdot(beams, beams).real)


def compute_sca_mse(gains, rng, start_count=300):
    """Return the lowest `|f|^2` of zero forcing by successive convex approximation."""
    initial_beams = draw_rayleigh(rng, start_count, gains.shape[1])
    return min(np.linalg.norm(refine_beam(gains, beam)) ** 2 for beam in initial_beams)
