"""A device's Pluto, which is tuned only within the limits of the device file."""

from collections.abc import Iterator
from contextlib import contextmanager

from hil.errors import InputError
from hil.radios.pluto.group import RadioGroup, gather_results, open_group
from hil.radios.pluto.settings import MIN_SAMPLE_RATE_HZ, TX_ROUND_TRIP_COUNT, PlutoSettings, RadioRoles
from hil.remote.device_settings import DeviceSettings
from hil.remote.messages import Welcome

MAX_RELATIVE_OFFSET = 50e-6
MAX_OFFSET_SAMPLE_RATES = 0.4
"""The LO may be off the carrier by the sum of both: the error of two crystals, and one step of the carrier search."""


class _TransmitterSettings(PlutoSettings):
    """A bench of one transmitter and no receiver."""

    @property
    def radios(self) -> list[RadioRoles]:
        return [RadioRoles({"radio": self.transmitters[0]}, receives=False, transmitter_index=0)]


def validate_welcome(settings: DeviceSettings, welcome: Welcome) -> None:
    """Raise `InputError` if the server's bench exceeds the limits of `settings`."""
    for carrier_hz in welcome.carriers_hz:
        validate_tuning(settings, welcome.sample_rate_hz, carrier_hz, 0.0)
    if not MIN_SAMPLE_RATE_HZ <= welcome.sample_rate_hz <= settings.max_sample_rate_hz:
        raise InputError(
            f"the server's sample_rate_hz is {welcome.sample_rate_hz:g}, but this device allows "
            f"{MIN_SAMPLE_RATE_HZ:g} to {settings.max_sample_rate_hz:g} (max_sample_rate_hz)"
        )


def validate_tuning(settings: DeviceSettings, sample_rate_hz: float, carrier_hz: float, offset_hz: float) -> None:
    """Raise `InputError` unless `carrier_hz` is allowed, and `offset_hz` could be the correction of a crystal."""
    if carrier_hz not in settings.carriers_hz:
        allowed = ", ".join(f"{allowed_hz / 1e6:g}" for allowed_hz in settings.carriers_hz)
        raise InputError(f"the server uses {carrier_hz / 1e6:g} MHz, but this device's carriers_hz are {allowed} MHz")
    if abs(offset_hz) > (max_offset_hz := MAX_RELATIVE_OFFSET * carrier_hz + MAX_OFFSET_SAMPLE_RATES * sample_rate_hz):
        raise InputError(
            f"the server requests an offset of {offset_hz:g} Hz from the carrier; the limit is {max_offset_hz:g} Hz"
        )


class DeviceRadio:
    """An open transmitter. Create it with `open_device_radio`."""

    def __init__(self, settings: DeviceSettings, radio_settings: PlutoSettings, group: RadioGroup) -> None:
        self._settings, self._group = settings, group
        self._sample_rate_hz, self._carrier_hz, self._offset_hz = (
            radio_settings.sample_rate_hz,
            radio_settings.carrier_hz,
            0.0,
        )
        (radio,) = group.radios
        self.identity = radio.identity
        self.transmitter = radio.submit(radio.open_transmitter).result()
        self.pipeline_frames = (TX_ROUND_TRIP_COUNT + 1) * radio_settings.buffer_blocks + 1
        """A frame must be written this long before it is due: its buffer must fill, and the receiver's must arrive."""

    def tune(self, carrier_hz: float, offset_hz: float) -> float:
        """Tune to `carrier_hz + offset_hz`, and return the actual offset."""
        validate_tuning(self._settings, self._sample_rate_hz, carrier_hz, offset_hz)
        if carrier_hz != self._carrier_hz:
            self._group.retune(carrier_hz)
            self._carrier_hz = carrier_hz
        if offset_hz != self._offset_hz:
            self._offset_hz = self.transmitter.tune(offset_hz)
        return self._offset_hz


@contextmanager
def open_device_radio(settings: DeviceSettings, welcome: Welcome) -> Iterator[DeviceRadio]:
    """Configure the radio for the server's bench, with the gain of `settings`. It is muted on exit."""
    validate_welcome(settings, welcome)
    radio_settings = _TransmitterSettings.model_construct(  # type: ignore[call-arg]
        transmitters=[settings.radio],
        carrier_hz=welcome.carriers_hz[0],
        carriers_hz=welcome.carriers_hz,
        sample_rate_hz=welcome.sample_rate_hz,
    )
    with open_group(radio_settings) as group:
        gather_results(group.claim())
        gather_results(group.configure())
        yield DeviceRadio(settings, radio_settings, group)
