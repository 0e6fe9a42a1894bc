"""The emulator's buffers, sample scaling, status bits and transmitted signals."""

import errno
import time

import numpy as np
import pytest

from tests.sim_backend.emulator.hardware.support import ADC, DAC, HALF_SCALE, PHY, transmit_cyclic

OPEN_TX, OPEN_RX = f"OPEN {DAC} 1024 00000003", f"OPEN {ADC} 1024 00000003"
RATE_HZ = 2.5e6

pytestmark = pytest.mark.usefixtures("no_idle_timeout")


def test_full_scale_is_32768_for_the_dac_and_2048_for_the_adc(create_link):
    emulator, sender, receiver, half_scale_level = create_link()
    transmit_cyclic(emulator, sender, HALF_SCALE)
    assert receiver.capture() == pytest.approx(half_scale_level, abs=1)
    sender.write(f"{PHY} OUTPUT voltage0 hardwaregain", -26)
    receiver.write(f"{PHY} INPUT voltage0 hardwaregain", 42)
    assert receiver.capture() == pytest.approx(half_scale_level * 10 ** (6 / 20), abs=1)
    receiver.write(f"{PHY} INPUT voltage0 hardwaregain", 73)
    assert set(receiver.capture().view(float)) <= {-2048, 2047}


def test_the_dac_drops_the_low_four_bits(create_link):
    emulator, sender, receiver, _ = create_link()
    receiver.write(f"{PHY} INPUT voltage0 hardwaregain", 73)
    transmit_cyclic(emulator, sender, np.full(1024, 15 + 15j))
    assert not receiver.capture().any()


def test_automatic_gain_brings_the_signal_into_range(create_link):
    emulator, sender, receiver, _ = create_link()
    transmit_cyclic(emulator, sender, HALF_SCALE)
    receiver.write(f"{PHY} INPUT voltage0 gain_control_mode", "slow_attack")
    assert np.abs(receiver.capture()) == pytest.approx(2048 * 10 ** (-14 / 20), rel=0.01)
    assert receiver.read(f"{PHY} INPUT voltage0 hardwaregain") != "30.000000 dB"


def test_cyclic_buffer_accepts_one_push_and_one_client(create_link, connect_client):
    emulator, sender, receiver, _ = create_link()
    transmit_cyclic(emulator, sender, HALF_SCALE)
    assert sender.push(HALF_SCALE) == -errno.EBUSY
    assert connect_client(emulator.transmitters[0]).send_command(OPEN_TX) == -errno.EBUSY
    assert sender.send_command(f"CLOSE {DAC}") == 0
    assert not receiver.capture().any()


def test_buffers_have_limits_and_their_count_is_fixed_while_one_is_open(create_link):
    emulator, sender, _, _ = create_link()
    assert sender.push(HALF_SCALE) == -errno.EBADF
    assert sender.send_command(f"CLOSE {DAC}") == -errno.ENXIO
    assert sender.send_command(f"OPEN {DAC} {2**24 + 2} 00000003") == -errno.ENOMEM
    assert sender.send_command(f"OPEN {DAC} 1024 0000000f") == -errno.EINVAL
    assert sender.send_command(OPEN_TX) == 0
    assert sender.push(np.zeros(1026)) == -errno.EINVAL
    assert (
        sender.send_command(f"SET {DAC} BUFFERS_COUNT 8") == 0
    )  # iiod's set_buffers_count loses the EBUSY as it retries.
    assert emulator.transmitters[0].dac.buffer_count == 4


@pytest.mark.parametrize("buffer_count", [None, 7])
def test_oldest_buffers_are_read_first_and_the_overflow_bit_is_sticky(create_link, buffer_count):
    emulator, sender, receiver, half_scale_level = create_link()
    if buffer_count:
        assert receiver.send_command(f"SET {ADC} BUFFERS_COUNT {buffer_count}") == 0
    assert receiver.send_command(OPEN_RX) == 0
    assert receiver.read_status(ADC) == 0
    emulator.advance(0.1)
    transmit_cyclic(emulator, sender, HALF_SCALE)
    levels = [receiver.refill(1024).mean() for _ in range(10)]
    assert levels == pytest.approx([0] * (buffer_count or 4) + [half_scale_level] * (10 - (buffer_count or 4)), abs=1)
    assert receiver.read_status(ADC) == 4
    receiver.clear_status(ADC, 3)
    assert receiver.read_status(ADC) == 4
    receiver.clear_status(ADC, 4)
    assert receiver.read_status(ADC) == 0


def test_underflow_bit_is_sticky_until_it_is_written(create_link):
    emulator, sender, _, _ = create_link()
    sender.send_command(OPEN_TX)
    sender.push(HALF_SCALE)
    assert sender.read_status(DAC) == 1  # From before the queue was primed.
    sender.clear_status(DAC, 1)
    sender.push(HALF_SCALE)
    assert sender.read_status(DAC) == 0
    emulator.advance(0.01)
    sender.push(HALF_SCALE)
    sender.clear_status(DAC, 6)
    assert sender.read_status(DAC) == 1


def test_a_push_waits_for_a_free_buffer(create_link):
    emulator, sender, _, _ = create_link()
    sender.send_command(f"OPEN {DAC} 50000 00000003")
    start_s = emulator.status()["time_s"]
    for _ in range(8):
        sender.push(np.zeros(50_000))
    assert emulator.status()["time_s"] - start_s >= (8 - 3) * 50_000 / RATE_HZ


