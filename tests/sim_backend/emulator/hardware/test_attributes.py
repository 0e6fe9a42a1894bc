"""A Pluto's attribute ranges and error replies, as its Linux driver and iiod define them."""

import errno
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sim_backend.emulator.hardware.sysfs import CommandError, parse_number

PHY = "ad9361-phy"
TX_LO, RX_LO = f"{PHY} OUTPUT altvoltage1", f"{PHY} OUTPUT altvoltage0"
TX, RX = f"{PHY} OUTPUT voltage0", f"{PHY} INPUT voltage0"
FIR = "RX 3 GAIN -6 DEC 4\nTX 3 GAIN 0 INT 4\n" + "-15,-15\n" * 128


@pytest.fixture
def radio(start_emulator, connect_client):
    return connect_client(start_emulator().receiver)


def test_a_radio_starts_in_its_power_up_state(start_emulator, connect_client):
    pluto = start_emulator().receiver
    radio = connect_client(pluto)
    assert radio.read(f"{RX} sampling_frequency") == "30720000"
    assert radio.read(f"{RX} gain_control_mode") == "slow_attack"
    assert radio.read(f"{TX} hardwaregain") == "-10.000000 dB"
    assert radio.read(f"{TX_LO} frequency") == "2449999998"
    assert pluto.on_air


@pytest.mark.parametrize(
    ("path", "value", "error"),
    [
        (f"{TX_LO} frequency", 324_999_999, errno.EINVAL),
        (f"{RX_LO} frequency", 3_800_000_001, errno.EINVAL),
        (f"{RX_LO} frequency", "915e6", errno.EINVAL),
        (f"{TX} hardwaregain", 0.25, errno.EINVAL),
        (f"{TX} hardwaregain", -90, errno.EINVAL),
        (f"{RX} hardwaregain", 30, errno.EOPNOTSUPP),
        (f"{RX} sampling_frequency", 1_000_000, errno.EINVAL),
        (f"{RX} sampling_frequency", 61_440_001, errno.EINVAL),
        (f"{RX} gain_control_mode", "auto", errno.EINVAL),
        (f"{RX} filter_fir_en", 1, errno.EINVAL),
        (f"{RX} hardwaregain_available", 1, errno.EACCES),
        (f"{PHY} filter_fir_config", "1,2", errno.EINVAL),
        (f"{PHY} xo_correction", 41_000_000, errno.EINVAL),
        ("cf-ad9361-lpc INPUT voltage0 sampling_frequency", 1_000_000, errno.EINVAL),
        (f"{PHY} INPUT temp0 input", 1, errno.EACCES),
        (f"{PHY} trx_rate_governor", "fast", errno.EINVAL),
        ("cf-ad9361-lpc INPUT voltage1 calibscale", 3, errno.EINVAL),
        (f"{RX} gain", 1, errno.ENOENT),
        ("xadc INPUT temp0 raw", 1, errno.ENODEV),
    ],
)
def test_invalid_write_is_rejected_and_changes_nothing(radio, path, value, error):
    initial_value = radio.read(path)
    assert radio.write(path, value) == -error
    assert radio.read(path) == initial_value


@pytest.mark.parametrize(
    ("path", "value", "read_back"),
    [
        (f"{TX} hardwaregain", -10.3, "-10.250000 dB"),
        (f"{TX_LO} frequency", 2_450_000_000, "2449999998"),
        (f"{TX} rf_bandwidth", 40_000_000, "20000000"),
        (f"{PHY} OUTPUT voltage3 rf_bandwidth", 1000, "200000"),
        (f"{PHY} OUTPUT TX_LO powerdown", 1, "1"),
        (f"{PHY} calib_mode", "manual_tx_quad", "manual_tx_quad 26"),
        (f"{PHY} calib_mode", "rf_dc_offs", "auto"),
        (f"{PHY} trx_rate_governor", "highest_osr", "highest_osr"),
        ("cf-ad9361-dds-core-lpc OUTPUT voltage1 calibphase", -0.25, "-0.250000"),
    ],
)
def test_values_read_back_as_the_chip_rounds_them(radio, path, value, read_back):
    assert radio.write(path, value) == 0
    assert radio.read(path) == read_back


