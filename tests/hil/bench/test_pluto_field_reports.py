"""Regression tests for failures that Pluto users have reported. Each docstring cites the GitHub issue.

The mismatched library is in radios/pluto/test_library.py, and the carrier that stays on in test_pluto_exits.py.
"""

import errno

import numpy as np
import pytest

from hil.bench.opening import open_link
from hil.errors import BenchError
from hil.experiments.summation import sum_vectors
from hil.radios.streams import BLOCK_SAMPLES
from sim_backend.testing.radio_contract import RadioContract, StreamedRig
from tests.hil.bench.emulated_benches import create_bench, get_on_air_flags

pytestmark = pytest.mark.needs("libiio0")

VECTORS = np.random.default_rng(0).standard_normal((2, 10_000))


def record_calls(monkeypatch, owner, method_name):
    """Patch `method_name` of `owner`, and return the list that collects the positional arguments of its calls."""
    calls, original = [], getattr(owner, method_name)
    monkeypatch.setattr(owner, method_name, lambda *args, **kwargs: (calls.append(args), original(*args, **kwargs))[1])
    return calls


def test_only_transmitters_calibrate_once_on_the_carrier_and_before_any_stream(airsum_emulate):
    """jopohl/urh 659: a loud burst before the data. analogdevicesinc/gr-iio 25: it is at full drive."""
    emulator = airsum_emulate(clock="stock")
    sum_vectors(VECTORS, emulator.pluto_bench())
    writes = list(emulator.transmitters[0].writes)
    assert writes[0] == ("out_voltage0_hardwaregain", "-89.75")
    unmute_indices = [index for index, write in enumerate(writes) if write == ("out_voltage0_hardwaregain", "-20")]
    assert {writes[index + 1] for index in unmute_indices} == {writes[0]}, "only muting may follow unmuting"
    streaming_writes = writes[unmute_indices[0] : unmute_indices[-1]]
    assert {name for name, _ in streaming_writes} == {"out_voltage0_hardwaregain", "out_altvoltage1_TX_LO_frequency"}
    assert [pluto.bursts_hz for pluto in emulator.transmitters] == [[pytest.approx(915e6, abs=3)]] * 2
    assert emulator.receiver.bursts_hz == []
    assert emulator.receiver.value("calib_mode") == emulator.transmitters[0].value("calib_mode") == "auto"


def test_one_buffer_is_reused_for_an_entire_sum(airsum_emulate, monkeypatch):
    """jocover/SoapyPlutoSDR 6: drop-outs from buffers that were destroyed before they had drained."""
    emulator = airsum_emulate(clock="stock")
    open_calls = [
        record_calls(monkeypatch, stream, "open") for stream in (emulator.receiver.adc, emulator.transmitters[0].dac)
    ]
    assert sum_vectors(VECTORS, emulator.pluto_bench()).nmse_db < -15
    assert [len(calls) for calls in open_calls] == [2, 2]  # The first open only probes whether the radio is idle.


def test_gaps_on_the_radio_are_reported(airsum_emulate):
    """analogdevicesinc/gr-iio 34: no warning, since nothing read the status bits."""
    emulator = airsum_emulate()
    bench = create_bench(emulator)
    with bench.open(0) as rig:
        streamed_rig, gap_names = StreamedRig(rig, bench), set()
        streamed_rig.send_zeros(40)
        streamed_rig.poll_gaps()
        for _ in range(100):
            emulator.plant({"kind": "underflow", "radio": 1, "samples": 2})
            emulator.plant({"kind": "overflow", "samples": 2})
            streamed_rig.send_zeros(16)
            if len(gap_names := gap_names | streamed_rig.poll_gaps()) >= 2:
                break
    assert gap_names == {rig.transmitters[1].name, rig.receiver.name}


def test_high_sample_rate_pushes_longer_complete_buffers(airsum_emulate, monkeypatch):
    """pothosware/SoapyPlutoSDR 73: gaps with 4096 samples at 3 MS/s. analogdevicesinc/libiio 708: partial pushes."""
    emulator = airsum_emulate(devices=1, sample_rate_hz=3e6)
    push_calls = record_calls(monkeypatch, emulator.transmitters[0].dac, "push")
    bench = create_bench(emulator)
    with bench.open(0) as rig:
        RadioContract().test_streams_have_no_gap(StreamedRig(rig, bench))
    assert {len(data) for (data,) in push_calls} == {4 * 6 * BLOCK_SAMPLES}  # 8 ms.


def test_a_host_that_stalls_for_a_tenth_of_a_second_loses_no_samples(airsum_emulate):
    """analogdevicesinc/libiio 1167: losses with the default of four kernel buffers."""
    emulator = airsum_emulate(devices=1)
    bench = create_bench(emulator)
    with bench.open(0) as rig:
        streamed_rig = StreamedRig(rig, bench)
        streamed_rig.send_zeros(40)
        streamed_rig.poll_gaps()
        emulator.advance(0.1)
        streamed_rig.send_zeros(80)
        assert rig.receiver.name not in streamed_rig.poll_gaps()


