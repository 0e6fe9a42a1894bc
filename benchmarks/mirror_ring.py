"""The ring of docs/mirror.md in nec2c, and the `coupled` model against it.

python -m benchmarks.mirror_ring [radius] [built] [model]
"""

import sys
from dataclasses import replace

import numpy as np

from benchmarks import nec
from benchmarks.mirror_circuits import ELEMENTS, simulate_gap_ohms
from hil.arrays import Complexes
from hil.channel.independence.samples import compute_correlation
from sim_backend.channel import ChannelModel, ChannelSettings, MirrorSettings

ROOM_COUNT = 1000
SEED = 2
SPEED_OF_LIGHT_M_S = 299.8e6
DIMENSIONS_MM = {"915 MHz": (164, 157, 1.0), "2.44 GHz": (61, 59, 0.5)}
"""The ring's radius, and a mirror's length and diameter."""


def compute_gain_db(covariance: Complexes) -> float:
    return float(10 * np.log10(covariance.diagonal().real.mean()))


def compute_mean_mse(ring: nec.Ring, room_count: int = ROOM_COUNT) -> float:
    return float(nec.compute_best_mse(nec.draw_gains(ring, room_count, SEED)).mean())


def sweep_radius() -> None:
    rings = [nec.Ring(8, radius) for radius in (0.15, 0.25, 0.4, 0.5, 0.6, 0.75, 1.0)]
    for ring in [nec.Ring(0, 0), *rings, nec.Ring(4, 0.25), nec.Ring(4, 0.5)]:
        covariance, mse = nec.compute_covariance(ring), nec.compute_best_mse(nec.draw_gains(ring, ROOM_COUNT, SEED))
        print(
            f"{ring.count} at {ring.radius}: gain {compute_gain_db(covariance):.1f} dB, least correlation "
            f"{compute_correlation(covariance).min():.2f}, MSE {mse.mean():.3f} +- {mse.std() / ROOM_COUNT**0.5:.3f}, "
            f"median {np.median(mse):.3f}, worst {mse.max():.3f}"
        )


def evaluate_tolerances() -> None:
    """Print the MSE with the switch impedances from ngspice, for the design and for one deviation at a time."""
    for name, element in ELEMENTS.items():
        radius, length, diameter = np.array(DIMENSIONS_MM[name]) * 1e-3 * element.carrier_hz / SPEED_OF_LIGHT_M_S
        on_ohms, off_ohms = simulate_gap_ohms(element, on=True), simulate_gap_ohms(element, on=False)
        ring = nec.Ring(8, radius, length, wire_radius=diameter / 2, on_ohms=on_ohms, off_ohms=off_ohms)
        cases = {
            "as drawn": ring,
            "mirrors 2% short": replace(ring, mirror_length=0.98 * length),
            "mirrors 2% long": replace(ring, mirror_length=1.02 * length),
            "0.1 pF more across the gap": replace(
                ring, off_ohms=simulate_gap_ohms(replace(element, pads_f=element.pads_f + 0.1e-12), on=False)
            ),
            "a bare dipole on 50 ohms": replace(ring, port_ohms=50),
        }
        print(f"{name}: " + "; ".join(f"{case} {compute_mean_mse(variant):.3f}" for case, variant in cases.items()))


def compare_coupled_model() -> None:
    for mirror_count, radius in [(8, 0.15), (8, 0.25), (8, 0.5), (8, 1.0), (4, 0.2), (4, 0.5), (10, 0.35)]:
        mirrors = MirrorSettings(count=mirror_count, model="coupled", radius_wavelengths=radius)
        ring, expected = mirrors.create_ring(), nec.compute_covariance(nec.Ring(mirror_count, radius))
        factors = ring.scattering.T @ ring.compute_weights(np.arange(2**mirror_count))
        actual = factors.T @ factors.conj()
        error = np.abs(compute_correlation(actual) - compute_correlation(expected)).max()
        print(
            f"{mirror_count} at {radius}: "
            f"gain {compute_gain_db(actual) - compute_gain_db(expected):+.2f} dB, correlations within {error:.3f}"
        )
    settings = ChannelSettings(devices=20, mirrors=MirrorSettings(count=8, model="coupled"))
    gains = np.array([ChannelModel(settings, seed).compute_gains(np.arange(256)) for seed in range(ROOM_COUNT)])
    print(f"the simulator's own MSE with the default ring of 8: {nec.compute_best_mse(gains).mean():.3f}")


if __name__ == "__main__":
    benchmarks = {"radius": sweep_radius, "built": evaluate_tolerances, "model": compare_coupled_model}
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
