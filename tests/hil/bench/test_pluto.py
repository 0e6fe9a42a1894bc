"""The driver against emulated Plutos that start in their power-up state."""

import errno
import math
import os

import pytest

from hil.errors import BenchError, InputError
from hil.radios.pluto import locks
from hil.radios.pluto.connection import CALIBRATION_MODE, DAC, TX_GAIN, Attribute, Connection
from hil.radios.pluto.locks import RadioInUseError
from hil.radios.pluto.silence import silence_radios
from hil.radios.settings import MAX_TRANSMITTERS
from hil.radios.streams import BLOCK_SAMPLES
from sim_backend.emulator.hardware.sysfs import create_constant_file
from sim_backend.testing.radio_contract import TONE_CYCLES, StreamedRig, generate_tone, measure_tone
from tests.hil.bench.emulated_benches import create_bench, get_on_air_flags

pytestmark = pytest.mark.needs("libiio0")


def restart_transmitter(emulator, index, **boot_variables):
    emulator.transmitters[index].boot_variables |= boot_variables
    emulator.unplug(index)
    emulator.replug(index)


def test_radios_are_configured_from_bench_settings(airsum_emulate):
    emulator = airsum_emulate()
    receiver, second_transmitter = emulator.receiver, emulator.transmitters[1]
    with create_bench(emulator, {"transmitters.1.gain_db": -12.25, "receiver.gain_db": 73}).open(0):
        assert get_on_air_flags(emulator) == [False, True, True]
        assert second_transmitter.value("out_voltage0_hardwaregain") == "-12.250000 dB"
        assert float(second_transmitter.value("out_altvoltage1_TX_LO_frequency")) == pytest.approx(915e6, abs=3)
        assert (
            second_transmitter.value("out_voltage_rf_bandwidth")
            == second_transmitter.value("out_voltage_sampling_frequency")
            == "1000000"
        )
        assert receiver.value("in_voltage0_gain_control_mode") == "manual"
        assert receiver.value("in_voltage0_hardwaregain") == "73.000000 dB"  # Only this band allows 73 dB.
    assert second_transmitter.dac.buffer_count == receiver.adc.buffer_count == 4


def test_rig_reports_radio_identities_and_emulation_level(airsum_emulate):
    emulator = airsum_emulate(devices=1)
    with create_bench(emulator).open(0) as rig:
        assert rig.level == "emulated"
    for pluto in (emulator.receiver, *emulator.transmitters):
        del pluto.context_attributes["airsum,emulated"]
    with create_bench(emulator).open(0) as rig:
        assert rig.level == "bench"
        assert [(radio["role"], radio["serial"], radio["firmware"]) for radio in rig.details["radios"]] == [
            ("receiver", emulator.receiver.context_attributes["hw_serial"], "v0.39"),
            ("transmitter 0", emulator.transmitters[0].context_attributes["hw_serial"], "v0.39"),
        ]


def test_max_transmitters_stream_together_and_are_all_silenced(airsum_emulate):
    emulator = airsum_emulate(devices=MAX_TRANSMITTERS, clock="shared", rician_factor=100)
    bench = create_bench(emulator)
    with bench.open(0) as rig:
        assert StreamedRig(rig, bench).measure_offset_cycles(MAX_TRANSMITTERS - 1) == pytest.approx(0, abs=1e-4)
        assert sum(get_on_air_flags(emulator)) == 32
    assert not any(get_on_air_flags(emulator))


def test_receiving_radio_can_also_transmit(airsum_emulate):
    bench = create_bench(airsum_emulate(shared_receiver=True, clock="stock"))
    with bench.open(0) as rig:
        assert len(rig.details["radios"]) == 2
        assert rig.transmitters[0].tune(3.0) == 0  # Its two LOs must stay exactly equal.
        # It shares the receiver's crystal.
        assert StreamedRig(rig, bench).measure_offset_cycles(0) == pytest.approx(0, abs=1e-4)