def test_minimum_sample_rate_can_be_set_after_power_up_and_changed(airsum_emulate):
    """analogdevicesinc/pyadi-iio 21: low rates are refused until the FIR filter is on."""
    emulator = airsum_emulate(devices=1)
    for rate_hz in (521_000, 2_500_000):
        with create_bench(emulator, {"sample_rate_hz": rate_hz}).open(0):
            assert emulator.receiver.value("in_voltage_sampling_frequency") == str(rate_hz)


def test_rejected_sample_rate_error_names_attribute_and_firmware(airsum_emulate):
    """F5OEO/tezuka_fw 289: a third party's firmware could not set the rate."""
    emulator = airsum_emulate()
    emulator.transmitters[1].context_attributes["fw_version"] = "tezuka-0.2"
    emulator.transmitters[1].refusals["in_voltage_sampling_frequency"] = errno.EINVAL
    with (
        pytest.raises(BenchError, match=r"transmitter 1 .*sampling_frequency.*tezuka-0.2"),
        create_bench(emulator).open(0),
    ):
        pass
    assert not any(get_on_air_flags(emulator))


def test_carrier_offsets_of_50_ppm_are_acquired(airsum_emulate):
    """tvelliott/charon 1: narrow OFDM needed clocks tuned by hand."""
    faults = [{"kind": "carrier_jump", "radio": k, "offset_hz": ppm * 915} for k, ppm in enumerate((50, -50))]
    result = sum_vectors(VECTORS, airsum_emulate(clock="shared", faults=faults).pluto_bench())
    assert result.metrics["carrier_offset_hz"] == pytest.approx([45_750, -45_750], abs=10)
    assert result.nmse_db < -25


def test_drifting_carrier_is_tracked(airsum_emulate):
    """Manawyrm/sdrsharp-plutosdr 2: off frequency while warming up, despite a stored correction."""
    emulator = airsum_emulate(clock="shared")
    with open_link(create_bench(emulator)) as link:
        link.acquire_lock()
        emulator.plant({"kind": "carrier_jump", "radio": 1, "angle_deg": 0, "offset_hz": 0.2, "every_s": 0.01})
        health = link.measure_health(1.0)
    assert health.transmitters[1].carrier_offset_hz > 18
    assert health.transmitters[1].angle_error_deg < 15
    assert health.relock_count == 0


def test_transmitted_signal_is_circular_and_quadrature_tracking_is_optional(airsum_emulate, monkeypatch):
    """f4exb/sdrangel 378: quadrature tracking took a real-valued signal for its own image."""
    emulator = airsum_emulate(clock="shared")
    push_calls = record_calls(monkeypatch, emulator.transmitters[0].dac, "push")
    sum_vectors(np.tile(np.arange(100_000) % 2, (2, 1)), emulator.pluto_bench())
    transmitted_samples = np.frombuffer(b"".join(data for (data,) in push_calls), "<i2").astype(float).view(complex)
    assert abs(np.mean(transmitted_samples**2)) < 0.05 * np.mean(
        np.abs(transmitted_samples) ** 2
    )  # The ratio is 1 for a real signal.
    assert emulator.receiver.value("in_voltage_quadrature_tracking_en") == "0"
    with create_bench(emulator, {"receiver.quadrature_tracking": True, "receiver.dc_tracking": False}).open(0):
        loops = ("quadrature", "rf_dc_offset", "bb_dc_offset")
        assert [emulator.receiver.value(f"in_voltage_{loop}_tracking_en") for loop in loops] == ["1", "0", "0"]


def test_radio_with_other_than_pinned_serial_is_not_modified(airsum_emulate):
    """cbassa/strf 29: usb: addresses change at a restart."""
    emulator = airsum_emulate()
    serial = emulator.transmitters[0].context_attributes["hw_serial"]
    bench = create_bench(emulator, {"transmitters.0.serial": serial, "transmitters.1.serial": "1044abc"})
    with pytest.raises(BenchError, match=r"transmitter 1 .* has serial .* pins '1044abc'"), bench.open(0):
        pass
    assert not emulator.transmitters[1].writes
    assert get_on_air_flags(emulator) == [False, False, True]


def test_eio_error_suggests_a_powered_hub(airsum_emulate):
    """analogdevicesinc/libiio 724: the radio answers, but has too little power to be configured."""
    emulator = airsum_emulate()
    emulator.transmitters[0].refusals["out_altvoltage1_TX_LO_frequency"] = errno.EIO
    with pytest.raises(BenchError, match=r"transmitter 0 .*frequency.*powered hub"), create_bench(emulator).open(0):
        pass
