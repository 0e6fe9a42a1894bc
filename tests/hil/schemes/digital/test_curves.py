"""The stored block error curves. The LDPC decoder gives the expected values."""

import numpy as np
import pytest
import yaml

from hil.schemes.digital import curve_fit, curves
from hil.schemes.digital.modes import MODES, REPEATED_MODES

pytestmark = pytest.mark.slow


def test_every_mode_has_a_curve_that_falls_just_below_its_threshold():
    for mode in (*REPEATED_MODES, *MODES):
        sinrs = 10 ** ((mode.threshold_db + np.array([-1.5, 0])) / 10)
        assert curves.compute_block_error_rates(mode, sinrs) == pytest.approx([1, 0], abs=0.02)


@pytest.mark.parametrize("mode", [MODES[6], MODES[-1]], ids=["repeated", "fastest"])
def test_a_curve_predicts_the_decoders_failures(mode):
    sinrs_db = mode.threshold_db + np.linspace(-1.2, 0, 48)
    error_rates = curves.compute_block_error_rates(mode, 10 ** (sinrs_db / 10))
    failure_count = curve_fit.simulate_failures(mode, sinrs_db, np.random.default_rng(1)).sum()
    assert failure_count == pytest.approx(error_rates.sum(), abs=3 * np.sqrt(error_rates @ (1 - error_rates)))


def test_the_command_reproduces_a_stored_curve(tmp_path, monkeypatch):
    monkeypatch.setattr(curve_fit, "MODES", MODES[-1:])
    curve_fit.write_curves(100, tmp_path / "curves.yaml")
    [(name, curve)] = yaml.safe_load((tmp_path / "curves.yaml").read_text()).items()
    assert curve == pytest.approx(yaml.safe_load(curves.CURVES_PATH.read_text())[name], abs=0.08)