def test_low_sample_rates_require_the_fir_filter_to_stay_enabled(radio):
    assert radio.write(f"{PHY} filter_fir_config", FIR) == 0
    assert radio.write(f"{PHY} INPUT out voltage_filter_fir_en", 1) == 0
    assert radio.read(f"{RX} sampling_frequency_available") == "[520833 1 61440000]"
    assert radio.write(f"{RX} sampling_frequency", 1_000_000) == 0
    assert radio.read(f"{TX} sampling_frequency") == "1000000"
    assert radio.read("cf-ad9361-lpc INPUT voltage0 sampling_frequency_available") == "1000000 125000 "
    assert radio.write(f"{RX} filter_fir_en", 0) == -errno.EINVAL


def test_receive_gain_range_depends_on_the_band(radio):
    radio.write(f"{RX} gain_control_mode", "manual")
    assert radio.write(f"{RX} hardwaregain", 73) == -errno.EINVAL
    radio.write(f"{RX_LO} frequency", 915_000_000)
    assert radio.write(f"{RX} hardwaregain", 73) == 0


def test_sleep_mode_rejects_settings_and_alert_mode_accepts_them(radio):
    settings = [(f"{TX} hardwaregain", -30), (f"{TX_LO} powerdown", 1), (f"{RX} sampling_frequency", 3_000_000)]
    for mode, expected_reply in (("sleep", -errno.EINVAL), ("alert", 0)):
        assert radio.write(f"{PHY} ensm_mode", mode) == 0
        assert [radio.write(*setting) for setting in settings] == [expected_reply] * 3


def test_carrier_above_the_ad9363_range_selects_the_ad9364(start_emulator, connect_client):
    assert connect_client(start_emulator(carrier_hz=5.8e9).receiver).write(f"{RX_LO} frequency", 5_800_000_000) == 0


def test_the_context_is_marked_as_emulated_and_each_radio_has_its_own_serial(start_emulator, connect_client):
    emulator, serials = start_emulator(devices=2), set()
    for pluto in (emulator.receiver, *emulator.transmitters):
        radio = connect_client(pluto)
        context = ElementTree.fromstring(radio.reader.read(radio.send_command("PRINT")))
        context_attributes = {node.get("name"): node.get("value") for node in context.iter("context-attribute")}
        assert "airsum,emulated" in context_attributes
        serials.add(context_attributes["hw_serial"])
    assert len(serials) == 3


def test_writes_are_logged_and_errors_can_be_injected(start_emulator, connect_client):
    pluto = start_emulator().receiver
    radio = connect_client(pluto)
    pluto.refusals["out_altvoltage0_RX_LO_frequency"] = errno.EIO
    assert radio.write(f"{RX_LO} frequency", 915_000_000) == -errno.EIO
    assert radio.write(f"{TX} hardwaregain", -30) == 0
    assert list(pluto.writes) == [("out_voltage0_hardwaregain", "-30")]
    assert pluto.value("out_voltage0_hardwaregain") == "-30.000000 dB"


@pytest.mark.parametrize(
    "line",
    [
        "ZPRINT",
        "BINARY",
        "READ",
        "TIMEOUT soon",
        f"OPEN {PHY} 4 00000003",
        "OPEN cf-ad9361-lpc -4 3",
        "SET cf-ad9361-lpc BUFFERS_COUNT 0",
        "\xff",
    ],
)
def test_invalid_command_is_rejected_and_the_connection_stays_open(radio, line):
    assert radio.send_command(line) == -errno.EINVAL
    assert radio.send_command("\r\nTIMEOUT 2500") == 0


@pytest.mark.slow
@given(st.text("0123456789+-. edB²٣", max_size=6) | st.text(max_size=4))
def test_parse_number_returns_a_value_in_range_or_raises_command_error(text):
    try:
        value = parse_number(text, -100, 100)
    except CommandError:
        return
    assert value == float(text.removesuffix("dB"))
    assert abs(value) <= 100