def test_lock_step_streams_have_no_gap_despite_host_delays(create_link, connect_client):
    emulator, sender, receiver, half_scale_level = create_link()
    control = connect_client(emulator.receiver)
    receiver.send_command(OPEN_RX)
    sender.send_command(f"SET {DAC} BUFFERS_COUNT 16")
    sender.send_command(OPEN_TX)
    for _ in range(8):
        sender.push(HALF_SCALE)
    received = []
    for _ in range(40):
        for _ in range(10):
            control.send_command("PRINT") and control.reader.readline()
        received.append(receiver.refill(1024))
        sender.push(HALF_SCALE)
    assert np.concatenate(received[6:]) == pytest.approx(half_scale_level, abs=1)
    assert control.read_status(ADC) == 0


def test_wall_clock_commands_take_a_millisecond_and_late_data_underflows(create_link):
    _, sender, _, _ = create_link({"lock_step": False})
    sender.send_command(OPEN_TX)
    sender.push(HALF_SCALE)
    sender.clear_status(DAC, 1)
    started_s = time.monotonic()
    for _ in range(20):
        sender.send_command("TIMEOUT 2500")
    assert time.monotonic() - started_s >= 0.02  # A lower bound, so machine load cannot fail it.
    assert sender.read_status(DAC) == 1


def test_a_second_client_restarts_the_stream(create_link, connect_client):
    emulator, sender, receiver, _ = create_link()
    sender.send_command(f"OPEN {DAC} 1000000 00000003")
    sender.push(np.full(1_000_000, 2**14))
    assert connect_client(emulator.transmitters[0]).send_command(OPEN_TX) == 0
    assert not receiver.capture().any()
    assert sender.push(np.zeros(2048)) == 0  # The shared buffer does not shrink to the second client's size.


def test_writing_to_a_tone_generator_disconnects_an_open_buffer(create_link, connect_client):
    emulator, sender, receiver, _ = create_link()
    transmit_cyclic(emulator, sender, HALF_SCALE)
    assert connect_client(emulator.transmitters[0]).write(f"{DAC} OUTPUT altvoltage0 raw", 0) == 0
    assert not receiver.capture().any()


def test_configured_tones_are_transmitted_once_the_buffer_closes(create_link):
    emulator, sender, receiver, half_scale_level = create_link()
    transmit_cyclic(emulator, sender, np.zeros(1024))
    for channel in ("TX1_I_F1", "TX1_Q_F1"):
        sender.write(f"{DAC} OUTPUT {channel} frequency", 312_500)
        sender.write(f"{DAC} OUTPUT {channel} scale", 0.5)
    assert not receiver.capture().any()
    sender.send_command(f"CLOSE {DAC}")
    assert abs(np.fft.fft(receiver.capture())[512]) == pytest.approx(4096 * abs(half_scale_level), rel=0.01)


def test_the_carrier_leaks_until_its_oscillator_is_powered_down(create_link):
    emulator, sender, receiver, half_scale_level = create_link(impairments={"all": False, "leakage_dbc": -20})
    sender.write(f"{PHY} OUTPUT altvoltage1 frequency", 915_000_000 + 312_500)
    assert abs(np.fft.fft(receiver.capture())[512]) / 4096 == pytest.approx(abs(half_scale_level) / 20, rel=0.05)
    assert emulator.transmitters[0].on_air
    sender.write(f"{PHY} OUTPUT altvoltage1 powerdown", 1)
    assert abs(np.fft.fft(receiver.capture())[512]) < 1e-6
    assert not emulator.transmitters[0].on_air


@pytest.mark.parametrize(
    "writes",
    [
        [("OUTPUT altvoltage1 frequency", 915_000_000)],
        [("OUTPUT voltage0 sampling_frequency", 2_500_000)],
        [("OUTPUT altvoltage1 powerdown", 1), ("OUTPUT altvoltage1 powerdown", 0)],
    ],
)
def test_the_carriers_angle_is_random_after_each_change(create_link, writes):
    emulator, sender, receiver, _ = create_link(impairments={"all": False, "random_start": True})
    transmit_cyclic(emulator, sender, HALF_SCALE)
    assert receiver.capture()[-1] == receiver.capture()[-1]
    phasors = []
    for _ in range(12):
        for path, value in writes:
            sender.write(f"{PHY} {path}", value)
        phasors.append(np.sign(receiver.capture()[-1]))
    assert abs(np.mean(phasors)) < 0.6


@pytest.mark.parametrize(
    ("path", "value", "expected_tones_hz"),
    [
        (f"{PHY} OUTPUT voltage0 sampling_frequency", 4_000_000, [400_000]),
        (f"{PHY} OUTPUT voltage0 sampling_frequency", 20_000_000, []),
        (f"{DAC} OUTPUT voltage0 sampling_frequency", 312_500, [31_250]),
        (f"{PHY} xo_correction", 40_001_000, [250_000 - 22_881]),
        (f"{PHY} OUTPUT altvoltage1 frequency", 2_400_000_000, []),
    ],
)
def test_received_tone_frequency_follows_both_radios_settings(create_link, path, value, expected_tones_hz):
    emulator, sender, receiver, half_scale_level = create_link()
    assert sender.write(path, value) == 0
    transmit_cyclic(emulator, sender, 2**14 * np.exp(0.2j * np.pi * np.arange(1000)))
    received = receiver.capture()
    if not expected_tones_hz:
        assert np.abs(received).max() < 2
        return
    lag_product = np.vdot(received[:-1], received[1:])
    assert np.angle(lag_product) / (2 * np.pi) * RATE_HZ == pytest.approx(expected_tones_hz[0], abs=20)
    assert np.abs(received) == pytest.approx(abs(half_scale_level), abs=1.5)
