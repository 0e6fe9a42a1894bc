"""The gains that `doctor` suggests for a Pluto bench with low received levels."""

import pytest

from tests.hil.bench.doctor.support import diagnose_until_check, short_measurements  # noqa: F401
from tests.hil.bench.emulated_benches import create_bench

pytestmark = pytest.mark.needs("libiio0")


def test_receive_gain_is_raised_before_transmit_power_and_improves_snr(airsum_emulate):
    emulator = airsum_emulate(devices=1, clock="shared")
    gains = {"receiver.gain_db": 20, "transmitters.0.gain_db": -35}
    results = {result.check: result for result in diagnose_until_check(create_bench(emulator, gains), "clipping")}
    assert results["level"].remedy.startswith("set receiver.gain_db to")
    gains["receiver.gain_db"] = results["clipping"].values["suggested_gain_db"]
    assert gains["receiver.gain_db"] == 40
    level_result = diagnose_until_check(create_bench(emulator, gains), "level")[-1]
    assert level_result.status == "pass"
    assert level_result.values["snr_db"] > results["level"].values["snr_db"] + 10
    assert level_result.values["suggested_gain_db"] == pytest.approx(
        results["level"].values["suggested_gain_db"], abs=1
    )
