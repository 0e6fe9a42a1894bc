"""A receiving dipole inside a ring of switched parasitic dipoles, as described in docs/mirror.md.

Lengths are in wavelengths. Element 0 is the antenna, and element k + 1 is mirror k. The wires are solved once, by the
method of moments, and reduced to a network with one port at the gap of each element.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from hil.arrays import Complexes, Floats, Ints

WIRE_LENGTH = 0.48
WIRE_RADIUS = 0.001
PORT_OHMS = 73.0
"""The antenna is matched to the receiver."""
ON_OHMS = 2.0
OFF_OHMS = 5 - 900j

MODE_COUNT = 7
"""The number of overlapping sinusoidal basis currents per wire. It is odd, so that one has its peak at the gap."""
END_EFFECT = 0.0029
"""The electrical lengthening by the charge at a wire's ends, fitted to NEC's 10 ohm reactance of an isolated dipole."""
MODE_LOSS_OHMS = 0.01
"""The wire's resistance. It also keeps the resistance matrix positive definite for closely spaced mirrors."""


@dataclass(frozen=True)
class Ring:
    """A state's gain is `fields @ compute_weights(state)`, where `fields` are the open-circuit gap voltages."""

    impedance: Complexes
    """(elements, elements), in ohms."""
    loads: tuple[complex, complex, complex]
    """The impedances of the receiver's port, a switch that is on, and a switch that is off, in ohms."""
    scattering: Floats
    """Maps CN(0, 1) values to the fields under scattered waves: (elements, elements)."""
    illumination: Complexes
    """Maps a horizontal wave's values at the elements to the fields: (elements, elements)."""
    positions: Complexes
    """The elements' positions in the complex plane: (elements,)."""

    def compute_weights(self, states: Ints) -> Complexes:
        """Return the current in the receiver's port for a unit field at each element: (elements, states)."""
        port_ohms, on_ohms, off_ohms = self.loads
        identity = np.eye(len(self.positions))
        switches = np.where(states[:, None] >> np.arange(len(identity) - 1) & 1, on_ohms, off_ohms)
        loads = np.column_stack([np.full(len(states), port_ohms), switches])
        # The matrix is symmetric, so the first row of its inverse is the first column.
        currents = np.linalg.solve(self.impedance + loads[:, :, None] * identity, identity[0]).T
        return np.asarray(currents)

    def compute_scattered_fields(self, draws: Complexes) -> Complexes:
        """Return the fields under scattered waves from independent CN(0, 1) `draws`. Both are (..., elements)."""
        return np.asarray(draws @ self.scattering.T)

    def compute_direct_fields(self, bearing_rad: Floats) -> Complexes:
        """Return the fields under one horizontal plane wave from each of `bearing_rad`: (bearings, elements)."""
        projections = (self.positions * np.exp(-1j * bearing_rad[:, None])).real
        return np.asarray(np.exp(2j * np.pi * projections) @ self.illumination.T)


@cache
def create_dipole_ring(mirror_count: int, radius: float) -> Ring:
    """Return a ring of `mirror_count` dipoles at `radius` wavelengths from the antenna.

    Its gains are relative to those of the antenna without mirrors, under waves from the whole sphere.
    """
    positions = compute_ring_positions(mirror_count, radius)
    impedance, illumination = _solve_ports(positions)
    [[isolated_ohms]], [[isolated_field]] = _solve_ports(positions[:1])
    # Under such waves the open-circuit voltages have the resistance matrix as their covariance. Its Cholesky factor is
    # unique. Eigenvectors are not, since a ring has pairs of equal eigenvalues, and so they differ between processors.
    scattering = np.linalg.cholesky(impedance.real / isolated_ohms.real)
    scale = abs(isolated_ohms + PORT_OHMS)
    loads = (PORT_OHMS, ON_OHMS, OFF_OHMS)
    return Ring(impedance, loads, scale * scattering, scale * illumination / isolated_field, positions)


def compute_ring_positions(mirror_count: int, radius: float) -> Complexes:
    """Return the antenna's position, 0, and the mirrors' positions, as complex numbers: (mirror_count + 1,)."""
    return np.concatenate([[0], radius * np.exp(2j * np.pi * np.arange(mirror_count) / max(mirror_count, 1))])


def compute_mutual_impedance(distance: Floats, height: Floats | float, half_length: float) -> Complexes:
    """Return the induced-EMF impedance in ohms between two parallel sinusoidal currents of `half_length`.

    They are `distance` apart, and shifted by `height` along their axis.
    The field of such a current is that of three point sources, at its ends and its middle, so the reaction between two
    is a sum over five shifts of the exponential integral `Ci - j Si`.
    """
    from scipy.special import sici  # The import takes 0.3 s, and independent states do not need it.

    angle_rad = 2 * np.pi * half_length
    source_weights = [1, -2 * np.cos(angle_rad), 1]
    total = np.zeros(np.broadcast(distance, height).shape, dtype=complex)
    for shift, weight in enumerate(np.convolve(source_weights, source_weights), -2):
        for axial_offset in (height + shift * half_length, -height - shift * half_length):
            sine, cosine = sici(2 * np.pi * (np.hypot(distance, axial_offset) + axial_offset))
            total += weight * np.exp(2j * np.pi * axial_offset) * (cosine - 1j * sine)
    return np.asarray(15 * total / np.sin(angle_rad) ** 2)


def _solve_ports(positions: Complexes) -> tuple[Complexes, Complexes]:
    """Return the impedances between the gaps, and their open-circuit voltages for a uniform field along each wire."""
    half_length = (WIRE_LENGTH + END_EFFECT) / (MODE_COUNT + 1)
    mode_positions, heights = (
        np.repeat(positions, MODE_COUNT),
        np.tile(half_length * np.arange(MODE_COUNT), len(positions)),
    )
    distance = abs(mode_positions[:, None] - mode_positions).clip(WIRE_RADIUS)
    mode_impedance = compute_mutual_impedance(
        distance, heights[:, None] - heights, half_length
    ) + MODE_LOSS_OHMS * np.eye(len(mode_positions))
    gap_currents = np.linalg.inv(mode_impedance)[MODE_COUNT // 2 :: MODE_COUNT].reshape(
        len(positions), len(positions), MODE_COUNT
    )
    impedance = np.linalg.inv(gap_currents[:, :, MODE_COUNT // 2])
    return impedance, impedance @ gap_currents.sum(axis=2)