def test_settings_left_by_another_program_are_reset(airsum_emulate):
    import adi

    emulator = airsum_emulate(devices=1, clock="shared")
    for pluto in (emulator.receiver, *emulator.transmitters):
        sdr = adi.Pluto(pluto.uri)
        sdr.sample_rate, sdr.loopback = 600_000, 1
        sdr.dds_single_tone(100_000, 0.9)
        sdr.rx_dec8_filter_en = sdr.tx_int8_filter_en = True
        for oscillator in ("altvoltage0", "altvoltage1"):
            sdr.ctx.find_device("ad9361-phy").find_channel(oscillator, True).attrs["powerdown"].value = "1"
    bench = create_bench(emulator)
    with bench.open(0) as rig:
        assert measure_tone(StreamedRig(rig, bench).send({0: generate_tone()}))[0] == pytest.approx(
            TONE_CYCLES, abs=1e-4
        )
        assert emulator.receiver.radio.rx.rate_hz == emulator.transmitters[0].radio.tx.rate_hz == 1e6
    assert float(emulator.transmitters[0].value("out_altvoltage0_TX1_I_F1_scale")) == 0


def test_the_second_channel_of_a_2r2t_radio_is_muted_too(airsum_emulate):
    emulator = airsum_emulate(devices=1)
    pluto = emulator.transmitters[0]
    restart_transmitter(emulator, 0, mode="2r2t")
    Connection("other program", pluto.uri).write(Attribute("altvoltage6", True, "scale", DAC), 0.5)
    assert pluto.value("out_voltage1_hardwaregain") == "-10.000000 dB"
    with create_bench(emulator).open(0):
        assert pluto.value("out_voltage1_hardwaregain") == "-89.750000 dB"
        assert float(pluto.value("out_altvoltage6_TX2_Q_F1_scale")) == 0


@pytest.mark.parametrize("carrier_hz", [325e6, 915e6, 2.4e9, 3.8e9])
def test_transmitters_idle_rx_vco_is_tuned_away_from_tx_vco(airsum_emulate, carrier_hz):
    emulator = airsum_emulate(devices=1, carrier_hz=carrier_hz)
    with create_bench(emulator).open(0):
        octaves = math.log2(float(emulator.transmitters[0].value("out_altvoltage0_RX_LO_frequency")) / carrier_hz)
    assert abs(octaves - round(octaves)) > 0.25


def test_missing_reference_clock_is_distinguished_from_non_pluto_device(airsum_emulate):
    emulator = airsum_emulate(devices=1, clock="stock")
    restart_transmitter(emulator, 0, refclk_source="external")
    with pytest.raises(BenchError, match=r"transmitter 0 .*lacks its reference clock"), create_bench(emulator).open(0):
        pass
    emulator.transmitters[0].context_attributes["hw_model"] = "Analog Devices M2k Rev.D (Z7010)"
    with pytest.raises(BenchError, match="is not a Pluto"), create_bench(emulator).open(0):
        pass


def test_calibration_timeout_is_distinguished_from_disconnection(airsum_emulate):
    emulator = airsum_emulate(devices=1)
    emulator.receiver.refusals["calib_mode"] = errno.ETIMEDOUT
    radio = Connection("radio", emulator.receiver.uri)
    with pytest.raises(BenchError, match=r"calib_mode .*timed out.*its link works"):
        radio.write(CALIBRATION_MODE, "tx_quad")
    radio.silence()
    assert not emulator.receiver.on_air
    emulator.unplug("receiver")
    with pytest.raises(BenchError, match="check its cable"):
        radio.write(CALIBRATION_MODE, "tx_quad")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"carrier_hz": 5.8e9}, "carrier_hz is 5,800,000,000, but this radio takes 325,000,000 to 3,800,000,000"),
        ({"transmitters.1.gain_db": 3}, r"transmitter 1 .* gain_db is 3, but this radio takes -89.75 to 0"),
        ({"transmitters.1.gain_db": -20.1}, "in steps of 0.25"),
        ({"carrier_hz": 2.4e9, "receiver.gain_db": 73}, r"receiver .* takes -3 to 71"),
    ],
)
def test_setting_outside_radio_range_raises_input_error(airsum_emulate, overrides, message):
    emulator = airsum_emulate()
    with pytest.raises(InputError, match=message), create_bench(emulator, overrides).open(0):
        pass
    assert not any(get_on_air_flags(emulator))


