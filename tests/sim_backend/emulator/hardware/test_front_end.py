"""Calibration bursts, the noise figure, RSSI and the RF loopback."""

import numpy as np
import pytest

from tests.sim_backend.emulator.hardware.support import HALF_SCALE, PHY, transmit_cyclic

pytestmark = pytest.mark.usefixtures("no_idle_timeout")

RATE_CHANGE, BANDWIDTH_CHANGE = (
    ("INPUT voltage0 sampling_frequency", 3_000_000),
    ("INPUT voltage0 rf_bandwidth", 1_000_000),
)
SMALL_RETUNE, LARGE_RETUNE = (
    ("OUTPUT altvoltage1 frequency", 2_400_000_000),
    ("OUTPUT altvoltage1 frequency", 915_000_000),
)
MANUAL_MODE, AUTO_MODE = ("calib_mode", "manual_tx_quad"), ("calib_mode", "auto")


@pytest.mark.parametrize(
    ("writes", "bursts_mhz"),
    [
        ([RATE_CHANGE, BANDWIDTH_CHANGE, BANDWIDTH_CHANGE], [2450, 2450]),
        ([SMALL_RETUNE, LARGE_RETUNE, LARGE_RETUNE], [915]),
        ([("calib_mode", "manual"), LARGE_RETUNE, RATE_CHANGE], [915]),
        ([MANUAL_MODE, RATE_CHANGE, BANDWIDTH_CHANGE, LARGE_RETUNE], []),
        ([MANUAL_MODE, LARGE_RETUNE, ("calib_mode", "tx_quad"), AUTO_MODE, LARGE_RETUNE], [915, 915]),
    ],
)
def test_a_radio_calibrates_when_the_linux_driver_does(start_emulator, connect_client, writes, bursts_mhz):
    pluto = start_emulator().receiver
    radio = connect_client(pluto)
    assert [radio.write(f"{PHY} {path}", value) for path, value in writes] == [0] * len(writes)
    assert [round(carrier_hz / 1e6) for carrier_hz in pluto.bursts_hz] == bursts_mhz


def test_calibration_transmits_at_full_drive_when_muted_and_powered_down(create_link):
    emulator, sender, receiver, half_scale_level = create_link()
    sender.write(f"{PHY} OUTPUT voltage0 hardwaregain", -89.75)
    sender.write(f"{PHY} OUTPUT altvoltage1 powerdown", 1)
    receiver.write(f"{PHY} INPUT voltage0 hardwaregain", 10)
    with emulator.receiver.pacer:  # Holds the lock, so that only the burst advances simulated time.
        emulator.receiver.air.render_pending()
        emulator.receiver.adc.open(None, 4096, 0b11, cyclic=False)
        pluto = emulator.transmitters[0]
        pluto.write(*pluto.get_device(PHY).find_file(["calib_mode"]), "tx_quad")
        emulator.receiver.air.run_until_buffered(emulator.receiver.radio, 4096)
        magnitudes = np.abs(np.frombuffer(emulator.receiver.adc.read_samples(4096), "<i2").astype(float).view(complex))
    assert magnitudes[100:2400] == pytest.approx(2 * abs(half_scale_level), rel=0.02)
    assert not magnitudes[2600:].any()
    assert not emulator.transmitters[0].on_air


def test_the_noise_figure_falls_where_the_low_noise_amplifier_steps_up(create_link):
    _, _, receiver, _ = create_link(snr_db=20)

    def measure_input_noise_db(gain_db):
        receiver.write(f"{PHY} INPUT voltage0 hardwaregain", gain_db)
        return 10 * np.log10(np.var(receiver.capture(1 << 14) / 2048)) - (gain_db - 30)

    nominal_noise_db = measure_input_noise_db(30)
    assert nominal_noise_db == pytest.approx(-26 - 20 + 10 * np.log10(2.5), abs=0.2)  # The bench's SNR is for 1 MS/s.
    assert [measure_input_noise_db(gain_db) - nominal_noise_db for gain_db in (20, 40, 55)] == pytest.approx(
        [3.7, -9, -10.6], abs=0.4
    )


def test_rssi_depends_on_the_signal_but_not_on_the_receive_gain(create_link):
    emulator, sender, receiver, half_scale_level = create_link()
    transmit_cyclic(emulator, sender, HALF_SCALE)

    def measure_rssi_db(radio, path, gain_db):
        radio.write(f"{PHY} {path} voltage0 hardwaregain", gain_db)
        return float(receiver.read(f"{PHY} INPUT voltage0 rssi").removesuffix(" dB"))

    expected_db = 30 - 20 * np.log10(abs(half_scale_level) / 2048)
    assert measure_rssi_db(receiver, "INPUT", 35) == pytest.approx(expected_db, abs=0.25)
    assert measure_rssi_db(sender, "OUTPUT", -30) == pytest.approx(expected_db + 10, abs=0.25)


def test_loopback_2_retransmits_the_received_samples(start_emulator, connect_client):
    emulator = start_emulator(devices=2)
    sender, repeater, receiver = (connect_client(pluto).tune() for pluto in (*emulator.transmitters, emulator.receiver))
    sender.write(f"{PHY} OUTPUT altvoltage1 frequency", 1_000_000_000)
    repeater.write(f"{PHY} OUTPUT altvoltage0 frequency", 1_000_000_000)
    transmit_cyclic(emulator, sender, 2**14 * np.exp(2j * np.pi * np.arange(1024) / 8))
    assert not receiver.capture().any()
    assert repeater.write(f"{PHY} DEBUG loopback", 2) == 0
    expected = np.abs(repeater.capture()).mean() * abs(emulator.true_gains([0])[1, 0])
    assert abs(np.fft.fft(receiver.capture())[512]) / 4096 == pytest.approx(expected, rel=0.03)
