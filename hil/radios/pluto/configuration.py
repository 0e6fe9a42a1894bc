"""Configures a Pluto from any previous state to the bench's settings, validating and reading back each value."""

from hil.errors import BenchError
from hil.radios.pluto.connection import (
    ADC,
    CALIBRATION_MODE,
    DAC,
    ENSM_MODE,
    MUTED_DB,
    PHY,
    TX_GAIN,
    TX_LO,
    TX_LO_POWERDOWN,
    Attribute,
    Connection,
)
from hil.radios.pluto.settings import PlutoSettings, TransmitterEntry

TOLERANCE_HZ = 10
"""The synthesizers have a resolution of a few hertz."""
IDLE_LO_RATIO = 1.25
"""Of an idle RX LO to the carrier. Each LO is a VCO divided by a power of two, so the VCOs differ by 20% or more."""

RECALIBRATION_STEP_HZ = 100e6
"""The Linux driver's `auto` mode recalibrates the transmitter after a larger frequency step."""

SAMPLE_RATE = Attribute("voltage0", False, "sampling_frequency")
RX_LO = Attribute("altvoltage0", True, "frequency")
RX_GAIN = Attribute("voltage0", False, "hardwaregain")
RX_GAIN_MODE = Attribute("voltage0", False, "gain_control_mode")


def configure_common(connection: Connection, settings: PlutoSettings) -> None:
    """Apply the settings that both directions share. The transmitter is left muted."""
    connection.mute()
    # Otherwise each change of rate, filter or bandwidth runs the TX quadrature calibration, which transmits at full
    # drive at the TX LO's frequency. This mode is kept until the radio is silenced: the `auto` mode tracks only its own
    # calibrations, and would calibrate again at the first carrier correction.
    connection.write(CALIBRATION_MODE, "manual_tx_quad")
    connection.stop_tones()
    _disable_test_modes(connection)
    # A change of rate, bandwidth or band runs a calibration, which fails while an oscillator is off.
    connection.set_value(TX_LO_POWERDOWN, 0)
    connection.set_value(RX_LO._replace(name="powerdown"), 0)
    _set_sample_rate(connection, round(settings.sample_rate_hz))


def _disable_test_modes(connection: Connection) -> None:
    """Disable loopback and enter the `fdd` mode, which another program may have changed."""
    with connection.translate_errors("turn its loopback off"):
        if (loopback := connection.devices[PHY].debug_attrs.get("loopback")) and loopback.value.strip() != "0":
            loopback.value = "0"
    if connection.read(ENSM_MODE) != "fdd":
        connection.write(ENSM_MODE, "fdd")


def _set_sample_rate(connection: Connection, rate_hz: int) -> None:
    import adi  # Imported only after libiio has been validated.

    # The radio's listed range applies only to the current FIR filter, which this replaces.
    with connection.translate_errors(
        f"set {SAMPLE_RATE} and its FIR filter on firmware {connection.context_attributes.get('fw_version')}"
    ):
        adi.Pluto(connection.context).sample_rate = rate_hz
    actual_hz = connection.verify_value(SAMPLE_RATE, rate_hz, TOLERANCE_HZ)
    for device in (ADC, DAC):
        stream_rate = SAMPLE_RATE._replace(device=device, is_output=device == DAC)
        if (
            connection.has_attribute(stream_rate) and float(connection.read(stream_rate)) < rate_hz / 2
        ):  # The FPGA's 8x stage was left on.
            connection.set_value(stream_rate, actual_hz, TOLERANCE_HZ)


def _set_carrier_and_bandwidth(connection: Connection, oscillator: Attribute, settings: PlutoSettings) -> None:
    for carrier_hz in settings.carriers_hz or ():
        connection.validate_setting("carriers_hz", oscillator, round(carrier_hz))
    bandwidth = Attribute("voltage0", oscillator == TX_LO, "rf_bandwidth")
    for key, attribute, value_hz in (
        ("carrier_hz", oscillator, round(settings.carrier_hz)),
        ("sample_rate_hz", bandwidth, round(settings.sample_rate_hz)),
    ):
        connection.validate_setting(key, attribute, value_hz)
        connection.set_value(attribute, value_hz, TOLERANCE_HZ)


