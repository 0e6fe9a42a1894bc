"""The `coupled` model against nec2c, textbook values, another BLAS kernel, and the gains of airsum 0.1.0."""

import os
import subprocess
import sys

import numpy as np
import pytest

from benchmarks import nec
from hil.bench.settings import get_bench_class
from hil.channel.independence.samples import compute_correlation
from hil.results.migrations.settings import (
    migrate_bench,
)
from hil.settings import Source, parse_settings
from sim_backend.channel import ChannelModel, ChannelSettings, MirrorSettings
from sim_backend.channel.ring import compute_mutual_impedance

needs_nec2c = pytest.mark.needs("nec2c")
DEFAULT_RADIUS = MirrorSettings(count=8).radius_wavelengths


def create_channel_model(mirror_count, device_count=10_000, seed=0, mirrors=(), **settings):
    mirrors = {"count": mirror_count, "model": "coupled", **dict(mirrors)}
    return ChannelModel(
        parse_settings(
            ChannelSettings, {"devices": device_count, "mirrors": mirrors, **settings}, Source.from_python()
        ),
        seed,
    )


def assert_covariance_matches(gains, expected):
    """Assert agreement within 0.2 dB in mean gain and 0.1 in each correlation, including sampling error."""
    actual = gains.T @ gains.conj() / len(gains)
    assert 10 * np.log10(actual.trace().real / expected.trace().real) == pytest.approx(0, abs=0.2)
    assert np.abs(compute_correlation(actual) - compute_correlation(expected)).max() < 0.1


def test_mutual_impedance_of_half_wave_dipoles_matches_the_textbook():
    # Kraus, Antennas: two half-wave dipoles side by side.
    assert compute_mutual_impedance(np.array([0.5, 1.0]), 0.0, 0.25) == pytest.approx(
        [-12.5 - 29.9j, 4.0 + 17.7j], abs=0.1
    )


@pytest.mark.parametrize("rician_factor", [0, 1e9])
def test_the_antenna_without_mirrors_has_a_gain_of_one(rician_factor):
    assert np.mean(
        np.abs(create_channel_model(0, rician_factor=rician_factor).compute_gains(np.array([0]))) ** 2
    ) == pytest.approx(1, abs=0.03)


@needs_nec2c
@pytest.mark.parametrize(("mirror_count", "radius"), [(8, 0.25), (8, DEFAULT_RADIUS), (4, 0.2), (5, 1.3)])
def test_scattered_waves_agree_with_nec(mirror_count, radius):
    gains = create_channel_model(mirror_count, mirrors={"radius_wavelengths": radius}).compute_gains(
        np.arange(2**mirror_count)
    )
    assert_covariance_matches(gains, nec.compute_covariance(nec.Ring(mirror_count, radius)))


@needs_nec2c
def test_a_direct_path_agrees_with_nec_on_the_horizon():
    fields = nec.compute_relative_patterns(nec.Ring(6, DEFAULT_RADIUS), horizon=True)
    assert_covariance_matches(
        create_channel_model(6, rician_factor=1e9).compute_gains(np.arange(64)), fields @ fields.conj().T
    )


@needs_nec2c
def test_oracle_patterns_match_nec_with_explicit_loads():
    ring, state = nec.Ring(4, 0.3), np.array([0b0110])
    gap = ring.segments // 2 + 1
    cards = [
        f"LD 4 {tag} {gap} {gap} {load_ohms.real} {load_ohms.imag}"
        for tag, load_ohms in enumerate(nec.compute_load_ohms(ring, state)[0], 1)
    ]
    _, loaded = nec.run_nec(ring, ["\n".join([*cards, nec.format_excitation_card(ring, 0)])])
    assert np.linalg.norm(nec.compute_patterns(ring, state) - loaded) < 1e-3 * np.linalg.norm(loaded)


