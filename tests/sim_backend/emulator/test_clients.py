"""Unmodified third-party clients, run against the emulator."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

IMPAIRED_BENCH = {"impairments": True, "clock": "stock", "snr_db": 35}


@pytest.mark.needs("libiio-utils")
def test_iio_info_reads_every_attribute(start_emulator):
    listing = subprocess.run(
        ["iio_info", "-u", start_emulator().receiver.uri], capture_output=True, text=True, timeout=60
    )
    assert (listing.returncode, listing.stderr) == (0, "")
    assert "ERROR" not in listing.stdout
    for text in ("PlutoSDR Rev.C", "ad9361-phy", "cf-ad9361-lpc (buffer capable)", "le:S12/16>>0", "71.000000 dB"):
        assert text in listing.stdout


@pytest.mark.needs("libiio0")
@pytest.mark.parametrize("lock_step", [True, False])
def test_a_plain_pyadi_script_sends_a_tone_from_one_radio_to_another(start_emulator, lock_step):
    import adi

    emulator = start_emulator({"lock_step": lock_step}, **IMPAIRED_BENCH)
    sender, receiver = adi.Pluto(emulator.transmitters[0].uri), adi.Pluto(emulator.receiver.uri)
    sender.sample_rate = receiver.sample_rate = 1_000_000
    sender.tx_lo = receiver.rx_lo = 915_000_000
    sender.tx_hardwaregain_chan0, sender.tx_cyclic_buffer = -20, True
    receiver.gain_control_mode_chan0, receiver.rx_hardwaregain_chan0, receiver.rx_buffer_size = "manual", 30, 10_000
    sender.tx(2**14 * np.exp(2j * np.pi * 0.2 * np.arange(1000)))
    received = receiver.rx()[2000:]
    sender.tx_destroy_buffer()
    receiver.rx_destroy_buffer()

    offset_hz = np.angle(np.vdot(received[:-1], received[1:])) / (2 * np.pi) * 1e6 - 200e3
    assert 100 < abs(offset_hz) < 50e-6 * 915e6
    assert np.abs(received).mean() == pytest.approx(1024 * abs(emulator.true_gains([0])[0, 0]), rel=0.1)


@pytest.mark.needs("libiio0")
def test_one_radio_receives_its_tone_generator_and_its_digital_loopback(start_emulator):
    import adi

    radio = adi.Pluto(start_emulator(**IMPAIRED_BENCH).receiver.uri)
    radio.sample_rate, radio.rx_lo, radio.tx_lo = 4_000_000, 2_000_000_000, 2_000_000_000
    radio.dds_single_tone(-500_000, 0.5)
    assert np.fft.fftfreq(1024)[np.argmax(np.abs(np.fft.fft(radio.rx())))] == -1 / 8
    radio.rx_destroy_buffer()

    radio.loopback, radio.tx_cyclic_buffer, radio.rx_buffer_size = 1, True, 8192
    ramp = np.arange(1024) * (1 - 1j)
    radio.tx(16 * ramp)
    received = radio.rx()[-1024:]
    radio.tx_destroy_buffer()
    radio.rx_destroy_buffer()
    assert np.array_equal(received, np.roll(ramp, -int(received[0].real)))


@pytest.mark.needs("gnuradio")
@pytest.mark.parametrize("rate_hz", [1_000_000, 400_000])
def test_gnu_radios_pluto_blocks_pass_a_tone(start_emulator, tmp_path, rate_hz):
    emulator, output_path = start_emulator(**IMPAIRED_BENCH | {"clock": "shared"}), tmp_path / "received.c64"
    uris = emulator.transmitters[0].uri, emulator.receiver.uri
    command = ["/usr/bin/python3", Path(__file__).with_name("pluto_blocks.py"), *uris, str(rate_hz), output_path]
    flowgraph = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert flowgraph.returncode == 0, flowgraph.stderr
    assert "Unable" not in flowgraph.stdout + flowgraph.stderr
    assert float(emulator.receiver.value("in_voltage_sampling_frequency")) in (rate_hz, 8 * rate_hz)

    spectra = np.abs(np.fft.fft(np.fromfile(output_path, np.complex64).reshape(-1, 4096))) / 4096
    tone_amplitude = np.median(spectra[:, 512])
    assert tone_amplitude == pytest.approx(0.5 * abs(emulator.true_gains([0])[0, 0]), rel=0.1)
    assert np.median(np.delete(spectra, 512, axis=1).max(axis=1)) < tone_amplitude / 30
