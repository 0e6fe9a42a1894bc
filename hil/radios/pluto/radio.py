"""The lifecycle of one Pluto on a bench: claim, configure, stream, silence."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from typing import Any

from hil.arrays import Complexes
from hil.errors import BenchError
from hil.radios.pluto import configuration
from hil.radios.pluto.addresses import is_loopback, normalize_uri
from hil.radios.pluto.connection import TEMPERATURE, TX_GAIN, Connection
from hil.radios.pluto.locks import lock_radio
from hil.radios.pluto.settings import PlutoSettings, RadioRoles
from hil.radios.pluto.streams import KERNEL_BUFFER_COUNT, PlutoReceiver, PlutoTransmitter, Stream, capture_blocks

POLL_INTERVAL_S = 0.05
TEMPERATURE_INTERVAL_S = 2.0
EMULATED_ATTRIBUTE = "airsum,emulated"
"""The context attribute that identifies `airsum-emulate`. It affects only the results' `level` label."""


class Radio:
    """One Pluto. Every operation runs on the radio's worker thread, through `submit`.

    Radios therefore operate concurrently, a signal never interrupts an operation, and `close` runs after any pending
    one.
    """

    def __init__(self, settings: PlutoSettings, roles: RadioRoles) -> None:
        self._settings, self.roles = settings, roles
        self.name, self.uri, self._transmitter_index = roles.name, roles.uri, roles.transmitter_index
        self.identity: dict[str, Any] = {}
        self.temperature_c: float | None = None
        """The transceiver's latest temperature. None before it is configured, and if its sensor cannot be read."""
        self._temperature_time_s = 0.0
        self._is_claimed = False
        self._carrier_hz = self._calibrated_hz = settings.carrier_hz
        self._offset_hz = 0.0
        self._locks = ExitStack()
        self._streams: list[Stream] = []
        self._connection: Connection
        self._task_queue: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._is_running = True
        threading.Thread(target=self._run_tasks, name=self.name, daemon=True).start()

    def submit[T](self, task: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._task_queue.put((task, future))
        return future

    def _run_tasks(self) -> None:
        while self._is_running:
            try:
                task, future = self._task_queue.get(timeout=POLL_INTERVAL_S)
            except queue.Empty:
                for stream in self._streams:
                    stream.poll_status()
                if self._streams and time.monotonic() - self._temperature_time_s > TEMPERATURE_INTERVAL_S:
                    self._update_temperature()
                continue
            try:
                future.set_result(task())
            except Exception as error:
                future.set_exception(error)

    def _update_temperature(self) -> None:
        self._temperature_time_s = time.monotonic()
        try:
            self.temperature_c = float(self._connection.read(TEMPERATURE)) / 1000
        except BenchError, ValueError:  # The streams report a failed link.
            self.temperature_c = None

    def claim(self) -> None:
        """Lock the radio, and verify its serial number and that it is idle, without modifying it."""
        # Lock the address before connecting, since a USB radio that is in use accepts no second connection.
        self._locks.enter_context(lock_radio(normalize_uri(self.uri), self.name))
        self._connection = self._locks.enter_context(closing(Connection(self.name, self.uri)))
        context_attributes = self._connection.context_attributes
        self.identity = {
            "role": self.roles.role,
            "uri": self.uri,
            "model": context_attributes.get("hw_model", ""),
            "serial": context_attributes.get("hw_serial", ""),
            "firmware": context_attributes.get("fw_version", ""),
            "emulated": EMULATED_ATTRIBUTE in context_attributes,
        }
        self._validate_identity("serial", "addresses change when radios are swapped, and usb: ones at every restart")
        # A radio has several addresses, so lock its serial number too. Radios on loopback have synthetic serial
        # numbers.
        if self.identity["serial"] and not is_loopback(self.uri):
            self._locks.enter_context(lock_radio(self.identity["serial"], self.name))
        self._connection.check_idle()  # Other programs do not use these locks.
        self._is_claimed = True

    def _validate_identity(self, key: str, explanation: str) -> None:
        for entry in self.roles.entries.values():
            if (expected := getattr(entry, key)) not in (None, self.identity[key]):
                raise BenchError(
                    f"{self.name} has {key} {self.identity[key]!r}, but the bench file pins {expected!r}; "
                    f"{explanation}: correct one or the other"
                )

    def configure(self) -> None:
        """Apply the bench's settings. Calibration transmits bursts, so all radios do this before any stream opens."""
        self._validate_identity("firmware", "results from different firmware may not compare")
        configuration.configure_common(self._connection, self._settings)
        self._connection.set_kernel_buffer_count(KERNEL_BUFFER_COUNT)
        if self.roles.receives:
            configuration.tune_receiver(self._connection, self._settings)
        if self._transmitter_index is None:
            self._connection.power_down()
        else:
            configuration.tune_transmitter(
                self._connection, self._settings, self._settings.transmitters[self._transmitter_index]
            )
        if not self.roles.receives:
            configuration.detune_idle_receiver(self._connection, self._settings.carrier_hz)
        self._update_temperature()

    def configure_for_scan(self) -> None:
        """Replaces `configure` for a scan. No calibration tone is sent, and the TX LO is off afterwards."""
        if self.roles.receives:
            configuration.configure_common(self._connection, self._settings)
            self._connection.set_kernel_buffer_count(KERNEL_BUFFER_COUNT)
            configuration.tune_receiver(self._connection, self._settings)
        self._connection.power_down()

    def read_tuning_range_hz(self) -> tuple[float, float]:
        """Return the minimum and maximum frequency of the RX LO."""
        min_hz, _, max_hz = self._connection.read_range(configuration.RX_LO)
        return min_hz, max_hz

    def capture(self, carrier_hz: float, block_count: int) -> Complexes:
        """Tune the receiver to `carrier_hz`, and return `block_count` new blocks in one array."""
        configuration.retune_receiver(self._connection, self._settings, carrier_hz)
        return capture_blocks(self._connection, block_count)

    def open_receiver(self) -> PlutoReceiver:
        receiver = PlutoReceiver(f"receiver ({self.uri})", self._connection, self._settings)
        self._streams.append(receiver)
        return receiver

    def open_transmitter(self) -> PlutoTransmitter:
        assert self._transmitter_index is not None
        name = f"transmitter {self._transmitter_index} ({self.uri})"
        transmitter = PlutoTransmitter(name, self._connection, self._settings, self._tune_offset)
        self._streams.append(transmitter)
        self._connection.set_value(TX_GAIN, self._transmit_gain_db)
        return transmitter

    @property
    def _transmit_gain_db(self) -> float:
        assert self._transmitter_index is not None
        return self._settings.transmitters[self._transmitter_index].gain_db

    def set_gains(self, settings: PlutoSettings) -> None:
        """Apply `settings`, which may differ from the current ones only in their gains, while the streams are open."""
        self._settings = settings
        if self.roles.receives:
            configuration.retune_receiver(self._connection, settings, self._carrier_hz)
        if self._transmitter_index is not None:
            self._connection.set_value(TX_GAIN, self._transmit_gain_db)

    def retune(self, carrier_hz: float) -> None:
        """Tune to `carrier_hz`, one of the bench's carriers. The transmitter keeps its offset."""
        self._carrier_hz = carrier_hz
        if self.roles.receives:
            configuration.retune_receiver(self._connection, self._settings, carrier_hz)
        else:
            configuration.detune_idle_receiver(self._connection, carrier_hz)
        if self._transmitter_index is not None:
            needs_calibration = abs(carrier_hz - self._calibrated_hz) > configuration.RECALIBRATION_STEP_HZ
            configuration.retune_transmitter(
                self._connection, carrier_hz + self._offset_hz, self._transmit_gain_db, calibrate=needs_calibration
            )
            if needs_calibration:
                self._calibrated_hz = carrier_hz

    def _tune_offset(self, offset_hz: float) -> float:
        # Its two LOs share a crystal, and suffer injection pulling unless they are exactly equal.
        if self.roles.receives:
            return 0.0
        future = self.submit(
            lambda: configuration.retune_transmitter(
                self._connection, self._carrier_hz + offset_hz, self._transmit_gain_db
            )
        )
        self._offset_hz = future.result() - self._carrier_hz
        return self._offset_hz

    def close(self) -> None:
        """Silence the radio and release its locks. Raise `BenchError` if it may still be transmitting."""
        self._is_running = False
        with self._locks:
            if not self._is_claimed:
                return
            with suppress(BenchError):
                self._connection.power_down()  # First, since a stalled stream is slow to close.
            for stream in self._streams:
                stream.close()
            try:
                self._connection.silence()
            except BenchError:
                # Reconnect: the radio may have restarted, which turns its LO on.
                self._connection.close()
                self._connection = self._locks.enter_context(closing(Connection(self.name, self.uri)))
                self._connection.silence()
