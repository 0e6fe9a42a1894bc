"""The circuits and dimensions of docs/mirror.md, against hand calculations and the page's own figures."""

from pathlib import Path

import numpy as np
import pytest

from benchmarks.mirror_circuits import ELEMENTS, simulate_clock_swing_v, simulate_gap_ohms, simulate_switching
from benchmarks.mirror_ring import DIMENSIONS_MM, SPEED_OF_LIGHT_M_S
from mirror_controller.bank import DEFAULT_SETTLE_S
from sim_backend.channel import MirrorSettings, ring

DOCS = Path(__file__).parents[3] / "docs"
PAGE = (DOCS / "mirror.md").read_text(encoding="utf-8")
needs_ngspice = pytest.mark.needs("ngspice")


@needs_ngspice
@pytest.mark.parametrize("band", ELEMENTS)
def test_switch_impedances_match_the_manual(band):
    element = ELEMENTS[band]
    on_ohms, off_ohms = simulate_gap_ohms(element, on=True), simulate_gap_ohms(element, on=False)
    assert on_ohms == pytest.approx(
        1.5 + 2j * np.pi * element.carrier_hz * 0.6e-9, rel=0.05
    )  # The diode and its package.
    assert abs(off_ohms) > 1000
    assert f"{on_ohms.real:.1f} + {on_ohms.imag:.1f}j Ω" in PAGE
    assert f"{round(off_ohms.real, -1):.0f} \N{MINUS SIGN} {round(-off_ohms.imag, -1):.0f}j Ω" in PAGE


@needs_ngspice
@pytest.mark.parametrize("band", ELEMENTS)
def test_bias_current_suits_a_shift_register_and_switching_ends_within_the_settle_time(band):
    current_a, off_s = simulate_switching(ELEMENTS[band])
    assert current_a == pytest.approx((5 - 0.8) / (2 * 390 + 30), rel=0.03)
    assert 0.7e-6 < off_s < DEFAULT_SETTLE_S / 100  # The carriers' lifetime is 0.7 us.


@needs_ngspice
def test_the_clock_stays_below_10_dbm_with_and_without_a_load():
    assert simulate_clock_swing_v(50) == pytest.approx(3.3 * 30 / (7 + 150 + 30), rel=0.03)  # 75 and 50 ohms make 30.
    assert simulate_clock_swing_v(1e6) < 2


@pytest.mark.parametrize("band", ELEMENTS)
def test_documented_ring_dimensions_match_the_simulator_defaults(band):
    radius_mm, length_mm, _ = DIMENSIONS_MM[band]
    wavelength_mm = 1e3 * SPEED_OF_LIGHT_M_S / ELEMENTS[band].carrier_hz
    assert radius_mm == round(MirrorSettings(count=8).radius_wavelengths * wavelength_mm)
    assert length_mm == round(ring.WIRE_LENGTH * wavelength_mm)
    for text in (PAGE, (DOCS / "images" / "mirror-ring.svg").read_text(encoding="utf-8")):
        assert f"{radius_mm} mm" in text
        assert f"{length_mm} mm" in text
