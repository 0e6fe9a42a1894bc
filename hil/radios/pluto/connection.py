"""The control connection to one radio: attribute and register access, with descriptive errors."""

import errno
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from hil.errors import BenchError, InputError
from hil.radios.pluto.library import load_libiio
from hil.radios.pluto.locks import RadioInUseError

# Devices are found by name, since their indices differ between firmware versions.
PHY, ADC, DAC = "ad9361-phy", "cf-ad9361-lpc", "cf-ad9361-dds-core-lpc"

MUTED_DB = -89.75
DEFAULT_KERNEL_BUFFER_COUNT = 4
PROBE_SAMPLES = 1024


class Attribute(NamedTuple):
    """Identifies an IIO attribute by its channel, direction, name and device."""

    channel: str
    """Empty for an attribute of the device itself."""
    is_output: bool
    name: str
    device: str = PHY

    def __str__(self) -> str:
        prefix = f"{'out' if self.is_output else 'in'}_{self.channel}_" if self.channel else ""
        return f"{self.device} {prefix}{self.name}"


TX_GAIN = Attribute("voltage0", True, "hardwaregain")
SECOND_TX_GAIN = TX_GAIN._replace(channel="voltage1")
"""This exists only in the `2r2t` mode of a Rev C or D."""
TX_LO = Attribute("altvoltage1", True, "frequency")
TX_LO_POWERDOWN = Attribute("altvoltage1", True, "powerdown")
ENSM_MODE = Attribute("", False, "ensm_mode")
CALIBRATION_MODE = Attribute("", False, "calib_mode")
TEMPERATURE = Attribute("temp0", False, "input")
"""In thousandths of a degree Celsius."""
TONE_GENERATOR_COUNT = 8
"""Four DDS tone generators for each transmit channel."""


class Range(NamedTuple):
    low: float
    step: float
    high: float


_REMEDIES = {
    errno.EBUSY: "another program is streaming on it, perhaps from another computer; stop that first",
    errno.EIO: "a Pluto that is short of power does this; use a powered hub, or feed its second USB port",
    errno.EINVAL: "the radio rejected it; if its firmware is not Analog Devices' own, try theirs",
    errno.EACCES: "install Analog Devices' udev rules, or use an ip: address",
}
_NO_REPLY_ERRNOS = (0, errno.EPIPE)
"""libiio reports both an unresponsive radio and a closed connection as a broken pipe."""


def create_bench_error(name: str, action: str, error: OSError, *, is_radio_reply: bool = False) -> BenchError:
    """Convert `error`, raised by `action` on the radio `name`, to a `BenchError` with a remedy.

    `is_radio_reply` means that the radio returned the error, so its link has not failed.
    """
    transceiver_remedy = (
        "its link works, but its transceiver failed, as when a calibration times out: check its clock and its power"
    )
    remedy = _REMEDIES.get(
        error.errno or 0, transceiver_remedy if is_radio_reply else "check its cable, its power and its address"
    )
    error_type = RadioInUseError if error.errno == errno.EBUSY else BenchError
    cause = "it does not answer" if error.errno in _NO_REPLY_ERRNOS else error.strerror
    return error_type(f"{name}: cannot {action} ({cause}); {remedy}")


