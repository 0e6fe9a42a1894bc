"""The `ad9361-phy` device: oscillators, gains, rates and filters, with a Pluto's ranges and power-up values."""

import errno
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from sim_backend.emulator.hardware.calibration import Calibration
from sim_backend.emulator.hardware.emissions import (
    MUTED_DB,
    Emission,
    EmissionLog,
    compute_lo_divider,
    compute_transient_hz,
)
from sim_backend.emulator.hardware.front_end import NOMINAL_RX_GAIN_DB, NOMINAL_TX_GAIN_DB, FrontEnd
from sim_backend.emulator.hardware.sysfs import (
    AttributeFile,
    Channel,
    Device,
    create_choice_file,
    create_constant_file,
    create_number_file,
    parse_number,
    reject_command,
)
from sim_backend.waveform.air import SimulatedAir
from sim_backend.waveform.hardware.radio import Chain, Radio, ReceiveChain

CRYSTAL_HZ = 40_000_000
CRYSTAL_TRIM_HZ = 8000
MIN_RATE_HZ, MAX_RATE_HZ = 25_000_000 // 12, 61_440_000
POWER_UP_DB = -10
BURST_S = 1e-3
TEMPERATURE_MILLI_C = 35_000
GAIN_MODES = ("slow_attack", "manual", "fast_attack", "hybrid")
RX_PORTS = "A_BALANCED B_BALANCED C_BALANCED A_N A_P B_N B_P C_N C_P TX_MONITOR1 TX_MONITOR2 TX_MONITOR1_2"
"""A Pluto lists all of the chip's ports, but is locked to the first."""
_WRITABLE_IN_SLEEP_MODE = (
    "ensm_mode",
    "filter_fir_config",
    "in_voltage0_gain_control_mode",
    "in_voltage1_gain_control_mode",
    "in_voltage0_rf_port_select",
    "in_voltage1_rf_port_select",
    "out_voltage0_rf_port_select",
)


@dataclass(frozen=True)
class ChipLimits:
    """The tuning range and maximum bandwidth of a transceiver model."""

    name: str
    min_rx_hz: int
    min_tx_hz: int
    max_carrier_hz: int
    max_bandwidth_hz: int


AD9363 = ChipLimits("ad9363a", 325_000_000, 325_000_000, 3_800_000_000, 20_000_000)
AD9364 = ChipLimits("ad9364", 70_000_000, 46_875_001, 6_000_000_000, 56_000_000)


def quantize_frequency_hz(requested_hz: float) -> float:
    """Return the frequency nearest to `requested_hz` of a fractional-N PLL on 80 MHz, with a VCO of 6 to 12 GHz."""
    step_hz = 2 * CRYSTAL_HZ / 8_388_593 / compute_lo_divider(requested_hz)
    return float(round(requested_hz / step_hz) * step_hz)


def _format_range(minimum: float, maximum: float) -> str:
    return f"[{minimum} 1 {maximum}]"