@pytest.mark.parametrize(("error_hz", "accepted"), [(-2, True), (3, True), (1000, False)])
def test_frequencies_are_read_back_to_within_the_synthesizers_rounding(airsum_emulate, error_hz, accepted):
    emulator = airsum_emulate(devices=1)
    files = emulator.transmitters[0].get_device("ad9361-phy").files
    for name in ("out_altvoltage1_TX_LO_frequency", "in_voltage_sampling_frequency"):
        file = files[name]
        files[name] = type(file)(lambda read=file.read: read() + error_hz, file.write)
    if accepted:
        with create_bench(emulator).open(0) as rig:
            assert rig.transmitters[0].tune(5000) == pytest.approx(5000 + error_hz, abs=3)
    else:
        with (
            pytest.raises(BenchError, match="reads 1001000 after it was set to 1000000"),
            create_bench(emulator).open(0),
        ):
            pass


def test_flush_discards_samples_buffered_on_the_radio(airsum_emulate):
    emulator = airsum_emulate(devices=1)
    bench = create_bench(emulator)
    with bench.open(0) as rig:
        StreamedRig(rig, bench).send_zeros(8)
        rig.receiver._drain_timeout_s = 0.3  # So that a scheduling delay does not end the flush early.
        emulator.advance(0.2)
        rig.receiver.flush()
        assert emulator.receiver.adc.buffered_sample_count < 24 * BLOCK_SAMPLES  # Out of 48 blocks.


def test_early_firmware_attenuation_range_is_parsed(airsum_emulate):
    pluto = airsum_emulate().transmitters[0]
    pluto.get_device("ad9361-phy").files["out_voltage0_hardwaregain_available"] = create_constant_file("[0 250 89750]")
    assert Connection("radio", pluto.uri).read_range(TX_GAIN) == (-89.75, 0.25, 0)


def test_second_open_names_lock_holder_and_writes_nothing(airsum_emulate, monkeypatch):
    monkeypatch.setattr(locks, "LOCK_TIMEOUT_S", 0)
    emulator = airsum_emulate()
    localhost_overrides = {"receiver.uri": emulator.receiver.uri.replace("127.0.0.1", "localhost")}
    with create_bench(emulator).open(0):
        write_counts = [len(pluto.writes) for pluto in (emulator.receiver, *emulator.transmitters)]
        holder_pattern = rf"receiver \(ip:localhost.* in use by process {os.getpid()}"
        with pytest.raises(RadioInUseError, match=holder_pattern), create_bench(emulator, localhost_overrides).open(0):
            pass
        assert [len(pluto.writes) for pluto in (emulator.receiver, *emulator.transmitters)] == write_counts


def test_a_radio_is_locked_by_its_serial_number_too(airsum_emulate, monkeypatch):
    """Models one Pluto that is reachable both over USB and over its network address."""
    monkeypatch.setattr(locks, "LOCK_TIMEOUT_S", 0)
    monkeypatch.setattr("hil.radios.pluto.radio.is_loopback", lambda _: False)
    emulator = airsum_emulate(devices=1)
    emulator.receiver.context_attributes["hw_serial"] = emulator.transmitters[0].context_attributes["hw_serial"] = (
        f"test{os.getpid()}"
    )
    with pytest.raises(RadioInUseError), create_bench(emulator).open(0):
        pass


