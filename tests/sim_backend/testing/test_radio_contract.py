import subprocess
import sys

import pytest

from sim_backend.testing import radio_contract

pytestmark = pytest.mark.needs("libiio0")


class TestRadios(radio_contract.TestRadios):
    pass


def test_shipped_suite_runs_outside_the_repository_and_detects_a_dead_antenna(airsum_emulate, tmp_path):
    emulator = airsum_emulate()
    emulator.plant({"kind": "dead_antenna", "radio": 1})
    emulator.write(tmp_path / "bench.yaml")
    command = [sys.executable, "-m", "pytest", "--pyargs", radio_contract.__name__, "--airsum-bench=bench.yaml"]
    command += ["-k", "given and (unique_name or complete_blocks)"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False).stdout
    assert "1 failed, 1 passed" in output
    assert f"transmitter 1 ({emulator.transmitters[1].uri}) is not detected" in output
    assert not any(pluto.on_air for pluto in emulator.transmitters)


@pytest.mark.parametrize("plugin", ["radios", "mirrors"])
def test_plugins_import_no_heavy_module(plugin):
    script = f"import sys, sim_backend.testing.{plugin}; print({{'numpy', 'hil', 'iio', 'serial'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_pluto_uri_fixture_receives_its_own_transmission(airsum_pluto_uri):
    import adi

    pluto = adi.Pluto(airsum_pluto_uri)
    pluto.sample_rate, pluto.rx_lo, pluto.tx_lo = 1_000_000, 915_000_000, 915_000_000
    pluto.tx_cyclic_buffer, pluto.rx_buffer_size = True, 4000
    pluto.tx(2**14 * radio_contract.generate_tone()[:4000])
    frequency_cycles, _ = radio_contract.measure_tone(pluto.rx())
    pluto.tx_destroy_buffer()
    pluto.rx_destroy_buffer()
    assert frequency_cycles == pytest.approx(radio_contract.TONE_CYCLES)