class Connection:
    """A libiio context on one radio. Not thread-safe: reading a register takes two commands."""

    def __init__(self, name: str, uri: str) -> None:
        self.name = name
        self._error_message: str | None = None
        self.devices: dict[str, Any] = {}
        with self.translate_errors("connect"):
            self.context = load_libiio().Context(uri)
        self.context_attributes: dict[str, str] = dict(self.context.attrs)
        self.devices = {device: self.context.find_device(device) for device in (PHY, ADC, DAC)}
        if missing_devices := [device for device, handle in self.devices.items() if handle is None]:
            self.close()
            if "pluto" in self.context_attributes.get("hw_model", "").lower():
                raise BenchError(
                    f"{name} started without its {missing_devices[0]}, as a Pluto does that lacks its reference "
                    "clock; connect the external clock and restart the radio, or run "
                    "`fw_setenv refclk_source internal` on it first"
                )
            raise BenchError(f"{name} is not a Pluto: it has no {missing_devices[0]}; check its address")

    def close(self) -> None:
        """Drop all references to the context, which makes the binding free it."""
        self.context, self.devices, self._error_message = None, {}, f"{self.name} is closed"

    def _raise_if_failed(self) -> None:
        if self._error_message:
            raise BenchError(self._error_message)

    @contextmanager
    def translate_errors(self, action: str) -> Iterator[None]:
        """Convert an `OSError` in the block to a `BenchError` that names `action`.

        After a link failure, as opposed to an error reply from the radio, all later calls raise that error too.
        """
        self._raise_if_failed()
        try:
            yield
        except OSError as error:
            traceback.clear_frames(error.__traceback__)  # The frames' references would keep a USB radio claimed.
            is_radio_reply = error.errno not in _NO_REPLY_ERRNOS and self._is_synchronized()
            failure = create_bench_error(self.name, action, error, is_radio_reply=is_radio_reply)
            if not is_radio_reply:
                self._error_message = str(failure)
            raise failure from None

    def _is_synchronized(self) -> bool:
        """Return whether the radio still replies to each command with that command's own reply.

        An error number does not distinguish a radio error from a link error: both can be timeouts, for example. Nothing
        else reads the attribute used here, so a late reply to an earlier command cannot be mistaken for its value.
        """
        try:
            return self.devices[PHY].attrs["trx_rate_governor"].value.strip() in ("nominal", "highest_osr")
        except KeyError, OSError:
            return False

    def _get_owner_attributes(self, attribute: Attribute) -> Any:
        device = self.devices[attribute.device]
        owner = device.find_channel(attribute.channel, attribute.is_output) if attribute.channel else device
        return {} if owner is None else owner.attrs

    def has_attribute(self, attribute: Attribute) -> bool:
        self._raise_if_failed()
        return attribute.name in self._get_owner_attributes(attribute)

    def _find_attribute(self, attribute: Attribute) -> Any:
        if not self.has_attribute(attribute):
            raise BenchError(
                f"{self.name} has no {attribute}; update its firmware ({self.context_attributes.get('fw_version')})"
            )
        return self._get_owner_attributes(attribute)[attribute.name]

    def read(self, attribute: Attribute) -> str:
        with self.translate_errors(f"read {attribute}"):
            return str(self._find_attribute(attribute).value).strip()

    def write(self, attribute: Attribute, value: float | str) -> None:
        text = value if isinstance(value, str) else f"{value:.12g}"
        with self.translate_errors(
            f"set {attribute} to {text} on firmware {self.context_attributes.get('fw_version')}"
        ):
            self._find_attribute(attribute).value = text

    def read_range(self, attribute: Attribute) -> Range:
        """Read the current valid range of `attribute`. The range of receive gains, for example, depends on the band."""
        limits = self.read(attribute._replace(name=f"{attribute.name}_available"))
        low, step, high = map(float, limits.strip("[]").split())
        if attribute == TX_GAIN and high > 0:  # Early firmware lists the attenuation, in thousandths of a dB.
            return Range(-high / 1000, step / 1000, -low / 1000)
        return Range(low, step, high)

    def _create_mismatch_error(self, attribute: Attribute, actual: str, expected: str) -> BenchError:
        return BenchError(
            f"{self.name}: {attribute} reads {actual} after it was set to {expected}; "
            "stop any other program that uses the radio, then unplug it and plug it in again"
        )

    def set_option(self, attribute: Attribute, option: str) -> None:
        """Write the enumerated value `option` to `attribute`, and verify it by reading it back."""
        self.write(attribute, option)
        if (actual := self.read(attribute)) != option:
            raise self._create_mismatch_error(attribute, actual, option)

    def verify_value(self, attribute: Attribute, value: float, tolerance: float = 0) -> float:
        """Read `attribute`, verify that it is within `tolerance` of `value`, and return it.

        Synthesizers round, so a frequency needs a tolerance.
        """
        actual = float(self.read(attribute).removesuffix("dB"))
        if abs(actual - value) > tolerance:
            raise self._create_mismatch_error(attribute, f"{actual:.12g}", f"{value:.12g}")
        return actual

    def set_value(self, attribute: Attribute, value: float, tolerance: float = 0) -> float:
        """Write `value` to `attribute`, and return the value read back, which must be within `tolerance`."""
        self.write(attribute, value)
        return self.verify_value(attribute, value, tolerance)

    def validate_setting(self, key: str, attribute: Attribute, value: float) -> None:
        """Raise `InputError`, naming the bench file's `key`, unless `value` is valid for `attribute`."""
        low, step, high = self.read_range(attribute)
        if not low <= value <= high or (value - low) % step:
            raise InputError(
                f"{self.name}: {key} is {value:,.12g}, but this radio takes {low:,.12g} to {high:,.12g} "
                f"in steps of {step:g}"
            )

    def mute(self) -> None:
        """Set the transmit gains to `MUTED_DB`.

        A radio in the `sleep` mode rejects settings, so it is switched to `alert`, where it still transmits nothing.
        """
        if self.read(ENSM_MODE) == "sleep":
            self.write(ENSM_MODE, "alert")
        self.set_value(TX_GAIN, MUTED_DB)
        if self.has_attribute(SECOND_TX_GAIN):
            self.set_value(SECOND_TX_GAIN, MUTED_DB)

    def power_down(self) -> None:
        """Mute the transmitter and power down its LO. The carrier leaks at any gain while the LO is on."""
        try:
            self.mute()
        finally:
            self.set_value(TX_LO_POWERDOWN, 1)

    def stop_tones(self) -> None:
        """Disable the tone generators, which drive the DAC when no buffer does. This also disconnects any buffer."""
        for index in range(TONE_GENERATOR_COUNT):
            for name in ("scale", "raw"):
                if self.has_attribute(attribute := Attribute(f"altvoltage{index}", True, name, DAC)):
                    self.write(attribute, 0)

    def open_buffer(self, device: str, sample_count: int, channel_count: int = 1, *, cyclic: bool = False) -> Any:
        """Open a buffer of `sample_count` samples on `device`, with I and Q of `channel_count` channels interleaved.

        The binding closes the buffer when the last reference to it is dropped.
        """
        with self.translate_errors("open a stream"):
            for component_index in range(2 * channel_count):
                self.devices[device].find_channel(f"voltage{component_index}", device == DAC).enabled = True
            return load_libiio().Buffer(self.devices[device], sample_count, cyclic)

    def check_idle(self) -> None:
        """Raise `RadioInUseError` if any program streams on the radio, without disturbing that stream.

        iiod lets non-cyclic buffers share a stream, which restarts it, but rejects a cyclic buffer if any other is
        open.
        """
        for device in (ADC, DAC):
            self.open_buffer(device, PROBE_SAMPLES, cyclic=True)

    def set_kernel_buffer_count(self, buffer_count: int) -> None:
        """Set the kernel buffer count of both streams. A radio that is streaming ignores this, and reports success."""
        with self.translate_errors("set its number of buffers"):
            for device in (ADC, DAC):
                self.devices[device].set_kernel_buffers_count(buffer_count)

    def silence(self) -> None:
        """Power the transmitter down, and restore the default buffer count and calibration mode."""
        self.power_down()
        self.stop_tones()
        with suppress(BenchError):
            self.set_kernel_buffer_count(
                DEFAULT_KERNEL_BUFFER_COUNT
            )  # Otherwise the next program would read many stale buffers.
            self.write(CALIBRATION_MODE, "auto")  # The power-up mode. This starts no calibration.
