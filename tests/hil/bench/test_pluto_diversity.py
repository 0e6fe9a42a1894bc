"""Two receive channels and retuning, on emulated Plutos."""

import numpy as np
import pytest

from hil.errors import BenchError, InputError
from hil.experiments.summation import sum_vectors
from tests.hil.bench.emulated_benches import create_bench, get_on_air_flags

pytestmark = pytest.mark.needs("libiio0")

VECTORS = np.random.default_rng(0).standard_normal((2, 9000))


@pytest.mark.parametrize(
    ("overrides", "fade"), [({"antennas": 2}, {}), ({"carriers_hz": [915e6, 935e6]}, {"carrier_hz": 915e6})]
)
def test_a_second_antenna_or_carrier_gains_10_db_on_a_faded_transmitter(airsum_emulate, overrides, fade):
    emulator = airsum_emulate(faults=[{"kind": "fade", "radio": 1, "gain_db": -30} | fade], **overrides)
    baseline_bench = {key: value for key, value in emulator.pluto_bench().items() if key not in overrides}
    assert sum_vectors(VECTORS, emulator.pluto_bench()).nmse_db < sum_vectors(VECTORS, baseline_bench).nmse_db - 10
    assert not any(get_on_air_flags(emulator))


def test_both_rx_channels_get_gain_and_unsupported_setups_are_rejected(airsum_emulate):
    emulator = airsum_emulate(antennas=2)
    with create_bench(emulator, {"receiver.gain_db": 41}).open(0):
        assert emulator.receiver.value("in_voltage1_gain_control_mode") == "manual"
        assert emulator.receiver.value("in_voltage1_hardwaregain") == "41.000000 dB"
    with pytest.raises(InputError, match=r"with two antennas streams without gaps .* 1,800,000"):
        create_bench(emulator, {"sample_rate_hz": 2e6})
    with (
        pytest.raises(BenchError, match=r"fw_setenv attr_val ad9361.*fw_setenv mode 2r2t"),
        create_bench(airsum_emulate(), {"antennas": 2}).open(0),
    ):
        pass


def test_retuning_keeps_offsets_and_calibrates_only_on_listed_carriers_after_a_long_step(airsum_emulate):
    emulator = airsum_emulate(devices=1, carriers_hz=[915e6, 925e6, 2450e6])
    (transmitter,) = emulator.transmitters
    with create_bench(emulator).open(0) as rig:
        rig.transmitters[0].tune(5000)
        for carrier_hz, bursts_hz in (925e6, [915e6]), (2450e6, [915e6, 2450e6]):
            rig.retune(carrier_hz)
            assert transmitter.radio.tx.carrier_hz == pytest.approx(carrier_hz + 5000, abs=10)
            assert emulator.receiver.radio.rx.carrier_hz == pytest.approx(carrier_hz, abs=10)
            assert transmitter.bursts_hz == pytest.approx(bursts_hz, abs=6000)


def test_nothing_is_emitted_outside_the_listed_carriers_through_opening_retuning_and_closing(airsum_emulate):
    carriers_hz = [915e6, 2450e6, 1500e6]  # At 1500 MHz, even a CFO correction changes the LO's divider.
    emulator = airsum_emulate(carriers_hz=carriers_hz)
    for _ in range(2):  # The second opening starts at the last carrier, with the LOs off.
        with create_bench(emulator).open(0) as rig:
            for carrier_hz in (*carriers_hz[1:], carriers_hz[0], carriers_hz[2]):
                rig.retune(carrier_hz)
                for offset_hz in (5000, -5000):
                    rig.transmitters[0].tune(offset_hz)
            assert emulator.transmitters[0].value("out_voltage0_hardwaregain") == "-20.000000 dB"
    assert emulator.receiver.emissions == []
    for pluto in emulator.transmitters:
        assert {round(emission.carrier_hz, -5) for emission in pluto.emissions} == set(carriers_hz)
    assert not any(get_on_air_flags(emulator))


def test_an_unmuted_retune_emits_at_the_new_vco_frequency_over_the_old_divider(airsum_emulate):
    import adi

    emulator = airsum_emulate(devices=1)
    pluto = adi.Pluto(emulator.transmitters[0].uri)
    pluto.tx_lo = 915_000_000
    pluto.tx_lo = 2_450_000_000
    emitted_hz = {round(emission.carrier_hz, -5) for emission in emulator.transmitters[0].emissions}
    assert emitted_hz == {1830e6, 915e6, 1225e6, 2450e6}


def test_boot_loader_resets_2r2t_on_an_ad9364(airsum_emulate):
    emulator = airsum_emulate(devices=1, antennas=2)
    emulator.receiver.boot_variables["attr_val"] = "ad9364"
    emulator.unplug("receiver")
    emulator.replug("receiver")
    with pytest.raises(BenchError, match="attr_val ad9361"), create_bench(emulator).open(0):
        pass


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"carriers_hz": [915e6, 5.8e9]}, "carriers_hz is 5,800,000,000"),
        ({"carriers_hz": [915e6, 2450e6], "receiver.gain_db": 73}, "gain_db is 73"),
    ],
)
def test_unsupported_later_carrier_is_rejected_on_open(airsum_emulate, overrides, message):
    with pytest.raises(InputError, match=message), create_bench(airsum_emulate(), overrides).open(0):
        pass


def test_a_plain_pyadi_script_reads_both_channels(airsum_emulate):
    import adi

    emulator = airsum_emulate(devices=1, antennas=2, faults=[{"kind": "fade", "radio": 0, "gain_db": -60}])
    transmitter, receiver = adi.Pluto(emulator.transmitters[0].uri), adi.ad9361(emulator.receiver.uri)
    transmitter.sample_rate = receiver.sample_rate = 1_000_000
    transmitter.tx_lo = receiver.rx_lo = 915_000_000
    transmitter.tx_hardwaregain_chan0 = -20
    transmitter.dds_single_tone(100_000, 0.25)
    receiver.gain_control_mode_chan0 = receiver.gain_control_mode_chan1 = "manual"
    receiver.rx_hardwaregain_chan0 = receiver.rx_hardwaregain_chan1 = 30
    receiver.rx_enabled_channels = [0, 1]
    first_amplitude, second_amplitude = np.abs(receiver.rx()).mean(axis=1)
    receiver.rx_destroy_buffer()
    assert second_amplitude > 5 * first_amplitude