def tune_transmitter(connection: Connection, settings: PlutoSettings, entry: TransmitterEntry) -> None:
    """Tune and calibrate the transmitter, which sends one burst on the bench's carrier.

    `entry.gain_db` is validated, but the transmitter stays muted until its stream opens.
    """
    connection.validate_setting("gain_db", TX_GAIN, entry.gain_db)
    _set_carrier_and_bandwidth(connection, TX_LO, settings)
    calibrate_transmitter(connection)


def calibrate_transmitter(connection: Connection) -> None:
    """Run the TX quadrature calibration, which sends a short burst at full drive at the TX LO's frequency."""
    connection.write(CALIBRATION_MODE, "tx_quad")


def detune_idle_receiver(connection: Connection, carrier_hz: float) -> None:
    """Tune an unused RX LO away from `carrier_hz`, so that it does not pull the TX LO.

    The Linux driver prevents pulling only when the two LOs are equal.
    """
    above_hz = carrier_hz * IDLE_LO_RATIO
    parked_hz = above_hz if above_hz <= connection.read_range(RX_LO).high else carrier_hz / IDLE_LO_RATIO
    connection.set_value(RX_LO, round(parked_hz), TOLERANCE_HZ)


def tune_receiver(connection: Connection, settings: PlutoSettings) -> None:
    """Tune the receiver, and set its manual gain and its tracking loops from `settings.receiver`."""
    entry = settings.receiver
    if not connection.has_attribute(RX_GAIN._replace(channel=f"voltage{settings.antennas - 1}")):
        raise BenchError(
            f"{connection.name} has one receive channel, but antennas is {settings.antennas}; "
            "on a Pluto Rev C or D or a Pluto+, run `fw_setenv attr_val ad9361`, `fw_setenv compatible ad9361` and "
            "`fw_setenv mode 2r2t`, and restart it: with ad9364, the boot loader resets the mode to 1r1t"
        )
    _set_carrier_and_bandwidth(connection, RX_LO, settings)
    for antenna_index in range(settings.antennas):
        connection.set_option(RX_GAIN_MODE._replace(channel=f"voltage{antenna_index}"), "manual")
    for carrier_hz in reversed(settings.all_carriers_hz):  # Detects now a gain that is invalid in any of the bands.
        retune_receiver(connection, settings, carrier_hz)
    for name, is_enabled in (
        ("quadrature_tracking_en", entry.quadrature_tracking),
        ("rf_dc_offset_tracking_en", entry.dc_tracking),
        ("bb_dc_offset_tracking_en", entry.dc_tracking),
    ):
        connection.set_value(Attribute("voltage0", False, name), int(is_enabled))


def retune_receiver(connection: Connection, settings: PlutoSettings, carrier_hz: float) -> None:
    """Tune the RX LO to `carrier_hz`, and set the gains again, because each band has its own gain table."""
    connection.set_value(RX_LO, round(carrier_hz), TOLERANCE_HZ)
    connection.validate_setting("gain_db", RX_GAIN, settings.receiver.gain_db)
    for antenna_index in range(settings.antennas):
        connection.set_value(RX_GAIN._replace(channel=f"voltage{antenna_index}"), settings.receiver.gain_db)


def retune_transmitter(connection: Connection, carrier_hz: float, gain_db: float, *, calibrate: bool = False) -> float:
    """Mute, tune the TX LO to `carrier_hz`, optionally calibrate, and set `gain_db`. Return the actual frequency.

    The Linux driver writes the VCO frequency and then its divider, without muting, so a step from 915 to 2450 MHz
    passes 1225 MHz. `carrier_hz` is clamped to the LO's range. After an error the transmitter stays muted.
    """
    min_hz, _, max_hz = connection.read_range(TX_LO)
    connection.write(TX_GAIN, MUTED_DB)
    actual_hz = connection.set_value(TX_LO, round(min(max(carrier_hz, min_hz), max_hz)), TOLERANCE_HZ)
    if calibrate:
        calibrate_transmitter(connection)
    connection.set_value(TX_GAIN, gain_db)
    return actual_hz