@needs_nec2c
def test_default_ring_has_a_lower_mse_in_nec_than_a_quarter_wavelength_ring():
    default_mse, small_ring_mse = (
        nec.compute_best_mse(nec.draw_gains(nec.Ring(8, radius), 100, seed=1)).mean()
        for radius in (DEFAULT_RADIUS, 0.25)
    )
    assert default_mse <= 0.20 < 0.23 < small_ring_mse


@pytest.mark.parametrize("radius", [0.15, 5])
def test_largest_ring_has_a_plausible_gain_at_both_radius_limits(radius):
    gains = create_channel_model(16, 100, mirrors={"radius_wavelengths": radius}).compute_gains(
        np.arange(0, 2**16, 257)
    )
    assert 0.05 < np.mean(np.abs(gains) ** 2) < 1.2


GAINS_SCRIPT = """
import sys, numpy as np
from sim_backend.channel import ChannelModel, ChannelSettings
all_settings = [
    ChannelSettings(devices=3, rician_factor=1, fading="slow", cell={"radius_m": 2}, mirrors=mirrors | {"count": count})
    for count in range(1, 17)
    for mirrors in ({}, {"model": "coupled"}, {"model": "coupled", "radius_wavelengths": 0.15})
]
models = [ChannelModel(settings, 1) for settings in all_settings]
np.save(sys.argv[1], [
    model.compute_gains(np.array([0, 1, 2**model.settings.mirrors.count - 1]), 5) for model in models
])
"""


@pytest.mark.slow
def test_gains_do_not_depend_on_the_blas_kernel(tmp_path):
    """OpenBLAS on x86 reads OPENBLAS_CORETYPE, and every x86 processor can run Prescott's kernel."""
    for name, kernel in {"default": {}, "prescott": {"OPENBLAS_CORETYPE": "Prescott"}}.items():
        subprocess.run([sys.executable, "-c", GAINS_SCRIPT, tmp_path / name], env=os.environ | kernel, check=True)
    assert np.load(tmp_path / "prescott.npy") == pytest.approx(np.load(tmp_path / "default.npy"), abs=1e-9)


def test_gains_are_continuous_in_the_radius():
    """Continuity shows that the gains do not depend on a library's choice of basis for equal eigenvalues."""
    gains, perturbed_gains = (
        create_channel_model(8, 50, mirrors={"radius_wavelengths": radius}).compute_gains(np.arange(256))
        for radius in (0.5, 0.5 + 1e-9)
    )
    assert gains == pytest.approx(perturbed_gains, abs=1e-6)


@pytest.mark.parametrize("bench", [{"backend": "symbol"}, {"backend": "waveform", "carrier_hz": 915e6}])
@pytest.mark.parametrize(
    ("mirror_count", "rician_factor", "expected"),
    [
        (1, 0, [-0.3559684 - 0.3344623j, -0.6566184 - 1.0738598j, -0.6095598 - 0.1505625j, -0.2914793 + 0.3007235j]),
        (8, 1e18, [-1.2008357 - 0.0674006j, -0.6469149 + 0.5714382j, 0.0905192 - 1.1993152j, -0.5588725 - 0.6578147j]),
    ],
)
def test_migrated_format_1_settings_keep_their_gains(bench, mirror_count, rician_factor, expected):
    """The gains are from airsum 0.1.0, in two cases where they did not depend on the processor."""
    stored_settings = bench | {
        "devices": 2,
        "mirrors": {"count": mirror_count, "model": "coupled"},
        "rician_factor": rician_factor,
    }
    settings_class = get_bench_class(stored_settings, Source.from_python())
    resumed = ChannelModel(parse_settings(settings_class, migrate_bench(stored_settings, 1), Source.from_python()), 7)
    assert resumed.compute_gains(np.array([0, 2**mirror_count - 1])).ravel() == pytest.approx(expected, abs=1e-6)
    assert stored_settings["mirrors"] == {"count": mirror_count, "model": "coupled"}
