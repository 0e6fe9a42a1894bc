"""A dipole in a ring of switched mirrors, solved by Debian's nec2c. Lengths are in wavelengths.

It shares no code with the simulator's `coupled` model, whose oracle it is.
"""

import re
import subprocess
import tempfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from hil.arrays import Complexes, Floats, Ints
from hil.power import compute_optimal_mse

STEP_DEG = 10
POLAR_DEG = np.arange(STEP_DEG / 2, 180, STEP_DEG)
AZIMUTH_COUNT = 360 // STEP_DEG


@dataclass(frozen=True)
class Ring:
    """Geometry and loads of a central dipole with `count` mirrors around it."""

    count: int
    radius: float
    mirror_length: float = 0.48
    antenna_length: float = 0.48
    wire_radius: float = 0.001
    segments: int = 21
    port_ohms: float = 73
    on_ohms: complex = 2
    off_ohms: complex = 5 - 900j


def run_nec(ring: Ring, cards: list[str], *, horizon: bool = False) -> tuple[Complexes, Complexes]:
    """Run nec2c on `ring`, once for each of `cards`.

    Returns:
        The gap currents, (cards, elements), and the far field, (cards, directions). The directions cover the sphere, or
            only the `horizon`. The field is weighted so that its squares sum to power.
    """
    polar_deg = np.array([90.0]) if horizon else POLAR_DEG
    positions = [0j, *(ring.radius * np.exp(2j * np.pi * k / ring.count) for k in range(ring.count))]
    deck = ["CE"]
    for tag, position in enumerate(positions, 1):
        half_length = (ring.antenna_length if tag == 1 else ring.mirror_length) / 2
        ends = " ".join(f"{position.real:.6f} {position.imag:.6f} {z:.6f}" for z in (-half_length, half_length))
        deck.append(f"GW {tag} {ring.segments} {ends} {ring.wire_radius:.6f}")
    deck += ["GE 0", "FR 0 1 0 0 299.8 0"]
    for card in cards:
        deck += [card, f"RP 0 {len(polar_deg)} {AZIMUTH_COUNT} 1000 {polar_deg[0]} 0 {STEP_DEG} {STEP_DEG}"]
    with tempfile.TemporaryDirectory() as temp_directory:
        Path(temp_directory, "ring.nec").write_text("\n".join([*deck, "EN", ""]))
        subprocess.run(["nec2c", "-i", "ring.nec", "-o", "ring.out"], cwd=temp_directory, check=True)
        output = Path(temp_directory, "ring.out").read_text()
    number_pattern = r" +(-?\d\.\d+E[-+]\d+)"
    rows = re.findall(rf"^ +\d+ +\d+(?: +-?\d+\.\d+){{4}}{number_pattern}{number_pattern}", output, re.MULTILINE)
    currents = (np.array(rows, float) @ [1, 1j]).reshape(len(cards), len(positions), ring.segments)
    magnitude, angle_deg = np.array(re.findall(rf"LINEAR{number_pattern} +(\S+)", output), float).T
    fields = (magnitude * np.exp(1j * np.radians(angle_deg))).reshape(len(cards), AZIMUTH_COUNT, -1)
    weighted = fields * np.sqrt(np.sin(np.radians(polar_deg)))
    return currents[:, :, ring.segments // 2], weighted.reshape(len(cards), -1)


def format_excitation_card(ring: Ring, element: int) -> str:
    """Return the NEC card that excites the gap of `element` with 1 V. Element 0 is the central dipole."""
    return f"EX 0 {element + 1} {ring.segments // 2 + 1} 0 1 0"


def compute_load_ohms(ring: Ring, states: Ints) -> Complexes:
    """Return the load impedance at each gap, in ohms: (states, elements)."""
    on_mask = states[:, None] >> np.arange(ring.count) & 1
    return np.column_stack([np.full(len(states), ring.port_ohms), np.where(on_mask, ring.on_ohms, ring.off_ohms)])


@cache
def _solve_unit_excitations(ring: Ring, horizon: bool) -> tuple[Complexes, Complexes]:
    return run_nec(ring, [format_excitation_card(ring, element) for element in range(ring.count + 1)], horizon=horizon)


def compute_patterns(ring: Ring, states: Ints, *, horizon: bool = False) -> Complexes:
    """Return the far field for 1 V behind the port, which by reciprocity is the receive gain: (states, directions).

    A load only sets the voltage across its gap, so one solution for each gap gives every state.
    """
    admittances, fields = _solve_unit_excitations(replace(ring, port_ohms=0, on_ohms=0, off_ohms=0), horizon)
    identity = np.eye(ring.count + 1)
    return np.linalg.solve(identity + compute_load_ohms(ring, states)[:, :, None] * admittances.T, identity[0]) @ fields


def compute_relative_patterns(ring: Ring, *, horizon: bool = False) -> Complexes:
    """Return the patterns of all states, scaled so that the antenna without mirrors has a power of 1."""
    reference_pattern = compute_patterns(replace(ring, count=0), np.array([0]), horizon=horizon)
    return compute_patterns(ring, np.arange(2**ring.count), horizon=horizon) / np.linalg.norm(reference_pattern)


def compute_covariance(ring: Ring) -> Complexes:
    """Return the covariance of the states' gains under isotropic scattering: (states, states)."""
    fields = compute_relative_patterns(ring)
    return fields @ fields.conj().T


def draw_gains(ring: Ring, room_count: int, seed: int, device_count: int = 20, *, horizon: bool = False) -> Complexes:
    """Draw gains with a Gaussian wave from each direction: (room_count, device_count, states).

    The same `seed` gives every ring the same incident field.
    """
    fields, rng = compute_relative_patterns(ring, horizon=horizon), np.random.default_rng(seed)
    shape = (device_count, fields.shape[1], 2)
    return np.array([rng.normal(0, 0.5**0.5, shape).view(complex)[..., 0] @ fields.T for _ in range(room_count)])


def compute_best_mse(gains: Complexes) -> Floats:
    """Return each room's minimum single-phase MSE over all states, at power 20 and unit noise: (rooms,)."""
    return np.array([compute_optimal_mse(room_gains.T[:, :, None], 20.0, 1.0).min() for room_gains in gains])
