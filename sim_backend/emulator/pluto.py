"""One emulated Pluto: the IIO devices that its iiod daemon serves."""

import errno
from collections import deque

from hil.radios.pluto.radio import EMULATED_ATTRIBUTE
from sim_backend.emulator.hardware.emissions import Emission
from sim_backend.emulator.hardware.streams import Adc, Dac, Stream
from sim_backend.emulator.hardware.sysfs import AttributeFile, Device, build_context_xml, reject_command
from sim_backend.emulator.hardware.transceiver import AD9363, AD9364, Transceiver
from sim_backend.emulator.hardware.usb import UsbLink
from sim_backend.emulator.pacer import Pacer
from sim_backend.waveform.air import SimulatedAir
from sim_backend.waveform.hardware.radio import Radio

MAX_LOGGED_WRITES = 10_000


class EmulatedPluto:
    """A Pluto with the stock AD9363, or with the wider ranges of an AD9364 if the bench's carriers require them.

    Tests and scripts use `uri`, `on_air`, `value`, `writes`, `bursts_hz`, `emissions`, `refusals` and
    `boot_variables`. All other members require the pacer's lock.
    """

    def __init__(self, air: SimulatedAir, radio: Radio, pacer: Pacer) -> None:
        self.air, self.radio, self.pacer = air, radio, pacer
        is_stock_chip = all(
            AD9363.min_tx_hz <= carrier_hz <= AD9363.max_carrier_hz for carrier_hz in air.settings.all_carriers_hz
        )
        self._chip = AD9363 if is_stock_chip else AD9364
        antenna_count = air.settings.antennas if radio is air.receiver else 1
        self.uri = ""
        self.context_attributes = {
            "hw_model": f"Analog Devices PlutoSDR Rev.C (Z7010-{self._chip.name.upper()})",
            "hw_serial": f"e{radio.radio_index:033x}",
            "fw_version": "v0.39",
            "ad9361-phy,model": self._chip.name,
            EMULATED_ATTRIBUTE: "1",
        }
        self.writes: deque[tuple[str, str]] = deque(maxlen=MAX_LOGGED_WRITES)
        """The most recent accepted attribute writes, as (file name, value), excluding register access."""
        self.refusals: dict[str, int] = {}
        """File name, such as `out_voltage0_hardwaregain` -> the error number with which writes to it fail."""
        self.boot_variables = {"mode": "2r2t" if antenna_count > 1 else "1r1t", "refclk_source": "internal"}
        """The variables that `fw_setenv` sets. They take effect at the next power-up."""
        self.usb = UsbLink()
        self.power_on()

    @property
    def bursts_hz(self) -> list[float]:
        """The carriers of the latest calibration bursts since power-up."""
        with self.pacer:
            return list(self._transceiver.calibration.bursts_hz)

    @property
    def emissions(self) -> list[Emission]:
        """The latest calibration bursts and unmuted settings since power-up, with those that a retune passes."""
        with self.pacer:
            return list(self._transceiver.emission_log.emissions)

    @property
    def on_air(self) -> bool:
        """Whether the antenna radiates. The carrier leaks at any gain while the TX LO is on."""
        with self.pacer:
            return self.plugged_in and self.radio.tx.powered

    def value(self, filename: str) -> str:
        """Return the content of `filename`, such as `out_altvoltage1_TX_LO_frequency`, on the first device with it."""
        with self.pacer:
            files = {name: file for device in reversed(self._devices.values()) for name, file in device.files.items()}
            return str(files[filename].read())

    def power_on(self) -> None:
        self.plugged_in = True
        if self.boot_variables.get("attr_val") == "ad9364":  # That chip has one channel, so the boot loader resets it.
            self.boot_variables["mode"] = "1r1t"
        channel_count = 2 if self.boot_variables["mode"] == "2r2t" else 1
        self._transceiver = Transceiver(self.air, self.radio, self._chip, self.pacer.run_ahead, channel_count)
        self.dac = Dac(self.radio, self._transceiver, channel_count)
        self.adc = Adc(self.air, self.radio, self._transceiver, channel_count)
        self._devices = {
            "iio:device0": self._transceiver.device,
            "iio:device3": self.dac.device,
            "iio:device4": self.adc.device,
        }
        if self.boot_variables["refclk_source"] == "external" and self.air.settings.clock != "shared":
            # Without a reference clock its driver fails, and only the power monitor remains.
            self._transceiver.power_off()
            self._devices = {"iio:device0": Device("adm1177", [], {})}

    def power_off(self) -> None:
        self.plugged_in = False
        for stream in (self.dac, self.adc):
            for client in list(stream.clients):
                stream.close(client)
        self._transceiver.power_off()

    def build_xml(self) -> bytes:
        return build_context_xml(self.context_attributes, self._devices)

    def get_device(self, label: str) -> Device:
        """Return the device whose id or name is `label`, or fail with ENODEV."""
        matching_devices = (device for device in self._devices.values() if device.name == label)
        return self._devices.get(label) or next(matching_devices, None) or reject_command(errno.ENODEV)

    def get_stream(self, label: str) -> Stream:
        device = self.get_device(label)
        return self.dac if device is self.dac.device else self.adc if device is self.adc.device else reject_command()

    def write(self, name: str, file: AttributeFile, text: str) -> None:
        if name in self.refusals:
            reject_command(self.refusals[name])
        if file.write is None:
            reject_command(errno.EACCES)
        if self._transceiver.is_blocked_by_sleep_mode(file):
            reject_command()
        if name == "direct_reg_access":
            file.write(text)
            return
        self.air.render_pending()
        file.write(text)
        self.writes.append((name, text))
