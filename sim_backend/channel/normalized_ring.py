"""The ring of mirrors for `coupling: normalized`.

It normalizes out the mirrors' power loss, and its gains for a seed depend on the processor's BLAS kernel.
"""

from dataclasses import replace
from functools import cache

import numpy as np

from sim_backend.channel.ring import Ring, compute_mutual_impedance, compute_ring_positions


@cache
def create_normalized_ring(mirror_count: int, radius: float) -> Ring:
    """Return a ring of half-wave dipoles under horizontal waves, with a mean power gain of 1 over the states.

    `radius` is in wavelengths.
    """
    from scipy.special import j0

    positions = compute_ring_positions(mirror_count, radius)
    distance = np.abs(positions[:, None] - positions)
    identity = np.eye(len(positions), dtype=complex)
    impedance = 73 * identity
    impedance[distance > 0] = compute_mutual_impedance(distance[distance > 0], 0.0, 0.25)
    eigenvalues, eigenvectors = np.linalg.eigh(j0(2 * np.pi * distance))
    ring = Ring(impedance, (50, 2, -2000j), eigenvectors * np.sqrt(np.maximum(eigenvalues, 0)), identity, positions)
    states = np.arange(2**mirror_count)
    if len(states) > 1024:
        states = np.random.default_rng(0).choice(states, 1024, replace=False)
    rms_gain = float(np.linalg.norm(ring.scattering.T @ ring.compute_weights(states))) / len(states) ** 0.5
    return replace(ring, scattering=ring.scattering / rms_gain, illumination=identity / rms_gain)
