import numpy as np
import pytest

from hil.bench.opening import open_link
from hil.bench.settings import load_bench
from hil.link import state_of
from hil.phy.instrumentation.monitor import Monitor

pytestmark = pytest.mark.slow

BENCH = {"backend": "waveform", "devices": 3, "carrier_hz": 915e6, "clock": "measured"}


@pytest.fixture
def monitored_link():
    with open_link(load_bench(BENCH), seed=3) as link:
        link.acquire_lock()
        faults = []
        monitor = Monitor(link, lambda message, suspect_indices: faults.append((message, tuple(suspect_indices))))

        def read(frame_count=50):
            for _ in range(frame_count):
                link.exchange_idle_frame()
            return monitor.read()

        yield link, read, faults


def test_reading_of_a_healthy_link_matches_the_simulator(monitored_link):
    link, read, faults = monitored_link
    reading, air = read(), link.rig.air
    true_dbfs = 20 * np.log10(np.abs(air.true_gains([0])[:, 0])) - 12
    offsets_hz = [
        915e6 * (air.clocks.get_frequency_offset(index) - air.clocks.get_frequency_offset(3)) for index in range(3)
    ]
    np.testing.assert_allclose(reading.snapshot.tones_dbfs.mean(axis=1), true_dbfs, atol=0.5)
    np.testing.assert_allclose(reading.snapshot.snr_db, true_dbfs + 26 + 35, atol=1.5)
    np.testing.assert_allclose(reading.snapshot.carrier_offsets_hz, offsets_hz, atol=2)
    assert reading.is_locked
    assert (reading.angle_error_deg < 3).all()
    assert not faults
    assert read(0).spectrum is None


def test_acquisition_and_underflow_report_no_spurious_fault():
    faults = []
    with open_link(load_bench(BENCH | {"mirrors": {"count": 2}})) as link:
        monitor = Monitor(link, lambda message, _: faults.append(message))
        link._carrier.synchronizer.acquire_lock()
        monitor.read()
        link.acquire_lock()
        monitor.read()
        assert not faults
        link.rig.air.plant({"kind": "underflow", "radio": 2, "at_s": 0.01})
        for _ in range(20):
            link.exchange_idle_frame()
        monitor.read()
    assert [message.partition(",")[0] for message in faults] == ["transmitter 2 (simulated) underflowed"]


@pytest.mark.parametrize("clock", ["measured", "stock"])
def test_carrier_jump_during_a_sounding_is_reported(clock):
    faults = []
    with open_link(load_bench(BENCH | {"mirrors": {"count": 2}, "clock": clock})) as link:
        link.acquire_lock()
        monitor = Monitor(link, lambda message, suspect_indices: faults.append((message[:11], suspect_indices)))
        link.rig.air.plant({"kind": "carrier_jump", "radio": 1, "at_s": 0.05})
        link.sound(np.arange(4), 1)
        monitor.flush_faults()
    assert faults == [("the carrier", (1,))]


def test_lost_lock_clears_values_and_is_diagnosed_after_reacquisition(monitored_link):
    link, read, faults = monitored_link
    link.rig.air.plant({"kind": "slip", "radio": 2, "at_s": 0.05})
    reading = read()
    assert (reading.is_locked, reading.snapshot, reading.undiagnosed_loss.suspect_indices, faults) == (
        False,
        None,
        (2,),
        [],
    )
    assert np.isnan(reading.latest_angle_error_deg).all()
    link.acquire_lock()
    reading = read(5)
    assert (reading.is_locked, reading.undiagnosed_loss) == (True, None)
    assert [("slipped" in message, suspect_indices) for message, suspect_indices in faults] == [(True, (2,))]


def test_carrier_jump_is_reported_after_a_retune():
    faults = []
    with open_link(load_bench(BENCH | {"carriers_hz": [915e6, 925e6]})) as link:
        monitor = Monitor(link, lambda message, suspect_indices: faults.append((message[:11], suspect_indices)))
        link.sound(state_of(0, np.arange(2)), 1)
        link.rig.air.plant({"kind": "carrier_jump", "radio": 1, "at_s": 0.05})
        for _ in range(30):
            link.exchange_idle_frame()
        monitor.read()
    assert faults == [("the carrier", (1,))]


def test_spectrum_shows_a_tone_at_its_frequency_and_level(monitored_link):
    link, read, _ = monitored_link
    link.rig.air.plant({"kind": "interferer", "duration_s": None, "offset_hz": 125e3, "power_db": 0})
    spectrum = read().spectrum
    assert spectrum.frequencies_hz[spectrum.mean_dbfs.argmax()] == 915.125e6
    assert spectrum.mean_dbfs.max() == pytest.approx(-26, abs=0.5)


@pytest.mark.parametrize(
    ("fault", "expected_text", "suspect_indices"),
    [
        ({"kind": "slip", "radio": 2}, "slipped", (2,)),
        ({"kind": "underflow", "radio": 0}, "underflowed", (0,)),
        ({"kind": "gain_step", "radio": 1}, "gain of transmitter 1", (1,)),
        ({"kind": "carrier_jump", "radio": 2}, "carrier of transmitter 2", (2,)),
        ({"kind": "interferer", "every_s": 0.1024}, "airsum scan", ()),
        ({"kind": "overflow"}, "overflowed", ()),
    ],
    ids=lambda value: value["kind"] if isinstance(value, dict) else "",
)
def test_fault_between_calls_names_only_the_affected_transmitter(monitored_link, fault, expected_text, suspect_indices):
    link, read, faults = monitored_link
    link.rig.air.plant(fault | {"at_s": 0.05})
    read()
    link.acquire_lock()
    read(5)
    assert any(expected_text in message for message, _ in faults), faults
    assert {suspects for _, suspects in faults} == {suspect_indices}
