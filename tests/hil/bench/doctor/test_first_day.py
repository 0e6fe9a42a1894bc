"""`doctor` on unequal distances, doubtful status bits, several antennas and carriers, and a terminated port."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from hil.bench.doctor import throughput
from hil.bench.doctor.runner import diagnose_bench
from hil.bench.doctor.throughput import MIN_RATE_FRACTION
from hil.bench.opening import open_link
from hil.bench.settings import load_bench
from hil.errors import InputError
from sim_backend.waveform.rig import SimulatedTransmitter
from tests.hil.bench.doctor.support import full_throughput_check, invoke_cli, short_measurements  # noqa: F401

pytestmark = pytest.mark.slow

SIMULATED_BENCH = {"backend": "waveform", "devices": 2, "carrier_hz": 915e6, "clock": "measured"}


def get_problems(diagnosis):
    return [(result.check, result.status) for result in diagnosis.check_results if result.status != "pass"]


@pytest.mark.needs("libiio0")
def test_radios_at_5_cm_and_3_m_are_healthy_and_the_written_gains_equalize_them(airsum_emulate, tmp_path):
    emulator = airsum_emulate(clock="measured", gains={0: [(14, 0), (-21.6, 0)]})
    bench_path, output_path = emulator.write(tmp_path / "bench.yaml"), tmp_path / "tuned.yaml"
    output = invoke_cli("doctor", "--bench", bench_path, "--set", "latency_s=0.04", "--write", output_path)
    assert "dead antenna" not in output
    assert "cannot sum" not in output
    assert max(emission.gain_db for emission in emulator.transmitters[1].emissions[1:]) == -20
    assert load_bench(output_path).latency_s == 0.04
    with open_link(load_bench(output_path)) as link:
        first_dbfs, second_dbfs = (entry.level_dbfs for entry in link.measure_health(0.01).transmitters)
    assert [first_dbfs, second_dbfs] == pytest.approx([-21, -21], abs=2)


def test_write_replaces_neither_its_input_nor_a_foreign_file(tmp_path):
    radios = {"receiver": {"uri": "ip:127.0.0.1:1"}, "transmitters": [{"uri": "ip:127.0.0.1:1"}]}
    bench_path, notes_path = tmp_path / "bench.yaml", tmp_path / "notes.yaml"
    bench_path.write_text(json.dumps({"backend": "pluto", "carrier_hz": 915e6, **radios}))
    notes_path.write_text("notes")
    for output_path, message in (bench_path, "also an input"), (notes_path, "is left as it is"):
        with pytest.raises(InputError, match=message):
            invoke_cli("doctor", "--bench", bench_path, "--write", output_path)


@pytest.mark.usefixtures("full_throughput_check")
def test_stuck_status_bit_warns_and_the_other_checks_run(monkeypatch):
    monkeypatch.setattr(SimulatedTransmitter, "underflowed", lambda transmitter: True)
    diagnosis = diagnose_bench(load_bench(SIMULATED_BENCH))
    assert get_problems(diagnosis) == [("throughput", "warn")]
    assert "is stuck" in diagnosis.check_results[0].summary
    assert diagnosis.capability != "none"


@pytest.mark.usefixtures("full_throughput_check")
@pytest.mark.parametrize(("level", "expected_status"), [("bench", "fail"), ("emulated", "warn")])
def test_a_third_of_the_rate_is_detected_without_any_status_bit(monkeypatch, level, expected_status):
    monkeypatch.setattr(throughput, "MIN_RATE_FRACTION", MIN_RATE_FRACTION)
    bench = load_bench(SIMULATED_BENCH)
    with bench.open(0) as rig:
        slow_clock = SimpleNamespace(monotonic=lambda: 3 * rig.air.time_s)
        monkeypatch.setattr(throughput, "time", slow_clock)
        result = throughput.check_throughput(replace(rig, level=level, clock=None), bench, 0.5)
    assert (result.status, result.values["gaps"]) == (expected_status, {})
    assert result.values["rate_hz"] == pytest.approx(1e6 / 3, rel=0.01)


def test_every_antenna_and_carrier_is_examined(monkeypatch):
    monkeypatch.setattr("hil.bench.doctor.runner.MONITOR_DURATION_S", 0.05)
    fade = {"kind": "fade", "radio": 1, "gain_db": -45, "antenna": 1, "carrier_hz": 935e6}
    overrides = {"antennas": 2, "carriers_hz": [915e6, 935e6], "faults": [fade], "snr_db": 45}
    diagnosis = diagnose_bench(load_bench(SIMULATED_BENCH | overrides))
    assert [result.values["path"] for result in diagnosis.check_results if result.check == "noise floor"] == [
        f"antenna {antenna_index}, {carrier_mhz} MHz" for carrier_mhz in (915, 935) for antenna_index in (0, 1)
    ]
    (failure,) = (result for result in diagnosis.check_results if result.status == "fail")
    assert failure.summary.startswith("antenna 1, 935 MHz: transmitter 1")


@pytest.mark.parametrize(("isolation_db", "status"), [(5, "fail"), (20, "warn"), (35, "pass"), (90, "pass")])
def test_leakage_is_the_level_that_remains_at_a_terminated_port(isolation_db, status):
    termination = {"kind": "gain_step", "radio": "receiver", "gain_db": -isolation_db}
    overrides = {"devices": 1, "gains": {0: [(0, 0)]}, "faults": [termination]}
    diagnosis = diagnose_bench(load_bench(SIMULATED_BENCH | overrides), leakage=True)
    result = diagnosis.check_results[-1]
    assert (result.check, result.status, result.values["detected"]) == ("leakage", status, isolation_db < 90)
    if result.values["detected"]:  # The simulated level without the termination is -26 dBFS.
        assert result.values["level_dbfs"] == pytest.approx(-26 - isolation_db, abs=1)