@pytest.mark.parametrize("stream_mode", ["cyclic", "sending", "receiving"])
def test_radio_streamed_by_another_program_is_not_modified(airsum_emulate, stream_mode):
    import adi

    emulator = airsum_emulate()
    pluto = emulator.transmitters[1]
    other_client = adi.Pluto(pluto.uri)
    other_client.tx_cyclic_buffer = stream_mode == "cyclic"
    other_client.rx() if stream_mode == "receiving" else other_client.tx(generate_tone())
    write_count = len(pluto.writes)
    with pytest.raises(RadioInUseError, match=r"transmitter 1 .*another program"), create_bench(emulator).open(0):
        pass
    assert get_on_air_flags(emulator) == [False, False, True]
    assert (len(pluto.writes), pluto.adc.buffer_count, pluto.dac.buffer_count) == (write_count, 4, 4)
    other_client.tx_destroy_buffer()
    other_client.rx_destroy_buffer()


def test_radio_in_sleep_mode_is_muted_before_waking_and_can_be_silenced(airsum_emulate):
    import adi

    emulator = airsum_emulate(devices=1)
    pluto = emulator.transmitters[0]
    other_client = adi.Pluto(pluto.uri)
    phy = other_client.ctx.find_device("ad9361-phy")
    phy.attrs["ensm_mode"].value = "sleep"
    with create_bench(emulator).open(0):
        assert pluto.on_air
    writes = list(pluto.writes)
    assert writes.index(("out_voltage0_hardwaregain", "-89.75")) < writes.index(("ensm_mode", "fdd"))
    phy.attrs["ensm_mode"].value = "sleep"
    assert silence_radios({"radio": pluto.uri}) == {"radio": None}


def test_firmware_other_than_pinned_version_is_rejected(airsum_emulate):
    emulator = airsum_emulate()
    bench = create_bench(emulator, {"receiver.firmware": "v0.39", "transmitters.0.firmware": "v0.38"})
    with pytest.raises(BenchError, match=r"transmitter 0 .* 'v0.39', but the bench file pins 'v0.38'"), bench.open(0):
        pass
    assert not any(get_on_air_flags(emulator))


@pytest.mark.parametrize("radio", ["receiver", 0])
def test_one_radio_failing_to_open_silences_all_the_others(airsum_emulate, radio):
    emulator = airsum_emulate()
    emulator.unplug(radio)
    with pytest.raises(BenchError, match=f"{radio} .*cannot connect.*check its cable"), create_bench(emulator).open(0):
        pass
    assert not any(get_on_air_flags(emulator))


def test_a_missing_mirror_board_silences_the_radios(airsum_emulate, tmp_path):
    emulator = airsum_emulate()
    bench = create_bench(emulator, {"mirrors": {"count": 2, "port": str(tmp_path / "tty")}})
    with pytest.raises(Exception, match="tty"), bench.open(0):
        pass
    assert not any(get_on_air_flags(emulator))


def test_restarted_radio_fails_streaming_and_is_silenced(airsum_emulate):
    emulator = airsum_emulate()
    bench = create_bench(emulator)
    with bench.open(0) as rig:
        streamed_rig = StreamedRig(rig, bench)
        emulator.unplug(1)
        emulator.replug(1)
        with pytest.raises(BenchError, match="transmitter 1 "):
            streamed_rig.send_zeros(5000)
        assert emulator.transmitters[1].on_air
    assert not any(get_on_air_flags(emulator))


def test_error_names_radio_that_cannot_be_silenced(airsum_emulate):
    emulator = airsum_emulate()
    with (
        pytest.raises(BenchError, match=r"^transmitter 0 \S+ may still be transmitting"),
        create_bench(emulator).open(0),
    ):
        emulator.transmitters[0].refusals["out_voltage0_hardwaregain"] = errno.EIO
    assert not any(get_on_air_flags(emulator))  # Its oscillator is still powered down.