class Transceiver:
    """The transceiver of `radio`. It starts in the power-up state: both LOs on, and automatic gain control.

    `advance_time(duration_s)` advances simulated time. With a `channel_count` of 2, the second transmit channel stores
    its gain, but has no antenna.
    """

    def __init__(
        self,
        air: SimulatedAir,
        radio: Radio,
        chip: ChipLimits,
        advance_time: Callable[[float], None],
        channel_count: int,
    ) -> None:
        self._air, self._radio, self._chip, self._advance_time = air, radio, chip, advance_time
        radio.rx.tune(quantize_frequency_hz(2.4e9))
        radio.tx.tune(quantize_frequency_hz(2.45e9))
        self._tx_gain_db: float = POWER_UP_DB
        self.emission_log = EmissionLog(Emission(radio.tx.carrier_hz, POWER_UP_DB))
        self._rx_channels = radio.rx_channels[:channel_count]
        self._front_end = FrontEnd(air, radio)
        self.calibration = Calibration(radio.tx, self._send_calibration_burst)
        self._crystal_hz = CRYSTAL_HZ
        self._fir_tap_count, self._fir_factor, self._is_fir_enabled = 0, 1, False
        self.rate_hz = 30_720_000
        self._fpga_factors: dict[Chain, int] = {radio.rx: 1, radio.tx: 1}
        self.device = Device(
            "ad9361-phy",
            [
                Channel("altvoltage0", True, "RX_LO"),
                Channel("altvoltage1", True, "TX_LO"),
                *(Channel(f"voltage{index}", output) for output in (False, True) for index in range(channel_count)),
                Channel("voltage3", True),
                Channel("out", False),
                Channel("temp0", False),
            ],
            self._create_oscillator_files("out_altvoltage0_RX_LO", radio.rx, chip.min_rx_hz)
            | self._create_oscillator_files("out_altvoltage1_TX_LO", radio.tx, chip.min_tx_hz)
            | self._create_baseband_files("in", radio.rx, 56_000_000)
            | self._create_baseband_files("out", radio.tx, 40_000_000)
            | self.calibration.create_files()
            | self._create_common_files()
            | {name: file for index in range(channel_count) for name, file in self._create_rx_files(index).items()}
            | (
                {"out_voltage1_hardwaregain": create_number_file(POWER_UP_DB, MUTED_DB, 0, " dB")}
                if channel_count > 1
                else {}
            ),
            debug_files={"loopback": create_choice_file("0", "1", "2", on_change=self._apply_modes)},
        )
        self._apply_rates()
        for chain in self._rx_channels:
            chain.gain = 10 ** ((self._rx_gain_range_db[1] - NOMINAL_RX_GAIN_DB) / 20)
        self._apply_modes()
        self._set_tx_gain(str(POWER_UP_DB))

    def power_off(self) -> None:
        self._set_crystal(str(CRYSTAL_HZ))
        self._radio.tx.powered = self._radio.rx.powered = False

    def is_blocked_by_sleep_mode(self, file: AttributeFile) -> bool:
        """Return whether the `sleep` mode blocks a write to `file`. In it, the driver rejects nearly every setting."""
        settings = (setting for name, setting in self.device.files.items() if name not in _WRITABLE_IN_SLEEP_MODE)
        return self._has_value("ensm_mode", "sleep") and any(file is setting for setting in settings)

    def create_stream_rate_files(self, direction: str, chain: Chain) -> dict[str, AttributeFile]:
        """Return the sample rate files of a streaming device, whose FPGA stage can divide the rate by a further 8."""

        def write(text: str) -> None:
            requested_hz = parse_number(text)
            factors = [factor for factor in (1, 8) if abs(requested_hz - self.rate_hz / factor) < 1]
            self._fpga_factors[chain] = factors[0] if factors else reject_command()
            self._apply_rates()

        return {
            f"{direction}_voltage_sampling_frequency": AttributeFile(lambda: int(chain.rate_hz), write),
            f"{direction}_voltage_sampling_frequency_available": AttributeFile(
                lambda: f"{self.rate_hz} {self.rate_hz // 8} "
            ),
        }

    def _create_oscillator_files(self, stem: str, chain: Chain, min_hz: int) -> dict[str, AttributeFile]:
        def tune(text: str) -> None:
            carrier_hz = quantize_frequency_hz(parse_number(text, min_hz, self._chip.max_carrier_hz))
            if chain is self._radio.tx:
                self._record_emission(compute_transient_hz(chain.carrier_hz, carrier_hz))
            chain.tune(carrier_hz)
            self._apply_modes()
            if chain is self._radio.tx:
                self.calibration.handle_carrier_change()

        return {
            # The driver stores carrier frequencies in steps of 2 Hz.
            f"{stem}_frequency": AttributeFile(lambda: int(chain.carrier_hz) & ~1, tune),
            f"{stem}_frequency_available": create_constant_file(_format_range(min_hz, self._chip.max_carrier_hz)),
            f"{stem}_powerdown": create_choice_file("0", "1", on_change=self._apply_modes),
        }

    def _create_baseband_files(self, direction: str, chain: Chain, max_bandwidth_hz: int) -> dict[str, AttributeFile]:
        bandwidth_hz = 18_000_000

        def set_bandwidth(text: str) -> None:
            nonlocal bandwidth_hz
            requested_hz = min(max(int(parse_number(text, 0)), 200_000), max_bandwidth_hz, self._chip.max_bandwidth_hz)
            if requested_hz != bandwidth_hz:
                bandwidth_hz = requested_hz
                chain.tune(chain.carrier_hz)
                self.calibration.handle_baseband_change()

        return {
            f"{direction}_voltage_rf_bandwidth": AttributeFile(lambda: bandwidth_hz, set_bandwidth),
            f"{direction}_voltage_rf_bandwidth_available": create_constant_file(
                _format_range(200_000, max_bandwidth_hz)
            ),
            f"{direction}_voltage_sampling_frequency": AttributeFile(lambda: self.rate_hz, self._set_rate),
            f"{direction}_voltage_sampling_frequency_available": AttributeFile(
                lambda: _format_range(self._min_rate_hz, MAX_RATE_HZ)
            ),
            f"{direction}_voltage_filter_fir_en": AttributeFile(
                lambda: int(self._is_fir_enabled), self._set_fir_enabled
            ),
        }

    def _create_rx_files(self, index: int) -> dict[str, AttributeFile]:
        chain, stem = self._rx_channels[index], f"in_voltage{index}"
        return {
            f"{stem}_gain_control_mode": create_choice_file(*GAIN_MODES, on_change=self._apply_modes),
            f"{stem}_hardwaregain": AttributeFile(
                _create_gain_reader(chain, NOMINAL_RX_GAIN_DB, 1), partial(self._set_rx_gain, chain)
            ),
            f"{stem}_hardwaregain_available": AttributeFile(lambda: _format_range(*self._rx_gain_range_db)),
            f"{stem}_rf_port_select": create_choice_file("A_BALANCED"),
            f"{stem}_rssi": AttributeFile(lambda: f"{self._front_end.measure_rssi_db(index):.2f} dB"),
        }

    def _create_common_files(self) -> dict[str, AttributeFile]:
        tx = self._radio.tx
        tracking = ("quadrature", "rf_dc_offset", "bb_dc_offset")
        return {
            "in_out_voltage_filter_fir_en": AttributeFile(lambda: int(self._is_fir_enabled), self._set_fir_enabled),
            "in_voltage_gain_control_mode_available": create_constant_file(" ".join(GAIN_MODES)),
            "in_voltage_rf_port_select_available": create_constant_file(RX_PORTS),
            "in_temp0_input": create_constant_file(TEMPERATURE_MILLI_C),
            **{f"in_voltage_{loop}_tracking_en": create_choice_file("1", "0") for loop in tracking},
            "out_voltage0_hardwaregain": AttributeFile(
                _create_gain_reader(tx, NOMINAL_TX_GAIN_DB, 0.25), self._set_tx_gain
            ),
            "out_voltage0_hardwaregain_available": create_constant_file(f"[{MUTED_DB:f} 0.250000 0.000000]"),
            "out_voltage0_rf_port_select": create_choice_file("A"),
            "out_voltage_rf_port_select_available": create_constant_file("A B"),
            "out_voltage0_rssi": create_constant_file("0.00 dB"),
            "ensm_mode": create_choice_file("fdd", "alert", "wait", "sleep", on_change=self._apply_modes),
            "ensm_mode_available": create_constant_file("sleep wait alert fdd pinctrl pinctrl_fdd_indep"),
            "trx_rate_governor": create_choice_file("nominal", "highest_osr"),
            "trx_rate_governor_available": create_constant_file("nominal highest_osr"),
            "filter_fir_config": AttributeFile(self._describe_fir, self._load_fir),
            "rx_path_rates": AttributeFile(lambda: self._format_path_rates("ADC", "R2", "R1", "RF", "RXSAMP")),
            "tx_path_rates": AttributeFile(lambda: self._format_path_rates("DAC", "T2", "T1", "TF", "TXSAMP")),
            "xo_correction": AttributeFile(lambda: self._crystal_hz, self._set_crystal),
            "xo_correction_available": create_constant_file(
                _format_range(CRYSTAL_HZ - CRYSTAL_TRIM_HZ, CRYSTAL_HZ + CRYSTAL_TRIM_HZ)
            ),
        }

    def _has_value(self, name: str, expected: str) -> bool:
        return (self.device.files | self.device.debug_files)[name].read() == expected

    def _apply_modes(self) -> None:
        radio = self._radio
        for stem, chain in (("out_altvoltage0_RX_LO", radio.rx), ("out_altvoltage1_TX_LO", radio.tx)):
            is_powered = self._has_value("ensm_mode", "fdd") and self._has_value(f"{stem}_powerdown", "0")
            if is_powered and not chain.powered:
                chain.tune(chain.carrier_hz)
            chain.powered = is_powered
        min_gain, max_gain = (10 ** ((gain_db - NOMINAL_RX_GAIN_DB) / 20) for gain_db in self._rx_gain_range_db)
        for index, rx in enumerate(self._rx_channels):
            rx.gain = min(max(rx.gain, min_gain), max_gain)
            is_manual = self._has_value(f"in_voltage{index}_gain_control_mode", "manual")
            rx.agc_gain_limits = None if is_manual else (min_gain, max_gain)
        radio.rx.looped_back = self._has_value("loopback", "1")
        self._front_end.playback.repeating = self._has_value("loopback", "2")
        self._record_emission(radio.tx.carrier_hz)

    def _record_emission(self, carrier_hz: float) -> None:
        self.emission_log.record_setting(carrier_hz, self._tx_gain_db, is_powered=self._radio.tx.powered)

    def _send_calibration_burst(self) -> None:
        self.emission_log.emissions.append(Emission(self._radio.tx.carrier_hz, 0.0))
        with self._front_end.transmit_calibration_tone():
            self._advance_time(BURST_S)

    @property
    def _rx_gain_range_db(self) -> tuple[int, int]:
        carrier_hz = self._radio.rx.carrier_hz
        return (-1, 73) if carrier_hz < 1.3e9 else (-3, 71) if carrier_hz < 4e9 else (-10, 62)

    def _set_rx_gain(self, chain: ReceiveChain, text: str) -> None:
        if chain.agc_gain_limits:
            reject_command(errno.EOPNOTSUPP)
        chain.gain = 10 ** ((int(parse_number(text, *self._rx_gain_range_db)) - NOMINAL_RX_GAIN_DB) / 20)

    def _set_tx_gain(self, text: str) -> None:
        self._tx_gain_db = int(4 * parse_number(text, MUTED_DB, 0)) / 4
        self._radio.tx.gain = 10 ** ((self._tx_gain_db - NOMINAL_TX_GAIN_DB) / 20)
        self._record_emission(self._radio.tx.carrier_hz)

    @property
    def _min_rate_hz(self) -> int:
        return MIN_RATE_HZ // (self._fir_factor if self._is_fir_enabled else 1)

    def _set_rate(self, text: str) -> None:
        self.rate_hz = int(parse_number(text, self._min_rate_hz, MAX_RATE_HZ))
        self._apply_rates()
        self.calibration.handle_baseband_change()

    def _apply_rates(self) -> None:
        for chain in (self._radio.tx, self._radio.rx):
            chain.set_rate(self.rate_hz / self._fpga_factors[chain])
            chain.tune(chain.carrier_hz)

    def _load_fir(self, text: str) -> None:
        decimation_match = re.search(r"^RX \d GAIN -?\d+ DEC ([124])\s*$", text, re.MULTILINE)
        tap_count = len(re.findall(r"^-?\d+(,-?\d+)?\s*$", text, re.MULTILINE))
        if not decimation_match or tap_count not in range(16, 129, 16):
            reject_command()
        if self._is_fir_enabled and self.rate_hz < MIN_RATE_HZ // int(decimation_match[1]):
            reject_command()
        self._fir_tap_count, self._fir_factor = tap_count, int(decimation_match[1])

    def _describe_fir(self) -> str:
        shape = f"{self._fir_tap_count},{self._fir_factor if self._fir_tap_count else 0}"
        return f"FIR Rx: {shape} Tx: {shape}"

    def _set_fir_enabled(self, text: str) -> None:
        is_enabled = bool(parse_number(text, 0, 1))
        if not self._fir_tap_count if is_enabled else self.rate_hz < MIN_RATE_HZ:
            reject_command()
        if is_enabled != self._is_fir_enabled:
            self._is_fir_enabled = is_enabled
            self._apply_rates()
            self.calibration.handle_baseband_change()

    def _format_path_rates(self, *stages: str) -> str:
        filtered_hz = self.rate_hz * (self._fir_factor if self._is_fir_enabled else 1)
        converter_hz = filtered_hz * max(factor for factor in (1, 2, 4, 12) if filtered_hz * factor <= 320e6)
        rates_hz = (converter_hz, min(4 * filtered_hz, converter_hz), min(2 * filtered_hz, converter_hz), filtered_hz)
        pll_hz = converter_hz * 2 ** math.ceil(math.log2(715e6 / converter_hz))
        stages_hz = zip(("BBPLL", *stages), (pll_hz, *rates_hz, self.rate_hz), strict=True)
        return " ".join(f"{stage}:{rate_hz}" for stage, rate_hz in stages_hz)

    def _set_crystal(self, text: str) -> None:
        """Set `xo_correction`. A higher nominal crystal frequency increases the dividers, which slows the radio."""
        old_hz = self._crystal_hz
        self._crystal_hz = int(parse_number(text, CRYSTAL_HZ - CRYSTAL_TRIM_HZ, CRYSTAL_HZ + CRYSTAL_TRIM_HZ))
        self._air.clocks.step_frequency(self._radio.radio_index, CRYSTAL_HZ / self._crystal_hz - CRYSTAL_HZ / old_hz)
        self._apply_rates()


def _create_gain_reader(chain: Chain, nominal_db: float, step_db: float) -> Callable[[], str]:
    return lambda: f"{round((20 * math.log10(chain.gain) + nominal_db) / step_db) * step_db:f} dB"
